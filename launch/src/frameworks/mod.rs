//! The frameworks that are modelled, one to a folder.
//!
//! A framework is a key table and a list of releases, each with a [`Recipe`]. To add one, write its
//! folder and list it in [`FRAMEWORKS`].

mod easyr1;
mod swift;
mod trinity;
mod trl;
mod unmodelled;
mod verl;

use std::sync::LazyLock;

pub(crate) use self::unmodelled::unmodelled;
use crate::backends::engines::EngineVersion;
use crate::read::{Invocation, Settings};
use crate::recipe::builder::JobBuilder;
use crate::recipe::table::Table;
use crate::versions::Traces;
use crate::{Refusal, Version};

/// In the order in which they are asked whether a launch is theirs.
pub(crate) static FRAMEWORKS: &[&Framework] =
    &[&swift::SWIFT, &trinity::TRINITY, &easyr1::EASYR1, &verl::VERL, &trl::TRL];

/// The commands that start a framework without naming Python, for reading a launch.
pub fn tools() -> Vec<&'static str> {
    let modelled = FRAMEWORKS.iter().flat_map(|framework| framework.tools).copied();
    modelled.chain(unmodelled::tools()).collect()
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
