//! verl's keys for Megatron, from `_generated_ppo_megatron_trainer.yaml` of each release. The keys
//! inside its free-form tables are Megatron's own, which `backends::megatron` judges.

use super::super::releases::{V0_6, V0_7, V0_7_1, V0_8, V0_9};
use crate::recipe::table::{Row, harmless, never, only, read};

/// The defaults of shared keys that `ppo_megatron_trainer.yaml` changes.
pub(in super::super) const FILE_DEFAULTS: &[Row] =
    &[read("actor_rollout_ref.rollout.tensor_model_parallel_size", "1").before(V0_6)];

#[rustfmt::skip]
pub(in super::super) const KEYS: &[Row] = &[
    // The layout.
    read("{actor_rollout_ref.actor,critic,reward_model}.megatron.{tensor_model,pipeline_model,expert_model,context}_parallel_size", "1"),
    read("{actor_rollout_ref.actor,critic,reward_model}.megatron.{expert_tensor,virtual_pipeline_model}_parallel_size", ""),
    read("actor_rollout_ref.ref.megatron.{tensor_model,pipeline_model,expert_model,context}_parallel_size", "1").before(V0_7),
    read("actor_rollout_ref.ref.megatron.{expert_tensor,virtual_pipeline_model}_parallel_size", "").before(V0_7),
    read("actor_rollout_ref.ref.megatron.tensor_model_parallel_size", "${actor_rollout_ref.actor.megatron.tensor_model_parallel_size}"),
    read("actor_rollout_ref.ref.megatron.pipeline_model_parallel_size", "${actor_rollout_ref.actor.megatron.pipeline_model_parallel_size}"),
    read("actor_rollout_ref.ref.megatron.expert_model_parallel_size", "${actor_rollout_ref.actor.megatron.expert_model_parallel_size}"),
    read("actor_rollout_ref.ref.megatron.context_parallel_size", "${actor_rollout_ref.actor.megatron.context_parallel_size}"),
    read("actor_rollout_ref.ref.megatron.expert_tensor_parallel_size", "${actor_rollout_ref.actor.megatron.expert_tensor_parallel_size}"),
    read("actor_rollout_ref.ref.megatron.virtual_pipeline_model_parallel_size", "${actor_rollout_ref.actor.megatron.virtual_pipeline_model_parallel_size}"),
    read("{actor_rollout_ref.actor,actor_rollout_ref.ref,critic,reward_model}.megatron.sequence_parallel", "true"),
    read("{actor_rollout_ref.actor,critic}.megatron.use_distributed_optimizer", "true"),

    // Offload.
    read("{actor_rollout_ref.actor,critic,reward_model}.megatron.param_offload", "false"),
    read("{actor_rollout_ref.actor,critic}.megatron.{optimizer,grad}_offload", "false"),
    read("actor_rollout_ref.ref.megatron.param_offload", "false").before(V0_7),
    read("actor_rollout_ref.ref.megatron.param_offload", "${actor_rollout_ref.actor.megatron.param_offload}"),

    // The library that builds the model.
    read("{actor_rollout_ref.actor,critic}.megatron.use_mbridge", "false").before(V0_7),
    read("{actor_rollout_ref.actor,critic}.megatron.use_mbridge", "true"),
    read("{actor_rollout_ref.actor,critic}.megatron.vanilla_mbridge", "true").since(V0_7).before(V0_9),
    read("{actor_rollout_ref.actor,critic}.megatron.vanilla_mbridge", "false").since(V0_9),
    read("{actor_rollout_ref.ref,reward_model}.megatron.use_mbridge", "${actor_rollout_ref.actor.megatron.use_mbridge}"),
    read("{actor_rollout_ref.ref,reward_model}.megatron.vanilla_mbridge", "${actor_rollout_ref.actor.megatron.vanilla_mbridge}").since(V0_7),
    read("{actor_rollout_ref.actor,actor_rollout_ref.ref,critic,reward_model}.megatron.dtype", "bfloat16").since(V0_6),

    // Passes.
    read("{actor_rollout_ref.actor,critic}.megatron.use_remove_padding", "true").since(V0_7),
    read("{actor_rollout_ref.ref,reward_model}.megatron.use_remove_padding", "${actor_rollout_ref.actor.megatron.use_remove_padding}").since(V0_7),
    read("actor_rollout_ref.actor.megatron.entropy_from_logits_with_chunking", "${actor_rollout_ref.actor.entropy_from_logits_with_chunking}").since(V0_9),

    // The optimizer.
    read("{actor_rollout_ref.actor,critic}.optim.use_precision_aware_optimizer", "false").since(V0_9),
    read("{actor_rollout_ref.actor,critic}.optim.{main_grads,exp_avg,exp_avg_sq}_dtype", "fp32").since(V0_9),

    // Adapters.
    read("{actor_rollout_ref,critic}.model.lora.target_modules.*", ""),

    // What is not modelled.
    never("*.megatron.use_megatron_fsdp", "Megatron-FSDP").since(V0_8),
    never("*.megatron.dynamic_context_parallel", "dynamic context parallelism").since(V0_8),
    never("*.optim.use_layer_wise_distributed_optimizer", "a layer-wise optimizer, such as Muon"),
    never("*.megatron.override_mcore_model_config.*", "a change to Megatron's model"),
    only("{actor_rollout_ref.actor,actor_rollout_ref.ref,critic,reward_model}.megatron.dtype", "{bf16,bfloat16,fp16,float16}", "Megatron in fp32").since(V0_6),
    only("*.model.lora.type", "{lora,vlm_lora,canonical_lora}", "this kind of adapter"),
    only("{actor_rollout_ref.actor,critic}.megatron.forward_only", "false", "a trained model without an optimizer"),

    // What does nothing to a GPU's memory, or to the order of moves.
    harmless("*.megatron.override_{transformer,ddp}_config{,.*}"),
    harmless("*.megatron.{override_mcore_model_config,strategy,max_seqlen_per_dp_cp_rank,pad_bshd_to_minibatch_max}"),
    harmless("*.megatron.{use_dist_checkpointing,dist_checkpointing_*,dist_ckpt_optim_fully_reshardable,distrib_optim_fully_reshardable_mem_efficient}"),
    harmless("{actor_rollout_ref.ref,reward_model}.megatron.{grad_offload,optimizer_offload,use_distributed_optimizer}"),
    harmless("{actor_rollout_ref.actor,actor_rollout_ref.ref,critic,reward_model}.load_weight"),
    harmless("{critic,reward_model}.nccl_timeout"),
    harmless("{actor_rollout_ref.actor,actor_rollout_ref.ref,critic,reward_model}.profile{,.*}"),
    harmless("*.override_config.{model_config,moe_config,moe_config.freeze_moe_router}"),
    // Fields of verl's config class that it fills in from other keys.
    harmless("*.megatron.{max_token_len_per_gpu,micro_batch_size_per_gpu,infer_*,use_dynamic_bsz,use_fused_kernels}").since(V0_7_1),
];
