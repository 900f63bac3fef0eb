//! Why a launch gets no verdict.

use shardlock_check::{CheckError, PlanError};
use shardlock_job::JobError;

use crate::read::{LaunchError, Origin};
use crate::recipe::keys::UsedSetting;

/// Why a launch gets no verdict.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant and its fields")]
pub enum Refusal {
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error("{0}")]
    NoLaunch(String),
    #[error("{0}")]
    Incomplete(String),
    #[error("{setting}: {reason}")]
    Setting { setting: UsedSetting, reason: String },
    #[error("not modelled: {what} ({setting})")]
    NotModelled { what: String, setting: String },
    #[error("{setting}: this key belongs to another version; choose that with --from")]
    OtherRelease { setting: UsedSetting },
    #[error("cannot find the model of `{key}`: {reason}; or give it with --model {role}=PATH")]
    Model { key: String, role: String, reason: String },
    #[error(
        "no number of GPUs up to {most_gpus} makes this launch fit; `check` says what stops it"
    )]
    NoFit { most_gpus: u32 },
    #[error("the launch does not make a job that can be checked: {0}")]
    Job(#[from] JobError),
    #[error(transparent)]
    Check(#[from] CheckError),
    #[error(transparent)]
    Plan(#[from] PlanError),
}

/// Whose move it is, when a launch gets no verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    /// The file or a setting is wrong.
    Broken,
    /// It needs something that the user can supply, such as a variable, a model or the GPU.
    Incomplete,
    /// It may well run, and shardlock cannot tell.
    NotModelled,
    /// It starts no training that shardlock knows of.
    NotALaunch,
}

impl RefusalKind {
    /// What reports call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Broken => "broken",
            Self::Incomplete => "incomplete",
            Self::NotModelled => "not-modelled",
            Self::NotALaunch => "not-a-launch",
        }
    }
}

impl Refusal {
    /// Whose move it is.
    pub fn kind(&self) -> RefusalKind {
        match self {
            Self::NoLaunch(_) => RefusalKind::NotALaunch,
            Self::NotModelled { .. } | Self::Launch(LaunchError::Limit { .. }) => {
                RefusalKind::NotModelled
            }
            Self::Model { .. }
            | Self::Incomplete(_)
            | Self::Launch(
                LaunchError::Unknown { .. }
                | LaunchError::Unreadable { at: Origin::File { line: 1.., .. }, .. },
            ) => RefusalKind::Incomplete,
            _ => RefusalKind::Broken,
        }
    }

    /// The line at fault, if there is one.
    pub fn origin(&self) -> Option<&Origin> {
        match self {
            Self::Setting { setting, .. } | Self::OtherRelease { setting } => {
                setting.origin.as_ref()
            }
            Self::Launch(
                LaunchError::Unreadable { at, .. }
                | LaunchError::Malformed { at, .. }
                | LaunchError::Limit { at, .. }
                | LaunchError::Unknown { at, .. },
            ) => Some(at),
            _ => None,
        }
    }
}
