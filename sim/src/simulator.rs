//! The ranks of a job, and the course of one transition on all of them.

use std::time::Duration;

use shardlock_core::journal::Record;
use shardlock_core::{Facts, Machine, Names, Observed, Rule, Spec, Ticket};
use shardlock_core::{Transition, Violation, Vote};

use crate::audit::Audit;
use crate::journals::Journals;
use crate::rank::{self, Rank};
use crate::reference::{Attempt, ReferenceModel, narrow};
use crate::{ChoiceSource, Error, Fault, Faults};

/// How long ranks wait for one another or for a copy, which is PyTorch's default for NCCL.
const TIMEOUT: Duration = Duration::from_secs(600);
/// What PCIe 4.0 x16 carries in practice.
const LINK_BYTES_PER_NANOSECOND: u64 = 25;

/// A job on a simulated cluster. Ranks are numbered pool after pool.
///
/// Before each transition every rank calls [`Machine::vote`], and the tally decides for all of them.
#[derive(Debug)]
pub struct Simulator {
    names: Names,
    ranks: Vec<Rank>,
    journals: Journals,
    /// One for each class of rank. They all have the same transitions open.
    references: Vec<ReferenceModel>,
    /// For each of those transitions, its number and every rank's ticket.
    tickets: Vec<(u64, Vec<Ticket>)>,
    begun: u64,
    dead: Option<u32>,
    choices: ChoiceSource<'static>,
    faults: Faults,
    injected: Vec<(Fault, u32)>,
    elapsed: Duration,
    counts: Counts,
}

/// A transition that has begun on every rank. It means nothing to another simulator.
#[derive(Debug)]
#[must_use = "its parts stay locked until `finish`"]
pub struct Underway(u64);

/// What has happened so far, restarts included. A transition counts once, whatever the ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Transitions that ran to their end.
    pub committed: u64,
    /// Transitions that were refused.
    pub refused: u64,
    faults: [u64; Fault::ALL.len()],
}

impl Counts {
    /// How often `fault` has struck.
    pub const fn strikes(&self, fault: Fault) -> u64 {
        self.faults[fault as usize]
    }
}

impl Simulator {
    /// A job with every part on meta, and no faults until [`set_faults`](Self::set_faults).
    /// `names` go into journals and messages, and may be empty.
    pub fn new(spec: Spec, names: Names, seed: u64) -> Result<Self, Error> {
        Self::with_classes(vec![spec], names, seed)
    }

    /// A job whose ranks hold different amounts, as pipeline stages do, with a `Spec` for each class
    /// of rank. Each pool's ranks are divided among the classes in order, as evenly as they go.
    pub fn with_classes(classes: Vec<Spec>, names: Names, seed: u64) -> Result<Self, Error> {
        let (ranks, journals) = rank::launch(&classes, &names)?;
        Ok(Self {
            names,
            ranks,
            journals,
            references: classes.into_iter().map(ReferenceModel::new).collect(),
            tickets: Vec::new(),
            begun: 0,
            dead: None,
            choices: ChoiceSource::seeded(seed),
            faults: Faults::NONE,
            injected: Vec::new(),
            elapsed: Duration::ZERO,
            counts: Counts::default(),
        })
    }

    /// Sets how often things go wrong from now on.
    pub fn set_faults(&mut self, faults: Faults) {
        self.faults = faults;
    }

    /// Has `fault` strike the next transition that it can, on `rank` or else the last rank.
    pub fn inject(&mut self, fault: Fault, rank: u32) {
        self.injected.push((fault, rank.min(self.ranks() - 1)));
    }

    /// Runs `transition` on every rank.
    pub fn run(&mut self, transition: Transition) -> Result<(), Error> {
        self.begin(transition).and_then(|underway| self.finish(underway))
    }

    /// Runs code that may differ by rank: `program` gives the transitions of one.
    /// It stops at the first error.
    pub fn run_each<I: IntoIterator<Item = Transition>>(
        &mut self,
        program: impl FnMut(u32) -> I,
    ) -> Result<(), Error> {
        let mut programs: Vec<_> = (0..self.ranks()).map(program).map(I::into_iter).collect();
        loop {
            let next: Vec<_> = programs.iter_mut().map(Iterator::next).collect();
            let Some(&first) = next.iter().flatten().next() else { return Ok(()) };
            if let Some(rank) = next.iter().position(Option::is_none) {
                self.elapsed += TIMEOUT;
                return Err(Error::Absent { rank: rank as u32 });
            }
            let underway = self.agree(|rank| next[rank].unwrap_or(first))?;
            self.finish(underway)?;
        }
    }

    /// Begins `transition` on every rank. Others may begin and finish before it does.
    pub fn begin(&mut self, transition: Transition) -> Result<Underway, Error> {
        self.agree(|_| transition)
    }

    /// Carries out a transition, unless a fault strikes it.
    pub fn finish(&mut self, Underway(number): Underway) -> Result<(), Error> {
        let index = self.tickets.iter().position(|(open, _)| *open == number);
        let index = index.ok_or(Error::NotUnderway)?;
        let (_, tickets) = self.tickets.remove(index);
        let transition = self.references[0].open[index].transition;
        let struck = self.draw_fault(index);
        let outcome = self.end(index, tickets, struck).and_then(|outcome| {
            // Every rank reports its GPU to its machine. They take turns at the full audit.
            self.ranks[number as usize % self.ranks.len()].audit(&self.references)?;
            Ok(outcome)
        });
        outcome.map_err(|what| self.defect(transition, &what))?
    }

    /// Starts every rank again with empty memory and a new journal, as a cluster's scheduler does.
    /// Nothing of the old run is remembered, so a loop that then forgets to `resume` is not refused.
    pub fn restart(&mut self) -> Result<(), Error> {
        let classes: Vec<Spec> = self.references.iter().map(|it| it.spec.clone()).collect();
        (self.ranks, self.journals) = rank::launch(&classes, &self.names)?;
        self.references = classes.into_iter().map(ReferenceModel::new).collect();
        self.tickets.clear();
        self.dead = None;
        Ok(())
    }

    /// Marks the start of a training step in the journal of every rank that is alive.
    pub fn mark_step(&mut self, step: u64) {
        for (_, rank) in (0..).zip(&mut self.ranks).filter(|(it, _)| Some(*it) != self.dead) {
            rank.record(Record::Step(step), &mut self.journals);
        }
    }

    /// The machine of rank 0. Those of other ranks differ from it only by their class and their leaks.
    pub fn machine(&self) -> &Machine {
        &self.ranks[0].machine
    }

    /// The machine of `rank`.
    pub fn machine_of(&self, rank: u32) -> Option<&Machine> {
        self.ranks.get(rank as usize).map(|rank| &rank.machine)
    }

    /// The journal of `rank`, as `shardlock replay` reads it.
    pub fn journal(&self, rank: u32) -> Option<&[u8]> {
        self.ranks.get(rank as usize).map(|rank| self.journals.bytes(rank.journal))
    }

    /// The names of the job.
    pub fn names(&self) -> &Names {
        &self.names
    }

    /// The number of ranks in all pools.
    pub fn ranks(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// Simulated time spent on the host link and on waiting for slow ranks and timeouts.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// What has happened so far.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Every rank proposes a transition, and all begin theirs if the vote passes.
    fn agree(&mut self, proposal: impl Fn(usize) -> Transition) -> Result<Underway, Error> {
        if let Some(rank) = self.dead {
            self.elapsed += TIMEOUT;
            return Err(Error::Fault { rank, fault: Fault::DeadRank });
        }
        let mut attempts: Vec<Attempt> =
            self.references.iter().map(|reference| reference.attempt(proposal(0))).collect();
        let mut tickets = Vec::with_capacity(self.ranks.len());
        let mut votes = Vec::with_capacity(self.ranks.len());
        let mut refusals = Vec::new();
        let mut is_unanimous = true;
        for (index, rank) in self.ranks.iter_mut().enumerate() {
            let (reference, attempt) = (&self.references[rank.class], &mut attempts[rank.class]);
            if proposal(index) != attempt.transition {
                *attempt = reference.attempt(proposal(index));
                is_unanimous = false;
            }
            let vote = rank.machine.vote(attempt.transition);
            votes.push(vote.to_bytes());
            // It begins whatever the tally will be, so that its journal shows what it asked for.
            match rank.begin(vote, (reference, attempt), &mut tickets, &mut self.journals) {
                Ok(None) => {}
                Ok(Some(violation)) => refusals.push((index as u32, violation)),
                Err(what) => return Err(self.defect(proposal(index), &what)),
            }
        }
        let tally = Vote::tally(votes.into_iter().map(Vote::from_bytes));
        let (rank, violation) = match (refusals.first(), tally) {
            (None, Ok(())) if is_unanimous => {
                self.begun += 1;
                self.tickets.push((self.begun, tickets));
                for (reference, attempt) in self.references.iter_mut().zip(attempts) {
                    reference.begin(attempt);
                }
                return Ok(Underway(self.begun));
            }
            (_, Ok(())) => return Err(self.defect(proposal(0), "the vote lets ranks deadlock")),
            (Some(&refusal), Err(_)) => refusal,
            (None, Err(split @ Violation { facts: Facts::Rank { rank, .. }, .. }))
                if !is_unanimous =>
            {
                (rank, split)
            }
            (None, Err(_)) => {
                return Err(self.defect(proposal(0), "the vote splits ranks that agree"));
            }
        };
        let has_ticket =
            |(index, _): &(u32, _)| refusals.binary_search_by_key(index, |r| r.0).is_err();
        let mut holders = (0..).zip(&mut self.ranks).filter(has_ticket).zip(tickets);
        let cancelled =
            holders.try_for_each(|((_, rank), ticket)| rank.cancel(ticket, &mut self.journals));
        cancelled.map_err(|error| self.defect(proposal(0), &error.to_string()))?;
        self.counts.refused += 1;
        Err(Error::Refused { rank, violation })
    }

    fn draw_fault(&mut self, index: usize) -> Option<(Fault, u32)> {
        let can_strike = |fault| self.references.iter().any(|it| is_open_to(fault, it, index));
        let struck = match self.injected.iter().position(|&(fault, _)| can_strike(fault)) {
            Some(injected) => self.injected.remove(injected),
            None => {
                let mut faults = Fault::ALL.iter().copied();
                let fault =
                    faults.find(|&f| self.faults.strikes(f, &mut self.choices) && can_strike(f))?;
                (fault, self.choices.below(self.ranks.len() as u64) as u32)
            }
        };
        self.counts.faults[struck.0 as usize] += 1;
        Some(struck)
    }

    /// Ends the attempt at `index`. The outer error is a defect.
    fn end(
        &mut self,
        index: usize,
        tickets: Vec<Ticket>,
        struck: Option<(Fault, u32)>,
    ) -> Result<Result<(), Error>, String> {
        let Some((fault, rank)) = struck else { return self.commit(index, tickets, None) };
        let delay = match fault {
            Fault::SlowRank => Duration::from_secs(self.choices.below(2 * TIMEOUT.as_secs())),
            Fault::DeadRank | Fault::LateCopy | Fault::LostCopy => TIMEOUT,
            _ => Duration::ZERO,
        };
        self.elapsed += delay.min(TIMEOUT);
        match fault {
            Fault::Leak => return self.commit(index, tickets, Some(rank)),
            Fault::SlowRank if delay < TIMEOUT => return self.commit(index, tickets, None),
            Fault::SlowRank | Fault::FailedAllocation | Fault::LateCopy => {
                for reference in &mut self.references {
                    reference.cancel(index);
                }
                self.hand_back(tickets, Rank::cancel)?;
            }
            Fault::PartialCopy | Fault::LostCopy => {
                for reference in &mut self.references {
                    reference.fail(index);
                }
                self.hand_back(tickets, Rank::fail)?;
            }
            Fault::Crash => {
                let record = Record::Fail { ticket: tickets[rank as usize].serial() };
                let torn = self.choices.below(64) as usize;
                self.ranks[rank as usize].crash(record, torn, &mut self.journals)?;
                self.abandon_without(rank);
            }
            Fault::DeadRank => {
                self.dead = Some(rank);
                // Its journal ends here, with the tickets open.
                self.ranks[rank as usize].machine.abandon();
                self.abandon_without(rank);
            }
        }
        Ok(Err(Error::Fault { rank, fault }))
    }

    fn commit(
        &mut self,
        index: usize,
        tickets: Vec<Ticket>,
        leaking: Option<u32>,
    ) -> Result<Result<(), Error>, String> {
        let finish = |reference: &mut ReferenceModel| {
            let before = reference.lasting.map(|held| held.allocated());
            reference.finish(index);
            before
        };
        let allocated: Vec<_> = self.references.iter_mut().map(finish).collect();
        self.counts.committed += 1;

        let mut outcome = Ok(());
        // All wait for the class that moves most.
        let mut moved = 0;
        let mut class = None;
        for ((number, rank), ticket) in (0..).zip(&mut self.ranks).zip(tickets) {
            if class.replace(rank.class) != Some(rank.class) {
                moved = moved.max(ticket.effects().traffic().total().0);
            }
            let pool = rank.pool;
            let before = allocated[rank.class][pool.index()] + rank.leaked;
            let after = self.references[rank.class].lasting[pool.index()].allocated() + rank.leaked;
            let leak = if leaking == Some(number) { before.saturating_sub(after) } else { 0 };
            rank.leaked += leak;
            let before = narrow(before);
            let after = narrow(after + leak);
            let observed = Observed::Card { pool, before, after };
            rank.record(Record::Commit { ticket: ticket.serial(), observed }, &mut self.journals);
            match rank.machine.commit(ticket, observed) {
                Ok(()) if leak == 0 => {}
                Err(violation) if leak > 0 && violation.rule == Rule::LedgerMismatch => {
                    outcome = Err(Error::Refused { rank: number, violation });
                }
                other => return Err(format!("{leak} bytes leaked, and its commit gave {other:?}")),
            }
        }
        self.elapsed += Duration::from_nanos(moved / LINK_BYTES_PER_NANOSECOND);
        Ok(outcome)
    }

    fn hand_back(
        &mut self,
        tickets: Vec<Ticket>,
        how: fn(&mut Rank, Ticket, &mut Journals) -> Result<(), Violation>,
    ) -> Audit {
        let mut ranks = self.ranks.iter_mut().zip(tickets);
        ranks
            .try_for_each(|(rank, ticket)| how(rank, ticket, &mut self.journals))
            .map_err(|error| error.to_string())
    }

    /// The ranks that `gone` has left waiting give up on all that is under way.
    fn abandon_without(&mut self, gone: u32) {
        (0..)
            .zip(&mut self.ranks)
            .filter(|(rank, _)| *rank != gone)
            .for_each(|(_, r)| r.abandon(&mut self.journals));
        self.tickets.clear();
        for reference in &mut self.references {
            for index in (0..reference.open.len()).rev() {
                reference.fail(index);
            }
        }
    }

    fn defect(&self, transition: Transition, what: &str) -> Error {
        Error::Defect(format!("at `{}`, {what}", self.names.show(&transition)))
    }
}

/// Whether `fault` can strike the open transition at `index`.
fn is_open_to(fault: Fault, reference: &ReferenceModel, index: usize) -> bool {
    let attempt = &reference.open[index];
    let waits = matches!(attempt.transition, Transition::Wait(_));
    match fault {
        Fault::SlowRank | Fault::DeadRank | Fault::Crash => true,
        Fault::FailedAllocation => attempt.allocates(),
        Fault::LateCopy | Fault::LostCopy => waits && attempt.has_parts(),
        Fault::PartialCopy => attempt.has_parts(),
        Fault::Leak => reference.frees_gpu(attempt),
    }
}
