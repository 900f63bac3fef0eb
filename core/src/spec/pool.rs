//! A pool of GPUs, and how its processes allocate.

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// GPUs that all hold the same things.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pool {
    /// Ranks in the pool, one per GPU.
    pub ranks: u32,
    /// How many of them share a host.
    pub ranks_per_node: u32,
    /// Pools with the same number, below [`POOLS_MAX`](crate::limits::POOLS_MAX), share that host's memory.
    pub node: u8,
    /// Memory of one GPU. `None` counts it without judging it.
    pub capacity: Option<Bytes>,
    /// What the training process holds on a GPU before any model does.
    pub floor: Bytes,
    /// Each allocation on a GPU is rounded up to a multiple of this.
    pub granule: Bytes,
    /// How the training process allocates.
    pub allocator: Allocator,
    /// The unit in which a part may leave a GPU in part. It is rounded up to the granule. With
    /// zero, parts only move whole.
    #[serde(skip)]
    pub offload_chunk: Bytes,
}

impl Pool {
    /// `ranks` GPUs of `capacity` on one node, with no floor and an exact allocator.
    pub const fn new(ranks: u32, capacity: Bytes) -> Self {
        Self {
            ranks,
            ranks_per_node: ranks,
            node: 0,
            capacity: Some(capacity),
            floor: Bytes::ZERO,
            granule: Bytes(1),
            allocator: Allocator::Exact,
            offload_chunk: Bytes::ZERO,
        }
    }

    /// The size of a chunk, or zero.
    pub const fn chunk(&self) -> Bytes {
        self.offload_chunk.round_up(self.granule)
    }

    /// The bytes of a part of `size` that lie before its last `chunks` chunks.
    ///
    /// Chunks are counted from the end of the part's allocation, so only the first can be short.
    pub fn head(&self, size: Bytes, chunks: u16) -> Bytes {
        size.round_up(self.granule) - self.chunk() * u64::from(chunks)
    }
}

/// What becomes of freed bytes, and of a host copy once its part is back on the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Allocator {
    /// shardlock's executor: freed bytes return to the driver, and `onload` keeps the host copy.
    Exact,
    /// PyTorch: freed bytes stay cached until `trim`, and `onload` drops the host copy.
    Caching,
}
