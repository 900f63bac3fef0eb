//! `megatron rlhf`

use super::{GIB, job, launch, peak, table};
use crate::{Launch, assert_says, words};

const GRPO: &str = "NPROC_PER_NODE=8 megatron rlhf --rlhf_type grpo --model Qwen/Qwen2.5-7B \\
  --max_length 512 --max_completion_length 512 --global_batch_size 64";
const COLOCATED: &str = "--vllm_mode colocate --vllm_gpu_memory_utilization 0.4 --sleep_level 1 \
  --tensor_model_parallel_size 4";
const GKD: &str = "--rlhf_type gkd --teacher_model Qwen/Qwen2.5-14B --tuner_type lora";

fn colocated(flags: &str) -> Launch {
    launch(&format!("{GRPO} {COLOCATED} {flags}"))
}

#[test]
fn it_syncs_before_it_offloads_and_frees_the_gradient_buffer() {
    let launch = colocated("--offload_model true --offload_optimizer true");
    assert_eq!(launch.outcome(""), "ok");
    assert_eq!(
        launch.step(""),
        "trim, wake rollout.weights, sync actor rollout, offload actor, discard actor.grads, \
         offload ref, offload actor.optimizer, trim, wake rollout.kv, generate rollout, \
         sleep rollout, onload actor host=keep, onload actor.grads, onload ref, \
         onload actor.optimizer, forward ref, forward actor, backward actor, step actor"
    );
}

#[test]
fn its_defaults_are_not_megatrons() {
    let launch = colocated("");
    let own = table(&launch, "", "models.actor.megatron");
    assert_says(&own, "sequence_parallel = false");
    assert_says(&own, "recompute = \"selective\"");
    assert!(!own.contains("gradient_dtype"), "{own}");
    assert_says(&table(&launch, "--fp16 true", "models.actor.megatron"), "gradient_dtype");
    let offloaded = "--optimizer_cpu_offload true --use_precision_aware_optimizer";
    assert_says(&table(&launch, offloaded, "models.actor.megatron"), "optimizer_offload = 1");
    let uneven = "--pipeline_model_parallel_size 2 --decoder_last_pipeline_num_layers 12";
    assert_says(&table(&launch, uneven, "models.ref.megatron"), "last_stage_layers = 12");
}

#[test]
fn full_training_builds_a_reference_that_it_may_never_run() {
    let launch = colocated("--beta 0");
    assert_says(&job(&launch, ""), "[models.ref]");
    assert!(!launch.step("").contains("forward ref"));
    for adapter in ["--tuner_type lora", "--mcore_adapter a"] {
        assert!(!job(&launch, adapter).contains("[models.ref]"));
        assert_says(&launch.step(&format!("{adapter} --beta 0.1")), "forward actor adapter=off");
    }
    let targets = "--tuner_type lora --target_modules linear_proj linear_fc2";
    assert_says(&table(&launch, targets, "models.actor"), "[\"o_proj\", \"down_proj\"]");
}

#[test]
fn the_last_stage_keeps_the_teachers_logits_of_a_whole_generation() {
    let launch = colocated(&format!("{GKD} --lmbda 0"));
    let launch = Launch { arguments: format!("{} --mean-tokens 512", launch.arguments), ..launch };
    let low = |more| peak(&launch, more, "gpu_peak_bytes");
    // Each further step is 32 micro-batches of 512 tokens, with a quarter of the columns in bf16.
    let step = 32.0 * 512.0 * (152_064.0 / 4.0) * 2.0 / GIB;
    let grown = low("--steps_per_generation 3") - low("--steps_per_generation 1");
    assert!((grown - 2.0 * step).abs() < 0.01, "{grown} {step}");
    assert!(low("--steps_per_generation 3 --gkd_logits_topk 20") < low("") - 0.9 * step);
    assert!(!job(&launch, "").contains("[models.rollout]"));
}

#[test]
fn a_dense_teacher_takes_no_expert_parallelism_from_its_student() {
    let launch = colocated(&format!(
        "{GKD} --model Qwen/Qwen3-30B-A3B --expert_model_parallel_size 8 --sequence_parallel true \
         --vllm_tensor_parallel_size 4 --offload_teacher_model true"
    ));
    assert_eq!(launch.outcome(""), "ok");
    assert_says(&launch.step(""), "onload teacher, forward teacher, offload teacher");
    assert_says(&launch.outcome("--sequence_parallel false"), "fails mode-conflict");
}

#[test]
fn a_server_has_gpus_of_its_own() {
    let launch = launch(&format!(
        "CUDA_VISIBLE_DEVICES=8,9 swift rollout --vllm_data_parallel_size 2 &\n\
         {GRPO} --tensor_model_parallel_size 4 --vllm_mode server --vllm_server_host 127.0.0.1"
    ));
    assert_eq!(launch.outcome(""), "ok");
    assert_says(&table(&launch, "", "pools.rollout"), "gpus = 2\n");
    assert_says(&launch.step(""), "sync actor rollout, generate rollout, forward ref");
}

#[test]
fn the_last_rank_sends_the_weights_to_a_server() {
    let on = |gpu| {
        launch(&format!(
            "CUDA_VISIBLE_DEVICES={gpu} swift rollout --vllm_gpu_memory_utilization 0.3 &\n\
             {GRPO} --tensor_model_parallel_size 4 --vllm_mode server --vllm_server_host 127.0.0.1"
        ))
    };
    assert_eq!(on(0).outcome(""), "ok");
    assert_says(&on(7).text("check", ""), "shares a GPU with the trainer's last rank");
}

#[test]
fn what_it_asserts_fails_with_a_cure() {
    let launch = colocated("");
    for (more, said) in [
        ("--global_batch_size 64 --micro_batch_size 3", "does not divide into micro-batches"),
        ("--micro_batch_size 8", "groups of 8, and those into micro-batches of 8"),
        ("--generation_batch_size 128 --steps_per_generation 3", "is not 3 steps of 64"),
        ("--global_batch_size 4 --num_generations 2", "equal parts for 8 GPUs"),
        ("--num_iterations 2", "each sequence once"),
        ("--async_generate true", "cannot generate ahead"),
        ("--sync_ref_model true", "cannot refresh"),
        ("--use_vllm false", "only with vLLM"),
        ("--tuner_type lora --bridge_backend megatron-bridge", "neither an adapter"),
        ("--save_total_limit 1", "at least two"),
        ("--recompute_granularity full", "needs a method"),
        (
            "--pipeline_model_parallel_size 2 --virtual_pipeline_model_parallel_size 2",
            "interleaved",
        ),
    ] {
        assert!(launch.outcome(more).starts_with("fails"), "{more}: {}", launch.outcome(more));
        assert_says(&launch.text("check", more), said);
        launch.fix(more);
    }
    assert_says(&launch.text("check", "--recompute_method uniform"), "takes no method");
}

#[test]
fn what_is_not_modelled_is_named() {
    let launch = colocated("");
    for (more, said) in [
        ("--rlhf_type dpo", "other than GRPO and GKD"),
        ("--fp8_format e4m3", "FP8"),
        ("--optimizer muon", "other than Adam"),
        ("--use_megatron_fsdp", "Megatron-FSDP"),
        ("--tuner_type lora_llm", "other than full and lora"),
        ("--use_ray true", "the Ray pipeline needs a `--config`"),
        ("--megatron_extra_kwargs {\"cpu_offloading\":true}", "offloading activations"),
        ("--from ms-swift@3.9", "Megatron"),
    ] {
        assert_says(&launch.outcome(more), said);
    }
    assert_says(&launch.text("check", "--deepspeed zero3"), "deepspeed");
    assert_says(&super::grpo("--micro_batch_size 2").outcome(""), "a flag of `megatron rlhf`");
    for command in ["megatron sft", "megatron pt", "swift sft"] {
        let outcome = super::launch(&format!("{command} --model Qwen/Qwen2.5-7B")).outcome("");
        assert_says(&outcome, "does no reinforcement learning");
    }
}

#[test]
fn the_flags_of_version_3_choose_that_release() {
    let launch = colocated(
        "--train_type full --load_safetensors true --save out --log_interval 1 --max_epochs 1 \
         --no_gradient_accumulation_fusion true",
    );
    assert_eq!(launch.outcome(""), "ok");
    assert_says(&launch.text("check", ""), "ms-swift 3.12");
    let no_mode = super::launch(&format!("{GRPO} --train_type full --log_interval 1"));
    assert_says(&no_mode.step(""), "generate rollout");
    // Only Megatron-LM's own flags insist on this pair.
    let offloaded = "--optimizer_cpu_offload true";
    assert_eq!(launch.outcome(offloaded), "fails mode-conflict 0");
    assert_eq!(colocated("").outcome(offloaded), "ok");
}

#[test]
fn a_file_reads_as_its_flags_do() {
    let file = "rlhf_type: grpo\nmodel: Qwen/Qwen2.5-7B\nmax_length: 512\nglobal_batch_size: 64\n\
        max_completion_length: 512\nvllm_mode: colocate\nvllm_gpu_memory_utilization: 0.4\n\
        sleep_level: 1\ntensor_model_parallel_size: 4\nENV:\n  NPROC_PER_NODE: 8\n";
    let expected = job(&colocated(""), "");
    let tables = |job: &str| job.split_once("[cluster]").unwrap().1.to_owned();
    for script in ["megatron rlhf c.yaml", "megatron rlhf --config c.yaml"] {
        let launch = Launch::new(&[("run.sh", script), ("c.yaml", file)], "--gpu h100");
        assert_eq!(tables(&job(&launch, "")), tables(&expected), "{script}");
    }
    let alone = Launch::new(&[("c.yaml", file)], "--gpu h100");
    assert_eq!(tables(&job(&alone, "")), tables(&expected));
}

#[test]
fn a_plan_passes_as_it_is_printed() {
    for more in [
        "--tensor_model_parallel_size 1",
        "--model Qwen/Qwen2.5-14B --tensor_model_parallel_size 2",
        // Far from a fit, and with a reference that shrinks with the layout.
        "--model Qwen/Qwen3-30B-A3B --tensor_model_parallel_size 2 --offload_model true \
         --max_length 4096 --max_completion_length 4096 --micro_batch_size 2",
    ] {
        let launch = colocated(more);
        assert!(launch.outcome("").starts_with("fails"), "{more}");
        let overrides = words(&launch.json("plan", "")["overrides"]);
        assert_eq!(launch.outcome(&overrides), "ok", "{more} {overrides}");
    }
}
