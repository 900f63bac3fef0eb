//! Which steps a search has to run, when `every` blocks are due only in some.

use std::collections::{BTreeSet, HashSet};

use shardlock_core::{Block, Op, State};
use shardlock_job::Schedule;

use crate::arithmetic::common_divisor;

/// The most steps in a lap. Blocks whose periods would make it longer are rare.
const LAP_STEPS_MAX: u64 = 1_000;

/// The periods of a schedule's `every` blocks, and what has been seen of their laps.
pub(super) struct Periods {
    frequent: Vec<u64>,
    rare: Vec<u64>,
    /// The common period of the frequent blocks.
    lap: u64,
    /// The common period of all.
    period: u64,
    /// The states at the start of the last lap, and when a rare block was next due.
    last_lap: Option<(HashSet<State>, u64)>,
}

impl Periods {
    pub(super) fn of(schedule: &Schedule) -> Self {
        let period = |op: &Op| match *op {
            Op::Begin(Block::Every(period @ 2..)) => Some(u64::from(period)),
            _ => None,
        };
        let mut periods =
            Self { frequent: Vec::new(), rare: Vec::new(), lap: 1, period: 1, last_lap: None };
        for period in schedule.step.iter().filter_map(period).collect::<BTreeSet<_>>() {
            let common = periods.period;
            periods.period = (common / common_divisor(common, period)).saturating_mul(period);
            if periods.period <= LAP_STEPS_MAX {
                periods.lap = periods.period;
                periods.frequent.push(period);
            } else {
                periods.rare.push(period);
            }
        }
        periods
    }

    pub(super) fn has_rare_blocks(&self) -> bool {
        !self.rare.is_empty()
    }

    /// Steps on the same step_mod_period, and all steps after them, run the same blocks.
    pub(super) fn step_mod_period(&self, step: u64) -> u64 {
        step % self.period
    }

    /// The first step from `step` on in which a block is due.
    pub(super) fn next_due(&self, step: u64) -> Option<u64> {
        self.frequent.iter().chain(&self.rare).map(|&period| step.next_multiple_of(period)).min()
    }

    /// `step`, or else a later one that begins in the same `states`: once a lap has changed
    /// nothing, nor will any other until a rare block is due.
    pub(super) fn skip_idle_periods(&mut self, step: u64, states: &HashSet<State>) -> u64 {
        let due = self.rare.iter().map(|&period| step.next_multiple_of(period)).min();
        let Some(due) = due.filter(|_| step.is_multiple_of(self.lap)) else { return step };
        let last = self.last_lap.replace((states.clone(), due));
        if last == self.last_lap { due - due % self.lap } else { step }
    }

    /// A lap that has lost a path says nothing of the next.
    pub(super) fn forget_last_period(&mut self) {
        self.last_lap = None;
    }
}
