//! Schedules that the command writes, and its advice when nothing fits.

use crate::{Job, assert_says, bytes, example};

#[test]
fn a_plan_passes_check_with_the_same_figures() {
    for name in ["ppo-planned", "smollm2-ppo", "adam-state", "unsharded-reload"] {
        let job = Job::new(example(name));
        let plan = job.json("plan");
        let check = job.with_schedule(&plan["schedule"]).json("check");
        assert_eq!(check["verdict"], "ok", "{name}");
        for field in ["gpu_peak_bytes", "host_peak_bytes", "moved_bytes_per_step"] {
            assert_eq!(bytes(&check, field), bytes(&plan, field), "{name}: {field}");
        }
        assert!(bytes(&plan, "moved_bytes_per_step") < bytes(&plan, "eager_moved_bytes_per_step"));
    }
}

#[test]
fn the_printed_schedule_can_be_pasted_into_the_job() {
    let text = example("ppo-planned");
    let printed = Job::new(&text).text("plan");
    let (schedule, rest) = printed.split_once("\n\n").unwrap();
    assert_says(rest, &["this plan", "offloading after every use"]);
    assert_eq!(Job::new(text + schedule).outcome("check"), "ok");
}

#[test]
fn the_main_example_needs_its_offloads_and_a_larger_gpu_needs_none() {
    let job = Job::new(example("smollm2-ppo"));
    assert_ne!(bytes(&job.json("plan"), "moved_bytes_per_step"), 0);
    assert_eq!(bytes(&job.json("plan --gpu-memory 80GiB"), "moved_bytes_per_step"), 0);
}

#[test]
fn a_plan_in_chunks_moves_less_and_passes_check_with_the_same_figures() {
    let job = Job::new(example("ppo-planned"));
    let chunks = "cluster.offload_chunk=64MiB";
    for memory in ["48GiB", "64GiB", "80GiB"] {
        let whole = job.json(&format!("plan --gpu-memory {memory}"));
        let plan = job.json(&format!("plan --gpu-memory {memory} {chunks}"));
        let planned = job.with_schedule(&plan["schedule"]);
        let check = planned.json(&format!("check --gpu-memory {memory} {chunks}"));
        assert_eq!(check["verdict"], whole["verdict"], "{memory}");
        let moved = |report| bytes(report, "moved_bytes_per_step");
        assert!(moved(&check) == moved(&plan) && moved(&plan) < moved(&whole), "{plan:#}");
        assert_says(&planned.text("check"), &["mode-conflict", "no `offload_chunk`"]);
    }
}

const SECONDS: &str = r#"
[seconds]
"sync actor rollout" = 2
"generate rollout" = 60
"forward reward" = 2
"forward ref" = 4
"forward actor" = 4
"forward critic" = 4
"backward critic" = 12
"backward actor" = 12.5
"#;

#[test]
fn with_the_times_of_the_work_moves_are_hidden() {
    let (plain, timed) = (example("ppo-planned"), example("ppo-planned") + SECONDS);
    for more in
        ["", "cluster.offload_chunk=64MiB", "--gpu-memory 64GiB cluster.offload_chunk=64MiB"]
    {
        let [before, plan] =
            [&plain, &timed].map(|job| Job::new(job).json(&format!("plan {more}")));
        let check =
            Job::new(&timed).with_schedule(&plan["schedule"]).json(&format!("check {more}"));
        assert_eq!(check["verdict"], before["verdict"], "{more}");
        let waited = |it: &serde_json::Value| it["waited_seconds_per_step"].as_f64().unwrap();
        assert!(waited(&plan) < waited(&before) * 0.7, "{more}: {plan:#}");
    }
}

#[test]
fn blocks_and_saves_can_stand_among_hidden_moves() {
    let work = r#"[schedule]
        work = ["sync actor rollout", "generate rollout", { maybe = ["validate rollout"] },
          "forward ref", "forward critic", { repeat = 3, do = ["backward critic", "step critic"] },
          { repeat = 2, do = ["backward actor", "clip actor", "step actor"] },
          { every = 5, do = ["save actor"] }]"#;
    let text = example("ppo-planned").replace("[models.critic]\nclip = 1.0", "[models.critic]");
    let plan = Job::new(text + SECONDS + work).json("plan cluster.offload_chunk=64MiB");
    assert_eq!(plan["verdict"], "ok");
    assert_says(&plan["schedule"]["step"].to_string(), &["async", "wait"]);
}

#[test]
fn only_work_has_seconds() {
    for (line, said) in [
        ("'offload actor' = 1", "is a move"),
        ("'forward actr' = 1", "unknown model"),
        ("'forward actor' = -1", "from 0 to"),
        ("'forward actor' = nan", "from 0 to"),
    ] {
        let job = Job::new(example("ppo-planned") + "[seconds]\n" + line);
        assert_says(&job.refusal("plan"), &[said]);
    }
    let job = Job::new(example("ppo-planned") + "[seconds]\n'validate rollout' = 1");
    assert_says(&job.text("plan"), &["`validate rollout`, which no step does"]);
}

#[test]
fn chunks_are_counted_and_not_too_many() {
    let job = Job::new(example("ppo-planned"));
    let tiny = "plan cluster.offload_chunk=4KiB cluster.granule=4KiB";
    assert_says(&job.refusal(tiny), &["65,535 chunks", "`offload_chunk`"]);
    for count in ["0", "65536", "1GiB"] {
        let step = format!("[schedule]\nstep = ['offload actor chunks={count}']");
        let job = Job::new(example("ppo-planned") + &step);
        assert_says(&job.refusal("check"), &[count, "from 1 to 65535"]);
    }
}

#[test]
fn when_nothing_fits_it_names_the_phase_and_changes_that_do() {
    let job = Job::new(example("ppo-planned"));
    let small = "plan --gpu-memory 32GiB";
    assert_says(&job.text(small), &["nothing fits", "short"]);
    let report = job.json(small);
    assert_eq!(report["verdict"], "fails");
    assert_says(report["shortfall"]["phase"].as_str().unwrap(), &["update"]);
    let changes = report["adjustments"].as_array().unwrap();
    assert!(!changes.is_empty(), "{report:#}");
    for change in changes {
        let overrides = change["overrides"].as_array().unwrap().iter().flat_map(|it| it.as_str());
        let changed = format!("{small} {}", overrides.collect::<Vec<_>>().join(" "));
        assert_eq!(job.json(&changed)["verdict"], change["verdict"], "{changed}");
    }
}

#[test]
fn seconds_follow_the_rates_of_the_link() {
    let job = Job::new(example("ppo-planned"));
    let report = job.json("plan cluster.upload_rate=1GB/s cluster.download_rate=1GB/s");
    let seconds = report["moved_seconds_per_step"].as_f64().unwrap();
    assert!((seconds - bytes(&report, "moved_bytes_per_step") as f64 / 1e9).abs() < 1e-6);
}

/// An actor whose engine takes most of a GPU.
fn tight(schedule: &str) -> Job {
    Job::new(format!(
        r#"cluster = {{ gpus = 8, gpu_memory = "40GiB" }}
        models.actor.source = "Qwen/Qwen2.5-7B"
        models.rollout = {{ tensor_parallel = 2, memory_fraction = 0.9 }}
        {schedule}"#
    ))
}

#[test]
fn what_a_step_leaves_behind_is_planned_for() {
    let accumulates = tight(
        r#"schedule.work = ["sync actor rollout", "generate rollout", "backward actor",
        { every = 2, do = ["step actor"] }]"#,
    );
    assert_eq!(accumulates.outcome("plan"), "ok");
    let keeps_its_cache = tight(
        r#"schedule.work = ["sync actor rollout keep-kv", "generate rollout", "backward actor", "step actor"]"#,
    );
    assert_eq!(keeps_its_cache.outcome("plan --gpu-memory 1TiB"), "ok");
    let never_syncs =
        tight(r#"schedule.work = ["generate rollout", "backward actor", "step actor"]"#);
    assert_says(&never_syncs.outcome("plan"), &["fails: stale-rollout"]);
}

#[test]
fn a_reward_server_scores_and_is_neither_synced_nor_asked_to_generate() {
    let job = tight(
        r#"models.reward = { engine = "vllm", source = "Qwen/Qwen2.5-0.5B", memory_fraction = 0.3 }"#,
    );
    let report = job.json("plan");
    let step = report["schedule"]["step"].to_string();
    assert_says(&step, &["forward reward", "sleep reward"]);
    assert!(!step.contains("sync actor reward") && !step.contains("generate reward"), "{step}");
    assert_eq!((&report["verdict"], &report["warnings"]), (&"ok".into(), &serde_json::json!([])));
}

#[test]
fn a_save_does_not_copy_what_is_about_to_be_offloaded() {
    let work = r#"schedule.work = ["sync actor rollout", "generate rollout", "backward actor", "step actor""#;
    let [without, with] =
        ["]", r#", "save actor"]"#].map(|end| tight(&format!("{work}{end}")).json("plan"));
    let optimizer = 2 * 7_615_616_512 * 4 / 8;
    let extra = bytes(&with, "moved_bytes_per_step") - bytes(&without, "moved_bytes_per_step");
    assert!(extra < optimizer && with["exact"] == true, "{with:#}");
}

#[test]
fn an_engine_too_large_for_one_gpu_is_spread() {
    let job = tight("");
    for gpus in [32, 8] {
        let large = format!(
            "plan --gpus {gpus} --gpu-memory 80GiB --model actor=Qwen/Qwen2.5-72B models.rollout={{}}"
        );
        let report = job.json(&large);
        assert_says(&report["adjustments"].to_string(), &["models.rollout.tensor_parallel=4"]);
    }
}
