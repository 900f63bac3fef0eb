//! Which ranks share what.

use std::collections::{BTreeMap, BTreeSet};

use shardlock_core::{
    Bytes, Machine, ModelId, Names, PoolId, Role, SNAPSHOT_BYTES_MAX, Spec, Transition,
};
use twox_hash::XxHash3_64;

use super::peers::{Group, Peers};
use crate::collectives::Call;
use crate::error::{Error, Result, text};

pub(super) struct Topology {
    pub pool: PoolId,
    /// This rank's index in its pool.
    pub rank: u32,
    pool_group: Group,
    meshes: Vec<Mesh>,
    /// For a sync between two pools: the first rank of one, and every rank of the other.
    bridges: BTreeMap<(PoolId, PoolId), Group>,
}

/// The groups of one model. Consecutive ranks share a copy, so that they share a node too.
#[derive(Clone, Copy)]
pub(super) struct Mesh {
    /// The ranks that share this rank's copy.
    pub shards: Group,
    /// The ranks that hold the same rows of the other copies.
    pub replicas: Group,
}

impl Topology {
    pub(super) fn new(
        machine: &Machine,
        names: &Names,
        arithmetic: &str,
        rank: u32,
        peers: &mut Peers,
    ) -> Result<Self> {
        agree_on_job(machine, names, arithmetic, peers)?;
        let spec = machine.spec();
        let (pool, in_pool) = place(spec, rank);
        let pool_group = peers.split(|rank| Some(place(spec, rank).0.0.into()))?;
        let mut meshes = Vec::new();
        let mut bridges = BTreeMap::new();
        for model in &spec.models {
            let index =
                |rank| Some(place(spec, rank)).filter(|at| at.0 == model.pool).map(|at| at.1);
            // An engine's ranks never talk among themselves here.
            let member = |rank| index(rank).filter(|_| !model.is_engine());
            let trainer = |rank| member(rank).filter(|_| model.role.is_trained());
            meshes.push(Mesh {
                shards: peers.split(|rank| member(rank).map(|index| index / model.shards))?,
                replicas: peers.split(|rank| trainer(rank).map(|index| index % model.shards))?,
            });
            let senders = spec.each_model().filter(|&(id, sender)| {
                let is_first_copy = (sender.role, model.role) == (Role::Actor, Role::Reference);
                let refreshes = model.refreshed && sender.role.is_trained();
                model.serves == Some(id) || is_first_copy || refreshes
            });
            for from in senders.map(|(_, sender)| sender.pool).filter(|&from| from != model.pool) {
                let joins = |rank| place(spec, rank) == (from, 0) || index(rank).is_some();
                bridges.insert((from, model.pool), peers.split(|rank| joins(rank).then_some(0))?);
            }
        }
        let topology = Self { pool, rank: in_pool, pool_group, meshes, bridges };
        topology.warm_up(spec, peers).map(|()| topology)
    }

    /// Runs once each collective that a group will need, so that NCCL takes its buffers now.
    fn warm_up(&self, spec: &Spec, peers: &mut Peers) -> Result<()> {
        let costs = spec.models.iter().map(|model| &model.costs);
        let with_buckets = costs.flat_map(|it| [it.reshape, it.forward, it.backward, it.sync]);
        let scratch = with_buckets.map(|cost| cost.buffers).max();
        let bucket = Bytes(scratch.unwrap_or_default().0 / 2);
        let broadcast = Call::Broadcast { root: 0 };
        let mut uses = Vec::new();
        for (model, mesh) in spec.models.iter().zip(&self.meshes) {
            uses.extend([(mesh.shards, Call::AllGather), (mesh.shards, broadcast)]);
            if model.role.is_trained() {
                uses.extend([(mesh.shards, Call::ReduceScatter), (mesh.replicas, Call::AllReduce)]);
            }
        }
        uses.extend(self.bridges.values().map(|&bridge| (bridge, broadcast)));
        for (index, &(group, call)) in uses.iter().enumerate() {
            if !uses[..index].contains(&(group, call)) {
                peers.warm_up(group, call, bucket)?;
            }
        }
        Ok(())
    }

    pub(super) fn holds(&self, spec: &Spec, model: ModelId) -> bool {
        spec.model(model).is_some_and(|model| model.pool == self.pool)
    }

    pub(super) fn mesh(&self, model: ModelId) -> Mesh {
        let alone = Mesh { shards: Group::ALONE, replicas: Group::ALONE };
        self.meshes.get(model.index()).copied().unwrap_or(alone)
    }

    /// The bridge between two pools, and the index of the sender in it.
    pub(super) fn bridge(&self, spec: &Spec, from: PoolId, to: PoolId) -> Option<(Group, usize)> {
        let receivers = spec.pools.get(to.index())?.ranks as usize;
        Some((*self.bridges.get(&(from, to))?, if from < to { 0 } else { receivers }))
    }

    /// The ranks that carry out `transition` together, unless this one has no part in it.
    pub(super) fn voters(
        &self,
        spec: &Spec,
        peers: &Peers,
        transition: Transition,
    ) -> Option<Group> {
        let pool_of = |model| spec.model(model).map(|model| model.pool);
        let mut pools = BTreeSet::from_iter(transition.model().and_then(pool_of));
        match transition {
            Transition::Sync { to, .. } => pools.extend(pool_of(to)),
            // The actor's ranks have to have finished the checkpoint, and must not replace it.
            Transition::Reload { engine, checkpoint: true } => {
                pools.extend(spec.model(engine).and_then(|engine| pool_of(engine.serves?)));
            }
            Transition::Run(phase) => {
                if let Some(phase) = spec.phases.get(phase.index()) {
                    let parts = phase.parts().iter();
                    pools.extend(parts.filter_map(|part| pool_of(part.model)));
                    pools.insert(phase.pool);
                }
            }
            _ => {}
        }
        if pools.len() > 1 {
            return Some(peers.world());
        }
        pools.iter().all(|&pool| pool == self.pool).then_some(self.pool_group)
    }
}

/// The pool of a rank of the world, and its index there.
fn place(spec: &Spec, mut rank: u32) -> (PoolId, u32) {
    for (id, pool) in spec.each_pool() {
        match rank.checked_sub(pool.ranks) {
            Some(later) => rank = later,
            None => return (id, rank),
        }
    }
    (PoolId::default(), rank)
}

/// Ranks with different sizes would cut different buckets, and with different `arithmetic` they
/// would drift apart. Their budgets may differ.
fn agree_on_job(
    machine: &Machine,
    names: &Names,
    arithmetic: &str,
    peers: &mut Peers,
) -> Result<()> {
    let mut spec = machine.spec().clone();
    spec.host_capacity = None;
    for pool in &mut spec.pools {
        pool.capacity = None;
        pool.floor = Bytes::ZERO;
    }
    let mut buffer = vec![0; SNAPSHOT_BYTES_MAX];
    let snapshot = Machine::new(spec).map_err(text)?.snapshot(names, &mut buffer).map_err(text)?;
    let ours = XxHash3_64::oneshot(&[snapshot, arithmetic.as_bytes()].concat());
    match peers.share(peers.world(), ours)?.iter().position(|&theirs| theirs != ours) {
        Some(rank) => {
            let ours = "the start of one job".to_owned();
            let theirs =
                "that of another, with other models, sizes, dtypes, clip norms or LoRA scales"
                    .to_owned();
            Err(Error::Diverged { ours, rank, theirs })
        }
        None => Ok(()),
    }
}
