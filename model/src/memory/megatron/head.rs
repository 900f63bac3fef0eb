//! What one micro-batch takes in the head and the loss, which only the last stage has.

use shardlock_core::Bytes;

use super::config::scaled;
use super::layer::{Held, MicroBatch, highest, only_if};
use crate::Dtype;
use crate::memory::{Entropy, Logprob};

/// The tokens whose entropy verl takes at a time.
const ENTROPY_CHUNK: u64 = 2048;
/// The columns of the logits whose gradient verl's fused cross-entropy makes at a time.
const FUSED_COLUMNS: u64 = 9504;

impl MicroBatch<'_> {
    /// One rank's logits, as the head makes them.
    pub(super) fn logits(&self) -> Bytes {
        self.matrix(self.tokens, self.columns())
    }

    pub(super) fn columns(&self) -> u64 {
        if self.model.value_head {
            1
        } else {
            self.config.vocabulary_slice(self.model.dimensions.vocabulary)
        }
    }

    /// The head and the loss, with `entropy`.
    pub(super) fn head(&self, entropy: Entropy) -> Held {
        let settings = self.settings;
        let projecting = self.gathered() + self.stream() + self.weight_gradient(self.columns());
        if settings.logprob == Logprob::Chunked {
            let tile = self.matrix(self.tokens, self.columns().min(FUSED_COLUMNS));
            // The kernel returns the gradient of its weight, so nothing fuses that away.
            let table = self.matrix(self.columns(), self.model.dimensions.hidden);
            let backward = tile + projecting.max(only_if(settings.trains_base(), table));
            return Held { backward, ..Held::default() }.beside(self.gathered());
        }

        let made = self.logits();
        let wide = Dtype::F32.bytes(self.tokens) * self.columns();
        let returned = if self.config.fp32_logits { wide } else { made };
        let scored = |bytes: Bytes| Bytes(scaled(bytes.0, settings.scored_thousandths));
        // The cross-entropy works in place on fp32 logits, and on an fp32 copy of any others.
        let softmax = only_if(!self.config.fp32_logits, scored(wide));
        // The entropy takes a softmax, and a copy that the cross-entropy cannot overwrite.
        let entropic = only_if(entropy != Entropy::Off, scored(returned));
        let copy = only_if(settings.copies_logits, scored(returned))
            + only_if(self.config.entropy_copies_logits, entropic);
        let chunked = |bytes: Bytes, chunk: Option<u64>| match chunk {
            Some(chunk) if chunk < self.tokens => Bytes(bytes.0.div_ceil(self.tokens)) * chunk,
            _ => bytes,
        };
        let chunk = self.config.loss_chunk;
        let entropy_chunk = chunk.or((entropy == Entropy::Chunked).then_some(ENTROPY_CHUNK));
        let casting = made + only_if(self.config.fp32_logits, wide);
        // Gradients need every chunk's tensors, so chunks save nothing in training.
        let kept = returned + softmax + copy + entropic;
        // A division's backward makes a gradient while the cross-entropy's is alive.
        let dividing = only_if(self.config.divides_logits, returned * 2);
        Held {
            kept,
            forward: casting.max(kept),
            backward: highest([kept, returned + softmax + made, made + projecting, dividing]),
            inference: casting
                .max(returned + chunked(softmax + copy, chunk) + chunked(entropic, entropy_chunk)),
            ..Held::default()
        }
    }
}
