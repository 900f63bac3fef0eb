//! Programs that read format 1 of the JSON keep working.
//!
//! `tests/reports` has what releases printed, with the completion script cut short. Never
//! change those files. For a new case or field, add one: each run leaves today's reports in
//! `target/tmp/reports`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use shardlock_tests::double::Double;

use crate::{Job, PROGRAM, example, help, tiny};

const VERL: &str = "run.sh --gpu h100 --from verl@0.6 --vllm 0.10";

/// Each fixture's name, and its command. They run in this order, in one folder.
const CASES: [(&str, &str); 26] = [
    ("check", "check adam-state.toml"),
    ("check-launch", "check VERL"),
    ("check-launch-fault", "check VERL data.train_batch_size=66"),
    ("check-launch-at-risk", "check VERL --env GPUS=8 data.max_response_length=7000"),
    ("check-emit-job", "check VERL --emit-job"),
    ("plan", "plan adam-state-fixed.toml"),
    ("plan-shortfall", "plan adam-state.toml --gpu-memory 24GiB"),
    ("plan-launch", "plan VERL"),
    ("rehearse", "rehearse job.toml --backend host --steps 1 --journals journals"),
    ("rehearse-refused", "rehearse job.toml --gpu-memory 64KiB"),
    ("replay", "replay journals"),
    ("replay-diverged", "replay journals/rank-0.journal init/rank-1.journal torn.journal"),
    ("inspect", "inspect tiny --shards 2 --tokens 16"),
    ("export", "export run/actor exported --base tiny"),
    ("explore", "explore adam-state-fixed.toml --orders 300"),
    ("explain", "explain stale-kv"),
    ("explain-all", "explain"),
    ("doctor", "doctor --sample 1MiB"),
    ("completions", "completions elvish"),
    ("error", "check job.toml cluster.gpu=4"),
    ("error-usage", "check --gpus x"),
    ("check-log", "check train.log"),
    ("check-all", "check --all run.sh --gpu h100"),
    ("check-stages", "check deepseek-v3-megatron.toml"),
    ("plan-fewest-gpus", "plan VERL --fewest-gpus"),
    ("replay-guard", "replay guard"),
];

fn folder() -> Job {
    let job = tiny::trained();
    for name in ["adam-state", "adam-state-fixed", "deepseek-v3-megatron"] {
        fs::write(job.path(&format!("{name}.toml")), example(name)).unwrap();
    }
    fs::write(job.path("run.sh"), include_str!("../../../examples/grpo-verl.sh")).unwrap();
    fs::write(job.path("train.log"), include_str!("../../../examples/out-of-memory.log")).unwrap();
    fs::create_dir(job.path("guard")).unwrap();
    fs::write(job.path("guard/actor.journal"), include_bytes!("../guard-2/actor.journal")).unwrap();
    job.json("rehearse --backend host --steps 0 --journals init");
    let journal = fs::read(job.path("init/rank-0.journal")).unwrap();
    fs::write(job.path("torn.journal"), [&journal[..], &[7]].concat()).unwrap();
    job
}

fn run(job: &Job, arguments: &str) -> Value {
    let double = Double::cards(2);
    let mut program = double.command(PROGRAM);
    program.args(arguments.replace("VERL", VERL).split(' ')).arg("--json");
    let output = job.confine(&mut program).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

/// The path of a field of `old` that `new` lacks, or has with another type.
fn lost(old: &Value, new: &Value) -> Option<String> {
    let here = |is_kept: bool| (!is_kept).then(String::new);
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old.iter().find_map(|(key, old)| {
            let rest = new.get(key).map_or(here(false), |new| lost(old, new))?;
            Some(format!(".{key}{rest}"))
        }),
        // A corrected value may change a list's length and order.
        (Value::Array(old), Value::Array(new)) => old.iter().find_map(|old| {
            let losses = new.iter().map(|new| lost(old, new)).collect::<Option<Vec<_>>>()?;
            Some(format!("[]{}", losses.first().map_or("", String::as_str)))
        }),
        (Value::Null, _) => None,
        (Value::Number(old), Value::Number(new)) => here(old.is_f64() == new.is_f64()),
        _ => here(std::mem::discriminant(old) == std::mem::discriminant(new)),
    }
}

fn field_names(value: &Value, names: &mut BTreeSet<String>) {
    for (name, inner) in value.as_object().into_iter().flatten() {
        names.insert(name.clone());
        // These are keyed by the job's own names, or are written as in a job file.
        if !["weights", "schedule", "fixed_schedule"].contains(&name.as_str()) {
            field_names(inner, names);
        }
    }
    for item in value.as_array().into_iter().flatten() {
        field_names(item, names);
    }
}

#[test]
fn every_field_of_format_1_is_still_there_and_in_the_manual() {
    let job = folder();
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join("reports");
    fs::create_dir_all(&kept).unwrap();
    let reports = CASES.map(|(name, arguments)| {
        let file = format!("{name}.json");
        let today = run(&job, arguments);
        fs::write(kept.join(&file), format!("{today}\n")).unwrap();
        (file, today)
    });
    let mut names = BTreeSet::new();
    for (file, today) in reports {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reports").join(&file);
        let first: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        assert_eq!((&first["format"], &today["format"]), (&json!(1), &json!(1)), "{file}");
        assert_eq!(lost(&first, &today), None, "{file}: {today:#}");
        field_names(&today, &mut names);
    }
    let (_, manual) = include_str!("../../../docs/commands.md").split_once("## JSON").unwrap();
    names.retain(|name| !manual.contains(&format!("`{name}`")));
    assert!(names.is_empty(), "docs/commands.md lacks {names:?}");
}

/// `tests/guard-2` is what release 0.2 left of a Trinity-RFT run that skipped a sync. Never change it.
#[test]
fn the_journal_and_the_measurements_of_a_guard_still_open() {
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/guard-2");
    let json = |words: &[&str]| -> Value {
        let output = std::process::Command::new(PROGRAM).args(words).arg("--json").output();
        serde_json::from_slice(&output.unwrap().stdout).unwrap()
    };
    let finding = &json(&["replay", stored])["findings"][0];
    assert_eq!((&finding["rule"], &finding["step"]), (&json!("stale-rollout"), &json!(4)));

    let launch = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/grpo-verl.sh");
    let report = json(&["check", launch, "--gpu", "h100", "--journals", stored]);
    assert!(report["assumptions"].to_string().contains("average 8 tokens"), "{report:#}");
}

#[test]
fn every_command_has_a_fixture() {
    for command in help::commands() {
        assert!(CASES.iter().any(|(name, _)| *name == command), "{command}");
    }
}

#[test]
fn a_field_that_goes_or_changes_its_type_is_noticed() {
    let old = json!({ "a": 1, "b": [{ "c": "x" }], "d": null });
    for (new, expected) in [
        (json!({ "a": 2, "b": [7, { "c": "y", "e": 0 }], "d": 1, "f": 0 }), None),
        (json!({ "a": 1.0, "b": [{ "c": "x" }], "d": null }), Some(".a")),
        (json!({ "a": 1, "b": [{ "c": null }], "d": null }), Some(".b[].c")),
        (json!({ "a": 1, "b": [], "d": null }), Some(".b[]")),
        (json!({ "a": 1, "b": [{ "c": "x" }] }), Some(".d")),
    ] {
        assert_eq!(lost(&old, &new).as_deref(), expected, "{new}");
    }
}
