//! `shardlock explain`, and its examples as `shardlock check` sees them.

#![cfg(test)]

use std::process::Command;

use serde_json::Value;
use shardlock_core::Rule;

fn shardlock(arguments: &[&str]) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_shardlock")).args(arguments).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn json(arguments: &[&str]) -> Value {
    serde_json::from_str(&shardlock(&[arguments, &["--json"]].concat()).1).unwrap()
}

#[test]
fn check_agrees_with_every_example() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("job.toml");
    let check = |text: &Value| {
        std::fs::write(&path, text.as_str().unwrap()).unwrap();
        json(&["check", path.to_str().unwrap()])
    };
    for rule in Rule::ALL {
        let example = &json(&["explain", rule.name()])["example"];
        assert_eq!(check(&example["passing"])["verdict"], "ok", "{rule}");
        let failing = check(&example["failing"]);
        if matches!(rule, Rule::RanksDiverge | Rule::LedgerMismatch) {
            assert_eq!(failing["verdict"], "ok", "only a running job breaks {rule}");
            continue;
        }
        let finding = &failing["findings"][0];
        assert_eq!(finding["rule"], rule.name());
        assert_eq!(finding["transition"], example["transition"], "{rule}");
        assert_eq!(finding["step"], example["step"], "{rule}");
    }
}

#[test]
fn the_text_shows_both_sides_and_the_refusal() {
    let (status, text) = shardlock(&["explain", "Stale_KV"]);
    assert_eq!(status, Some(0));
    assert!(text.contains("-  \"sync actor rollout keep-kv\",\n  +  \"sync actor rollout\","));
    assert!(text.contains("It fails at `generate rollout` in step 2"), "{text}");
}

#[test]
fn a_misspelt_rule_gets_a_suggestion() {
    let (status, text) = shardlock(&["explain", "stale-rolout"]);
    assert_eq!(status, Some(2));
    assert!(text.contains("stale-rollout"), "{text}");
}
