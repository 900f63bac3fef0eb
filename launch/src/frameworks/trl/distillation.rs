//! The teacher of a trainer that distils, and the divergence from its logits.

use shardlock_core::{ModelId, Transition};
use shardlock_job::file::{LogprobName, StrategyName};
use shardlock_model::Dtype;

use super::Run;
use super::asserts::conflict_at;
use super::logits::add_to_backward;
use super::trainers::Trainer;
use crate::Refusal;
use crate::backends::sharding::load_in_place;
use crate::backends::trainer::{FrozenModels, MICRO_BATCH};
use crate::recipe::builder::JobBuilder;
use crate::recipe::lengths::Tokens;
use crate::recipe::tunables::ChangeKind;

const TEACHER: &str = "teacher_model_name_or_path";
/// The copies of the logits that `generalized_jsd_loss` holds at the height of its backward: for a
/// KL divergence, which `beta` 0 or 1 gives, and for a mixture.
const KL_COPIES: u64 = 10;
const MIXTURE_COPIES: u64 = 17;
/// The same where self-distillation compares only a few tokens of the vocabulary.
const PARTIAL_COPIES: u64 = 5;
/// The tokens in a chunk of `DistillationTrainer`'s own loss, and of Liger's.
const CHUNK_TOKENS: u64 = 256;
const LIGER_CHUNK_TOKENS: u64 = 1024;

impl Run<'_> {
    pub(super) fn add_teacher(
        &self,
        job: &mut JobBuilder<'_>,
        frozen: &mut FrozenModels,
    ) -> Result<(), Refusal> {
        let id = if self.trainer.teaches_itself() {
            self.add_own_teacher(job, frozen)?
        } else {
            self.add_other_teacher(job, frozen)?
        };
        frozen.passes.add_because(self.sources.log_probs, Transition::forward(id), MICRO_BATCH);
        self.describe_divergence(job, id)
    }

    /// The policy itself, or a copy of it that is frozen or follows it slowly.
    fn add_own_teacher(
        &self,
        job: &mut JobBuilder<'_>,
        frozen: &mut FrozenModels,
    ) -> Result<ModelId, Refusal> {
        let (keys, actor, workload) = (job.keys, &self.actor, &self.workload);
        let mut id = actor.id;
        if actor.lora_rank.is_none() && keys.word("teacher_model_kind")? != "live" {
            let dtype = self.release.stored_dtype(job, &actor.model, actor.sharding)?;
            let sharding = actor.sharding.frozen();
            id = sharding.add_model(job, "teacher", &actor.model, dtype, workload.micro_batch())?;
            self.describe_passes(job, id)?;
            job.table_mut(id).single_unit =
                (sharding.strategy == StrategyName::Fsdp2).then_some(true);
            frozen.load.append(load_in_place(self.sources.init, id, &actor.model, self.model_key));
        }
        if self.trainer == Trainer::Sdpo {
            // Its teacher is also shown a solution and feedback.
            let longest = u64::from(keys.count("max_reprompt_len")?) + workload.completion;
            let high = longest.saturating_mul(workload.batches.micro_batch_sequences);
            let tokens = workload.micro_batch();
            let tokens = job.token_range(Tokens { high: high.max(tokens.high), ..tokens });
            job.table_mut(id).forward_tokens = Some(tokens);
        }
        Ok(id)
    }

    fn add_other_teacher(
        &self,
        job: &mut JobBuilder<'_>,
        frozen: &mut FrozenModels,
    ) -> Result<ModelId, Refusal> {
        let keys = job.keys;
        let model = job.find_model("teacher", TEACHER)?;
        let mut dtype = self.release.stored_dtype(job, &model, self.actor.sharding)?;
        let own = ["teacher_model_init_kwargs.dtype", "teacher_model_init_kwargs.torch_dtype"];
        let own = own.into_iter().find(|key| keys.is_set(key));
        if let Some(key) = own.filter(|_| !self.actor.sharding.is_zero()) {
            dtype = keys.dtype(key)?.or(model.architecture.dtype).unwrap_or(Dtype::F32);
        }
        let tokens = self.workload.micro_batch();
        let id = self.zero_or_whole().add_model(job, "teacher", &model, dtype, tokens)?;
        self.describe_passes(job, id)?;
        job.table_mut(id).quantization = None;
        frozen.load.append(load_in_place(self.sources.init, id, &model, TEACHER));

        let [ours, theirs] =
            [&self.actor.model, &model].map(|it| it.architecture.dimensions.vocabulary);
        if ours != theirs && self.trainer != Trainer::Gold {
            let message = format!(
                "the student has {ours} tokens in its vocabulary, and the teacher {theirs}"
            );
            conflict_at(job, message, TEACHER);
        }
        Ok(id)
    }

    fn describe_divergence(
        &self,
        job: &mut JobBuilder<'_>,
        teacher: ModelId,
    ) -> Result<(), Refusal> {
        let (keys, is_own) = (job.keys, self.trainer.teaches_itself());
        let weight = keys.number(if is_own { "distillation_alpha" } else { "beta" })?;
        let copies = if is_own && keys.word("distillation_mode")? != "full_logits" {
            PARTIAL_COPIES
        } else if weight == 0.0 || weight == 1.0 {
            KL_COPIES
        } else {
            MIXTURE_COPIES
        };
        let (dtype, chunk) = (self.logits_dtype(job)?, self.divergence_chunk(job)?);
        if chunk.is_some() {
            for id in [self.actor.id, teacher] {
                job.table_mut(id).logprob = Some(LogprobName::Chunked);
            }
        }
        let table = job.table_mut(self.actor.id);
        let mut scored = table.tokens.unwrap_or_default();
        if self.trainer == Trainer::Distillation || is_own {
            let sequences = self.workload.batches.micro_batch_sequences;
            scored.high = scored.high.min(self.workload.completion_tokens(sequences));
            scored.low = scored.low.min(scored.high);
        }
        // Every actor is charged three or four copies, and the two KL divergences differ by one.
        let rows = match chunk {
            Some(chunk) => [0, scored.high.min(chunk) * copies],
            None => [scored.low.saturating_mul(copies - 5), scored.high.saturating_mul(copies - 3)],
        };
        add_to_backward(table, rows.map(|rows| self.logit_bytes(dtype, rows)));
        Ok(())
    }

    /// The tokens whose divergence is taken at once, if that is not all of them.
    fn divergence_chunk(&self, job: &mut JobBuilder<'_>) -> Result<Option<u64>, Refusal> {
        if self.trainer == Trainer::Distillation && self.release.chunks_distillation {
            return Ok(Some(CHUNK_TOKENS));
        }
        if !self.release.has_liger_divergence || self.trainer.teaches_itself() {
            return Ok(None);
        }
        job.offer(ChangeKind::Placement, "use_liger_kernel", [true]);
        Ok(job.keys.flag("use_liger_kernel")?.then_some(LIGER_CHUNK_TOKENS))
    }
}
