//! What the Python package calls gives the answers of the command.

#![cfg(test)]

use std::ffi::OsString;
use std::process::Command;

use serde_json::Value;
use shardlock::embedded::{self, Reply};

type Entry = fn(OsString, Vec<OsString>) -> Result<Reply, String>;

fn example(name: &str) -> OsString {
    format!("{}/../examples/{name}", env!("CARGO_MANIFEST_DIR")).into()
}

fn words(text: &str) -> Vec<OsString> {
    text.split_whitespace().map(OsString::from).collect()
}

#[test]
fn a_reply_has_the_text_the_json_and_the_findings_of_the_command() {
    let launch = "--gpu h100 data.train_batch_size=66 --from verl@0.6 --vllm 0.10";
    let cases: [(&str, Entry, &str, &str); 5] = [
        ("check", embedded::check, "adam-state.toml", "batch.tokens=1024 --strict"),
        ("plan", embedded::plan, "adam-state.toml", "--gpus 8"),
        ("check", embedded::check, "grpo-verl.sh", launch),
        ("plan", embedded::plan, "grpo-verl.sh", launch),
        ("explore", embedded::explore, "adam-state-fixed.toml", "--orders 20"),
    ];
    let mut findings = 0;
    for (name, entry, input, flags) in cases {
        let printed = |more: &str| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_shardlock"));
            command.arg(name).arg(example(input)).args(words(&format!("{flags} {more}")));
            String::from_utf8(command.env("NO_COLOR", "1").output().unwrap().stdout).unwrap()
        };
        let reply = entry(example(input), words(&format!("{flags} --json"))).unwrap();
        assert_eq!((&reply.text, &reply.json), (&printed(""), &printed("--json")));

        let json: Value = serde_json::from_str(&reply.json).unwrap();
        assert_eq!(json["verdict"], reply.verdict.to_string());
        let listed = json["findings"].as_array().into_iter().flatten();
        let messages = reply.findings.iter().map(|finding| finding.message.as_str());
        assert!(
            listed.map(|finding| finding["message"].as_str().unwrap()).eq(messages),
            "{name} {input}"
        );
        findings += reply.findings.len();
    }
    assert!(findings >= 2, "{findings}");
}

#[test]
fn what_gives_no_verdict_is_an_error() {
    for (input, flags, said) in [
        ("grpo-verl.sh", "--gpu h100 --emit-job", "no verdict"),
        ("adam-state.toml", "--gpus x", "--gpus"),
        ("adam-state.toml", "cluster.gpuz=4", "did you mean `gpus`"),
    ] {
        let error = embedded::check(example(input), words(flags)).unwrap_err();
        assert!(error.contains(said), "{error}");
    }
}
