//! Collectives that fail on a chosen call.

use shardlock_core::Bytes;

use super::{Call, Collectives};
use crate::device::{Faulty, Result, Span, Stream};

impl Collectives for Faulty<Box<dyn Collectives>> {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn all_gather(&mut self, stream: Stream, span: Span<'_>) -> Result<()> {
        self.faults.after("all_gather", self.inner.all_gather(stream, span))
    }

    fn reduce_scatter(&mut self, stream: Stream, span: Span<'_>) -> Result<()> {
        self.faults.after("reduce_scatter", self.inner.reduce_scatter(stream, span))
    }

    fn all_reduce(&mut self, stream: Stream, span: Span<'_>) -> Result<()> {
        self.faults.after("all_reduce", self.inner.all_reduce(stream, span))
    }

    fn broadcast(&mut self, stream: Stream, span: Span<'_>, root: usize) -> Result<()> {
        self.faults.after("broadcast", self.inner.broadcast(stream, span, root))
    }

    fn exchange(&mut self, note: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.faults.after("exchange", self.inner.exchange(note))
    }

    fn split(&mut self, color: Option<u32>) -> Result<Option<Box<dyn Collectives>>> {
        let group = self.faults.after("split", self.inner.split(color))?;
        Ok(group.map(|group| Box::new(self.faults.wrap(group)) as _))
    }

    fn abort(&mut self) {
        self.inner.abort();
    }

    fn queue(&mut self, call: Call, stream: Stream, span: Span<'_>) -> Result<()> {
        self.faults.after("queue", self.inner.queue(call, stream, span))
    }

    fn verdict(&mut self) -> Result<()> {
        self.faults.after("verdict", self.inner.verdict())
    }

    fn warm_up(&mut self, call: Call, bytes: Bytes) -> Result<()> {
        self.inner.warm_up(call, bytes)
    }
}
