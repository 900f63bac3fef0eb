//! Checks a schedule for every step that it will ever run, at both ends of what is uncertain.

pub(crate) mod groups;
mod history;
mod periods;
pub(crate) mod search;
pub(crate) mod trace;
pub(crate) mod usage;
mod waiting;
mod warnings;

use std::fmt;

use serde::Serialize;
use shardlock_core::{Bytes, Phase, ScheduleError, Traffic, Transition, Violation};
use shardlock_job::{End, Job, Schedule, Section};

use search::Refused;
pub use trace::{Moment, timeline};
pub use usage::{Peak, PeakHolder, PhasePeak, Share, Usage};
pub use waiting::waited_seconds;
pub use warnings::Warning;

/// What a check found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The answer.
    pub verdict: Verdict,
    /// The earliest breach of each rule: errors first, then by step. Classes of rank that overflow
    /// their GPUs in different phases have a finding each.
    pub findings: Vec<Finding>,
    /// What is allowed, and probably a mistake.
    pub warnings: Vec<Warning>,
    /// Memory with the fewest tokens and the smallest floors.
    pub low: Usage,
    /// Memory with the most tokens and the largest floors.
    pub high: Usage,
    /// What the busiest rank's host link carries in each phase of an ordinary step.
    pub traffic: Vec<(Phase, Traffic)>,
}

/// Whether a job will run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// No rule is broken, and the high end fits.
    Ok,
    /// No rule is broken, and only the low end fits.
    AtRisk,
    /// A rule is broken, or the low end does not fit.
    Fails,
}

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// The job fails here.
    Error,
    /// The job fails here at the high end.
    Risk,
    /// The framework ignores this, and the transition does nothing.
    Tolerated,
}

/// One run of one op of the schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mark {
    /// The step; 0 is init.
    pub step: u64,
    /// The op's position in that step's list.
    pub at: usize,
    /// What ran.
    pub transition: Transition,
}

/// Which way a `maybe` block went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// The step.
    pub step: u64,
    /// The block's position in that step's list.
    pub at: usize,
    /// Whether it ran.
    pub entered: bool,
}

/// A refused transition.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// The rule and its facts.
    pub violation: Violation,
    /// The transition, and when it is first refused.
    pub mark: Mark,
    /// The phase that it counts towards.
    pub phase: Phase,
    /// The name of the [group of ranks](Job::groups) that refuses it, where groups differ in that.
    pub group: Option<String>,
    /// For a budget, who holds the memory, largest first.
    pub shares: Vec<Share>,
    /// For a part at fault, the last transition that changed it.
    pub cause: Option<Mark>,
    /// The `maybe` blocks on the way, in this step and the one before.
    pub choices: Vec<Choice>,
}

/// Why a schedule could not be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum CheckError {
    #[error(
        "checking every way to run the schedule is past the limit of {limit} {what}; use fewer \
         `maybe` blocks, or `every` periods that divide one another"
    )]
    #[non_exhaustive]
    Limit { limit: usize, what: &'static str },
    #[error(transparent)]
    Schedule(#[from] ScheduleError),
}

/// Runs `schedule` through every combination of its blocks until no new state appears, on every
/// class of rank and every kind of node that the job has.
pub fn check(job: &Job, schedule: &Schedule) -> Result<Report, CheckError> {
    let resized = job.sized_for(schedule);
    let job = resized.as_ref().unwrap_or(job);
    let low = groups::search(job, End::Low, schedule)?;
    let mut verdict = if low.first_error().is_some() { Verdict::Fails } else { Verdict::Ok };
    let mut findings: Vec<Finding> = low.refusals.into_iter().map(|it| it.finding).collect();
    let mut high_usage = low.usage.clone();
    if groups::has_two_ends(job) {
        let high = groups::search(job, End::High, schedule)?;
        if verdict == Verdict::Ok && high.first_error().is_some() {
            verdict = Verdict::AtRisk;
            for Refused { finding, .. } in high.refusals {
                if finding.severity == Severity::Error {
                    findings.push(Finding { severity: Severity::Risk, ..finding });
                }
            }
        }
        high_usage = high.usage;
    }
    findings.sort_by_key(|finding| (finding.severity, finding.mark.step));
    let traffic = trace::steady_traffic(job, schedule)?;
    let mut warnings = warnings::find(job.spec(End::Low), schedule);
    if trace::total_traffic(&traffic) == Bytes::MAX {
        warnings.push(Warning::TrafficOverflows);
    }
    Ok(Report { verdict, findings, warnings, low: low.usage, high: high_usage, traffic })
}

impl Report {
    /// The memory at one end.
    pub fn usage(&self, end: End) -> &Usage {
        match end {
            End::Low => &self.low,
            End::High => &self.high,
        }
    }

    /// The peak of the fullest GPU.
    pub fn gpu_peak(&self, end: End) -> Bytes {
        self.usage(end).gpu_peak()
    }

    /// The peak of the fullest node.
    pub fn host_peak(&self, end: End) -> Bytes {
        self.usage(end).host.bytes
    }

    /// What the busiest rank's host link carries in an ordinary step.
    pub fn traffic_per_step(&self) -> Traffic {
        trace::sum_traffic(&self.traffic)
    }
}

/// How long `traffic` takes on the host link of `job`, with no overlap.
pub fn seconds(job: &Job, traffic: Traffic) -> f64 {
    let time = |bytes: Bytes, rate: Bytes| bytes.0 as f64 / rate.0 as f64;
    time(traffic.up, job.upload_rate) + time(traffic.down, job.download_rate)
}

impl Mark {
    /// The list that the op is in.
    pub fn section(self) -> Section {
        Section::of_step(self.step)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::AtRisk => "at-risk",
            Self::Fails => "fails",
        })
    }
}
