//! ms-swift's keys, from `swift/arguments/` and `swift/rlhf_trainers/args_mixin.py`.

use super::releases::{V3_5, V3_6, V3_10, V4_0};
use crate::recipe::table::{Row, harmless, never, only, read, saves, watched};

/// Those of `swift rlhf` alone.
#[rustfmt::skip]
pub(super) const KEYS: &[Row] = &[
    read("{model,teacher_model,teacher_deepspeed,reward_model,reward_model.*}", ""),
    read("{torch_dtype,max_length,max_model_len,rope_scaling,rope_scaling.*,response_length,max_new_tokens}", ""),
    read("train_type", "lora"),
    read("tuner_type", "${train_type}").since(V4_0),
    read("{sft_alpha,sdar_loss_coef}", "0"),
    read("save_strategy", "steps"),
    read("{per_device_train_batch_size,per_device_eval_batch_size,sequence_parallel_size}", "1"),
    read("{chord_sft_per_device_train_batch_size,packing_length,gkd_logits_topk}", ""),
    read("{padding_free,packing,seq_kd,sync_ref_model,log_entropy}", "false"),

    read("num_ppo_epochs", "4"),
    read("num_mini_batches", "1"),
    read("local_rollout_forward_batch_size", "64"),
    read("whiten_rewards", "false"),

    read("enable_flattened_weight_sync", "true"),
    read("{move_model_batches,vllm_max_model_len,vllm_engine_kwargs.max_num_batched_tokens}", ""),
    read("vllm_max_num_seqs", "256").before(V3_5),
    read("vllm_max_num_seqs", "").since(V3_5),

    // Only the checks at start-up read these.
    read("{delta,off_policy_sequence_mask_delta,truncation_strategy,soft_cache_length,advantage_reweight,vllm_reasoning_parser}", ""),
    read("importance_sampling_level", "token"),
    read("advantage_estimator", "grpo"),

    // ms-swift 3.
    read("{tensor_parallel_size,num_infer_workers}", "1").before(V3_6),
    read("{vllm_device,vllm_device.*}", "").before(V3_6),
    read("mini_batch_size", "").before(V3_5),
    read("multi_turn_func", "").before(V3_10),
    never("use_lmdeploy", "LMDeploy").before(V3_5),
    harmless("lmdeploy_{device,session_len,cache_max_entry_count}").before(V3_5),
    harmless("gc_collect_after_offload").before(V3_10),
    harmless("{evaluation_strategy,overwrite_output_dir,save_safetensors,tools_prompt,enable_cache,packing_cache,metric,acc_steps,channels,channels.*,train_sampler_random}"),

    only("init_weights", "{true,false,gaussian,pissa*,olora,orthogonal}", "an adapter that is set up from data"),
    only("experts_impl", "{eager,grouped_mm}", "experts whose weights are copied for each token"),
    only("optimizer", "{default,lorap,multimodal}", "an optimizer other than AdamW"),
    never("{vllm_speculative_config*,use_ray,device_groups*,eval_use_evalscope,predict_with_generate}", "another way to train or generate"),
    saves("callbacks{,.*}", "{early_stop,perf_log,graceful_exit,deepspeed_elastic}", "a callback that may offload activations"),

    // The options of tuners and optimizers that are refused above.
    harmless("{adalora,boft,fourier,galore,llamapro,lora_ga,reft,vera}_*"),
    harmless("{adapter_act,adapter_length,lisa_step_interval,hqq_axis,ray_exp_name}"),
    harmless("{eval_dataset*,eval_generation_config*,eval_limit,extra_eval_args*,generation_config*,generation_max_length,generation_num_beams}"),
    harmless("{kl_coef,cliprange,cliprange_value,vf_coef,gamma,lam,missing_eos_penalty}"),
];

/// What `swift rlhf` and `megatron rlhf` have in common.
#[rustfmt::skip]
pub(super) const SHARED: &[Row] = &[
    read("rlhf_type", "dpo"),
    read("ref_model", "${model}"),
    read("lora_rank", "8"),
    read("{adapters,ref_adapters,reward_adapters,teacher_adapters,reward_model_plugin}{,.*}", ""),
    read("beta", "0.04"),
    read("lmbda", "0.5"),
    read("{val_dataset,cached_val_dataset,cached_dataset,teacher_model_server,chord_sft_dataset,reward_funcs}{,.*}", ""),
    read("split_dataset_ratio", "0.01").before(V3_6),
    read("split_dataset_ratio", "0").since(V3_6),
    read("top_entropy_quantile", "1"),
    read("{multi_turn_scheduler,gym_env,use_gym_env}", ""),
    read("{freeze_vit,freeze_aligner}", "true"),
    read("{vit_gradient_checkpointing,max_pixels,MAX_PIXELS,IMAGE_MAX_TOKEN_NUM,vllm_limit_mm_per_prompt.image}", ""),
    read("{offload_model,offload_optimizer,offload_teacher_model}", "false"),
    read("{async_generate,vllm_enable_lora}", "false"),
    read("sleep_level", "0"),
    read("vllm_mode", "").since(V3_5),
    read("vllm_gpu_memory_utilization", "0.9"),
    read("vllm_engine_kwargs", ""),
    only("tuner_backend", "peft", "a tuner other than PEFT's"),
    never("use_swift_lora", "a tuner other than PEFT's"),
    only("{freeze_parameters_ratio,lisa_activated_layers}", "0", "training part of a model"),
    never("{freeze_llm,freeze_parameters*,trainable_parameters*}", "training part of a model"),
    only("task_type", "causal_lm", "a policy that is not a language model"),
    never("vllm_engine_kwargs.{kv_cache_*,num_gpu_blocks_override,cpu_offload_gb,quantization,*_parallel*}", "this argument of the engine"),
    read("{load_args,dynamic_sample}", "false"),
    read("{loss_type,loss_type.*,scale_rewards}", ""),

    // The engine's fraction covers these, or they are on the host.
    harmless("vllm_{limit_mm_per_prompt*,mm_processor_cache_gb,max_lora_rank,disable_*,use_async_engine}"),
    harmless("vllm_engine_kwargs.{load_format,max_logprobs,seed,disable_*,mm_processor_kwargs*}"),
    // Those of other tasks and algorithms.
    harmless("{num_labels,problem_type,mrl_dims*,center_rewards_coefficient,cpo_alpha,rpo_alpha,ld_alpha,simpo_gamma,discopop_tau}"),
    harmless("{desirable_weight,undesirable_weight,label_smoothing,enable_channel_loss,enable_dft_loss}"),
    // Where models come from, and where results go.
    harmless("{,ref_,teacher_}model_{type,revision}"),
    harmless("reward_{model_type,model_revision,template}{,.*}"),
    harmless("{local_repo_path,use_hf,check_model}"),
    harmless("{load_data_args,ignore_args_error,init_strategy,new_special_tokens*,enable_npu_model_patch,model_kwargs*}"),
    harmless("{add_version,create_checkpoint_symlink,resume_only_model,max_shard_size,safe_serialization,use_flash_ckpt}"),
    harmless("{swanlab_*,logging_dir,log_completions,log_rollout_offpolicy_metrics,wandb_log_unique_prompts,acc_strategy,eval_metric}"),
    // Data and templates.
    harmless("{dataset,columns,custom_dataset_info,custom_register_path,external_plugins,model_name,model_author,interleave_prob}{,.*}"),
    harmless("{dataset_num_proc,dataset_shuffle,val_dataset_shuffle,train_dataloader_shuffle,shuffle_buffer_size,stopping_strategy,streaming,strict}"),
    harmless("{download_mode,load_from_cache_file,lazy_tokenize,disable_auto_column_mapping,group_by_length,sortish_sampler}"),
    harmless("{packing_num_proc,packing_strategy,padding_side,norm_bbox,decision_*,teacher_tag_key}"),
    harmless("{template,template_backend,agent_template,use_chat_template,system,response_prefix,loss_scale,is_binary_loss_scale}"),
    harmless("{enable_thinking,preserve_thinking,add_non_thinking_prefix,disable_ignore_empty_think}"),
    // Sampling. A resampled batch is as large as the first, and the turns are bounded by the length.
    harmless("{temperature,top_k,top_p,min_p,repetition_penalty,stop_words*,structured_outputs_regex,num_beams,stream,logprobs,top_logprobs}"),
    harmless("{max_resample_times,max_turns,completion_length_limit_scope,num_sample_generations}"),
    // Rewards, losses and schedules, which keep a few numbers for each token.
    harmless("{reward_weights,loss_weights}{,.*}"),
    harmless("{cosine_*,repetition_n_grams,repetition_max_penalty,soft_max_length,overlong_filter}"),
    harmless("{epsilon,epsilon_high,tau_pos,tau_neg,real_tau,fipo_*,rlsd_*,sdar_gate_beta,kl_in_reward,teacher_kl_coef,router_aux_loss_coef}"),
    harmless("{rollout_importance_sampling_*,chord_enable_phi_function,chord_mu_*,ref_model_mixup_alpha,ref_model_sync_steps}"),
    harmless("{vit_lr,aligner_lr,warmup_ratio,max_epochs,early_stop_interval}"),
];

/// What is left once Transformers' keys have been looked at.
#[rustfmt::skip]
pub(super) const OTHERS: &[Row] = &[
    harmless("{config,ENV.*,NPROC_PER_NODE,NNODES,CUDA_VISIBLE_DEVICES,nproc_per_node,nnodes,num_gpus,num_nodes}"),
    harmless("{accelerate:*,deepspeed:*,deepspeed.*,report_to.*}"),
    watched("*"),
];
