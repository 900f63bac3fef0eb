//! The bytes of each part, which follow from its state and from nothing else.

use std::ops::Range;
use std::sync::Arc;

use shardlock_core::{Bytes, CardCopy, HostCopy, PartState, Pool};
use shardlock_model::layout::{Layout, Partition};

use super::arena::{Arena, HostBytes};
use super::link::Region;
use crate::device::{Card, CardBuffer, DeviceError, Event};
use crate::error::{Result, invalid};
use crate::source::Source;

/// One part on one rank.
pub(super) struct Store {
    pub layout: Layout,
    /// The layout of a whole copy.
    pub whole: Layout,
    /// This rank's index among those that share a copy.
    pub rank: u32,
    pub source: Option<Arc<dyn Source>>,
    /// Reached when an `async` move has arrived.
    pub arrival: Option<Event>,
    /// What its GPU buffer holds beyond its state: chunks that could not be unmapped, or those of an
    /// onload that has begun ahead of its turn.
    pub surplus: Bytes,
    /// How much of the surplus that onload has queued copies for.
    pub filled_ahead: Bytes,
    /// The chunks that an offload has given up before its end. The host has their values.
    pub lent: Option<Range<u64>>,
    bytes: Bytes,
    /// Its pool, with no chunk size unless this part moves in chunks.
    pool: Pool,
    /// Kept while it is released, so that its address stays. A save may share it.
    card: Option<Arc<CardBuffer>>,
    gathered: Option<CardBuffer>,
    /// This rank's rows, or the last of them.
    host: Option<Arc<HostBytes>>,
    host_whole: Option<Arc<HostBytes>>,
}

/// One copy of a part: its layout, this rank's index in that layout, and its bytes.
#[derive(Clone, Copy)]
pub(super) struct PartCopy<'a> {
    pub layout: &'a Layout,
    pub rank: u32,
    pub region: Region<'a>,
}

/// The bytes of a copy, for another thread to read.
pub(super) enum SharedBytes {
    Card(Arc<CardBuffer>),
    Host(Arc<HostBytes>),
}

/// Which buffers a state has.
struct NeededBuffers {
    card: bool,
    gathered: bool,
    host: bool,
    host_whole: bool,
}

impl Store {
    pub(super) fn new(
        layout: Layout,
        bytes: Bytes,
        pool: Pool,
        rank: u32,
        source: Option<Arc<dyn Source>>,
    ) -> Self {
        let whole = layout.partitioned(Partition::Shards(1));
        Self {
            layout,
            whole,
            rank,
            source,
            arrival: None,
            surplus: Bytes::ZERO,
            filled_ahead: Bytes::ZERO,
            lent: None,
            bytes,
            pool,
            card: None,
            gathered: None,
            host: None,
            host_whole: None,
        }
    }

    /// Takes whatever `state` has that is not here yet.
    pub(super) fn provide(&mut self, state: PartState, card: &Card, arena: &Arena) -> Result<()> {
        let needs = self.needs(state);
        if needs.card {
            self.reserve(card)?;
        }
        // One that a save shares is resident already.
        if let Some(buffer) = self.card.as_mut().and_then(Arc::get_mut).filter(|_| needs.card) {
            buffer.acquire()?;
        }
        if needs.gathered && self.gathered.is_none() {
            self.gathered = Some(card.alloc(self.whole.bytes())?);
        }
        let on_host = self.host_bytes(state);
        match self.host.as_mut().filter(|_| needs.host) {
            None if needs.host => self.host = Some(Arc::new(arena.take(on_host)?)),
            Some(host) if host.len() < on_host.0 => {
                let front = arena.take(on_host - Bytes(host.len()))?;
                present(Arc::get_mut(host))?.prepend(front);
            }
            _ => {}
        }
        if needs.host_whole && self.host_whole.is_none() {
            self.host_whole = Some(Arc::new(arena.take_once(self.whole.bytes())?));
        }
        Ok(())
    }

    fn reserve(&mut self, card: &Card) -> Result<()> {
        if self.card.is_none() {
            self.card = Some(Arc::new(CardBuffer::reserve(card, self.bytes, self.pool.chunk())?));
        }
        Ok(())
    }

    fn own_buffer(&mut self) -> Result<&mut CardBuffer> {
        present(self.card.as_mut().and_then(Arc::get_mut))
    }

    fn mapped(&self) -> u64 {
        self.card.as_ref().map_or(0, |buffer| buffer.mapped().0)
    }

    /// The bytes of each mapped chunk after the first `head`, from the last.
    pub(super) fn chunks_after(&self, head: u64) -> impl Iterator<Item = Range<u64>> {
        let chunk = self.pool.chunk().0.max(1);
        let ends = std::iter::successors(Some(self.mapped()), move |end| end.checked_sub(chunk));
        let ends = ends.take_while(move |&end| end > head);
        ends.map(move |end| end.saturating_sub(chunk)..end.min(self.bytes.0))
    }

    pub(super) fn lend_last_chunk(&mut self) -> Result<()> {
        let end = self.lent.as_ref().map_or(self.mapped(), |lent| lent.end);
        self.own_buffer()?.release_last_chunk()?;
        self.lent = Some(self.mapped()..end);
        Ok(())
    }

    /// What it has lent and not mapped again.
    pub(super) fn lacking(&self) -> Bytes {
        self.lent.as_ref().map_or(Bytes::ZERO, |lent| Bytes(lent.end) - Bytes(self.mapped()))
    }

    /// Makes its buffer what it is in `state` again, and returns the bytes to fill.
    pub(super) fn map_lent_chunks(&mut self, state: PartState) -> Result<Range<u64>> {
        let lent = present(self.lent.clone())?;
        match state.card {
            Some(_) => self.own_buffer()?.acquire()?,
            None => self.own_buffer()?.map_up_to(Bytes(lent.end))?,
        }
        Ok(lent.start..lent.end.min(self.bytes.0))
    }

    /// Maps its next chunk as a surplus, if that takes at most `room`, and returns the bytes to fill.
    pub(super) fn map_ahead(&mut self, card: &Card, room: Bytes) -> Result<Option<Range<u64>>> {
        self.reserve(card)?;
        let start = Bytes(self.mapped());
        let buffer = self.own_buffer()?;
        let Some(end) = buffer.next_chunk_end().filter(|&end| end - start <= room) else {
            return Ok(None);
        };
        buffer.map_up_to(end)?;
        self.surplus += end - start;
        Ok(Some(start.0..end.min(self.bytes).0))
    }

    /// Frees whatever `state` does not have. After an error it is freed all the same, but the
    /// part's address is lost with it. A split part cannot give up its buffer, and has a surplus.
    pub(super) fn settle(&mut self, state: PartState) -> Result<(), DeviceError> {
        if self.lent.is_some() {
            // Its host copy has values that are nowhere else.
            return Ok(());
        }
        let needs = self.needs(state);
        self.filled_ahead = Bytes::ZERO;
        self.arrival.take_if(|_| state.pending.is_none());
        self.gathered.take_if(|_| !needs.gathered);
        self.host.take_if(|_| !needs.host);
        self.host_whole.take_if(|_| !needs.host_whole);
        let on_host = self.host_bytes(state);
        if let Some(host) =
            self.host.as_mut().filter(|host| host.len() > on_host.0).and_then(Arc::get_mut)
        {
            host.keep_last(on_host.0);
        }
        let head = Bytes(self.head(state.absent_chunks));
        self.surplus = Bytes::ZERO;
        match self.card.as_mut().and_then(Arc::get_mut) {
            Some(buffer) if !needs.card && head > Bytes::ZERO => {
                let released = buffer.release_after(head);
                self.surplus = buffer.mapped() - head;
                released
            }
            Some(buffer) if !needs.card => buffer.release().inspect_err(|_| self.card = None),
            _ => Ok(()),
        }
    }

    /// The bytes before its last `chunks`. In a state, zero chunks stand for all of them.
    pub(super) fn head(&self, chunks: u16) -> u64 {
        if chunks == 0 { 0 } else { self.pool.head(self.bytes, chunks).0 }
    }

    /// The bytes from `start` on, or up to `end`: on the GPU, and then on the host.
    pub(super) fn ends_of_copy(&self, start: u64, end: Option<u64>) -> Result<[Region<'_>; 2]> {
        let range = start..end.unwrap_or(self.bytes.0);
        Ok([self.card_range(range.clone())?, self.host_range(range)?])
    }

    fn card_range(&self, range: Range<u64>) -> Result<Region<'_>> {
        Ok(present(self.card.as_ref())?.span(range)?.into())
    }

    fn host_range(&self, range: Range<u64>) -> Result<Region<'_>> {
        let host = present(self.host.as_deref())?;
        let lacking = self.bytes.0 - host.len();
        Region::from(host).bytes(present(range.start.checked_sub(lacking))?..range.end - lacking)
    }

    /// A part whose last `chunks` are absent from the GPU: what is there, and the rest.
    pub(super) fn split(&self, chunks: u16) -> Result<(Region<'_>, PartCopy<'_>)> {
        let head = self.head(chunks);
        let region = self.host_range(head..self.bytes.0)?;
        Ok((self.card_range(0..head)?, PartCopy { layout: &self.layout, rank: self.rank, region }))
    }

    fn needs(&self, state: PartState) -> NeededBuffers {
        // With one shard, a whole copy is the shard.
        let host = state.host.map(|copy| match self.layout.partition().ranks() {
            1 => HostCopy::Shard,
            _ => copy,
        });
        NeededBuffers {
            card: state.card.is_some(),
            gathered: state.card == Some(CardCopy::Gathered),
            host: host == Some(HostCopy::Shard),
            host_whole: host == Some(HostCopy::Whole)
                || host == Some(HostCopy::WholePerGroup) && self.rank == 0,
        }
    }

    /// The host memory of this part in `state`.
    pub(super) fn host_bytes(&self, state: PartState) -> Bytes {
        match self.needs(state) {
            NeededBuffers { host: true, .. } => self.bytes - Bytes(self.head(state.host_chunks)),
            NeededBuffers { host_whole: true, .. } => self.whole.bytes(),
            _ => Bytes::ZERO,
        }
    }

    pub(super) fn address(&self) -> Option<u64> {
        self.card.as_ref().map(|buffer| buffer.address())
    }

    fn resident(&self) -> Option<&Arc<CardBuffer>> {
        self.card.as_ref().filter(|buffer| buffer.is_resident())
    }

    pub(super) fn on_card(&self) -> Option<PartCopy<'_>> {
        let region = self.resident()?.all().into();
        Some(PartCopy { layout: &self.layout, rank: self.rank, region })
    }

    pub(super) fn on_host(&self) -> Option<PartCopy<'_>> {
        let region = self.host.as_deref().filter(|host| host.len() == self.bytes.0)?.into();
        Some(PartCopy { layout: &self.layout, rank: self.rank, region })
    }

    pub(super) fn gathered(&self) -> Option<PartCopy<'_>> {
        Some(PartCopy {
            layout: &self.whole,
            rank: 0,
            region: self.gathered.as_ref()?.all().into(),
        })
    }

    pub(super) fn whole_on_host(&self) -> Option<PartCopy<'_>> {
        Some(PartCopy { layout: &self.whole, rank: 0, region: self.host_whole.as_deref()?.into() })
    }

    /// This rank's own part: on the GPU if it is there.
    pub(super) fn shard(&self) -> Result<PartCopy<'_>> {
        present(self.on_card().or(self.on_host()))
    }

    /// The copy that work reads and writes. A rank has none of a model that another has loaded.
    pub(super) fn current(&self) -> Option<PartCopy<'_>> {
        self.on_card().or(self.on_host()).or(self.whole_on_host())
    }

    /// The bytes of the [`current`](Self::current) copy.
    pub(super) fn share(&self) -> Option<SharedBytes> {
        let host = || self.host.clone().or(self.host_whole.clone()).map(SharedBytes::Host);
        self.resident().cloned().map(SharedBytes::Card).or_else(host)
    }
}

/// A copy that the machine's state implies.
pub(super) fn present<T>(copy: Option<T>) -> Result<T> {
    copy.map_or_else(|| invalid("a part is not where its state says; please report this bug"), Ok)
}
