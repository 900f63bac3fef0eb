//! Changes to a job that have passed its check, for when it does not pass as it is.

use shardlock_check::{Adjustment, Fix, Report, Verdict};
use shardlock_core::{Facts, Rule};
use shardlock_job::{End, Job};

use super::Checked;

/// What would make a job pass. Each part has been checked.
#[derive(Default)]
pub(crate) struct Advice {
    /// Edits to the written schedule, and the end at which they make it fit.
    pub(super) fix: Option<(End, Fix)>,
    /// There are no such edits, but the scheduler's own schedule does better.
    pub(super) plan_helps: bool,
    /// Changes to one setting each.
    pub(super) adjustments: Vec<Adjustment>,
}

impl Advice {
    pub(super) fn find(checked: &Checked) -> Self {
        let Checked { job, schedule, report, is_exact, .. } = checked;
        let Some(first) = report.findings.first().filter(|_| report.verdict != Verdict::Ok) else {
            return Self::default();
        };
        let mut advice = Self::default();
        let is_written = is_exact.is_none();
        let planned = |job: &Job| shardlock_check::plan(job).ok().map(|plan| plan.report);
        let is_budget = matches!(first.violation.facts, Facts::Budget { .. });
        let best = is_written.then(|| planned(job)).flatten().map(|best| best.verdict);
        // Where even the scheduler finds no room, no edit will.
        if is_written && !(is_budget && best == Some(report.verdict)) {
            let ends = [End::High, End::Low]
                .into_iter()
                .take(if report.verdict == Verdict::Fails { 2 } else { 1 });
            let mut ends = ends.filter(|&end| end == End::Low || best != Some(Verdict::AtRisk));
            advice.fix =
                ends.find_map(|end| Some((end, shardlock_check::fix(job, end, schedule)?)));
            advice.plan_helps =
                advice.fix.is_none() && best.is_some_and(|best| best < report.verdict);
        }
        if advice.fix.is_none() && (is_budget || first.violation.rule == Rule::Indivisible) {
            let written =
                |job: &Job| -> Option<Report> { shardlock_check::check(job, schedule).ok() };
            advice.adjustments = match is_written {
                true => shardlock_check::adjustments(job, report.verdict, written),
                false => shardlock_check::adjustments(job, report.verdict, planned),
            };
        }
        advice
    }
}
