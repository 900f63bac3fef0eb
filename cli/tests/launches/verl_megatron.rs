//! verl on Megatron and VeOmni, with vLLM or SGLang.

use crate::{Launch, assert_says, words};

const SCRIPT: &str = r#"python3 -m verl.trainer.main_ppo --config-name=ppo_megatron_trainer \
  algorithm.adv_estimator=grpo trainer.val_before_train=False \
  data.train_batch_size=32 data.max_prompt_length=256 data.max_response_length=256 \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-7B \
  actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2 \
  actor_rollout_ref.actor.megatron.pipeline_model_parallel_size=2 \
  actor_rollout_ref.actor.megatron.param_offload=True \
  actor_rollout_ref.actor.ppo_mini_batch_size=32 \
  actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4 \
  actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=4 \
  actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.tensor_model_parallel_size=2 \
  actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4 \
  "$@"
"#;

const MAIN: &str = "--from verl@main";
const MEGATRON: &str = "actor_rollout_ref.actor.megatron";
const KL: &str = "actor_rollout_ref.actor.use_kl_loss=true";
const SGLANG: &str = "actor_rollout_ref.rollout.name=sglang";

fn launch() -> Launch {
    Launch::new(&[("run.sh", SCRIPT)], "--gpu h100")
}

/// The same launch with `choice` in place of Megatron and its keys.
fn without_megatron(choice: &str) -> Launch {
    let lines = SCRIPT.lines().filter(|line| !line.contains(".megatron."));
    let script = lines.collect::<Vec<_>>().join("\n");
    let script = script.replace("--config-name=ppo_megatron_trainer", choice);
    Launch::new(&[("run.sh", &script)], "--gpu h100")
}

/// The moves of a step, without those that empty the cache.
fn moves(launch: &Launch, more: &str) -> String {
    launch.step(more).replace("trim, ", "").replace(", trim", "")
}

/// The table `name` of the job, without the tables inside it.
fn table(launch: &Launch, more: &str, name: &str) -> String {
    let job = launch.text("check", &format!("{more} --emit-job"));
    let (_, rest) = job.split_once(&format!("[models.{name}]")).unwrap_or_else(|| panic!("{job}"));
    rest.split("\n[").next().unwrap().to_owned()
}

#[test]
fn every_release_takes_it_with_either_engine() {
    assert_eq!(launch().outcome(KL), "ok");
    assert_eq!(launch().outcome(&format!("{KL} {SGLANG}")), "ok");
    assert_eq!(without_megatron("").outcome(SGLANG), "ok");
}

#[test]
fn the_hand_over_is_each_releases_own() {
    let (load, send) = ("onload actor host=keep", "sync actor rollout");
    let (weights, kv) = ("wake rollout.weights", "wake rollout.kv");
    let (grads, free) = ("onload actor.grads", "discard actor.grads");
    let later_build =
        "+actor_rollout_ref.actor.optim.override_optimizer_config.optimizer_cpu_offload=true";
    for (more, order) in [
        ("0.5", vec![load, grads, weights, send, free, "offload actor", kv]),
        (&format!("0.5 {SGLANG}"), vec![load, grads, weights, kv, send, free, "offload actor"]),
        (&format!("0.5 {later_build}"), vec![load, weights, send, "offload actor", kv]),
        ("0.6", vec![load, weights, send, "offload actor", kv]),
        ("0.7", vec![load, weights, send, "offload actor", kv]),
        ("0.8", vec![weights, load, send, "offload actor", kv]),
    ] {
        assert_says(&moves(&launch(), &format!("--from verl@{more}")), &order.join(", "));
    }
}

#[test]
fn only_an_update_brings_the_gradients_back() {
    assert_says(
        &moves(&launch(), MAIN),
        "onload actor host=keep, forward actor, offload actor, onload actor host=keep, onload \
         actor.grads, backward actor, step actor, discard actor.grads, offload actor",
    );
    let idle = format!("{MAIN} {MEGATRON}.param_offload=false {MEGATRON}.grad_offload=true");
    assert!(!moves(&launch(), &idle).contains("discard"));
    assert_says(&words(&launch().json("check", &idle)["warnings"]), "grad_offload does nothing");
}

#[test]
fn the_reference_follows_the_actors_offload_from_0_7() {
    assert!(!moves(&launch(), &format!("--from verl@0.6 {KL}")).contains("offload ref"));
    assert_says(&moves(&launch(), &format!("--from verl@0.7 {KL}")), "forward ref, offload ref");
}

#[test]
fn all_models_have_the_layout_of_the_process_groups() {
    let own = format!("{KL} actor_rollout_ref.ref.megatron.tensor_model_parallel_size=4");
    let old = format!("--from verl@0.6 {own}");
    assert_says(&table(&launch(), &old, "ref.megatron"), "tensor_parallel = 2");
    assert_says(&words(&launch().json("check", &old)["warnings"]), "size=4 is not heeded");
    // The engine workers build the reference first.
    let new = format!("{MAIN} {own}");
    assert_says(&table(&launch(), &new, "actor.megatron"), "tensor_parallel = 4");
}

#[test]
fn megatrons_file_gives_an_engine_one_rank_in_0_5() {
    let script = SCRIPT.replace("actor_rollout_ref.rollout.tensor_model_parallel_size=2", "");
    let launch = Launch::new(&[("run.sh", &script)], "--gpu h100");
    assert_says(&table(&launch, "--from verl@0.5", "rollout"), "tensor_parallel = 1");
    assert_says(&table(&launch, "--from verl@0.6", "rollout"), "tensor_parallel = 2");
}

#[test]
fn only_a_reward_server_on_its_own_gpus_may_stay_awake() {
    let awake = format!(
        "{MAIN} reward.reward_model.enable=true reward.reward_model.model_path=Qwen/Qwen2.5-3B \
         reward.reward_model.rollout.free_cache_engine=false"
    );
    assert_says(&launch().outcome(&awake), "a server that never sleeps");
    let apart = format!("{awake} reward.reward_model.enable_resource_pool=true");
    assert_eq!(launch().outcome(&apart), "ok");
}

#[test]
fn vllms_own_arguments_count_in_either_spelling() {
    for name in ["max_model_len", "max-model-len"] {
        let more = format!("{MAIN} +actor_rollout_ref.rollout.engine_kwargs.vllm.{name}=4096");
        assert_says(&table(&launch(), &more, "rollout"), "max_length = 4096");
    }
}

#[test]
fn copies_of_the_weights_in_a_lower_precision_count_at_the_high_end() {
    let update = |more: &str| {
        let report = launch().json("check", &format!("{MAIN} {more}"));
        let mut phases = report["phases"].as_array().unwrap().iter();
        let update = phases.find(|it| it["phase"] == "actor update").unwrap();
        ["gpu_peak_bytes", "gpu_peak_high_bytes"].map(|end| update[end].as_u64().unwrap())
    };
    // A rank has half of each of 14 layers, in two bytes.
    let copies = 14 * 233_046_016;
    let [low, high] = update("");
    let rounded = format!("{MEGATRON}.qat.enable=true");
    for more in [&format!("+{MEGATRON}.override_transformer_config.fp8=hybrid"), &rounded] {
        let [with_low, with_high] = update(more);
        assert_eq!(with_low, low, "{more}");
        assert!(with_high >= high + copies, "{more}");
    }
    assert_says(&table(&launch(), &format!("{MAIN} {rounded}"), "rollout"), "\"int4\"");
}

#[test]
fn a_critic_and_a_reward_model_run_on_megatron_too() {
    let ppo = "--from verl@0.6 algorithm.adv_estimator=gae critic.model.path=Qwen/Qwen2.5-0.5B \
               critic.ppo_micro_batch_size_per_gpu=4 critic.megatron.param_offload=true \
               reward_model.enable=true reward_model.model.path=Qwen/Qwen2.5-0.5B \
               reward_model.micro_batch_size_per_gpu=4";
    assert_eq!(launch().outcome(ppo), "ok");
    assert_says(&moves(&launch(), ppo), "onload critic.grads, forward critic");
    assert_says(&table(&launch(), ppo, "reward"), "strategy = \"megatron\"");
}

#[test]
fn megatron_bridge_keeps_gradients_in_bf16_until_0_9_1() {
    let is_narrow = |more: &str| table(&launch(), more, "actor.megatron").contains("\"bf16\"");
    assert!(is_narrow("--from verl@0.9.0"));
    assert!(!is_narrow(&format!("--from verl@0.9.0 {MEGATRON}.vanilla_mbridge=true")));
    assert!(!is_narrow("--from verl@0.8") && !is_narrow("--from verl@0.9.1"));
}

#[test]
fn what_verl_asserts_fails_and_its_fix_passes() {
    let interleaved = format!("{MEGATRON}.virtual_pipeline_model_parallel_size=2");
    let divided = format!("{MAIN} {MEGATRON}.context_parallel_size=2");
    for (more, outcome, fix) in [
        ("--from verl@0.6 data.train_batch_size=36", "fails indivisible 0", "batch_size=32"),
        (
            &format!(
                "{MAIN} {interleaved} actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=16"
            ),
            "fails indivisible 0",
            "per_gpu=8",
        ),
        (
            &format!("{divided} actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean"),
            "at-risk indivisible 0",
            "context_parallel_size=1",
        ),
        (
            &format!("{divided} actor_rollout_ref.model.use_remove_padding=false"),
            "at-risk mode-conflict 0",
            "use_remove_padding=true",
        ),
        (&format!("{MAIN} {MEGATRON}.use_mbridge=false"), "fails mode-conflict 0", "mbridge=true"),
        (
            "--from verl@0.8 actor_rollout_ref.model.lora.rank=8",
            "fails mode-conflict 0",
            "vanilla_mbridge=false",
        ),
        (
            &format!("{MAIN} actor_rollout_ref.rollout.expert_parallel_size=4"),
            "fails mode-conflict 0",
            "expert_parallel_size=2",
        ),
        (
            &format!("{MAIN} +actor_rollout_ref.rollout.moe_tensor_parallel_size=2"),
            "fails mode-conflict 0",
            "moe_tensor_parallel_size=1",
        ),
        (
            &format!("{MAIN} actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=null"),
            "fails mode-conflict 0",
            "ppo_micro_batch_size_per_gpu=1",
        ),
    ] {
        assert_eq!(launch().outcome(more), outcome, "{more}");
        assert_says(&launch().fix(more), fix);
    }
}

#[test]
fn an_adapter_is_sent_alone_and_sglang_then_keeps_its_weights() {
    let lora = format!("{MAIN} {KL} actor_rollout_ref.model.lora.rank=8");
    let step = moves(&launch(), &lora);
    assert_says(&step, "forward actor adapter=off");
    assert_says(&step, "sync actor rollout only=adapter");
    let on_sglang = format!("{lora} {SGLANG}");
    assert_eq!(launch().outcome(&on_sglang), "ok");
    let step = moves(&launch(), &on_sglang);
    assert!(step.contains("sleep rollout.kv") && !step.contains("rollout.weights"), "{step}");
    let merged = format!("{lora} actor_rollout_ref.model.lora.merge=true");
    assert!(!moves(&launch(), &merged).contains("only=adapter"));
}

#[test]
fn sglang_keeps_a_host_copy_from_0_9() {
    assert_says(&moves(&launch(), &format!("--from verl@0.8 {SGLANG}")), "sleep rollout level=2");
    assert_says(&moves(&launch(), &format!("{MAIN} {SGLANG}")), "sleep rollout, ");
}

#[test]
fn sglang_wakes_whole_in_0_5_unless_told_not_to() {
    let crowded = format!(
        "--from verl@0.5 --sglang 0.4.9 {SGLANG} actor_rollout_ref.model.path=Qwen/Qwen2.5-32B \
         actor_rollout_ref.actor.fsdp_config.param_offload=true \
         actor_rollout_ref.actor.fsdp_config.optimizer_offload=true"
    );
    let launch = without_megatron("");
    assert_says(&moves(&launch, &crowded), "wake rollout.weights, wake rollout.kv, onload actor");
    let staged = format!("{crowded} actor_rollout_ref.rollout.multi_stage_wake_up=true");
    assert_says(&moves(&launch, &staged), "offload actor, wake rollout.kv");
}

#[test]
fn a_plan_makes_a_large_model_fit_in_verls_own_keys() {
    let large =
        format!("{MAIN} {KL} actor_rollout_ref.model.path=Qwen/Qwen2.5-14B --gpu-memory 48GiB");
    let launch = Launch::new(&[("run.sh", SCRIPT)], "");
    assert_says(&launch.outcome(&large), "fails gpu-over-budget");
    let overrides = words(&launch.json("plan", &large)["overrides"]);
    assert_eq!(launch.outcome(&format!("{large} {overrides}")), "ok", "{overrides}");
}

#[test]
fn what_is_not_modelled_under_megatron_is_named() {
    for (more, said) in [
        (format!("{MEGATRON}.use_megatron_fsdp=true {MAIN}"), "Megatron-FSDP"),
        (format!("{MEGATRON}.dynamic_context_parallel=true {MAIN}"), "dynamic context"),
        (format!("+{MEGATRON}.override_transformer_config.fp8_param=true"), "fp8_param=true"),
        (format!("{MAIN} {MEGATRON}.qat.enable=true {MEGATRON}.qat.mode=w4a4"), "activations"),
        (format!("{MAIN} {MEGATRON}.qat.enable=true {SGLANG}"), "quantisation-aware"),
        ("actor_rollout_ref.actor.optim.optimizer=muon".into(), "other than Adam"),
        (format!("{KL} actor_rollout_ref.ref.strategy=fsdp"), "two training back ends"),
        ("--from verl@0.4".into(), "Megatron in verl before 0.5"),
    ] {
        assert_says(&launch().outcome(&more), said);
    }
    let unchosen = without_megatron("").outcome(&format!("{MEGATRON}.param_offload=true"));
    assert_says(&unchosen, "add `model_engine=megatron`");
}

#[test]
fn the_log_of_a_megatron_run_gives_its_settings_and_where_it_died() {
    let command = SCRIPT.replace("\\\n", "").replace("\"$@\"", SGLANG);
    let log = format!(
        "+ {command}Traceback (most recent call last):\n  \
         File \"/verl/workers/sharding_manager/megatron_sglang.py\", line 1, in __enter__\n  \
         File \"/verl/utils/megatron_utils.py\", line 2, in load_megatron_model_to_gpu\n\
         torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 7.00 GiB. GPU 0 has a total \
         capacity of 79.11 GiB of which 1.00 GiB is free.\n"
    );
    let launch = Launch::new(&[("train.log", &log)], "");
    let report = launch.json("check", "");
    assert_eq!(report["verdict"], "fails");
    assert_eq!(report["findings"][0]["phase"], "weight sync");
    assert_says(&launch.text("check", "--emit-job"), "pipeline_parallel = 2");
}

#[test]
fn veomni_is_fsdp2_with_a_reference_on_the_gpu() {
    let launch = without_megatron("model_engine=veomni");
    let more = format!("{KL} actor_rollout_ref.actor.veomni.ulysses_parallel_size=2");
    assert_eq!(launch.outcome(&more), "ok");
    let reference = table(&launch, &more, "ref");
    for part in ["\"fsdp2\"", "\"fp32\"", "sequence_parallel = 2"] {
        assert_says(&reference, part);
    }
    assert!(!reference.contains("streamed"));
    assert_eq!(launch.outcome("actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B"), "ok");

    // A rank gathers only its own experts, which shows wherever the optimizer's step is not higher.
    let sparse = "--from verl@main actor_rollout_ref.model.path=Qwen/Qwen3-30B-A3B \
                  trainer.nnodes=2 actor_rollout_ref.rollout.n=2";
    let peak = |ranks: u32| {
        let more = format!("{sparse} actor_rollout_ref.actor.veomni.expert_parallel_size={ranks}");
        let report = launch.json("check", &more);
        let mut phases = report["phases"].as_array().unwrap().iter();
        phases.find(|it| it["phase"] == "old log-probs").unwrap()["gpu_peak_bytes"]
            .as_u64()
            .unwrap()
    };
    assert!(peak(8) < peak(1));
}
