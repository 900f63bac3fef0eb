//! A checked job, and the ways to show it.

mod advice;
mod bars;
mod diagnosis;
mod html;
mod json;

use std::path::PathBuf;

use anstyle::{AnsiColor, Style};
use shardlock_core::{Bytes, PoolId};
use shardlock_job::file::Document;
use shardlock_job::{End, Job, Schedule};
use shardlock_sim::{Holder, PhasePeak, Plan, Report, Shortfall, Verdict};

use advice::Advice;
pub(crate) use diagnosis::Diagnosis;

use crate::output::{Answer, BadInput, Outcome, inert};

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
            job.notes.push("the search was cut short, so a cheaper schedule may exist".to_owned());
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
        if let Some(path) = &args.html {
            std::fs::write(path, html::render(self)?).map_err(|error| {
                let error = BadInput::new(format!("cannot write {}: {error}", path.display()));
                error.help("give --html a file in a folder that exists")
            })?;
        }
        let worst_allowed = if args.strict { Verdict::Ok } else { Verdict::AtRisk };
        Ok(Answer {
            text: self.text(),
            json: self.json(),
            failed: self.report.verdict > worst_allowed,
        })
    }

    /// The findings, the memory of each phase, and the verdict.
    pub(crate) fn text(&self) -> String {
        self.details() + &self.verdict_line(&self.summary())
    }

    /// All but the verdict.
    pub(crate) fn details(&self) -> String {
        [self.findings(), bars::render(self), self.notes()].concat()
    }

    pub(crate) fn findings(&self) -> String {
        self.diagnoses.iter().map(|diagnosis| diagnosis.render() + "\n\n").collect()
    }

    pub(crate) fn notes(&self) -> String {
        let notes = self.job.notes.iter();
        notes.map(|note| format!("{BOLD}note{BOLD:#}: {}\n", inert(note))).collect()
    }

    /// The verdict, with its reason.
    pub(crate) fn verdict_line(&self, reason: &str) -> String {
        let style = BOLD.fg_color(Some(match self.report.verdict {
            Verdict::Ok => AnsiColor::Green.into(),
            Verdict::AtRisk => AnsiColor::Yellow.into(),
            Verdict::Fails => AnsiColor::Red.into(),
        }));
        format!("{style}{}{style:#}: {reason}\n", self.report.verdict)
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
