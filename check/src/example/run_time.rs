//! Runs an example on two ranks, for the rules that only a running job can break.

use std::ops::ControlFlow;

use shardlock_core::{Machine, Observed, PoolId, Transition, Violation, Vote};
use shardlock_job::{End, Job, JobError, Schedule};

use crate::Mark;
use crate::walk::walk;

/// Init and two steps: the second is the first with optimizer state.
const LAST_STEP: u64 = 2;

/// What goes wrong while a job runs, which no schedule can say. Each holds a transition's text.
#[derive(Clone, Copy, Debug)]
pub(super) enum RunTimeFault<'a> {
    /// Rank 1 leaves the transition out.
    Skip(&'a str),
    /// The transition frees none of the GPU memory that it should.
    Leak(&'a str),
}

impl<'a> RunTimeFault<'a> {
    /// The fault on a line of an example, if it has one.
    pub(super) fn on(line: &'a str) -> Option<Self> {
        match line.split_once(' ')? {
            ("!skip", transition) => Some(Self::Skip(transition)),
            ("!leak", transition) => Some(Self::Leak(transition)),
            _ => None,
        }
    }

    /// For the reader of the failing job file.
    pub(super) fn comment(self) -> String {
        match self {
            Self::Skip(transition) => format!("# At run time, rank 1 skips `{transition}`."),
            Self::Leak(transition) => format!("# At run time, `{transition}` frees nothing."),
        }
    }

    /// Runs a job that has passed its check, with this fault.
    pub(super) fn first_violation(
        self,
        job: &Job,
        schedule: &Schedule,
    ) -> Result<Option<(Mark, Violation)>, JobError> {
        let parse = |text| job.names.parse(text).map_err(|error| JobError::new(error.to_string()));
        let (skipped, leaking) = match self {
            Self::Skip(text) => (Some(parse(text)?), None),
            Self::Leak(text) => (None, Some(parse(text)?)),
        };
        let start = job.machine(End::Low);
        let first_rank = transitions(start, schedule)?;
        let second_rank = (first_rank.iter())
            .map(|mark| mark.transition)
            .filter(|&transition| Some(transition) != skipped);
        let mut first = start.clone();
        let mut second = start.clone();
        for (&mark, other) in first_rank.iter().zip(second_rank) {
            let own = mark.transition;
            let outcome = Vote::tally([first.vote(own), second.vote(other)])
                .and_then(|()| carry_out(&mut first, own, Some(own) == leaking))
                .and_then(|()| carry_out(&mut second, other, false));
            if let Err(violation) = outcome {
                return Ok(Some((mark, violation)));
            }
        }
        Ok(None)
    }
}

/// What a rank runs if it enters no `maybe` block.
fn transitions(start: &Machine, schedule: &Schedule) -> Result<Vec<Mark>, JobError> {
    let mut marks = Vec::new();
    let walked = walk(schedule, 0..=LAST_STEP, &mut [start.clone()], |machines, mark, _| {
        if machines[0].apply(mark.transition).is_ok() {
            marks.push(mark);
        }
        ControlFlow::Continue(())
    });
    walked.map(|_| marks).map_err(|error| JobError::new(error.to_string()))
}

fn carry_out(machine: &mut Machine, transition: Transition, leaks: bool) -> Result<(), Violation> {
    let pool = PoolId(0);
    let before = machine.gpu_bytes(pool);
    let ticket = machine.begin(transition)?;
    let after = ticket.effects().gpu_peak(pool);
    let observed = if leaks { Observed::Card { pool, before, after } } else { Observed::Nothing };
    machine.commit(ticket, observed)
}
