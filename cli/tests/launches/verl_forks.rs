//! verl's older releases, forks and recipes, and the savings of verl and Trinity-RFT.

use std::fs;

use serde_json::Value;

use crate::{Launch, assert_says, words};

/// Long responses under a token budget.
const BASE: &str = "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
  data.train_batch_size=256 data.max_prompt_length=2048 data.max_response_length=16384 \\
  A.model.path=Qwen/Qwen3-8B A.actor.ppo_mini_batch_size=64 A.actor.use_dynamic_bsz=True \\
  A.actor.ppo_max_token_len_per_gpu=36864 A.actor.use_kl_loss=True \\
  A.rollout.name=vllm A.rollout.n=8 A.rollout.gpu_memory_utilization=0.8 \"$@\"";

/// Short sequences, with the batch keys that every release before 0.8 has.
const OLD: &str = "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
  data.train_batch_size=64 data.max_prompt_length=256 data.max_response_length=256 \\
  A.model.path=Qwen/Qwen2.5-3B A.model.use_remove_padding=True \\
  A.actor.ppo_mini_batch_size=64 A.actor.ppo_micro_batch_size=8 \\
  A.rollout.log_prob_micro_batch_size=8 A.ref.log_prob_micro_batch_size=8 \\
  A.rollout.name=vllm A.rollout.n=4 A.rollout.tensor_model_parallel_size=1 \\
  trainer.n_gpus_per_node=4 trainer.val_before_train=False \"$@\"";

const TRINITY: &str = "algorithm: {algorithm_type: grpo, repeat_times: 8}
model: {model_path: Qwen/Qwen2.5-7B-Instruct, max_model_len: 131072}
cluster: {node_num: 1, gpu_per_node: 8}
buffer: {batch_size: 8, train_batch_size: 18}
explorer: {rollout_model: {engine_num: 2}}
trainer: {ulysses_sequence_parallel_size: 2, max_token_len_per_gpu: 50000}
";

/// Spells out `A.`, which stands for `actor_rollout_ref.`.
fn full(text: &str) -> String {
    text.replace("A.", "actor_rollout_ref.")
}

fn launch(script: &str) -> Launch {
    Launch::new(&[("run.sh", &full(script))], "--gpu h100")
}

fn launch_with(script: &str, files: &[(&str, &str)]) -> Launch {
    let launch = launch(script);
    for (name, text) in files {
        let path = launch.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    launch
}

fn job(launch: &Launch, more: &str) -> String {
    launch.text("check", &format!("{} --emit-job", full(more)))
}

/// The table of one model in the job.
fn table(launch: &Launch, more: &str, name: &str) -> String {
    let job = job(launch, more);
    let (_, rest) = job.split_once(&format!("[models.{name}]")).unwrap_or_else(|| panic!("{job}"));
    rest.split("\n[").next().unwrap().to_owned()
}

fn tried(report: &Value) -> String {
    let versions = report["versions"].as_array().unwrap_or_else(|| panic!("{report}")).iter();
    let mut versions: Vec<_> = versions.map(|it| it["version"].as_str().unwrap()).collect();
    versions.sort_unstable();
    versions.join(", ")
}

/// The most that `holder` takes in any phase, in GiB.
fn held(report: &Value, holder: &str) -> f64 {
    let phases = report["phases"].as_array().unwrap_or_else(|| panic!("{report}")).iter();
    let holders = phases.flat_map(|phase| phase["holders"].as_array().unwrap());
    let sizes = holders.filter(|it| it["holder"] == holder).map(|it| it["bytes"].as_u64().unwrap());
    sizes.max().unwrap() as f64 / f64::from(1 << 30)
}

#[test]
fn each_old_release_hands_over_in_its_own_order() {
    let (weights, kv, sync) = ("wake rollout.weights", "wake rollout.kv", "sync actor rollout");
    let (leave, work) = ("offload actor, trim", "generate rollout, sleep rollout");
    let stays = format!("{weights}, {sync}, trim, {kv}, {work}, {leave}");
    let staged = format!("{weights}, {sync}, {leave}, {kv}, {work}");
    for (release, expected) in [
        ("0.1", stays.clone()),
        ("0.2", stays.clone()),
        ("0.2 --vllm 0.7.3", format!("{weights}, {kv}, {sync}, trim, {work}, {leave}")),
        ("0.3 --vllm 0.6.3", staged.clone()),
        ("0.3 --vllm 0.8.2", format!("{weights}, {kv}, {sync}, {leave}, {work}")),
        ("0.4 --vllm 0.6.3", stays),
        ("0.4", staged),
    ] {
        let more = format!("--from verl@{release} A.actor.fsdp_config.param_offload=true");
        let step = launch(OLD).step(&full(&more));
        let expected = format!("trim, onload actor, {expected}, onload actor, forward actor");
        assert!(step.starts_with(&expected), "{release}: {step}");
        assert_eq!(launch(OLD).outcome(&full(&more)), "ok", "{release}");
    }
}

#[test]
fn with_vllm_0_6_the_fraction_is_of_what_is_free_and_only_for_the_pool() {
    let pool = |more: &str| held(&launch(OLD).json("check", &full(more)), "rollout.kv");
    let (half, fifth) =
        (pool("--from verl@0.2"), pool("--from verl@0.2 A.rollout.gpu_memory_utilization=0.2"));
    assert!((half / fifth - 2.5).abs() < 0.01, "{half} {fifth}");
    // Half of a GPU, less 5.7 GiB of engine, 2.9 GiB of actor, the floor and a forward.
    assert!((33.0..35.3).contains(&half), "{half}");

    let kept = full("--from verl@0.2 A.rollout.free_cache_engine=false");
    assert_says(&launch(OLD).step(&kept), "sleep rollout, wake rollout.kv, forward actor");
    assert_eq!(launch(OLD).outcome(&kept), "ok");
}

#[test]
fn before_0_5_a_later_vllm_always_sleeps_and_graphs_need_the_flag_off() {
    let graphs = full("--from verl@0.4 A.rollout.enforce_eager=false");
    assert_eq!(launch(OLD).outcome(&graphs), "fails mode-conflict 0");
    let allowed = full(&format!("{graphs} A.rollout.free_cache_engine=false"));
    assert_eq!(launch(OLD).outcome(&allowed), "ok");
    assert_says(&launch(OLD).step(&allowed), "sleep rollout");
}

#[test]
fn old_releases_have_their_own_sizes_defaults_and_reference() {
    let old = launch(OLD);
    // Two sequences on each GPU, which 0.1 multiplies by the four samples.
    assert_says(&table(&old, "--from verl@0.1", "actor"), "micro_batches = 8\n");
    assert_says(&table(&old, "--from verl@0.2", "actor"), "micro_batches = 32\n");
    assert_says(&table(&old, "--from verl@0.1", "actor"), "checkpointing = false");
    assert_says(&table(&old, "--from verl@0.2", "actor"), "checkpointing = true");
    assert!(!table(&old, "--from verl@0.1", "ref").contains("streamed"));
    assert_says(&table(&old, "--from verl@0.3", "ref"), "streamed = true");
    assert!(!job(&old, "--from verl@0.4").contains("[models.ref]"));
    for (release, takes_entropy) in [("0.3", true), ("0.4", false)] {
        let more = format!("--from verl@{release} A.actor.entropy_coeff=0");
        assert_eq!(table(&old, &more, "actor").contains("backward_entropy"), takes_entropy);
    }
    for (release, outcome) in [("0.2", "ok"), ("0.4", "fails indivisible 0")] {
        let more = format!("--from verl@{release} A.actor.ppo_mini_batch_size=256");
        assert_eq!(old.outcome(&full(&more)), outcome);
    }
    for newer in ["A.actor.strategy=fsdp2", "A.model.use_fused_kernels=true"] {
        let outcome = old.outcome(&full(&format!("--from verl@0.3 {newer}")));
        assert_says(&outcome, "belongs to another version");
    }
}

#[test]
fn only_its_keys_or_its_checkout_bring_in_an_old_release() {
    let with = |more: &str| tried(&launch(OLD).json("check", &full(more)));
    assert!(with("").starts_with("verl 0.5"));
    let offload = "A.actor.fsdp_config.grad_offload=true";
    assert_eq!(with(offload), "verl 0.1 with vLLM 0.6.3, verl 0.2 with vLLM 0.6.3");
    let per_gpu = "A.actor.ppo_micro_batch_size=null A.actor.ppo_micro_batch_size_per_gpu=2";
    assert_eq!(with(&format!("{offload} {per_gpu}")), "verl 0.2 with vLLM 0.6.3");
    assert!(with("trainer.remove_previous_ckpt_in_save=true").ends_with("0.3 with vLLM 0.8.2"));
    // No release has both of these, so the older one is a fork's.
    let mixed = launch(OLD).text("check", &full(&format!("{offload} A.model.lora_rank=8")));
    assert_says(&mixed, "one unknown key");
    assert_says(&mixed, "grad_offload");

    for folder in ["verl", "verl/verl"] {
        let version = format!("{folder}/version/version");
        let fork = launch_with(OLD, &[(&version, "0.1\n")]);
        let report = fork.json("check", &full("A.rollout.val_kwargs.n=4"));
        assert_eq!(tried(&report), "verl 0.1 with vLLM 0.6.3");
    }
}

#[test]
fn a_fork_is_dated_by_its_configuration_and_its_changed_defaults_count() {
    let own: String = (0..100).map(|number| format!("own{number}: 0\n")).collect();
    let configuration = format!(
        "{own}actor_rollout_ref:
  model: {{enable_gradient_checkpointing: False}}
  actor: {{ppo_micro_batch_size_per_gpu: null}}
  rollout: {{log_prob_micro_batch_size_per_gpu: null}}\n"
    );
    let files =
        [("verl/version/version", "0.1"), ("verl/trainer/config/ppo_trainer.yaml", &configuration)];
    let fork = launch_with(OLD, &files);
    assert_eq!(tried(&fork.json("check", "")), "verl 0.2 with vLLM 0.6.3");
    assert_says(&table(&fork, "", "actor"), "checkpointing = false");
}

#[test]
fn every_key_of_a_fork_is_named_beside_the_verdict() {
    let own = "A.actor.my_loss_weight=0.1 A.agent.stop_words=done max_turns=4 \
               A.actor.fsdp_config.grad_offload=true";
    for release in ["", "--from verl@0.6"] {
        let more = full(&format!("{own} {release}"));
        assert!(launch(BASE).json("check", &more)["verdict"].is_string());
        let text = launch(BASE).text("check", &more);
        for key in ["my_loss_weight", "stop_words", "max_turns", "grad_offload"] {
            assert_says(&text, key);
        }
    }
    let strict = |more: &str| launch(OLD).run("check", &full(&format!("--strict {more}"))).status;
    assert_eq!(strict("--from verl@0.2 A.actor.fsdp_config.grad_offload=true").code(), Some(0));
    assert_eq!(strict("--from verl@0.2 max_turns=4").code(), Some(1));
}

#[test]
fn a_report_from_verl_0_2_runs_out_of_memory_with_long_sequences() {
    // verl's issue 328.
    let settings = "data.train_batch_size=4 data.max_prompt_length=400 \
        data.max_response_length=2048 \
        A.model.path=Qwen/Qwen2.5-7B A.model.enable_gradient_checkpointing=True A.rollout.n=64 \
        A.actor.ppo_mini_batch_size=256 A.actor.ppo_micro_batch_size=64 \
        A.actor.fsdp_config.param_offload=True A.actor.fsdp_config.grad_offload=True \
        A.actor.fsdp_config.optimizer_offload=True A.rollout.log_prob_micro_batch_size=160";
    assert_says(&launch(OLD).outcome(&full(settings)), "at-risk gpu-over-budget");
    let long = full(&format!("{settings} --mean-tokens 2400"));
    assert_says(&launch(OLD).outcome(&long), "fails gpu-over-budget");
}

#[test]
fn an_assertion_of_the_driver_is_a_warning_under_another_entry_point() {
    let own = launch(&OLD.replace("verl.trainer.main_ppo", "mylab.my_trainer"));
    for (more, said) in [
        ("data.train_batch_size=2", "larger than the batch"),
        ("data.train_batch_size=65 A.rollout.n=1", "do not divide among 4 GPUs"),
    ] {
        let more = full(&format!("--from verl@0.6 {more}"));
        assert_eq!(launch(OLD).outcome(&more), "fails indivisible 0");
        assert_eq!(own.outcome(&more), "ok");
        assert_says(&words(&own.json("check", &more)["warnings"]), said);
    }
    // The workers assert this one, whoever drives them.
    let uneven = full("--from verl@0.6 A.actor.ppo_micro_batch_size=12");
    assert_eq!(own.outcome(&uneven), "fails indivisible 0");
}

#[test]
fn a_forks_driver_may_make_more_sequences_than_verls_keys_say() {
    // As in verl-agent, where each turn of each of `env.rollout.n` episodes is a sequence.
    let small =
        "--from verl@0.4 data.train_batch_size=4 A.rollout.n=1 A.actor.ppo_micro_batch_size=32";
    let fork = format!("{small} env.rollout.n=8");
    assert_eq!(launch(OLD).outcome(&full(&fork)), "ok");
    assert_says(&launch(OLD).text("check", &full(&fork)), "and this fork may too");
    // Eight sequences of 512 tokens, and two of them in a pass without gradients.
    let actor = table(&launch(OLD), &fork, "actor");
    assert_says(&actor, "\ntokens = [256, 4096]");
    assert_says(&actor, "forward_tokens = [32, 1024]");
    // Hydra takes an added key from any verl, so that shows no fork.
    let added = full(&format!("{small} +env.rollout.n=8"));
    assert_eq!(launch(OLD).outcome(&added), "fails indivisible 0");

    let unsized_batch = full(&format!("{fork} data.train_batch_size=null"));
    assert_says(&launch(OLD).text("check", &unsized_batch), "taken to be one mini-batch");
}

#[test]
fn the_configuration_that_an_entry_point_names_lies_under_the_overrides() {
    let program =
        "import hydra\n\n@hydra.main(config_path=\"config\", config_name='mine')\ndef main(c): ...";
    let configuration = "defaults: [ppo_trainer, _self_]
actor_rollout_ref: {rollout: {n: 1, gpu_memory_utilization: 0.25}}\n";
    for folder in ["recipe/mine", "mine"] {
        let (main, file) = (format!("{folder}/main.py"), format!("{folder}/config/mine.yaml"));
        let script = OLD.replace("verl.trainer.main_ppo", "recipe.mine.main");
        let recipe = launch_with(&script, &[(&main, program), (&file, configuration)]);
        assert_says(&table(&recipe, "--from verl@0.6", "rollout"), "memory_fraction = 0.25");
        assert_says(&table(&recipe, "--from verl@0.6", "actor"), "micro_batches = 32\n");
    }
}

#[test]
fn a_hydra_program_that_reads_verls_keys_is_verl_without_any_override() {
    let program = "import hydra\n@hydra.main(config_path='config', config_name='base')\n\
                   def main(config): run(config.actor_rollout_ref.model)";
    let configuration = "defaults: [ppo_trainer]
size: Qwen/Qwen2.5-0.5B
algorithm: {adv_estimator: grpo}
actor_rollout_ref:
  {model: {path: '${size}'}, actor: {use_dynamic_bsz: true}, rollout: {name: vllm}}\n";
    let own = launch_with(
        "python train.py",
        &[("train.py", program), ("config/base.yaml", configuration)],
    );
    assert_says(&table(&own, "--from verl@0.7", "actor"), "Qwen/Qwen2.5-0.5B");
    assert_says(&tried(&own.json("check", "")), "verl 0.7");
}

#[test]
fn prime_trains_its_reward_model_beside_a_frozen_copy() {
    let prime = launch(&OLD.replace("verl.trainer.main_ppo", "recipe.prime.main_prime"));
    let more = "--from verl@0.6 reward_model.enable=true reward_model.model.path=Qwen/Qwen2.5-3B \
                reward_model.micro_batch_size_per_gpu=1";
    assert_says(
        &prime.step(more),
        "forward reward_ref, forward reward, backward reward, step reward",
    );
    let report = prime.json("check", more);
    assert_eq!(report["verdict"], "ok", "{report:#}");
    assert_eq!(held(&report, "reward.optimizer"), held(&report, "actor.optimizer"));
    assert_eq!(held(&report, "reward_ref.weights"), held(&report, "actor.weights"));
}

#[test]
fn async_flow_gives_each_model_gpus_of_its_own() {
    let flow = launch(&OLD.replace("verl.trainer.main_ppo", "recipe.async_flow.grpo_main"));
    let roles = [("actor_train", 8), ("actor_fwd", 2), ("ref_fwd", 1)].map(|(role, gpus)| {
        format!("async_resources.{role}.nnodes=1 async_resources.{role}.n_gpus_per_node={gpus}")
    });
    let more = format!(
        "--from verl@0.8 {} A.actor.use_dynamic_bsz=true A.rollout.checkpoint_engine.backend=hccl",
        roles.join(" ")
    );
    let job = job(&flow, &more);
    for (pool, gpus) in [("old_actor", 2), ("ref", 1), ("rollout", 4)] {
        assert_says(&job, &format!("[pools.{pool}]\ngpus = {gpus}"));
    }
    assert_says(&job, "gpus = 15");
    assert_eq!(flow.outcome(&full(&more)), "ok");
    assert!(!flow.step(&full(&more)).contains("sleep"));
}

#[test]
fn an_error_names_the_key_that_was_typed() {
    let outcome = launch(BASE).outcome("data.max_response_length=8k");
    assert_says(&outcome, "data.max_response_length=8k: expected a plain number");

    assert_says(&launch(BASE).outcome(&full("A.model.path=[a,b]")), "expected one path");

    let script = BASE.replace("\"$@\"", "\\\n  A.model.lora.rank=32 A.model.lora.merge=true");
    let finding = &launch(&script).json("check", "--from verl@main")["findings"][0];
    assert_eq!(finding["setting"]["key"], "actor_rollout_ref.model.lora.rank");
    assert_eq!(finding["location"]["line"], 6);
    assert_says(finding["message"].as_str().unwrap(), "every weight would train");
}

#[test]
fn a_plan_reaches_ok_where_offloads_alone_do_not() {
    let (base, release) = (launch(BASE), "--from verl@main");
    let planned = |more: &str| {
        let more = full(&format!("{release} {more}"));
        let plan = words(&base.json("plan", &more)["overrides"]);
        assert_eq!(base.outcome(&format!("{more} {plan}")), "ok", "{plan}");
        plan
    };
    assert_says(&planned(""), "use_no_sync_for_gradient_accumulation=false");
    let longer = |tokens, budget| {
        format!(
            "data.max_response_length={tokens} A.actor.ppo_max_token_len_per_gpu={budget} \
             A.rollout.max_model_len=8192"
        )
    };
    assert_says(&planned(&longer(16384, 65536)), "use_fused_kernels=true");
    // The sum of squares rules out fused kernels, and one such sequence is too much for one GPU.
    let squares = "A.actor.calculate_sum_pi_squared=true";
    let plan = planned(&format!("{} {squares}", longer(96256, 98304)));
    assert_says(&plan, "ulysses_sequence_parallel_size=");
    // Fused kernels would drop Gemma's soft-capping.
    let gemma = full(&format!("{release} --model google/gemma-2-9b {}", longer(4096, 65536)));
    assert!(!base.text("plan", &gemma).contains("use_fused_kernels"));
}

#[test]
fn kernels_and_optimizers_change_what_is_held() {
    let peak = |more: &str| {
        let more = format!("--from verl@0.7 A.rollout.gpu_memory_utilization=0.15 {more}");
        let more = format!("{more} data.max_response_length=3840 --mean-tokens 4096");
        let report = launch(OLD).json("check", &full(&more));
        report["gpu_peak_bytes"].as_u64().unwrap_or_else(|| panic!("{report}"))
    };
    let eight_bits =
        "A.actor.optim.optimizer_impl=bitsandbytes.optim A.actor.optim.optimizer=AdamW8bit";
    let kept = "A.model.enable_gradient_checkpointing=false";
    assert!(peak(eight_bits) < peak(""));
    assert!(peak(&format!("{kept} A.model.use_fused_kernels=true")) < peak(kept));
    assert!(peak(&format!("{kept} A.model.use_liger=true")) < peak(kept));
    assert!(peak("+A.model.override_config.attn_implementation=eager") > peak(""));
}

#[test]
fn an_engine_can_have_whole_experts_fp8_weights_or_dynamo_in_front() {
    let old = launch(OLD);
    let experts = "--from verl@0.7 --model Qwen/Qwen3-30B-A3B A.rollout.expert_parallel_size=2 \
                   A.rollout.tensor_model_parallel_size=2";
    assert_says(&table(&old, experts, "rollout"), "expert_parallel = true");
    let weights = |more| held(&old.json("check", &full(more)), "rollout.weights");
    assert!(
        weights("--from verl@0.7 A.rollout.quantization=fp8") < 0.6 * weights("--from verl@0.7")
    );
    let dynamo = full("--from verl@0.7 A.rollout.name=dynamo");
    assert!(!old.step(&dynamo).contains("sleep"));
    let freed =
        full(&format!("{dynamo} ++A.rollout.engine_kwargs.dynamo.free_engine_on_train=true"));
    assert_says(&old.step(&freed), "sleep rollout");
}

/// In Trinity-RFT's issue 398 a budget of 30,000 ran, and one of 50,000 did not.
#[test]
fn trinitys_advice_tells_two_budgets_apart() {
    let trinity = Launch::new(&[("run.yaml", TRINITY)], "--gpu h20");
    let needed = |budget: u32| -> f64 {
        let setting = format!("trainer.max_token_len_per_gpu={budget}");
        let text = trinity.text("check", &setting);
        let (_, rest) = text.split_once(&format!("fills {setting} needs at least ")).unwrap();
        rest.split(' ').next().unwrap().parse().unwrap()
    };
    assert!(needed(30_000) + 20.0 < needed(50_000));
}

#[test]
fn a_configuration_is_found_wherever_the_cluster_keeps_the_checkout() {
    let file = "defaults: [ppo_trainer, _self_]\ntrainer: {n_gpus_per_node: 2}\n";
    for folder in ["/cluster/verl/recipe/own/config", "$ROOT/recipe/own/config", "config"] {
        let script = format!(
            "python3 -m recipe.own.main --config-path={folder} --config-name=own \
             A.model.path=Qwen/Qwen2.5-0.5B A.actor.use_dynamic_bsz=true algorithm.adv_estimator=grpo"
        );
        let launch = launch_with(&script, &[("own/config/own.yaml", file)]);
        assert_says(&job(&launch, ""), "gpus = 2");
    }
}

#[test]
fn trinity_takes_verls_fused_kernels_with_a_back_end() {
    let trinity = Launch::new(&[("run.yaml", TRINITY)], "--gpu h20 --max-tokens 16384");
    let fused = "trainer.trainer_config.actor_rollout_ref.model.use_fused_kernels=true";
    assert_says(&trinity.outcome(""), "at-risk");
    assert_eq!(trinity.outcome(fused), "fails mode-conflict 0");
    assert_says(&trinity.fix(fused), "impl_backend=torch");
}

#[test]
fn images_are_counted_up_to_the_prompts_limit() {
    // The model and the adapter of verl's issue 2450.
    let more = "--from verl@0.5 --model Qwen/Qwen2.5-VL-3B-Instruct A.model.lora_rank=32 \
                data.max_prompt_length=1024 data.max_response_length=2048";
    let assumed = |more: &str| words(&launch(OLD).json("check", &full(more))["assumptions"]);
    assert_says(&assumed(more), "0 to 1024 tokens of a sequence come from images");
    assert_says(&table(&launch(OLD), more, "actor"), "image_tokens");
    assert_says(&table(&launch(OLD), more, "rollout"), "encoded_tokens");
    assert_says(&assumed(&format!("{more} A.rollout.multi_turn.enable=true")), "0 to 3072 tokens");
    for (release, is_frozen) in [("0.6", true), ("0.8", false)] {
        let frozen = format!(
            "--from verl@{release} --model Qwen/Qwen2.5-VL-3B-Instruct \
             A.actor.use_dynamic_bsz=true A.actor.freeze_vision_tower=true"
        );
        assert_eq!(assumed(&frozen).contains("frozen vision tower"), is_frozen);
    }
}
