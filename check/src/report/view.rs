//! What every form of a report draws on, whether it is of a checked job or of a recorded run.

use shardlock_core::{Bytes, Names, Spec};
use shardlock_job::Schedule;

use super::{Diagnosis, FindingReport, HolderReport, JobReport, LocationReport};
use super::{MarkReport, PhaseReport, ScheduleReport};
use crate::{PhasePeak, Report, Severity, Share};

/// A [`Report`], with what it takes to put that into words.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct View<'a> {
    /// The job, at the low end.
    pub spec: &'a Spec,
    /// The names of its ids.
    pub names: &'a Names,
    /// The name of each pool.
    pub pools: Vec<String>,
    /// What the check found.
    pub report: &'a Report,
    /// How long a step's traffic takes, if the link's rate is known.
    pub link_seconds: Option<f64>,
    /// The findings, in words.
    pub diagnoses: &'a [Diagnosis],
    /// What was assumed, or is approximate.
    pub notes: &'a [String],
}

impl View<'_> {
    /// The report's warnings, in words.
    pub fn warnings(&self) -> Vec<String> {
        self.report.warnings.iter().map(|warning| warning.message(self.names)).collect()
    }

    /// The same phase's peak at the high end.
    pub fn high_peak(&self, low: &PhasePeak) -> Bytes {
        let is_same = |high: &&PhasePeak| high.phase == low.phase && high.pool == low.pool;
        self.report.high.phases.iter().find(is_same).unwrap_or(low).peak.bytes
    }

    /// What a phase moves over the host link in an ordinary step.
    pub fn moved(&self, peak: &PhasePeak) -> Bytes {
        let found = self.report.traffic.iter().find(|(phase, _)| *phase == peak.phase);
        found.map_or(Bytes::ZERO, |(_, traffic)| traffic.total())
    }

    pub(super) fn to_report(&self) -> JobReport {
        let report = self.report;
        JobReport {
            verdict: report.verdict,
            findings: self.diagnoses.iter().map(|diagnosis| self.finding(diagnosis)).collect(),
            gpu_peak_bytes: report.low.gpu_peak(),
            gpu_peak_high_bytes: report.high.gpu_peak(),
            host_peak_bytes: report.low.host.bytes,
            moved_bytes_per_step: report.traffic_per_step().total(),
            moved_seconds_per_step: self.link_seconds,
            phases: report.low.phases.iter().map(|low| self.phase(low)).collect(),
            notes: self.notes.to_vec(),
            warnings: self.warnings(),
            adjustments: Vec::new(),
            shortfall: None,
        }
    }

    pub(super) fn schedule(&self, schedule: &Schedule) -> ScheduleReport {
        let table = schedule.table(self.spec, self.names);
        ScheduleReport {
            init: table.init.unwrap_or_default(),
            step: table.step.unwrap_or_default(),
        }
    }

    fn finding(&self, diagnosis: &Diagnosis) -> FindingReport {
        let finding = &diagnosis.finding;
        let is_error = finding.severity == Severity::Error;
        let transition = self.names.show(&finding.mark.transition).to_string();
        let message = diagnosis.message.clone();
        FindingReport {
            step: finding.mark.step,
            phase: self.names.show(&finding.phase).to_string(),
            group: finding.group.clone(),
            location: diagnosis.location.as_ref().map(LocationReport::from),
            holders: self.holders(&finding.shares),
            help: diagnosis.help.clone(),
            fixed_schedule: diagnosis.fixed.as_ref().map(|fixed| self.schedule(fixed)),
            ..FindingReport::new(finding.violation.rule, is_error, message, transition)
        }
    }

    fn phase(&self, low: &PhasePeak) -> PhaseReport {
        PhaseReport {
            phase: self.names.show(&low.phase).to_string(),
            pool: self.pools.get(low.pool.index()).cloned().unwrap_or_default(),
            group: low.peak.group.clone(),
            gpu_peak_bytes: low.peak.bytes,
            gpu_peak_high_bytes: self.high_peak(low),
            moved_bytes: self.moved(low),
            holders: self.holders(&low.peak.shares),
        }
    }

    fn holders(&self, shares: &[Share]) -> Vec<HolderReport> {
        let holder = |share: &Share| HolderReport {
            holder: share.holder.name(self.names),
            bytes: share.bytes,
            since: share.since.map(|mark| MarkReport {
                transition: self.names.show(&mark.transition).to_string(),
                step: mark.step,
            }),
        };
        shares.iter().map(holder).collect()
    }
}

/// `init`, or `step 3`.
pub fn step_name(step: u64) -> String {
    if step == 0 { "init".to_owned() } else { format!("step {step}") }
}
