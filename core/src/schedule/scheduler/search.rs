//! Branch and bound over the gaps: first which parts leave, then which host copies are kept.
//!
//! A node has decided the first few gaps, each as "stays" or "leaves". It is given up if the GPUs
//! would overflow even with every undecided gap left, if the host already overflows, or if a lower
//! bound on its transfer time is no better than the best plan so far. The bound is the time of the
//! gaps that leave, plus the worst remaining shortfall at the best rate of any undecided gap.
//! Once a node fits the GPUs, a second search of the same kind drops as few kept host copies as it
//! must to fit the host.
//!
//! For example, let a rollout be 10 GiB short, with three frozen models idle: A of 30 GiB, B of 12
//! and C of 6. The gaps are tried in that order, "stays" first.
//!
//! 1. A stays and B stays. Given up, since C alone frees too little.
//! 2. A stays and B leaves. That fits, at 12 GiB of uploads, and is the first plan.
//! 3. A leaves. That fits too, but 30 GiB does not beat 12. The search is over.

use heapless::Vec;

use super::chunks;
use super::gaps::{Amounts, GapSet, Gaps};
use super::profile::Profile;
use super::slots::Slots;
use super::{NoPlan, PlanOptions};
use crate::limits::{CYCLE_MAX, GAPS_MAX, POOLS_MAX};
use crate::machine::ledger::at;
use crate::{Bytes, PoolId, Spec};

/// The best choice found.
#[derive(Clone, Copy, Debug)]
pub(super) struct Solution {
    pub(super) amounts: Amounts,
    pub(super) copying: GapSet,
    /// Transfer time, then the number of trips: so a free sleep is still not taken for nothing.
    pub(super) cost: (u128, u32),
}

pub(super) struct Search<'a> {
    pub(super) spec: &'a Spec,
    pub(super) profile: &'a Profile,
    pub(super) gaps: &'a Gaps,
    pub(super) options: &'a PlanOptions,
    nodes_left: u32,
    best: Option<Solution>,
}

/// The worst overflow of a GPU.
#[derive(Clone, Copy, Debug)]
struct Shortfall {
    bytes: Bytes,
    slot: usize,
    pool: PoolId,
    needed: Bytes,
}

/// Whether the search goes deeper from a node.
enum Branch {
    Deeper,
    Back,
}

impl<'a> Search<'a> {
    /// Returns the best solution, and whether the search was complete.
    #[inline(never)]
    pub(super) fn run(
        spec: &'a Spec,
        profile: &'a Profile,
        gaps: &'a Gaps,
        options: &'a PlanOptions,
    ) -> Result<(Solution, bool), NoPlan> {
        let mut search =
            Self { spec, profile, gaps, options, nodes_left: options.nodes_max, best: None };
        if let Some(Shortfall { bytes, slot, pool, needed }) = search.shortfall(GapSet::MAX) {
            return Err(NoPlan::Card { slot, pool, needed, capacity: needed - bytes });
        }
        let mut forced: GapSet = 0;
        for (index, _) in gaps.each(GapSet::MAX).filter(|(_, gap)| gap.must_leave) {
            forced |= 1 << index;
        }
        // Sort by transfer time, descending, so that the first solution found is the greedy one.
        let mut order: Vec<u8, GAPS_MAX> =
            gaps.each(!forced).map(|(index, _)| index as u8).collect();
        order.sort_unstable_by_key(|&index| {
            let time = gaps.all.get(usize::from(index)).map(|gap| gap.least_time(options));
            (core::cmp::Reverse(time), index)
        });
        search.branch(&order, |search, leaving, undecided| {
            search.judge_leaving(leaving | forced, undecided)
        });
        let mut is_exact = search.nodes_left > 0;
        if search.best.is_none() && !is_exact {
            search.offer(set_of(&order) | forced, GapSet::MAX);
        }
        let mut best = search.best.ok_or(if is_exact { NoPlan::Host } else { NoPlan::GaveUp })?;
        for (pool, _) in spec.each_pool() {
            search.nodes_left = options.nodes_max;
            let (improved, is_complete) = chunks::improve(&mut search, pool, best);
            best = improved;
            is_exact &= is_complete;
        }
        Ok((best, is_exact))
    }

    /// Uses up `nodes`, and says whether there were any left.
    pub(super) fn spend(&mut self, nodes: u32) -> bool {
        let had_some = self.nodes_left > 0;
        self.nodes_left = self.nodes_left.saturating_sub(nodes);
        had_some
    }

    /// Walks the subsets of `order` depth first, leaving an item out before taking it. `judge`
    /// gets the items taken and those still undecided.
    fn branch(&mut self, order: &[u8], mut judge: impl FnMut(&mut Self, GapSet, GapSet) -> Branch) {
        let mut depth = 0;
        let mut taken = 0;
        let mut undecided = set_of(order);
        let bit = |depth: usize| order.get(depth).map(|&index| (1 as GapSet) << index);
        while self.spend(1) {
            if let (Branch::Deeper, Some(next)) = (judge(self, taken, undecided), bit(depth)) {
                depth += 1;
                undecided &= !next;
                continue;
            }
            loop {
                let Some(last) = depth.checked_sub(1).and_then(bit) else { return };
                taken ^= last;
                if taken & last != 0 {
                    break;
                }
                depth -= 1;
                undecided |= last;
            }
        }
    }

    fn judge_leaving(&mut self, leaving: GapSet, undecided: GapSet) -> Branch {
        if self.shortfall(leaving | undecided).is_some() || !self.fits_host(leaving, GapSet::MAX) {
            return Branch::Back;
        }
        if self.shortfall(leaving).is_none() {
            // It fits, and one more trip never saves time or host memory.
            let clean = self.gaps.trips(leaving, 0).filter(|trip| trip.kept);
            let order: Vec<u8, GAPS_MAX> = clean.map(|trip| trip.index as u8).collect();
            self.branch(&order, |search, copying, undecided| {
                search.judge_copying(leaving, copying, undecided)
            });
            return Branch::Back;
        }
        // Whatever the free trips cannot clear must still come back over the link.
        let free = self
            .gaps
            .each(undecided)
            .filter(|(_, gap)| gap.kv_away != Slots::NONE || gap.least_time(self.options) == 0);
        let free = free.fold(0, |set, (index, _)| set | 1 << index);
        let rest = self
            .shortfall(leaving | free)
            .map_or(0, |short| self.least_time_to_free(short, undecided & !free));
        let (time, trips) = self.cost(leaving, 0);
        if self.beats_best((time.saturating_add(rest), trips + 1)) {
            Branch::Deeper
        } else {
            Branch::Back
        }
    }

    fn judge_copying(&mut self, leaving: GapSet, copying: GapSet, undecided: GapSet) -> Branch {
        if !self.beats_best(self.cost(leaving, copying)) || self.offer(leaving, copying) {
            return Branch::Back;
        }
        if self.fits_host(leaving, copying | undecided) { Branch::Deeper } else { Branch::Back }
    }

    /// Takes a choice that fits the GPUs as the best so far, if it fits the host too.
    fn offer(&mut self, leaving: GapSet, copying: GapSet) -> bool {
        let fits = self.fits_host(leaving, copying);
        if fits {
            self.best = Some(self.solution(Amounts::whole(leaving), copying));
        }
        fits
    }

    fn beats_best(&self, cost: (u128, u32)) -> bool {
        self.best.as_ref().is_none_or(|best| cost < best.cost)
    }

    fn cost(&self, leaving: GapSet, copying: GapSet) -> (u128, u32) {
        self.solution(Amounts::whole(leaving), copying).cost
    }

    pub(super) fn solution(&self, amounts: Amounts, copying: GapSet) -> Solution {
        let spared = self.gaps.each(amounts.leaving()).map(|(_, it)| it.spared_time(self.options));
        let time = self.options.time(self.gaps.traffic(&amounts, copying));
        let time = spared.fold(time, u128::saturating_sub);
        Solution { amounts, copying, cost: (time, amounts.leaving().count_ones()) }
    }

    /// A lower bound: every byte at the best rate that any of `candidates` offers.
    fn least_time_to_free(&self, short: Shortfall, candidates: GapSet) -> u128 {
        let helpful = self
            .gaps
            .each(candidates)
            .filter(|(_, gap)| gap.pool == short.pool && gap.away.has(short.slot));
        let times = helpful.filter_map(|(_, gap)| {
            gap.least_time(self.options)
                .checked_div(gap.gpu.0.into())?
                .checked_mul(short.bytes.0.into())
        });
        times.min().unwrap_or(0)
    }

    fn shortfall(&self, leaving: GapSet) -> Option<Shortfall> {
        let overflows = self.spec.each_pool().flat_map(|(pool, spec)| {
            let mut needs =
                BytesPerSlot::new(self.profile.loads.iter().map(|load| at(&load.gpus, pool)));
            let mut kv_gone = (None, Slots::NONE);
            for (_, gap) in self.gaps.each(leaving).filter(|(_, gap)| gap.pool == pool) {
                needs.change(gap.away, |bytes| bytes - gap.gpu);
                // Two sleeps before one generation free the same pool only once.
                let already = if kv_gone.0 == Some(gap.part) { kv_gone.1 } else { Slots::NONE };
                needs.change(gap.kv_away.without(already), |bytes| bytes - gap.kv);
                kv_gone = (Some(gap.part), already | gap.kv_away);
            }
            let (slot, needed) = needs.highest();
            let bytes = needed - spec.capacity.unwrap_or_default();
            (!needed.fits(spec.capacity)).then_some(Shortfall { bytes, slot, pool, needed })
        });
        overflows.max_by_key(|short| short.bytes)
    }

    /// A part that leaves counts whole, since at start-up all of it is on the host.
    pub(super) fn fits_host(&self, leaving: GapSet, copying: GapSet) -> bool {
        let Some(capacity) = self.spec.host_capacity else { return true };
        let is_used =
            |node: &usize| self.spec.pools.iter().any(|pool| usize::from(pool.node) == *node);
        (0..POOLS_MAX).filter(is_used).all(|node| {
            let loads = self.profile.loads.iter();
            let here = |hosts: &[Bytes]| hosts.get(node).copied().unwrap_or_default();
            let mut during = BytesPerSlot::new(loads.clone().map(|load| here(&load.hosts)));
            let mut before = BytesPerSlot::new(loads.map(|load| here(&load.hosts_before)));
            let mut held = (None, Slots::NONE);
            for trip in self.gaps.trips(leaving, copying).filter(|trip| trip.gap.node == node) {
                let (slots, boundaries) = trip.on_host();
                // A copy kept from one trip to the next is one copy, though both count it.
                let already = if held.0 == Some(trip.gap.part) { held.1 } else { Slots::NONE };
                during.change(slots, |bytes| bytes + trip.gap.host);
                before.change(boundaries.without(already), |bytes| bytes + trip.gap.host);
                held = (Some(trip.gap.part), already | boundaries);
            }
            during.highest().1.max(before.highest().1).fits(Some(capacity))
        })
    }
}

fn set_of(indices: &[u8]) -> GapSet {
    indices.iter().fold(0, |set, &index| set | 1 << index)
}

/// Bytes for each slot.
struct BytesPerSlot(Vec<Bytes, CYCLE_MAX>);

impl BytesPerSlot {
    fn new(bytes: impl Iterator<Item = Bytes>) -> Self {
        Self(bytes.take(CYCLE_MAX).collect())
    }

    fn change(&mut self, slots: Slots, change: impl Fn(Bytes) -> Bytes) {
        for slot in slots.iter() {
            // A total that overflowed is unknown, and stays too large.
            if let Some(bytes) = self.0.get_mut(slot).filter(|bytes| **bytes != Bytes::MAX) {
                *bytes = change(*bytes);
            }
        }
    }

    /// The first of the highest slots.
    fn highest(&self) -> (usize, Bytes) {
        self.0.iter().copied().enumerate().rev().max_by_key(|&(_, bytes)| bytes).unwrap_or_default()
    }
}
