//! An append-only record of a run: a snapshot, then one checksummed record per call.
//!
//! The caller owns the storage. Write [`open`] once, while no ticket is open, and append
//! [`Record::encode`] after each call on the machine. [`Replay`] runs the records through a fresh
//! machine, so a journal is checked and not merely believed.

use heapless::Vec;
use serde::{Deserialize, Serialize};

use crate::limits::TICKETS_MAX;
use crate::wire::{self, Frames, Magic};
use crate::{BufferFull, DecodeError, Machine, Names, Observed, Ticket, Transition};
use crate::{Violation, snapshot};

const MAGIC: Magic = *b"SLKJ";

/// A buffer of this size holds any record.
pub const RECORD_BYTES_MAX: usize = 48;

/// One call on a machine. `ticket` is a [`Ticket::serial`].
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
    /// [`Machine::revise`]. The new job follows it, so write it with [`revision`].
    Revise,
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
    let record = wire::write_frame(&Record::Revise, buffer)?;
    let rest = buffer.get_mut(record..).ok_or(BufferFull)?;
    let job = wire::write_frame(&(machine.spec(), names), rest)?;
    buffer.get(..record + job).ok_or(BufferFull)
}

impl Record {
    /// Writes this record into `buffer`, and returns the part that it used.
    ///
    /// # Errors
    /// When `buffer` is too small. [`RECORD_BYTES_MAX`] never is.
    pub fn encode<'b>(&self, buffer: &'b mut [u8]) -> Result<&'b [u8], BufferFull> {
        let length = wire::write_frame(self, buffer)?;
        buffer.get(..length).ok_or(BufferFull)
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
    /// The refusal or mismatch that the call met, if any.
    pub violation: Option<Violation>,
}

/// Iterates over a journal's valid prefix, and then yields one error if anything follows it.
#[derive(Debug)]
pub struct Replay<'a> {
    frames: Option<Frames<'a>>,
    machine: Machine,
    names: Names,
    tickets: Vec<Ticket, TICKETS_MAX>,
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
                let ticket =
                    self.machine.begin(transition).map_err(|_| "the machine refuses it")?;
                self.tickets.push(ticket).map_err(|_| "too many tickets are open")?;
                (Some(transition), Ok(()))
            }
            Record::Refused(transition) => {
                (Some(transition), self.machine.check(transition).map(drop))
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
            Record::Step(_) | Record::Revise => (None, Ok(())),
            Record::Witness(transition) => (Some(transition), self.machine.witness(transition)),
        };
        Ok(Replayed { record, transition, violation: outcome.err() })
    }

    fn end(
        &mut self,
        serial: u64,
        how: impl FnOnce(&mut Machine, Ticket) -> Result<(), Violation>,
    ) -> Result<(Option<Transition>, Result<(), Violation>), &'static str> {
        let index = self.tickets.iter().position(|ticket| ticket.serial() == serial);
        let ticket = self.tickets.swap_remove(index.ok_or("its ticket is not open")?);
        Ok((Some(ticket.effects().transition()), how(&mut self.machine, ticket)))
    }
}

impl Iterator for Replay<'_> {
    type Item = Result<Replayed, DecodeError>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut frames = self.frames.take().filter(|frames| !frames.is_empty())?;
        let at = frames.at;
        let replayed = frames.read().and_then(|record| {
            let invalid = |reason| DecodeError::Invalid { at, reason };
            if record == Record::Revise {
                let (spec, names) = frames.read()?;
                self.machine.revise(spec).map_err(|_| invalid("the job cannot change so"))?;
                self.names = names;
            }
            self.apply(record).map_err(invalid)
        });
        self.frames = replayed.is_ok().then_some(frames);
        Some(replayed)
    }
}
