//! The frameworks that we model, one to a folder.
//!
//! A framework is a key table and a recipe. To add one, write those two files and list it in
//! [`FRAMEWORKS`].

mod swift;
mod trinity;
mod trl;
mod verl;

use std::sync::LazyLock;

use crate::read::{Invocation, Settings};
use crate::recipe::builder::JobBuilder;
use crate::recipe::table::Table;
use crate::{Refusal, Version};

/// In the order in which they are asked whether a launch is theirs.
pub(crate) static FRAMEWORKS: [&Framework; 4] =
    [&swift::SWIFT, &trinity::TRINITY, &verl::VERL, &trl::TRL];

/// The commands that start a framework without naming Python, for reading a launch.
pub fn tools() -> Vec<&'static str> {
    FRAMEWORKS.iter().flat_map(|framework| framework.tools).copied().collect()
}

pub(crate) struct Framework {
    /// What `--from` calls it. Reports use the first.
    pub names: &'static [&'static str],
    tools: &'static [&'static str],
    /// Oldest first.
    pub releases: &'static [Release],
    pub table: LazyLock<Table>,
    pub style: Style,
    pub recognises: fn(&Invocation) -> bool,
    /// Gathers a launch's settings, from its arguments and the files that they name.
    pub settings: fn(&Invocation) -> Result<Settings, Refusal>,
    pub recipe: fn(&mut JobBuilder<'_>) -> Result<(), Refusal>,
}

impl Framework {
    pub(crate) fn name(&self) -> &'static str {
        self.names.first().copied().unwrap_or_default()
    }
}

/// Versions of a framework that move their models in the same way.
pub(crate) struct Release {
    pub name: &'static str,
    /// The first of them.
    pub since: Version,
    /// The versions of vLLM to try with it: one for each way of counting memory that it may meet.
    pub vllm: &'static [[u32; 3]],
    pub tried_unasked: bool,
}

impl Release {
    const fn new(name: &'static str, since: [u32; 3], vllm: &'static [[u32; 3]]) -> Self {
        Self { name, since: Version(since), vllm, tried_unasked: true }
    }

    const fn only_by_name(self) -> Self {
        Self { tried_unasked: false, ..self }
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
