//! PyTorch's `fully_shard` (FSDP2) and `FullyShardedDataParallel` (FSDP1): weights, gradients and
//! optimizer state are all sharded, and each unit is gathered while it runs.

use shardlock_core::Bytes;

use super::strategy::{Pass, Reduction, TrainerStrategy, TrainingState, optimizer_scratch};
use super::tracker::Tracker;
use super::units::{UnitGroup, WrappedModel, Wrapping};
use crate::Dtype;
use crate::memory::Term::{Gradients, ReduceBuffers, UnitGradients};
use crate::memory::{Moment, Peak, Settings};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fsdp {
    V1,
    V2,
}

impl TrainerStrategy for Fsdp {
    fn is_measured(&self) -> bool {
        *self == Self::V2
    }

    fn shards_weights(&self) -> bool {
        true
    }

    fn wrapping(&self, settings: &Settings) -> Wrapping {
        match self {
            Self::V1 => Wrapping { embedding_in_root: true, ..Wrapping::default() },
            Self::V2 => Wrapping {
                shards_by_rows: true,
                embedding_in_root: false,
                separate_head: settings.separate_head,
            },
        }
    }

    fn training_state(&self, model: &WrappedModel<'_>) -> TrainingState {
        let grads = model.settings.trained_storage().bytes(model.trained().shard);
        let optimizer = model.optimizer_state(model.dims.dp_shard, self.wrapping(model.settings));
        TrainingState { grads, optimizer }
    }

    fn training_passes(
        &self,
        model: &WrappedModel<'_>,
        resting: Peak,
        grads: Bytes,
    ) -> Vec<(Pass, Peak)> {
        let settings = model.settings;
        if settings.micro_batches <= 1 {
            return vec![(Pass::Training, resting)];
        }
        let mut held = resting;
        match self.deferred_dtype(settings).filter(|_| settings.deferred_reduce) {
            Some(dtype) => {
                held[UnitGradients] = dtype.bytes(model.trained().local());
                vec![(Pass::Deferring, held), (Pass::Flushing, held)]
            }
            None => {
                held[Gradients] = grads;
                vec![(Pass::Accumulating, held)]
            }
        }
    }

    fn update_scratch(&self, model: &WrappedModel<'_>) -> Bytes {
        optimizer_scratch(model, |elements| elements.shard)
    }

    fn deferred_dtype(&self, settings: &Settings) -> Option<Dtype> {
        Some(match self {
            Self::V1 => settings.compute,
            Self::V2 => settings.reduce,
        })
    }

    fn overwrites_grads(&self, settings: &Settings) -> bool {
        *self == Self::V1 && settings.streamed
    }

    fn reshards_root(&self) -> bool {
        *self == Self::V2
    }

    fn gather_scratch(&self, model: &WrappedModel<'_>, group: &UnitGroup) -> Bytes {
        let Settings { storage, compute, .. } = *model.settings;
        let elements = group.all();
        let has_peers = model.dims.dp_shard > 1;
        match self {
            // It gathers straight into place, from a cast of the shard.
            Self::V1 if has_peers => model.arriving(elements.shard) + compute.bytes(elements.shard),
            Self::V1 => model.arriving(elements.shard),
            // It gathers into one buffer, and copies each tensor out of that.
            Self::V2 if has_peers => model.gathered(group),
            // On one rank, tensors are brought to the GPU and cast one at a time.
            Self::V2 if storage == compute => model.arriving(elements.largest),
            Self::V2 => model.arriving(elements.largest) + compute.bytes(elements.largest),
        }
    }

    fn keeps_gather_buffer(&self) -> bool {
        *self == Self::V2
    }

    fn flattens_gradients(&self) -> bool {
        *self == Self::V1
    }

    fn reduce(&self, model: &WrappedModel<'_>, reduction: Reduction, tracker: &mut Tracker) {
        match self {
            Self::V1 => reduce_flat(model, reduction, tracker),
            Self::V2 => reduce_by_rows(model, reduction, tracker),
        }
    }
}

/// FSDP1 casts the flat gradient, and copies it again if the ranks do not divide it.
fn reduce_flat(model: &WrappedModel<'_>, reduction: Reduction, tracker: &mut Tracker) {
    let Settings { reduce, compute, .. } = *model.settings;
    let elements = reduction.elements;
    let mut buffers = Bytes::ZERO;
    if reduce != compute {
        buffers += reduce.bytes(elements.local());
    }
    if !elements.local().is_multiple_of(model.dims.dp_shard.into()) {
        buffers += reduce.bytes(elements.local());
    }
    if model.dims.dp_shard > 1 {
        buffers += reduce.bytes(elements.shard);
    }
    tracker.note(Moment::Reduce, &[(ReduceBuffers, buffers)]);
}

/// FSDP2 copies the gradients into one padded input, and has freed all but the last of them by the
/// time it allocates the output.
fn reduce_by_rows(model: &WrappedModel<'_>, reduction: Reduction, tracker: &mut Tracker) {
    let (reduce, storage) = (model.settings.reduce, model.settings.trained_storage());
    let Reduction { elements, freed_early, makes_gradients } = reduction;
    tracker.free(ReduceBuffers, tracker.reduce_input);
    tracker.reduce_input = reduce.bytes(elements.padded(model.dims));
    tracker.hold(ReduceBuffers, tracker.reduce_input);
    tracker.note(Moment::Reduce, &[]);

    let output = reduce.bytes(elements.shard);
    let cast = if reduce == storage { Bytes::ZERO } else { storage.bytes(elements.shard) };
    tracker.free(UnitGradients, freed_early);
    tracker.note(Moment::Reduce, &[(ReduceBuffers, output + cast)]);
    tracker.hold(UnitGradients, freed_early);

    // HSDP holds each output for its all-reduce until backward ends. That costs nothing where the
    // output itself becomes the gradient.
    let becomes_gradient = makes_gradients && reduce == storage;
    if model.dims.dp_replicate > 1 && !becomes_gradient {
        tracker.hold(ReduceBuffers, output);
    }
}
