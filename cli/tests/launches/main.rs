//! `check` and `plan` on launches, with models from the built-in table.

#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests")]

mod answers;
mod as_written;
mod easyr1;
mod logs;
mod others;
mod plans;
mod process;
mod python;
mod repository;
mod savings;
mod sglang;
mod swift;
mod trl;
mod verl;
mod verl_async;
mod verl_forks;
mod verl_megatron;
mod versions;

use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A folder of files, the first of which is the launch, and the flags that go with it.
struct Launch {
    folder: TempDir,
    arguments: String,
}

impl Launch {
    fn new(files: &[(&str, &str)], flags: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let input = files.first().map_or("", |(name, _)| name);
        Self { folder, arguments: format!("{input} {flags}") }
    }

    fn run(&self, command: &str, more: &str) -> Output {
        Command::new(env!("CARGO_BIN_EXE_shardlock"))
            .args(format!("{command} {} {more}", self.arguments).split_whitespace())
            .current_dir(&self.folder)
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HOME", self.folder.path())
            .output()
            .unwrap()
    }

    fn json(&self, command: &str, more: &str) -> Value {
        let output = self.run(command, &format!("{more} --json"));
        let report: Value =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let status = match report["verdict"].as_str() {
            Some("ok" | "at-risk") => 0,
            Some(_) => 1,
            None => 2,
        };
        assert_eq!(output.status.code(), Some(status), "{report:#}");
        report
    }

    fn text(&self, command: &str, more: &str) -> String {
        String::from_utf8(self.run(command, more).stdout).unwrap()
    }

    /// The verdict with the first finding's rule and step, or the message of a refusal.
    fn outcome(&self, more: &str) -> String {
        let report = self.json("check", more);
        let first = &report["findings"][0];
        let step = &first["step"];
        match (report["verdict"].as_str(), first["rule"].as_str()) {
            (None, _) => report["error"]["message"].as_str().unwrap().to_owned(),
            (Some(verdict), None) => verdict.to_owned(),
            (Some(verdict), Some(rule)) => format!("{verdict} {rule} {step}"),
        }
    }

    /// The arguments of the fix, which must make the launch ok.
    fn fix(&self, more: &str) -> String {
        let fix = words(&self.json("check", more)["fix"]["overrides"]);
        assert_eq!(self.outcome(&format!("{more} {fix}")), "ok", "{more} {fix}");
        fix
    }

    /// The transitions of a step, separated by commas.
    fn step(&self, more: &str) -> String {
        let job = self.text("check", &format!("{more} --emit-job"));
        let (_, step) = job.split_once("step = [").unwrap_or_else(|| panic!("{more}: {job}"));
        step.split('"').skip(1).step_by(2).collect::<Vec<_>>().join(", ")
    }
}

fn words(list: &Value) -> String {
    let words = list.as_array().unwrap_or_else(|| panic!("{list} is not a list")).iter();
    words.map(|word| word.as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in:\n{text}");
}
