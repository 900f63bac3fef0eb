//! How EasyR1 cuts a batch into micro-batches, and the sizes that it refuses.

use shardlock_core::{ModelId, Rule};

use super::releases::EasyR1;
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::lengths::{Balancing, Lengths, Tokens, job_count};
use crate::recipe::models::FoundModel;
use crate::recipe::translation::{Padding, StepSize};
use crate::recipe::tunables::{ChangeKind, Override, divisors};

const PROMPTS: &str = "data.rollout_batch_size";
const SAMPLES: &str = "worker.rollout.n";
pub(super) const RESPONSE: &str = "data.max_response_length";

/// The model types that `apply_ulysses_patch` takes. It runs whenever padding is removed.
const PACKABLE: &str = "llama gemma gemma2 mistral qwen2 qwen2_moe qwen3 qwen3_moe qwen2_vl \
                        qwen2_5_vl qwen3_vl qwen3_vl_moe";

/// The sequences of one step.
#[derive(Clone, Copy)]
pub(super) struct StepBatch {
    pub prompt_width: u64,
    /// The longest prompt and the longest response together.
    pub width: u64,
    prompts: u64,
    samples_per_prompt: u64,
    lengths: Lengths,
}

/// A step's batch as the actor or the critic cuts it. The reference follows the actor.
pub(super) struct ModelBatch {
    batch: StepBatch,
    /// `worker.actor` or `worker.critic`.
    prefix: &'static str,
    ulysses_key: String,
    /// The ranks that get the same sequences. They divide them only if padding is removed.
    ulysses: u32,
    data_parallel: u64,
    packed: bool,
    dynamic: bool,
}

/// What one rank's sequences are cut into.
pub(super) struct MicroBatches {
    /// The tokens of the fullest.
    pub tokens: Tokens,
    /// How many there are at most.
    pub count: u32,
    /// The key that sized them.
    pub key: String,
}

impl StepBatch {
    /// Reads the batch, and adds its size and its faults to the job.
    pub(super) fn add(job: &mut JobBuilder<'_>) -> Result<Self, Refusal> {
        let keys = job.keys;
        let count = |key| keys.count(key).map(u64::from);
        let prompt_width = count("data.max_prompt_length")?;
        let width = prompt_width + count(RESPONSE)?;
        let prompts = count(PROMPTS)?;
        let samples_per_prompt = count(SAMPLES)?;

        let gpus = u64::from(job.gpus());
        let at_once = "data.mini_rollout_batch_size";
        if keys.positive(at_once)?.is_some() {
            job.require_multiple(at_once, 1, gpus, |all| {
                format!("{all} prompts do not divide among {gpus} GPUs")
            })?;
            job.require_multiple(PROMPTS, samples_per_prompt, gpus, |all| {
                format!("{all} sequences do not divide among {gpus} GPUs")
            })?;
        } else {
            job.require_multiple(PROMPTS, 1, gpus, |all| {
                format!("{all} prompts do not divide among {gpus} GPUs")
            })?;
        }
        let estimator = keys.word("algorithm.adv_estimator")?;
        if samples_per_prompt == 1 && ["grpo", "grpo_passk", "rloo"].contains(&estimator.as_str()) {
            let message = format!("`{estimator}` compares at least two samples of each prompt");
            job.add_conflict(message, Override::new(SAMPLES, 2));
        }
        let lengths = Lengths::new(width, job.options);
        job.set_lengths(lengths);
        let epochs = count("worker.actor.ppo_epochs")?;
        job.out.step_size = StepSize { sequences: prompts * samples_per_prompt, epochs };
        Ok(Self { prompt_width, width, prompts, samples_per_prompt, lengths })
    }

    /// Divides the batch among the ranks of the model whose settings are under `prefix`.
    pub(super) fn divide_for(
        &self,
        job: &mut JobBuilder<'_>,
        release: &EasyR1,
        prefix: &'static str,
        model: &FoundModel,
    ) -> Result<ModelBatch, Refusal> {
        let keys = job.keys;
        let gpus = job.gpus();
        let packing_key = format!("{prefix}.padding_free");
        let packed = keys.flag(&packing_key)?;
        let model_type = model.architecture.model_type.as_str();
        let is_packable = PACKABLE.split_whitespace().any(|known| known == model_type);
        if packed && !is_packable {
            let message = format!("EasyR1 cannot remove the padding for a `{model_type}` model");
            job.add_conflict(message, Override::new(&packing_key, false));
        } else if !packed && is_packable {
            job.offer(ChangeKind::Layout, &packing_key, [true]);
        }
        let ulysses_key = format!("{prefix}.{}", release.ulysses_key);
        let ulysses = keys.count(&ulysses_key)?;
        if !gpus.is_multiple_of(ulysses) {
            let message = format!("{gpus} GPUs do not divide into Ulysses groups of {ulysses}");
            job.add_fault(Rule::Indivisible, message, Override::new(&ulysses_key, 1));
        }
        if packed {
            job.offer_sequence_parallel(&ulysses_key, gpus);
        }
        Ok(ModelBatch {
            batch: *self,
            prefix,
            ulysses_key,
            ulysses,
            data_parallel: u64::from((gpus / ulysses).max(1)),
            packed,
            dynamic: keys.flag(&format!("{prefix}.dynamic_batching"))?,
        })
    }
}

impl ModelBatch {
    /// Says how `model` shares a micro-batch among ranks, and which of its logits are scored.
    pub(super) fn describe(&self, job: &mut JobBuilder<'_>, model: ModelId) {
        let StepBatch { width, prompt_width, .. } = self.batch;
        if !self.packed {
            let thousandths = ((width - prompt_width) * 1000).div_ceil(width);
            job.table_mut(model).scored_fraction = Some(thousandths as f64 / 1000.0);
        } else if self.ulysses > 1 {
            job.table_mut(model).sequence_parallel = Some(self.ulysses);
            job.set_parallel_key(model, &self.ulysses_key);
        }
    }

    /// Returns the micro-batches of one optimizer step, and the optimizer steps of an update.
    pub(super) fn cut_update(
        &self,
        job: &mut JobBuilder<'_>,
    ) -> Result<(MicroBatches, u32), Refusal> {
        let StepBatch { prompts, samples_per_prompt, .. } = self.batch;
        let keys = job.keys;
        let ranks = self.data_parallel;
        let mini_key = format!("{}.global_batch_size", self.prefix);
        let mini = u64::from(keys.count(&mini_key)?);
        let on_each_rank = |mini: u64| mini * samples_per_prompt / ranks;
        let splits = |mini: &u64| {
            let all = on_each_rank(prompts);
            prompts.is_multiple_of(*mini)
                && on_each_rank(*mini) > 0
                && all.is_multiple_of(on_each_rank(*mini))
        };
        if !splits(&mini) {
            let message = format!(
                "{prompts} prompts x {samples_per_prompt} samples on {ranks} data-parallel ranks do \
                 not divide into mini-batches of {mini} prompts"
            );
            let sizes = divisors(prompts).into_iter().filter(splits);
            let nearest = sizes.min_by_key(|size| size.abs_diff(mini)).unwrap_or(prompts);
            job.add_fault(Rule::Indivisible, message, Override::new(&mini_key, nearest));
        }
        let rows = on_each_rank(mini.min(prompts)).max(1);
        let key = format!("{}.micro_batch_size_per_device_for_update", self.prefix);
        let offload_key = format!("{}.fsdp.enable_cpu_offload", self.prefix);
        if keys.flag(&offload_key)? && u64::from(keys.count(&key)?) != rows {
            let message = format!(
                "under FSDP's CPU offload, EasyR1 needs all {rows} sequences of a rank in one \
                 micro-batch"
            );
            job.add_conflict(message, Override::new(&offload_key, false));
        }
        let epochs = u64::from(keys.count(&format!("{}.ppo_epochs", self.prefix))?);
        let micro_batches = self.cut(job, rows, rows, key)?;
        Ok((micro_batches, job_count(prompts.div_ceil(mini) * epochs)))
    }

    /// Cuts up a pass without gradients over the whole batch.
    pub(super) fn cut_forward(&self, job: &mut JobBuilder<'_>) -> Result<MicroBatches, Refusal> {
        let sequences = self.batch.prompts * self.batch.samples_per_prompt;
        let rows = (sequences / self.data_parallel).max(1);
        let key = format!("{}.micro_batch_size_per_device_for_experience", self.prefix);
        self.cut(job, rows, if self.dynamic { sequences } else { rows }, key)
    }

    /// Cuts up one rank's `rows` by the size at `key`, which must divide `dividend`.
    fn cut(
        &self,
        job: &mut JobBuilder<'_>,
        rows: u64,
        dividend: u64,
        key: String,
    ) -> Result<MicroBatches, Refusal> {
        let StepBatch { lengths, width, prompt_width, .. } = self.batch;
        let size = u64::from(job.keys.count(&key)?);
        if !dividend.is_multiple_of(size) {
            let message =
                format!("{dividend} sequences do not divide into micro-batches of {size}");
            let nearest = divisors(dividend).into_iter().find(|other| *other <= size).unwrap_or(1);
            job.add_fault(Rule::Indivisible, message, Override::new(&key, nearest));
        }
        job.offer(ChangeKind::Batch, &key, divisors(rows));

        let size = size.min(rows);
        if self.dynamic {
            // The size only gives a budget of tokens: that many sequences at their longest.
            let budget = size.saturating_mul(width);
            let mut tokens = lengths.balanced(rows, budget, Balancing::Tokens);
            if !self.packed {
                tokens.high = lengths.padded_to(width, rows, budget);
            }
            let count = job_count(lengths.balanced_count(rows, budget));
            return Ok(MicroBatches { tokens, count, key });
        }
        let tokens = if self.packed {
            lengths.packed(size)
        } else {
            job.out.padding = Some(Padding { prompt_tokens: prompt_width, response_key: RESPONSE });
            job.assume(format!(
                "without `padding_free`, every sequence is padded to {width} tokens"
            ));
            Tokens::exactly(width.saturating_mul(size))
        };
        Ok(MicroBatches { tokens, count: job_count(rows.div_ceil(size)), key })
    }
}
