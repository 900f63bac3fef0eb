//! Verdicts, findings and fixes.

use crate::{Job, assert_says, bytes, example};

const FAILING: [(&str, &str); 2] = [
    ("unsharded-reload", "fails: unsharded-reload at `onload actor` in 0"),
    ("adam-state", "fails: gpu-over-budget at `wake rollout.kv` in 2"),
];

#[test]
fn each_example_fails_as_it_says_and_its_repair_passes() {
    for (name, outcome) in FAILING {
        assert_eq!(Job::new(example(name)).outcome("check"), outcome);
        assert_eq!(Job::new(example(&format!("{name}-fixed"))).outcome("check"), "ok");
    }
}

#[test]
fn the_fix_that_a_finding_offers_passes() {
    for (name, _) in FAILING {
        let job = Job::new(example(name));
        let fixed = job.with_schedule(&job.json("check")["findings"][0]["fixed_schedule"]);
        assert_eq!(fixed.outcome("check"), "ok", "{name}");
    }
}

#[test]
fn a_finding_names_the_line_and_who_holds_the_memory_since_when() {
    assert_says(
        &Job::new(example("adam-state")).text("check"),
        &[
            "error[gpu-over-budget]",
            "job.toml:36:3",
            "14.2 GiB  actor.optimizer  since `step actor` (line 43) in step 1",
            "insert `offload actor.optimizer` before `wake rollout.kv` (line 36)",
        ],
    );
}

#[test]
fn every_byte_of_a_peak_has_a_holder_that_says_what_it_is() {
    let report = Job::new(example("adam-state-fixed")).json("check");
    let mut names = Vec::new();
    for phase in report["phases"].as_array().unwrap() {
        let holders = phase["holders"].as_array().unwrap();
        let sum: u64 = holders.iter().map(|holder| bytes(holder, "bytes")).sum();
        assert_eq!(sum, bytes(phase, "gpu_peak_bytes"), "{phase:#}");
        names.extend(holders.iter().map(|holder| holder["holder"].as_str().unwrap()));
    }
    assert!(names.contains(&"sync bucket") && !names.contains(&"buffers"), "{names:?}");
}

#[test]
fn an_unsharded_reload_is_refused_even_where_it_fits() {
    let outcome = Job::new(example("unsharded-reload")).outcome("check --gpu-memory 1TiB");
    assert_eq!(outcome, FAILING[0].1);
}

#[test]
fn the_job_in_the_manual_passes() {
    let manual = include_str!("../../../docs/job-files.md");
    let text = manual.split("```").find_map(|block| block.strip_prefix("toml")).unwrap();
    assert_eq!(Job::new(text).outcome("check"), "ok");
}

#[test]
fn only_the_high_end_not_fitting_is_at_risk() {
    let job = Job::new(example("adam-state-fixed"));
    let long = "check batch.tokens=[1024,131072]";
    assert_eq!(job.outcome(long), "at-risk: gpu-over-budget at `backward actor` in 1");
    assert_eq!(job.run(&format!("{long} --strict")).status.code(), Some(1));
    assert_eq!(job.run("check --strict").status.code(), Some(0));
}

#[test]
fn the_peak_is_the_least_gpu_that_fits() {
    // With no engine, nothing is a fraction of the GPU.
    let job = Job::new(
        r#"cluster = { gpus = 8, gpu_memory = "80GiB", floor = "1GiB" }
        models.actor.source = "Qwen/Qwen2.5-7B"
        schedule.init = ["load actor", "shard actor", "build-optimizer actor"]
        schedule.step = ["backward actor", "step actor"]"#,
    );
    let report = job.json("check");
    for (field, flag, rule) in [
        ("gpu_peak_bytes", "--gpu-memory", "gpu-over-budget"),
        ("host_peak_bytes", "--host-memory", "host-over-budget"),
    ] {
        let peak = bytes(&report, field);
        assert_eq!(job.outcome(&format!("check {flag} {peak}B")), "ok");
        assert_says(&job.outcome(&format!("check {flag} {}B", peak - 1)), &["fails", rule]);
    }
}

#[test]
fn a_rare_block_is_checked_in_the_step_that_it_first_runs() {
    let text = example("adam-state-fixed").replace(
        r#""generate rollout","#,
        r#""generate rollout", { every = 50, do = ["forward actor"] },"#,
    );
    assert_eq!(Job::new(text).outcome("check"), "fails: not-resident at `forward actor` in 50");
}

#[test]
fn an_engine_that_only_validates_needs_no_batch() {
    let text = example("adam-state-fixed");
    assert_eq!(
        Job::new(text.replace("generate rollout", "validate rollout")).outcome("check"),
        "ok"
    );
    assert_says(
        &Job::new(text.replace("generate rollout", "trim")).outcome("check"),
        &["phase-order"],
    );
}

#[test]
fn a_pool_with_no_model_is_pointed_out() {
    let report = Job::new(example("adam-state-fixed")).text("check --gpus 8 pools.spare.gpus=4");
    assert_says(&report, &["no model is on the GPUs of pool `spare`"]);
}
