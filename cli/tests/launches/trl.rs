//! TRL's trainers and releases.

use crate::{Launch, assert_says, words};

const SMALL: &str = "--model_name_or_path Qwen/Qwen2.5-0.5B --gpus 1 --gpu h100 --max-tokens 512";
const REWARD: &str = "--reward_model_path Qwen/Qwen2.5-1.5B";
const TEACHER: &str = "--teacher_model_name_or_path Qwen/Qwen2.5-1.5B";

fn command(name: &str) -> Launch {
    Launch::new(&[("run.sh", &format!("trl {name} \"$@\""))], SMALL)
}

/// A trainer that has no command of its own.
fn trainer(class: &str) -> Launch {
    Launch::new(&[("run.yaml", &format!("trainer_class: {class}"))], SMALL)
}

fn job(launch: &Launch, more: &str) -> String {
    launch.text("check", &format!("{more} --emit-job"))
}

/// The table of one model in the launch's job file.
fn table(launch: &Launch, more: &str, model: &str) -> String {
    let job = job(launch, more);
    let (_, rest) = job.split_once(&format!("[models.{model}]")).unwrap_or_else(|| panic!("{job}"));
    rest.split("\n[").next().unwrap().to_owned()
}

fn high(launch: &Launch, more: &str) -> u64 {
    let report = launch.json("check", more);
    report["gpu_peak_high_bytes"].as_u64().unwrap_or_else(|| panic!("{report}"))
}

#[test]
fn rloo_always_takes_old_log_probs_and_has_a_reference_by_default() {
    assert_eq!(command("grpo").step(""), "generate actor, backward actor, step actor");
    let rloo = command("rloo");
    assert_eq!(
        rloo.step(""),
        "generate actor, forward actor, forward ref, backward actor, step actor"
    );
    assert_says(&rloo.step("--use_peft"), "forward actor, forward actor adapter=off");
    // Its groups are of two, and GRPO's of eight.
    assert_eq!(rloo.outcome("--per_device_train_batch_size 2"), "ok");
    assert_eq!(command("grpo").outcome("--per_device_train_batch_size 2"), "fails indivisible 0");
    assert_says(&rloo.outcome("--from trl@0.21"), "RLOOTrainer in trl 0.21");
}

#[test]
fn online_dpo_trains_on_two_completions_of_each_prompt() {
    let (launch, more) = (trainer("OnlineDPOTrainer"), &format!("{REWARD} --max_length 256"));
    assert_eq!(launch.outcome(more), "ok");
    assert_eq!(
        launch.step(more),
        "generate actor, forward ref, forward reward, backward actor, step actor"
    );
    // Sixteen sequences are cut to `max_length` for training, and are whole in the KV cache.
    let actor = table(&launch, more, "actor");
    assert_says(&actor, "\ntokens = [512, 4096]");
    assert_says(&actor, "generate_tokens = [512, 8192]");
    let engine = table(&launch, &format!("{more} --use_vllm"), "rollout");
    assert_says(&engine, "memory_fraction = 0.55");
    assert_says(&engine, "max_length = 320");
}

#[test]
fn nash_md_and_xpo_are_checked_in_the_releases_that_have_them() {
    for (class, tokens) in [("NashMDTrainer", "[256, 4096]"), ("XPOTrainer", "[512, 8192]")] {
        let launch = trainer(class);
        assert_eq!(launch.outcome(REWARD), "ok");
        assert_says(&table(&launch, REWARD, "actor"), &format!("\ntokens = {tokens}"));
        assert_says(&launch.outcome("--from trl@1.20"), &format!("{class} in trl 1.20"));
        assert_says(&launch.text("check", "--use_vllm"), "does not use `use_vllm`");
    }
}

#[test]
fn ppo_trains_a_value_model_and_never_checkpoints() {
    let (launch, more) =
        (trainer("PPOTrainer"), &format!("{REWARD} --per_device_train_batch_size 2"));
    assert_eq!(launch.outcome(more), "ok");
    assert_says(&launch.step(more), "forward critic, backward critic, backward actor, step critic");
    assert_says(&table(&launch, more, "actor"), "checkpointing = false");
    assert_eq!(launch.outcome("--reward_model_path Qwen/Qwen2.5-7B"), "fails gpu-over-budget 1");
    assert_eq!(launch.outcome(&format!("{more} --num_mini_batches 3")), "fails indivisible 0");
    assert_eq!(launch.fix(&format!("{more} --whiten_rewards true")), "--whiten_rewards=false");
}

#[test]
fn distillation_holds_a_teacher_and_many_copies_of_the_logits() {
    let (gkd, more) =
        (trainer("GKDTrainer"), &format!("{TEACHER} --per_device_train_batch_size 2"));
    assert_eq!(gkd.step(more), "generate actor, forward teacher, backward actor, step actor");
    assert!(!gkd.step(&format!("{more} --lmbda 0")).contains("generate"));
    let logits = 2 * 512 * 151_936 * 4;
    let saved = high(&gkd, more) - high(&gkd, &format!("{more} --beta 1"));
    assert!(saved >= 7 * logits, "{saved}");
    // Qwen2.5-7B pads its vocabulary further.
    assert_eq!(
        gkd.outcome("--teacher_model_name_or_path Qwen/Qwen2.5-7B"),
        "fails mode-conflict 0"
    );
    for class in ["GOLDTrainer", "DistillationTrainer"] {
        assert_eq!(trainer(class).outcome(more), "ok");
    }
}

#[test]
fn each_reward_model_scores_a_whole_generation_at_once() {
    let file = "model_name_or_path: Qwen/Qwen2.5-0.5B\ngradient_accumulation_steps: 4\n\
                reward_model_name_or_path: [Qwen/Qwen2.5-1.5B, Qwen/Qwen2.5-3B]";
    let launch = Launch::new(&[("run.yaml", file)], "--gpus 1 --gpu h100 --max-tokens 512");
    assert_eq!(launch.outcome(""), "ok");
    assert_says(&launch.step(""), "forward reward, forward reward2");
    assert_says(&table(&launch, "", "reward2"), "tokens = [1024, 16384]");
}

#[test]
fn other_trainers_are_refused_by_name() {
    assert_says(&command("sft").outcome(""), "SFTTrainer, which does no reinforcement learning");
    assert_says(&trainer("MiniLLMTrainer").outcome(""), "the trainer `MiniLLMTrainer`");
    let file = Launch::new(&[("run.yaml", "packing: true")], SMALL);
    assert_says(&file.outcome("--from trl"), "SFTTrainer");
}

#[test]
fn a_program_that_cannot_be_read_gets_no_verdict_from_defaults() {
    let launch = Launch::new(&[("run.sh", "accelerate launch gone.py")], "--gpus 1 --gpu h100");
    assert_says(&launch.outcome("--from trl"), "`gone.py` could not be read");
    let stated = "model_name_or_path=Qwen/Qwen2.5-0.5B --max-tokens 512";
    assert_says(&launch.outcome(&format!("--from trl {stated}")), "could not be read");
    assert_eq!(launch.outcome(&format!("trainer_class=GRPOTrainer {stated}")), "ok");
}

#[test]
fn older_releases_have_their_own_defaults() {
    let launch = Launch::new(&[("run.yaml", "use_vllm: true")], "--gpus 1 --gpu h100");
    let under = |release: &str| {
        job(&launch, &format!("--model_name_or_path Qwen/Qwen2.5-0.5B --from trl@{release}"))
    };
    // Prompts are cut to 512 tokens, and completions to 256.
    assert_says(&under("0.18"), "\ntokens = [256, 6144]");
    for (part, until, after) in [
        ("[models.ref]", "0.18", "0.19"),
        ("compute_dtype", "0.18", "0.19"),
        ("checkpointing = false", "0.21", "0.22"),
        (", 6144]", "0.25", "0.26"),
        ("external_engine", "0.29", "1.0"),
    ] {
        assert_says(&under(until), part);
        assert!(!under(after).contains(part), "{part} in {after}");
    }
}

#[test]
fn older_releases_count_their_batches_otherwise() {
    let launch = command("grpo");
    let accumulated = "--per_device_train_batch_size 2 --gradient_accumulation_steps 4";
    assert_says(&table(&launch, &format!("{accumulated} --from trl@0.14"), "actor"), "8192]");
    assert_eq!(launch.outcome(&format!("{accumulated} --from trl@0.16")), "fails indivisible 0");
    assert_eq!(launch.outcome(&format!("{accumulated} --from trl@0.17")), "ok");
}

#[test]
fn the_first_releases_keep_a_gpu_for_the_engine() {
    let script = "accelerate launch --num_processes 7 trl/scripts/grpo.py --use_vllm \
                  --model_name_or_path Qwen/Qwen2.5-0.5B --num_generations 7 \
                  --per_device_train_batch_size 2 \"$@\"";
    let launch = Launch::new(&[("run.sh", script)], "--gpu h100 --from trl@0.15");
    for more in ["", "--gpus 8"] {
        assert_eq!(launch.outcome(more), "ok");
        assert_says(&job(&launch, more), "gpus = 8");
        assert_says(&table(&launch, more, "rollout"), "pool = ");
    }
    // Nine tenths of a trainer's GPU leave it no room.
    assert_says(&launch.outcome("--vllm_device cuda:0"), "fails gpu-over-budget");
}

#[test]
fn a_key_or_a_pin_chooses_an_older_release() {
    let versions = |launch: &Launch, more| launch.json("check", more)["versions"].to_string();
    let by_key = versions(&command("grpo"), "--use_vllm --vllm_device auto");
    assert!(by_key.contains("trl 0.15") && !by_key.contains("trl 1."), "{by_key}");
    let files = [("run.sh", "trl grpo \"$@\""), ("requirements.txt", "trl>=0.17,<0.24")];
    let by_pin = versions(&Launch::new(&files, SMALL), "");
    assert!(by_pin.contains("trl 0.18") && !by_pin.contains("trl 0.14"), "{by_pin}");
}

#[test]
fn what_trl_asserts_at_start_up_fails() {
    let launch = command("grpo");
    for (more, fix) in [
        ("--sync_ref_model", "--sync_ref_model=false"),
        ("--bf16 --fp16", "--fp16=false"),
        ("--log_completions_hub_repo a/b", "--log_completions=true"),
        ("--use_vllm --vllm_max_model_length 200000", "--vllm_max_model_length=32768"),
        ("--use_vllm --top_p 0.9 --from trl@1.20", "--vllm_importance_sampling_correction=false"),
        (
            "--use_liger_kernel --top_entropy_quantile 0.2 --from trl@1.9",
            "--use_liger_kernel=false",
        ),
    ] {
        assert_eq!(launch.outcome(more), "fails mode-conflict 0", "{more}");
        assert_eq!(launch.fix(more), fix);
    }
    for more in [
        "--generation_batch_size 8 --steps_per_generation 1",
        "--reward_funcs a b --reward_weights 1",
        "--use_peft --lora_target_modules q_proj lm_head --from trl@1.20",
    ] {
        assert_eq!(launch.outcome(more), "fails mode-conflict 0", "{more}");
    }
    assert_eq!(launch.outcome("--use_vllm --top_p 0.9 --top_k 20"), "ok");
}

#[test]
fn settings_beside_the_batch_count_too() {
    let launch = command("grpo");
    let base = high(&launch, "--from trl@1.9");
    for more in [
        "--eval_strategy steps --per_device_eval_batch_size 64",
        "--entropy_coef 0.01",
        "--pad_to_multiple_of 256",
        "--activation_checkpointing false",
    ] {
        assert!(high(&launch, &format!("--from trl@1.9 {more}")) > base, "{more}");
    }
    let zero3 = "--accelerate_config zero3 --beta 0.1 --sync_ref_model";
    assert_says(&launch.step(zero3), "gather actor, gather ref");
    assert_eq!(launch.outcome(zero3), "ok");
    let kwargs = r#"--dtype float32 --model_init_kwargs={"dtype":"bfloat16"}"#;
    assert_says(&table(&launch, kwargs, "actor"), "dtype = \"bf16\"");
}

#[test]
fn an_engines_limit_bounds_nothing_without_that_engine() {
    let launch =
        Launch::new(&[], "--gpu h100 --gpus 1 trl grpo --model_name_or_path Qwen/Qwen2.5-0.5B");
    assert_eq!(high(&launch, "--vllm_max_model_length 512"), high(&launch, ""));
}

#[test]
fn a_plan_offers_the_fused_loss() {
    let more = "--from trl@1.14 --per_device_train_batch_size 192";
    assert_says(
        &words(&command("grpo").json("plan", more)["overrides"]),
        "--use_liger_kernel=true",
    );
}

#[test]
fn logits_are_those_of_completions_and_are_cast_unless_deepspeed_runs() {
    let launch =
        Launch::new(&[], "--gpu h100 --gpus 8 trl grpo --model_name_or_path Qwen/Qwen2.5-0.5B");
    // The high end of 2,048 more tokens in each of 8 sequences, in copies of their bf16 logits.
    let copies = |more: &str, key: &str| {
        let [short, long] = [2048, 4096].map(|n| high(&launch, &format!("{more} --{key} {n}")));
        (long - short) / (8 * 2048 * 151_936 * 2)
    };
    let zero = "--from trl@0.25 --accelerate_config zero2";
    assert_eq!(copies(zero, "max_prompt_length"), 0);
    assert!((2..4).contains(&copies(zero, "max_completion_length")));
    assert!((8..12).contains(&copies("--from trl@0.25", "max_completion_length")));
}

#[test]
fn a_key_that_trl_does_not_have_is_listed() {
    let file = "num_generations: 4\nmy_judge_size: 7\noverwrite_output_dir: true";
    let report =
        Launch::new(&[("run.yaml", file)], SMALL).json("check", "--accelerate_config zero2");
    assert_eq!(words(&report["unknown_keys"]), "my_judge_size");
}

#[test]
fn the_asynchronous_trainer_packs_up_to_its_servers_limit() {
    let launch = trainer("AsyncGRPOTrainer");
    assert_eq!(launch.outcome(""), "ok");
    let actor = table(&launch, "", "actor");
    assert_says(&actor, "\ntokens = [32, 32768]");
    assert_says(&actor, "external_engine");
    assert_says(&table(&launch, "--token_budget 4096", "actor"), "\ntokens = [32, 4096]");
}

#[test]
fn a_server_that_the_script_starts_is_counted_and_bounds_the_sequences() {
    let script = "CUDA_VISIBLE_DEVICES=0 trl vllm-serve --model Qwen/Qwen2.5-0.5B --max_model_len 1024 &
                  CUDA_VISIBLE_DEVICES=1 trl grpo --model_name_or_path Qwen/Qwen2.5-0.5B --use_vllm --vllm_mode server";
    let launch = Launch::new(&[("run.sh", script)], "--gpu h100");
    assert_eq!(launch.outcome(""), "ok");
    assert_says(&table(&launch, "", "rollout"), "pool = ");
    assert_says(&table(&launch, "--from trl@1.14", "actor"), "\ntokens = [256, 8192]");
}

#[test]
fn qlora_fits_where_lora_does_not() {
    let flags = "--gpu-memory 16GiB --gpus 1 --max-tokens 256 trl grpo --dtype bfloat16 \
                 --model_name_or_path Qwen/Qwen2.5-14B --per_device_train_batch_size 2 --num_generations 2";
    let launch = Launch::new(&[], flags);
    assert_says(&launch.outcome("--use_peft"), "fails gpu-over-budget");
    assert_eq!(launch.outcome("--use_peft --load_in_4bit"), "ok");
    assert_says(&launch.outcome("--load_in_4bit"), "fails");
}

const SCRIPT: &str = "from trl import GRPOConfig, GRPOTrainer
from peft import LoraConfig
args = GRPOConfig(per_device_train_batch_size=4, num_generations=4, max_completion_length=1024)
GRPOTrainer(model='Qwen/Qwen2.5-3B', args=args, peft_config=LoraConfig(r=16)).train()
";

#[test]
fn a_script_gets_its_own_verdict_alone_or_behind_a_launcher() {
    let flags = "--gpu h100 --max-tokens 2048";
    let alone = Launch::new(&[("lora.py", SCRIPT)], flags);
    let files = [("lora.sh", "accelerate launch --num_processes 1 lora.py"), ("lora.py", SCRIPT)];
    let wrapped = Launch::new(&files, flags);
    assert_eq!([alone.outcome(""), wrapped.outcome("--from trl")], ["ok", "ok"]);
    assert_eq!(high(&alone, ""), high(&wrapped, ""));
    assert_says(&table(&wrapped, "", "actor"), "lora_rank = 16");
}

#[test]
fn a_prompt_limit_in_a_script_dates_it() {
    let script = SCRIPT.replace("num_gen", "max_prompt_length=64, num_gen");
    let report = Launch::new(&[("old.py", &script)], "--gpu h100").json("check", "");
    let versions = report["versions"].to_string();
    assert!(versions.contains("trl 0.25") && !versions.contains("trl 1."), "{versions}");
}

#[test]
fn self_distillation_copies_the_policy_unless_it_has_an_adapter() {
    for class in ["SDFTTrainer", "SDPOTrainer"] {
        let launch = trainer(class);
        assert_eq!(launch.outcome(""), "ok");
        assert_says(&launch.step(""), "forward teacher");
        assert_says(&launch.step("--use_peft"), "generate actor, forward actor, backward actor");
        assert!(high(&launch, "--distillation_mode full_logits") > high(&launch, ""));
    }
}

#[test]
fn the_newest_release_may_round_prompts_and_completions_up() {
    let tokens = |more: &str| table(&command("grpo"), &format!("--from trl@1.20 {more}"), "actor");
    assert_says(&tokens(""), &format!("\ntokens = [256, {}]", 8 * (512 + 2 * 127)));
    assert_says(&tokens("--attn_implementation flash_attention_2"), "\ntokens = [256, 4096]");
}

#[test]
fn a_script_with_no_launcher_can_be_given_one() {
    let launch = Launch::new(&[("lora.py", SCRIPT)], "--gpu h100");
    assert_says(&launch.text("check", ""), "it runs in one process on one GPU");
    assert_says(&table(&launch, "accelerate_config=zero3", "actor"), "zero3");
}

#[test]
fn an_older_dtype_dates_a_script_that_hands_it_on() {
    let script = "from trl import GRPOConfig, GRPOTrainer, ModelConfig, TrlParser
from transformers import AutoModelForCausalLM
args, model = TrlParser((GRPOConfig, ModelConfig)).parse_args_and_config()
policy = AutoModelForCausalLM.from_pretrained(model.model_name_or_path, torch_dtype=model.torch_dtype)
GRPOTrainer(model=policy, args=args).train()
";
    let command = "python old.py --model_name_or_path Qwen/Qwen2.5-0.5B --torch_dtype bfloat16";
    let launch = Launch::new(&[("run.sh", command), ("old.py", script)], "--gpu h100");
    let versions = launch.json("check", "")["versions"].to_string();
    assert!(versions.contains("trl 0.25") && !versions.contains("trl 1."), "{versions}");
    assert_says(&table(&launch, "", "actor"), "\ndtype = \"bf16\"");
}

#[test]
fn a_large_evaluation_is_counted_or_named() {
    let large = "--eval_strategy steps --per_device_eval_batch_size 64";
    assert_says(&table(&command("grpo"), large, "actor"), "generate_tokens = [2048, 32768]");
    let text = trainer("GKDTrainer").text("check", &format!("{TEACHER} {large}"));
    assert_says(&text, "the evaluation of GKDTrainer is not counted");
}
