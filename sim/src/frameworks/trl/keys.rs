//! TRL's keys, from `GRPOConfig` and `ModelConfig`. An Accelerate file's are under `accelerate:`.

use crate::frameworks::table::{Row, harmless, never, only, read, watched};

#[rustfmt::skip]
pub(super) const KEYS: &[Row] = &[
    read("{model_name_or_path,reward_model_name_or_path,max_prompt_length,vllm_max_model_length}", ""),
    read("torch_dtype", "float32"),
    read("dtype", "${torch_dtype}"),
    read("{use_peft,vllm_enable_sleep_mode}", "false"),
    read("lora_r", "16"),
    read("beta", "0"),
    read("per_device_train_batch_size", "8"),
    read("vllm_mode", "colocate"),
    read("vllm_gpu_memory_utilization", "0.3"),

    read("accelerate:{num_processes,deepspeed_config.deepspeed_config_file}", ""),
    read("accelerate:distributed_type", "MULTI_GPU"),
    read("accelerate:{num_machines,fsdp_config.fsdp_version}", "1"),
    read("accelerate:deepspeed_config.zero_stage", "2"),
    read("accelerate:deepspeed_config.offload_{optimizer,param}_device", "none"),
    read("accelerate:fsdp_config.fsdp_{offload_params,activation_checkpointing}", "false"),
    read("accelerate:fsdp_config.fsdp_cpu_ram_efficient_loading", "true"),
    read("accelerate:fsdp_config.fsdp_reshard_after_forward", ""),
    read("accelerate:fsdp_config.fsdp_sharding_strategy", "FULL_SHARD"),

    only("accelerate:fsdp_config.fsdp_auto_wrap_policy", "transformer_based_wrap", "wrapping other than by layer"),
    only("accelerate:mixed_precision", "{no,bf16,fp16}", "computing in fp8"),
    never("accelerate:{use_cpu,parallelism_config*,megatron_lm_config*}", "training other than on data-parallel GPUs"),
    harmless("accelerate:{deepspeed_config,fsdp_config}.*"),
    watched("model_init_kwargs.*{dtype,quant*,device_map}"),
];
