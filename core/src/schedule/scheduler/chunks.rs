//! Improves the best plan of whole parts, by deciding how many chunks leave in each gap.
//!
//! This is branch and bound again, a pool at a time. Gaps are decided in the order in which their
//! bytes are worth taking: the free ones, then those that only have to come back, then those that
//! must be copied out too, and among equals the ones that are away longest. Each gap first gives all
//! that would help, and then less and less. The bound is the worst remaining shortfall, taken from
//! the cheapest undecided bytes.
//!
//! For example, let a rollout be 10 GiB short, with a reference of 6 GiB and optimizer state of 30.
//!
//! 1. All of the reference leaves, and 4 GiB of the optimizer's state. That is 10 GiB up and 4 down.
//! 2. A chunk less of the reference would need a chunk more of the state, which costs more.
//!    Less still costs still more, so the search is over.
//!
//! Parts can have thousands of chunks, so coarse passes find a good plan before the exact one runs.

use heapless::Vec;

use super::gaps::{Amounts, Gap, GapSet};
use super::search::{Search, Solution};
use super::slots::Slots;
use crate::limits::{CYCLE_MAX, GAPS_MAX};
use crate::machine::ledger::at;
use crate::{Bytes, PoolId, Traffic};

/// How many chunks each pass skips between the amounts that it tries.
const STRIDES: [u16; 3] = [u16::MAX, 16, 1];

/// What a node here takes of `nodes_max`, so that a plan in chunks is not much slower than another.
const NODE_PRICE: u32 = 16;

/// The bytes that each slot is short of, or has to spare.
type Shortfalls = Vec<i128, CYCLE_MAX>;

struct Chunking<'a, 'b> {
    search: &'b mut Search<'a>,
    pool: PoolId,
    /// The gaps to decide.
    order: Vec<Choice<'a>, GAPS_MAX>,
    /// Zero for the undecided gaps.
    amounts: Amounts,
    short: Shortfalls,
    /// Of `amounts`, if every host copy can be kept.
    time: u128,
    best: Solution,
    /// Whether the host has had room for every plan so far.
    has_host_room: bool,
}

#[derive(Clone, Copy)]
struct Choice<'a> {
    index: usize,
    gap: &'a Gap,
    /// Its bytes are copied to the host too, whatever the earlier choices are.
    is_dear: bool,
    /// The bound under the amount that it had before its present one.
    earlier_bound: u128,
}

/// The best plan in which parts of `pool` leave in chunks, and whether the search was complete.
#[inline(never)] // Its stack is then not in use while the cycle is profiled.
pub(super) fn improve(search: &mut Search<'_>, pool: PoolId, start: Solution) -> (Solution, bool) {
    let capacity = search.spec.pools.get(pool.index()).and_then(|pool| pool.capacity);
    let gaps = search.gaps;
    let is_open = |gap: &Gap| gap.pool == pool && !gap.must_leave;
    let Some(capacity) =
        capacity.filter(|_| gaps.all.iter().any(|it| is_open(it) && it.chunks > 1))
    else {
        return (start, true);
    };
    let open = gaps.each(GapSet::MAX).filter(|(_, gap)| is_open(gap));
    let mut order: Vec<_, GAPS_MAX> =
        open.map(|(index, gap)| Choice { index, gap, is_dear: false, earlier_bound: 0 }).collect();
    order.sort_unstable_by_key(|&Choice { index, gap, .. }| {
        (!gap.is_of_engine, gap.next_write.is_some(), !gap.away.iter().count(), index)
    });
    let mut seen = crate::PartSet::EMPTY;
    for Choice { gap, is_dear, .. } in &mut order {
        let is_forced = gaps.all.iter().any(|other| other.part == gap.part && other.must_leave);
        *is_dear = gap.next_write.is_some() && !seen.contains(gap.part) && !is_forced;
        seen.insert(gap.part);
    }
    let loads = search.profile.loads.iter();
    let short = loads.map(|load| wide(at(&load.gpus, pool)) - wide(capacity)).collect();
    let amounts = Amounts::NONE;
    let mut chunking =
        Chunking { search, pool, order, amounts, short, time: 0, best: start, has_host_room: true };

    // The plan of whole parts with its excess taken off is the first to beat.
    for (index, gap) in gaps.each(GapSet::MAX) {
        chunking.take(index, gap, start.amounts.of(index, gap));
    }
    chunking.offer();
    for (index, gap) in gaps.all.iter().enumerate().rev().filter(|(_, gap)| is_open(gap)) {
        chunking.give_back(index, gap);
    }
    let is_complete = STRIDES.into_iter().all(|stride| chunking.pass(stride));
    (chunking.best, is_complete && chunking.has_host_room)
}

impl Chunking<'_, '_> {
    /// Walks the tree depth first. `false` if it ran out of nodes.
    fn pass(&mut self, stride: u16) -> bool {
        let mut depth = 0_usize;
        while self.search.spend(NODE_PRICE) {
            let bound = self.bound(depth);
            let mut is_past_best = self.note_bound(depth, bound);
            let trips = self.amounts.leaving().count_ones();
            if self.short.iter().all(|&bytes| bytes <= 0) {
                if (bound, trips) < self.best.cost {
                    self.offer();
                }
            } else if (bound, trips + 1) < self.best.cost
                && let Some(choice) = self.order.get_mut(depth)
            {
                choice.earlier_bound = u128::MAX;
                let Choice { index, gap, .. } = *choice;
                self.take(index, gap, all_that_helps(gap, &self.short));
                depth += 1;
                continue;
            }
            loop {
                let last = depth.checked_sub(1).and_then(|depth| self.order.get(depth));
                let Some(&Choice { index, gap, .. }) = last else { return true };
                let tried = self.give_back(index, gap);
                if tried > 0 && !core::mem::take(&mut is_past_best) {
                    self.take(index, gap, self.less(gap, tried, stride));
                    break;
                }
                is_past_best = false;
                depth -= 1;
            }
        }
        false
    }

    /// Whether the last decided gap has given too little, and less could only be worse. That follows
    /// once the bound rises, since it is convex in the amount, but for the short first chunk.
    fn note_bound(&mut self, depth: usize, bound: u128) -> bool {
        let Some(choice) = depth.checked_sub(1).and_then(|it| self.order.get_mut(it)) else {
            return false;
        };
        let is_whole = self.amounts.of(choice.index, choice.gap) == choice.gap.chunks;
        let noted = if is_whole { u128::MAX } else { bound };
        let earlier = core::mem::replace(&mut choice.earlier_bound, noted);
        bound > self.best.cost.0 && bound >= earlier
    }

    /// The next amount below `tried`: a stride less, or whatever clears one more slot exactly.
    fn less(&self, gap: &Gap, tried: u16, stride: u16) -> u16 {
        let exact = gap.away.iter().map(|slot| gap.chunks_to_free(short_at(&self.short, slot)));
        exact.filter(|&amount| amount < tried).fold(tried.saturating_sub(stride), u16::max)
    }

    /// The least time of any plan that keeps the first `depth` choices. `MAX` if none fits.
    fn bound(&self, depth: usize) -> u128 {
        let undecided = self.order.get(depth..).unwrap_or_default();
        let mut worst = 0;
        for (slot, &short) in self.short.iter().enumerate().filter(|&(_, &short)| short > 0) {
            let (mut free, mut cheap, mut dear) = (0, 0, 0);
            for &Choice { gap, is_dear, .. } in undecided {
                free += if gap.kv_away.has(slot) { wide(gap.kv) } else { 0 };
                if gap.away.has(slot) {
                    // What spares a save may cost nothing.
                    let spares = gap.spared_time(self.search.options) > 0;
                    let link = if spares { 0 } else { wide(gap.link_of(gap.chunks)) };
                    free += wide(gap.gpu) - link;
                    *(if is_dear { &mut dear } else { &mut cheap }) += link;
                }
            }
            if short > free + cheap + dear {
                return u128::MAX;
            }
            let traffic = Traffic { up: narrow(short - free), down: narrow(short - free - cheap) };
            worst = self.search.options.time(traffic).max(worst);
        }
        self.time.saturating_add(worst)
    }

    /// Lets `amount` chunks leave in a gap in which none did.
    fn take(&mut self, index: usize, gap: &Gap, amount: u16) {
        self.time = self.time.saturating_add(self.added_time(gap, amount));
        self.relieve(gap, amount, 1);
        self.amounts.set(index, amount);
    }

    /// Undoes the last `take`, and returns its amount.
    fn give_back(&mut self, index: usize, gap: &Gap) -> u16 {
        let amount = self.amounts.of(index, gap);
        self.amounts.set(index, 0);
        self.relieve(gap, amount, -1);
        self.time = self.time.saturating_sub(self.added_time(gap, amount));
        amount
    }

    /// Between two writes, a chunk goes to the host only once.
    fn added_time(&self, gap: &Gap, amount: u16) -> u128 {
        let up = gap.link_of(amount);
        let sharing = self.siblings(gap).filter(|(other, _)| other.next_write == gap.next_write);
        let copied = sharing.map(|(other, amount)| other.link_of(amount)).max().unwrap_or_default();
        let down = if gap.next_write.is_some() { up - copied } else { Bytes::ZERO };
        let spared = if amount > 0 { gap.spared_time(self.search.options) } else { 0 };
        self.search.options.time(Traffic { up, down }).saturating_sub(spared)
    }

    fn relieve(&mut self, gap: &Gap, amount: u16, sign: i128) {
        if amount > 0 && gap.pool == self.pool {
            // Two sleeps before one generation free the same KV pool only once.
            let gone = self.siblings(gap).fold(Slots::NONE, |all, (other, _)| all | other.kv_away);
            lessen(&mut self.short, gap.kv_away.without(gone), sign * wide(gap.kv));
            lessen(&mut self.short, gap.away, sign * wide(gap.freed_by(amount)));
        }
    }

    /// The other gaps in which the same part leaves, with their amounts.
    fn siblings(&self, gap: &Gap) -> impl Iterator<Item = (&Gap, u16)> {
        let leaving = self.search.gaps.each(self.amounts.leaving());
        let siblings = leaving.filter(move |(_, other)| other.part == gap.part);
        siblings.map(|(index, other)| (other, self.amounts.of(index, other)))
    }

    /// Takes the present amounts, which fit, for the best plan if they are. A later choice may have
    /// made some of an earlier one needless, so each is cut to what is needed, the dearest first.
    fn offer(&mut self) {
        let (mut amounts, mut short) = (self.amounts, self.short.clone());
        for &Choice { index, gap, .. } in self.order.iter().rev().filter(|it| !it.gap.is_of_engine)
        {
            let had = amounts.of(index, gap);
            lessen(&mut short, gap.away, -wide(gap.freed_by(had)));
            let needed = all_that_helps(gap, &short).min(had);
            lessen(&mut short, gap.away, wide(gap.freed_by(needed)));
            amounts.set(index, needed);
        }
        let fits = |&copying: &GapSet| self.search.fits_host(amounts.leaving(), copying);
        let copying = [0, self.best.copying, GapSet::MAX].into_iter().find(fits);
        self.has_host_room &= copying == Some(0);
        self.search.spend(4 * NODE_PRICE);
        if let Some(found) = copying.map(|copying| self.search.solution(amounts, copying))
            && found.cost < self.best.cost
        {
            self.best = found;
        }
    }
}

/// The fewest chunks that do all that `gap` can do about `short`.
fn all_that_helps(gap: &Gap, short: &Shortfalls) -> u16 {
    let worst = (gap.away | gap.kv_away).iter().map(|slot| short_at(short, slot)).max();
    gap.chunks_to_free(worst.unwrap_or_default())
}

fn short_at(short: &Shortfalls, slot: usize) -> Bytes {
    short.get(slot).map_or(Bytes::ZERO, |&bytes| narrow(bytes))
}

fn lessen(short: &mut Shortfalls, slots: Slots, bytes: i128) {
    for slot in slots.iter() {
        if let Some(short) = short.get_mut(slot) {
            *short -= bytes;
        }
    }
}

fn wide(bytes: Bytes) -> i128 {
    bytes.0.into()
}

fn narrow(bytes: i128) -> Bytes {
    Bytes(bytes.max(0).try_into().unwrap_or(u64::MAX))
}
