//! The states of one model's parts, in nine bits and two counts each, so that a machine stays small.

use core::fmt;

use serde::{Deserialize, Serialize};

use crate::format::tables::PerPart;
use crate::spec::ids::PARTS_PER_MODEL;
use crate::{CardCopy, Contents, HostCopy, Part, PartState, Pending};

/// Two each for the GPU's copy, the host's and the contents, and three for what is pending.
const BITS: usize = 9;
const MASK: u16 = (1 << BITS) - 1;

/// It is stored and printed as the table that it stands for. All zeros is every part on meta.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "PerPart<PartState>", into = "PerPart<PartState>")]
pub(crate) struct PartStates {
    bits: [u8; (PARTS_PER_MODEL * BITS).div_ceil(8)],
    /// Each part's absent chunks, and then the host's.
    chunks: [[u16; 2]; PARTS_PER_MODEL],
}

impl PartStates {
    /// Meta, for a part past the capacities.
    // Most callers read one field, and inlined they unpack only that.
    #[inline(always)]
    pub(crate) fn get(&self, part: Part) -> PartState {
        let Some((byte, shift)) = position(part) else { return PartState::META };
        let pair = self.bits.get(byte..).and_then(<[u8]>::first_chunk);
        match pair.zip(self.chunks.get(part.slot())) {
            Some((&pair, &[absent_chunks, host_chunks])) => PartState {
                absent_chunks,
                host_chunks,
                ..unpack(u16::from_le_bytes(pair) >> shift)
            },
            None => PartState::META,
        }
    }

    pub(crate) fn set(&mut self, part: Part, state: PartState) {
        let Some((byte, shift)) = position(part) else { return };
        if let Some(pair) = self.bits.get_mut(byte..).and_then(<[u8]>::first_chunk_mut) {
            let others = u16::from_le_bytes(*pair) & !(MASK << shift);
            *pair = (others | pack(state) << shift).to_le_bytes();
        }
        if let Some(chunks) = self.chunks.get_mut(part.slot()) {
            *chunks = [state.absent_chunks, state.host_chunks];
        }
    }

    /// The parts that are not on meta.
    pub(crate) fn in_use(self) -> impl Iterator<Item = Part> {
        each_part().filter(move |&part| self.get(part) != PartState::META)
    }
}

fn each_part() -> impl Iterator<Item = Part> {
    (0..PARTS_PER_MODEL as u8).map(Part::from_slot)
}

/// The first of the two bytes that hold `part`, and its first bit there.
fn position(part: Part) -> Option<(usize, usize)> {
    let bit = part.slot() * BITS;
    (part.slot() < PARTS_PER_MODEL).then_some((bit / 8, bit % 8))
}

fn pack(state: PartState) -> u16 {
    let card = match state.card {
        None => 0,
        Some(CardCopy::Shard) => 1,
        Some(CardCopy::Whole) => 2,
        Some(CardCopy::Gathered) => 3,
    };
    let host = match state.host {
        None => 0,
        Some(HostCopy::WholePerGroup) => 1,
        Some(HostCopy::Whole) => 2,
        Some(HostCopy::Shard) => 3,
    };
    let contents = match state.contents {
        Contents::Undefined => 0,
        Contents::Source => 1,
        Contents::Trained => 2,
        Contents::Copied => 3,
    };
    let pending = match state.pending {
        None => 0,
        Some(Pending::Onload { keep_host: false }) => 1,
        Some(Pending::Onload { keep_host: true }) => 2,
        Some(Pending::Offload) => 3,
        Some(Pending::Save) => 4,
        Some(Pending::Generate) => 5,
    };
    card | host << 2 | contents << 4 | pending << 6
}

#[inline(always)]
fn unpack(bits: u16) -> PartState {
    let card = match bits & 3 {
        0 => None,
        1 => Some(CardCopy::Shard),
        2 => Some(CardCopy::Whole),
        _ => Some(CardCopy::Gathered),
    };
    let host = match bits >> 2 & 3 {
        0 => None,
        1 => Some(HostCopy::WholePerGroup),
        2 => Some(HostCopy::Whole),
        _ => Some(HostCopy::Shard),
    };
    let contents = match bits >> 4 & 3 {
        0 => Contents::Undefined,
        1 => Contents::Source,
        2 => Contents::Trained,
        _ => Contents::Copied,
    };
    let pending = match bits >> 6 & 7 {
        0 => None,
        1 => Some(Pending::Onload { keep_host: false }),
        2 => Some(Pending::Onload { keep_host: true }),
        3 => Some(Pending::Offload),
        4 => Some(Pending::Save),
        _ => Some(Pending::Generate),
    };
    PartState { card, host, contents, pending, ..PartState::META }
}

impl From<PerPart<PartState>> for PartStates {
    fn from(table: PerPart<PartState>) -> Self {
        let mut states = Self::default();
        for (part, state) in table.in_use() {
            states.set(part, state);
        }
        states
    }
}

impl From<PartStates> for PerPart<PartState> {
    fn from(states: PartStates) -> Self {
        let mut table = Self::default();
        for part in each_part() {
            if let Some(state) = table.get_mut(part) {
                *state = states.get(part);
            }
        }
        table
    }
}

impl fmt::Debug for PartStates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        PerPart::from(*self).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_holds_every_state_and_leaves_its_neighbours_alone() {
        let states = || (0..6 << 6).map(unpack);
        assert!(states().map(pack).eq(0..6 << 6));
        for (part, background) in each_part().flat_map(|it| [(it, 0), (it, 5 << 6 | 63)]) {
            let mut all = PartStates::default();
            each_part().for_each(|other| all.set(other, unpack(background)));
            for state in states() {
                all.set(part, state);
                for other in each_part() {
                    let expected = if other == part { state } else { unpack(background) };
                    assert_eq!(all.get(other), expected);
                }
            }
        }
    }
}
