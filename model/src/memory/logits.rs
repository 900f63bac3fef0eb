//! What the logits, the log-probs and the entropy hold.

use shardlock_core::Bytes;

use super::layer::Batch;
use super::{Entropy, Logprob};
use crate::{Architecture, Dtype};

/// Tokens at a time in verl's fused head.
const HEAD_CHUNK_TOKENS: u64 = 512;
/// Tokens at a time in verl's chunked entropy.
const ENTROPY_CHUNK_TOKENS: u64 = 2048;

/// The bytes of logits and their like at each moment.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Logits {
    /// While the head runs.
    pub(super) head: Bytes,
    /// While log-probs and the entropy are taken.
    pub(super) loss: Bytes,
    /// At the height of their backward.
    pub(super) loss_backward: Bytes,
    /// In the head's backward.
    pub(super) head_backward: Bytes,
}

impl Logits {
    pub(super) fn new(
        architecture: &Architecture,
        batch: &Batch,
        logprob: Logprob,
        entropy: Entropy,
        with_gradients: bool,
    ) -> Self {
        if architecture.value_head {
            return Self::default();
        }
        let vocabulary = architecture.dimensions.vocabulary;
        let (logits, wide) = (batch.of(vocabulary), batch.fp32(vocabulary));
        let chunk = |tokens: u64| Dtype::F32.bytes(vocabulary) * tokens.min(batch.tokens);
        // Dividing in place by the temperature acts on a view. Its backward copies the incoming
        // gradient twice and divides once.
        let temperature = logits * 4;
        let (taking, kept, backward) = match logprob {
            Logprob::Fused => (logits, logits, temperature),
            // Backward holds the log-softmax, the gradient of it, and the gradient of its input.
            Logprob::LogSoftmax => {
                let widened = if wide == logits { Bytes::ZERO } else { wide };
                (logits + widened + wide, wide, temperature.max(wide * 3))
            }
            // Logits, probabilities, log-probs and a gradient, all for one chunk.
            Logprob::Chunked => {
                let head = chunk(HEAD_CHUNK_TOKENS) * 4;
                return Self { head, head_backward: head, ..Self::default() };
            }
        };
        let alive =
            if with_gradients && logprob == Logprob::LogSoftmax { logits + kept } else { logits };
        let (entropy_taking, entropy_backward) = match entropy {
            Entropy::Off => (Bytes::ZERO, Bytes::ZERO),
            // The softmax, and either its product with the logits or the exponentials.
            Entropy::Whole => (alive + logits * 2, alive + logits * 5),
            Entropy::Chunked if with_gradients => {
                let saved = alive + wide * 2;
                (
                    saved + chunk(ENTROPY_CHUNK_TOKENS),
                    saved + logits * 2 + chunk(ENTROPY_CHUNK_TOKENS),
                )
            }
            Entropy::Chunked => (alive + chunk(ENTROPY_CHUNK_TOKENS) * 3, Bytes::ZERO),
        };
        // Soft-capping divides, takes the tanh and multiplies, and backward needs the tanh.
        let capped = logits * u64::from(architecture.soft_capped);
        let tanh = capped * u64::from(with_gradients);
        Self {
            head: logits + capped,
            loss: taking.max(entropy_taking) + tanh,
            loss_backward: backward.max(entropy_backward) + tanh,
            head_backward: logits + tanh * 2,
        }
    }
}
