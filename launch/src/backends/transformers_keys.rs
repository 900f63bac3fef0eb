//! The keys that every trainer built on Transformers shares. A DeepSpeed file's are under
//! `deepspeed:`, and an Accelerate file's under `accelerate:`.

use crate::recipe::table::{Row, harmless, never, only, read, saves, watched};

#[rustfmt::skip]
pub(crate) const KEYS: &[Row] = &[
    read("{deepspeed,fsdp,fsdp_config,generation_batch_size,steps_per_generation}", ""),
    read("{gradient_accumulation_steps,num_iterations,vllm_tensor_parallel_size}", "1"),
    read("{gradient_checkpointing,ds3_gather_for_generation}", "true"),
    read("{use_vllm,use_liger_kernel,use_liger_loss,vllm_enforce_eager}", "false"),
    read("optim", "adamw_torch_fused"),
    read("num_generations", "8"),
    read("{num_generations_eval,eval_strategy}", ""),
    read("max_completion_length", "512"),
    read("deepspeed:zero_optimization.stage", "0"),
    read("deepspeed:zero_optimization.offload_{optimizer,param}.device", "none"),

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

    only("optim", "adamw_{torch,torch_fused,hf}", "an optimizer other than AdamW"),
    only("deepspeed:zero_optimization.offload_optimizer.ratio", "1", "an offload of part of the optimizer"),
    only("deepspeed:optimizer.type", "adam{,w}", "an optimizer other than AdamW"),
    only("attn_impl{,ementation}", "{*flash*,sdpa,flex*}", "attention that keeps its whole score matrix"),
    only("*{hpz_partition_size,autotp_size,mics_shard_size}", "{0,1,-1}", "ZeRO over part of the ranks"),
    only("vllm_{pipeline,data}_parallel_size", "1", "pipeline or data parallelism in the engine"),
    never("vllm_device", "an engine on a GPU of its own, inside the trainer's process"),
    never("vllm_enable_expert_parallel", "expert parallelism in the engine"),
    never("{load_in_*,quant_*,vllm_quantization,*zero_quantized_*}", "quantised weights"),
    never("{*modules_to_save*,*target_parameters*,use_dora}", "training more than a plain adapter"),
    never("{device_map*,max_memory*,parallelism_config*}", "a model spread over GPUs by layer"),
    never("{use_galore,auto_find_batch_size,use_transformers_*}", "another way to train or generate"),
    read("{,lora_}target_modules.*", ""),
    saves("{,lora_}target_{modules,regex}", "all-linear", "an adapter on fewer modules"),
    saves("{activation_offloading,use_logits_to_keep}", "false", "offloaded or trimmed activations"),

    harmless("{lora_alpha,lora_dropout,lora_bias,lora_dtype,lora_task_type,lorap_*,use_rslora,bnb_*,use_bnb_*}"),
    harmless("vllm_{server_*,group_port,importance_*,structured_*,guided_*,model_impl,enable_prefix_caching}"),
    harmless("{dataloader_*,skip_memory_metrics,optim_args}"),
    harmless("deepspeed:zero_optimization.{offload_*,stage3_*,*bucket_size,sub_group_size,overlap_comm,contiguous_gradients}"),
    harmless("deepspeed:zero_optimization.{allgather_partitions,reduce_scatter,round_robin_gradients,ignore_unused_parameters}"),
    harmless("deepspeed:zero_optimization.{memory_efficient_linear,gather_16bit_*,reduce_bucket_*,*_threshold}"),
    harmless("{deepspeed:zero_allow_untested_optimizer,deepspeed:zero_force_ds_cpu_optimizer,deepspeed:memory_breakdown}"),
    watched("{vllm_*,lora_*,fsdp_*,deepspeed_*,deepspeed:zero_*,*offload*,*_parallel*,*memory*,*quantiz*,sleep*}"),
];
