use crate::{Launch, assert_says, words};

const SWIFT: &str = "NPROC_PER_NODE=4 swift rlhf --rlhf_type grpo --model Qwen/Qwen2.5-32B \\
  --torch_dtype bfloat16 --max_length 256 --max_completion_length 256 --num_generations 4 \\
  --use_vllm true --vllm_mode colocate --vllm_tensor_parallel_size 4 --sleep_level 1 \\
  --vllm_gpu_memory_utilization 0.4 --vllm_max_model_len 512 \"$@\"";

const TRL: &str = "accelerate launch --config_file cluster.yaml trl/scripts/grpo.py \\
  --model_name_or_path Qwen/Qwen2.5-7B --per_device_train_batch_size 1 \\
  --use_vllm --vllm_max_model_length=512 \"$@\"";

const TRINITY: &str = "cluster: {node_num: 1, gpu_per_node: 8}
model: {model_path: Qwen/Qwen2.5-14B, max_model_len: 512}
algorithm: {algorithm_type: grpo, repeat_times: 8}
buffer: {batch_size: 12}
synchronizer: {sync_interval: 3}
explorer:
  rollout_model:
    engine_num: ${oc.env:ENGINES,2}
";

fn swift() -> Launch {
    Launch::new(
        &[("run.sh", SWIFT), ("ds.json", r#"{"zero_optimization": {"stage": 3}}"#)],
        "--gpu-memory 80GiB",
    )
}

fn trl(cluster: &str) -> Launch {
    let cluster = format!("num_processes: 8\n{cluster}");
    let files = [
        ("run.sh", TRL),
        ("cluster.yaml", &cluster),
        ("ds.json", r#"{"zero_optimization": {"stage": 3}}"#),
    ];
    Launch::new(&files, "--gpu-memory 80GiB")
}

#[test]
fn swift_reloads_an_unsharded_model_until_its_fix() {
    let (launch, fsdp) = (swift(), "--fsdp fsdp2 --offload_model true --move_model_batches 16");
    assert_eq!(
        launch.outcome(&format!("{fsdp} --from ms-swift@4.4.2")),
        "fails unsharded-reload 0"
    );
    assert_eq!(launch.fix(&format!("{fsdp} --from ms-swift@4.4.2")), "--offload_model=false");
    assert_eq!(launch.outcome(&format!("{fsdp} --from ms-swift@4.5")), "ok");
    assert_eq!(launch.outcome(fsdp), "at-risk unsharded-reload 0");
}

#[test]
fn swift_is_sharded_by_an_accelerate_file_too() {
    let script = SWIFT.replace(
        "NPROC_PER_NODE=4 swift rlhf",
        "accelerate launch --config_file fsdp.yaml swift/cli/rlhf.py",
    );
    let file = "{distributed_type: FSDP, num_processes: 4, fsdp_config: {fsdp_version: 2}}";
    let launch = Launch::new(
        &[("run.sh", &script), ("fsdp.yaml", file)],
        "--gpu-memory 80GiB --offload_model true --move_model_batches 16",
    );
    assert_eq!(launch.outcome("--from ms-swift@4.4.2"), "fails unsharded-reload 0");
    assert_eq!(launch.outcome("--from ms-swift@4.4.3"), "ok");
}

#[test]
fn accumulating_under_fsdp_holds_whole_gradients() {
    let launch = trl("distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}");
    let high = |more| launch.json("check", more)["gpu_peak_high_bytes"].as_u64().unwrap() >> 30;
    // 7.6 billion gradients are 28 GiB in fp32.
    assert!(high("--gradient_accumulation_steps 2") > high("") + 20);
}

#[test]
fn a_generation_feeds_as_many_optimizer_steps_as_it_has_micro_batches_for() {
    let launch = trl("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}");
    let job =
        |more| launch.text("check", &format!("--gradient_accumulation_steps 4 {more} --emit-job"));
    let whole = job("--steps_per_generation 12 --num_iterations 2");
    assert_says(&whole, "\nmicro_batches = 4\nforward_micro_batches = 12\n");
    assert_says(&whole, "repeat = 6,");
    assert!(!whole.contains("maybe"), "{whole}");
    let with_remainder = job("--steps_per_generation 10");
    assert_says(&with_remainder, "repeat = 2,");
    assert_says(&with_remainder, "maybe");
}

#[test]
fn only_unfused_adam_takes_a_scratch_copy() {
    let launch = trl("distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}");
    let small = "--gpus 4 --num_generations 4 --use_vllm false";
    let low = |more| launch.json("check", &format!("{small} {more}"))["gpu_peak_bytes"].as_u64();
    assert!(low("--optim adamw_torch") > low(""));
}

#[test]
fn newer_trl_never_holds_whole_logits() {
    let launch = trl("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}");
    let large = "--per_device_train_batch_size 64";
    assert_eq!(launch.outcome(&format!("{large} --from trl@1.15")), "ok");
    assert_says(&launch.outcome(&format!("{large} --from trl@1.14")), "at-risk");
    assert_says(&launch.text("check", large), "versions disagree");
}

#[test]
fn swift_gathers_everything_unless_told_to_go_in_groups() {
    for sharded in [
        "--deepspeed zero3",
        "--deepspeed ds.json",
        r#"--deepspeed={"zero_optimization":{"stage":3}}"#,
    ] {
        assert_eq!(swift().outcome(sharded), "fails gpu-over-budget 1", "{sharded}");
        assert_says(&swift().fix(sharded), "--move_model_batches=");
        assert_says(&words(&swift().json("plan", sharded)["overrides"]), "--move_model_batches=");
    }
}

#[test]
fn swift_distils_with_a_teacher_that_waits_on_the_host() {
    let flags = "--gpu-memory 80GiB --from ms-swift --gpus 2 --rlhf_type gkd --model Qwen/Qwen2.5-0.5B \
                 --teacher_model Qwen/Qwen2.5-14B --max_length 256";
    let launch = Launch::new(&[], flags);
    assert_eq!(
        launch.step("--offload_teacher_model true"),
        "generate actor, onload teacher, forward teacher, offload teacher, backward actor, step actor"
    );
    let teacher_bytes = 2 * 14_770_033_664_u64;
    assert_eq!(
        launch.json("check", "--offload_teacher_model true")["moved_bytes_per_step"],
        2 * teacher_bytes
    );
}

#[test]
fn trl_is_sharded_by_whichever_file_says_so() {
    assert_says(&trl("distributed_type: MULTI_GPU").outcome(""), "fails gpu-over-budget");
    for (cluster, more) in [
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}", ""),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}", ""),
        ("distributed_type: MULTI_GPU", "--deepspeed ds.json"),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}", "--beta 0.1"),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: FULL_SHARD}", ""),
    ] {
        assert_eq!(trl(cluster).outcome(more), "ok", "{cluster}");
    }
    let preset = "--gpu h100 trl grpo --accelerate_config zero3 --model_name_or_path Qwen/Qwen2.5-7B --max-tokens 576";
    assert_eq!(Launch::new(&[], preset).outcome(""), "ok");
}

#[test]
fn old_trl_generates_from_the_checkpoint_after_sleeping() {
    let launch = trl("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}");
    assert_eq!(launch.outcome("--vllm_enable_sleep_mode"), "ok");
    assert_eq!(launch.outcome("--vllm_enable_sleep_mode --from trl@1.9"), "fails stale-rollout 2");
    launch.fix("--vllm_enable_sleep_mode --from trl@1.9");
}

#[test]
fn a_smaller_micro_batch_keeps_the_batch() {
    let launch = trl("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}");
    let fix = launch.fix("--per_device_train_batch_size 256 --mean-tokens 512");
    let counts =
        fix.split(' ').filter_map(|argument| argument.split_once('=')?.1.parse::<u64>().ok());
    assert_eq!(counts.product::<u64>(), 256, "{fix}");
}

#[test]
fn trinity_trains_on_the_cards_that_the_explorers_leave() {
    let launch = Launch::new(
        &[("run.sh", "trinity run --config rl.yaml \"$@\""), ("rl.yaml", TRINITY)],
        "--gpu h100",
    );
    assert_eq!(launch.outcome(""), "ok");
    assert_eq!(launch.outcome("--env ENGINES=6"), "fails gpu-over-budget 1");
    assert_says(
        &launch.text("plan", "--env ENGINES=6"),
        "rl.yaml:8: explorer.rollout_model.engine_num=2  (now 6)",
    );
    assert_says(&launch.outcome("--env ENGINES=8"), "leave none of the 8 GPUs");
}

#[test]
fn trinity_stops_where_its_workers_assert() {
    let launch = Launch::new(&[("rl.yaml", TRINITY)], "--gpu h100");
    for (more, outcome, fix) in [
        ("buffer.batch_size=8", "fails indivisible 0", "buffer.batch_size=6"),
        ("buffer.train_batch_size=64", "fails indivisible 0", "buffer.train_batch_size=60"),
        ("trainer.max_token_len_per_gpu=256", "at-risk mode-conflict 0", "per_gpu=512"),
        ("trainer.ulysses_sequence_parallel_size=4", "fails indivisible 0", "parallel_size="),
    ] {
        assert_eq!(launch.outcome(more), outcome, "{more}");
        assert_says(&launch.fix(more), fix);
    }
}

#[test]
fn a_plan_adds_no_offload_that_only_empties_the_cache_after_the_peak() {
    let flags = "--gpu h100 --env ENGINES=6 --env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True";
    let launch = Launch::new(&[("rl.yaml", TRINITY)], flags);
    // Another layout cures the first length, and streaming the second.
    for (length, cure) in [(8192, "engine_num=2"), (16384, "trainer.offload_policy=true")] {
        let long = format!("model.model_path=Qwen/Qwen2.5-7B model.max_model_len={length}");
        let plan = launch.json("plan", &long);
        assert_eq!(plan["verdict"], "ok");
        let overrides = words(&plan["overrides"]);
        assert_says(&overrides, cure);
        assert!(!overrides.contains("_offload="), "{overrides}");
    }
}

#[test]
fn trinity_keeps_the_entropy_for_the_backward_unless_told_not_to() {
    let launch = Launch::new(&[("rl.yaml", TRINITY)], "--gpu h100 --emit-job");
    for (more, is_kept) in [
        ("", true),
        ("algorithm.entropy_loss_fn=none", false),
        ("algorithm.algorithm_type=raft", false),
        ("algorithm.algorithm_type=raft algorithm.entropy_loss_fn=default", true),
    ] {
        let job = launch.text("check", more);
        assert_says(&job, "backward actor");
        assert_eq!(job.contains("backward_entropy"), is_kept, "{more}");
    }
}

#[test]
fn what_is_not_modelled_is_named() {
    for (more, said) in [
        ("--rlhf_type dpo", "rlhf_type=dpo"),
        ("--quant_method hqq", "quantised other than by bitsandbytes"),
        ("--env CUDA_VISIBLE_DEVICES=0,1", "4 processes need a GPU each"),
        ("--optim lomo", "this optimizer"),
        ("--offload_modle true", "did you mean `offload_model`?"),
        ("--deepspeed gone.json", "`gone.json` is in neither"),
    ] {
        assert_says(&swift().outcome(more), said);
    }
    for (script, said) in [
        ("megatron sft --model m", "no reinforcement learning"),
        (
            "trl dpo --model_name_or_path m --max_completion_length 8",
            "DPOTrainer, which does no reinforcement learning",
        ),
        ("[ \"$NODE_RANK\" = 0 ] && trl grpo", "it asks for NODE_RANK"),
        ("python -m skyrl_train.entrypoints.main_base", "not modelled: SkyRL"),
        ("[ -n \"$1\" ] || { echo give a size; exit 1; }", "after printing `give a size`"),
    ] {
        assert_says(&Launch::new(&[("run.sh", script)], "--gpu h100").outcome(""), said);
    }
    assert_says(&Launch::new(&[("run.sh", SWIFT)], "").outcome(""), "what GPUs it runs on");
}
