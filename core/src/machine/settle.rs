//! Writes the end of a ticket into the state and the ledger, and keeps the two in step.

use core::ops::{Add, Sub};

use crate::limits::POOLS_MAX;
use crate::machine::OpenTicket;
use crate::machine::ledger::{self, Demand};
use crate::machine::{lifecycle, progress};
use crate::{Bytes, Contents, Effects, Machine, ModelId, Observed, Part, PartId, PartState};
use crate::{Pending, SaveMode, Transition, Violation, rules};

impl Machine {
    /// Marks what a failed ticket may have half done.
    pub(crate) fn mark_half_done(&mut self, open: &OpenTicket) {
        for id in open.written.iter() {
            self.set_part(id, self.part(id).written(Contents::Undefined));
        }
        if let Transition::Wait(_) = open.transition {
            for id in open.locked.iter() {
                let was_saving = self.part(id).pending == Some(Pending::Save);
                if id.part == Part::Kv && self.part(id).pending == Some(Pending::Generate) {
                    self.charge_generation(id.model, Bytes::sub);
                }
                self.set_part(id, lifecycle::unfinished(self.part(id)));
                let was_staged = self.end_staged(id) > Bytes::ZERO;
                if was_staged {
                    self.forget_copies(id);
                }
                if was_saving || was_staged {
                    progress::forget_checkpoint(&self.spec, &mut self.state, id.model);
                }
            }
        }
    }

    /// A staged save counts as a copy from the start, so its failure has to take that back.
    fn forget_copies(&mut self, saved: PartId) {
        for id in [saved, saved.model.part(Part::Optimizer)] {
            let part = self.part(id);
            if part.contents == Contents::Copied {
                self.set_part(id, PartState { contents: Contents::Trained, ..part });
            }
        }
    }

    pub(crate) fn set_parts(&mut self, effects: &Effects) {
        for change in &effects.changes {
            self.set_part(change.part, change.to);
            match (change.part.part, effects.transition) {
                (Part::Grads, Transition::Backward { model, defer, .. }) => {
                    self.set_unreduced(model, defer)
                }
                (Part::Grads, _) if !change.to.has_values() => {
                    self.set_unreduced(change.part.model, false);
                    if let Some(model) = self.state.model_mut(change.part.model) {
                        model.grads_stale = false;
                    }
                }
                _ => {}
            }
        }
    }

    fn set_unreduced(&mut self, id: ModelId, is_unreduced: bool) {
        let (Some(spec), Some(model)) = (self.spec.model(id), self.state.model_mut(id)) else {
            return;
        };
        let was_unreduced = core::mem::replace(&mut model.grads_unreduced, is_unreduced);
        let Some(live) = self.ledger.live.get_mut(spec.pool.index()) else { return };
        let bytes = ledger::unreduced_bytes(&self.spec, spec);
        if was_unreduced {
            live.trainer -= bytes;
        }
        if is_unreduced {
            live.trainer += bytes;
        }
    }

    fn set_part(&mut self, id: PartId, to: PartState) {
        let Some(model) = self.state.model_mut(id.model) else { return };
        let from = model.part(id.part);
        model.parts.set(id.part, to);
        // An optimizer grows in place at its first step.
        let copies = |it: PartState| (it.card, it.host, it.absent_chunks, it.host_chunks);
        if copies(from) != copies(to) || id.part == Part::Optimizer {
            self.ledger.replace(&self.spec, id, from, to);
        }
    }

    /// Replaces a model's staged copy, and returns the size of the old one.
    fn set_staged(&mut self, id: ModelId, bytes: Bytes) -> Bytes {
        let (Some(spec), Some(model)) = (self.spec.model(id), self.state.model_mut(id)) else {
            return Bytes::ZERO;
        };
        let old = core::mem::replace(&mut model.staged, bytes);
        if let Some(live) = self.ledger.live.get_mut(spec.pool.index()) {
            live.host = live.host - old + bytes;
        }
        old
    }

    /// A `wait` ends a staged save only if it holds the saved part: otherwise the save began later.
    fn end_staged(&mut self, waited: PartId) -> Bytes {
        if self.spec.model(waited.model).is_some_and(|m| m.trained_part() == waited.part) {
            self.set_staged(waited.model, Bytes::ZERO)
        } else {
            Bytes::ZERO
        }
    }

    fn charge_generation(&mut self, id: ModelId, operator: fn(Bytes, Bytes) -> Bytes) {
        let Some(engine) = self.spec.model(id) else { return };
        if let Some(live) = self.ledger.live.get_mut(engine.pool.index()) {
            live.engines = operator(live.engines, ledger::generation_bytes(&self.spec, engine));
        }
    }

    /// Charges or credits what belongs to no part: engines' floors, generations and staged saves.
    pub(crate) fn settle_outside_parts(&mut self, effects: &Effects) {
        for change in effects.changes.iter().filter(|change| change.part.part == Part::Kv) {
            let is_generating = |part: PartState| part.pending == Some(Pending::Generate);
            match (is_generating(change.from), is_generating(change.to)) {
                (false, true) => self.charge_generation(change.part.model, Bytes::add),
                (true, false) => self.charge_generation(change.part.model, Bytes::sub),
                _ => {}
            }
        }
        let subject = effects.transition.model().and_then(|id| self.spec.placed(id));
        match (effects.transition, subject) {
            (Transition::Start { .. }, Some((engine, _))) => {
                if let Some(live) = self.ledger.live.get_mut(engine.pool.index()) {
                    live.engines += engine.floor;
                }
            }
            (Transition::Save { model: id, mode: SaveMode::Staged }, Some((model, pool))) => {
                self.set_staged(id, ledger::staged_bytes(model, pool, &effects.changes));
            }
            (Transition::Wait(_), _) => {
                for change in &effects.changes {
                    self.end_staged(change.part);
                }
            }
            _ => {}
        }
    }

    /// Of the `high_water` marks, those that outlast `transition`.
    pub(crate) fn kept_marks(
        &self,
        transition: Transition,
        mut high_water: [Bytes; POOLS_MAX],
    ) -> [Bytes; POOLS_MAX] {
        for ((pool, _), mark) in self.spec.each_pool().zip(&mut high_water) {
            match transition {
                Transition::Trim => *mark = Bytes::ZERO,
                Transition::Pause(id) if self.spec.is_in(id, pool) => *mark = Bytes::ZERO,
                _ => {}
            }
        }
        high_water
    }

    /// What a caching allocator held at its high-water mark and is not in use stays cached.
    pub(crate) fn cache_below(&mut self, high_water: [Bytes; POOLS_MAX]) {
        let pools = self.state.cached.iter_mut().zip(high_water).zip(&self.ledger.live);
        for ((cached, mark), live) in pools {
            *cached = mark - live.trainer;
        }
    }

    /// Compares what the backend observed with the ledger, and keeps a leak charged.
    pub(crate) fn reconcile(
        &mut self,
        expected_before: &[Demand; POOLS_MAX],
        expected_after: &[Demand; POOLS_MAX],
        observed: Observed,
    ) -> Result<(), Violation> {
        let Observed::Card { pool, before, after } = observed else { return Ok(()) };
        let gpu = |live| {
            let Demand { trainer, engines, .. } = ledger::at(live, pool);
            trainer + engines
        };
        let expected = before + gpu(expected_after) - gpu(expected_before);
        if expected == after {
            return Ok(());
        }
        if let Some(leaked) = self.state.leaked.get_mut(pool.index()) {
            *leaked = *leaked + after - expected;
        }
        Err(rules::ledger_mismatch::violation(expected, after))
    }
}
