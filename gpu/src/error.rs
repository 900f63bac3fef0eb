//! What can go wrong in the executor.

use std::io;
use std::path::{Path, PathBuf};

use shardlock_core::{Names, Violation};

use crate::device::DeviceError;

/// A failure of the [`Executor`](crate::Executor), or of the files that it reads and writes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's doc or message explains its fields")]
pub enum Error {
    /// A rule is broken, on this rank or another. `message` has the job's names in it.
    #[error("{}: {message}", violation.rule)]
    Refused { violation: Violation, message: String },

    #[error(transparent)]
    Device(#[from] DeviceError),

    /// Another rank failed, so this one has given the transition up too.
    #[error("rank {rank} failed: {message}")]
    Peer { rank: usize, message: String },

    #[error("ranks-diverge: this rank is at {ours}, but rank {rank} is at {theirs}")]
    Diverged { ours: String, rank: usize, theirs: String },

    /// The call does not fit the job, or the job's description contradicts itself.
    #[error("{0}")]
    Invalid(String),

    #[error("{}: {message}", path.display())]
    Io { path: PathBuf, kind: io::ErrorKind, message: String },

    /// A checkpoint is missing, damaged, or of another model.
    #[error("{}: {problem}", path.display())]
    Checkpoint { path: PathBuf, problem: String },

    /// A staged save failed in the background, and the machine still counts on it.
    #[error("the last save of `{model}` failed: {cause}; run `wait {model}`, then save again")]
    EarlierSave { model: String, cause: Box<Error> },

    /// The only error after which the transition counts as done.
    #[error("the transition took effect, but {0}")]
    Afterwards(String),

    /// A rehearsal found bytes that are not what they should be.
    #[doc(hidden)]
    #[error("verification failed: {0}")]
    Mismatch(String),

    /// What other ranks are told when the closure of a pass returns an error of its own.
    #[error("the trainer gave the pass up")]
    Abandoned,
}

/// The result of a call to the executor.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Whether it only reports that another rank has failed. Of the errors of several ranks, show
    /// one that is not.
    pub fn is_echo(&self) -> bool {
        use DeviceError::{GroupBroken, PeerFailed};
        matches!(self, Self::Peer { .. } | Self::Device(PeerFailed { .. } | GroupBroken { .. }))
    }

    /// Whether this process cannot use its GPU again: see [`DeviceError::is_fatal`].
    pub fn is_fatal(&self) -> bool {
        match self {
            Self::Device(error) => error.is_fatal(),
            Self::EarlierSave { cause, .. } => cause.is_fatal(),
            _ => false,
        }
    }

    pub(crate) fn refused(violation: Violation, names: &Names) -> Self {
        Self::Refused { violation, message: names.show(&violation).to_string() }
    }
}

/// Names `path` in the error of a call on it.
pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::Io { path: path.to_owned(), kind: error.kind(), message: error.to_string() }
}

pub(crate) fn invalid<T>(problem: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(problem.into()))
}

/// For errors of other crates that mean a bad setup.
pub(crate) fn text(error: impl std::fmt::Display) -> Error {
    Error::Invalid(error.to_string())
}
