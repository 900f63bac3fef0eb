//! Owners of GPU memory and of pinned host memory.

use std::ops::{Deref, DerefMut, Range};
use std::{ptr, slice};

use shardlock_core::Bytes;

use super::backend::{Address, Memory};
use super::card::Hold;
use super::error::require;
use super::order::BufferAccess;
use super::{Backend, Card, DeviceError, Result, Span};

/// What both kinds of buffer own. Dropping it waits for the work that uses it.
#[derive(Debug)]
pub(super) struct Allocation {
    pub card: Card,
    pub address: Address,
    len: u64,
    /// What it takes from the system while it is resident.
    touched: Bytes,
    pub resident: bool,
    /// How much of a GPU buffer has memory behind it, from its start.
    pub mapped: u64,
    /// The length of each mapping but the first, which may be shorter.
    chunk: u64,
}

impl Allocation {
    /// Unmaps the last mapping.
    ///
    /// # Safety
    /// There is one, no span borrows it and no work is left on it.
    unsafe fn unmap_last(&mut self) -> Result<()> {
        let len = self.chunk.min(self.mapped);
        // SAFETY: this is one whole mapping, and the caller vouches for the rest.
        unsafe { self.card.device().unmap(self.address.at + self.mapped - len, len) }?;
        self.card.state().used -= Bytes(len);
        self.mapped -= len;
        self.resident = false;
        Ok(())
    }

    fn all(&self) -> Span<'_> {
        Span::new(Some(self), self.address, self.len)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.len == 0 {
            return;
        }
        // The work has stopped even if waiting for it fails, and the failure will be met again.
        let _ = self.card.drain(self.address.at);
        let is_one_piece = self.chunk == self.touched.0;
        // SAFETY: no span borrows it and no work is left on it.
        while !is_one_piece && self.mapped > 0 && unsafe { self.unmap_last() }.is_ok() {}
        let mut state = self.card.state();
        state.order.forget(self.address.at);
        // SAFETY: this is the whole allocation, no span borrows it and no work is left on it.
        unsafe {
            self.card.device().free(self.address, self.touched.0, self.resident && is_one_piece)
        };
        match self.address.memory {
            Memory::Card => state.used -= Bytes(self.mapped),
            Memory::Pinned => state.pinned -= self.touched,
            Memory::Pageable => {}
        }
    }
}

/// GPU memory that keeps its address while it is released and acquired again.
///
/// Dropping it waits for the streams that may still use it.
#[derive(Debug)]
pub struct CardBuffer(Allocation);

impl CardBuffer {
    /// It is mapped in pieces of `chunk`, counted from its end. With zero, it is one piece.
    pub(crate) fn reserve(card: &Card, len: Bytes, chunk: Bytes) -> Result<Self> {
        let touched = len.round_up(card.granule());
        if touched == Bytes::MAX {
            return Err(card.out_of_memory(touched, card.used()));
        }
        let at = if len == Bytes::ZERO { 0 } else { card.device().reserve(touched.0)? };
        let address = Address { memory: Memory::Card, at };
        let chunk = if chunk == Bytes::ZERO { touched } else { chunk.round_up(card.granule()) };
        let (card, len, chunk) = (card.clone(), len.0, chunk.min(touched).0);
        Ok(Self(Allocation { card, address, len, touched, resident: false, mapped: 0, chunk }))
    }

    /// Takes memory for it, with undefined contents. Does nothing if it is resident.
    ///
    /// CUDA may wait for other work while it maps or unmaps, so acquire before queueing the copies
    /// that should overlap.
    pub fn acquire(&mut self) -> Result<()> {
        self.map_up_to(self.0.touched)?;
        self.0.resident = true;
        Ok(())
    }

    /// Where the first chunk that has no memory ends. `None` if all have.
    pub(crate) fn next_chunk_end(&self) -> Option<Bytes> {
        let Allocation { touched, mapped, chunk, .. } = self.0;
        Some(Bytes(mapped + touched.0.checked_sub(mapped + 1)? % chunk + 1))
    }

    /// Takes memory for its chunks up to `end`, which is where one of them ends.
    pub(crate) fn map_up_to(&mut self, end: Bytes) -> Result<()> {
        let Allocation { card, address, touched, mapped, chunk, .. } = &mut self.0;
        let mut state = card.state();
        let lacking = end - Bytes(*mapped);
        if !(state.used + lacking).fits(Some(card.capacity())) {
            return Err(card.out_of_memory(lacking, state.used));
        }
        while *mapped < end.0.min(touched.0) {
            let len = (touched.0 - *mapped - 1) % *chunk + 1;
            // SAFETY: this is the first piece of the reservation that is not mapped.
            unsafe { card.device().map(address.at + *mapped, len) }?;
            *mapped += len;
            state.used += Bytes(len);
            state.peak = state.peak.max(state.used);
        }
        Ok(())
    }

    /// Gives back the memory of its last chunk, and waits for nothing. It is refused unless all work
    /// on that chunk has been seen to finish.
    pub(crate) fn release_last_chunk(&mut self) -> Result<()> {
        const NAME: &str = "unmapping a chunk";
        let Allocation { address, mapped, chunk, .. } = self.0;
        require(mapped > 0, NAME, "the buffer has none")?;
        let range = address.at + mapped.saturating_sub(chunk)..address.at + mapped;
        let access = BufferAccess { buffer: address.at, range, writes: true, operation: NAME };
        self.0.card.state().order.check(None, &access)?;
        // SAFETY: there is a mapping, no span borrows the buffer and no work is left on that chunk.
        unsafe { self.0.unmap_last() }
    }

    /// Waits for the streams that may still use it, then gives its memory back to the driver.
    /// Does nothing if it is released. After an error it is still resident.
    pub fn release(&mut self) -> Result<()> {
        self.release_after(Bytes::ZERO)?;
        self.0.resident = false;
        Ok(())
    }

    /// The same for the chunks after its first `head` bytes, which end where a chunk does.
    /// After an error some of them are still there.
    pub(crate) fn release_after(&mut self, head: Bytes) -> Result<()> {
        if self.mapped() > head {
            self.0.card.drain(self.address())?;
        }
        while self.mapped() > head {
            // SAFETY: no span borrows it and no work is left on it.
            unsafe { self.0.unmap_last() }?;
        }
        Ok(())
    }

    /// How much of it has memory, from its start.
    pub(crate) fn mapped(&self) -> Bytes {
        Bytes(self.0.mapped)
    }

    /// Whether there is memory behind it.
    pub fn is_resident(&self) -> bool {
        self.0.resident
    }

    /// The size that was asked for.
    pub fn size(&self) -> Bytes {
        Bytes(self.0.len)
    }

    /// Its address on the GPU, which never changes.
    pub fn address(&self) -> u64 {
        self.0.address.at
    }

    /// All its bytes.
    pub fn all(&self) -> Span<'_> {
        self.0.all()
    }

    /// The bytes at `range`.
    pub fn span(&self, range: Range<u64>) -> Result<Span<'_>> {
        self.all().span(range)
    }
}

/// Page-locked host memory, aligned for any element and fit to be an arena: copies and CPU
/// access on disjoint ranges never get in each other's way, from any thread.
///
/// Dropping it waits for the streams that may still use it.
#[derive(Debug)]
pub struct PinnedBuffer(Allocation);

impl PinnedBuffer {
    pub(super) fn new(card: &Card, touched: Bytes) -> Result<Self> {
        let len = touched.0;
        if isize::try_from(len).is_err() {
            let cause = "no address space is that large".to_owned();
            return Err(DeviceError::OutOfHostMemory { needed: touched, cause });
        }
        // An empty slice still needs a pointer that is aligned and not null.
        let at = if len == 0 { align_of::<u128>() as u64 } else { card.device().pin(len)? };
        card.state().pinned += touched;
        let address = Address { memory: Memory::Pinned, at };
        let card = card.clone();
        Ok(Self(Allocation { card, address, len, touched, resident: true, mapped: 0, chunk: len }))
    }

    /// The size that was asked for.
    pub fn size(&self) -> Bytes {
        Bytes(self.0.len)
    }

    /// All its bytes.
    pub fn all(&self) -> Span<'_> {
        self.0.all()
    }

    /// The bytes at `range`.
    pub fn span(&self, range: Range<u64>) -> Result<Span<'_>> {
        self.all().span(range)
    }

    /// Lends `range` to the CPU for reading. Refused until every copy into it has been seen to
    /// finish, through [`Event::synchronize`](super::Event::synchronize) or the like.
    pub fn read(&self, range: Range<u64>) -> Result<PinnedRead<'_>> {
        self.0.card.hold(None, "a CPU read", self.span(range)?, false).map(PinnedRead)
    }

    /// Lends `range` to the CPU alone. Refused until every copy into or out of it has been seen to
    /// finish.
    pub fn write(&self, range: Range<u64>) -> Result<PinnedWrite<'_>> {
        self.0.card.hold(None, "a CPU write", self.span(range)?, true).map(PinnedWrite)
    }
}

impl Card {
    /// Lends part of one of this GPU's buffers to the CPU, once no queued work writes it, so that
    /// a trainer can compute on it without a copy. `None` where the CPU cannot reach the GPU.
    pub fn read_in_place<'a>(&'a self, span: Span<'a>) -> Result<Option<PinnedRead<'a>>> {
        const NAME: &str = "a CPU read";
        require(span.owner.is_some() && !span.is_empty(), NAME, "it needs bytes of a buffer")?;
        let is_reachable = self.description().backend == Backend::Host;
        is_reachable.then(|| self.hold(None, NAME, span, false).map(PinnedRead)).transpose()
    }
}

/// Pinned bytes, or the host backend's GPU bytes, that nothing can write while this lives.
#[derive(Debug)]
pub struct PinnedRead<'a>(Hold<'a>);

/// Pinned bytes that nothing else can touch while this lives.
#[derive(Debug)]
pub struct PinnedWrite<'a>(Hold<'a>);

fn held_bytes<'a>(hold: &'a Hold<'_>) -> &'a [u8] {
    let start = ptr::with_exposed_provenance(hold.address as usize);
    // SAFETY: the hold borrows a buffer in host memory and keeps every other writer away.
    unsafe { slice::from_raw_parts(start, hold.len as usize) }
}

impl Deref for PinnedRead<'_> {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        held_bytes(&self.0)
    }
}

impl Deref for PinnedWrite<'_> {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        held_bytes(&self.0)
    }
}

impl DerefMut for PinnedWrite<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.0.address as usize);
        // SAFETY: the hold borrows the pinned buffer and keeps every other access away.
        unsafe { slice::from_raw_parts_mut(start, self.0.len as usize) }
    }
}
