//! What a finished transition means for training, beyond the parts that it changed: batches,
//! lags, ties and the optimizer's binding.

use crate::state::{Binding, Lag};
use crate::{Change, Effects, ModelId, Part, Spec, State, Transition};

pub(crate) fn advance(spec: &Spec, state: &mut State, effects: &Effects) {
    match effects.transition {
        Transition::Generate(_) => begin_batch(state),
        Transition::Step(id) => note_update(spec, state, id, 1),
        // Nobody knows how far a checkpoint is from what an engine holds.
        Transition::Resume(id) => note_update(spec, state, id, u8::MAX),
        Transition::Run(_) => {
            for change in effects.changes.iter().filter(|change| rewrites_parameters(change)) {
                note_update(spec, state, change.part.model, 1);
            }
        }
        Transition::Sync { to, options, .. } => {
            if let Some(receiver) = state.model_mut(to) {
                receiver.lag = Lag::default();
                receiver.cache = receiver.cache.filter(|_| options.keep_kv);
            }
        }
        _ => {}
    }
    advance_subject(spec, state, effects);
}

pub(crate) fn rewrites_parameters(change: &Change) -> bool {
    change.writes() && change.part.part.is_parameters()
}

fn advance_subject(spec: &Spec, state: &mut State, effects: &Effects) {
    let Some(id) = effects.transition.model() else { return };
    let (Some(spec), Some(model)) = (spec.model(id), state.model_mut(id)) else { return };
    let change_of = |part: Part| effects.changes.iter().find(|change| change.part.part == part);
    match effects.transition {
        Transition::Load { .. } | Transition::Shard(_) | Transition::Discard(_) => {
            if model.optimizer == Binding::Live && change_of(spec.trained_part()).is_some() {
                model.optimizer = Binding::Stale;
            }
            if let Some(weights) = change_of(Part::Weights) {
                let from_meta = !weights.from.exists();
                model.untied =
                    spec.tied && from_meta && effects.transition == Transition::Shard(id);
            }
        }
        Transition::Tie(_) => model.untied = false,
        Transition::BuildOptimizer(_) => model.optimizer = Binding::Live,
        Transition::Start { .. } => model.started = true,
        Transition::Sleep { .. } => model.cache = None,
        Transition::Generate(_) | Transition::Validate(_) if spec.is_engine() => {
            model.cache = model.cache.or(Some(model.lag));
        }
        Transition::Clip(_) => model.grads_clipped = true,
        Transition::Backward { .. } | Transition::Step(_) => model.grads_clipped = false,
        _ => {}
    }
}

fn begin_batch(state: &mut State) {
    state.has_batch = true;
    for model in &mut state.models {
        model.changed_in_batch = false;
        model.lag.counts_current = false;
        if let Some(cache) = &mut model.cache {
            cache.counts_current = false;
        }
    }
}

fn note_update(spec: &Spec, state: &mut State, updated: ModelId, batches: u8) {
    if let Some(model) = state.model_mut(updated) {
        model.trained = true;
        model.changed_in_batch = true;
    }
    let engines = spec.models.iter().zip(&mut state.models);
    for (engine, model) in engines.filter(|(engine, _)| engine.serves == Some(updated)) {
        for lag in core::iter::once(&mut model.lag).chain(&mut model.cache) {
            if batches > 1 || !lag.counts_current {
                let ceiling = engine.max_lag.saturating_add(1);
                lag.batches = lag.batches.saturating_add(batches).min(ceiling);
            }
            // With no `generate` to mark where batches end, each step counts as one.
            lag.counts_current = !spec.supplied_batches;
        }
    }
}
