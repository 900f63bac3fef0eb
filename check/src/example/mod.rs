//! A failing job and its repair, written as one diff of a job file.

mod run_time;

use std::path::Path;

use shardlock_core::Rule;
use shardlock_job::file::Document;
use shardlock_job::{Job, JobError};

use self::run_time::RunTimeFault;
use crate::{Mark, check};

/// Keys that an example has unless it sets them itself.
const USUAL_KEYS: [(&str, &str); 3] = [
    ("cluster.gpus", "8"),
    ("cluster.gpu_memory", "\"80GiB\""),
    ("models.actor.source", "\"Qwen/Qwen2.5-7B\""),
];

/// Two job files in one text. A line that starts with `-` is only in the failing one, and a line
/// that starts with `+` only in the passing one.
///
/// A line that starts with `!` is a fault that the failing job meets when it runs. With
/// `!skip backward actor`, rank 1 leaves that transition out. With `!leak offload actor`, that
/// transition frees nothing.
#[derive(Clone, Copy, Debug)]
pub struct Example<'a> {
    title: &'a str,
    body: &'a str,
}

/// One of the two jobs of an [`Example`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The one with the mistake.
    Failing,
    /// The repaired one.
    Passing,
}

/// The first thing that is wrong with a job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExampleRefusal {
    /// The rule that it breaks.
    pub rule: Rule,
    /// The refused transition.
    pub transition: String,
    /// The step that it is refused in; 0 is init.
    pub step: u64,
    /// What the machine says.
    pub message: String,
}

impl<'a> Example<'a> {
    /// The example of `rule`.
    pub fn of(rule: Rule) -> Option<Self> {
        Self::each(include_str!("rules.diff")).find(|example| example.title == rule.name())
    }

    /// The examples in `text`, each under a line `## TITLE`.
    pub fn each(text: &'a str) -> impl Iterator<Item = Self> {
        let sections = text.split("## ").skip(1).filter_map(|section| section.split_once('\n'));
        sections.map(|(title, body)| Self { title: title.trim(), body: body.trim_end() })
    }

    /// Its heading.
    pub fn title(&self) -> &'a str {
        self.title
    }

    /// Both jobs, as a unified diff with no header.
    pub fn diff(&self) -> String {
        let is_set = |key| self.body.contains(&format!("{key} ="));
        let usual = USUAL_KEYS.iter().filter(|(key, _)| !is_set(key));
        let usual = usual.map(|(key, value)| format!(" {key} = {value}\n"));
        let own = self.body.lines().map(|line| match RunTimeFault::on(line) {
            Some(fault) => format!("-{}\n", fault.comment()),
            None => format!("{line}\n"),
        });
        usual.chain(own).collect()
    }

    /// The text of one job file.
    pub fn job_file(&self, side: Side) -> String {
        let own = if side == Side::Failing { '-' } else { '+' };
        let diff = self.diff();
        let lines = diff.lines().filter_map(|line| line.strip_prefix([' ', own]));
        lines.flat_map(|line| [line, "\n"]).collect()
    }

    /// Checks one job, and finds nothing only if all of its steps are safe at both ends.
    pub fn run(&self, side: Side) -> Result<Option<ExampleRefusal>, JobError> {
        let text = self.job_file(side);
        let job = Job::read(&Document::new(Path::new("example.toml"), &text))?;
        let schedule = job.schedule.as_ref().ok_or_else(|| JobError::new("it has no schedule"))?;
        let report = check(&job, schedule).map_err(|error| JobError::new(error.to_string()))?;
        let fault = self.body.lines().find_map(RunTimeFault::on);
        let found = match (report.findings.first(), fault, side) {
            (Some(finding), ..) => Some((finding.mark, finding.violation)),
            (None, Some(fault), Side::Failing) => fault.first_violation(&job, schedule)?,
            (None, ..) => None,
        };
        Ok(found.map(|(Mark { step, transition, .. }, violation)| ExampleRefusal {
            rule: violation.rule,
            transition: job.names.show(&transition).to_string(),
            step,
            message: job.names.show(&violation).to_string(),
        }))
    }
}

impl ExampleRefusal {
    /// When it happens, as in ``at `step actor` in step 2``.
    pub fn place(&self) -> String {
        match self.step {
            0 => format!("at `{}` in init", self.transition),
            step => format!("at `{}` in step {step}", self.transition),
        }
    }
}
