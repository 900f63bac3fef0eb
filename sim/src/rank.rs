//! One rank: a machine, and the journal of every call on it.

use shardlock_core::journal::{RECORD_BYTES_MAX, Record, Replay};
use shardlock_core::{DecodeError, Machine, PoolId, Ticket, Violation, Vote};

use crate::account::{Account, Attempt};
use crate::audit::{self, Audit};

#[derive(Clone, Debug)]
pub(crate) struct Rank {
    pub machine: Machine,
    pub pool: PoolId,
    /// Bytes on its GPU that should have been freed.
    pub leaked: u128,
    pub journal: Vec<u8>,
}

/// Encodes records. Ranks mostly write the same one in turn, so it keeps the last.
#[derive(Debug, Default)]
pub(crate) struct Pen {
    record: Option<Record>,
    bytes: Vec<u8>,
}

impl Pen {
    fn encode(&mut self, record: Record) -> &[u8] {
        if self.record != Some(record) {
            self.record = Some(record);
            record
                .encode(&mut [0; RECORD_BYTES_MAX])
                .unwrap_or_default()
                .clone_into(&mut self.bytes);
        }
        &self.bytes
    }
}

impl Rank {
    pub(crate) fn leaked_in(&self, pool: PoolId) -> u128 {
        if pool == self.pool { self.leaked } else { 0 }
    }

    /// Votes on `attempt` and asks for its ticket, which goes to `tickets`. The error is a defect.
    pub(crate) fn propose(
        &mut self,
        (account, attempt): (&Account, &Attempt),
        tickets: &mut Vec<Ticket>,
        pen: &mut Pen,
    ) -> Result<(Vote, Option<Violation>), String> {
        let harm = account.harm(attempt, self.pool, self.leaked);
        let before = harm.map(|_| Box::new(self.machine.clone()));
        match self.machine.propose(attempt.transition) {
            (vote, Ok(ticket)) => {
                self.record(Record::Begin(attempt.transition), pen);
                audit::verdict(None, harm)?;
                audit::peaks(account, self, attempt, ticket.effects())?;
                tickets.push(ticket);
                Ok((vote, None))
            }
            (vote, Err(violation)) => {
                self.record(Record::Refused(attempt.transition), pen);
                audit::verdict(Some(&violation), harm)?;
                match before.as_deref() == Some(&self.machine) {
                    true => Ok((vote, Some(violation))),
                    false => Err("its refusal changed the machine".to_owned()),
                }
            }
        }
    }

    pub(crate) fn cancel(&mut self, ticket: Ticket, pen: &mut Pen) -> Result<(), Violation> {
        self.record(Record::Cancel { ticket: ticket.serial() }, pen);
        self.machine.cancel(ticket)
    }

    pub(crate) fn fail(&mut self, ticket: Ticket, pen: &mut Pen) -> Result<(), Violation> {
        self.record(Record::Fail { ticket: ticket.serial() }, pen);
        self.machine.fail(ticket)
    }

    pub(crate) fn abandon(&mut self, pen: &mut Pen) {
        self.record(Record::Abandon, pen);
        self.machine.abandon();
    }

    pub(crate) fn record(&mut self, record: Record, pen: &mut Pen) {
        self.journal.extend_from_slice(pen.encode(record));
    }

    /// Dies `torn` bytes into writing `record`, and comes back with only the journal to go by.
    pub(crate) fn crash(&mut self, record: Record, torn: usize, pen: &mut Pen) -> Audit {
        let whole = self.journal.len();
        self.record(record, pen);
        self.journal.truncate(whole + torn % (self.journal.len() - whole).max(1));

        let mut replay = Replay::new(&self.journal).map_err(|error| error.to_string())?;
        let end = replay.by_ref().find_map(Result::err);
        if end != (self.journal.len() > whole).then_some(DecodeError::Truncated { at: whole }) {
            return Err(format!("a journal that is whole up to byte {whole} ends with {end:?}"));
        }
        let recovered = replay.recover();
        self.journal.truncate(whole);
        self.abandon(pen);
        match std::mem::replace(&mut self.machine, recovered) == self.machine {
            true => Ok(()),
            false => Err("the recovered machine is not the one that crashed".to_owned()),
        }
    }
}
