//! `explore`

use std::fs;

use crate::{Job, assert_says, bytes, example};

/// One move, and five that may be inserted.
const SMALL: &str = r#"
cluster = { gpus = 2, gpu_memory = "80GiB" }
models.ref.source = "HuggingFaceTB/SmolLM2-135M-Instruct"
schedule = { init = ["load ref", "shard ref"], step = ["forward ref"] }
"#;

#[test]
fn every_order_within_one_change_is_counted_once() {
    let report = Job::new(SMALL).json("explore --changes 1");
    // As given, one drop, one shift, and five moves in five places, of which two are one order.
    assert_eq!(["orders", "exhaustive_changes", "sampled"].map(|f| bytes(&report, f)), [27, 1, 0]);
    let breaches = report["counterexamples"].as_array().unwrap();
    let failing: u64 = breaches.iter().map(|breach| bytes(breach, "orders")).sum();
    assert_eq!(bytes(&report, "safe") + failing, 27);
    let reload = breaches.iter().find(|breach| breach["rule"] == "unsharded-reload").unwrap();
    assert_eq!(reload["changes"][0], "insert `onload ref` before `shard ref` in init");
    assert_says(
        reload["job"].as_str().unwrap(),
        &["init = [\n  \"load ref\",\n  \"onload ref\",\n]\nstep = [\n]"],
    );
}

#[test]
fn check_reproduces_every_counterexample_and_passes_the_cheapest_order() {
    let job = Job::new(example("adam-state-fixed"));
    let report = job.json("explore --orders 600 --out found");
    let breaches = report["counterexamples"].as_array().unwrap();
    assert!(breaches.len() >= 6, "{report:#}");
    let written = |name: &str| Job::new(fs::read(job.path(&format!("found/{name}.toml"))).unwrap());
    for breach in breaches {
        let [rule, transition] =
            ["rule", "transition"].map(|field| breach[field].as_str().unwrap());
        let expected = format!("fails: {rule} at `{transition}` in {}", breach["step"]);
        assert_eq!(written(rule).outcome("check"), expected);
    }
    let cheapest = written("cheapest").json("check");
    assert_eq!(cheapest["verdict"], "ok");
    assert_eq!(cheapest["moved_bytes_per_step"], report["cheapest"]["moved_bytes_per_step"]);
}

#[test]
fn a_needless_round_trip_is_found() {
    let job = Job::new(
        SMALL.replace(r#"["forward ref"]"#, r#"["onload ref", "forward ref", "offload ref"]"#),
    );
    let text = job.text("explore --changes 1");
    assert_says(
        &text,
        &["cheapest: the order where you drop `offload ref` at the end of step", "it moves 0 B"],
    );
}

#[test]
fn a_sample_depends_on_its_seed_alone() {
    let job = Job::new(SMALL);
    let sample = |seed| job.json(&format!("explore --changes 5 --orders 100 --seed {seed}"));
    assert_eq!(["orders", "sampled"].map(|field| bytes(&sample(1), field)), [100, 73]);
    assert_eq!(sample(1), sample(1));
    assert_ne!(sample(1), sample(2));
}

#[test]
fn only_its_own_files_are_overwritten() {
    let job = Job::new(SMALL);
    let arguments = "explore --changes 0 --out .";
    assert!(job.run(arguments).status.success() && job.run(arguments).status.success());
    fs::write(job.path("cheapest.toml"), SMALL).unwrap();
    assert_says(&job.refusal(arguments), &["cheapest.toml would be overwritten"]);
}
