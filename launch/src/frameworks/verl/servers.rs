//! verl's reward and teacher servers, and the engine settings that they share with the rollout.

use shardlock_core::{ModelId, Role, Transition};

use super::batches::StepBatch;
use super::code::{
    REWARD_SERVER_FIRST_SLEEP, REWARD_SERVER_SCORE, REWARD_SERVER_START, TEACHER_START,
};
use super::models::Models;
use super::releases::Verl;
use crate::Refusal;
use crate::backends::engines::vllm::vllm;
use crate::backends::engines::{EngineArguments, EngineVersion, sglang};
use crate::recipe::builder::JobBuilder;
use crate::recipe::steps::{Steps, start};
use crate::recipe::tunables::Override;

/// The versions for a server whose engine is not the rollout's.
const OTHER_ENGINES: [EngineVersion; 2] = [vllm([0, 11, 0]), sglang::sglang([0, 5, 8])];

/// What the reward and teacher servers do.
#[derive(Default)]
pub(super) struct ServerSteps {
    pub start: Steps,
    /// In each step, after generation.
    pub score: Steps,
}

/// The engine whose settings are under `prefix`, as a process of its own.
pub(super) fn read_engine(
    job: &mut JobBuilder<'_>,
    prefix: &str,
    default_length: u64,
) -> Result<EngineArguments, Refusal> {
    let keys = job.keys;
    let key = |name| format!("{prefix}.{name}");
    let tensor_parallel = keys.count(&key("tensor_model_parallel_size"))?;
    let data_parallel = keys.count(&key("data_parallel_size"))?;
    let ranks = tensor_parallel.saturating_mul(data_parallel);
    let expert_key = key("expert_parallel_size");
    let expert_ranks = keys.count(&expert_key)?;
    if expert_ranks > 1 && expert_ranks != ranks {
        let message = format!(
            "verl spreads an engine's experts over all of its {ranks} tensor- and data-parallel \
             ranks, or not at all"
        );
        job.add_conflict(message, Override::new(&expert_key, ranks));
    }
    let memory_fraction = keys.fraction(&key("gpu_memory_utilization"))?;
    let max_length = keys.positive(&key("max_model_len"))?.map_or(default_length, u64::from);
    let mut arguments = EngineArguments {
        dtype: keys.dtype(&key("dtype"))?,
        eager: keys.flag(&key("enforce_eager"))?,
        own_process: true,
        expert_parallel: expert_ranks > 1,
        batched_tokens: Some(keys.count(&key("max_num_batched_tokens"))?),
        batched_sequences: Some(keys.count(&key("max_num_seqs"))?),
        ..EngineArguments::new(tensor_parallel, memory_fraction, max_length)
    };
    if sglang::is_chosen(job) {
        arguments.tensor_parallel = ranks;
        arguments.sglang.data_parallel = data_parallel;
        arguments.sglang.data_parallel_key = Some(key("data_parallel_size"));
        arguments.sglang.expert_groups = Some(expert_ranks);
        arguments.batched_tokens = None;
    } else {
        // vLLM divides the experts among its data-parallel ranks too.
        arguments.expert_ranks = (data_parallel > 1).then_some(ranks);
    }
    Ok(arguments)
}

/// Gives `model` this many GPUs of its own, beside those that the cluster has.
pub(super) fn set_apart(job: &mut JobBuilder<'_>, model: ModelId, gpus: u32) {
    job.out.file.cluster.gpus = job.gpus().saturating_add(gpus);
    job.add_pool(model, gpus);
}

/// Runs `add` with the engine that a server names under `prefix`, which need not be the rollout's.
fn with_engine_of(
    job: &mut JobBuilder<'_>,
    prefix: &str,
    add: impl FnOnce(&mut JobBuilder<'_>) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let key = format!("{prefix}.name");
    let (name, rollout) = (job.keys.word(&key)?, job.engine);
    if !name.is_empty() && !rollout.engine.is_called(&name) {
        let other = OTHER_ENGINES.into_iter().find(|other| other.engine.is_called(&name));
        let unknown = || job.keys.unmodelled(&key, "an engine other than vLLM or SGLang");
        job.engine = other.ok_or_else(unknown)?;
        job.assume(format!("`{key}` is taken to be {}", job.engine));
    }
    let added = add(job);
    job.engine = rollout;
    added
}

/// Reads a reward or teacher server, as [`read_engine`] does, with what it passes to SGLang.
fn read_server(
    job: &mut JobBuilder<'_>,
    prefix: &str,
    default_length: u64,
    sleeps: bool,
) -> Result<EngineArguments, Refusal> {
    let mut arguments = read_engine(job, prefix, default_length)?;
    if sglang::is_chosen(job) {
        arguments.sglang.host_backup = sleeps;
        sglang::read_arguments(job, &format!("{prefix}.engine_kwargs.sglang."), &mut arguments)?;
    }
    Ok(arguments)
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
    let is_apart = keys.flag(&format!("{prefix}.enable_resource_pool"))?;
    for key in ["free_cache_engine", "enable_sleep_mode"].map(|it| format!("{engine_prefix}.{it}"))
    {
        if !is_apart && !keys.flag(&key)? {
            return Err(keys.unmodelled(&key, "a server that never sleeps, on the trainer's GPUs"));
        }
    }
    with_engine_of(job, &engine_prefix, |job| {
        let mut arguments = read_server(job, &engine_prefix, model.positions(), !is_apart)?;
        let server = Server::add(job, "reward", &engine_prefix)?;
        let fraction_key = server.fraction_key.as_str();
        steps.start.add_because(release.cite(REWARD_SERVER_START), start(server.id), fraction_key);
        if is_apart {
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
    })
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
        with_engine_of(job, &engine_prefix, |job| {
            let arguments = read_server(job, &engine_prefix, batch.width, false)?;
            let server = Server::add(job, &format!("teacher{number}"), &engine_prefix)?;
            server.add_own_gpus(job, &arguments);
            job.set_server(server.id, Role::Teacher, &model, &arguments);
            let fraction_key = server.fraction_key.as_str();
            steps.add_because(release.cite(TEACHER_START), start(server.id), fraction_key);
            Ok(())
        })?;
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
        set_apart(job, self.id, arguments.expert_ranks.unwrap_or(arguments.tensor_parallel));
    }
}
