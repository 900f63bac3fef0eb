//! What every form of a report draws on, whether it is of a checked job or of a recorded run.

use shardlock_core::{Bytes, Facts, Names, Rule, Spec};
use shardlock_job::Schedule;

use super::overflow::short;
use super::{Diagnosis, EarlierReport, FindingReport, HolderReport, JobReport, LocationReport};
use super::{Margin, MarkReport, OpenFact, PhaseReport, ScheduleReport};
use crate::{Finding, Peak, PhasePeak, Report, Severity, Share, Verdict};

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
    /// The name of each class of rank.
    pub classes: Vec<&'a str>,
    /// What the check found.
    pub report: &'a Report,
    /// How long a step's traffic takes, if the link's rate is known.
    pub link_seconds: Option<f64>,
    /// The answer and its cause, in a line.
    pub headline: String,
    /// When at risk, what would settle the verdict.
    pub open_fact: Option<OpenFact>,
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
    pub fn high_peak<'b>(&'b self, low: &'b PhasePeak) -> &'b Peak {
        self.report.high.peak_of(low.phase, low.pool).unwrap_or(&low.peak)
    }

    /// What a phase moves over the host link in an ordinary step.
    pub fn moved(&self, peak: &PhasePeak) -> Bytes {
        let found = self.report.traffic.iter().find(|(phase, _)| *phase == peak.phase);
        found.map_or(Bytes::ZERO, |(_, traffic)| traffic.total())
    }

    pub(super) fn to_report(&self) -> JobReport {
        let report = self.report;
        let margin = Margin::of(self.spec, report).filter(|_| report.verdict == Verdict::Ok);
        let overflow = self.diagnoses.iter().find(|it| short(&it.finding).is_some());
        JobReport {
            verdict: report.verdict,
            headline: self.headline.clone(),
            margin_bytes: margin.map(|margin| margin.bytes()),
            host_margin_bytes: margin.and_then(|margin| margin.host),
            settled_by: self.open_fact.clone(),
            worst_overflow: overflow.map(|diagnosis| self.finding(diagnosis)),
            findings: self.diagnoses.iter().map(|diagnosis| self.finding(diagnosis)).collect(),
            gpu_peak_bytes: report.low.gpu_peak(),
            gpu_peak_high_bytes: report.high.gpu_peak(),
            host_peak_bytes: report.low.host.bytes,
            host_peak_high_bytes: report.high.host.bytes,
            moved_bytes_per_step: report.traffic_per_step().total(),
            moved_seconds_per_step: self.link_seconds,
            moved_is_lower_bound: report.traffic_per_step().total() == Bytes::MAX,
            phases: report.low.phases.iter().map(|low| self.phase(low)).collect(),
            stages: self.stages(),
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

    pub(super) fn finding(&self, diagnosis: &Diagnosis) -> FindingReport {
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
            high_holders: self.holders(self.high_shares(finding)),
            short_bytes: short(finding),
            earlier: diagnosis.earlier.as_ref().map(|first| EarlierReport {
                message: self.names.show(&first.violation).to_string(),
                transition: self.names.show(&first.mark.transition).to_string(),
                step: first.mark.step,
                phase: self.names.show(&first.phase).to_string(),
                short_bytes: short(first).unwrap_or_default(),
            }),
            help: diagnosis.help.clone(),
            fixed_schedule: diagnosis.fixed.as_ref().map(|fixed| self.schedule(fixed)),
            ..FindingReport::new(finding.violation.rule, is_error, message, transition)
        }
    }

    fn high_shares<'b>(&'b self, finding: &'b Finding) -> &'b [Share] {
        let high = &self.report.high;
        let peak = match finding.violation.facts {
            _ if finding.severity == Severity::Risk => None,
            Facts::Budget { .. } if finding.violation.rule == Rule::HostOverBudget => {
                Some(&high.host)
            }
            Facts::Budget { pool, .. } => high.peak_of(finding.phase, pool),
            _ => None,
        };
        peak.map_or(&finding.shares, |peak| &peak.shares)
    }

    fn phase(&self, low: &PhasePeak) -> PhaseReport {
        PhaseReport {
            phase: self.names.show(&low.phase).to_string(),
            pool: self.pools.get(low.pool.index()).cloned().unwrap_or_default(),
            group: low.peak.group.clone(),
            gpu_peak_bytes: low.peak.bytes,
            gpu_peak_high_bytes: self.high_peak(low).bytes,
            moved_bytes: self.moved(low),
            holders: self.holders(&low.peak.shares),
            high_holders: self.holders(&self.high_peak(low).shares),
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
