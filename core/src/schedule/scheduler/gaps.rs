//! The gaps between a part's uses, and what leaving the GPU in some of them costs and frees.

use heapless::Vec;

use super::profile::{Profile, Uses};
use super::slots::Slots;
use super::{NoPlan, PlanOptions};
use crate::limits::GAPS_MAX;
use crate::machine::ledger::{at, gpu_bytes, host_bytes};
use crate::machine::lifecycle;
use crate::{Bytes, Part, PartId, PoolId, Spec, Traffic};

/// A set of gaps, by their positions in [`Gaps`].
pub(super) type GapSet = u128;

const _: () = assert!(GAPS_MAX <= GapSet::BITS as usize);

/// The time between two uses of a part.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gap {
    pub(super) part: PartId,
    pub(super) pool: PoolId,
    pub(super) node: usize,
    /// The boundaries at which the part would leave and return.
    pub(super) leaves: usize,
    pub(super) returns: usize,
    /// The slots in between.
    pub(super) away: Slots,
    /// The slots in which an engine's KV pool is gone too: sleeping drops it, and nothing brings
    /// it back before the next generation.
    pub(super) kv_away: Slots,
    /// Its values are not needed again, so they go nowhere: an engine sleeps at level 2.
    pub(super) dead: bool,
    /// Work in the gap reads its host copy, so it leaves even if there is room.
    pub(super) must_leave: bool,
    /// The cycle never uses the part, so it leaves once and for all.
    parked: bool,
    written: Slots,
    link: Bytes,
    pub(super) gpu: Bytes,
    pub(super) kv: Bytes,
    pub(super) host: Bytes,
    pub(super) is_of_engine: bool,
    /// The first slot after it in which the part is written. Gaps with the same can share a host copy.
    pub(super) next_write: Option<usize>,
    /// How many chunks it has. What only leaves whole has one.
    pub(super) chunks: u16,
    chunk: Bytes,
    /// What the saves in it need not send down, if it has left.
    spared: Bytes,
}

/// How many chunks leave in each gap.
#[derive(Clone, Copy, Debug)]
pub(super) struct Amounts {
    leaving: GapSet,
    /// Of no meaning for a gap that is not leaving.
    chunks: [u16; GAPS_MAX],
}

impl Amounts {
    pub(super) const NONE: Self = Self::whole(0);

    /// All of the part, in the gaps of `leaving`.
    pub(super) const fn whole(leaving: GapSet) -> Self {
        Self { leaving, chunks: [u16::MAX; GAPS_MAX] }
    }

    pub(super) const fn leaving(&self) -> GapSet {
        self.leaving
    }

    pub(super) fn of(&self, index: usize, gap: &Gap) -> u16 {
        let chunks = self.chunks.get(index).filter(|_| self.leaving >> index & 1 == 1);
        chunks.map_or(0, |&chunks| chunks.min(gap.chunks))
    }

    pub(super) fn set(&mut self, index: usize, amount: u16) {
        if let Some(chunks) = self.chunks.get_mut(index) {
            *chunks = amount;
            self.leaving = self.leaving & !(1 << index) | GapSet::from(amount > 0) << index;
        }
    }
}

/// Every gap worth deciding, part by part and in the order of the cycle.
pub(super) struct Gaps {
    pub(super) all: Vec<Gap, GAPS_MAX>,
    length: usize,
}

/// One gap in which a part leaves, given the others in which it does.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trip<'a> {
    pub(super) index: usize,
    pub(super) gap: &'a Gap,
    /// The slots since its last return, if a host copy could stay current through them.
    pub(super) clean_since: Option<Slots>,
    /// Whether that copy is kept.
    pub(super) kept: bool,
}

impl Gaps {
    pub(super) const fn new() -> Self {
        Self { all: Vec::new(), length: 0 }
    }

    /// Takes the gaps of `profile` for which `matters` holds. Returning them would double their stack.
    pub(super) fn find(
        &mut self,
        spec: &Spec,
        profile: &Profile,
        matters: impl Fn(&Gap) -> bool,
    ) -> Result<(), NoPlan> {
        self.length = profile.loads.len();
        for uses in profile.parts.iter().filter(|uses| uses.id.part != Part::Kv) {
            let never_used = (uses.needed == Slots::NONE).then_some(None);
            let last_uses = uses.needed.iter().map(Some).chain(never_used);
            for gap in
                last_uses.filter_map(|slot| Gap::after(slot, uses, spec, profile)).filter(&matters)
            {
                self.all.push(gap).map_err(|_| NoPlan::TooLong)?;
            }
        }
        Ok(())
    }

    /// The members of `chosen`.
    pub(super) fn each(&self, chosen: GapSet) -> impl Iterator<Item = (usize, &Gap)> + Clone {
        let mut rest = chosen;
        core::iter::from_fn(move || {
            let index = rest.trailing_zeros() as usize;
            rest &= rest.checked_sub(1)?;
            Some((index, self.all.get(index)?))
        })
    }

    /// What a lap's moves send over the link.
    pub(super) fn traffic(&self, amounts: &Amounts, copying: GapSet) -> Traffic {
        let mut traffic = Traffic::default();
        self.legs(amounts, copying).for_each(|(_, legs)| traffic += legs);
        traffic
    }

    /// What each trip sends. A chunk that a kept host copy has is not sent down again.
    pub(super) fn legs(
        &self,
        amounts: &Amounts,
        copying: GapSet,
    ) -> impl Iterator<Item = (Trip<'_>, Traffic)> {
        let trips = move || self.trips(amounts.leaving(), copying);
        let sent = move |trip: &Trip<'_>| trip.gap.link_of(amounts.of(trip.index, trip.gap));
        let held_after = move |held: Bytes, trip: Trip<'_>| {
            if trip.kept { held.max(sent(&trip)) } else { sent(&trip) }
        };
        let (mut part, mut held) = (None, Bytes::ZERO);
        trips().map(move |trip| {
            let gap = trip.gap;
            if part.replace(gap.part) != Some(gap.part) {
                // The lap before has left it a copy, and one that is always kept is whole.
                held = if gap.chunk == Bytes::ZERO {
                    Bytes::MAX
                } else {
                    trips().filter(|other| other.gap.part == gap.part).fold(Bytes::MAX, held_after)
                };
            }
            let up = sent(&trip);
            let down = if trip.kept { up - held } else { up };
            held = held_after(held, trip);
            (trip, Traffic { up, down })
        })
    }

    /// The trips that `leaving` makes. Those in `copying` come with no kept host copy.
    pub(super) fn trips(&self, leaving: GapSet, copying: GapSet) -> impl Iterator<Item = Trip<'_>> {
        let mut previous: Option<&Gap> = None;
        self.each(leaving).map(move |(index, gap)| {
            // Before a part's first trip in the cycle comes its last one, from the lap before.
            let last = || {
                self.each(leaving)
                    .skip_while(|(i, _)| *i < index)
                    .map(|(_, gap)| gap)
                    .take_while(|other| other.part == gap.part)
                    .last()
            };
            let before = previous
                .replace(gap)
                .filter(|other| other.part == gap.part)
                .or_else(last)
                .unwrap_or(gap);
            let since = Slots::lap(before.returns, gap.leaves, self.length);
            let is_clean = !(gap.dead || gap.parked || before.dead || since.meets(gap.written));
            let kept = is_clean && copying >> index & 1 == 0;
            Trip { index, gap, clean_since: is_clean.then_some(since), kept }
        })
    }
}

impl Gap {
    fn after(last_use: Option<usize>, uses: &Uses, spec: &Spec, profile: &Profile) -> Option<Self> {
        let length = profile.loads.len();
        let kv = profile.parts.iter().find(|kv| kv.id == uses.id.model.part(Part::Kv));
        let (model, pool) = spec.placed(uses.id.model)?;
        let leaves = last_use.map_or(Some(0), |slot| (slot + 1).checked_rem(length))?;
        if !uses.exists.has(leaves) || last_use.is_some() && profile.unbroken.has(leaves) {
            return None;
        }
        let until = |uses: &Uses| match uses.needed.next(leaves) {
            Some(next) => Slots::arc(leaves, next, length),
            None => Slots::below(length),
        };
        let returns = uses.needed.next(leaves).unwrap_or(0);
        let on_gpu = lifecycle::new_shard(false);
        let on_host = lifecycle::new_shard(true);
        let part = uses.id.part;
        let must_leave = until(uses).meets(uses.read_on_host);
        let gpu = gpu_bytes(model, pool, part, on_gpu);
        // A save reads a part wherever all of it is.
        let saves = (until(uses) & uses.saved).iter().count() as u64;
        let is_divisible =
            last_use.is_some() && !must_leave && saves == 0 && spec.moves_in_chunks(uses.id);
        let chunks = if is_divisible { gpu.0.div_ceil(pool.chunk().0.max(1)) } else { 1 };
        Some(Self {
            part: uses.id,
            pool: model.pool,
            node: pool.node.into(),
            leaves,
            returns,
            away: until(uses),
            kv_away: kv.map_or(Slots::NONE, until),
            dead: model.is_engine() && uses.replaced.has(returns) && !must_leave,
            must_leave,
            parked: last_use.is_none(),
            written: uses.written,
            link: model.size(part).shard,
            gpu,
            kv: gpu_bytes(model, pool, Part::Kv, on_gpu),
            host: host_bytes(model, pool, part, on_host),
            is_of_engine: model.is_engine(),
            next_write: uses.written.next(returns),
            chunks: chunks.max(1).try_into().unwrap_or(u16::MAX),
            chunk: pool.chunk(),
            spared: model.size(part).shard * saves,
        })
    }

    /// Whether leaving frees anything, which it does not between two uses in a row.
    pub(super) fn frees(&self) -> bool {
        self.away | self.kv_away != Slots::NONE
    }

    /// Whether some GPU would overflow meanwhile if nothing left.
    pub(super) fn is_crowded(&self, spec: &Spec, profile: &Profile) -> bool {
        let capacity = spec.pools.get(self.pool.index()).and_then(|pool| pool.capacity);
        let mut loads =
            (self.away | self.kv_away).iter().filter_map(|slot| profile.loads.get(slot));
        loads.any(|load| !at(&load.gpus, self.pool).fits(capacity))
    }

    /// The boundaries from its leaving to its return, both included.
    pub(super) fn boundaries(&self) -> Slots {
        self.away | Slots::only(self.returns)
    }

    /// The least that leaving costs, whatever else leaves.
    pub(super) fn least_time(&self, options: &PlanOptions) -> u128 {
        self.return_time(options).saturating_sub(self.spared_time(options))
    }

    fn return_time(&self, options: &PlanOptions) -> u128 {
        options.time(Traffic { up: self.link_of(self.chunks), down: Bytes::ZERO })
    }

    /// What leaving spares its saves. That counts as no more than the return, so no trip is a gain.
    pub(super) fn spared_time(&self, options: &PlanOptions) -> u128 {
        options.time(Traffic { up: Bytes::ZERO, down: self.spared }).min(self.return_time(options))
    }

    /// Whether its moves may run in the background. An engine's cannot.
    pub(super) fn can_overlap(&self) -> bool {
        !(self.is_of_engine || self.must_leave || self.parked) && self.spared == Bytes::ZERO
    }

    /// The GPU memory of its last `amount` chunks.
    pub(super) fn freed_by(&self, amount: u16) -> Bytes {
        match amount {
            _ if amount >= self.chunks => self.gpu,
            _ => self.chunk * u64::from(amount),
        }
    }

    /// What comes back over the link at the end of the gap, if `amount` chunks have left.
    pub(super) fn link_of(&self, amount: u16) -> Bytes {
        if self.dead || self.parked {
            Bytes::ZERO
        } else {
            self.link - (self.gpu - self.freed_by(amount))
        }
    }

    /// The fewest chunks that free `bytes`, or else all of them.
    pub(super) fn chunks_to_free(&self, bytes: Bytes) -> u16 {
        bytes.0.div_ceil(self.chunk.0.max(1)).try_into().unwrap_or(u16::MAX).min(self.chunks)
    }
}

impl Trip<'_> {
    /// The slots through which a host copy is kept beside the part on the GPU.
    pub(super) fn kept_slots(&self) -> Slots {
        self.clean_since.filter(|_| self.kept).unwrap_or_default()
    }

    /// The slots, and the boundaries, in which this trip holds host memory.
    pub(super) fn on_host(&self) -> (Slots, Slots) {
        if self.gap.dead {
            return (Slots::NONE, Slots::NONE);
        }
        // At a boundary, parts leave before others return, so both are on the host at once.
        (self.gap.away | self.kept_slots(), self.gap.boundaries() | self.kept_slots())
    }
}
