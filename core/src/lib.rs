//! A state machine that decides, before any byte moves, whether moving a model is safe.
//!
//! It needs no `std`, no allocator and no GPU. It knows ids and byte counts, and owns no memory:
//! it says what to do, and you do it.
//!
//! 1. Describe the job in a [`Spec`], and make a [`Machine`].
//! 2. [`begin`](Machine::begin) a [`Transition`]. You get a [`Ticket`], or a [`Violation`] of one
//!    of the [`Rule`]s, in which case nothing has changed.
//! 3. Carry out the ticket's [`Effects`].
//! 4. [`commit`](Machine::commit) the ticket with what you measured, or [`fail`](Machine::fail) it.
//!
//! ```
//! use shardlock_core::*;
//!
//! let mut spec = Spec::colocated(Pool::new(8, Bytes::gib(80)));
//! let sizes = Sizes::frozen(Size::split(Bytes::gib(70), 8));
//! let actor = spec.add(ModelSpec::new(Role::Actor, 8, sizes))?;
//! let mut machine = Machine::new(spec)?;
//!
//! let ticket = machine.begin(Transition::load(actor))?;
//! // ... read the weights into host memory ...
//! machine.commit(ticket, Observed::Nothing)?;
//!
//! // It would fit, but the actor is meant to be sharded and is not yet.
//! let refusal = machine.check(Transition::onload(actor)).unwrap_err();
//! assert_eq!(refusal.rule, Rule::UnshardedReload);
//!
//! let effects = machine.check(Transition::Shard(actor))?;
//! assert_eq!(effects.gpu_peak(PoolId(0)), Bytes::mib(8960));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Around that loop: a [`Scheduler`] chooses the moves for you, [`Names`] reads and prints
//! transitions, a [`Cursor`] walks a schedule's blocks, a [`Vote`] makes ranks agree, and the
//! [`journal`] records a run.

#![no_std]
#![forbid(unsafe_code)]
#![warn(clippy::indexing_slicing, clippy::float_arithmetic)]

mod format;
pub mod limits;
mod machine;
mod rules;
mod schedule;
mod spec;

pub use format::journal;
pub use format::wire::{BufferFull, DecodeError, FORMAT_VERSION};
pub use limits::SNAPSHOT_BYTES_MAX;
pub use machine::agreement::Vote;
pub use machine::effects::{Access, Change, Effects, Traffic};
pub use machine::history::{Tick, Version};
pub use machine::holdings::{Holder, Holding};
pub use machine::invariants::SpecError;
pub use machine::observer::ReviseError;
pub use machine::state::{CardCopy, Contents, HostCopy, PartState, Pending, Placement, State};
pub use machine::{Machine, Observed, Ticket};
pub use rules::violation::{Facts, Violation};
pub use rules::{Consequence, Rule};
pub use schedule::blocks::{Block, Cursor, Next, Op, ScheduleError, after_block};
pub use schedule::scheduler::{NoPlan, PlanOptions, Point, Scheduler};
pub use schedule::text::{Expected, GRAMMAR, ParseError};
pub use schedule::transition::{AdapterChoice, Phase, SaveMode, SyncOptions, Target, Transition};
pub use spec::bytes::Bytes;
pub use spec::division::{Divided, Division};
pub use spec::ids::{AdapterId, ModelId, Part, PartId, PartSet, PhaseId, PoolId};
pub use spec::model::{Adapter, ModelSpec, Role, Streaming};
pub use spec::names::{NameError, Named, Names};
pub use spec::pool::{Allocator, Pool};
pub use spec::sizes::{Cost, Costs, Size, Sizes};
pub use spec::{CustomPhase, Spec};
