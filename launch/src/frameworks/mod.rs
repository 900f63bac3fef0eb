//! The frameworks that are modelled, one to a folder.
//!
//! A framework is a key table and a list of releases, each with a [`Recipe`]. To add one, write its
//! folder and list it in [`FRAMEWORKS`], in place of its row in [`UNMODELLED`]. The folder also has
//! its tests, and a `draws.txt` of the settings that the property tests draw launches from.

mod argparse;
mod easyr1;
mod openrlhf;
mod slime;
mod swift;
#[cfg(test)]
mod testing;
mod trinity;
mod trl;
mod unmodelled;
mod verl;

use std::sync::LazyLock;

use self::unmodelled::Unmodelled;
pub(crate) use self::unmodelled::unmodelled;
use crate::backends::engines::EngineVersion;
use crate::read::{Invocation, Settings};
use crate::recipe::builder::JobBuilder;
use crate::recipe::table::Table;
use crate::versions::Traces;
use crate::{Refusal, Version};

/// In the order in which they are asked whether a launch is theirs.
pub(crate) static FRAMEWORKS: &[&Framework] = &[
    &slime::SLIME,
    &openrlhf::OPENRLHF,
    &swift::SWIFT,
    &trinity::TRINITY,
    &easyr1::EASYR1,
    &verl::VERL,
    &trl::TRL,
];

/// The others, so that a launch of one is named as such.
#[rustfmt::skip]
const UNMODELLED: &[Unmodelled] = &[
    Unmodelled { name: "NeMo-RL", tools: &[], programs: &["nemo_rl.", "examples.run_grpo_math"], keys: &["policy.model_name", "policy.dtensor_cfg", "policy.megatron_cfg", "grpo.num_prompts_per_step"] },
    Unmodelled { name: "AReaL", tools: &[], programs: &["areal.launcher", "areal.infra.launcher", "realhf."], keys: &["allocation_mode", "gconfig."] },
    Unmodelled { name: "ROLL", tools: &[], programs: &["start_rlvr_pipeline", "start_rlvr_vl_pipeline", "start_agentic_pipeline"], keys: &["actor_train.", "actor_infer."] },
    Unmodelled { name: "SkyRL", tools: &[], programs: &["skyrl_train.", "skyrl.train"], keys: &["trainer.placement.", "generator.num_inference_engines"] },
    Unmodelled { name: "prime-rl", tools: &[], programs: &["prime_rl."], keys: &["orchestrator."] },
    Unmodelled { name: "LLaMA-Factory", tools: &["llamafactory-cli"], programs: &["llamafactory."], keys: &["finetuning_type"] },
    Unmodelled { name: "Axolotl", tools: &["axolotl"], programs: &["axolotl.cli"], keys: &["trl.use_vllm", "trl.reward_funcs", "trl.max_completion_length"] },
    Unmodelled { name: "torchtune", tools: &["tune"], programs: &["torchtune."], keys: &["checkpointer._component_"] },
    Unmodelled { name: "a command of ms-swift that does no reinforcement learning", tools: &[], programs: &["swift sft", "swift pt", "megatron sft", "megatron pt", "swift.cli.sft", "swift.cli.pt", "_megatron.sft", "_megatron.pt"], keys: &[] },
];

/// The commands that start a framework without naming Python, for reading a launch.
pub fn tools() -> Vec<&'static str> {
    let modelled = FRAMEWORKS.iter().flat_map(|framework| framework.tools).copied();
    modelled.chain(unmodelled::tools()).collect()
}

/// Whether `word`, in lower case, is the name of a framework that is modelled.
pub fn is_framework_name(word: &str) -> bool {
    FRAMEWORKS.iter().any(|framework| framework.names.contains(&word))
}

/// Whether a line of a script, in lower case, looks as if it starts such a framework's training.
pub fn has_sign_of_training(line: &str) -> bool {
    FRAMEWORKS.iter().flat_map(|framework| framework.signs).any(|sign| line.contains(sign))
}

/// Values of `--from`: each framework, alone and with each of its releases.
pub fn selections() -> Vec<String> {
    let mut all = Vec::new();
    for framework in FRAMEWORKS {
        let name = framework.name();
        all.push(name.to_owned());
        all.extend(framework.releases.iter().map(|release| format!("{name}@{}", release.name)));
    }
    all
}

pub(crate) struct Framework {
    /// What `--from` calls it. Reports use the first.
    pub names: &'static [&'static str],
    /// The commands that start it without naming Python.
    tools: &'static [&'static str],
    /// Parts of a line that starts its training, by which a script that cannot be followed is told.
    signs: &'static [&'static str],
    /// Oldest first.
    pub releases: &'static [Release],
    pub table: LazyLock<Table>,
    /// The key that chooses among a release's engines, if the framework has one.
    pub engine_key: Option<&'static str>,
    pub style: Style,
    pub traces: Traces,
    pub recognises: fn(&Invocation) -> bool,
    /// Gathers a launch's settings, from its arguments and the files that they name.
    pub settings: fn(&Invocation) -> Result<Settings, Refusal>,
}

impl Framework {
    pub(crate) fn name(&self) -> &'static str {
        self.names.first().copied().unwrap_or_default()
    }
}

/// Versions of a framework that move their models in the same way.
pub(crate) struct Release {
    pub name: &'static str,
    /// The first of those versions. It also selects the rows of the key table.
    pub since: Version,
    /// The engines to try with it, oldest first: one version for each way of counting memory that
    /// it may meet. The first engine listed is the default.
    pub engines: &'static [EngineVersion],
    /// It is tried only if `--from` names it.
    pub only_by_name: bool,
    pub recipe: &'static dyn Recipe,
}

/// The named behaviours of one release, which know how to turn a launch into a job.
///
/// Each framework has one struct of behaviours, and a constant for each release. A later release or
/// a fork is written as its differences: `Verl { sorts_by_length: false, ..VERL_0_6 }`.
pub(crate) trait Recipe: Sync {
    /// Writes the models and the schedule of the launch whose settings are `job.keys`.
    fn write(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal>;

    /// The argument that gives `key` this `value`, where the framework's [`Style`] does not say.
    fn argument(&self, _key: &str, _value: &str) -> Option<String> {
        None
    }
}

/// How a setting is written on a command line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    /// `key=value`
    Hydra,
    /// `--key=value`
    Flags,
    /// Not at all: the framework reads only its file.
    File,
}
