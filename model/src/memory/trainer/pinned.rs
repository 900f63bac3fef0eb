//! What FSDP1's start-up leaves reserved and unused, even after `empty_cache`.
//!
//! PyTorch's caching allocator gives a segment back only when all of it is free. FSDP1 broadcasts a
//! unit through buckets, frees them, and then allocates the unit's shard, which is cut from the
//! smallest free block that holds it. The rest of that block's segment stays until the shard moves.
//!
//! Take a layer of Qwen2.5-7B in fp32 on four ranks. Its attention and gate make one bucket of
//! 372 MiB, from which the shard takes 222. So every layer pins 150 MiB.

use shardlock_core::Bytes;

use crate::memory::Settings;
use crate::{Architecture, Tensor, UnitKind};

/// FSDP1's `PARAM_BROADCAST_BUCKET_SIZE`.
const BROADCAST_BUCKET: Bytes = Bytes::mib(250);

/// Smaller tensors have segments of their own, and a smaller remainder is not split off a block.
const SMALL: Bytes = Bytes::mib(1);
/// Tensors below this share segments of [`SHARED_SEGMENT`].
const LARGE: Bytes = Bytes::mib(10);
const SHARED_SEGMENT: Bytes = Bytes::mib(20);
const SEGMENT_GRANULE: Bytes = Bytes::mib(2);

/// The bytes that are pinned on a rank that builds the model `on_meta`, or else on the host.
pub(crate) fn pinned_bytes(
    architecture: &Architecture,
    settings: &Settings,
    on_meta: bool,
) -> Bytes {
    let shards = u64::from(settings.weight_shards());
    let size = |tensor: &Tensor| settings.storage.bytes(tensor.elements());
    let mut allocator = CachingAllocator::default();
    let mut root = Vec::new();
    for unit in &architecture.units {
        let tensors = unit.tensors.iter().map(size);
        match unit.kind {
            UnitKind::Embedding | UnitKind::Root => root.extend(tensors),
            _ => wrap(&mut allocator, &tensors.collect::<Vec<_>>(), shards, on_meta),
        }
    }
    // The rotary table comes first, and makes the embedding's bucket a copy.
    root.insert(0, Bytes(1));
    wrap(&mut allocator, &root, shards, on_meta);
    allocator.empty_cache();
    allocator.free_bytes()
}

/// Wraps one unit, whose tensors have these `sizes`. Only its shard is left allocated.
fn wrap(allocator: &mut CachingAllocator, sizes: &[Bytes], shards: u64, on_meta: bool) {
    if on_meta {
        allocator.empty_cache();
    }
    let mut held: Vec<_> = sizes.iter().map(|&size| allocator.allocate(size)).collect();

    let mut buckets = Vec::new();
    let mut first = 0;
    let mut bucket = Bytes::ZERO;
    for (index, &size) in sizes.iter().enumerate() {
        bucket += size;
        if bucket < BROADCAST_BUCKET && index + 1 < sizes.len() {
            continue;
        }
        // A tensor that fills a bucket alone is sent in place.
        buckets.push(if index > first { allocator.allocate(bucket) } else { None });
        // Two broadcasts are in flight at most.
        if buckets.len() == 2 {
            allocator.free(buckets.remove(0));
        }
        first = index + 1;
        bucket = Bytes::ZERO;
    }
    for bucket in buckets {
        allocator.free(bucket);
    }

    let flat: Bytes = sizes.iter().copied().sum();
    held.push(allocator.allocate(flat));
    allocator.allocate(Bytes(flat.0.div_ceil(shards.max(1))));
    for block in held {
        allocator.free(block);
    }
}

/// A run of bytes in a segment.
#[derive(Clone, Copy)]
struct Block {
    segment: usize,
    start: Bytes,
    size: Bytes,
}

/// PyTorch's pool of large blocks on one stream, without expandable segments.
#[derive(Default)]
struct CachingAllocator {
    segment_sizes: Vec<Bytes>,
    free: Vec<Block>,
}

impl CachingAllocator {
    /// `None` for a tensor of the small pool.
    fn allocate(&mut self, size: Bytes) -> Option<Block> {
        if size <= SMALL {
            return None;
        }
        let fitting = self.free.iter().enumerate().filter(|(_, block)| block.size >= size);
        let block = match fitting.min_by_key(|(_, block)| block.size) {
            Some((index, _)) => self.free.swap_remove(index),
            None => self.new_segment(size),
        };
        let rest = block.size - size;
        if rest <= SMALL {
            return Some(block);
        }
        self.free.push(Block { start: block.start + size, size: rest, ..block });
        Some(Block { size, ..block })
    }

    fn new_segment(&mut self, request: Bytes) -> Block {
        let size = if request < LARGE { SHARED_SEGMENT } else { request.round_up(SEGMENT_GRANULE) };
        let segment = self.segment_sizes.len();
        self.segment_sizes.push(size);
        Block { segment, start: Bytes::ZERO, size }
    }

    /// Frees `block`, and joins it to its free neighbours.
    fn free(&mut self, block: Option<Block>) {
        let Some(freed) = block else { return };
        let mut joined = freed;
        self.free.retain(|other| {
            let touches =
                other.start + other.size == freed.start || freed.start + freed.size == other.start;
            let is_neighbour = other.segment == freed.segment && touches;
            if is_neighbour {
                joined.start = joined.start.min(other.start);
                joined.size += other.size;
            }
            !is_neighbour
        });
        self.free.push(joined);
    }

    fn empty_cache(&mut self) {
        self.free.retain(|block| self.segment_sizes.get(block.segment) != Some(&block.size));
    }

    fn free_bytes(&self) -> Bytes {
        self.free.iter().map(|block| block.size).sum()
    }
}
