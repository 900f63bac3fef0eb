//! `shardlock-train` as a process.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::fixtures::Folder;

fn train(folder: &Folder, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardlock-train"));
    command.current_dir(folder.path("")).arg("learning.toml").args(arguments.split_whitespace());
    command
}

fn outcome(mut command: Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

fn logged_steps(folder: &Folder) -> Vec<u64> {
    let log = fs::read_to_string(folder.path("run/metrics.jsonl")).unwrap();
    log.lines().map(|line| line.parse::<Value>().unwrap()["step"].as_u64().unwrap()).collect()
}

#[test]
fn ctrl_c_leaves_a_checkpoint_that_resumes() {
    let folder = Folder::new();
    let mut child = train(&folder, "run.steps=100000").stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("ETA")));
    let interrupt = format!("kill -INT {}", child.id());
    assert!(Command::new("sh").args(["-c", &interrupt]).status().unwrap().success());
    assert!(lines.last().unwrap().ends_with("--resume"));
    assert_eq!(child.wait().unwrap().code(), Some(130));

    let last = logged_steps(&folder).pop().unwrap() + 2;
    let (code, message) = outcome(train(&folder, ""));
    assert!(
        code == Some(2) && message.contains("an earlier run left this checkpoint"),
        "{message}"
    );
    // A run that is killed outright has logged steps that its checkpoint lacks.
    let log = fs::read_to_string(folder.path("run/metrics.jsonl")).unwrap();
    folder.write("run/metrics.jsonl", format!("{log}{{\"step\":{}}}\n{{\"st", last - 1));
    let (code, message) =
        outcome(train(&folder, &format!("run.steps={last} --resume --export policy.out")));
    assert_eq!(code, Some(0), "{message}");
    assert_eq!(logged_steps(&folder), Vec::from_iter(0..=last));
    assert!(folder.path("policy.out/tokenizer.json").exists());

    outcome(train(&folder, &format!("run.steps={last} run.output=unbroken")));
    assert!(folder.saved("run") == folder.saved("unbroken"));
}
