//! DeepSpeed's ZeRO: a sharded optimizer, from stage 2 sharded gradients, and at 3 sharded weights.

use shardlock_core::Bytes;

use super::strategy::{Pass, TrainerStrategy, TrainingState, hold_autocast_copies};
use super::units::{WrappedModel, Wrapping};
use crate::Dtype;
use crate::memory::{Peak, Settings, Term};

/// DeepSpeed's default `reduce_bucket_size`, in elements.
const REDUCE_BUCKET: u64 = 500_000_000;
/// DeepSpeed's default `sub_group_size`: the elements that stage 3 updates at a time.
const SUB_GROUP: u64 = 1_000_000_000;

pub(super) struct Zero {
    pub(super) stage: u8,
}

impl TrainerStrategy for Zero {
    fn shards_weights(&self) -> bool {
        self.stage == 3
    }

    fn wrapping(&self, settings: &Settings) -> Wrapping {
        // Stage 3 gathers by module, so the head never waits in a root.
        Wrapping { separate_head: self.stage == 3 || settings.separate_head, ..Wrapping::default() }
    }

    fn training_state(&self, model: &WrappedModel<'_>) -> TrainingState {
        let trained = model.trained();
        let storage = model.settings.storage;
        let moments = Dtype::F32.bytes(trained.shard) * 2;
        let master =
            if storage == Dtype::F32 { Bytes::ZERO } else { Dtype::F32.bytes(trained.shard) };
        let grads = storage.bytes(if self.stage == 1 { trained.whole } else { trained.shard });
        TrainingState { grads, optimizer: moments + master }
    }

    fn training_passes(
        &self,
        model: &WrappedModel<'_>,
        resting: Peak,
        grads: Bytes,
    ) -> Vec<(Pass, Peak)> {
        let mut held = resting;
        held[Term::Gradients] = grads;
        held[Term::ReduceBuffers] =
            model.settings.storage.bytes(model.trained().whole.min(REDUCE_BUCKET));
        if !self.shards_weights() {
            hold_autocast_copies(model, &mut held);
        }
        vec![(Pass::Accumulating, held)]
    }

    /// The gradients are cast to fp32 first. An offloaded optimizer is updated on the host.
    fn update_scratch(&self, model: &WrappedModel<'_>) -> Bytes {
        if model.settings.streamed_optimizer {
            return Bytes::ZERO;
        }
        let shard = model.trained().shard;
        Dtype::F32.bytes(if self.stage == 3 { shard.min(SUB_GROUP) } else { shard })
    }
}
