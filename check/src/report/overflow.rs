//! How far a job is from its budgets: the worst overflow, or else the margin.
//!
//! A check finds the first transition that does not fit, and goes on as if there were room. A later
//! one may lack a hundred times as much, and that is the one to tell people of.

use std::cmp::Reverse;

use shardlock_core::{Block, Bytes, Facts, Holder, Names, Op, Phase, PoolId, Rule, Spec};
use shardlock_job::{End, Job, Schedule};

use crate::check::usage::Phases;
use crate::{Finding, Mark, Peak, PeakHolder, PhasePeak, Report, Severity};

/// A finding in the order in which it is shown.
pub(super) struct Ranked {
    pub(super) finding: Finding,
    /// The first breach of the same rule, if this is a worse one.
    pub(super) earlier: Option<Finding>,
}

impl Ranked {
    pub(super) fn alone(finding: &Finding) -> Self {
        Self { finding: finding.clone(), earlier: None }
    }
}

/// How much more memory a finding needs, if it is of a budget.
pub(super) fn short(finding: &Finding) -> Option<Bytes> {
    let Facts::Budget { needed, capacity, .. } = finding.violation.facts else { return None };
    Some(needed - capacity)
}

/// The report's findings, with each overflow replaced by the worst of its kind. The overflows that
/// lead are in the order of how overfull they are, so that a GPU and a host can be compared.
pub(super) fn worst_first(job: &Job, schedule: &Schedule, report: &Report) -> Vec<Ranked> {
    let mut ranked: Vec<Ranked> = report.findings.iter().map(Ranked::alone).collect();
    for rule in [Rule::GpuOverBudget, Rule::HostOverBudget] {
        let of_rule = || report.findings.iter().filter(|it| it.violation.rule == rule);
        let Some(first) = of_rule().next() else { continue };
        let Some(worst) = worst_like(first, job, schedule, report) else { continue };
        if of_rule().any(|known| short(known) >= short(&worst)) {
            continue;
        }
        // Classes of rank that overflow in different phases each have a finding.
        let replaced = of_rule().find(|known| known.group == worst.group).unwrap_or(first);
        let is_replaced = |it: &&mut Ranked| {
            it.finding.violation == replaced.violation && it.finding.mark == replaced.mark
        };
        if let Some(place) = ranked.iter_mut().find(is_replaced) {
            let earlier = (first.mark != worst.mark).then(|| first.clone());
            *place = Ranked { finding: worst, earlier };
        }
    }
    let overflows = ranked.iter().take_while(|it| short(&it.finding).is_some()).count();
    ranked[..overflows].sort_by_key(|it| Reverse(fullness(&it.finding)));
    ranked
}

/// What is needed, in millionths of what there is.
fn fullness(finding: &Finding) -> u128 {
    let Facts::Budget { needed, capacity, .. } = finding.violation.facts else { return 0 };
    u128::from(needed.0) * 1_000_000 / u128::from(capacity.0.max(1))
}

/// The peak that is furthest over its budget, under the rule and at the end that `first` is of.
fn worst_like(first: &Finding, job: &Job, schedule: &Schedule, report: &Report) -> Option<Finding> {
    let Facts::Budget { pool, .. } = first.violation.facts else { return None };
    let end = if first.severity == Severity::Risk { End::High } else { End::Low };
    let spec = job.spec(end);
    let usage = report.usage(end);
    let mut peaks: Vec<(PoolId, &Peak, Bytes)> = Vec::new();
    if first.violation.rule == Rule::HostOverBudget {
        peaks.push((pool, &usage.host, spec.host_capacity?));
    } else {
        for it in &usage.phases {
            peaks.extend(capacity(spec, it.pool).map(|capacity| (it.pool, &it.peak, capacity)));
        }
    }
    let (pool, peak, capacity) = furthest_over(&peaks)?;
    let mark = when_due(peak.mark?, first.mark, schedule);

    let mut violation = first.violation;
    violation.part = None;
    violation.facts = Facts::Budget { pool, needed: peak.bytes, capacity };
    Some(Finding {
        severity: first.severity,
        violation,
        mark,
        phase: Phases::of(schedule, spec).at(mark),
        group: peak.group.clone(),
        shares: peak.shares.clone(),
        cause: None,
        choices: Vec::new(),
    })
}

/// Of `peaks`, each with its pool and its budget, the one that is furthest over by its own doing.
///
/// Work that overflows is taken to have run, and so leaves cached blocks that no GPU could have
/// held. A later peak is not to blame for those.
fn furthest_over<'a>(peaks: &[(PoolId, &'a Peak, Bytes)]) -> Option<(PoolId, &'a Peak, Bytes)> {
    let cached = |peak: &Peak| {
        let share = peak.shares.iter().find(|it| it.holder == PeakHolder::Lasting(Holder::Cache));
        share.map_or(Bytes::ZERO, |share| share.bytes)
    };
    let impossible = |of: PoolId| {
        let causes = peaks.iter().filter(|(pool, peak, _)| *pool == of && cached(peak).0 == 0);
        causes.map(|(_, peak, capacity)| peak.bytes - *capacity).max().unwrap_or_default()
    };
    peaks.iter().copied().max_by_key(|&(pool, peak, capacity)| {
        let own = peak.bytes - cached(peak).min(impossible(pool));
        (own - capacity, Reverse(peak.mark.map(|mark| (mark.step, mark.at))))
    })
}

/// The search may take its peaks from a run in which `every` blocks come before they are due. The
/// step of `mark` is then put off until its blocks are, and until `first` has happened.
fn when_due(mark: Mark, first: Mark, schedule: &Schedule) -> Mark {
    if mark.step == 0 {
        return mark;
    }
    let mut open = Vec::new();
    for op in schedule.step.iter().take(mark.at) {
        match op {
            Op::Begin(Block::Every(period)) => open.push(u64::from(*period).max(1)),
            Op::Begin(_) => open.push(1),
            Op::End => drop(open.pop()),
            Op::Do(_) => {}
        }
    }
    let period = open.into_iter().fold(1, |all: u64, period| {
        (all / crate::arithmetic::common_divisor(all, period)).saturating_mul(period)
    });
    let step = mark.step.max(first.step);
    Mark { step: step.checked_next_multiple_of(period).unwrap_or(step), ..mark }
}

pub(super) fn capacity(spec: &Spec, pool: PoolId) -> Option<Bytes> {
    spec.pools.get(pool.index())?.capacity
}

/// An overflow in a line: where it is, how large, and who holds most.
pub(super) fn headline(finding: &Finding, names: &Names) -> Option<String> {
    let short = short(finding)?;
    let is = if finding.severity == Severity::Risk { "may be up to" } else { "is" };
    let when = names.show(&finding.phase);
    if finding.violation.exceeds_engine_share() {
        let engine = names.show(&finding.violation.part?.model).to_string();
        return Some(format!(
            "`{engine}` {is} {short} short within its share of the GPU, in {when}"
        ));
    }
    let what = if finding.violation.rule == Rule::HostOverBudget { "a node" } else { "a GPU" };
    let of = finding.group.as_ref().map_or(String::new(), |group| format!(" ({group})"));
    let largest = finding.shares.first()?;
    Some(format!(
        "{what}{of} {is} {short} short in {when}; the largest holder is {}, at {}",
        largest.holder.name(names),
        largest.bytes,
    ))
}

/// Where `finding` is certain, another phase of the same GPU that is further over at the high end.
pub(super) fn higher<'a>(finding: &Finding, job: &Job, report: &'a Report) -> Option<Higher<'a>> {
    if finding.violation.rule != Rule::GpuOverBudget || finding.severity != Severity::Error {
        return None;
    }
    let Facts::Budget { pool, .. } = finding.violation.facts else { return None };
    let mut of_pool = report.high.phases.iter().filter(|it| it.pool == pool);
    let capacity = capacity(job.spec(End::High), pool)?;
    let peaks: Vec<_> = of_pool.clone().map(|it| (pool, &it.peak, capacity)).collect();
    let (_, peak, _) = furthest_over(&peaks)?;
    let fullest = of_pool.find(|it| std::ptr::eq(&it.peak, peak))?;
    let own = report.high.peak_of(finding.phase, pool)?.bytes;
    (fullest.peak.bytes > own.max(capacity))
        .then(|| Higher { fullest, short: fullest.peak.bytes - capacity })
}

/// The phase that needs most at the high end.
pub(super) struct Higher<'a> {
    fullest: &'a PhasePeak,
    pub(super) short: Bytes,
}

impl Higher<'_> {
    pub(super) fn describe(&self, names: &Names) -> String {
        let PhasePeak { phase, peak, .. } = self.fullest;
        let largest = peak.shares.first().map_or(String::new(), |largest| {
            format!(", with {} of {}", largest.bytes, largest.holder.name(names))
        });
        format!("at the high end, {} is {} short{largest}", names.show(phase), self.short)
    }
}

/// What a job leaves free at the high end.
#[derive(Clone, Copy, Debug)]
pub struct Margin {
    phase: Phase,
    needed: Bytes,
    capacity: Bytes,
    pub(super) host: Option<Bytes>,
}

impl Margin {
    /// `None` if no GPU that is used has a budget.
    pub fn of(spec: &Spec, report: &Report) -> Option<Self> {
        let host = spec.host_capacity.map(|capacity| capacity - report.high.host.bytes);
        let margins = report.high.phases.iter().filter_map(|it| {
            let capacity = capacity(spec, it.pool)?;
            Some(Self { phase: it.phase, needed: it.peak.bytes, capacity, host })
        });
        margins.min_by_key(|margin| margin.bytes())
    }

    /// On the fullest GPU.
    pub fn bytes(self) -> Bytes {
        self.capacity - self.needed
    }

    /// On the fullest node, if its memory is given.
    pub fn host_bytes(self) -> Option<Bytes> {
        self.host
    }

    /// In a line.
    pub fn describe(self, names: &Names) -> String {
        let Self { phase, needed, capacity, host } = self;
        let on_host = host.map_or(String::new(), |host| format!("; a node has {host} to spare"));
        format!(
            "{} to spare on the fullest GPU, which needs up to {needed} of {capacity} in {}{on_host}",
            self.bytes(),
            names.show(&phase),
        )
    }
}
