//! PyTorch's `DistributedDataParallel`: every rank holds everything.

use shardlock_core::Bytes;

use super::strategy::{
    Pass, TrainerStrategy, TrainingState, hold_autocast_copies, optimizer_scratch,
};
use super::units::{WrappedModel, Wrapping};
use crate::memory::{Peak, Settings, Term};

pub(super) struct Ddp;

impl TrainerStrategy for Ddp {
    fn shards_weights(&self) -> bool {
        false
    }

    fn wrapping(&self, settings: &Settings) -> Wrapping {
        Wrapping { separate_head: settings.separate_head, ..Wrapping::default() }
    }

    fn training_state(&self, model: &WrappedModel<'_>) -> TrainingState {
        let grads = model.settings.trained_storage().bytes(model.trained().whole);
        let whole_tensors = Wrapping { shards_by_rows: true, ..Wrapping::default() };
        TrainingState { grads, optimizer: model.optimizer_state(1, whole_tensors) }
    }

    fn training_passes(
        &self,
        model: &WrappedModel<'_>,
        resting: Peak,
        grads: Bytes,
    ) -> Vec<(Pass, Peak)> {
        let mut held = resting;
        held[Term::Gradients] = grads;
        if model.dims.dp_shard > 1 {
            // The buckets are a second copy of all gradients.
            held[Term::ReduceBuffers] =
                model.settings.trained_storage().bytes(model.trained().whole);
        }
        hold_autocast_copies(model, &mut held);
        vec![(Pass::Accumulating, held)]
    }

    fn update_scratch(&self, model: &WrappedModel<'_>) -> Bytes {
        optimizer_scratch(model, |elements| elements.whole)
    }
}
