//! Pages that one buffer has released, kept for the next that needs some.
//!
//! The kernel clears a fresh page, and a hypervisor may first have to find one, which takes from
//! once to twenty times as long as the copy that fills it. So a released buffer leaves its pages
//! where they are, and they move to whichever buffer comes back first, as a real GPU's would.
//! A buffer gets pages only where it has been touched before, and spare ones make way for the rest
//! of it, so RAM stays within [`EXCESS_MAX`] of the most that was in use at once.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;

#[cfg(feature = "diagnostics")]
use shardlock_core::Bytes;

use super::pages::{self, CHUNK, HUGE_PAGE};
use crate::device::{DeviceError, Result};

/// Room for the scratch buffer of every transition, which is not worth the spare pages that it
/// would cost.
const EXCESS_MAX: u64 = 128 << 20;

/// The most RAM that the host backend takes beyond its peak, if it releases buffers of these `sizes`.
#[cfg(feature = "diagnostics")]
pub(crate) fn excess_ram(sizes: impl Iterator<Item = Bytes>) -> Bytes {
    sizes.map(|size| Bytes(size.0 / CHUNK * CHUNK)).sum::<Bytes>().min(Bytes(EXCESS_MAX))
}

#[derive(Debug, Default)]
pub(super) struct SparePages {
    /// For each released mapping, the chunks that were in RAM.
    touched: BTreeMap<u64, Vec<u64>>,
    /// Those of them that still are.
    spare: BTreeSet<u64>,
    /// By how much the spare pages may have taken RAM past the most that was in use at once.
    excess: u64,
    /// Buffers that a failed transfer has left with a hole, which anyone may have mapped since.
    holed: BTreeMap<u64, DeviceError>,
}

impl SparePages {
    /// Keeps the full chunks of a buffer, and gives the rest of its pages back.
    ///
    /// # Safety
    /// The range is one whole mapping, which nothing uses until [`Self::refill`].
    pub(super) unsafe fn keep(&mut self, threads: NonZeroUsize, at: u64, len: u64) -> Result<()> {
        let end = at + len;
        let chunks = (at.next_multiple_of(HUGE_PAGE)..end).step_by(CHUNK as usize);
        let full = chunks.filter(|&chunk| chunk + CHUNK <= end && pages::is_in_ram(chunk));
        let full = Vec::from_iter(full);
        let mut start = at;
        for &next in full.iter().chain([&end]) {
            // SAFETY: this lies between two chunks of the caller's range.
            unsafe { pages::discard(threads, start, next - start) }?;
            start = next + CHUNK;
        }
        self.shrink(len - full.len() as u64 * CHUNK);
        self.spare.extend(&full);
        self.touched.insert(at, full);
        Ok(())
    }

    /// Puts spare pages wherever the buffer had some before.
    ///
    /// # Safety
    /// The range is one whole mapping, whose contents the caller gives up.
    pub(super) unsafe fn refill(&mut self, at: u64, len: u64) -> Result<()> {
        self.holed.get(&at).cloned().map_or(Ok(()), Err)?;
        let mut chunks = self.touched.remove(&at).unwrap_or_default();
        let before = self.bytes();
        chunks.retain(|chunk| !self.spare.remove(chunk));
        for (to, from) in chunks.into_iter().zip(std::iter::from_fn(|| self.spare.pop_first())) {
            // SAFETY: `from` is a chunk of a released buffer, and `to` one of the caller's.
            let moved = unsafe { pages::transfer(from, to) };
            moved.inspect_err(|error| drop(self.holed.insert(at, error.clone())))?;
        }
        self.make_room(len - (before - self.bytes()));
        Ok(())
    }

    /// Gives spare pages back, since up to `len` of fresh ones are about to be touched.
    pub(super) fn make_room(&mut self, len: u64) {
        self.excess += len;
        let allowed = if len > EXCESS_MAX { self.excess - len } else { EXCESS_MAX };
        while self.excess > allowed
            && let Some(chunk) = self.spare.pop_first()
        {
            // SAFETY: it is a chunk of a released buffer. If its pages stay, they only cost RAM.
            let _ = unsafe { pages::discard(NonZeroUsize::MIN, chunk, CHUNK) };
            self.shrink(CHUNK);
        }
        self.excess = self.excess.min(self.bytes());
    }

    /// Gives back a buffer's addresses, with whatever pages they have.
    ///
    /// # Safety
    /// The range is one whole allocation, which nothing uses now or later.
    pub(super) unsafe fn free(&mut self, at: u64, len: u64, is_mapped: bool) {
        let before = self.bytes();
        let range = at..at + len;
        for mapping in Vec::from_iter(self.touched.range(range.clone()).map(|(&start, _)| start)) {
            for chunk in self.touched.remove(&mapping).unwrap_or_default() {
                self.spare.remove(&chunk);
            }
        }
        self.shrink(if is_mapped { len } else { before - self.bytes() });
        let holes = self.holed.len();
        self.holed.retain(|start, _| !range.contains(start));
        if self.holed.len() == holes {
            // SAFETY: the caller gives the range up, and all of it is still ours.
            unsafe { pages::free(at, len) };
        }
    }

    fn bytes(&self) -> u64 {
        self.spare.len() as u64 * CHUNK
    }

    /// Notes that `len` has gone back to the system.
    fn shrink(&mut self, len: u64) {
        self.excess = self.excess.saturating_sub(len);
    }
}
