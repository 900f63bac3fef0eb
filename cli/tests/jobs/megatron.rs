//! `check` and `plan` of jobs that Megatron trains.

use serde_json::Value;

use crate::{Job, assert_says, bytes, example};

const ACTOR: &str = "models.actor.megatron";
const JOB: &str = r#"
[cluster]
gpus = 8
gpu_memory = "80GiB"
allocator = "torch"
[batch]
tokens = 8192
[models.actor]
source = "Qwen/Qwen2.5-7B"
strategy = "megatron"
[models.actor.megatron]
pipeline_parallel = 4
"#;

/// `KEY=VALUE` words as arguments for the actor's table.
fn keys(assignments: &str) -> String {
    assignments.split_whitespace().map(|it| format!(" {ACTOR}.{it}")).collect()
}

fn stages(report: &Value) -> &[Value] {
    report["stages"].as_array().unwrap()
}

fn overrides(plan: &Value) -> String {
    let all = plan["layout"]["overrides"].as_array().into_iter().flatten();
    all.map(|it| format!(" {}", it.as_str().unwrap())).collect()
}

/// The peaks of the update on each stage, at the low and the high end.
fn updates(job: &Job, arguments: &str) -> Vec<[u64; 2]> {
    let report = job.json(&format!("check --gpu-memory 1TiB {arguments}"));
    let update = |stage: &Value| {
        let phases = stage["phases"].as_array().unwrap();
        let phase = phases.iter().find(|it| it["phase"] == "actor update").unwrap();
        [bytes(phase, "gpu_peak_bytes"), bytes(phase, "gpu_peak_high_bytes")]
    };
    stages(&report).iter().map(update).collect()
}

#[test]
fn the_example_passes_on_each_of_its_stages() {
    let report = Job::new(example("deepseek-v3-megatron")).json("check");
    assert_eq!((report["verdict"].as_str(), stages(&report).len()), (Some("ok"), 16));
}

#[test]
fn either_end_of_a_pipeline_can_be_the_one_that_overflows() {
    let job = Job::new(JOB);
    let recomputed = format!("batch.tokens=98304 {}", keys("recompute=uniform"));
    // The first stage has most micro-batches in flight, and the last has the logits.
    for (arguments, named) in [("batch.tokens=16384", "stage 0"), (&recomputed, "stage 3")] {
        let report = job.json(&format!("check {arguments}"));
        let worst = stages(&report).iter().filter(|it| it["verdict"] == "fails");
        let worst = worst.max_by_key(|it| bytes(it, "short_bytes")).unwrap();
        assert_eq!(worst["name"], named);
        assert_eq!(report["worst_overflow"]["group"], named);
        assert_eq!(worst["short_bytes"], report["worst_overflow"]["short_bytes"]);

        let text = job.text(&format!("check {arguments} --html page.html"));
        let row = text.lines().find(|line| line.starts_with(&format!("  {named} "))).unwrap();
        assert_says(row, &["<- ", "short in actor update"]);
        assert_says(text.lines().next().unwrap(), &[named]);
        let page = std::fs::read_to_string(job.path("page.html")).unwrap();
        let row = page.lines().find(|line| line.starts_with(&format!("<tr><td>{named}"))).unwrap();
        assert_says(row, &[r#"class="fails""#, "short in actor update"]);
    }
}

#[test]
fn pipelines_of_different_depths_have_a_row_for_each_pair_of_stages() {
    let job = Job::new(format!("{JOB}[models.ref]\nstrategy = \"megatron\""));
    let report = job.json("check --gpus 28 models.ref.megatron.pipeline_parallel=7");
    assert_eq!(stages(&report).len(), 4 + 7 - 1);
}

#[test]
fn the_load_on_experts_widens_only_the_high_end() {
    let job = Job::new(JOB.replace("Qwen2.5-7B", "Qwen3-30B-A3B"));
    let first = |more: &str| updates(&job, &keys(&format!("expert_parallel=2 {more}")))[0];
    let (unknown, balanced) = (first(""), first("expert_load=1"));
    assert_eq!(unknown[0], balanced[0]);
    assert!(unknown[1] > balanced[1]);
}

#[test]
fn an_optimizer_on_the_cpu_leaves_the_gpu_for_the_host() {
    let job = Job::new(JOB);
    let offload = keys("precision_aware_optimizer=true optimizer_offload=1");
    assert!(updates(&job, &offload)[0][0] < updates(&job, "")[0][0]);
    let host = bytes(&job.json(&format!("check --gpu-memory 1TiB {offload}")), "host_peak_bytes");
    assert!(host >= 16 * 7_615_616_512, "{host}");
}

#[test]
fn a_layout_that_does_not_divide_is_named_and_planned_anew() {
    let job = Job::new(JOB);
    for (layout, expected) in [
        ("context_parallel=3", "tensor, context and pipeline sizes, 1 x 3 x 4"),
        ("expert_tensor_parallel=4", "expert-tensor, expert and pipeline sizes, 4 x 1 x 4"),
        ("pipeline_parallel=1 tensor_parallel=8", "28 attention heads"),
        ("pipeline_parallel=8", "28 layers"),
    ] {
        let layout = keys(layout);
        assert_says(&job.text(&format!("check {layout}")), &["error[indivisible]", expected]);
        let changes = overrides(&job.json(&format!("plan {layout}")));
        assert_eq!(job.outcome(&format!("check {layout} {changes}")), "ok", "{changes}");
    }
}

#[test]
fn a_layout_that_fits_is_kept() {
    let plan = Job::new(JOB).json("plan batch.tokens=2048");
    assert_eq!((plan["verdict"].as_str(), &plan["layout"]), (Some("ok"), &Value::Null));
}

#[test]
fn the_search_finds_a_layout_whenever_a_plain_one_fits() {
    let job = Job::new(JOB);
    let leanest = "recompute=uniform precision_aware_optimizer=true optimizer_offload=1";
    let sizes = [[4, 1, 2], [4, 2, 1], [2, 1, 4], [2, 2, 2], [2, 4, 1], [1, 1, 8], [1, 4, 2]];
    let mut verdicts = Vec::new();
    for gib in [8, 16, 20, 28, 48] {
        let memory = format!("--gpu-memory {gib}GiB");
        let fits = |[tp, pp, cp]: [u32; 3]| {
            let layout = format!(
                "{leanest} tensor_parallel={tp} pipeline_parallel={pp} context_parallel={cp}"
            );
            job.outcome(&format!("check {memory} {}", keys(&layout))) == "ok"
        };
        let plan = job.json(&format!("plan {memory}"));
        let verdict = plan["verdict"].as_str().unwrap().to_owned();
        assert!(verdict == "ok" || !sizes.into_iter().any(fits), "{gib} GiB");
        if verdict == "fails" {
            assert_says(&plan["notes"].to_string(), &["no Megatron layout"]);
        } else {
            let arguments = format!("check {memory} {}", overrides(&plan));
            assert_eq!(job.with_schedule(&plan["schedule"]).json(&arguments)["verdict"], verdict);
        }
        verdicts.push(verdict);
    }
    assert_eq!([&verdicts[0], &verdicts[4]], ["fails", "ok"]);
}

#[test]
fn the_fewest_gpus_fit_and_one_fewer_do_not() {
    let job = Job::new(JOB);
    let plan = job.json("plan --gpu-memory 32GiB --fewest-gpus");
    assert_eq!(job.outcome(&format!("check --gpu-memory 32GiB {}", overrides(&plan))), "ok");
    let fewer = bytes(&plan["layout"], "gpus") - 1;
    assert_ne!(job.json(&format!("plan --gpu-memory 32GiB --gpus {fewer}"))["verdict"], "ok");
}
