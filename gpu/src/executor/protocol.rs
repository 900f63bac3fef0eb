//! The course of one transition: check, vote, take memory, vote, act, vote, free memory, commit.
//!
//! Everything that can fail comes before the last vote, and nothing is freed until after it, but in
//! a [takeover](super::takeover). So ranks commit together or not at all, and a move that fails still
//! has its source.

use shardlock_core::journal::Record;
use shardlock_core::{
    Bytes, Change, Effects, HostCopy, Observed, PartId, PartState, Ticket, Transition, Violation,
};
use twox_hash::XxHash3_64;

use super::active::ActiveTransition;
use super::pass::{Compute, Pass};
use super::peers::Voting;
use super::save::NewestCheckpoint;
use super::store::{Store, present};
use super::{Executor, Measured};
use crate::device::{CardBuffer, DeviceError};
use crate::error::{Error, Result, invalid, text};

/// How a transition failed.
enum FailedTransition {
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
        let is_awaited = self.awaited.take() == Some(transition);
        for (&id, store) in self.stores.0.iter_mut().filter(|(_, it)| it.surplus > Bytes::ZERO) {
            if !is_awaited || store.filled_ahead == Bytes::ZERO {
                // The failure has been reported, and what is still there is tried again next time.
                let _ = store.settle(self.machine.part(id));
            }
        }
        if let Some(instead) = unsupported(transition) {
            // Every rank refuses it alike, so no vote is needed.
            let text = self.names.show(&transition);
            return invalid(format!("this executor cannot run `{text}`: {instead}"));
        }
        self.declare_clips()?;
        let voters = self.topology.voters(self.machine.spec(), &self.peers, transition);
        let mut voting = voters.map(|voters| Voting::new(voters, self.machine.vote(transition)));
        let verdict = self.machine.check(transition).map(drop).map_err(|it| self.refusal(it));
        if verdict.is_err() {
            self.journal.append(Record::Refused(transition));
        }
        match &mut voting {
            Some(voting) => voting.cast(&mut self.peers, "the start", verdict)?,
            None => verdict?,
        }
        let ticket = self.machine.begin(transition).map_err(|it| self.refusal(it))?;
        self.journal.append(Record::Begin(transition));
        self.has_ticket = true;
        let before = self.accounted_bytes();
        self.link.card.reset_peak();
        let spec = self.machine.spec();
        let ours = |change: &&Change| self.topology.holds(spec, change.part.model);
        let changes: Vec<Change> =
            ticket.effects().changes().iter().filter(ours).copied().collect();
        let outcome = match &mut voting {
            Some(voting) => self.carry_out(ticket.effects(), &changes, voting, compute),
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
        voting: &mut Voting,
        compute: Option<Compute<'_>>,
    ) -> Result<(), FailedTransition> {
        let transition = effects.transition();
        let scratch = self.prepare(effects, changes, compute.is_some());
        let scratch = voting
            .cast(&mut self.peers, "the taking of memory", scratch)
            .map_err(FailedTransition::BeforeWriting)?;
        let earlier =
            transition.model().map(|id| (id, self.models[id.index()].training.state.clone()));
        let active = ActiveTransition { effects, changes, scratch: scratch.all(), voting };
        let outcome = self.validate_and_write(active, compute);
        if let (Err(_), Some((model, state))) = (&outcome, earlier) {
            self.models[model.index()].training.state = state;
        }
        outcome
    }

    fn validate_and_write(
        &mut self,
        active: ActiveTransition<'_>,
        compute: Option<Compute<'_>>,
    ) -> Result<(), FailedTransition> {
        let transition = active.effects.transition();
        let voting = active.voting;
        let saved = self.validate(transition, voting).map_err(FailedTransition::BeforeWriting)?;
        let written = self.dispatch(ActiveTransition { voting, ..active }, saved, compute);
        let written = written.and_then(|()| self.peers.finish(&self.link.card));
        voting.cast(&mut self.peers, "the end", written).map_err(match transition {
            // Clipping only finds a scale, which the step applies.
            Transition::Clip(_) => FailedTransition::BeforeWriting,
            _ => FailedTransition::WhileWriting,
        })
    }

    /// The checks that ranks make together before they write anything.
    fn validate(
        &mut self,
        transition: Transition,
        voting: &mut Voting,
    ) -> Result<Option<NewestCheckpoint>> {
        match transition {
            Transition::Resume(model) => self.open_newest(model, model, voting).map(Some),
            Transition::Reload { engine, checkpoint: true } => {
                self.open_newest(self.served(engine)?, engine, voting).map(Some)
            }
            Transition::Save { model, .. } => {
                let validated = self.validate_save(model);
                // Only the first rank's are written, and every rank resumes with those.
                let notes = &self.models[model.index()].training.state.progress.notes;
                let hash = XxHash3_64::oneshot(notes.as_bytes());
                let stage = format!("a save whose `Progress::notes` hash to {hash:016x}");
                voting.cast(&mut self.peers, &stage, validated.map(|()| None))
            }
            Transition::Step(model) => {
                let validated = self.validate_step(model);
                // Ranks with different settings would drift apart without a sign.
                let progress = &self.models[model.index()].training.state.progress;
                let stage = format!("step {} with {:?}", progress.steps, progress.hyperparameters);
                voting.cast(&mut self.peers, &stage, validated.map(|()| None))
            }
            _ => Ok(None),
        }
    }

    /// Tells the machine of each clip that a trainer has set, so that it insists on that one too.
    fn declare_clips(&mut self) -> Result<()> {
        let mut models = self.machine.spec().models.iter().zip(&self.models);
        if !models.any(|(spec, runtime)| runtime.training.has_own_clip && !spec.clipped) {
            return Ok(());
        }
        let mut spec = self.machine.spec().clone();
        for (spec, runtime) in spec.models.iter_mut().zip(&self.models) {
            spec.clipped |= runtime.training.has_own_clip;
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
        if self.needs_sync {
            self.link.card.synchronize_all()?;
            self.needs_sync = false;
        }
        self.take_back_loans()?;
        match transition {
            Transition::Merge(model) | Transition::Unmerge(model) => drop(self.lora_scale(model)?),
            Transition::Reload { engine, checkpoint: true } => {
                self.validate_receiver(self.served(engine)?, engine)?;
            }
            // The ledger counts idle arenas as room for a whole copy, whichever rank takes it.
            Transition::Load { by, .. } if by != HostCopy::Shard => self.arena.release_idle(),
            Transition::Sync { from, to, options } => self.validate_sync(from, to, options)?,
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

    fn dispatch(
        &mut self,
        mut active: ActiveTransition<'_>,
        saved: Option<NewestCheckpoint>,
        compute: Option<Compute<'_>>,
    ) -> Result<()> {
        if let Some(compute) = compute {
            return self.pass(active, compute);
        }
        let mut changes = active.changes.iter();
        match active.effects.transition() {
            Transition::Load { .. }
            | Transition::Fill(_)
            | Transition::Reload { checkpoint: false, .. }
            | Transition::Start { dummy: false, .. } => {
                changes.try_for_each(|change| self.fill(change.part))
            }
            Transition::Shard(_) | Transition::Gather(_) => self.reshape(&active),
            Transition::Onload { .. }
            | Transition::Offload { .. }
            | Transition::OffloadChunks { .. }
            | Transition::Sleep { .. }
            | Transition::Release { .. }
            | Transition::Wake { .. } => changes.try_for_each(|change| self.cross(change)),
            Transition::Wait(_) => self.wait(&mut active),
            Transition::Sync { from, to, options } => self.sync(&active, from, to, options),
            Transition::Merge(model) => self.merge(&active, model, self.lora_scale(model)?),
            Transition::Unmerge(model) => self.merge(&active, model, -self.lora_scale(model)?),
            Transition::Reload { engine, checkpoint: true } => {
                self.reload(engine, &present(saved)?)
            }
            Transition::Clip(model) => self.clip(&active, model),
            Transition::Step(model) => self.step(&active, model),
            Transition::Save { model, mode } => self.save(&mut active, model, mode),
            Transition::Resume(model) => self.resume(&active, model, &present(saved)?),
            // These only take or free memory. Tied names share one tensor here, and nothing is cached.
            Transition::Start { .. }
            | Transition::Tie(_)
            | Transition::RebuildBuffers(_)
            | Transition::Reshard(_)
            | Transition::Discard(_)
            | Transition::BuildOptimizer(_)
            | Transition::ResetOptimizer(_)
            | Transition::Abort(_)
            | Transition::Trim => Ok(()),
            other => invalid(format!("this executor cannot run `{}`", self.names.show(&other))),
        }
    }

    fn commit(&mut self, ticket: Ticket, changes: &[Change], before: Bytes) -> Result<()> {
        // What an offload has lent is now gone for good.
        self.stores.0.values_mut().filter(|_| !changes.is_empty()).for_each(|it| it.lent = None);
        let settled = self.settle(changes.iter().map(|change| (change.part, change.to)));
        let observed =
            Observed::Card { pool: self.topology.pool, before, after: self.accounted_bytes() };
        self.journal.append(Record::Commit { ticket: ticket.serial(), observed });
        self.machine.commit(ticket, observed).map_err(|violation| self.refusal(violation))?;
        settled.and_then(|()| self.journal.report())
    }

    fn give_up(&mut self, ticket: Ticket, failure: FailedTransition) -> Error {
        let serial = ticket.serial();
        let transition = ticket.effects().transition();
        let waited: Vec<_> =
            ticket.effects().changes().iter().map(|change| change.part.model).collect();
        let (closed, record, error) = match failure {
            FailedTransition::BeforeWriting(error) => {
                (self.machine.cancel(ticket), Record::Cancel { ticket: serial }, error)
            }
            FailedTransition::WhileWriting(error) => {
                if let Transition::Save { .. } | Transition::Wait(_) = transition {
                    // The machine now counts these saves as never made, however they end.
                    for id in &waited {
                        self.models[id.index()].saver.give_up(&self.link);
                    }
                }
                (self.machine.fail(ticket), Record::Fail { ticket: serial }, error)
            }
        };
        self.journal.append(record);
        // NCCL reports a fault of the GPU under a code of its own, which hides that it is fatal.
        let fatal = self.clean_up().err().map(Error::from).filter(Error::is_fatal);
        let error = fatal.filter(|_| !error.is_fatal()).unwrap_or(error);
        closed.map_or_else(|violation| self.refusal(violation), |()| error)
    }

    /// A closure that panicked took its ticket with it.
    fn abandon_lost_ticket(&mut self) {
        if std::mem::take(&mut self.has_ticket) {
            self.machine.abandon();
            self.journal.append(Record::Abandon);
            // A failure is met again before the next transition takes memory.
            let _ = self.clean_up();
        }
    }

    /// Waits for every stream, and frees whatever the machine does not know of. The result is that
    /// of the wait.
    fn clean_up(&mut self) -> Result<(), DeviceError> {
        let synchronized = self.link.card.synchronize_all();
        self.needs_sync = synchronized.is_err();
        let states: Vec<_> = self.stores.0.keys().map(|&id| (id, self.machine.part(id))).collect();
        let _ = self.settle(states);
        // A failure is met again before the next transition takes memory.
        let _ = self.take_back_loans();
        synchronized
    }

    fn settle(&mut self, states: impl IntoIterator<Item = (PartId, PartState)>) -> Result<()> {
        let mut outcome = Ok(());
        for (id, state) in states {
            if let Some(Err(cause)) = self.stores.0.get_mut(&id).map(|store| store.settle(state)) {
                let part = self.names.show(&id);
                let harm = if state.is_split() {
                    "keeps its chunks until the next transition"
                } else {
                    "has lost its address"
                };
                outcome = Err(Error::Afterwards(format!("`{part}` {harm}: {cause}")));
            }
        }
        outcome
    }

    /// What the GPU holds, with each part's chunks as its state has them.
    fn accounted_bytes(&self) -> Bytes {
        let stores = || self.stores.0.values();
        self.link.card.used() + stores().map(Store::lacking).sum()
            - stores().map(|it| it.surplus).sum()
    }

    fn refusal(&self, violation: Violation) -> Error {
        Error::refused(violation, &self.names)
    }
}

/// What to do in place of a transition that only describes other frameworks.
fn unsupported(transition: Transition) -> Option<&'static str> {
    match transition {
        Transition::GenerateAsync(_) => Some("leave out `async`"),
        Transition::Backup(_) | Transition::Pause(_) | Transition::Unpause(_) => {
            Some("use `offload` and `onload`")
        }
        _ => None,
    }
}
