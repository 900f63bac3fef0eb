//! verl's training loops: which one a launch runs, and the settings that each insists on.

use shardlock_core::Rule;

use super::entry::{Entry, driver_asserts};
use super::releases::Verl;
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::{Keys, UsedSetting};
use crate::recipe::tunables::Override;

pub(super) const BACKEND: &str = "actor_rollout_ref.rollout.checkpoint_engine.backend";
pub(super) const ENGINE_NODES: &str = "actor_rollout_ref.rollout.nnodes";
const BYPASS: &str = "algorithm.rollout_correction.bypass_mode";
const HYBRID: &str = "actor_rollout_ref.hybrid_engine";
const LOG_PROBS: &str = "actor_rollout_ref.rollout.calculate_log_probs";
const MINI_BATCH: &str = "actor_rollout_ref.actor.ppo_mini_batch_size";
const MODE: &str = "trainer.v1.trainer_mode";
const PROMPTS: &str = "data.train_batch_size";
const STREAMED: &str = "data.gen_batch_size";

/// Where a release has the loops whose engines are on GPUs of their own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ApartLoops {
    None,
    /// `recipe/one_step_off_policy`, which broadcasts a tensor at a time.
    OneStepRecipe,
    /// `recipe/fully_async_policy` too.
    Recipes,
    /// The first now takes the engine's log-probs as the old ones, and the second has a bucket.
    LastRecipes,
    /// Both are in `verl/experimental`, on the engine workers and a checkpoint engine.
    Experimental,
}

/// The order in which a launch generates and trains.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Loop {
    /// The engine and the trainer take turns on the same GPUs. `colocate_async` makes the same
    /// moves, since it aborts its requests before each sleep.
    Shared,
    /// The next batch is generated while this one is trained on.
    OneStepOff,
    /// Samples stream to the trainer, which syncs after every few updates.
    FullyAsync,
    /// The v1 trainer's `separate_async`, with a second engine on the trainer's GPUs.
    SeparateAsync,
}

impl Loop {
    /// Finds the launch's loop, and adds the faults of its settings to the job.
    pub(super) fn add(job: &mut JobBuilder<'_>, release: &Verl) -> Result<Self, Refusal> {
        let keys = job.keys;
        let has_table = |table| keys.settings.under(table).next().is_some();
        // A printed configuration names no program.
        let is_unnamed = job.invocation.program.is_empty();
        let has_engine_gpus = keys.is_set("rollout.n_gpus_per_node");
        let found = match Entry::of(job.invocation) {
            Entry::OneStepOff => Self::OneStepOff,
            Entry::FullyAsync => Self::FullyAsync,
            Entry::Other if has_engine_gpus && has_table("async_training") => Self::FullyAsync,
            _ if is_unnamed && has_table("async_training") => Self::FullyAsync,
            _ if is_unnamed && has_engine_gpus => Self::OneStepOff,
            _ if release.uses_v1_driver(keys)? && keys.word(MODE)? == "separate_async" => {
                Self::SeparateAsync
            }
            _ => Self::Shared,
        };
        match found {
            Self::Shared => refuse_engine_apart(keys)?,
            Self::SeparateAsync => check_separate(job)?,
            Self::OneStepOff | Self::FullyAsync => {
                found.require_release(job, release)?;
                driver_asserts(job, |job| found.check_program(job))?;
                if found.needs_engine_workers(release) && keys.is_set(BACKEND) {
                    require_transfer(job)?;
                }
            }
        }
        Ok(found)
    }

    /// The program's own name tells the releases that have it.
    fn require_release(self, job: &JobBuilder<'_>, release: &Verl) -> Result<(), Refusal> {
        let run = job.invocation;
        let has_it = match release.apart_loops {
            ApartLoops::None => false,
            ApartLoops::OneStepRecipe if self == Self::FullyAsync => false,
            // Another program builds on the loop, and only the later one has a back end.
            _ if Entry::of(run) == Entry::Other => {
                release.apart_loops == ApartLoops::Experimental || !job.keys.is_set(BACKEND)
            }
            ApartLoops::Experimental => !run.program.contains("recipe"),
            _ => !run.program.contains("experimental"),
        };
        if has_it {
            return Ok(());
        }
        let origin = Some(run.origin.clone());
        let setting = UsedSetting { key: "program".into(), value: run.program.clone(), origin };
        Err(Refusal::OtherRelease { setting })
    }

    fn check_program(self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        if keys.flag(HYBRID)? {
            let message = "this loop asserts that its engines are apart from the trainer";
            job.add_conflict(message.into(), Override::new(HYBRID, false));
        }
        if self != Self::FullyAsync {
            return Ok(());
        }
        if keys.is_set(STREAMED) && keys.number(STREAMED)? != 1.0 {
            let message = "the fully asynchronous loop generates for one prompt at a time";
            job.add_conflict(message.into(), Override::new(STREAMED, 1));
        }
        if keys.is_set(LOG_PROBS) && !keys.flag(LOG_PROBS)? {
            let message = "the fully asynchronous loop needs the engine's log-probs";
            job.add_conflict(message.into(), Override::new(LOG_PROBS, true));
        }
        if keys.number(PROMPTS)? != 0.0 {
            let message = "the fully asynchronous loop has no batches, and asserts that this is 0";
            job.add_conflict(message.into(), Override::new(PROMPTS, 0));
        }
        Ok(())
    }

    /// Whether it runs on the engine workers, even in a release that has the legacy ones.
    pub(super) fn needs_engine_workers(self, release: &Verl) -> bool {
        self != Self::Shared && release.apart_loops == ApartLoops::Experimental
    }

    /// The prompts that the trainer takes from the stream at a time, if there is one.
    pub(super) fn streamed_prompts(self, keys: &Keys<'_>) -> Result<Option<u64>, Refusal> {
        let mini_batches = match self {
            Self::Shared | Self::OneStepOff => return Ok(None),
            Self::FullyAsync => keys.count("async_training.require_batches")?,
            Self::SeparateAsync => 1,
        };
        let prompts = u64::from(keys.count(MINI_BATCH)?) * u64::from(mini_batches);
        Ok(Some(prompts.min(u32::MAX.into())))
    }

    /// Whether the engine's log-probs serve as the old ones, so that the actor takes none.
    pub(super) fn bypasses_old_log_probs(
        self,
        keys: &Keys<'_>,
        release: &Verl,
    ) -> Result<bool, Refusal> {
        match (self, release.apart_loops) {
            (Self::FullyAsync, ApartLoops::Recipes | ApartLoops::LastRecipes) => Ok(keys
                .flag("async_training.use_rollout_log_probs")?
                && !keys.flag("async_training.compute_prox_log_prob")?),
            (
                Self::OneStepOff | Self::FullyAsync,
                ApartLoops::LastRecipes | ApartLoops::Experimental,
            ) if !keys.is_set(BYPASS) => Ok(true),
            _ => keys.flag(BYPASS),
        }
    }
}

/// These settings belong to the other loops, and what a fork makes of them is not known.
fn refuse_engine_apart(keys: &Keys<'_>) -> Result<(), Refusal> {
    let what = "an engine apart from the trainer, other than in verl's asynchronous loops";
    if keys.is_set(HYBRID) && !keys.flag(HYBRID)? {
        return Err(keys.unmodelled(HYBRID, what));
    }
    if keys.is_set(ENGINE_NODES) && keys.positive(ENGINE_NODES)?.is_some() {
        return Err(keys.unmodelled(ENGINE_NODES, what));
    }
    if keys.is_set(BACKEND) && keys.word(BACKEND)? != "naive" {
        return Err(keys.unmodelled(BACKEND, what));
    }
    Ok(())
}

fn require_transfer(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    if job.keys.word(BACKEND)? == "naive" {
        let message = "the `naive` back end reaches only an engine on the trainer's GPUs";
        job.add_conflict(message.into(), Override::new(BACKEND, "nccl"));
    }
    Ok(())
}

fn check_separate(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    let keys = job.keys;
    require_transfer(job)?;
    if keys.positive(ENGINE_NODES)?.is_none() {
        let message = "`separate_async` needs nodes for its engines";
        job.add_conflict(message.into(), Override::new(ENGINE_NODES, 1));
    }
    let updates = keys.count("trainer.v1.separate_async.parameter_sync_step")?;
    let prompts = u64::from(updates) * u64::from(keys.count(MINI_BATCH)?);
    if u64::from(keys.count(PROMPTS)?) != prompts {
        let message = format!(
            "`separate_async` needs a batch of the {updates} mini-batches between two syncs"
        );
        job.add_fault(Rule::Indivisible, message, Override::new(PROMPTS, prompts));
    }
    Ok(())
}
