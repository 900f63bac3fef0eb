//! From a range of one layout to the places of the same elements in another.

use std::ops::Range;

use super::Layout;
use crate::Slice;

/// Elements that are consecutive both in a tensor and in a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// The tensor's index in its layout.
    pub tensor: usize,
    /// Which of its elements, in row-major order.
    pub elements: Range<u64>,
    /// The offset of the first of them in the buffer.
    pub at: u64,
}

/// Rows that a [`Run`] and a [`Slice`] have in common, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct Rectangle {
    /// Where the first starts, from the start of the run. They are a tensor's row apart.
    pub in_run: u64,
    /// Where it starts, from the start of the slice. They follow one another.
    pub in_slice: u64,
    /// How many rows there are.
    pub rows: u64,
    /// The length of each.
    pub length: u64,
}

impl Layout {
    /// What `rank` holds at the offsets `range`, in order. Offsets in no run are padding.
    pub fn runs(&self, rank: u32, range: Range<u64>) -> impl Iterator<Item = Run> {
        let first = self.offsets.partition_point(|&offset| offset <= range.start).saturating_sub(1);
        let placed = self.tensors.iter().zip(self.offsets.iter()).enumerate().skip(first);
        let Range { start, end } = range;
        placed.take_while(move |(_, (_, offset))| **offset < end).flat_map(
            move |(index, (tensor, &offset))| {
                let slice = self.partition.slice(tensor, rank);
                let columns = tensor.columns();
                let wanted = start.saturating_sub(offset)..(end - offset).min(slice.elements());
                let origin =
                    slice.rows.start.saturating_mul(columns).saturating_add(slice.columns.start);
                // Whole rows join into one run.
                let width = slice.columns.end - slice.columns.start;
                let width = if width == columns { slice.elements() } else { width }.max(1);
                let rows = wanted.start / width..wanted.end.div_ceil(width);
                rows.filter_map(move |row| {
                    let local = overlap(&wanted, &(row * width..(row + 1).saturating_mul(width)))?;
                    let first = origin
                        .saturating_add(row.saturating_mul(columns))
                        .saturating_add(local.start % width);
                    let elements = first..first.saturating_add(local.end - local.start);
                    Some(Run { tensor: index, elements, at: offset + local.start })
                })
            },
        )
    }
}

impl Run {
    /// How many elements it has.
    pub fn length(&self) -> u64 {
        self.elements.end.saturating_sub(self.elements.start)
    }

    /// Its elements that lie in `slice` of a tensor with rows of `columns`: at most a partial row,
    /// whole rows, and another partial row.
    #[doc(hidden)]
    pub fn within(&self, slice: &Slice, columns: u64) -> impl Iterator<Item = Rectangle> + use<> {
        let start = self.elements.start;
        let columns = columns.max(1);
        let origin = slice.rows.start.saturating_mul(columns);
        let rows = origin..slice.rows.end.saturating_mul(columns);
        let common = overlap(&self.elements, &rows).unwrap_or(origin..origin);
        let wanted = slice.columns.clone();
        let width = slice.columns.end.saturating_sub(slice.columns.start);
        let whole_rows = width == columns;
        let body = common.start.div_ceil(columns).saturating_mul(columns).min(common.end);
        let tail = (common.end - common.end % columns).max(body);
        let parts = if whole_rows {
            [common, 0..0, 0..0]
        } else {
            [common.start..body, body..tail, tail..common.end]
        };
        parts.into_iter().filter(|part| !part.is_empty()).filter_map(move |part| {
            let count = part.end - part.start;
            let in_slice = part.start - origin;
            if whole_rows {
                return Some(Rectangle {
                    in_run: part.start - start,
                    in_slice,
                    rows: 1,
                    length: count,
                });
            }
            let column = part.start % columns;
            let kept = overlap(&wanted, &(column..column + count.min(columns)))?;
            Some(Rectangle {
                in_run: part.start - start + (kept.start - column),
                in_slice: in_slice / columns * width + (kept.start - wanted.start),
                rows: count.div_ceil(columns),
                length: kept.end - kept.start,
            })
        })
    }
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> Option<Range<u64>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|common| !common.is_empty())
}
