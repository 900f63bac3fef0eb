//! The interlock: checks a transition, hands out a ticket, and records how it ended.

pub(crate) mod agreement;
pub(crate) mod effects;
pub(crate) mod history;
pub(crate) mod holdings;
pub(crate) mod invariants;
pub(crate) mod ledger;
pub(crate) mod lifecycle;
pub(crate) mod observer;
mod packed;
pub(crate) mod progress;
mod settle;
pub(crate) mod state;
mod traffic;

use heapless::Vec;
use serde::{Deserialize, Serialize};

use crate::limits::TICKETS_MAX;
use crate::machine::history::History;
use crate::machine::ledger::{Demand, Ledger};
use crate::rules::{self, Proposal};
use crate::{Bytes, Effects, ModelId, PartId, PartSet, PartState, PoolId};
use crate::{Spec, SpecError, State, Transition, Violation};

/// One rank's view of a job. See the [crate documentation](crate) for the calling order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    pub(crate) spec: Spec,
    pub(crate) state: State,
    pub(crate) history: History,
    pub(crate) ledger: Ledger,
    open: Vec<OpenTicket, TICKETS_MAX>,
}

// Small enough for a stack frame or a static.
#[cfg(not(feature = "large-capacities"))]
const _: () = assert!(size_of::<Machine>() <= 9 << 10);

/// Permission to carry out one transition. Its parts stay locked until it is handed back.
#[derive(Debug, PartialEq, Eq)] // Not `Clone`: it is used once.
#[must_use = "carry out the effects, then pass the ticket to `commit`, `cancel` or `fail`"]
pub struct Ticket {
    serial: u64,
    effects: Effects,
}

impl Ticket {
    /// What the holder must do.
    pub const fn effects(&self) -> &Effects {
        &self.effects
    }

    /// The number that stands for this ticket in a journal.
    pub const fn serial(&self) -> u64 {
        self.serial
    }
}

/// What a backend measured while it carried out a transition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Observed {
    /// Nothing: the ledger is taken at its word.
    Nothing,
    /// Live bytes on this rank's GPU, without process floors or cached blocks. Only the
    /// difference matters, and it must be this transition's alone.
    Card {
        /// The pool that this rank is in.
        pool: PoolId,
        /// Before the transition.
        before: Bytes,
        /// After it.
        after: Bytes,
    },
}

/// What the machine keeps of a ticket, which is enough to close it if the ticket is lost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct OpenTicket {
    pub(crate) transition: Transition,
    /// What it adds to the digest that ranks compare.
    term: u64,
    pub(crate) locked: PartSet,
    pub(crate) written: PartSet,
    /// The fingerprint of its serial and of what it was promised. The ticket has the figures.
    fingerprint: u64,
}

impl Machine {
    /// A machine with every part on meta.
    ///
    /// # Errors
    /// When `spec` contradicts itself.
    pub fn new(spec: Spec) -> Result<Self, SpecError> {
        spec.validate()?;
        let state = State::new(&spec);
        Ok(Self::from_parts(spec, state, History::default()))
    }

    pub(crate) fn from_parts(spec: Spec, state: State, history: History) -> Self {
        let ledger = Ledger::of(&spec, &state);
        Self { spec, state, history, ledger, open: Vec::new() }
    }

    /// The same machine with no limit on any memory, for counting what a job would take.
    #[must_use]
    pub fn unbounded(&self) -> Self {
        self.without_gpu_limits().without_host_limit()
    }

    /// The same machine with no limit on the memory of a node.
    #[must_use]
    pub fn without_host_limit(&self) -> Self {
        let mut machine = self.clone();
        machine.spec.host_capacity = None;
        machine
    }

    /// The same machine with no limit on any GPU, or on an engine's share of one.
    #[must_use]
    pub fn without_gpu_limits(&self) -> Self {
        let mut machine = self.clone();
        for pool in &mut machine.spec.pools {
            pool.capacity = None;
        }
        for model in &mut machine.spec.models {
            model.share = None;
        }
        machine
    }

    /// The job.
    pub const fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Where everything is.
    pub const fn state(&self) -> &State {
        &self.state
    }

    /// The state of one part.
    pub fn part(&self, id: PartId) -> PartState {
        self.state.part(id)
    }

    /// Whether `engine` has been started.
    pub fn has_started(&self, engine: ModelId) -> bool {
        self.state.models.get(engine.index()).is_some_and(|engine| engine.started)
    }

    /// Whether the process that `model` runs in is paused.
    pub fn is_paused(&self, model: ModelId) -> bool {
        self.state.models.get(self.spec.process(model).index()).is_some_and(|owner| owner.paused)
    }

    /// Whether the weights of `model` have an adapter added in.
    pub fn is_merged(&self, model: ModelId) -> bool {
        self.state.models.get(model.index()).is_some_and(|model| model.merged)
    }

    /// What `transition` would do.
    ///
    /// # Errors
    /// The first [`Rule`](crate::Rule) that it would break.
    pub fn check(&self, transition: Transition) -> Result<Effects, Violation> {
        let mut effects = Effects::empty(transition, &self.spec);
        self.judge(&mut effects)?;
        Ok(effects)
    }

    /// Effects are large, so this and `admit` work on them in place.
    fn judge(&self, effects: &mut Effects) -> Result<(), Violation> {
        self.work_out(effects)?;
        rules::first_broken(&Proposal::new(self, effects)).map_or(Ok(()), Err)
    }

    /// The parts under open tickets.
    pub(crate) fn locked(&self) -> PartSet {
        self.open.iter().fold(PartSet::EMPTY, |all, open| all | open.locked)
    }

    /// Fills in what a transition would do, whether or not it is safe.
    pub(crate) fn work_out(&self, effects: &mut Effects) -> Result<(), Violation> {
        lifecycle::list_changes(&self.spec, &self.state, effects.transition, &mut effects.changes)
            .map_err(rules::illegal_transition::meaningless)?;
        self.ledger.price(&self.spec, &self.state, effects);
        Ok(())
    }

    /// Checks `transition`, charges its peak and locks its parts.
    ///
    /// # Errors
    /// As [`check`](Self::check), or when [`TICKETS_MAX`] are open. Nothing has changed then.
    pub fn begin(&mut self, transition: Transition) -> Result<Ticket, Violation> {
        let mut ticket = self.next_ticket(transition);
        self.judge(&mut ticket.effects)?;
        self.admit(&ticket)?;
        Ok(ticket)
    }

    /// What `begin` needs besides the rules.
    pub(crate) fn has_ticket_to_spare(&self) -> Result<(), Violation> {
        if self.open.is_full() { Err(rules::illegal_transition::TOO_MANY_TICKETS) } else { Ok(()) }
    }

    pub(crate) fn is_at_rest(&self) -> bool {
        self.open.is_empty()
    }

    /// [`begin`](Self::begin), whatever the rules say, if its parts are free and a state can express
    /// its result.
    pub(crate) fn force(&mut self, transition: Transition) -> Option<Ticket> {
        let mut ticket = self.next_ticket(transition);
        self.work_out(&mut ticket.effects).ok()?;
        if ticket.effects.changes.iter().any(|change| self.locked().contains(change.part)) {
            return None;
        }
        let mut after = self.clone();
        after.admit(&ticket).ok()?;
        after
            .commit(Ticket { effects: ticket.effects.clone(), ..ticket }, Observed::Nothing)
            .ok()?;
        (after.state.fault(&after.spec).is_none() && self.admit(&ticket).is_ok()).then_some(ticket)
    }

    fn next_ticket(&self, transition: Transition) -> Ticket {
        Ticket { serial: self.history.tickets, effects: Effects::empty(transition, &self.spec) }
    }

    fn admit(&mut self, &Ticket { serial, ref effects }: &Ticket) -> Result<(), Violation> {
        let transition = effects.transition;
        let changes = effects.changes.iter();
        let open = OpenTicket {
            transition,
            term: self.term(transition),
            locked: changes.clone().map(|change| change.part).collect(),
            written: changes.filter(|change| change.writes()).map(|change| change.part).collect(),
            fingerprint: Demand::fingerprint(serial, &effects.demands),
        };
        self.open.push(open).map_err(|_| rules::illegal_transition::TOO_MANY_TICKETS)?;
        self.history.tickets = serial.wrapping_add(1);
        self.ledger.promise(&effects.demands);
        Ok(())
    }

    /// Records that the ticket's effects happened, and credits what they freed.
    ///
    /// # Errors
    /// `illegal-transition` for a ticket that is not open here. `ledger-mismatch` when `observed`
    /// differs from the ledger: the transition still counts, and bytes that should have been
    /// freed stay charged.
    pub fn commit(&mut self, ticket: Ticket, observed: Observed) -> Result<(), Violation> {
        let effects = &ticket.effects;
        let high_water = self.ledger.high_water(&self.spec, &self.state);
        let open = self.close(&ticket)?;
        self.history.record(effects, open.term);
        let before = self.ledger.live;
        self.set_parts(effects);
        let after = self.ledger.live;
        self.settle_outside_parts(effects);
        progress::advance(&self.spec, &mut self.state, effects);
        self.cache_below(self.kept_marks(effects.transition, high_water));
        self.reconcile(&before, &after, observed)
    }

    /// Hands back a ticket under which nothing was written.
    ///
    /// # Errors
    /// For a ticket that is not open here.
    pub fn cancel(&mut self, ticket: Ticket) -> Result<(), Violation> {
        self.close(&ticket).map(drop)
    }

    /// Hands back a ticket whose effects may have half happened.
    ///
    /// Parts that were being written in place become undefined. A move keeps its source, so it
    /// can be tried again. The backend must free whatever the parts do not hold afterwards.
    ///
    /// # Errors
    /// For a ticket that is not open here.
    pub fn fail(&mut self, ticket: Ticket) -> Result<(), Violation> {
        let high_water = self.ledger.high_water(&self.spec, &self.state);
        let open = self.close(&ticket)?;
        self.mark_half_done(&open);
        self.cache_below(high_water);
        Ok(())
    }

    /// [`fail`](Self::fail)s every open ticket. For when their holders are gone.
    pub fn abandon(&mut self) {
        let high_water = self.ledger.high_water(&self.spec, &self.state);
        self.ledger.promised = Default::default();
        while let Some(open) = self.open.pop() {
            self.mark_half_done(&open);
        }
        self.cache_below(high_water);
    }

    /// [`begin`](Self::begin) and [`commit`](Self::commit) at once, for callers that move no bytes.
    ///
    /// # Errors
    /// As `begin`.
    pub fn apply(&mut self, transition: Transition) -> Result<Effects, Violation> {
        let ticket = self.begin(transition)?;
        let effects = ticket.effects.clone();
        self.commit(ticket, Observed::Nothing).map(|()| effects)
    }

    /// Stands for every transition that was begun and has not failed, with `next` after them.
    /// It is a sum, so the order in which tickets end does not change it.
    pub(crate) fn digest_with(&self, next: Transition) -> u64 {
        let terms = self.open.iter().map(|open| open.term).chain([self.term(next)]);
        terms.fold(self.history.digest, u64::wrapping_add)
    }

    fn term(&self, next: Transition) -> u64 {
        agreement::term(u64::from(self.now().0) + self.open.len() as u64, next)
    }

    fn close(&mut self, ticket: &Ticket) -> Result<OpenTicket, Violation> {
        // Serials alone would accept another machine's ticket.
        let is_ours = |open: &OpenTicket| {
            open.transition == ticket.effects.transition
                && open.fingerprint == Demand::fingerprint(ticket.serial, &ticket.effects.demands)
                && ticket.effects.changes.iter().all(|c| self.state.part(c.part) == c.from)
        };
        let index = self.open.iter().position(is_ours);
        let open = self.open.swap_remove(index.ok_or(rules::illegal_transition::UNKNOWN_TICKET)?);
        self.ledger.release(&ticket.effects.demands);
        Ok(open)
    }
}
