//! One rank: a machine, and the journal of every call on it.

use shardlock_core::journal::{RECORD_BYTES_MAX, Record, Replay};
use shardlock_core::{DecodeError, Machine, PoolId, Ticket, Violation, Vote};

use crate::audit::{self, Audit};
use crate::reference::{Attempt, ReferenceModel};

/// The most ranks in a simulated job.
pub const RANKS_MAX: u32 = 1 << 16;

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
pub(crate) struct RecordEncoder {
    record: Option<Record>,
    bytes: Vec<u8>,
}

impl RecordEncoder {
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
    fn leaked_in(&self, pool: PoolId) -> u128 {
        if pool == self.pool { self.leaked } else { 0 }
    }

    /// Compares its machine's state with the reference model's.
    pub(crate) fn audit(&self, reference: &ReferenceModel) -> Audit {
        audit::state(reference, &self.machine, |pool| self.leaked_in(pool))
    }

    /// Votes on `attempt` and asks for its ticket, which goes to `tickets`. The error is a defect.
    pub(crate) fn propose(
        &mut self,
        (reference, attempt): (&ReferenceModel, &Attempt),
        tickets: &mut Vec<Ticket>,
        encoder: &mut RecordEncoder,
    ) -> Result<(Vote, Option<Violation>), String> {
        let harm = reference.harm(attempt, self.pool, self.leaked);
        let before = harm.map(|_| Box::new(self.machine.clone()));
        match self.machine.propose(attempt.transition) {
            (vote, Ok(ticket)) => {
                self.record(Record::Begin(attempt.transition), encoder);
                audit::verdict(None, harm)?;
                audit::peaks(reference, attempt, ticket.effects(), |pool| self.leaked_in(pool))?;
                tickets.push(ticket);
                Ok((vote, None))
            }
            (vote, Err(violation)) => {
                self.record(Record::Refused(attempt.transition), encoder);
                audit::verdict(Some(&violation), harm)?;
                if before.as_deref() == Some(&self.machine) {
                    Ok((vote, Some(violation)))
                } else {
                    Err("its refusal changed the machine".to_owned())
                }
            }
        }
    }

    pub(crate) fn cancel(
        &mut self,
        ticket: Ticket,
        encoder: &mut RecordEncoder,
    ) -> Result<(), Violation> {
        self.record(Record::Cancel { ticket: ticket.serial() }, encoder);
        self.machine.cancel(ticket)
    }

    pub(crate) fn fail(
        &mut self,
        ticket: Ticket,
        encoder: &mut RecordEncoder,
    ) -> Result<(), Violation> {
        self.record(Record::Fail { ticket: ticket.serial() }, encoder);
        self.machine.fail(ticket)
    }

    pub(crate) fn abandon(&mut self, encoder: &mut RecordEncoder) {
        self.record(Record::Abandon, encoder);
        self.machine.abandon();
    }

    pub(crate) fn record(&mut self, record: Record, encoder: &mut RecordEncoder) {
        self.journal.extend_from_slice(encoder.encode(record));
    }

    /// Dies `torn` bytes into writing `record`, and comes back with only the journal to go by.
    pub(crate) fn crash(
        &mut self,
        record: Record,
        torn: usize,
        encoder: &mut RecordEncoder,
    ) -> Audit {
        let whole = self.journal.len();
        self.record(record, encoder);
        self.journal.truncate(whole + torn % (self.journal.len() - whole).max(1));

        let mut replay = Replay::new(&self.journal).map_err(|error| error.to_string())?;
        let end = replay.by_ref().find_map(Result::err);
        if end != (self.journal.len() > whole).then_some(DecodeError::Truncated { at: whole }) {
            return Err(format!("a journal that is whole up to byte {whole} ends with {end:?}"));
        }
        let recovered = replay.recover();
        self.journal.truncate(whole);
        self.abandon(encoder);
        if std::mem::replace(&mut self.machine, recovered) == self.machine {
            Ok(())
        } else {
            Err("the recovered machine is not the one that crashed".to_owned())
        }
    }
}
