//! Bytes on each GPU and each host node, and what a transition adds to them at its peak.

use crate::limits::POOLS_MAX;
use crate::machine::traffic::traffic;
use crate::{Allocator, Bytes, CardCopy, Change, Cost, Effects, HostCopy, ModelId};
use crate::{Contents, Size, Sizes, Transition};
use crate::{ModelSpec, Part, PartId, PartState, Pool, PoolId, Role, SaveMode, Spec, State};

/// Bytes in one pool. Engines are apart because they cannot reuse the trainer's cached blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Demand {
    pub(crate) trainer: Bytes,
    pub(crate) engines: Bytes,
    /// On one node, for all of the pool's ranks there.
    pub(crate) host: Bytes,
}

impl Demand {
    fn gpu(&mut self, model: &ModelSpec) -> &mut Bytes {
        if model.is_engine() { &mut self.engines } else { &mut self.trainer }
    }

    /// Stands for a ticket's `serial` and `demands`, where there is no room to keep them.
    pub(crate) fn fingerprint(serial: u64, demands: &[Self]) -> u64 {
        let mut sum = serial;
        for (pool, demand) in (0..).zip(demands).filter(|&(_, &it)| it != Self::default()) {
            for word in [pool, demand.trainer.0, demand.engines.0, demand.host.0] {
                // Any large odd factor makes the sum depend on the order of its terms.
                sum = (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            }
        }
        sum
    }

    fn combine(&mut self, other: Self, operator: fn(Bytes, Bytes) -> Bytes) {
        self.trainer = operator(self.trainer, other.trainer);
        self.engines = operator(self.engines, other.engines);
        self.host = operator(self.host, other.host);
    }
}

/// Running totals of what a [`State`] holds and of what open tickets have been promised.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ledger {
    pub(crate) live: [Demand; POOLS_MAX],
    pub(crate) promised: [Demand; POOLS_MAX],
}

impl Ledger {
    /// Counts everything that `state` holds.
    pub(crate) fn of(spec: &Spec, state: &State) -> Self {
        let mut ledger = Self::default();
        for id in spec.parts() {
            ledger.replace(spec, id, PartState::META, state.part(id));
        }
        for (model, held) in spec.models.iter().zip(&state.models) {
            if let Some(live) = ledger.live.get_mut(model.pool.index()) {
                live.host += held.staged;
                if held.grads_unreduced {
                    live.trainer += unreduced_bytes(spec, model);
                }
                if held.started {
                    live.engines += model.floor;
                }
                if held.is_generating() {
                    live.engines += generation_bytes(spec, model);
                }
            }
        }
        ledger
    }

    pub(crate) fn replace(&mut self, spec: &Spec, id: PartId, from: PartState, to: PartState) {
        let Some((model, pool)) = spec.placed(id.model) else { return };
        let Some(live) = self.live.get_mut(model.pool.index()) else { return };
        let gpu = |state| gpu_bytes(model, pool, id.part, state);
        let host = |state| host_bytes(model, pool, id.part, state);
        *live.gpu(model) = *live.gpu(model) - gpu(from) + gpu(to);
        live.host = live.host - host(from) + host(to);
    }

    pub(crate) fn promise(&mut self, demands: &[Demand; POOLS_MAX]) {
        for (sum, &d) in self.promised.iter_mut().zip(demands) {
            sum.combine(d, |a, b| a + b);
        }
    }

    pub(crate) fn release(&mut self, demands: &[Demand; POOLS_MAX]) {
        for (sum, &d) in self.promised.iter_mut().zip(demands) {
            sum.combine(d, |a, b| a - b);
        }
    }

    /// What a GPU of `id` holds with `extra` on top.
    pub(crate) fn gpu_total(&self, spec: &Spec, state: &State, id: PoolId, extra: Demand) -> Bytes {
        let Some(pool) = spec.pools.get(id.index()) else { return Bytes::ZERO };
        let live = at(&self.live, id);
        let promised = at(&self.promised, id);
        // The trainer reuses its cached blocks, and its allocator frees them before giving up.
        let trainer = live.trainer + (promised.trainer + extra.trainer).max(at(&state.cached, id));
        let engines = live.engines + promised.engines + extra.engines;
        pool.floor + at(&state.leaked, id) + trainer + engines
    }

    /// What each node holds with `extra` on top.
    pub(crate) fn host_totals(
        &self,
        spec: &Spec,
        extra: &[Demand; POOLS_MAX],
    ) -> [Bytes; POOLS_MAX] {
        let mut totals = [Bytes::ZERO; POOLS_MAX];
        for (id, pool) in spec.each_pool() {
            if let Some(total) = totals.get_mut(usize::from(pool.node)) {
                *total +=
                    at(&self.live, id).host + at(&self.promised, id).host + at(extra, id).host;
            }
        }
        totals
    }

    /// Fills in what `effects` take: traffic, costs and peaks.
    pub(crate) fn price(&self, spec: &Spec, state: &State, effects: &mut Effects) {
        for change in &effects.changes {
            let Some((model, pool)) = spec.placed(change.part.model) else { continue };
            effects.traffic += traffic(spec, model, pool, effects.transition, change);
            if let Some(demand) = effects.demands.get_mut(model.pool.index()) {
                add_growth(demand, model, pool, change);
            }
        }
        price_transients(spec, state, effects);
        for ((id, _), peak) in spec.each_pool().zip(&mut effects.gpu_peaks) {
            *peak = self.gpu_total(spec, state, id, at(&effects.demands, id));
        }
        let hosts = self.host_totals(spec, &effects.demands);
        effects.host_peak = hosts.into_iter().max().unwrap_or_default();
    }

    /// The most that each pool's caching allocator has had to hold, open tickets included.
    pub(crate) fn high_water(&self, spec: &Spec, state: &State) -> [Bytes; POOLS_MAX] {
        let mut marks = [Bytes::ZERO; POOLS_MAX];
        for ((id, pool), mark) in spec.each_pool().zip(&mut marks) {
            if pool.allocator == Allocator::Caching {
                let above = at(&self.promised, id).trainer.max(at(&state.cached, id));
                *mark = at(&self.live, id).trainer + above;
            }
        }
        marks
    }
}

pub(crate) fn at<T: Copy + Default>(per_pool: &[T; POOLS_MAX], id: PoolId) -> T {
    per_pool.get(id.index()).copied().unwrap_or_default()
}

/// The size of `part` in `state`. An optimizer has only its master weights until its first step.
pub(crate) fn held_size(model: &ModelSpec, part: Part, state: PartState) -> Size {
    if part == Part::Optimizer && state.contents == Contents::Source {
        return Size::split(model.sizes.built_optimizer, 1);
    }
    model.size(part)
}

pub(crate) fn gpu_bytes(model: &ModelSpec, pool: &Pool, part: Part, state: PartState) -> Bytes {
    let Some(copy) = state.card else { return head_left(model, pool, part, state.absent_chunks) };
    let size = held_size(model, part, state);
    match copy {
        CardCopy::Shard => size.shard.round_up(pool.granule),
        CardCopy::Whole => size.whole.round_up(pool.granule),
        CardCopy::Gathered => size.shard.round_up(pool.granule) + size.whole.round_up(pool.granule),
    }
}

/// What a copy or a move of a part's last `chunks` leaves out. With none, it is of the whole part.
pub(crate) fn head_left(model: &ModelSpec, pool: &Pool, part: Part, chunks: u16) -> Bytes {
    if chunks == 0 { Bytes::ZERO } else { pool.head(model.size(part).shard, chunks) }
}

pub(crate) fn host_bytes(model: &ModelSpec, pool: &Pool, part: Part, state: PartState) -> Bytes {
    let copy = host_copy_bytes(model, pool, part, state);
    if model.backs_up(part) && state.exists() {
        // The copy lies in the first buffer, unless it is more than the rank's own rows.
        let buffer = model.size(part).shard * u64::from(pool.ranks_per_node);
        return copy.max(buffer) + buffer * u64::from(model.backups - 1);
    }
    copy + host_only_bytes(model, pool, part, state)
}

/// What an optimizer that runs on the CPU holds there, wherever the rest of its state is.
fn host_only_bytes(model: &ModelSpec, pool: &Pool, part: Part, state: PartState) -> Bytes {
    if part != Part::Optimizer || !state.exists() {
        return Bytes::ZERO;
    }
    let Sizes { host_optimizer, built_host_optimizer, .. } = model.sizes;
    let bytes = if state.has_values() { host_optimizer } else { built_host_optimizer };
    bytes * u64::from(pool.ranks_per_node)
}

fn host_copy_bytes(model: &ModelSpec, pool: &Pool, part: Part, state: PartState) -> Bytes {
    let Some(copy) = state.host else { return Bytes::ZERO };
    let size = held_size(model, part, state);
    let ranks = u64::from(pool.ranks_per_node);
    match copy {
        HostCopy::Shard => (size.shard - head_left(model, pool, part, state.host_chunks)) * ranks,
        HostCopy::Whole => size.whole * ranks,
        HostCopy::WholePerGroup => size.whole * ranks.div_ceil(u64::from(model.shards).max(1)),
    }
}

pub(crate) fn unreduced_bytes(spec: &Spec, model: &ModelSpec) -> Bytes {
    let granule = spec.pools.get(model.pool.index()).map_or(Bytes::ZERO, |pool| pool.granule);
    model.unreduced_grads.round_up(granule)
}

/// What a generation in flight holds beside its engine's parts.
pub(crate) fn generation_bytes(spec: &Spec, engine: &ModelSpec) -> Bytes {
    let granule = spec.pools.get(engine.pool.index()).map_or(Bytes::ZERO, |pool| pool.granule);
    let Cost { buffers, working } = engine.costs.generate;
    buffers.round_up(granule) + working.round_up(granule)
}

/// Host memory per node for a staged copy of what `changes` read.
pub(crate) fn staged_bytes(model: &ModelSpec, pool: &Pool, changes: &[Change]) -> Bytes {
    let read = changes.iter().filter(|change| change.reads());
    read.map(|change| held_size(model, change.part.part, change.from).shard).sum::<Bytes>()
        * u64::from(pool.ranks_per_node)
}

/// What is freed is credited only afterwards, so a peak counts growth alone.
fn add_growth(demand: &mut Demand, model: &ModelSpec, pool: &Pool, change: &Change) {
    let part = change.part.part;
    let may_grow = part == Part::Optimizer;
    if change.to.card != change.from.card || may_grow {
        *demand.gpu(model) +=
            gpu_bytes(model, pool, part, change.to) - gpu_bytes(model, pool, part, change.from);
    }
    let is_pinned = model.backs_up(part);
    if change.to.host != change.from.host && !is_pinned {
        let host_only = |state| host_only_bytes(model, pool, part, state);
        demand.host += host_copy_bytes(model, pool, part, change.to)
            + (host_only(change.to) - host_only(change.from));
    } else if may_grow || is_pinned || change.to.host_chunks != change.from.host_chunks {
        demand.host +=
            host_bytes(model, pool, part, change.to) - host_bytes(model, pool, part, change.from);
    }
}

fn price_transients(spec: &Spec, state: &State, effects: &mut Effects) {
    if let Transition::Run(phase) = effects.transition {
        if let Some(phase) = spec.phases.get(phase.index()) {
            // Its buffers are needed wherever one of its parts is, such as to stream that part.
            let buffers = Cost { working: Bytes::ZERO, ..phase.cost };
            let is_used = |pool| phase.parts().iter().any(|id| spec.is_in(id.model, pool));
            for (pool, _) in spec.each_pool() {
                if pool == phase.pool {
                    charge(spec, effects, pool, phase.cost, false);
                } else if is_used(pool) {
                    charge(spec, effects, pool, buffers, false);
                }
            }
        }
        return;
    }
    let Some(id) = effects.transition.model() else { return };
    let Some((model, pool)) = spec.placed(id) else { return };
    charge(spec, effects, model.pool, cost(model, effects), model.is_engine());
    if let Transition::Sync { to, .. } = effects.transition
        && let Some(receiver) = spec.model(to).filter(|receiver| receiver.pool != model.pool)
    {
        charge(spec, effects, receiver.pool, cost(receiver, effects), receiver.is_engine());
    }
    let host = host_transient(state, id, model, pool, effects);
    if let Some(demand) = effects.demands.get_mut(model.pool.index()) {
        demand.host += host;
        let is_unreduced = state.models.get(id.index()).is_some_and(|held| held.grads_unreduced);
        match effects.transition {
            Transition::Start { .. } => demand.engines += model.floor,
            Transition::Backward { defer: true, .. } if !is_unreduced => {
                demand.trainer += unreduced_bytes(spec, model)
            }
            _ => {}
        }
    }
}

fn charge(spec: &Spec, effects: &mut Effects, id: PoolId, cost: Cost, to_engine: bool) {
    let index = id.index();
    let (Some(pool), Some(slot), Some(demand)) =
        (spec.pools.get(index), effects.costs.get_mut(index), effects.demands.get_mut(index))
    else {
        return;
    };
    slot.buffers = cost.buffers.round_up(pool.granule);
    slot.working = cost.working.round_up(pool.granule);
    *(if to_engine { &mut demand.engines } else { &mut demand.trainer }) +=
        slot.buffers + slot.working;
}

fn cost(model: &ModelSpec, effects: &Effects) -> Cost {
    let costs = &model.costs;
    match effects.transition {
        Transition::Gather(_) if effects.changes.iter().all(Change::is_idle) => Cost::default(),
        Transition::Gather(_) => {
            Cost { buffers: costs.reshape.buffers + costs.gather_or_start, ..costs.reshape }
        }
        Transition::Shard(_) | Transition::Fill(_) => costs.reshape,
        Transition::Start { .. } => Cost { buffers: costs.gather_or_start, working: Bytes::ZERO },
        Transition::Merge(_) | Transition::Unmerge(_) => costs.reshape,
        Transition::Forward { .. } => costs.forward,
        Transition::Backward { .. } => costs.backward,
        Transition::Clip(_) => costs.clip,
        Transition::Step(_) => costs.step,
        Transition::Sync { options, .. } if options.only_adapter => costs.sync_adapter,
        Transition::Sync { .. } => costs.sync,
        Transition::Validate(_) if model.role == Role::Critic => costs.forward,
        Transition::Generate(_) | Transition::GenerateAsync(_) | Transition::Validate(_) => {
            costs.generate
        }
        Transition::Save { .. } | Transition::Resume(_) => costs.checkpoint,
        _ => Cost::default(),
    }
}

fn host_transient(
    state: &State,
    id: ModelId,
    model: &ModelSpec,
    pool: &Pool,
    effects: &Effects,
) -> Bytes {
    let staging = model.costs.host_staging * u64::from(pool.ranks_per_node);
    match effects.transition {
        // A staged save first waits for the one before it, and frees that copy.
        Transition::Save { mode: SaveMode::Staged, .. } => {
            let previous = state.models.get(id.index()).map_or(Bytes::ZERO, |model| model.staged);
            staged_bytes(model, pool, &effects.changes) - previous
        }
        Transition::Sync { options, .. } if options.via_host => staging,
        Transition::Save { .. }
        | Transition::Resume(_)
        | Transition::Reload { .. }
        | Transition::Fill(_)
        | Transition::Start { dummy: false, .. } => staging,
        _ => Bytes::ZERO,
    }
}
