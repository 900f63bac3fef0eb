//! An append-only record of a run: a snapshot, then one checksummed record per call.
//!
//! The caller owns the storage. Write [`open`] once, while no ticket is open, and append
//! [`Record::encode`] after each call on the machine. [`Replay`] runs the records through a fresh
//! machine, so a journal is checked and not merely believed.
//!
//! A journal says what happened, and the rules of the release that reads it judge that. After a
//! [recovery](Replay::recover) open a new one, since the old one may be of an earlier version.

use heapless::Vec;
use serde::{Deserialize, Serialize};

use crate::format::snapshot;
use crate::format::tail::{self, Tail};
use crate::format::wire::{self, Frames, Magic};
use crate::limits::TICKETS_MAX;
use crate::{BufferFull, DecodeError, Machine, Names, Observed, Ticket, Transition};
use crate::{Bytes, ModelId, State, Violation};

const MAGIC: Magic = *b"SLKJ";

/// A buffer of this size holds any record.
pub const RECORD_BYTES_MAX: usize = 48;

/// One call on a machine, or a note between two. `ticket` is a [`Ticket::serial`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)] // Fields are described with their variant.
pub enum Record {
    /// [`Machine::begin`] handed out a ticket.
    Begin(Transition),
    /// [`Machine::begin`] refused.
    Refused(Transition),
    /// [`Machine::commit`].
    Commit { ticket: u64, observed: Observed },
    /// [`Machine::cancel`].
    Cancel { ticket: u64 },
    /// [`Machine::fail`].
    Fail { ticket: u64 },
    /// [`Machine::abandon`].
    Abandon,
    /// The training step with this number begins.
    Step(u64),
    /// [`Machine::witness`].
    Witness(Transition),
    /// [`Machine::revise`]. The new job is stored with it, so only [`revision`] writes one.
    #[non_exhaustive]
    Revise,
    /// Something that the host saw of the run. No machine acts on it.
    Note(Note),
    /// [`Machine::forget`].
    Forget(ModelId),
}

/// What a host saw of a run, for whoever reads its journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)] // Fields are described with their variant.
pub enum Note {
    /// The host only watches a trainer, whose ranks may each move things in an order of their own.
    /// They have to agree on nothing but their [`Collective`](Self::Collective)s.
    Observer,
    /// The rank is about to enter the collectives of this transition.
    Collective(Transition),
    /// The latest call took this long.
    Took { microseconds: u64 },
    /// The peaks of the latest call: of live tensors, of what their allocator had reserved, and of
    /// the whole GPU.
    Peaks { allocated: Bytes, reserved: Bytes, used: Bytes },
    /// How much memory the GPU has.
    GpuSize(Bytes),
    /// An allocation failed, in this transition if the host knows which.
    OutOfMemory(Option<Transition>),
}

/// Writes the opening of a journal into `buffer`, and returns the part that it used.
///
/// # Errors
/// When `buffer` is too small. [`SNAPSHOT_BYTES_MAX`](crate::SNAPSHOT_BYTES_MAX) never is.
pub fn open<'b>(
    machine: &Machine,
    names: &Names,
    buffer: &'b mut [u8],
) -> Result<&'b [u8], BufferFull> {
    snapshot::write(MAGIC, machine, names, buffer)
}

/// Writes a [`Record::Revise`] with the job as it now is, and returns the part of `buffer` that it
/// used.
///
/// # Errors
/// When `buffer` is too small. [`SNAPSHOT_BYTES_MAX`](crate::SNAPSHOT_BYTES_MAX) never is.
pub fn revision<'b>(
    machine: &Machine,
    names: &Names,
    buffer: &'b mut [u8],
) -> Result<&'b [u8], BufferFull> {
    let tail = Tail { spec: machine.spec(), state: None };
    wire::write_frame(&(Record::Revise, machine.spec(), names, tail), buffer)
}

impl Record {
    /// Writes this record into `buffer`, and returns the part that it used.
    ///
    /// # Errors
    /// When `buffer` is too small. [`RECORD_BYTES_MAX`] never is.
    pub fn encode<'b>(&self, buffer: &'b mut [u8]) -> Result<&'b [u8], BufferFull> {
        wire::write_frame(self, buffer)
    }
}

/// A record, and what the machine made of it this time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replayed {
    /// The record.
    pub record: Record,
    /// The transition that it is about, if any.
    pub transition: Option<Transition>,
    /// The rule that the transition breaks, or else the mismatch that its commit met.
    ///
    /// A transition that was begun under an earlier release may break a rule of this one. It counts
    /// as with [`Machine::witness`], and both records of its ticket have the violation.
    pub violation: Option<Violation>,
}

/// Iterates over a journal's valid prefix, and then yields one error if anything follows it.
#[derive(Debug)]
pub struct Replay<'a> {
    frames: Option<Frames<'a>>,
    machine: Machine,
    names: Names,
    /// Each open ticket, with the rule that it breaks.
    tickets: Vec<(Ticket, Option<Violation>), TICKETS_MAX>,
}

impl<'a> Replay<'a> {
    /// Reads the opening of a journal.
    ///
    /// # Errors
    /// As [`Machine::restore`].
    pub fn new(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let mut frames = Frames::open(MAGIC, "journal", bytes)?;
        let (machine, names) = snapshot::read(&mut frames)?;
        Ok(Self { frames: Some(frames), machine, names, tickets: Vec::new() })
    }

    /// The machine after the records so far.
    pub const fn machine(&self) -> &Machine {
        &self.machine
    }

    /// The names after the records so far.
    pub const fn names(&self) -> &Names {
        &self.names
    }

    /// The machine to carry on with after a crash: tickets that never ended are abandoned.
    pub fn recover(mut self) -> Machine {
        self.by_ref().for_each(drop);
        self.machine.abandon();
        self.machine
    }

    fn apply(&mut self, record: Record) -> Result<Replayed, &'static str> {
        let (transition, outcome) = match record {
            Record::Begin(transition) => {
                let (ticket, breach) = match self.machine.begin(transition) {
                    Ok(ticket) => (Some(ticket), None),
                    Err(breach) => (self.machine.force(transition), Some(breach)),
                };
                let ticket = ticket.ok_or("no machine could have begun it")?;
                self.tickets.push((ticket, breach)).map_err(|_| "too many tickets are open")?;
                (Some(transition), breach.map_or(Ok(()), Err))
            }
            Record::Refused(transition) => {
                // `check` would miss a refusal for too many tickets.
                (Some(transition), self.machine.clone().begin(transition).map(drop))
            }
            Record::Commit { ticket, observed } => {
                self.end(ticket, |machine, ticket| machine.commit(ticket, observed))?
            }
            Record::Cancel { ticket } => self.end(ticket, Machine::cancel)?,
            Record::Fail { ticket } => self.end(ticket, Machine::fail)?,
            Record::Abandon => {
                self.tickets.clear();
                self.machine.abandon();
                (None, Ok(()))
            }
            Record::Forget(model) => {
                self.machine.forget(model).map_err(|_| "a ticket is open")?;
                (None, Ok(()))
            }
            Record::Step(_) | Record::Revise | Record::Note(_) => (None, Ok(())),
            Record::Witness(transition) => (Some(transition), self.machine.witness(transition)),
        };
        Ok(Replayed { record, transition, violation: outcome.err() })
    }

    fn end(
        &mut self,
        serial: u64,
        how: impl FnOnce(&mut Machine, Ticket) -> Result<(), Violation>,
    ) -> Result<(Option<Transition>, Result<(), Violation>), &'static str> {
        let index = self.tickets.iter().position(|(ticket, _)| ticket.serial() == serial);
        let (ticket, breach) = self.tickets.swap_remove(index.ok_or("its ticket is not open")?);
        let transition = ticket.effects().transition();
        let ended = how(&mut self.machine, ticket);
        Ok((Some(transition), breach.map_or(ended, Err)))
    }
}

impl Iterator for Replay<'_> {
    type Item = Result<Replayed, DecodeError>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut frames = self.frames.take().filter(|frames| !frames.is_empty())?;
        let at = frames.at;
        let mut revised = None;
        let record = frames.read(|payload| {
            let record = payload.take()?;
            if record == Record::Revise {
                let (mut spec, names) = payload.take()?;
                tail::read(payload, &mut spec, &mut State::default())?;
                revised = Some((spec, names));
            }
            Some(record)
        });
        let replayed = record.and_then(|record| {
            let invalid = |reason| DecodeError::Invalid { at, reason };
            if let Some((spec, names)) = revised {
                self.machine.revise(spec).map_err(|_| invalid("the job cannot change so"))?;
                self.names = names;
            }
            self.apply(record).map_err(invalid)
        });
        self.frames = replayed.is_ok().then_some(frames);
        Some(replayed)
    }
}
