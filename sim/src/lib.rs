//! A deterministic simulator of a whole job: one real [`Machine`](shardlock_core::Machine) per rank,
//! with faults drawn from one seed.
//!
//! Write your loop against a [`Simulator`], and run it for many seeds. An [`Error::Refused`] is a
//! mistake in the loop, or in its recovery from an [`Error::Fault`].
//!
//! ```
//! use shardlock_core::{Transition as T, *};
//! use shardlock_simulator::{Error, Fault, Simulator};
//!
//! let mut spec = Spec::colocated(Pool::new(8, Bytes::gib(80)));
//! spec.supplied_batches = true;
//! let sizes = Sizes::frozen(Size::split(Bytes::gib(70), 8));
//! let actor = spec.add(ModelSpec::new(Role::Actor, 8, sizes))?;
//!
//! let mut job = Simulator::new(spec, Names::default(), 7)?;
//! for transition in [T::load(actor), T::Shard(actor), T::BuildOptimizer(actor), T::backward(actor)] {
//!     job.run(transition)?;
//! }
//!
//! // A step that fails half way cannot simply be tried again.
//! job.inject(Fault::PartialCopy, 3);
//! assert!(matches!(job.run(T::Step(actor)), Err(Error::Fault { rank: 3, .. })));
//! let again = job.run(T::Step(actor)).unwrap_err();
//! assert_eq!(again.rule(), Some(Rule::UndefinedWeights));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The simulator does not take the machines' word. It keeps its own reference model of every buffer and the
//! values in it, and reports any disagreement as an [`Error::Defect`].

#![forbid(unsafe_code)]

mod audit;
mod choices;
mod error;
mod faults;
mod journals;
mod rank;
mod reference;
mod simulator;
pub mod swarm;

/// The name that the examples of release 0.1 use.
#[doc(hidden)]
pub use choices::ChoiceSource as Dice;
pub use choices::ChoiceSource;
pub use error::Error;
pub use faults::{Fault, Faults};
pub use rank::RANKS_MAX;
pub use simulator::{Counts, Simulator, Underway};
