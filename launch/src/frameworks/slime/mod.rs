//! slime: Megatron and SGLang in processes of their own, on the same GPUs or on separate ones.
//!
//! This file is the driver's order of moves. `releases` says how the releases differ.

mod asserts;
mod batches;
mod checkpoint;
mod keys;
mod placement;
mod precision;
mod releases;
mod rollout;
mod settings;
#[cfg(test)]
mod tests;
mod trainers;

use std::sync::LazyLock;

use shardlock_core::Transition;
use shardlock_core::limits::LAG_MAX;

use self::batches::Batch;
use self::placement::Placement;
use self::releases::Slime;
use self::rollout::Rollout;
use self::trainers::Trainers;
use super::{Framework, Recipe, Style};
use crate::Refusal;
use crate::backends::{megatron, servers};
use crate::read::Invocation;
use crate::recipe::builder::JobBuilder;
use crate::recipe::steps::Steps;
use crate::recipe::table::Table;
use crate::versions::Traces;

const SYNC_INTERVAL: &str = "update_weights_interval";

pub(super) static SLIME: Framework = Framework {
    names: &["slime"],
    tools: &[],
    signs: &["--rollout-"],
    releases: releases::RELEASES,
    table: LazyLock::new(|| {
        Table::new(&[keys::KEYS, megatron::FIELDS, megatron::ARGUMENTS, keys::OTHERS])
    }),
    engine_key: None,
    style: Style::Flags,
    traces: Traces { prompt_limit_key: batches::PROMPT, ..Traces::NONE },
    recognises,
    settings: settings::read,
};

/// Its programs are scripts with common names, and other tools take `--hf-checkpoint` and SGLang's
/// flags too.
fn recognises(run: &Invocation) -> bool {
    let mentions_any = |keys: &[&str]| keys.iter().any(|key| run.mentions(key));
    run.mentions("rollout_num_gpus")
        || mentions_any(&[checkpoint::KEY, "sglang_mem_fraction"])
            && mentions_any(&["actor_num_", "rollout_", "colocate"])
}

/// The parts of one launch.
struct Driver<'a> {
    release: &'a Slime,
    trainers: Trainers<'a>,
    rollout: Rollout<'a>,
    save_interval: Option<u32>,
    eval_interval: Option<u32>,
}

impl Recipe for Slime {
    fn write(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        let placement = Placement::add(job, self)?;
        let model = checkpoint::find(job)?;
        let batch = Batch::read(job, &model)?;
        let trainers = Trainers::add(job, self, &placement, &model, &batch)?;
        let rollout = Rollout::add(job, self, &placement, &model, &batch)?;
        asserts::check(job, self, &model, placement.pauses)?;
        servers::find_rollout(job, false)?;
        let driver = Driver {
            release: self,
            trainers,
            rollout,
            save_interval: keys.positive("save_interval")?,
            eval_interval: keys.positive("eval_interval")?,
        };

        let mut init = driver.rollout.start();
        init.append(driver.trainers.build());
        init.append(driver.hand_over());
        let step = if placement.is_asynchronous {
            let interval = keys.count(SYNC_INTERVAL)?;
            let lag = u8::try_from(interval).ok().filter(|lag| *lag <= LAG_MAX);
            let lag = lag.ok_or_else(|| keys.unmodelled(SYNC_INTERVAL, "so long a lag"))?;
            job.table_mut(driver.rollout.id).max_lag = Some(lag);
            init.append(driver.rollout.generate());
            driver.asynchronous_step(interval)
        } else {
            if driver.eval_interval.is_some() && !keys.flag("skip_eval_before_train")? {
                init.append(driver.rollout.validate());
            }
            driver.synchronous_step()
        };
        job.set_schedule(init, step);
        Ok(())
    }

    fn argument(&self, key: &str, value: &str) -> Option<String> {
        Some(settings::parser().argument(key, value))
    }
}

impl Driver<'_> {
    fn synchronous_step(&self) -> Steps {
        let mut step = self.rollout.generate();
        step.append(self.rollout.sleep());
        step.append(self.trainers.train(self.save_interval));
        step.append(self.hand_over());
        step.every(self.eval_interval, self.rollout.validate());
        step
    }

    /// The next batch is generated while this one trains.
    fn asynchronous_step(&self, sync_interval: u32) -> Steps {
        let source = self.release.cite(releases::ASYNC_DRIVER);
        let mut step = Steps::default();
        step.add_because(source, Transition::GenerateAsync(self.rollout.id), rollout::FRACTION);
        step.append(self.trainers.train(self.save_interval));
        step.add_because(source, Transition::Wait(Some(self.rollout.id.into())), SYNC_INTERVAL);
        step.every(Some(sync_interval), self.hand_over());
        step.every(self.eval_interval, self.rollout.validate());
        step
    }

    /// From an engine that may be asleep to one that is awake with the actor's weights.
    fn hand_over(&self) -> Steps {
        let sync = self.trainers.sync(self.rollout.id);
        [self.rollout.wake_weights(), sync, self.rollout.wake_pool()].into_iter().collect()
    }
}
