//! What a finished transition means beyond its buffers, which are still as it found them.

use shardlock_core::{ModelId, Part, Role, SaveMode, SyncOptions, Transition};

use super::{Attempt, ReferenceModel, Slot, Transfer, Update, Value};

impl ReferenceModel {
    pub(super) fn remember(&mut self, attempt: &Attempt) {
        match attempt.transition {
            Transition::Trim => self.reserved = Default::default(),
            Transition::Sync { from, to, options } => {
                self.remember_sync(from, to, options);
                self.remember_refresh(to, attempt);
            }
            Transition::Reload { engine, checkpoint } => self.remember_reload(engine, checkpoint),
            Transition::Pause(id) => self.reserved[self.spec.models[id.index()].pool.index()] = 0,
            Transition::Generate(_) => self.batches += 1,
            Transition::Wait(_) => {
                let mut before =
                    attempt.touches.iter().map(|it| self.slot_of(it.id.model, it.id.part));
                let has_samples = before.any(|slot| slot.transfer == Some(Transfer::Generation));
                self.batches += u64::from(has_samples);
            }
            Transition::Validate(id) if self.spec.models[id.index()].role != Role::Critic => {
                self.validations += 1;
            }
            Transition::Step(_) | Transition::Resume(_) | Transition::Run(_) => {
                self.remember_updates(attempt);
            }
            _ => {}
        }
        if let Some(id) = attempt.transition.model() {
            self.remember_of(id, attempt);
        }
    }

    fn remember_sync(&mut self, from: ModelId, to: ModelId, options: SyncOptions) {
        if self.spec.models[to.index()].serves.is_none() {
            self.models[to.index()].is_merged = false;
            return;
        }
        let sender = &self.models[from.index()];
        let has_adapter = self.spec.models[from.index()].own_adapter().is_some();
        let sends_base = options.only_weights && has_adapter && !sender.is_merged;
        let policy = if sends_base { sender.source() } else { sender.latest() };
        let sends_merged = sender.is_merged;

        let engine = &mut self.models[to.index()];
        engine.synced = policy;
        engine.cached.take_if(|_| !options.keep_kv);
        if !options.only_adapter {
            engine.is_merged = sends_merged;
        }
    }

    fn remember_refresh(&mut self, id: ModelId, attempt: &Attempt) {
        let spec = &self.spec.models[id.index()];
        let model = &mut self.models[id.index()];
        let written = attempt.touches.iter().find(|touch| touch.id == id.part(Part::Weights));
        if spec.refreshed && matches!(spec.role, Role::Reference | Role::Teacher) {
            match written.map(|touch| touch.after.value()) {
                Some(Value::Source) => model.updates.clear(),
                _ => model.updates.push(Update { batch: self.batches, is_resume: false }),
            }
        }
    }

    fn remember_reload(&mut self, id: ModelId, from_checkpoint: bool) {
        let Some(served) = self.spec.models[id.index()].serves else { return };
        let has_new_base = self.spec.models[served.index()].own_adapter().is_some()
            && self.slot_of(served, Part::Weights).value() != Value::Source;
        let actor = &self.models[served.index()];
        let checkpoint = actor.checkpoint.filter(|_| from_checkpoint);
        let source = actor.source();

        let engine = &mut self.models[id.index()];
        engine.synced = checkpoint.unwrap_or(source);
        engine.cached = None;
        if checkpoint.is_none() {
            engine.is_merged = has_new_base;
        }
    }

    fn remember_updates(&mut self, attempt: &Attempt) {
        let is_resume = matches!(attempt.transition, Transition::Resume(_));
        for (id, spec) in self.spec.each_model() {
            let written = || attempt.touches.iter().filter(|t| t.writes && t.id.model == id);
            if written().any(|touch| [Part::Weights, spec.trained_part()].contains(&touch.id.part))
            {
                self.models[id.index()].updates.push(Update { batch: self.batches, is_resume });
            }
            if spec.own_adapter().is_some() && written().any(|t| t.id.part == Part::Weights) {
                let models = self.spec.models.iter().zip(&mut self.models);
                let engines = models.filter(|(engine, _)| engine.serves == Some(id));
                for (_, engine) in engines {
                    engine.is_merged = true;
                }
            }
        }
    }

    fn remember_of(&mut self, id: ModelId, attempt: &Attempt) {
        let after = |part| attempt.touches.iter().find(|t| t.id == id.part(part)).map(|t| t.after);
        let had = |part| self.slot_of(id, part);
        let frees = |part| after(part).is_some_and(|slot| !slot.exists()) && had(part).exists();
        let empties = |part| after(part).is_some_and(|slot| !slot.is_used()) && had(part).is_used();
        let drops_state =
            empties(Part::Optimizer) && had(Part::Optimizer).value() != Value::Garbage;
        let empties_grads = empties(Part::Grads);
        let frees_weights = frees(Part::Weights);
        let had_weights = had(Part::Weights).exists();
        let had_gradients = had(Part::Grads).is_used();

        let spec = &self.spec.models[id.index()];
        let model = &mut self.models[id.index()];
        model.has_dropped_state |= drops_state;
        model.is_unreduced &= !empties_grads;
        let lacks_optimizer = spec.role.is_trained() && model.optimizer.is_none();
        match attempt.transition {
            Transition::Load { .. } | Transition::Shard(_) | Transition::Discard(_) => {
                if after(spec.trained_part()).is_some() {
                    model.objects += 1;
                }
                if after(Part::Weights).is_some() {
                    let materialises = attempt.transition == Transition::Shard(id) && !had_weights;
                    model.is_untied = spec.tied && materialises;
                    model.has_lost_buffers = spec.derived_buffers && materialises;
                    model.is_merged &= !frees_weights;
                }
            }
            Transition::Tie(_) => model.is_untied = false,
            Transition::RebuildBuffers(_) => model.has_lost_buffers = false,
            Transition::Merge(_) => model.is_merged = true,
            Transition::Unmerge(_) | Transition::Fill(_) => model.is_merged = false,
            Transition::BuildOptimizer(_) => model.optimizer = Some(model.objects),
            Transition::ResetOptimizer(_) => {
                model.has_dropped_state = false;
                model.has_skipped_state = false;
            }
            Transition::Backward { defer, .. } => model.is_unreduced = defer,
            Transition::Clip(_) => model.clipped = after(Part::Grads).map(|slot| slot.value()),
            Transition::Start { .. } => model.is_started = true,
            Transition::Pause(_) => model.is_paused = true,
            Transition::Unpause(_) => model.is_paused = false,
            Transition::Sleep { .. } | Transition::Release { .. } => {
                model.cached.take_if(|_| after(Part::Kv).is_some());
                model.has_lost_buffers |= spec.derived_buffers && frees_weights;
            }
            Transition::Generate(_) | Transition::GenerateAsync(_) | Transition::Validate(_) => {
                model.cached.get_or_insert(model.synced);
            }
            Transition::Save { mode, .. } => {
                model.checkpoint = Some(model.latest());
                model.has_saved_without_state = model.has_dropped_state;
                model.has_saved_before_optimizer = lacks_optimizer;
                model.staged = if mode == SaveMode::Staged { attempt.stages } else { model.staged };
            }
            Transition::Resume(_) => {
                model.checkpoint = Some(model.latest());
                model.has_dropped_state = model.has_saved_without_state;
                model.has_skipped_state = lacks_optimizer && !model.has_saved_before_optimizer;
                model.resumes += 1;
            }
            _ => {}
        }
        if empties_grads || !had_gradients {
            model.resumes_before_gradients = model.resumes;
        }
    }

    fn slot_of(&self, model: ModelId, part: Part) -> Slot {
        self.stored(model.part(part)).map(|stored| stored.slot).unwrap_or_default()
    }
}
