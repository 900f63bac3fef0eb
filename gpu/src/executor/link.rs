//! Every copy that the executor makes, with a count of the bytes that cross the host link.

use std::cell::Cell;
use std::ops::Range;

use shardlock_core::{Bytes, Traffic};
use shardlock_model::Dtype;

use super::arena::HostBytes;
use crate::device::backend::OwnStream;
use crate::device::{Card, DeviceError, Piece, Rows, Span, Stream};
use crate::error::{Result, invalid};

/// A range of bytes on either side of the link.
#[derive(Clone, Copy)]
pub(super) enum Region<'a> {
    /// On the GPU, or in the trainer's own buffers.
    Card(Span<'a>),
    /// In a host copy.
    Host { bytes: &'a HostBytes, start: u64, len: u64 },
}

impl<'a> From<Span<'a>> for Region<'a> {
    fn from(span: Span<'a>) -> Self {
        Self::Card(span)
    }
}

impl<'a> From<&'a HostBytes> for Region<'a> {
    fn from(bytes: &'a HostBytes) -> Self {
        Self::Host { bytes, start: 0, len: bytes.len() }
    }
}

impl<'a> Region<'a> {
    pub(super) fn len(self) -> u64 {
        match self {
            Self::Card(span) => span.len(),
            Self::Host { len, .. } => len,
        }
    }

    pub(super) fn is_host(self) -> bool {
        matches!(self, Self::Host { .. })
    }

    pub(super) fn bytes(self, range: Range<u64>) -> Result<Self> {
        match self {
            Self::Card(span) => Ok(Self::Card(span.span(range)?)),
            Self::Host { bytes, start, len } if range.start <= range.end && range.end <= len => {
                Ok(Self::Host { bytes, start: start + range.start, len: range.end - range.start })
            }
            Self::Host { len, .. } => Err(DeviceError::OutOfRange { range, len }.into()),
        }
    }

    pub(super) fn elements(self, range: Range<u64>, dtype: Dtype) -> Result<Self> {
        self.bytes(dtype.bytes(range.start).0..dtype.bytes(range.end).0)
    }

    pub(super) fn on_card(self) -> Result<Span<'a>> {
        match self {
            Self::Card(span) => Ok(span),
            Self::Host { .. } => {
                invalid("this needs a part that is on the GPU, and it is streamed")
            }
        }
    }

    fn spans(self) -> Result<Vec<(u64, Span<'a>)>> {
        match self {
            Self::Card(span) => Ok(vec![(0, span)]),
            Self::Host { bytes, start, len } => bytes.spans(start..start + len),
        }
    }
}

/// A region of elements.
pub(super) type Typed<'a> = (Region<'a>, Dtype);

/// Conversions that are queued as one.
#[derive(Default)]
pub(super) struct CopyBatch<'a> {
    pieces: Vec<Piece<'a>>,
    /// What crosses the link unchanged. A copy engine is faster at that than a kernel, and leaves
    /// the GPU's cores to NCCL and the trainer.
    copies: Vec<(Span<'a>, Span<'a>)>,
    traffic: Traffic,
}

impl<'a> CopyBatch<'a> {
    /// Adds all of `from` into `to`.
    pub(super) fn add(&mut self, from: Typed<'a>, to: Typed<'a>) -> Result<()> {
        self.traffic += crossing(from.0, to.0);
        let is_copy = from.0.is_host() != to.0.is_host() && from.1 == to.1;
        pair_up((from.0, from.1.width()), (to.0, to.1.width()), |source, target| {
            if is_copy {
                self.copies.push((source, target));
            } else {
                self.pieces.push(Piece::new(source.floats(from.1), target.floats(to.1)));
            }
            Ok(())
        })
    }

    /// Adds rows that start where the regions do. Only a single row may be on the host.
    pub(super) fn add_rows(&mut self, from: Typed<'a>, to: Typed<'a>, rows: Rows) -> Result<()> {
        if rows.count == 1 {
            let row = |(region, dtype): Typed<'a>| {
                region.elements(0..rows.len, dtype).map(|r| (r, dtype))
            };
            return self.add(row(from)?, row(to)?);
        }
        let floats = |(region, dtype): Typed<'a>| region.on_card().map(|s| s.floats(dtype));
        self.pieces.push(Piece::strided(floats(from)?, floats(to)?, rows));
        Ok(())
    }
}

/// A GPU, and what has crossed its link.
pub(super) struct Link {
    pub card: Card,
    pub moved: Cell<Traffic>,
}

impl Link {
    pub(super) fn new(card: Card) -> Self {
        Self { card, moved: Cell::default() }
    }

    pub(super) fn copy(
        &self,
        stream: impl Into<OwnStream>,
        from: Region<'_>,
        to: Region<'_>,
    ) -> Result<()> {
        let stream = stream.into();
        pair_up((from, 1), (to, 1), |from, to| Ok(self.card.copy_own(stream, from, to)?))?;
        self.count(crossing(from, to));
        Ok(())
    }

    pub(super) fn convert(&self, stream: Stream, batch: &CopyBatch<'_>) -> Result<()> {
        for &(from, to) in &batch.copies {
            self.card.copy(stream, from, to)?;
        }
        self.card.convert(stream, &batch.pieces)?;
        self.count(batch.traffic);
        Ok(())
    }

    /// Adds `scale` times what `batch` reads to what it writes, all on the GPU.
    pub(super) fn accumulate(&self, batch: &CopyBatch<'_>, scale: f32) -> Result<()> {
        Ok(self.card.accumulate(Stream::Compute, &batch.pieces, scale)?)
    }

    pub(super) fn zero(&self, region: Region<'_>) -> Result<()> {
        match region {
            Region::Card(span) => Ok(self.card.zero(Stream::Compute, span)?),
            Region::Host { bytes, start, len } => bytes.write(start..start + len, |_, bytes| {
                bytes.fill(0);
                Ok(())
            }),
        }
    }

    pub(super) fn count(&self, traffic: Traffic) {
        let mut moved = self.moved.get();
        moved += traffic;
        self.moved.set(moved);
    }
}

/// The two buckets of a scratch buffer.
pub(super) fn halves(scratch: Span<'_>) -> Result<[Span<'_>; 2]> {
    let half = scratch.len() / 128 * 64;
    Ok([scratch.span(0..half)?, scratch.span(half..2 * half)?])
}

fn crossing(from: Region<'_>, to: Region<'_>) -> Traffic {
    match (from.is_host(), to.is_host()) {
        (true, false) => Traffic { up: Bytes(from.len()), down: Bytes::ZERO },
        (false, true) => Traffic { up: Bytes::ZERO, down: Bytes(to.len()) },
        _ => Traffic::default(),
    }
}

/// Cuts two regions of equally many elements, of the given widths, wherever either has a seam.
fn pair_up<'a>(
    (from, from_width): (Region<'a>, u64),
    (to, to_width): (Region<'a>, u64),
    mut each: impl FnMut(Span<'a>, Span<'a>) -> Result<()>,
) -> Result<()> {
    for (offset, source) in from.spans()? {
        let scaled = |bytes: u64| bytes / from_width * to_width;
        for (at, target) in to.bytes(scaled(offset)..scaled(offset + source.len()))?.spans()? {
            let scaled = |bytes: u64| bytes / to_width * from_width;
            each(source.span(scaled(at)..scaled(at + target.len()))?, target)?;
        }
    }
    Ok(())
}
