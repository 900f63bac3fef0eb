//! The teacher of GKD, GOLD and `DistillationTrainer`, and the divergence from its logits.

use shardlock_core::Transition;
use shardlock_job::file::{LogprobName, Memory, Range};
use shardlock_model::Dtype;

use super::Run;
use super::asserts::conflict_at;
use super::trainers::Trainer;
use crate::Refusal;
use crate::backends::sharding::load_in_place;
use crate::backends::trainer::{FrozenModels, MICRO_BATCH};
use crate::recipe::builder::JobBuilder;
use crate::recipe::tunables::ChangeKind;

const TEACHER: &str = "teacher_model_name_or_path";
/// The fp32 copies of the logits that a plain log-softmax holds, which every actor is charged.
const PLAIN_COPIES: u64 = 3;
/// Those of `generalized_jsd_loss` at the height of its backward: for a KL divergence, which
/// `beta` 0 or 1 gives, and for a mixture. `launch/tests/trl_losses.py` counts them.
const KL_COPIES: u64 = 10;
const MIXTURE_COPIES: u64 = 17;
/// The tokens in a chunk of `DistillationTrainer`'s own loss, and of Liger's.
const CHUNK_TOKENS: u64 = 256;
const LIGER_CHUNK_TOKENS: u64 = 1024;

impl Run<'_> {
    pub(super) fn add_teacher(
        &self,
        job: &mut JobBuilder<'_>,
        frozen: &mut FrozenModels,
    ) -> Result<(), Refusal> {
        let keys = job.keys;
        let model = job.find_model("teacher", TEACHER)?;
        let mut dtype = self.release.stored_dtype(job, &model, self.actor.sharding)?;
        let own = ["teacher_model_init_kwargs.dtype", "teacher_model_init_kwargs.torch_dtype"];
        let own = own.into_iter().find(|key| keys.is_set(key));
        if let Some(key) = own.filter(|_| !self.actor.sharding.is_zero()) {
            dtype = keys.dtype(key)?.or(model.architecture.dtype).unwrap_or(Dtype::F32);
        }
        let tokens = self.workload.tokens(self.workload.batches.micro_batch_sequences);
        let id = self.zero_or_whole().add_model(job, "teacher", &model, dtype, tokens)?;
        self.describe_passes(job, id)?;
        job.table_mut(id).quantization = None;
        frozen.load.append(load_in_place(self.sources.init, id, &model, TEACHER));
        frozen.passes.add_because(self.sources.log_probs, Transition::forward(id), MICRO_BATCH);

        let [ours, theirs] =
            [&self.actor.model, &model].map(|it| it.architecture.dimensions.vocabulary);
        if ours != theirs && self.trainer != Trainer::Gold {
            let message = format!(
                "the student has {ours} tokens in its vocabulary, and the teacher {theirs}"
            );
            conflict_at(job, message, TEACHER);
        }

        let beta = keys.number("beta")?;
        let copies = if beta == 0.0 || beta == 1.0 { KL_COPIES } else { MIXTURE_COPIES };
        let logits = |tokens: u64| Memory(Dtype::F32.bytes(ours) * tokens);
        let extra = if let Some(chunk) = self.divergence_chunk(job)? {
            for id in [self.actor.id, id] {
                job.table_mut(id).logprob = Some(LogprobName::Chunked);
            }
            Range { low: logits(0), high: logits(tokens.high.min(chunk).saturating_mul(copies)) }
        } else {
            let mut scored = job.table_mut(self.actor.id).tokens.unwrap_or_default();
            if self.trainer == Trainer::Distillation {
                let sequences = self.workload.batches.micro_batch_sequences;
                scored.high = scored.high.min(self.workload.completion_tokens(sequences));
            }
            let more = |tokens: u64| logits(tokens.saturating_mul(copies - PLAIN_COPIES));
            // The two KL divergences differ by one copy.
            let low = logits(scored.low.saturating_mul(copies - PLAIN_COPIES - 1));
            Range { low, high: more(scored.high) }
        };
        job.table_mut(self.actor.id).extra_backward = Some(extra);
        Ok(())
    }

    /// The tokens whose divergence is taken at once, if that is not all of them.
    fn divergence_chunk(&self, job: &mut JobBuilder<'_>) -> Result<Option<u64>, Refusal> {
        if self.trainer == Trainer::Distillation && self.release.chunks_distillation {
            return Ok(Some(CHUNK_TOKENS));
        }
        if !self.release.has_liger_divergence {
            return Ok(None);
        }
        job.offer(ChangeKind::Placement, "use_liger_kernel", [true]);
        Ok(job.keys.flag("use_liger_kernel")?.then_some(LIGER_CHUNK_TOKENS))
    }
}
