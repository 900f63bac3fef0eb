//! The examples in `--help`, typed into a shell, and the completions that the shell then has.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use crate::{Job, PROGRAM, assert_says, tiny};

/// The one model whose weights an example downloads.
const DOWNLOADED: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// A checkout's `examples`, with the tiny model in a folder that has the download's name.
fn checkout() -> Job {
    let job = tiny::trained();
    let folders = ["examples", "HuggingFaceTB", ".zfunc", ".config/fish/completions"];
    for folder in folders {
        fs::create_dir_all(job.path(folder)).unwrap();
    }
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples")).unwrap() {
        let entry = entry.unwrap();
        fs::copy(entry.path(), job.path("examples").join(entry.file_name())).unwrap();
    }
    fs::rename(job.path("tiny"), job.path(DOWNLOADED)).unwrap();
    job
}

fn bash(job: &Job, script: &str) -> Output {
    let folder = Path::new(PROGRAM).parent().unwrap().display();
    let mut shell = Command::new("bash");
    shell.args(["-c", script]).env("PATH", format!("{folder}:{}", std::env::var("PATH").unwrap()));
    job.confine(shell.env("HOME", job.0.path())).output().unwrap()
}

/// The indented lines under a heading of `shardlock COMMAND --help`.
fn section(command: &str, heading: &str) -> Vec<String> {
    let output = Command::new(PROGRAM).args(command.split_whitespace()).arg("--help").output();
    let help = String::from_utf8(output.unwrap().stdout).unwrap();
    let lines = help.lines().skip_while(|line| !line.starts_with(heading)).skip(1);
    lines.map_while(|line| line.strip_prefix("  ")).map(String::from).collect()
}

pub(crate) fn commands() -> Vec<String> {
    let lines = section("", "Commands");
    let names = lines.iter().filter_map(|line| line.split(' ').next());
    names.filter(|name| *name != "help").map(String::from).collect()
}

#[test]
fn every_command_has_examples_that_work() {
    let job = checkout();
    for command in commands().into_iter().chain([String::new()]) {
        let examples = section(&command, "Examples");
        let own = format!("shardlock {command}");
        assert!(examples.iter().any(|line| line.contains(&own)), "`{own}` has no example");
        for line in examples {
            // The default sample takes minutes in an unoptimised build.
            let quicker = if line == "shardlock doctor" { " --sample 1MiB" } else { "" };
            let output = bash(&job, &format!("{line}{quicker}"));
            let expected = i32::from(line.contains("# fails"));
            assert_eq!(output.status.code(), Some(expected), "{line}: {output:?}");
        }
    }
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let job = Job::new("");
    for (before, typed, expected) in [
        ("", "reh", "rehearse"),
        ("check", "--gpu-", "--gpu-memory"),
        ("rehearse --backend", "c", "cuda"),
        ("explain", "stale-r", "stale-rollout"),
    ] {
        let script = format!(
            r#"source <(shardlock completions bash)
            COMP_WORDS=(shardlock {before} {typed})
            COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _shardlock shardlock {typed} "${{COMP_WORDS[COMP_CWORD - 1]}}"
            echo -n "${{COMPREPLY[@]}}""#
        );
        assert_eq!(String::from_utf8(bash(&job, &script).stdout).unwrap(), expected);
    }
}

#[test]
fn other_shells_get_a_script_and_an_unknown_one_gets_the_list() {
    let job = Job::new("");
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        let script = bash(&job, &format!("shardlock completions {shell}")).stdout;
        assert_says(&String::from_utf8(script).unwrap(), &["rehearse", "gpu-memory"]);
    }
    let unknown = bash(&job, "shardlock completions csh");
    assert_eq!(unknown.status.code(), Some(2));
    assert_says(&String::from_utf8(unknown.stderr).unwrap(), &["bash", "zsh"]);
}
