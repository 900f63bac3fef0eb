//! The plain way through a schedule, on which no `maybe` block is entered.

use std::ops::{ControlFlow, RangeInclusive};

use shardlock_core::{Machine, ScheduleError, State};
use shardlock_job::Schedule;

use crate::Mark;
use crate::loops::{Item, Position, Program, Round, Rounds};

/// A walk breaks off after this many transitions and rounds, as the search for states does.
const ITEMS_MAX: usize = 1_000_000;

/// Calls `run` for each transition of `steps`, until it breaks off.
///
/// `run` carries the transition out on the machines, one for each group of ranks. Its last argument
/// is how many times the transition really runs, which is above 1 in a round that stands for others.
pub(crate) fn walk(
    schedule: &Schedule,
    steps: RangeInclusive<u64>,
    machines: &mut [Machine],
    mut run: impl FnMut(&mut [Machine], Mark, u64) -> ControlFlow<()>,
) -> Result<ControlFlow<()>, ScheduleError> {
    let program = Program::new(schedule)?;
    let mut walk = Walk { program: &program, machines, run: &mut run, items: 0 };
    for step in steps {
        if walk.finish(program.start(step), 1)?.is_break() {
            return Ok(ControlFlow::Break(()));
        }
    }
    Ok(ControlFlow::Continue(()))
}

type Run<'a> = dyn FnMut(&mut [Machine], Mark, u64) -> ControlFlow<()> + 'a;

struct Walk<'a> {
    program: &'a Program<'a>,
    machines: &'a mut [Machine],
    run: &'a mut Run<'a>,
    items: usize,
}

impl Walk<'_> {
    /// Runs the rest of a step or a round, which stands for `weight` of its kind.
    fn finish(
        &mut self,
        mut position: Position,
        weight: u64,
    ) -> Result<ControlFlow<()>, ScheduleError> {
        // Parts are in the same places on every machine, so any of them can steer.
        while let Some(steering) = self.machines.first().filter(|_| self.items < ITEMS_MAX) {
            self.items += 1;
            let flow = match self.program.next(&mut position, steering)? {
                Item::Do(mark) => (self.run)(self.machines, mark, weight),
                Item::Maybe { .. } => ControlFlow::Continue(()),
                Item::Repeat { times, body } => self.repeat(times, &body, weight)?,
                Item::Done => return Ok(ControlFlow::Continue(())),
            };
            if flow.is_break() {
                break;
            }
        }
        Ok(ControlFlow::Break(()))
    }

    fn states(&self) -> Vec<State> {
        self.machines.iter().map(|machine| machine.state().clone()).collect()
    }

    fn repeat(
        &mut self,
        times: u32,
        body: &Position,
        weight: u64,
    ) -> Result<ControlFlow<()>, ScheduleError> {
        let mut rounds = Rounds::new(times);
        while let Some(round) = rounds.next(|| self.states()) {
            let weight = match round {
                Round::Single => weight,
                Round::Recurring { times } => weight.saturating_mul(times.into()),
            };
            if self.finish(body.clone(), weight)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}
