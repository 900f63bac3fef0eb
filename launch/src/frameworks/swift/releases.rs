//! How ms-swift's releases differ, and the functions that make each move.

use crate::Version;
use crate::backends::engines::vllm::vllm;
use crate::frameworks::Release;
use crate::recipe::citation::Function;

pub(super) const RELEASES: &[Release] = &[
    Release {
        name: "4.4.2",
        since: Version([4, 0, 0]),
        engines: &[vllm([0, 11, 0])],
        only_by_name: false,
        recipe: &SWIFT_4_4_2,
    },
    Release {
        name: "4.4.3",
        since: Version([4, 4, 3]),
        engines: &[vllm([0, 11, 0])],
        only_by_name: false,
        recipe: &SWIFT_4_4_3,
    },
];

/// What one release of ms-swift does.
pub(super) struct Swift {
    /// The published version whose source the moves cite.
    pub read_in: &'static str,
    /// The offload around the engine's start applies under FSDP2 too. The policy is not yet sharded
    /// then, so the end of that offload moves all of it onto one GPU.
    pub offloads_unsharded_fsdp2: bool,
}

const SWIFT_4_4_2: Swift = Swift { read_in: "ms-swift 4.4.2", offloads_unsharded_fsdp2: true };
/// 4.5.0 is the first version on PyPI that has the change of 4.4.3.
const SWIFT_4_4_3: Swift = Swift { read_in: "ms-swift 4.5.0", offloads_unsharded_fsdp2: false };

const ROLLOUT: &str = "swift/rlhf_trainers/rollout_mixin.py";
const GRPO: &str = "swift/rlhf_trainers/grpo_trainer.py";
const GKD: &str = "swift/rlhf_trainers/gkd_trainer.py";

pub(super) const LOAD_ACTOR: Function =
    Function::new("swift/pipelines/train/sft.py", "SwiftSft._prepare_model_tokenizer");
pub(super) const LOAD_REFERENCE: Function =
    Function::new("swift/rlhf_trainers/rlhf_mixin.py", "RLHFTrainerMixin.__init__");
pub(super) const LOAD_REWARD: Function = Function::new(GRPO, "GRPOTrainer._prepare_rewards");
pub(super) const LOAD_TEACHER: Function =
    Function::new(ROLLOUT, "RolloutTrainerMixin._setup_teacher");

pub(super) const LOG_PROBS: Function = Function::new(GRPO, "GRPOTrainer._prepare_batch_inputs");
pub(super) const REWARDS: Function = Function::new(GRPO, "GRPOTrainer._compute_rewards_per_func");
pub(super) const GRPO_TEACHER: Function = Function::new(GRPO, "GRPOTrainer._compute_teacher_logps");
pub(super) const GKD_TEACHER: Function = Function::new(GKD, "GKDTrainer.compute_loss");
pub(super) const TEACHER_MOVES: Function =
    Function::new(ROLLOUT, "RolloutTrainerMixin.load_teacher_model_context");

pub(super) const GENERATE: Function =
    Function::new(ROLLOUT, "RolloutTrainerMixin._generate_completions");
pub(super) const ENGINE_START: Function =
    Function::new(ROLLOUT, "RolloutTrainerMixin._prepare_vllm");
pub(super) const ENGINE_GENERATE: Function =
    Function::new(ROLLOUT, "RolloutTrainerMixin._fast_infer");
pub(super) const GRPO_OFFLOAD: Function = Function::new(GRPO, "GRPOTrainer.offload_context");
pub(super) const GKD_OFFLOAD: Function = Function::new(GKD, "GKDTrainer.offload_context");
