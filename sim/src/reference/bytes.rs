//! Counts memory from the buffers, afresh after every change, in numbers too wide to overflow.

use shardlock_core::limits::POOLS_MAX;
use shardlock_core::{Allocator, Bytes, Cost, ModelSpec, Part, Pool, PoolId};

use super::{Attempt, ReferenceModel, Rows, Slot, Transfer, Value};

/// What one pool's processes hold on each GPU, and on their fullest node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Held {
    pub trainer: u128,
    pub engines: u128,
    /// The engines' own processes and their requests in flight, which no allocator sees.
    pub floors: u128,
    pub host: u128,
}

pub(crate) type PerPool<T> = [T; POOLS_MAX];

impl Held {
    pub(crate) fn gpu(&self) -> u128 {
        self.allocated() + self.floors
    }

    pub(crate) fn allocated(&self) -> u128 {
        self.trainer + self.engines
    }

    pub(super) fn take_gpu(&mut self, by_engine: bool, bytes: u128) {
        *(if by_engine { &mut self.engines } else { &mut self.trainer }) += bytes;
    }

    pub(super) fn take_cost(&mut self, by_engine: bool, cost: Cost, pool: &Pool) {
        self.take_gpu(by_engine, block(cost.buffers, pool) + block(cost.working, pool));
    }

    fn add(&mut self, other: &Self) {
        self.trainer += other.trainer;
        self.engines += other.engines;
        self.floors += other.floors;
        self.host += other.host;
    }
}

/// The bytes of each kind of buffer that a part can have.
#[derive(Clone, Copy, Debug)]
pub(super) struct BufferSizes {
    ranks: u128,
    own_on_gpu: u128,
    all_on_gpu: u128,
    own_on_node: u128,
    all_on_node: u128,
    firsts_on_node: u128,
    /// Pinned buffers for its own rows, which stay as long as the part does.
    pub pinned: u128,
    optimizer: Option<OptimizerSizes>,
}

/// What only an optimizer has: less before its first step, and state that stays with the CPU.
#[derive(Clone, Copy, Debug)]
struct OptimizerSizes {
    unused_on_gpu: u128,
    unused_on_node: u128,
    unused_with_cpu: u128,
    with_cpu: u128,
}

impl BufferSizes {
    pub(super) fn of(model: &ModelSpec, part: Part, pool: &Pool) -> Self {
        let size = model.size(part);
        let ranks = pool.ranks_per_node;
        let firsts = (0..ranks).filter(|rank| rank % model.shards == 0).count();
        let on_node = |bytes| wide(bytes) * u128::from(ranks);
        let optimizer = OptimizerSizes {
            unused_on_gpu: block(model.sizes.built_optimizer, pool),
            unused_on_node: on_node(model.sizes.built_optimizer),
            unused_with_cpu: on_node(model.sizes.built_host_optimizer),
            with_cpu: on_node(model.sizes.host_optimizer),
        };
        Self {
            pinned: if part.is_parameters() { model.backups.into() } else { 0 },
            optimizer: (part == Part::Optimizer).then_some(optimizer),
            ranks: ranks.into(),
            own_on_gpu: block(size.shard, pool),
            all_on_gpu: block(size.whole, pool),
            own_on_node: on_node(size.shard),
            all_on_node: on_node(size.whole),
            firsts_on_node: wide(size.whole) * firsts as u128,
        }
    }

    fn unused_optimizer(&self, slot: &Slot) -> Option<OptimizerSizes> {
        self.optimizer.filter(|_| slot.value() == Value::Source)
    }

    /// The own rows of every rank of a node.
    pub(super) fn rows_on_node(&self, slot: &Slot) -> u128 {
        self.unused_optimizer(slot).map_or(self.own_on_node, |it| it.unused_on_node)
    }

    pub(super) fn gpu(&self, slot: &Slot) -> u128 {
        match slot.gpu.map(|buffer| buffer.rows) {
            None => slot.left_on_gpu,
            Some(Rows::Own) if slot.is_gathered => self.own_on_gpu + self.all_on_gpu,
            Some(Rows::Own) => {
                self.unused_optimizer(slot).map_or(self.own_on_gpu, |it| it.unused_on_gpu)
            }
            Some(_) => self.all_on_gpu,
        }
    }

    pub(super) fn host(&self, slot: &Slot) -> u128 {
        let pinned = if slot.exists() { self.pinned } else { 0 };
        let mut buffers = (0..pinned).map(|_| self.own_on_node);
        let first = buffers.next().unwrap_or(0);
        self.host_copy(slot).max(first) + buffers.sum::<u128>() + self.with_cpu(slot)
    }

    pub(super) fn with_cpu(&self, slot: &Slot) -> u128 {
        match self.optimizer {
            Some(sizes) if slot.is_used() => sizes.with_cpu,
            Some(sizes) if slot.exists() => sizes.unused_with_cpu,
            _ => 0,
        }
    }

    pub(super) fn host_copy(&self, slot: &Slot) -> u128 {
        slot.host.map_or(0, |buffer| match buffer.rows {
            Rows::Own => self.rows_on_node(slot).saturating_sub(slot.not_on_host * self.ranks),
            Rows::All => self.all_on_node,
            Rows::AllOnFirst => self.firsts_on_node,
        })
    }
}

pub(crate) fn wide(bytes: Bytes) -> u128 {
    bytes.0.into()
}

pub(crate) fn narrow(bytes: u128) -> Bytes {
    Bytes(bytes.try_into().unwrap_or(u64::MAX))
}

/// No address space has 2^64 - 1 bytes, whatever the limit.
pub(super) fn overflows(bytes: u128, capacity: Option<Bytes>) -> bool {
    bytes >= u64::MAX.into() || capacity.is_some_and(|capacity| bytes > wide(capacity))
}

/// What is still mapped of a buffer of `size` once its last `chunks` are not.
pub(crate) fn left_by(size: Bytes, pool: &Pool, chunks: u16) -> u128 {
    block(size, pool).saturating_sub(block(pool.offload_chunk, pool) * u128::from(chunks))
}

fn block(bytes: Bytes, pool: &Pool) -> u128 {
    let granule = pool.granule.0.max(1);
    u128::from(bytes.0.div_ceil(granule)) * u128::from(granule)
}

impl ReferenceModel {
    /// Counts what lasts between transitions.
    pub(super) fn recount(&mut self) {
        let mut all = PerPool::<Held>::default();
        for (spec, model) in self.spec.models.iter().zip(&self.models) {
            let held = &mut all[spec.pool.index()];
            for part in &model.parts {
                held.take_gpu(spec.is_engine(), part.sizes.gpu(&part.slot));
                held.host += part.sizes.host(&part.slot);
            }
            held.host += model.staged;
            if model.is_unreduced {
                held.trainer += block(spec.unreduced_grads, &self.spec.pools[spec.pool.index()]);
            }
            if model.parts.iter().any(|part| part.slot.transfer == Some(Transfer::Generation)) {
                let mut requests = Held::default();
                requests.take_cost(true, spec.costs.generate, &self.spec.pools[spec.pool.index()]);
                held.floors += requests.gpu();
            }
            held.floors += if model.is_started { wide(spec.floor) } else { 0 };
        }
        self.lasting = all;
    }

    /// What lasts, and what transitions under way have taken.
    pub(crate) fn in_use(&self) -> PerPool<Held> {
        self.open.iter().fold(self.lasting, |all, attempt| sum(all, &attempt.takes))
    }

    /// What a GPU's driver sees of `held`: the trainer's share is at least what it has reserved.
    pub(crate) fn on_gpu(&self, held: &PerPool<Held>, id: PoolId) -> u128 {
        let held = &held[id.index()];
        let floor = self.spec.pools[id.index()].floor;
        wide(floor) + held.trainer.max(self.reserved[id.index()]) + held.engines + held.floors
    }

    pub(crate) fn on_node(&self, held: &PerPool<Held>, node: u8) -> u128 {
        let pools = self.spec.pools.iter().zip(held);
        pools.filter(|(pool, _)| pool.node == node).map(|(_, held)| held.host).sum()
    }

    pub(crate) fn frees_gpu(&self, attempt: &Attempt) -> bool {
        attempt.touches.iter().any(|touch| {
            let stored = self.stored(touch.id);
            stored.is_some_and(|s| s.sizes.gpu(&touch.after) < s.sizes.gpu(&s.slot))
        })
    }

    /// A caching allocator keeps all that it has ever handed out.
    pub(super) fn reserve(&mut self) {
        if self.spec.pools.iter().any(|pool| pool.allocator == Allocator::Caching) {
            let pools = self.spec.pools.iter().zip(self.in_use());
            for ((pool, held), reserved) in pools.zip(&mut self.reserved) {
                if pool.allocator == Allocator::Caching {
                    *reserved = held.trainer.max(*reserved);
                }
            }
        }
    }
}

pub(super) fn sum(mut all: PerPool<Held>, more: &PerPool<Held>) -> PerPool<Held> {
    for (held, more) in all.iter_mut().zip(more) {
        held.add(more);
    }
    all
}
