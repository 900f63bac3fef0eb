//! Windows on the GPU, through which streamed state passes.

use std::ops::Range;

use shardlock_model::Dtype;
use shardlock_model::layout::buckets;

use super::link::{Link, Region, halves};
use super::store::PartCopy;
use crate::device::{Event, Span, Stream};
use crate::error::{Result, invalid};

/// Uploads the unit that a pass is expected to want next while it computes on the last.
pub(super) struct Prefetcher<'a> {
    weights: PartCopy<'a>,
    /// The units of one micro-batch, in the order that they are expected in.
    order: Vec<usize>,
    /// What this micro-batch has yet to ask for, last first.
    expected: Vec<usize>,
    /// How many more micro-batches are expected after this one.
    later_micro_batches: u32,
    /// The first is the one that was uploaded ahead.
    windows: [Span<'a>; 2],
    ahead: Option<usize>,
}

impl<'a> Prefetcher<'a> {
    /// Takes its windows from the end of `scratch`, and returns the rest.
    pub(super) fn new(
        weights: PartCopy<'a>,
        order: Vec<usize>,
        micro_batches: u32,
        scratch: Span<'a>,
    ) -> Result<(Self, Span<'a>)> {
        let size = weights.layout.largest_unit().0;
        let start = scratch.len().saturating_sub(2 * size);
        let windows =
            [scratch.span(start..start + size)?, scratch.span(start + size..start + 2 * size)?];
        let prefetcher = Self {
            weights,
            expected: order.iter().rev().copied().collect(),
            order,
            later_micro_batches: micro_batches.saturating_sub(1),
            windows,
            ahead: None,
        };
        Ok((prefetcher, scratch.span(0..start)?))
    }

    /// This rank's rows of `unit` for the compute stream, and whether they really are there.
    pub(super) fn fetch(&mut self, link: &Link, unit: usize) -> Result<(Region<'a>, Result<()>)> {
        let window = self.windows[0].span(0..self.rows(unit)?.len())?;
        if let Some(found) = self.expected.iter().rposition(|&expected| expected == unit) {
            self.expected.truncate(found);
        }
        if self.expected.is_empty() && self.later_micro_batches > 0 {
            self.later_micro_batches -= 1;
            self.expected.extend(self.order.iter().rev());
        }
        Ok((window.into(), self.advance(link, unit)))
    }

    fn advance(&mut self, link: &Link, unit: usize) -> Result<()> {
        if self.ahead.take() != Some(unit) {
            self.upload(link, unit)?;
        }
        link.card.follow(Stream::Compute, Stream::Upload)?;
        self.windows.swap(0, 1);
        if let Some(&next) = self.expected.last() {
            self.upload(link, next)?;
            self.ahead = Some(next);
        }
        Ok(())
    }

    fn upload(&self, link: &Link, unit: usize) -> Result<()> {
        let rows = self.rows(unit)?;
        link.card.follow(Stream::Upload, Stream::Compute)?;
        link.copy(Stream::Upload, rows, self.windows[0].span(0..rows.len())?.into())
    }

    fn rows(&self, unit: usize) -> Result<Region<'a>> {
        let layout = self.weights.layout;
        self.weights.region.elements(layout.span(layout.unit(unit)), layout.dtype())
    }
}

/// One of several arrays of equally many elements that a kernel works on.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    pub region: Region<'a>,
    pub dtype: Dtype,
    /// It holds nothing yet, and starts as zeros.
    pub is_new: bool,
    pub is_written: bool,
}

/// Calls `kernel` on ranges that cover all `elements`, with each operand's range on the GPU.
///
/// Operands on the host go through the halves of `scratch` in turn, so that one range is uploaded and
/// another downloaded while a third is computed. If there are none, there is one range.
pub(super) fn sweep<'a, const N: usize>(
    link: &Link,
    elements: u64,
    operands: [Operand<'a>; N],
    scratch: Span<'a>,
    mut kernel: impl FnMut(Range<u64>, [Span<'a>; N]) -> Result<()>,
) -> Result<()> {
    let halves = halves(scratch)?;
    let streamed: u64 = operands
        .iter()
        .filter(|operand| operand.region.is_host())
        .map(|operand| operand.dtype.width())
        .sum();
    // An even length keeps every operand aligned, whatever the dtype of the one before it.
    let length = halves[0].len().checked_div(streamed).map_or(elements, |length| length & !1);
    if length == 0 && elements > 0 {
        return invalid("the bucket has no room for the state of two parameters");
    }
    let mut emptied: [Option<Event>; 2] = [None, None];
    for (index, range) in buckets(0..elements, length).enumerate() {
        let mut room = halves[index % 2];
        let emptied = &mut emptied[index % 2];
        if let Some(event) = emptied {
            link.card.wait(Stream::Upload, event)?;
        }
        let mut spans = [room; N];
        for (operand, span) in operands.iter().zip(&mut spans) {
            let home = operand.region.elements(range.clone(), operand.dtype)?;
            *span = if home.is_host() { room.span(0..home.len())? } else { home.on_card()? };
            let stream = if streamed > 0 { Stream::Upload } else { Stream::Compute };
            if operand.is_new {
                link.card.zero(stream, *span)?;
            } else if home.is_host() {
                link.copy(stream, home, (*span).into())?;
            }
            if home.is_host() {
                room = room.span(operand.dtype.bytes(length).0..room.len())?;
            }
        }
        if streamed == 0 {
            return kernel(range, spans);
        }
        link.card.follow(Stream::Compute, Stream::Upload)?;
        kernel(range.clone(), spans)?;
        link.card.follow(Stream::Download, Stream::Compute)?;
        for (operand, span) in
            operands.iter().zip(spans).filter(|(it, _)| it.is_written && it.region.is_host())
        {
            link.copy(
                Stream::Download,
                span.into(),
                operand.region.elements(range.clone(), operand.dtype)?,
            )?;
        }
        *emptied = Some(link.card.record(Stream::Download)?);
    }
    Ok(link.card.follow(Stream::Compute, Stream::Download)?)
}
