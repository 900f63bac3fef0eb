use crate::{Launch, assert_says, words};

/// 14.8 billion parameters on four GPUs: 13.8 GiB of weights on each, and 27.5 GiB of Adam's.
const SCRIPT: &str = r#"#!/bin/bash
share=${SHARE:-0.4}
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \
  trainer.n_gpus_per_node=4 trainer.val_before_train=False \
  data.train_batch_size=32 data.max_prompt_length=256 data.max_response_length=256 \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-14B \
  actor_rollout_ref.model.use_remove_padding=True \
  actor_rollout_ref.actor.strategy=fsdp2 \
  actor_rollout_ref.actor.ppo_mini_batch_size=32 \
  actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8 \
  actor_rollout_ref.rollout.name=vllm \
  actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8 \
  actor_rollout_ref.rollout.gpu_memory_utilization=$share \
  "$@"
"#;

const OLD: &str = "--from verl@0.5 --vllm 0.10";
const LORA: &str = "actor_rollout_ref.model.lora_rank=8";
const WEIGHTS: &str = "actor_rollout_ref.actor.fsdp_config.param_offload";
const ADAM: &str = "actor_rollout_ref.actor.fsdp_config.optimizer_offload";

fn launch() -> Launch {
    Launch::new(&[("run.sh", SCRIPT)], "--gpu-memory 80GiB")
}

#[test]
fn adam_beside_the_engine_fails_at_the_next_wake_and_the_fix_passes() {
    let (launch, crowded) = (launch(), format!("{OLD} --env SHARE=0.7"));
    assert_eq!(launch.outcome(OLD), "ok");
    assert_eq!(launch.outcome(&crowded), "fails gpu-over-budget 2");
    assert_eq!(launch.outcome("--from verl@main --env SHARE=0.7"), "fails gpu-over-budget 1");
    let finding = &launch.json("check", &crowded)["findings"][0];
    assert_eq!(finding["setting"]["key"], "actor_rollout_ref.rollout.gpu_memory_utilization");
    assert_eq!(finding["location"]["line"], 13);
    assert_eq!(launch.fix(&crowded), format!("{ADAM}=true"));
    assert_says(&launch.text("check", &crowded), "if you append");
}

#[test]
fn the_page_shows_a_fault_of_the_settings() {
    let launch = launch();
    launch.json("check", &format!("{OLD} data.train_batch_size=66 --html page.html"));
    let page = std::fs::read_to_string(launch.folder.path().join("page.html")).unwrap();
    for part in ["indivisible in init", "data.train_batch_size=66", "data.train_batch_size=64"] {
        assert_says(&page, part);
    }
}

#[test]
fn a_script_that_forwards_nothing_is_given_the_line_to_edit() {
    let script = SCRIPT.replace("\"$@\"", &format!("{ADAM}=False"));
    let launch = Launch::new(&[("run.sh", &script)], "--gpu-memory 80GiB --env SHARE=0.7");
    assert_says(&launch.text("check", OLD), &format!("run.sh:14: {ADAM}=true  (now False)"));
    launch.fix(OLD);
}

#[test]
fn each_release_hands_over_in_its_own_order() {
    let learn = "onload actor, forward actor, offload actor, trim, \
                 onload actor, backward actor, step actor, offload actor, trim";
    let early = "trim, onload actor, wake rollout.weights, sync actor rollout, offload actor, trim, wake rollout.kv";
    let late = "wake rollout.weights, onload actor, sync actor rollout, offload actor, trim, wake rollout.kv";
    let streamed = "trim, wake rollout.weights, sync actor rollout via=host, trim, wake rollout.kv";
    for (release, expected) in [
        ("0.5", format!("{early}, generate rollout, sleep rollout, {learn}")),
        ("0.6.1", format!("{early}, generate rollout, sleep rollout level=2, {learn}")),
        ("0.7.0", format!("{early}, generate rollout, sleep rollout level=2, {learn}")),
        ("v0.7", format!("generate rollout, sleep rollout level=2, {learn}, {early}")),
        (
            "0.7.1 trainer.use_legacy_worker_impl=disable",
            format!("generate rollout, sleep rollout level=2, {learn}, {late}"),
        ),
        ("0.8", format!("generate rollout, sleep rollout level=2, {learn}, {late}")),
        ("main", format!("generate rollout, sleep rollout level=2, {learn}, {streamed}")),
    ] {
        assert_eq!(
            launch().step(&format!("--from verl@{release} {WEIGHTS}=true")),
            expected,
            "{release}"
        );
    }
}

#[test]
fn an_actor_with_an_adapter_leaves_before_the_engine_wakes_in_0_6_and_0_7() {
    // 55 GiB of base and 28 GiB of engine do not fit on one GPU together.
    let alone = format!(
        "{LORA} {WEIGHTS}=true trainer.n_gpus_per_node=1 \
         actor_rollout_ref.rollout.tensor_model_parallel_size=1 --env SHARE=0.8"
    );
    let layered = "actor_rollout_ref.rollout.layered_summon=true \
                   actor_rollout_ref.rollout.load_format=safetensors";
    let outcome =
        |release, more| launch().outcome(&format!("{alone} {more} --from verl@{release}"));
    for more in ["", layered] {
        for release in ["0.6", "0.7.0"] {
            assert_eq!(outcome(release, more), "ok", "{release} {more}");
        }
        assert_says(&outcome("0.8", more), "fails gpu-over-budget");
    }
    let step = launch().step(&format!("{alone} --from verl@0.7"));
    assert_says(&step, "offload actor, trim, wake rollout.weights, sync actor rollout via=host");
}

#[test]
fn a_base_that_every_rank_copies_to_the_host_is_counted() {
    for (release, when, cure) in
        [("0.6", "each sync", "layered_summon=true"), ("0.8", "the first sync", "=safetensors")]
    {
        let more = format!("{LORA} --from verl@{release}");
        let warnings = launch().json("check", &more)["warnings"].to_string();
        assert_says(&warnings, when);
        assert_says(&warnings, "220.1 GiB a node");
        let small = format!("{more} --host-memory 200GiB");
        assert_eq!(launch().outcome(&small), "fails host-over-budget 0");
        assert_says(&launch().fix(&small), cure);
    }
}

#[test]
fn settings_that_a_release_ignores_change_nothing() {
    let kl = "actor_rollout_ref.actor.use_kl_loss=true \
              actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=8";
    let window = "actor_rollout_ref.rollout.max_model_len=4096";
    let path = "actor_rollout_ref.ref.model.path=Qwen/Qwen2.5-7B";
    for (release, setting, is_read) in [
        ("0.6", window, true),
        ("0.6 actor_rollout_ref.rollout.mode=async", window, false),
        ("0.7.0", window, false),
        ("0.7", window, true),
        ("0.6", path, true),
        ("0.8", path, false),
        ("0.6", "actor_rollout_ref.ref.strategy=fsdp", false),
        ("0.8", "actor_rollout_ref.ref.strategy=fsdp", true),
    ] {
        let job = |more| launch().text("check", &format!("{kl} --from verl@{release} {more}"));
        let (plain, changed) = (job("--emit-job"), job(&format!("{setting} --emit-job")));
        assert_says(&plain, "forward ref");
        assert_eq!(plain != changed, is_read, "{release} {setting}");
    }
}

#[test]
fn only_the_engine_in_the_trainer_must_prefill_a_sequence_at_once() {
    let short = "--from verl@0.6 actor_rollout_ref.rollout.max_num_batched_tokens=256";
    assert_eq!(launch().outcome(short), "fails mode-conflict 0");
    assert_eq!(launch().outcome(&format!("{short} actor_rollout_ref.rollout.mode=async")), "ok");
}

#[test]
fn a_server_that_scores_or_teaches_can_be_another_model() {
    for more in [
        "--from verl@0.7.0 reward_model.enable=true reward_model.model.path=Qwen/Qwen2.5-1.5B",
        "reward.reward_model.enable=true reward.reward_model.model_path=Qwen/Qwen2.5-1.5B",
        "distillation.enabled=true distillation.teacher_models.a.model_path=Qwen/Qwen2.5-7B",
    ] {
        let job = launch().text("check", &format!("{more} --emit-job"));
        assert!(job.contains("start reward") || job.contains("start teacher1"), "{more}: {job}");
        assert!(launch().json("check", more)["verdict"].is_string(), "{more}");
    }
}

#[test]
fn a_server_has_its_own_role_and_no_adapter_of_the_actor() {
    let reward = "reward.reward_model.enable=true reward.reward_model.model_path=Qwen/Qwen2.5-7B";
    let teacher =
        "distillation.enabled=true distillation.teacher_models.a.model_path=Qwen/Qwen2.5-7B";
    for (settings, name, role) in [(reward, "reward", "reward"), (teacher, "teacher1", "teacher")] {
        let settings = format!("--from verl@main {settings}");
        let weights = |more: &str| {
            let report = launch().json("check", &format!("{settings} {more}"));
            let phases = report["phases"].as_array().unwrap().iter();
            let mut holders = phases.flat_map(|phase| phase["holders"].as_array().unwrap());
            let weights = holders.find(|holder| holder["holder"] == format!("{name}.weights"));
            weights.unwrap_or_else(|| panic!("{report:#}"))["bytes"].clone()
        };
        assert_eq!(weights("actor_rollout_ref.model.lora_rank=256"), weights(""), "{name}");
        let job = launch().text("check", &format!("{settings} --emit-job"));
        assert_says(&job, &format!("[models.{name}]\nrole = \"{role}\""));
    }
    let step = launch().step(&format!("--from verl@main {reward}"));
    assert_says(&step, "wake reward, forward reward, sleep reward");
}

#[test]
fn true_counts_reach_the_job() {
    // A rank has 1,024 sequences in a step, and 64 in each of an epoch's 16 mini-batches.
    let settings = "--from verl@0.6 data.train_batch_size=4096 \
                    actor_rollout_ref.actor.ppo_mini_batch_size=256 \
                    actor_rollout_ref.actor.ppo_epochs=3 actor_rollout_ref.actor.use_kl_loss=true";
    let size = "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu";
    let job = launch().text("check", &format!("{settings} {size}=4 --emit-job"));
    assert_says(&job, "\nmicro_batches = 8\nforward_micro_batches = 128\n");
    assert_says(&job, "\nforward_micro_batches = 256\n");
    assert_says(&job, "repeat = 48,");

    // The reference is all that moves, and it streams once for each micro-batch.
    let moved = |sequences| {
        let report = launch().json("check", &format!("{settings} {size}={sequences}"));
        report["moved_bytes_per_step"].as_u64().unwrap()
    };
    assert!(moved(4) > 0);
    assert_eq!(moved(1), 4 * moved(4));
}

#[test]
fn a_run_that_only_validates_needs_no_room_for_training() {
    let two = "trainer.n_gpus_per_node=2 trainer.val_before_train=true --from verl@0.6";
    assert_eq!(launch().outcome(two), "fails gpu-over-budget 1");
    assert_eq!(launch().outcome(&format!("{two} trainer.val_only=true")), "ok");
}

#[test]
fn the_emitted_job_checks_as_the_launch_does() {
    let ppo = "algorithm.adv_estimator=gae algorithm.use_kl_in_reward=true trainer.nnodes=4 \
               critic.model.path=Qwen/Qwen2.5-7B critic.ppo_micro_batch_size_per_gpu=1 \
               actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1 \
               actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1 \
               actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=1 \
               trainer.test_freq=5 trainer.save_freq=20 trainer.resume_mode=resume_path";
    for (more, verdict) in [
        (format!("--from verl@0.5 --vllm 0.8.5 {ppo}"), "ok"),
        (format!("--from verl@main {ppo} critic.fsdp.param_offload=true"), "at-risk"),
        (format!("{OLD} --env SHARE=0.7"), "fails"),
    ] {
        let launch = launch();
        let job =
            Launch::new(&[("job.toml", &launch.text("check", &format!("{more} --emit-job")))], "");
        let (direct, emitted) = (launch.json("check", &more), job.json("check", ""));
        assert_eq!(direct["verdict"], verdict, "{more}: {direct:#}");
        for field in ["verdict", "phases", "host_peak_bytes", "moved_bytes_per_step"] {
            assert_eq!(direct[field], emitted[field], "{more}: {field}");
        }
    }
}

#[test]
fn the_emitted_job_cites_the_release_behind_each_move() {
    for (release, cited) in [
        ("0.5", "verl 0.5.0, verl/workers/sharding_manager/fsdp_vllm.py: FSDPVLLMShardingManager"),
        ("0.6", "verl 0.6.1, verl/workers/fsdp_workers.py: ActorRolloutRefWorker.rollout_mode"),
        (
            "main",
            "verl 0.9.1, verl/workers/engine_workers.py: ActorRolloutRefWorker.update_weights",
        ),
    ] {
        // The blocks of these settings come before the last wake, and must not shift its comment.
        let blocks = "trainer.save_freq=5 data.train_batch_size=64";
        let job = launch().text("check", &format!("--from verl@{release} {blocks} --emit-job"));
        let (before, _) = job.rsplit_once("\"wake rollout.kv\"").unwrap();
        assert_says(before.lines().rfind(|line| line.contains('#')).unwrap(), cited);
    }
}

#[test]
fn a_finding_inside_a_block_names_the_setting_of_its_own_step() {
    let long = "data.train_batch_size=64 data.max_response_length=7936 --mean-tokens 8000 \
                actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1";
    let finding = &launch().json("check", &format!("{OLD} {long}"))["findings"][0];
    assert_eq!(finding["transition"], "backward actor");
    assert_eq!(finding["setting"]["key"], "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu");
}

#[test]
fn versions_that_disagree_are_at_risk_and_named() {
    // Before 0.9.1 vLLM takes the resident actor out of its own share.
    let launch = launch();
    let report = launch.json("check", "--from verl@0.5 --env SHARE=0.6");
    assert_eq!(report["verdict"], "at-risk");
    assert_eq!(report["versions"][0]["version"], "verl 0.5 with vLLM 0.10.0");
    assert_eq!(report["versions"][0]["verdict"], "fails");
    assert_eq!(report["versions"][1]["verdict"], "ok");
    assert_says(&launch.text("check", "--env SHARE=0.6"), "versions disagree");
    assert_eq!(launch.run("check", "--env SHARE=0.6 --strict").status.code(), Some(1));
}

#[test]
fn a_key_of_some_releases_rules_out_the_others() {
    let newer = "critic.fsdp.param_offload=true";
    let versions = launch().json("check", newer)["versions"].to_string();
    assert!(versions.contains("verl 0.8") && !versions.contains("verl 0.7"), "{versions}");
    assert_says(&launch().outcome(&format!("{OLD} {newer}")), "belongs to another version");
}

#[test]
fn a_fix_whose_keys_some_releases_lack_names_its_version() {
    let ppo = "algorithm.adv_estimator=gae critic.model.path=Qwen/Qwen2.5-14B trainer.nnodes=2 \
               critic.ppo_micro_batch_size_per_gpu=4 --env SHARE=0.75 --vllm 0.11";
    let ppo = format!("{ppo} {WEIGHTS}=true {ADAM}=true");
    let fix = &launch().json("check", &ppo)["fix"];
    assert_says(&words(&fix["overrides"]), "critic.fsdp.optimizer_offload=true");
    assert_says(fix["only_for"].as_str().unwrap(), "verl main");
}

#[test]
fn at_risk_states_the_exact_length_and_a_mean_narrows_it() {
    let (launch, long) = (launch(), format!("{OLD} data.max_response_length=7936"));
    let report = launch.json("check", &long);
    let length = report["fits_up_to_tokens"].as_u64().unwrap();
    assert_eq!(launch.outcome(&format!("{long} --max-tokens {length}")), "ok");
    assert_says(&launch.outcome(&format!("{long} --max-tokens {}", length + 1)), "at-risk");
    assert_eq!(launch.outcome(&format!("{long} --mean-tokens 200")), "ok");
    assert_says(&launch.outcome(&format!("{long} --mean-tokens 7000")), "fails gpu-over-budget");
}

#[test]
fn a_plan_drops_only_the_offloads_that_are_not_needed() {
    let window = "actor_rollout_ref.rollout.max_model_len=512";
    let (launch, all) = (launch(), format!("--from verl@main {WEIGHTS}=true {ADAM}=true {window}"));
    for (more, expected) in [
        ("--env SHARE=0.3", format!("{ADAM}=false {WEIGHTS}=false")),
        ("--env SHARE=0.65", format!("{WEIGHTS}=false")),
        ("--env SHARE=0.65 --headroom 12GiB", String::new()),
    ] {
        let (before, plan) = (
            launch.json("check", &format!("{all} {}", &more[..15])),
            launch.json("plan", &format!("{all} {more}")),
        );
        assert_eq!(
            (words(&plan["overrides"]), &plan["verdict"]),
            (expected.clone(), &"ok".into()),
            "{more}"
        );
        let moves_less =
            plan["moved_bytes_per_step"].as_u64() < before["moved_bytes_per_step"].as_u64();
        assert_eq!(moves_less, !expected.is_empty(), "{more}");
    }
}

#[test]
fn a_plan_advises_the_largest_fraction_that_fits() {
    let launch = launch();
    let plan = launch.json("plan", "--from verl@main --headroom 0");
    let advice = words(&plan["advice"]);
    assert_says(&advice, "ppo_micro_batch_size_per_gpu=8");
    let fraction: f64 = advice.rsplit('=').next().unwrap().parse().unwrap();
    let with = |fraction: f64| launch.outcome(&format!("--from verl@main --env SHARE={fraction}"));
    assert_eq!(with(fraction), "ok");
    assert_ne!(with(fraction + 0.05), "ok");
}

#[test]
fn what_verl_itself_refuses_fails_with_a_fix() {
    let lora = "actor_rollout_ref.model.lora_rank=8";
    for (more, outcome, fix) in [
        (
            "actor_rollout_ref.model.lora.rank=8 --from verl@main",
            "fails mode-conflict 0",
            "lora_rank=8",
        ),
        ("data.train_batch_size=66", "fails indivisible 0", "data.train_batch_size=64"),
        (
            "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=3",
            "fails indivisible 0",
            "per_gpu=2",
        ),
        (
            "actor_rollout_ref.rollout.tensor_model_parallel_size=3",
            "fails indivisible 0",
            "parallel_size=",
        ),
        (
            "actor_rollout_ref.rollout.max_num_batched_tokens=256",
            "fails mode-conflict 0",
            "tokens=512",
        ),
        (
            &format!("{lora} actor_rollout_ref.rollout.layered_summon=true"),
            "fails mode-conflict 0",
            "safetensors",
        ),
        (
            &format!("{lora} actor_rollout_ref.actor.strategy=fsdp --from verl@main"),
            "fails gpu-over-budget 0",
            "layered_summon=true",
        ),
    ] {
        let more = if more.contains("--from") { more.to_owned() } else { format!("{OLD} {more}") };
        assert_eq!(launch().outcome(&more), outcome, "{more}");
        assert_says(&launch().fix(&more), fix);
    }
}

#[test]
fn the_example_fails_in_its_second_step_until_it_is_planned() {
    let script = include_str!("../../../examples/grpo-verl.sh");
    let launch = Launch::new(&[("run.sh", script)], "--gpu h100 --from verl@0.6");
    assert_eq!(launch.outcome(""), "fails gpu-over-budget 2");
    let plan = words(&launch.json("plan", "")["overrides"]);
    assert_eq!((launch.outcome(&plan).as_str(), plan), ("ok", format!("{ADAM}=true")));
}

#[test]
fn what_has_not_been_measured_is_called_approximate() {
    assert!(!launch().text("check", OLD).contains("approximate"));
    for more in
        ["ulysses_sequence_parallel_size=2", "fsdp_config.offload_policy=true", "strategy=fsdp"]
    {
        let report = launch().text("check", &format!("{OLD} actor_rollout_ref.actor.{more}"));
        assert_says(&report, "`actor` is approximate");
    }
}

#[test]
fn tied_weights_are_read_by_every_rank() {
    let host = |model| {
        let report = launch().json("check", &format!("--from verl@main --model {model}"));
        report["host_peak_bytes"].as_u64().unwrap() >> 30
    };
    // 9.24 billion parameters in fp32 on each of four ranks, against 8.19 billion on one.
    assert_eq!((host("google/gemma-2-9b"), host("Qwen/Qwen3-8B")), (137, 30));
}

#[test]
fn what_is_not_modelled_or_not_known_is_named() {
    for (more, said) in [
        ("actor_rollout_ref.actor.strategy=torchtitan", "a training back end other than"),
        ("actor_rollout_ref.rollout.name=trtllm", "an engine other than vLLM or SGLang"),
        ("+actor_rollout_ref.rollout.quantization=torchao", "quantised weights"),
        ("+actor_rollout_ref.model.override_config.attn_implementation=paged", "this attention"),
        ("trainer.n_gpu_per_node=2", "did you mean `trainer.n_gpus_per_node`?"),
        (
            "--env SHARE=40%",
            "run.sh:13: actor_rollout_ref.rollout.gpu_memory_utilization=40%: expected",
        ),
        ("trainer.nnodes=${oc.env:NODES}", "--env NODES=VALUE"),
        ("actor_rollout_ref.model.path=/cluster/mine", "--model actor=PATH"),
        ("--from trl", "this is a launch of verl"),
    ] {
        assert_says(&launch().outcome(more), said);
    }
    let offload = "actor_rollout_ref.model.enable_activation_offload=true";
    let harmless = launch().json("check", &format!("{OLD} {offload}"));
    assert_eq!(harmless["verdict"], "ok");
    assert_says(&words(&harmless["warnings"]), "enable_activation_offload");
}

#[test]
fn bare_arguments_and_yaml_stand_in_for_a_script() {
    let settings: Vec<&str> = SCRIPT
        .split_whitespace()
        .filter(|word| word.contains('.') && word.contains('='))
        .skip(1)
        .collect();
    let bare = settings.join(" ").replace("$share", "0.4");
    let yaml = settings.join("\n").replace('=', ": ").replace("$share", "${oc.env:SHARE,0.4}");
    let expected = launch().json("check", OLD)["phases"].clone();
    for other in [
        Launch::new(&[], &format!("--gpu-memory 80GiB {bare}")),
        Launch::new(&[], &format!("--gpu-memory 80GiB python3 -m verl.trainer.main_ppo {bare}")),
        Launch::new(&[("run.yaml", &yaml)], "--gpu-memory 80GiB"),
    ] {
        assert_eq!(other.json("check", OLD)["phases"], expected, "{}", other.arguments);
    }
}

#[test]
fn of_a_sweep_the_worst_run_is_reported() {
    let sweep = format!("for SHARE in 0.4 0.7 0.3; do\n{SCRIPT}done");
    let launch = Launch::new(&[("sweep.sh", &sweep)], "--gpu-memory 80GiB");
    assert_eq!(launch.outcome(OLD), "fails gpu-over-budget 2");
    assert_says(&launch.text("check", OLD), "3 different runs");
}

#[test]
fn a_plan_is_ok_where_only_a_layout_is_and_a_risk_gives_the_whole_peak() {
    let script = include_str!("../../../examples/grpo-verl.sh");
    let launch = Launch::new(&[("run.sh", script)], "--gpu h100 --from verl@main");
    let placed = format!("{ADAM}=true");
    assert!(launch.outcome(&placed).starts_with("at-risk"));
    assert_says(&launch.text("check", &placed), "short in actor update");
    assert_eq!(launch.outcome(&words(&launch.json("plan", "")["overrides"])), "ok");
}

#[test]
fn a_plan_says_when_it_leaves_versions_behind() {
    let script = "python -m verl.trainer.main_ppo data.train_batch_size=256 \
        actor_rollout_ref.model.path=Qwen/Qwen2.5-32B-Instruct actor_rollout_ref.rollout.name=vllm \
        actor_rollout_ref.actor.ppo_mini_batch_size=64 data.max_response_length=1024 \
        actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8 \
        actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8 \
        critic.model.path=Qwen/Qwen2.5-32B-Instruct critic.ppo_micro_batch_size_per_gpu=8 \
        actor_rollout_ref.actor.strategy=fsdp2 critic.strategy=fsdp2";
    let launch = Launch::new(&[("run.sh", script)], "--gpu a100 --gpus 8");
    let warning = "Other versions lack some of these keys.";
    let plan = launch.text("plan", "");
    assert_says(&plan, warning);
    assert_says(&plan, "fails    verl 0.7 with");
    assert!(!launch.text("plan", "--from verl@main").contains(warning));
}
