//! How verl's releases differ. Each is written as its changes to its neighbour nearer to 0.5.

use super::code::{self, RolloutCode};
use super::loops::ApartLoops;
use super::megatron::{self, MegatronHabits};
use super::sglang::{self as on_sglang, SglangHabits};
use crate::Version;
use crate::backends::engines::sglang::sglang;
use crate::backends::engines::vllm::vllm;
use crate::frameworks::Release;
use crate::recipe::lengths::Balancing;

pub(super) const V0_1: Version = Version([0, 1, 0]);
pub(super) const V0_2: Version = Version([0, 2, 0]);
pub(super) const V0_3: Version = Version([0, 3, 0]);
pub(super) const V0_4: Version = Version([0, 4, 0]);
pub(super) const V0_5: Version = Version([0, 5, 0]);
pub(super) const V0_6: Version = Version([0, 6, 0]);
pub(super) const V0_6_1: Version = Version([0, 6, 1]);
pub(super) const V0_7: Version = Version([0, 7, 0]);
pub(super) const V0_7_1: Version = Version([0, 7, 1]);
pub(super) const V0_8: Version = Version([0, 8, 0]);
pub(super) const V0_9: Version = Version([0, 9, 0]);
pub(super) const V0_9_1: Version = Version([0, 9, 1]);
pub(super) const AFTER_0_9_1: Version = Version([0, 9, 2]);

pub(super) const RELEASES: &[Release] = &[
    Release {
        name: "0.1",
        since: V0_1,
        engines: &[vllm([0, 6, 3])],
        only_by_name: true,
        recipe: &VERL_0_1,
    },
    Release {
        name: "0.2",
        since: V0_2,
        engines: &[vllm([0, 6, 3])],
        only_by_name: true,
        recipe: &VERL_0_2,
    },
    Release {
        name: "0.3",
        since: V0_3,
        engines: &[vllm([0, 6, 3]), vllm([0, 8, 2])],
        only_by_name: true,
        recipe: &VERL_0_3,
    },
    Release {
        name: "0.4",
        since: V0_4,
        engines: &[vllm([0, 8, 5])],
        only_by_name: true,
        recipe: &VERL_0_4,
    },
    Release {
        name: "0.5",
        since: V0_5,
        engines: &[vllm([0, 8, 5]), vllm([0, 10, 0]), sglang([0, 4, 6]), sglang([0, 4, 8])],
        only_by_name: false,
        recipe: &VERL_0_5,
    },
    Release {
        name: "0.6",
        since: V0_6,
        engines: &[vllm([0, 11, 0]), sglang([0, 5, 5])],
        only_by_name: false,
        recipe: &VERL_0_6,
    },
    Release {
        name: "0.7.0",
        since: V0_7,
        engines: &[vllm([0, 11, 0]), sglang([0, 5, 6])],
        only_by_name: true,
        recipe: &VERL_0_7_0,
    },
    Release {
        name: "0.7",
        since: V0_7_1,
        engines: &[vllm([0, 11, 0]), sglang([0, 5, 6])],
        only_by_name: false,
        recipe: &VERL_0_7_1,
    },
    Release {
        name: "0.8",
        since: V0_8,
        engines: &[vllm([0, 11, 0]), sglang([0, 5, 8])],
        only_by_name: false,
        recipe: &VERL_0_8,
    },
    Release {
        name: "0.9.0",
        since: V0_9,
        engines: &[vllm([0, 24, 0]), sglang([0, 5, 12])],
        only_by_name: false,
        recipe: &VERL_0_9_0,
    },
    Release {
        name: "0.9",
        since: V0_9_1,
        engines: &[vllm([0, 24, 0]), sglang([0, 5, 12])],
        only_by_name: true,
        recipe: &VERL_0_9_1,
    },
    Release {
        name: "main",
        since: AFTER_0_9_1,
        engines: &[vllm([0, 24, 0]), sglang([0, 5, 12])],
        only_by_name: false,
        recipe: &VERL_MAIN,
    },
];

/// What one release of verl does.
pub(super) struct Verl {
    /// The published version whose source the moves cite.
    pub read_in: &'static str,
    pub rollout_code: RolloutCode,
    pub workers: Workers,
    pub reward_model: RewardModel,
    /// `None` where its Megatron workers are not modelled.
    pub megatron: Option<MegatronHabits>,
    pub sglang: SglangHabits,
    pub apart_loops: ApartLoops,
    pub has_fsdp2: bool,
    /// FSDP heeds `fsdp_size`, where it sharded over all GPUs.
    pub heeds_shard_count: bool,
    /// A reference is built even if nothing needs its log-probs.
    pub always_has_reference: bool,
    /// Frozen models are under FSDP's CPU offload, whatever their `param_offload` says.
    pub streams_frozen_models: bool,
    /// Every pass takes the entropy, even the reference's and an update with a coefficient of 0.
    pub always_takes_entropy: bool,
    pub micro_batch_size: MicroBatchSize,
    /// The critic's mini-batch counts prompts, as the actor's does, and not sequences.
    pub critic_counts_prompts: bool,
    /// An update heeds `ppo_epochs`.
    pub repeats_epochs: bool,
    /// The driver asserts that a batch holds a mini-batch.
    pub checks_mini_batch: bool,

    /// The sequences of a step must divide among the GPUs even with `use_dynamic_bsz`.
    pub dynamic_batch_must_divide: bool,
    /// The engine workers pad a batch for a pass without gradients, so its size need not divide.
    pub pads_inference_batches: bool,
    /// The driver of `ray_trainer.py` sorts each rank's sequences by length.
    pub sorts_by_length: bool,
    pub balancing: Balancing,
    /// It turns PyTorch's expandable segments on after each sync, and off before the next.
    pub expands_segments: bool,
    pub deferred_reduction: DeferredReduction,
    /// FSDP1 heeds `reshard_after_forward`, as FSDP2 always has.
    pub fsdp1_heeds_reshard_flag: bool,
    /// FSDP2 wraps an untied head apart from the embedding.
    pub wraps_head_alone: bool,
    /// `override_config` chooses the attention, where it was always FlashAttention.
    pub heeds_attention: bool,
    pub temperature: Temperature,
    pub entropy_chunking_flag: EntropyChunkingFlag,
    pub critic_keys: CriticKeys,
    /// `trainer.use_v1` chooses the v1 driver. That sorts nothing, and trains the critic with the
    /// token budget that is meant for inference.
    pub has_v1_driver: bool,
    /// The legacy workers read `ref.model.path`.
    pub reads_reference_path: bool,
    /// The config lists the reference's `model_dtype`, as fp32.
    pub lists_reference_dtype: bool,

    /// It has its own copy of the worker of vLLM before 0.7, and `free_cache_engine` is only for
    /// that. A later vLLM always sleeps.
    pub wraps_old_vllm: bool,
    pub prefill: Prefill,
    /// The rollout engine is a server, whatever `rollout.mode` says.
    pub rollout_is_always_server: bool,
    pub rollout_has_own_process: bool,
    /// An unset `max_model_len` is the model's positions and not prompt plus response, and a larger
    /// one is refused.
    pub max_length_follows_positions: bool,
    /// A rollout server puts the default in place of the user's `max_model_len`.
    pub server_overwrites_max_length: bool,
    pub sleep_level: SleepLevel,
    /// The engine is told `max_num_seqs`, where it kept its own default.
    pub passes_max_sequences: bool,
    /// vLLM on GPUs of its own gives up its KV pool for a sync, as SGLang does.
    pub frees_vllm_pool_apart: bool,

    pub actor_leaves: ActorLeaves,
    /// Under FSDP1, a `load_format` with `hf` in it has every rank gather the whole state dict.
    pub has_whole_export: bool,
    /// The weights are synced at the end of a step, and not before each generation.
    pub syncs_at_end_of_step: bool,
    /// The actor is offloaded before its exported state dict is sent.
    pub offloads_before_sync: bool,
    /// The legacy workers export a model that has an adapter as a copy on the host.
    pub exports_lora_to_host: bool,
    /// The engine workers empty the allocator's cache before a hand-over, as the legacy ones do.
    pub trims_before_hand_over: bool,
    /// The engine workers wake the engine's weights before they export the actor's.
    pub wakes_before_export: bool,
    /// Full-parameter FSDP2 leaves an offloaded actor on the host, and sends a tensor at a time.
    pub streams_fsdp2_export: bool,
    /// Tensors are packed into a bucket on the GPU.
    pub has_sync_bucket: bool,
    /// Under FSDP1 `layered_summon` finds no adapter, and falls back to PEFT's state dict.
    pub layered_summon_falls_back: bool,
}

/// What a number of sequences in a micro-batch means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MicroBatchSize {
    /// There is no `_per_gpu` form, and the actor and the reference multiply it by `rollout.n`.
    CountsPrompts,
    /// A mini-batch must divide by it, unless it is given for each GPU.
    MayBeUneven,
    /// A mini-batch must divide by it.
    Even,
}

/// What the engine is told of `max_num_batched_tokens` and chunked prefill.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Prefill {
    NotPassed,
    Passed,
    /// With chunked prefill, verl also asserts that one forward holds a whole sequence.
    Checked,
}

/// When an actor with `param_offload` leaves the GPU to its engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ActorLeaves {
    /// After the generation. It is also there when the engine starts.
    AfterGeneration,
    /// After the sync, for which the whole engine wakes. It is also there when the engine starts.
    AfterWholeWake,
    /// After the sync, and before the KV pool wakes.
    BeforeKvWakes,
}

/// When gradients are reduced only after a mini-batch's last micro-batch.
pub(super) enum DeferredReduction {
    Never,
    Always,
    /// With `use_no_sync_for_gradient_accumulation`.
    ByFlag,
    /// As either of the last two, unless the launch sets that flag, which older builds refuse.
    AlwaysOrByFlag,
}

/// How logits are divided by the temperature.
pub(super) enum Temperature {
    InPlace,
    IntoCopy,
    /// Into a copy, unless it is 1.
    UnlessOne,
    /// As either of the last two. Builds of the main branch do both under one version number.
    PerhapsUnlessOne,
}

/// Which workers hold the trained models.
pub(super) enum Workers {
    /// Those of `fsdp_workers.py`, which pad every sequence to the full width.
    Legacy,
    /// Those, unless `trainer.use_legacy_worker_impl=disable`.
    LegacyUnlessDisabled,
    /// Those of `engine_workers.py`.
    Engine,
}

/// What runs a reward model.
pub(super) enum RewardModel {
    FsdpWorker,
    /// A server, unless `reward_model.use_reward_loop=false`.
    ServerUnlessDisabled,
    Server,
}

/// Where the actor's `entropy_from_logits_with_chunking` is read.
pub(super) enum EntropyChunkingFlag {
    /// Directly under `actor`.
    Outer,
    /// Under `actor.fsdp_config`.
    Inner,
    /// There too, but that key follows the outer one unless it is set.
    InnerIfSet,
}

/// The level at which the rollout engine sleeps.
pub(super) enum SleepLevel {
    One,
    TwoUnlessLayeredSummon,
    TwoUnlessAdapter,
}

/// The critic's keys, which 0.8 renamed.
pub(super) struct CriticKeys {
    pub fsdp_prefix: &'static str,
    pub forward_sequences: &'static str,
    pub forward_budget: &'static str,
}

const VERL_0_5: Verl = Verl {
    read_in: "verl 0.5.0",
    rollout_code: code::ROLLOUT_0_5,
    workers: Workers::Legacy,
    reward_model: RewardModel::FsdpWorker,
    megatron: Some(megatron::HABITS_0_5),
    sglang: on_sglang::HABITS_0_5,
    apart_loops: ApartLoops::OneStepRecipe,
    has_fsdp2: true,
    heeds_shard_count: true,
    always_has_reference: false,
    streams_frozen_models: true,
    always_takes_entropy: false,
    micro_batch_size: MicroBatchSize::Even,
    critic_counts_prompts: true,
    repeats_epochs: true,
    checks_mini_batch: true,
    dynamic_batch_must_divide: true,
    pads_inference_batches: false,
    sorts_by_length: false,
    balancing: Balancing::Tokens,
    expands_segments: false,
    deferred_reduction: DeferredReduction::Never,
    fsdp1_heeds_reshard_flag: false,
    wraps_head_alone: false,
    heeds_attention: false,
    temperature: Temperature::InPlace,
    entropy_chunking_flag: EntropyChunkingFlag::Outer,
    critic_keys: CriticKeys {
        fsdp_prefix: "critic.model.fsdp_config",
        forward_sequences: "critic.forward_micro_batch_size",
        forward_budget: "critic.forward_max_token_len_per_gpu",
    },
    has_v1_driver: false,
    reads_reference_path: false,
    lists_reference_dtype: false,
    wraps_old_vllm: false,
    prefill: Prefill::Checked,
    rollout_is_always_server: false,
    rollout_has_own_process: false,
    max_length_follows_positions: false,
    server_overwrites_max_length: false,
    sleep_level: SleepLevel::One,
    passes_max_sequences: false,
    frees_vllm_pool_apart: false,
    actor_leaves: ActorLeaves::BeforeKvWakes,
    has_whole_export: true,
    syncs_at_end_of_step: false,
    offloads_before_sync: false,
    exports_lora_to_host: false,
    trims_before_hand_over: true,
    wakes_before_export: false,
    streams_fsdp2_export: false,
    has_sync_bucket: false,
    layered_summon_falls_back: false,
};

const VERL_0_4: Verl = Verl {
    read_in: "verl 0.4.1",
    megatron: None,
    apart_loops: ApartLoops::None,
    wraps_old_vllm: true,
    ..VERL_0_5
};

const VERL_0_3: Verl = Verl {
    read_in: "verl 0.3.0.post1",
    has_fsdp2: false,
    always_has_reference: true,
    always_takes_entropy: true,
    micro_batch_size: MicroBatchSize::MayBeUneven,
    critic_counts_prompts: false,
    actor_leaves: ActorLeaves::AfterWholeWake,
    ..VERL_0_4
};

const VERL_0_2: Verl = Verl {
    read_in: "verl 0.2",
    repeats_epochs: false,
    checks_mini_batch: false,
    prefill: Prefill::Passed,
    actor_leaves: ActorLeaves::AfterGeneration,
    ..VERL_0_3
};

/// The main branch of January 2025, which TinyZero, Logic-RL and Search-R1 carry.
const VERL_0_1: Verl = Verl {
    read_in: "verl 0.1 in Search-R1",
    heeds_shard_count: false,
    streams_frozen_models: false,
    micro_batch_size: MicroBatchSize::CountsPrompts,
    prefill: Prefill::NotPassed,
    ..VERL_0_2
};

const VERL_0_6: Verl = Verl {
    read_in: "verl 0.6.1",
    megatron: Some(megatron::HABITS_0_6),
    sglang: on_sglang::HABITS_0_6,
    apart_loops: ApartLoops::Recipes,
    has_whole_export: false,
    heeds_attention: true,
    rollout_code: code::ROLLOUT_0_6,
    dynamic_batch_must_divide: false,
    sorts_by_length: true,
    expands_segments: true,
    balancing: Balancing::Work,
    reads_reference_path: true,
    lists_reference_dtype: true,
    // `vllm_async_server.py`, line 155. In 0.7.0 it is line 198.
    server_overwrites_max_length: true,
    sleep_level: SleepLevel::TwoUnlessLayeredSummon,
    passes_max_sequences: true,
    offloads_before_sync: true,
    exports_lora_to_host: true,
    ..VERL_0_5
};

const VERL_0_7_0: Verl = Verl {
    read_in: "verl 0.7.0",
    megatron: Some(megatron::HABITS_0_7_0),
    apart_loops: ApartLoops::LastRecipes,
    rollout_code: code::ROLLOUT_0_7_0,
    workers: Workers::LegacyUnlessDisabled,
    reward_model: RewardModel::ServerUnlessDisabled,
    rollout_is_always_server: true,
    max_length_follows_positions: true,
    ..VERL_0_6
};

const VERL_0_7_1: Verl = Verl {
    read_in: "verl 0.7.1",
    megatron: Some(megatron::HABITS_0_7_1),
    apart_loops: ApartLoops::Experimental,
    rollout_code: code::ROLLOUT_0_7_1,
    reward_model: RewardModel::Server,
    rollout_has_own_process: true,
    server_overwrites_max_length: false,
    sleep_level: SleepLevel::TwoUnlessAdapter,
    syncs_at_end_of_step: true,
    trims_before_hand_over: false,
    wakes_before_export: true,
    has_sync_bucket: true,
    ..VERL_0_7_0
};

const VERL_0_8: Verl = Verl {
    read_in: "verl 0.8.0",
    sglang: on_sglang::HABITS_0_8,
    rollout_code: code::ROLLOUT_0_8,
    workers: Workers::Engine,
    fsdp1_heeds_reshard_flag: true,
    entropy_chunking_flag: EntropyChunkingFlag::Inner,
    critic_keys: CriticKeys {
        fsdp_prefix: "critic.fsdp",
        forward_sequences: "critic.ppo_micro_batch_size",
        forward_budget: "critic.ppo_infer_max_token_len_per_gpu",
    },
    ..VERL_0_7_1
};

const VERL_0_9_0: Verl = Verl {
    read_in: "verl 0.9.0",
    megatron: Some(megatron::HABITS_0_9_0),
    sglang: on_sglang::HABITS_0_9,
    rollout_code: code::ROLLOUT_0_9,
    pads_inference_batches: true,
    deferred_reduction: DeferredReduction::Always,
    wraps_head_alone: true,
    temperature: Temperature::IntoCopy,
    entropy_chunking_flag: EntropyChunkingFlag::InnerIfSet,
    has_v1_driver: true,
    trims_before_hand_over: true,
    streams_fsdp2_export: true,
    layered_summon_falls_back: true,
    ..VERL_0_8
};

const VERL_0_9_1: Verl = Verl {
    read_in: "verl 0.9.1",
    megatron: Some(megatron::HABITS_0_9_1),
    frees_vllm_pool_apart: true,
    balancing: Balancing::Strict,
    deferred_reduction: DeferredReduction::ByFlag,
    temperature: Temperature::UnlessOne,
    ..VERL_0_9_0
};

/// Every build since 0.9.0 calls itself 0.10.0.dev0, so the high end allows for the older ones.
const VERL_MAIN: Verl = Verl {
    balancing: Balancing::Work,
    deferred_reduction: DeferredReduction::AlwaysOrByFlag,
    temperature: Temperature::PerhapsUnlessOne,
    ..VERL_0_9_1
};

#[cfg(test)]
mod tests {
    use shardlock_core::Bytes;

    use super::*;
    use crate::frameworks::verl::VERL;
    use crate::read::{Environment, Launch};
    use crate::{Options, Selection};

    #[test]
    fn a_fork_is_a_release_with_a_behaviour_changed() {
        static FORK: Release = Release {
            name: "fork",
            since: V0_6,
            engines: &[vllm([0, 11, 0])],
            only_by_name: true,
            recipe: &Verl { sleep_level: SleepLevel::One, ..VERL_0_6 },
        };
        let arguments = [
            "algorithm.adv_estimator=grpo",
            "actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B",
            "actor_rollout_ref.actor.use_dynamic_bsz=true",
        ];
        let launch = Launch::from_arguments(&arguments.map(String::from), &Environment::new(), &[]);
        let job = |from| {
            let options = Options { from: Some(from), ..Options::new(Bytes::gib(80)) };
            crate::check(&launch, &options).unwrap().job.file.to_string()
        };
        let released = job("verl@0.6".parse().unwrap());
        let forked = job(Selection { framework: &VERL, release: Some(&FORK) });
        assert!(released.contains("sleep rollout level=2"));
        assert_eq!(forked, released.replace(" level=2", ""));
    }
}
