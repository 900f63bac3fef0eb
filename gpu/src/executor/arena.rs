//! Pinned host memory, which is slow to get and is therefore reused.
//!
//! A host copy may lie in several pieces, so no free byte is ever unusable. The arena grows by
//! exactly what it lacks, and so ends up as large as the most that was ever held at once.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use shardlock_core::Bytes;

use crate::device::{Card, DeviceError, PinnedBuffer, Span, lock};
use crate::error::Result;

/// Pieces start at multiples of this, so none splits an element or a cache line.
pub(super) const ALIGNMENT: Bytes = Bytes(64);

type FreeList = Arc<Mutex<Vec<SlabRange>>>;

pub(super) struct Arena {
    card: Card,
    free: FreeList,
}

/// Host memory that goes back to its arena when it is dropped.
pub(super) struct HostBytes {
    pieces: Vec<SlabRange>,
    len: u64,
    home: Option<FreeList>,
}

struct SlabRange {
    slab: Arc<PinnedBuffer>,
    range: Range<u64>,
}

impl SlabRange {
    fn pin(card: &Card, len: u64) -> Result<Self> {
        Ok(Self { slab: Arc::new(card.pin(Bytes(len))?), range: 0..len })
    }

    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }
}

impl Arena {
    pub(super) fn new(card: Card) -> Self {
        Self { card, free: FreeList::default() }
    }

    /// `len` bytes with undefined contents, in as few pieces as there can be.
    pub(super) fn take(&self, len: Bytes) -> Result<HostBytes> {
        let mut taken = HostBytes { pieces: Vec::new(), len: len.0, home: Some(self.free.clone()) };
        let mut lacking = len.round_up(ALIGNMENT).0;
        while lacking > 0 {
            let piece =
                self.reuse(lacking).map_or_else(|| SlabRange::pin(&self.card, lacking), Ok)?;
            lacking -= piece.len();
            taken.pieces.push(piece);
        }
        Ok(taken)
    }

    /// `len` bytes that go back to the system afterwards: for a whole model, which is needed once
    /// and would swell the arena for good.
    pub(super) fn take_once(&self, len: Bytes) -> Result<HostBytes> {
        Ok(HostBytes { pieces: vec![SlabRange::pin(&self.card, len.0)?], len: len.0, home: None })
    }

    /// Gives back every slab that nothing is using.
    pub(super) fn release_idle(&self) {
        lock(&self.free).retain(|piece| piece.len() < piece.slab.size().0);
    }

    /// The start of the smallest free piece that holds `len`, or else the largest.
    fn reuse(&self, len: u64) -> Option<SlabRange> {
        let mut free = lock(&self.free);
        let misfit = |piece: &SlabRange| (piece.len() < len, piece.len().abs_diff(len));
        let best = (0..free.len()).min_by_key(|&index| misfit(&free[index]))?;
        let SlabRange { slab, range } = free.swap_remove(best);
        let cut = range.end.min(range.start.saturating_add(len));
        if cut < range.end {
            free.push(SlabRange { slab: slab.clone(), range: cut..range.end });
        }
        Some(SlabRange { slab, range: range.start..cut })
    }
}

impl HostBytes {
    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// Puts `front` before these bytes. Its length is a multiple of [`ALIGNMENT`].
    pub(super) fn prepend(&mut self, mut front: Self) {
        self.len += front.len;
        self.pieces.splice(..0, front.pieces.drain(..));
    }

    /// Gives back what was prepended since there were `len` bytes.
    pub(super) fn keep_last(&mut self, len: u64) {
        let mut front = Self { pieces: Vec::new(), len: 0, home: self.home.clone() };
        while self.pieces.first().is_some_and(|first| self.len >= len + first.len()) {
            let first = self.pieces.remove(0);
            self.len -= first.len();
            front.pieces.push(first);
        }
    }

    /// The spans that make up `range`, each with its offset from the start of `range`.
    pub(super) fn spans(&self, range: Range<u64>) -> Result<Vec<(u64, Span<'_>)>> {
        let start = range.start;
        self.within(range)?.map(|(at, slab, part)| Ok((at - start, slab.span(part)?))).collect()
    }

    /// Shows `range` to `reader` piece by piece, each with its offset in these bytes.
    pub(super) fn read(
        &self,
        range: Range<u64>,
        mut reader: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.within(range)?.try_for_each(|(at, slab, part)| reader(at, &slab.read(part)?))
    }

    /// The same for a `writer`.
    pub(super) fn write(
        &self,
        range: Range<u64>,
        mut writer: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.within(range)?.try_for_each(|(at, slab, part)| writer(at, &mut slab.write(part)?))
    }

    fn within(
        &self,
        range: Range<u64>,
    ) -> Result<impl Iterator<Item = (u64, &PinnedBuffer, Range<u64>)>> {
        if range.end > self.len {
            return Err(DeviceError::OutOfRange { range, len: self.len }.into());
        }
        let mut passed = 0;
        Ok(self.pieces.iter().filter_map(move |piece| {
            let offset = passed;
            passed += piece.len();
            let start = range.start.max(offset);
            let end = range.end.min(passed);
            let in_slab = |at: u64| piece.range.start + (at - offset);
            (start < end).then(|| (start, &*piece.slab, in_slab(start)..in_slab(end)))
        }))
    }
}

impl Drop for HostBytes {
    fn drop(&mut self) {
        let Some(home) = &self.home else { return };
        let mut free = lock(home);
        free.append(&mut self.pieces);
        free.sort_by_key(|piece| (Arc::as_ptr(&piece.slab), piece.range.start));
        free.dedup_by(|next, piece| {
            let joins = Arc::ptr_eq(&piece.slab, &next.slab) && piece.range.end == next.range.start;
            if joins {
                piece.range.end = next.range.end;
            }
            joins
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_free_bytes_are_used_before_more_are_pinned() {
        let card = Card::host(Bytes::ZERO);
        let arena = Arena::new(card.clone());
        drop(arena.take(Bytes(384)).unwrap());
        let [first, middle, last] = [(); 3].map(|()| arena.take(Bytes(128)).unwrap());
        drop((first, last));

        let scattered = arena.take(Bytes(320)).unwrap();
        assert_eq!((scattered.pieces.len(), card.pinned()), (3, Bytes(448)));

        drop((middle, scattered));
        assert_eq!(arena.take(Bytes(384)).unwrap().pieces.len(), 1);
        assert_eq!(card.pinned(), Bytes(448));
    }
}
