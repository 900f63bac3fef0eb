//! How verl cuts a batch into micro-batches, and the sizes that it refuses.

use shardlock_core::{ModelId, Rule};

use super::entry::{driver_asserts, has_own_driver};
use super::releases::{MicroBatchSize, Verl};
use crate::Refusal;
use crate::backends::verl_worker::ulysses_sizes;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::lengths::{Balancing, Lengths, Tokens, job_count};
use crate::recipe::models::FoundModel;
use crate::recipe::translation::{Padding, StepSize, TokenBudget};
use crate::recipe::tunables::{ChangeKind, Override, divisors, token_budgets};

const PROMPTS: &str = "data.train_batch_size";

/// The sequences of one step.
#[derive(Clone, Copy)]
pub(super) struct StepBatch {
    /// The GPUs that train.
    pub gpus: u32,
    /// The longest prompt and the longest response together.
    pub width: u64,
    /// The trained models are in the legacy workers.
    pub legacy: bool,
    rules: SizeRules,
    response_width: u64,
    prompts: u64,
    samples_per_prompt: u64,
    lengths: Lengths,
    /// Each rank's sequences are sorted by length.
    sorted: bool,
    balancing: Balancing,
    /// A pass without gradients needs micro-batches of equal size. The legacy workers split a batch
    /// unevenly, and later releases pad it.
    inference_must_divide: bool,
}

/// What a release makes of the sizes of mini-batches and micro-batches. See [`Verl`].
#[derive(Clone, Copy)]
struct SizeRules {
    micro_batch_size: MicroBatchSize,
    critic_counts_prompts: bool,
    repeats_epochs: bool,
    checks_mini_batch: bool,
}

/// The prefixes of one model's settings.
#[derive(Clone, Copy)]
pub(super) struct Prefixes<'a> {
    /// Of its batch settings and its strategy, such as `critic`.
    pub own: &'a str,
    /// Of its path and its layers, such as `critic.model`.
    pub model: &'a str,
    /// Of its FSDP settings, such as `critic.fsdp`.
    pub fsdp: &'a str,
}

/// A step's batch as one model sees it.
pub(super) struct ModelBatch {
    batch: StepBatch,
    sequence_parallel: u32,
    /// Padding is removed.
    pub packed: bool,
    data_parallel: u64,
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
    /// Those of the FSDP reward model.
    pub(super) fn reward() -> Self {
        Self {
            dynamic: "reward_model.use_dynamic_bsz".into(),
            budget: "reward_model.forward_max_token_len_per_gpu".into(),
            sequences: "reward_model.micro_batch_size".into(),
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

/// The most tokens in a `prompt` or a `response`, read at the key that the launch sets.
pub(super) fn length_limit(keys: &Keys<'_>, part: &str) -> Result<u64, Refusal> {
    let own = format!("actor_rollout_ref.rollout.{part}_length");
    let key = if keys.is_set(&own) { own } else { format!("data.max_{part}_length") };
    Ok(keys.count(&key)?.into())
}

/// The prompts of a step. Another driver may work them out as it runs.
fn prompts(job: &mut JobBuilder<'_>) -> Result<u64, Refusal> {
    let keys = job.keys;
    if keys.optional(PROMPTS)?.is_some() || !has_own_driver(job.invocation) {
        return Ok(keys.count(PROMPTS)?.into());
    }
    job.assume(format!("`{PROMPTS}` has no value, and a step is taken to be one mini-batch"));
    Ok(keys.count("actor_rollout_ref.actor.ppo_mini_batch_size")?.into())
}

impl StepBatch {
    /// Reads the batch, and adds its size and its faults to the job.
    pub(super) fn add(job: &mut JobBuilder<'_>, release: &Verl) -> Result<Self, Refusal> {
        let keys = job.keys;
        let gpus = job.gpus();
        let count = |key| keys.count(key).map(u64::from);
        let response_width = length_limit(keys, "response")?;
        let width = length_limit(keys, "prompt")? + response_width;
        let prompts = prompts(job)?;
        let samples = count("actor_rollout_ref.rollout.n")?;
        let legacy = release.uses_legacy_workers(keys)?;
        let must_divide = release.dynamic_batch_must_divide
            || !keys.flag("actor_rollout_ref.actor.use_dynamic_bsz")?;
        if must_divide && keys.optional(PROMPTS)?.is_some() {
            let divides = driver_asserts(job, |job| {
                job.require_multiple(PROMPTS, samples, gpus.into(), |all| {
                    format!(
                        "{prompts} prompts x {samples} samples are {all} sequences, which do not \
                         divide among {gpus} GPUs"
                    )
                })
            })?;
            let stated = u32::try_from(prompts * samples).ok();
            job.out.file.batch.sequences = stated.filter(|_| divides);
        }
        let epochs = count("actor_rollout_ref.actor.ppo_epochs")?;
        let epochs = if release.repeats_epochs { epochs } else { 1 };
        job.out.step_size = StepSize { sequences: prompts * samples, epochs };
        let lengths = Lengths::new(width, job.options);
        job.set_lengths(lengths);
        let sorted = release.sorts_by_length
            && !release.uses_v1_driver(keys)?
            && keys.flag("trainer.balance_batch")?;
        Ok(Self {
            gpus,
            width,
            legacy,
            rules: SizeRules {
                micro_batch_size: release.micro_batch_size,
                critic_counts_prompts: release.critic_counts_prompts,
                repeats_epochs: release.repeats_epochs,
                checks_mini_batch: release.checks_mini_batch,
            },
            response_width,
            prompts,
            samples_per_prompt: samples,
            lengths,
            sorted,
            balancing: release.balancing,
            inference_must_divide: !legacy && !release.pads_inference_batches,
        })
    }

    /// The same batch, for a model on `gpus` of its own.
    pub(super) fn on(self, gpus: u32) -> Self {
        Self { gpus, ..self }
    }

    /// Over all GPUs.
    pub(super) fn sequences(&self) -> u64 {
        self.prompts * self.samples_per_prompt
    }

    fn ulysses_key(&self, keys: &Keys<'_>, prefixes: Prefixes<'_>) -> Result<String, Refusal> {
        let outer = format!("{}.ulysses_sequence_parallel_size", prefixes.own);
        let inner = format!("{}.ulysses_sequence_parallel_size", prefixes.fsdp);
        let outer_wins = self.legacy || keys.count(&outer)? > 1 || !keys.is_set(&inner);
        Ok(if outer_wins { outer } else { inner })
    }

    /// Offers a trained model every Ulysses size. A token budget is for one GPU, so a larger group
    /// saves memory only if the budget shrinks with it.
    pub(super) fn offer_sequence_parallel(
        &self,
        job: &mut JobBuilder<'_>,
        model: &FoundModel,
        prefixes: Prefixes<'_>,
        budget_key: &str,
    ) -> Result<(), Refusal> {
        let keys = job.keys;
        let ulysses_key = self.ulysses_key(keys, prefixes)?;
        let packing_key = format!("{}.use_remove_padding", prefixes.model);
        let current = u64::from(keys.count(&ulysses_key)?);
        let is_dynamic = keys.flag(&format!("{}.use_dynamic_bsz", prefixes.own))?;
        let budget = if is_dynamic { Some(u64::from(keys.count(budget_key)?)) } else { None };
        let choices = ulysses_sizes(model, self.gpus).into_iter().map(|size| {
            let mut choice = vec![Override::new(&ulysses_key, size)];
            if size > 1 {
                choice.push(Override::new(&packing_key, true));
            }
            let pooled = budget.filter(|_| size != current).map(|each| each * current);
            choice.extend(pooled.map(|all| set_budget(budget_key, all.div_ceil(size))));
            choice
        });
        job.offer_together(ChangeKind::Layout, choices);
        Ok(())
    }

    /// Divides the batch among the ranks of `model`, and adds its sequence parallelism to the job.
    pub(super) fn divide_for(
        &self,
        job: &mut JobBuilder<'_>,
        model: ModelId,
        prefixes: Prefixes<'_>,
    ) -> Result<ModelBatch, Refusal> {
        let keys = job.keys;
        let ulysses_key = self.ulysses_key(keys, prefixes)?;
        let sequence_parallel = keys.count(&ulysses_key)?;
        let packing_key = format!("{}.use_remove_padding", prefixes.model);
        let packed = keys.flag(&packing_key)?;

        job.table_mut(model).sequence_parallel = Some(sequence_parallel);
        if sequence_parallel > 1 {
            job.set_parallel_key(model, &ulysses_key);
            if keys.is_set(&ulysses_key) {
                job.offer_sequence_parallel(&ulysses_key, self.gpus);
            }
        } else {
            job.set_parallel_key(model, &format!("{}.fsdp_size", prefixes.fsdp));
        }
        if !packed {
            job.offer(ChangeKind::Layout, &packing_key, [true]);
        }
        if sequence_parallel > 1 && !packed && prefixes.own != "reward_model" {
            let message = "sequence parallelism needs the padding removed";
            job.add_conflict(message.into(), Override::new(&packing_key, true));
        }
        let data_parallel = u64::from((self.gpus / sequence_parallel).max(1));
        let mut batch = *self;
        if self.sorted {
            let rows = self.sequences() / data_parallel;
            batch.lengths = self.lengths.sorted_among(rows);
        }
        Ok(ModelBatch { batch, sequence_parallel, packed, data_parallel })
    }
}

/// No config file lists the critic's inference budget, so Hydra must be told to add it.
fn set_budget(key: &str, tokens: u64) -> Override {
    Override { added: key.contains("infer"), ..Override::new(key, tokens) }
}

impl ModelBatch {
    /// The legacy workers take the loss of a padded batch from the responses' logits alone.
    pub(super) fn scored_fraction(&self) -> Option<f64> {
        let StepBatch { legacy, width, response_width, .. } = self.batch;
        (legacy && !self.packed).then(|| (response_width * 1000).div_ceil(width) as f64 / 1000.0)
    }

    /// The tokens in the longest row of a padded micro-batch. A packed one is a single row.
    pub(super) fn padded_row(&self) -> Option<Tokens> {
        let StepBatch { legacy, width, lengths, .. } = self.batch;
        (!self.packed).then(|| if legacy { Tokens::exactly(width) } else { lengths.padded(1) })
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
        let count = job_count(lengths.balanced_count(rows, budget));
        let least_count = job_count(lengths.least_balanced_count(rows, budget));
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
        let (key, ranks) = if has_per_gpu {
            (per_gpu_key.as_str(), 1)
        } else if has_global && self.batch.legacy {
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
        let units = u64::from(keys.count(key)?) / ranks;
        let sequences = units * unit;
        let whole = must_divide.unwrap_or(rows);
        let sizes = divisors((whole / unit).max(1));
        if sequences == 0 || must_divide.is_some() && !whole.is_multiple_of(sequences) {
            let message = format!(
                "{whole} sequences on each rank do not divide into micro-batches of {sequences}"
            );
            let nearest = sizes.iter().find(|size| **size <= units).unwrap_or(&1);
            job.add_fault(Rule::Indivisible, message, Override::new(key, nearest * ranks));
        }
        job.offer(ChangeKind::Batch, key, sizes.into_iter().map(|size| size * ranks));

        let may_be_filled = sequences > rows && has_own_driver(job.invocation);
        let most = if may_be_filled { sequences } else { sequences.clamp(1, rows) };
        let sequences = sequences.clamp(1, rows);
        if !self.packed && self.batch.legacy {
            self.pad_to_full_width(job)?;
        }
        let tokens = Tokens { low: self.tokens_of(sequences).low, high: self.tokens_of(most).high };
        let count = job_count(rows.div_ceil(sequences));
        Ok(MicroBatches { tokens, count, least_count: count, key: key.into() })
    }

    fn tokens_of(&self, sequences: u64) -> Tokens {
        if self.packed {
            self.batch.lengths.packed(sequences)
        } else if self.batch.legacy {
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
