//! Collectives on NCCL: one rank for each GPU, across threads, processes and nodes.

mod communicator;
mod library;
mod neighbours;

use std::ffi::c_int;
use std::time::Duration;

use shardlock_core::Bytes;

use self::communicator::Communicator;
use self::library::{Library, dotted};
use super::call::{Call, check_note};
use super::{Collectives, NOTE_BYTES_MAX};
use crate::device::error::require;
use crate::device::{Backend, Card, CardBuffer, CudaDevice, DeviceError, Result, Span, Stream};

/// A note travels as its length and then its bytes, padded.
const SLOT: usize = size_of::<u32>() + NOTE_BYTES_MAX;

/// What the ranks of a new group find each other by. One rank makes it and sends it to the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct NcclId(pub [u8; 128]);

impl NcclId {
    /// A new id, good for one group, which this process must be a rank of.
    pub fn generate() -> Result<Self> {
        let (nccl, mut id) = (Library::get()?, Self([0; 128]));
        // SAFETY: the pointer is to a local of NCCL's layout.
        nccl.check("ncclGetUniqueId", unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
        Ok(id)
    }
}

/// One rank's membership of an NCCL communicator.
///
/// NCCL chooses the order of its sums, and does not compare the ranks' calls: agree on them with
/// [`exchange`](Collectives::exchange) first. Any error past the checks of arguments breaks the
/// group.
pub struct Nccl {
    communicator: Communicator,
    /// Notes pass through a card of their own, on the same GPU.
    side: Card,
    notes: CardBuffer,
}

impl Nccl {
    /// The version of the NCCL that would be used, or why there is none.
    pub fn version() -> Result<String> {
        Library::get()?.version().map(dotted)
    }

    /// Joins the group `id` on GPU `ordinal`, and waits up to `timeout` for its other ranks.
    pub fn join(
        id: NcclId,
        rank: usize,
        size: usize,
        ordinal: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let holds = rank < size && c_int::try_from(size).is_ok();
        require(holds, "joining a group", "the rank is not below the number of ranks")?;
        Self::join_on(Card::new(CudaDevice::open(ordinal)?, Bytes::MAX), id, rank, size, timeout)
    }

    fn join_on(
        side: Card,
        id: NcclId,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let (notes, ordinal) =
            (side.alloc(Bytes(SLOT as u64) * size as u64)?, side.description().ordinal);
        let communicator =
            Communicator::join(id, (rank as c_int, size as c_int), ordinal, timeout)?;
        Ok(Self { communicator, side, notes })
    }

    fn run(&mut self, call: Call, stream: Stream, span: Span<'_>) -> Result<()> {
        let hold = call.hold(stream, span, self.size())?;
        let (theirs, ours) = (hold.card.description(), self.side.description());
        let is_ours = (theirs.backend, theirs.ordinal) == (Backend::Cuda, ours.ordinal);
        require(is_ours, call.name(), "its buffer is not on this rank's GPU")?;
        if span.is_empty() {
            return hold.card.synchronize(stream);
        }
        self.communicator.run(call, stream, &hold)
    }
}

impl Collectives for Nccl {
    fn rank(&self) -> usize {
        self.communicator.rank
    }

    fn size(&self) -> usize {
        self.communicator.size
    }

    fn all_gather(&mut self, stream: Stream, span: Span<'_>) -> Result<()> {
        self.run(Call::AllGather, stream, span)
    }

    fn reduce_scatter(&mut self, stream: Stream, span: Span<'_>) -> Result<()> {
        self.run(Call::ReduceScatter, stream, span)
    }

    fn all_reduce(&mut self, stream: Stream, span: Span<'_>) -> Result<()> {
        self.run(Call::AllReduce, stream, span)
    }

    fn broadcast(&mut self, stream: Stream, span: Span<'_>, root: usize) -> Result<()> {
        self.run(Call::Broadcast { root }, stream, span)
    }

    fn exchange(&mut self, note: &[u8]) -> Result<Vec<Vec<u8>>> {
        check_note(note)?;
        let (stream, start) = (Stream::Compute, (self.rank() * SLOT) as u64);
        let mut slots = vec![0u8; self.size() * SLOT];
        let framed = [&(note.len() as u32).to_le_bytes(), note].concat();
        let ours = self.notes.span(start..start + framed.len() as u64)?;
        let exchanged = self.side.copy(stream, Span::of(&framed), ours).and_then(|()| {
            let hold = Call::AllGather.hold(stream, self.notes.all(), self.communicator.size)?;
            self.communicator.run(Call::AllGather, stream, &hold)?;
            drop(hold);
            self.side.copy(stream, self.notes.all(), Span::of_mut(&mut slots))
        });
        exchanged.inspect_err(|error| self.communicator.abort(error))?;
        let unframe = |(rank, slot): (usize, &[u8])| {
            let parts = slot.split_first_chunk();
            let note = parts.and_then(|(len, rest)| rest.get(..u32::from_le_bytes(*len) as usize));
            note.map(<[u8]>::to_vec).ok_or_else(|| diverged("exchange", rank))
        };
        slots.chunks(SLOT).enumerate().map(unframe).collect()
    }

    fn split(&mut self, color: Option<u32>) -> Result<Option<Box<dyn Collectives>>> {
        let ours = color.map_or(Vec::new(), |color| color.to_le_bytes().to_vec());
        let colors = self.exchange(&ours)?;
        let members: Vec<_> = (0..self.size()).filter(|&rank| colors[rank] == ours).collect();
        let rank = members.partition_point(|&rank| rank < self.rank());
        let id = (color.is_some() && rank == 0).then(NcclId::generate).transpose();
        let id = id.inspect_err(|error| self.communicator.abort(error))?;
        let ids = self.exchange(id.as_ref().map_or(&[], |id| &id.0))?;
        let Some(&first) = members.first().filter(|_| color.is_some()) else { return Ok(None) };
        let id = NcclId(ids[first].as_slice().try_into().map_err(|_| diverged("split", first))?);
        let timeout = self.communicator.timeout;
        Ok(Some(Box::new(Self::join_on(self.side.clone(), id, rank, members.len(), timeout)?)))
    }

    fn abort(&mut self) {
        self.communicator.abort(&"this rank has left");
    }
}

fn diverged(ours: &str, rank: usize) -> DeviceError {
    DeviceError::Diverged { ours: ours.to_owned(), rank, theirs: "something else".to_owned() }
}
