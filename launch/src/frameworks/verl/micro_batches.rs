//! How verl cuts a rank's sequences into micro-batches, and the sizes that it refuses.

use shardlock_core::Rule;

use super::batches::StepBatch;
use super::entry::{driver_asserts, has_own_driver};
use super::releases::{MicroBatchSize, Verl};
use crate::Refusal;
use crate::backends::verl_worker::Worker;
use crate::recipe::builder::JobBuilder;
use crate::recipe::lengths::{Tokens, job_count};
use crate::recipe::translation::{Padding, TokenBudget};
use crate::recipe::tunables::{ChangeKind, Override, divisors, token_budgets};

/// A step's batch as one model sees it.
pub(super) struct ModelBatch {
    pub batch: StepBatch,
    /// The ranks that share the tokens of a micro-batch, by Ulysses or by context parallelism.
    pub sequence_parallel: u32,
    /// The number of micro-batches is a multiple of this, as an interleaved pipeline needs.
    pub round: u64,
    /// Padding is removed.
    pub packed: bool,
    pub data_parallel: u64,
}

/// The keys that size the micro-batches of one kind of pass.
pub(super) struct SizeKeys {
    /// Whether to go by `budget`, and not by `sequences`.
    pub dynamic: String,
    /// Tokens for each GPU.
    pub budget: String,
    /// Sequences over all GPUs. The same key with `_per_gpu` has replaced it.
    pub sequences: String,
}

impl SizeKeys {
    /// Those of a reward model in the trainer.
    pub(super) fn reward() -> Self {
        Self {
            dynamic: "reward_model.use_dynamic_bsz".into(),
            budget: "reward_model.forward_max_token_len_per_gpu".into(),
            sequences: "reward_model.micro_batch_size".into(),
        }
    }

    /// Those of the critic's values.
    pub(super) fn critic(release: &Verl) -> Self {
        Self {
            dynamic: "critic.use_dynamic_bsz".into(),
            budget: release.critic_keys.forward_budget.into(),
            sequences: release.critic_keys.forward_sequences.into(),
        }
    }

    /// Those of a log-prob pass whose settings are under `prefix`.
    pub(super) fn log_prob(prefix: &str) -> Self {
        Self {
            dynamic: format!("{prefix}.log_prob_use_dynamic_bsz"),
            budget: format!("{prefix}.log_prob_max_token_len_per_gpu"),
            sequences: format!("{prefix}.log_prob_micro_batch_size"),
        }
    }
}

/// What one rank's sequences are cut into.
pub(super) struct MicroBatches {
    /// The tokens of the fullest.
    pub tokens: Tokens,
    /// How many there are at most.
    pub count: u32,
    /// How many there are at least.
    pub least_count: u32,
    /// The key that sized them.
    pub key: String,
}

impl MicroBatches {
    /// Makes these the micro-batches of a trained model's passes without gradients.
    pub(super) fn set_trained_forward(self, job: &mut JobBuilder<'_>, worker: &mut Worker) {
        job.table_mut(worker.id).forward_tokens = Some(job.token_range(self.tokens));
        self.set_forward(job, worker);
    }

    /// The same for a frozen model, which has no others.
    pub(super) fn set_frozen_forward(self, job: &mut JobBuilder<'_>, worker: &mut Worker) {
        job.table_mut(worker.id).tokens = Some(job.token_range(self.tokens));
        self.set_forward(job, worker);
    }

    fn set_forward(self, job: &mut JobBuilder<'_>, worker: &mut Worker) {
        job.table_mut(worker.id).forward_micro_batches = Some(self.count);
        worker.keys.forward = Some(self.key);
    }
}

/// No config file lists the critic's inference budget, so Hydra must be told to add it.
pub(super) fn set_budget(key: &str, tokens: u64) -> Override {
    Override { added: key.contains("infer"), ..Override::new(key, tokens) }
}

impl ModelBatch {
    /// The same, for an interleaved pipeline of this many stages.
    pub(super) fn in_rounds_of(self, stages: u32) -> Self {
        Self { round: stages.max(1).into(), ..self }
    }

    /// The legacy workers take the loss of a padded batch from the responses' logits alone.
    pub(super) fn scored_fraction(&self) -> Option<f64> {
        let StepBatch { pads_to_width, width, response_width, .. } = self.batch;
        (pads_to_width && !self.packed)
            .then(|| (response_width * 1000).div_ceil(width) as f64 / 1000.0)
    }

    /// The tokens in the longest row of a padded micro-batch. A packed one is a single row.
    pub(super) fn padded_row(&self) -> Option<Tokens> {
        let StepBatch { pads_to_width, width, lengths, .. } = self.batch;
        (!self.packed)
            .then(|| if pads_to_width { Tokens::exactly(width) } else { lengths.padded(1) })
    }

    /// Cuts up the update of the model whose settings are under `own`. Returns the micro-batches of
    /// one optimizer step, and the number of optimizer steps.
    pub(super) fn cut_update(
        &self,
        job: &mut JobBuilder<'_>,
        own: &str,
        budget_key: &str,
    ) -> Result<(MicroBatches, u32), Refusal> {
        let StepBatch { prompts, legacy, rules, .. } = self.batch;
        let counts_prompts = own != "critic" || rules.critic_counts_prompts;
        // The sequences in one unit of the mini-batch's size.
        let unit = if counts_prompts { self.batch.samples_per_prompt } else { 1 };
        let ranks = self.data_parallel;
        let size_keys = SizeKeys {
            dynamic: format!("{own}.use_dynamic_bsz"),
            budget: budget_key.to_owned(),
            sequences: format!("{own}.ppo_micro_batch_size"),
        };
        let mini_key = format!("{own}.ppo_mini_batch_size");
        let mini = u64::from(job.keys.count(&mini_key)?);
        if rules.checks_mini_batch && mini > prompts && !job.keys.flag(&size_keys.dynamic)? {
            let message =
                format!("a mini-batch of {mini} prompts is larger than the batch of {prompts}");
            driver_asserts(job, |job| {
                job.add_fault(Rule::Indivisible, message, Override::new(&mini_key, prompts));
                Ok(())
            })?;
        }
        // The legacy workers round down, as long as each rank is left a sequence.
        if !legacy || mini * unit < ranks {
            job.require_multiple(&mini_key, unit, ranks, |all| {
                format!(
                    "a mini-batch of {all} sequences does not divide among {ranks} data-parallel \
                     ranks"
                )
            })?;
        }
        let (all, in_mini_batch) = (self.batch.sequences(), mini * unit);
        let is_filled = in_mini_batch <= all || has_own_driver(job.invocation);
        if is_filled && in_mini_batch > all {
            job.out.file.batch.sequences = None;
        }
        let rows = (if is_filled { in_mini_batch } else { all } / ranks).max(1);
        let may_be_uneven = rules.micro_batch_size == MicroBatchSize::MayBeUneven
            && !job.keys.is_set(&size_keys.sequences);
        // The workers divide the mini-batch as it is stated, even if the batch is smaller.
        let must_divide = (!may_be_uneven).then_some((in_mini_batch / ranks).max(1));
        let micro_batches = self.cut(job, rows, &size_keys, must_divide)?;
        if own == "critic" {
            // An update that overflows could then be either model's.
            job.out.token_budget = None;
        } else if job.keys.flag(&size_keys.dynamic)? {
            let tokens = u64::from(job.keys.count(budget_key)?) * u64::from(self.sequence_parallel);
            job.out.token_budget = Some(TokenBudget { key: budget_key.into(), tokens });
        }
        let epochs = u64::from(job.keys.count(&format!("{own}.ppo_epochs"))?);
        let epochs = if rules.repeats_epochs { epochs } else { 1 };
        Ok((micro_batches, job_count(all.div_ceil(in_mini_batch).saturating_mul(epochs))))
    }

    /// Cuts up a pass without gradients over the whole batch.
    pub(super) fn cut_forward(
        &self,
        job: &mut JobBuilder<'_>,
        size_keys: &SizeKeys,
    ) -> Result<MicroBatches, Refusal> {
        let rows = (self.batch.sequences() / self.data_parallel).max(1);
        self.cut(job, rows, size_keys, self.batch.inference_must_divide.then_some(rows))
    }

    /// Cuts up one rank's `rows`, and adds the faults and other sizes of that to the job.
    /// `must_divide` is a number of sequences that the size of a micro-batch must divide.
    fn cut(
        &self,
        job: &mut JobBuilder<'_>,
        rows: u64,
        size_keys: &SizeKeys,
        must_divide: Option<u64>,
    ) -> Result<MicroBatches, Refusal> {
        if job.keys.flag(&size_keys.dynamic)? {
            self.cut_by_tokens(job, rows, &size_keys.budget)
        } else {
            self.cut_by_sequences(job, rows, &size_keys.sequences, must_divide)
        }
    }

    fn cut_by_tokens(
        &self,
        job: &mut JobBuilder<'_>,
        rows: u64,
        key: &str,
    ) -> Result<MicroBatches, Refusal> {
        let StepBatch { lengths, width, legacy, balancing, .. } = self.batch;
        // The ranks of one Ulysses group pool their budgets.
        let ranks = u64::from(self.sequence_parallel);
        let budget = u64::from(job.keys.count(key)?) * ranks;
        let longest = if legacy { width } else { lengths.longest };
        let least = longest.div_ceil(ranks);
        let set = |tokens| set_budget(key, tokens);
        if budget < longest {
            let message =
                format!("a micro-batch of {budget} tokens cannot hold one sequence of {longest}");
            if legacy {
                job.add_conflict(message, set(least));
            } else {
                job.add_possible_fault(Rule::ModeConflict, message, set(least));
            }
        }
        let choices = token_budgets(least).into_iter().map(|tokens| vec![set(tokens)]);
        job.offer_together(ChangeKind::Batch, choices);

        let mut tokens = lengths.balanced(rows, budget, balancing);
        if !self.packed {
            // The budget counts real tokens, so short sequences bring the most padding.
            tokens.high = lengths.padded_to(width, rows, budget);
        }
        let fewest = lengths.least_balanced_count(rows, budget);
        let rounded = fewest.next_multiple_of(self.round);
        tokens.low = (tokens.low.saturating_mul(fewest) / rounded).max(1);
        if self.packed {
            let crowded =
                fullest_of_pairs(lengths.packed(rows).low, rows, rounded, lengths.longest);
            tokens.low = tokens.low.max(crowded).min(tokens.high);
        }
        let count = job_count(lengths.balanced_count(rows, budget).next_multiple_of(self.round));
        let least_count = job_count(rounded);
        Ok(MicroBatches { tokens, count, least_count, key: key.to_owned() })
    }

    /// Goes by `global_key`, or by its `_per_gpu` form.
    fn cut_by_sequences(
        &self,
        job: &mut JobBuilder<'_>,
        rows: u64,
        global_key: &str,
        must_divide: Option<u64>,
    ) -> Result<MicroBatches, Refusal> {
        let keys = job.keys;
        let per_gpu_key = format!("{global_key}_per_gpu");
        let has_global = keys.positive(global_key)?.is_some();
        let has_per_gpu = keys.positive(&per_gpu_key)?.is_some();
        // The key counts the sequences of this many ranks together.
        let (key, ranks) = if has_per_gpu || !has_global {
            (per_gpu_key.as_str(), 1)
        } else if self.batch.legacy {
            (global_key, self.data_parallel)
        } else {
            return Err(keys.missing(&per_gpu_key));
        };
        if has_global && has_per_gpu && keys.is_set(global_key) && keys.is_set(&per_gpu_key) {
            let message =
                format!("verl takes `{per_gpu_key}` or the older `{global_key}`, and not both");
            job.add_conflict(message, Override::new(global_key, "null"));
        }
        let counts_prompts = self.batch.rules.micro_batch_size == MicroBatchSize::CountsPrompts
            && key.starts_with("actor_rollout_ref.");
        let unit = if counts_prompts { self.batch.samples_per_prompt } else { 1 };
        let units = if has_global || has_per_gpu {
            u64::from(keys.count(key)?) / ranks
        } else {
            require_size(job, key)?
        };
        let sequences = units * unit;
        let whole = must_divide.unwrap_or(rows);
        let mut sizes = divisors((whole / unit).max(1));
        if sequences == 0 || must_divide.is_some() && !whole.is_multiple_of(sequences) {
            let message = format!(
                "{whole} sequences on each rank do not divide into micro-batches of {sequences}"
            );
            let nearest = sizes.iter().find(|size| **size <= units).unwrap_or(&1);
            job.add_fault(Rule::Indivisible, message, Override::new(key, nearest * ranks));
        }
        let fills_rounds =
            |sequences: u64| rows.div_ceil(sequences.max(1)).is_multiple_of(self.round);
        sizes.retain(|size| *size == 1 || fills_rounds(size * unit));
        if !fills_rounds(sequences) {
            let message = format!(
                "an interleaved pipeline takes {} micro-batches at a time, and a rank's {rows} \
                 sequences make {}",
                self.round,
                rows.div_ceil(sequences.max(1))
            );
            let nearest = sizes.iter().find(|size| **size <= units).unwrap_or(&1);
            job.add_fault(Rule::Indivisible, message, Override::new(key, nearest * ranks));
        }
        job.offer(ChangeKind::Batch, key, sizes.into_iter().map(|size| size * ranks));

        let may_be_filled = sequences > rows && has_own_driver(job.invocation);
        let most = if may_be_filled { sequences } else { sequences.clamp(1, rows) };
        let sequences = sequences.clamp(1, rows);
        if !self.packed && self.batch.pads_to_width {
            self.pad_to_full_width(job)?;
        }
        let tokens = Tokens { low: self.tokens_of(sequences).low, high: self.tokens_of(most).high };
        let count = job_count(rows.div_ceil(sequences));
        Ok(MicroBatches { tokens, count, least_count: count, key: key.into() })
    }

    fn tokens_of(&self, sequences: u64) -> Tokens {
        if self.packed {
            self.batch.lengths.packed(sequences)
        } else if self.batch.pads_to_width {
            Tokens::exactly(self.batch.width.saturating_mul(sequences))
        } else {
            self.batch.lengths.padded(sequences)
        }
    }

    fn pad_to_full_width(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let prompt_tokens = job.keys.count("data.max_prompt_length")?.into();
        job.out.padding = Some(Padding { prompt_tokens, response_key: "data.max_response_length" });
        job.assume(format!(
            "without `use_remove_padding`, every sequence is padded to {} tokens",
            self.batch.width
        ));
        Ok(())
    }
}

/// verl asserts that a pass has a size for its micro-batches. Returns the size to count with.
fn require_size(job: &mut JobBuilder<'_>, key: &str) -> Result<u64, Refusal> {
    let keys = job.keys;
    if keys.is_set(key) || !keys.has(key) {
        return Ok(keys.count(key)?.into());
    }
    let message = format!("verl needs a size for micro-batches in `{key}`; 1 is counted here");
    let fix = Override::new(key, 1);
    // Settings without their command may be only a part of a launch, and a fork may have a default.
    if job.invocation.program.is_empty() || has_own_driver(job.invocation) {
        job.add_possible_fault(Rule::ModeConflict, message, fix);
    } else {
        job.add_conflict(message, fix);
    }
    Ok(1)
}

/// The fewest tokens in the fullest of `count` micro-batches, where `rows` sequences are too few to
/// give each two. Those with one hold at most the `longest`, which leaves the rest of `all` tokens
/// to the others: 3 sequences of 60 in 2 micro-batches put 120 into one, and not 90.
fn fullest_of_pairs(all: u64, rows: u64, count: u64, longest: u64) -> u64 {
    let shared = rows.saturating_sub(count);
    if shared == 0 || shared >= count {
        return 0;
    }
    all.saturating_sub(longest.saturating_mul(count - shared)) / shared
}
