//! ms-swift's trainers, and the servers that a script starts for them.

mod megatron;
mod ray;

use crate::{Launch, assert_says, words};

const GIB: f64 = (1_u64 << 30) as f64;

const GRPO: &str = "NPROC_PER_NODE=4 swift rlhf --rlhf_type grpo --model Qwen/Qwen2.5-7B \\
  --max_length 256 --max_completion_length 256 --num_generations 4";

fn launch(script: &str) -> Launch {
    Launch::new(&[("run.sh", &format!("{script} \"$@\""))], "--gpu h100")
}

fn grpo(flags: &str) -> Launch {
    launch(&format!("{GRPO} {flags}"))
}

/// A script that starts `server`, and then trains on GPUs 0 to 3.
fn served(server: &str) -> Launch {
    let flags = "--tuner_type lora --use_vllm true --vllm_mode server --vllm_server_host 127.0.0.1";
    launch(&format!("{server} &\nCUDA_VISIBLE_DEVICES=0,1,2,3 {GRPO} {flags}"))
}

fn job(launch: &Launch, more: &str) -> String {
    launch.text("check", &format!("{more} --emit-job"))
}

/// The lines of one table of the job file.
fn table(launch: &Launch, more: &str, name: &str) -> String {
    let job = job(launch, more);
    let (_, rest) = job.split_once(&format!("[{name}]")).unwrap_or_else(|| panic!("{job}"));
    format!("{}\n", rest.split("\n\n").next().unwrap())
}

fn peak(launch: &Launch, more: &str, field: &str) -> f64 {
    let report = launch.json("check", more);
    report[field].as_f64().unwrap_or_else(|| panic!("{report:#}")) / GIB
}

#[test]
fn a_server_on_gpus_of_its_own_is_a_pool() {
    for server in [
        "swift rollout --model Qwen/Qwen2.5-7B --vllm_tensor_parallel_size 2 --vllm_data_parallel_size 2",
        "swift rollout --model Qwen/Qwen2.5-7B --tensor_parallel_size 2 --data_parallel_size 2",
        "trl vllm-serve --model Qwen/Qwen2.5-7B --tensor-parallel-size 2 --data-parallel-size 2",
        "vllm serve Qwen/Qwen2.5-7B -tp 2 -dp=2",
    ] {
        let launch = served(&format!("CUDA_VISIBLE_DEVICES=4,5,6,7 {server}"));
        assert_eq!(launch.outcome(""), "ok", "{server}");
        assert_says(&table(&launch, "", "cluster"), "gpus = 8\n");
        assert_says(&table(&launch, "", "pools.rollout"), "gpus = 4\n");
        assert_says(&table(&launch, "", "models.rollout"), "tensor_parallel = 2\n");
        assert_says(&launch.step(""), "sync actor rollout, generate rollout");
        assert!(!launch.text("check", "").contains("started apart"));
    }
}

#[test]
fn a_server_that_cannot_hold_its_model_fails_at_its_own_line() {
    let launch = served("CUDA_VISIBLE_DEVICES=4 swift rollout --vllm_gpu_memory_utilization 0.15");
    // What follows the launch's name is for the trainer.
    for more in ["", "--vllm_gpu_memory_utilization 0.9"] {
        assert_eq!(launch.outcome(more), "fails gpu-over-budget 0");
        assert_says(&launch.text("check", more), "run.sh:1:");
    }
}

#[test]
fn a_server_on_the_trainers_gpus_shares_their_memory() {
    let shared = |gpu, fraction| {
        served(&format!(
            "CUDA_VISIBLE_DEVICES={gpu} swift rollout --vllm_gpu_memory_utilization {fraction}"
        ))
    };
    assert_eq!(shared(3, 0.4).outcome(""), "ok");
    assert_eq!(shared(3, 0.9).outcome(""), "fails gpu-over-budget 0");
    assert_eq!(shared(0, 0.4).outcome(""), "fails mode-conflict 0");
    assert_says(&served("swift rollout").text("check", ""), "NCCL cannot send");

    let elsewhere = "--vllm_server_host node2";
    assert_eq!(shared(0, 0.9).outcome(elsewhere), "ok");
    assert_says(&shared(0, 0.9).text("check", elsewhere), "runs on another machine");
}

#[test]
fn the_server_and_not_the_trainer_bounds_the_sequences() {
    let launch = served("CUDA_VISIBLE_DEVICES=4 swift rollout --vllm_max_model_len 400");
    assert_says(&launch.text("check", "--vllm_max_model_len 100"), "32 to 400 tokens");
    let turns = "--multi_turn_scheduler tools --vllm_max_model_len 4000";
    let launch = served(&format!("CUDA_VISIBLE_DEVICES=4 swift rollout {turns}"));
    assert_says(&launch.text("check", ""), "32 to 4000 tokens");
}

#[test]
fn a_server_that_is_not_counted_is_named() {
    for (server, outcome, said) in [
        ("true", "ok", "started apart from this launch"),
        ("CUDA_VISIBLE_DEVICES=4 swift rollout --port 8001", "ok", "(run.sh:1) is not counted"),
        ("CUDA_VISIBLE_DEVICES=4 vllm serve m -q awq", "ok", "quantised weights in a server"),
        ("CUDA_VISIBLE_DEVICES=4 vllm serve m -tp $(nproc)", "ok", "is not counted"),
        ("CUDA_VISIBLE_DEVICES=3 swift deploy --port 9000", "at-risk mode-conflict 0", "own"),
        ("CUDA_VISIBLE_DEVICES=4 vllm serve m -tp 2", "fails mode-conflict 0", "and sees 1"),
    ] {
        assert_eq!(served(server).outcome(""), outcome, "{server}");
        assert_says(&served(server).text("check", ""), said);
    }
}

#[test]
fn an_engine_holds_an_adapter_only_if_it_is_told_to() {
    let script = "torchrun --nnodes 16 --nproc_per_node 8 swift/cli/rlhf.py --rlhf_type grpo \\
         --model Qwen/Qwen3-235B-A22B --train_type lora --lora_rank 128 --deepspeed zero3 \\
         --use_vllm true --vllm_mode colocate --vllm_tensor_parallel_size 8 \\
         --vllm_enable_expert_parallel true --vllm_gpu_memory_utilization 0.7 \\
         --vllm_max_model_len 10240 --max_length 8192 --max_completion_length 2048 \\
         --sleep_level 1 --offload_model true --offload_optimizer true";
    let launch = Launch::new(&[("run.sh", script)], "--gpu h20");
    // The 438 GiB that a sync gathers are what fails, beside an eighth of them in the engine.
    let report = launch.text("check", "");
    assert_eq!(launch.outcome(""), "fails gpu-over-budget 1");
    assert_says(&report, "move_model_batches");
    let weights = report.lines().find(|line| line.contains("rollout.weights"));
    assert_says(weights.unwrap_or(&report), "54.");
    assert_eq!(launch.outcome("--vllm_enable_lora true"), "fails gpu-over-budget 0");
}

#[test]
fn the_keys_of_a_launch_choose_the_releases_to_try() {
    for (flags, expected) in [
        ("--vllm_mode colocate", "4.4.2 4.4.3"),
        ("--train_type lora --vllm_mode colocate", "3.9 3.12 4.4.2"),
        ("--train_type lora", "3.9 3.12"),
        ("--vllm_mode colocate --gc_collect_after_offload true", "3.5 3.9"),
        ("--vllm_mode colocate --tensor_parallel_size 2", "3.5"),
        ("--num_infer_workers 4 --tensor_parallel_size 2", "3.4"),
    ] {
        let launch = grpo(&format!(
            "--use_vllm true --vllm_gpu_memory_utilization 0.4 --vllm_max_model_len 512 {flags}"
        ));
        assert_eq!(launch.outcome(""), "ok", "{flags}");
        let report = launch.text("check", "--verbose");
        let mut tried = vec!["3.4", "3.5", "3.9", "3.12", "4.4.2", "4.4.3"];
        tried.retain(|version| report.contains(&format!("ms-swift {version} with")));
        assert_eq!(tried.join(" "), expected, "{report}");
    }
    assert_says(&grpo("--tuner_type lora --use_vllm true").outcome(""), "colocate or server");
}

#[test]
fn version_3_4_offloads_before_it_syncs() {
    let launch = grpo(
        "--use_vllm true --num_infer_workers 4 --tensor_parallel_size 2 --beta 0 --sleep_level 1 \\
         --vllm_gpu_memory_utilization 0.5 --offload_model true",
    );
    assert_says(
        &launch.step(""),
        "offload actor, trim, wake rollout, sync actor rollout via=host, generate rollout, \
         sleep rollout, onload actor",
    );
    assert_says(&table(&launch, "", "models.rollout"), "tensor_parallel = 2\n");
    assert_eq!(launch.outcome(""), "ok");
    assert!(!launch.step("--deepspeed zero3").contains("offload"));
    assert!(!launch.step("--sleep_level 0").contains("offload"));
}

#[test]
fn version_3_4_runs_its_engines_on_the_gpus_that_are_left() {
    let launch = grpo("--use_vllm true --train_type lora");
    let five = "--env CUDA_VISIBLE_DEVICES=0,1,2,3,4";
    assert_eq!(launch.outcome(five), "ok");
    assert_says(&table(&launch, five, "pools.rollout"), "gpus = 1\n");
    assert_eq!(launch.outcome(&format!("{five} --vllm_device cuda:4")), "ok");
    assert_says(&launch.outcome(&format!("{five} --vllm_device cuda:3")), "the trainer's GPUs");
    assert_eq!(launch.fix(&format!("{five} --num_infer_workers 2")), "--num_infer_workers=1");
}

#[test]
fn versions_3_5_to_3_9_gather_one_tensor_at_a_time() {
    let launch = launch(
        "NPROC_PER_NODE=8 swift rlhf --rlhf_type grpo --model Qwen/Qwen2.5-32B --train_type full \\
         --use_vllm true --vllm_mode server --vllm_server_host node2 --deepspeed zero3 --beta 0 \\
         --max_length 256",
    );
    assert_eq!(launch.outcome("--from ms-swift@3.9"), "ok");
    // The second sync is the first beside the optimizer's moments.
    assert_eq!(launch.outcome("--from ms-swift@3.10"), "fails gpu-over-budget 2");
    assert_eq!(launch.outcome(""), "at-risk gpu-over-budget 2");
}

#[test]
fn a_tower_is_frozen_unless_it_is_told_to_train() {
    let launch = grpo("--model Qwen/Qwen2.5-VL-7B-Instruct --tuner_type full --max_length 4096");
    assert_says(&table(&launch, "", "models.actor"), "frozen_towers = true");
    assert!(!table(&launch, "--freeze_vit false", "models.actor").contains("frozen_towers"));
    assert_says(&launch.text("check", ""), "0 to 4096 tokens of a sequence come from images");
    // 200,704 pixels are 256 squares of 28.
    for pixels in ["--env MAX_PIXELS=200704", r#"--model_kwargs={"max_pixels":200704}"#] {
        let two = format!(r#"{pixels} --vllm_limit_mm_per_prompt={{"image":2}}"#);
        assert_says(&launch.text("check", &two), "0 to 512 tokens of a sequence");
    }
}

fn ppo() -> Launch {
    launch(
        "NPROC_PER_NODE=4 swift rlhf --rlhf_type ppo --model Qwen/Qwen2.5-7B \\
         --reward_model Qwen/Qwen2.5-3B --max_length 256 --response_length 256",
    )
}

#[test]
fn ppo_trains_a_value_model_beside_the_policy() {
    let launch = ppo();
    assert_eq!(
        launch.step(""),
        "generate actor, forward actor adapter=off, forward critic, forward reward, \
         backward critic, backward actor, step critic, step actor"
    );
    assert_says(&job(&launch, ""), "repeat = 4,");
    assert_says(&table(&launch, "", "models.critic"), "Qwen2.5-3B");
    assert_says(&table(&launch, "", "models.actor"), "checkpointing = false");
    assert_eq!(launch.outcome(""), "ok");
    assert_says(&launch.text("check", ""), "under DDP");
    assert!(!launch.text("check", "--deepspeed zero2").contains("under DDP"));
    // 7.6 billion weights and twice 3.1 billion, in bf16.
    let low = peak(&launch, "", "gpu_peak_bytes");
    assert!((25.7..31.0).contains(&low), "{low}");

    assert_says(&launch.step("--tuner_type full"), "forward ref, forward critic");
    assert_says(&launch.outcome("--tuner_type full"), "fails gpu-over-budget");
    assert_says(&launch.fix("--tuner_type full"), "--deepspeed=zero");
    assert_eq!(launch.fix("--num_mini_batches 3"), "--num_mini_batches=1");
    assert_eq!(launch.fix("--whiten_rewards true"), "--whiten_rewards=false");
}

#[test]
fn ppo_keeps_the_scores_of_everything_that_it_generates() {
    let high = |more| peak(&ppo(), more, "gpu_peak_high_bytes");
    let many = "--gradient_accumulation_steps 128 --local_rollout_forward_batch_size 1";
    // Three copies of 128 x 256 x 152,064 scores in fp32 are 55.7 GiB.
    assert!(high(many) > 25.7 + 55.7);
    assert!(high("") < 60.0);
}

#[test]
fn a_launch_fails_where_ms_swift_asserts() {
    let engine = "--use_vllm true --vllm_gpu_memory_utilization 0.4 --vllm_mode";
    for (more, fix) in [
        ("--padding_free true", "--attn_impl=flash_attn"),
        ("--use_liger_kernel true --log_entropy true", "--use_liger_kernel=false"),
        ("--use_liger_kernel true --advantage_estimator rloo", "--use_liger_kernel=false"),
        (
            "--use_vllm true --vllm_mode colocate --vllm_gpu_memory_utilization 0.4 --vllm_max_model_len 200000",
            "--vllm_max_model_len=131072",
        ),
        ("--truncation_strategy right", "--truncation_strategy=left"),
        ("--fsdp fsdp2 --save_only_model true", "--save_only_model=false"),
        ("--generation_batch_size 16 --steps_per_generation 2", "--generation_batch_size=8"),
        ("--rlhf_type gkd --sequence_parallel_size 2", "--sequence_parallel_size=1"),
        ("--gpus 8 --sequence_parallel_size 8", "--sequence_parallel_size=1"),
        (&format!("{engine} colocate --async_generate true"), "--async_generate=false"),
        (&format!("{engine} server"), "--vllm_server_host=127.0.0.1"),
    ] {
        assert_eq!(grpo("").outcome(more), "fails mode-conflict 0", "{more}");
        assert_eq!(grpo("").fix(more), fix);
    }
    for (more, said) in [
        ("--vllm_mode colocate", "needs `use_vllm`"),
        ("--ref_model Qwen/Qwen2.5-7B", "takes a `ref_model`"),
        ("--reward_funcs format soft_overlong", "needs this length"),
        ("--rlhf_type gkd --teacher_model_server http://t:1", "say how many"),
    ] {
        assert_eq!(grpo("").outcome(more), "fails mode-conflict 0", "{more}");
        assert_says(&grpo("").text("check", more), said);
    }
    // This check came after 4.0.
    assert_eq!(grpo("").outcome("--rlhf_type gkd --seq_kd true"), "at-risk mode-conflict 0");
}

#[test]
fn ring_attention_takes_what_the_kv_heads_leave() {
    let more = "--gpus 8 --sequence_parallel_size 8 --padding_free true --attn_impl flash_attn";
    assert_eq!(grpo("").outcome(more), "ok");
    let actor = table(&grpo(""), more, "models.actor");
    assert_says(&actor, "sequence_parallel = 4\n");
    assert_says(&actor, "tokens = [16, 256]\n");
}

#[test]
fn every_reward_model_scores_a_whole_generation() {
    let launch =
        grpo("--reward_model Qwen/Qwen2.5-3B Qwen/Qwen2.5-1.5B --gradient_accumulation_steps 4");
    assert_says(&launch.step(""), "forward reward, forward reward2");
    assert_says(&table(&launch, "", "models.reward2"), "forward_tokens = [128, 2048]\n");
    assert_eq!(launch.outcome(""), "ok");
}

#[test]
fn an_adapters_own_base_teaches_without_a_second_copy() {
    let launch = grpo("--rlhf_type gkd --teacher_model Qwen/Qwen2.5-7B --deepspeed zero0");
    assert_says(&launch.step(""), "forward actor adapter=off, backward actor");
    assert!(peak(&launch, "", "gpu_peak_bytes") < 20.0);
    assert_says(&launch.outcome("--tuner_type full"), "under stage 0");
}

#[test]
fn qlora_shrinks_the_trainer_and_the_engine() {
    let launch = grpo(
        "--use_vllm true --vllm_mode colocate --vllm_gpu_memory_utilization 0.15 --vllm_max_model_len 512",
    );
    assert_eq!(launch.outcome(""), "fails gpu-over-budget 0");
    let quantised = "--quant_method bnb --quant_bits 4";
    assert_eq!(launch.outcome(quantised), "ok");
    assert_says(&table(&launch, quantised, "models.actor"), "quantization = ");
}

#[test]
fn a_plan_offers_liger_where_ms_swift_takes_it_and_else_sequence_parallelism() {
    let long = "--max_completion_length 4096 --per_device_train_batch_size 8";
    let advice = |more: &str| words(&grpo(long).json("plan", more)["overrides"]);
    assert_says(&advice(""), "--use_liger_kernel=true");
    let without = advice("--advantage_estimator rloo");
    assert_says(&without, "--sequence_parallel_size=");
    assert!(!without.contains("liger"), "{without}");
}

#[test]
fn a_flag_that_no_release_has_is_listed() {
    assert_says(&grpo("--my_replay_buffer 4").text("check", ""), "my_replay_buffer");
}

const GKD: &str = "--rlhf_type gkd --teacher_model Qwen/Qwen2.5-14B";

#[test]
fn gkd_starts_its_engine_even_if_it_never_generates() {
    let launch = grpo(&format!("{GKD} --lmbda 0"));
    let engine = "--use_vllm true --vllm_mode colocate";
    assert_eq!(launch.outcome(""), "ok");
    assert_eq!(launch.outcome(engine), "fails gpu-over-budget 0");
    assert!(!launch.step(engine).contains("generate"));
    assert_eq!(launch.outcome(&format!("{engine} --vllm_gpu_memory_utilization 0.3")), "ok");
}

#[test]
fn gkds_loss_holds_many_copies_of_the_logits() {
    let launch = grpo(&format!(
        "{GKD} --lmbda 0 --deepspeed zero2 --max_length 4096 --per_device_train_batch_size 2"
    ));
    let high = |more| peak(&launch, more, "gpu_peak_high_bytes");
    // One copy is of 8192 tokens in bf16.
    let copy = 8192.0 * 152_064.0 * 2.0 / GIB;
    assert!(high("") - high("--gkd_logits_topk 20") > 8.9 * copy);
    assert!(high("") - high("--beta 1") > 3.9 * copy);
}

#[test]
fn an_offloaded_teacher_is_beside_the_students_activations() {
    let launch = grpo(&format!("{GKD} --lmbda 0 --offload_teacher_model true"));
    assert_says(&table(&launch, "", "models.actor"), "extra_backward");
}

#[test]
fn a_teacher_is_the_students_base_only_where_ms_swift_sees_that() {
    let launch = grpo("--rlhf_type gkd --teacher_model Qwen/Qwen2.5-7B");
    for more in ["--teacher_adapters a", "--train_type lora"] {
        assert_says(&launch.step(more), "forward teacher");
    }
}

#[test]
fn a_teacher_is_sharded_only_beside_a_student_under_deepspeed() {
    let launch = grpo(&format!("{GKD} --teacher_deepspeed zero3"));
    assert_says(&table(&launch, "", "models.teacher"), "strategy = \"ddp\"");
    assert_says(&table(&launch, "--deepspeed zero2", "models.teacher"), "strategy = \"zero3\"");
}

#[test]
fn a_larger_batch_for_evaluation_is_counted() {
    let launch = grpo("--per_device_eval_batch_size 256");
    assert_eq!(launch.outcome(""), "ok");
    assert_says(&launch.outcome("--split_dataset_ratio 0.1"), "at-risk gpu-over-budget");
    assert_eq!(launch.outcome("--split_dataset_ratio 0.1 --eval_strategy no"), "ok");
}

#[test]
fn the_variables_of_a_file_reach_the_trainer() {
    let file = |variables: &str| {
        let text = format!(
            "rlhf_type: grpo\nmodel: Qwen/Qwen2.5-1.5B\nmax_length: 256\nnum_generations: 2\n\
             use_vllm: true\nvllm_mode: colocate\nvllm_gpu_memory_utilization: 0.5\n\
             vllm_max_model_len: 200000\nENV:\n  NPROC_PER_NODE: 2\n  {variables}\n"
        );
        Launch::new(&[("run.yaml", &text)], "--gpu h100")
    };
    assert_eq!(file("A: 1").outcome(""), "fails mode-conflict 0");
    assert_eq!(file("VLLM_ALLOW_LONG_MAX_MODEL_LEN: 1").outcome(""), "ok");
}

#[test]
fn what_a_teacher_rules_out_in_grpo_fails() {
    let launch = grpo("--teacher_model Qwen/Qwen2.5-1.5B");
    assert_eq!(launch.outcome("--from ms-swift@4.4.3"), "ok");
    for (more, said) in [
        ("--loss_type fipo", "takes no teacher"),
        ("--off_policy_sequence_mask_delta 0.1", "no sequence is masked"),
        ("--dynamic_sample true", "needs `reward_funcs`"),
        ("--advantage_reweight rlsd --sdar_loss_coef 1", "cannot both be used"),
    ] {
        let more = format!("{more} --from ms-swift@4.4.3");
        assert_eq!(launch.outcome(&more), "fails mode-conflict 0", "{more}");
        assert_says(&launch.text("check", &more), said);
    }
    assert_says(&launch.text("check", "--load_args true"), "`args.json` is not read");
}
