//! Checks and plans the launches of existing frameworks.
//!
//! A framework is a key table and a recipe. The recipe reads a launch's settings through the table
//! and writes an ordinary job file, with the framework's own order of moves as its schedule. It also
//! names the settings that a user could change, and [`check`] and [`plan`] try those changes by
//! running the recipe again. To add a framework, write those two files and list it in `FRAMEWORKS`.

mod accelerate;
mod assessment;
mod draft;
mod keys;
mod lengths;
mod levers;
mod options;
mod order;
mod search;
mod study;
mod swift;
mod table;
mod transformers;
mod transformers_keys;
mod trinity;
mod trl;
mod verl;

use std::sync::LazyLock;

use shardlock_job::JobError;
use shardlock_job::launch::{Invocation, LaunchError, Settings};

pub use assessment::{Assessment, BreakEven, Change, Fix, Plan, check, plan};
pub use draft::Fault;
pub use keys::Used;
pub use options::{Options, Selection, SelectionError, Version};

use crate::CheckError;
use draft::Draft;
use table::Table;

/// In the order in which they are asked whether a launch is theirs.
static FRAMEWORKS: [&Framework; 4] = [&swift::SWIFT, &trinity::TRINITY, &verl::VERL, &trl::TRL];

/// The commands that start a framework without naming Python, for reading a launch.
pub fn tools() -> Vec<&'static str> {
    FRAMEWORKS.iter().flat_map(|framework| framework.tools).copied().collect()
}

struct Framework {
    /// What `--from` calls it. Reports use the first.
    names: &'static [&'static str],
    tools: &'static [&'static str],
    /// Oldest first.
    releases: &'static [Release],
    table: LazyLock<Table>,
    style: Style,
    recognises: fn(&Invocation) -> bool,
    /// Gathers a launch's settings, from its arguments and the files that they name.
    settings: fn(&Invocation) -> Result<Settings, Refusal>,
    recipe: fn(&mut Draft<'_>) -> Result<(), Refusal>,
}

impl Framework {
    fn name(&self) -> &'static str {
        self.names.first().copied().unwrap_or_default()
    }
}

/// Versions of a framework that move their models in the same way.
struct Release {
    name: &'static str,
    /// The first of them.
    since: Version,
    /// The versions of vLLM to try with it: one for each way of counting memory that it may meet.
    vllm: &'static [[u32; 3]],
    tried_unasked: bool,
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
enum Style {
    /// `key=value`
    Hydra,
    /// `--key=value`
    Flags,
    /// Not at all: the framework reads only its file.
    File,
}

/// Why a launch gets no verdict.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant and its fields")]
pub enum Refusal {
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error("{0}")]
    NoLaunch(String),
    #[error("{setting}: {reason}")]
    Setting { setting: Used, reason: String },
    #[error("not modelled: {what} ({setting})")]
    NotModelled { what: String, setting: String },
    #[error("{setting}: this key belongs to another version; choose that with --from")]
    OtherRelease { setting: Used },
    #[error("cannot find the model of `{key}`: {reason}; or give it with --model {role}=PATH")]
    Model { key: String, role: String, reason: String },
    #[error("the launch does not make a job that can be checked: {0}")]
    Job(#[from] JobError),
    #[error(transparent)]
    Check(#[from] CheckError),
}
