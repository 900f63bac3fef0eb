//! Why a launch gets no verdict.

use shardlock_check::{CheckError, PlanError};
use shardlock_job::JobError;

use crate::read::LaunchError;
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
