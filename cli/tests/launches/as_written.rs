//! Launches as people write them: nothing in one is dropped in silence.

use crate::{Launch, assert_says, words};

const TRL: &str = "trl grpo --accelerate_config zero3 --num_processes 8 --dtype bfloat16 \
    --model_name_or_path Qwen/Qwen2.5-7B --use_vllm --vllm_max_model_length 2048 \
    --max_completion_length 1024 --per_device_train_batch_size 4 \"$@\"";
const SWIFT: &str = "NPROC_PER_NODE=2 swift rlhf --rlhf_type grpo --model Qwen/Qwen2.5-3B \
    --max_length 512 --per_device_train_batch_size 4 --use_vllm true --vllm_mode colocate \
    --vllm_max_model_len 1024 --vllm_gpu_memory_utilization ${SHARE:-0.4} \"$@\"";
const VERL: &str = "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-Math-7B actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1 \
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1 \"$@\"";

fn launch(script: &str) -> Launch {
    Launch::new(&[("run.sh", script)], "--gpu h100")
}

#[test]
fn a_negated_or_shortened_flag_is_read_as_its_whole_spelling() {
    let launch = launch(TRL);
    let job = |more: &str| launch.text("check", &format!("--emit-job {more}"));
    for (written, whole) in [
        ("--no_gradient_checkpointing", "--gradient_checkpointing false"),
        ("--no-gradient-checkpointing", "--gradient_checkpointing false"),
        ("--no_gradient_check", "--gradient_checkpointing false"),
        ("--per_device_train_batch 32", "--per_device_train_batch_size 32"),
    ] {
        assert_eq!(job(written), job(whole), "{written}");
        assert_ne!(job(written), job(""), "{written}");
    }
    assert_eq!(job("--no_gradient_checkpointing --gradient_checkpointing"), job(""));
    assert_says(&launch.outcome("--no_gradient_checkpointing true"), "takes no value");
}

#[test]
fn flags_are_matched_against_all_that_the_trainer_has() {
    for (script, more, said) in [
        (TRL, "--steps 4", "`--steps` is ambiguous"),
        (TRL, "--per_device 4", "`--per_device` is ambiguous"),
        (TRL, "--num-generations_eval 4", "write `--num_generations_eval`"),
        (TRL, "--use_vllm on", "expected true or false"),
        (TRL, "--num_generations 8.0", "whole number"),
        (TRL, "--learning_rate --beta 0", "`--learning_rate` needs a value"),
        (SWIFT, "--vllm_max 4", "`--vllm_max` is ambiguous"),
    ] {
        assert_says(&launch(script).outcome(more), said);
    }
    let stray = TRL.replace("--use_vllm", "--learning_rate 1e-6 beta=0.1 --use_vllm");
    assert_says(&launch(&stray).outcome(""), "`beta=0.1` is not a flag");
    assert_eq!(launch(TRL).outcome("--use_dora 0"), launch(TRL).outcome(""));
}

#[test]
fn a_flag_that_only_some_runs_pass_is_asked_for_only_if_it_matters() {
    let outcome = |flag: &str| {
        let script = SWIFT.replace("\"$@\"", "\"${more[@]}\"");
        launch(&format!("H=$(hostname); more=(); [ $H = a ] && more+=({flag})\n{script}"))
            .outcome("")
    };
    assert_eq!(outcome("--resume_from_checkpoint last"), "ok");
    assert_says(&outcome("--lora_rank 64"), "--env H");
}

#[test]
fn a_logged_command_has_lost_its_quotes_and_is_still_read() {
    let (_, flags) = SWIFT.split_once("rlhf ").unwrap();
    let flags = flags.replace("${SHARE:-0.4} \"$@\"", "0.4 --system Be brief -always --run_name");
    let log = format!(
        "run sh: `/bin/python -m torch.distributed.run --nproc_per_node 2 /swift/cli/rlhf.py {flags}`\n"
    );
    assert_eq!(Launch::new(&[("run.log", &log)], "--gpu h100").outcome(""), "ok");
}

#[test]
fn a_forks_key_that_resembles_a_known_one_is_no_slip() {
    let launch = launch(VERL);
    let own = ["actor.use_rl_loss", "model.path2", "rollout.k"]
        .map(|it| format!("actor_rollout_ref.{it}"));
    let report = launch.json("check", &format!("--from verl@0.8 +{}=1", own.join("=1 +")));
    assert_eq!(words(&report["unknown_keys"]), own.join(" "));
    for slip in
        ["trainer.n_gpu_per_node", "actor_rollout_ref.model.lora.rnak", "data.max_responselength"]
    {
        assert_says(&launch.outcome(&format!("--from verl@0.8 {slip}=2")), "did you mean");
    }
}

#[test]
fn a_table_that_is_unknown_as_a_whole_does_not_leave_its_defaults() {
    let script = VERL.replace("\"$@\"", "actor_rollout_ref.actor.fsdp_config=$SHARDING");
    assert_says(&launch(&script).outcome("--from verl@0.8"), "--env SHARDING");
}

#[test]
fn a_loop_over_many_nodes_gets_a_verdict() {
    let start = "N=1024; for ((i = 1; i < N; i++)); do srun -w node$i ray start --block & done";
    let script = format!("{start}\n{VERL} trainer.nnodes=$N");
    assert!(launch(&script).json("check", "--from verl@0.8")["verdict"].is_string());
}

#[test]
fn a_word_that_would_vanish_is_named() {
    let one_dash = TRL.replace("--per_device", "-per_device");
    assert_says(&launch(&one_dash).outcome(""), "`-per_device_train_batch_size` has one dash");
    let no_prefix = launch(VERL).outcome("rollout.gpu_memory_utilization=0.99");
    assert_says(&no_prefix, "did you mean `actor_rollout_ref.rollout.gpu_memory_utilization`?");
    let cut_short = launch(TRL).run("check", "--host-mem 1GiB");
    assert_says(&String::from_utf8_lossy(&cut_short.stderr), "--host-memory");
    assert_eq!(cut_short.status.code(), Some(2));
}

#[test]
fn a_forks_keys_are_listed_beside_the_verdict() {
    let launch = launch(VERL);
    let keys = ["actor_rollout_ref.actor.my_loss_weight", "actor_rollout_ref.agent.stop_words"];
    let fork = format!("--from verl@0.8 +{}=0.1 {}=done", keys[0], keys[1]);
    let report = launch.json("check", &fork);
    assert_eq!(report["verdict"], "ok");
    assert_eq!(words(&report["unknown_keys"]), keys.join(" "));
    let text = launch.text("check", &fork);
    assert_says(text.lines().next().unwrap(), "2 unknown keys are taken to use no memory");
    assert_says(&text, &keys.join(", "));

    let strictly = |more: &str| launch.run("check", &format!("{more} --strict")).status.code();
    assert_eq!([strictly(&fork), strictly("--from verl@0.8")], [Some(1), Some(0)]);
    assert_says(&launch.outcome("actor_rollout_ref.actor.use_kl_los=true"), "did you mean");
}

#[test]
fn grpo_needs_whole_groups_of_at_least_two() {
    for (script, evaluates) in [(TRL, "--eval_strategy steps"), (SWIFT, "--val_dataset v.jsonl")] {
        let launch = launch(script);
        assert_eq!(launch.outcome("--num_generations 1"), "fails mode-conflict 0");
        let uneven = "--num_generations 16 --gradient_accumulation_steps 2 \
                      --per_device_eval_batch_size 1";
        assert_eq!(launch.outcome(uneven), "ok");
        assert_eq!(launch.outcome(&format!("{uneven} {evaluates}")), "fails indivisible 0");
        assert_says(&launch.fix(&format!("{uneven} {evaluates}")), "per_device_eval_batch_size");
        assert_eq!(launch.outcome(&format!("{uneven} {evaluates} --num_generations_eval 2")), "ok");
    }
}

#[test]
fn verls_sequences_must_fit_the_models_positions_unless_those_are_stretched() {
    let long = "--from verl@0.5 --vllm 0.10 data.max_response_length=4096";
    assert_eq!(launch(VERL).outcome(long), "fails mode-conflict 0");
    assert_eq!(launch(VERL).fix(long), "data.max_response_length=3584");
    let rollout = "actor_rollout_ref.rollout";
    let scaled = format!("{long} +actor_rollout_ref.model.override_config.rope_scaling.factor=2.0");
    assert_eq!(launch(VERL).outcome(&scaled), "ok");
    for too_long in [
        format!("--from verl@0.5 {rollout}.max_model_len=5000"),
        format!("--from verl@0.6 {rollout}.mode=async data.max_response_length=4096"),
        format!("{scaled} data.max_response_length=8000 {rollout}.max_num_batched_tokens=9000"),
    ] {
        assert_eq!(launch(VERL).outcome(&too_long), "fails mode-conflict 0", "{too_long}");
    }
    let config = r#"{ "model_type": "qwen2", "num_hidden_layers": 2, "max_position_embeddings": 4096,
                      "rope_scaling": { "type": "yarn", "factor": 4.0 } }"#;
    let stretched = Launch::new(&[("run.sh", VERL), ("config.json", config)], "--gpu h100");
    assert_eq!(stretched.outcome(&format!("{long} --model config.json")), "ok");
}

#[test]
fn a_prompt_limit_that_trl_ignores_bounds_nothing() {
    let [plain, limited] = ["", "--max_prompt_length 64"].map(|it| launch(TRL).json("check", it));
    assert_eq!(plain["gpu_peak_high_bytes"], limited["gpu_peak_high_bytes"]);
    assert_says(&limited["warnings"].to_string(), "bounds nothing");
}

#[test]
fn a_file_of_variables_is_read_or_leaves_them_unknown() {
    let outcome = |import: &str| {
        let script = format!("SHARE=0.4\n{import}\n{SWIFT}");
        let files = [("run.sh", script.as_str()), ("my.env", "# The engine\nSHARE=0.99\n")];
        Launch::new(&files, "--gpu h100").outcome("")
    };
    let sourced = outcome("source my.env");
    assert!(sourced.starts_with("fails") && outcome("") == "ok");
    for usual in [
        "export $(grep -v '^#' my.env | xargs)",
        "export $(xargs < my.env)",
        "eval \"$(cat my.env)\"",
        "export $(<my.env)",
        ". <(cat my.env)",
    ] {
        assert_eq!(outcome(usual), sourced, "{usual}");
    }
    for other in ["export $(sed s/99/5/ my.env)", "while read l; do export $l; done < my.env"] {
        assert_says(&outcome(other), "--env SHARE");
    }
}

#[test]
fn no_output_shows_a_secret() {
    let script = format!("SHARE=0.99; HF_TOKEN=first_secret {SWIFT} --hub_token second_secret");
    let launch = launch(&script);
    let shown = [launch.text("check", "--html page.html"), launch.text("check", "--json")];
    let page = std::fs::read_to_string(launch.folder.path().join("page.html")).unwrap();
    assert_says(&shown[0], "--hub_token *");
    for output in shown.iter().chain([&page]) {
        assert!(!output.contains("_secret"), "{output}");
    }
}

#[test]
fn a_secret_is_starred_wherever_it_turns_up() {
    let key = "9f3ab56789abcdef0123456789abcdef";
    for (before, more) in [
        ("export HF_TOKEN=\"${HF_TOKEN:-s3cr3t_1}\"; SHARE=$HF_TOKEN;", ""),
        ("DB_PASSWORD='s3cr3t words'; echo \"wrong: $DB_PASSWORD\"; exit 1;", ""),
        ("A=s3cr; API_KEY=${A}3t_1; SHARE=$API_KEY;", ""),
        ("SHARE=$OPENAI_API_KEY;", "--env OPENAI_API_KEY=s3cr3t_1"),
        ("", "--model https://me:s3cr3t@example.org/m?sig=s3cr3t_2"),
        ("URL=https://s3cr3t@example.org/m; SHARE=0.99;", ""),
        ("CONFIG='{\"api_key\": \"s3cr3t\"}'; SHARE=0.99;", ""),
        ("source gone-$WANDB_KEY.sh; SHARE=0.99;", "--env WANDB_KEY=s3cr3t_1"),
        ("", "--gpus HF_TOKEN=s3cr3t_1"),
        (&format!("wandb login --relogin {key}; SHARE=0.99;"), ""),
    ] {
        // An excerpt shows only the end of so long a line.
        let launch = launch(&format!("{before} {SWIFT} # {before}"));
        let mut shown = String::new();
        for form in ["--html page.html", "--json", "--emit-job"] {
            let output = launch.run("check", &format!("{more} {form}"));
            shown += &String::from_utf8_lossy(&[output.stdout, output.stderr].concat());
        }
        shown +=
            &std::fs::read_to_string(launch.folder.path().join("page.html")).unwrap_or_default();
        assert!(shown.contains("***"), "{before} {more}");
        // The excerpt may end inside a secret.
        assert!(
            !shown.contains("s3cr3t") && !shown.contains(&key[..5]),
            "{before} {more}: {shown}"
        );
    }
}

#[test]
fn an_ordinary_value_under_a_name_like_a_secrets_is_still_shown() {
    let script = format!("MODEL_KEY=Qwen2.5-3B\nMAX_TOKEN=1024\nAUTH=rollout\n{SWIFT}");
    let job = launch(&script).text("check", "--emit-job");
    for shown in ["Qwen2.5-3B", "1024", "rollout"] {
        assert_says(&job, shown);
    }
}
