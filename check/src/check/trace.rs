//! One plain run of a schedule, with no limit on memory and every `maybe` block skipped.

use std::ops::{ControlFlow, RangeInclusive};

use shardlock_core::{Block, Bytes, Effects, Machine, Op, Phase, Traffic};
use shardlock_job::{End, Job, Schedule};

use super::usage::{Peak, Phases, Running};
use super::{CheckError, Mark};
use crate::walk::walk;

/// Optimizer state appears in step 1, and its host copy in step 2.
const FIRST_STEADY_STEP: u64 = 3;
/// Among this many steps in a row, most schedules have one that no `every` block is due in.
const STEADY_STEPS: u64 = 5;
pub(crate) const MOMENTS_MAX: usize = 1_000;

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
    /// What crosses the host link each time that it runs.
    pub traffic: Traffic,
    /// How many runs it stands for. The rounds of a `repeat` block that are alike are listed once.
    pub times: u64,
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
    let mut machine = job.machine(end).unbounded();
    let _ = run(job, &mut machine, schedule, 0..=steps, |before, effects, mark, phase, times| {
        let recall =
            |tick: shardlock_core::Tick| moments.get(tick.0 as usize).map(|moment| moment.mark);
        let moment = Running { before, effects, mark, recall: &recall }.moment(phase);
        moments.push(Moment { times, ..moment });
        if moments.len() < MOMENTS_MAX { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    Ok(moments)
}

/// The traffic of the lightest step once steps repeat, or of the last one that a broken job reaches.
pub(crate) fn steady_traffic(
    job: &Job,
    schedule: &Schedule,
) -> Result<Vec<(Phase, Traffic)>, CheckError> {
    let is_periodic = schedule.step.iter().any(|op| matches!(op, Op::Begin(Block::Every(_))));
    let (mut machine, mut steps) = (job.machine(End::Low).unbounded(), Vec::new());
    for step in 0..FIRST_STEADY_STEP + STEADY_STEPS {
        let (before, mut traffic) = (machine.state().clone(), Vec::new());
        let flow = run(job, &mut machine, schedule, step..=step, |_, effects, _, phase, times| {
            let Traffic { up, down } = effects.traffic();
            add_traffic(&mut traffic, phase, Traffic { up: up * times, down: down * times });
            ControlFlow::Continue(())
        })?;
        if flow.is_break() {
            break;
        }
        steps.push(traffic);
        // Every later step would be the same as this one.
        if step >= FIRST_STEADY_STEP && !is_periodic && *machine.state() == before {
            break;
        }
    }
    let first = steps.len().saturating_sub(1).clamp(1, FIRST_STEADY_STEP as usize);
    Ok(steps.into_iter().skip(first).min_by_key(|step| total_traffic(step)).unwrap_or_default())
}

pub(crate) fn total_traffic(step: &[(Phase, Traffic)]) -> Bytes {
    step.iter().map(|(_, traffic)| traffic.total()).sum()
}

pub(crate) fn add_traffic(step: &mut Vec<(Phase, Traffic)>, phase: Phase, more: Traffic) {
    match step.iter_mut().find(|(known, _)| *known == phase) {
        Some((_, traffic)) => *traffic += more,
        None => step.push((phase, more)),
    }
}

/// Calls `visit` before each transition of `steps`, and breaks off where it or the machine does.
fn run(
    job: &Job,
    machine: &mut Machine,
    schedule: &Schedule,
    steps: RangeInclusive<u64>,
    mut visit: impl FnMut(&Machine, &Effects, Mark, Phase, u64) -> ControlFlow<()>,
) -> Result<ControlFlow<()>, CheckError> {
    let phases = Phases::of(schedule, machine.spec());
    let flow = walk(schedule, steps, machine, |machine, mark, times| {
        let effects = match machine.check(mark.transition) {
            Ok(effects) => effects,
            Err(violation) if job.tolerated.contains(&violation.rule) => {
                return ControlFlow::Continue(());
            }
            Err(_) => return ControlFlow::Break(()),
        };
        visit(machine, &effects, mark, phases.at(mark), times)?;
        match machine.apply(mark.transition) {
            Ok(_) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        }
    });
    Ok(flow?)
}
