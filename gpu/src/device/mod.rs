//! Memory, streams and kernels, on a GPU or in host memory.
//!
//! A [`Card`] checks ranges, enforces a capacity and follows the order of all queued work.
//! Ordering is explicit, as in CUDA, but a missing wait is [`DeviceError::Unordered`] on every
//! backend instead of a race on some.
//!
//! ```
//! use shardlock_core::Bytes;
//! use shardlock_gpu::device::{Card, DeviceError, Stream};
//!
//! let card = Card::host(Bytes::mib(1));
//! let arena = card.pin(Bytes(8))?;
//! let weights = card.alloc(Bytes(4))?;
//! arena.write(0..4)?.copy_from_slice(&[1, 2, 3, 4]);
//! card.copy(Stream::Upload, arena.span(0..4)?, weights.all())?;
//!
//! let early = card.copy(Stream::Download, weights.all(), arena.span(4..8)?);
//! assert!(matches!(early, Err(DeviceError::Unordered { .. })));
//!
//! card.wait(Stream::Download, &card.record(Stream::Upload)?)?;
//! card.copy(Stream::Download, weights.all(), arena.span(4..8)?)?;
//! card.record(Stream::Download)?.synchronize()?;
//! assert_eq!(*arena.read(4..8)?, [1, 2, 3, 4]);
//! # Ok::<(), DeviceError>(())
//! ```
#![allow(unsafe_code, reason = "this module is the hardware boundary")]

mod adamw;
pub(crate) mod backend;
mod buffer;
mod card;
pub(crate) mod cuda;
pub(crate) mod error;
mod event;
mod fault;
mod host;
mod kept;
mod order;
mod overlap;
mod span;
mod work;

pub use adamw::{AdamW, AdamWState, clip_coefficient};
#[doc(hidden)]
pub use backend::Device;
pub use backend::{Backend, Description};
pub use buffer::{CardBuffer, PinnedBuffer, PinnedRead, PinnedWrite};
pub use card::Card;
pub(crate) use card::Hold;
#[doc(hidden)]
pub use cuda::CudaDevice;
pub use error::DeviceError;
pub use event::{Event, ForeignStream, Stream};
#[doc(hidden)]
pub use fault::{Faults, Faulty};
#[doc(hidden)]
pub use host::HostDevice;
#[cfg(feature = "diagnostics")]
pub(crate) use host::excess_ram;
#[doc(hidden)]
pub use kept::KeptMemory;
pub use span::{Floats, Piece, Rows, Span};
pub(crate) use span::{Matrix, Product};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The result of a call to a device or to collectives.
pub type Result<T, E = DeviceError> = std::result::Result<T, E>;

/// Locks `mutex` even if a thread of the embedder panicked while holding it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
