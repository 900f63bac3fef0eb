//! The rules, one to a file with its explanation.
//!
//! Each is a pure function of a [`Proposal`]. When several are broken, the first in the table
//! below is reported, which puts a cause ahead of its effect.

mod broken_tie;
mod copy_in_flight;
mod double_sleep;
mod generation_in_flight;
mod gpu_over_budget;
mod host_over_budget;
pub(crate) mod illegal_transition;
mod indivisible;
pub(crate) mod ledger_mismatch;
mod left_gathered;
mod lost_update;
mod mode_conflict;
pub(crate) mod not_resident;
mod paused_trainer;
mod phase_order;
pub(crate) mod ranks_diverge;
mod redundant_move;
mod save_in_flight;
mod stale_backup;
mod stale_kv;
mod stale_optimizer;
mod stale_rollout;
mod step_order;
mod undefined_weights;
mod unsharded_reload;
pub(crate) mod violation;
mod wrong_adapter;
mod wrong_role;

use core::cmp::Ordering;
use core::fmt;

use crate::machine::state::ModelState;
use crate::{Change, Effects, Machine, ModelId, ModelSpec, PartSet, Spec, State};
use crate::{Transition, Violation};

macro_rules! rules {
    ($($rule:ident = $code:literal in $module:ident,)*) => {
        /// An invariant of the machine. [`explanation`](Self::explanation) describes each.
        ///
        /// Rules sort in the order in which they are tried, where a later release may put a new one
        /// anywhere. A rule's name and its number, which a [`Vote`](crate::Vote) carries, never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        #[allow(missing_docs)]
        pub enum Rule {
            $($rule = $code,)*
        }

        impl Rule {
            /// Every rule, in the order in which they are tried.
            pub const ALL: &[Self] = &[$(Self::$rule,)*];

            const fn text(self) -> &'static Text {
                match self {
                    $(Self::$rule => &$module::TEXT,)*
                }
            }
        }

        pub(crate) fn first_broken(proposal: &Proposal<'_>) -> Option<Violation> {
            $(if let Some(violation) = $module::check(proposal) {
                return Some(violation);
            })*
            None
        }
    };
}

// A new rule goes where it is to be tried, and takes the next unused number.
rules! {
    Indivisible = 1 in indivisible,
    ModeConflict = 2 in mode_conflict,
    UnshardedReload = 3 in unsharded_reload,
    WrongRole = 4 in wrong_role,
    WrongAdapter = 5 in wrong_adapter,
    CopyInFlight = 6 in copy_in_flight,
    SaveInFlight = 7 in save_in_flight,
    GenerationInFlight = 24 in generation_in_flight,
    RedundantMove = 25 in redundant_move,
    DoubleSleep = 8 in double_sleep,
    PausedTrainer = 26 in paused_trainer,
    LeftGathered = 9 in left_gathered,
    NotResident = 10 in not_resident,
    UndefinedWeights = 11 in undefined_weights,
    BrokenTie = 12 in broken_tie,
    LostUpdate = 13 in lost_update,
    StaleBackup = 27 in stale_backup,
    StaleRollout = 14 in stale_rollout,
    StaleKv = 15 in stale_kv,
    StaleOptimizer = 16 in stale_optimizer,
    StepOrder = 17 in step_order,
    PhaseOrder = 18 in phase_order,
    RanksDiverge = 19 in ranks_diverge,
    LedgerMismatch = 20 in ledger_mismatch,
    IllegalTransition = 21 in illegal_transition,
    GpuOverBudget = 22 in gpu_over_budget,
    HostOverBudget = 23 in host_over_budget,
}

/// What breaking a rule does to a job that nothing stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Consequence {
    /// It dies with an error.
    Crash,
    /// It stops and never says so.
    Hang,
    /// It goes on, and learns the wrong thing.
    SilentlyWrong,
    /// It goes on, and spends memory or time for nothing.
    Waste,
}

impl fmt::Display for Consequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Crash => "crash",
            Self::Hang => "hang",
            Self::SilentlyWrong => "silently wrong",
            Self::Waste => "waste",
        })
    }
}

struct Text {
    name: &'static str,
    consequence: Consequence,
    summary: &'static str,
    explanation: &'static str,
    advice: &'static str,
}

impl Rule {
    /// The stable name, such as `unsharded-reload`.
    pub const fn name(self) -> &'static str {
        self.text().name
    }

    /// The rule with this [`name`](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|rule| rule.name() == name)
    }

    /// What breaking it does.
    pub const fn consequence(self) -> Consequence {
        self.text().consequence
    }

    /// What it refuses, in a line.
    pub const fn summary(self) -> &'static str {
        self.text().summary
    }

    /// Why it exists and where its edges are, in Markdown.
    pub const fn explanation(self) -> &'static str {
        self.text().explanation
    }

    /// The usual repair, in a line.
    pub const fn advice(self) -> &'static str {
        self.text().advice
    }
}

impl Ord for Rule {
    fn cmp(&self, other: &Self) -> Ordering {
        let position = |rule| Self::ALL.iter().position(|known| known == rule);
        position(self).cmp(&position(other))
    }
}

impl PartialOrd for Rule {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A transition with everything that it would do, and the machine that it would do it to.
pub(crate) struct Proposal<'a> {
    spec: &'a Spec,
    state: &'a State,
    effects: &'a Effects,
    transition: Transition,
    /// The model that the transition acts on.
    subject: Option<Subject<'a>>,
    /// Parts under an open ticket.
    locked: PartSet,
}

#[derive(Clone, Copy)]
struct Subject<'a> {
    id: ModelId,
    spec: &'a ModelSpec,
    state: &'a ModelState,
}

impl<'a> Proposal<'a> {
    pub(crate) fn new(machine: &'a Machine, effects: &'a Effects) -> Self {
        let spec = &machine.spec;
        let state = &machine.state;
        let transition = effects.transition;
        let locked = machine.locked();
        let mut proposal = Self { spec, state, effects, transition, subject: None, locked };
        proposal.subject = transition.model().and_then(|id| proposal.model(id));
        proposal
    }

    fn model(&self, id: ModelId) -> Option<Subject<'a>> {
        Some(Subject { id, spec: self.spec.model(id)?, state: self.state.models.get(id.index())? })
    }

    /// The first model of which `is_at_fault` holds, of those that begin to generate or whose
    /// batches arrive.
    fn generator(&self, is_at_fault: impl Fn(&Subject<'a>) -> bool) -> Option<Subject<'a>> {
        match self.transition {
            Transition::Generate(_) | Transition::GenerateAsync(_) | Transition::Validate(_) => {
                self.subject.filter(is_at_fault)
            }
            _ => self.effects.collected().filter_map(|id| self.model(id)).find(is_at_fault),
        }
    }

    /// The first change of which `is_at_fault` holds.
    fn find(&self, is_at_fault: impl Fn(&Change) -> bool) -> Option<&'a Change> {
        self.effects.changes.iter().find(|change| is_at_fault(change))
    }
}
