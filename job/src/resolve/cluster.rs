//! The cluster's GPUs, divided into pools.

use shardlock_core::limits::POOLS_MAX;
use shardlock_core::{Allocator, Bytes, Pool, PoolId, Spec};

use super::count::positive;
use crate::error::{JobError, Key};
use crate::file::{ClusterTable, JobFile};
use crate::range::{End, Range};
use crate::words::suggest;

/// The pool of the GPUs that no `[pools]` table takes.
pub(crate) const MAIN_POOL: &str = "main";

/// Far above any cluster, and low enough that no count derived from it overflows.
const GPUS_MAX: u32 = 1 << 20;
const DEFAULT_GPUS_PER_NODE: u32 = 8;

pub(crate) struct Cluster {
    /// First the main pool, if it has any GPUs.
    pools: Vec<(String, Range<Pool>)>,
    host_memory: Option<Bytes>,
    pub(crate) gpus_per_node: u32,
}

impl Cluster {
    pub(crate) fn new(file: &JobFile) -> Result<Self, JobError> {
        let table = &file.cluster;
        let gpus = table.gpus;
        let gpus_key = Key::of(["cluster", "gpus"]);
        positive(Some(gpus), &gpus_key)?;
        if gpus > GPUS_MAX {
            return Err(gpus_key.error(format!("a job has at most {GPUS_MAX} GPUs")));
        }
        let per_node = positive(table.gpus_per_node, &Key::of(["cluster", "gpus_per_node"]))?;

        let mut pools = Vec::new();
        let mut rest = gpus;
        for (name, apart) in &file.pools {
            let key = Key::of(["pools", name, "gpus"]);
            positive(Some(apart.gpus), &key)?;
            rest = rest.checked_sub(apart.gpus).ok_or_else(|| {
                key.error(format!("the pools take more than the cluster's {gpus} GPUs"))
                    .help("`cluster.gpus` counts the GPUs of all pools")
            })?;
            let memory = apart.gpu_memory.unwrap_or(table.gpu_memory);
            pools.push((name.clone(), pool(table, apart.gpus, memory.0)));
        }
        if rest > 0 {
            if file.pools.contains_key(MAIN_POOL) {
                let message = format!("`{MAIN_POOL}` is the pool of the {rest} GPUs that remain");
                let error = Key::of(["pools", MAIN_POOL]).error(message);
                return Err(error.help("rename this pool, or give the pools all of the GPUs"));
            }
            pools.insert(0, (MAIN_POOL.to_owned(), pool(table, rest, table.gpu_memory.0)));
        }
        if pools.len() > POOLS_MAX {
            return Err(Key::of(["pools"]).error(format!("a job has at most {POOLS_MAX} pools")));
        }
        Ok(Self {
            pools,
            host_memory: table.host_memory.map(|memory| memory.0),
            gpus_per_node: per_node.unwrap_or(DEFAULT_GPUS_PER_NODE).min(gpus),
        })
    }

    /// The pool called `name`, or the first.
    pub(super) fn find(
        &self,
        name: Option<&str>,
        key: &Key,
    ) -> Result<(PoolId, Range<Pool>), JobError> {
        let mut pools = (0..=u8::MAX).map(PoolId).zip(&self.pools);
        let found = pools.find(|(_, (own, _))| name.is_none_or(|name| name == own));
        found.map(|(id, &(_, pool))| (id, pool)).ok_or_else(|| {
            let name = name.unwrap_or_default();
            let known = suggest(name, self.pools.iter().map(|(name, _)| name.as_str()));
            key.error(format!("unknown pool `{name}`")).help(known)
        })
    }

    /// The names of the pools that have no model of `spec`.
    pub(crate) fn idle(&self, spec: &Spec) -> impl Iterator<Item = &str> {
        let is_used = |index| spec.models.iter().any(|model| model.pool.index() == index);
        let pools = self.pools.iter().enumerate();
        pools.filter(move |&(index, _)| !is_used(index)).map(|(_, (name, _))| name.as_str())
    }

    /// The job's spec, with no models yet.
    pub(crate) fn spec(&self, end: End) -> Spec {
        let mut spec = Spec::default();
        spec.host_capacity = self.host_memory;
        for (_, pool) in &self.pools {
            // `new` has checked that they fit.
            let _ = spec.pools.push(pool.at(end));
        }
        spec
    }
}

fn pool(table: &ClusterTable, ranks: u32, capacity: Bytes) -> Range<Pool> {
    let allocator = table.allocator.map_or(Allocator::Exact, Into::into);
    Range::from_fn(|end| {
        let mut pool = shardlock_model::spec::pool(ranks, capacity, allocator, table.gpus, end);
        if let Some(floor) = table.floor {
            pool.floor = floor.at(end).0;
        }
        if let Some(granule) = table.granule {
            pool.granule = granule.0.max(Bytes(1));
        }
        pool.offload_chunk = table.offload_chunk.map_or(Bytes::ZERO, |chunk| chunk.0);
        pool
    })
}
