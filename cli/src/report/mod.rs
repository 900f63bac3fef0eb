//! A checked job, and the ways to show it.

mod advice;
mod bars;
mod diagnosis;
mod html;
mod json;
mod view;

use std::path::{Path, PathBuf};

use anstyle::Style;
use shardlock_core::Bytes;
use shardlock_job::file::Document;
use shardlock_job::{End, Job, Schedule};
use shardlock_sim::{Plan, Report, Shortfall, Verdict};

use advice::Advice;
pub(crate) use diagnosis::Diagnosis;
pub(crate) use view::View;
use view::holder_name;

use crate::output::{Answer, BadInput, Outcome};

pub(crate) const BOLD: Style = Style::new().bold();

/// How a verdict is reported.
#[derive(clap::Args)]
pub(crate) struct ReportArgs {
    /// Exit with 1 when the verdict is at-risk
    #[arg(long)]
    pub(crate) strict: bool,
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE", value_parser = page_path)]
    html: Option<PathBuf>,
}

impl ReportArgs {
    pub(crate) fn page(&self) -> Option<&Path> {
        self.html.as_deref()
    }

    /// Writes the page, if one was asked for, and gives the answer.
    pub(crate) fn answer(
        &self,
        verdict: Verdict,
        text: String,
        json: serde_json::Value,
        page: impl FnOnce() -> Result<String, BadInput>,
    ) -> Outcome {
        if let Some(path) = &self.html {
            std::fs::write(path, page()?).map_err(|error| {
                let error = BadInput::new(format!("cannot write {}: {error}", path.display()));
                error.help("give --html a file in a folder that exists")
            })?;
        }
        let worst_allowed = if self.strict { Verdict::Ok } else { Verdict::AtRisk };
        Ok(Answer { text, json, failed: verdict > worst_allowed })
    }
}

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
        let report = shardlock_sim::check(&job, &schedule)?;
        Ok(Self::undiagnosed(job, schedule, report).diagnosed(document))
    }

    /// Plans the job's work, whatever moves its own schedule has.
    pub(crate) fn planned(mut job: Job, document: Option<&Document>) -> Result<Self, BadInput> {
        let Plan { schedule, report, is_exact, shortfall, .. } = shardlock_sim::plan(&job)?;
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
        args.answer(self.report.verdict, self.text(), self.json(), || Ok(html::render(self)?))
    }

    pub(crate) fn view(&self) -> View<'_> {
        let Self { job, report, diagnoses, .. } = self;
        View {
            spec: job.spec(End::Low),
            names: &job.names,
            pools: job.pool_names(),
            report,
            link_seconds: Some(shardlock_sim::seconds(job, report.traffic_per_step())),
            diagnoses,
            notes: &job.notes,
        }
    }

    /// The findings, the memory of each phase, and the verdict.
    pub(crate) fn text(&self) -> String {
        let view = self.view();
        view.details() + &view.verdict_line(&self.summary())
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

/// `--html job.toml` is a slip that would overwrite the input.
fn page_path(path: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(path);
    let inputs = ["toml", "sh", "yaml", "yml", "json"];
    match path
        .extension()
        .is_some_and(|end| inputs.iter().any(|input| end.eq_ignore_ascii_case(input)))
    {
        true => {
            Err("this names an input; give a file for the page, such as report.html".to_owned())
        }
        false => Ok(path),
    }
}
