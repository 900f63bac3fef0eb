//! The host backend: GPU memory is RAM, and work runs on the CPU as it is queued.

#[cfg_attr(target_arch = "x86_64", path = "x86.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "portable.rs")]
mod cpu;
mod elements;
mod kernels;
mod pages;
mod spare;
mod threads;

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::thread;

use shardlock_core::Bytes;

pub(super) use self::pages::protect;
use self::spare::SparePages;
#[cfg(feature = "diagnostics")]
pub(crate) use self::spare::excess_ram;
use super::backend::{Address, Array, Marker, Op, OwnStream, Queue};
use super::{Backend, Description, Device, Result, Stream, lock};

/// A device made of RAM and the CPU. Its results do not depend on its threads or instructions.
#[derive(Debug)]
pub struct HostDevice {
    threads: NonZeroUsize,
    spare: Mutex<SparePages>,
}

impl HostDevice {
    /// A device that spreads large operations over every core that this process may use.
    pub fn new() -> Self {
        Self::with_threads(thread::available_parallelism().unwrap_or(NonZeroUsize::MIN))
    }

    /// A device for one of `ranks` that work side by side, and so share the cores.
    pub(crate) fn shared_by(ranks: usize) -> Self {
        let share = Self::new().threads.get().div_ceil(ranks.max(1));
        Self::with_threads(NonZeroUsize::new(share).unwrap_or(NonZeroUsize::MIN))
    }

    /// A device that uses at most `threads` for an operation, the caller's included.
    pub fn with_threads(threads: NonZeroUsize) -> Self {
        Self { threads, spare: Mutex::default() }
    }
}

impl Default for HostDevice {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: addresses are private mappings of this process, and all work has run when `submit`
// returns, so every order holds and nothing is ever left to wait for.
#[allow(unsafe_op_in_unsafe_fn, reason = "each method has the contract of the one that it calls")]
unsafe impl Device for HostDevice {
    fn describe(&self) -> Description {
        Description {
            backend: Backend::Host,
            ordinal: 0,
            name: format!("host memory ({}, threads: {})", cpu::instructions(), self.threads),
            granule: Bytes(pages::GRANULE),
            memory: None,
        }
    }

    fn driver_free(&self) -> Result<Option<Bytes>> {
        Ok(None)
    }

    fn reserve(&self, len: u64) -> Result<u64> {
        pages::allocate(len)
    }

    unsafe fn map(&self, address: u64, len: u64) -> Result<()> {
        // The kernel supplies each other page when it is first touched.
        lock(&self.spare).refill(address, len)
    }

    unsafe fn unmap(&self, address: u64, len: u64) -> Result<()> {
        lock(&self.spare).keep(self.threads, address, len)
    }

    fn pin(&self, len: u64) -> Result<u64> {
        pages::allocate(len).inspect(|_| lock(&self.spare).make_room(len))
    }

    unsafe fn free(&self, allocation: Address, len: u64, mapped: bool) {
        lock(&self.spare).free(allocation.at, len, mapped);
    }

    unsafe fn submit(&self, _stream: OwnStream, op: &Op<'_>) -> Result<()> {
        kernels::run(self.threads, op);
        Ok(())
    }

    unsafe fn sum_squares(&self, _stream: Stream, of: &[Array], lanes: &mut [f64]) -> Result<()> {
        kernels::sum_squares(self.threads, of, lanes);
        Ok(())
    }

    unsafe fn record(&self, _queue: Queue) -> Result<Marker> {
        Ok(Marker(0))
    }

    unsafe fn wait(&self, _queue: Queue, _marker: Marker) -> Result<()> {
        Ok(())
    }

    unsafe fn reached(&self, _marker: Marker, _block: bool) -> Result<bool> {
        Ok(true)
    }

    unsafe fn forget(&self, _marker: Marker) {}

    fn synchronize(&self, _stream: OwnStream) -> Result<()> {
        Ok(())
    }

    fn native_stream(&self, _stream: Stream) -> u64 {
        0
    }
}
