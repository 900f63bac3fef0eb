//! What differs between the libraries that divide a model's state among ranks.

use shardlock_core::Bytes;

use super::tracker::Tracker;
use super::units::{Elements, UnitGroup, WrappedModel, Wrapping};
use crate::Dtype;
use crate::memory::{Peak, Settings, Term};

/// Which kind of pass is simulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pass {
    Inference,
    /// Forward and backward, in which each unit's reduction makes its gradient shard.
    Training,
    /// The same, when the shards exist and each reduction is added to them.
    Accumulating,
    /// Forward and backward that add to whole gradients, and reduce nothing.
    Deferring,
    /// The last of those, in which each unit's whole gradient is reduced and freed.
    Flushing,
}

/// What training adds to a rank's weights.
#[derive(Clone, Copy, Debug)]
pub(super) struct TrainingState {
    pub(super) grads: Bytes,
    pub(super) optimizer: Bytes,
}

/// One unit's gradients, as they are about to be reduced.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reduction {
    pub(super) elements: Elements,
    /// The part of the whole gradients that is freed before the reduction ends.
    pub(super) freed_early: Bytes,
    /// Whether the result is new on the GPU, rather than added to a gradient or sent to the host.
    pub(super) makes_gradients: bool,
}

/// One library's way to hold a trained or frozen model.
///
/// The provided methods describe a library that gathers flat buffers straight into place, and
/// reduces in buckets that exist throughout the backward pass.
pub(super) trait TrainerStrategy {
    /// Whether its peaks have been compared with PyTorch's tracker, to within one percent.
    fn is_measured(&self) -> bool {
        false
    }

    /// Whether the weights are sharded, and gathered for each pass.
    fn shards_weights(&self) -> bool;

    fn wrapping(&self, settings: &Settings) -> Wrapping;

    fn training_state(&self, model: &WrappedModel<'_>) -> TrainingState;

    /// The passes of a step that can be its peak, each with what it holds throughout. `resting`
    /// has the weights and the optimizer state, and `grads` is the size of the reduced gradients.
    fn training_passes(
        &self,
        model: &WrappedModel<'_>,
        resting: Peak,
        grads: Bytes,
    ) -> Vec<(Pass, Peak)>;

    /// What the update holds beside the weights, the gradients and the resident optimizer state.
    fn update_scratch(&self, model: &WrappedModel<'_>) -> Bytes;

    /// The dtype in which whole gradients wait for a deferred reduction, if it can defer one.
    fn deferred_dtype(&self, _settings: &Settings) -> Option<Dtype> {
        None
    }

    /// Whether reducing gradients replaces those of earlier micro-batches.
    fn overwrites_grads(&self, _settings: &Settings) -> bool {
        false
    }

    /// Whether the root is freed after forward, where the other units are.
    fn reshards_root(&self) -> bool {
        true
    }

    /// What gathering `group` holds beside the gathered copy.
    fn gather_scratch(&self, model: &WrappedModel<'_>, group: &UnitGroup) -> Bytes {
        let shard = group.all().shard;
        let is_sent = self.shards_weights() && model.dims.dp_shard > 1;
        let cast = if is_sent { model.settings.compute.bytes(shard) } else { Bytes::ZERO };
        model.arriving(shard) + cast
    }

    /// Whether a forward keeps one unit's all-gather buffer until the next unit is gathered.
    fn keeps_gather_buffer(&self) -> bool {
        false
    }

    /// Whether autograd copies the gradients of a unit's tensors into one flat gradient.
    fn flattens_gradients(&self) -> bool {
        false
    }

    /// Tells `tracker` what reducing one unit's gradients allocates.
    fn reduce(&self, _model: &WrappedModel<'_>, _reduction: Reduction, _tracker: &mut Tracker) {}
}

/// What the optimizer holds while it updates, where a rank has `held` of a group's elements.
pub(super) fn optimizer_scratch(model: &WrappedModel<'_>, held: fn(Elements) -> u64) -> Bytes {
    let settings = model.settings;
    if settings.streamed_optimizer {
        // Both moments and the scratch copy, of one unit.
        let units = model.groups().map(|group| held(group.trained(settings)));
        settings.storage.bytes(units.max().unwrap_or(0)) * 3
    } else if settings.fused_optimizer {
        Bytes::ZERO
    } else {
        let trained = model.trained();
        let all = held(trained);
        let largest = trained.largest.div_ceil(settings.weight_shards().into());
        settings.optimizer.scratch(settings.trained_storage(), all, largest)
    }
}

/// Where weights are not gathered in the compute dtype, autocast keeps its cast of every weight
/// for backward.
pub(super) fn hold_autocast_copies(model: &WrappedModel<'_>, held: &mut Peak) {
    let Settings { storage, compute, .. } = *model.settings;
    if storage != compute {
        held[Term::GatheredUnits] = compute.bytes(model.sum(UnitGroup::all).whole);
    } else if model.settings.trained_storage() != compute {
        held[Term::GatheredUnits] = compute.bytes(model.trained().whole);
    }
}
