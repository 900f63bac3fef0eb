//! Our plans against verl's order of moves, over budgets from the least that fits to ample:
//! `cargo bench -p shardlock --bench moves`.
//!
//! verl's order is what `--emit-job` gives for 0.6 with every offload flag on. It streams its
//! reference for each micro-batch. Here that counts as one crossing, for which nothing waits.

mod replay;

use std::error::Error;
use std::process::Command;
use std::time::Instant;

use shardlock_check::{Plan, Verdict, check, plan};
use shardlock_core::Bytes;
use shardlock_job::file::{Document, Memory, Rate};
use shardlock_job::{End, Job};
use shardlock_tests::double::{Double, Driver};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BUDGETS: u64 = 12;
const CHUNK: Bytes = Bytes::mib(64);
/// The double's own rate.
const LINK: Rate = Rate(Bytes(50_000_000_000));
const BATCH_TOKENS: f64 = 256.0 * 1024.0;
const OPERATIONS_PER_SECOND: f64 = 150e12;

const SETTINGS: &str = "data.train_batch_size=256 data.max_prompt_length=512
    data.max_response_length=512 trainer.val_before_train=false A.model.use_remove_padding=true
    A.actor.strategy=fsdp2 A.actor.use_kl_loss=true A.actor.ppo_mini_batch_size=256
    A.actor.ppo_micro_batch_size_per_gpu=4 A.actor.fsdp_config.param_offload=true
    A.actor.fsdp_config.optimizer_offload=true A.rollout.name=vllm
    A.rollout.tensor_model_parallel_size=4 A.rollout.log_prob_micro_batch_size_per_gpu=4
    A.ref.log_prob_micro_batch_size_per_gpu=4";
const PPO: &str = "algorithm.adv_estimator=gae critic.strategy=fsdp2
    critic.ppo_micro_batch_size_per_gpu=4 critic.model.fsdp_config.param_offload=true
    critic.model.fsdp_config.optimizer_offload=true critic.model.path=MODEL";
const GRPO: &str = "algorithm.adv_estimator=grpo";

fn verls_job(algorithm: &str, model: &str, nodes: u32) -> Result<Job> {
    let settings = format!("{SETTINGS} {algorithm} A.model.path=MODEL trainer.nnodes={nodes}")
        .replace("A.", "actor_rollout_ref.")
        .replace("MODEL", model);
    let output = Command::new(env!("CARGO_BIN_EXE_shardlock"))
        .args("check --emit-job --gpu h100 --from verl@0.6 trainer.n_gpus_per_node=8".split(' '))
        .args(settings.split_whitespace())
        .output()?;
    let job = Job::read(&Document::new("verl.toml".as_ref(), &String::from_utf8(output.stdout)?))?;
    let parameters = job.models.first().ok_or("no models")?.architecture.parameters() as f64;
    let forward = 2.0 * parameters * BATCH_TOKENS / OPERATIONS_PER_SECOND / f64::from(8 * nodes);
    Ok(job.with(|file| {
        (file.cluster.upload_rate, file.cluster.download_rate) = (Some(LINK), Some(LINK));
        file.seconds.insert("sync actor rollout".into(), 1.0);
        file.seconds.insert("generate rollout".into(), 30.0);
        for (name, table) in file.models.iter_mut().filter(|(name, _)| *name != "rollout") {
            table.forward_micro_batches = Some(1);
            file.seconds.insert(format!("forward {name}"), forward);
            file.seconds
                .extend((name != "ref").then(|| (format!("backward {name}"), 4.0 * forward)));
        }
    })?)
}

/// The same work with nothing streamed, and with chunks.
fn planned(verls: &Job, budget: Bytes) -> Result<Option<(Job, Plan)>> {
    let job = verls.with(|file| {
        file.cluster.gpu_memory = Memory(budget);
        file.cluster.offload_chunk = Some(Memory(CHUNK));
        file.models.values_mut().for_each(|table| table.streamed = None);
    })?;
    let plan = plan(&job)?;
    Ok((plan.report.verdict == Verdict::Ok).then_some((job, plan)))
}

/// The fewest GiB with which the plan is as `is_enough` wants it.
fn least_budget(verls: &Job, is_enough: impl Fn(&Plan) -> bool) -> Result<u64> {
    let (mut too_few, mut enough) = (1, 1024);
    while enough - too_few > 1 {
        let middle = (too_few + enough) / 2;
        match planned(verls, Bytes::gib(middle))? {
            Some((_, plan)) if is_enough(&plan) => enough = middle,
            _ => too_few = middle,
        }
    }
    Ok(enough)
}

/// Our mean bytes and our mean wait, each over verl's.
fn sweep(driver: &Driver, label: &str, verls: &Job) -> Result<[f64; 2]> {
    let schedule = verls.schedule.as_ref().ok_or("verl's job has no schedule")?;
    let their_bytes = check(verls, schedule)?.traffic_per_step().total();
    let their_wait = replay::waited(driver, verls, schedule)?;
    let least = least_budget(verls, |_| true)?;
    let ample = least_budget(verls, |plan| plan.report.traffic_per_step().total() == Bytes::ZERO)?;
    println!("{label}: verl moves {their_bytes} and waits {their_wait:.2} s");
    let mut means = [0.0; 2];
    for point in 0..BUDGETS {
        let budget = Bytes::gib(least) + Bytes(Bytes::gib(ample - least).0 / (BUDGETS - 1) * point);
        let start = Instant::now();
        let (job, plan) = planned(verls, budget)?.ok_or("a larger budget does not fit")?;
        let planning = start.elapsed();
        let bytes = plan.report.traffic_per_step().total();
        let foreseen = shardlock_check::waited_seconds(&job, &plan.schedule)?;
        let wait = replay::waited(driver, &job, &plan.schedule)?;
        let capacity = job.spec(End::Low).pools.first().and_then(|pool| pool.capacity);
        println!(
            "  {:>10}: moves {:>10}, waits {wait:.2} s, foresaw {foreseen:.2} s; plan and check {planning:.1?}",
            capacity.unwrap_or_default().to_string(),
            bytes.to_string(),
        );
        means[0] += bytes.0 as f64 / their_bytes.0 as f64 / BUDGETS as f64;
        means[1] += wait / their_wait / BUDGETS as f64;
    }
    println!("  mean: {:.3} of the bytes, {:.3} of the wait", means[0], means[1]);
    Ok(means)
}

fn main() -> Result<()> {
    if std::env::var_os("SHARDLOCK_DOUBLE_DIR").is_none() {
        let double = Double::cards(1).memory(Bytes::gib(1024)).env("SHARDLOCK_DOUBLE_HOLLOW", 1);
        let status = double.command(std::env::current_exe()?).status()?;
        return if status.success() { Ok(()) } else { Err("the benchmark failed".into()) };
    }
    let driver = Driver::open();
    let mut means = [0.0; 2];
    for (size, nodes) in [("7B", 1), ("32B", 4)] {
        for (name, algorithm) in [("PPO", PPO), ("GRPO", GRPO)] {
            let job = verls_job(algorithm, &format!("Qwen/Qwen2.5-{size}"), nodes)?;
            let found = sweep(&driver, &format!("{name}, {size} on {} GPUs", 8 * nodes), &job)?;
            means = [0, 1].map(|index| means[index] + found[index] / 4.0);
        }
    }
    println!("all: {:.3} of the bytes (target 0.25), {:.3} of the wait (0.2)", means[0], means[1]);
    Ok(())
}
