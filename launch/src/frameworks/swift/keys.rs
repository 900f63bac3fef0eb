//! ms-swift's keys, from `swift/arguments/` and `swift/rlhf_trainers/args_mixin.py`.

use crate::recipe::table::{Row, harmless, never, only, read};

#[rustfmt::skip]
pub(super) const KEYS: &[Row] = &[
    read("rlhf_type", "dpo"),
    read("{model,teacher_model,teacher_deepspeed,reward_model,reward_model.*}", ""),
    read("ref_model", "${model}"),
    read("{torch_dtype,max_length,response_length,max_new_tokens}", ""),
    read("train_type", "lora"),
    read("tuner_type", "${train_type}"),
    read("lora_rank", "8"),
    read("beta", "0.04"),
    read("lmbda", "0.5"),
    read("{val_dataset,val_dataset.*,cached_val_dataset,cached_val_dataset.*,teacher_model_server}", ""),
    read("split_dataset_ratio", "0"),
    read("save_strategy", "steps"),
    read("{per_device_train_batch_size,per_device_eval_batch_size,sequence_parallel_size}", "1"),
    read("{padding_free,packing,seq_kd,vllm_enable_lora}", "false"),
    read("{offload_model,offload_optimizer,offload_teacher_model}", "false"),
    read("sleep_level", "0"),
    read("{move_model_batches,vllm_mode,vllm_max_model_len,vllm_max_num_seqs,multi_turn_scheduler}", ""),
    read("vllm_gpu_memory_utilization", "0.9"),

    only("tuner_backend", "peft", "a tuner other than PEFT's"),
    only("freeze_parameters_ratio", "0", "training part of a model"),
    never("{freeze_llm,freeze_parameters*,trainable_parameters*}", "training part of a model"),
    never("{optimizer,vllm_speculative_config*,use_ray}", "another way to train or generate"),
    harmless("gc_collect_after_offload"),
    harmless("vllm_{limit_mm_per_prompt*,mm_processor_cache_gb,max_lora_rank,disable_*,use_async_engine,reasoning_parser}"),
];
