//! Whether the operands of one operation get in each other's way.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// `rows` runs of `len` bytes, `pitch` apart, whose end is known not to overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TouchedRows {
    pub start: u64,
    pub len: u64,
    pub rows: u64,
    pub pitch: u64,
    pub writes: bool,
}

impl TouchedRows {
    /// The distance from the first byte to just past the last.
    pub(super) fn reach(&self) -> u64 {
        self.rows.checked_sub(1).map_or(0, |gaps| gaps * self.pitch + self.len)
    }
}

/// Whether a byte that one footprint writes belongs to another as well.
pub(super) fn any_collide(operands: impl Iterator<Item = TouchedRows> + Clone) -> bool {
    // Rows may interleave without touching, but they are only worth visiting if the hulls meet.
    let hulls = operands.clone().map(|each| TouchedRows { len: each.reach(), rows: 1, ..each });
    sweep(hulls) && sweep(operands)
}

fn sweep(operands: impl Iterator<Item = TouchedRows>) -> bool {
    let mut ahead: BinaryHeap<_> =
        operands.filter(|each| each.len > 0 && each.rows > 0).map(Reverse).collect();
    let mut used_to = 0;
    let mut written_to = 0;
    while let Some(Reverse(row)) = ahead.pop() {
        if row.start < if row.writes { used_to } else { written_to } {
            return true;
        }
        used_to = used_to.max(row.start + row.len);
        if row.writes {
            written_to = row.start + row.len;
        }
        if row.rows > 1 {
            let rest = TouchedRows { start: row.start + row.pitch, rows: row.rows - 1, ..row };
            ahead.push(Reverse(rest));
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_comparing_every_byte() {
        let shapes = (0..4 * 3 * 3 * 3 * 2).map(|n| {
            let start = n % 4;
            let len = n / 4 % 3;
            let rows = n / 12 % 3;
            let gap = n / 36 % 3;
            TouchedRows { start, len, rows, pitch: len + gap, writes: n >= 108 }
        });
        let bytes = |f: TouchedRows| {
            (0..f.rows).flat_map(move |row| (0..f.len).map(move |i| f.start + row * f.pitch + i))
        };
        for a in shapes.clone() {
            for b in shapes.clone() {
                let shared = bytes(a).any(|byte| bytes(b).any(|other| other == byte));
                let expected = shared && (a.writes || b.writes);
                assert_eq!(any_collide([a, b].into_iter()), expected, "{a:?} {b:?}");
            }
        }
    }
}
