//! Chooses the moves around a cycle of work, at the least transfer time.

mod chunks;
mod gaps;
mod moves;
mod overlap;
mod profile;
mod search;
mod slots;

use heapless::Vec;

use crate::limits::{CYCLE_MAX, GAPS_MAX};
use crate::spec::ids::PARTS_MAX;
use crate::{Bytes, Machine, Part, PartId, PoolId, Traffic, Transition};
use gaps::{Amounts, Gap, GapSet, Gaps};
use profile::Profile;
use search::Search;
use slots::Slots;

/// A plan for a cycle of work. Name the next piece of work, and it gives the moves to make first.
///
/// For each part and each gap between its uses, the plan says whether the part stays on the GPU
/// or leaves for the whole gap, and whether its host copy is kept so that it next leaves for free.
/// With an [`offload_chunk`](crate::Pool::offload_chunk), it also says how many chunks leave.
/// Between two pieces of work, parts leave before others arrive. Among such plans that fit the
/// GPUs and the host, it has the least transfer time, and then the fewest trips. Work that can
/// run on the host, such as a save, runs wherever the part is.
///
/// Given [how long the work takes](PlanOptions::microseconds), it then runs moves in the background
/// wherever the GPU has room, so that compute waits less.
///
/// Nothing is trusted: the moves go through [`Machine::begin`] like anyone else's. Planning
/// allocates nothing, does not recurse, and needs under 128 KiB of stack in an optimised build with
/// the default [capacities](crate::limits), or 256 KiB with the large ones.
///
/// ```
/// use shardlock_core::*;
///
/// let sizes = Sizes::frozen(Size::split(Bytes::gib(50), 1));
/// let mut spec = Spec::colocated(Pool::new(1, Bytes::gib(80)));
/// spec.supplied_batches = true;
/// let teacher = spec.add(ModelSpec::new(Role::Teacher, 1, sizes))?;
/// let student = spec.add(ModelSpec::new(Role::Actor, 1, sizes))?;
/// let mut machine = Machine::new(spec)?;
///
/// let cycle = [Transition::forward(teacher), Transition::backward(student), Transition::Step(student)];
/// let mut scheduler = Scheduler::plan(&machine, &cycle, &PlanOptions::default())?;
/// for work in cycle {
///     while let Some(next) = scheduler.next_move(&machine, work) {
///         machine.apply(next)?; // Or `begin`, move the bytes, and `commit`.
///     }
///     machine.apply(work)?;
///     scheduler.done(work);
/// }
/// // Both come to the GPU in each step, but only the student has anything new to copy back.
/// assert_eq!(scheduler.traffic(), Traffic { up: Bytes::gib(100), down: Bytes::gib(50) });
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Scheduler {
    cycle: Vec<Transition, CYCLE_MAX>,
    /// Only the parts that ever leave.
    routes: Vec<Route, PARTS_MAX>,
    /// Where only so many chunks of a part are away.
    splits: Vec<(PartId, Slots, u16), GAPS_MAX>,
    traffic: Traffic,
    is_exact: bool,
    /// The slot that is due next.
    position: usize,
}

/// Where one part is through the cycle.
#[derive(Clone, Copy, Debug)]
struct Route {
    id: PartId,
    away: Slots,
    /// Where a host copy is kept beside it.
    kept: Slots,
    /// The boundaries at which its values are not needed again.
    dead: Slots,
    /// The slots of `away` in which its offload is still under way.
    late: Slots,
    /// Those in which its onload is.
    early: Slots,
}

/// How to plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PlanOptions {
    /// Bytes per second to the GPU. Without `microseconds`, only its ratio to `download_rate` matters.
    pub upload_rate: Bytes,
    /// Bytes per second to the host.
    pub download_rate: Bytes,
    /// The search stops after this many nodes, with the best plan so far. Five models take a few
    /// hundred.
    pub nodes_max: u32,
    /// Bit `i` forbids moves between pieces `i - 1` and `i`, as in the body of a loop.
    pub unbroken: u64,
    /// How long each piece of work takes. Where all are zero, no move is `async`.
    pub microseconds: [u64; CYCLE_MAX],
    /// A save finds its parts on the GPU. They may then leave in chunks on either side of it.
    pub saves_from_gpu: bool,
}

impl Default for PlanOptions {
    fn default() -> Self {
        Self {
            upload_rate: Bytes(1),
            download_rate: Bytes(1),
            nodes_max: 50_000,
            unbroken: 0,
            microseconds: [0; CYCLE_MAX],
            saves_from_gpu: false,
        }
    }
}

impl PlanOptions {
    /// Transfer time, times both rates so that it stays a whole number.
    fn time(&self, traffic: Traffic) -> u128 {
        let product = |bytes: Bytes, rate: Bytes| u128::from(bytes.0) * u128::from(rate.0.max(1));
        product(traffic.up, self.download_rate)
            .saturating_add(product(traffic.down, self.upload_rate))
    }
}

/// Why there is no plan. A `slot` is a position in the cycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The messages say it.
pub enum NoPlan {
    #[error(
        "piece {slot} of the work needs {needed} with all else offloaded, but a GPU has {capacity}"
    )]
    Card { slot: usize, pool: PoolId, needed: Bytes, capacity: Bytes },
    #[error("whatever fits the GPUs needs more host memory than a node has")]
    Host,
    #[error("the search ran out of nodes before it found a plan that fits the host")]
    GaveUp,
    #[error("piece {slot} of the cycle is not work of this job")]
    NotWork { slot: usize },
    #[error("a cycle has at most {CYCLE_MAX} pieces of work, and {GAPS_MAX} gaps to decide")]
    TooLong,
}

/// A place in the cycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Point {
    /// Ready for the work at this position.
    Before(usize),
    /// As that work leaves things. For coming back from work outside the cycle.
    After(usize),
}

impl Scheduler {
    /// Plans `cycle`, which holds work and no moves. `machine` may be in any state.
    ///
    /// # Errors
    /// When nothing fits, or the cycle is past the limits.
    pub fn plan(
        machine: &Machine,
        cycle: &[Transition],
        options: &PlanOptions,
    ) -> Result<Self, NoPlan> {
        let profile = Profile::of(machine, cycle, options)?;
        let matters = |gap: &Gap| gap.must_leave || gap.is_crowded(&machine.spec, &profile);
        let mut gaps = Gaps::new();
        gaps.find(&machine.spec, &profile, matters)?;
        let (best, is_exact) = Search::run(&machine.spec, &profile, &gaps, options)?;
        let mut plan =
            Self::from_trips(cycle, &profile, &gaps, &best.amounts, best.copying, is_exact)?;
        if options.microseconds.iter().any(|&time| time > 0) {
            let trips = (&best.amounts, best.copying);
            overlap::hide(&mut plan, &machine.spec, &profile, &gaps, trips, options)?;
        }
        Ok(plan)
    }

    /// The plan that offloads everything as soon as the next work does not need it, and keeps no
    /// host copy. It takes the least GPU memory, whether or not that fits.
    ///
    /// # Errors
    /// When the cycle is past the limits.
    pub fn eager(
        machine: &Machine,
        cycle: &[Transition],
        options: &PlanOptions,
    ) -> Result<Self, NoPlan> {
        let profile = Profile::of(machine, cycle, options)?;
        let mut gaps = Gaps::new();
        gaps.find(&machine.spec, &profile, Gap::frees)?;
        Self::from_trips(cycle, &profile, &gaps, &Amounts::whole(GapSet::MAX), GapSet::MAX, false)
    }

    fn from_trips(
        cycle: &[Transition],
        profile: &Profile,
        gaps: &Gaps,
        amounts: &Amounts,
        copying: GapSet,
        is_exact: bool,
    ) -> Result<Self, NoPlan> {
        let cycle = Vec::from_slice(cycle).map_err(|_| NoPlan::TooLong)?;
        let traffic = gaps.traffic(amounts, copying);
        let mut scheduler =
            Self { cycle, routes: Vec::new(), splits: Vec::new(), traffic, is_exact, position: 0 };
        // The plan has no room for the state of an optimizer that only steps outside the cycle.
        let optimizers = profile.parts.iter().filter(|uses| uses.id.part == Part::Optimizer);
        for uses in optimizers.filter(|uses| uses.exists == Slots::NONE) {
            scheduler.add(Route { away: Slots::from_bits(u64::MAX), ..Route::staying(uses.id) })?;
        }
        for trip in gaps.trips(amounts.leaving(), copying) {
            let gap = trip.gap;
            let chunks = amounts.of(trip.index, gap);
            if chunks < gap.chunks {
                scheduler.splits.push((gap.part, gap.away, chunks)).map_err(|_| NoPlan::TooLong)?;
            }
            let dead = if gap.dead { gap.boundaries() } else { Slots::NONE };
            let (away, kept) = (gap.away, trip.kept_slots());
            scheduler.add(Route { away, kept, dead, ..Route::staying(gap.part) })?;
            if gap.kv_away != Slots::NONE {
                scheduler.add(Route {
                    away: gap.kv_away,
                    ..Route::staying(gap.part.model.part(Part::Kv))
                })?;
            }
        }
        Ok(scheduler)
    }

    /// What the plan's moves send over the host link in one lap. Streaming comes on top.
    pub const fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// Whether no better plan exists. If not, the search ran out of nodes, and the plan still fits.
    pub const fn is_exact(&self) -> bool {
        self.is_exact
    }

    /// The next move to make before `work`, or `None` when it is time for the work itself.
    ///
    /// The first calls also load, shard and start the models. Work may be skipped or repeated, and
    /// work that is not in the cycle gets [`next_move_outside`](Self::next_move_outside).
    pub fn next_move(&self, machine: &Machine, work: Transition) -> Option<Transition> {
        match self.slot_of(work) {
            Some(slot) => self.next_move_to(machine, Point::Before(slot)),
            None => self.next_move_outside(machine, work),
        }
    }

    /// Notes that `work` has run, which tells apart two places in the cycle with the same work.
    pub fn done(&mut self, work: Transition) {
        self.position = self.slot_of(work).map_or(self.position, |slot| self.after(slot));
    }

    fn slot_of(&self, work: Transition) -> Option<usize> {
        let slots = self.cycle.iter().enumerate().filter(|&(_, &planned)| planned == work);
        let slots = slots.fold(Slots::NONE, |all, (slot, _)| all | Slots::only(slot));
        // Another micro-batch of the work just done is not the next lap's.
        let repeated = slots.iter().find(|&slot| self.after(slot) == self.position);
        repeated.filter(|_| !slots.has(self.position)).or(slots.next(self.position))
    }

    fn after(&self, slot: usize) -> usize {
        slot.saturating_add(1).checked_rem(self.cycle.len()).unwrap_or(0)
    }

    fn route(&self, id: PartId) -> Route {
        self.routes.iter().copied().find(|route| route.id == id).unwrap_or(Route::staying(id))
    }

    fn add(&mut self, new: Route) -> Result<(), NoPlan> {
        let Some(route) = self.routes.iter_mut().find(|route| route.id == new.id) else {
            return self.routes.push(new).map_err(|_| NoPlan::TooLong);
        };
        route.away |= new.away;
        route.kept |= new.kept;
        route.dead |= new.dead;
        route.late |= new.late;
        route.early |= new.early;
        Ok(())
    }
}

impl Route {
    const fn staying(id: PartId) -> Self {
        let none = Slots::NONE;
        Self { id, away: none, kept: none, dead: none, late: none, early: none }
    }
}
