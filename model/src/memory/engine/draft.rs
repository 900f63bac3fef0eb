//! Speculative decoding with a model's own layer for multi-token prediction (MTP).

use shardlock_core::Bytes;

use super::{EngineSettings, held_on_first_rank, kv_per_token};
use crate::architecture::Stage;
use crate::{Architecture, UnitKind};

/// What the draft takes on one rank.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Draft {
    /// One more decoder layer, like the last, with a projection before it.
    pub(super) weights: Bytes,
    /// That layer's part of a token in the KV cache.
    pub(super) kv_per_token: Bytes,
}

impl Draft {
    /// Nothing, unless the engine drafts.
    pub(super) fn of(architecture: &Architecture, settings: &EngineSettings) -> Self {
        let last = architecture.units.iter().rfind(|unit| unit.kind == UnitKind::Layer);
        let Some(layer) = last.filter(|_| settings.draft_tokens.is_some()) else {
            return Self::default();
        };
        let held = |tensor| held_on_first_rank(architecture, settings, layer, tensor);
        let hidden = architecture.dimensions.hidden;
        let projection = settings.dtype.bytes(hidden) * hidden * 2;
        let caches = |stage: &Stage| matches!(stage, Stage::Attention { cached: 1.., .. });
        let caching_layers = architecture.layer_stages().filter(caches).count().max(1) as u64;
        Self {
            weights: layer.tensors.iter().map(held).sum::<Bytes>() + projection,
            kv_per_token: Bytes(kv_per_token(architecture, settings).0 / caching_layers),
        }
    }
}
