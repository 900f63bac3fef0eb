//! Which work is known to come before which, as vector clocks over a device's streams.

use std::collections::HashMap;
use std::ops::Range;

use super::backend::OwnStream;
use super::{DeviceError, Result};

/// How many operations of each stream lie in the past of some point.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Clock([u64; OwnStream::ALL.len()]);

impl Clock {
    fn of(&self, stream: OwnStream) -> u64 {
        self.0[stream as usize]
    }

    fn join(&mut self, other: Self) {
        for (ours, theirs) in self.0.iter_mut().zip(other.0) {
            *ours = theirs.max(*ours);
        }
    }
}

/// A read or write of part of a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct BufferAccess {
    /// The buffer's address.
    pub buffer: u64,
    pub range: Range<u64>,
    pub writes: bool,
    pub operation: &'static str,
}

impl BufferAccess {
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.writes || other.writes)
            && self.range.start.max(other.range.start) < self.range.end.min(other.range.end)
    }

    /// Whether everything that conflicts with `other` also conflicts with this.
    fn covers(&self, other: &Self) -> bool {
        (self.writes || !other.writes)
            && self.range.start <= other.range.start
            && other.range.end <= self.range.end
    }
}

struct Queued {
    access: BufferAccess,
    stream: OwnStream,
    position: u64,
}

/// Every access that may still be running, and what each stream and the CPU have waited for.
#[derive(Default)]
pub(super) struct StreamOrder {
    streams: [Clock; OwnStream::ALL.len()],
    finished: Clock,
    queued: HashMap<u64, Vec<Queued>>,
    held: Vec<BufferAccess>,
}

impl StreamOrder {
    /// Refuses an access, by a stream or else by the CPU, that could race with an earlier one.
    pub(super) fn check(&self, by: Option<OwnStream>, access: &BufferAccess) -> Result<()> {
        let operation = access.operation;
        let mut holds = self.held.iter().filter(|held| held.buffer == access.buffer);
        if let Some(held) = holds.find(|held| held.conflicts_with(access)) {
            return Err(DeviceError::Busy { operation, holder: held.operation });
        }
        let past = by.map_or(self.finished, |stream| self.now(stream));
        let race = self.queued_on(access.buffer).find(|earlier| {
            earlier.position > past.of(earlier.stream) && earlier.access.conflicts_with(access)
        });
        race.map_or(Ok(()), |Queued { access: earlier, stream, .. }| {
            Err(DeviceError::Unordered {
                operation,
                earlier: earlier.operation,
                stream: stream.shown(),
            })
        })
    }

    /// Notes one more operation on `stream`.
    pub(super) fn enqueue(&mut self, stream: OwnStream, accesses: Vec<BufferAccess>) {
        let position = self.now(stream).of(stream) + 1;
        self.streams[stream as usize].0[stream as usize] = position;
        for access in accesses {
            let queued = self.queued.entry(access.buffer).or_default();
            queued.retain(|earlier| earlier.stream != stream || !access.covers(&earlier.access));
            queued.push(Queued { access, stream, position });
        }
    }

    /// The past of whatever is queued on `stream` next.
    pub(super) fn now(&self, stream: OwnStream) -> Clock {
        let mut clock = self.streams[stream as usize];
        clock.join(self.finished);
        clock
    }

    /// Whether `point` comes before whatever is queued on `stream` next.
    pub(super) fn is_past(&self, stream: OwnStream, point: Clock) -> bool {
        point.0.iter().zip(self.now(stream).0).all(|(&queued, known)| queued <= known)
    }

    pub(super) fn wait(&mut self, stream: OwnStream, point: Clock) {
        self.streams[stream as usize].join(point);
    }

    /// Notes that the CPU has seen `point` reached.
    pub(super) fn finish(&mut self, point: Clock) {
        self.finished.join(point);
        let finished = self.finished;
        self.queued.retain(|_, queued| {
            queued.retain(|work| work.position > finished.of(work.stream));
            !queued.is_empty()
        });
    }

    pub(super) fn is_using(&self, stream: OwnStream, buffer: u64) -> bool {
        self.queued_on(buffer).any(|work| work.stream == stream)
    }

    /// Keeps conflicting accesses away until [`let_go`](Self::let_go).
    pub(super) fn hold(&mut self, access: BufferAccess) {
        self.held.push(access);
    }

    pub(super) fn let_go(&mut self, access: &BufferAccess) {
        if let Some(index) = self.held.iter().position(|held| held == access) {
            self.held.swap_remove(index);
        }
    }

    /// Drops what is known of a buffer, whose address may now be reused.
    pub(super) fn forget(&mut self, buffer: u64) {
        self.queued.remove(&buffer);
        self.held.retain(|held| held.buffer != buffer);
    }

    fn queued_on(&self, buffer: u64) -> impl Iterator<Item = &Queued> {
        self.queued.get(&buffer).into_iter().flatten()
    }
}
