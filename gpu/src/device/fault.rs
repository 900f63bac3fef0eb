//! Makes any device or collectives fail on a chosen call, to test what is built on them.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use shardlock_core::Bytes;

use super::backend::{Address, Array, Marker, Op, OwnStream, Queue};
use super::{Description, Device, DeviceError, Result, Stream, lock};

/// Counts the calls that can fail on everything it wraps, and fails the chosen ones.
///
/// ```
/// use shardlock_core::Bytes;
/// use shardlock_gpu::device::{Card, Faults, HostDevice};
///
/// let faults = Faults::default();
/// let card = Card::new(faults.wrap(HostDevice::new()), Bytes::mib(1));
/// faults.fail_once(1);
/// assert!(card.alloc(Bytes(8)).is_err() && faults.injected() == 1);
/// assert!(card.alloc(Bytes(8)).is_ok());
/// ```
#[derive(Clone, Debug, Default)]
pub struct Faults(Arc<Mutex<FaultSchedule>>);

#[derive(Debug, Default)]
struct FaultSchedule {
    calls: u64,
    injected: u64,
    failing: Range<u64>,
}

impl Faults {
    /// Puts a [`Device`], or boxed `Collectives`, under these faults.
    pub fn wrap<T>(&self, inner: T) -> Faulty<T> {
        Faulty { inner, faults: self.clone() }
    }

    /// Lets `skip` more calls through, then fails one.
    pub fn fail_once(&self, skip: u64) {
        self.fail(skip, 1);
    }

    /// Lets `skip` more calls through, then fails all of them until [`heal`](Self::heal).
    pub fn fail_from(&self, skip: u64) {
        self.fail(skip, u64::MAX);
    }

    /// Fails no more calls.
    pub fn heal(&self) {
        self.fail(0, 0);
    }

    /// How many calls there have been.
    pub fn calls(&self) -> u64 {
        lock(&self.0).calls
    }

    /// How many of them were made to fail.
    pub fn injected(&self) -> u64 {
        lock(&self.0).injected
    }

    fn fail(&self, skip: u64, count: u64) {
        let mut plan = lock(&self.0);
        let first = plan.calls.saturating_add(skip);
        plan.failing = first..first.saturating_add(count);
    }

    fn pass(&self, call: &'static str) -> Result<()> {
        let mut plan = lock(&self.0);
        let index = plan.calls;
        plan.calls += 1;
        if plan.failing.contains(&index) {
            plan.injected += 1;
            return Err(DeviceError::Injected { call, index });
        }
        Ok(())
    }

    /// For calls that take effect even when they fail.
    pub(crate) fn after<T>(&self, call: &'static str, outcome: Result<T>) -> Result<T> {
        self.pass(call).and(outcome)
    }
}

/// Something wrapped by [`Faults::wrap`].
///
/// A failed call does nothing, with two exceptions. A call that blocks still waits, as [`Device`]
/// requires. A collective still runs, so the other ranks see it succeed.
#[derive(Debug)]
pub struct Faulty<T> {
    pub(crate) inner: T,
    pub(crate) faults: Faults,
}

// SAFETY: every call is passed on unchanged or not at all, and those that block always are.
#[allow(unsafe_op_in_unsafe_fn, reason = "each method has the contract of the one that it calls")]
unsafe impl<D: Device> Device for Faulty<D> {
    fn describe(&self) -> Description {
        self.inner.describe()
    }

    fn driver_free(&self) -> Result<Option<Bytes>> {
        self.faults.after("driver_free", self.inner.driver_free())
    }

    fn reserve(&self, len: u64) -> Result<u64> {
        self.faults.pass("reserve")?;
        self.inner.reserve(len)
    }

    unsafe fn map(&self, address: u64, len: u64) -> Result<()> {
        self.faults.pass("map")?;
        self.inner.map(address, len)
    }

    unsafe fn unmap(&self, address: u64, len: u64) -> Result<()> {
        self.faults.pass("unmap")?;
        self.inner.unmap(address, len)
    }

    fn pin(&self, len: u64) -> Result<u64> {
        self.faults.pass("pin")?;
        self.inner.pin(len)
    }

    unsafe fn free(&self, allocation: Address, len: u64, mapped: bool) {
        self.inner.free(allocation, len, mapped);
    }

    unsafe fn submit(&self, stream: OwnStream, op: &Op<'_>) -> Result<()> {
        self.faults.pass("submit")?;
        self.inner.submit(stream, op)
    }

    unsafe fn sum_squares(&self, stream: Stream, of: &[Array], lanes: &mut [f64]) -> Result<()> {
        self.faults.after("sum_squares", self.inner.sum_squares(stream, of, lanes))
    }

    unsafe fn record(&self, queue: Queue) -> Result<Marker> {
        self.faults.pass("record")?;
        self.inner.record(queue)
    }

    unsafe fn wait(&self, queue: Queue, marker: Marker) -> Result<()> {
        self.faults.pass("wait")?;
        self.inner.wait(queue, marker)
    }

    unsafe fn reached(&self, marker: Marker, block: bool) -> Result<bool> {
        self.faults.after("reached", self.inner.reached(marker, block))
    }

    unsafe fn forget(&self, marker: Marker) {
        self.inner.forget(marker);
    }

    fn synchronize(&self, stream: OwnStream) -> Result<()> {
        self.faults.after("synchronize", self.inner.synchronize(stream))
    }

    fn native_stream(&self, stream: Stream) -> u64 {
        self.inner.native_stream(stream)
    }
}
