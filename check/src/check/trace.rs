//! One plain run of a schedule, with no limit on memory and every `maybe` block skipped.

use std::ops::{ControlFlow, RangeInclusive};

use shardlock_core::{Block, Bytes, Effects, Machine, Op, Phase, Tick, Traffic};
use shardlock_job::{End, GroupKind, Job, RankGroup, Schedule};

use super::usage::{Peak, Phases, Running};
use super::{CheckError, Mark, groups, seconds};
use crate::walk::walk;

/// Optimizer state appears in step 1, and its host copy in step 2.
pub(super) const FIRST_STEADY_STEP: u64 = 3;
/// Among this many steps in a row, most schedules have one that no `every` block is due in.
pub(super) const STEADY_STEPS: u64 = 5;
pub(crate) const MOMENTS_MAX: usize = 1_000;

/// What one rank's host link carries in each phase of one step.
pub(crate) type StepTraffic = Vec<(Phase, Traffic)>;

/// One transition of a [`timeline`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Moment {
    /// The transition, and when it runs.
    pub mark: Mark,
    /// The phase that it counts towards.
    pub phase: Phase,
    /// The peak of the fullest GPU of each pool.
    pub gpus: Vec<Peak>,
    /// The peak of the fullest node.
    pub host: Peak,
    /// What crosses the busiest rank's host link each time that it runs.
    pub traffic: Traffic,
    /// How many runs it stands for. The rounds of a `repeat` block that are alike are listed once.
    pub times: u64,
}

/// Memory during each transition of init and the first `steps` steps, up to a thousand of them
/// or the first that breaks a rule other than a budget. No `maybe` block is entered.
pub fn timeline(
    job: &Job,
    end: End,
    schedule: &Schedule,
    steps: u64,
) -> Result<Vec<Moment>, CheckError> {
    let phases = Phases::of(schedule, job.spec(end));
    let mut machines: Vec<_> = job.groups().iter().map(|it| it.machine(end).unbounded()).collect();
    let mut moments: Vec<Moment> = Vec::new();
    let _ = run(job, &mut machines, schedule, 0..=steps, |machines, effects, mark, times| {
        let recall = |tick: Tick| moments.get(tick.0 as usize).map(|moment| moment.mark);
        let phase = phases.at(mark);
        let mut moment = Moment { times, ..Moment::empty(mark, phase) };
        for ((group, before), effects) in job.groups().iter().zip(machines).zip(effects) {
            let running =
                Running { before, effects, mark, sizing: Some((job, end)), recall: &recall };
            moment.raise(running.moment(phase), job, group);
        }
        moments.push(moment);
        if moments.len() < MOMENTS_MAX { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    Ok(moments)
}

impl Moment {
    pub(super) fn empty(mark: Mark, phase: Phase) -> Self {
        let traffic = Traffic::default();
        Self { mark, phase, gpus: Vec::new(), host: Peak::default(), traffic, times: 1 }
    }

    /// Takes over whichever figures are higher in `group`, of which `other` is the same moment.
    fn raise(&mut self, other: Self, job: &Job, group: &RankGroup) {
        self.host.raise(other.host, groups::label(job, group, true));
        if group.kind() != GroupKind::Class {
            return;
        }
        self.gpus.resize_with(other.gpus.len(), Peak::default);
        for (own, other) in self.gpus.iter_mut().zip(other.gpus) {
            own.raise(other, groups::label(job, group, false));
        }
        if other.traffic.total() > self.traffic.total() {
            self.traffic = other.traffic;
        }
    }
}

/// An ordinary step's traffic on the class of rank that it takes longest on.
pub(super) fn steady_traffic(job: &Job, schedule: &Schedule) -> Result<StepTraffic, CheckError> {
    let mut of_classes = Vec::new();
    for class in groups::classes(job) {
        of_classes.push(steady_traffic_on(job, class.machine(End::Low), schedule)?);
    }
    let time = |step: &StepTraffic| seconds(job, sum_traffic(step));
    Ok(of_classes.into_iter().max_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or_default())
}

/// The traffic of the lightest step once steps repeat, or of the last one that a broken job reaches.
fn steady_traffic_on(
    job: &Job,
    start: &Machine,
    schedule: &Schedule,
) -> Result<StepTraffic, CheckError> {
    let is_periodic = schedule.step.iter().any(|op| matches!(op, Op::Begin(Block::Every(_))));
    let phases = Phases::of(schedule, start.spec());
    let mut machines = [start.unbounded()];
    let mut steps = Vec::new();
    for step in 0..FIRST_STEADY_STEP + STEADY_STEPS {
        let before = machines[0].state().clone();
        let mut traffic = Vec::new();
        let flow = run(job, &mut machines, schedule, step..=step, |_, effects, mark, times| {
            for Traffic { up, down } in effects.iter().map(Effects::traffic) {
                let all_runs = Traffic { up: up * times, down: down * times };
                add_traffic(&mut traffic, phases.at(mark), all_runs);
            }
            ControlFlow::Continue(())
        })?;
        if flow.is_break() {
            break;
        }
        steps.push(traffic);
        // Every later step would be the same as this one.
        if step >= FIRST_STEADY_STEP && !is_periodic && *machines[0].state() == before {
            break;
        }
    }
    let first = steps.len().saturating_sub(1).clamp(1, FIRST_STEADY_STEP as usize);
    Ok(steps.into_iter().skip(first).min_by_key(|step| total_traffic(step)).unwrap_or_default())
}

pub(super) fn sum_traffic(step: &[(Phase, Traffic)]) -> Traffic {
    let mut sum = Traffic::default();
    for &(_, traffic) in step {
        sum += traffic;
    }
    sum
}

pub(crate) fn total_traffic(step: &[(Phase, Traffic)]) -> Bytes {
    sum_traffic(step).total()
}

pub(crate) fn add_traffic(step: &mut StepTraffic, phase: Phase, more: Traffic) {
    match step.iter_mut().find(|(known, _)| *known == phase) {
        Some((_, traffic)) => *traffic += more,
        None => step.push((phase, more)),
    }
}

/// Calls `visit` ahead of each transition of `steps`, with its effects on each machine and the
/// number of runs that it stands for. Breaks off where `visit` does, or a machine refuses.
pub(super) fn run(
    job: &Job,
    machines: &mut [Machine],
    schedule: &Schedule,
    steps: RangeInclusive<u64>,
    mut visit: impl FnMut(&[Machine], &[Effects], Mark, u64) -> ControlFlow<()>,
) -> Result<ControlFlow<()>, CheckError> {
    let flow = walk(schedule, steps, machines, |machines, mark, times| {
        let checked = machines.iter().map(|machine| machine.check(mark.transition));
        match checked.collect::<Result<Vec<_>, _>>() {
            Ok(effects) => visit(machines, &effects, mark, times)?,
            Err(violation) if job.tolerated.contains(&violation.rule) => {
                return ControlFlow::Continue(());
            }
            Err(_) => return ControlFlow::Break(()),
        }
        for machine in machines {
            if machine.apply(mark.transition).is_err() {
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    });
    Ok(flow?)
}
