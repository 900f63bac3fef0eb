//! Real bytes, on the host and over the driver double.

use std::fs;
use std::process::Command;

use serde_json::Value;
use shardlock_tests::double::Double;

use crate::{Job, PROGRAM, assert_says, bytes, example, report, tiny};

/// The main example's schedule, on the tiny model.
fn written() -> Job {
    let text = example("smollm2-ppo").replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny");
    tiny::job(&text.replace("1792MiB", "96MiB").replace("32MiB", "64KiB"))
}

/// No schedule, and a GPU that cannot keep everything.
fn planned() -> Job {
    tiny::job(
        r#"cluster = { gpus = 2, gpu_memory = "3584KiB" }
        batch.tokens = 16
        models.actor = { source = "tiny", clip = 1.0 }
        models.ref = {}
        models.critic = {}
        models.rollout = { memory_fraction = 0.6, sync_bucket = "64KiB" }"#,
    )
}

#[track_caller]
fn assert_as_predicted(report: &Value) {
    assert_eq!(report["verdict"], "ok", "{report:#}");
    assert_ne!(bytes(report, "verified_bytes"), 0);
    for phase in report["measured_phases"].as_array().unwrap().iter().chain([report]) {
        let [predicted, measured] =
            ["gpu_peak_bytes", "measured_gpu_peak_bytes"].map(|field| bytes(phase, field));
        assert!(measured <= predicted && measured * 100 >= predicted * 98, "{phase:#}");
    }
    let moved = bytes(report, "measured_moved_bytes_per_step");
    assert_eq!(moved, bytes(report, "moved_bytes_per_step"));
}

#[test]
fn both_backends_meet_the_prediction_and_end_with_the_same_weights() {
    let job = written();
    let host = job.json("rehearse --backend host");
    assert_as_predicted(&host);
    // With one GPU, the ranks share it.
    for cards in [2, 1] {
        let double = Double::cards(cards);
        let cuda = report(&job.run_as(double.command(PROGRAM), "rehearse --json"));
        assert_as_predicted(&cuda);
        assert!(cuda["backend"] == "cuda" && cuda["driver_double"] == true, "{cuda:#}");
        assert_eq!(cuda["weights"], host["weights"]);
    }
    assert_ne!(job.json("rehearse --backend host --steps 2")["weights"], host["weights"]);
}

#[test]
fn a_planned_job_moves_exactly_what_the_plan_said() {
    let job = planned();
    let plan = job.json("plan");
    let run = job.json("rehearse --backend host");
    assert_as_predicted(&run);
    assert_ne!(bytes(&plan, "moved_bytes_per_step"), 0);
    assert_eq!(run["measured_moved_bytes_per_step"], plan["moved_bytes_per_step"]);
    let roomy = job.json("rehearse --backend host --gpu-memory 64MiB");
    assert_eq!(bytes(&roomy, "measured_moved_bytes_per_step"), 0);
    assert_eq!(roomy["weights"], run["weights"]);
}

#[test]
fn every_layout_meets_its_prediction() {
    let job = planned();
    for settings in [
        "--gpus 1",
        "--gpus 3",
        "--gpus 4 models.actor.shards=2 models.rollout.tensor_parallel=2",
        "--gpus 4 models.rollout.tensor_parallel=4",
        "--gpus 4 pools.engines.gpus=2 models.rollout.pool=engines",
        "models.actor.lora_rank=4",
        "models.actor.dtype=bf16 models.ref.dtype=fp16",
        "models.actor.streamed=true models.ref.streamed=true",
        "models.critic.streamed_optimizer=true",
        "--weights generated",
    ] {
        println!("{settings}");
        assert_as_predicted(
            &job.json(&format!("rehearse --backend host --gpu-memory 6MiB {settings}")),
        );
    }
}

#[test]
fn reloads_buffers_deferred_gradients_and_a_copied_reference_run() {
    let text = r#"cluster = { gpus = 2, gpu_memory = "6MiB" }
        batch.tokens = 16
        models.actor.source = "tiny"
        models.ref = {}
        models.rollout = { sync_bucket = "64KiB", derived_buffers = true }
        schedule.init = [
          "load actor", "shard actor", "build-optimizer actor", "load ref by=shard", "onload ref",
          "sync actor ref", "start rollout weights=dummy", "reload rollout", "validate rollout",
        ]
        schedule.step = [
          "generate rollout", "sleep rollout level=2", "forward ref",
          "backward actor defer", "backward actor", "step actor",
          "wake rollout", "rebuild-buffers rollout", "sync actor rollout",
        ]"#;
    assert_as_predicted(&tiny::job(text).json("rehearse --backend host"));
}

#[test]
fn a_merged_adapter_reaches_an_engine_and_a_reference_on_both_backends() {
    let job = tiny::job(
        r#"cluster = { gpus = 2, gpu_memory = "96MiB" }
        batch.tokens = 16
        models.actor = { source = "tiny", lora_rank = 4 }
        models.ref.refreshed = true
        models.rollout = { memory_fraction = 0.1 }
        schedule.init = [
          "load ref", "shard ref", "load actor", "shard actor", "build-optimizer actor", "start rollout",
        ]
        schedule.step = [
          "generate rollout", "backward actor", "step actor", "sync actor ref", "forward ref",
          "merge actor", "sync actor rollout only=weights", "unmerge actor", "validate rollout",
          "sync actor rollout", "save actor", "reload rollout from=checkpoint",
        ]"#,
    );
    let host = job.json("rehearse --backend host");
    let cuda = report(&job.run_as(Double::cards(2).command(PROGRAM), "rehearse --json"));
    assert_as_predicted(&host);
    assert_as_predicted(&cuda);
    assert_eq!(cuda["weights"], host["weights"]);
}

#[test]
fn a_phase_that_reads_a_streamed_model_moves_what_was_predicted() {
    let job = tiny::job(
        r#"cluster = { gpus = 1, gpu_memory = "32MiB" }
        models.actor = { source = "tiny", streamed = true }
        phases.export = { reads = ["actor"] }
        schedule.init = ["load actor by=shard"]
        schedule.step = ["run export"]"#,
    );
    let report = job.json("rehearse --backend host");
    assert_as_predicted(&report);
    assert_ne!(bytes(&report, "measured_moved_bytes_per_step"), 0);
}

#[cfg(unix)]
#[test]
fn a_signal_leaves_no_temporary_checkpoints() {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Stdio;

    let job = tiny::job(
        r#"cluster = { gpus = 2, gpu_memory = "6MiB" }
        batch.tokens = 16
        models.actor.source = "tiny"
        schedule.init = ["load actor", "shard actor", "build-optimizer actor"]
        schedule.step = ["backward actor", "step actor", "save actor staged"]"#,
    );
    let temporary = job.path("temporary");
    fs::create_dir(&temporary).unwrap();
    let folders = || fs::read_dir(&temporary).unwrap().map(|entry| entry.unwrap().path());
    for signal in [2, 15] {
        let mut program = Command::new(PROGRAM);
        program.args("rehearse job.toml --backend host --steps 100000".split(' '));
        program.env("TMPDIR", &temporary).stdout(Stdio::null());
        let mut child = job.confine(&mut program).spawn().unwrap();
        while !folders().any(|folder| folder.join("actor").exists()) {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        // `timeout` sends its signal twice.
        let kill = format!("kill -{signal} {0} && kill -{signal} {0}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert_eq!(folders().count(), 0);
    }
}

#[cfg(unix)]
#[test]
fn no_control_character_in_a_path_reaches_what_export_prints() {
    let job = tiny::trained();
    let [from, to] = ["run\x1b[2J\u{9b}", "out\x1b]0;title\x07\r\n"];
    fs::rename(job.path("run"), job.path(from)).unwrap();
    // The second time, the folder exists and the error names it.
    for status in [0, 2] {
        let mut program = Command::new(PROGRAM);
        program.args(["export", &format!("{from}/actor"), to, "--base", "tiny"]);
        program.env("CLICOLOR_FORCE", "1");
        let output = job.confine(&mut program).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains("0;title"), "{text:?}");
        for raw in ["\x1b[2J", "\u{9b}", "\x1b]", "\x07", "\r"] {
            assert!(!text.contains(raw), "{text:?}");
        }
        assert!(status == 2 || text.lines().count() == 1, "{text:?}");
    }
}

#[test]
fn a_job_that_fails_its_check_runs_nothing() {
    let job = written();
    fs::remove_file(job.path("tiny/model.safetensors")).unwrap();
    let report = job.json("rehearse --gpu-memory 1MiB");
    assert!(report["verdict"] == "fails" && report["verified_bytes"] == 0, "{report:#}");
}

#[test]
fn without_a_gpu_cuda_is_an_error_and_auto_says_why_it_took_the_host() {
    let job = written();
    let double = Double::cards(0);
    let refused = job.run_as(double.command(PROGRAM), "rehearse --backend cuda");
    assert_eq!(refused.status.code(), Some(2));
    assert_says(&String::from_utf8_lossy(&refused.stderr), &["--backend host"]);
    let auto = report(&job.run_as(double.command(PROGRAM), "rehearse --steps 0 --json"));
    assert_eq!(auto["backend"], "host");
    assert_says(auto["backend_reason"].as_str().unwrap(), &["CUDA is not usable"]);
}

#[test]
fn bad_weight_files_are_named() {
    let job = written();
    let config = job.path("tiny/config.json");
    let weights = job.path("tiny/model.safetensors");
    let refusal = || job.refusal("rehearse --backend host");

    fs::write(&config, tiny::CONFIG.replace("172", "176")).unwrap();
    assert_says(&refusal(), &["model.safetensors", "mlp.", "172", "176"]);
    fs::write(&config, tiny::CONFIG.replace("qwen2", "llama")).unwrap();
    assert_says(&job.text("rehearse --backend host --steps 0"), &["proj.bias", "no place for"]);
    fs::write(&config, tiny::CONFIG).unwrap();

    let whole = fs::read(&weights).unwrap();
    for kept in [whole.len() - 1, 100, 0] {
        fs::write(&weights, &whole[..kept]).unwrap();
        assert_says(&refusal(), &["model.safetensors", "again"]);
    }
    fs::remove_file(&weights).unwrap();
    assert_says(&refusal(), &["tiny", "safetensors"]);
}

#[test]
fn journals_of_different_runs_are_never_mixed() {
    let job = planned();
    let run = |flags: &str| format!("rehearse --backend host --gpu-memory 6MiB --steps 0 {flags}");
    job.json(&run("--gpus 3 --journals three"));
    job.json(&run("--journals two"));
    assert_says(&job.refusal(&run("--journals three")), &["rank-2.journal", "more ranks"]);
    let replay = |paths: [&str; 2]| {
        let output = Command::new(PROGRAM)
            .arg("replay")
            .args(paths.map(|it| job.path(it)))
            .output()
            .unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert_says(
        &replay(["two/rank-0.journal", "three/rank-1.journal"]),
        &["different models or GPUs"],
    );
    assert_says(&replay(["three/rank-0.journal", "three/rank-1.journal"]), &["has 3 ranks"]);
}
