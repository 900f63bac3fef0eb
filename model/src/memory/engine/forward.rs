//! What one forward of an engine holds.

use shardlock_core::Bytes;

use super::settings::EngineSettings;
use crate::Architecture;
use crate::architecture::Stage;

/// Bytes per logit in FlashInfer's sampler: the logits (2), their fp32 copy (4),
/// and the probabilities before and after top-k (4 + 4).
pub(super) const FLASHINFER_SAMPLER_BYTES: u64 = 14;

/// The higher of the widest layer and the sampler. vLLM measures this at start-up.
pub(super) fn profiled(
    architecture: &Architecture,
    settings: &EngineSettings,
    bytes_per_logit: u64,
) -> Bytes {
    let dimensions = architecture.dimensions;
    let ranks = u64::from(settings.parallel_dims().tp);
    let activation = |width: u64| settings.dtype.bytes(width) * settings.batched_tokens;
    let hidden = activation(dimensions.hidden);
    // The joined gate and up projection, and their product.
    let mlp = |width: u64| activation(width.div_ceil(ranks)) * 3;
    // Replicas that share experts each bring their own tokens.
    let replicas = settings.expert_ranks.map_or(1, |sharing| u64::from(sharing).div_ceil(ranks));
    let stages = architecture.layer_stages().map(|stage| match stage {
        Stage::Mlp { width } => mlp(width),
        // Its buffers have room for every token's experts, though most are on other ranks.
        Stage::Experts { width, active } if settings.expert_parallel => {
            (activation(width) * 3 + hidden) * active * replicas
        }
        Stage::Experts { width, active } => (mlp(width) + hidden * replicas) * active,
        Stage::Attention { .. } | Stage::Norm => Bytes::ZERO,
    });
    // Beside it: the embeddings, the residual, and the stage's input and output.
    let layer = stages.max().unwrap_or_default() + hidden * 4;
    if architecture.value_head {
        return layer;
    }
    let sampled = settings.sequences.saturating_mul(settings.draft_tokens.unwrap_or(1));
    let sampled = sampled.min(settings.batched_tokens);
    layer.max(hidden + Bytes(bytes_per_logit) * dimensions.vocabulary * sampled)
}
