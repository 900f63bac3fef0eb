//! Trinity-RFT: verl's workers on some GPUs, and vLLM explorers on the others.

mod keys;

use std::sync::LazyLock;

use crate::read::{Invocation, Settings};
use shardlock_core::limits::LAG_MAX;
use shardlock_core::{Bytes, Rule};
use shardlock_job::file::{EntropyName, Memory};
use shardlock_model::Dtype;

use super::verl::Worker;
use super::{Framework, Release, Style};
use crate::Refusal;
use crate::recipe::builder::{JobBuilder, Vllm};
use crate::recipe::keys::Keys;
use crate::recipe::steps::Steps;
use crate::recipe::table::Table;
use crate::recipe::tunables::{ChangeKind, Override, budgets, divisors};

const ENGINES: &str = "explorer.rollout_model.engine_num";
const STRATEGY: &str = "trainer.trainer_strategy";
const ULYSSES: &str = "trainer.ulysses_sequence_parallel_size";

pub(super) static TRINITY: Framework = Framework {
    names: &["trinity", "trinity-rft"],
    tools: &["trinity"],
    releases: &[Release::new("0.6", [0, 6, 0], &[[0, 11, 0]])],
    table: LazyLock::new(|| Table::new(&[keys::KEYS])),
    style: Style::File,
    recognises: |run| {
        run.program == "trinity run"
            || ["explorer.", "buffer.", "synchronizer."].iter().any(|key| run.mentions(key))
    },
    settings,
    recipe,
};

fn recipe(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    let keys = job.keys;
    let (has_critic, has_reference) = algorithm(keys)?;
    let longest = longest(keys)?;
    let trainers = share_gpus(job)?;
    let actor = worker(job, "actor", "model.model_path", trainers, longest)?;
    let critic = has_critic
        .then(|| worker(job, "critic", "model.critic_model_path", trainers, longest))
        .transpose()?;
    let reference = (has_reference && !actor.lora)
        .then(|| worker(job, "ref", "model.model_path", trainers, longest))
        .transpose()?;
    let start = explorers(job, longest, &actor)?;

    let models = critic.iter().chain(&reference).chain([&actor]);
    let is_direct = keys.word("synchronizer.sync_method")? == "nccl"
        && !actor.lora
        && !job.out.file.pools.is_empty();
    let sync = actor.pass(if is_direct { "sync M rollout" } else { "sync M rollout via=host" });
    let period = keys.count("synchronizer.sync_interval")?.min(LAG_MAX.into());
    job.table("rollout").max_lag = u8::try_from(period - 1).ok();
    let init = models
        .map(Worker::load)
        .fold(Steps::default(), Steps::and)
        .then("trim")
        .and(start)
        .and(sync.clone());
    let step = Steps::default()
        .then("generate rollout")
        .and((!keys.flag("algorithm.bypass_old_logprobs")?).then(|| actor.pass("forward M")))
        .and(reference.as_ref().map(|reference| reference.pass("forward M")))
        .and((has_reference && actor.lora).then(|| actor.pass("forward M adapter=off")))
        .and(critic.as_ref().map(|critic| critic.pass("forward M").and(critic.update())))
        .and(actor.update())
        .every(Some(period), sync);
    job.schedule(init, step);
    Ok(())
}

/// Whether the algorithm has a critic, and whether it has a reference.
fn algorithm(keys: &Keys<'_>) -> Result<(bool, bool), Refusal> {
    let key = "algorithm.algorithm_type";
    match keys.word(key)?.as_str() {
        "ppo" => Ok((true, true)),
        "grpo" | "grpo_verl" | "multi_step_grpo" | "gigpo" | "gspo" | "sapo" | "cispo" | "rloo"
        | "reinforceplusplus" | "opmd" | "topr" | "rec" | "mix" | "mix_chord" => Ok((false, true)),
        "dapo" | "asymre" | "raft" | "sppo" | "jsd" | "on_policy_distill" => Ok((false, false)),
        _ => Err(keys.unmodelled(key, "an algorithm without rollouts, or one of your own")),
    }
}

/// Whether the loss goes through the entropy, which it does even with a coefficient of 0.
fn has_entropy_loss(keys: &Keys<'_>) -> Result<bool, Refusal> {
    let without = ["asymre", "raft", "sppo", "jsd", "on_policy_distill"];
    Ok(match keys.word("algorithm.entropy_loss_fn")?.as_str() {
        "" => !without.contains(&keys.word("algorithm.algorithm_type")?.as_str()),
        function => function != "none",
    })
}

fn longest(keys: &Keys<'_>) -> Result<u64, Refusal> {
    let parts =
        keys.positive("model.max_prompt_tokens")?.zip(keys.positive("model.max_response_tokens")?);
    let longest =
        keys.positive("model.max_model_len")?.or(parts.map(|(prompt, response)| prompt + response));
    longest.map(u64::from).ok_or_else(|| keys.missing("model.max_model_len"))
}

/// The prefixes of the auxiliary models' settings.
fn auxiliaries<'a>(keys: &'a Keys<'_>) -> impl Iterator<Item = &'a str> {
    keys.settings
        .under("explorer.auxiliary_models")
        .filter_map(|(key, _)| key.strip_suffix(".model_path"))
}

/// Gives the explorers their GPUs, and returns how many are left for the trainer.
fn share_gpus(job: &mut JobBuilder<'_>) -> Result<u32, Refusal> {
    let keys = job.keys;
    let stated =
        keys.positive("cluster.node_num").and_then(|nodes| {
            match nodes.zip(keys.positive("cluster.gpu_per_node")?) {
                Some(stated) => Ok(stated),
                None => Err(keys
                    .bad("cluster.gpu_per_node", "the cluster is found at run time; give --gpus")),
            }
        });
    let gpus = job.cluster(stated)?;
    match keys.word("mode")?.as_str() {
        "both" | "colocate" if gpus == 1 => return Ok(1),
        "both" => {}
        "colocate" => {
            return Err(keys.bad("mode", format!("this mode takes one GPU, and there are {gpus}")));
        }
        _ => return Err(keys.unmodelled("mode", "a trainer or an explorer alone")),
    }
    let size = |prefix: &str| -> Result<(u32, u32), Refusal> {
        let count = |name| keys.count(&format!("{prefix}.{name}"));
        Ok((
            count("engine_num")?,
            count("tensor_parallel_size")?.saturating_mul(count("data_parallel_size")?),
        ))
    };
    let mut free = gpus;
    for (prefix, number) in auxiliaries(keys).zip(1..) {
        let (engines, each) = size(prefix)?;
        job.pool(&format!("auxiliary{number}"), engines.saturating_mul(each));
        free = free.saturating_sub(engines.saturating_mul(each));
    }
    let ((engines, each), per_node) =
        (size("explorer.rollout_model")?, job.out.file.cluster.gpus_per_node.unwrap_or(1));
    let left =
        |engines: u32| free.checked_sub(engines.saturating_mul(each)).filter(|left| *left > 0);
    let is_whole = |left: u32| left <= per_node || left.is_multiple_of(per_node);
    let workable: Vec<u32> = (1..=engines.min(1024))
        .rev()
        .filter(|engines| left(*engines).is_some_and(is_whole))
        .collect();
    let trainers = left(engines).ok_or_else(|| {
        keys.bad(ENGINES, format!("the explorers leave none of the {gpus} GPUs for the trainer"))
    })?;
    if !is_whole(trainers) {
        let message =
            format!("the {trainers} GPUs left for the trainer are not whole nodes of {per_node}");
        let fix =
            workable.first().copied().unwrap_or(engines + (trainers % per_node).div_ceil(each));
        job.fault(Rule::Indivisible, true, message, Override::new(ENGINES, fix));
    }
    job.offer(ChangeKind::Layout, ENGINES, workable);
    job.blame("step, onload, shard", ENGINES);
    job.pool("rollout", engines * each);
    Ok(trainers)
}

fn worker(
    job: &mut JobBuilder<'_>,
    name: &'static str,
    path: &str,
    gpus: u32,
    longest: u64,
) -> Result<Worker, Refusal> {
    let (keys, budget_key) = (job.keys, "trainer.max_token_len_per_gpu");
    let model = job.model(name, path)?;
    let mut worker = Worker::frozen(job, name, model, STRATEGY, gpus)?;
    if name != "ref" {
        let has_adapter =
            name == "actor" && keys.settings.under("model.lora_configs").next().is_some();
        let rank = has_adapter.then(|| keys.count("model.lora_configs.0.lora_rank")).transpose()?;
        worker = worker.training(job, "trainer", rank)?;
    }
    let ranks = keys.count(ULYSSES)?;
    if ranks > 1 {
        let sizes = divisors(gpus.into()).into_iter().filter(|size| *size <= 8);
        job.offer(ChangeKind::Layout, ULYSSES, sizes.rev());
    }
    let (batch_key, samples) = match keys.positive("buffer.train_batch_size")? {
        Some(_) => ("buffer.train_batch_size", 1),
        None => ("buffer.batch_size", keys.count("algorithm.repeat_times")?.into()),
    };
    let groups = u64::from((gpus / ranks).max(1));
    let rows = (u64::from(keys.count(batch_key)?) * samples).div_ceil(groups);
    if name == "actor" {
        job.divide(batch_key, samples, groups, |all| {
            format!("a batch of {all} sequences does not divide among {groups} data-parallel ranks")
        })?;
    }
    let lengths = job.lengths(longest);
    job.blame(&format!("divide {name}"), ULYSSES);
    let tokens = if keys.flag("trainer.use_dynamic_bsz")? {
        let least = lengths.longest.div_ceil(ranks.into());
        job.offer(ChangeKind::Batch, budget_key, budgets(least));
        let budget = keys
            .positive(budget_key)?
            .map_or(2 * longest, |each| u64::from(each) * u64::from(ranks));
        if name == "actor" && budget < lengths.longest {
            let message = format!(
                "a micro-batch of {budget} tokens cannot hold one sequence of {}",
                lengths.longest
            );
            job.fault(Rule::ModeConflict, false, message, Override::new(budget_key, least));
        }
        lengths.balanced(rows, budget)
    } else {
        lengths.packed(1)
    };
    job.blame(&format!("forward {name}, backward {name}"), budget_key);
    job.blame(&format!("load {name}"), path);
    let tokens = job.tokens(tokens);
    let table = job.table(name);
    (table.dtype, table.tokens, table.sequence_parallel) = (Some(Dtype::F32), tokens, Some(ranks));

    if worker.trained {
        table.micro_batches = Some(rows.min(2) as u32);
        (table.forward_entropy, table.compiled_entropy) = (Some(EntropyName::Whole), Some(true));
        let in_loss = name == "actor" && has_entropy_loss(keys)?;
        table.backward_entropy = in_loss.then_some(EntropyName::Whole);
    }
    Ok(worker)
}

/// Adds the engines, and returns how they start.
fn explorers(job: &mut JobBuilder<'_>, longest: u64, actor: &Worker) -> Result<Steps, Refusal> {
    /// What Trinity-RFT allows an engine that shares the trainer's card.
    const COLOCATED_FRACTION: f64 = 0.25;
    let keys = job.keys;
    let vllm = |job: &mut JobBuilder<'_>, name: &str, prefix: &str| -> Result<Vllm, Refusal> {
        let key = |name| format!("{prefix}.{name}");
        job.blame(
            &format!("start {name}, generate {name}, sync actor {name}"),
            &key("gpu_memory_utilization"),
        );
        Ok(Vllm {
            tensor_parallel: job.tensor_parallel(name, &key("tensor_parallel_size"))?,
            fraction: job.fraction(&key("gpu_memory_utilization"))?,
            dtype: keys.dtype(&key("dtype"))?,
            eager: keys.flag(&key("enforce_eager"))?,
            max_length: keys.positive(&key("max_model_len"))?.map_or(longest, u64::from),
            ..Vllm::usual()
        })
    };
    let mut rollout = vllm(job, "rollout", "explorer.rollout_model")?;
    if job.out.file.pools.is_empty() {
        rollout.fraction = rollout.fraction.min(COLOCATED_FRACTION);
        (rollout.own_process, rollout.beside) = (true, actor.resident().into_iter().collect());
    }
    job.engine("rollout", None, rollout);
    let bucket = Bytes::mib(keys.count("explorer.rollout_model.weight_sync_buffer_size")?.into());
    job.table("actor").sync_bucket = Some(Memory(bucket));
    let mut start = Steps::default().then("start rollout");
    for (prefix, number) in auxiliaries(keys).zip(1..) {
        let (name, model) =
            (format!("auxiliary{number}"), job.model("teacher", &format!("{prefix}.model_path"))?);
        let engine = vllm(job, &name, prefix)?;
        job.engine(&name, Some(&model), engine);
        start = start.then(&format!("start {name}"));
    }
    Ok(start)
}

fn settings(run: &Invocation) -> Result<Settings, Refusal> {
    Ok(run.flags()?)
}
