//! What a finished transition means for training, beyond the parts that it changed: batches,
//! lags, ties, buffers, merged adapters and the optimizer's binding.

use crate::machine::state::{Binding, Lag, ModelState, SavedOptimizer};
use crate::{Change, Contents, Effects, ModelId, ModelSpec, Part, PartId, Role, Spec};
use crate::{State, Transition};

pub(crate) fn advance(spec: &Spec, state: &mut State, effects: &Effects) {
    match effects.transition {
        Transition::Generate(_) => begin_batch(state),
        Transition::Wait(_) if effects.collected().next().is_some() => begin_batch(state),
        // A critic's validation makes no samples.
        Transition::Validate(id) if spec.model(id).is_some_and(|it| it.role != Role::Critic) => {
            state.has_validated = true;
        }
        Transition::Step(id) => note_update(spec, state, id, 1),
        // Nobody knows how far a checkpoint is from what an engine holds.
        Transition::Resume(id) => {
            note_update(spec, state, id, u8::MAX);
            set_checkpoint(spec, state, id, Some(Lag::default()));
        }
        Transition::Save { model, .. } => set_checkpoint(spec, state, model, Some(Lag::default())),
        Transition::Run(_) => note_phase(spec, state, effects),
        Transition::Sync { from, to, options } => {
            let sender = state.models.get(from.index()).copied().unwrap_or_default();
            let lacks_adapter = options.only_weights && !sender.merged && has_adapter(spec, from);
            if let Some((spec, engine)) = rollout_engine(spec, state, to) {
                engine.cache = engine.cache.filter(|_| options.keep_kv);
                engine.lag = if lacks_adapter { source_lag(spec, &sender) } else { Lag::default() };
                engine.merged = if options.only_adapter { engine.merged } else { sender.merged };
            } else if let Some(receiver) = state.model_mut(to) {
                // Its own adapter was merged into the weights that these replace.
                receiver.merged = false;
            }
            // A refresh is as much an update as a step is, and as easily lost.
            let is_new = state.part(to.part(Part::Weights)).contents != Contents::Source;
            let is_refreshed = spec.model(to).is_some_and(|it| {
                it.refreshed && matches!(it.role, Role::Reference | Role::Teacher)
            });
            if let Some(receiver) = state.model_mut(to).filter(|_| is_refreshed) {
                receiver.trained = is_new;
            }
        }
        Transition::Reload { engine, checkpoint } => reload(spec, state, engine, checkpoint),
        _ => {}
    }
    advance_subject(spec, state, effects);
}

pub(crate) fn rewrites_parameters(change: &Change) -> bool {
    change.writes() && change.part.part.is_parameters()
}

/// After a failed save, the newest checkpoint may be any earlier one.
pub(crate) fn forget_checkpoint(spec: &Spec, state: &mut State, id: ModelId) {
    set_checkpoint(spec, state, id, None);
    if let Some(model) = state.model_mut(id)
        && model.saved_optimizer == SavedOptimizer::NeverBuilt
    {
        model.saved_optimizer = SavedOptimizer::Whole;
    }
}

fn set_checkpoint(spec: &Spec, state: &mut State, actor: ModelId, lag: Option<Lag>) {
    for (_, engine) in engines_of(spec, state, actor) {
        engine.checkpoint = lag;
    }
}

/// A declared phase is one update of each model whose weights or own adapter it writes.
fn note_phase(spec: &Spec, state: &mut State, effects: &Effects) {
    let mut updated = None;
    for change in effects.changes.iter().filter(|change| change.writes()) {
        let PartId { model: id, part } = change.part;
        let is_own = spec.model(id).is_some_and(|model| model.trained_part() == part);
        if (is_own || part == Part::Weights) && updated.replace(id) != Some(id) {
            note_update(spec, state, id, 1);
        }
        if part == Part::Weights && has_adapter(spec, id) {
            for (_, engine) in engines_of(spec, state, id) {
                engine.merged = true;
            }
        }
        if let (Part::Grads, Some(model)) = (part, state.model_mut(id)) {
            model.grads_clipped = false;
        }
    }
}

fn has_adapter(spec: &Spec, id: ModelId) -> bool {
    spec.model(id).is_some_and(|model| model.own_adapter().is_some())
}

fn rollout_engine<'a>(
    spec: &'a Spec,
    state: &'a mut State,
    id: ModelId,
) -> Option<(&'a ModelSpec, &'a mut ModelState)> {
    spec.model(id).filter(|model| model.serves.is_some()).zip(state.model_mut(id))
}

fn engines_of<'a>(
    spec: &'a Spec,
    state: &'a mut State,
    actor: ModelId,
) -> impl Iterator<Item = (&'a ModelSpec, &'a mut ModelState)> {
    spec.models.iter().zip(&mut state.models).filter(move |(model, _)| model.serves == Some(actor))
}

/// The source is out of date by any measure once the actor has been trained.
fn source_lag(engine: &ModelSpec, actor: &ModelState) -> Lag {
    let batches = if actor.trained { engine.max_lag.saturating_add(1) } else { 0 };
    Lag { batches, counts_current: false }
}

fn reload(spec: &Spec, state: &mut State, id: ModelId, from_checkpoint: bool) {
    let Some(served) = spec.model(id).and_then(|engine| engine.serves) else { return };
    let actor = state.models.get(served.index()).copied().unwrap_or_default();
    let has_new_base =
        has_adapter(spec, served) && actor.part(Part::Weights).contents != Contents::Source;
    let Some((spec, engine)) = rollout_engine(spec, state, id) else { return };
    engine.cache = None;
    match engine.checkpoint.filter(|_| from_checkpoint) {
        Some(lag) => engine.lag = lag,
        None => (engine.lag, engine.merged) = (source_lag(spec, &actor), has_new_base),
    }
}

fn advance_subject(spec: &Spec, state: &mut State, effects: &Effects) {
    let Some(id) = effects.transition.model() else { return };
    let (Some(spec), Some(model)) = (spec.model(id), state.model_mut(id)) else { return };
    let change_of = |part: Part| effects.changes.iter().find(|change| change.part.part == part);
    model.optimizer_dropped |= change_of(Part::Optimizer)
        .is_some_and(|change| change.from.contents == Contents::Copied && !change.to.has_values());
    match effects.transition {
        Transition::Load { .. } | Transition::Shard(_) | Transition::Discard(_) => {
            if model.optimizer == Binding::Live && change_of(spec.trained_part()).is_some() {
                model.optimizer = Binding::Stale;
            }
            if let Some(weights) = change_of(Part::Weights) {
                let is_blank =
                    !weights.from.exists() && effects.transition == Transition::Shard(id);
                model.untied = spec.tied && is_blank;
                model.buffers_lost = spec.derived_buffers && is_blank;
                model.merged &= weights.to.exists();
            }
        }
        Transition::Fill(_) | Transition::Unmerge(_) => model.merged = false,
        Transition::Merge(_) => model.merged = true,
        Transition::RebuildBuffers(_) => model.buffers_lost = false,
        Transition::ResetOptimizer(_) => {
            model.optimizer_dropped = false;
            model.optimizer_unread = false;
        }
        Transition::Save { .. } => model.saved_optimizer = saved_optimizer(spec, model),
        Transition::Resume(_) => {
            model.grads_stale = model.part(Part::Grads).has_values();
            model.optimizer_dropped = model.saved_optimizer == SavedOptimizer::Dropped;
            model.optimizer_unread = spec.role.is_trained()
                && model.optimizer == Binding::None
                && model.saved_optimizer != SavedOptimizer::NeverBuilt;
        }
        Transition::Tie(_) => model.untied = false,
        Transition::BuildOptimizer(_) => model.optimizer = Binding::Live,
        Transition::Start { .. } => model.started = true,
        Transition::Pause(_) => model.paused = true,
        Transition::Unpause(_) => model.paused = false,
        Transition::Sleep { .. } | Transition::Release { .. } => {
            let is_dropped =
                change_of(Part::Weights).is_some_and(|c| c.frees_card() && !c.to.exists());
            model.buffers_lost |= spec.derived_buffers && is_dropped;
            if change_of(Part::Kv).is_some() {
                model.cache = None;
            }
        }
        Transition::Generate(_) | Transition::GenerateAsync(_) | Transition::Validate(_)
            if spec.is_engine() =>
        {
            model.cache = model.cache.or(Some(model.lag));
        }
        Transition::Clip(_) => model.grads_clipped = true,
        Transition::Backward { .. } | Transition::Step(_) => model.grads_clipped = false,
        _ => {}
    }
}

/// What a save of `model` would now hold of its optimizer's state.
fn saved_optimizer(spec: &ModelSpec, model: &ModelState) -> SavedOptimizer {
    if model.optimizer_dropped {
        SavedOptimizer::Dropped
    } else if spec.role.is_trained() && model.optimizer == Binding::None {
        SavedOptimizer::NeverBuilt
    } else {
        SavedOptimizer::Whole
    }
}

fn begin_batch(state: &mut State) {
    state.has_batch = true;
    for model in &mut state.models {
        model.changed_in_batch = false;
        for lag in model.lags() {
            lag.counts_current = false;
        }
    }
}

fn note_update(spec: &Spec, state: &mut State, updated: ModelId, batches: u8) {
    if let Some(model) = state.model_mut(updated) {
        model.trained = true;
        model.changed_in_batch = true;
    }
    for (engine, model) in engines_of(spec, state, updated) {
        for lag in model.lags() {
            if batches > 1 || !lag.counts_current {
                let ceiling = engine.max_lag.saturating_add(1);
                lag.batches = lag.batches.saturating_add(batches).min(ceiling);
            }
            // With no `generate` to mark where batches end, each step counts as one.
            lag.counts_current = !spec.supplied_batches;
        }
    }
}
