//! One plain run of a schedule, with no limit on memory and every `maybe` block skipped.

use std::ops::ControlFlow;

use shardlock_core::{Cursor, Effects, Machine, Next, Phase, Traffic};
use shardlock_job::{End, Job, Schedule, Section};

use super::usage::{Peak, Running};
use super::{CheckError, Mark};

/// Optimizer state appears in step 1, and its host copy in step 2.
const FIRST_STEADY_STEP: u64 = 3;
/// Among this many steps in a row, most schedules have one that no `every` block is due in.
const STEADY_STEPS: u64 = 5;
pub(super) const MOMENTS_MAX: usize = 1_000;

/// One transition of a [`timeline`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Moment {
    /// The transition, and when it runs.
    pub mark: Mark,
    /// The phase that it counts towards.
    pub phase: Phase,
    /// The peak of a card of each pool.
    pub cards: Vec<Peak>,
    /// The peak of the fullest node.
    pub host: Peak,
    /// What crosses the host link.
    pub traffic: Traffic,
}

/// Memory during each transition of init and the first `steps` steps, up to a thousand of them
/// or the first that breaks a rule other than a budget.
pub fn timeline(
    job: &Job,
    end: End,
    schedule: &Schedule,
    steps: u64,
) -> Result<Vec<Moment>, CheckError> {
    let mut moments: Vec<Moment> = Vec::new();
    run(job, end, schedule, steps, |before, effects, mark, phase| {
        let recall =
            |tick: shardlock_core::Tick| moments.get(tick.0 as usize).map(|moment| moment.mark);
        let moment = Running { before, effects, mark, recall: &recall }.moment(phase);
        moments.push(moment);
        if moments.len() < MOMENTS_MAX { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    Ok(moments)
}

/// The traffic of the lightest step once steps repeat, or of the last one that a broken job reaches.
pub(super) fn steady_traffic(
    job: &Job,
    schedule: &Schedule,
) -> Result<Vec<(Phase, Traffic)>, CheckError> {
    let mut steps: Vec<Vec<(Phase, Traffic)>> = Vec::new();
    let last = FIRST_STEADY_STEP + STEADY_STEPS - 1;
    let finished = run(job, End::Low, schedule, last, |_, effects, mark, phase| {
        steps.resize_with(mark.step as usize + 1, Vec::new);
        if let Some(step) = steps.last_mut() {
            add_traffic(step, phase, effects.traffic());
        }
        ControlFlow::Continue(())
    })?;
    steps.resize_with(finished as usize, Vec::new);
    let total = |step: &Vec<(Phase, Traffic)>| {
        step.iter().map(|(_, t)| t.total()).sum::<shardlock_core::Bytes>()
    };
    let first = steps.len().saturating_sub(1).clamp(1, FIRST_STEADY_STEP as usize);
    Ok(steps.into_iter().skip(first).min_by_key(total).unwrap_or_default())
}

pub(super) fn add_traffic(step: &mut Vec<(Phase, Traffic)>, phase: Phase, more: Traffic) {
    match step.iter_mut().find(|(known, _)| *known == phase) {
        Some((_, traffic)) => *traffic += more,
        None => step.push((phase, more)),
    }
}

/// Calls `visit` before each transition, and returns how many steps ran to their end, init included.
fn run(
    job: &Job,
    end: End,
    schedule: &Schedule,
    last_step: u64,
    mut visit: impl FnMut(&Machine, &Effects, Mark, Phase) -> ControlFlow<()>,
) -> Result<u64, CheckError> {
    let mut machine = job.machine(end).unbounded();
    for step in 0..=last_step {
        let section = Section::of_step(step);
        let (ops, phases) = (schedule.ops(section), schedule.phases(section, machine.spec()));
        let mut cursor = Cursor::default();
        loop {
            let (at, transition) = match cursor.next(ops, step, &machine)? {
                Next::Do { at, transition } => (at, transition),
                Next::Choice { .. } => continue,
                Next::Done => break,
            };
            let effects = match machine.check(transition) {
                Ok(effects) => effects,
                Err(violation) if job.tolerated.contains(&violation.rule) => continue,
                Err(_) => return Ok(step),
            };
            let phase = phases.get(at).copied().unwrap_or_default();
            let flow = visit(&machine, &effects, Mark { step, at, transition }, phase);
            if flow.is_break() || machine.apply(transition).is_err() {
                return Ok(step);
            }
        }
    }
    Ok(last_step.saturating_add(1))
}
