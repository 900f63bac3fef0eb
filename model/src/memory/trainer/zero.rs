//! DeepSpeed's ZeRO: a sharded optimizer, from stage 2 sharded gradients, and at 3 sharded weights.

use shardlock_core::Bytes;

use super::strategy::{Pass, TrainerStrategy, TrainingState, hold_autocast_copies};
use super::units::{WrappedModel, Wrapping};
use crate::Dtype;
use crate::memory::optimizer::Parameter;
use crate::memory::{Optimizer, Peak, Settings, Term};

/// The sizes in DeepSpeed's `zero_optimization`, in elements. The default is DeepSpeed's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ZeroConfig {
    /// The gradients that are reduced together.
    pub reduce_bucket: u64,
    /// Whether that bucket is allocated whole, and gradients are copied into it.
    pub contiguous_gradients: bool,
    /// Whether stages 1 and 2 fill a second bucket while the first is reduced.
    pub overlap_comm: bool,
    /// What stage 3 updates at a time.
    pub sub_group: u64,
    /// What stage 3 gathers ahead of the running module.
    pub prefetch_bucket: u64,
    /// It gathers nothing ahead while this many are gathered.
    pub max_live_parameters: u64,
    /// It keeps a tensor gathered whose next use comes within this many.
    pub max_reuse_distance: u64,
    /// It keeps tensors of up to this size gathered for good.
    pub param_persistence_threshold: u64,
    /// It keeps at most this many in that way.
    pub model_persistence_threshold: u64,
    /// The thousandths of the sub-groups that an offloaded optimizer has on the host.
    pub offloaded_thousandths: u32,
}

impl Default for ZeroConfig {
    fn default() -> Self {
        Self {
            reduce_bucket: 500_000_000,
            contiguous_gradients: true,
            overlap_comm: false,
            sub_group: 1_000_000_000,
            prefetch_bucket: 50_000_000,
            max_live_parameters: 1_000_000_000,
            max_reuse_distance: 1_000_000_000,
            param_persistence_threshold: 100_000,
            model_persistence_threshold: u64::MAX,
            offloaded_thousandths: 1000,
        }
    }
}

pub(super) struct Zero {
    pub(super) stage: u8,
}

impl Zero {
    /// The elements in its reduction buckets.
    fn buckets(&self, model: &WrappedModel<'_>) -> u64 {
        match model.settings.zero {
            Some(config) if config.contiguous_gradients => {
                let buckets = if config.overlap_comm && self.stage < 3 { 2 } else { 1 };
                config.reduce_bucket.saturating_mul(buckets)
            }
            config => model.trained().whole.min(config.unwrap_or_default().reduce_bucket),
        }
    }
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
        // An offloaded optimizer is DeepSpeed's own Adam. Any other is given flat fp32 weights.
        let is_offloaded = model.settings.streamed || model.settings.streamed_optimizer;
        let optimizer = if is_offloaded { Optimizer::AdamW } else { model.settings.optimizer };
        let flat = Parameter { shape: &[trained.shard], dtype: Dtype::F32, is_embedding: false };
        let moments = optimizer.state(flat, model.settings.optimizer_paged_out);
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
        held[Term::ReduceBuffers] = model.settings.storage.bytes(self.buckets(model));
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
        let sub_group = model.settings.zero.unwrap_or_default().sub_group;
        // A sub-group is made of whole tensors.
        let sub_group = sub_group.max(model.trained().largest / u64::from(model.dims.dp_shard));
        Dtype::F32.bytes(if self.stage == 3 { shard.min(sub_group) } else { shard })
    }
}
