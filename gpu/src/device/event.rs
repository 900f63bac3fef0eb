//! Streams, and the events that order them.

use std::fmt;

use super::backend::{Marker, OwnStream, Queue};
use super::error::require;
use super::order::Clock;
use super::{Card, Result};

/// One of a GPU's three queues. Each runs its work in order and may overlap with the others.
/// The names are a convention: any work may go on any stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Kernels.
    Compute,
    /// Copies to the GPU.
    Upload,
    /// Copies from the GPU.
    Download,
}

impl Stream {
    /// Every stream.
    pub const ALL: [Self; 3] = [Self::Compute, Self::Upload, Self::Download];
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Compute => "compute",
            Self::Upload => "upload",
            Self::Download => "download",
        })
    }
}

/// A stream of the embedder's, such as the one its tensor library computes on.
#[derive(Clone, Copy, Debug)]
pub struct ForeignStream(u64);

impl ForeignStream {
    /// Wraps a `CUstream`. The host backend ignores it.
    ///
    /// # Safety
    ///
    /// Whenever it is used, `handle` is a live stream in the primary context of that GPU,
    /// or one of CUDA's default streams.
    pub unsafe fn new(handle: u64) -> Self {
        Self(handle)
    }
}

/// A point in a stream, reached when everything queued before it has run.
#[derive(Debug)]
pub struct Event {
    card: Card,
    marker: Marker,
    past: Clock,
}

impl Event {
    /// Blocks until it is reached.
    pub fn synchronize(&self) -> Result<()> {
        self.reached(true).map(drop)
    }

    /// Whether it has been reached. `true` counts as having synchronised with it.
    pub fn is_reached(&self) -> Result<bool> {
        self.reached(false)
    }

    /// Holds back later work on `foreign` until it is reached.
    pub(crate) fn signal(&self, foreign: ForeignStream) -> Result<()> {
        // SAFETY: whoever made `foreign` promised that it is a live stream of this device, and the
        // marker lives as long as the event.
        unsafe { self.card.device().wait(Queue::Foreign(foreign.0), self.marker) }
    }

    /// Whether it has been reached, for a watchdog. It takes no lock that a stuck thread could hold, and so does not
    /// count as having synchronised.
    pub(crate) fn peek(&self) -> Result<bool> {
        // SAFETY: the marker is this device's, and lives as long as the event.
        unsafe { self.card.device().reached(self.marker, false) }
    }

    fn reached(&self, block: bool) -> Result<bool> {
        // SAFETY: the marker is this device's, and lives as long as the event.
        let reached = unsafe { self.card.device().reached(self.marker, block) }?;
        if reached {
            self.card.state().order.finish(self.past);
        }
        Ok(reached)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the marker is this device's, and this is its last use.
        unsafe { self.card.device().forget(self.marker) };
    }
}

impl Card {
    /// Marks the work queued on `stream` so far.
    pub fn record(&self, stream: Stream) -> Result<Event> {
        self.record_own(stream.into())
    }

    pub(crate) fn record_own(&self, stream: OwnStream) -> Result<Event> {
        let past = self.state().order.now(stream);
        // SAFETY: the queue is the device's own.
        let marker = unsafe { self.device().record(Queue::Own(stream)) }?;
        Ok(Event { card: self.clone(), marker, past })
    }

    /// Holds back later work on `stream` until `event` is reached. Does not block.
    pub fn wait(&self, stream: Stream, event: &Event) -> Result<()> {
        require(self.is(&event.card), "wait", "the event belongs to another GPU")?;
        let stream = OwnStream::from(stream);
        // SAFETY: the queue is the device's own, and so is the marker, which the event keeps alive.
        unsafe { self.device().wait(Queue::Own(stream), event.marker) }?;
        self.state().order.wait(stream, event.past);
        Ok(())
    }

    /// Holds back later work on `then` until what is now queued on `first` has run, unless it is
    /// held back for that already.
    pub(crate) fn follow(&self, then: Stream, first: Stream) -> Result<()> {
        let point = self.state().order.now(first.into());
        if self.state().order.is_past(then.into(), point) {
            return Ok(());
        }
        self.wait(then, &self.record(first)?)
    }

    /// The same for the work before `event`.
    pub(crate) fn follow_event(&self, then: Stream, event: &Event) -> Result<()> {
        if self.state().order.is_past(then.into(), event.past) {
            return Ok(());
        }
        self.wait(then, event)
    }

    /// Blocks until `stream` has run all its work.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        self.synchronize_own(stream.into())
    }

    pub(crate) fn synchronize_own(&self, stream: OwnStream) -> Result<()> {
        let past = self.state().order.now(stream);
        self.device().synchronize(stream)?;
        self.state().order.finish(past);
        Ok(())
    }

    /// Blocks until every stream has run all its work, even if one of them fails.
    pub fn synchronize_all(&self) -> Result<()> {
        OwnStream::ALL.map(|stream| self.synchronize_own(stream)).into_iter().collect()
    }

    /// Holds back later work on `stream` until what is now queued on `foreign` has run.
    pub fn wait_for_foreign(&self, stream: Stream, foreign: ForeignStream) -> Result<()> {
        // SAFETY: whoever made `foreign` promised that it is a live stream of this device.
        let marker = unsafe { self.device().record(Queue::Foreign(foreign.0)) }?;
        self.wait(stream, &Event { card: self.clone(), marker, past: Clock::default() })?;
        // It counts as work, so that whatever follows `stream` follows `foreign` too.
        self.state().order.enqueue(stream.into(), Vec::new());
        Ok(())
    }

    /// Holds back later work on `foreign` until what is now queued on `stream` has run.
    pub fn signal_foreign(&self, stream: Stream, foreign: ForeignStream) -> Result<()> {
        self.record(stream)?.signal(foreign)
    }
}
