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

#[test]
fn a_hangup_under_nohup_and_a_repeated_signal_lose_nothing() {
    let folder = Folder::new();
    let mut nohup = Command::new("nohup");
    nohup.arg(env!("CARGO_BIN_EXE_shardlock-train")).args(["learning.toml", "run.steps=100000"]);
    nohup.current_dir(folder.path("")).stdin(Stdio::null()).stdout(Stdio::null());
    let mut child = nohup.stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let signal = |names: &str| {
        let script = format!("for name in {names}; do kill -$name {}; done", child.id());
        Command::new("sh").args(["-c", &script]).status().unwrap();
    };
    assert!(lines.any(|line| line.contains("ETA")));
    signal("HUP");
    assert!(lines.any(|line| line.contains(" 200/")));
    signal("TERM INT");
    assert!(lines.last().unwrap().ends_with("--resume"));
    assert_eq!(child.wait().unwrap().code(), Some(130));
}

#[test]
fn an_export_is_refused_where_it_would_be_wrong() {
    let folder = Folder::new();
    let (code, message) = outcome(train(&folder, "--export qwen2"));
    assert!(code == Some(2) && !folder.path("run").exists(), "{message}");
    outcome(train(&folder, "actor.lora_rank=2 actor.lora_alpha=16"));
    let (code, message) = outcome(train(&folder, "actor.lora_rank=2 --resume --export out"));
    assert!(code == Some(2) && message.contains("`actor.lora_alpha` was 16"), "{message}");
}
