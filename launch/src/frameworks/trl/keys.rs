//! TRL's keys, from `ModelConfig` and the config of each trainer.

use super::releases::{V0_15, V0_16, V0_18, V0_19, V0_22, V0_23, V0_26, V1_0, V1_10};
use super::trainers::Trainer::{
    self, AsyncGrpo, Distillation, Gkd, Gold, Grpo, NashMd, OnlineDpo, Ppo, Rloo, Sdft, Sdpo, Xpo,
};
use crate::recipe::table::{Row, harmless, never, only, read, watched};

/// The keys that bear on memory under some trainers, and that the others do not have.
pub(super) const OWNERS: [(&str, &[Trainer]); 13] = [
    ("token_budget", &[AsyncGrpo]),
    ("max_completion_length", &[Grpo, AsyncGrpo, Rloo, Gold, Distillation, Sdft, Sdpo]),
    ("max_new_tokens", &[OnlineDpo, NashMd, Xpo, Gkd]),
    ("max_length", &[OnlineDpo, Gkd, Gold, Distillation]),
    ("max_prompt_length", &[Grpo, Rloo, Distillation, Sdft, Sdpo]),
    ("response_length", &[Ppo]),
    ("num_generations", &[Grpo, AsyncGrpo, Rloo, Gold, Distillation, Sdft, Sdpo]),
    ("steps_per_generation", &[Grpo, Rloo, Sdft, Sdpo]),
    ("num_iterations", &[Grpo, Rloo, Sdft, Sdpo]),
    ("use_vllm", &[Grpo, Rloo, OnlineDpo, Gold, Distillation, Sdft, Sdpo]),
    ("vllm_max_model_length", &[Grpo, Rloo, Gold, Distillation, Sdft, Sdpo]),
    ("teacher_model_name_or_path", &[Gkd, Gold, Distillation]),
    ("value_model_name_or_path", &[Ppo]),
];

#[rustfmt::skip]
pub(super) const KEYS: &[Row] = &[
    // Defaults that depend on the trainer. These are GRPO's, and `Trainer::defaults` has the others.
    read("by_trainer.beta", "0.04").before(V0_19),
    read("by_trainer.beta", "0"),
    read("by_trainer.group", "8"),
    read("by_trainer.completion", "256").before(V1_10),
    read("by_trainer.completion", "512"),
    read("by_trainer.fraction", "0.9").before(V0_16),
    read("by_trainer.fraction", "0.3"),
    read("by_trainer.length", "1024"),
    read("by_trainer.new_tokens", "128"),
    read("by_trainer.prompt", "512").before(V0_26),
    read("by_trainer.prompt", ""),
    read("by_trainer.alpha", "1"),
    read("max_prompt_length", "${by_trainer.prompt}"),
    read("distillation_alpha", "${by_trainer.alpha}"),
    read("beta", "${by_trainer.beta}"),
    read("num_generations", "${by_trainer.group}"),
    read("max_completion_length", "${by_trainer.completion}"),
    read("vllm_gpu_memory_utilization", "${by_trainer.fraction}"),
    read("max_length", "${by_trainer.length}"),
    read("max_new_tokens", "${by_trainer.new_tokens}"),

    // Models.
    read("trainer_class", ""),
    read("{,reward_,teacher_,value_,ref_}model_name_or_path", ""),
    read("{reward,sft}_model_path", ""),
    read("reward_model_name_or_path.*", ""),
    read("torch_dtype", "float32").before(V1_0),
    read("dtype", "${torch_dtype}").before(V1_0),
    read("dtype", "float32"),
    read("{,teacher_}model_init_kwargs.{,torch_}dtype", ""),
    read("{use_peft,fp16,sync_ref_model}", "false"),
    read("bf16", "false").before(V0_19),
    read("bf16", "true"),
    read("lora_r", "16"),
    never("lora_rank_pattern.*", "an adapter with another rank on some modules"),
    never("lora_{trainable_token_indices,layer_replication}*", "training more than a plain adapter"),

    // Batches and passes.
    read("per_device_train_batch_size", "1").before(V0_15),
    read("gradient_accumulation_steps", "8").before(V0_15),
    read("per_device_{train,eval}_batch_size", "8"),
    read("{eval,evaluation}_strategy", "no"),
    read("{pad_to_multiple_of,token_budget}", ""),
    read("gradient_checkpointing", "false").before(V0_22),
    read("optim", "adamw_torch").before(V0_22),
    read("entropy_coef", "0"),
    read("use_adaptive_entropy", "false"),

    // Generation.
    // 0.18 no longer has these, and passes over them in a file.
    read("vllm_device", "auto").before(V0_19),
    read("{vllm_dtype,vllm_max_model_len}", "").since(V0_15).before(V0_19),
    read("vllm_mode", "server").since(V0_18).before(V1_0),
    read("vllm_mode", "colocate").since(V1_0),
    read("vllm_enable_sleep_mode", "false").since(V0_23),
    read("vllm_max_model_length", "").since(V0_26),
    read("vllm_importance_sampling_correction", "true"),
    read("use_transformers_{paged,continuous_batching}", "false"),
    only("cache_implementation", "{dynamic,static,hybrid,sliding_window}", "an offloaded or quantised KV cache"),
    read("generation_kwargs.{max_new_tokens,max_tokens}", ""),
    only("generation_kwargs.{n,best_of,num_beams,num_return_sequences}", "1", "several candidates for one completion"),
    watched("generation_kwargs.{max_*,cache_*,use_cache,output_*}"),

    // PPO and distillation.
    read("response_length", "53"),
    read("num_ppo_epochs", "4"),
    read("num_mini_batches", "1"),
    read("local_rollout_forward_batch_size", "64"),
    read("{stop_token,stop_token_id}", ""),
    read("{distillation_mode,teacher_model_kind}", ""),
    read("max_reprompt_len", "10240"),
    harmless("distillation_{topk,is_clip,add_tail,weight}"),
    harmless("{teacher_update_rate,teacher_sync_steps,num_loss_tokens_to_skip,generate_from_teacher}"),
    harmless("{teacher_prompt,reprompt,solution,feedback}_template"),
    read("lmbda", "0.5"),
    read("{seq_kd,whiten_rewards}", "false"),
    never("{use_uld_loss,use_privileged_context}", "distillation across tokenizers or contexts"),
    never("use_teacher_server", "a teacher on a server"),
    never("{packing,padding_free}", "packed sequences in distillation"),
    never("{model,ref}_adapter_name", "several adapters on one base"),
    never("judge", "a judge in place of a reward model"),
    never("cast_lm_head_to_fp32", "a head in fp32"),

    // These are read only for the checks that TRL makes at start-up.
    read("{top_p,repetition_penalty,top_entropy_quantile}", "1"),
    read("top_k", "0"),
    read("{min_p,off_policy_mask_threshold,log_completions_hub_repo,vllm_structured_outputs_regex}", ""),
    read("log_completions", "false"),

    // The arithmetic of rewards and losses, on a few numbers for each token.
    harmless("{delta,epsilon,epsilon_high,loss_type,scale_rewards,importance_sampling_level,mask_truncated_completions}"),
    harmless("entropy_coef_{delta,max,min}"),
    harmless("{entropy_target,multi_objective_aggregation,use_bias_correction_kl}"),
    harmless("{sapo_temperature,vespo_k,vespo_lambda}_{neg,pos}"),
    harmless("{router_aux_loss_coef,ref_model_mixup_alpha,ref_model_sync_steps}"),
    harmless("{normalize_advantages,reward_clip_range,reward_clip_range.*,missing_eos_penalty}"),
    harmless("{reward_funcs,reward_weights,alpha,mixture_coef}{,.*}"),
    harmless("{beta.*,kl_coef,kl_estimator,cliprange,cliprange_value,vf_coef,gamma,lam,total_episodes,num_sample_generations}"),
    // Sampling. Tools' replies count towards the completion's limit.
    harmless("{temperature,disable_dropout,max_tool_calling_iterations,vllm_sync_frequency}"),
    harmless("{generation_kwargs,chat_template_kwargs,transformers_continuous_batching_config}{,.*}"),
    // The asynchronous trainer's queue, which is on the host.
    harmless("{max_inflight_tasks,max_concurrent_rollouts,max_staleness,queue_maxsize,weight_sync_steps,fork_threshold_tokens}"),
    harmless("{request_timeout,weight_sync_timeout,rollout_worker_timeout,heartbeat_stale_after_s}"),
    // Data, checkpoints and logs.
    harmless("dataset_{name,config,streaming,train_split,test_split,num_proc}"),
    harmless("{streaming,test_split_size,shuffle_dataset}"),
    harmless("{datasets,datasets.*,ignore_bias_buffers,gradient_checkpointing_use_reentrant,exp_name}"),
    harmless("{model_revision,teacher_model_revision,student_model_revision,trust_remote_code,teacher_tokenizer_name_or_path}"),
    harmless("{log_multimodal,log_completions_steps,log_unique_prompts,wandb_log_unique_prompts,num_completions_to_print}"),
    harmless("{,teacher_}model_init_kwargs"),
    harmless("{,teacher_}model_init_kwargs.{revision,trust_remote_code,use_cache,low_cpu_mem_usage,token,cache_dir}"),
    harmless("model_init_kwargs.quantization_config.bnb_4bit_{quant_type,compute_dtype}"),
    // One process has one GPU, or the launch is refused.
    only("{,model_init_kwargs.,teacher_model_init_kwargs.}device_map", "{auto,cuda*}", "a model spread over GPUs by layer"),
    watched("{,teacher_}model_init_kwargs.*"),
];

/// What neither TRL's rows nor those of Transformers' `Trainer` have decided.
#[rustfmt::skip]
pub(super) const REST: &[Row] = &[
    // Transformers 4's.
    harmless("{overwrite_output_dir,save_safetensors,group_by_length,include_tokens_per_second}"),
    // Where settings come from, and how processes start and meet.
    harmless("{config,config_file,accelerate_config,env.*,server:*}"),
    harmless("{main_process_ip,main_process_port,machine_rank,gpu_ids,multi_gpu,use_deepspeed,use_fsdp,rdzv_backend}"),
    harmless("{NPROC_PER_NODE,NNODES,CUDA_VISIBLE_DEVICES,nproc_per_node,nnodes,num_gpus,num_nodes}"),
    // The parts of these files that bear on memory have rows of their own.
    harmless("{accelerate,deepspeed}:*"),
    watched("*"),
];
