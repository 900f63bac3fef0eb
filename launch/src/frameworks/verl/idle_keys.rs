//! verl's keys that do nothing to a GPU's memory or to the order of moves. They come after the rows
//! of `keys`, and any key that neither has is named in the report.

use super::releases::V0_3;
use crate::recipe::table::{Row, harmless, only, watched};

#[rustfmt::skip]
pub(super) const IDLE_KEYS: &[Row] = &[
    // The driver: its data, rewards, advantages, logs and queues.
    harmless("data.{train_files,val_files,tokenizer,prompt_key,reward_fn_key,image_key,video_key,audio_key,image_patch_size}"),
    harmless("data.{val_batch_size,gen_batch_size,train_max_samples,val_max_samples,validation_shuffle,dataloader_num_workers}"),
    harmless("data.{truncation,filter_overlong_prompts,filter_overlong_prompts_workers,min_response_length,tool_config_path,function_tool_path}"),
    harmless("data.return_{raw_input_ids,raw_chat,full_prompt,multi_modal_inputs}"),
    harmless("data.{apply_chat_template_kwargs,mm_processor_kwargs,custom_cls,datagen,sampler,continuous_token}{,.*}"),
    harmless("data.{train_files,val_files}.*"),
    harmless("algorithm.{gamma,lam,kl_penalty,norm_adv_by_std_in_grpo,use_pf_ppo,rollout_is*,gdpo_reward_*}"),
    harmless("algorithm.{kl_ctrl,pf_ppo,filter_groups}{,.*}"),
    harmless("algorithm.rollout_correction{,.rollout_*,.use_policy_gradient}"),
    harmless("{,reward.}{custom_reward_function,reward_manager,sandbox_fusion}{,.*}"),
    harmless("reward.{num_workers,reward_kwargs*}"),
    harmless("trainer.{project_name,experiment_name,logger*,total_epochs,total_training_steps,critic_warmup,esi_redundant_time}"),
    harmless("trainer.{default_local_dir,default_hdfs_dir,rollout_data_dir,validation_data_dir,resume_from_path,checkpoint_callback_class}"),
    harmless("trainer.{log_val_generations,val_generations_to_log_to_wandb,ray_wait_register_center_timeout}"),
    harmless("trainer.{max_actor_ckpt_to_keep,max_critic_ckpt_to_keep,remove_previous_ckpt_in_save,del_local_ckpt_after_load}"),
    harmless("trainer.{profile_steps*,npu_profile*,controller_nsight_options*,worker_nsight_options*}"),
    harmless("trainer.v1.{sync,sampler,colocate_async,separate_async}{,.*}"),
    harmless("{global_profiler,ray_init,ray_kwargs,transfer_queue,skip,hydra}{,.*}"),

    // The workers.
    harmless("*.{profiler,optim,checkpoint,policy_loss,router_replay,qat,mtp,disaggregation,turbo_config}{,.*}"),
    harmless("*.{_target_,seed,data_loader_seed,shuffle,full_determinism,use_torch_compile,use_shm,trust_remote_code}"),
    harmless("*.{external_lib,custom_chat_template,tokenizer_path,input_tokenizer,lora_alpha,lora_adapter_path,lora.*}"),
    harmless("*.{fused_kernel_options.impl_backend,tiled_mlp.num_shards,override_config,override_config.*dropout*,override_config.*_pdrop}"),
    harmless("*.override_config.{rope_*,*_token_id}"),
    harmless("*.{forward_prefetch,forward_only,use_orig_params,fsdp_config.strategy,fsdp.strategy,pad_to_length*}"),
    harmless("*.{mixed_precision,mixed_precision.*,wrap_policy.transformer_layer_cls_to_wrap*,entropy_from_logits_*,entropy_checkpointing}"),
    harmless("*.{grad_clip,clip_ratio*,cliprange_value,kl_loss_*,loss_*,tau_*,rollout_n,*sum_pi_squared*}"),
    harmless("actor_rollout_ref.{nccl_timeout,ref.model,actor.use_fused_kernels,actor.use_remove_padding,actor.use_rollout_log_probs}"),
    // The gradients are dropped after each update, so there are none to offload. 0.3 removed the key.
    harmless("{actor_rollout_ref.actor,critic.model}.fsdp_config.grad_offload").before(V0_3),
    watched("{actor_rollout_ref.actor,critic.model}.fsdp_config.grad_offload").since(V0_3),
    // Fields of verl's config classes that it fills in from other keys, or never reads for that role.
    harmless("*.{engine,global_batch_info,model_config}"),
    harmless("*.{fsdp_config,fsdp}.{max_token_len_per_gpu,micro_batch_size_per_gpu,infer_*,use_dynamic_bsz,use_fused_kernels,use_remove_padding}"),
    harmless("*.model.{architectures,generation_config,hf_config,load_tokenizer,local_hf_config_path,local_path,local_tokenizer_path,model_type,processor,tokenizer}"),
    harmless("actor_rollout_ref.{actor,ref}.ppo_infer_max_token_len_per_gpu"),
    harmless("{actor_rollout_ref.actor,actor_rollout_ref.ref,critic}.ppo_infer_micro_batch_size_per_gpu"),
    harmless("actor_rollout_ref.ref.{calculate_entropy,entropy_coeff,use_dynamic_bsz,use_fused_kernels,use_kl_loss,use_remove_padding,use_rollout_log_probs}"),
    harmless("actor_rollout_ref.ref.ppo_{epochs,max_token_len_per_gpu,micro_batch_size,micro_batch_size_per_gpu,mini_batch_size}"),

    // The engines.
    harmless("*.{rollout,inference}.{temperature,top_*,do_sample,ignore_eos,repetition_penalty,over_sample_rate,use_fire_sampling}"),
    harmless("{reward*.rollout,distillation.*.inference}.n"),
    harmless("*.{rollout,inference}.{val_kwargs,multi_turn,agent,trace,prometheus,skip,server,custom,checkpoint_engine,layer_name_map}{,.*}"),
    harmless("*.{rollout,inference}.{calculate_log_probs,logprobs_mode,disable_log_stats,scheduling_policy,skip_*,moe_load_*}"),
    harmless("*.{rollout,inference}.{enable_prefix_caching,enable_chunked_prefill,enable_rollout_routing_replay,limit_images}"),
    harmless("*.{rollout,inference}.{multi_stage_wake_up,update_weights_bucket_megabytes,n_gpus_per_node,chat_scheduler}"),
    harmless("*.{rollout,inference}.{cudagraph_capture_sizes*,engine_kwargs.vllm.compilation_config*}"),
    harmless("*.{rollout,inference}.{mode,load_format,layered_summon,prompt_length,response_length,data_parallel_size,log_prob_*}"),
    harmless("*.{rollout,inference}.{checkpoint_manager_class,router_config_path,sglang_engine_mode,moe_tensor_parallel_size}"),
    harmless("*.{rollout,inference}.{standalone_gpu_memory_utilization,nnodes}"),
    // A teacher has GPUs of its own.
    harmless("distillation.*.inference.{free_cache_engine,enable_sleep_mode}"),
    only("*.{free_cache_engine,enable_sleep_mode}", "true", "a server that never sleeps"),
    harmless("*.engine_kwargs{,.sglang*,.trtllm*,.vllm}"),
    harmless("*.engine_kwargs.vllm.{*mm_*processor_cache*,swap_space,*_parser,*-parser,enable_auto_tool_choice,enable-auto-tool-choice,disable_cascade_attn}"),
    harmless("{reward_model,reward.reward_model}.{reward_*,sandbox_fusion*,overlong_buffer*,launch_reward_fn_async,max_length}"),
    harmless("{reward_model,reward.reward_model}.{strategy,num_workers,nnodes,n_gpus_per_node,use_reward_loop}"),
    harmless("reward_model.model.{use_fused_kernels,fsdp_config.reshard_after_forward,fsdp_config.min_num_params}"),
    harmless("distillation.{distillation_loss.*,nnodes,n_gpus_per_node,teacher_key,teacher_models.*.key,*.num_replicas}"),

    // The PRIME recipe's.
    harmless("data.{filter_accuracy,accuracy_lower_bound,accuracy_upper_bound,oversample_factor,filter_truncate}"),
    harmless("reward_model.{prime_granularity,prime_norm,model.ref_type,model.beta_train,model.loss_type}"),
    harmless("algorithm.reward_{gt,dpo}_coef"),
    // The asynchronous loops'.
    harmless("rollout.{n,total_rollout_steps,total_epochs}"),
    harmless("async_training.{partial_rollout,dynamic_schedule_*,concurrent_samples_per_replica}"),
    harmless("actor_rollout_ref.checkpoint_engine{,.*}"),
    // The AsyncFlow recipe's.
    harmless("{rule_reward,async_resources.advantage}.*"),
    harmless("async_flow.{experience_topic,*_experience_count,rollout_max_resume_attempts,wait_for_inflight_requests}"),
    watched("*"),
];
