//! What every GPU of a pool holds, and how it counts, before any model is on it.

use shardlock_core::{Allocator, Bytes, Pool};

use super::sized::End;
use crate::memory::Floor;

/// No GPU that trains is smaller, so a smaller capacity is a budget within a GPU: it pays for no
/// process floor, and is counted in pages.
const SMALLEST_GPU: Bytes = Bytes::gib(8);
const PAGE: Bytes = Bytes(4096);
/// CUDA maps virtual memory in these.
const LARGE_PAGE: Bytes = Bytes::mib(2);
/// PyTorch rounds every block to this.
const TORCH_BLOCK: Bytes = Bytes(512);

/// A pool of `ranks` GPUs on one node, with the usual floor and granule, in a job of `job_ranks`.
pub fn pool(ranks: u32, capacity: Bytes, allocator: Allocator, job_ranks: u32, end: End) -> Pool {
    let is_whole_gpu = capacity >= SMALLEST_GPU;
    let mut pool = Pool::new(ranks, capacity);
    pool.allocator = allocator;
    if is_whole_gpu {
        pool.floor = end.of(Floor::process(job_ranks));
        if allocator == Allocator::Caching {
            pool.floor += end.of(Floor::WORKSPACES);
        }
    }
    pool.granule = match allocator {
        Allocator::Caching => TORCH_BLOCK,
        _ if is_whole_gpu => LARGE_PAGE,
        _ => PAGE,
    };
    pool
}
