//! Checks and plans whole jobs without moving a byte.

#![forbid(unsafe_code)]

mod check;
mod example;
mod explore;
pub mod frameworks;
mod plan;

pub use check::replay::{Call, Divergence, Ending, Recording, divergence, phases, replay};
pub use check::{CheckError, Choice, Finding, Mark, Report, Severity, Verdict, check, seconds};
pub use check::{Edit, Fix, Holder, Moment, Peak, PhasePeak, Share, Usage, fix, timeline};
pub use example::{Example, Refusal, Side};
pub use explore::{Breach, Exploration, ExploreError, Order, Reach, Variation, explore};
pub use plan::{Adjustment, Plan, PlanError, Shortfall, adjustments, eager, plan};
#[doc(inline)]
pub use shardlock_simulator as simulator;
