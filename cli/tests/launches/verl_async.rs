//! verl's loops whose engines have GPUs of their own.

use crate::{Launch, assert_says, words};

const SETTINGS: &str = r#"algorithm.adv_estimator=grpo trainer.val_before_train=False \
  trainer.n_gpus_per_node=4 data.max_prompt_length=256 data.max_response_length=256 \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-7B actor_rollout_ref.actor.ppo_mini_batch_size=32 \
  actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4 actor_rollout_ref.rollout.name=vllm \
  actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4"#;
const APART: &str = "actor_rollout_ref.hybrid_engine=False rollout.n_gpus_per_node=4";
const MAIN: &str = "--from verl@main";

fn launch(program: &str, own: &str) -> Launch {
    let script = format!("python3 -m {program} {SETTINGS} {own} \"$@\"");
    Launch::new(&[("run.sh", &script)], "--gpu h100")
}

fn one_step_off(package: &str) -> Launch {
    let own = format!("{APART} data.train_batch_size=32");
    launch(&format!("{package}.one_step_off_policy.main_ppo"), &own)
}

fn fully_async(package: &str) -> Launch {
    let own = format!("{APART} data.train_batch_size=0");
    launch(&format!("{package}.fully_async_policy.fully_async_main"), &own)
}

fn separate() -> Launch {
    let own = "trainer.v1.trainer_mode=separate_async data.train_batch_size=128 \
               actor_rollout_ref.rollout.nnodes=1 trainer.test_freq=5 \
               actor_rollout_ref.rollout.checkpoint_engine.backend=nccl";
    launch("verl.trainer.main_ppo", own)
}

fn job(launch: &Launch, more: &str) -> String {
    launch.text("check", &format!("{more} --emit-job"))
}

#[test]
fn one_step_off_trains_while_the_next_batch_is_generated() {
    let launch = one_step_off("verl.experimental");
    assert_eq!(launch.outcome(""), "ok");
    assert_eq!(
        launch.step(MAIN),
        "generate rollout async, backward actor, step actor, wait rollout, sync actor rollout, trim"
    );
    let job = job(&launch, MAIN);
    for part in ["gpus = 8", "[pools.rollout]\ngpus = 4", "max_lag = 1"] {
        assert_says(&job, part);
    }
}

#[test]
fn the_program_tells_the_releases_that_have_it() {
    for make in [one_step_off, fully_async] {
        assert_eq!(make("recipe").outcome(""), "ok");
        assert_eq!(make("recipe").outcome("--from verl@0.7.0"), "ok");
        assert_says(&make("recipe").outcome(MAIN), "another version");
        assert_says(&make("verl.experimental").outcome("--from verl@0.6"), "another version");
    }
    assert_says(&one_step_off("recipe").step("--from verl@0.5"), "forward actor");
}

#[test]
fn the_fully_asynchronous_loop_declares_its_lag() {
    let launch = fully_async("verl.experimental");
    for (more, lag) in [
        ("", 8),
        ("async_training.staleness_threshold=0", 4),
        ("async_training.trigger_parameter_sync_step=1 async_training.staleness_threshold=2", 3),
    ] {
        assert_eq!(launch.outcome(more), "ok", "{more}");
        assert_says(&job(&launch, more), &format!("max_lag = {lag}\n"));
    }
    let on_sglang = format!("{MAIN} actor_rollout_ref.rollout.name=sglang");
    assert_eq!(launch.outcome(&on_sglang), "ok");
    assert_says(&launch.step(&on_sglang), "sleep rollout.kv, sync actor rollout");
}

#[test]
fn the_buckets_of_a_sync_lie_beside_an_engine_that_keeps_its_pool() {
    let launch = one_step_off("verl.experimental");
    let crowded = format!("{MAIN} actor_rollout_ref.rollout.gpu_memory_utilization=0.85");
    let large = "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=8192";
    assert_eq!(launch.outcome(&crowded), "ok");
    assert_eq!(launch.outcome(&format!("{crowded} {large}")), "fails gpu-over-budget 0");
    let freed = format!("{crowded} {large} actor_rollout_ref.rollout.free_cache_engine=true");
    assert_eq!(launch.outcome(&freed), "ok");
}

#[test]
fn only_sglang_takes_the_changes_of_weights() {
    let launch = one_step_off("verl.experimental");
    let changes =
        format!("{MAIN} actor_rollout_ref.rollout.checkpoint_engine.backend=delta_sharded");
    assert_eq!(launch.outcome(&changes), "fails mode-conflict 0");
    assert_says(&launch.fix(&changes), "backend=nccl");
    let on_sglang = format!("{changes} actor_rollout_ref.rollout.name=sglang");
    assert_eq!(launch.outcome(&on_sglang), "ok");
    assert_says(&job(&launch, &on_sglang), "extra_sync");
    assert_says(&words(&launch.json("check", &on_sglang)["warnings"]), "one more host copy");
}

#[test]
fn another_program_with_the_asynchronous_keys_runs_that_loop() {
    let own = "rollout.n_gpus_per_node=4 async_training.staleness_threshold=0";
    // The second is a module outside any package.
    for program in ["recipe.queue.main", "train"] {
        let launch = launch(program, own);
        assert_says(&job(&launch, MAIN), "max_lag = 4\n");
        let warnings = words(&launch.json("check", MAIN)["warnings"]);
        assert_says(&warnings, "as verl's fully asynchronous trainer does");
    }
    assert_says(&launch("main_gkd", APART).outcome(""), "a loop other than verl's own");
}

#[test]
fn megatrons_weights_stay_after_a_sync() {
    let more = format!(
        "{MAIN} --config-name=one_step_off_ppo_megatron_trainer.yaml \
         actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2 \
         actor_rollout_ref.actor.megatron.param_offload=true"
    );
    let launch = one_step_off("verl.experimental");
    assert_eq!(launch.outcome(&more), "ok");
    assert!(launch.step(&more).ends_with("onload actor host=keep, sync actor rollout, trim"));
}

#[test]
fn separate_async_has_a_second_engine_on_the_trainers_gpus() {
    assert_eq!(separate().outcome(""), "ok");
    assert_says(&separate().step(MAIN), "wake hybrid.kv, validate hybrid, sleep hybrid");
    assert_says(&words(&separate().json("check", MAIN)["warnings"]), "two more host copies");
    let crowded = format!("{MAIN} actor_rollout_ref.rollout.gpu_memory_utilization=0.8");
    assert_says(&separate().outcome(&crowded), "fails gpu-over-budget");
}

#[test]
fn colocate_async_makes_the_moves_of_the_plain_loop() {
    let plain = launch("verl.trainer.main_ppo", "data.train_batch_size=32");
    let colocated = format!("{MAIN} trainer.v1.trainer_mode=colocate_async");
    assert_eq!(plain.step(&colocated), plain.step(MAIN));
    assert_says(&plain.outcome("actor_rollout_ref.hybrid_engine=false"), "an engine apart");
}

#[test]
fn what_each_loop_asserts_fails_and_its_fix_passes() {
    let naive = "actor_rollout_ref.rollout.checkpoint_engine.backend=naive";
    for (launch, more, fix) in [
        (one_step_off("recipe"), "actor_rollout_ref.hybrid_engine=true", "hybrid_engine=false"),
        (fully_async("verl.experimental"), "data.train_batch_size=32", "train_batch_size=0"),
        (fully_async("verl.experimental"), "data.gen_batch_size=8", "gen_batch_size=1"),
        (
            fully_async("verl.experimental"),
            "actor_rollout_ref.rollout.calculate_log_probs=false",
            "calculate_log_probs=true",
        ),
        (separate(), "data.train_batch_size=64", "train_batch_size=128"),
        (separate(), naive, "backend=nccl"),
        (separate(), "actor_rollout_ref.rollout.nnodes=0", "nnodes=1"),
    ] {
        assert_says(&launch.outcome(more), "fails");
        assert_says(&launch.fix(more), fix);
    }
}
