//! vLLM: its fraction is of the whole GPU, and its activations come out of that fraction.

use shardlock_core::Bytes;

use super::library::EngineLibrary;
use super::settings::EngineSettings;
use crate::Architecture;
use crate::architecture::Stage;

/// Bytes per logit while vLLM profiles its sampler with top-k and top-p: the logits (2), their
/// fp32 copy (4), sorted values and indices (4 + 8), softmax and running sum (4 + 4), a mask (1),
/// and the final probabilities and noise (4 + 4).
const SAMPLER_BYTES: u64 = 35;

pub(super) struct Vllm;

impl EngineLibrary for Vllm {
    fn budget(&self, settings: &EngineSettings) -> Bytes {
        // The cast saturates, and takes NaN to zero.
        Bytes((settings.card.0 as f64 * settings.memory_fraction) as u64)
    }

    /// The higher of the widest layer and the sampler. vLLM measures this at start-up.
    fn activations(&self, architecture: &Architecture, settings: &EngineSettings) -> Bytes {
        let dimensions = architecture.dimensions;
        let ranks = u64::from(settings.parallel_dims().tp);
        let activation = |width: u64| settings.dtype.bytes(width) * settings.batched_tokens;
        let hidden = activation(dimensions.hidden);
        // The joined gate and up projection, and their product.
        let mlp = |width: u64| activation(width.div_ceil(ranks)) * 3;
        let stages = architecture.layer_stages().map(|stage| match stage {
            Stage::Mlp { width } => mlp(width),
            Stage::Experts { width, active } => (mlp(width) + hidden) * active,
            Stage::Attention { .. } | Stage::Norm => Bytes::ZERO,
        });
        // Beside it: the embeddings, the residual, and the stage's input and output.
        let layer = stages.max().unwrap_or_default() + hidden * 4;
        if architecture.value_head {
            return layer;
        }
        let sampled = settings.sequences.min(settings.batched_tokens);
        layer.max(hidden + Bytes(SAMPLER_BYTES) * dimensions.vocabulary * sampled)
    }

    fn share(&self, settings: &EngineSettings, activations: Bytes) -> Bytes {
        self.budget(settings) - activations - settings.charged
    }
}
