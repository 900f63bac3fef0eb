//! OpenRLHF's launches, as scripts.

use shardlock_check::Verdict;

use crate::frameworks::testing::{Script, arguments, assert_says};

const DOTTED: &str = "ray job submit --address=http://127.0.0.1:8265 -- \
    python3 -m openrlhf.cli.train_ppo_ray --actor.model_name_or_path Qwen/Qwen2.5-7B \
    --reward.model_name_or_path Qwen/Qwen2.5-1.5B --vllm.num_engines 4 \
    --vllm.tensor_parallel_size 2 --vllm.gpu_memory_utilization 0.5 --ds.zero_stage 3 \
    --actor.gradient_checkpointing_enable --ds.packing_samples --rollout.batch_size 128";
const HYBRID: &str = "--train.colocate_all --vllm.enable_sleep --ds.enable_sleep";

const FLAT: &str = "python3 -m openrlhf.cli.train_ppo_ray --pretrain Qwen/Qwen2.5-7B \
    --remote_rm_url reward.py --advantage_estimator reinforce --init_kl_coef 0 \
    --vllm_num_engines 8 --vllm_gpu_memory_utilization 0.5 --zero_stage 3 \
    --gradient_checkpointing --packing_samples --rollout_batch_size 128 \
    --colocate_all_models --vllm_enable_sleep --deepspeed_enable_sleep";

#[test]
fn every_role_takes_its_turn_on_shared_gpus() {
    let script = Script::new(DOTTED);
    assert_eq!(script.outcome(HYBRID), "ok");
    assert_eq!(
        script.step(HYBRID),
        "wake rollout.kv, generate rollout, sleep rollout, forward reward, trim, forward actor, \
         trim, forward critic, trim, forward ref, trim, onload critic.optimizer, backward critic, \
         step critic, offload critic.optimizer, trim, onload actor.optimizer, backward actor, \
         step actor, offload actor.optimizer, trim, wake rollout.weights, sync actor rollout, trim"
    );
    assert!(!script.step(&format!("{HYBRID} --ds.adam_offload")).contains("optimizer"));
}

#[test]
fn older_releases_wake_the_whole_engine_for_a_sync() {
    let old = Script::new(FLAT).step("--bf16 --flash_attn");
    assert_says(&old, "wake rollout, sync actor rollout, sleep rollout");
    let new = Script::new(FLAT).step("--param_dtype bf16");
    assert_says(&new, "wake rollout.weights, sync actor rollout, trim");
}

#[test]
fn the_flags_tell_the_release() {
    let releases = |script: &str, more| {
        let versions = Script::new(script).check(more).versions;
        let mut names: Vec<_> =
            versions.iter().filter_map(|(label, _)| label.split(' ').nth(1)).collect();
        names.dedup();
        names.join(" ")
    };
    assert_eq!(releases(DOTTED, ""), "0.10.2");
    assert_eq!(releases(FLAT, "--bf16 --flash_attn"), "0.7.2");
    assert_eq!(releases(FLAT, "--max_new_tokens 512"), "0.10.0 0.9.8");
    assert_says(&Script::new(DOTTED).outcome("--zero_stage 2"), "belongs to another version");
}

#[test]
fn roles_that_are_not_colocated_get_gpus_of_their_own() {
    let script = Script::new(DOTTED);
    for (more, gpus) in [
        ("", 40),
        ("--train.colocate_actor_ref", 32),
        ("--train.colocate_actor_ref --train.colocate_critic_reward", 24),
        ("--algo.kl.init_coef 0 --reward.remote_url reward.py --critic.num_gpus_per_node 4", 20),
        ("--train.colocate_all --vllm.enable_sleep", 8),
        ("--train.colocate_all --train.async_enable", 16),
    ] {
        assert_eq!(script.check(more).job.file.cluster.gpus, gpus, "{more}");
    }
}

#[test]
fn asynchronous_engines_generate_while_the_actor_trains() {
    let more = "--train.async_enable --train.async_queue_size 2";
    let step = Script::new(DOTTED).step(more);
    assert!(step.starts_with("generate rollout async, forward reward"), "{step}");
    assert_says(&step, "wait rollout, sync actor rollout");
    assert_eq!(Script::new(DOTTED).outcome(more), "ok");
}

#[test]
fn the_default_fraction_leaves_no_room_for_the_weights_that_stay() {
    let script = Script::new(&DOTTED.replace("--vllm.gpu_memory_utilization 0.5", ""));
    assert_eq!(script.outcome(HYBRID), "fails: gpu-over-budget");
    assert_says(&script.fix(HYBRID), "--vllm.gpu_memory_utilization=");
}

#[test]
fn a_ring_divides_the_tokens_of_a_micro_batch() {
    let script = Script::new(DOTTED);
    let tokens = |more| {
        let tokens = script.check(more).job.file.models["actor"].tokens.unwrap();
        tokens.high
    };
    assert_eq!(tokens("--data.max_len 32768"), 32768);
    assert_eq!(tokens("--data.max_len 32768 --ds.ring_attn_size 4"), 8192);
    assert_eq!(script.fix("--ds.ring_attn_size 3"), "--ds.ring_attn_size=2");
}

#[test]
fn what_openrlhf_asserts_has_a_fix() {
    let script = Script::new(&format!("{DOTTED} {HYBRID}"));
    for (more, fix) in [
        ("--vllm.num_engines 2", "--vllm.num_engines=4"),
        ("--ref.num_gpus_per_node 4", "--ref.num_gpus_per_node=8"),
        ("--train.batch_size 100", "--train.batch_size=96"),
        ("--train.dynamic_batch_enable --train.batch_size 4", "--train.batch_size=8"),
        ("--train.dynamic_batch_enable --train.batch_size 256", "--train.batch_size=128"),
        ("--algo.advantage.estimator rloo", "--rollout.n_samples_per_prompt=2"),
        ("--train.async_enable", "~vllm.enable_sleep=false"),
        ("--rollout.micro_batch_size 32", "--rollout.micro_batch_size=16"),
    ] {
        assert_eq!(script.check(more).verdict, Verdict::Fails, "{more}");
        assert_eq!(script.fix(more), fix);
    }
    let paired = "--train.colocate_critic_reward --reward.remote_url reward.py";
    let outcome = script.outcome(&format!("{paired} --reward.num_nodes 2"));
    assert_says(&outcome, "fails: a role that shares the critic's GPUs");
}

#[test]
fn what_may_hang_or_overlap_is_at_risk() {
    let script = Script::new(DOTTED);
    for (more, said) in [
        (
            "--rollout.batch_size 100 --rollout.micro_batch_size 4",
            "at-risk: the 8 ranks get unequal",
        ),
        (
            "--train.colocate_all --vllm.enable_sleep --vllm.gpu_memory_utilization 0.3",
            "at the same time",
        ),
        ("--ref.num_gpus_per_node 3", "fails: a step's 128 samples do not divide into 3 ranks'"),
    ] {
        assert_says(&script.outcome(more), said);
    }
    let hybrid = format!("{HYBRID} --vllm.gpu_memory_utilization 0.3");
    assert!(!arguments(&script.plan(&hybrid).changes).contains("ds.enable_sleep"));
}

#[test]
fn no_flag_is_dropped_in_silence() {
    let with = |flags| Script::new(&format!("{DOTTED} {flags}"));
    for (flags, said) in [
        ("--ds.adam_offload False", "takes no value"),
        ("--ds.zero-stage 2", "the flag is spelt `--ds.zero_stage`"),
        ("--ds.tensor_parallel_size 2", "not modelled: DeepSpeed's tensor parallelism"),
        ("--actor.optim muon", "not modelled: an optimizer other than Adam"),
    ] {
        assert_says(&with(flags).outcome(""), said);
    }
    let old = Script::new("deepspeed --module openrlhf.cli.train_ppo --pretrain Qwen/Qwen2.5-7B");
    assert_says(&old.outcome(""), "not modelled: OpenRLHF's trainer without Ray");
    let found = with("--vllm.gpu_mem 0.45 --my_bonus 2 --ds.lora.rank 8").check("");
    assert_says(&found.job_file, "memory_fraction = 0.45");
    assert_eq!(found.unknown_keys, ["my_bonus"]);
    assert_says(&found.warnings.join("\n"), "expect vLLM to refuse the first sync");
}

#[test]
fn a_plan_turns_switches_on() {
    let script = Script::new(&DOTTED.replace("--actor.gradient_checkpointing_enable", ""));
    let more = "--train.colocate_all --data.max_len 8192 --train.micro_batch_size 2";
    assert_ne!(script.outcome(more), "ok");
    let changes = arguments(&script.plan(more).changes);
    assert!(!changes.contains("=true"), "{changes}");
    assert_eq!(script.outcome(&format!("{more} {changes}")), "ok", "{changes}");
}

#[test]
fn the_fewest_gpus_resize_every_role_that_shares_them() {
    let (gpus, changes) = Script::new(DOTTED).fewest_gpus(HYBRID);
    assert!(gpus < 8, "{changes}");
    for role in ["actor", "ref", "critic", "reward"] {
        assert_says(&changes, &format!("--{role}.num_gpus_per_node={gpus}"));
    }
    assert_says(&changes, "--vllm.num_engines=");
}

/// The settings of <https://github.com/OpenRLHF/OpenRLHF/issues/901>.
#[test]
fn an_old_actor_generates_for_itself() {
    let script = Script::new(
        "python3 -m openrlhf.cli.train_ppo_ray --ref_num_nodes 1 --ref_num_gpus_per_node 2 \
         --actor_num_nodes 1 --actor_num_gpus_per_node 2 --pretrain Qwen/Qwen2.5-7B-Instruct \
         --micro_train_batch_size 2 --train_batch_size 64 --n_samples_per_prompt 8 \
         --prompt_max_len 1024 --use_kl_loss --advantage_estimator group_norm --zero_stage 2 \
         --bf16 --flash_attn",
    );
    assert!(script.step("").starts_with("generate actor"));
    assert_says(&script.outcome(""), "gpu-over-budget");
    assert_says(&script.fix(""), "--adam_offload");
}
