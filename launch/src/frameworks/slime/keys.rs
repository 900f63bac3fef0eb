//! slime's own flags, from `slime/utils/arguments.py`. Megatron's and SGLang's are the back ends'.

use super::precision::FP8;
use super::releases::{V0_3_0, V0_3_1};
use crate::recipe::table::{Row, harmless, never, only, read, saves, watched};

#[rustfmt::skip]
pub(super) const KEYS: &[Row] = &[
    only("train_backend", "megatron", "a training back end other than Megatron"),
    only("loss_type", "{policy,custom}_loss", "supervised training, which is no reinforcement learning"),
    never("{debug_train_only,load_debug_rollout_data,debug_rollout_only,critic_train_only}", "a trainer or an engine alone"),
    never("release_train", "a trainer that ends after each step"),
    never("{rollout_external,rollout_external_engine_addrs,rollout_external_engine_addrs.*}", "engines that slime does not start"),
    never("prefill_num_servers", "separate engines for prefill and decode"),
    never("sglang_config", "groups of engines from a file"),
    never("megatron_config_path", "roles with Megatron settings of their own, from a file that is absent or changes sizes"),
    never("custom_model_provider_path", "a model that the user's code builds"),
    never("{only_train,freeze}_params_name_list{,.*}", "freezing parameters by name"),
    never("freeze_indexer", "sparse attention"),
    never("use_stateless_adam", "Adam without moments"),
    never("disable_weights_backuper", "a trainer with no host copy of its weights"),
    never("megatron_deepgemm_*", "FP8 kernels in the trainer"),
    never("true_on_policy_mode", "the trainer's kernels replaced by the engine's"),
    only("qkv_format", "thd", "padded micro-batches"),
    only("spec.0", "slime_plugins.models.{glm4,minimax_m2,qwen3_5,qwen3_5_vl,qwen3_next}", "layers of this kind"),
    saves(FP8, "false", "training in FP8"),
    saves("use_dynamic_global_batch_size", "false", "one optimizer step for however many samples there are"),

    read("{actor_num_nodes,rollout_num_gpus_per_engine}", "1"),
    read("{actor_num_gpus_per_node,num_gpus_per_node}", "8"),
    read("{rollout_num_gpus,offload_train,offload_rollout}", ""),
    read("{colocate,offload}", "false"),
    read("critic_{num_nodes,num_gpus_per_node}", "").before(V0_3_0),
    read("train_memory_margin_bytes", "1073741824").before(V0_3_1),
    read("{hf_checkpoint,custom_config_path,spec.0}", ""),
    read("train_env_vars.PYTORCH_{CUDA_,}ALLOC_CONF", ""),

    read("{rollout_batch_size,global_batch_size,num_steps_per_rollout,over_sampling_batch_size}", ""),
    read("{n_samples_per_prompt,micro_batch_size,update_weights_interval}", "1"),
    read("rollout_max_{context,prompt,response}_len", ""),
    read("{max_tokens_per_gpu,log_probs_chunk_size}", ""),
    read("use_dynamic_batch_size", "false"),
    read("balance_by_flops", "false").since(V0_3_1),
    read("data_pad_size_multiplier", "128"),
    read("{custom_generate_function_path,rollout_function_path}", ""),

    read("advantage_estimator", "grpo"),
    read("{kl_coef,kl_loss_coef,entropy_coef}", "0"),
    read("{rollout_temperature,rollout_top_p}", "1"),
    read("{use_kl_loss,use_opd,keep_old_actor,use_rollout_entropy,normalize_advantages}", "false"),
    read("{use_rollout_logprobs,use_tis,get_mismatch_metrics,enable_mtp_training,allgather_cp}", "false"),
    read("{use_routing_replay,use_rollout_routing_replay}", "false"),
    read("{opd_type,opd_teacher_load,ref_update_interval,custom_tis_function_path}", ""),
    read("{save,save_interval,eval_interval}", ""),
    read("{skip_eval_before_train,async_save,fp16}", "false"),
    read("update_weight_buffer_size", "536870912"),
    read("update_weight_mode", "full").since(V0_3_0),
    read("update_weight_transport", "nccl").since(V0_3_0),
    read("sglang_mem_fraction_static", ""),
    read("{sequence_parallel,optimizer_cpu_offload,use_precision_aware_optimizer}", "false"),

    // The back end for SGLang judges each of these.
    harmless("sglang_*"),
    // It is parsed, and no pass reads it.
    harmless("log_probs_max_tokens_per_gpu"),
    // The last stage runs backward straight after the loss, so its peak is the same.
    harmless("recompute_loss_function"),
    harmless("{spec.1,model_name,megatron_to_hf_mode,use_hf_config_for_megatron,qwen_gdn_backend,padded_vocab_size,loss_mask_type}"),
    harmless("{load,ref_load,ref_ckpt_step,opd_teacher_ckpt_step,save_hf,no_save_optim,start_rollout_id,num_rollout,num_epoch}"),
    harmless("{distributed_backend,distributed_timeout_minutes,train_env_vars,train_env_vars.*,http_proxy,use_distributed_post,rollout_data_transport}"),
    harmless("critic_{load,save,lr,lr_warmup_iters}").before(V0_3_0),
    harmless("update_weight_{disk_dir,disk_keep_files,delta_encoding,delta_checksum,local_checkpoint_dir,encoding,delta_dir,delta_keep_files}"),
    harmless("rollout_{top_k,skip_special_tokens,stop,stop.*,stop_token_ids,stop_token_ids.*,shuffle,seed,buffer_url,task_type}"),
    harmless("rollout_{sample_hook,data_postprocess,sample_filter,all_samples_process}_path"),
    harmless("{use_fault_tolerance,rollout_health_check_interval,rollout_health_check_timeout,rollout_health_check_first_wait}"),
    harmless("{partial_rollout,mask_offpolicy_in_partial_rollout,dynamic_sampling_filter_path,buffer_filter_path,data_source_path}"),
    harmless("{prompt_data,input_key,label_key,metadata_key,tool_key,multimodal_keys,multimodal_keys.*,balance_data}"),
    harmless("{apply_chat_template,apply_chat_template_kwargs,apply_chat_template_kwargs.*,fetch_trajectory_retry_times,min_batch_collection_ratio}"),
    harmless("disable_{rollout_global_dataset,rollout_trim_samples,compute_advantages_and_returns,grpo_std_normalization,rewards_normalization}"),
    // An evaluation only generates, within the engine's pool.
    harmless("eval_{function_path,prompt_data,prompt_data.*,config,input_key,label_key,tool_key,reward_key,temperature,top_p,top_k}"),
    harmless("{eval_max_response_len,eval_max_prompt_len,eval_max_context_len,eval_min_new_tokens,n_samples_per_eval_prompt}"),
    harmless("{seed,clip_grad,calculate_per_token_loss,lr,num_critic_only_steps,eps_clip,eps_clip_high,eps_clip_c,value_clip,gamma,lambd}"),
    harmless("{kl_loss_type,use_unbiased_kl,tis_clip,tis_clip_low,use_opsm,opsm_delta,opd_kl_coef,mtp_loss_scaling_factor}"),
    // The moments are zeroed where they are.
    harmless("reset_optimizer_states"),
    // These ended with 0.1.
    harmless("{rollout_num_gpus_per_node,over_sampling_filter_input_size,over_sampling_filter_path,use_http2}"),
    harmless("{rm_type,rm_url,reward_key,group_rm}"),
    harmless("custom_{rm,reward_post_process,convert_samples_to_train_data,update_weight_post_write,delta_pre_push}_path"),
    harmless("custom_{advantage,pg_loss_reducer,rollout_log,eval_rollout_log}_function_path"),
    harmless("{use_wandb,wandb_*,disable_wandb_random_suffix,use_tensorboard,tb_project_name,tb_experiment_name}"),
    harmless("log_{multi_turn,passrate,reward_category,correct_samples}"),
    harmless("{save_debug_rollout_data,save_debug_train_data,load_forge_rollout_data,load_debug_rollout_data_subsample,dump_details}"),
    harmless("{memory_snapshot_dir,memory_snapshot_num_steps,memory_recorder,record_memory_history,profile_target,profile_target.*}"),
    harmless("{use_slime_router,slime_router_*,router_*,ci_*}"),
    // Megatron's own flags for the schedule of the learning rate, for checkpoints and for its tokenizer.
    harmless("{lr_decay_style,lr_decay_iters,lr_warmup_fraction,lr_warmup_iters,lr_warmup_init,lr_wsd_*,override_opt_param_scheduler}"),
    harmless("{ckpt_format,ckpt_step,finetune,no_load_optim,no_load_rng,no_save_rng,save_retain_interval,use_checkpoint_opt_param_scheduler}"),
    harmless("{tokenizer_type,tokenizer_model,tensorboard_dir,post_self_attn_layernorm,post_mlp_layernorm}"),
    // The first keeps a host copy of the engine's weights. The others run the user's code in the trainer.
    watched("{check_weight_update_equal,custom_loss_function_path,custom_megatron_init_path}"),
    watched("custom_megatron_before_{log_prob,train_step}_hook_path"),
];

/// slime passes over any other flag, so it is a fork's or a plug-in's own.
pub(super) const OTHERS: &[Row] = &[watched("*")];
