//! Non-blocking NCCL. A dead peer is never noticed, and sums are taken in rank order.

mod board;
mod collective;

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, Mutex};

use self::board::Board;
use self::collective::{Collective, Kind};
use crate::cards::{Card, current, setting};
use crate::streams::{self, Stream};
use crate::{Handles, Status, ensure, lock, put};

const CUDA_ERROR: c_int = 1;
pub(crate) const SYSTEM_ERROR: c_int = 2;
const INVALID_ARGUMENT: c_int = 4;
const INVALID_USAGE: c_int = 5;
const IN_PROGRESS: c_int = 7;

#[repr(C)]
struct Id([u8; 128]);

/// The start of `ncclConfig_t`.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

struct Comm {
    board: Board,
    rank: usize,
    card: &'static Card,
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
        stream.push(collective.into_work(Arc::clone(comm)));
    }
    comm.is_idle.store(true, SeqCst);
    let error = comm.error.load(SeqCst);
    ensure(error == 0, error)
}

/// Bytes in `count` elements of an NCCL type; only `f32` can be summed.
fn bytes(count: usize, datatype: c_int, reduction: Option<c_int>) -> Status<usize> {
    match (datatype, reduction) {
        (1, None) => Ok(count),
        (7, None | Some(0)) => Ok(count * 4),
        _ => Err(INVALID_ARGUMENT),
    }
}

fn start(comm: usize, stream: usize, collective: Collective) -> Status {
    let (comm, stream) = (find(comm)?, streams::find(stream).map_err(|_| CUDA_ERROR)?);
    ensure(current().is_ok_and(|card| std::ptr::eq(card, comm.card)), CUDA_ERROR)?;
    let size = comm.board.size;
    ensure(collective.root < size && collective.is_well_placed(comm.rank, size), INVALID_ARGUMENT)?;
    ensure(comm.is_idle.swap(false, SeqCst), INVALID_USAGE)?;
    *lock(&comm.unqueued) = Some((stream, collective));
    Err(IN_PROGRESS)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: c_int) -> *const c_char {
    let text = match code {
        CUDA_ERROR => c"wrong stream or context",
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
        let name = format!("nccl-double-{:016x}", RandomState::new().hash_one(0));
        let mut bytes = [0; 128];
        bytes[..name.len()].copy_from_slice(name.as_bytes());
        put(id, Id(bytes))
    }

    fn ncclCommInitRankConfig(out: *mut usize, size: c_int, id: Id, rank: c_int, config: &Config) {
        let is_understood = config.size >= size_of::<Config>() && config.version >= 21_400;
        ensure(is_understood && config.magic == 0xcafe_beef && config.blocking == 0, INVALID_ARGUMENT)?;
        ensure((0..size).contains(&rank), INVALID_ARGUMENT)?;
        let name = CStr::from_bytes_until_nul(&id.0).ok().and_then(|name| name.to_str().ok());
        let name = name.filter(|name| name.starts_with("nccl-double-")).ok_or(INVALID_ARGUMENT)?;
        let (card, rank) = (current().map_err(|_| CUDA_ERROR)?, rank as usize);
        let board = Board::join(name, rank, size as usize, card.physical).map_err(|_| SYSTEM_ERROR)?;
        let (is_idle, unqueued, error, aborted) = Default::default();
        put(out, COMMS.add(Arc::new(Comm { board, rank, card, is_idle, unqueued, error, aborted })))?;
        Err(IN_PROGRESS)
    }

    fn ncclCommGetAsyncError(comm: usize, state: *mut c_int) {
        put(state, poll(&find(comm)?).err().unwrap_or(0))
    }

    fn ncclCommFinalize(comm: usize) {
        ensure(find(comm)?.is_idle.swap(false, SeqCst), INVALID_USAGE).and(Err(IN_PROGRESS))
    }

    fn ncclCommDestroy(comm: usize) {
        ensure(find(comm)?.is_idle.load(SeqCst), INVALID_USAGE)?;
        COMMS.remove(comm).map(drop)
    }

    fn ncclCommAbort(comm: usize) {
        find(comm)?.aborted.store(true, SeqCst);
        COMMS.remove(comm).map(drop)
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
        let (len, root) = (bytes(count, of, None)?, root as usize);
        start(comm, stream, Collective { kind: Kind::Broadcast, send, receive, len, root })
    }
}
