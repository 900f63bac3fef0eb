//! TRL's online trainers. Nothing but the engine ever leaves the GPU.

mod actor;
mod asserts;
mod distillation;
mod frozen;
mod gather;
mod generation;
mod keys;
mod logits;
mod ppo;
mod releases;
mod trainers;
mod workload;

use std::sync::LazyLock;

use shardlock_core::Transition;

use self::generation::Place;
use self::releases::{EnginePlace, FusedLoss, Sources, Trl};
use self::trainers::{CLASS, Trainer};
use self::workload::Workload;
use super::{Framework, Recipe, Style};
use crate::Refusal;
use crate::backends::accelerate::is_python;
use crate::backends::trainer::{Actor, MICRO_BATCH, PREPARE};
use crate::backends::{accelerate, servers, transformers_keys};
use crate::read::Origin;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::steps::Steps;
use crate::recipe::table::Table;
use crate::versions::Traces;

const MODEL: &str = "model_name_or_path";
const PROMPT_LIMIT: &str = "max_prompt_length";

pub(super) static TRL: Framework = Framework {
    names: &["trl"],
    tools: &["trl"],
    signs: &["trl grpo", "trl rloo", "--num_generations"],
    releases: releases::RELEASES,
    table: LazyLock::new(|| Table::new(&[keys::KEYS, transformers_keys::KEYS, keys::REST])),
    engine_key: None,
    style: Style::Flags,
    traces: Traces {
        checkout: Some(("trl/trainer", "VERSION")),
        prompt_limit_key: PROMPT_LIMIT,
        ..Traces::NONE
    },
    recognises: gather::recognises,
    settings: gather::settings,
};

/// The actor of one launch, and what the other models take from it.
struct Run<'a> {
    release: &'a Trl,
    trainer: Trainer,
    sources: Sources,
    actor: Actor,
    /// The key of the actor's path.
    model_key: &'static str,
    workload: Workload,
}

impl Recipe for Trl {
    fn write(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let trainer = Trainer::of(job.keys)?;
        if !self.trainers.contains(&trainer) {
            let what = format!("{} in {}", trainer.class(), self.read_in);
            return Err(job.keys.unmodelled(CLASS, &what));
        }
        let is_older = matches!(trainer, Trainer::NashMd | Trainer::Xpo | Trainer::Ppo);
        if is_older && self.drops_older_trainers {
            job.assume(format!("TRL is older than 1.14.0, which has no {}", trainer.class()));
        }
        self.refuse_keys_of_other_releases(job.keys, trainer)?;
        self.pass_over_dropped_keys(job)?;
        name_keys_of_other_trainers(job, trainer);
        job.set_cluster(accelerate::nodes(job.keys, job.invocation))?;
        pass_on_notes(job);
        let place = self.place_engine(job, trainer)?;
        let server = servers::find_rollout(job, place == Place::Server)?;
        let server_limit = server.as_ref().and_then(|server| server.max_length);
        let run = Run::add(job, self, trainer, place, server_limit)?;
        run.add_faults(job)?;
        let frozen = run.add_frozen_models(job)?;
        let mut init = run.load_actor(job)?;
        let generation = run.add_generation(job, server)?;

        if place == Place::Server {
            // A server is up before the trainer starts.
            init = [generation.start, init].into_iter().collect();
        } else {
            init.append(generation.start);
        }
        init.append(frozen.load);
        if !run.is_placed_before_engine() {
            init.add_because(PREPARE, Transition::Shard(run.actor.id), run.model_key);
        }
        init.add(PREPARE, Transition::BuildOptimizer(run.actor.id));

        let mut step = generation.generate;
        if run.takes_old_log_probs(job)? {
            step.add_because(run.sources.log_probs, Transition::forward(run.actor.id), MICRO_BATCH);
        }
        step.append(frozen.passes);
        step.append(frozen.rewards);
        step.append(run.add_update(job, &mut init)?);
        if let Some(reference) = frozen.reference {
            step.append(run.reference_sync(job, reference)?);
        }
        job.count_images(run.workload.images())?;
        job.set_schedule(init, step);
        Ok(())
    }
}

impl Trl {
    /// 0.18 has dropped the keys of the engine on a device, and its parser still passes over a key
    /// that it lacks in a file. The key table refuses them under later releases.
    fn pass_over_dropped_keys(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        let dropped = ["vllm_device", "vllm_dtype", "vllm_max_model_len"].into_iter();
        for key in dropped.filter(|key| self.engine == EnginePlace::ByMode && keys.is_set(key)) {
            let setting = keys.setting(key);
            let is_file = |path: &str| path.ends_with(".yaml") || path.ends_with(".yml");
            if !matches!(keys.origin(key), Some(Origin::File { path, .. }) if is_file(path)) {
                return Err(Refusal::OtherRelease { setting });
            }
            job.warn(format!("TRL 0.18 has no `{key}`, and passes over it ({setting})"));
            job.out.is_for_another_release = true;
        }
        Ok(())
    }

    /// The key table cannot date these: it shares most of them with ms-swift.
    fn refuse_keys_of_other_releases(
        &self,
        keys: &Keys<'_>,
        trainer: Trainer,
    ) -> Result<(), Refusal> {
        let has_modes = self.engine == EnginePlace::ByMode;
        let has_liger_loss = self.takes_older_keys && self.fused_loss != FusedLoss::None;
        // `trl grpo` passes over a key that it lacks in a file, and a config's constructor does not.
        let is_keyword =
            matches!(keys.origin(PROMPT_LIMIT), Some(Origin::File { path, .. }) if is_python(path));
        let dated = [
            (PROMPT_LIMIT, self.takes_older_keys || !is_keyword || !trainer.has_groups()),
            ("generation_batch_size", has_modes),
            ("steps_per_generation", has_modes),
            ("num_iterations", self.engine != EnginePlace::Device),
            ("use_liger_loss", has_liger_loss),
        ];
        match dated.into_iter().find(|(key, is_known)| !is_known && keys.is_set(key)) {
            Some((key, _)) => Err(Refusal::OtherRelease { setting: keys.setting(key) }),
            None => Ok(()),
        }
    }
}

impl Run<'_> {
    /// Whether the actor goes over a batch without gradients.
    fn takes_old_log_probs(&self, job: &JobBuilder<'_>) -> Result<bool, Refusal> {
        let Workload { batches, evaluates_more, .. } = &self.workload;
        let corrects_engine = self.release.scores_engine_batches
            && job.keys.flag("use_vllm")?
            && job.keys.flag("vllm_importance_sampling_correction")?;
        // An evaluation makes the same pass, so it stands in for that too.
        Ok(*evaluates_more
            || self.trainer == Trainer::Rloo
            || self.trainer == Trainer::Grpo && (corrects_engine || !batches.is_on_policy()))
    }

    fn add_update(&self, job: &mut JobBuilder<'_>, init: &mut Steps) -> Result<Steps, Refusal> {
        if self.trainer == Trainer::Ppo {
            return self.add_ppo_update(job, init);
        }
        Ok(self.workload.batches.update(self.actor.id, self.model_key))
    }
}

/// Repeats what the reading of a script had to assume.
fn pass_on_notes(job: &mut JobBuilder<'_>) {
    let notes = job.invocation.python_notes();
    for assumption in &notes.assumptions {
        job.assume(assumption);
    }
    job.out.warnings.extend(notes.warnings.iter().cloned());
    let is_alone = job.options.gpus.is_none() && job.invocation.launcher.iter().next().is_none();
    if is_alone && job.gpus() == 1 && is_python(&job.invocation.program) {
        job.assume(
            "it runs in one process on one GPU; --gpus and accelerate_config= say otherwise",
        );
    }
    if job.gpus() > 1 && job.keys.is_set("device_map") {
        job.warn(
            "each GPU is taken to have a process with a model of its own; in one process, \
             `device_map` would spread the model by layer, which is not modelled",
        );
    }
}

fn name_keys_of_other_trainers(job: &mut JobBuilder<'_>, trainer: Trainer) {
    for (key, owners) in keys::OWNERS {
        if job.keys.is_set(key) && !owners.contains(&trainer) {
            let (class, setting) = (trainer.class(), job.keys.setting(key));
            job.warn(format!("{class} does not use `{key}`, so it changes nothing ({setting})"));
        }
    }
}
