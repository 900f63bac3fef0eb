//! What `plan` picks.

use serde_json::Value;

use super::{Launch, assert_says, words};

const EXAMPLE: &str = include_str!("../../../examples/grpo-verl.sh");

/// Sequences of 18,432 tokens, whose logits leave no room.
const LONG: &str = "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \
    data.train_batch_size=256 data.max_prompt_length=2048 data.max_response_length=16384 \
    actor_rollout_ref.model.path=Qwen/Qwen3-8B actor_rollout_ref.actor.ppo_mini_batch_size=64 \
    actor_rollout_ref.actor.use_dynamic_bsz=True \
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu=49152 \
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=8 \
    trainer.n_gpus_per_node=8 trainer.nnodes=1 \"$@\"";

const SWIFT: &str = "NPROC_PER_NODE=4 swift rlhf --rlhf_type grpo --model Qwen/Qwen2.5-7B \
    --tuner_type lora --per_device_train_batch_size 1 --gradient_accumulation_steps 4 \
    --num_generations 8 --max_length 1024 --max_completion_length 512 --use_vllm true \
    --vllm_mode colocate --vllm_gpu_memory_utilization 0.4 --vllm_max_model_len 2048 \"$@\"";

const TRL: &str = "trl grpo --accelerate_config fsdp2 --num_processes 4 \
    --per_device_train_batch_size 2 --gradient_accumulation_steps 4 --max_completion_length 4096 \
    --use_vllm true --vllm_mode colocate --model_name_or_path Qwen/Qwen2.5-32B --dtype float32 \
    --vllm_max_model_length 8192 --use_peft true \"$@\"";

fn launch(script: &str) -> Launch {
    Launch::new(&[("run.sh", script)], "--gpu h100")
}

fn seconds(time: &Value) -> f64 {
    time.as_object().unwrap().values().map(|part| part.as_f64().unwrap()).sum()
}

#[test]
fn the_example_is_planned_without_streaming() {
    let launch = launch(EXAMPLE);
    for from in ["", "--from verl@main", "--from verl@0.6"] {
        let plan = launch.json("plan", from);
        let overrides = words(&plan["overrides"]);
        assert_says(&overrides, "optimizer_offload=true");
        assert!(!overrides.contains("offload_policy"), "{from}: {overrides}");
        assert_eq!(launch.outcome(&format!("{from} {overrides}")), "ok");
        let added = seconds(&plan["step_seconds"]) - seconds(&plan["step_seconds_before"]);
        assert!((added - plan["added_seconds"][0].as_f64().unwrap()).abs() < 1e-6 && added > 1.0);
    }
    let text = launch.text("plan", "");
    assert_says(&text, "adds 2.4 s  actor_rollout_ref.actor.fsdp_config.optimizer_offload");
    assert_says(&text, "Other versions lack some of these keys");
    assert_says(&text, "fails    verl 0.9.0");
}

#[test]
fn each_kind_of_change_adds_to_its_own_part_of_a_step() {
    let launch = launch(EXAMPLE);
    let part = |more: &str, name: &str| {
        let plan = launch.json("plan", &format!("--from verl@0.6 actor_rollout_ref.{more}"));
        plan["step_seconds_before"][name].as_f64().unwrap()
    };
    let streamed = "actor.fsdp_config.offload_policy=true";
    let halved = format!("{streamed} actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2");
    for (less, more, name) in [
        ("actor.fsdp_config.optimizer_offload=true", streamed, "host_link"),
        (streamed, &halved, "host_link"),
        ("actor.fsdp_config.optimizer_offload=true", streamed, "cpu_optimizer"),
        ("model.enable_gradient_checkpointing=false", "rollout.n=8", "recomputation"),
        ("rollout.gpu_memory_utilization=0.6", "rollout.gpu_memory_utilization=0.3", "generation"),
        ("rollout.n=8", "actor.ulysses_sequence_parallel_size=2", "collectives"),
    ] {
        assert!(part(less, name) < part(more, name), "{name}: {less} against {more}");
    }
}

#[test]
fn long_sequences_get_fused_kernels_or_sequence_parallelism() {
    let launch = launch(LONG);
    assert_ne!(launch.outcome("--from verl@main"), "ok");
    let overrides = words(&launch.json("plan", "--from verl@main")["overrides"]);
    assert!(
        overrides.contains("use_fused_kernels") || overrides.contains("ulysses"),
        "{overrides}"
    );
    assert_eq!(launch.outcome(&format!("--from verl@main {overrides}")), "ok");
}

#[test]
fn every_item_of_advice_passes_as_printed() {
    for script in [SWIFT, TRL, LONG] {
        let launch = launch(script);
        let plan = launch.json("plan", "");
        let single =
            plan["advice"].as_array().unwrap().iter().map(|it| it.as_str().unwrap().into());
        let items: Vec<String> =
            single.chain(plan["joint_advice"].as_array().unwrap().iter().map(words)).collect();
        assert!(!items.is_empty(), "{script}");
        for item in items {
            assert_eq!(
                launch.outcome(&format!("{} {item}", words(&plan["overrides"]))),
                "ok",
                "{item}"
            );
        }
    }
}

#[test]
fn a_fix_holds_for_every_run_of_a_script() {
    let run = |model: &str, share: &str| {
        let more = format!(
            "actor_rollout_ref.model.path={model} actor_rollout_ref.rollout.gpu_memory_utilization={share}"
        );
        EXAMPLE.replace("\"$@\"", &format!("{more} \"$@\""))
    };
    let script = run("Qwen/Qwen2.5-14B-Instruct", "0.6") + &run("Qwen/Qwen2.5-7B", "0.95");
    launch(&script).fix("--from verl@0.6");
}

#[test]
fn the_fewest_gpus_fit_and_fewer_do_not() {
    let launch = launch(&EXAMPLE.replace("fsdp2", "fsdp").replace("14B", "72B"));
    let plan = launch.json("plan", "--from verl@0.6 --fewest-gpus");
    let overrides = words(&plan["overrides"]);
    let gpus = plan["gpus"].as_u64().unwrap();
    assert_says(&overrides, &format!("trainer.nnodes={}", gpus.div_ceil(8)));
    assert_eq!(launch.outcome(&format!("--from verl@0.6 {overrides}")), "ok");
    let fewer = format!("--from verl@0.6 --env GPUS={}", (gpus / 2).min(8));
    assert_ne!(launch.json("plan", &fewer)["verdict"], "ok");
}

#[test]
fn fewer_gpus_accumulate_more_and_streaming_is_named() {
    let swift = launch(SWIFT);
    let plan = swift.json("plan", "--fewest-gpus");
    assert_eq!(words(&plan["overrides"]), "--gradient_accumulation_steps=16 --gpus=1");
    assert_eq!(swift.outcome(&words(&plan["overrides"])), "ok");

    let plan = launch(EXAMPLE).json("plan", "--from verl@main --fewest-gpus");
    assert_eq!((&plan["gpus"], &plan["gpus_without_streaming"]), (&1.into(), &4.into()));
}

#[test]
fn a_risk_under_a_token_budget_says_what_a_full_micro_batch_needs() {
    let launch = launch(LONG);
    let help = |budget: u32| {
        let more = format!(
            "--from verl@0.8 actor_rollout_ref.actor.ppo_max_token_len_per_gpu={budget} actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu=18432"
        );
        launch.text("check", &more)
    };
    assert_says(&help(131_072), "ppo_max_token_len_per_gpu=131072 needs at least");
    assert_says(&help(131_072), "so the run fails once sequences are long enough to fill one");
    assert!(!help(18_432).contains("long enough to fill one"));
}
