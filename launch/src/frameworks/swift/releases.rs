//! How ms-swift's releases differ, and the functions that make each move.

use crate::Version;
use crate::backends::engines::EngineVersion;
use crate::backends::engines::vllm::vllm;
use crate::frameworks::Release;
use crate::recipe::citation::{Citation, Function};

pub(super) const V3_5: Version = Version([3, 5, 0]);
pub(super) const V3_6: Version = Version([3, 6, 0]);
pub(super) const V3_10: Version = Version([3, 10, 0]);
pub(super) const V4_0: Version = Version([4, 0, 0]);

pub(super) const RELEASES: &[Release] = &[
    release("3.4", Version([3, 1, 0]), &[vllm([0, 8, 5])], &SWIFT_3_4),
    release("3.5", V3_5, &[vllm([0, 8, 5])], &SWIFT_3_5),
    release("3.9", V3_6, &[vllm([0, 8, 5]), vllm([0, 11, 0])], &SWIFT_3_9),
    release("3.12", V3_10, &[vllm([0, 11, 0])], &SWIFT_3_12),
    release("4.4.2", V4_0, &[vllm([0, 11, 0])], &SWIFT_4_4_2),
    release("4.4.3", Version([4, 4, 3]), &[vllm([0, 11, 0])], &SWIFT_4_4_3),
];

const fn release(
    name: &'static str,
    since: Version,
    engines: &'static [EngineVersion],
    recipe: &'static Swift,
) -> Release {
    Release { name, since, engines, only_by_name: false, recipe }
}

/// What one release of ms-swift does.
pub(super) struct Swift {
    /// The published version whose source the moves cite.
    read_in: &'static str,
    /// It is ms-swift 3, which is taken to be meant only if the launch shows a sign of it.
    pub is_version_3: bool,
    /// Some of its versions take `train_type`, which 4.0 renamed and 4.1 dropped.
    pub has_train_type: bool,
    /// Without an adapter, a sync gathers one tensor at a time.
    pub syncs_by_tensor: bool,
    pub engine_place: EnginePlace,
    /// It offloads, wakes all of the engine and then syncs. Later ones sync before they offload.
    pub offloads_before_sync: bool,
    /// `offload_model` moves the reference too.
    pub offloads_reference: bool,
    /// It runs vLLM's older engine, unless a variable asks for the newer.
    pub prefers_vllm_v0: bool,
    /// The offload around the engine's start applies under FSDP2 too. The policy is not yet sharded
    /// then, so the end of that offload moves all of it onto one GPU.
    pub offloads_unsharded_fsdp2: bool,
    /// Some of its versions have GRPO under Megatron, which came in 3.11.
    pub has_megatron: bool,
    /// The start-up checks that all of its versions make.
    pub checks: Checks,
}

/// What decides where the engine runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum EnginePlace {
    /// A server's address, or else the GPUs that the trainer leaves for `num_infer_workers`.
    Workers,
    /// Whether a server's address is given.
    Address,
    /// `vllm_mode`
    Mode,
}

/// Start-up checks, by the version from which they are sure to be made.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Checks {
    Of3_1,
    Of3_6,
    Of4_0,
    Of4_4,
}

/// 4.5.0 is the first version on PyPI that has the change of 4.4.3.
const SWIFT_4_4_3: Swift = Swift {
    read_in: "ms-swift 4.5.0",
    is_version_3: false,
    has_train_type: false,
    syncs_by_tensor: false,
    engine_place: EnginePlace::Mode,
    offloads_before_sync: false,
    offloads_reference: true,
    prefers_vllm_v0: false,
    offloads_unsharded_fsdp2: false,
    has_megatron: true,
    checks: Checks::Of4_4,
};
const SWIFT_4_4_2: Swift = Swift {
    read_in: "ms-swift 4.4.2",
    has_train_type: true,
    offloads_unsharded_fsdp2: true,
    checks: Checks::Of4_0,
    ..SWIFT_4_4_3
};
const SWIFT_3_12: Swift = Swift {
    read_in: "ms-swift 3.9.3",
    is_version_3: true,
    engine_place: EnginePlace::Address,
    checks: Checks::Of3_6,
    ..SWIFT_4_4_2
};
const SWIFT_3_9: Swift = Swift { syncs_by_tensor: true, has_megatron: false, ..SWIFT_3_12 };
const SWIFT_3_5: Swift = Swift {
    read_in: "ms-swift 3.5.3",
    offloads_before_sync: true,
    checks: Checks::Of3_1,
    ..SWIFT_3_9
};
const SWIFT_3_4: Swift = Swift {
    read_in: "ms-swift 3.4.1",
    engine_place: EnginePlace::Workers,
    syncs_by_tensor: false,
    offloads_reference: false,
    prefers_vllm_v0: true,
    ..SWIFT_3_5
};

/// The function that makes a move, in ms-swift 4 and in ms-swift 3.
#[derive(Clone, Copy)]
pub(super) struct Code(Function, Function);

impl Swift {
    pub(super) fn cite(&self, Code(newer, older): Code) -> Citation {
        if self.is_version_3 { older } else { newer }.read_in(self.read_in)
    }
}

const fn rollout(name: &'static str) -> Function {
    Function::new("swift/rlhf_trainers/rollout_mixin.py", name)
}

const fn grpo(name: &'static str) -> Function {
    Function::new("swift/rlhf_trainers/grpo_trainer.py", name)
}

const fn gkd(name: &'static str) -> Function {
    Function::new("swift/rlhf_trainers/gkd_trainer.py", name)
}

const fn old_grpo(name: &'static str) -> Function {
    Function::new("swift/trainers/rlhf_trainer/grpo_trainer.py", name)
}

const fn old_gkd(name: &'static str) -> Function {
    Function::new("swift/trainers/rlhf_trainer/gkd_trainer.py", name)
}

const OLD_INIT: Function = old_grpo("GRPOTrainer.__init__");
const OLD_INFER: Function = old_grpo("GRPOTrainer._fast_infer");
const OLD_GKD_LOSS: Function = old_gkd("GKDTrainer.compute_loss");

pub(super) const LOAD_ACTOR: Code = Code(
    Function::new("swift/pipelines/train/sft.py", "SwiftSft._prepare_model_tokenizer"),
    Function::new("swift/llm/train/sft.py", "SwiftSft._prepare_model_tokenizer"),
);
pub(super) const LOAD_OTHERS: Code = Code(
    Function::new("swift/pipelines/train/rlhf.py", "SwiftRLHF._prepare_model_tokenizer"),
    Function::new("swift/llm/train/rlhf.py", "SwiftRLHF._prepare_model_tokenizer"),
);
pub(super) const LOAD_REFERENCE: Code = Code(
    Function::new("swift/rlhf_trainers/rlhf_mixin.py", "RLHFTrainerMixin.__init__"),
    Function::new("swift/trainers/rlhf_trainer/rlhf_mixin.py", "RLHFTrainerMixin.__init__"),
);
pub(super) const LOAD_REWARD: Code = Code(grpo("GRPOTrainer._prepare_rewards"), OLD_INIT);
pub(super) const LOAD_TEACHER: Code =
    Code(rollout("RolloutTrainerMixin._setup_teacher"), old_gkd("GKDTrainer.__init__"));

pub(super) const LOG_PROBS: Code =
    Code(grpo("GRPOTrainer._prepare_batch_inputs"), old_grpo("GRPOTrainer._prepare_batch_inputs"));
pub(super) const REWARDS: Code =
    Code(grpo("GRPOTrainer._compute_rewards_per_func"), old_grpo("GRPOTrainer._score_completions"));
pub(super) const GRPO_TEACHER: Code =
    Code(grpo("GRPOTrainer._compute_teacher_logps"), OLD_GKD_LOSS);
pub(super) const GKD_TEACHER: Code = Code(gkd("GKDTrainer.compute_loss"), OLD_GKD_LOSS);
pub(super) const TEACHER_MOVES: Code =
    Code(rollout("RolloutTrainerMixin.load_teacher_model_context"), OLD_GKD_LOSS);

pub(super) const GENERATE: Code = Code(
    rollout("RolloutTrainerMixin._generate_completions"),
    old_grpo("GRPOTrainer._generate_completions"),
);
pub(super) const ENGINE_START: Code = Code(rollout("RolloutTrainerMixin._prepare_vllm"), OLD_INIT);
pub(super) const ENGINE_GENERATE: Code =
    Code(rollout("RolloutTrainerMixin._fast_infer"), OLD_INFER);
pub(super) const GRPO_OFFLOAD: Code = Code(grpo("GRPOTrainer.offload_context"), OLD_INFER);
pub(super) const GKD_OFFLOAD: Code = Code(gkd("GKDTrainer.offload_context"), OLD_INFER);
