//! EasyR1, and images.

use serde_json::Value;

use crate::{Launch, assert_says, words};

const SCRIPT: &str = "python3 -m verl.trainer.main config=job.yaml \\
    worker.actor.model.model_path=Qwen/Qwen2.5-7B-Instruct \"$@\"\n";

const CONFIG: &str = "data:
  max_prompt_length: 1024
  max_response_length: 1024
  rollout_batch_size: 128
worker:
  actor:
    global_batch_size: 64
    micro_batch_size_per_device_for_update: 1
    micro_batch_size_per_device_for_experience: 2
    padding_free: true
    fsdp: {enable_rank0_init: true}
    offload: {offload_params: true, offload_optimizer: true}
  rollout:
    n: 4
  ref:
    fsdp: {enable_cpu_offload: true}
trainer:
  val_before_train: false
";

const MAIN: &str = "--from easyr1@main";
const VISION: &str = "worker.actor.model.model_path=Qwen/Qwen2.5-VL-7B-Instruct";

fn launch(flags: &str) -> Launch {
    Launch::new(&[("run.sh", SCRIPT), ("job.yaml", CONFIG)], flags)
}

/// The actor's table in the job file.
fn actor(launch: &Launch, more: &str) -> String {
    let job = launch.text("check", &format!("{more} --emit-job"));
    let (_, rest) = job.split_once("[models.actor]").unwrap_or_else(|| panic!("{more}: {job}"));
    rest.split("\n\n").next().unwrap().to_owned()
}

/// The most that the trainer would log.
fn high_end(launch: &Launch, more: &str) -> u64 {
    let report: Value = launch.json("check", more);
    report["torch_allocated_high_bytes"].as_u64().unwrap_or_else(|| panic!("{report:#}"))
}

#[test]
fn a_launch_is_known_by_its_entry_point_and_read_over_its_file() {
    let launch = launch("--gpu h100");
    assert_eq!(launch.outcome(""), "ok");
    assert_says(&launch.text("check", "--verbose"), "easyr1 main with vLLM 0.11.0");
    assert_says(&launch.text("check", "data.max_response_length=3072"), "32 to 4096 tokens");

    let whole = CONFIG.replace("  actor:\n", "  actor:\n    model: {model_path: Qwen/Qwen3-4B}\n");
    assert_eq!(Launch::new(&[("job.yaml", &whole)], "--gpu h100").outcome(""), "ok");
}

#[test]
fn each_release_moves_in_its_own_order() {
    let launch = launch("--gpu h100");
    let main = launch.step(MAIN);
    let hand_over = "trim, wake rollout.weights, onload actor, sync actor rollout";
    let generation = "trim, wake rollout.kv, generate rollout, sleep rollout";
    assert!(main.starts_with(&format!("{hand_over}, offload actor, {generation}")), "{main}");
    assert_says(&main, "forward ref, onload actor, onload actor.optimizer");
    assert_says(&launch.step("--from easyr1@0.3.0"), "wake rollout.kv, offload actor");

    let adapted = launch.step("worker.actor.model.lora.rank=16");
    assert_says(&adapted, "wake rollout.weights, sync actor rollout only=adapter via=host");
    assert_says(&adapted, "forward actor adapter=off");
    assert!(!launch.step(&format!("{MAIN} algorithm.disable_kl=true")).contains("ref"));
    let critic = "algorithm.adv_estimator=gae worker.critic.global_batch_size=64 \
                  worker.critic.model.model_path=Qwen/Qwen2.5-0.5B";
    assert_says(&launch.step(&format!("{MAIN} {critic}")), "forward critic, backward critic");
}

#[test]
fn a_key_dates_the_launch() {
    let launch = launch("--gpu h100");
    let old = launch.text("check", "worker.actor.ulysses_sequence_parallel_size=1 --emit-job");
    assert_says(&old, "easyr1 0.3.0 with vLLM 0.8.3");
    let refusal = launch.outcome("--from easyr1@0.3.1 worker.actor.dynamic_batching=true");
    assert_says(&refusal, "another version");
}

#[test]
fn what_easyr1_stops_at_fails_with_a_fix() {
    let launch = launch(&format!("--gpu h100 {MAIN}"));
    for (more, fix) in [
        ("worker.rollout.n=1", "worker.rollout.n=2"),
        ("worker.actor.global_batch_size=60", "worker.actor.global_batch_size=64"),
        ("worker.actor.micro_batch_size_per_device_for_update=5", "_for_update=4"),
        ("worker.actor.micro_batch_size_per_device_for_experience=3", "_for_experience=2"),
        ("data.max_response_length=8192", "worker.rollout.max_num_batched_tokens=9216"),
        ("data.mini_rollout_batch_size=36", "data.mini_rollout_batch_size=32"),
        ("worker.rollout.max_model_len=40000", "worker.rollout.max_model_len=32768"),
        ("worker.rollout.tensor_parallel_size=8", "worker.rollout.tensor_parallel_size=4"),
        ("worker.actor.ulysses_size=3", "worker.actor.ulysses_size=1"),
        (
            "worker.actor.fsdp.enable_cpu_offload=true worker.actor.offload.offload_optimizer=false",
            "worker.actor.fsdp.enable_cpu_offload=false",
        ),
        (
            "worker.actor.model.model_path=allenai/OLMo-2-0425-1B worker.actor.dynamic_batching=false",
            "worker.actor.padding_free=false",
        ),
    ] {
        assert!(launch.outcome(more).starts_with("fails"), "{more}: {}", launch.outcome(more));
        assert_says(&launch.fix(more), fix);
    }
}

#[test]
fn a_launch_that_is_short_of_memory_gets_a_fix_and_a_plan() {
    let launch = launch(&format!("--gpu a100-40gb {MAIN}"));
    let resident = "worker.actor.offload.offload_optimizer=false \
                    worker.rollout.gpu_memory_utilization=0.85";
    assert!(launch.outcome(resident).starts_with("fails gpu-over-budget"));
    assert_says(&launch.fix(resident), "worker.actor.offload.offload_optimizer=true");
    let plan = words(&launch.json("plan", resident)["overrides"]);
    assert_eq!(launch.outcome(&format!("{resident} {plan}")), "ok", "{plan}");
}

#[test]
fn without_rank0_init_every_gpu_holds_the_whole_model() {
    let launch = launch(&format!("--gpu h100 {MAIN}"));
    let large = "worker.actor.model.model_path=Qwen/Qwen2.5-72B trainer.nnodes=8 \
                 worker.rollout.tensor_parallel_size=8";
    assert_eq!(launch.outcome(large), "ok");
    for model in ["actor", "ref"] {
        let key = format!("worker.{model}.fsdp.enable_rank0_init");
        assert_eq!(launch.fix(&format!("{large} {key}=false")), format!("{key}=true"));
    }
}

#[test]
fn a_file_that_is_not_here_leaves_the_verdict_open() {
    let launch = Launch::new(&[("run.sh", SCRIPT)], "--gpu h100");
    assert!(launch.outcome("").starts_with("at-risk"));
    assert_says(&launch.text("check", ""), "`job.yaml` is not here");
}

#[test]
fn a_micro_batch_size_is_a_budget_of_tokens_under_dynamic_batching() {
    let launch = launch(&format!("--gpu h100 {MAIN}"));
    assert_says(&actor(&launch, ""), "\ntokens = [1024, 3072]");
    let fixed = "worker.actor.dynamic_batching=false";
    assert_says(&actor(&launch, fixed), "\ntokens = [32, 2048]");
    assert_says(
        &actor(&launch, &format!("{fixed} worker.actor.padding_free=false")),
        "\ntokens = 2048",
    );
}

#[test]
fn no_setting_is_dropped() {
    let launch = launch(&format!("--gpu h100 {MAIN}"));
    assert_says(
        &launch.text("check", "worker.actor.use_own_loss=true"),
        "worker.actor.use_own_loss",
    );
    assert_says(&launch.outcome("worker.actor.ulyses_size=2"), "did you mean");
    assert_says(&launch.outcome("worker.actor.optim.strategy=sgd"), "not modelled");
    let layers = "worker.actor.model.override_config.num_hidden_layers=4";
    assert_says(&launch.outcome(layers), "changes to the model's config");
    assert_says(&actor(&launch, "worker.actor.optim.strategy=adamw_bf16"), "adamw-kahan");
    let targets =
        "worker.actor.model.lora.rank=8 worker.actor.model.lora.target_modules=q_proj,v_proj";
    assert_says(&actor(&launch, targets), r#"lora_targets = ["q_proj", "v_proj"]"#);
}

#[test]
fn the_workers_never_have_expandable_segments() {
    let script = format!("export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n{SCRIPT}");
    let launch = Launch::new(&[("run.sh", &script), ("job.yaml", CONFIG)], "--gpu h100");
    assert_eq!(launch.outcome(MAIN), "ok");
    assert!(!actor(&launch, MAIN).contains("expandable"));
}

#[test]
fn images_are_bounded_by_the_prompt_and_by_their_pixels() {
    let launch = launch(&format!("--gpu h100 {MAIN}"));
    assert!(!launch.text("check", "").contains("images"));
    assert_says(&launch.text("check", VISION), "images may fill");

    let fixed = format!("{VISION} worker.actor.dynamic_batching=false");
    assert_says(&launch.text("check", &fixed), "0 to 1024 tokens of a sequence come from images");
    assert_says(&actor(&launch, &fixed), "forward_image_tokens = [0, 2048]");
    // A token is 28 × 28 pixels.
    let small = format!("{fixed} data.max_pixels=78400 worker.rollout.limit_images=2");
    assert_says(&actor(&launch, &small), "\nimage_tokens = [0, 200]");
    assert!(high_end(&launch, &small) < high_end(&launch, &fixed));
    assert_says(&launch.text("check", &format!("{VISION} --emit-job")), "encoded_tokens = 16384");
}

#[test]
fn a_frozen_tower_has_no_optimizer_state() {
    let launch = launch(&format!("--gpu h100 {MAIN}"));
    let frozen = format!("{VISION} worker.actor.model.freeze_vision_tower=true");
    // Its blocks have 630 million parameters, and each of 8 ranks saves 12 bytes on its share.
    let saved = high_end(&launch, VISION) - high_end(&launch, &frozen);
    assert!((900 << 20..1100 << 20).contains(&saved), "{saved}");
}

#[test]
fn mxfp4_experts_are_counted_unpacked() {
    let launch = launch(&format!("--gpu h200 {MAIN}"));
    let more = "worker.actor.model.model_path=openai/gpt-oss-20b worker.actor.padding_free=false";
    assert_says(&launch.text("check", more), "MXFP4 experts of openai/gpt-oss-20b are dequantised");
}
