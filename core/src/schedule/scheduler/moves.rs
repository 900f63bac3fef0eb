//! From a plan to single moves. Each is chosen from the machine's state as it is now, so the
//! same code starts a job, runs it, and brings it back after a detour.

use core::cmp::Reverse;

use super::slots::Slots;
use super::{Point, Scheduler};
use crate::machine::ledger::at;
use crate::machine::state::{Binding, ModelState};
use crate::rules::not_resident::works_on_host;
use crate::{Access, Bytes, CardCopy, Change, Contents, Effects, Facts, HostCopy, Machine};
use crate::{ModelId, ModelSpec, Part, PartId, Pending, Placement, Rule, Transition};

/// Where the plan wants the parts.
#[derive(Clone, Copy)]
struct Goal<'a> {
    scheduler: &'a Scheduler,
    machine: &'a Machine,
    slot: usize,
    /// The boundary that comes next.
    boundary: usize,
    /// Moves may be left under way. Only the slot's own work has been planned beside them.
    overlaps: bool,
}

impl Scheduler {
    /// The next move that brings `machine` to a place in the cycle, or `None` when it is there.
    pub fn next_move_to(&self, machine: &Machine, point: Point) -> Option<Transition> {
        let goal = self.goal(machine, point);
        let work =
            if let Point::Before(slot) = point { self.cycle.get(slot).copied() } else { None };
        let next = tidy(machine, |id| goal.lets_run(id))
            .or_else(|| goal.departure())
            .or_else(|| goal.start_up())
            .or_else(|| goal.arrival())
            .or_else(|| goal.early_arrival())
            .or_else(|| tidy(machine, |id| goal.is_hidden(id)));
        trim_before(machine, next.or(work)?).or(next)
    }

    /// The next move that makes `work` possible where the cycle stands, whether or not it is in
    /// the cycle. It brings what is missing, and evicts only while something does not fit.
    ///
    /// `None` means that no move helps: either the work can run, or `begin` will say why not.
    pub fn next_move_outside(&self, machine: &Machine, work: Transition) -> Option<Transition> {
        let goal = Goal { overlaps: false, ..self.goal(machine, Point::Before(self.position)) };
        if let Some(next) = tidy(machine, |_| false) {
            return Some(next);
        }
        let mut effects = Effects::empty(work, &machine.spec);
        machine.work_out(&mut effects).ok()?;
        if effects.changes.iter().any(|change| !is_set_up(machine, change.part.model)) {
            return goal.departure().or_else(|| goal.start_up());
        }
        let next = match machine.check(work) {
            Err(missing) if missing.rule == Rule::NotResident => {
                let id = missing.part?;
                let reads_host = |c: &Change| c.part == id && c.access == Access::ReadHost;
                let is_content_there = |c: &Change| c.part == id && works_on_host(work, c);
                let arrival = arrive(machine, id, true);
                // A split part that could be whole in either place comes back only if it has room.
                let must_leave = effects.changes.iter().any(reads_host)
                    || machine.part(id).is_split()
                        && effects.changes.iter().any(is_content_there)
                        && arrival.is_none_or(|arrival| machine.check(arrival).is_err());
                if !must_leave {
                    arrival?
                } else if machine.part(id).holds_card() {
                    depart(machine, id, false)
                } else {
                    return None;
                }
            }
            _ => work,
        };
        trim_before(machine, next)
            .or_else(|| evict_for(machine, next, &effects))
            .or((next != work).then_some(next))
    }

    fn goal<'a>(&'a self, machine: &'a Machine, point: Point) -> Goal<'a> {
        let (slot, boundary) = match point {
            Point::Before(slot) => (slot, slot),
            Point::After(slot) => (slot, self.after(slot)),
        };
        Goal { scheduler: self, machine, slot, boundary, overlaps: point == Point::Before(slot) }
    }
}

impl Goal<'_> {
    fn wants(&self, id: PartId) -> bool {
        !self.scheduler.route(id).away.has(self.slot)
    }

    fn is_dead(&self, engine: ModelId) -> bool {
        self.scheduler.route(engine.part(Part::Weights)).dead.has(self.boundary)
    }

    /// Whether the part's move is meant to go on through this slot.
    fn is_hidden(&self, id: PartId) -> bool {
        let route = self.scheduler.route(id);
        self.overlaps
            && match self.machine.part(id).pending {
                Some(Pending::Offload) => route.late.has(self.slot),
                Some(Pending::Onload { .. }) => route.early.has(self.slot),
                _ => false,
            }
    }

    /// An onload that is due need not end before the other moves begin.
    fn lets_run(&self, id: PartId) -> bool {
        let is_arriving = matches!(self.machine.part(id).pending, Some(Pending::Onload { .. }));
        self.is_hidden(id) || is_arriving && self.wants(id)
    }

    /// What a move in chunks sends. The executor runs an offload of that kind beside an onload that
    /// follows it, so the longest of each are put next to each other.
    fn sent_in_chunks(&self, id: PartId, transition: Transition) -> Bytes {
        let effects = self.machine.spec.moves_in_chunks(id).then(|| self.machine.check(transition));
        effects.and_then(Result::ok).map_or(Bytes::ZERO, |effects| effects.traffic.total())
    }

    /// Those in the background come last, so that they hold up no other.
    fn departure(&self) -> Option<Transition> {
        let due = self.machine.spec.parts().filter_map(|id| Some((id, self.departure_of(id)?)));
        let first = due.min_by_key(|&(id, it)| (self.leaves_late(id), self.sent_in_chunks(id, it)));
        first.map(|(_, departure)| departure)
    }

    fn leaves_late(&self, id: PartId) -> bool {
        self.overlaps && self.scheduler.route(id).late.has(self.slot)
    }

    fn departure_of(&self, id: PartId) -> Option<Transition> {
        let part = self.machine.part(id);
        if self.wants(id) || !part.holds_card() || !is_set_up(self.machine, id.model) {
            return None;
        }
        if part.pending.is_some() || self.scheduler.route(id).early.has(self.slot) {
            return None;
        }
        let asynchronous = self.leaves_late(id);
        let mut splits = self.scheduler.splits.iter();
        match splits.find(|&&(split, away, _)| split == id && away.has(self.slot)) {
            Some(&(.., chunks)) if part.absent_chunks >= chunks => None,
            Some(&(.., chunks)) => {
                Some(Transition::OffloadChunks { part: id, chunks, asynchronous })
            }
            None if asynchronous => {
                Some(Transition::Offload { target: self.machine.spec.target(id), asynchronous })
            }
            None => Some(depart(self.machine, id, self.is_dead(id.model))),
        }
    }

    fn arrival(&self) -> Option<Transition> {
        let due = self.machine.spec.parts().filter_map(|id| Some((id, self.arrival_of(id)?)));
        due.min_by_key(|&(id, it)| Reverse(self.sent_in_chunks(id, it))).map(|(_, arrival)| arrival)
    }

    /// An onload that runs in the background, ahead of the work that needs it.
    fn early_arrival(&self) -> Option<Transition> {
        self.machine.spec.parts().filter(|_| self.overlaps).find_map(|id| {
            let route = Some(self.scheduler.route(id)).filter(|it| it.early.has(self.slot))?;
            let present = Slots::below(self.scheduler.cycle.len()).without(route.away);
            match arrive(self.machine, id, route.kept.has(present.next(self.slot)?))? {
                Transition::Onload { target, keep_host, .. } => {
                    Some(Transition::Onload { target, keep_host, asynchronous: true })
                }
                _ => None,
            }
        })
    }

    fn arrival_of(&self, id: PartId) -> Option<Transition> {
        let keep_host = self.scheduler.route(id).kept.has(self.slot);
        arrive(self.machine, id, keep_host).filter(|_| self.wants(id))
    }

    /// Engines start first, while the GPU is empty. Then come the models that belong on the
    /// GPU, each leaving the host before the next is read.
    fn start_up(&self) -> Option<Transition> {
        let Machine { spec, state, .. } = self.machine;
        let models =
            || spec.each_model().zip(&state.models).map(|((id, spec), state)| (id, spec, state));
        if let Some((engine, ..)) =
            models().find(|(_, spec, state)| spec.is_engine() && !state.started)
        {
            let start = Transition::Start { engine, dummy: self.is_dead(engine) };
            let mut effects = Effects::empty(start, spec);
            self.machine.work_out(&mut effects).ok()?;
            return evict_for(self.machine, start, &effects).or(Some(start));
        }
        let is_due = |id: ModelId, spec: &ModelSpec| {
            self.wants(id.part(Part::Weights)) && !spec.streams(Part::Weights)
        };
        let unready = models().filter(|&(id, ..)| !is_set_up(self.machine, id));
        let (id, spec, state) = unready.min_by_key(|&(id, spec, state)| {
            (!state.part(Part::Weights).exists(), !is_due(id, spec))
        })?;
        let next = self.set_up(id, spec, state);
        // Only a load adds to the host, so what is waiting there goes to the GPU first.
        self.arrival().filter(|_| !state.part(Part::Weights).exists()).or(Some(next))
    }

    fn set_up(&self, id: ModelId, spec: &ModelSpec, state: &ModelState) -> Transition {
        let weights = state.part(Part::Weights);
        let load = Transition::Load { model: id, by: HostCopy::Shard };
        match weights.placement() {
            // With no room on the host, the rows go straight from the source to the GPU.
            Placement::Meta
                if self.machine.check(load).is_err_and(|v| v.rule == Rule::HostOverBudget)
                    && !spec.streams(Part::Weights) =>
            {
                Transition::Shard(id)
            }
            Placement::Meta => load,
            Placement::Cpu(HostCopy::Whole | HostCopy::WholePerGroup) | Placement::FullGpu => {
                Transition::Shard(id)
            }
            _ if weights.contents == Contents::Undefined && !state.trained => Transition::Fill(id),
            _ if state.untied => Transition::Tie(id),
            _ => Transition::BuildOptimizer(id),
        }
    }
}

/// Whether a model needs nothing more than to be moved. What was trained and then lost is the
/// caller's to resume, so it counts as set up.
fn is_set_up(machine: &Machine, id: ModelId) -> bool {
    let (Some(spec), Some(state)) = (machine.spec.model(id), machine.state.models.get(id.index()))
    else {
        return true;
    };
    if spec.is_engine() {
        return state.started;
    }
    let weights = state.part(Part::Weights);
    matches!(weights.placement(), Placement::ShardedGpu | Placement::Cpu(HostCopy::Shard))
        && (weights.contents != Contents::Undefined || state.trained)
        && !state.untied
        && (!spec.role.is_trained() || state.optimizer == Binding::Live)
}

/// Ends whatever would get in the way of a move, and mends what the last one broke.
fn tidy(machine: &Machine, may_go_on: impl Fn(PartId) -> bool) -> Option<Transition> {
    machine.spec.parts().find_map(|id| match machine.part(id) {
        part if part.pending.is_some() && may_go_on(id) => None,
        part if part.pending.is_some() => Some(Transition::Wait(Some(machine.spec.target(id)))),
        part if part.card == Some(CardCopy::Gathered) => Some(Transition::Reshard(id.model)),
        part if id.part == Part::Grads && part.exists() && !part.has_values() => {
            Some(Transition::Discard(id.into()))
        }
        _ if has_lost_buffers(machine, id) => Some(Transition::RebuildBuffers(id.model)),
        _ => None,
    })
}

fn has_lost_buffers(machine: &Machine, id: PartId) -> bool {
    id.part == Part::Weights
        && machine.state.models.get(id.model.index()).is_some_and(|model| model.buffers_lost)
        && machine.check(Transition::RebuildBuffers(id.model)).is_ok()
}

fn depart(machine: &Machine, id: PartId, deep: bool) -> Transition {
    let Some(engine) = machine.spec.model(id.model).filter(|model| model.is_engine()) else {
        return Transition::offload(machine.spec.target(id));
    };
    let is_half_asleep = engine.parts().any(|part| !machine.part(id.model.part(part)).is_on_card());
    if engine.strict_moves && is_half_asleep {
        Transition::Release { part: id, deep: deep && id.part == Part::Weights }
    } else {
        Transition::Sleep { engine: id.model, deep }
    }
}

/// The move that brings a part to the GPU, if it is somewhere that one can bring it from.
fn arrive(machine: &Machine, id: PartId, keep: bool) -> Option<Transition> {
    let (model, pool) = machine.spec.placed(id.model)?;
    let part = machine.part(id);
    // The option is spelt out only where it changes anything.
    let keep_host =
        (part.host.is_some() && keep != model.keeps_host_copy(id.part, pool)).then_some(keep);
    match part.placement() {
        Placement::Meta | Placement::Cpu(_) if model.is_engine() => {
            Some(Transition::Wake { target: id.into(), keep_host })
        }
        Placement::Cpu(HostCopy::Shard) if !model.streams(id.part) => Some(Transition::Onload {
            target: machine.spec.target(id),
            asynchronous: false,
            keep_host,
        }),
        _ => None,
    }
}

/// An engine cannot use the trainer's cached blocks, so they go back before it takes anything.
fn trim_before(machine: &Machine, next: Transition) -> Option<Transition> {
    let engine = machine.spec.model(next.model()?).filter(|model| model.is_engine())?;
    let is_in_the_way = !matches!(next, Transition::Sleep { .. } | Transition::Release { .. })
        && at(&machine.state.cached, engine.pool) > Bytes::ZERO;
    is_in_the_way.then_some(Transition::Trim)
}

/// If `next` does not fit, the cheapest way to free something that `work` does not use.
fn evict_for(machine: &Machine, next: Transition, work: &Effects) -> Option<Transition> {
    let overflow =
        machine.check(next).err().filter(|violation| violation.rule == Rule::GpuOverBudget)?;
    let Facts::Budget { pool, .. } = overflow.facts else { return None };
    let access =
        |id| work.changes.iter().find(|change| change.part == id).map(|change| change.access);
    let idle = machine.spec.parts().filter(|&id| {
        machine.spec.is_in(id.model, pool) && machine.part(id).holds_card() && access(id).is_none()
    });
    let evictions = idle.filter_map(|id| {
        // Weights that are about to be replaced, or hold nothing, need not go to the host.
        let weights = id.model.part(Part::Weights);
        let is_replaced = access(weights) == Some(Access::Overwrite)
            && work.transition.adapter_receiver(&machine.spec).is_none();
        let eviction = depart(
            machine,
            id,
            is_replaced || machine.part(weights).contents == Contents::Undefined,
        );
        let copied = machine.check(eviction).ok()?.traffic.total();
        let freed = machine.spec.model(id.model)?.size(id.part).shard;
        Some((copied > Bytes::ZERO, Reverse(freed), id, eviction))
    });
    evictions
        .min_by_key(|&(copies, freed, id, _)| (copies, freed, id))
        .map(|(.., eviction)| eviction)
}
