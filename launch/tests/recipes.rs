//! Seeded properties of checking and planning launches with any mix of settings.

use std::cell::RefCell;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use shardlock_check::Verdict;
use shardlock_check::report::Fact;
use shardlock_core::{Bytes, Rule};
use shardlock_launch::read::Launch;
use shardlock_launch::{Change, Options, check, plan};

const SEED: u64 = 5;

/// Each line is a key and the values that it may take, where `-` leaves it out.
const VERL: &str = "trainer.n_gpus_per_node 1 6 8 8
    algorithm.adv_estimator grpo grpo gae
    algorithm.use_kl_in_reward - true
    data.train_batch_size 96 96 100
    data.max_response_length - 4096
    actor_rollout_ref.model.lora_rank - - 8
    actor_rollout_ref.model.use_remove_padding - true true
    actor_rollout_ref.actor.strategy - fsdp2
    actor_rollout_ref.actor.ppo_mini_batch_size 48
    actor_rollout_ref.actor.use_dynamic_bsz - true
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu 1 2 6
    actor_rollout_ref.actor.ulysses_sequence_parallel_size - - 2
    actor_rollout_ref.actor.fsdp_config.param_offload - true
    actor_rollout_ref.actor.fsdp_config.optimizer_offload - true
    actor_rollout_ref.actor.fsdp_config.offload_policy - - true
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu 2
    actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu 2
    actor_rollout_ref.rollout.tensor_model_parallel_size 1 2
    actor_rollout_ref.rollout.gpu_memory_utilization 0.2 0.5 0.9
    actor_rollout_ref.rollout.free_cache_engine - - false
    actor_rollout_ref.rollout.layered_summon - true
    critic.ppo_micro_batch_size_per_gpu 1
    reward_model.enable - - true
    trainer.test_freq - 3
    trainer.save_freq - 2
    trainer.resume_mode - resume_path";

const SWIFT: &str = "--NPROC_PER_NODE 1 4 8
    --rlhf_type grpo grpo grpo gkd ppo
    --tuner_type - full
    --deepspeed - - zero1 zero2 zero2_offload zero3 zero3_offload
    --fsdp - - - - fsdp2
    --teacher_model - Qwen/Qwen2.5-7B
    --reward_model - Qwen/Qwen2.5-0.5B
    --max_length 512 8192
    --per_device_train_batch_size 2 8
    --gradient_accumulation_steps - 4
    --steps_per_generation - - 2
    --use_vllm true
    --vllm_mode colocate colocate server
    --vllm_server_host 127.0.0.1
    --vllm_gpu_memory_utilization - 0.4
    --vllm_enable_lora - true
    --sleep_level - 1 2
    --offload_model - true
    --offload_optimizer - true
    --offload_teacher_model - true";

const TRL: &str = "--num_processes 1 4 8
    --accelerate_config - zero1 zero2 zero3 fsdp1 fsdp2
    --use_peft - true
    --beta - 0.1
    --reward_model_name_or_path - Qwen/Qwen2.5-0.5B
    --use_vllm - true true
    --vllm_mode - - server
    --vllm_enable_sleep_mode - true
    --vllm_max_model_length - 1024";

const TRINITY: &str = "cluster.node_num 1 2
    cluster.gpu_per_node 1 8 8
    model.max_model_len 1024 16384
    model.lora_configs.0.lora_rank - 8
    algorithm.algorithm_type - grpo dapo
    buffer.batch_size 64
    explorer.rollout_model.engine_num 1 4 8
    synchronizer.sync_method - checkpoint
    synchronizer.sync_interval - 4
    trainer.trainer_strategy - fsdp
    trainer.param_offload - true
    trainer.optimizer_offload - true
    trainer.offload_policy - - true";

const EASYR1: &str = "trainer.n_gpus_per_node 1 4 8 8
    algorithm.adv_estimator - - gae
    algorithm.disable_kl - true
    data.rollout_batch_size 96 96 100
    data.max_response_length - 4096
    worker.actor.global_batch_size 48
    worker.actor.micro_batch_size_per_device_for_update 1 2 6
    worker.actor.micro_batch_size_per_device_for_experience 2
    worker.actor.padding_free - false
    worker.actor.model.lora.rank - - 8
    worker.actor.fsdp.enable_cpu_offload - - - true
    worker.actor.offload.offload_params - true
    worker.actor.offload.offload_optimizer - true
    worker.critic.global_batch_size 48
    worker.ref.fsdp.enable_cpu_offload - true
    worker.ref.offload.offload_params - true
    worker.rollout.n 4
    worker.rollout.tensor_parallel_size 1 2
    worker.rollout.gpu_memory_utilization 0.2 0.5 0.9
    trainer.val_freq - 3
    trainer.save_freq - 2
    trainer.load_checkpoint_path - global_step_1";

/// A value of `--from`, and the launch's arguments.
type Case = (&'static str, Vec<String>);

fn launches() -> impl Strategy<Value = Case> {
    let frameworks = vec![
        ("verl@0.5", VERL),
        ("verl@0.6", VERL),
        ("verl@0.7", VERL),
        ("verl@0.8", VERL),
        ("verl@main", VERL),
        ("verl", VERL),
        ("ms-swift@main", SWIFT),
        ("ms-swift@main", SWIFT),
        ("trl", TRL),
        ("trinity", TRINITY),
        ("easyr1", EASYR1),
    ];
    prop::sample::select(frameworks).prop_flat_map(|(from, table)| {
        let arguments: Vec<_> = table.lines().map(argument).collect();
        arguments.prop_map(move |arguments| (from, arguments.into_iter().flatten().collect()))
    })
}

/// One of the values on a line of a table, and now and then an absurd one.
fn argument(line: &'static str) -> impl Strategy<Value = Option<String>> {
    let mut words = line.split_whitespace();
    let key = words.next().unwrap_or_default();
    let usual = prop::sample::select(words.collect::<Vec<_>>());
    let absurd = prop::sample::select(vec!["0", "-1", "1000000000"]);
    prop_oneof![200 => usual, 1 => absurd]
        .prop_map(move |value| (value != "-").then(|| format!("{key}={value}")))
}

fn config() -> ProptestConfig {
    let mut config = ProptestConfig::default();
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(SEED);
        config.cases = 24;
    }
    ProptestConfig { failure_persistence: None, max_shrink_iters: 64, ..config }
}

/// How many cases reached each assertion.
#[derive(Debug, Default)]
struct Reached {
    verdicts: u32,
    fixes: u32,
    plans_with_changes: u32,
    advice: u32,
}

/// `PROPTEST_RNG_SEED` with `PROPTEST_CASES` widens the search.
#[test]
fn fixes_and_advice_pass_and_plans_do_no_harm() {
    let cases = config().cases;
    let reached = RefCell::new(Reached::default());
    let outcome = TestRunner::new(config())
        .run(&launches(), |case| try_case(case, &mut reached.borrow_mut()));
    assert_eq!(outcome, Ok(()), "default seed {SEED}");
    let reached = reached.into_inner();
    println!("{reached:?} of {cases}");
    assert!(reached.verdicts * 4 >= cases * 3);
    assert!(reached.advice >= cases);
    assert!(reached.fixes * 4 >= cases);
    assert!(reached.plans_with_changes * 4 >= cases);
}

fn try_case((from, arguments): Case, reached: &mut Reached) -> Result<(), TestCaseError> {
    let mut options = Options::new(Bytes::gib(48));
    options.from = Some(from.parse()?);
    options.models.push((None, "Qwen/Qwen2.5-7B".into()));
    let with = |changes: &[Change]| {
        let appended = changes.iter().map(|change| change.argument.clone());
        let all: Vec<String> = arguments.iter().cloned().chain(appended).collect();
        Launch::from_arguments(&all, &Default::default(), &[])
    };
    let Ok(found) = check(&with(&[]), &options) else { return Ok(()) };
    reached.verdicts += 1;
    // A recipe's own order of moves breaks no rule: only sizes can.
    let by_size = [Rule::GpuOverBudget, Rule::HostOverBudget, Rule::Indivisible];
    for finding in &found.report.findings {
        prop_assert!(by_size.contains(&finding.violation.rule), "{finding:?}");
    }

    let verdict_with =
        |changes: &[Change]| check(&with(changes), &options).map(|found| found.verdict).ok();
    if let Some(fix) = found.fix.as_ref().filter(|fix| fix.only_for.is_none()) {
        reached.fixes += 1;
        prop_assert!(verdict_with(&fix.changes).is_some_and(|verdict| verdict <= fix.verdict));
    }

    let planned = plan(&with(&[]), &options, Bytes::ZERO)?;
    if !planned.changes.is_empty() {
        reached.plans_with_changes += 1;
    }
    prop_assert_eq!(verdict_with(&planned.changes), Some(planned.assessment.verdict));
    prop_assert!(planned.assessment.verdict <= found.verdict);
    if found.verdict == Verdict::Ok {
        prop_assert!(planned.time.total() <= planned.time_before.total());
    }
    for item in &planned.largest {
        reached.advice += 1;
        let advised = [&planned.changes[..], item].concat();
        prop_assert_eq!(verdict_with(&advised), Some(Verdict::Ok), "{:?}", item);
    }
    if let Some((changes, _)) = &planned.quicker {
        prop_assert_eq!(verdict_with(changes), Some(Verdict::Ok));
    }
    Ok(())
}

/// Each launch is given a GPU between its two ends, with and without its version and its lengths.
#[test]
fn every_risk_names_a_fact_that_is_still_open() {
    let facts = RefCell::new(Vec::new());
    let cases = (launches(), any::<bool>(), 0..3_usize, 1..8_u64);
    let outcome = TestRunner::new(config()).run(&cases, |(case, has_version, lengths, eighths)| {
        let (from, arguments) = case;
        let name = from.split('@').next().unwrap_or_default();
        let mut options = Options::new(Bytes::gib(80));
        options.from = Some(if has_version { from } else { name }.parse()?);
        options.models.push((None, "Qwen/Qwen2.5-7B".into()));
        options.max_tokens = (lengths > 0).then_some(400);
        options.mean_tokens = (lengths > 1).then_some(300);
        let launch = Launch::from_arguments(&arguments, &Default::default(), &[]);
        let Ok(roomy) = check(&launch, &options) else { return Ok(()) };
        let [low, high] = [&roomy.report.low, &roomy.report.high].map(|usage| usage.gpu_peak());
        options.gpu_memory = low + Bytes((high - low).0 / 8 * eighths);

        for found in [roomy].into_iter().chain(check(&launch, &options)) {
            prop_assert_eq!(found.open_fact.is_some(), found.verdict == Verdict::AtRisk);
            let Some(open) = found.open_fact else { continue };
            prop_assert_eq!(open.term.is_some(), open.fact == Fact::Term);
            prop_assert!(open.fact != Fact::Version || found.versions.len() > 1);
            prop_assert!(open.fact != Fact::Lengths || lengths < 2, "{open:?}");
            facts.borrow_mut().push(open.fact);
        }
        Ok(())
    });
    assert_eq!(outcome, Ok(()), "default seed {SEED}");
    let facts = facts.into_inner();
    println!("{facts:?}");
    assert!(facts.len() * 6 >= config().cases as usize, "{facts:?}");
}
