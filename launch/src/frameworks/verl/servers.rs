//! verl's reward and teacher servers, and the engine settings that they share with the rollout.

use shardlock_core::{ModelId, Role, Transition};

use super::batches::StepBatch;
use super::code::{
    REWARD_SERVER_FIRST_SLEEP, REWARD_SERVER_SCORE, REWARD_SERVER_START, TEACHER_START,
};
use super::releases::Verl;
use super::workers::Models;
use crate::Refusal;
use crate::backends::engines::EngineArguments;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::steps::{Steps, start};

/// What the reward and teacher servers do.
#[derive(Default)]
pub(super) struct ServerSteps {
    pub start: Steps,
    /// In each step, after generation.
    pub score: Steps,
}

/// The engine whose settings are under `prefix`, as a process of its own.
pub(super) fn read_engine(
    keys: &Keys<'_>,
    prefix: &str,
    default_length: u64,
) -> Result<EngineArguments, Refusal> {
    let key = |name| format!("{prefix}.{name}");
    let tensor_parallel = keys.count(&key("tensor_model_parallel_size"))?;
    let expert_key = key("expert_parallel_size");
    let expert_ranks = keys.count(&expert_key)?;
    if ![1, tensor_parallel].contains(&expert_ranks) {
        let what = "experts spread over more than an engine's tensor-parallel ranks";
        return Err(keys.unmodelled(&expert_key, what));
    }
    let memory_fraction = keys.fraction(&key("gpu_memory_utilization"))?;
    let max_length = keys.positive(&key("max_model_len"))?.map_or(default_length, u64::from);
    Ok(EngineArguments {
        dtype: keys.dtype(&key("dtype"))?,
        eager: keys.flag(&key("enforce_eager"))?,
        own_process: true,
        expert_parallel: expert_ranks > 1,
        batched_tokens: Some(keys.count(&key("max_num_batched_tokens"))?),
        batched_sequences: Some(keys.count(&key("max_num_seqs"))?),
        ..EngineArguments::new(tensor_parallel, memory_fraction, max_length)
    })
}

pub(super) fn add_reward_and_teachers(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    models: &Models,
    batch: &StepBatch,
) -> Result<ServerSteps, Refusal> {
    let mut steps = ServerSteps::default();
    if release.serves_reward(job.keys)? {
        add_reward(job, release, models, &mut steps)?;
    }
    if job.keys.flag("distillation.enabled")? {
        add_teachers(job, release, batch, &mut steps.start)?;
    }
    Ok(steps)
}

fn add_reward(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    models: &Models,
    steps: &mut ServerSteps,
) -> Result<(), Refusal> {
    let keys = job.keys;
    // The older keys still work, and win.
    let (prefix, path_key) = if keys.is_set("reward_model.enable") {
        ("reward_model", "reward_model.model.path")
    } else {
        ("reward.reward_model", "reward.reward_model.model_path")
    };
    if !keys.flag(&format!("{prefix}.enable"))? {
        return Ok(());
    }
    let model = job.find_model("reward", path_key)?;
    let engine_prefix = format!("{prefix}.rollout");
    let mut arguments = read_engine(keys, &engine_prefix, model.positions())?;
    let server = Server::add(job, "reward", &engine_prefix)?;
    let fraction_key = server.fraction_key.as_str();
    steps.start.add_because(release.cite(REWARD_SERVER_START), start(server.id), fraction_key);
    if keys.flag(&format!("{prefix}.enable_resource_pool"))? {
        server.add_own_gpus(job, &arguments);
    } else {
        arguments.neighbours = models.resident();
        let sleep = Transition::Sleep { engine: server.id, deep: false };
        let size_key = server.tensor_parallel_key.as_str();
        steps.start.add_because(release.cite(REWARD_SERVER_FIRST_SLEEP), sleep, size_key);
        let source = release.cite(REWARD_SERVER_SCORE);
        steps.score.add_because(source, Transition::wake(server.id), fraction_key);
        steps.score.add_because(source, Transition::forward(server.id), fraction_key);
        steps.score.add_because(source, sleep, size_key);
    }
    job.set_server(server.id, Role::Reward, &model, &arguments);
    Ok(())
}

fn add_teachers(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    batch: &StepBatch,
    steps: &mut Steps,
) -> Result<(), Refusal> {
    let keys = job.keys;
    let settings = keys.settings.under("distillation.teacher_models");
    let prefixes = settings
        .filter(|(key, _)| keys.is_set(key))
        .filter_map(|(key, _)| key.strip_suffix(".model_path"));
    for (prefix, number) in prefixes.zip(1..) {
        let model = job.find_model("teacher", &format!("{prefix}.model_path"))?;
        let engine_prefix = format!("{prefix}.inference");
        let arguments = read_engine(keys, &engine_prefix, batch.width)?;
        let server = Server::add(job, &format!("teacher{number}"), &engine_prefix)?;
        server.add_own_gpus(job, &arguments);
        job.set_server(server.id, Role::Teacher, &model, &arguments);
        let fraction_key = server.fraction_key.as_str();
        steps.add_because(release.cite(TEACHER_START), start(server.id), fraction_key);
    }
    Ok(())
}

/// A server in the job, and the keys that size it.
struct Server {
    id: ModelId,
    tensor_parallel_key: String,
    fraction_key: String,
}

impl Server {
    fn add(job: &mut JobBuilder<'_>, name: &str, prefix: &str) -> Result<Self, Refusal> {
        let id = job.add_model(name)?;
        let tensor_parallel_key = format!("{prefix}.tensor_model_parallel_size");
        let fraction_key = format!("{prefix}.gpu_memory_utilization");
        job.offer_engine_sizes(id, &tensor_parallel_key, &fraction_key);
        Ok(Self { id, tensor_parallel_key, fraction_key })
    }

    /// Adds GPUs to the cluster for one replica, which stands for all.
    fn add_own_gpus(&self, job: &mut JobBuilder<'_>, arguments: &EngineArguments) {
        job.out.file.cluster.gpus = job.gpus().saturating_add(arguments.tensor_parallel);
        job.add_pool(self.id, arguments.tensor_parallel);
    }
}
