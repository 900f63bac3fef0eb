//! Sets of positions in a cycle.

use core::ops::{BitAnd, BitOr, BitOrAssign};

/// A set of a cycle's slots, one for each piece of work. It also serves for the boundaries, where
/// the moves are: boundary `i` is just before slot `i`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Slots(u64);

impl Slots {
    pub(super) const NONE: Self = Self(0);

    pub(super) fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    pub(super) fn only(slot: usize) -> Self {
        Self(1_u64.unbounded_shl(slot as u32))
    }

    /// The slots before `end`.
    pub(super) fn below(end: usize) -> Self {
        Self(Self::only(end).0.wrapping_sub(1))
    }

    /// From `from` up to but not including `to`, going round a cycle of `length`. Empty if equal.
    pub(super) fn arc(from: usize, to: usize, length: usize) -> Self {
        let between = Self::below(from).0 ^ Self::below(to).0;
        Self(if from <= to { between } else { Self::below(length).0 ^ between })
    }

    /// The same, but the whole cycle if they are equal.
    pub(super) fn lap(from: usize, to: usize, length: usize) -> Self {
        if from == to { Self::below(length) } else { Self::arc(from, to, length) }
    }

    pub(super) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub(super) fn has(self, slot: usize) -> bool {
        self.meets(Self::only(slot))
    }

    pub(super) fn meets(self, other: Self) -> bool {
        self & other != Self::NONE
    }

    /// The first member at or after `slot`, going round.
    pub(super) fn next(self, slot: usize) -> Option<usize> {
        self.without(Self::below(slot)).iter().chain(self.iter()).next()
    }

    pub(super) fn iter(self) -> impl Iterator<Item = usize> {
        let mut rest = self.0;
        core::iter::from_fn(move || {
            let slot = rest.trailing_zeros() as usize;
            rest &= rest.checked_sub(1)?;
            Some(slot)
        })
    }
}

impl BitOr for Slots {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Slots {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for Slots {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}
