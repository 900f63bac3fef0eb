//! Ulysses sequence parallelism. Outside attention a rank has some rows with all their heads, and
//! inside it has all rows of some heads.

use std::ops::Range;

use candle_core::Tensor;
use shardlock_core::Bytes;
use shardlock_gpu::collectives::Collectives;
use shardlock_gpu::device::{CardBuffer, Stream};

use super::Network;
use super::layer::Heads;
use crate::compute::Compute;
use crate::error::Result;
use crate::spans;

/// The ranks that share each micro-batch. With one, nothing is exchanged.
pub(crate) struct Ulysses {
    group: Option<Box<dyn Collectives>>,
    compute: Compute,
    buffer: Option<CardBuffer>,
}

impl Ulysses {
    pub(crate) fn new(compute: &Compute, group: Option<Box<dyn Collectives>>) -> Self {
        Self { group, compute: compute.clone(), buffer: None }
    }

    pub(crate) fn ranks(&self) -> usize {
        self.group.as_ref().map_or(1, |group| group.size())
    }

    fn rank(&self) -> usize {
        self.group.as_ref().map_or(0, |group| group.rank())
    }

    /// This rank's share of so many rows.
    pub(crate) fn rows(&self, rows: usize) -> Range<usize> {
        let each = rows / self.ranks();
        self.rank() * each..(self.rank() + 1) * each
    }

    /// Gives the buffer back. After a failure it also breaks the group, where others may be waiting.
    pub(crate) fn end_pass(&mut self, has_failed: bool) {
        self.buffer = None;
        self.group.iter_mut().filter(|_| has_failed).for_each(|group| group.abort());
    }

    pub(crate) fn all_to_heads(&mut self, [q, k, v]: &Heads) -> Result<Heads> {
        Ok([self.split_heads(q)?, self.split_heads(k)?, self.split_heads(v)?])
    }

    pub(crate) fn all_to_rows(&mut self, network: &Network, [q, k, v]: &Heads) -> Result<Heads> {
        let Network { heads, kv_heads, .. } = *network;
        Ok([
            self.split_rows(q, heads)?,
            self.split_rows(k, kv_heads)?,
            self.split_rows(v, kv_heads)?,
        ])
    }

    /// From this rank's rows to its heads. Ranks that outnumber the heads share one.
    pub(crate) fn split_heads(&mut self, x: &Tensor) -> Result<Tensor> {
        let heads = x.dim(1)?;
        let ranks = self.ranks();
        let all = self.gather(x)?.flatten_to(1)?;
        Ok(all.narrow(1, self.rank() * heads / ranks, heads.div_ceil(ranks))?.contiguous()?)
    }

    /// From this rank's share of `heads` to its rows. What ranks have of a shared head is added up.
    pub(crate) fn split_rows(&mut self, x: &Tensor, heads: usize) -> Result<Tensor> {
        let rows = self.rows(x.dim(0)?);
        let size = x.dim(2)?;
        let ours = self.gather(x)?.narrow(1, rows.start, rows.len())?.transpose(0, 1)?;
        let copies = ours.reshape((rows.len(), heads, (), size))?;
        Ok(if copies.dim(2)? == 1 { copies.squeeze(2)? } else { copies.sum(2)? })
    }

    /// Every rank's `x`, stacked. The executor's collectives have no all-to-all, so each rank
    /// receives everything and keeps its share.
    fn gather(&mut self, x: &Tensor) -> Result<Tensor> {
        let Some(group) = &mut self.group else { return Ok(x.unsqueeze(0)?) };
        let each = x.elem_count();
        let ranks = group.size();
        let bytes = Bytes(4 * (each * ranks) as u64);
        let buffer = match self.buffer.take().filter(|buffer| buffer.size() >= bytes) {
            Some(buffer) => buffer,
            None => self.compute.card.alloc(bytes)?,
        };
        let all = self.buffer.insert(buffer).span(0..bytes.0)?;
        let own = spans::elements(all, group.rank() * each, each)?;
        spans::lend_one(x, |x| self.compute.copy(x, own))?;
        group.all_gather(Stream::Compute, all)?;
        let shape = [&[ranks], x.dims()].concat();
        spans::filled_one(x.device(), shape, |to| self.compute.copy(all, to))
    }
}
