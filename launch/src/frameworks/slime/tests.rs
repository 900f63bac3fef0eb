//! slime's launches, as scripts.

use shardlock_check::Verdict;
use shardlock_core::Bytes;
use shardlock_job::End;

use crate::frameworks::testing::{Script, arguments, assert_says};

const QWEN3_4B: &str = "MODEL_ARGS=(
  --swiglu --num-layers 36 --hidden-size 2560 --ffn-hidden-size 9728 --num-attention-heads 32
  --group-query-attention --num-query-groups 8 --kv-channels 128 --qk-layernorm
  --disable-bias-linear --normalization RMSNorm --vocab-size 151936
)";

const RUN: &str = r#"
SCRIPT_DIR="$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" &>/dev/null && pwd)"
source "${SCRIPT_DIR}/models/model.sh"
ROLLOUT_ARGS=(
  --rollout-batch-size 32 --n-samples-per-prompt 8
  --rollout-max-prompt-len 512 --rollout-max-response-len 2048
)
PERF_ARGS=(
  --tensor-model-parallel-size 2 --sequence-parallel
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
  --use-dynamic-batch-size --max-tokens-per-gpu 9216
)
ray start --head --num-gpus 8
ray job submit --address="http://127.0.0.1:8265" -- python3 train.py \
  --hf-checkpoint /root/Qwen3-4B --global-batch-size 256 --colocate \
  --rollout-num-gpus-per-engine 2 --sglang-mem-fraction-static 0.7 \
  ${MODEL_ARGS[@]} ${ROLLOUT_ARGS[@]} "${PERF_ARGS[@]}"
"#;

fn script_of(run: &str, model: &str) -> Script {
    Script::new(run).with_file("models/model.sh", model)
}

fn script() -> Script {
    script_of(RUN, QWEN3_4B)
}

/// The script, with `flags` in place of `--colocate`.
fn script_with(flags: &str) -> Script {
    script_of(&RUN.replace("--colocate", flags), QWEN3_4B)
}

#[test]
fn a_colocated_trainer_pauses_and_its_reference_is_swapped_in() {
    assert_eq!(script().outcome("--use-kl-loss"), "ok");
    assert_eq!(
        script().step("--use-kl-loss"),
        "generate rollout, sleep rollout level=2, unpause actor, offload actor, onload ref, \
         forward ref, offload ref, onload actor, backward actor, step actor, \
         backup actor, pause actor, wake rollout.weights, sync actor rollout via=host, \
         wake rollout.kv"
    );
}

#[test]
fn old_log_probs_take_a_pass_unless_the_update_can_give_them() {
    for (release, more, has_pass) in [
        ("slime@main", "", false),
        ("slime@0.2", "", true),
        ("slime@0.2", "--use-rollout-logprobs", false),
        ("slime@main", "--global-batch-size 128", true),
        ("slime@main", "--kl-coef 0.1", true),
        ("slime@main", "--advantage-estimator gspo", true),
        ("slime@main", "--use-routing-replay", true),
        ("slime@main", "--use-rollout-routing-replay", false),
        ("slime@0.3.0", "--use-rollout-routing-replay", true),
    ] {
        let step = script().under(release).step(more);
        assert_eq!(step.contains("forward actor"), has_pass, "{release} {more}");
    }
}

#[test]
fn other_precisions_add_copies_of_the_weights_at_the_high_end() {
    let extra = |script: Script, more: &str| {
        let job = script.under("slime@main").check(more).job;
        let range = job.file.models["actor"].extra_backward.unwrap();
        assert_eq!(range.low.0, Bytes::ZERO);
        range.high.0.0
    };
    // Each of two ranks has half of every layer, at two bytes for each weight.
    let layer = 2560 * (2 * 4096 + 2 * 1024 + 3 * 9728);
    assert_eq!(extra(script(), "--fp8-format e4m3"), 36 * layer);
    let uneven = "--pipeline-model-parallel-size 2 --decoder-last-pipeline-num-layers 16";
    assert_eq!(extra(script(), &format!("--fp8-format e4m3 {uneven}")), 20 * layer);
    assert_says(&script().outcome("--fp8-format e4m3 --fp8-param-gather"), "not modelled");

    // The variable comes through Ray, beside one that only a run could tell.
    let ray = r#"submit --runtime-env-json="{\"env_vars\": {\"LINKS\": \"$(nvidia-smi topo -m)\",
        \"OPEN_TRAINING_INT4_FAKE_QAT_FLAG\": \"1\"}}""#;
    let rounding = script_of(&RUN.replace("submit", ray), "MODEL_ARGS=()");
    let sparse = "--hf-checkpoint Qwen/Qwen3-30B-A3B --expert-model-parallel-size 4";
    assert_eq!(extra(rounding, sparse), 2 * 128 * 3 * 2048 * 768 / 8);
}

#[test]
fn an_int4_checkpoint_shrinks_only_the_engines_experts() {
    const SPARSE: &str = "MODEL_ARGS=(
      --swiglu --disable-bias-linear --vocab-size 32000 --num-layers 4 --hidden-size 1024
      --ffn-hidden-size 4096 --num-attention-heads 8 --num-experts 16 --moe-ffn-hidden-size 512
    )";
    let weights = |name| {
        let more = format!("--hf-checkpoint {name} --rollout-num-gpus-per-engine 1");
        let spec = script_of(RUN, SPARSE).check(&more).job.spec(End::Low).clone();
        [0, 1].map(|index| spec.models[index].sizes.weights.shard.0)
    };
    let experts = 4 * 16 * 3 * 1024 * 512;
    let ([actor, engine], int4) = (weights("/mine"), weights("/mine-INT4"));
    assert_eq!(int4, [actor, engine - 2 * experts + experts * 9 / 16]);
}

#[test]
fn only_0_3_1_keeps_expandable_segments_from_its_engines() {
    let ray = r#"submit --runtime-env-json '{"env_vars":
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}}'"#;
    let under = |release| script_of(&RUN.replace("submit", ray), QWEN3_4B).under(release);
    assert_eq!(under("slime@0.3.1").outcome(""), "ok");
    assert_says(&under("slime@0.3.0").outcome(""), "refuses expandable segments");
}

#[test]
fn another_tool_with_flags_for_sglang_is_no_launch() {
    let script = Script::new("torchrun train_draft.py --sglang-mem-fraction-static 0.7");
    assert_says(&script.outcome(""), "not a supported trainer");
}

#[test]
fn a_checkpoint_wakes_the_trainer_from_0_3() {
    let saving = "--save out --save-interval 5";
    assert_says(&script().step(saving), "pause actor, unpause actor, save actor, pause actor");
    assert_says(&script().under("slime@0.2").step(saving), "backup actor, save actor, pause actor");
}

#[test]
fn engines_on_their_own_gpus_never_sleep_and_may_run_ahead() {
    let apart = RUN.replace("--colocate", "--rollout-num-gpus 4");
    let update = "backward actor, step actor, backup actor, trim";
    let script = script_of(&apart, QWEN3_4B);
    assert_eq!(script.step(""), format!("generate rollout, {update}, sync actor rollout"));
    assert_eq!(script.check("").job.file.cluster.gpus, 12);
    let deltas = script.under("slime@main").fix("--update-weight-mode delta");
    assert_eq!(deltas, "--update-weight-transport=disk");

    let script = script_of(&apart.replace("train.py", "train_async.py"), QWEN3_4B);
    let step = format!("generate rollout async, {update}, wait rollout, sync actor rollout");
    assert_eq!(script.step(""), step);
    assert_eq!(script.outcome("--update-weights-interval 3"), "ok");
    assert_says(&script.outcome("--colocate"), "fails: `train_async.py` cannot share");
}

#[test]
fn a_critic_takes_turns_with_the_actor_or_has_gpus_of_its_own() {
    let ppo = "--advantage-estimator ppo";
    assert_eq!(script().outcome(ppo), "ok");
    assert_says(&script().step(ppo), "step critic, pause critic, unpause actor");
    let old = script().check(&format!("{ppo} --critic-lr 1e-5"));
    assert_eq!((old.versions.len(), old.job.file.cluster.gpus), (1, 16));
    let apart = script_with("--rollout-num-gpus 4");
    assert_says(&apart.step(ppo), "unpause actor, sync actor rollout, pause actor");
}

#[test]
fn each_model_that_is_swapped_in_costs_the_host_a_copy_and_the_gpu_nothing() {
    let usage = |more| {
        let low = script().under("slime@main").check(more).report.low;
        (low.gpu_peak(), low.host.bytes)
    };
    let (gpu, host) = usage("");
    // Eight ranks, each with half of 4.02 billion weights in bf16.
    let copy = 8 * 4_022_468_096;
    for (more, copies) in [
        ("--use-kl-loss", 1),
        ("--kl-coef 0.1 --use-opd --opd-type megatron --opd-teacher-load teacher", 2),
        ("--keep-old-actor", 2),
        ("--keep-old-actor --update-weights-interval 2", 1),
    ] {
        let (gpu_now, host_now) = usage(more);
        assert_eq!(gpu_now, gpu, "{more}");
        let added = (host_now - host).0;
        assert!(added.abs_diff(copies * copy) < copy / 100, "{more}: {added}");
    }
    let mut small = script();
    small.options.host_memory = Some(host + Bytes::gib(16));
    assert_ne!(small.check("").verdict, Verdict::Fails);
    assert_eq!(small.outcome("--use-kl-loss"), "fails: host-over-budget");
}

#[test]
fn the_flags_stand_in_for_a_config() {
    const DEEPSEEK_V3: &str = "MODEL_ARGS=(
      --swiglu --disable-bias-linear --untie-embeddings-and-output-weights --vocab-size 129280
      --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128
      --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --num-experts 256
      --moe-layer-freq [0]*3+[1]*58 --moe-ffn-hidden-size 2048 --moe-router-topk 8
      --moe-shared-expert-intermediate-size 2048
    )";
    let weights = |model: &str, checkpoint: &str| {
        let found = script_of(RUN, model).check(&format!("--hf-checkpoint {checkpoint}"));
        let by_flags = found.assumptions.iter().any(|it| it.contains("Megatron's flags"));
        let spec = found.job.spec(End::Low);
        let sizes = [0, 1].map(|index| spec.models[index].sizes.weights);
        (by_flags, sizes)
    };
    let listed = DEEPSEEK_V3.replace("[0]*3+[1]*58", &format!("[0,0,0{}]", ",1".repeat(58)));
    for (model, known, own) in [
        (QWEN3_4B, "Qwen/Qwen3-4B", "/mine"),
        (DEEPSEEK_V3, "deepseek-ai/DeepSeek-V3", "/mine-FP8"),
        (&listed, "deepseek-ai/DeepSeek-V3", "/mine-FP8"),
    ] {
        let (by_flags, sizes) = weights(model, known);
        assert!(!by_flags);
        assert_eq!(weights(model, own), (true, sizes), "{known}");
    }
    let hybrid = "--hf-checkpoint /mine --spec slime_plugins.models.qwen3_next get_spec";
    assert_says(&script().outcome(hybrid), "--model actor=PATH");
}

#[test]
fn flags_are_read_as_argparse_reads_them() {
    for (flags, said) in [
        ("--colocate false", "`--colocate` takes no value"),
        ("--colocate --max_tokens_per_gpu 1", "the flag is spelt `--max-tokens-per-gpu`"),
        ("--colocate --max-token-per-gpu 1", "did you mean"),
        ("--colocate --release-train", "not modelled: a trainer that ends"),
        ("--colocate --loss-type sft_loss", "no reinforcement learning"),
        ("", "rollout_num_gpus"),
    ] {
        assert_says(&script_with(flags).outcome(""), said);
    }
    let job = script().check("--sglang-mem-fraction 0.55 --my-reward-scale 2");
    assert_says(&job.job_file, "memory_fraction = 0.55");
    assert_eq!(job.unknown_keys, ["my_reward_scale"]);
    assert!(!script().step("--no-offload-train").contains("pause"));
}

#[test]
fn a_file_of_settings_is_over_the_flags() {
    let script = script_with("--colocate --custom-config-path more.yaml");
    assert_says(&script.check("").warnings.join("\n"), "is not on this machine");
    assert_says(&script.with_file("more.yaml", "use_kl_loss: true").step(""), "forward ref");

    let roles = |overrides: &str| {
        let file = format!("megatron:\n- role: critic\n  overrides: {{{overrides}}}\n");
        script_with("--colocate --megatron-config-path roles.yaml").with_file("roles.yaml", &file)
    };
    assert_eq!(roles("lr: 1e-5").outcome(""), "ok");
    assert_says(&roles("tensor_model_parallel_size: 4").outcome(""), "not modelled: roles");
}

#[test]
fn what_slime_asserts_has_a_fix_in_its_own_spelling() {
    for (more, fix) in [
        ("--global-batch-size 512", "--global-batch-size=256"),
        ("--global-batch-size 62", "--global-batch-size=60"),
        ("--num-steps-per-rollout 2", "--global-batch-size=128"),
        ("--advantage-estimator reinforce_plus_plus", "--normalize-advantages"),
        ("--use-tis --use-rollout-logprobs", "~use-tis=false"),
        ("--decoder-last-pipeline-num-layers 10", "~decoder-last-pipeline-num-layers=null"),
        ("--save-interval 5", "~save-interval=null"),
        ("--ffn-hidden-size 4096", "--ffn-hidden-size=9728"),
        ("--untie-embeddings-and-output-weights", "~untie-embeddings-and-output-weights=false"),
        ("--rollout-num-gpus-per-engine 16", "--rollout-num-gpus-per-engine=8"),
    ] {
        assert_eq!(script().check(more).verdict, Verdict::Fails, "{more}");
        assert_eq!(script().fix(more), fix);
    }
}

#[test]
fn other_mistakes_are_named() {
    let interleaved = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 9";
    for (more, said) in [
        ("--update-weight-mode detla", "expected full or delta"),
        ("--recompute-granularity selective", "fails: selective recomputation takes no"),
        (&format!("{interleaved} --global-batch-size 2"), "cannot make the 4 micro-batches"),
    ] {
        assert_says(&script().outcome(more), said);
    }
    let warnings = script().check("--advantage-estimator pop").warnings;
    assert_says(&warnings.join("\n"), "is no estimator of slime's");
}

#[test]
fn the_context_cuts_a_sample_short_only_in_the_users_own_function() {
    let longest = |more: &str| {
        let more =
            format!("--rollout-max-context-len 1001 --rollout-max-response-len 30000 {more}");
        script().check(&more).translation.longest
    };
    assert_eq!(longest(""), 30512);
    assert_eq!(longest("--custom-generate-function-path agent.generate"), 1001);
}

#[test]
fn a_plan_makes_a_larger_model_fit() {
    for model in ["Qwen/Qwen3-32B", "Qwen/Qwen3-30B-A3B"] {
        let mut script = script_of(RUN, "MODEL_ARGS=()").under("slime@main");
        script.options.models.push((None, model.into()));
        // A pass without gradients then runs beside the gradients and the optimizer.
        for more in ["", "--global-batch-size 128"] {
            assert_eq!(script.outcome(more), "fails: gpu-over-budget");
            let changes = arguments(&script.plan(more).changes);
            assert_eq!(script.outcome(&format!("{more} {changes}")), "ok", "{changes}");
        }
    }
}

#[test]
fn the_fewest_gpus_count_those_of_the_engines() {
    let (gpus, changes) = script_with("--rollout-num-gpus 4").under("slime@main").fewest_gpus("");
    assert_says(&changes, &format!("--actor-num-gpus-per-node={}", gpus - 4));
}

/// The settings of <https://github.com/THUDM/slime/issues/1951>.
#[test]
fn an_excerpt_gets_a_verdict_and_says_what_it_lacks() {
    let script = Script::new(
        "python3 train.py --actor-num-nodes 1 --actor-num-gpus-per-node 4 --colocate \
         --hf-checkpoint Qwen/Qwen3-4B --tensor-model-parallel-size 2 --use-dynamic-batch-size \
         --max-tokens-per-gpu 9216 --advantage-estimator grpo --sglang-mem-fraction-static 0.7",
    );
    let found = script.check("");
    assert_eq!(found.verdict, Verdict::AtRisk);
    assert_says(&found.assumptions.join("\n"), "slime needs --rollout-batch-size");
    assert_says(&found.assumptions.join("\n"), "the real launch has --num-rollout,");
}
