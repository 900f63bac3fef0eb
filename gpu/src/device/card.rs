//! The safe handle on a device: its memory, and the checks that all work passes through.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use shardlock_core::Bytes;

use super::backend::{Memory, OwnStream};
use super::error::require;
use super::order::{BufferAccess, StreamOrder};
use super::{
    CardBuffer, Description, Device, DeviceError, HostDevice, PinnedBuffer, Result, Span, Stream,
    lock,
};

/// One rank's share of a device, under a hard capacity. Clones are the same share.
///
/// Work is queued on a [`Stream`] and may run at any later time. Work that touches the same bytes
/// as earlier work on another stream, where either writes, is refused unless an
/// [`Event`](super::Event) orders the two. A call that is refused queues nothing; after a failure
/// of the device itself, what the call writes is undefined.
#[derive(Clone)]
pub struct Card(Arc<CardInner>);

struct CardInner {
    device: Box<dyn Device>,
    description: Description,
    capacity: Bytes,
    state: Mutex<CardState>,
}

#[derive(Default)]
pub(super) struct CardState {
    pub order: StreamOrder,
    pub used: Bytes,
    pub peak: Bytes,
    pub pinned: Bytes,
}

impl Card {
    /// A share that takes at most `capacity` of `device`. [`Bytes::MAX`] leaves it to the device.
    #[doc(hidden)]
    pub fn new(device: impl Device + 'static, capacity: Bytes) -> Self {
        let description = device.describe();
        let capacity = description.memory.map_or(capacity, |memory| memory.min(capacity));
        let device = Box::new(device);
        Self(Arc::new(CardInner { device, description, capacity, state: Mutex::default() }))
    }

    /// `capacity` of host memory, which stands in for a GPU.
    pub fn host(capacity: Bytes) -> Self {
        Self::new(HostDevice::new(), capacity)
    }

    /// What the device is.
    pub fn description(&self) -> &Description {
        &self.0.description
    }

    /// Every resident buffer takes a multiple of this.
    pub fn granule(&self) -> Bytes {
        self.0.description.granule
    }

    /// What [`used`](Self::used) never exceeds.
    pub fn capacity(&self) -> Bytes {
        self.0.capacity
    }

    /// The GPU memory that is mapped now.
    pub fn used(&self) -> Bytes {
        self.state().used
    }

    /// The most that has been mapped since the last reset.
    pub fn peak(&self) -> Bytes {
        self.state().peak
    }

    /// Starts a new peak from what is in use, and returns the old one.
    pub fn reset_peak(&self) -> Bytes {
        let state = &mut *self.state();
        std::mem::replace(&mut state.peak, state.used)
    }

    /// The pinned host memory that is allocated now.
    pub fn pinned(&self) -> Bytes {
        self.state().pinned
    }

    /// What the driver has free for all ranks and processes, where there is a driver.
    pub fn driver_free(&self) -> Result<Option<Bytes>> {
        self.device().driver_free()
    }

    /// A buffer that is released: it has an address and takes no memory yet.
    pub fn reserve(&self, len: Bytes) -> Result<CardBuffer> {
        CardBuffer::reserve(self, len, Bytes::ZERO)
    }

    /// A resident buffer with undefined contents. On the host it takes RAM only where touched.
    pub fn alloc(&self, len: Bytes) -> Result<CardBuffer> {
        let mut buffer = self.reserve(len)?;
        buffer.acquire()?;
        Ok(buffer)
    }

    /// Exactly `len` bytes of pinned host memory, with undefined contents.
    pub fn pin(&self, len: Bytes) -> Result<PinnedBuffer> {
        PinnedBuffer::new(self, len)
    }

    pub(crate) fn device(&self) -> &dyn Device {
        &*self.0.device
    }

    pub(super) fn state(&self) -> MutexGuard<'_, CardState> {
        lock(&self.0.state)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn out_of_memory(&self, needed: Bytes, used: Bytes) -> DeviceError {
        DeviceError::OutOfMemory { needed, used, capacity: self.capacity() }
    }

    /// Waits for every stream that may still use the buffer at `address`, even if one fails.
    pub(super) fn drain(&self, address: u64) -> Result<()> {
        let mut outcome = Ok(());
        for stream in OwnStream::ALL {
            let is_using = self.state().order.is_using(stream, address);
            if is_using {
                outcome = outcome.and(self.synchronize_own(stream));
            }
        }
        outcome
    }

    /// Checks that `span` may be used here. Only our own buffers have an access to follow.
    pub(super) fn access(
        &self,
        operation: &'static str,
        span: Span<'_>,
        writes: bool,
    ) -> Result<Option<BufferAccess>> {
        require(span.writable || !writes, operation, "its destination is a shared slice")?;
        let Some(owner) = span.owner.filter(|_| !span.is_empty()) else { return Ok(None) };
        require(self.is(&owner.card), operation, "a buffer belongs to another GPU")?;
        let range = span.address.at..span.address.at + span.len;
        if !owner.resident && range.end > owner.address.at + owner.mapped {
            return Err(DeviceError::Released { operation });
        }
        Ok(Some(BufferAccess { buffer: owner.address.at, range, writes, operation }))
    }

    /// Keeps all conflicting work away from `span`, for the CPU or for work on the stream `by`
    /// that will have run before the hold is dropped.
    pub(super) fn hold<'a>(
        &'a self,
        by: Option<Stream>,
        operation: &'static str,
        span: Span<'a>,
        writes: bool,
    ) -> Result<Hold<'a>> {
        let access = self.access(operation, span, writes)?;
        if let Some(access) = &access {
            let order = &mut self.state().order;
            order.check(by.map(OwnStream::from), access)?;
            order.hold(access.clone());
        }
        Ok(Hold { card: self, address: span.address.at, len: span.len, access })
    }
}

impl fmt::Debug for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Card").field(self.description()).field(&self.capacity()).finish()
    }
}

/// Bytes that the `Card` keeps other work away from.
#[derive(Debug)]
pub(crate) struct Hold<'a> {
    pub card: &'a Card,
    pub address: u64,
    pub len: u64,
    access: Option<BufferAccess>,
}

impl<'a> Hold<'a> {
    /// Takes part of a GPU buffer for a collective, which rewrites it in place on `stream`.
    pub(crate) fn for_collective(
        stream: Stream,
        operation: &'static str,
        span: Span<'a>,
    ) -> Result<Self> {
        match span.owner.filter(|owner| owner.address.memory == Memory::Card) {
            Some(owner) => owner.card.hold(Some(stream), operation, span, true),
            None => Err(DeviceError::Invalid { operation, problem: "it needs a GPU buffer" }),
        }
    }

    /// Notes that a library is about to queue work on these bytes, which may outlast the hold.
    pub(crate) fn note_queued(&self, stream: Stream) {
        self.card.state().order.enqueue(stream.into(), Vec::from_iter(self.access.clone()));
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        if let Some(access) = &self.access {
            self.card.state().order.let_go(access);
        }
    }
}
