//! One rank: a machine, and the journal of every call on it.

use shardlock_core::journal::{self, RECORD_BYTES_MAX, Record, Replay};
use shardlock_core::{DecodeError, Machine, Names, PoolId, SNAPSHOT_BYTES_MAX, Spec};
use shardlock_core::{Ticket, Violation, Vote};

use crate::Error;
use crate::audit::{self, Audit};
use crate::journals::{Journal, Journals};
use crate::reference::{Attempt, ReferenceModel};

/// The most ranks in a simulated job.
pub const RANKS_MAX: u32 = 1 << 16;

#[derive(Clone, Debug)]
pub(crate) struct Rank {
    pub machine: Machine,
    pub pool: PoolId,
    pub class: usize,
    /// Bytes on its GPU that should have been freed.
    pub leaked: u128,
    pub journal: Journal,
}

/// Every rank of a job at its start, pool after pool.
pub(crate) fn launch(classes: &[Spec], names: &Names) -> Result<(Vec<Rank>, Journals), Error> {
    let first = classes.first().ok_or(Error::Classes)?;
    let mut journals = Journals::default();
    let mut starts = Vec::new();
    let mut buffer = [0; SNAPSHOT_BYTES_MAX];
    for spec in classes {
        let machine = Machine::new(spec.clone())?;
        let opening = journal::open(&machine, names, &mut buffer);
        let opening = opening.map_err(|error| Error::Defect(error.to_string()))?;
        starts.push((machine, journals.add(opening.to_vec())));
    }
    let counts = |spec: &Spec| spec.pools.iter().map(|pool| pool.ranks.into()).collect();
    let in_pools: Vec<u64> = counts(first);
    if !(1..=u64::from(RANKS_MAX)).contains(&in_pools.iter().sum()) {
        return Err(Error::Ranks);
    }
    let class_count = classes.len() as u64;
    // A class with no rank would never be checked.
    if in_pools.iter().all(|&ranks| ranks < class_count)
        || classes.iter().any(|spec| counts(spec) != in_pools)
    {
        return Err(Error::Classes);
    }
    let mut ranks = Vec::new();
    for ((pool, _), &count) in first.each_pool().zip(&in_pools) {
        for index in 0..count {
            let class = (index * class_count / count) as usize;
            let (machine, journal) = starts[class].clone();
            ranks.push(Rank { machine, pool, class, leaked: 0, journal });
        }
    }
    Ok((ranks, journals))
}

impl Rank {
    fn leaked_in(&self, pool: PoolId) -> u128 {
        if pool == self.pool { self.leaked } else { 0 }
    }

    /// Compares its machine's state with the reference model of its class.
    pub(crate) fn audit(&self, references: &[ReferenceModel]) -> Audit {
        audit::state(&references[self.class], &self.machine, |pool| self.leaked_in(pool))
    }

    /// Asks for the ticket of `attempt`, which goes to `tickets`. It has cast `vote` on that.
    /// The error is a defect.
    pub(crate) fn begin(
        &mut self,
        vote: Vote,
        (reference, attempt): (&ReferenceModel, &Attempt),
        tickets: &mut Vec<Ticket>,
        journals: &mut Journals,
    ) -> Result<Option<Violation>, String> {
        let harm = reference.harm(attempt, self.pool, self.leaked);
        let before = harm.map(|_| Box::new(self.machine.clone()));
        match self.machine.begin(attempt.transition) {
            Ok(ticket) => {
                self.record(Record::Begin(attempt.transition), journals);
                audit::verdict(None, harm)?;
                audit::vote(vote, None)?;
                audit::peaks(reference, attempt, ticket.effects(), |pool| self.leaked_in(pool))?;
                tickets.push(ticket);
                Ok(None)
            }
            Err(violation) => {
                self.record(Record::Refused(attempt.transition), journals);
                audit::verdict(Some(&violation), harm)?;
                audit::vote(vote, Some(violation.rule))?;
                if before.as_deref() == Some(&self.machine) {
                    Ok(Some(violation))
                } else {
                    Err("its refusal changed the machine".to_owned())
                }
            }
        }
    }

    pub(crate) fn cancel(
        &mut self,
        ticket: Ticket,
        journals: &mut Journals,
    ) -> Result<(), Violation> {
        self.record(Record::Cancel { ticket: ticket.serial() }, journals);
        self.machine.cancel(ticket)
    }

    pub(crate) fn fail(
        &mut self,
        ticket: Ticket,
        journals: &mut Journals,
    ) -> Result<(), Violation> {
        self.record(Record::Fail { ticket: ticket.serial() }, journals);
        self.machine.fail(ticket)
    }

    pub(crate) fn abandon(&mut self, journals: &mut Journals) {
        self.record(Record::Abandon, journals);
        self.machine.abandon();
    }

    pub(crate) fn record(&mut self, record: Record, journals: &mut Journals) {
        journals.append(&mut self.journal, record);
    }

    /// Dies `torn` bytes into writing `record`, and comes back with only the journal to go by.
    pub(crate) fn crash(&mut self, record: Record, torn: usize, journals: &mut Journals) -> Audit {
        let mut left = journals.bytes(self.journal).to_vec();
        let whole = left.len();
        left.extend_from_slice(record.encode(&mut [0; RECORD_BYTES_MAX]).unwrap_or_default());
        left.truncate(whole + torn % (left.len() - whole).max(1));

        let mut replay = Replay::new(&left).map_err(|error| error.to_string())?;
        let end = replay.by_ref().find_map(Result::err);
        if end != (left.len() > whole).then_some(DecodeError::Truncated { at: whole }) {
            return Err(format!("a journal that is whole up to byte {whole} ends with {end:?}"));
        }
        let recovered = replay.recover();
        self.abandon(journals);
        if std::mem::replace(&mut self.machine, recovered) == self.machine {
            Ok(())
        } else {
            Err("the recovered machine is not the one that crashed".to_owned())
        }
    }
}
