//! Writes a job's schedule: the core's scheduler, applied to work that has blocks in it.
//!
//! The scheduler plans one flat cycle of work for one machine. A job's step has blocks, and may have
//! several classes of rank. So each way to flatten the step ([`work`]) is planned for each machine
//! that could be the tightest, written out as a schedule ([`lower`]) and checked on all ranks. The
//! best that passes wins. If none does, a few edits may repair the best; otherwise the plan is the
//! one whose check shows what is short.

mod lower;
mod work;

use std::collections::HashSet;

use shardlock_core::{Bytes, Machine, NoPlan, Phase, PlanOptions, Scheduler, Spec, Transition};
use shardlock_job::{End, Job, RankGroup, Schedule};

use work::{Cycle, Saves, Work};

use crate::arithmetic::bisect;
use crate::check::groups;
use crate::repair::fix_with;
use crate::{CheckError, Report, Verdict, check, seconds, waited_seconds};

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
    /// When nothing fits a GPU, the work that is furthest from it.
    pub shortfall: Option<Shortfall>,
}

/// Work that does not fit a GPU even with everything else offloaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shortfall {
    /// The work.
    pub work: Transition,
    /// Its phase.
    pub phase: Phase,
    /// What it needs.
    pub needed: Bytes,
    /// What a GPU has.
    pub capacity: Bytes,
    /// The name of the class of rank that it does not fit, where there are several.
    pub group: Option<String>,
}

impl Shortfall {
    /// How much more memory the work needs.
    pub fn bytes(&self) -> Bytes {
        self.needed - self.capacity
    }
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
    #[error(
        "the scheduler does not plan a job with {0}; write its `schedule.init` and `schedule.step`"
    )]
    NeedsSchedule(&'static str),
}

/// The cheapest schedule for the job's work that fits the high end, or else the low end, on every
/// class of rank and every node.
///
/// The work is that of the job's own schedule, or its `work`, or else a PPO step over its models.
/// The job's own schedule is kept where it is better than any that the scheduler writes. With
/// `generate async` or `swaps_into` it is always kept, and only mended if it fails.
pub fn plan(job: &Job) -> Result<Plan, PlanError> {
    let work = Work::of(job);
    if let Err(error) = schedulable(job, &work) {
        let schedule = job.schedule.clone().ok_or(error)?;
        let report = check(job, &schedule)?;
        return Ok(repaired(job, Plan { schedule, report, is_exact: false, shortfall: None }));
    }
    let planned = repaired(job, search(job, &work)?);
    match job.schedule.clone().and_then(|own| inexact(job, own)) {
        Some(own) if own.passes() && price(job, &own) < price(job, &planned) => Ok(own),
        _ => Ok(planned),
    }
}

/// The same work with everything offloaded after every use, to compare a plan with.
pub fn eager(job: &Job) -> Result<Plan, PlanError> {
    let work = Work::of(job);
    schedulable(job, &work)?;
    let cycle = work.finest_cycle();
    let machine = envelope(job, End::Low);
    let scheduler = Scheduler::eager(&machine, &cycle.slots, &options(job, &cycle));
    write(job, &machine, &work, &cycle, &scheduler.map_err(PlanError::Limit)?)
}

impl Plan {
    fn passes(&self) -> bool {
        self.report.verdict != Verdict::Fails
    }
}

/// The scheduler runs one piece of work at a time, and gives every model memory of its own.
fn schedulable(job: &Job, work: &Work) -> Result<(), PlanError> {
    if work.generates_async() {
        Err(PlanError::NeedsSchedule("`generate async`"))
    } else if job.spec(End::Low).models.iter().any(|model| model.swaps_into.is_some()) {
        Err(PlanError::NeedsSchedule("`swaps_into`"))
    } else {
        Ok(())
    }
}

fn search(job: &Job, work: &Work) -> Result<Plan, PlanError> {
    let ends: &[End] = if groups::has_two_ends(job) { &[End::High, End::Low] } else { &[End::Low] };
    // Moves in blocks that an ordinary step skips have no price, so the shorter schedule wins a tie.
    let cost = |plan: &Plan| (price(job, plan), plan.schedule.step.len());
    let cycles = work.cycles();
    let mut best: Option<(Plan, _)> = None;
    let mut tried = HashSet::new();
    for &end in ends {
        let machines = machines_to_plan_for(job, end);
        // Work that a cycle leaves out may favour a plan of whole parts, or one with no hidden moves.
        let whole = machines.iter().filter_map(without_chunks).map(|machine| (machine, false));
        for (machine, has_every_move) in machines.iter().map(|it| (it.clone(), true)).chain(whole) {
            let plain = cycles.iter().map(|cycle| (cycle, options(job, cycle)));
            let hidden = cycles.iter().filter_map(|cycle| Some((cycle, hiding(job, cycle)?)));
            for (cycle, options) in plain.chain(hidden) {
                let Ok(scheduler) = Scheduler::plan(&machine, &cycle.slots, &options) else {
                    continue;
                };
                let schedule = lower::schedule(&machine, &work.init, cycle, &scheduler);
                if !tried.insert(schedule.clone()) {
                    continue;
                }
                let mut plan = checked(job, schedule, cycle, &scheduler)?;
                plan.is_exact &= has_every_move;
                let cost = cost(&plan);
                if best.as_ref().is_none_or(|(_, least)| cost < *least) {
                    best = Some((plan, cost));
                }
            }
        }
        if best.as_ref().is_some_and(|(best, _)| best.report.verdict == Verdict::Ok) {
            break;
        }
    }
    match best.map(|(plan, _)| plan) {
        Some(best) if best.passes() => Ok(best),
        // A cycle can seem to fit only because it leaves out the work that does not.
        Some(best) => Ok(short_of_gpu(job, work).unwrap_or(best)),
        None => short_of_gpu(job, work).map_or_else(|| closest(job, work), Ok),
    }
}

/// A plan that fits the envelope fits every group. But the envelope may join one class's weights to
/// another's logits, and so be tighter than any of them, so each class's own plan is tried as well.
fn machines_to_plan_for(job: &Job, end: End) -> Vec<Machine> {
    let mut machines = vec![envelope(job, end)];
    for class in groups::classes(job) {
        if !machines.contains(class.machine(end)) {
            machines.push(class.machine(end).clone());
        }
    }
    machines
}

/// The same machine where parts only move whole, unless that is so already.
fn without_chunks(machine: &Machine) -> Option<Machine> {
    let mut spec = machine.spec().clone();
    spec.pools.iter_mut().for_each(|pool| pool.offload_chunk = Bytes::ZERO);
    (spec != *machine.spec()).then(|| Machine::new(spec).ok()).flatten()
}

/// A machine with the largest of every size over the job's classes of rank.
fn envelope(job: &Job, end: End) -> Machine {
    // If those sizes contradict each other, the check still holds the first class's plan to all.
    Machine::new(job.envelope(end)).unwrap_or_else(|_| job.machine(end).clone())
}

/// A plan that fails its check, with a few more moves if those make it pass.
///
/// The scheduler takes all steps to be alike, but a block that is skipped can leave gradients or a
/// cache behind, and one class's plan may overflow another. The work itself is never changed.
fn repaired(job: &Job, plan: Plan) -> Plan {
    if plan.passes() || plan.shortfall.is_some() {
        return plan;
    }
    let is_move = |it: &Transition| it.phase(job.spec(End::Low)).is_none();
    let mut ends = [End::High, End::Low].into_iter();
    let fix = ends.find_map(|end| fix_with(job, end, &plan.schedule, is_move));
    let fixed = fix.and_then(|fix| inexact(job, fix.schedule));
    // Offloading everything is dear, and fits the GPUs of every class if anything does.
    let last_resort = || inexact(job, eager(job).ok()?.schedule).filter(Plan::passes);
    fixed.or_else(last_resort).unwrap_or(plan)
}

/// If some work fits no GPU of its class whatever is offloaded, the plan whose check shows that.
fn short_of_gpu(job: &Job, work: &Work) -> Option<Plan> {
    let cycle = work.finest_cycle();
    let shortfall_of = |class: &RankGroup| {
        let machine = class.machine(End::Low);
        let planned = Scheduler::plan(machine, &cycle.slots, &options(job, &cycle));
        let Err(NoPlan::Card { slot, needed, capacity, .. }) = planned else { return None };
        let work = *cycle.slots.get(slot)?;
        let phase = work.phase(machine.spec())?;
        Some(Shortfall { work, phase, needed, capacity, group: groups::label(job, class, false) })
    };
    let worst = groups::classes(job).filter_map(shortfall_of).max_by_key(Shortfall::bytes)?;
    Some(Plan { shortfall: Some(worst), ..eager(job).ok()? })
}

/// Where the GPUs have room and the scheduler found no plan, the one that shows best what is short.
fn closest(job: &Job, work: &Work) -> Result<Plan, PlanError> {
    let cycle = work.finest_cycle();
    let machine = envelope(job, End::Low);
    match Scheduler::plan(&machine, &cycle.slots, &options(job, &cycle)) {
        Ok(scheduler) => write(job, &machine, work, &cycle, &scheduler),
        Err(NoPlan::Card { .. }) => eager(job),
        Err(NoPlan::Host) => match least_host(job, machine.spec(), &cycle) {
            Some((machine, scheduler)) => write(job, &machine, work, &cycle, &scheduler),
            None => eager(job),
        },
        Err(error) => Err(PlanError::Limit(error)),
    }
}

/// The plan for the smallest host that has one, to within a percent.
fn least_host(job: &Job, spec: &Spec, cycle: &Cycle) -> Option<(Machine, Scheduler)> {
    let with_host = |bytes| {
        let mut spec = spec.clone();
        spec.host_capacity = Some(Bytes(bytes));
        let machine = Machine::new(spec).ok()?;
        let scheduler = Scheduler::plan(&machine, &cycle.slots, &options(job, cycle)).ok()?;
        Some((machine, scheduler))
    };
    let mut enough = spec.host_capacity?.0.max(1);
    while with_host(enough).is_none() {
        enough = enough.checked_mul(2)?;
    }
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
    checked(job, lower::schedule(machine, &work.init, cycle, scheduler), cycle, scheduler)
}

fn checked(
    job: &Job,
    schedule: Schedule,
    cycle: &Cycle,
    scheduler: &Scheduler,
) -> Result<Plan, PlanError> {
    let report = check(job, &schedule)?;
    // The scheduler's search is of one machine, so it proves nothing about several.
    // Nor does it weigh a save from the GPU against one from the host, where parts move in chunks.
    let has_chunks = job.file.cluster.offload_chunk.is_some();
    let is_exact = scheduler.is_exact()
        && cycle.has_all_work()
        && job.groups().len() == 1
        && (cycle.saves == Saves::Outside || cycle.saves == Saves::Anywhere && !has_chunks);
    Ok(Plan { schedule, report, is_exact, shortfall: None })
}

fn inexact(job: &Job, schedule: Schedule) -> Option<Plan> {
    let report = check(job, &schedule).ok()?;
    Some(Plan { schedule, report, is_exact: false, shortfall: None })
}

fn options(job: &Job, cycle: &Cycle) -> PlanOptions {
    let mut options = PlanOptions::default();
    options.upload_rate = job.upload_rate;
    options.download_rate = job.download_rate;
    options.unbroken = cycle.unbroken;
    options.saves_from_gpu = cycle.saves == Saves::FromGpu;
    options
}

/// The same with the times of the work, if the job gives any.
fn hiding(job: &Job, cycle: &Cycle) -> Option<PlanOptions> {
    let mut options = options(job, cycle);
    for ((&work, times), time) in
        cycle.slots.iter().zip(&cycle.times).zip(&mut options.microseconds)
    {
        *time = (job.seconds_of(work) * times * 1e6) as u64;
    }
    options.microseconds.iter().any(|&time| time > 0).then_some(options)
}

/// The verdict, then the microseconds that compute waits where those are known, then the link's time.
fn price(job: &Job, plan: &Plan) -> (Verdict, u64, f64) {
    let is_timed = !job.file.seconds.is_empty();
    let waited = is_timed.then(|| waited_seconds(job, &plan.schedule).unwrap_or(f64::MAX));
    let link = seconds(job, plan.report.traffic_per_step());
    (plan.report.verdict, (waited.unwrap_or_default() * 1e6).round() as u64, link)
}
