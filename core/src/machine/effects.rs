//! What a transition does, as [`Machine::check`](crate::Machine::check) works it out.

use heapless::Vec;

use crate::limits::{CHANGES_MAX, POOLS_MAX};
use crate::machine::ledger::{Demand, at};
use crate::{Bytes, Cost, ModelId, Part, PartId, PartState, Pending, Phase, PoolId};
use crate::{Spec, Transition};

/// How a transition uses a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Moves, creates or frees it, whatever its values are.
    Move,
    /// Reads its values.
    Read,
    /// Reads its values and writes new ones in their place.
    Update,
    /// Writes values without reading the old ones.
    Overwrite,
    /// Reads the values of its host copy, whatever the GPU holds.
    ReadHost,
}

/// What happens to one part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The part.
    pub part: PartId,
    /// How it is used.
    pub access: Access,
    /// Its state before.
    pub from: PartState,
    /// Its state after.
    pub to: PartState,
}

impl Change {
    /// The part needs GPU memory that it did not have.
    pub const fn takes_card(&self) -> bool {
        self.from.card.is_none() && self.to.card.is_some()
    }

    /// The last of the part's GPU memory is freed.
    pub const fn frees_card(&self) -> bool {
        self.from.holds_card() && !self.to.holds_card()
    }

    /// Its values are copied from the host to the GPU.
    pub const fn uploads(&self) -> bool {
        self.takes_card() && self.from.host.is_some()
    }

    /// Its values are copied from the GPU to the host.
    pub const fn downloads(&self) -> bool {
        let Self { from, to, .. } = *self;
        let lacks_some = match from.host {
            None => from.card.is_some(),
            Some(_) => from.host_chunks > 0 && from.host_chunks != to.host_chunks,
        };
        lacks_some && to.host.is_some()
    }

    pub(crate) const fn reads(&self) -> bool {
        matches!(self.access, Access::Read | Access::ReadHost | Access::Update)
    }

    pub(crate) const fn writes(&self) -> bool {
        matches!(self.access, Access::Update | Access::Overwrite)
    }

    /// A generation in flight ends with this change. Each has one such, on its KV pool.
    pub(crate) fn ends_generation(&self) -> bool {
        self.part.part == Part::Kv
            && self.from.pending == Some(Pending::Generate)
            && self.to.pending.is_none()
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.access == Access::Move && self.from == self.to
    }
}

/// Bytes over one rank's host link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Host to GPU.
    pub up: Bytes,
    /// Card to host.
    pub down: Bytes,
}

impl Traffic {
    /// Both directions.
    pub fn total(self) -> Bytes {
        self.up + self.down
    }
}

impl core::ops::AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.up += other.up;
        self.down += other.down;
    }
}

/// Everything that a transition does and takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Effects {
    pub(crate) transition: Transition,
    pub(crate) phase: Option<Phase>,
    pub(crate) changes: Vec<Change, CHANGES_MAX>,
    pub(crate) traffic: Traffic,
    pub(crate) costs: [Cost; POOLS_MAX],
    pub(crate) demands: [Demand; POOLS_MAX],
    pub(crate) gpu_peaks: [Bytes; POOLS_MAX],
    pub(crate) host_peak: Bytes,
}

impl Effects {
    pub(crate) fn empty(transition: Transition, spec: &Spec) -> Self {
        Self {
            transition,
            phase: transition.phase(spec),
            changes: Vec::new(),
            traffic: Traffic::default(),
            costs: Default::default(),
            demands: Default::default(),
            gpu_peaks: Default::default(),
            host_peak: Bytes::ZERO,
        }
    }

    /// The engines whose batches arrive with this `wait`.
    pub(crate) fn collected(&self) -> impl Iterator<Item = ModelId> {
        let is_wait = matches!(self.transition, Transition::Wait(_));
        let changes: &[Change] = if is_wait { &self.changes } else { &[] };
        changes.iter().filter(|change| change.ends_generation()).map(|change| change.part.model)
    }

    /// The transition.
    pub const fn transition(&self) -> Transition {
        self.transition
    }

    /// The phase that it belongs to, if it is work.
    pub const fn phase(&self) -> Option<Phase> {
        self.phase
    }

    /// Every part that it touches, including those that it leaves as they are.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// What crosses the host link.
    pub const fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// What it holds on a GPU of `pool` only while it runs, at the allocator's granularity.
    pub fn cost(&self, pool: PoolId) -> Cost {
        at(&self.costs, pool)
    }

    /// The most that a GPU of `pool` holds while it runs, everything included.
    pub fn gpu_peak(&self, pool: PoolId) -> Bytes {
        at(&self.gpu_peaks, pool)
    }

    /// The most that any node holds while it runs.
    pub const fn host_peak(&self) -> Bytes {
        self.host_peak
    }
}
