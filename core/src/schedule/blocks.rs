//! Schedules: transitions in nested blocks, kept flat so that they need no allocator.

use heapless::Vec;

use crate::limits::NESTING_MAX;
use crate::{Machine, PartId, PartSet, Placement, Transition};

/// One item of a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Runs a transition.
    Do(Transition),
    /// Opens a block, which lasts until the matching [`End`](Self::End).
    Begin(Block),
    /// Closes the innermost block.
    End,
}

/// How the items in a block run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Block {
    /// Once or not at all, as the caller decides.
    Maybe,
    /// This many times.
    Repeat(u32),
    /// In the steps whose number is a multiple of this.
    Every(u32),
    /// Once, with these parts off the GPU. Afterwards each is put back where it was found.
    Offloaded(PartSet),
}

/// What a [`Cursor`] found next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// A transition to run before asking again.
    Do {
        /// The position of the op that it comes from. A scope's moves come from its `Begin`.
        at: usize,
        /// The transition.
        transition: Transition,
    },
    /// A `Maybe` block. Call [`Cursor::enter`] to run it; otherwise it is skipped.
    Choice {
        /// The position of its `Begin`.
        at: usize,
    },
    /// The end of the schedule.
    Done,
}

/// Why a list of ops is not a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The messages say it.
pub enum ScheduleError {
    #[error("blocks nest more than {NESTING_MAX} deep at item {at}")]
    TooDeep { at: usize },
    #[error("a block's begin and end do not match at item {at}")]
    Unbalanced { at: usize },
}

/// A position in one pass over a schedule.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Cursor {
    at: usize,
    /// The `Maybe` that was just offered.
    offered: Option<usize>,
    frames: Vec<Frame, NESTING_MAX>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Frame {
    begin: usize,
    repeats_left: u32,
    /// What a scope has yet to move off the GPU on entry.
    leaving: PartSet,
    found_on_card: PartSet,
    found_on_host: PartSet,
}

impl Cursor {
    /// Advances through `ops` in the step numbered `step`. Scopes look at `machine` to see what
    /// there is to move.
    ///
    /// # Errors
    /// When the blocks do not match, or nest too deep.
    pub fn next(
        &mut self,
        ops: &[Op],
        step: u64,
        machine: &Machine,
    ) -> Result<Next, ScheduleError> {
        if let Some(begin) = self.offered.take() {
            self.at = after_block(ops, begin)?;
        }
        // The frames past this many have begun their current round in this call.
        let mut older = self.frames.len();
        loop {
            if let Some(next) = self.scope_move(ops, machine) {
                return Ok(next);
            }
            let at = self.at;
            let Some(&op) = ops.get(at) else {
                let open = self.frames.last().map(|frame| frame.begin);
                return open.map_or(Ok(Next::Done), |at| Err(ScheduleError::Unbalanced { at }));
            };
            self.at += 1;
            match op {
                Op::Do(transition) => return Ok(Next::Do { at, transition }),
                Op::Begin(Block::Maybe) if self.frames.is_full() => {
                    return Err(ScheduleError::TooDeep { at });
                }
                Op::Begin(Block::Maybe) => {
                    self.offered = Some(at);
                    return Ok(Next::Choice { at });
                }
                Op::Begin(Block::Repeat(0)) => self.at = after_block(ops, at)?,
                Op::Begin(Block::Every(period)) if !step.is_multiple_of(period.into()) => {
                    self.at = after_block(ops, at)?;
                }
                Op::Begin(block) => {
                    let frame = Frame::open(at, block, machine);
                    self.frames.push(frame).map_err(|_| ScheduleError::TooDeep { at })?;
                }
                Op::End => self.close(at, &mut older)?,
            }
        }
    }

    /// Runs the block of the last [`Next::Choice`].
    pub fn enter(&mut self) {
        // `next` offers a choice only when there is room for its frame.
        self.offered.take().and_then(|begin| self.frames.push(Frame::plain(begin)).ok());
    }

    /// A round that gave nothing to do ends its loop, since the other rounds would give no more.
    fn close(&mut self, at: usize, older: &mut usize) -> Result<(), ScheduleError> {
        let was_idle = self.frames.len() > *older;
        *older = self.frames.len().saturating_sub(1).min(*older);
        let frame = self.frames.last_mut().ok_or(ScheduleError::Unbalanced { at })?;
        if frame.repeats_left > 0 && !was_idle {
            frame.repeats_left -= 1;
            self.at = frame.begin + 1;
        } else {
            self.frames.pop();
        }
        Ok(())
    }

    /// The next move with which the innermost scope is entered or left.
    fn scope_move(&mut self, ops: &[Op], machine: &Machine) -> Option<Next> {
        let frame = self.frames.last_mut()?;
        let spec = machine.spec();
        let at = frame.begin;
        let take = |set: &mut PartSet, on_gpu: bool| {
            let id = set.iter().find(|&id| machine.part(id).is_on_card() == on_gpu)?;
            set.remove(id);
            Some(spec.target(id))
        };
        let holds_gpu = |&id: &PartId| machine.part(id).is_on_card() || machine.part(id).is_split();
        let transition = match frame.leaving.iter().find(holds_gpu) {
            Some(id) => {
                frame.leaving.remove(id);
                Transition::offload(spec.target(id))
            }
            None if ops.get(self.at) != Some(&Op::End) => return None,
            None => match take(&mut frame.found_on_host, true) {
                Some(target) => Transition::offload(target),
                None => Transition::onload(take(&mut frame.found_on_card, false)?),
            },
        };
        Some(Next::Do { at, transition })
    }
}

impl Frame {
    fn plain(begin: usize) -> Self {
        Self { begin, ..Self::default() }
    }

    fn open(begin: usize, block: Block, machine: &Machine) -> Self {
        match block {
            Block::Repeat(times) => {
                Self { repeats_left: times.saturating_sub(1), ..Self::plain(begin) }
            }
            Block::Offloaded(parts) => {
                let on_gpu = parts.iter().filter(|&id| machine.part(id).is_on_card()).collect();
                let on_host = parts
                    .iter()
                    .filter(|&id| matches!(machine.part(id).placement(), Placement::Cpu(_)));
                Self {
                    leaving: on_gpu
                        | parts.iter().filter(|&id| machine.part(id).is_split()).collect(),
                    found_on_card: on_gpu,
                    found_on_host: on_host.collect(),
                    ..Self::plain(begin)
                }
            }
            Block::Maybe | Block::Every(_) => Self::plain(begin),
        }
    }
}

/// The position after the `End` of the block that opens at `begin`.
///
/// # Errors
/// When it has none.
#[doc(hidden)]
pub fn after_block(ops: &[Op], begin: usize) -> Result<usize, ScheduleError> {
    let mut depth = 0_usize;
    for (at, op) in ops.iter().enumerate().skip(begin) {
        match op {
            Op::Begin(_) => depth += 1,
            Op::End if depth <= 1 => return Ok(at + 1),
            Op::End => depth -= 1,
            Op::Do(_) => {}
        }
    }
    Err(ScheduleError::Unbalanced { at: begin })
}
