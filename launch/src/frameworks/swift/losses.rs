//! How many copies of the logits ms-swift's own losses hold at their peak.
//!
//! The counts are of live tensors, taken on a CPU from the release's own functions and rounded up.

use super::generation::Source;
use super::sequences;
use crate::Refusal;
use crate::recipe::keys::Keys;

/// A count for each divergence that GKD's `beta` chooses.
pub(super) struct ByDivergence {
    forward: u64,
    reverse: u64,
    /// Any `beta` between 0 and 1.
    mixed: u64,
}

/// `gkd_loss`, with the student's logits and the teacher's in one dtype. It works in chunks, but
/// backward needs the tensors of every chunk.
pub(super) const DIVERGENCE_COPIES: ByDivergence =
    ByDivergence { forward: 9, reverse: 10, mixed: 14 };

/// The same under Megatron, in bytes for each logit. The student's are in fp32, and the teacher's
/// are counted apart.
pub(super) const MEGATRON_DIVERGENCE_BYTES: ByDivergence =
    ByDivergence { forward: 23, reverse: 29, mixed: 43 };

/// With `gkd_logits_topk`, it holds only what selects the student's logits.
pub(super) const MEGATRON_TOP_K_BYTES: u64 = 13;

impl ByDivergence {
    pub(super) fn of(&self, keys: &Keys<'_>) -> Result<u64, Refusal> {
        // GKD's own default is 0.5.
        let beta = if keys.is_set("beta") { keys.number("beta")? } else { 0.5 };
        Ok(match beta {
            0.0 => self.forward,
            1.0 => self.reverse,
            _ => self.mixed,
        })
    }
}

/// The bytes for each logit of GRPO's log-softmax under Megatron, in a pass with gradients and in
/// one without. Across ranks it is made of several steps, each with a result of its own.
pub(super) const fn megatron_log_softmax_bytes(is_split: bool, has_entropy: bool) -> (u64, u64) {
    let (backward, forward) = if is_split { (16, 8) } else { (12, 4) };
    (if has_entropy { backward + 4 } else { backward }, forward)
}

/// The most of a micro-batch's `tokens` that GKD's loss is taken over. Only a response that the
/// student has generated in one turn is bounded.
pub(super) fn scored_tokens(
    keys: &Keys<'_>,
    source: Source,
    sequences: u64,
    tokens: u64,
) -> Result<u64, Refusal> {
    let is_generated = source != Source::Data && keys.number("lmbda")? >= 1.0;
    if !is_generated || sequences::has_turns(keys, &sequences::Generator::Engine)? {
        return Ok(tokens);
    }
    Ok(tokens.min(sequences.saturating_mul(sequences::completion(keys)?)))
}
