//! The bytes of each part, which follow from its state and from nothing else.

use std::sync::Arc;

use shardlock_core::{Bytes, CardCopy, HostCopy, PartState};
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
    bytes: Bytes,
    /// Kept while it is released, so that its address stays. A save may share it.
    card: Option<Arc<CardBuffer>>,
    gathered: Option<CardBuffer>,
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
        rank: u32,
        source: Option<Arc<dyn Source>>,
    ) -> Self {
        let whole = layout.partitioned(Partition::Shards(1));
        let arrival = None;
        let card = None;
        let gathered = None;
        let host = None;
        let host_whole = None;
        Self { layout, whole, rank, source, arrival, bytes, card, gathered, host, host_whole }
    }

    /// Takes whatever `state` has that is not here yet.
    pub(super) fn provide(&mut self, state: PartState, card: &Card, arena: &Arena) -> Result<()> {
        let needs = self.needs(state);
        if needs.card && self.card.is_none() {
            self.card = Some(Arc::new(card.reserve(self.bytes)?));
        }
        // One that a save shares is resident already.
        if let Some(buffer) = self.card.as_mut().and_then(Arc::get_mut).filter(|_| needs.card) {
            buffer.acquire()?;
        }
        if needs.gathered && self.gathered.is_none() {
            self.gathered = Some(card.alloc(self.whole.bytes())?);
        }
        if needs.host && self.host.is_none() {
            self.host = Some(Arc::new(arena.take(self.bytes)?));
        }
        if needs.host_whole && self.host_whole.is_none() {
            self.host_whole = Some(Arc::new(arena.take_once(self.whole.bytes())?));
        }
        Ok(())
    }

    /// Frees whatever `state` does not have. After an error it is freed all the same, but the
    /// part's address is lost with it.
    pub(super) fn settle(&mut self, state: PartState) -> Result<(), DeviceError> {
        let needs = self.needs(state);
        self.arrival.take_if(|_| state.pending.is_none());
        self.gathered.take_if(|_| !needs.gathered);
        self.host.take_if(|_| !needs.host);
        self.host_whole.take_if(|_| !needs.host_whole);
        match self.card.as_mut().and_then(Arc::get_mut) {
            Some(buffer) if !needs.card => buffer.release().inspect_err(|_| self.card = None),
            _ => Ok(()),
        }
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
            NeededBuffers { host: true, .. } => self.bytes,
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
        let region = self.host.as_deref()?.into();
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
