//! What each trainer's loss holds of the logits. `launch/tests/trl_losses.py` counts the copies.

use shardlock_core::{Bytes, ModelId};
use shardlock_job::file::{EntropyName, LogprobName, Memory, ModelTable, Range};
use shardlock_model::Dtype;

use super::Run;
use super::actor::is_mixed;
use super::releases::FusedLoss;
use super::trainers::Trainer;
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::tunables::ChangeKind;

/// The columns of the vocabulary in a tile of TRL's head.
const TILE_COLUMNS: u64 = 8192;
/// A chunk's logits, probabilities, log-probs and gradient.
const CHUNK_COPIES: u64 = 4;

impl Run<'_> {
    pub(super) fn has_liger_loss(&self, keys: &Keys<'_>) -> Result<bool, Refusal> {
        let FusedLoss::Liger(key) = self.release.fused_loss else { return Ok(false) };
        Ok(self.trainer == Trainer::Grpo && keys.any_flag(&[key, "use_liger_loss"])?)
    }

    /// Whether no pass ever holds whole logits.
    pub(super) fn tiles_logits(&self, keys: &Keys<'_>) -> Result<bool, Refusal> {
        Ok(match self.release.fused_loss {
            _ if self.trainer == Trainer::AsyncGrpo => true,
            FusedLoss::Tiled => self.trainer.has_groups(),
            FusedLoss::TiledBy(key) => self.trainer == Trainer::Grpo && keys.flag(key)?,
            FusedLoss::None | FusedLoss::Liger(_) => false,
        })
    }

    /// Accelerate's mixed precision casts a model's output to fp32. DeepSpeed's does not.
    pub(super) fn logits_dtype(&self, job: &mut JobBuilder<'_>) -> Result<Dtype, Refusal> {
        let is_cast = is_mixed(job.keys)? && !self.actor.sharding.is_zero();
        let is_wide = job.table_mut(self.actor.id).compute_dtype == Some(Dtype::F32);
        Ok(if is_cast || is_wide { Dtype::F32 } else { Dtype::Bf16 })
    }

    /// The bytes of the actor's logits for `tokens`.
    pub(super) fn logit_bytes(&self, dtype: Dtype, tokens: u64) -> Bytes {
        dtype.bytes(self.actor.model.architecture.dimensions.vocabulary) * tokens
    }

    /// Says how a language model takes its log-probs.
    pub(super) fn describe_head(
        &self,
        job: &mut JobBuilder<'_>,
        id: ModelId,
    ) -> Result<(), Refusal> {
        let is_tiled = self.tiles_logits(job.keys)?;
        let is_narrow = self.logits_dtype(job)? == Dtype::Bf16;
        let table = job.table_mut(id);
        if is_tiled {
            table.logprob = Some(LogprobName::Tiled);
            return Ok(());
        }
        if is_narrow {
            // A log-softmax of one row at a time adds next to nothing, as a fused one does.
            table.logprob = Some(LogprobName::Fused);
            table.copies_logits = self.copies_logits().then_some(true);
        }
        if self.trainer.has_groups() || self.trainer.teaches_itself() {
            // Prompts never reach the head.
            let workload = &self.workload;
            let low = workload.completion_tokens(workload.batches.micro_batch_sequences);
            let high = workload.completion_tokens(workload.forward_sequences);
            table.logit_tokens = Some(Range { low, high });
        }
        Ok(())
    }

    fn copies_logits(&self) -> bool {
        self.trainer.has_groups() && self.release.copies_logits
    }

    /// Adds what the actor's loss holds beyond the log-probs of [`Self::describe_head`].
    pub(super) fn describe_loss(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let (keys, workload) = (job.keys, &self.workload);
        let has_liger_loss = self.has_liger_loss(keys)?;
        job.table_mut(self.actor.id).liger_loss = has_liger_loss.then_some(true);
        if let FusedLoss::Liger(key) | FusedLoss::TiledBy(key) = self.release.fused_loss
            && self.trainer == Trainer::Grpo
        {
            job.offer(ChangeKind::Placement, key, [true]);
        }
        if self.trainer == Trainer::AsyncGrpo && self.release.fused_loss != FusedLoss::Tiled {
            // Its earlier head takes all tokens in each tile.
            let tile = Dtype::F32.bytes(TILE_COLUMNS) * workload.micro_batch().high;
            add_to_backward(job.table_mut(self.actor.id), [Bytes::ZERO, tile * CHUNK_COPIES]);
        }
        let takes_whole_softmax = self.trainer == Trainer::OnlineDpo || self.trainer.has_teacher();
        if has_liger_loss || self.tiles_logits(keys)? || takes_whole_softmax {
            return Ok(());
        }
        let has_bonus = self.trainer == Trainer::Grpo && has_entropy_bonus(keys)?;
        let dtype = self.logits_dtype(job)?;
        let table = job.table_mut(self.actor.id);
        table.backward_entropy = has_bonus.then_some(EntropyName::Whole);
        let sequences = match dtype {
            // Backward holds four copies of fp32 logits, and a plain log-softmax three. The
            // entropy's seven are in fp32 too, and are charged in 16 bits.
            Dtype::F32 if table.compute_dtype.is_none() => {
                workload.batches.micro_batch_sequences.saturating_mul(if has_bonus { 4 } else { 1 })
            }
            // The gradient of one row.
            Dtype::Bf16 if self.copies_logits() => 1,
            _ => return Ok(()),
        };
        let high = workload.completion_tokens(sequences);
        let low = workload.tokens(sequences).low.min(high);
        add_to_backward(table, [low, high].map(|tokens| self.logit_bytes(dtype, tokens)));
        Ok(())
    }
}

pub(super) fn has_entropy_bonus(keys: &Keys<'_>) -> Result<bool, Refusal> {
    Ok(keys.number("entropy_coef")? != 0.0 || keys.flag("use_adaptive_entropy")?)
}

/// Adds a range of bytes to what a model's backward holds.
pub(super) fn add_to_backward(table: &mut ModelTable, [low, high]: [Bytes; 2]) {
    let held = table.extra_backward.unwrap_or_default();
    table.extra_backward =
        Some(Range { low: Memory(held.low.0 + low), high: Memory(held.high.0 + high) });
}
