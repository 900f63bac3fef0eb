//! TRL's keys, from `GRPOConfig` and `ModelConfig`.

use crate::recipe::table::{Row, read, watched};

#[rustfmt::skip]
pub(super) const KEYS: &[Row] = &[
    read("{model_name_or_path,reward_model_name_or_path,max_prompt_length,vllm_max_model_length}", ""),
    read("torch_dtype", "float32"),
    read("dtype", "${torch_dtype}"),
    read("{use_peft,vllm_enable_sleep_mode}", "false"),
    read("lora_r", "16"),
    read("beta", "0"),
    read("per_device_{train,eval}_batch_size", "8"),
    read("vllm_mode", "colocate"),
    read("vllm_gpu_memory_utilization", "0.3"),

    watched("model_init_kwargs.*{dtype,quant*,device_map}"),
];
