//! The KV cache, which lies in the engine's pool and so goes when the engine sleeps.

use std::ops::Range;

use candle_core::{Shape, Tensor};
use shardlock_gpu::device::Span;

use crate::compute::Compute;
use crate::error::Result;
use crate::network::Network;
use crate::spans::{self, Pitched, Rows};

/// The pool as `[layers, slots, keys then values, KV heads, positions, head size]`.
pub(super) struct Cache<'a> {
    pub compute: &'a Compute,
    pub pool: Span<'a>,
    pub network: &'a Network,
    pub slots: usize,
    pub positions: usize,
}

/// Rows of a forward pass that are one sequence's tokens from `position` on.
pub(super) struct CacheRows {
    pub slot: usize,
    pub position: usize,
    pub rows: Range<usize>,
}

impl CacheRows {
    /// How many tokens the sequence has, with these.
    pub(super) fn length(&self) -> usize {
        self.position + self.rows.len()
    }
}

impl Cache<'_> {
    pub(super) fn write(
        &self,
        layer: usize,
        entries: &[CacheRows],
        k: &Tensor,
        v: &Tensor,
    ) -> Result<()> {
        let both = Tensor::cat(&[k, v], 1)?.transpose(0, 1)?;
        let (heads, all_rows, size) = both.dims3()?;
        let rows = entries.iter().map(|entry| Rows {
            count: heads,
            len: entry.rows.len() * size,
            from: Pitched { start: entry.rows.start * size, pitch: all_rows * size },
            to: self.place(layer, entry.slot, 0, entry.position),
        });
        spans::lend_one(&both, |from| spans::copy_rows(self.compute, from, self.pool, rows))
    }

    /// The keys and the values of those sequences, padded with zeros to `longest`.
    pub(super) fn read(
        &self,
        layer: usize,
        entries: &[CacheRows],
        longest: usize,
    ) -> Result<Vec<Tensor>> {
        let Network { kv_heads, head_size, .. } = *self.network;
        let shape = Shape::from((entries.len(), kv_heads, longest, head_size));
        spans::filled(&self.compute.device, vec![shape; 2], |halves| {
            halves.iter().enumerate().try_for_each(|(half, &to)| {
                let pitch = longest * head_size;
                let rows = entries.iter().enumerate().map(|(index, entry)| Rows {
                    count: kv_heads,
                    len: entry.length() * head_size,
                    from: self.place(layer, entry.slot, half * kv_heads, 0),
                    to: Pitched { start: index * kv_heads * pitch, pitch },
                });
                spans::copy_rows(self.compute, self.pool, to, rows)
            })
        })
    }

    fn place(&self, layer: usize, slot: usize, head: usize, position: usize) -> Pitched {
        let Network { kv_heads, head_size, .. } = *self.network;
        let head = (layer * self.slots + slot) * 2 * kv_heads + head;
        let pitch = self.positions * head_size;
        Pitched { start: head * pitch + position * head_size, pitch }
    }
}
