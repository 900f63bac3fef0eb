//! Reads what a rank holds, for checks and tests. It changes nothing and is not counted as traffic.

use std::hash::Hasher;
use std::ops::Range;

use shardlock_core::PartId;
use shardlock_model::Slice;
use shardlock_model::layout::{Layout, buckets};
use twox_hash::XxHash3_64;

use super::Executor;
use super::link::{Link, Region};
use super::store::PartCopy;
use crate::device::{Card, Span, Stream};
use crate::error::Result;
use crate::source::Aligned;

/// Bytes that are read at a time, few enough to stay in the cache.
const CHUNK: u64 = 1 << 18;

/// One copy of a part on one rank, from [`Executor::views`]. Reading it waits for the GPU.
#[derive(Clone, Copy)]
pub struct View<'a> {
    card: &'a Card,
    /// The start of a split part. `held` then has only the rest.
    head: Option<Region<'a>>,
    held: PartCopy<'a>,
}

impl Executor {
    /// Every copy of `part` on this rank: its own rows on the GPU, then on the host, then whole
    /// copies. There are none while a copy or save of it is in flight. A part that is offloaded in
    /// part has one, which is read from both places.
    pub fn views(&self, part: PartId) -> Vec<View<'_>> {
        let (card, state) = (self.card(), self.machine.part(part));
        let store =
            self.stores.get(part).ok().filter(|it| state.pending.is_none() && it.lent.is_none());
        if state.is_split() {
            let split = store.and_then(|store| store.split(state.absent_chunks).ok());
            return Vec::from_iter(split.map(|(head, held)| View { card, head: Some(head), held }));
        }
        let copies = store
            .into_iter()
            .flat_map(|it| [it.on_card(), it.on_host(), it.gathered(), it.whole_on_host()]);
        copies.flatten().map(|held| View { card, head: None, held }).collect()
    }
}

impl<'a> View<'a> {
    /// Its tensors and dtype.
    pub fn layout(&self) -> &'a Layout {
        self.held.layout
    }

    /// What it has of the tensor at `index`.
    pub fn slice(&self, index: usize) -> Slice {
        self.held.layout.slice(index, self.held.rank)
    }

    /// That slice, row-major. `into` is exactly as long.
    pub fn read(&self, index: usize, into: &mut [u8]) -> Result<()> {
        let layout = self.held.layout;
        let start = layout.dtype().bytes(layout.span(index..index).start).0;
        let len = layout.dtype().bytes(self.slice(index).elements()).0;
        crate::device::error::same_len("reading a tensor", len, into.len() as u64)?;
        self.copy(start..start + len, into)
    }

    /// A hash of all its bytes.
    pub fn digest(&self) -> Result<u64> {
        let mut hasher = XxHash3_64::new();
        let mut chunk = Aligned::zeroed(CHUNK);
        for range in buckets(0..self.head.map_or(0, Region::len) + self.held.region.len(), CHUNK) {
            let chunk = &mut chunk[..(range.end - range.start) as usize];
            self.copy(range, chunk)?;
            hasher.write(chunk);
        }
        Ok(hasher.finish())
    }

    fn copy(&self, range: Range<u64>, into: &mut [u8]) -> Result<()> {
        let link = Link::new(self.card.clone());
        let seam = self.head.map_or(0, Region::len);
        let (front, back) =
            into.split_at_mut((range.end.min(seam).saturating_sub(range.start)) as usize);
        if let Some(head) = self.head.filter(|_| !front.is_empty()) {
            link.copy(
                Stream::Compute,
                head.bytes(range.start..range.end.min(seam))?,
                Span::of_mut(front).into(),
            )?;
        }
        let rest = range.start.saturating_sub(seam)..range.end.saturating_sub(seam);
        link.copy(Stream::Compute, self.held.region.bytes(rest)?, Span::of_mut(back).into())
    }
}
