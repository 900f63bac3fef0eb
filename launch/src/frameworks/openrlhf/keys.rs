//! OpenRLHF's flags, from `openrlhf/cli/train_ppo_ray.py`.

use super::releases::{V0_7_2, V0_8_11, V0_9_2, V0_9_8, V0_10_0, V0_10_2};
use crate::recipe::table::{Row, harmless, never, only, read, saves, watched};

const TENSOR_PARALLEL: &str = "DeepSpeed's tensor parallelism";
const HIERARCHICAL: &str = "ZeRO++'s second partition of the weights";
const COMPILED: &str = "DeepCompile";
const AVERAGE: &str = "a moving average of the actor";
const QUANTISED: &str = "4-bit weights, which OpenRLHF cannot send to vLLM";
const WIDE_GRADIENTS: &str = "accumulating gradients in fp32 under DeepSpeed";

/// A row of the releases before the flags were grouped.
const fn flat(row: Row) -> Row {
    row.before(V0_10_2)
}

const fn dotted(row: Row) -> Row {
    row.since(V0_10_2)
}

#[rustfmt::skip]
pub(super) const FLAT: &[Row] = &[
    flat(only("ds_tensor_parallel_size", "1", TENSOR_PARALLEL)),
    flat(only("zpg", "1", HIERARCHICAL)),
    flat(never("deepcompile", COMPILED)),
    flat(never("enable_ema", AVERAGE)),
    flat(never("load_in_4bit", QUANTISED)),
    flat(only("grad_accum_dtype", "{bf16,fp16}", WIDE_GRADIENTS)),
    saves("torch_compile", "false", "torch.compile").before(V0_7_2),

    flat(read("{actor,ref,critic,reward}_num_nodes", "1")),
    flat(read("{actor,ref,critic,reward}_num_gpus_per_node", "8")),
    flat(read("colocate_{all_models,actor_ref,critic_reward}", "false")),
    flat(read("{async_train,dynamic_filtering,use_dynamic_batch}", "false").since(V0_7_2)),
    flat(read("{agent_func_path,vllm_generate_batch_size,entropy_loss_coef,rollout_max_tokens_per_gpu}", "").since(V0_7_2)),
    flat(read("train_max_tokens_per_gpu", "16192").since(V0_7_2)),
    flat(read("async_queue_size", "1").since(V0_8_11)),
    flat(read("partial_rollout", "false").since(V0_9_2)),
    flat(read("{vllm_num_engines,pretrain,critic_pretrain,reward_pretrain,remote_rm_url,eval_dataset}", "")),
    flat(read("{vllm_tensor_parallel_size,n_samples_per_prompt,max_epochs,ring_attn_size,temperature}", "1")),
    flat(read("vllm_gpu_memory_utilization", "0.95")),
    flat(read("{vllm_enable_sleep,enforce_eager,adam_offload,deepspeed_enable_sleep,ref_reward_offload}", "false")),
    flat(read("{overlap_comm,gradient_checkpointing,use_liger_kernel,packing_samples}", "false")),
    flat(read("advantage_estimator", "gae")),
    flat(read("init_kl_coef", "0.01")),
    flat(read("zero_stage", "2")),
    read("bf16", "false").before(V0_9_2),
    flat(read("param_dtype", "bf16").since(V0_9_2)),
    read("flash_attn", "false").before(V0_8_11),
    flat(read("attn_implementation", "flash_attention_2").since(V0_7_2)),
    flat(read("{lora_rank,lora_dropout}", "0")),
    flat(read("target_modules", "all-linear")),
    flat(read("max_images_per_prompt", "0").since(V0_10_0)),
    flat(read("freeze_visual_encoder", "false").since(V0_10_0)),
    flat(read("rollout_batch_size", "1024")),
    flat(read("train_batch_size", "128")),
    read("micro_train_batch_size", "4").before(V0_10_0),
    read("micro_rollout_batch_size", "8").before(V0_10_0),
    flat(read("micro_{train,rollout}_batch_size", "1").since(V0_10_0)),
    read("{prompt,generate}_max_len", "1024").before(V0_9_8),
    read("max_len", "").before(V0_9_8),
    flat(read("max_len", "2048").since(V0_9_8)),
    flat(read("{save,eval}_steps", "-1")),

    // It is within `max_len`.
    flat(harmless("max_new_tokens").since(V0_9_8)),
    // The other data's pass follows each micro-batch, and is as large at most.
    harmless("pretrain_{data,data_probs,split}").before(V0_7_2),
    flat(harmless("{target_modules.*,lora_alpha,ring_head_stride,gradient_checkpointing_use_reentrant,actor_init_on_gpu,value_head_prefix}")),
    flat(harmless("{vllm_sync_backend,vllm_sync_with_ray,enable_prefix_caching,enable_vllm_is_correction,vllm_is_correction_type,use_icepop}")),
    flat(harmless("{vllm_is_truncated_threshold,eps_clip_low_high,adam_betas,reward_clip_range,dynamic_filtering_reward_range}{,.*}")),
    flat(harmless("{logging_steps,ckpt_path,save_path,save_hf_ckpt,disable_ds_ckpt,max_ckpt_num,max_ckpt_mem,load_checkpoint,best_metric_key}")),
    flat(harmless("{use_ds_universal_ckpt,save_value_network,disable_fast_tokenizer,dataloader_num_workers,ema_beta,num_episodes,max_samples}")),
    flat(harmless("{max_norm,l2,ptx_coef,eps_clip,dual_clip,value_clip,lambd,gamma,normalize_reward,top_p,seed,full_determinism,freezing_actor_steps}")),
    flat(harmless("{actor_learning_rate,critic_learning_rate,lr_warmup_ratio,lr_scheduler,policy_loss_type,aux_loss_coef,no_advantage_std_norm}")),
    flat(harmless("{kl_target,kl_horizon,kl_estimator,use_kl_estimator_k3,use_kl_loss,overlong_buffer_len,overlong_penalty_factor,stop_properly_penalty_coef}")),
    flat(harmless("{prompt_data,prompt_data_probs,prompt_split,eval_split,eval_temperature,eval_n_samples_per_prompt}")),
    flat(harmless("{input_key,label_key,image_key,input_template,apply_chat_template,perf}")),
    flat(harmless("{use_wandb,wandb_org,wandb_group,wandb_project,wandb_run_name,use_tensorboard}")),
    harmless("{local_rank,use_ms}"),
];

#[rustfmt::skip]
pub(super) const DOTTED: &[Row] = &[
    dotted(only("ds.tensor_parallel_size", "1", TENSOR_PARALLEL)),
    dotted(only("ds.zpg", "1", HIERARCHICAL)),
    dotted(never("ds.deepcompile", COMPILED)),
    dotted(never("train.enable_ema", AVERAGE)),
    dotted(never("ds.load_in_4bit", QUANTISED)),
    dotted(only("ds.grad_accum_dtype", "{bf16,fp16}", WIDE_GRADIENTS)),
    dotted(only("{actor,critic}.optim", "adam", "an optimizer other than Adam")),
    dotted(only("ds.experts_implementation", "{eager,grouped_mm}", "this kernel for experts")),

    dotted(read("{actor,ref,critic,reward}.num_nodes", "1")),
    dotted(read("{actor,ref,critic,reward}.num_gpus_per_node", "8")),
    dotted(read("{actor,critic,reward}.model_name_or_path", "")),
    dotted(read("train.colocate_{all,actor_ref,critic_reward}", "false")),
    dotted(read("train.{async,partial_rollout,dynamic_batch}_enable", "false")),
    dotted(read("train.{async_queue_size,micro_batch_size,max_epochs}", "1")),
    dotted(read("train.batch_size", "128")),
    dotted(read("train.max_tokens_per_gpu", "16192")),
    dotted(read("{train.agent_func_path,reward.remote_url,actor.entropy_coef,eval.dataset,vllm.num_engines}", "")),
    dotted(read("vllm.tensor_parallel_size", "1")),
    dotted(read("vllm.gpu_memory_utilization", "0.95")),
    dotted(read("vllm.{enable_sleep,enforce_eager}", "false")),
    dotted(read("algo.advantage.estimator", "gae")),
    dotted(read("algo.kl.init_coef", "0.01")),
    dotted(read("{algo.dynamic_filtering_enable,ref.offload,reward.offload}", "false")),
    dotted(read("actor.{gradient_checkpointing_enable,freeze_visual_encoder}", "false")),
    dotted(read("ds.zero_stage", "2")),
    dotted(read("ds.param_dtype", "bf16")),
    dotted(read("ds.{adam_offload,enable_sleep,overlap_comm,use_liger_kernel,packing_samples}", "false")),
    dotted(read("ds.attn_implementation", "flash_attention_2")),
    dotted(read("ds.ring_attn_size", "1")),
    dotted(read("{ds.lora.rank,ds.lora.dropout,data.max_images_per_prompt}", "0")),
    dotted(read("ds.lora.target_modules", "all-linear")),
    dotted(read("rollout.batch_size", "1024")),
    dotted(read("rollout.{n_samples_per_prompt,micro_batch_size,temperature}", "1")),
    dotted(read("rollout.{vllm_generate_batch_size,max_tokens_per_gpu}", "")),
    dotted(read("data.max_len", "2048")),
    dotted(read("{ckpt.save_steps,eval.steps}", "-1")),

    dotted(harmless("vllm.{sync_backend,sync_with_ray,enable_prefix_caching}")),
    dotted(harmless("algo.advantage.{is_correction_enable,is_correction_threshold,is_correction_threshold.*,is_correction_type,lambd,gamma,no_std_norm}")),
    dotted(harmless("algo.{kl.target,kl.horizon,kl.estimator,kl.use_loss,dynamic_filtering_range,dynamic_filtering_range.*}")),
    dotted(harmless("ckpt.{path,output_dir,save_hf,disable_ds,max_num,max_mem,load_enable,best_metric_key}")),
    dotted(harmless("ds.{use_universal_ckpt,lora.alpha,lora.target_modules.*,ring_attn_head_stride,value_head_prefix}")),
    dotted(harmless("data.{disable_fast_tokenizer,dataloader_num_workers,max_samples,prompt_dataset,prompt_probs,prompt_split}")),
    dotted(harmless("data.{input_key,label_key,image_key,input_template,apply_chat_template}")),
    dotted(harmless("{train.ema_beta,train.num_episodes,train.seed,train.full_determinism_enable,rollout.max_new_tokens,rollout.top_p}")),
    dotted(harmless("actor.{gradient_checkpointing_reentrant,eps_clip,eps_clip_low_high,eps_clip_low_high.*,dual_clip,policy_loss_type,aux_loss_coef}")),
    dotted(harmless("{actor,critic}.{adam.lr,adam.betas,adam.betas.*,adam.eps,adam.weight_decay,muon.*,lr_scheduler,lr_warmup_ratio,min_lr_ratio,max_norm}")),
    dotted(harmless("critic.{value_clip,freezing_steps,save_value_network}")),
    dotted(harmless("reward.{normalize_enable,clip_range,clip_range.*,overlong_buffer_len,overlong_penalty_factor,stop_properly_penalty_coef}")),
    dotted(harmless("eval.{split,temperature,n_samples_per_prompt}")),
    dotted(harmless("logger.{logging_steps,tensorboard_dir,wandb.key,wandb.org,wandb.group,wandb.project,wandb.run_name}")),
];

/// OpenRLHF stops at any other flag, so it is a fork's own.
pub(super) const OTHERS: &[Row] = &[watched("*")];
