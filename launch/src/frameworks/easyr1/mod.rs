//! EasyR1: a fork of verl with keys of its own, FSDP1, and vLLM in the trainer's process.
//!
//! This file is the driver's order of moves. `releases` says how the releases differ.

mod batches;
mod keys;
mod releases;
mod rollout;
mod workers;

use std::sync::LazyLock;

use self::batches::StepBatch;
use self::releases::EasyR1;
use self::rollout::Rollout;
use self::workers::Models;
use super::{Framework, Recipe, Style};
use crate::Refusal;
use crate::read::{Invocation, LaunchError, Setting, Settings, Value};
use crate::recipe::builder::{JobBuilder, Nodes};
use crate::recipe::images::Images;
use crate::recipe::keys::Keys;
use crate::recipe::steps::Steps;
use crate::recipe::table::Table;
use crate::recipe::translation::ClusterKeys;
use crate::versions::Traces;

const CLUSTER: ClusterKeys =
    ClusterKeys { nodes: "trainer.nnodes", gpus_each: "trainer.n_gpus_per_node" };

pub(super) static EASYR1: Framework = Framework {
    names: &["easyr1", "easy-r1"],
    tools: &[],
    signs: &["verl.trainer.main"],
    releases: releases::RELEASES,
    table: LazyLock::new(|| Table::new(&[keys::KEYS])),
    engine_key: None,
    style: Style::Hydra,
    traces: Traces { prompt_limit_key: "data.max_prompt_length", ..Traces::NONE },
    recognises,
    settings,
};

fn recognises(run: &Invocation) -> bool {
    let module = run.program.trim_end_matches(".py").replace('/', ".");
    let has_own_keys = ["worker.actor.", "worker.rollout."].iter().any(|key| run.mentions(key));
    has_own_keys || module.ends_with("verl.trainer.main") && !run.mentions("actor_rollout_ref.")
}

/// The file that `config=` names, with the other arguments over it. `config` stays among the
/// settings only if its file is not on this machine.
fn settings(run: &Invocation) -> Result<Settings, Refusal> {
    let mut arguments = run.dot_list()?;
    let mut settings = run.config.clone().unwrap_or_default();
    match arguments.get("config").cloned() {
        Some(Setting { value: Value::Text(name), origin }) => match run.companion(&name, &origin) {
            Err(LaunchError::Unreadable { .. }) if run.locate(&name).is_none() => {}
            file => {
                settings.merge("", &file?);
                arguments.remove("config");
            }
        },
        Some(Setting { value: Value::Unknown { unknown, .. }, origin }) => {
            return Err(
                LaunchError::Unknown { at: origin, subject: "`config`".into(), unknown }.into()
            );
        }
        Some(Setting { value: Value::Null, origin }) => {
            let reason = "`config` names no file; write config=FILE.yaml".into();
            return Err(LaunchError::Unreadable { at: origin, reason }.into());
        }
        None => {}
    }
    settings.merge("", &arguments);
    Ok(settings)
}

impl Recipe for EasyR1 {
    fn write(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        job.set_cluster(nodes(keys))?;
        job.out.cluster_keys = Some(CLUSTER);
        // The driver gives its workers `expandable_segments:False`, whatever the launch sets.
        job.overrides_segments = true;
        job.hides_segments_from_engine = true;
        let batch = StepBatch::add(job)?;
        let models = Models::add(job, self, &batch)?;
        let rollout = Rollout::add(job, self, &models, &batch)?;
        count_images(job, &models)?;

        let mut init = models.load();
        init.append(rollout.start());
        if keys.optional("trainer.load_checkpoint_path").is_ok_and(|path| path.is_some()) {
            init.append(models.resume());
        }
        let validates_first = keys.flag("trainer.val_before_train")?;
        let mut step = Steps::default();
        if validates_first && keys.flag("trainer.val_only")? {
            job.assume("`val_only` ends the run after one validation, which is shown as its step");
            step.append(rollout.validate());
        } else {
            if validates_first {
                init.append(rollout.validate());
            }
            step.append(rollout.generate());
            step.append(models.learn());
            step.every(keys.positive("trainer.val_freq")?, rollout.validate());
            step.every(keys.positive("trainer.save_freq")?, models.save());
        }
        job.set_schedule(init, step);
        if let Some(name) = keys.optional("config")? {
            // That file may well set whatever EasyR1 would stop at.
            job.out.faults.clear();
            job.out.unseen_file = Some(name);
        }
        Ok(())
    }
}

fn nodes(keys: &Keys<'_>) -> Result<Nodes, Refusal> {
    Ok(Nodes { count: keys.count(CLUSTER.nodes)?, gpus_each: keys.count(CLUSTER.gpus_each)? })
}

fn count_images(job: &mut JobBuilder<'_>, models: &Models) -> Result<(), Refusal> {
    if !models.actor.model.has_tower() {
        return Ok(());
    }
    let keys = job.keys;
    job.count_images(Images {
        prompt_tokens: Some(keys.count("data.max_prompt_length")?.into()),
        pixels: keys.positive("data.max_pixels")?.map(u64::from),
        per_prompt: keys.positive("worker.rollout.limit_images")?.map(u64::from),
        frozen: models.has_frozen_tower,
        budgeted: keys.flag("worker.actor.dynamic_batching")?,
        ..Images::default()
    })
}
