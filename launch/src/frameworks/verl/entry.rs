//! The program that a launch starts: verl's own trainer, a recipe's or a fork's.

use std::path::{Path, PathBuf};

use super::VERL;
use super::trainers::STRATEGY;
use crate::Refusal;
use crate::read::{Invocation, Settings, Value};
use crate::recipe::builder::JobBuilder;
use crate::recipe::table::Treatment;
use crate::recipe::translation::Fault;
use crate::versions::{self, text_of};

const DECORATOR: &str = "\n@hydra.main(";
const WORKER_KEYS: &str = "actor_rollout_ref.";
/// verl's own configurations, which the key table stands for.
const FSDP_BASES: &[&str] =
    &["ppo_trainer", "model_engine: dp", "one_step_off_ppo_trainer", "fully_async_ppo_trainer"];
const MEGATRON_BASES: &[&str] = &[
    "ppo_megatron_trainer",
    "model_engine: megatron",
    "one_step_off_ppo_megatron_trainer",
    "fully_async_ppo_megatron_trainer",
];

/// A field that verl fills in, which here marks a launch that builds on one of `MEGATRON_BASES`.
pub(super) const MEGATRON_FILE: &str = "actor_rollout_ref.actor.megatron.strategy";

/// Whose driver runs the workers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Entry {
    Verl,
    /// The PRIME recipe's, which also trains a reward model.
    Prime,
    AsyncFlow,
    OneStepOff,
    FullyAsync,
    /// Any other. It is taken to move its models as verl's does.
    Other,
}

impl Entry {
    pub(super) fn of(run: &Invocation) -> Self {
        let module = run.program.replace('/', ".");
        if module.is_empty() || module.contains("verl.trainer.main_ppo") {
            Self::Verl
        } else if module.contains("main_prime") {
            Self::Prime
        } else if module.contains("async_flow.grpo_main") {
            Self::AsyncFlow
        } else if module.contains("one_step_off_policy.main_ppo") {
            Self::OneStepOff
        } else if module.contains("fully_async_policy.fully_async_main") {
            Self::FullyAsync
        } else {
            Self::Other
        }
    }

    /// Whether it comes with verl, and so makes verl's assertions.
    fn is_verls(self) -> bool {
        matches!(self, Self::Verl | Self::OneStepOff | Self::FullyAsync)
    }
}

/// Whether the driver may be other than verl's: the entry point is, or the launch overrides a key
/// that no release has, which Hydra takes only from a fork. Such drivers often make more sequences
/// than verl's keys say, as one for each turn of an agent.
pub(super) fn has_own_driver(run: &Invocation) -> bool {
    let is_unknown = |key| VERL.table.rows(key).all(|row| row.treatment == Treatment::Watched);
    !Entry::of(run).is_verls() || run.existing_keys().any(|(key, _)| is_unknown(key))
}

/// Runs `check`, whose faults are assertions of verl's driver. Another driver may not make them, so
/// for that they are warnings. Returns whether they hold.
pub(super) fn driver_asserts(
    job: &mut JobBuilder<'_>,
    check: impl FnOnce(&mut JobBuilder<'_>) -> Result<(), Refusal>,
) -> Result<bool, Refusal> {
    let earlier = job.out.faults.len();
    check(job)?;
    let holds = job.out.faults.len() == earlier;
    if !holds && has_own_driver(job.invocation) {
        let driver = match Entry::of(job.invocation) {
            entry if entry.is_verls() => "this fork",
            _ => &job.invocation.program,
        };
        for Fault { setting, message, .. } in job.out.faults.split_off(earlier) {
            job.warn(format!(
                "{setting}: {message}; verl's own trainer stops at that, and {driver} may too"
            ));
        }
    }
    Ok(holds)
}

/// Whether `run` is verl's trainer, is given its keys, or is a Hydra program that reads them.
pub(super) fn recognises(run: &Invocation) -> bool {
    let reads_keys = |source: String| source.contains(DECORATOR) && source.contains(WORKER_KEYS);
    run.program.contains("main_ppo")
        || Entry::of(run) == Entry::FullyAsync
        || run.mentions(WORKER_KEYS)
        || !is_another_loop(&run.program)
            && source_of(run).and_then(|path| text_of(&path)).is_some_and(reads_keys)
}

/// The launch's overrides, on its entry point's configuration, on its fork's defaults.
pub(super) fn settings(run: &Invocation) -> Result<Settings, Refusal> {
    let unmodelled = |what: &str, setting| Err(Refusal::NotModelled { what: what.into(), setting });
    if Entry::of(run) == Entry::Other && is_another_loop(&run.program) {
        let setting = format!("{}: {}", run.origin, run.program);
        return unmodelled("a loop other than verl's own", setting);
    }
    let mut configured = run.clone();
    if let Some(file) = own_configuration(run) {
        configured.config = Some(run.companion(&file.to_string_lossy(), &run.origin)?);
    }
    let composed = configured.hydra(&is_built_in)?;
    let mut settings = changed_defaults(run);
    for (base, at) in &composed.bases {
        let base = base.trim_start_matches("override ");
        if MEGATRON_BASES.contains(&base) {
            for key in [STRATEGY, MEGATRON_FILE] {
                settings.set(key, Value::Text("megatron".into()), at);
            }
        } else if base == "model_engine: veomni" {
            settings.set(STRATEGY, Value::Text("veomni".into()), at);
        } else if !FSDP_BASES.contains(&base) {
            return unmodelled("a configuration other than `ppo_trainer`", format!("{at}: {base}"));
        }
    }
    settings.merge("", &composed.settings);
    Ok(settings)
}

fn is_built_in(name: &str) -> bool {
    name.starts_with("ppo_") && name.ends_with("_trainer")
        || FSDP_BASES.contains(&name)
        || MEGATRON_BASES.contains(&name)
}

/// Whether the last two parts of the program's name show it to be another of verl's entry points.
fn is_another_loop(program: &str) -> bool {
    let others =
        ["async", "one_step", "spin", "main_gkd", "main_generation", "main_eval", "sft_trainer"];
    let mut parts = program.rsplit(['.', '/']).take(2);
    parts.any(|part| others.iter().any(|other| part.contains(other)))
}

/// The file that the program's `@hydra.main` names, if both are on this machine and the launch
/// names no other.
fn own_configuration(run: &Invocation) -> Option<PathBuf> {
    let names_another = ["config_", "cn", "cp", "cd"].iter().any(|option| run.mentions(option));
    if names_another || run.config.is_some() {
        return None;
    }
    let program = source_of(run)?;
    let source = text_of(&program)?;
    let arguments = source.split_once(DECORATOR)?.1.split(')').next()?;
    let literal = |keyword: &str| {
        let value = arguments.split_once(keyword)?.1.trim_start().strip_prefix('=')?.trim_start();
        value.strip_prefix(['"', '\''])?.split(['"', '\'']).next()
    };
    let name = literal("config_name")?.trim_end_matches(".yaml");
    let folder = program.parent()?.join(literal("config_path").unwrap_or_default());
    Some(folder.join(format!("{name}.yaml"))).filter(|file| !is_built_in(name) && file.is_file())
}

/// The program's file. A repository of recipes is a folder of verl's checkout when it runs, so its
/// own root may lack the first part of a module's name.
fn source_of(run: &Invocation) -> Option<PathBuf> {
    let path = match run.program.as_str() {
        "" => return None,
        file if file.ends_with(".py") => file.to_owned(),
        module => format!("{}.py", module.replace('.', "/")),
    };
    run.locate(&path).or_else(|| run.locate(path.strip_prefix("recipe/")?))
}

/// The defaults that a fork has changed in its `ppo_trainer.yaml`. From 0.5 that file is made of
/// others, and is not read.
fn changed_defaults(run: &Invocation) -> Settings {
    let mut changed = Settings::default();
    let Some((version, listed)) = versions::checkout_configuration(&VERL, run, is_one_file) else {
        return changed;
    };
    for (key, setting) in listed.iter() {
        let row = VERL.table.rows(key).find(|row| row.versions.contains(&version));
        let Some(Treatment::Read { default }) = row.map(|row| row.treatment) else { continue };
        let value = setting.value.written().unwrap_or_default();
        if !value.eq_ignore_ascii_case(default) {
            changed.set(key, setting.value.clone(), &setting.origin);
        }
    }
    changed
}

fn is_one_file(path: &Path) -> bool {
    path.ends_with("ppo_trainer.yaml")
}
