//! How OpenRLHF's releases differ, and where each makes its moves.

use crate::Version;
use crate::backends::engines::vllm::vllm;
use crate::frameworks::Release;
use crate::recipe::citation::{Citation, Function};

pub(super) const V0_7_2: Version = Version([0, 7, 2]);
pub(super) const V0_8_11: Version = Version([0, 8, 11]);
pub(super) const V0_9_2: Version = Version([0, 9, 2]);
pub(super) const V0_9_8: Version = Version([0, 9, 8]);
pub(super) const V0_10_0: Version = Version([0, 10, 0]);
pub(super) const V0_10_2: Version = Version([0, 10, 2]);

/// Each has the engines that its `setup.py` pins.
#[rustfmt::skip]
pub(super) const RELEASES: &[Release] = &[
    Release { name: "0.6", since: Version([0, 6, 0]), engines: &[vllm([0, 8, 2])], only_by_name: false, recipe: &OPENRLHF_0_6 },
    Release { name: "0.7.2", since: V0_7_2, engines: &[vllm([0, 8, 5]), vllm([0, 9, 1])], only_by_name: false, recipe: &OPENRLHF_0_7_2 },
    Release { name: "0.8.11", since: V0_8_11, engines: &[vllm([0, 11, 0])], only_by_name: false, recipe: &OPENRLHF_0_8_11 },
    Release { name: "0.9.2", since: V0_9_2, engines: &[vllm([0, 15, 0])], only_by_name: false, recipe: &OPENRLHF_0_9_2 },
    Release { name: "0.9.8", since: V0_9_8, engines: &[vllm([0, 19, 0])], only_by_name: false, recipe: &OPENRLHF_0_9_2 },
    Release { name: "0.10.0", since: V0_10_0, engines: &[vllm([0, 19, 0])], only_by_name: false, recipe: &OPENRLHF_0_9_2 },
    Release { name: "0.10.2", since: V0_10_2, engines: &[vllm([0, 19, 1]), vllm([0, 27, 1])], only_by_name: false, recipe: &OPENRLHF_0_10_2 },
];

/// What one release of OpenRLHF does. Some differ only in their keys and defaults.
pub(super) struct OpenRlhf {
    /// The version whose source the moves cite.
    read_in: &'static str,
    /// One driver runs every phase. Before, each rank of the actor did, and could generate.
    pub has_single_controller: bool,
    /// Its DeepSpeed can offload the optimizer's state below ZeRO 3.
    pub sleeps_at_any_stage: bool,
    /// A sync wakes only the engine's weights, which then stay. Before, it woke the whole engine
    /// and put it back to sleep.
    pub wakes_weights_alone: bool,
    /// Its flags are grouped, as in `--ds.zero_stage`.
    pub has_dotted_flags: bool,
    driver: &'static str,
}

const OPENRLHF_0_6: OpenRlhf = OpenRlhf {
    read_in: "OpenRLHF 0.6.4",
    has_single_controller: false,
    sleeps_at_any_stage: false,
    wakes_weights_alone: false,
    has_dotted_flags: false,
    driver: "openrlhf/trainer/ray/ppo_actor.py",
};
const OPENRLHF_0_7_2: OpenRlhf = OpenRlhf {
    read_in: "OpenRLHF 0.7.2",
    has_single_controller: true,
    driver: "openrlhf/trainer/ppo_trainer.py",
    ..OPENRLHF_0_6
};
const OPENRLHF_0_8_11: OpenRlhf =
    OpenRlhf { read_in: "OpenRLHF 0.8.11", sleeps_at_any_stage: true, ..OPENRLHF_0_7_2 };
const OPENRLHF_0_9_2: OpenRlhf =
    OpenRlhf { read_in: "OpenRLHF 0.9.2", wakes_weights_alone: true, ..OPENRLHF_0_8_11 };
const OPENRLHF_0_10_2: OpenRlhf =
    OpenRlhf { read_in: "OpenRLHF 0.11.0", has_dotted_flags: true, ..OPENRLHF_0_9_2 };

impl OpenRlhf {
    pub(super) fn cite(&self, function: Function) -> Citation {
        function.read_in(self.read_in)
    }

    /// A method of the trainer that drives a step.
    pub(super) fn in_driver(&self, method: &'static str) -> Citation {
        self.cite(Function::new(self.driver, method))
    }
}

const ACTOR: &str = "openrlhf/trainer/ray/ppo_actor.py";

pub(super) const ENGINE_START: Function =
    Function::new("openrlhf/trainer/ray/vllm_engine.py", "create_vllm_engines");
pub(super) const BUILD: Function = Function::new("openrlhf/cli/train_ppo_ray.py", "train");
pub(super) const SCORE: Function =
    Function::new("openrlhf/trainer/ppo_utils/experience_maker.py", "make_experience");
pub(super) const SYNC: Function = Function::new(ACTOR, "ActorPPOTrainer.broadcast_to_vllm");
pub(super) const ASYNC_GENERATE: Function =
    Function::new("openrlhf/trainer/ppo_trainer_async.py", "GenerateSamplesActor.fit");
