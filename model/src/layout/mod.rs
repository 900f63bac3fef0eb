//! How shardlock's own executor lays parts out in memory, and every size that it allocates.
//!
//! A part is one flat buffer, so a move is one copy and a step is one kernel. Its tensors follow
//! one another unit by unit, at the same offsets on every rank. Any range of those offsets is
//! therefore a bucket that ranks can gather or reduce in one call.

mod runs;
mod sizes;

use std::ops::Range;
use std::sync::Arc;

pub use runs::{Rectangle, Run};
use shardlock_core::Bytes;
pub use sizes::{Footprint, adapter, engine, footprint, phase_buffers};

use crate::tensor::shard_rows;
use crate::{Architecture, Dtype, Slice, Tensor};

/// How the ranks of a group divide each tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Partition {
    /// By rows of dimension 0 among this many ranks, padded as in FSDP2. One rank has it whole.
    Shards(u32),
    /// As an engine with this many tensor-parallel ranks does.
    TensorParallel(u32),
}

/// Where each tensor lies in the flat buffer of a part. Offsets count elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    tensors: Arc<[Tensor]>,
    /// The first tensor of each unit, then the number of tensors.
    units: Arc<[usize]>,
    /// The offset of each tensor, then the length of the buffer.
    offsets: Arc<[u64]>,
    partition: Partition,
    dtype: Dtype,
}

impl Partition {
    /// The ranks that share one copy.
    pub fn ranks(self) -> u32 {
        let (Self::Shards(ranks) | Self::TensorParallel(ranks)) = self;
        ranks.max(1)
    }

    /// What `rank` holds of `tensor`. Rank 0 holds the most.
    pub fn slice(self, tensor: &Tensor, rank: u32) -> Slice {
        match self {
            Self::Shards(ranks) => {
                Slice { rows: shard_rows(tensor.rows(), ranks, rank), columns: 0..tensor.columns() }
            }
            Self::TensorParallel(ranks) => tensor.slice(ranks, rank),
        }
    }
}

impl Layout {
    /// The units of each of `architectures` in turn. An engine has its adapter after its base.
    pub fn new<'a>(
        architectures: impl IntoIterator<Item = &'a Architecture>,
        partition: Partition,
        dtype: Dtype,
    ) -> Self {
        let mut tensors = Vec::new();
        let mut units = vec![0];
        for unit in architectures.into_iter().flat_map(|architecture| &architecture.units) {
            tensors.extend_from_slice(&unit.tensors);
            units.push(tensors.len());
        }
        let offsets = offsets(&tensors, partition);
        Self { tensors: tensors.into(), units: units.into(), offsets, partition, dtype }
    }

    /// The same tensors under another partition.
    #[must_use]
    #[doc(hidden)]
    pub fn partitioned(&self, partition: Partition) -> Self {
        Self { offsets: offsets(&self.tensors, partition), partition, ..self.clone() }
    }

    /// The same places for elements of another type.
    #[must_use]
    #[doc(hidden)]
    pub fn typed(&self, dtype: Dtype) -> Self {
        Self { dtype, ..self.clone() }
    }

    /// AdamW's state for these parameters: all first moments, then all second moments, in fp32
    /// and under PyTorch's names.
    #[must_use]
    #[doc(hidden)]
    pub fn moments(&self) -> Self {
        let named = |suffix: &'static str| {
            let rename =
                move |t: &Tensor| Tensor { name: format!("{}.{suffix}", t.name), ..t.clone() };
            self.tensors.iter().map(rename)
        };
        let tensors: Arc<[Tensor]> = named("exp_avg").chain(named("exp_avg_sq")).collect();
        let units = [0, self.tensors.len(), tensors.len()].into();
        let partition = self.partition;
        Self { offsets: offsets(&tensors, partition), tensors, units, partition, dtype: Dtype::F32 }
    }

    /// Every tensor, in order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// How ranks divide them.
    pub fn partition(&self) -> Partition {
        self.partition
    }

    /// The type of the elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The length of the buffer on every rank, padding included.
    pub fn elements(&self) -> u64 {
        self.offsets.last().copied().unwrap_or(0)
    }

    /// The same in bytes.
    pub fn bytes(&self) -> Bytes {
        self.dtype.bytes(self.elements())
    }

    /// How many units there are.
    pub fn units(&self) -> usize {
        self.units.len() - 1
    }

    /// The indices of a unit's tensors. A unit that does not exist has none.
    pub fn unit(&self, unit: usize) -> Range<usize> {
        match self.units.get(unit..) {
            Some(&[first, end, ..]) => first..end,
            _ => 0..0,
        }
    }

    /// The offsets that some consecutive tensors take, padding included.
    pub fn span(&self, tensors: Range<usize>) -> Range<u64> {
        let offset = |index: usize| self.offsets.get(index).copied().unwrap_or(self.elements());
        offset(tensors.start)..offset(tensors.end)
    }

    /// The bytes of the largest unit on one rank.
    pub fn largest_unit(&self) -> Bytes {
        let lengths = (0..self.units()).map(|unit| self.span(self.unit(unit)));
        self.dtype.bytes(lengths.map(|span| span.end - span.start).max().unwrap_or(0))
    }

    /// What `rank` holds of the tensor at `index`. It starts at the tensor's offset.
    pub fn slice(&self, index: usize, rank: u32) -> Slice {
        let nothing = Slice { rows: 0..0, columns: 0..0 };
        self.tensors.get(index).map_or(nothing, |tensor| self.partition.slice(tensor, rank))
    }
}

fn offsets(tensors: &[Tensor], partition: Partition) -> Arc<[u64]> {
    let ends = tensors.iter().scan(0_u64, |end, tensor| {
        *end = end.saturating_add(partition.slice(tensor, 0).elements());
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}

/// `range` in consecutive pieces of at most `length`, or of one element if that is zero.
#[doc(hidden)]
pub fn buckets(range: Range<u64>, length: u64) -> impl Iterator<Item = Range<u64>> + Clone {
    let end = range.end;
    let length = length.max(1);
    let step = usize::try_from(length).unwrap_or(usize::MAX);
    range.step_by(step).map(move |start| start..start.saturating_add(length).min(end))
}
