//! The score matrix, which eager attention holds whole.

use shardlock_core::Bytes;

use crate::memory::Settings;
use crate::{Architecture, Dtype};

/// What one layer's scores take. All of it is zero under a flash kernel.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scores {
    /// One copy in fp32.
    pub(crate) fp32: Bytes,
    /// The probabilities in the compute dtype, which the layer holds until it returns.
    pub(crate) returned: Bytes,
    /// At the softmax: the scores, their fp32 copy, and its output.
    pub(crate) forward: Bytes,
    /// The softmax's output, and its cast.
    pub(crate) saved: Bytes,
    /// The mask, which all heads and layers share.
    pub(crate) mask: Bytes,
}

impl Scores {
    /// The scores of a rank's `tokens`.
    pub(crate) fn new(architecture: &Architecture, settings: &Settings, tokens: u64) -> Self {
        if !settings.eager_attention {
            return Self::default();
        }
        let pairs = tokens.saturating_mul(settings.row_tokens(tokens));
        let scores = pairs.saturating_mul(architecture.dimensions.heads);
        let fp32 = Dtype::F32.bytes(scores);
        let returned = settings.compute.bytes(scores);
        let cast = if settings.compute == Dtype::F32 { Bytes::ZERO } else { returned };
        Self {
            fp32,
            returned,
            forward: fp32 * 2 + cast,
            saved: fp32 + cast,
            mask: settings.compute.bytes(pairs),
        }
    }

    /// What the softmax's backward holds beyond what was saved: with its output, two fp32 gradients.
    pub(crate) fn backward(self) -> Bytes {
        self.fp32 * 3 - self.saved
    }
}
