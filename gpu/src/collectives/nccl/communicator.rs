//! A non-blocking NCCL communicator, on which every wait has a deadline.

use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use super::NcclId;
use super::library::{Comm, Config, FLOAT32, IN_PROGRESS, Library, SUM, UINT8};
use super::neighbours::Neighbours;
use crate::collectives::call::Call;
use crate::device::cuda::driver::Context;
use crate::device::{DeviceError, Hold, Result, Stream};

/// Most waits end sooner than this, and a sleep would only lengthen them.
const SPIN: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(50);
/// How long the last sends get to leave when a healthy group is dropped.
const FAREWELL: Duration = Duration::from_secs(5);

pub(super) struct Communicator {
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    /// The handle, or why it was aborted.
    handle: Result<Comm, String>,
    library: &'static Library,
    context: Context,
    neighbours: Neighbours,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, which `&mut self` ensures. Only
// since 2.26 may a non-blocking one outlive the thread that made it, and `Library` loads no older.
unsafe impl Send for Communicator {}

impl Communicator {
    pub(super) fn join(
        id: NcclId,
        (rank, size): (c_int, c_int),
        ordinal: usize,
        timeout: Duration,
    ) -> Result<Self> {
        const NAME: &str = "ncclCommInitRankConfig";
        let (library, context) = (Library::get()?, Context::retain(ordinal)?);
        let neighbours = Neighbours::register(id, rank as usize);
        let (mut comm, mut config) = (ptr::null_mut(), Config::NON_BLOCKING);
        let started = context.within(|| {
            // SAFETY: the pointers are to locals, which outlive the wait below.
            let code =
                unsafe { (library.ncclCommInitRankConfig)(&mut comm, size, id, rank, &mut config) };
            library.check(NAME, code)
        });
        let handle =
            if comm.is_null() { Err("NCCL made no communicator".into()) } else { Ok(comm) };
        let (rank, size) = (rank as usize, size as usize);
        let mut this = Self { rank, size, timeout, handle, library, context, neighbours };
        let joined = started.and_then(|()| this.wait(NAME, Instant::now(), || Ok(true)));
        joined.inspect_err(|error| this.abort(error)).map(|()| this)
    }

    /// Runs `call` in place on the held bytes, and returns when `stream` has no work left.
    pub(super) fn run(&mut self, call: Call, stream: Stream, hold: &Hold<'_>) -> Result<()> {
        let (name, comm, start) = (call.name(), self.handle(call.name())?, Instant::now());
        self.neighbours.meet(name, self.timeout).inspect_err(|error| self.abort(error))?;
        let queued = self.context.within(|| {
            let stream = hold.card.device().native_stream(stream) as *mut c_void;
            // SAFETY: the hold lasts until the stream has been synchronised below.
            self.library.check(name, unsafe { self.queue(call, comm, stream, hold) })
        });
        // NCCL may queue its kernel from another thread, so the event has to wait for that.
        let ran = queued.and_then(|()| self.wait(name, start, || Ok(true))).and_then(|()| {
            let done = hold.card.record(stream)?;
            self.wait(name, start, || done.is_reached())
        });
        let ran = ran.inspect_err(|error| self.abort(error));
        ran.and(hold.card.synchronize(stream))
    }

    unsafe fn queue(&self, call: Call, comm: Comm, stream: *mut c_void, hold: &Hold<'_>) -> c_int {
        let (nccl, len) = (self.library, hold.len as usize);
        let (all, chunk) = (hold.address as *mut c_void, len / self.size);
        let ours = all.wrapping_byte_add(self.rank * chunk);
        // SAFETY: `Call::hold` has checked the range, and these are NCCL's in-place forms.
        unsafe {
            match call {
                Call::AllGather => (nccl.ncclAllGather)(ours, all, chunk, UINT8, comm, stream),
                Call::ReduceScatter => {
                    (nccl.ncclReduceScatter)(all, ours, chunk / 4, FLOAT32, SUM, comm, stream)
                }
                Call::AllReduce => {
                    (nccl.ncclAllReduce)(all, all, len / 4, FLOAT32, SUM, comm, stream)
                }
                Call::Broadcast { root } => {
                    (nccl.ncclBroadcast)(all, all, len, UINT8, root as c_int, comm, stream)
                }
            }
        }
    }

    /// Stops whatever NCCL still has running, and refuses all later calls with `reason`.
    pub(super) fn abort(&mut self, reason: &impl ToString) {
        self.neighbours.leave();
        if let Ok(comm) = self.handle {
            self.handle = Err(reason.to_string());
            // SAFETY: the handle is live, and has just been given up.
            let _ = self.context.within(|| Ok(unsafe { (self.library.ncclCommAbort)(comm) }));
        }
    }

    fn handle(&self, operation: &'static str) -> Result<Comm> {
        self.handle.clone().map_err(|reason| DeviceError::GroupBroken { operation, reason })
    }

    /// Polls until NCCL has nothing in progress and `is_done`, or reports an error, or time is up.
    fn wait(
        &self,
        operation: &'static str,
        start: Instant,
        is_done: impl Fn() -> Result<bool>,
    ) -> Result<()> {
        let (nccl, comm) = (self.library, self.handle(operation)?);
        loop {
            // Asked first, because a kernel also ends when NCCL has given up on it.
            let (done, mut state) = (is_done()?, 0);
            // SAFETY: the handle is live, and the pointer is to a local.
            nccl.check(operation, unsafe { (nccl.ncclCommGetAsyncError)(comm, &mut state) })?;
            nccl.check(operation, state)?;
            match start.elapsed() {
                _ if done && state != IN_PROGRESS => return Ok(()),
                waited if waited >= self.timeout => {
                    return Err(DeviceError::Timeout { operation, waited: self.timeout });
                }
                waited if waited < SPIN => thread::yield_now(),
                _ => thread::sleep(NAP),
            }
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        const NAME: &str = "ncclCommFinalize";
        self.neighbours.leave();
        let Ok(comm) = self.handle else { return };
        self.timeout = self.timeout.min(FAREWELL);
        let nccl = self.library;
        // SAFETY: the handle is live and idle, and is destroyed or else aborted, once.
        let closed = self.context.within(|| unsafe {
            nccl.check(NAME, (nccl.ncclCommFinalize)(comm))?;
            self.wait(NAME, Instant::now(), || Ok(true))?;
            Ok((nccl.ncclCommDestroy)(comm))
        });
        if let Err(error) = closed {
            self.abort(&error);
        }
    }
}
