//! Reads a schedule so that a `repeat` block costs the same whatever its count.
//!
//! A machine has finitely many states, and a round of a loop does the same thing whenever it begins
//! in the same state. So once a round begins in a state that an earlier round began in, the rounds
//! between the two recur until the count runs out, and need not be run again.
//!
//! Take `{ repeat = 40000, do = ["backward actor", "step actor"] }` on a fresh optimizer. Round 1
//! creates the optimizer's state. Round 2 ends as it began, so round 3 closes a cycle of one round,
//! and stands for all 39,998 that are left. With a cycle of three rounds and 11 left, three rounds
//! would each stand for three, and the last two would run as usual.

use std::ops::Range;

use shardlock_core::limits::NESTING_MAX;
use shardlock_core::{Block, Cursor, Machine, Next, Op, ScheduleError, after_block};
use shardlock_job::{Schedule, Section};

use crate::Mark;

/// A schedule whose `repeat` blocks are handed to the caller, who runs their rounds.
pub(crate) struct Program<'a> {
    schedule: &'a Schedule,
    /// The same with `maybe` in place of `repeat`, since a [`Cursor`] stops ahead of such a block
    /// and then passes over it.
    stopping: Schedule,
}

/// A position in one step's list, or in one round of a loop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Position {
    step: u64,
    ops: Range<usize>,
    cursor: Cursor,
}

/// What comes next at a [`Position`].
pub(crate) enum Item {
    /// A transition to run before asking again.
    Do(Mark),
    /// A `maybe` block, which is skipped unless [`Position::enter`] is called.
    Maybe { at: usize },
    /// A loop to run before asking again. Each round begins at `body`.
    Repeat { times: u32, body: Box<Position> },
    /// The end of the step, or of the round.
    Done,
}

impl<'a> Program<'a> {
    pub(crate) fn new(schedule: &'a Schedule) -> Result<Self, ScheduleError> {
        let mut stopping = schedule.clone();
        for ops in [&mut stopping.init, &mut stopping.step] {
            check_nesting(ops)?;
            for op in ops {
                if let Op::Begin(block @ Block::Repeat(_)) = op {
                    *block = Block::Maybe;
                }
            }
        }
        Ok(Self { schedule, stopping })
    }

    /// The start of a step.
    pub(crate) fn start(&self, step: u64) -> Position {
        let length = self.schedule.ops(Section::of_step(step)).len();
        Position { step, ops: 0..length, cursor: Cursor::default() }
    }

    /// Advances `position`. An `offloaded` block looks at `machine` to see what there is to move.
    pub(crate) fn next(
        &self,
        position: &mut Position,
        machine: &Machine,
    ) -> Result<Item, ScheduleError> {
        let step = position.step;
        let section = Section::of_step(step);
        let offset = position.ops.start;
        let ops = self.stopping.ops(section).get(position.ops.clone()).unwrap_or_default();
        let at = match position.cursor.next(ops, step, machine)? {
            Next::Do { at, transition } => {
                return Ok(Item::Do(Mark { step, at: offset + at, transition }));
            }
            Next::Done => return Ok(Item::Done),
            Next::Choice { at } => offset + at,
        };
        let written = self.schedule.ops(section);
        let Some(&Op::Begin(Block::Repeat(times))) = written.get(at) else {
            return Ok(Item::Maybe { at });
        };
        let end = after_block(written, at)? - 1;
        let body = Position { step, ops: at + 1..end, cursor: Cursor::default() };
        Ok(Item::Repeat { times, body: Box::new(body) })
    }
}

impl Position {
    pub(crate) fn step(&self) -> u64 {
        self.step
    }

    /// How many ops the step or the round has.
    pub(crate) fn length(&self) -> usize {
        self.ops.len()
    }

    /// Runs the block of the last [`Item::Maybe`].
    pub(crate) fn enter(&mut self) {
        self.cursor.enter();
    }
}

/// Each round has a cursor of its own, which cannot see how deep it is. This also bounds recursion.
fn check_nesting(ops: &[Op]) -> Result<(), ScheduleError> {
    let mut open = Vec::new();
    for (at, op) in ops.iter().enumerate() {
        match op {
            Op::Do(_) => {}
            Op::Begin(_) if open.len() == NESTING_MAX => return Err(ScheduleError::TooDeep { at }),
            Op::Begin(_) => open.push(at),
            Op::End => {
                open.pop().ok_or(ScheduleError::Unbalanced { at })?;
            }
        }
    }
    open.pop().map_or(Ok(()), |at| Err(ScheduleError::Unbalanced { at }))
}

/// Counts off the rounds of one loop. `S` is whatever decides what a round does.
pub(crate) struct Rounds<S> {
    left: u32,
    /// How each round began, until one began as an earlier one had.
    starts: Vec<S>,
    cycle: Option<RoundCycle>,
}

struct RoundCycle {
    /// How many of its rounds have yet to be handed out.
    rounds_left: u32,
    /// How many more times it would run in full.
    times: u32,
}

/// One round of a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Round {
    /// It must be run, to reach the state that follows.
    Single,
    /// It is one round of a cycle, and stands for this many. The whole cycle changes no state, so
    /// only a caller that adds something up has to run it.
    Recurring { times: u32 },
}

impl<S: PartialEq> Rounds<S> {
    pub(crate) fn new(times: u32) -> Self {
        Self { left: times, starts: Vec::new(), cycle: None }
    }

    /// The next round, which begins in the state that `start` gives.
    pub(crate) fn next(&mut self, start: impl FnOnce() -> S) -> Option<Round> {
        if self.left == 0 {
            return None;
        }
        if self.cycle.is_none() {
            self.look_for_cycle(start());
        }
        match &mut self.cycle {
            Some(cycle) if cycle.rounds_left > 0 && cycle.times > 0 => {
                cycle.rounds_left -= 1;
                self.left -= cycle.times;
                Some(Round::Recurring { times: cycle.times })
            }
            _ => {
                self.left -= 1;
                Some(Round::Single)
            }
        }
    }

    fn look_for_cycle(&mut self, start: S) {
        let mut earlier = (1..=u32::MAX).zip(self.starts.iter().rev());
        match earlier.find(|(_, known)| **known == start) {
            Some((length, _)) => {
                self.cycle = Some(RoundCycle { rounds_left: length, times: self.left / length });
            }
            None => self.starts.push(start),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// States 0 and 1 come once, and then 2, 3 and 4 in a cycle.
    fn after(state: usize) -> usize {
        if state == 4 { 2 } else { state + 1 }
    }

    #[test]
    fn folded_rounds_add_up_to_the_rounds_written_out() {
        for times in 0..40 {
            let mut expected = ([0; 5], 0);
            for _ in 0..times {
                expected.0[expected.1] += 1;
                expected.1 = after(expected.1);
            }

            let mut visits = [0; 5];
            let mut state = 0;
            let mut run = 0;
            let mut rounds = Rounds::new(times);
            while let Some(round) = rounds.next(|| state) {
                visits[state] += match round {
                    Round::Single => 1,
                    Round::Recurring { times } => times,
                };
                state = after(state);
                run += 1;
            }
            assert_eq!((visits, state), expected, "{times} rounds");
            assert!(run <= 10, "{run} of {times} rounds were run");
        }
    }
}
