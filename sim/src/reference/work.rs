//! What each piece of work reads and writes, and whether those are the values that it should be.

use shardlock_core::{AdapterChoice, ModelId, ModelSpec, Part, PartId, PhaseId, Role, Rule};
use shardlock_core::{Cost, SaveMode, SyncOptions, Transition};

use super::attempt::{DryRun, Location, Meaningless, Tried};
use super::{ModelRecord, Rows, Slot, Transfer, Value};

impl<'a> DryRun<'a> {
    /// Says whether the transition is work at all.
    pub(super) fn work(&mut self) -> Tried<bool> {
        match self.attempt.transition {
            Transition::Sync { from, to, options } => self.sync(from, to, options),
            Transition::Generate(model) | Transition::Validate(model) => self.generate(model),
            Transition::GenerateAsync(engine) => {
                self.generate(engine).and_then(|()| self.leave_running(engine))
            }
            Transition::Forward { model, adapter, purpose } => {
                self.forward(model, adapter, purpose)
            }
            Transition::Backward { model, adapter, defer } => self.backward(model, adapter, defer),
            Transition::Merge(model) => self.merge(model, true),
            Transition::Unmerge(model) => self.merge(model, false),
            Transition::Reload { engine, checkpoint } => self.reload(engine, checkpoint),
            Transition::Clip(model) => self.clip(model),
            Transition::Step(model) => self.step(model),
            Transition::Save { model, mode } => self.save(model, mode),
            Transition::Resume(model) => self.resume(model),
            Transition::Run(phase) => self.run(phase),
            _ => return Ok(false),
        }
        .map(|()| true)
    }

    fn sync(&mut self, from: ModelId, to: ModelId, options: SyncOptions) -> Tried {
        let (sender, sending) = self.trainers(from)?;
        let (receiver, _) = self.model(to)?;
        let sends_base = options.only_weights
            && sender.own_adapter().is_some()
            && !sending.is_merged
            && self.slot(from.part(Part::Weights))?.value() == Value::Source;
        let is_original =
            receiver.role == Role::Reference && (sending.updates.is_empty() || sends_base);
        let is_refresh =
            receiver.refreshed && !receiver.role.is_trained() && sender.role.is_trained();
        let is_wanted = receiver
            .serves
            .map_or(is_refresh || is_original && sender.role == Role::Actor, |served| {
                served == from
            });
        self.harm_if(!is_wanted, Rule::WrongRole, "overwrites a model with another");
        self.harm_if(receiver.server && options.keep_kv, Rule::StaleKv, "keeps old prefixes");
        let location = if options.via_host { Location::Anywhere } else { Location::Gpu };
        if options.only_adapter {
            self.harm_if(sender.own_adapter().is_none(), Rule::ModeConflict, "sends nothing");
            self.forbid(receiver.serves.is_none(), "sends an adapter to what cannot hold one");
            self.forbid(options.only_weights, "leaves out everything");
            self.read(from.part(sender.trained_part()), location)?;
        } else if options.only_weights {
            self.read(from.part(Part::Weights), location)?;
        } else {
            self.read_under(from, AdapterChoice::Own, location)?;
        }
        self.receive(
            to,
            if is_original { Value::Source } else { self.fresh() },
            options.only_adapter,
        )?;

        for end in
            [Some(sender), Some(receiver).filter(|r| r.pool != sender.pool)].into_iter().flatten()
        {
            self.spend(
                end,
                if options.only_adapter { end.costs.sync_adapter } else { end.costs.sync },
            );
        }
        if options.via_host {
            self.stage(sender);
        }
        Ok(())
    }

    fn reload(&mut self, engine: ModelId, from_checkpoint: bool) -> Tried {
        let (spec, _) = self.engine(engine)?;
        self.stage(spec);
        if !from_checkpoint {
            return self.receive(engine, Value::Source, false);
        }
        let served = spec.serves.ok_or(Meaningless)?;
        let (actor, history) = self.model(served)?;
        let saved = served.part(actor.trained_part());
        let is_saving = history.staged > 0 || self.slot(saved)?.transfer == Some(Transfer::Save);
        self.harm_if(is_saving, Rule::SaveInFlight, "reads half a checkpoint");
        self.forbid(history.checkpoint.is_none(), "reads no checkpoint");
        self.place(saved, |_| {})?;
        self.receive(engine, self.fresh(), actor.own_adapter().is_some())
    }

    fn receive(&mut self, id: ModelId, value: Value, is_adapter: bool) -> Tried {
        self.needs_plain_base(id, is_adapter)?;
        let weights = id.part(Part::Weights);
        let lacks_base = self.find(weights, Location::Gpu)?.value() == Value::Garbage;
        let value = if is_adapter && lacks_base { Value::Garbage } else { value };
        self.write(weights, |slot| slot.receive(value))
    }

    /// The weights keep their value, which is that of the base, however they are spelt.
    fn merge(&mut self, id: ModelId, merges: bool) -> Tried {
        let (spec, model) = self.trainers(id)?;
        self.spend(spec, spec.costs.reshape);
        self.harm_if(spec.own_adapter().is_none(), Rule::ModeConflict, "merges nothing");
        self.forbid(model.is_merged == merges, "applies an adapter twice");
        self.inspect(id.part(Part::Weights), Location::Gpu)?;
        self.write(id.part(Part::Weights), |slot| slot.write(slot.value()))?;
        spec.own_adapter()
            .map_or(Ok(()), |own| self.read(id.part(Part::Adapter(own)), Location::Gpu))
    }

    fn generate(&mut self, id: ModelId) -> Tried {
        let (spec, _) = self.model(id)?;
        if spec.role == Role::Critic && self.attempt.transition == Transition::Validate(id) {
            self.spend(spec, spec.costs.forward);
            return self.read_under(id, AdapterChoice::Own, Location::Gpu);
        }
        self.spend(spec, spec.costs.generate);
        self.read_under(id, AdapterChoice::Own, Location::Gpu)?;
        if spec.serves.is_none() {
            self.harm_if(spec.role != Role::Actor, Rule::WrongRole, "samples from no policy");
            return if spec.server { self.read(id.part(Part::Kv), Location::Gpu) } else { Ok(()) };
        }
        self.judge_samples(id)?;
        self.read(id.part(Part::Kv), Location::Gpu)
    }

    fn forward(&mut self, id: ModelId, adapter: AdapterChoice, purpose: Option<Role>) -> Tried {
        let (spec, model) = self.model(id)?;
        if spec.role == Role::Rollout {
            return Err(Meaningless);
        }
        let computes = match adapter {
            AdapterChoice::Named(named) => {
                spec.adapters.get(named.index()).ok_or(Meaningless)?.role
            }
            AdapterChoice::Off if spec.role == Role::Actor => Role::Reference,
            AdapterChoice::Own | AdapterChoice::Off => spec.role,
        };
        let wanted = purpose.unwrap_or(computes);
        if spec.adapters.is_empty() {
            let can_be =
                wanted == spec.role || (spec.role, wanted) == (Role::Actor, Role::Reference);
            self.harm_if(!can_be, Rule::WrongRole, "asks the wrong model");
        } else {
            self.harm_if(wanted != computes, Rule::WrongAdapter, "asks the wrong adapter");
            let skips_adapter = adapter == AdapterChoice::Off
                && spec.adapters.iter().any(|adapter| adapter.role == wanted);
            self.harm_if(skips_adapter, Rule::WrongAdapter, "leaves out the role's adapter");
        }
        if let Role::Reference | Role::Teacher = wanted {
            let has_moved = matches!(self.slot(id.part(Part::Weights))?.value(), Value::Written(_));
            self.harm_if(
                has_moved && !spec.refreshed,
                Rule::WrongRole,
                "measures from a moved reference",
            );
        }
        let is_updated =
            model.updates.last().is_some_and(|last| last.batch == self.reference.batches);
        if wanted != Role::Reward || self.reference.validations == 0 {
            self.on_batch(
                is_updated && matches!(wanted, Role::Actor | Role::Rollout | Role::Critic),
            );
        }
        self.needs_plain_base(id, adapter.of(spec) != spec.own_adapter())?;
        self.spend(spec, spec.costs.forward);
        if spec.server {
            self.read(id.part(Part::Kv), Location::Gpu)?;
        }
        self.read_under(id, adapter, Location::Gpu)
    }

    fn backward(&mut self, id: ModelId, adapter: AdapterChoice, defer: bool) -> Tried {
        let (spec, model) = self.trainee(id)?;
        self.needs_plain_base(id, true)?;
        self.needs_current_gradients(id)?;
        let has_reduced = self.slot(id.part(Part::Grads))?.is_used() && !model.is_unreduced;
        self.harm_if(
            spec.overwrites_grads && has_reduced,
            Rule::ModeConflict,
            "overwrites gradients",
        );
        if defer && !model.is_unreduced {
            self.spend(spec, Cost { buffers: spec.unreduced_grads, ..Cost::default() });
        }
        let is_frozen =
            adapter.of(spec).map_or(Part::Weights, Part::Adapter) != spec.trained_part();
        self.harm_if(is_frozen, Rule::WrongAdapter, "trains what is frozen");
        self.on_batch(false);
        self.spend(spec, spec.costs.backward);
        self.read_under(id, adapter, Location::Gpu)?;
        self.accumulate(id.part(Part::Grads), spec)
    }

    fn clip(&mut self, id: ModelId) -> Tried {
        let (spec, _) = self.trainee(id)?;
        self.spend(spec, spec.costs.clip);
        match self.gradients(id)? {
            Some(_) => self.update(id.part(Part::Grads)),
            None => self.place(id.part(Part::Grads), |_| {}).map(drop),
        }
    }

    fn step(&mut self, id: ModelId) -> Tried {
        let (spec, model) = self.trainee(id)?;
        self.spend(spec, spec.costs.step);
        self.needs_plain_base(id, true)?;
        self.harm_if(model.has_dropped_state, Rule::LostUpdate, "forgets the optimizer's state");
        self.harm_if(model.has_skipped_state, Rule::LostUpdate, "starts the optimizer afresh");
        self.harm_if(model.optimizer.is_none(), Rule::StepOrder, "steps no optimizer");
        let dangles = model.optimizer.is_some_and(|objects| objects != model.objects);
        self.harm_if(dangles, Rule::StaleOptimizer, "steps parameters that are gone");
        if let Some(gradients) = self.gradients(id)? {
            let is_unclipped = spec.clipped && model.clipped != Some(gradients);
            self.harm_if(is_unclipped, Rule::StepOrder, "applies unclipped gradients");
            self.inspect(id.part(Part::Grads), Location::Gpu)?;
        }
        self.place(id.part(Part::Grads), |slot| {
            if spec.preallocates { slot.write(Value::Source) } else { *slot = Slot::default() }
        })?;
        self.update(id.part(spec.trained_part()))?;
        self.accumulate(id.part(Part::Optimizer), spec)
    }

    fn save(&mut self, id: ModelId, mode: SaveMode) -> Tried {
        let (spec, model) = self.trainers(id)?;
        self.spend(spec, spec.costs.checkpoint);
        self.harm_if(model.has_skipped_state, Rule::LostUpdate, "saves without the old state");
        for part in [spec.trained_part(), Part::Optimizer].map(|part| id.part(part)) {
            let stored = self.reference.stored(part).ok_or(Meaningless)?;
            if part.part == Part::Optimizer && !stored.slot.exists() {
                self.place(part, |_| {})?;
                continue;
            }
            self.inspect(part, Location::Anywhere)?;
            self.attempt.stages += stored.sizes.rows_on_node(&stored.slot);
            self.place(part, |slot| match mode {
                SaveMode::Async => slot.transfer = Some(Transfer::Save),
                _ => slot.back_up(),
            })?;
        }
        match mode {
            // It takes over the memory of the staged save before it.
            SaveMode::Staged => {
                let more = self.attempt.stages.saturating_sub(model.staged);
                self.attempt.takes[spec.pool.index()].host += more;
            }
            _ => self.stage(spec),
        }
        Ok(())
    }

    fn resume(&mut self, id: ModelId) -> Tried {
        let (spec, model) = self.trainers(id)?;
        self.spend(spec, spec.costs.checkpoint);
        self.stage(spec);
        self.needs_plain_base(id, true)?;
        let parameters = id.part(spec.trained_part());
        let value = self.fresh();
        let on_host = !self.find(parameters, Location::Anywhere)?.stays_on_gpu();
        self.write(parameters, |slot| slot.receive(value))?;
        if model.optimizer.is_none() {
            return Ok(());
        }
        if self.slot(id.part(Part::Optimizer))?.exists() {
            self.find(id.part(Part::Optimizer), Location::Anywhere)?;
        }
        self.write(id.part(Part::Optimizer), |slot| {
            if !slot.exists() {
                *slot = Slot::new(on_host || spec.streams(Part::Optimizer), Rows::Own, value);
            }
            slot.receive(value);
        })
    }

    fn run(&mut self, phase: PhaseId) -> Tried {
        let job = &self.reference.spec;
        let phase = job.phases.get(phase.index()).ok_or(Meaningless)?;
        for (id, pool) in job.each_pool() {
            let has_part = phase.parts().iter().any(|it| job.models[it.model.index()].pool == id);
            let cost = match phase.cost {
                cost if id == phase.pool => cost,
                cost if has_part => Cost { buffers: cost.buffers, ..Cost::default() },
                _ => continue,
            };
            self.attempt.takes[id.index()].take_cost(false, cost, pool);
        }
        for id in phase.host_reads.iter() {
            self.read(id, Location::Host)?;
        }
        for id in phase.writes.iter() {
            let (spec, _) = self.model(id.model)?;
            let is_frozen = id.part.is_parameters() && !spec.role.is_trained() && !spec.refreshed;
            self.harm_if(is_frozen, Rule::WrongRole, "writes a frozen model");
            self.needs_plain_base(id.model, id.part.is_parameters() && !spec.is_engine())?;
            self.update(id)?;
        }
        let mut read_only = phase.reads.iter().filter(|&id| !phase.writes.contains(id));
        read_only.try_for_each(|id| self.read(id, Location::Gpu))
    }

    /// A model that is about to be trained.
    pub(super) fn trainee(&mut self, id: ModelId) -> Tried<(&'a ModelSpec, &'a ModelRecord)> {
        let (spec, model) = self.trainers(id)?;
        self.harm_if(!spec.role.is_trained(), Rule::WrongRole, "trains a frozen model");
        Ok((spec, model))
    }

    fn read_under(&mut self, id: ModelId, adapter: AdapterChoice, location: Location) -> Tried {
        let adapter = adapter.of(self.model(id)?.0).map(Part::Adapter);
        let mut parts = [Some(Part::Weights), adapter].into_iter().flatten();
        parts.try_for_each(|part| self.read(id.part(part), location))
    }

    fn gradients(&mut self, id: ModelId) -> Tried<Option<Value>> {
        let gradients =
            Some(self.slot(id.part(Part::Grads))?).filter(Slot::is_used).map(|slot| slot.value());
        self.harm_if(gradients.is_none(), Rule::StepOrder, "has no gradients");
        self.harm_if(self.model(id)?.1.is_unreduced, Rule::StepOrder, "uses one rank's gradients");
        self.needs_current_gradients(id)?;
        Ok(gradients)
    }

    fn needs_current_gradients(&mut self, id: ModelId) -> Tried {
        let (_, model) = self.model(id)?;
        let are_old = self.slot(id.part(Part::Grads))?.is_used()
            && model.resumes_before_gradients != model.resumes;
        self.harm_if(are_old, Rule::StepOrder, "uses the gradients of other weights");
        Ok(())
    }

    fn accumulate(&mut self, id: PartId, spec: &ModelSpec) -> Tried {
        let first = Slot::new(spec.streams(id.part), Rows::Own, self.fresh());
        if self.slot(id)?.exists() { self.update(id) } else { self.write(id, |slot| *slot = first) }
    }

    fn needs_plain_base(&mut self, id: ModelId, does: bool) -> Tried {
        self.harm_if(does && self.model(id)?.1.is_merged, Rule::WrongAdapter, "ignores a merge");
        Ok(())
    }

    fn on_batch(&mut self, is_too_late: bool) {
        let is_wrong =
            !self.reference.spec.supplied_batches && (self.reference.batches == 0 || is_too_late);
        self.harm_if(is_wrong, Rule::PhaseOrder, "has no batch, or comes after its update");
    }
}
