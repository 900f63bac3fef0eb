//! The report on one job, which those of `plan`, `rehearse`, `replay` and a launch all contain.

use serde::Serialize;
use shardlock_core::{Bytes, Rule};
use shardlock_job::file::{Entry, Location};

use super::{OpenFact, StageReport};
use crate::Verdict;

/// A verdict, with its findings and figures. `F` lets a caller add fields to each finding.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct JobReport<F = FindingReport> {
    /// Whether the job will run.
    pub verdict: Verdict,
    /// The answer and its cause, in a line.
    pub headline: String,
    /// When ok, what the fullest GPU has to spare at the high end.
    pub margin_bytes: Option<Bytes>,
    /// The same for the fullest node, if its memory is given.
    pub host_margin_bytes: Option<Bytes>,
    /// When at risk, the one fact that would do most to settle the verdict.
    pub settled_by: Option<OpenFact>,
    /// Errors first.
    pub findings: Vec<F>,
    /// The transition that is furthest from fitting, which need not be the first that does not.
    pub worst_overflow: Option<FindingReport>,
    /// The peak of the fullest GPU, at the low end.
    pub gpu_peak_bytes: Bytes,
    /// The same at the high end.
    pub gpu_peak_high_bytes: Bytes,
    /// The peak of the fullest node, at the low end.
    pub host_peak_bytes: Bytes,
    /// The same at the high end.
    pub host_peak_high_bytes: Bytes,
    /// What the busiest rank's host link carries in an ordinary step.
    pub moved_bytes_per_step: Bytes,
    /// How long that takes, if the link's rate is known.
    pub moved_seconds_per_step: Option<f64>,
    /// Whether more is moved than can be counted, so that those two figures are too low.
    pub moved_is_lower_bound: bool,
    /// The peak of each phase, on each pool that it uses.
    pub phases: Vec<PhaseReport>,
    /// The same for each pipeline stage by itself, where there are several.
    pub stages: Vec<StageReport>,
    /// What was assumed, or is approximate.
    pub notes: Vec<String>,
    /// What is allowed, and probably a mistake.
    pub warnings: Vec<String>,
    /// Changes to the job's settings with which it would fit.
    pub adjustments: Vec<AdjustmentReport>,
    /// When no schedule fits, the work that is furthest from it.
    pub shortfall: Option<ShortfallReport>,
}

/// A broken rule.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FindingReport {
    /// The rule's name.
    pub rule: &'static str,
    /// `error` or `warning`.
    pub severity: &'static str,
    /// What breaking this rule leads to.
    pub consequence: String,
    /// How the rule is broken.
    pub message: String,
    /// The refused transition.
    pub transition: String,
    /// The step that it is refused in; 0 is init.
    pub step: u64,
    /// The phase that it counts towards.
    pub phase: String,
    /// The class of rank or the node that refuses it, where they are not all alike.
    pub group: Option<String>,
    /// Where the transition is written.
    pub location: Option<LocationReport>,
    /// For a budget, who holds the memory, largest first.
    pub holders: Vec<HolderReport>,
    /// For a budget, who holds the memory at the high end: in this transition if only the high end
    /// overflows, and otherwise at the peak of its phase, or of the host.
    pub high_holders: Vec<HolderReport>,
    /// For a budget, how much more memory the transition needs.
    pub short_bytes: Option<Bytes>,
    /// A smaller overflow, at which the run would stop before it came to this one.
    pub earlier: Option<EarlierReport>,
    /// Ways to fix it.
    pub help: Vec<String>,
    /// The schedule with the edits of the first `help` made.
    pub fixed_schedule: Option<ScheduleReport>,
}

/// The first overflow of a run, where a later one is worse.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EarlierReport {
    /// What does not fit.
    pub message: String,
    /// The refused transition.
    pub transition: String,
    /// The step that it is refused in; 0 is init.
    pub step: u64,
    /// The phase that it counts towards.
    pub phase: String,
    /// How much more memory it needs.
    pub short_bytes: Bytes,
}

/// The peak of one phase on a GPU of one pool.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PhaseReport {
    /// The phase.
    pub phase: String,
    /// The pool.
    pub pool: String,
    /// The class of rank with the highest peak at the low end, where there are several.
    pub group: Option<String>,
    /// The peak at the low end.
    pub gpu_peak_bytes: Bytes,
    /// The peak at the high end.
    pub gpu_peak_high_bytes: Bytes,
    /// What the phase moves over the host link in an ordinary step.
    pub moved_bytes: Bytes,
    /// Who holds the memory at the low end, largest first.
    pub holders: Vec<HolderReport>,
    /// The same at the high end.
    pub high_holders: Vec<HolderReport>,
}

/// One holder's share of a peak.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct HolderReport {
    /// A part, a floor or a kind of working memory.
    pub holder: String,
    /// What it holds.
    pub bytes: Bytes,
    /// For a part, the transition that put it there.
    pub since: Option<MarkReport>,
}

/// One run of a transition.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MarkReport {
    /// The transition.
    pub transition: String,
    /// Its step; 0 is init.
    pub step: u64,
}

/// A place in a file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LocationReport {
    /// The file, as it was named.
    pub file: String,
    /// Counted from 1.
    pub line: usize,
    /// Counted from 1.
    pub column: usize,
}

/// A schedule, as a job file writes it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ScheduleReport {
    /// What runs once.
    pub init: Vec<Entry>,
    /// What runs in every step.
    pub step: Vec<Entry>,
}

/// A change to a job's settings that has been checked.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AdjustmentReport {
    /// In words.
    pub summary: String,
    /// As `KEY=VALUE` arguments.
    pub overrides: Vec<String>,
    /// The verdict with the change made.
    pub verdict: Verdict,
}

/// Work that does not fit a GPU even with everything else offloaded.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ShortfallReport {
    /// The work.
    pub transition: String,
    /// Its phase.
    pub phase: String,
    /// The class of rank that it does not fit, where there are several.
    pub group: Option<String>,
    /// How much more memory it needs.
    pub bytes: Bytes,
}

impl<F> JobReport<F> {
    /// The same report, with the findings that `change` makes of its own.
    pub fn map_findings<G>(self, change: impl FnOnce(Vec<F>) -> Vec<G>) -> JobReport<G> {
        JobReport {
            verdict: self.verdict,
            headline: self.headline,
            margin_bytes: self.margin_bytes,
            host_margin_bytes: self.host_margin_bytes,
            settled_by: self.settled_by,
            findings: change(self.findings),
            worst_overflow: self.worst_overflow,
            gpu_peak_bytes: self.gpu_peak_bytes,
            gpu_peak_high_bytes: self.gpu_peak_high_bytes,
            host_peak_bytes: self.host_peak_bytes,
            host_peak_high_bytes: self.host_peak_high_bytes,
            moved_bytes_per_step: self.moved_bytes_per_step,
            moved_seconds_per_step: self.moved_seconds_per_step,
            moved_is_lower_bound: self.moved_is_lower_bound,
            phases: self.phases,
            stages: self.stages,
            notes: self.notes,
            warnings: self.warnings,
            adjustments: self.adjustments,
            shortfall: self.shortfall,
        }
    }
}

impl FindingReport {
    /// A finding at `transition` in init, with no place, holders or help.
    pub fn new(rule: Rule, is_error: bool, message: String, transition: String) -> Self {
        Self {
            rule: rule.name(),
            severity: if is_error { "error" } else { "warning" },
            consequence: rule.consequence().to_string(),
            message,
            transition,
            step: 0,
            phase: "init".to_owned(),
            group: None,
            location: None,
            holders: Vec::new(),
            high_holders: Vec::new(),
            short_bytes: None,
            earlier: None,
            help: Vec::new(),
            fixed_schedule: None,
        }
    }
}

impl From<&Location> for LocationReport {
    fn from(location: &Location) -> Self {
        let (line, column) = location.line_and_column();
        Self { file: location.origin.clone(), line, column }
    }
}
