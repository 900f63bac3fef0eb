//! An NCCL communicator, on which collectives are queued ahead and every wait has a deadline.
//!
//! It is a blocking one, because a non-blocking one starts a thread for every call. Its calls then
//! return as soon as their kernel is queued, but nothing in NCCL gives up on a dead peer. So each
//! communicator has a watchdog thread. That thread makes it, aborts it when a collective is overdue,
//! which ends its kernels and frees whoever waits for them, and destroys it in the end.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use super::NcclId;
use super::library::{Comm, Config, FLOAT32, IN_PROGRESS, Library, SUM, UINT8};
use super::neighbours::Neighbours;
use crate::collectives::call::Call;
use crate::device::cuda::driver::Context;
use crate::device::{DeviceError, Event, Hold, Result, Stream, lock};

const JOIN: &str = "ncclCommInitRankConfig";
/// How often the watchdog looks.
const ROUND: Duration = Duration::from_millis(100);
/// How long the last sends get to leave when a healthy group is dropped.
const FAREWELL: Duration = Duration::from_secs(5);
/// The least time for which a call into NCCL has to be stuck before it is aborted under its caller.
const STUCK_MIN: Duration = Duration::from_secs(30);
/// With more collectives queued, a full stream could block the caller inside NCCL.
const QUEUED_MAX: usize = 64;

pub(super) struct Communicator {
    pub rank: usize,
    pub size: usize,
    shared: Arc<SharedCommunicator>,
    neighbours: Neighbours,
    /// Dropping it tells the watchdog to close the communicator.
    keep_open: Option<Sender<()>>,
    /// Gives the outcome of joining, and hangs up when the watchdog has ended.
    watchdog: Receiver<Result<()>>,
}

struct SharedCommunicator {
    library: &'static Library,
    context: Context,
    timeout: Duration,
    state: Mutex<CommunicatorState>,
}

struct CommunicatorState {
    /// The handle, or why there is none.
    handle: Result<Handle, String>,
    /// What made the watchdog abort, until a caller has been told.
    unreported: Option<DeviceError>,
    /// The call that the owner is making into NCCL, and since when.
    calling: Option<(&'static str, Instant)>,
    /// Collectives that have not been seen to end, oldest first.
    queued: VecDeque<QueuedCall>,
}

struct QueuedCall {
    operation: &'static str,
    since: Instant,
    end: Arc<Event>,
}

#[derive(Clone, Copy)]
struct Handle(Comm);

// SAFETY: NCCL lets any thread use a communicator, one at a time, which `CommunicatorState::calling` ensures.
unsafe impl Send for Handle {}

impl Communicator {
    /// If a rank never comes, NCCL cannot be interrupted, and the watchdog's thread stays in it.
    pub(super) fn join(
        id: NcclId,
        (rank, size): (c_int, c_int),
        ordinal: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let library = Library::get()?;
        let context = Context::retain(ordinal)?;
        let neighbours = Neighbours::register(id, rank as usize);
        let handle = Err("NCCL made no communicator".to_owned());
        let state =
            CommunicatorState { handle, unreported: None, calling: None, queued: VecDeque::new() };
        let shared =
            Arc::new(SharedCommunicator { library, context, timeout, state: Mutex::new(state) });
        let (keep_open, closing) = mpsc::channel();
        let (report, watchdog) = mpsc::channel();
        let watched = Arc::clone(&shared);
        let watch = move || {
            let _ = report.send(watched.initialise(id, rank, size));
            while closing.recv_timeout(ROUND) == Err(RecvTimeoutError::Timeout) {
                watched.inspect();
            }
            watched.close();
            // The owner goes on when `report` hangs up, and by then the context must be let go.
            drop(watched);
        };
        thread::Builder::new().name("shardlock-nccl".to_owned()).spawn(watch).map_err(|error| {
            DeviceError::Unavailable { library: "a thread", reason: error.to_string() }
        })?;
        let late = DeviceError::Timeout { operation: JOIN, waited: timeout };
        watchdog.recv_timeout(timeout).map_err(|_| late)??;
        let rank = rank as usize;
        let size = size as usize;
        let keep_open = Some(keep_open);
        Ok(Self { rank, size, shared, neighbours, keep_open, watchdog })
    }

    pub(super) fn timeout(&self) -> Duration {
        self.shared.timeout
    }

    /// Queues `call` in place on the held bytes. Only [`verdict`](Self::verdict) says if it worked.
    pub(super) fn queue(&mut self, call: Call, stream: Stream, hold: &Hold<'_>) -> Result<()> {
        let name = call.name();
        let timeout = self.timeout();
        lock(&self.shared.state).handle(name)?;
        self.make_room()?;
        self.neighbours.meet(name, timeout)?;
        hold.note_queued(stream);
        let comm = {
            let mut state = lock(&self.shared.state);
            let comm = state.handle(name)?;
            state.calling = Some((name, Instant::now()));
            comm
        };
        let launched = self.shared.context.within(|| {
            let stream = hold.card.device().native_stream(stream) as *mut c_void;
            // SAFETY: the `Card` keeps the bytes until the stream has run this, and the watchdog
            // leaves the handle alone meanwhile.
            self.shared.complete(name, comm, unsafe { self.launch(call, comm, stream, hold) })
        });
        lock(&self.shared.state).calling = None;
        let end = Arc::new(launched.and_then(|()| hold.card.record(stream))?);
        let queued = QueuedCall { operation: name, since: Instant::now(), end };
        lock(&self.shared.state).queued.push_back(queued);
        self.neighbours.meet(name, timeout)
    }

    /// Whether the collectives that have ended did their work. An aborted one ends too.
    pub(super) fn verdict(&mut self, operation: &'static str) -> Result<()> {
        let mut state = lock(&self.shared.state);
        let comm = state.handle(operation)?;
        while let Some(oldest) = state.queued.front()
            && oldest.end.peek()?
        {
            state.queued.pop_front();
        }
        self.shared.status(operation, comm).map(drop)
    }

    /// Whether the group still stands, as far as is known without asking the GPU.
    pub(super) fn stands(&self, operation: &'static str) -> Result<()> {
        lock(&self.shared.state).handle(operation).map(drop)
    }

    /// Stops whatever NCCL still has running, and refuses all later calls with `reason`.
    pub(super) fn abort(&mut self, reason: &impl ToString) {
        self.neighbours.leave();
        self.shared.abort(&mut lock(&self.shared.state), reason);
    }

    fn make_room(&self) -> Result<()> {
        let state = lock(&self.shared.state);
        let oldest = state.queued.front().filter(|_| state.queued.len() >= QUEUED_MAX);
        let Some(oldest) = oldest.map(|oldest| Arc::clone(&oldest.end)) else { return Ok(()) };
        drop(state);
        oldest.synchronize()?;
        lock(&self.shared.state).queued.retain(|queued| !Arc::ptr_eq(&queued.end, &oldest));
        Ok(())
    }

    unsafe fn launch(&self, call: Call, comm: Comm, stream: *mut c_void, hold: &Hold<'_>) -> c_int {
        let nccl = self.shared.library;
        let len = hold.len as usize;
        let all = hold.address as *mut c_void;
        let chunk = len / self.size;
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
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.neighbours.leave();
        self.keep_open = None;
        let _ = self.watchdog.recv_timeout(FAREWELL);
    }
}

impl CommunicatorState {
    fn handle(&mut self, operation: &'static str) -> Result<Comm> {
        match &self.handle {
            Ok(handle) => Ok(handle.0),
            Err(reason) => {
                let broken = DeviceError::GroupBroken { operation, reason: reason.clone() };
                Err(self.unreported.take().unwrap_or(broken))
            }
        }
    }

    /// The oldest collective that should have ended by now and has not.
    fn overdue(&mut self, timeout: Duration) -> Result<()> {
        while let Some(oldest) = self.queued.front().filter(|it| it.since.elapsed() >= timeout) {
            if !oldest.end.peek()? {
                return Err(DeviceError::Timeout { operation: oldest.operation, waited: timeout });
            }
            self.queued.pop_front();
        }
        Ok(())
    }
}

impl SharedCommunicator {
    fn initialise(&self, id: NcclId, rank: c_int, size: c_int) -> Result<()> {
        let mut comm = ptr::null_mut();
        let mut config = Config::BLOCKING;
        let joined = self.context.within(|| {
            // SAFETY: the pointers are to locals, which outlive the wait for the call to complete.
            let code = unsafe {
                (self.library.ncclCommInitRankConfig)(&mut comm, size, id, rank, &mut config)
            };
            self.complete(JOIN, comm, code)
        });
        let mut state = lock(&self.state);
        if !comm.is_null() {
            state.handle = Ok(Handle(comm));
        }
        joined.inspect_err(|error| self.abort(&mut state, error))
    }

    /// Waits for a call that has returned `code`. `NCCL_COMM_BLOCKING=0` overrides our choice, and
    /// calls then go on in NCCL's own thread.
    fn complete(&self, operation: &'static str, comm: Comm, mut code: c_int) -> Result<()> {
        self.library.check(operation, code)?;
        let start = Instant::now();
        while code == IN_PROGRESS {
            if start.elapsed() >= self.timeout {
                return Err(DeviceError::Timeout { operation, waited: self.timeout });
            }
            thread::yield_now();
            code = self.status(operation, comm)?;
        }
        Ok(())
    }

    /// Success or [`IN_PROGRESS`], unless NCCL has met an error in the background.
    fn status(&self, operation: &'static str, comm: Comm) -> Result<c_int> {
        let nccl = self.library;
        let mut status = 0;
        // SAFETY: the handle is live, and the pointer is to a local.
        nccl.check(operation, unsafe { (nccl.ncclCommGetAsyncError)(comm, &mut status) })?;
        nccl.check(operation, status).map(|()| status)
    }

    /// One round of the watchdog.
    fn inspect(&self) {
        let mut state = lock(&self.state);
        let Ok(Handle(comm)) = state.handle else { return };
        let health = match (state.calling, state.queued.front()) {
            // NCCL does not promise that a call survives an abort. But this one waits for a peer
            // that has died while they connected, and would hang the job. PyTorch does the same.
            (Some((operation, since)), _) if since.elapsed() >= self.timeout.max(STUCK_MIN) => {
                Err(DeviceError::Timeout { operation, waited: self.timeout })
            }
            (None, Some(oldest)) => {
                self.status(oldest.operation, comm).and_then(|_| state.overdue(self.timeout))
            }
            _ => Ok(()),
        };
        if let Err(error) = health {
            self.abort(&mut state, &error);
            state.unreported = Some(error);
        }
    }

    fn abort(&self, state: &mut CommunicatorState, reason: &impl ToString) {
        if let Ok(Handle(comm)) = state.handle {
            state.handle = Err(reason.to_string());
            // SAFETY: the handle is live, and has just been given up.
            let _ = self.context.within(|| Ok(unsafe { (self.library.ncclCommAbort)(comm) }));
        }
    }

    fn close(&self) {
        const NAME: &str = "ncclCommFinalize";
        let nccl = self.library;
        let mut state = lock(&self.state);
        let Ok(Handle(comm)) = state.handle else { return };
        // Finalising would wait for a collective that is still queued, perhaps for ever.
        let closed = state.overdue(Duration::ZERO).and_then(|()| {
            // SAFETY: the handle is live and idle, and is destroyed or else aborted, once.
            self.context.within(|| unsafe {
                self.complete(NAME, comm, (nccl.ncclCommFinalize)(comm))?;
                Ok((nccl.ncclCommDestroy)(comm))
            })
        });
        if let Err(error) = closed {
            self.abort(&mut state, &error);
        }
    }
}
