//! What a patient trainer does about a refusal.

use shardlock_core::{Transition as T, *};

use crate::ChoiceSource;

/// A transition that brings `goal` closer, if there is one.
pub(super) fn recovery_step(
    machine: &Machine,
    goal: T,
    violation: &Violation,
    choices: &mut ChoiceSource<'_>,
) -> Option<T> {
    let spec = machine.spec();
    if let (Facts::Budget { pool, .. }, None) = (violation.facts, violation.part) {
        return make_room(machine, pool, violation.rule, choices);
    }
    let at @ PartId { model: id, part } = violation.part?;
    let model = spec.model(id)?;
    let sync = model.serves.map(|actor| T::sync(actor, id));
    let refill =
        if model.server { T::Reload { engine: id, checkpoint: false } } else { T::Fill(id) };
    Some(match (violation.rule, part) {
        (Rule::UnshardedReload, _) => T::Shard(id),
        (Rule::ModeConflict, Part::Grads) if matches!(goal, T::Backward { .. }) => {
            T::Discard(at.into())
        }
        // Another model is in the buffer.
        (Rule::ModeConflict, Part::Weights) if goal.model() != Some(id) => {
            if machine.part(at).pending.is_some() {
                T::Wait(Some(at.into()))
            } else {
                T::offload(at)
            }
        }
        (Rule::GenerationInFlight, _) => choices.pick([T::Abort(id), T::Wait(Some(at.into()))]),
        (Rule::RedundantMove, _) if matches!(goal, T::Sleep { .. }) => T::wake(at),
        (Rule::PausedTrainer, _) => T::Unpause(model.swaps_into.unwrap_or(id)),
        (Rule::StaleBackup, Part::Grads) => T::Discard(at.into()),
        (Rule::StaleBackup, _) => T::Backup(id),
        (Rule::WrongAdapter, _) => sync.unwrap_or(T::Unmerge(id)),
        (Rule::CopyInFlight, _) if machine.part(at).pending.is_none() => return None,
        (Rule::CopyInFlight | Rule::SaveInFlight, _) => T::Wait(Some(at.into())),
        (Rule::LeftGathered, _) => T::Reshard(id),
        (Rule::NotResident, _) if machine.part(at).is_on_card() && model.is_engine() => {
            T::Sleep { engine: id, deep: false }
        }
        (Rule::NotResident, _) if machine.part(at).is_on_card() => T::offload(at),
        (Rule::NotResident, _) if machine.part(at).is_split() && choices.one_in(2) => {
            T::offload(at)
        }
        (Rule::NotResident, _) => bring(machine, at, model, choices)?,
        (Rule::UndefinedWeights, _) if machine.part(at).contents != Contents::Undefined => {
            T::RebuildBuffers(id)
        }
        (Rule::UndefinedWeights, Part::Grads) => T::Discard(at.into()),
        (Rule::UndefinedWeights, Part::Kv) => T::Sleep { engine: id, deep: false },
        (Rule::LostUpdate, Part::Optimizer)
            if refuses(machine, T::ResetOptimizer(id), Rule::IllegalTransition) =>
        {
            T::BuildOptimizer(id)
        }
        (Rule::UndefinedWeights | Rule::LostUpdate, Part::Optimizer) => T::ResetOptimizer(id),
        (Rule::UndefinedWeights, _) => sync.unwrap_or(refill),
        (Rule::BrokenTie, _) => T::Tie(id),
        (Rule::LostUpdate, _) if model.server => T::sync(ModelId(0), id),
        (Rule::LostUpdate, _) if machine.part(at).contents == Contents::Source => T::Resume(id),
        (Rule::LostUpdate, _) => T::Save { model: id, mode: SaveMode::Blocking },
        (Rule::StaleRollout, _) => {
            let mut options = SyncOptions::default();
            options.keep_kv = choices.one_in(2);
            T::Sync { from: model.serves?, to: id, options }
        }
        (Rule::StaleKv, _) => sync?,
        (Rule::StaleOptimizer | Rule::StepOrder, Part::Optimizer) => T::BuildOptimizer(id),
        (Rule::StepOrder, _) if refuses(machine, T::backward(id), Rule::StepOrder) => {
            T::Discard(at.into())
        }
        (Rule::StepOrder, _) if !refuses(machine, T::Clip(id), Rule::StepOrder) => T::Clip(id),
        (Rule::StepOrder, _) => T::backward(id),
        (Rule::PhaseOrder, _) => {
            let engine = spec.each_model().find(|(_, model)| model.serves.is_some());
            T::Generate(engine.map_or(ModelId(0), |(id, _)| id))
        }
        (Rule::WrongRole, _) if goal == T::forward(id) && model.serves.is_none() => refill,
        _ => return None,
    })
}

fn refuses(machine: &Machine, transition: T, rule: Rule) -> bool {
    machine.check(transition).is_err_and(|violation| violation.rule == rule)
}

fn bring(
    machine: &Machine,
    at: PartId,
    model: &ModelSpec,
    choices: &mut ChoiceSource<'_>,
) -> Option<T> {
    let id = at.model;
    if model.is_engine() {
        let start = T::Start { engine: id, dummy: choices.one_in(4) };
        return Some(if refuses(machine, start, Rule::IllegalTransition) {
            T::wake(at)
        } else {
            start
        });
    }
    Some(match machine.part(at).placement() {
        Placement::Meta if !at.part.is_parameters() => return None,
        Placement::Meta if model.parameters().any(|part| machine.part(id.part(part)).exists()) => {
            T::Discard(id.into())
        }
        Placement::Meta => choices.pick([T::load(id), T::load(id), T::Shard(id)]),
        _ if model.streams(at.part) => T::Shard(id),
        _ => T::onload(at),
    })
}

fn make_room(
    machine: &Machine,
    pool: PoolId,
    rule: Rule,
    choices: &mut ChoiceSource<'_>,
) -> Option<T> {
    let on_host = rule == Rule::HostOverBudget;
    let holding = if on_host {
        choices.among(machine.host_holdings(pool))
    } else {
        choices.among(machine.gpu_holdings(pool))
    };
    Some(match holding?.holder {
        Holder::Part(at) if machine.spec().model(at.model)?.is_engine() => {
            T::Sleep { engine: at.model, deep: on_host }
        }
        Holder::Part(at) if on_host => T::Discard(at.into()),
        Holder::Part(at) => T::offload(at),
        Holder::StagedSave(_) => T::Wait(None),
        Holder::Generation(engine) => T::Abort(engine),
        _ => T::Trim,
    })
}
