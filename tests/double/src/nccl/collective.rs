//! One collective as work on a stream: rounds in which every rank posts a part and reads the rest.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::board::SLOT_BYTES;
use super::{Comm, INVALID_USAGE};
use crate::cards::Card;
use crate::clock::{Engine, Nanoseconds, Timing, rate};
use crate::races::Access;
use crate::{Status, memory};

const LATENCY: Nanoseconds = 10_000;
/// From this size on, a collective has another algorithm than a small one.
const LARGE: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    AllGather,
    ReduceScatter,
    AllReduce,
    Broadcast,
}

pub(super) struct Collective {
    pub kind: Kind,
    pub send: usize,
    pub receive: usize,
    /// NCCL's count, in bytes.
    pub len: usize,
    pub root: usize,
}

impl Collective {
    /// The bytes in the send buffer and in the receive buffer.
    fn lens(&self, size: usize) -> (usize, usize) {
        match self.kind {
            Kind::AllGather => (self.len, self.len * size),
            Kind::ReduceScatter => (self.len * size, self.len),
            Kind::AllReduce | Kind::Broadcast => (self.len, self.len),
        }
    }

    /// NCCL picks an algorithm by the kind and the size, and connects each at its first use.
    pub(super) fn algorithm(&self, size: usize) -> (Kind, bool) {
        let (sent, received) = self.lens(size);
        (self.kind, sent.max(received) >= LARGE)
    }

    /// The time of a ring, if all ranks come to it together.
    pub(super) fn timing(&self, size: usize) -> Timing {
        let received = match self.kind {
            Kind::AllGather | Kind::ReduceScatter => self.len * (size - 1),
            Kind::AllReduce => 2 * self.len * (size - 1) / size,
            Kind::Broadcast => self.len,
        };
        Timing::Run(Some(Engine::NvLink), LATENCY + received as u64 / rate::NVLINK)
    }

    pub(super) fn accesses(&self, size: usize) -> [Access; 2] {
        let (sent, received) = self.lens(size);
        [Access::new(self.send, sent, false), Access::new(self.receive, received, true)]
    }

    /// Whether the buffers are apart, or overlap in the one way that NCCL allows.
    pub(super) fn is_well_placed(&self, rank: usize, size: usize) -> bool {
        let Self { send, receive, len, .. } = *self;
        let (sent, received) = self.lens(size);
        let is_in_place = match self.kind {
            Kind::AllGather => send == receive + rank * len,
            Kind::ReduceScatter => receive == send + rank * len,
            Kind::AllReduce | Kind::Broadcast => send == receive,
        };
        is_in_place || send + sent <= receive || receive + received <= send
    }

    pub(super) unsafe fn into_work(self, comm: Arc<Comm>) -> impl FnMut(&Card) -> Status<bool> {
        let mut done = 0;
        move |card| {
            let board = &comm.board;
            let seat = comm.board.seat(comm.rank);
            let (sent, received) = self.lens(board.size);
            memory::reach(card, self.send, sent).and(memory::reach(
                card,
                self.receive,
                received,
            ))?;
            let signature = [self.kind as u64, self.len as u64, self.root as u64];
            while done < self.len && !comm.aborted.load(SeqCst) {
                let progress = seat.progress.load(SeqCst);
                let part = (self.len - done).min(SLOT_BYTES / 4 / board.size * 4);
                let signed = |rank| board.seat(rank).signature.each_ref().map(|it| it.load(SeqCst));
                if !board.all_reached(progress) {
                    return Ok(false);
                } else if progress.is_multiple_of(2) {
                    seat.signature.iter().zip(signature).for_each(|(to, it)| to.store(it, SeqCst));
                    self.post(&comm, done, part);
                } else if (0..board.size).all(|rank| signed(rank) == signature) {
                    self.read(&comm, done, part);
                    done += part;
                } else {
                    // Real NCCL would hang or corrupt memory; a test is better off told.
                    comm.error.store(INVALID_USAGE, SeqCst);
                    return Ok(false);
                }
                seat.progress.fetch_add(1, SeqCst);
            }
            Ok(true)
        }
    }

    unsafe fn post(&self, comm: &Comm, done: usize, part: usize) {
        let chunks = if self.kind == Kind::ReduceScatter { comm.board.size } else { 1 };
        for chunk in 0..chunks {
            copy(
                self.send + chunk * self.len + done,
                comm.board.slot(comm.rank) + chunk * part,
                part,
            );
        }
    }

    unsafe fn read(&self, comm: &Comm, done: usize, part: usize) {
        let board = &comm.board;
        let to = self.receive + done;
        match self.kind {
            Kind::Broadcast => copy(board.slot(self.root), to, part),
            Kind::AllGather => {
                (0..board.size).for_each(|rank| copy(board.slot(rank), to + rank * self.len, part));
            }
            Kind::ReduceScatter | Kind::AllReduce => {
                let offset = if self.kind == Kind::AllReduce { 0 } else { comm.rank * part };
                copy(board.slot(0) + offset, to, part);
                let sums = slice::from_raw_parts_mut(to as *mut f32, part / 4);
                for rank in 1..board.size {
                    let terms =
                        slice::from_raw_parts((board.slot(rank) + offset) as *const f32, part / 4);
                    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
                }
            }
        }
    }
}

unsafe fn copy(from: usize, to: usize, len: usize) {
    (to as *mut u8).copy_from_nonoverlapping(from as *const u8, len);
}
