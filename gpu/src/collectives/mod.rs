//! Communication between ranks.
//!
//! ```
//! use std::time::Duration;
//!
//! use shardlock_core::Bytes;
//! use shardlock_gpu::collectives::{Collectives, InProcess};
//! use shardlock_gpu::device::{Card, DeviceError, Span, Stream};
//!
//! fn gather(mut group: InProcess) -> Result<[u8; 2], DeviceError> {
//!     let card = Card::host(Bytes::mib(1));
//!     let rank = group.rank() as u64;
//!     let unit = card.alloc(Bytes(2))?;
//!     let mut whole = [0; 2];
//!     card.copy(Stream::Compute, Span::of(&[10 + rank as u8]), unit.span(rank..rank + 1)?)?;
//!     group.all_gather(Stream::Compute, unit.all())?;
//!     card.copy(Stream::Compute, unit.all(), Span::of_mut(&mut whole))?;
//!     Ok(whole)
//! }
//!
//! let ranks = InProcess::group(2, Duration::from_secs(60));
//! let threads: Vec<_> = ranks.into_iter().map(|it| std::thread::spawn(|| gather(it))).collect();
//! for thread in threads {
//!     assert_eq!(thread.join().unwrap(), Ok([10, 11]));
//! }
//! ```
#![allow(unsafe_code, reason = "this module is the hardware boundary")]

mod call;
mod fault;
mod in_process;
mod meeting;
mod nccl;

pub use call::Call;
pub use in_process::InProcess;
pub use nccl::{Nccl, NcclId};

use shardlock_core::Bytes;

use crate::device::{Result, Span, Stream};

/// The longest note that ranks can [`exchange`](Collectives::exchange).
pub const NOTE_BYTES_MAX: usize = 4096;

/// One rank's membership of a group, all of whose ranks make the same calls in the same order.
///
/// Every collective works **in place** on a span of a GPU buffer that is equally long on every
/// rank. Where it speaks of chunks, the span is [`size`](Self::size) equal chunks in rank order.
/// It runs after the work already on `stream` and **returns when that stream has finished it**, so
/// its failure is its own result; other streams carry on meanwhile. After an error the span's
/// contents are undefined.
///
/// A rank that is dead or missing is an error within the group's timeout, and breaks the group.
pub trait Collectives: Send {
    /// This rank's index in the group.
    fn rank(&self) -> usize;

    /// How many ranks the group has.
    fn size(&self) -> usize;

    /// Each rank supplies its own chunk and receives all the others.
    fn all_gather(&mut self, stream: Stream, span: Span<'_>) -> Result<()>;

    /// Each rank's own chunk becomes the `f32` sum of that chunk over all ranks. Its other chunks
    /// become undefined.
    fn reduce_scatter(&mut self, stream: Stream, span: Span<'_>) -> Result<()>;

    /// Every rank's span becomes the `f32` sum over all ranks.
    fn all_reduce(&mut self, stream: Stream, span: Span<'_>) -> Result<()>;

    /// Every rank's span becomes a copy of `root`'s.
    fn broadcast(&mut self, stream: Stream, span: Span<'_>, root: usize) -> Result<()>;

    /// Returns every rank's note, in rank order. Notes are host bytes, up to [`NOTE_BYTES_MAX`]
    /// each and not necessarily equally long. It takes nothing from the rank's capacity.
    fn exchange(&mut self, note: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Makes a group of the ranks that give the same `color`, in their present order. Every rank
    /// calls it; one that gives `None` joins no group.
    fn split(&mut self, color: Option<u32>) -> Result<Option<Box<dyn Collectives>>>;

    /// Breaks the group, as dropping it does. Ranks that wait for this one get an error: at once
    /// between threads, and within the timeout once NCCL is waiting.
    fn abort(&mut self);

    /// A collective that may return as soon as it is on `stream`. What it writes can be trusted only
    /// after the stream has finished it and [`verdict`](Self::verdict) has succeeded.
    fn queue(&mut self, call: Call, stream: Stream, span: Span<'_>) -> Result<()> {
        match call {
            Call::AllGather => self.all_gather(stream, span),
            Call::ReduceScatter => self.reduce_scatter(stream, span),
            Call::AllReduce => self.all_reduce(stream, span),
            Call::Broadcast { root } => self.broadcast(stream, span, root),
        }
    }

    /// Whether the queued collectives that have ended did their work. It waits for nothing.
    fn verdict(&mut self) -> Result<()> {
        Ok(())
    }

    /// Takes now whatever memory `call` on up to `bytes` would take at its first use, when
    /// the GPU may be full. Every rank calls it.
    fn warm_up(&mut self, _call: Call, _bytes: Bytes) -> Result<()> {
        Ok(())
    }
}
