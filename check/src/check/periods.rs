//! Which steps a search has to run, when `every` blocks are due only in some.
//!
//! What a step does depends on the machine's state and on which blocks are due, and the blocks that
//! are due repeat with the least common multiple of their periods. So the search is complete once
//! every pair of a state and a step number modulo that multiple has been seen. With `every = 2` and
//! `every = 3`, that is six steps for each state.
//!
//! People also write `every = 1000000` for "hardly ever", and that many steps cannot be run. So the
//! shortest periods count as *frequent* for as long as their common period stays small, and the
//! others as *rare*. If a whole common period in which no rare block is due ends in the states that
//! it began in, so will each later one, and the search jumps to the one in which a rare block is next
//! due.
//!
//! Take `every = 7` and `every = 1000003`. The common period is 7. If step 14 begins in the same
//! states as step 7, the search goes on at step 999,999, the last multiple of 7 before the rare block.

use std::collections::{BTreeSet, HashSet};

use shardlock_core::{Block, Op, State};
use shardlock_job::Schedule;

use crate::arithmetic::common_divisor;

/// The longest common period of the frequent blocks.
const COMMON_PERIOD_MAX: u64 = 1_000;

/// The periods of a schedule's `every` blocks.
pub(super) struct Periods {
    frequent: Vec<u64>,
    rare: Vec<u64>,
    /// The least common multiple of the frequent periods.
    common_period: u64,
    /// The least common multiple of all periods.
    full_period: u64,
    last_start: Option<PeriodStart>,
}

/// How a common period began.
#[derive(PartialEq)]
struct PeriodStart {
    states: HashSet<State>,
    /// If this is the same for two periods, no rare block ran between their starts.
    next_rare_step: u64,
}

impl Periods {
    pub(super) fn of(schedule: &Schedule) -> Self {
        let period_of = |op: &Op| match *op {
            Op::Begin(Block::Every(period @ 2..)) => Some(u64::from(period)),
            _ => None,
        };
        let ascending: BTreeSet<u64> = schedule.step.iter().filter_map(period_of).collect();
        let mut periods = Self {
            frequent: Vec::new(),
            rare: Vec::new(),
            common_period: 1,
            full_period: 1,
            last_start: None,
        };
        for period in ascending {
            let so_far = periods.full_period;
            periods.full_period = (so_far / common_divisor(so_far, period)).saturating_mul(period);
            if periods.full_period <= COMMON_PERIOD_MAX {
                periods.common_period = periods.full_period;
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

    /// Two steps that agree in this run the same blocks, and so do the steps that follow each.
    pub(super) fn step_mod_period(&self, step: u64) -> u64 {
        step % self.full_period
    }

    /// The first step from `step` on in which a block is due.
    pub(super) fn next_due(&self, step: u64) -> Option<u64> {
        self.frequent.iter().chain(&self.rare).map(|&period| step.next_multiple_of(period)).min()
    }

    /// The step to run next: `step`, or a later one that is known to begin in the same `states`.
    pub(super) fn skip_idle_periods(&mut self, step: u64, states: &HashSet<State>) -> u64 {
        if !step.is_multiple_of(self.common_period) {
            return step;
        }
        let rare_steps = self.rare.iter().map(|&period| step.next_multiple_of(period));
        let Some(next_rare_step) = rare_steps.min() else { return step };
        let previous =
            self.last_start.replace(PeriodStart { states: states.clone(), next_rare_step });
        if previous == self.last_start {
            next_rare_step - next_rare_step % self.common_period
        } else {
            step
        }
    }

    /// Paths were pruned, so this period cannot be compared with the next.
    pub(super) fn forget_last_period(&mut self) {
        self.last_start = None;
    }
}
