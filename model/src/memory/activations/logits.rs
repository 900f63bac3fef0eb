//! What the logits, the log-probs and the entropy hold.

use shardlock_core::Bytes;

use super::layer::ActivationSizes;
use crate::memory::{Entropy, LigerLoss, Logprob, Settings};
use crate::{Architecture, Dtype};

/// Tokens at a time in verl's fused head.
const HEAD_CHUNK_TOKENS: u64 = 512;
/// The tokens and the columns of the vocabulary in one tile of TRL's head.
const TILE: (u64, u64) = (4096, 8192);
/// The same in Liger's GRPO loss.
const LIGER_TILE: (u64, u64) = (2048, 4096);
/// Tokens at a time in verl's chunked entropy.
const ENTROPY_CHUNK_TOKENS: u64 = 2048;

/// The bytes of logits and their like at each moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Logits {
    /// While the head runs.
    pub(crate) head: Bytes,
    /// While log-probs and the entropy are taken.
    pub(crate) loss: Bytes,
    /// At the height of their backward.
    pub(crate) loss_backward: Bytes,
    /// While the head is gathered for its backward.
    pub(crate) waiting: Bytes,
    /// In the head's backward.
    pub(crate) head_backward: Bytes,
}

/// The sizes that all of those are multiples of.
struct LogitSizes {
    logits: Bytes,
    fp32_row: Bytes,
    tokens: u64,
}

impl Logits {
    pub(crate) fn new(
        architecture: &Architecture,
        settings: &Settings,
        batch: &ActivationSizes,
        training: bool,
    ) -> Self {
        if architecture.value_head {
            return Self::default();
        }
        let vocabulary = architecture.dimensions.vocabulary;
        let most = settings.logit_tokens.map(|most| settings.parallel_dims().tokens_per_rank(most));
        let headed = batch.tokens.min(most.unwrap_or(u64::MAX));
        if let Some(loss) = settings.liger_loss.filter(|_| training) {
            return Self::liger(architecture, settings, batch, headed, loss);
        }
        if settings.logprob == Logprob::Tiled {
            let tile = settings.compute.bytes(vocabulary.min(TILE.1)) * headed.min(TILE.0);
            // Backward sums the gradients of its input and of a trained head in fp32. For a head that
            // is stored so, that sum is the gradient itself.
            let is_cast = settings.lora_rank == 0 && settings.storage != Dtype::F32;
            let rows = headed.saturating_add(if is_cast { vocabulary } else { 0 });
            let sums = Dtype::F32.bytes(architecture.dimensions.hidden) * rows;
            return Self { head: tile, head_backward: tile + sums, ..Self::default() };
        }
        let logits = settings.compute.bytes(vocabulary) * headed;
        let is_sliced = settings.scored_thousandths < 1000;
        let mut tokens = headed;
        if is_sliced {
            tokens = tokens.saturating_mul(settings.scored_thousandths.into()).div_ceil(1000);
        }
        let scored = settings.compute.bytes(vocabulary) * tokens;
        let sizes = LogitSizes { logits: scored, fp32_row: Dtype::F32.bytes(vocabulary), tokens };
        let wide = sizes.fp32(tokens);
        let entropy = if training { settings.backward_entropy } else { settings.forward_entropy };
        let (mut chunk, mut chunk_backward) = (Bytes::ZERO, Bytes::ZERO);
        if settings.logprob == Logprob::Chunked {
            let copy = sizes.fp32(HEAD_CHUNK_TOKENS);
            let table = settings.compute.bytes(vocabulary) * architecture.dimensions.hidden;
            // Logits, probabilities, and their product for the entropy.
            chunk = copy * 3;
            // Backward has the first two, a one-hot matrix and two steps of the gradient, and two
            // more steps for the entropy. Each chunk then makes a gradient of the head, even of a
            // frozen one, which lives until the next chunk's exists.
            let (steps, left) = if entropy == Entropy::Chunked { (7, 4) } else { (5, 3) };
            let previous = if tokens > HEAD_CHUNK_TOKENS { table } else { Bytes::ZERO };
            let cast = settings.compute.bytes(vocabulary) * tokens.min(HEAD_CHUNK_TOKENS);
            chunk_backward = previous + (copy * steps).max(copy * left + cast + table);
            // Only an entropy over all tokens at once needs all of the logits.
            if entropy != Entropy::Whole {
                return Self { head: chunk, head_backward: chunk_backward, ..Self::default() };
            }
        }
        let (taking, kept, backward) = match settings.logprob {
            Logprob::Fused | Logprob::Chunked | Logprob::Tiled => {
                (Bytes::ZERO, Bytes::ZERO, Bytes::ZERO)
            }
            // Forward holds an fp32 copy and the log-softmax. Backward holds the log-softmax, the
            // gradient of it, and the gradient of its input.
            Logprob::LogSoftmax => (wide * if wide == scored { 1 } else { 2 }, wide, wide * 3),
            // The fp32 copy takes the place of the logits. Backward holds it and its gradient, and
            // then either the quotient by the temperature or the gradient in the logits' dtype.
            Logprob::Upcast => {
                let next = if settings.scales_logits { wide } else { scored };
                (wide, wide - scored, wide * 2 + next)
            }
            // The rows' gradients are stacked, once their saved outputs are freed.
            Logprob::ByRows => (Bytes::ZERO, wide, scored * 2),
        };
        let kept = if training { kept } else { Bytes::ZERO };
        let (entropy, entropy_backward) = if settings.compiled_entropy && !training {
            (sizes.compiled_entropy(entropy), Bytes::ZERO)
        } else {
            sizes.entropy(entropy, training)
        };
        // The loss takes a contiguous copy of a slice.
        let kept = if is_sliced { kept + scored } else { kept };
        // Dividing in place by the temperature acts on a view, whose backward copies the incoming
        // gradient twice before it divides.
        let original = if settings.copies_logits { logits } else { Bytes::ZERO };
        let temperature = match (settings.copies_logits, settings.scales_logits) {
            (true, _) => logits * 2,
            // What is sliced was divided whole, and is no view.
            (false, true) if is_sliced => logits * 2,
            (false, true) => logits * 4,
            (false, false) => logits,
        };
        // Soft-capping divides, takes the tanh and multiplies, and backward needs the tanh.
        let capping = if architecture.soft_capped { logits } else { Bytes::ZERO };
        let tanh = if training { capping } else { Bytes::ZERO };
        let divided = if architecture.divides_logits { logits * 2 } else { Bytes::ZERO };
        let temperature = temperature.max(divided);
        Self {
            head: divided.max(logits + capping) + chunk,
            loss: tanh + original + logits + taking.max(kept + entropy),
            loss_backward: tanh + temperature.max(backward).max(logits + kept + entropy_backward),
            waiting: tanh + logits,
            head_backward: tanh * 2 + logits + chunk_backward,
        }
    }

    /// Liger takes the gradients in forward, a sequence at a time, and sums those of the head.
    fn liger(
        architecture: &Architecture,
        settings: &Settings,
        batch: &ActivationSizes,
        headed: u64,
        loss: LigerLoss,
    ) -> Self {
        let vocabulary = architecture.dimensions.vocabulary;
        let rows = batch.tokens / settings.row_tokens(batch.tokens).max(1);
        let row = headed.div_ceil(rows.max(1));
        let table = vocabulary.saturating_mul(architecture.dimensions.hidden);
        let table = if settings.trains_base() || loss == LigerLoss::Sequences { table } else { 0 };
        let is_gathered = settings.strategy.shards_weights();
        let sum = if is_gathered { settings.compute } else { settings.storage }.bytes(table);
        let sequence = match loss {
            // A sequence's gradient is made in fp32, beside five tiles, and then cast.
            LigerLoss::Tiles => {
                let tile = Dtype::F32.bytes(vocabulary.min(LIGER_TILE.1)) * row.min(LIGER_TILE.0);
                Dtype::F32.bytes(table) + sum.max(tile * 5)
            }
            // The logits, and the log-softmax with two gradients. Compiling can only save on that.
            LigerLoss::Sequences => {
                let logits = settings.compute.bytes(vocabulary) * row;
                logits + (Dtype::F32.bytes(vocabulary) * row * 3).max(sum)
            }
        };
        let kept = sum + batch.hidden();
        // Backward scales the sums into copies.
        Self { head: kept + sequence, loss: kept, loss_backward: kept * 2, ..Self::default() }
    }
}

impl LogitSizes {
    /// The fp32 logits of at most `tokens` tokens.
    fn fp32(&self, tokens: u64) -> Bytes {
        self.fp32_row * tokens.min(self.tokens)
    }

    /// Inductor fuses the reductions, but may store the softmax's numerator. A loop over chunks is
    /// compiled again for each number of them, until PyTorch gives up and runs it eagerly.
    fn compiled_entropy(&self, entropy: Entropy) -> Bytes {
        match entropy {
            Entropy::Off => Bytes::ZERO,
            Entropy::Whole => self.logits,
            Entropy::Chunked => self.logits.max(self.entropy(entropy, false).0),
        }
    }

    /// What the entropy holds beside the logits, in forward and in backward.
    ///
    /// Forward holds the softmax and its product with the logits. Backward holds the softmax, the
    /// product's two gradients, and three steps of the gradient of the log-sum-exp.
    fn entropy(&self, entropy: Entropy, training: bool) -> (Bytes, Bytes) {
        let chunk = self.fp32(ENTROPY_CHUNK_TOKENS);
        match entropy {
            Entropy::Off => (Bytes::ZERO, Bytes::ZERO),
            Entropy::Whole => (self.logits * 2, self.logits * 6),
            Entropy::Chunked if !training => (chunk * 3, Bytes::ZERO),
            // Every chunk's fp32 copy and softmax are kept. Backward starts at the last chunk, and
            // from the next one on adds each gradient, padded to all tokens, to a running sum.
            Entropy::Chunked => {
                let saved = self.fp32(self.tokens) * 2;
                let last = self.fp32(self.tokens.saturating_sub(1) % ENTROPY_CHUNK_TOKENS + 1);
                let summing = (chunk * 5).max(self.logits * 2 - chunk * 2);
                let next = saved - last * 2 + self.logits + summing;
                let backward = if self.tokens > ENTROPY_CHUNK_TOKENS { next } else { Bytes::ZERO };
                (saved + chunk, backward.max(saved + last * 5))
            }
        }
    }
}
