//! The cluster's GPUs, divided into pools.

use shardlock_core::limits::POOLS_MAX;
use shardlock_core::{Allocator, Bytes, Pool, PoolId, Spec};
use shardlock_model::memory::Floor;

use super::{End, positive};
use crate::error::{JobError, Key};
use crate::file::{JobFile, Range};
use crate::words::suggest;

pub(super) const MAIN_POOL: &str = "main";

/// Far above any cluster, and low enough that no count derived from it overflows.
const GPUS_MAX: u32 = 1 << 20;

/// No card that trains is smaller, so a smaller `gpu_memory` is a budget within a card: it pays
/// for no process floor, and is counted in pages.
const SMALLEST_CARD: Bytes = Bytes::gib(8);
const PAGE: Bytes = Bytes(4096);
/// CUDA maps virtual memory in these.
const LARGE_PAGE: Bytes = Bytes::mib(2);
/// PyTorch rounds every block to this.
const TORCH_BLOCK: Bytes = Bytes(512);

/// The pools by name: first the GPUs that no `[pools]` table takes, if there are any.
pub(super) struct Pools {
    pools: Vec<(String, Pool)>,
    pub(super) gpus_per_node: u32,
}

impl Pools {
    pub(super) fn new(file: &JobFile) -> Result<Self, JobError> {
        let (cluster, key) = (&file.cluster, Key::of(["cluster"]));
        let gpus = positive(Some(cluster.gpus), 1, &key.name("gpus"))?;
        if gpus > GPUS_MAX {
            return Err(key.name("gpus").error(format!("a job has at most {GPUS_MAX} GPUs")));
        }
        let per_node = positive(cluster.gpus_per_node, 8, &key.name("gpus_per_node"))?.min(gpus);

        let mut shares = Vec::new();
        let mut rest = gpus;
        for (name, table) in &file.pools {
            let key = Key::of(["pools", name, "gpus"]);
            let taken = positive(Some(table.gpus), 1, &key)?;
            rest = rest.checked_sub(taken).ok_or_else(|| {
                let error =
                    key.error(format!("the pools take more than the cluster's {gpus} GPUs"));
                error.help("`cluster.gpus` counts the GPUs of all pools")
            })?;
            shares.push((name.as_str(), taken, table.gpu_memory.unwrap_or(cluster.gpu_memory)));
        }
        if rest > 0 {
            if file.pools.contains_key(MAIN_POOL) {
                let message = format!("`{MAIN_POOL}` is the pool of the {rest} GPUs that remain");
                let error = Key::of(["pools", MAIN_POOL]).error(message);
                return Err(error.help("rename this pool, or give the pools all of the GPUs"));
            }
            shares.insert(0, (MAIN_POOL, rest, cluster.gpu_memory));
        }
        if shares.len() > POOLS_MAX {
            return Err(Key::of(["pools"]).error(format!("a job has at most {POOLS_MAX} pools")));
        }

        let pools = shares.into_iter().map(|(name, ranks, memory)| {
            let mut pool = Pool::new(ranks, memory.0);
            pool.allocator = cluster.allocator.map_or(Allocator::Exact, Into::into);
            (name.to_owned(), pool)
        });
        Ok(Self { pools: pools.collect(), gpus_per_node: per_node })
    }

    /// The pool called `name`, or the first.
    pub(super) fn find(&self, name: Option<&str>, key: &Key) -> Result<(PoolId, Pool), JobError> {
        let pools = (0..=u8::MAX).map(PoolId).zip(&self.pools);
        let mut named = pools.filter(|(_, (own, _))| name.is_none_or(|name| name == own));
        named.next().map(|(id, &(_, pool))| (id, pool)).ok_or_else(|| {
            let name = name.unwrap_or_default();
            let known = suggest(name, self.pools.iter().map(|(name, _)| name.as_str()));
            key.error(format!("unknown pool `{name}`")).help(known)
        })
    }

    /// The names of the pools that have no model of `spec`.
    pub(super) fn idle(&self, spec: &Spec) -> impl Iterator<Item = &str> {
        let is_used = |index| spec.models.iter().any(|model| model.pool.index() == index);
        let pools = self.pools.iter().enumerate();
        pools.filter(move |&(index, _)| !is_used(index)).map(|(_, (name, _))| name.as_str())
    }

    /// The job's spec, with no models yet.
    pub(super) fn spec(&self, file: &JobFile, end: End) -> Spec {
        let mut spec = Spec::default();
        spec.host_capacity = file.cluster.host_memory.map(|memory| memory.0);
        let pools = self.pools.iter().map(|&(_, mut pool)| {
            let is_card = pool.capacity >= Some(SMALLEST_CARD);
            let usual = if is_card { Floor::process(file.cluster.gpus) } else { Floor::default() };
            pool.floor = match file.cluster.floor {
                Some(floor) => floor.at(end).0,
                None => Range { low: usual.low, high: usual.high }.at(end),
            };
            let usual = match pool.allocator {
                Allocator::Caching => TORCH_BLOCK,
                _ if is_card => LARGE_PAGE,
                _ => PAGE,
            };
            pool.granule = file.cluster.granule.map_or(usual, |granule| granule.0.max(Bytes(1)));
            pool
        });
        // `new` has checked that they fit.
        spec.pools.extend(pools.take(POOLS_MAX));
        spec
    }
}
