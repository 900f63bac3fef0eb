//! What goes wrong on a cluster, and how often.

use std::fmt;

use crate::ChoiceSource;

/// Something that goes wrong on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// A rank keeps the others waiting for up to two timeouts. Past one, they cancel.
    SlowRank,
    /// A rank dies with its memory. Everything fails until [`restart`](crate::Simulator::restart).
    DeadRank,
    /// Memory that should be there is not. All ranks cancel.
    FailedAllocation,
    /// A `wait` times out. The copy or save is still pending, and can be waited for again.
    LateCopy,
    /// A copy or a write stops half way. What it was writing is garbage.
    PartialCopy,
    /// A pending copy or save never arrives, which its `wait` finds. Only its source is left.
    LostCopy,
    /// The process that holds a rank's machine dies, perhaps in the middle of a journal record, and
    /// the memory outlives it. It recovers from its journal, and all open tickets are abandoned.
    Crash,
    /// A transition frees less than it should, which is reported as `ledger-mismatch`.
    Leak,
}

impl Fault {
    /// Every fault.
    pub const ALL: &[Self] = &[
        Self::SlowRank,
        Self::DeadRank,
        Self::FailedAllocation,
        Self::LateCopy,
        Self::PartialCopy,
        Self::LostCopy,
        Self::Crash,
        Self::Leak,
    ];

    /// The stable name, such as `dead-rank`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::SlowRank => "slow-rank",
            Self::DeadRank => "dead-rank",
            Self::FailedAllocation => "failed-allocation",
            Self::LateCopy => "late-copy",
            Self::PartialCopy => "partial-copy",
            Self::LostCopy => "lost-copy",
            Self::Crash => "crash",
            Self::Leak => "leak",
        }
    }

    /// The fault with this [`name`](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|fault| fault.name() == name)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The chance that each fault strikes some rank, per transition that it can strike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Faults([u64; Fault::ALL.len()]);

impl Faults {
    /// Nothing goes wrong.
    pub const NONE: Self = Self([0; Fault::ALL.len()]);

    /// Every fault with the same `chance`, from 0 to 1.
    pub fn all(chance: f64) -> Self {
        Fault::ALL.iter().fold(Self::NONE, |faults, &fault| faults.with(fault, chance))
    }

    /// These faults, with another `chance` for one of them.
    #[must_use]
    pub fn with(mut self, fault: Fault, chance: f64) -> Self {
        self.0[fault as usize] = (chance * u64::MAX as f64) as u64;
        self
    }

    pub(crate) fn strikes(&self, fault: Fault, choices: &mut ChoiceSource<'_>) -> bool {
        let chance = self.0[fault as usize];
        chance > 0 && choices.next_fraction() <= chance
    }
}
