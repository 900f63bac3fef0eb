//! Cuts a failing schedule down until nothing more can go.

use shardlock_core::{Facts, Op, after_block};
use shardlock_job::{End, Job, Schedule, Section};

use crate::{Finding, Severity, check};

/// `job` with as little of `schedule` as still has the same first finding, and that finding. The
/// same means the same rule, part and transition; the figures may differ.
pub(super) fn shrink(job: &Job, mut schedule: Schedule) -> Option<(Job, Finding)> {
    let mut smallest = first_error(job, &schedule)?;
    let without_figures = |&Finding { mut violation, mark, .. }: &Finding| {
        violation.facts = Facts::None;
        (violation, mark.transition)
    };
    let wanted = without_figures(&smallest.1);
    let same = |cut: &Schedule| {
        first_error(job, cut).filter(|(_, finding)| without_figures(finding) == wanted)
    };
    loop {
        let before = schedule.clone();
        for section in [Section::Step, Section::Init] {
            for at in (0..schedule.ops(section).len()).rev() {
                let mut smaller = cuts(&schedule, section, at).into_iter();
                if let Some(found) = smaller.find_map(|cut| Some((same(&cut)?, cut))) {
                    (smallest, schedule) = found;
                }
            }
        }
        if schedule == before {
            return Some(smallest);
        }
    }
}

/// `job` with `schedule`, and its first error. The job is resolved again, because whether it makes
/// its own batches depends on the schedule.
fn first_error(job: &Job, schedule: &Schedule) -> Option<(Job, Finding)> {
    let mut table = schedule.table(job.spec(End::Low), &job.names);
    table.tolerate.clone_from(&job.file.schedule.tolerate);
    let job = job.with(|file| file.schedule = table).ok()?;
    let first = check(&job, job.schedule.as_ref()?).ok()?.findings.into_iter().next()?;
    (first.severity == Severity::Error).then_some((job, first))
}

/// `schedule` without the item at `at`, and for a block also with its body alone.
fn cuts(schedule: &Schedule, section: Section, at: usize) -> Vec<Schedule> {
    let ops = schedule.ops(section);
    let replaced = |end: usize, body: &[Op]| {
        let mut cut = schedule.clone();
        cut.ops_mut(section).splice(at..end, body.iter().copied());
        cut
    };
    match (ops.get(at), after_block(ops, at)) {
        (Some(Op::Do(_)), _) => vec![replaced(at + 1, &[])],
        (Some(Op::Begin(_)), Ok(end)) => {
            vec![replaced(end, &[]), replaced(end, &ops[at + 1..end - 1])]
        }
        _ => Vec::new(),
    }
}
