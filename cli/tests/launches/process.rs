//! What verl's processes hold beyond their tensors, by version.

use crate::{Launch, assert_says};

const SCRIPT: &str = r#"python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \
  trainer.n_gpus_per_node=4 trainer.val_before_train=False \
  data.train_batch_size=32 data.max_prompt_length=256 data.max_response_length=256 \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-7B \
  actor_rollout_ref.model.use_remove_padding=True \
  actor_rollout_ref.actor.ppo_mini_batch_size=32 \
  actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2 \
  actor_rollout_ref.rollout.name=vllm \
  actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
  actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2 \
  "$@"
"#;

const LORA: &str = "actor_rollout_ref.model.lora_rank=8";
const OFFLOAD: &str = "actor_rollout_ref.actor.fsdp_config.param_offload=true";

fn launch() -> Launch {
    Launch::new(&[("run.sh", SCRIPT)], "--gpu a100-40gb")
}

fn job(more: &str) -> String {
    launch().text("check", &format!("{more} --emit-job"))
}

#[test]
fn the_version_and_its_flag_decide_deferred_reduction() {
    let flag = "actor_rollout_ref.actor.fsdp_config.use_no_sync_for_gradient_accumulation=true";
    let flagged = format!("0.9 {flag}");
    for (from, defers) in [("0.8", false), ("0.9.0", true), ("0.9", false), (&flagged, true)] {
        let job = job(&format!("--from verl@{from}"));
        assert_eq!(job.contains("defers_reduce"), defers, "{from}");
        assert!(!job.contains("may_defer_reduce"), "{from}");
    }
}

#[test]
fn the_main_branch_leaves_deferred_reduction_open_until_its_flag_is_set() {
    let script = include_str!("../../../examples/grpo-verl.sh");
    let launch = Launch::new(&[("run.sh", script)], "--gpu h100 --from verl@main");
    let placed = "actor_rollout_ref.actor.fsdp_config.optimizer_offload=true";
    let flag = "actor_rollout_ref.actor.fsdp_config.use_no_sync_for_gradient_accumulation";
    let open = &launch.json("check", placed)["settled_by"];
    assert_eq!(open["fact"], "version");
    assert_says(&open.to_string(), flag);
    for (value, verdict) in [(false, "ok"), (true, "fails")] {
        assert_eq!(launch.json("check", &format!("{placed} {flag}={value}"))["verdict"], verdict);
    }
}

#[test]
fn pinned_segments_keep_an_engine_from_starting_until_they_are_cleared() {
    let crowded = format!(
        "--from verl@0.8 {LORA} actor_rollout_ref.rollout.gpu_memory_utilization=0.7 \
         actor_rollout_ref.rollout.load_format=safetensors \
         actor_rollout_ref.rollout.layered_summon=true"
    );
    assert_eq!(launch().outcome(&crowded), "fails gpu-over-budget 0");
    assert_says(&launch().text("check", &crowded), "segments pinned by shards");
    for cure in [OFFLOAD, "--env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"] {
        assert!(!job(&format!("{crowded} {cure}")).contains("pins_segments"), "{cure}");
    }
}

#[test]
fn the_first_sync_under_an_adapter_holds_a_second_base() {
    let text = launch().text("check", &format!("--from verl@0.5 --vllm 0.8.5 {LORA}"));
    assert_says(&text, "second copy of the base");
    let fsdp2 = job(&format!("--from verl@0.5 {LORA} actor_rollout_ref.actor.strategy=fsdp2"));
    assert!(!fsdp2.contains("gather_copies_model"));
}

#[test]
fn layered_summon_falls_back_to_a_state_dict_from_0_9() {
    for (from, gathers) in [("0.8", "layered"), ("0.9.0", "state-dict")] {
        let job = job(&format!(
            "--from verl@{from} {LORA} actor_rollout_ref.rollout.layered_summon=true \
             actor_rollout_ref.rollout.load_format=safetensors"
        ));
        assert_says(&job, &format!("sync_gathers = \"{gathers}\""));
    }
}

#[test]
fn an_offload_of_one_fsdp1_shard_frees_nothing_for_the_engine() {
    let one_gpu = format!("--from verl@0.8 trainer.n_gpus_per_node=1 {OFFLOAD}");
    assert_says(&launch().text("check", &one_gpu), "leaves the weights on the GPU");
    let offloads = |more: &str| launch().step(more).matches("offload actor").count();
    assert!(offloads(&one_gpu) < offloads(&one_gpu.replace("node=1", "node=2")));
}

#[test]
fn a_list_of_targets_shrinks_the_adapter_and_leaves_the_tokens() {
    let lora = format!("--from verl@0.8 --mean-tokens 400 {LORA}");
    let listed = job(&format!("{lora} actor_rollout_ref.model.target_modules=[q_proj,v_proj]"));
    assert_says(&listed, r#"lora_targets = ["q_proj", "v_proj"]"#);
    let tokens = |job: &str| job.lines().find(|it| it.starts_with("tokens")).unwrap().to_owned();
    assert_eq!(tokens(&listed), tokens(&job(&lora)));
}

#[test]
fn the_logged_peak_has_the_engine_only_while_it_shares_the_process() {
    let logged = |from: &str| {
        let report = launch().json("check", &format!("--from verl@{from}"));
        report["torch_allocated_bytes"].as_u64().unwrap() >> 30
    };
    assert!(logged("0.6") > logged("0.8") + 10, "{} and {}", logged("0.6"), logged("0.8"));
}

#[test]
fn only_the_v1_engine_of_an_old_vllm_is_charged_for_the_trainer() {
    let is_charged = |more: &str| job(&format!("--from verl@0.5 {more}")).contains("charged_for");
    assert!(is_charged("--vllm 0.8.5"));
    assert!(is_charged("--vllm 0.7.3 --env VLLM_USE_V1=1"));
    for variable in ["VLLM_USE_V1=0", "VLLM_ATTENTION_BACKEND=XFORMERS"] {
        assert!(!is_charged(&format!("--vllm 0.8.5 --env {variable}")), "{variable}");
    }
}

#[test]
fn stale_views_that_would_stop_an_old_vllm_are_a_risk() {
    let small = format!(
        "--from verl@0.5 --vllm 0.8.3 trainer.n_gpus_per_node=1 {LORA} \
         actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B actor_rollout_ref.rollout.layered_summon=true \
         actor_rollout_ref.rollout.load_format=safetensors \
         actor_rollout_ref.rollout.gpu_memory_utilization=0.2"
    );
    assert_eq!(launch().outcome(&small), "fails gpu-over-budget 0");
    assert_eq!(launch().outcome(&format!("{small} {OFFLOAD}")), "at-risk gpu-over-budget 0");
}

#[test]
fn an_optimizer_pins_a_fixed_segment_until_it_is_offloaded() {
    let pins = |more: &str| job(more).contains("optimizer_pins_segment");
    assert!(pins("--from verl@0.5"));
    assert!(!pins("--from verl@0.5 actor_rollout_ref.actor.fsdp_config.optimizer_offload=true"));
    assert!(!pins("--from verl@0.6"));
    assert_says(&job("--from verl@0.6"), "expandable_segments");
}

#[test]
fn an_older_vllm_cannot_sleep_where_a_variable_asks_for_expandable_segments() {
    let outcome = |more: &str| {
        let variable = "--env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True";
        launch().outcome(&format!("--from verl@0.8 {variable} {more}"))
    };
    let refused = "fails mode-conflict 0";
    assert_eq!(outcome("--vllm 0.20.0"), refused);
    assert_ne!(outcome("--vllm 0.20.1"), refused);
    assert_ne!(outcome("--vllm 0.20.0 actor_rollout_ref.rollout.free_cache_engine=false"), refused);
}

#[test]
fn verl_0_5_never_tells_the_engine_its_most_sequences() {
    for (from, sequences) in [("0.5", 256), ("0.6", 16)] {
        let job = job(&format!("--from verl@{from} actor_rollout_ref.rollout.max_num_seqs=16"));
        assert_says(&job, &format!("batched_sequences = {sequences}\n"));
    }
}
