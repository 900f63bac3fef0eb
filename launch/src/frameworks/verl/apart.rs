//! The order of moves where the rollout engine has GPUs of its own, and generates while the
//! trainer learns from earlier samples.

use shardlock_core::limits::LAG_MAX;
use shardlock_core::{Bytes, ModelId, Part, Transition};
use shardlock_job::file::{Memory, Range};

use super::batches::StepBatch;
use super::code::{CHECKPOINT_ENGINE_SYNC, RECIPE_SYNC};
use super::engine::{Place, Rest, SLEEPS, add_engine};
use super::export::{BUCKET, Export, Receiver};
use super::loops::{ApartLoops, BACKEND, ENGINE_NODES, Loop};
use super::megatron::actor_uses_megatron_bridge;
use super::models::Models;
use super::releases::Verl;
use super::rollout::Rollout;
use super::servers;
use crate::Refusal;
use crate::backends::engines::sglang;
use crate::backends::verl_worker::Worker;
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::{Citation, Function};
use crate::recipe::keys::Keys;
use crate::recipe::steps::{Steps, start};
use crate::recipe::tunables::Override;

const OWN_FRACTION: &str = "actor_rollout_ref.rollout.standalone_gpu_memory_utilization";

pub(super) fn write(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    driver: Loop,
    models: &Models,
    batch: &StepBatch,
) -> Result<(), Refusal> {
    let keys = job.keys;
    let hybrid_place = Place { name: "hybrid", ..Place::SHARED };
    let hybrid = has_hybrid_engine(keys, driver)?
        .then(|| Rollout::add(job, release, models, batch, hybrid_place))
        .transpose()?;
    let engine = Standalone::add(job, release, driver, models, batch, hybrid.is_some())?;
    let servers = servers::add_reward_and_teachers(job, release, models, batch)?;
    super::count_images(job, models, batch)?;
    super::precision::count_copies(job, models, hybrid.as_ref().map(|hybrid| hybrid.id))?;
    let pace = Pace::read(keys, driver)?;
    job.table_mut(engine.id).max_lag = Some(pace.max_lag);
    if let Some(hybrid) = &hybrid {
        job.table_mut(hybrid.id).role = Some("rollout".into());
    }
    let bypass = driver.bypasses_old_log_probs(keys, release)?;
    if !bypass && pace.updates > 1 {
        job.warn(
            "to take old log-probs, each rank keeps up to two more host copies of its weights, \
             beyond the host memory shown; algorithm.rollout_correction.bypass_mode=true avoids that",
        );
    }

    let source = release.cite(step_code(driver, release));
    let work = |transition| {
        let mut steps = Steps::default();
        steps.add_because(source, transition, engine.fraction_key);
        steps
    };
    let validate = || match &hybrid {
        Some(hybrid) => hybrid.awake_for(hybrid.validate()),
        None => work(Transition::Validate(engine.id)),
    };
    let mut init = models.load();
    init.append(servers.start);
    if let Some(hybrid) = &hybrid {
        init.append(hybrid.trim_before_start());
        init.append(hybrid.start());
    }
    init.append(work(start(engine.id)));
    init.append(models.resume(keys)?);
    init.append(engine.sync());
    // The engine on the trainer's GPUs wakes at start-up, whether or not it validates.
    if keys.flag("trainer.val_before_train")? || hybrid.is_some() {
        init.append(validate());
    }
    init.append(work(Transition::Generate(engine.id)));

    let mut step = work(Transition::GenerateAsync(engine.id));
    step.append(servers.score);
    step.append(models.learn(bypass));
    step.add(source, Transition::Wait(Some(engine.id.into())));
    let mut after_sync = engine.sync();
    let validation_period = validation_period(keys, release, driver)?;
    if hybrid.is_some() && lends_gpus(keys, driver)? {
        after_sync.maybe(validate());
    }
    step.every(Some(pace.updates), after_sync);
    let in_updates = |period: u32| period.checked_mul(pace.updates);
    step.every(validation_period.and_then(in_updates), validate());
    step.every(keys.positive("trainer.save_freq")?.and_then(in_updates), models.save());
    job.set_schedule(init, step);
    Ok(())
}

/// How far the engine's weights fall behind. A step of the schedule is one batch of the trainer.
struct Pace {
    /// The batches between two syncs.
    updates: u32,
    max_lag: u8,
}

impl Pace {
    fn read(keys: &Keys<'_>, driver: Loop) -> Result<Self, Refusal> {
        // The batches between two syncs, and the syncs that a sample may outlast.
        let (updates, syncs) = match driver {
            Loop::Shared | Loop::OneStepOff => (1, 0),
            Loop::FullyAsync => {
                let key = "async_training.staleness_threshold";
                let staleness = keys.number(key)?;
                if staleness < 0.0 {
                    return Err(keys.bad(key, "expected 0 or more"));
                }
                (keys.count("async_training.trigger_parameter_sync_step")?, staleness.ceil() as u32)
            }
            Loop::SeparateAsync => (
                keys.count("trainer.v1.separate_async.parameter_sync_step")?,
                keys.positive("trainer.v1.sampler.max_off_policy_threshold")?.unwrap_or(1) - 1,
            ),
        };
        let max_lag = updates.saturating_mul(syncs.saturating_add(1));
        let max_lag = u8::try_from(max_lag).map_or(LAG_MAX, |lag| lag.min(LAG_MAX));
        Ok(Self { updates: updates.min(LAG_MAX.into()), max_lag })
    }
}

/// Whether the trainer's GPUs have an engine too.
fn has_hybrid_engine(keys: &Keys<'_>, driver: Loop) -> Result<bool, Refusal> {
    Ok(driver == Loop::SeparateAsync
        || lends_gpus(keys, driver)?
        || driver == Loop::FullyAsync && keys.flag("async_training.use_trainer_do_validate")?)
}

/// Whether that engine also generates while the trainer waits for samples.
fn lends_gpus(keys: &Keys<'_>, driver: Loop) -> Result<bool, Refusal> {
    match driver {
        Loop::Shared | Loop::OneStepOff => Ok(false),
        Loop::FullyAsync => keys.flag("async_training.use_dynamic_resource_scheduling"),
        Loop::SeparateAsync => keys.flag("trainer.v1.separate_async.hybrid_rollout.enable_switch"),
    }
}

/// In syncs.
fn validation_period(
    keys: &Keys<'_>,
    release: &Verl,
    driver: Loop,
) -> Result<Option<u32>, Refusal> {
    let is_recipe = driver == Loop::FullyAsync && !driver.needs_engine_workers(release);
    keys.positive(if is_recipe { "rollout.test_freq" } else { "trainer.test_freq" })
}

fn step_code(driver: Loop, release: &Verl) -> Function {
    let (file, name) = match (driver, driver.needs_engine_workers(release)) {
        (Loop::SeparateAsync, _) => {
            ("verl/trainer/ppo/v1/trainer_separate_async.py", "PPOTrainerSeparateAsync")
        }
        (Loop::FullyAsync, true) => (
            "verl/experimental/fully_async_policy/fully_async_rollouter.py",
            "FullyAsyncRollouter.fit",
        ),
        (Loop::FullyAsync, false) => {
            ("recipe/fully_async_policy/fully_async_rollouter.py", "FullyAsyncRollouter.fit")
        }
        (_, true) => {
            ("verl/experimental/one_step_off_policy/ray_trainer.py", "OneStepOffRayTrainer.fit")
        }
        (_, false) => ("recipe/one_step_off_policy/ray_trainer.py", "OneStepOffRayTrainer.fit"),
    };
    Function::new(file, name)
}

/// The engine on GPUs of its own.
struct Standalone<'a> {
    id: ModelId,
    fraction_key: &'static str,
    export: Export<'a>,
    source: Citation,
    /// It gives up its KV pool for a sync.
    frees_kv: bool,
    /// An offloaded actor comes back for a sync, and stays until its next pass ends.
    actor_stays: bool,
}

impl<'a> Standalone<'a> {
    fn add(
        job: &mut JobBuilder<'_>,
        release: &'a Verl,
        driver: Loop,
        models: &'a Models,
        batch: &StepBatch,
        has_hybrid: bool,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let actor = &models.actor;
        let mut place = Place::apart(engine_gpus(keys, driver)?);
        if driver == Loop::FullyAsync && keys.is_set(OWN_FRACTION) {
            place.fraction_key = OWN_FRACTION;
        }
        let engine = add_engine(job, release, models, batch, place, Rest::Nothing)?;
        let receiver = Receiver { place, sleeps: false, drops_base: false, is_npu: false };
        let export = Export::add(job, release, actor, batch.legacy, receiver)?;
        set_buckets(job, release, driver, actor, engine.id, has_hybrid)?;

        let has_checkpoint_engine = driver.needs_engine_workers(release);
        let can_free = sglang::is_chosen(job) || release.frees_vllm_pool_apart;
        let mut frees_kv = has_checkpoint_engine && can_free && !engine.frees_nothing;
        if frees_kv {
            // The one-step loop's own configuration turns the flag off.
            frees_kv = (driver != Loop::OneStepOff || keys.is_set(SLEEPS)) && keys.flag(SLEEPS)?;
        }
        let code = if has_checkpoint_engine { CHECKPOINT_ENGINE_SYNC } else { RECIPE_SYNC };
        Ok(Self {
            id: engine.id,
            fraction_key: place.fraction_key,
            export,
            source: release.cite(code),
            frees_kv,
            actor_stays: has_checkpoint_engine && actor.is_megatron(),
        })
    }

    fn sync(&self) -> Steps {
        let (source, kv) = (self.source, self.id.part(Part::Kv));
        let mut steps = Steps::default();
        if self.frees_kv {
            steps.add(source, Transition::Release { part: kv, deep: false });
        }
        self.export.take(&mut steps, source);
        steps.add_because(source, self.export.sync(self.id), self.fraction_key);
        if !self.actor_stays {
            self.export.put_away(&mut steps, source);
        }
        steps.add(source, Transition::Trim);
        if self.frees_kv {
            steps.add_because(source, Transition::wake(kv), self.fraction_key);
        }
        steps
    }
}

fn engine_gpus(keys: &Keys<'_>, driver: Loop) -> Result<u32, Refusal> {
    let (nodes, gpus_each) = if driver == Loop::SeparateAsync {
        // With none, the loop has a fault of its own.
        let nodes = keys.positive(ENGINE_NODES)?.unwrap_or(1);
        (nodes, keys.count("actor_rollout_ref.rollout.n_gpus_per_node")?)
    } else if lends_gpus(keys, driver)? && keys.positive("rollout.nnodes")?.is_none() {
        return Err(keys.unmodelled("rollout.nnodes", "this loop with no engine apart"));
    } else {
        (keys.count("rollout.nnodes")?, keys.count("rollout.n_gpus_per_node")?)
    };
    Ok(nodes.saturating_mul(gpus_each))
}

/// Both ends of a sync fill one bucket while another is sent.
fn set_buckets(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    driver: Loop,
    actor: &Worker,
    engine: ModelId,
    has_hybrid: bool,
) -> Result<(), Refusal> {
    let keys = job.keys;
    let recipe_key = |name| format!("async_training.checkpoint_engine.{name}");
    let (megabytes, buckets) = match (release.apart_loops, driver) {
        (ApartLoops::Experimental, _) => (keys.count(BUCKET)?, 2),
        (ApartLoops::LastRecipes, Loop::FullyAsync) if keys.flag(&recipe_key("enable"))? => {
            let overlaps = keys.flag(&recipe_key("overlap_broadcast_and_consume"))?;
            (keys.count(&recipe_key("device_buffer_size_M"))?, if overlaps { 3 } else { 2 })
        }
        _ => {
            job.table_mut(actor.id).sync_bucket = None;
            return Ok(());
        }
    };
    let bucket = Bytes::mib(megabytes.into());
    // A checkpoint engine is a process beside the server, and hands it a bucket of its own.
    let received = buckets + u64::from(release.apart_loops == ApartLoops::Experimental);
    job.table_mut(engine).sync_bucket = Some(Memory(bucket * received));
    // A sync on the trainer's own GPUs takes one bucket, and the job has one size for both.
    let certain = if has_hybrid { 1 } else { buckets };
    // The first rank gathers the others' changes, up to a bucket at a time.
    let possible = buckets - certain + u64::from(sends_changes(job, actor)?);
    let table = job.table_mut(actor.id);
    table.sync_bucket = Some(Memory(bucket * certain));
    if possible > 0 {
        let high = Memory(bucket * possible);
        table.extra_sync = Some(Range { low: Memory(Bytes::ZERO), high });
    }
    Ok(())
}

/// Whether syncs after the first send only the weights that have changed.
fn sends_changes(job: &mut JobBuilder<'_>, actor: &Worker) -> Result<bool, Refusal> {
    let keys = job.keys;
    if keys.word(BACKEND)? != "delta_sharded" {
        return Ok(false);
    } else if actor.lora {
        return Err(keys.unmodelled(BACKEND, "sending the changes of a model with an adapter"));
    }
    let whole = Override::new(BACKEND, "nccl");
    if !sglang::is_chosen(job) {
        job.add_conflict("only SGLang can take the changes of weights".into(), whole);
    } else if actor.is_megatron() && !actor_uses_megatron_bridge(keys)? {
        job.add_conflict("only Megatron-Bridge can find the changes of weights".into(), whole);
    }
    job.warn(
        "to find what has changed, each rank keeps one more host copy of its weights, beyond the \
         host memory shown",
    );
    Ok(true)
}
