//! One rank: a machine, and the journal of every call on it.

use shardlock_core::journal::{RECORD_BYTES_MAX, Record, Replay};
use shardlock_core::{DecodeError, Machine, Observed, PoolId, Ticket, Transition, Violation};

use crate::audit::Audit;

#[derive(Clone, Debug)]
pub(crate) struct Rank {
    pub machine: Machine,
    pub pool: PoolId,
    /// Bytes on its card that should have been freed.
    pub leaked: u128,
    pub journal: Vec<u8>,
}

impl Rank {
    pub(crate) fn leaked_in(&self, pool: PoolId) -> u128 {
        if pool == self.pool { self.leaked } else { 0 }
    }

    pub(crate) fn begin(&mut self, transition: Transition) -> Result<Ticket, Violation> {
        let ticket = self.machine.begin(transition);
        self.record(if ticket.is_ok() {
            Record::Begin(transition)
        } else {
            Record::Refused(transition)
        });
        ticket
    }

    pub(crate) fn commit(&mut self, ticket: Ticket, observed: Observed) -> Result<(), Violation> {
        self.record(Record::Commit { ticket: ticket.serial(), observed });
        self.machine.commit(ticket, observed)
    }

    pub(crate) fn cancel(&mut self, ticket: Ticket) -> Result<(), Violation> {
        self.record(Record::Cancel { ticket: ticket.serial() });
        self.machine.cancel(ticket)
    }

    pub(crate) fn fail(&mut self, ticket: Ticket) -> Result<(), Violation> {
        self.record(Record::Fail { ticket: ticket.serial() });
        self.machine.fail(ticket)
    }

    pub(crate) fn abandon(&mut self) {
        self.record(Record::Abandon);
        self.machine.abandon();
    }

    pub(crate) fn record(&mut self, record: Record) {
        self.journal
            .extend_from_slice(record.encode(&mut [0; RECORD_BYTES_MAX]).unwrap_or_default());
    }

    /// Dies `torn` bytes into writing `record`, and comes back with only the journal to go by.
    pub(crate) fn crash(&mut self, record: Record, torn: usize) -> Audit {
        let whole = self.journal.len();
        self.record(record);
        self.journal.truncate(whole + torn % (self.journal.len() - whole).max(1));

        let mut replay = Replay::new(&self.journal).map_err(|error| error.to_string())?;
        let end = replay.by_ref().find_map(Result::err);
        if end != (self.journal.len() > whole).then_some(DecodeError::Truncated { at: whole }) {
            return Err(format!("a journal that is whole up to byte {whole} ends with {end:?}"));
        }
        let recovered = replay.recover();
        self.journal.truncate(whole);
        self.abandon();
        match std::mem::replace(&mut self.machine, recovered) == self.machine {
            true => Ok(()),
            false => Err("the recovered machine is not the one that crashed".to_owned()),
        }
    }
}
