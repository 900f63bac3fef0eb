//! The two names of each setting that the recipe reads: the flat one, and the dotted one of 0.10.2.

use super::releases::OpenRlhf;
use crate::Refusal;
use crate::recipe::keys::Keys;
use crate::recipe::tunables::Override;

#[derive(Clone, Copy)]
pub(super) struct Name(&'static str, &'static str);

/// The nodes of one role, and its GPUs on each.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub nodes: Name,
    pub gpus_each: Name,
}

macro_rules! group {
    ($role:literal) => {
        Group {
            nodes: Name(concat!($role, "_num_nodes"), concat!($role, ".num_nodes")),
            gpus_each: Name(
                concat!($role, "_num_gpus_per_node"),
                concat!($role, ".num_gpus_per_node"),
            ),
        }
    };
}

pub(super) const ACTOR_GROUP: Group = group!("actor");
pub(super) const REFERENCE_GROUP: Group = group!("ref");
pub(super) const CRITIC_GROUP: Group = group!("critic");
pub(super) const REWARD_GROUP: Group = group!("reward");

pub(super) const COLOCATE_ALL: Name = Name("colocate_all_models", "train.colocate_all");
pub(super) const COLOCATE_REFERENCE: Name = Name("colocate_actor_ref", "train.colocate_actor_ref");
pub(super) const COLOCATE_REWARD: Name =
    Name("colocate_critic_reward", "train.colocate_critic_reward");
pub(super) const ASYNC: Name = Name("async_train", "train.async_enable");
pub(super) const QUEUE: Name = Name("async_queue_size", "train.async_queue_size");
pub(super) const PARTIAL_ROLLOUT: Name = Name("partial_rollout", "train.partial_rollout_enable");

pub(super) const ENGINES: Name = Name("vllm_num_engines", "vllm.num_engines");
pub(super) const ENGINE_RANKS: Name =
    Name("vllm_tensor_parallel_size", "vllm.tensor_parallel_size");
pub(super) const FRACTION: Name =
    Name("vllm_gpu_memory_utilization", "vllm.gpu_memory_utilization");
pub(super) const ENGINE_SLEEP: Name = Name("vllm_enable_sleep", "vllm.enable_sleep");
pub(super) const EAGER: Name = Name("enforce_eager", "vllm.enforce_eager");

pub(super) const ACTOR: Name = Name("pretrain", "actor.model_name_or_path");
pub(super) const CRITIC: Name = Name("critic_pretrain", "critic.model_name_or_path");
pub(super) const REWARD: Name = Name("reward_pretrain", "reward.model_name_or_path");
pub(super) const REMOTE_REWARD: Name = Name("remote_rm_url", "reward.remote_url");
pub(super) const AGENT: Name = Name("agent_func_path", "train.agent_func_path");
pub(super) const ESTIMATOR: Name = Name("advantage_estimator", "algo.advantage.estimator");
pub(super) const KL: Name = Name("init_kl_coef", "algo.kl.init_coef");
pub(super) const RING_STRIDE: Name = Name("ring_head_stride", "ds.ring_attn_head_stride");
pub(super) const ENTROPY: Name = Name("entropy_loss_coef", "actor.entropy_coef");
pub(super) const TEMPERATURE: Name = Name("temperature", "rollout.temperature");
pub(super) const FILTERING: Name = Name("dynamic_filtering", "algo.dynamic_filtering_enable");

pub(super) const STAGE: Name = Name("zero_stage", "ds.zero_stage");
pub(super) const DTYPE: Name = Name("param_dtype", "ds.param_dtype");
pub(super) const ADAM_OFFLOAD: Name = Name("adam_offload", "ds.adam_offload");
pub(super) const TRAINER_SLEEP: Name = Name("deepspeed_enable_sleep", "ds.enable_sleep");
pub(super) const REFERENCE_OFFLOAD: Name = Name("ref_reward_offload", "ref.offload");
pub(super) const REWARD_OFFLOAD: Name = Name("ref_reward_offload", "reward.offload");
pub(super) const OVERLAP: Name = Name("overlap_comm", "ds.overlap_comm");
pub(super) const CHECKPOINTING: Name =
    Name("gradient_checkpointing", "actor.gradient_checkpointing_enable");
pub(super) const ATTENTION: Name = Name("attn_implementation", "ds.attn_implementation");
pub(super) const LIGER: Name = Name("use_liger_kernel", "ds.use_liger_kernel");
pub(super) const LORA_RANK: Name = Name("lora_rank", "ds.lora.rank");
pub(super) const LORA_TARGETS: Name = Name("target_modules", "ds.lora.target_modules");
pub(super) const LORA_DROPOUT: Name = Name("lora_dropout", "ds.lora.dropout");
pub(super) const IMAGES: Name = Name("max_images_per_prompt", "data.max_images_per_prompt");
pub(super) const FROZEN_TOWER: Name = Name("freeze_visual_encoder", "actor.freeze_visual_encoder");

pub(super) const PROMPTS: Name = Name("rollout_batch_size", "rollout.batch_size");
pub(super) const GENERATED_PROMPTS: Name =
    Name("vllm_generate_batch_size", "rollout.vllm_generate_batch_size");
pub(super) const SAMPLES: Name = Name("n_samples_per_prompt", "rollout.n_samples_per_prompt");
pub(super) const TRAIN_BATCH: Name = Name("train_batch_size", "train.batch_size");
pub(super) const MICRO_BATCH: Name = Name("micro_train_batch_size", "train.micro_batch_size");
pub(super) const FORWARD_BATCH: Name = Name("micro_rollout_batch_size", "rollout.micro_batch_size");
pub(super) const EPOCHS: Name = Name("max_epochs", "train.max_epochs");
pub(super) const MAX_LENGTH: Name = Name("max_len", "data.max_len");
pub(super) const PACKING: Name = Name("packing_samples", "ds.packing_samples");
pub(super) const RING: Name = Name("ring_attn_size", "ds.ring_attn_size");
pub(super) const DYNAMIC: Name = Name("use_dynamic_batch", "train.dynamic_batch_enable");
pub(super) const BUDGET: Name = Name("train_max_tokens_per_gpu", "train.max_tokens_per_gpu");
pub(super) const FORWARD_BUDGET: Name =
    Name("rollout_max_tokens_per_gpu", "rollout.max_tokens_per_gpu");

pub(super) const SAVE_STEPS: Name = Name("save_steps", "ckpt.save_steps");
pub(super) const EVAL_STEPS: Name = Name("eval_steps", "eval.steps");
pub(super) const EVAL_DATA: Name = Name("eval_dataset", "eval.dataset");

/// A launch's settings, under the names that one release has for them.
#[derive(Clone, Copy)]
pub(super) struct Flags<'a> {
    pub keys: &'a Keys<'a>,
    pub release: &'a OpenRlhf,
}

impl Flags<'_> {
    pub(super) fn key(self, Name(flat, dotted): Name) -> &'static str {
        if self.release.has_dotted_flags { dotted } else { flat }
    }

    pub(super) fn is_set(self, name: Name) -> bool {
        self.keys.is_set(self.key(name))
    }

    pub(super) fn is_on(self, name: Name) -> Result<bool, Refusal> {
        self.keys.flag(self.key(name))
    }

    pub(super) fn word(self, name: Name) -> Result<String, Refusal> {
        self.keys.word(self.key(name))
    }

    pub(super) fn number(self, name: Name) -> Result<f64, Refusal> {
        self.keys.number(self.key(name))
    }

    pub(super) fn count(self, name: Name) -> Result<u32, Refusal> {
        self.keys.count(self.key(name))
    }

    pub(super) fn positive(self, name: Name) -> Result<Option<u32>, Refusal> {
        self.keys.positive(self.key(name))
    }

    pub(super) fn set(self, name: Name, value: impl ToString) -> Override {
        Override::new(self.key(name), value)
    }
}
