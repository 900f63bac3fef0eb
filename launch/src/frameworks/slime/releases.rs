//! How slime's releases differ, and where each makes its moves.

use crate::Version;
use crate::backends::engines::sglang::sglang;
use crate::frameworks::Release;
use crate::recipe::citation::{Citation, Function};

pub(super) const V0_3_0: Version = Version([0, 3, 0]);
pub(super) const V0_3_1: Version = Version([0, 3, 1]);

/// Each has the engine of its own Dockerfile.
#[rustfmt::skip]
pub(super) const RELEASES: &[Release] = &[
    Release { name: "0.2", since: Version([0, 2, 0]), engines: &[sglang([0, 5, 9])], only_by_name: true, recipe: &SLIME_0_2 },
    Release { name: "0.3.0", since: V0_3_0, engines: &[sglang([0, 5, 12])], only_by_name: false, recipe: &SLIME_0_3_0 },
    Release { name: "0.3.1", since: V0_3_1, engines: &[sglang([0, 5, 15])], only_by_name: false, recipe: &SLIME_0_3_1 },
];

/// What one release of slime does.
pub(super) struct Slime {
    /// The version whose source the moves cite.
    read_in: &'static str,
    /// The critic has GPUs of its own, and does not take turns with the actor.
    pub critic_has_own_gpus: bool,
    /// A pause copies Megatron's weight and gradient buffers to the host with everything else.
    pub pause_copies_buffers: bool,
    /// A checkpoint is written before the trainer pauses, and not after waking it again.
    pub saves_before_pause: bool,
    /// Micro-batches are filled first-fit. Before, they were only counted so, and then balanced.
    pub packs_first_fit: bool,
    /// Log-probs and entropy share one softmax, and neither clones the logits.
    pub shares_softmax: bool,
    /// Where a rollout is one optimizer step, the update's own log-probs can stand for the old ones.
    pub reuses_log_probs: bool,
    /// They can even where the engines' routes through the experts are replayed.
    pub reuses_under_replay: bool,
    /// Deltas of the weights travel only by disk.
    pub sends_deltas_by_disk: bool,
    /// Its engines do not see the variable that asks for expandable segments.
    pub hides_segments: bool,
}

const SLIME_0_2: Slime = Slime {
    read_in: "slime 0.2.4",
    critic_has_own_gpus: true,
    pause_copies_buffers: true,
    saves_before_pause: true,
    packs_first_fit: false,
    shares_softmax: false,
    reuses_log_probs: false,
    reuses_under_replay: false,
    sends_deltas_by_disk: false,
    hides_segments: false,
};
const SLIME_0_3_0: Slime = Slime {
    read_in: "slime 0.3.0",
    critic_has_own_gpus: false,
    pause_copies_buffers: false,
    saves_before_pause: false,
    packs_first_fit: true,
    reuses_log_probs: true,
    ..SLIME_0_2
};
const SLIME_0_3_1: Slime = Slime {
    read_in: "slime 624b824",
    shares_softmax: true,
    reuses_under_replay: true,
    sends_deltas_by_disk: true,
    hides_segments: true,
    ..SLIME_0_3_0
};

impl Slime {
    pub(super) fn cite(&self, function: Function) -> Citation {
        function.read_in(self.read_in)
    }
}

const ACTOR: &str = "slime/backends/megatron_utils/actor.py";

pub(super) const DRIVER: Function = Function::new("train.py", "train");
pub(super) const ASYNC_DRIVER: Function = Function::new("train_async.py", "train");
pub(super) const ENGINE_START: Function =
    Function::new("slime/ray/placement_group.py", "create_rollout_manager");
pub(super) const BUILD: Function = Function::new(ACTOR, "MegatronTrainRayActor.init");
pub(super) const SLEEP: Function = Function::new(ACTOR, "MegatronTrainRayActor.sleep");
pub(super) const WAKE: Function = Function::new(ACTOR, "MegatronTrainRayActor.wake_up");
pub(super) const TRAIN_ACTOR: Function = Function::new(ACTOR, "MegatronTrainRayActor.train_actor");
pub(super) const TRAIN_CRITIC: Function =
    Function::new(ACTOR, "MegatronTrainRayActor.train_critic");
pub(super) const SAVE: Function = Function::new(ACTOR, "MegatronTrainRayActor.save_model");
pub(super) const SYNC: Function = Function::new(ACTOR, "MegatronTrainRayActor.update_weights");
