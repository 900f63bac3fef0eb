//! How a rollout's samples become optimizer steps and micro-batches.

use shardlock_core::{ModelId, Rule};

use super::names::{self, Flags};
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::lengths::{Balancing, Lengths, Tokens, job_count};
use crate::recipe::translation::{StepSize, TokenBudget};
use crate::recipe::tunables::{ChangeKind, divisors, token_budgets};

/// The smallest budget that a fix tries.
const BUDGET_MIN: u64 = 1024;

/// The samples of one rollout.
pub(super) struct Batch {
    pub samples: u64,
    pub lengths: Lengths,
    /// The longest sequence that the launch allows.
    pub max_length: u64,
    /// The ranks of ring attention, which share each micro-batch's tokens.
    ring: u64,
    pub is_dynamic: bool,
    pub is_packed: bool,
    /// In all epochs over one rollout.
    pub optimizer_steps: u32,
    /// The key that sizes a micro-batch of the update.
    pub train_key: &'static str,
    /// The key that sizes one without gradients.
    pub forward_key: &'static str,
}

impl Batch {
    pub(super) fn read(job: &mut JobBuilder<'_>, flags: Flags<'_>) -> Result<Self, Refusal> {
        let keys = flags.keys;
        let max_length = match flags.positive(names::MAX_LENGTH)? {
            Some(length) => length.into(),
            None if keys.has("prompt_max_len") => {
                u64::from(keys.count("prompt_max_len")?)
                    + u64::from(keys.count("generate_max_len")?)
            }
            None => flags.count(names::MAX_LENGTH)?.into(),
        };
        let lengths = Lengths::new(max_length, job.options);
        job.set_lengths(lengths);
        let samples =
            u64::from(flags.count(names::PROMPTS)?) * u64::from(flags.count(names::SAMPLES)?);
        let epochs = u64::from(flags.count(names::EPOCHS)?);
        job.out.step_size = StepSize { sequences: samples, epochs };
        let steps = (samples / u64::from(flags.count(names::TRAIN_BATCH)?)).max(1);
        let ring = u64::from(flags.count(names::RING)?);
        if ring > 1 && flags.positive(names::RING_STRIDE)? > Some(1) {
            let setting = keys.setting(flags.key(names::RING_STRIDE));
            job.warn(format!(
                "{setting} gathers that many heads' keys and values, which are not counted"
            ));
        }
        let is_dynamic = flags.is_on(names::DYNAMIC)?;
        let (train, forward) = match is_dynamic {
            true if flags.is_set(names::FORWARD_BUDGET) => (names::BUDGET, names::FORWARD_BUDGET),
            true => (names::BUDGET, names::BUDGET),
            false => (names::MICRO_BATCH, names::FORWARD_BATCH),
        };
        Ok(Self {
            samples,
            lengths,
            max_length,
            ring,
            is_dynamic,
            is_packed: flags.is_on(names::PACKING)? || is_dynamic || ring > 1,
            optimizer_steps: job_count(steps.saturating_mul(epochs)),
            train_key: flags.key(train),
            forward_key: flags.key(forward),
        })
    }

    /// How many micro-batches a role with `gpus` works on side by side. Adds the fault of a ring
    /// that does not divide them.
    pub(super) fn data_parallel(
        &self,
        job: &mut JobBuilder<'_>,
        flags: Flags<'_>,
        gpus: u32,
    ) -> u64 {
        let gpus = u64::from(gpus);
        if !gpus.is_multiple_of(self.ring) {
            let smaller = divisors(gpus).into_iter().find(|size| *size < self.ring).unwrap_or(1);
            let message = format!("{gpus} GPUs do not divide into rings of {}", self.ring);
            let fix = flags.set(names::RING, smaller);
            job.add_fault(Rule::Indivisible, message, fix);
        }
        (gpus / self.ring).max(1)
    }

    /// Sizes the passes without gradients of `model`, which has `ranks` side by side. The
    /// micro-batches are cut once, for the `actor_ranks`.
    pub(super) fn describe_forward(
        &self,
        job: &mut JobBuilder<'_>,
        model: ModelId,
        ranks: u64,
        actor_ranks: u64,
    ) -> Result<(), Refusal> {
        let size = u64::from(job.keys.count(self.forward_key)?);
        let on_rank = self.samples.div_ceil(ranks);
        let (tokens, count) = if self.is_dynamic {
            offer_budgets(job, self.forward_key, size);
            let budget = size * self.ring;
            let on_actor_rank = self.samples.div_ceil(actor_ranks);
            let mut tokens = self.budgeted(on_actor_rank, budget);
            // Their number is rounded down to the same on every rank, which makes them larger.
            let all = self.lengths.packed(on_actor_rank);
            let fewest = (all.low / budget).max(1);
            tokens.high = tokens.high.max(all.high.min(budget.saturating_add(budget / fewest)));
            (tokens, self.lengths.balanced_count(on_rank, budget))
        } else {
            job.offer(ChangeKind::Batch, self.forward_key, divisors(on_rank));
            (self.counted(size.min(on_rank)), on_rank.div_ceil(size))
        };
        let tokens = job.token_range(self.on_one_rank(tokens));
        let table = job.table_mut(model);
        // An update, where there is one, has its own.
        table.tokens = Some(tokens);
        table.forward_tokens = Some(tokens);
        table.forward_micro_batches = Some(job_count(count));
        Ok(())
    }

    /// Sizes the update of `model`, which has `ranks` side by side.
    pub(super) fn describe_update(
        &self,
        job: &mut JobBuilder<'_>,
        flags: Flags<'_>,
        model: ModelId,
        ranks: u64,
    ) -> Result<(), Refusal> {
        let size = u64::from(job.keys.count(self.train_key)?);
        let step = u64::from(flags.count(names::TRAIN_BATCH)?);
        let on_rank = step.div_ceil(ranks);
        let (tokens, count) = if self.is_dynamic {
            let samples = self.samples;
            if step < ranks {
                let message = format!("a step's {step} samples are fewer than the {ranks} ranks");
                job.add_fault(Rule::Indivisible, message, flags.set(names::TRAIN_BATCH, ranks));
            } else if step > samples {
                let message = format!(
                    "a rollout of {samples} samples cannot fill a step of {step}, so nothing would train"
                );
                job.add_fault(Rule::Indivisible, message, flags.set(names::TRAIN_BATCH, samples));
            }
            offer_budgets(job, self.train_key, size);
            job.out.token_budget = Some(TokenBudget { key: self.train_key.into(), tokens: size });
            let budget = size * self.ring;
            (self.budgeted(on_rank, budget), self.lengths.balanced_count(on_rank, budget))
        } else {
            require_whole_micro_batches(job, flags, ranks)?;
            job.offer(ChangeKind::Batch, self.train_key, divisors(on_rank));
            (self.counted(size), on_rank.div_ceil(size))
        };
        let tokens = job.token_range(self.on_one_rank(tokens));
        let table = job.table_mut(model);
        table.tokens = Some(tokens);
        table.micro_batches = Some(job_count(count));
        Ok(())
    }

    fn counted(&self, sequences: u64) -> Tokens {
        if self.is_packed { self.lengths.packed(sequences) } else { self.lengths.padded(sequences) }
    }

    /// A sample that is longer than the budget gets a micro-batch of its own.
    fn budgeted(&self, sequences: u64, budget: u64) -> Tokens {
        let filled = self.lengths.balanced(sequences, budget, Balancing::Tokens);
        let alone = self.lengths.padded(1);
        Tokens { low: filled.low.max(alone.low), high: filled.high.max(alone.high) }
    }

    fn on_one_rank(&self, Tokens { low, high }: Tokens) -> Tokens {
        Tokens { low: low.div_ceil(self.ring), high: high.div_ceil(self.ring) }
    }
}

/// DeepSpeed's own check of the batch.
pub(super) fn require_whole_micro_batches(
    job: &mut JobBuilder<'_>,
    flags: Flags<'_>,
    ranks: u64,
) -> Result<(), Refusal> {
    let size = u64::from(flags.count(names::MICRO_BATCH)?);
    job.require_multiple(flags.key(names::TRAIN_BATCH), 1, ranks * size, |all| {
        format!("a step's {all} samples do not divide into {ranks} ranks' micro-batches of {size}")
    })
}

fn offer_budgets(job: &mut JobBuilder<'_>, key: &str, current: u64) {
    job.offer(ChangeKind::Batch, key, token_budgets(BUDGET_MIN.min(current)));
}
