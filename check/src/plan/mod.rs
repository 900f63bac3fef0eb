//! Writes a job's schedule: the core's scheduler, applied to work that has blocks in it.

mod adjust;
mod lower;
mod work;

use shardlock_core::{Bytes, Machine, NoPlan, Phase, PlanOptions, Scheduler, Transition};
use shardlock_job::{End, Job, Schedule};

pub use adjust::{Adjustment, adjustments};
use work::{Cycle, Treatment, Work};

use crate::arithmetic::bisect;
use crate::repair::fix_with;
use crate::{CheckError, Report, Verdict, check, seconds};

/// A schedule that the scheduler wrote, and what its check found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The schedule. When nothing fits, it is the one that comes closest.
    pub schedule: Schedule,
    /// Its check.
    pub report: Report,
    /// Whether the search was complete, so that no cheaper plan exists for this order of work.
    pub is_exact: bool,
    /// When nothing fits a card, the work that is furthest from it.
    #[doc(hidden)]
    pub shortfall: Option<Shortfall>,
}

/// Work that does not fit a card even with everything else offloaded.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Shortfall {
    /// The work.
    pub work: Transition,
    /// Its phase.
    pub phase: Phase,
    /// What it needs.
    pub needed: Bytes,
    /// What a card has.
    pub capacity: Bytes,
}

/// Why a job could not be planned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum PlanError {
    #[error("cannot plan this step: {0}; put repeated work in a `repeat` block")]
    Limit(NoPlan),
    #[error(transparent)]
    Check(#[from] CheckError),
}

/// The cheapest schedule for the job's work that fits the high end, or else the low end.
///
/// The work is that of the job's own schedule, or its `work`, or else a PPO step over its models.
/// The job's own schedule is kept where it is better than any that the scheduler writes.
pub fn plan(job: &Job) -> Result<Plan, PlanError> {
    let planned = mended(job, search(job, &Work::of(job))?);
    let own = job.schedule.iter().filter_map(|schedule| inexact(job, schedule.clone()));
    let mut own = own.filter(|own| own.report.verdict != Verdict::Fails);
    Ok(own.find(|own| price(job, own) < price(job, &planned)).unwrap_or(planned))
}

fn search(job: &Job, work: &Work) -> Result<Plan, PlanError> {
    let ends = if job.spec(End::Low) == job.spec(End::High) {
        &[End::Low][..]
    } else {
        &[End::High, End::Low]
    };
    // Moves in blocks that an ordinary step skips have no price, so the shorter schedule wins a tie.
    let rank = |plan: &Plan| (price(job, plan), plan.schedule.step.len());
    let mut best: Option<Plan> = None;
    for &end in ends {
        for cycle in work.cycles() {
            let machine = job.machine(end);
            let Ok(scheduler) = Scheduler::plan(machine, &cycle.slots, &options(job, &cycle))
            else {
                continue;
            };
            let plan = write(job, machine, work, &cycle, &scheduler)?;
            if best.as_ref().is_none_or(|best| rank(&plan) < rank(best)) {
                best = Some(plan);
            }
        }
        if best.as_ref().is_some_and(|best| best.report.verdict == Verdict::Ok) {
            break;
        }
    }
    match best {
        Some(best) if best.report.verdict != Verdict::Fails => Ok(best),
        // A layout can seem to fit only because it leaves out the work that does not.
        Some(best) => {
            Ok(closest(job, work).ok().filter(|it| it.shortfall.is_some()).unwrap_or(best))
        }
        None => closest(job, work),
    }
}

/// The scheduler takes every lap for the same, but a block that is skipped can leave gradients or a
/// cache behind. A few more moves mend that. The work itself is the user's, and is never changed.
fn mended(job: &Job, plan: Plan) -> Plan {
    if plan.report.verdict != Verdict::Fails || plan.shortfall.is_some() {
        return plan;
    }
    let is_move = |it: &Transition| it.phase(job.spec(End::Low)).is_none();
    let fixes = [End::High, End::Low].into_iter();
    let mut fixes = fixes.filter_map(|end| fix_with(job, end, &plan.schedule, is_move));
    fixes.next().and_then(|fix| inexact(job, fix.schedule)).unwrap_or(plan)
}

fn inexact(job: &Job, schedule: Schedule) -> Option<Plan> {
    let report = check(job, &schedule).ok()?;
    Some(Plan { schedule, report, is_exact: false, shortfall: None })
}

/// The same work with everything offloaded after every use, to compare a plan with.
pub fn eager(job: &Job) -> Result<Plan, PlanError> {
    let work = Work::of(job);
    let (cycle, machine) = (work.finest_cycle(), job.machine(End::Low));
    let scheduler = Scheduler::eager(machine, &cycle.slots, &options(job, &cycle));
    write(job, machine, &work, &cycle, &scheduler.map_err(PlanError::Limit)?)
}

/// With no plan that fits, the one whose check shows best what is short.
fn closest(job: &Job, work: &Work) -> Result<Plan, PlanError> {
    let (cycle, machine) = (work.finest_cycle(), job.machine(End::Low));
    match Scheduler::plan(machine, &cycle.slots, &options(job, &cycle)) {
        Err(NoPlan::Card { slot, needed, capacity, .. }) => {
            let shortfall = cycle.slots.get(slot).and_then(|&work| {
                Some(Shortfall { work, phase: work.phase(machine.spec())?, needed, capacity })
            });
            Ok(Plan { shortfall, ..eager(job)? })
        }
        Err(NoPlan::Host) => match least_host(job, &cycle) {
            Some((machine, scheduler)) => write(job, &machine, work, &cycle, &scheduler),
            None => eager(job),
        },
        Err(error) => Err(PlanError::Limit(error)),
        Ok(scheduler) => write(job, machine, work, &cycle, &scheduler),
    }
}

/// The plan for the smallest host that has one, to within a percent.
fn least_host(job: &Job, cycle: &Cycle) -> Option<(Machine, Scheduler)> {
    let with_host = |bytes| {
        let mut spec = job.spec(End::Low).clone();
        spec.host_capacity = Some(Bytes(bytes));
        let machine = Machine::new(spec).ok()?;
        let scheduler = Scheduler::plan(&machine, &cycle.slots, &options(job, cycle)).ok()?;
        Some((machine, scheduler))
    };
    let mut sizes =
        std::iter::successors(Some(job.spec(End::Low).host_capacity?.0.max(1)), |bytes| {
            bytes.checked_mul(2)
        });
    let enough = sizes.find(|&bytes| with_host(bytes).is_some())?;
    let percents = bisect(100, 49, |percent| with_host(enough / 100 * percent).is_some());
    with_host(enough / 100 * percents).or_else(|| with_host(enough))
}

fn write(
    job: &Job,
    machine: &Machine,
    work: &Work,
    cycle: &Cycle,
    scheduler: &Scheduler,
) -> Result<Plan, PlanError> {
    let schedule = lower::schedule(machine, &work.init, cycle, scheduler);
    let report = check(job, &schedule)?;
    // Only a cycle that is written out in full leaves the search every choice.
    let is_exact =
        scheduler.is_exact() && cycle.loops != Treatment::Outside && !cycle.always_saves();
    Ok(Plan { schedule, report, is_exact, shortfall: None })
}

fn options(job: &Job, cycle: &Cycle) -> PlanOptions {
    let mut options = PlanOptions::default();
    (options.upload_rate, options.download_rate) = (job.upload_rate, job.download_rate);
    options.unbroken = cycle.unbroken;
    options
}

fn price(job: &Job, plan: &Plan) -> (Verdict, f64) {
    (plan.report.verdict, seconds(job, plan.report.traffic_per_step()))
}
