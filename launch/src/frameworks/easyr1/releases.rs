//! How EasyR1's releases differ, and where each makes its moves.

use crate::Version;
use crate::backends::engines::vllm::vllm;
use crate::frameworks::Release;
use crate::recipe::citation::{Citation, Function};

pub(super) const V0_3_1: Version = Version([0, 3, 1]);
pub(super) const V0_3_2: Version = Version([0, 3, 2]);
pub(super) const MAIN: Version = Version([0, 3, 3]);

/// Each has the engine of its own Dockerfile.
#[rustfmt::skip]
pub(super) const RELEASES: &[Release] = &[
    Release { name: "0.3.0", since: Version([0, 3, 0]), engines: &[vllm([0, 8, 3])], only_by_name: false, recipe: &EASYR1_0_3_0 },
    Release { name: "0.3.1", since: V0_3_1, engines: &[vllm([0, 9, 1])], only_by_name: false, recipe: &EASYR1_0_3_1 },
    Release { name: "0.3.2", since: V0_3_2, engines: &[vllm([0, 10, 0])], only_by_name: false, recipe: &EASYR1_0_3_2 },
    Release { name: "main", since: MAIN, engines: &[vllm([0, 11, 0])], only_by_name: false, recipe: &EASYR1_MAIN },
];

/// What one release of EasyR1 does.
pub(super) struct EasyR1 {
    /// The version whose source the moves cite.
    read_in: &'static str,
    /// The reference has a worker of its own, so its own `fsdp_size` counts and it is built first.
    pub reference_has_own_worker: bool,
    /// An offloaded actor leaves before the KV pool wakes, and not after.
    pub offloads_before_pool_wakes: bool,
    /// The name of the key that sizes Ulysses.
    pub ulysses_key: &'static str,
    pub hand_over: Function,
    pub sleep: Function,
}

const WORKERS: &str = "verl/workers/fsdp_workers.py";
const MANAGER: &str = "verl/workers/sharding_manager/fsdp_vllm.py";
const DRIVER: &str = "verl/trainer/ray_trainer.py";

const EASYR1_0_3_0: EasyR1 = EasyR1 {
    read_in: "EasyR1 0.3.0",
    reference_has_own_worker: true,
    offloads_before_pool_wakes: false,
    ulysses_key: "ulysses_sequence_parallel_size",
    hand_over: Function::new(WORKERS, "FSDPWorker.generate_sequences"),
    sleep: Function::new(MANAGER, "FSDPVLLMShardingManager.__exit__"),
};
const EASYR1_0_3_1: EasyR1 = EasyR1 {
    read_in: "EasyR1 0.3.1",
    reference_has_own_worker: false,
    offloads_before_pool_wakes: true,
    ulysses_key: "ulysses_size",
    hand_over: Function::new(MANAGER, "FSDPVLLMShardingManager.load_vllm_and_sync_weights"),
    sleep: Function::new(MANAGER, "FSDPVLLMShardingManager.offload_vllm"),
};
/// It adds dynamic batching, and main adds LoRA. The key table has both.
const EASYR1_0_3_2: EasyR1 = EasyR1 { read_in: "EasyR1 0.3.2", ..EASYR1_0_3_1 };
const EASYR1_MAIN: EasyR1 = EasyR1 { read_in: "EasyR1 b44b311", ..EASYR1_0_3_2 };

impl EasyR1 {
    pub(super) fn cite(&self, function: Function) -> Citation {
        function.read_in(self.read_in)
    }
}

pub(super) const BUILD: Function = Function::new(WORKERS, "FSDPWorker._build_model_optimizer");
pub(super) const SAVE: Function = Function::new(WORKERS, "FSDPWorker.save_checkpoint");
pub(super) const RESUME: Function = Function::new(WORKERS, "FSDPWorker.load_checkpoint");
pub(super) const LOG_PROBS: Function = Function::new(WORKERS, "FSDPWorker.compute_log_probs");
pub(super) const REFERENCE_LOG_PROBS: Function =
    Function::new(WORKERS, "FSDPWorker.compute_ref_log_probs");
pub(super) const VALUES: Function = Function::new(WORKERS, "FSDPWorker.compute_values");
pub(super) const UPDATE_ACTOR: Function = Function::new(WORKERS, "FSDPWorker.update_actor");
pub(super) const UPDATE_CRITIC: Function = Function::new(WORKERS, "FSDPWorker.update_critic");
pub(super) const ENGINE_START: Function =
    Function::new("verl/workers/rollout/vllm_rollout_spmd.py", "vLLMRollout.__init__");
pub(super) const GENERATE: Function = Function::new(DRIVER, "RayPPOTrainer.fit");
pub(super) const VALIDATE: Function = Function::new(DRIVER, "RayPPOTrainer._validate");
