//! A checked job, and the ways to show it.

mod advice;
mod bars;
mod destination;
mod diagnosis;
mod html;
mod json;
mod view;

use anstyle::Style;
use shardlock_check::{Plan, Report, Shortfall, Verdict};
use shardlock_core::Bytes;
use shardlock_job::file::Document;
use shardlock_job::{End, Job, Schedule};

use advice::Advice;
pub(crate) use destination::ReportArgs;
pub(crate) use diagnosis::Diagnosis;
pub(crate) use html::Entry;
pub(crate) use view::View;
use view::holder_name;

use crate::output::{Answer, BadInput, Outcome};

pub(crate) const BOLD: Style = Style::new().bold();

/// A job with its schedule and what the check found.
pub(crate) struct Checked {
    pub(crate) job: Job,
    pub(crate) schedule: Schedule,
    pub(crate) report: Report,
    /// One for each finding, in words.
    pub(crate) diagnoses: Vec<Diagnosis>,
    /// If the scheduler wrote the schedule, whether its search was complete.
    pub(crate) is_exact: Option<bool>,
    shortfall: Option<Shortfall>,
    advice: Advice,
}

impl Checked {
    /// Checks the job's schedule, or plans one if it has none. With a `document`, findings point
    /// into it and come with a fix.
    pub(crate) fn new(job: Job, document: Option<&Document>) -> Result<Self, BadInput> {
        let Some(schedule) = job.schedule.clone() else { return Self::planned(job, document) };
        let report = shardlock_check::check(&job, &schedule)?;
        Ok(Self::undiagnosed(job, schedule, report).diagnosed(document))
    }

    /// Plans the job's work, whatever moves its own schedule has.
    pub(crate) fn planned(mut job: Job, document: Option<&Document>) -> Result<Self, BadInput> {
        let Plan { schedule, report, is_exact, shortfall, .. } = shardlock_check::plan(&job)?;
        if !is_exact && report.verdict != Verdict::Fails {
            job.notes
                .push("the search was not exhaustive, so a cheaper schedule may exist".to_owned());
        }
        let checked = Self::undiagnosed(job, schedule, report);
        Ok(Self { is_exact: Some(is_exact), shortfall, ..checked }.diagnosed(document))
    }

    fn undiagnosed(job: Job, schedule: Schedule, report: Report) -> Self {
        let (diagnoses, advice) = (Vec::new(), Advice::default());
        Self { job, schedule, report, diagnoses, is_exact: None, shortfall: None, advice }
    }

    fn diagnosed(mut self, document: Option<&Document>) -> Self {
        if document.is_some() {
            self.advice = Advice::find(&self);
        }
        self.diagnoses = diagnosis::diagnose(&self, document.filter(|_| self.is_exact.is_none()));
        self
    }

    /// Writes the page, if one was asked for, and gives the answer.
    pub(crate) fn answer(&self, args: &ReportArgs) -> Outcome {
        let (view, summary) = (self.view(), self.summary());
        args.write_page(|| self.page(&summary, &[]))?;
        let text = view.details() + &view.verdict_line(&summary);
        Ok(Answer { text, json: self.json(), failed: args.is_failure(self.report.verdict) })
    }

    pub(crate) fn view(&self) -> View<'_> {
        let Self { job, report, diagnoses, .. } = self;
        View {
            spec: job.spec(End::Low),
            names: &job.names,
            pools: job.pool_names(),
            report,
            link_seconds: Some(shardlock_check::seconds(job, report.traffic_per_step())),
            diagnoses,
            notes: &job.notes,
        }
    }

    /// The verdict's reason, in a line.
    pub(crate) fn summary(&self) -> String {
        if let Some(Shortfall { work, phase, needed, capacity, .. }) = &self.shortfall {
            let (work, phase) = (self.job.names.show(work), self.job.names.show(phase));
            let short = *needed - *capacity;
            return format!(
                "nothing fits: with all else offloaded, `{work}` ({phase}) is {short} short"
            );
        }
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
}

pub(crate) fn step_name(step: u64) -> String {
    if step == 0 { "init".to_owned() } else { format!("step {step}") }
}

/// `12.0 GiB`, or `12.0 GiB to 14.5 GiB`.
fn range(low: Bytes, high: Bytes) -> String {
    let (low, high) = (low.to_string(), high.to_string());
    if low == high { low } else { format!("{low} to {high}") }
}
