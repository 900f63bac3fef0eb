//! Hides a plan's moves behind work, where the GPU has room.
//!
//! An offload may go on through the first slots of its gap, and an onload may begin in the last.
//! Either holds its memory meanwhile. Moves compete for that room and for the link, so one at a time
//! is given the number of slots with which compute waits least, until no change helps.
//!
//! For example, let optimizer state take 1 s each way, and be away for a sync of 2 s, a rollout
//! and a backward of 9 s. Only the rollout needs its memory.
//!
//! 1. The offload runs during the sync, and the rollout starts without waiting.
//! 2. The onload runs during the backward. Compute now waits 0 s where it waited 2.

use heapless::Vec;

use super::gaps::{Amounts, Gap, GapSet, Gaps};
use super::profile::Profile;
use super::slots::Slots;
use super::{NoPlan, PlanOptions, Route, Scheduler};
use crate::limits::{CYCLE_MAX, GAPS_MAX, POOLS_MAX};
use crate::machine::ledger::at;
use crate::{Bytes, Spec};

/// Each round tries every move again. The second seldom changes anything.
const ROUNDS_MAX: usize = 4;

/// One part's way out and back.
#[derive(Clone, Copy)]
struct Journey<'a> {
    gap: &'a Gap,
    /// The GPU memory that it frees.
    bytes: Bytes,
    /// Microseconds on the link.
    out: u64,
    back: u64,
    /// The first slots of the gap, in which the offload is still under way.
    late: Slots,
    /// The last ones, in which the onload is.
    early: Slots,
}

#[derive(Clone, Copy)]
enum Leg {
    Out,
    Back,
}

struct Overlap<'a> {
    options: &'a PlanOptions,
    profile: &'a Profile,
    journeys: Vec<Journey<'a>, GAPS_MAX>,
    /// What each slot has to spare, by pool.
    room: Vec<[Bytes; POOLS_MAX], CYCLE_MAX>,
}

/// Notes in `plan` the slots that hide each of its moves.
#[inline(never)] // Its stack is then not in use during the search.
pub(super) fn hide<'a>(
    plan: &mut Scheduler,
    spec: &Spec,
    profile: &'a Profile,
    gaps: &'a Gaps,
    (amounts, copying): (&Amounts, GapSet),
    options: &'a PlanOptions,
) -> Result<(), NoPlan> {
    let microseconds = |bytes: Bytes, rate: Bytes| {
        let time = (u128::from(bytes.0) * 1_000_000).div_ceil(rate.0.max(1).into());
        u64::try_from(time).unwrap_or(u64::MAX)
    };
    let journeys = gaps.legs(amounts, copying).map(|(trip, traffic)| Journey {
        gap: trip.gap,
        bytes: trip.gap.freed_by(amounts.of(trip.index, trip.gap)),
        out: microseconds(traffic.down, options.download_rate),
        back: microseconds(traffic.up, options.upload_rate),
        late: Slots::NONE,
        early: Slots::NONE,
    });
    let journeys: Vec<_, GAPS_MAX> = journeys.take(GAPS_MAX).collect();
    let room = (0..profile.loads.len()).map(|slot| room_in(slot, spec, profile, &journeys));
    let room = room.collect();
    let mut overlap = Overlap { options, profile, journeys, room };
    overlap.improve();
    overlap.journeys.iter().try_for_each(|&Journey { gap, late, early, .. }| {
        plan.add(Route { late, early, ..Route::staying(gap.part) })
    })
}

fn room_in(slot: usize, spec: &Spec, profile: &Profile, all: &[Journey<'_>]) -> [Bytes; POOLS_MAX] {
    let mut room = [Bytes::ZERO; POOLS_MAX];
    for ((id, pool), room) in spec.each_pool().zip(&mut room) {
        let mut free = pool.capacity.unwrap_or_default();
        // Two sleeps before one generation free the same KV pool only once.
        let mut asleep = None;
        for Journey { gap, bytes, .. } in all.iter().filter(|it| it.gap.pool == id) {
            free += if gap.away.has(slot) { *bytes } else { Bytes::ZERO };
            if gap.kv_away.has(slot) && asleep.replace(gap.part) != Some(gap.part) {
                free += gap.kv;
            }
        }
        *room = free - profile.loads.get(slot).map_or(Bytes::MAX, |load| at(&load.gpus, id));
    }
    room
}

impl Overlap<'_> {
    fn improve(&mut self) {
        let mut order: Vec<(usize, Leg, u64), { 2 * GAPS_MAX }> = Vec::new();
        for (index, it) in self.journeys.iter().enumerate().filter(|(_, it)| it.gap.can_overlap()) {
            let legs = [(index, Leg::Out, it.out), (index, Leg::Back, it.back)];
            order.extend(legs.into_iter().filter(|&(.., time)| time > 0));
        }
        order.sort_unstable_by_key(|&(index, _, time)| (core::cmp::Reverse(time), index));
        let mut waited = self.waited();
        for _ in 0..ROUNDS_MAX {
            let before = waited;
            for &(index, leg, _) in &order {
                waited = self.place(index, leg);
            }
            if waited == before {
                return;
            }
        }
    }

    /// Gives one move the fewest slots with which compute waits least, and returns that wait.
    fn place(&mut self, index: usize, leg: Leg) -> u64 {
        self.set(index, leg, Slots::NONE);
        let Some(&Journey { gap, bytes, late, early, .. }) = self.journeys.get(index) else {
            return u64::MAX;
        };
        let length = self.room.len();
        let mut best = (self.waited(), Slots::NONE);
        let mut slots = Slots::NONE;
        for steps in 0..length {
            // The slot that the move takes next, and the boundary at which it then ends or begins.
            let (slot, boundary) = match leg {
                Leg::Out => ((gap.leaves + steps) % length, (gap.leaves + steps + 1) % length),
                Leg::Back => {
                    let slot = (gap.returns + length - 1 - steps) % length;
                    (slot, slot)
                }
            };
            let room = self.room.get(slot).map_or(Bytes::ZERO, |room| at(room, gap.pool));
            if !gap.away.without(late | early).has(slot) || room < bytes {
                break;
            }
            slots |= Slots::only(slot);
            if !self.profile.unbroken.has(boundary) {
                self.set(index, leg, slots);
                let waited = self.waited();
                best = if waited < best.0 { (waited, slots) } else { best };
            }
        }
        self.set(index, leg, best.1);
        best.0
    }

    fn set(&mut self, index: usize, leg: Leg, slots: Slots) {
        let Some(journey) = self.journeys.get_mut(index) else { return };
        let own = match leg {
            Leg::Out => &mut journey.late,
            Leg::Back => &mut journey.early,
        };
        let earlier = core::mem::replace(own, slots);
        for (slot, room) in self.room.iter_mut().enumerate() {
            if let Some(room) = room.get_mut(journey.gap.pool.index()) {
                let bytes = |slots: Slots| journey.bytes * u64::from(slots.has(slot));
                *room = *room + bytes(earlier) - bytes(slots);
            }
        }
    }

    /// The microseconds that compute waits in a lap that follows another. At each boundary, this
    /// has the order of [`Scheduler::next_move_to`](super::Scheduler::next_move_to).
    fn waited(&self) -> u64 {
        let length = self.room.len();
        let mut arrivals = [0_u64; GAPS_MAX];
        // The clock, and when each direction of the link is next free.
        let (mut now, mut down, mut up, mut waited) = (0_u64, 0_u64, 0_u64, 0_u64);
        for (step, slot) in (0..length).cycle().take(2 * length).enumerate() {
            let start = now;
            let previous = (slot + length - 1) % length;
            let ends = |slots: Slots| slots.has(previous) && !slots.has(slot);
            let begins = |slots: Slots| slots.has(slot) && !slots.has(previous);
            let all = || self.journeys.iter().enumerate();
            let arrival = |arrivals: &[u64], index| arrivals.get(index).copied().unwrap_or(0);
            let queue = |link: &mut u64, now: u64, time: u64| {
                *link = now.max(*link).saturating_add(time);
                *link
            };
            for (index, _) in all().filter(|(_, it)| ends(it.late)) {
                now = now.max(arrival(&arrivals, index));
            }
            // The longest offload in chunks comes last, and the longest such onload runs beside it.
            let mut beside = 0;
            for (_, it) in all().filter(|(_, it)| it.gap.leaves == slot && it.out > 0) {
                if it.late == Slots::NONE {
                    now = queue(&mut down, now, it.out);
                    beside = beside.max(if it.gap.chunks > 1 { it.out } else { 0 });
                }
            }
            for (it, arrival) in self.journeys.iter().zip(&mut arrivals) {
                if begins(it.late) {
                    (*arrival, beside) = (queue(&mut down, now, it.out), 0);
                }
            }
            let returning = || {
                let due = all().filter(|(_, it)| it.gap.returns == slot && it.early == Slots::NONE);
                due.map(|(_, it)| it).filter(|it| it.back > 0)
            };
            let heir = returning().filter(|it| it.gap.chunks > 1).map(|it| it.back).max();
            let time = returning().fold(0_u64, |sum, it| sum.saturating_add(it.back));
            if time > 0 {
                now = queue(&mut up, now, time - beside.min(heir.unwrap_or(0)));
            }
            for (it, arrival) in self.journeys.iter().zip(&mut arrivals) {
                if begins(it.early) {
                    *arrival = queue(&mut up, now, it.back);
                }
            }
            for (index, _) in all().filter(|(_, it)| ends(it.early)) {
                now = now.max(arrival(&arrivals, index));
            }
            waited = waited.saturating_add(if step < length { 0 } else { now - start });
            now = now.saturating_add(self.options.microseconds.get(slot).copied().unwrap_or(0));
        }
        waited
    }
}
