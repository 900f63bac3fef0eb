//! The plain way through a schedule, on which no `maybe` block is entered.

use std::ops::RangeInclusive;

use shardlock_core::{Cursor, Machine, Next, ScheduleError};
use shardlock_job::{Schedule, Section};

use crate::Mark;

/// A position on that way.
pub(crate) struct Walk<'a> {
    schedule: &'a Schedule,
    step: u64,
    last_step: u64,
    cursor: Cursor,
}

impl<'a> Walk<'a> {
    pub(crate) fn new(schedule: &'a Schedule, steps: RangeInclusive<u64>) -> Self {
        let (step, last_step) = steps.into_inner();
        Self { schedule, step, last_step, cursor: Cursor::default() }
    }

    /// The transition to run on `machine` before asking again, or `None` after the last.
    pub(crate) fn next(&mut self, machine: &Machine) -> Result<Option<Mark>, ScheduleError> {
        loop {
            let (step, ops) = (self.step, self.schedule.ops(Section::of_step(self.step)));
            match self.cursor.next(ops, step, machine)? {
                Next::Do { at, transition } => return Ok(Some(Mark { step, at, transition })),
                Next::Choice { .. } => {}
                Next::Done if step >= self.last_step => return Ok(None),
                Next::Done => (self.step, self.cursor) = (step + 1, Cursor::default()),
            }
        }
    }
}
