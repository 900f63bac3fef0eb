//! What an engine finds on its GPUs when it starts, which decides the size of SGLang's KV pool.
//!
//! The machine's sizes are fixed, so the schedule is first run up to the engine's `start`.

use shardlock_core::{Bytes, Cursor, Machine, ModelId, Next, Op, Part, Transition};
use shardlock_model::memory::{EngineKind, Term};

use super::model::{Model, ModelKind};
use crate::range::{End, Range};
use crate::ranks::{GroupKind, RankGroup};
use crate::schedule::{Schedule, Section};

/// Far more moves than any job makes before it has started its engines.
const MOVES_MAX: usize = 1 << 16;

/// What the GPUs of one copy of an engine hold just before it starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Found {
    pub(crate) fullest: Bytes,
    pub(crate) emptiest: Bytes,
}

/// The engines whose pools follow free memory, in the order in which `schedule` first starts them.
pub(crate) fn engines(models: &[Model], schedule: &Schedule) -> Vec<ModelId> {
    let mut engines = Vec::new();
    for op in schedule.init.iter().chain(&schedule.step) {
        if let Op::Do(Transition::Start { engine, .. }) = *op
            && let Some(Model { kind: ModelKind::Engine(settings), .. }) =
                models.get(engine.index())
            && settings.kind == EngineKind::Sglang
            && !engines.contains(&engine)
        {
            engines.push(engine);
        }
    }
    engines
}

/// The ops of `schedule` up to the last that starts one of those engines, if any does.
pub(crate) fn lead(models: &[Model], schedule: &Schedule) -> Option<Vec<Op>> {
    let last = *engines(models, schedule).last()?;
    let starts =
        |op: &Op| matches!(op, Op::Do(Transition::Start { engine, .. }) if *engine == last);
    let ops = || schedule.init.iter().chain(&schedule.step);
    Some(ops().take(ops().position(starts)? + 1).copied().collect())
}

/// What `engine` finds on each class of rank.
pub(crate) fn found(
    engine: ModelId,
    models: &[Model],
    groups: &[RankGroup],
    schedule: &Schedule,
) -> Vec<Range<Found>> {
    let classes = groups.iter().filter(|group| group.kind() == GroupKind::Class);
    let held: Vec<Range<Bytes>> = classes
        .map(|class| Range::from_fn(|end| held(engine, models, class.machine(end), schedule, end)))
        .collect();
    let spec = groups.first().map(|group| group.spec(End::Low));
    let sizes = spec.and_then(|spec| {
        let model = spec.model(engine)?;
        Some((spec.pools.get(model.pool.index())?.ranks, model.shards))
    });
    let (ranks, in_engine) = sizes.unwrap_or((1, 1));
    (0..held.len())
        .map(|class| {
            let peers = peers(class, held.len(), ranks.into(), in_engine.into());
            let peers = || held.iter().take(*peers.end() + 1).skip(*peers.start());
            Range::from_fn(|end| Found {
                fullest: peers().map(|it| it.at(end)).max().unwrap_or_default(),
                emptiest: peers().map(|it| it.at(end)).min().unwrap_or_default(),
            })
        })
        .collect()
}

/// The classes that share an engine with `class`, where engines and classes each take equal runs of
/// a pool's `ranks`.
fn peers(
    class: usize,
    classes: usize,
    ranks: u64,
    in_engine: u64,
) -> std::ops::RangeInclusive<usize> {
    let in_class = (ranks / classes.max(1) as u64).max(1);
    let in_engine = in_engine.max(1);
    let first = class as u64 * in_class / in_engine * in_engine;
    let last = ((class as u64 + 1) * in_class).next_multiple_of(in_engine) - 1;
    (first / in_class) as usize..=(last / in_class) as usize
}

/// What a GPU of `machine` holds just before `engine` starts.
fn held(
    engine: ModelId,
    models: &[Model],
    machine: &Machine,
    schedule: &Schedule,
    end: End,
) -> Bytes {
    let machine = run_to_start(engine, machine, schedule);
    let spec = machine.spec();
    let Some(pool) = spec.model(engine).map(|model| model.pool) else { return Bytes::ZERO };
    let trainers = || spec.each_model().filter(|(_, it)| it.pool == pool && !it.is_engine());
    let is_built = |id: ModelId| machine.part(id.part(Part::Weights)).exists();
    // The pool's floor is the trainer's process, of which some or all is yet to come.
    let later = if trainers().next().is_some() && !trainers().any(|(id, _)| is_built(id)) {
        spec.pools.get(pool.index()).map_or(Bytes::ZERO, |pool| pool.floor)
    } else {
        // NCCL allocates for a group when that is first used.
        let lazy = (end == End::High).then_some(Term::Communicators);
        let terms = [Term::GatheredRoot, Term::Optimizer, Term::PersistentWeights];
        let sized = trainers().filter_map(|(id, _)| Some(models.get(id.index())?.sized.get(end)));
        sized.flat_map(|it| terms.into_iter().chain(lazy).map(|term| it.lasting_bytes(term))).sum()
    };
    machine.gpu_bytes(pool) - later
}

fn run_to_start(engine: ModelId, machine: &Machine, schedule: &Schedule) -> Machine {
    let mut machine = machine.unbounded();
    for step in [0, 1] {
        let ops = schedule.ops(Section::of_step(step));
        let mut cursor = Cursor::default();
        for _ in 0..MOVES_MAX {
            match cursor.next(ops, step, &machine) {
                Ok(Next::Do { transition: Transition::Start { engine: it, .. }, .. })
                    if it == engine =>
                {
                    return machine;
                }
                // The check of the job reports a move that is refused.
                Ok(Next::Do { transition, .. }) => drop(machine.apply(transition)),
                Ok(Next::Choice { .. }) => cursor.enter(),
                Ok(Next::Done) | Err(_) => break,
            }
        }
    }
    machine
}
