//! The collectives on GPU memory as values, so that every implementation checks them alike.

use super::NOTE_BYTES_MAX;
use crate::device::error::require;
use crate::device::{Hold, Result, Span, Stream};

/// One of the methods of [`Collectives`](super::Collectives) that work on a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the methods explain them")]
#[non_exhaustive]
pub enum Call {
    AllGather,
    ReduceScatter,
    AllReduce,
    Broadcast { root: usize },
}

impl Call {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::AllGather => "all-gather",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllReduce => "all-reduce",
            Self::Broadcast { .. } => "broadcast",
        }
    }

    /// Checks `span` for this call among `ranks`, and keeps other work away from it.
    pub(super) fn hold(self, stream: Stream, span: Span<'_>, ranks: usize) -> Result<Hold<'_>> {
        let name = self.name();
        let hold = Hold::for_collective(stream, name, span)?;
        let (element, chunks) = match self {
            Self::AllGather => (1, ranks as u64),
            Self::ReduceScatter => (4, ranks as u64),
            Self::AllReduce => (4, 1),
            Self::Broadcast { root } => {
                require(root < ranks, name, "its root is not a rank of the group")?;
                (1, 1)
            }
        };
        let whole = (hold.address | hold.len).is_multiple_of(element);
        require(whole, name, "its range starts or ends in the middle of an f32")?;
        let even = hold.len.is_multiple_of(element * chunks);
        require(even, name, "its range does not divide evenly among the ranks")?;
        Ok(hold)
    }
}

pub(super) fn check_note(note: &[u8]) -> Result<()> {
    require(note.len() <= NOTE_BYTES_MAX, "exchange", "a note is longer than 4096 bytes")
}
