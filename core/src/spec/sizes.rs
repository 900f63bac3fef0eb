//! The byte counts that a machine is told about a model. All are for one rank.

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// The size of parameters that can be held whole or as a shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    /// All rows, unpadded.
    pub whole: Bytes,
    /// One rank's rows, padding included.
    pub shard: Bytes,
}

impl Size {
    /// `whole` split evenly among `shards` ranks.
    pub const fn split(whole: Bytes, shards: u32) -> Self {
        let shards = if shards == 0 { 1 } else { shards as u64 };
        Self { whole, shard: Bytes(whole.0.div_ceil(shards)) }
    }
}

/// What the parts of a model hold between transitions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sizes {
    /// The weights without adapters. An engine's shard is its tensor-parallel slice.
    pub weights: Size,
    /// One rank's gradients, from the first `backward` to the `step`.
    pub grads: Bytes,
    /// One rank's optimizer state, from the first `step` on.
    pub optimizer: Bytes,
    /// An engine's KV pool on one GPU.
    pub kv: Bytes,
    /// The bytes of an engine's shard of the weights that are its actor's adapter.
    #[serde(skip)]
    pub adapter: Bytes,
    /// The part of `optimizer` that a model which preallocates has before its first `step`.
    #[serde(skip)]
    pub built_optimizer: Bytes,
    /// Further optimizer state that never leaves the host, from the first `step` on.
    #[serde(skip)]
    pub host_optimizer: Bytes,
    /// The part of that which a model that preallocates has before its first `step`.
    #[serde(skip)]
    pub built_host_optimizer: Bytes,
}

impl Sizes {
    /// Those of a model that is not trained.
    pub const fn frozen(weights: Size) -> Self {
        Self::trained(weights, Bytes::ZERO, Bytes::ZERO)
    }

    /// Those of a model under training.
    pub const fn trained(weights: Size, grads: Bytes, optimizer: Bytes) -> Self {
        let none = Bytes::ZERO;
        Self {
            weights,
            grads,
            optimizer,
            kv: none,
            adapter: none,
            built_optimizer: none,
            host_optimizer: none,
            built_host_optimizer: none,
        }
    }

    /// Those of an engine.
    pub const fn engine(weights: Size, kv: Bytes) -> Self {
        Self { kv, ..Self::frozen(weights) }
    }
}

/// What a transition holds on a GPU while it runs, above the parts before and after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cost {
    /// Copies of state: gathered units, reduce buffers, buckets, streaming windows, scratch.
    pub buffers: Bytes,
    /// What computing takes: activations and logits.
    pub working: Bytes,
}

/// The [`Cost`] of each kind of transition on one model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Costs {
    /// `shard`, `fill`, `gather`, `merge` and `unmerge`, which work a unit at a time.
    pub reshape: Cost,
    /// `forward`.
    pub forward: Cost,
    /// `backward`, above the whole of the gradients.
    pub backward: Cost,
    /// `clip`.
    pub clip: Cost,
    /// `step`, above the gradients and the whole of the optimizer state.
    pub step: Cost,
    /// `sync`: what a sender holds, or what an engine on another pool holds to receive.
    pub sync: Cost,
    /// `sync only=adapter`, likewise.
    pub sync_adapter: Cost,
    /// `generate` and `validate`, above the weights and the KV pool.
    pub generate: Cost,
    /// `save` and `resume`.
    pub checkpoint: Cost,
    /// Host memory that each rank holds during `fill`, `start`, `reload`, `resume`, an unstaged
    /// `save` and `sync via=host`.
    pub host_staging: Bytes,
    /// Further buffers: for a model in the trainer what `gather` holds beyond `reshape`, and for an
    /// engine what `start` needs beyond its weights, its KV pool and its floor.
    #[serde(skip)]
    pub gather_or_start: Bytes,
}
