//! The rules, one to a file with its explanation.
//!
//! Each is a pure function of a [`Proposal`]. When several are broken, the first in the table
//! below is reported, which puts a cause ahead of its effect.

mod broken_tie;
mod copy_in_flight;
mod double_sleep;
mod gpu_over_budget;
mod host_over_budget;
pub(crate) mod illegal_transition;
mod indivisible;
pub(crate) mod ledger_mismatch;
mod left_gathered;
mod lost_update;
mod mode_conflict;
pub(crate) mod not_resident;
mod phase_order;
pub(crate) mod ranks_diverge;
mod save_in_flight;
mod stale_kv;
mod stale_optimizer;
mod stale_rollout;
mod step_order;
mod undefined_weights;
mod unsharded_reload;
mod wrong_adapter;
mod wrong_role;

use core::fmt;

use serde::{Deserialize, Serialize};

use crate::state::ModelState;
use crate::{Change, Effects, Machine, ModelId, ModelSpec, PartSet, Spec, State};
use crate::{Transition, Violation};

macro_rules! rules {
    ($($rule:ident in $module:ident,)*) => {


        /// An invariant of the machine. [`explanation`](Self::explanation) describes each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub enum Rule {
            $($rule,)*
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
            None$(.or_else(|| $module::check(proposal)))*
        }
    };
}

rules! {
    Indivisible in indivisible,
    ModeConflict in mode_conflict,
    UnshardedReload in unsharded_reload,
    WrongRole in wrong_role,
    WrongAdapter in wrong_adapter,
    CopyInFlight in copy_in_flight,
    SaveInFlight in save_in_flight,
    DoubleSleep in double_sleep,
    LeftGathered in left_gathered,
    NotResident in not_resident,
    UndefinedWeights in undefined_weights,
    BrokenTie in broken_tie,
    LostUpdate in lost_update,
    StaleRollout in stale_rollout,
    StaleKv in stale_kv,
    StaleOptimizer in stale_optimizer,
    StepOrder in step_order,
    PhaseOrder in phase_order,
    RanksDiverge in ranks_diverge,
    LedgerMismatch in ledger_mismatch,
    IllegalTransition in illegal_transition,
    GpuOverBudget in gpu_over_budget,
    HostOverBudget in host_over_budget,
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
    pub(crate) fn new(machine: &'a Machine, effects: &'a Effects, locked: PartSet) -> Self {
        let (spec, state, transition) = (&machine.spec, &machine.state, effects.transition);
        let mut proposal = Self { spec, state, effects, transition, subject: None, locked };
        proposal.subject = transition.model().and_then(|id| proposal.model(id));
        proposal
    }

    fn model(&self, id: ModelId) -> Option<Subject<'a>> {
        Some(Subject { id, spec: self.spec.model(id)?, state: self.state.models.get(id.index())? })
    }

    /// The first change of which `is_at_fault` holds.
    fn find(&self, is_at_fault: impl Fn(&Change) -> bool) -> Option<&'a Change> {
        self.effects.changes.iter().find(|change| is_at_fault(change))
    }
}
