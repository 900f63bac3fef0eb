//! Collectives on NCCL: one rank for each GPU, across threads, processes and nodes.

mod communicator;
mod library;
mod neighbours;
mod tree;

use std::ffi::c_int;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use shardlock_core::Bytes;
use shardlock_model::Dtype;

use self::communicator::Communicator;
use self::library::{Library, dotted};
use self::tree::Tree;
use super::call::{Call, check_note};
use super::{Collectives, NOTE_BYTES_MAX};
use crate::device::error::require;
use crate::device::{
    Backend, Card, CardBuffer, CudaDevice, DeviceError, Hold, Piece, Result, Span, Stream,
};

/// Through the GPUs, a note travels as its length and then its bytes, padded.
const SLOT: usize = size_of::<u32>() + NOTE_BYTES_MAX;

/// What the ranks of a new group find each other by. One rank makes it and sends it to the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct NcclId(pub [u8; 128]);

impl NcclId {
    /// A new id, good for one group, which this process must be a rank of.
    pub fn generate() -> Result<Self> {
        let nccl = Library::get()?;
        let mut id = Self([0; 128]);
        // SAFETY: the pointer is to a local of NCCL's layout.
        nccl.check("ncclGetUniqueId", unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
        Ok(id)
    }

    /// Where the rank that made it listens. NCCL does not document this, but keeps a socket address
    /// after the first eight bytes. If it ever stops, votes only become slower.
    #[doc(hidden)]
    pub fn address(&self) -> Option<SocketAddr> {
        let (family, rest) = self.0[8..].split_first_chunk()?;
        let (port, rest) = rest.split_first_chunk()?;
        let port = u16::from_be_bytes(*port);
        match c_int::from(u16::from_ne_bytes(*family)) {
            libc::AF_INET => Some((Ipv4Addr::from(*rest.first_chunk()?), port).into()),
            libc::AF_INET6 => Some((Ipv6Addr::from(*rest[4..].first_chunk::<16>()?), port).into()),
            _ => None,
        }
    }
}

/// One rank's membership of an NCCL communicator.
///
/// NCCL chooses the order of its sums, and does not compare the ranks' calls: agree on them with
/// [`exchange`](Collectives::exchange) first. Any error past the checks of arguments breaks the
/// group.
///
/// Notes go from CPU to CPU over TCP, on the interface that NCCL itself starts up on, so they wait
/// for no work on a GPU. If those connections cannot be made, notes go through NCCL.
pub struct Nccl {
    communicator: Communicator,
    tree: Option<Tree>,
    /// A `Card` of the group's own on the same GPU, which takes nothing from the rank's capacity.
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
        let notes = side.alloc(Bytes(SLOT as u64) * size as u64)?;
        let ordinal = side.description().ordinal;
        let communicator =
            Communicator::join(id, (rank as c_int, size as c_int), ordinal, timeout)?;
        let mut group = Self { communicator, tree: None, side, notes };
        let tree = Tree::grow((rank, size), id.address(), |note| group.exchange(note))?;
        Ok(Self { tree, ..group })
    }

    fn run(&mut self, call: Call, stream: Stream, span: Span<'_>) -> Result<()> {
        let hold = self.hold(call, stream, span)?;
        let ran = run_held(&mut self.communicator, call, stream, &hold);
        self.breaking(ran)
    }

    fn hold<'a>(&self, call: Call, stream: Stream, span: Span<'a>) -> Result<Hold<'a>> {
        let hold = call.hold(stream, span, self.size())?;
        let theirs = hold.card.description();
        let ours = self.side.description();
        let is_ours = (theirs.backend, theirs.ordinal) == (Backend::Cuda, ours.ordinal);
        require(is_ours, call.name(), "its buffer is not on this rank's GPU").map(|()| hold)
    }

    /// Breaks the group if `outcome` is an error.
    fn breaking<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| {
            self.tree = None;
            self.communicator.abort(error);
        })
    }

    /// Kernels carry the notes to the GPU and back, since a copy would wait behind a move.
    fn exchange_on_gpus(&mut self, note: &[u8]) -> Result<Vec<Vec<u8>>> {
        let stream = Stream::Compute;
        let start = self.rank() * SLOT;
        let carry = |from: Span<'_>, to: Span<'_>| {
            self.side.convert(stream, &[Piece::new(from.floats(Dtype::F32), to.floats(Dtype::F32))])
        };
        let mut words = vec![0_u32; self.communicator.size * SLOT / 4];
        let slots: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        let framed = [&(note.len() as u32).to_le_bytes(), note].concat();
        slots[start..start + framed.len()].copy_from_slice(&framed);
        carry(Span::of(slots), self.notes.all())?;
        let hold = Call::AllGather.hold(stream, self.notes.all(), self.communicator.size)?;
        run_held(&mut self.communicator, Call::AllGather, stream, &hold)?;
        drop(hold);
        carry(self.notes.all(), Span::of_mut(slots))?;
        let unframe = |(rank, slot): (usize, &[u8])| {
            let parts = slot.split_first_chunk();
            let note = parts.and_then(|(len, rest)| rest.get(..u32::from_le_bytes(*len) as usize));
            note.map(<[u8]>::to_vec).ok_or_else(|| diverged("exchange", rank))
        };
        slots.chunks(SLOT).enumerate().map(unframe).collect()
    }

    fn run_every_size(&mut self, call: Call, bytes: Bytes) -> Result<()> {
        let whole = Bytes(4) * self.size() as u64;
        let buffer = self.side.alloc(bytes.round_up(whole))?;
        self.side.zero(Stream::Compute, buffer.all())?;
        // NCCL picks an algorithm by the size as well.
        let smaller = |&len: &Bytes| (len.0 >= 1 << 14).then_some(Bytes(len.0 / 8));
        for len in std::iter::successors(Some(bytes), smaller) {
            self.run(call, Stream::Compute, buffer.span(0..len.round_up(whole).0)?)?;
        }
        Ok(())
    }
}

/// Returns when `stream` has no work left.
fn run_held(
    communicator: &mut Communicator,
    call: Call,
    stream: Stream,
    hold: &Hold<'_>,
) -> Result<()> {
    let queued = if hold.len == 0 { Ok(()) } else { communicator.queue(call, stream, hold) };
    let queued = queued.inspect_err(|error| communicator.abort(error));
    let finished = hold.card.synchronize(stream);
    // NCCL reports a fault of the GPU under a code of its own, which hides that it is fatal.
    if finished.as_ref().is_err_and(DeviceError::is_fatal) {
        return finished;
    }
    queued.and(finished).and_then(|()| communicator.verdict(call.name()))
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
        let notes = self.communicator.stands("exchange").and_then(|()| match &self.tree {
            Some(tree) => tree.exchange(note, self.communicator.timeout()),
            None => self.exchange_on_gpus(note),
        });
        self.breaking(notes)
    }

    fn split(&mut self, color: Option<u32>) -> Result<Option<Box<dyn Collectives>>> {
        let ours = color.map_or(Vec::new(), |color| color.to_le_bytes().to_vec());
        let colors = self.exchange(&ours)?;
        let members: Vec<_> = (0..self.size()).filter(|&rank| colors[rank] == ours).collect();
        let rank = members.partition_point(|&rank| rank < self.rank());
        let id = (color.is_some() && rank == 0).then(NcclId::generate).transpose();
        let id = self.breaking(id)?;
        let ids = self.exchange(id.as_ref().map_or(&[], |id| &id.0))?;
        let Some(&first) = members.first().filter(|_| color.is_some()) else { return Ok(None) };
        let id = NcclId(ids[first].as_slice().try_into().map_err(|_| diverged("split", first))?);
        let timeout = self.communicator.timeout();
        Ok(Some(Box::new(Self::join_on(self.side.clone(), id, rank, members.len(), timeout)?)))
    }

    fn abort(&mut self) {
        self.tree = None;
        self.communicator.abort(&"this rank has left");
    }

    fn queue(&mut self, call: Call, stream: Stream, span: Span<'_>) -> Result<()> {
        let hold = self.hold(call, stream, span)?;
        if span.is_empty() {
            return Ok(());
        }
        let queued = self.communicator.queue(call, stream, &hold);
        self.breaking(queued)
    }

    fn verdict(&mut self) -> Result<()> {
        let verdict = self.communicator.verdict("a queued collective");
        self.breaking(verdict)
    }

    fn warm_up(&mut self, call: Call, bytes: Bytes) -> Result<()> {
        let ran = self.run_every_size(call, bytes);
        self.breaking(ran)
    }
}

fn diverged(ours: &str, rank: usize) -> DeviceError {
    DeviceError::Diverged { ours: ours.to_owned(), rank, theirs: "something else".to_owned() }
}
