//! A checked job, and the ways to show it.

mod bars;
mod diagnosis;
mod json;

use anstyle::{AnsiColor, Style};
use shardlock_core::{Bytes, PoolId};
use shardlock_job::file::Document;
use shardlock_job::{End, Job, Schedule};
use shardlock_sim::{Holder, PhasePeak, Report, Verdict};

pub(crate) use diagnosis::Diagnosis;

use crate::output::{Answer, BadInput, Outcome, inert};

pub(crate) const BOLD: Style = Style::new().bold();

/// How a verdict is reported.
#[derive(clap::Args)]
pub(crate) struct ReportArgs {
    /// Exit with 1 when the verdict is at-risk
    #[arg(long)]
    pub(crate) strict: bool,
}

/// A job with its schedule and what the check found.
pub(crate) struct Checked {
    pub(crate) job: Job,
    pub(crate) schedule: Schedule,
    pub(crate) report: Report,
    /// One for each finding, in words.
    pub(crate) diagnoses: Vec<Diagnosis>,
}

impl Checked {
    /// Checks the job's schedule. With a `document`, findings point into it and come with a fix.
    pub(crate) fn new(job: Job, document: Option<&Document>) -> Result<Self, BadInput> {
        let schedule =
            job.schedule.clone().ok_or_else(|| BadInput::new("the job has no schedule"))?;
        let report = shardlock_sim::check(&job, &schedule)?;
        let diagnoses = diagnosis::diagnose(&job, &schedule, &report, document);
        Ok(Self { job, schedule, report, diagnoses })
    }

    pub(crate) fn answer(&self, args: &ReportArgs) -> Outcome {
        let worst_allowed = if args.strict { Verdict::Ok } else { Verdict::AtRisk };
        Ok(Answer {
            text: self.text(),
            json: self.json(),
            failed: self.report.verdict > worst_allowed,
        })
    }

    /// The findings, the memory of each phase, and the verdict.
    pub(crate) fn text(&self) -> String {
        let findings = self.diagnoses.iter().map(|diagnosis| diagnosis.render() + "\n\n");
        let notes =
            self.job.notes.iter().map(|note| format!("{BOLD}note{BOLD:#}: {}\n", inert(note)));
        let style = BOLD.fg_color(Some(match self.report.verdict {
            Verdict::Ok => AnsiColor::Green.into(),
            Verdict::AtRisk => AnsiColor::Yellow.into(),
            Verdict::Fails => AnsiColor::Red.into(),
        }));
        let verdict = format!("{style}{}{style:#}: {}\n", self.report.verdict, self.summary());
        findings.chain([bars::render(self)]).chain(notes).chain([verdict]).collect()
    }

    /// The verdict's reason, in a line.
    fn summary(&self) -> String {
        match (self.report.verdict, self.diagnoses.first()) {
            (Verdict::Fails, Some(first)) => format!(
                "{} in {}",
                first.finding.violation.rule,
                step_name(first.finding.mark.step)
            ),
            (Verdict::AtRisk, _) => {
                "it fits with the fewest tokens and smallest floors, but not with the most"
                    .to_owned()
            }
            _ => "no rule is broken, in any step".to_owned(),
        }
    }

    /// The same phase's peak at the high end.
    fn high_peak(&self, low: &PhasePeak) -> Bytes {
        let mut phases = self.report.high.phases.iter();
        phases
            .find(|high| (high.phase, high.pool) == (low.phase, low.pool))
            .unwrap_or(low)
            .peak
            .bytes
    }

    /// What a phase moves over the host link in an ordinary step, if anything.
    fn moved(&self, peak: &PhasePeak) -> Option<Bytes> {
        let (_, traffic) = self.report.traffic.iter().find(|(phase, _)| *phase == peak.phase)?;
        Some(traffic.total()).filter(|&bytes| bytes > Bytes::ZERO)
    }

    fn capacity(&self, pool: PoolId) -> Bytes {
        let pool = self.job.spec(End::Low).pools.get(pool.index());
        pool.and_then(|pool| pool.capacity).unwrap_or_default()
    }
}

pub(crate) fn step_name(step: u64) -> String {
    if step == 0 { "init".to_owned() } else { format!("step {step}") }
}

fn holder_name(job: &Job, holder: Holder) -> String {
    match holder {
        Holder::Lasting(holder) => job.names.show(&holder).to_string(),
        Holder::Buffers => "buffers".to_owned(),
        Holder::Working => "activations and logits".to_owned(),
    }
}

/// `12.0 GiB`, or `12.0 GiB to 14.5 GiB`.
fn range(low: Bytes, high: Bytes) -> String {
    let (low, high) = (low.to_string(), high.to_string());
    if low == high { low } else { format!("{low} to {high}") }
}
