//! OpenRLHF: DeepSpeed and vLLM under Ray, with a process for each role on each of its GPUs.
//!
//! This file is the driver's order of moves. `releases` says how the releases differ, and `names`
//! what each of them calls a setting.

mod asserts;
mod batches;
mod keys;
mod models;
mod names;
mod placement;
mod releases;
mod rollout;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use self::batches::Batch;
use self::models::Models;
use self::names::Flags;
use self::placement::Placement;
use self::releases::OpenRlhf;
use self::rollout::Rollout;
use super::argparse::Parser;
use super::{Framework, Recipe, Style};
use crate::Refusal;
use crate::read::{Invocation, Settings};
use crate::recipe::builder::JobBuilder;
use crate::recipe::table::Table;
use crate::versions::Traces;

/// The trainer of early releases, with every model in one process.
const WITHOUT_RAY: &str = "openrlhf.cli.train_ppo";

pub(super) static OPENRLHF: Framework = Framework {
    names: &["openrlhf"],
    tools: &[],
    signs: &["train_ppo_ray"],
    releases: releases::RELEASES,
    table: LazyLock::new(|| Table::new(&[keys::FLAT, keys::DOTTED, keys::OTHERS])),
    engine_key: None,
    style: Style::Flags,
    traces: Traces::NONE,
    recognises,
    settings,
};

/// Its other programs train on fixed data, or serve a reward model.
fn recognises(run: &Invocation) -> bool {
    let own_keys =
        ["vllm_num_engines", "vllm.num_engines", "colocate_all_models", "train.colocate_all"];
    runs(run, "train_ppo_ray")
        || runs(run, WITHOUT_RAY)
        || own_keys.iter().any(|key| run.mentions(key))
}

fn runs(run: &Invocation, module: &str) -> bool {
    run.program.trim_end_matches(".py").replace('/', ".").ends_with(module)
}

fn settings(run: &Invocation) -> Result<Settings, Refusal> {
    if runs(run, WITHOUT_RAY) {
        let setting = format!("{}: {}", run.origin, run.program);
        return Err(Refusal::NotModelled {
            what: "OpenRLHF's trainer without Ray".into(),
            setting,
        });
    }
    Ok(parser().read(run)?)
}

fn parser() -> Parser {
    Parser {
        table: &OPENRLHF.table,
        separator: '_',
        abbreviated: || keys::FLAT.iter().chain(keys::DOTTED).map(|row| row.pattern).collect(),
        negatable: &[],
    }
}

impl Recipe for OpenRlhf {
    fn write(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let flags = Flags { keys: job.keys, release: self };
        let placement = Placement::add(job, flags)?;
        let batch = Batch::read(job, flags)?;
        let models = Models::add(job, flags, &placement, &batch)?;
        let rollout = Rollout::add(job, flags, &placement, &models, &batch)?;
        asserts::check(job, flags, &placement)?;

        let mut init = rollout.start();
        init.append(models.load());
        init.append(rollout.before_first_step());
        let mut step = rollout.generate();
        step.append(models.score());
        step.append(models.update());
        step.append(rollout.hand_over());
        step.every(flags.positive(names::SAVE_STEPS)?, models.save());
        if flags.is_set(names::EVAL_DATA) {
            step.every(flags.positive(names::EVAL_STEPS)?, rollout.validate());
        }
        job.set_schedule(init, step);
        Ok(())
    }

    fn argument(&self, key: &str, value: &str) -> Option<String> {
        Some(parser().argument(key, value))
    }
}
