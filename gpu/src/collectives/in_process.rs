//! Collectives for ranks that are threads, made of the device's own copies and additions.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use shardlock_model::Dtype;

use super::Collectives;
use super::call::{Call, check_note};
use super::meeting::Meeting;
use crate::device::{Backend, Card, DeviceError, Piece, Result, Span, Stream};

/// One thread's membership of a group whose ranks are all on the host backend, or all on one GPU.
///
/// Sums are taken in rank order. When one rank's call fails, or the ranks' calls differ, every
/// rank gets an error and the group stays usable.
pub struct InProcess {
    rank: usize,
    size: usize,
    timeout: Duration,
    meeting: Arc<Meeting<Result<Message>>>,
}

enum Message {
    /// A span is ready for the other ranks to work on.
    Ready {
        shape: Shape,
        address: u64,
    },
    /// This rank has stopped working on the others' spans.
    Done,
    Note(Vec<u8>),
    Color(Option<u32>),
    /// From the first rank of a new group, where that group meets.
    Venue(Option<Arc<Meeting<Result<Message>>>>),
}

/// What must be the same on every rank.
#[derive(Clone, Copy, PartialEq)]
struct Shape {
    call: Call,
    len: u64,
    device: (Backend, usize),
}

impl InProcess {
    /// The members of a new group, in rank order, each of which waits `timeout` for the others.
    pub fn group(size: usize, timeout: Duration) -> Vec<Self> {
        let meeting = Arc::new(Meeting::new(size));
        (0..size).map(|rank| Self { rank, size, timeout, meeting: Arc::clone(&meeting) }).collect()
    }

    /// Sends `ours`, and reads every rank's message with `read`, which rejects the wrong kind.
    fn round<T>(
        &self,
        operation: &'static str,
        ours: Result<Message>,
        timeout: Duration,
        read: impl Fn(&Message) -> Option<T>,
    ) -> Result<Vec<T>> {
        let minutes = self.meeting.attend(operation, self.rank, ours, timeout)?;
        let ours = minutes[self.rank].as_ref().map_err(DeviceError::clone)?;
        let read_rank = |(rank, theirs): (usize, &Result<Message>)| match theirs {
            Ok(theirs) => read(theirs).ok_or_else(|| DeviceError::Diverged {
                ours: ours.to_string(),
                rank,
                theirs: theirs.to_string(),
            }),
            Err(cause) => {
                Err(DeviceError::PeerFailed { operation, rank, cause: cause.clone().into() })
            }
        };
        minutes.iter().enumerate().map(read_rank).collect()
    }

    fn run(&self, call: Call, stream: Stream, span: Span<'_>) -> Result<()> {
        let held = call.hold(stream, span, self.size).and_then(|hold| {
            hold.card.synchronize(stream)?;
            let device = hold.card.description();
            Ok((Shape { call, len: hold.len, device: (device.backend, device.ordinal) }, hold))
        });
        let ready = match &held {
            Ok((shape, hold)) => Ok(Message::Ready { shape: *shape, address: hold.address }),
            Err(error) => Err(error.clone()),
        };
        let spans =
            self.round(call.name(), ready, self.timeout, |theirs| match (theirs, &held) {
                (Message::Ready { shape, address }, Ok((ours, _))) if shape == ours => {
                    // SAFETY: its rank holds this span, on our device, until we have all said `Done`.
                    // Until then ranks write only chunks that no other rank touches.
                    Some(unsafe { Span::foreign(*address, shape.len) })
                }
                _ => None,
            })?;
        let (_, hold) = held?;
        let queued = self.queue(call, hold.card, stream, &spans);
        let done = queued.and(hold.card.synchronize(stream)).map(|()| Message::Done);
        // Every rank is now certain to come, and leaving early would free memory under its copies.
        self.round(call.name(), done, Duration::MAX, |_| Some(())).map(drop)
    }

    /// Queues this rank's share of the work on every rank's span.
    fn queue(&self, call: Call, card: &Card, stream: Stream, spans: &[Span<'_>]) -> Result<()> {
        let me = self.rank;
        let len = spans[self.rank].len();
        let copy = |from: usize, to: usize, bytes: Range<u64>| {
            if from == to {
                return Ok(());
            }
            card.copy(stream, spans[from].span(bytes.clone())?, spans[to].span(bytes)?)
        };
        let chunk = |rank: usize, element: u64| {
            let step = (len / element).div_ceil(self.size as u64) * element;
            len.min(rank as u64 * step)..len.min((rank as u64 + 1) * step)
        };
        let sum_into_first = || {
            let ours = |rank: usize| spans[rank].span(chunk(me, 4)).map(|s| s.floats(Dtype::F32));
            (1..self.size).try_for_each(|rank| {
                card.accumulate(stream, &[Piece::new(ours(rank)?, ours(0)?)], 1.0)
            })
        };
        match call {
            Call::AllGather => (0..self.size).try_for_each(|rank| copy(rank, me, chunk(rank, 1))),
            Call::Broadcast { root } => copy(root, me, 0..len),
            Call::ReduceScatter => sum_into_first().and_then(|()| copy(0, me, chunk(me, 4))),
            Call::AllReduce => {
                sum_into_first()?;
                (1..self.size).try_for_each(|rank| copy(0, rank, chunk(me, 4)))
            }
        }
    }
}

impl Collectives for InProcess {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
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
        let ours = check_note(note).map(|()| Message::Note(note.to_vec()));
        self.round("exchange", ours, self.timeout, |theirs| match theirs {
            Message::Note(note) => Some(note.clone()),
            _ => None,
        })
    }

    fn split(&mut self, color: Option<u32>) -> Result<Option<Box<dyn Collectives>>> {
        let timeout = self.timeout;
        let colors = self.round("split", Ok(Message::Color(color)), timeout, |it| match it {
            Message::Color(color) => Some(*color),
            _ => None,
        })?;
        let members: Vec<_> = (0..self.size).filter(|&rank| colors[rank] == color).collect();
        let rank = members.partition_point(|&rank| rank < self.rank);
        let size = members.len();
        let venue = (color.is_some() && rank == 0).then(|| Arc::new(Meeting::new(size)));
        let mut venues =
            self.round("split", Ok(Message::Venue(venue)), timeout, |it| match it {
                Message::Venue(venue) => Some(venue.clone()),
                _ => None,
            })?;
        let meeting = venues.swap_remove(members[0]);
        Ok(meeting.map(|meeting| Box::new(Self { rank, size, timeout, meeting }) as _))
    }

    fn abort(&mut self) {
        self.meeting.leave(self.rank);
    }
}

impl Drop for InProcess {
    fn drop(&mut self) {
        self.abort();
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready { shape: Shape { call, len, device: (backend, ordinal) }, .. } => {
                write!(f, "{} of {len} bytes on {backend}:{ordinal}", call.name())?;
                match call {
                    Call::Broadcast { root } => write!(f, " from rank {root}"),
                    _ => Ok(()),
                }
            }
            Self::Done => f.write_str("the end of a collective"),
            Self::Note(_) => f.write_str("exchange"),
            Self::Color(_) | Self::Venue(_) => f.write_str("split"),
        }
    }
}
