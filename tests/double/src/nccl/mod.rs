//! NCCL, blocking or not. A dead peer is never noticed, and sums are taken in rank order.

mod board;
mod collective;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_char, c_int, c_uint};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use self::board::Board;
use self::collective::{Collective, Kind};
use crate::cards::{Card, current, setting};
use crate::memory::Physical;
use crate::streams::{self, Point, Stream};
use crate::{Handles, Status, clock, control, ensure, lock, put};

const CUDA_ERROR: c_int = 1;
pub(crate) const SYSTEM_ERROR: c_int = 2;
const INVALID_ARGUMENT: c_int = 4;
const INVALID_USAGE: c_int = 5;
const IN_PROGRESS: c_int = 7;

/// The GPU memory of a communicator, and of each algorithm that it has used.
const BUFFER_BYTES: usize = 32 << 20;
/// What a non-blocking communicator pays for each call, which it makes from a new thread.
const THREAD_START: clock::Nanoseconds = 50_000;

/// NCCL's own id is eight random bytes and then the socket address of the process that made it.
#[repr(C)]
pub(crate) struct Id {
    random: [u8; 8],
    address: [u8; 8],
    rest: [u8; 112],
}

/// The start of `ncclConfig_t`.
#[repr(C)]
pub(crate) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

struct Comm {
    board: Board,
    rank: usize,
    card: &'static Card,
    is_blocking: bool,
    buffers: Mutex<BTreeMap<Option<(Kind, bool)>, Physical>>,
    /// The end of the last collective, which the next follows on whatever stream.
    last: Mutex<Option<Point>>,
    /// Whether the caller has been told that the last call has completed.
    is_idle: AtomicBool,
    /// A collective reaches its stream only then, as if from NCCL's own thread.
    unqueued: Mutex<Option<(Arc<Stream>, Collective)>>,
    error: AtomicI32,
    aborted: AtomicBool,
}

static COMMS: Handles<Arc<Comm>> = Handles::new();

fn find(handle: usize) -> Status<Arc<Comm>> {
    COMMS.get(handle).map_err(|_| INVALID_ARGUMENT)
}

unsafe fn poll(comm: &Arc<Comm>) -> Status {
    let cards = comm.board.cards().ok_or(IN_PROGRESS)?;
    ensure(cards.iter().collect::<BTreeSet<_>>().len() == cards.len(), INVALID_USAGE)?;
    if let Some((stream, collective)) = lock(&comm.unqueued).take() {
        let size = comm.board.size;
        let mut last = lock(&comm.last);
        if let Some(earlier) = last.take() {
            stream.wait(earlier);
        }
        let timing = collective.timing(size);
        let accesses = collective.accesses(size);
        stream.push(timing, &accesses, collective.into_work(Arc::clone(comm)));
        *last = Some(stream.end());
    }
    comm.is_idle.store(true, SeqCst);
    let error = comm.error.load(SeqCst);
    ensure(error == 0, error)
}

/// Ends a call that has work left to do.
unsafe fn complete(comm: &Arc<Comm>) -> Status {
    if !comm.is_blocking {
        control::adjust("nccl threads", 1);
        clock::spend(THREAD_START);
        return Err(IN_PROGRESS);
    }
    loop {
        match poll(comm) {
            Err(IN_PROGRESS) => thread::sleep(Duration::from_micros(200)),
            outcome => return outcome,
        }
    }
}

impl Comm {
    /// Takes the buffers of the communicator itself, or of one algorithm, unless it has them.
    fn allocate(&self, algorithm: Option<(Kind, bool)>) -> Status {
        if let Entry::Vacant(entry) = lock(&self.buffers).entry(algorithm) {
            entry.insert(Physical::take(self.card, BUFFER_BYTES).map_err(|_| CUDA_ERROR)?);
        }
        Ok(())
    }

    fn free(&self) {
        lock(&self.buffers).clear();
        *lock(&self.last) = None;
    }
}

/// Bytes in `count` elements of an NCCL type; only `f32` can be summed.
fn bytes(count: usize, datatype: c_int, reduction: Option<c_int>) -> Status<usize> {
    match (datatype, reduction) {
        (1, None) => Ok(count),
        (7, None | Some(0)) => Ok(count * 4),
        _ => Err(INVALID_ARGUMENT),
    }
}

unsafe fn start(comm: usize, stream: usize, collective: Collective) -> Status {
    let comm = find(comm)?;
    let stream = streams::find(stream).map_err(|_| CUDA_ERROR)?;
    ensure(current().is_ok_and(|card| std::ptr::eq(card, comm.card)), CUDA_ERROR)?;
    let size = comm.board.size;
    ensure(collective.root < size && collective.is_well_placed(comm.rank, size), INVALID_ARGUMENT)?;
    comm.allocate(Some(collective.algorithm(size)))?;
    ensure(comm.is_idle.swap(false, SeqCst), INVALID_USAGE)?;
    *lock(&comm.unqueued) = Some((stream, collective));
    complete(&comm)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: c_int) -> *const c_char {
    let text = match code {
        CUDA_ERROR => c"unhandled CUDA error: no memory, or the wrong stream or context",
        SYSTEM_ERROR => c"system error",
        INVALID_USAGE => c"invalid usage: two ranks on one GPU, or calls that do not match",
        _ => c"invalid argument",
    };
    text.as_ptr()
}

exports! {
    fn ncclGetVersion(version: *mut c_int) {
        put(version, setting("SHARDLOCK_DOUBLE_NCCL", 22_707) as c_int)
    }

    fn ncclGetUniqueId(id: *mut Id) {
        let random = RandomState::new().hash_one(0).to_ne_bytes();
        let family = setting("SHARDLOCK_DOUBLE_ADDRESS_FAMILY", libc::AF_INET as u64) as u16;
        let [low, high] = family.to_ne_bytes();
        put(id, Id { random, address: [low, high, 0, 9, 127, 0, 0, 1], rest: [0; 112] })
    }

    fn ncclCommInitRankConfig(out: *mut usize, size: c_int, id: Id, rank: c_int, config: &Config) {
        let is_understood = config.size >= size_of::<Config>() && config.version >= 21_400;
        ensure(is_understood && config.magic == 0xcafe_beef, INVALID_ARGUMENT)?;
        ensure((0..size).contains(&rank) && id.random != [0; 8], INVALID_ARGUMENT)?;
        let name = format!("nccl-double-{:016x}", u64::from_ne_bytes(id.random));
let card = current().map_err(|_| CUDA_ERROR)?;
let rank = rank as usize;
        let board = Board::join(&name, rank, size as usize, card.physical).map_err(|_| SYSTEM_ERROR)?;
        let is_blocking = setting("NCCL_COMM_BLOCKING", u64::from(config.blocking != 0)) != 0;
        let (buffers, last, is_idle, unqueued, error, aborted) = Default::default();
        let comm = Comm { board, rank, card, is_blocking, buffers, last, is_idle, unqueued, error, aborted };
        let comm = Arc::new(comm);
        comm.allocate(None)?;
        put(out, COMMS.add(Arc::clone(&comm)))?;
        complete(&comm)
    }

    fn ncclCommGetAsyncError(comm: usize, state: *mut c_int) {
        put(state, poll(&find(comm)?).err().unwrap_or(0))
    }

    fn ncclCommFinalize(comm: usize) {
        let comm = find(comm)?;
        ensure(comm.is_idle.swap(false, SeqCst), INVALID_USAGE)?;
        let last = lock(&comm.last).take();
        last.iter().try_for_each(Point::block).map_err(|_| CUDA_ERROR)?;
        complete(&comm)
    }

    fn ncclCommDestroy(comm: usize) {
        ensure(find(comm)?.is_idle.load(SeqCst), INVALID_USAGE)?;
        COMMS.remove(comm).map(|comm| comm.free())
    }

    fn ncclCommAbort(comm: usize) {
        find(comm)?.aborted.store(true, SeqCst);
        COMMS.remove(comm).map(|comm| comm.free())
    }

    fn ncclAllGather(send: usize, receive: usize, count: usize, of: c_int, comm: usize, stream: usize) {
        let len = bytes(count, of, None)?;
        start(comm, stream, Collective { kind: Kind::AllGather, send, receive, len, root: 0 })
    }

    fn ncclReduceScatter(
        send: usize, receive: usize, count: usize, of: c_int, op: c_int, comm: usize, stream: usize,
    ) {
        let len = bytes(count, of, Some(op))?;
        start(comm, stream, Collective { kind: Kind::ReduceScatter, send, receive, len, root: 0 })
    }

    fn ncclAllReduce(
        send: usize, receive: usize, count: usize, of: c_int, op: c_int, comm: usize, stream: usize,
    ) {
        let len = bytes(count, of, Some(op))?;
        start(comm, stream, Collective { kind: Kind::AllReduce, send, receive, len, root: 0 })
    }

    fn ncclBroadcast(
        send: usize, receive: usize, count: usize, of: c_int, root: c_int, comm: usize, stream: usize,
    ) {
let len = bytes(count, of, None)?;
let root = root as usize;
        start(comm, stream, Collective { kind: Kind::Broadcast, send, receive, len, root })
    }
}
