//! Memory that another library computes in, and that leaves the GPU without changing its addresses.

use std::ops::Range;

use shardlock_core::Bytes;

use super::backend::OwnStream;
use super::error::require;
use super::{Backend, Card, CardBuffer, Event, PinnedBuffer, Result, host};

/// A range of addresses that is handed out from its start, and mapped and moved in chunks.
///
/// A move has two halves, so that several can overlap. After an error in either,
/// [`abandon`](Self::abandon) leaves the memory where it was. The GPU knows nothing of the other
/// library's streams, so their work must have finished before an offload begins.
#[derive(Debug)]
pub struct KeptMemory {
    card: Card,
    buffer: CardBuffer,
    chunk: u64,
    /// The bytes that are handed out.
    used: u64,
    /// For each chunk that has been mapped.
    copies: Vec<HostCopy>,
    /// How many chunks, from the first, have their values on the GPU.
    present: usize,
    /// The end of the move that is under way, and what `present` then is.
    under_way: Option<(Event, usize)>,
}

#[derive(Debug, Default)]
struct HostCopy {
    pinned: Option<PinnedBuffer>,
    is_current: bool,
}

impl KeptMemory {
    /// Addresses for up to `most` bytes, with no memory yet.
    pub fn new(card: &Card, most: Bytes, chunk: Bytes) -> Result<Self> {
        let is_whole = chunk > Bytes::ZERO && chunk.0.is_multiple_of(card.granule().0);
        require(is_whole, "keeping addresses", "a chunk is a whole number of granules")?;
        let buffer = CardBuffer::reserve(card, most.max(chunk).round_up(chunk), chunk)?;
        let (card, chunk) = (card.clone(), chunk.0);
        Ok(Self { card, buffer, chunk, used: 0, copies: Vec::new(), present: 0, under_way: None })
    }

    /// The address of `len` more bytes. They are never handed out again.
    pub fn allocate(&mut self, len: Bytes) -> Result<u64> {
        let end = Bytes(self.used) + len.round_up(Bytes(512));
        let is_whole = self.present == self.copies.len() && self.under_way.is_none();
        require(is_whole, "an allocation", "its memory is offloaded")?;
        require(end <= self.buffer.size(), "an allocation", "its addresses are used up")?;
        let chunks = end.0.div_ceil(self.chunk) as usize;
        self.map(chunks)?;
        self.copies.resize_with(chunks, HostCopy::default);
        self.present = chunks;
        Ok(self.buffer.address() + std::mem::replace(&mut self.used, end.0))
    }

    /// The addresses that are handed out.
    pub fn addresses(&self) -> Range<u64> {
        self.buffer.address()..self.buffer.address() + self.used
    }

    /// How many chunks it has, and how many of those are on the GPU.
    pub fn chunks(&self) -> (usize, usize) {
        (self.copies.len(), self.present)
    }

    /// The pinned memory that it holds.
    pub fn host_bytes(&self) -> Bytes {
        self.copies.iter().flat_map(|copy| &copy.pinned).map(PinnedBuffer::size).sum()
    }

    /// Pins what any offload will need.
    pub fn reserve_host(&mut self) -> Result<()> {
        self.pin_from(0)
    }

    /// Notes that the chunks on the GPU may have changed since they were copied.
    pub fn forget_copies(&mut self) {
        self.copies.iter_mut().take(self.present).for_each(|copy| copy.is_current = false);
    }

    /// Frees the pinned memory that holds nothing current.
    pub fn release_host(&mut self) {
        for copy in self.copies.iter_mut().filter(|it| !it.is_current && self.under_way.is_none()) {
            copy.pinned = None;
        }
    }

    /// Queues the copies that let all but the first `staying` chunks leave, and returns their bytes.
    pub fn begin_offload(&mut self, staying: usize) -> Result<Bytes> {
        let staying = staying.min(self.present);
        self.pin_from(staying)?;
        self.queue(OwnStream::Offload, staying..self.present, staying)
    }

    /// Maps every chunk and queues the copies of those that were absent, and returns their bytes.
    pub fn begin_onload(&mut self) -> Result<Bytes> {
        let all = self.copies.len();
        self.map(all)?;
        self.queue(OwnStream::Onload, self.present..all, all)
    }

    /// Waits for the move that is under way, and unmaps what has left.
    pub fn finish(&mut self) -> Result<()> {
        let Some((end, present)) = self.under_way.take() else { return Ok(()) };
        end.synchronize()?;
        self.copies.iter_mut().skip(present).for_each(|copy| copy.is_current = true);
        self.present = present;
        self.unmap_absent()
    }

    /// Gives up the move that is under way. If a failed offload had begun to unmap, those chunks are
    /// safe on the host, and [`chunks`](Self::chunks) says so.
    pub fn abandon(&mut self) -> Result<()> {
        self.under_way = None;
        self.card.drain(self.buffer.address()).and(self.unmap_absent())
    }

    fn pin_from(&mut self, first: usize) -> Result<()> {
        for copy in self.copies.iter_mut().skip(first).filter(|copy| copy.pinned.is_none()) {
            copy.pinned = Some(self.card.pin(Bytes(self.chunk))?);
        }
        Ok(())
    }

    fn queue(&mut self, stream: OwnStream, chunks: Range<usize>, present: usize) -> Result<Bytes> {
        require(self.under_way.is_none(), "a move", "another is under way")?;
        let mut queued = Bytes::ZERO;
        for (index, copy) in (0..).zip(&self.copies).take(chunks.end).skip(chunks.start) {
            let Some(host) = copy.pinned.as_ref().map(PinnedBuffer::all) else { continue };
            let card = self.buffer.span(index * self.chunk..(index + 1) * self.chunk)?;
            match stream {
                OwnStream::Onload => self.card.copy_own(stream, host, card)?,
                _ if copy.is_current => continue,
                _ => self.card.copy_own(stream, card, host)?,
            }
            queued += Bytes(self.chunk);
        }
        self.under_way = Some((self.card.record_own(stream)?, present));
        Ok(queued)
    }

    fn map(&mut self, chunks: usize) -> Result<()> {
        let end = Bytes(self.chunk) * chunks as u64;
        self.buffer.map_up_to(end)?;
        // This comes last, since the pages that the host backend reuses keep their protection.
        self.set_access(0..end.0, true)
    }

    fn unmap_absent(&mut self) -> Result<()> {
        let [head, end] = [self.present, self.copies.len()].map(|it| self.chunk * it as u64);
        self.buffer.release_after(Bytes(head))?;
        self.set_access(head..end, false)
    }

    /// The host backend's released pages would read as zeros. A stray read must fault, as on a GPU.
    fn set_access(&self, bytes: Range<u64>, is_allowed: bool) -> Result<()> {
        if self.card.description().backend != Backend::Host || bytes.is_empty() {
            return Ok(());
        }
        let start = self.buffer.address() + bytes.start;
        // SAFETY: these are whole chunks of our own buffer, and we use none that we forbid.
        unsafe { host::protect(start, bytes.end - bytes.start, is_allowed) }
    }
}
