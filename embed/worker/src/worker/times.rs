//! Measures each piece of work, so that the scheduler can hide moves behind it.

use std::time::Instant;

use shardlock_core::{Bytes, Machine, PlanOptions, Scheduler, Transition};

use crate::error::Result;
use crate::team::Team;

/// What a GPU's host link is taken to carry each way in a second.
const LINK: Bytes = Bytes(25_000_000_000);

pub(super) struct Times {
    cycle: Vec<Transition>,
    /// Of the latest run of each piece.
    microseconds: Vec<u64>,
    start: Instant,
    laps: u64,
}

impl Times {
    pub(super) fn new(cycle: Vec<Transition>) -> Self {
        Self { microseconds: vec![0; cycle.len()], cycle, start: Instant::now(), laps: 0 }
    }

    pub(super) fn begin(&mut self) {
        self.start = Instant::now();
    }

    /// Notes that `work` has ended. After laps 1, 2, 4 and so on, all ranks get a new plan.
    pub(super) fn end(
        &mut self,
        work: Transition,
        machine: &Machine,
        team: &mut Team,
    ) -> Result<Option<Scheduler>> {
        let slots = self.cycle.iter().zip(&mut self.microseconds);
        for (_, time) in slots.filter(|(planned, _)| **planned == work) {
            *time = self.start.elapsed().as_micros().try_into().unwrap_or(u64::MAX);
        }
        if self.cycle.last() != Some(&work) {
            return Ok(None);
        }
        self.laps += 1;
        if !self.laps.is_power_of_two() {
            return Ok(None);
        }
        let mut options = PlanOptions::default();
        (options.upload_rate, options.download_rate) = (LINK, LINK);
        // Ranks must make the same moves, so each plans with the longest times of all.
        for of_rank in team.join(&self.microseconds)?.chunks(self.cycle.len()) {
            for (longest, &time) in options.microseconds.iter_mut().zip(of_rank) {
                *longest = time.max(*longest);
            }
        }
        Ok(Scheduler::plan(machine, &self.cycle, &options).ok())
    }
}
