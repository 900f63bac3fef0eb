//! Why a simulated transition did not simply happen.

use shardlock_core::{Rule, SpecError, Violation};

use crate::{Fault, RANKS_MAX};

/// What a [`Simulator`](crate::Simulator) reports.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "fields are described with their variant")]
pub enum Error {
    /// The machine of `rank` refused, or `rank` differs from rank 0, and nothing has changed on any
    /// rank. After `ledger-mismatch` alone, the transition has happened.
    #[error("rank {rank}: {violation}")]
    Refused { rank: u32, violation: Violation },
    /// A fault struck `rank`, and the transition ended on all ranks as [`Fault`] describes.
    #[error("rank {rank}: {fault}")]
    Fault { rank: u32, fault: Fault },
    /// `rank` never came to a transition, so the others gave up on it. Nothing has changed.
    #[error("rank {rank} never came, and the others timed out")]
    Absent { rank: u32 },
    /// The transition was ended by a crash or a restart.
    #[error("this transition is no longer under way")]
    NotUnderway,
    /// A machine disagrees with the simulator's own reference model. This is a bug in shardlock.
    #[error("a defect in shardlock: {0}")]
    Defect(String),
    /// The job contradicts itself.
    #[error(transparent)]
    Spec(#[from] SpecError),
    /// The job has no ranks, or too many.
    #[error("a simulated job has 1 to {RANKS_MAX} ranks")]
    Ranks,
    /// The classes of rank cannot be laid out.
    #[error("every class of rank needs the same pools, and some pool needs a rank for each class")]
    Classes,
}

impl Error {
    /// The rule that was broken, if this is a refusal.
    pub fn rule(&self) -> Option<Rule> {
        match self {
            Self::Refused { violation, .. } => Some(violation.rule),
            _ => None,
        }
    }
}
