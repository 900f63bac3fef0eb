//! What the tests in a framework's folder check their launches with.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

use shardlock_check::Verdict;
use shardlock_core::Bytes;
use tempfile::TempDir;

use crate::read::{Environment, Launch, gpu_memory};
use crate::{Assessment, Change, LaunchPlan, Options, Refusal};

/// A script for H100s, in a folder of its own.
pub(super) struct Script {
    folder: TempDir,
    pub options: Options,
}

impl Script {
    pub(super) fn new(text: &str) -> Self {
        let options = Options::new(gpu_memory("h100").unwrap());
        Self { folder: tempfile::tempdir().unwrap(), options }.with_file("run.sh", text)
    }

    pub(super) fn with_file(self, name: &str, text: &str) -> Self {
        let path = self.folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
        self
    }

    /// As with `--from`.
    pub(super) fn under(mut self, release: &str) -> Self {
        self.options.from = Some(release.parse().unwrap());
        self
    }

    /// `more` are arguments after the script's name.
    fn launch(&self, more: &str) -> Result<Launch, Refusal> {
        let more: Vec<String> = more.split_whitespace().map(String::from).collect();
        let path = self.folder.path().join("run.sh");
        Ok(Launch::read(&path, &more, &Environment::new(), &super::tools())?)
    }

    #[track_caller]
    pub(super) fn check(&self, more: &str) -> Assessment {
        crate::check(&self.launch(more).unwrap(), &self.options).unwrap()
    }

    #[track_caller]
    pub(super) fn plan(&self, more: &str) -> LaunchPlan {
        crate::plan(&self.launch(more).unwrap(), &self.options, Bytes::ZERO).unwrap()
    }

    /// The fewest GPUs, with the arguments that must make the launch ok on that many.
    #[track_caller]
    pub(super) fn fewest_gpus(&self, more: &str) -> (u32, String) {
        let launch = self.launch(more).unwrap();
        let plan = crate::plan_fewest_gpus(&launch, &self.options, Bytes::ZERO).unwrap();
        let (gpus, changes) = (plan.cluster.unwrap().gpus, arguments(&plan.changes));
        let found = self.check(&format!("{more} {changes}"));
        assert_eq!((found.verdict, found.job.file.cluster.gpus), (Verdict::Ok, gpus), "{changes}");
        (gpus, changes)
    }

    /// The verdict with the message of the first fault or the rule of the first finding, or else the
    /// message of the refusal.
    pub(super) fn outcome(&self, more: &str) -> String {
        let found = match self.launch(more).and_then(|it| crate::check(&it, &self.options)) {
            Ok(found) => found,
            Err(refusal) => return refusal.to_string(),
        };
        let fault = found.faults.first().map(|fault| fault.message.clone());
        let rule = found.report.findings.first().map(|it| it.violation.rule.name().to_owned());
        match fault.or(rule) {
            Some(reason) => format!("{}: {reason}", found.verdict),
            None => found.verdict.to_string(),
        }
    }

    /// The arguments of the fix, which must make the launch ok.
    #[track_caller]
    pub(super) fn fix(&self, more: &str) -> String {
        let fix = arguments(&self.check(more).fix.unwrap().changes);
        assert_eq!(self.check(&format!("{more} {fix}")).verdict, Verdict::Ok, "{more} {fix}");
        fix
    }

    /// The transitions of a step, separated by commas.
    #[track_caller]
    pub(super) fn step(&self, more: &str) -> String {
        let job = self.check(more).job_file;
        let (_, step) = job.split_once("step = [").unwrap();
        step.split('"').skip(1).step_by(2).collect::<Vec<_>>().join(", ")
    }
}

pub(super) fn arguments(changes: &[Change]) -> String {
    changes.iter().map(|change| change.argument.as_str()).collect::<Vec<_>>().join(" ")
}

#[track_caller]
pub(super) fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in:\n{text}");
}
