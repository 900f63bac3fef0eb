//! Changes with which a job passes its check, for when it does not pass as it is.

use shardlock_core::{Divided, Division, Facts, Rule, Violation};
use shardlock_job::{End, Job};

use super::CheckedJob;
use crate::{Adjustment, Fix, Report, Severity, Verdict, adjustments, check, eager, fix, plan};

/// What would make a job pass. Each part has been checked.
#[derive(Clone, Debug, Default)]
pub(super) struct Advice {
    /// Edits to the written schedule, and the end at which they make it fit.
    pub(super) fix: Option<(End, Fix)>,
    /// There are no such edits, but the scheduler's own schedule does better.
    pub(super) plan_helps: bool,
    /// No moves are enough, and `plan` would go on to Megatron's layouts.
    pub(super) layout_may_help: bool,
    /// The sizes of a Megatron layout whose product does not divide its GPUs.
    pub(super) uneven_sizes: Option<String>,
    /// Changes to the job's settings.
    pub(super) adjustments: Vec<Adjustment>,
}

impl Advice {
    pub(super) fn find(checked: &CheckedJob) -> Self {
        let CheckedJob { job, schedule, report, .. } = checked;
        let mut advice = Self::default();
        let Some(first) = report.findings.first().filter(|_| report.verdict != Verdict::Ok) else {
            return advice;
        };
        let rule = first.violation.rule;
        let is_budget = matches!(rule, Rule::GpuOverBudget | Rule::HostOverBudget);
        let is_written = checked.is_exact.is_none();

        if is_written {
            let best = planned(job).map(|report| report.verdict);
            // Where even the scheduler finds no room, no edit will.
            if !(is_budget && best == Some(report.verdict)) {
                advice.fix = edits(checked, best);
                let is_plan_better = best.is_some_and(|best| best < report.verdict);
                advice.plan_helps = advice.fix.is_none() && is_plan_better;
            }
        }
        if advice.fix.is_none() && (is_budget || rule == Rule::Indivisible) {
            let judge =
                |job: &Job| if is_written { check(job, schedule).ok() } else { planned(job) };
            advice.adjustments = adjustments(job, report.verdict, judge);
            let is_megatron = job.models.iter().any(|model| model.megatron.is_some());
            advice.layout_may_help = is_written && is_megatron && !advice.plan_helps;
            advice.uneven_sizes = uneven_sizes(job, &first.violation);
        }
        advice
    }
}

fn uneven_sizes(job: &Job, violation: &Violation) -> Option<String> {
    let Facts::Division(Division { what: Divided::Ranks, among, .. }) = violation.facts else {
        return None;
    };
    let layout = &job.models.get(violation.part?.model.index())?.megatron.as_ref()?.low;
    let (kinds, first, second) = if among == layout.model_ranks() {
        ("tensor, context", layout.tp, layout.cp)
    } else {
        ("expert-tensor, expert", layout.etp, layout.ep)
    };
    Some(format!(
        "the product of its {kinds} and pipeline sizes, {first} x {second} x {}, must divide its GPUs",
        layout.pp
    ))
}

fn planned(job: &Job) -> Option<Report> {
    // Planning a pipeline takes a search for each stage, and none helps where offloading all fails.
    if job.groups().len() > 1
        && let Ok(eager) = eager(job)
        && eager.report.findings.first().is_some_and(|first| {
            (first.violation.rule, first.severity) == (Rule::GpuOverBudget, Severity::Error)
        })
    {
        return Some(eager.report);
    }
    plan(job).ok().map(|plan| plan.report)
}

/// Edits with which the high end fits, or else the low end. `best` is the scheduler's verdict.
fn edits(checked: &CheckedJob, best: Option<Verdict>) -> Option<(End, Fix)> {
    let mut ends = Vec::new();
    if best != Some(Verdict::AtRisk) {
        ends.push(End::High);
    }
    if checked.report.verdict == Verdict::Fails {
        ends.push(End::Low);
    }
    ends.into_iter().find_map(|end| Some((end, fix(&checked.job, end, &checked.schedule)?)))
}
