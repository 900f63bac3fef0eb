//! `megatron rlhf --use_ray`

use super::{job, table};
use crate::{Launch, assert_says, words};

const FILE: &str = "rlhf_type: grpo
model: Qwen/Qwen2.5-7B
max_length: 512
global_batch_size: 64
tensor_model_parallel_size: 1
vllm_gpu_memory_utilization: 0.7
train:
  gpus: 4
  tuner_type: lora
  tensor_model_parallel_size: 2
rollout:
  gpus: 4
  vllm_gpu_memory_utilization: 0.4
";
const COLOCATED: &str = "colocate_groups: [[train, rollout]]\n";
const SCRIPT: &str = "megatron rlhf --use_ray true --config ray.yaml";

fn started(script: &str, more: &str) -> Launch {
    Launch::new(&[("run.sh", script), ("ray.yaml", &format!("{FILE}{more}"))], "--gpu h100")
}

#[test]
fn a_roles_table_wins_over_the_top_level_and_an_argument_over_both() {
    let launch = started(SCRIPT, COLOCATED);
    assert_eq!(launch.outcome(""), "ok");
    assert_says(&table(&launch, "", "models.actor.megatron"), "tensor_parallel = 2\n");
    assert_says(&table(&launch, "", "models.rollout"), "0.4\n");
    for edit in ["--tensor_model_parallel_size 4", "train.tensor_model_parallel_size=4"] {
        assert_says(&table(&launch, edit, "models.actor.megatron"), "tensor_parallel = 4\n");
    }
    let alone = Launch::new(&[("ray.yaml", &format!("{FILE}{COLOCATED}"))], "--gpu h100");
    assert_eq!(alone.json("check", "")["headline"], launch.json("check", "")["headline"]);
}

#[test]
fn a_colocated_trainer_leaves_for_the_sync_and_again_for_the_generation() {
    let launch = started(SCRIPT, COLOCATED);
    let (leave, back) =
        ("offload actor, discard actor.grads, trim", "onload actor host=keep, onload actor.grads");
    assert_says(
        &launch.step(""),
        &format!(
            "wake rollout.weights, {leave}, sync actor rollout via=host, {back}, \
             {leave}, wake rollout.kv, generate rollout, sleep rollout, {back}, forward"
        ),
    );
    assert_says(&table(&launch, "", "models.rollout"), "own_process = true");
}

#[test]
fn the_engine_is_still_awake_when_the_trainer_first_comes_back() {
    let launch = started(SCRIPT, COLOCATED);
    let large = "--vllm_gpu_memory_utilization 0.92";
    assert_eq!(launch.outcome(large), "fails gpu-over-budget 0");
    launch.fix(large);
    let overrides = words(&launch.json("plan", large)["overrides"]);
    assert_eq!(launch.outcome(&format!("{large} {overrides}")), "ok", "{overrides}");
}

#[test]
fn roles_that_are_not_colocated_are_pools() {
    let teacher = "teacher:\n  gpus: 2\n  model: Qwen/Qwen2.5-14B\n";
    let launch = started(SCRIPT, teacher);
    let gkd = "--rlhf_type gkd --lmbda 1 --gkd_logits_topk 20";
    assert_eq!(launch.outcome(gkd), "ok");
    assert_says(&table(&launch, gkd, "cluster"), "gpus = 10\n");
    assert_says(&table(&launch, gkd, "pools.rollout"), "gpus = 4\n");
    // It takes the top level's fraction, and not the rollout's.
    assert_says(&table(&launch, gkd, "models.teacher_engine"), "0.7\n");
    assert!(!job(&launch, gkd).contains("forward actor"));
    assert_says(&launch.text("check", &format!("{gkd} --lmbda 0.5")), "only what the student");
    assert_says(&launch.text("check", "--rlhf_type gkd --lmbda 1"), "say how many");
    // The buffers of the broadcast lie outside the engine's fraction.
    let full = format!("{gkd} --vllm_gpu_memory_utilization 0.95");
    assert_says(&launch.outcome(&full), "fails gpu-over-budget");
}

#[test]
fn what_the_pipeline_does_not_read_or_cannot_place_is_named() {
    let ignored = started(&format!("{SCRIPT} --micro_batch_size 8"), "");
    assert_says(&ignored.outcome(""), "`--micro_batch_size` does nothing");
    for (more, flags, said) in [
        (COLOCATED, "rollout.gpus=2", "the same number of GPUs"),
        ("colocate_groups: [[train, teacher]]", "", "a teacher's engine on shared GPUs"),
        ("colocate_groups: [train, rollout]", "", "expected [[train, rollout]]"),
        ("  dtype: float32", "", "a dtype of its own"),
        ("nnodes: 3", "", "among 3 nodes"),
        ("", "rollout.vllm_data_parallel_size=2", "data parallelism inside an engine"),
    ] {
        assert_says(&started(SCRIPT, more).outcome(flags), said);
    }
}
