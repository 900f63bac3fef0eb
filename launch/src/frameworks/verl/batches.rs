//! The batch of a step, how it is divided among the ranks, and the sizes that verl refuses.

use shardlock_core::ModelId;

use super::entry::{driver_asserts, has_own_driver};
use super::loops::Loop;
use super::micro_batches::{ModelBatch, set_budget};
use super::releases::{MicroBatchSize, Verl};
use super::trainers::Trainer;
use crate::Refusal;
use crate::backends::verl_worker::ulysses_sizes;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::lengths::{Balancing, Lengths};
use crate::recipe::models::FoundModel;
use crate::recipe::translation::StepSize;
use crate::recipe::tunables::{ChangeKind, Override};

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
    /// Sequences that are not packed are padded to `width`, and not to the longest among them.
    pub pads_to_width: bool,
    pub rules: SizeRules,
    pub response_width: u64,
    pub prompts: u64,
    pub samples_per_prompt: u64,
    pub lengths: Lengths,
    /// Each rank's sequences are sorted by length.
    sorted: bool,
    pub balancing: Balancing,
    /// A pass without gradients needs micro-batches of equal size. The legacy workers split a batch
    /// unevenly, and later releases pad it.
    pub inference_must_divide: bool,
}

/// What a release makes of the sizes of mini-batches and micro-batches. See [`Verl`].
#[derive(Clone, Copy)]
pub(super) struct SizeRules {
    pub micro_batch_size: MicroBatchSize,
    pub critic_counts_prompts: bool,
    pub repeats_epochs: bool,
    pub checks_mini_batch: bool,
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
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        release: &Verl,
        driver: Loop,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let gpus = job.gpus();
        let count = |key| keys.count(key).map(u64::from);
        let response_width = length_limit(keys, "response")?;
        let width = length_limit(keys, "prompt")? + response_width;
        let prompts = match driver.streamed_prompts(keys)? {
            Some(prompts) => prompts,
            None => prompts(job)?,
        };
        let samples = count("actor_rollout_ref.rollout.n")?;
        let legacy = release.uses_legacy_workers(keys)? && !driver.needs_engine_workers(release);
        let on_megatron = Trainer::of(keys)? == Trainer::Megatron;
        let must_divide = release.dynamic_batch_must_divide
            || !keys.flag("actor_rollout_ref.actor.use_dynamic_bsz")?;
        if must_divide && !on_megatron && keys.positive(PROMPTS)?.is_some() {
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
            pads_to_width: legacy && !on_megatron,
            rules: SizeRules {
                micro_batch_size: if legacy && on_megatron {
                    MicroBatchSize::MayBeUneven
                } else {
                    release.micro_batch_size
                },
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
        Ok(self.divide_among(self.gpus / sequence_parallel, sequence_parallel, packed))
    }

    /// Divides the batch among `data_parallel` groups, each of whose micro-batches is shared by
    /// `sequence_parallel` ranks.
    pub(super) fn divide_among(
        &self,
        data_parallel: u32,
        sequence_parallel: u32,
        packed: bool,
    ) -> ModelBatch {
        let data_parallel = u64::from(data_parallel.max(1));
        let mut batch = *self;
        if self.sorted {
            batch.lengths = self.lengths.sorted_among(self.sequences() / data_parallel);
        }
        ModelBatch { batch, sequence_parallel, round: 1, packed, data_parallel }
    }

    /// Under Megatron the driver asserts that a step is whole micro-batches on every data-parallel
    /// rank.
    pub(super) fn require_whole_micro_batches(
        &self,
        job: &mut JobBuilder<'_>,
        release: &Verl,
        data_parallel: u32,
    ) -> Result<(), Refusal> {
        let keys = job.keys;
        let is_checked = release.dynamic_batch_must_divide
            || !keys.flag("actor_rollout_ref.actor.use_dynamic_bsz")?;
        let size = keys.positive("actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu")?;
        let Some(size) = size.filter(|_| is_checked) else { return Ok(()) };
        if keys.positive(PROMPTS)?.is_none() {
            return Ok(());
        }
        let round = u64::from(data_parallel) * u64::from(size);
        driver_asserts(job, |job| {
            job.require_multiple(PROMPTS, self.samples_per_prompt, round, |all| {
                format!(
                    "{all} sequences do not divide into micro-batches of {size} on {data_parallel} \
                     data-parallel ranks"
                )
            })
        })?;
        Ok(())
    }
}
