//! The course of one transition: check, vote, take memory, vote, act, vote, free memory, commit.
//!
//! Everything that can fail comes before the last vote, and nothing is freed until after it. So
//! ranks commit together or not at all, and a move that fails still has its source.

use shardlock_core::journal::Record;
use shardlock_core::{
    Bytes, Change, Effects, HostCopy, Observed, PartId, PartState, Ticket, Transition, Violation,
};
use twox_hash::XxHash3_64;

use super::act::Act;
use super::pass::{Compute, Pass};
use super::peers::Ballot;
use super::save::Newest;
use super::store::present;
use super::{Executor, Measured};
use crate::device::{CardBuffer, DeviceError};
use crate::error::{Error, Result, invalid, text};

/// How a transition failed.
enum Failure {
    BeforeWriting(Error),
    WhileWriting(Error),
}

impl Executor {
    pub(super) fn transact(
        &mut self,
        transition: Transition,
        compute: Option<Compute<'_>>,
    ) -> Result<()> {
        self.abandon_lost_ticket();
        self.declare_clips()?;
        let voters = self.topology.voters(self.machine.spec(), &self.peers, transition);
        let mut ballot = voters.map(|voters| Ballot::new(voters, self.machine.vote(transition)));
        let verdict = self.machine.check(transition).map(drop).map_err(|it| self.refusal(it));
        if verdict.is_err() {
            self.journal.append(Record::Refused(transition));
        }
        match &mut ballot {
            Some(ballot) => ballot.cast(&mut self.peers, "the start", verdict)?,
            None => verdict?,
        }
        let ticket = self.machine.begin(transition).map_err(|it| self.refusal(it))?;
        self.journal.append(Record::Begin(transition));
        self.has_ticket = true;
        let before = self.link.card.used();
        self.link.card.reset_peak();
        let spec = self.machine.spec();
        let ours = |change: &&Change| self.topology.holds(spec, change.part.model);
        let changes: Vec<Change> =
            ticket.effects().changes().iter().filter(ours).copied().collect();
        let outcome = match &mut ballot {
            Some(ballot) => self.carry_out(ticket.effects(), &changes, ballot, compute),
            None => Ok(()),
        };
        self.has_ticket = false;
        self.last = Measured { gpu_peak: self.link.card.peak(), traffic: self.link.moved.take() };
        match outcome {
            Ok(()) => self.commit(ticket, &changes, before),
            Err(failure) => Err(self.give_up(ticket, failure)),
        }
    }

    fn carry_out(
        &mut self,
        effects: &Effects,
        changes: &[Change],
        ballot: &mut Ballot,
        compute: Option<Compute<'_>>,
    ) -> Result<(), Failure> {
        let transition = effects.transition();
        let scratch = self.prepare(effects, changes, compute.is_some());
        let scratch = ballot
            .cast(&mut self.peers, "the taking of memory", scratch)
            .map_err(Failure::BeforeWriting)?;
        let state =
            transition.model().map(|id| (id, self.models[id.index()].training.state.clone()));
        let outcome =
            self.vet(transition, ballot).map_err(Failure::BeforeWriting).and_then(|saved| {
                let act = Act { effects, changes, scratch: scratch.all(), ballot };
                let acted = self.act(act, saved, compute);
                let acted = acted.and_then(|()| self.peers.finish(&self.link.card));
                ballot.cast(&mut self.peers, "the end", acted).map_err(match transition {
                    // Clipping only finds a scale, which the step applies.
                    Transition::Clip(_) => Failure::BeforeWriting,
                    _ => Failure::WhileWriting,
                })
            });
        if let (Err(_), Some((model, state))) = (&outcome, state) {
            self.models[model.index()].training.state = state;
        }
        outcome
    }

    /// The checks that ranks make together before they write anything.
    fn vet(&mut self, transition: Transition, ballot: &mut Ballot) -> Result<Option<Newest>> {
        match transition {
            Transition::Resume(model) => self.open_newest(model, model, ballot).map(Some),
            Transition::Reload { engine, checkpoint: true } => {
                self.open_newest(self.served(engine)?, engine, ballot).map(Some)
            }
            Transition::Save { model, .. } => {
                let vetted = self.vet_save(model);
                // Only the first rank's are written, and every rank resumes with those.
                let notes = &self.models[model.index()].training.state.progress.notes;
                let hash = XxHash3_64::oneshot(notes.as_bytes());
                let stage = format!("a save whose `Progress::notes` hash to {hash:016x}");
                ballot.cast(&mut self.peers, &stage, vetted.map(|()| None))
            }
            Transition::Step(model) => {
                let vetted = self.vet_step(model);
                // Ranks with different settings would drift apart without a sign.
                let progress = &self.models[model.index()].training.state.progress;
                let stage = format!("step {} with {:?}", progress.steps, progress.hyperparameters);
                ballot.cast(&mut self.peers, &stage, vetted.map(|()| None))
            }
            _ => Ok(None),
        }
    }

    /// Tells the machine of each clip that a trainer has set, so that it insists on that one too.
    fn declare_clips(&mut self) -> Result<()> {
        let mut models = self.machine.spec().models.iter().zip(&self.models);
        if !models.any(|(spec, running)| running.training.has_own_clip && !spec.clipped) {
            return Ok(());
        }
        let mut spec = self.machine.spec().clone();
        for (spec, running) in spec.models.iter_mut().zip(&self.models) {
            spec.clipped |= running.training.has_own_clip;
        }
        self.machine.revise(spec).map_err(text)?;
        self.journal.append_revision(&self.machine, &self.names);
        Ok(())
    }

    /// Takes all the memory that the ticket was charged for, and returns its scratch buffer.
    fn prepare(
        &mut self,
        effects: &Effects,
        changes: &[Change],
        has_compute: bool,
    ) -> Result<CardBuffer> {
        let transition = effects.transition();
        if Pass::is_for(transition) != has_compute {
            let call = if has_compute { "run" } else { "work" };
            return invalid(format!(
                "`{}` goes through `Executor::{call}`",
                self.names.show(&transition)
            ));
        }
        if self.is_shaken {
            self.link.card.synchronize_all()?;
            self.is_shaken = false;
        }
        match transition {
            Transition::Merge(model) | Transition::Unmerge(model) => drop(self.lora_scale(model)?),
            Transition::Reload { engine, checkpoint: true } => {
                self.vet_receiver(self.served(engine)?, engine)?;
            }
            // The ledger counts idle arenas as room for a whole copy, whichever rank takes it.
            Transition::Load { by, .. } if by != HostCopy::Shard => self.arena.shed(),
            Transition::Sync { from, to, options } => self.vet_sync(from, to, options)?,
            Transition::Save { model, .. } | Transition::Resume(model) => {
                self.join_earlier_save(model)?;
            }
            _ => {}
        }
        for change in changes {
            if let Some(store) = self.stores.0.get_mut(&change.part) {
                store.provide(change.to, &self.link.card, &self.arena)?;
            }
        }
        Ok(self.link.card.alloc(effects.cost(self.topology.pool).buffers)?)
    }

    fn act(
        &mut self,
        mut act: Act<'_>,
        saved: Option<Newest>,
        compute: Option<Compute<'_>>,
    ) -> Result<()> {
        if let Some(compute) = compute {
            return self.pass(act, compute);
        }
        let mut changes = act.changes.iter();
        match act.effects.transition() {
            Transition::Load { .. }
            | Transition::Fill(_)
            | Transition::Reload { checkpoint: false, .. }
            | Transition::Start { dummy: false, .. } => {
                changes.try_for_each(|change| self.fill(change.part))
            }
            Transition::Shard(_) | Transition::Gather(_) => self.reshape(&act),
            Transition::Onload { .. }
            | Transition::Offload { .. }
            | Transition::Sleep { .. }
            | Transition::Wake { .. } => changes.try_for_each(|change| self.cross(change)),
            Transition::Wait(_) => self.wait(&mut act),
            Transition::Sync { from, to, options } => self.sync(&act, from, to, options),
            Transition::Merge(model) => self.merge(&act, model, self.lora_scale(model)?),
            Transition::Unmerge(model) => self.merge(&act, model, -self.lora_scale(model)?),
            Transition::Reload { engine, checkpoint: true } => {
                self.reload(engine, &present(saved)?)
            }
            Transition::Clip(model) => self.clip(&act, model),
            Transition::Step(model) => self.step(&act, model),
            Transition::Save { model, mode } => self.save(&mut act, model, mode),
            Transition::Resume(model) => self.resume(&act, model, &present(saved)?),
            // These only take or free memory. Tied names share one tensor here, and nothing is cached.
            Transition::Start { .. }
            | Transition::Tie(_)
            | Transition::RebuildBuffers(_)
            | Transition::Reshard(_)
            | Transition::Discard(_)
            | Transition::BuildOptimizer(_)
            | Transition::ResetOptimizer(_)
            | Transition::Trim => Ok(()),
            other => invalid(format!("this executor cannot run `{}`", self.names.show(&other))),
        }
    }

    fn commit(&mut self, ticket: Ticket, changes: &[Change], before: Bytes) -> Result<()> {
        let settled = self.settle(changes.iter().map(|change| (change.part, change.to)));
        let observed =
            Observed::Card { pool: self.topology.pool, before, after: self.link.card.used() };
        self.journal.append(Record::Commit { ticket: ticket.serial(), observed });
        self.machine.commit(ticket, observed).map_err(|violation| self.refusal(violation))?;
        settled.and_then(|()| self.journal.report())
    }

    fn give_up(&mut self, ticket: Ticket, failure: Failure) -> Error {
        let (serial, transition) = (ticket.serial(), ticket.effects().transition());
        let waited: Vec<_> =
            ticket.effects().changes().iter().map(|change| change.part.model).collect();
        let (closed, record, error) = match failure {
            Failure::BeforeWriting(error) => {
                (self.machine.cancel(ticket), Record::Cancel { ticket: serial }, error)
            }
            Failure::WhileWriting(error) => {
                if let Transition::Save { .. } | Transition::Wait(_) = transition {
                    // The machine now counts these saves as never made, however they end.
                    waited.iter().for_each(|id| self.models[id.index()].saver.give_up(&self.link));
                }
                (self.machine.fail(ticket), Record::Fail { ticket: serial }, error)
            }
        };
        self.journal.append(record);
        // NCCL reports a fault of the GPU under a code of its own, which hides that it is fatal.
        let fatal = self.restore_order().err().map(Error::from).filter(Error::is_fatal);
        let error = fatal.filter(|_| !error.is_fatal()).unwrap_or(error);
        closed.map_or_else(|violation| self.refusal(violation), |()| error)
    }

    /// A closure that panicked took its ticket with it.
    fn abandon_lost_ticket(&mut self) {
        if std::mem::take(&mut self.has_ticket) {
            self.machine.abandon();
            self.journal.append(Record::Abandon);
            // A failure is met again before the next transition takes memory.
            let _ = self.restore_order();
        }
    }

    /// Waits for every stream, and frees whatever the machine does not know of. The result is that
    /// of the wait.
    fn restore_order(&mut self) -> Result<(), DeviceError> {
        let synchronized = self.link.card.synchronize_all();
        self.is_shaken = synchronized.is_err();
        let states: Vec<_> = self.stores.0.keys().map(|&id| (id, self.machine.part(id))).collect();
        let _ = self.settle(states);
        synchronized
    }

    fn settle(&mut self, states: impl IntoIterator<Item = (PartId, PartState)>) -> Result<()> {
        let mut outcome = Ok(());
        for (id, state) in states {
            if let Some(Err(cause)) = self.stores.0.get_mut(&id).map(|store| store.settle(state)) {
                let part = self.names.show(&id);
                outcome = Err(Error::Afterwards(format!("`{part}` has lost its address: {cause}")));
            }
        }
        outcome
    }

    fn refusal(&self, violation: Violation) -> Error {
        Error::refused(violation, &self.names)
    }
}
