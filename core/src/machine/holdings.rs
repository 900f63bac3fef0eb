//! Who holds a GPU's or a node's memory, and since when.

use crate::machine::ledger::{self, Demand, at};
use crate::{Bytes, Machine, ModelId, PartId, PoolId, Tick};

/// Something that holds memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Holder {
    /// A part of a model.
    Part(PartId),
    /// The training process itself: its context and communicators.
    Floor,
    /// An engine's process, which sleeping does not free.
    EngineFloor(ModelId),
    /// Freed blocks that the allocator keeps until `trim`.
    Cache,
    /// Bytes that a backend should have freed.
    Leak,
    /// Transitions that have begun and not ended.
    OpenTickets,
    /// The copy that a staged save writes from.
    StagedSave(ModelId),
    /// Whole gradients that wait for a deferred reduction.
    UnreducedGrads(ModelId),
    /// What an engine computes with, from `generate async` until `wait` or `abort`.
    Generation(ModelId),
}

/// One holder's share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holding {
    /// Who.
    pub holder: Holder,
    /// How much.
    pub bytes: Bytes,
    /// For a part, the transition that put it there.
    pub since: Option<Tick>,
}

impl Holding {
    const fn undated(holder: Holder, bytes: Bytes) -> Self {
        Self { holder, bytes, since: None }
    }
}

impl Machine {
    /// What a GPU of `pool` holds now.
    pub fn gpu_bytes(&self, pool: PoolId) -> Bytes {
        self.ledger.gpu_total(&self.spec, &self.state, pool, Demand::default())
    }

    /// What the node of `pool` holds now.
    pub fn host_bytes(&self, pool: PoolId) -> Bytes {
        self.host_holdings(pool).map(|holding| holding.bytes).sum()
    }

    /// Who holds the [`gpu_bytes`](Self::gpu_bytes).
    pub fn gpu_holdings(&self, pool: PoolId) -> impl Iterator<Item = Holding> {
        let parts = self.spec.parts().filter_map(move |id| {
            let (model, home) = self.spec.placed(id.model).filter(|(m, _)| m.pool == pool)?;
            let bytes = ledger::gpu_bytes(model, home, id.part, self.part(id));
            Some(Holding {
                holder: Holder::Part(id),
                bytes,
                since: Some(self.history.arrivals(id).0),
            })
        });
        let models = (self.spec.each_model().zip(&self.state.models))
            .filter(move |((_, model), _)| model.pool == pool)
            .flat_map(|((id, model), state)| {
                let floor = Holding::undated(Holder::EngineFloor(id), model.floor);
                let unreduced = ledger::unreduced_bytes(&self.spec, model);
                let unreduced = Holding::undated(Holder::UnreducedGrads(id), unreduced);
                let generation = ledger::generation_bytes(&self.spec, model);
                let generation = Holding::undated(Holder::Generation(id), generation);
                [
                    state.started.then_some(floor),
                    state.grads_unreduced.then_some(unreduced),
                    state.is_generating().then_some(generation),
                ]
            })
            .flatten();
        let promised = at(&self.ledger.promised, pool);
        let floor = self.spec.pools.get(pool.index()).map_or(Bytes::ZERO, |pool| pool.floor);
        let others = [
            Holding::undated(Holder::Floor, floor),
            Holding::undated(Holder::Cache, at(&self.state.cached, pool) - promised.trainer),
            Holding::undated(Holder::Leak, at(&self.state.leaked, pool)),
            Holding::undated(Holder::OpenTickets, promised.trainer + promised.engines),
        ];
        parts.chain(models).chain(others).filter(|holding| holding.bytes > Bytes::ZERO)
    }

    /// Who holds the [`host_bytes`](Self::host_bytes).
    pub fn host_holdings(&self, pool: PoolId) -> impl Iterator<Item = Holding> {
        let node_of = |id: PoolId| self.spec.pools.get(id.index()).map(|pool| pool.node);
        let is_here = move |id: PoolId| node_of(id) == node_of(pool);
        let parts = self.spec.parts().filter_map(move |id| {
            let (model, home) = self.spec.placed(id.model).filter(|(m, _)| is_here(m.pool))?;
            let bytes = ledger::host_bytes(model, home, id.part, self.part(id));
            Some(Holding {
                holder: Holder::Part(id),
                bytes,
                since: Some(self.history.arrivals(id).1),
            })
        });
        let saves = (self.spec.each_model().zip(&self.state.models))
            .filter(move |((_, model), _)| is_here(model.pool))
            .map(|((id, _), state)| Holding::undated(Holder::StagedSave(id), state.staged));
        let pools = self.spec.each_pool().filter(|(id, _)| is_here(*id));
        let promised = pools.map(|(id, _)| at(&self.ledger.promised, id).host).sum();
        (parts.chain(saves).chain([Holding::undated(Holder::OpenTickets, promised)]))
            .filter(|holding| holding.bytes > Bytes::ZERO)
    }
}
