//! OpenRLHF's engines, which start first, on empty GPUs, and the hand-over to them.

use shardlock_check::arithmetic::common_divisor;
use shardlock_core::limits::LAG_MAX;
use shardlock_core::{ModelId, Part, Rule, Transition};
use shardlock_job::file::Range;
use shardlock_model::Dtype;

use super::batches::Batch;
use super::models::Models;
use super::names::{self, Flags};
use super::placement::{Place, Placement};
use super::releases;
use crate::Refusal;
use crate::backends::engines::{EngineArguments, vllm};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Citation;
use crate::recipe::steps::{Steps, start, sync_with};
use crate::recipe::tunables::{ChangeKind, divisors};

/// What generates.
pub(super) struct Rollout<'a> {
    flags: Flags<'a>,
    actor: ModelId,
    /// `None` where the actor generates for itself.
    engine: Option<ModelId>,
    /// The engine sleeps at level 1 between generations.
    sleeps: bool,
    is_asynchronous: bool,
}

impl<'a> Rollout<'a> {
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        flags: Flags<'a>,
        placement: &Placement,
        models: &Models<'_>,
        batch: &Batch,
    ) -> Result<Self, Refusal> {
        let actor = models.actor.id;
        let is_asynchronous = placement.is_asynchronous;
        let mut rollout = Self { flags, actor, engine: None, sleeps: false, is_asynchronous };
        check_sample_batches(job, flags, batch, models.actor.ranks)?;
        let Some(place) = placement.engines else {
            if flags.release.has_single_controller {
                let key = flags.key(names::ENGINES);
                return Err(if flags.is_set(names::ENGINES) {
                    flags.keys.bad(key, "expected at least 1")
                } else {
                    flags.keys.missing(key)
                });
            }
            let tokens = batch.lengths.padded(flags.count(names::FORWARD_BATCH)?.into());
            job.table_mut(actor).generate_tokens =
                Some(Range { low: tokens.low, high: tokens.high });
            return Ok(rollout);
        };
        // With engines, a launch that a later release can run is taken to be for that.
        job.out.is_for_another_release = !flags.release.has_single_controller;
        let is_shared = place.beside.is_some();
        rollout.sleeps = is_shared && flags.is_on(names::ENGINE_SLEEP)?;

        let fraction = flags.keys.fraction(flags.key(names::FRACTION))?;
        let ranks = flags.count(names::ENGINE_RANKS)?;
        let mut arguments = EngineArguments::new(ranks, fraction, batch.max_length);
        arguments.dtype = Some(Dtype::Bf16);
        arguments.eager = flags.is_on(names::EAGER)?;
        arguments.own_process = is_shared;
        arguments.never_sleeps = is_shared && !rollout.sleeps;
        arguments.adapter_slot = false;
        arguments.batched_sequences = Some(vllm::default_sequences(job.options.gpu_memory));
        let id = job.add_model("rollout")?;
        job.set_rollout_engine(id, &arguments);
        if is_shared {
            job.offer_flag(flags.key(names::ENGINE_SLEEP));
        } else {
            job.add_pool(id, place.gpus);
        }
        if is_asynchronous {
            // Memory is the same at any lag.
            let queued = flags.positive(names::QUEUE)?.unwrap_or(1);
            job.table_mut(id).max_lag = Some(u8::try_from(queued).unwrap_or(LAG_MAX).min(LAG_MAX));
        }
        offer_sizes(job, flags, id, placement, place);
        if flags.positive(names::LORA_RANK)?.is_some() {
            job.warn(
                "OpenRLHF sends an adapter's tensors under PEFT's names and never merges it, so \
                 expect vLLM to refuse the first sync; the memory is that of a sync that works",
            );
        }
        rollout.engine = Some(id);
        Ok(rollout)
    }

    pub(super) fn start(&self) -> Steps {
        let source = self.flags.release.cite(releases::ENGINE_START);
        let mut steps = Steps::default();
        if let Some(engine) = self.engine {
            steps.add_because(source, start(engine), self.flags.key(names::FRACTION));
            self.sleep(&mut steps, source);
        }
        steps
    }

    /// Leaves the engine as every later step finds it.
    pub(super) fn before_first_step(&self) -> Steps {
        let source = self.flags.release.in_driver("fit");
        let mut steps = Steps::default();
        self.wake_lasting_weights(&mut steps, source);
        if let Some(engine) = self.engine.filter(|_| self.is_asynchronous) {
            let source = self.flags.release.cite(releases::ASYNC_GENERATE);
            steps.add_because(
                source,
                Transition::Generate(engine),
                self.flags.key(names::FRACTION),
            );
        }
        steps
    }

    pub(super) fn generate(&self) -> Steps {
        let release = self.flags.release;
        match self.engine {
            Some(engine) if self.is_asynchronous => self.awake_for(
                release.cite(releases::ASYNC_GENERATE),
                Transition::GenerateAsync(engine),
            ),
            Some(engine) => self.awake_for(release.in_driver("fit"), Transition::Generate(engine)),
            None => {
                let mut steps = Steps::default();
                let key = self.flags.key(names::FORWARD_BATCH);
                steps.add_because(release.in_driver("fit"), Transition::Generate(self.actor), key);
                steps
            }
        }
    }

    pub(super) fn validate(&self) -> Steps {
        let Some(engine) = self.engine else { return Steps::default() };
        let source = self.flags.release.in_driver("evaluate");
        let mut steps = self.awake_for(source, Transition::Validate(engine));
        self.wake_lasting_weights(&mut steps, source);
        steps
    }

    /// Sends the actor's weights, a tensor at a time.
    pub(super) fn hand_over(&self) -> Steps {
        let Self { flags, actor, .. } = *self;
        let Some(engine) = self.engine else { return Steps::default() };
        let source = flags.release.cite(releases::SYNC);
        let mut steps = Steps::default();
        if self.is_asynchronous {
            steps.add(source, Transition::Wait(Some(engine.into())));
        }
        let sync = sync_with(actor, engine, |_| {});
        if flags.release.wakes_weights_alone {
            self.wake_lasting_weights(&mut steps, source);
            steps.add_because(source, sync, flags.key(names::ENGINE_RANKS));
        } else {
            steps.append(self.awake_for(source, sync));
        }
        steps.add(source, Transition::Trim);
        steps
    }

    fn awake_for(&self, source: Citation, work: Transition) -> Steps {
        let key = self.flags.key(names::FRACTION);
        let mut steps = Steps::default();
        if let Some(engine) = self.engine.filter(|_| self.sleeps) {
            let wake = if self.flags.release.wakes_weights_alone {
                Transition::wake(engine.part(Part::Kv))
            } else {
                Transition::wake(engine)
            };
            steps.add_because(source, wake, key);
        }
        steps.add_because(source, work, key);
        self.sleep(&mut steps, source);
        steps
    }

    /// Wakes the weights, in the releases that leave them awake from a sync to the next generation.
    fn wake_lasting_weights(&self, steps: &mut Steps, source: Citation) {
        let stay = self.sleeps && self.flags.release.wakes_weights_alone;
        if let Some(engine) = self.engine.filter(|_| stay) {
            let wake = Transition::wake(engine.part(Part::Weights));
            steps.add_because(source, wake, self.flags.key(names::ENGINE_RANKS));
        }
    }

    fn sleep(&self, steps: &mut Steps, source: Citation) {
        if let Some(engine) = self.engine.filter(|_| self.sleeps) {
            let sleep = Transition::Sleep { engine, deep: false };
            steps.add_because(source, sleep, self.flags.key(names::ENGINE_SLEEP));
        }
    }
}

/// Larger engines come with fewer of them, on the same GPUs. On the actor's GPUs they must fill
/// them all.
fn offer_sizes(
    job: &mut JobBuilder<'_>,
    flags: Flags<'_>,
    engine: ModelId,
    placement: &Placement,
    place: Place,
) {
    let gpus = if place.beside.is_some() { placement.actor.gpus } else { place.gpus };
    let sizes = divisors(gpus.into()).into_iter().rev();
    let sizes = sizes.filter(|size| *size <= job.gpus_per_node().into());
    let choices: Vec<_> = sizes
        .map(|size| {
            let count = u64::from(gpus) / size;
            vec![flags.set(names::ENGINE_RANKS, size), flags.set(names::ENGINES, count)]
        })
        .collect();
    job.offer_together(ChangeKind::Layout, choices);
    job.offer_engine_sizes(engine, flags.key(names::ENGINE_RANKS), flags.key(names::FRACTION));
}

/// Every rank of the actor needs as many micro-batches of the rollout.
fn check_sample_batches(
    job: &mut JobBuilder<'_>,
    flags: Flags<'_>,
    batch: &Batch,
    ranks: u64,
) -> Result<(), Refusal> {
    let size = u64::from(flags.count(names::FORWARD_BATCH)?);
    let samples = batch.samples;
    if flags.release.sleeps_at_any_stage && samples / size < ranks {
        let message =
            format!("{samples} samples make fewer micro-batches of {size} than the {ranks} ranks");
        let fix = match samples / ranks {
            0 => flags.set(names::PROMPTS, ranks),
            most => flags.set(names::FORWARD_BATCH, most),
        };
        job.add_conflict(message, fix);
    } else if flags.release.has_single_controller
        && !batch.is_dynamic
        && !samples.div_ceil(size).is_multiple_of(ranks)
    {
        let message = format!(
            "the {ranks} ranks get unequal numbers of a rollout's {} micro-batches, and may hang",
            samples.div_ceil(size)
        );
        let round = size * ranks;
        let unit = round / common_divisor(flags.count(names::SAMPLES)?.into(), round);
        let prompts = u64::from(flags.count(names::PROMPTS)?).next_multiple_of(unit);
        job.add_possible_fault(Rule::Indivisible, message, flags.set(names::PROMPTS, prompts));
    }
    Ok(())
}
