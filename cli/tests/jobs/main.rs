//! The commands on job files, run as users run them.

#![cfg(test)]

mod answers;
mod bad_input;
mod check;
mod explore;
mod formats;
mod help;
mod megatron;
mod plan;
mod random;
mod rehearse;
mod replay;
mod reports;
mod sglang;
mod tiny;
mod warnings;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_shardlock");

/// A folder with a `job.toml`, and no way to the hub.
struct Job(TempDir);

impl Job {
    fn new(text: impl AsRef<[u8]>) -> Self {
        let job = Self(tempfile::tempdir().unwrap());
        std::fs::write(job.path("job.toml"), text).unwrap();
        job
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `arguments` is a command and its flags. The job goes between them.
    fn run_as(&self, mut program: Command, arguments: &str) -> Output {
        let mut words = arguments.split_whitespace();
        program.args(words.next()).arg("job.toml").args(words);
        self.confine(&mut program).output().unwrap()
    }

    fn confine<'a>(&self, program: &'a mut Command) -> &'a mut Command {
        program.current_dir(&self.0).env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", self.0.path())
    }

    fn run(&self, arguments: &str) -> Output {
        self.run_as(Command::new(PROGRAM), arguments)
    }

    fn text(&self, arguments: &str) -> String {
        String::from_utf8(self.run(arguments).stdout).unwrap()
    }

    fn json(&self, arguments: &str) -> Value {
        report(&self.run(&format!("{arguments} --json")))
    }

    /// The verdict, with the first finding's rule, transition and step.
    fn outcome(&self, arguments: &str) -> String {
        let report = self.json(arguments);
        let [verdict, first] = [&report["verdict"], &report["findings"][0]];
        let verdict = verdict.as_str().unwrap_or_else(|| panic!("{report:#}"));
        match (first["rule"].as_str(), first["transition"].as_str()) {
            (Some(rule), Some(at)) => format!("{verdict}: {rule} at `{at}` in {}", first["step"]),
            _ => verdict.to_owned(),
        }
    }

    /// What a command says as it exits with 2.
    #[track_caller]
    fn refusal(&self, arguments: &str) -> String {
        let output = self.run(arguments);
        assert_eq!(output.status.code(), Some(2), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// The same job with the `init` and `step` of a JSON report.
    fn with_schedule(&self, schedule: &Value) -> Self {
        let text = std::fs::read_to_string(self.path("job.toml")).unwrap();
        let mut file: toml::Table = text.parse().unwrap();
        file.insert("schedule".to_owned(), toml::Value::try_from(schedule).unwrap());
        Self::new(file.to_string())
    }
}

fn example(name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../examples/{name}.toml"));
    std::fs::read_to_string(path).unwrap()
}

/// The JSON of a command whose exit status agrees with it.
#[track_caller]
fn report(output: &Output) -> Value {
    let report: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let status = report["verdict"].as_str().map_or(2, |verdict| i32::from(verdict == "fails"));
    assert_eq!(output.status.code(), Some(status), "{report:#}");
    report
}

#[track_caller]
fn bytes(report: &Value, field: &str) -> u64 {
    report[field].as_u64().unwrap_or_else(|| panic!("no {field} in {report:#}"))
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}
