//! Gives each rank a GPU and a group: as threads of this process, or as one process of a launch.
//!
//! ```
//! use shardlock_core::Bytes;
//! use shardlock_gpu::ranks::{Choice, Selection, TIMEOUT};
//!
//! let selection = Selection::new(Choice::Auto, 2, Bytes::mib(64))?;
//! println!("{selection}");
//! let ranks = selection.open(Bytes::mib(64), TIMEOUT)?; // Move each to a thread of its own.
//! assert_eq!(ranks[1].group.rank(), 1);
//! # Ok::<(), shardlock_gpu::device::DeviceError>(())
//! ```

mod handoff;
mod place;
mod selection;

use std::time::Duration;

use shardlock_core::Bytes;

pub use self::place::{Launcher, Place};
pub use self::selection::{Choice, Selection, THREADS_MAX, Transport};
use crate::collectives::{Collectives, Nccl, NcclId};
use crate::device::cuda::driver::Driver;
use crate::device::{Card, CudaDevice, Result};

/// How long to wait for other ranks, unless there is a reason to choose. It is PyTorch's default.
pub const TIMEOUT: Duration = Duration::from_secs(600);

/// All that one rank works with.
pub struct Rank {
    /// Its memory and streams.
    pub card: Card,
    /// Its membership of the group of all ranks.
    pub group: Box<dyn Collectives>,
}

impl Rank {
    /// Becomes the rank at `place`, on NCCL. Rank 0 hands the group's id to the others over TCP.
    pub fn launched(place: &Place, capacity: Bytes, timeout: Duration) -> Result<Self> {
        // A launcher that binds GPUs shows each process only its own.
        let ordinal = if Driver::get()?.cards == 1 { 0 } else { place.local_rank };
        let id = handoff::share(place, NcclId::generate, timeout)?;
        Self::join(id, place.rank, place.size, ordinal, capacity, timeout)
    }

    /// Becomes a rank on NCCL and GPU `ordinal`, with an id that the embedder has passed round.
    pub fn join(
        id: NcclId,
        rank: usize,
        size: usize,
        ordinal: usize,
        capacity: Bytes,
        timeout: Duration,
    ) -> Result<Self> {
        let card = Card::new(CudaDevice::open(ordinal)?, capacity);
        Ok(Self { card, group: Box::new(Nccl::join(id, rank, size, ordinal, timeout)?) })
    }
}

/// What the CUDA driver says of itself when it is the test double.
fn driver_double() -> Option<&'static str> {
    Driver::get().ok()?.double.as_deref()
}
