//! The functions that make each move of `megatron rlhf`.

use super::super::releases::Swift;
use crate::recipe::citation::{Citation, Function};

/// A function in ms-swift 4, and the one that does the same in ms-swift 3.
#[derive(Clone, Copy)]
pub(super) struct Code(Function, Function);

pub(super) const fn cite(release: &Swift, Code(newer, older): Code) -> Citation {
    if release.is_version_3 {
        older.read_in("ms-swift 3.12.6")
    } else {
        newer.read_in("ms-swift 4.5.0")
    }
}

const BASE: &str = "swift/megatron/trainers/base.py";
const RLHF: &str = "swift/megatron/trainers/rlhf_mixin.py";
const ROLLOUT: &str = "swift/megatron/trainers/rollout_mixin.py";
const GRPO: &str = "swift/megatron/trainers/grpo_trainer.py";
const GKD: &str = "swift/megatron/trainers/gkd_trainer.py";
const RAY_WORKER: &str = "swift/ray/megatron/megatron_worker.py";
const RAY_MANAGER: &str = "swift/ray/megatron/checkpoint_engine/manager.py";

const fn in_both(file: &'static str, name: &'static str) -> Code {
    Code(Function::new(file, name), Function::new(file, name))
}

const OLD_SETUP: Function = Function::new(BASE, "BaseMegatronTrainer.setup_model_and_optimizer");

pub(super) const LOAD_ACTOR: Code =
    Code(Function::new(BASE, "BaseMegatronTrainer.prepare_model"), OLD_SETUP);
pub(super) const BUILD_OPTIMIZER: Code =
    Code(Function::new(BASE, "BaseMegatronTrainer.get_optimizer_and_scheduler"), OLD_SETUP);
pub(super) const LOAD_REFERENCE: Code = Code(
    Function::new(RLHF, "MegatronRLHFTrainer.prepare_model"),
    Function::new(RLHF, "MegatronRLHFTrainer.setup_model_and_optimizer"),
);
pub(super) const LOAD_TEACHER: Code = Code(
    Function::new(ROLLOUT, "MegatronRolloutMixin._load_teacher_model"),
    Function::new(GKD, "MegatronGKDTrainer._load_teacher_model"),
);
pub(super) const UPDATE: Code = in_both(BASE, "BaseMegatronTrainer.train_step");
pub(super) const LOG_PROBS: Code = in_both(GRPO, "MegatronGRPOTrainer._maybe_compute_logps");
pub(super) const GKD_TEACHER: Code = in_both(GKD, "MegatronGKDTrainer._compute_teacher_logits");
pub(super) const ENGINE_START: Code = in_both(ROLLOUT, "MegatronRolloutMixin._init_rollout_engine");
pub(super) const ENGINE_GENERATE: Code =
    in_both(ROLLOUT, "MegatronRolloutMixin._generate_completions");
pub(super) const RAY_START: Code =
    in_both("swift/ray/megatron/pipeline.py", "MegatronRayPipeline.init");
pub(super) const RAY_SYNC: Code = in_both(RAY_MANAGER, "CheckpointEngineManager.sync_weights");
pub(super) const RAY_SLEEP: Code = in_both(RAY_MANAGER, "CheckpointEngineManager.sleep_rollout");
pub(super) const RAY_GENERATE: Code =
    in_both("swift/ray/megatron/base_trainer.py", "BaseRayTrainer._generation_context");
pub(super) const RAY_UPDATE: Code = in_both(RAY_WORKER, "MegatronWorker.train_step");
pub(super) const RAY_OFFLOAD: Code = in_both(RAY_WORKER, "MegatronWorker.offload_to_cpu");
pub(super) const OFFLOAD: Code = in_both(ROLLOUT, "MegatronRolloutMixin.offload_context");
