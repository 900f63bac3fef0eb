//! Trinity-RFT's engines: the rollout and the auxiliary models, each on GPUs of its own.

use shardlock_core::{ModelId, Role, Rule};

use super::{ENGINE_START, ENGINES, Trinity};
use crate::Refusal;
use crate::backends::engines::EngineArguments;
use crate::backends::verl_worker::Worker;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::steps::{Steps, start};
use crate::recipe::tunables::{ChangeKind, Override};

const ROLLOUT: &str = "explorer.rollout_model";
/// What Trinity-RFT allows an engine that shares the trainer's GPU.
const COLOCATED_FRACTION: f64 = 0.25;
/// The most engines that a fix tries.
const ENGINES_TRIED_MAX: u32 = 1024;

/// The copies of one engine.
struct Replicas {
    count: u32,
    gpus_each: u32,
}

impl Replicas {
    fn read(keys: &Keys<'_>, prefix: &str) -> Result<Self, Refusal> {
        let read = |name| keys.count(&format!("{prefix}.{name}"));
        let count = read("engine_num")?;
        let gpus_each = read("tensor_parallel_size")?.saturating_mul(read("data_parallel_size")?);
        Ok(Self { count, gpus_each })
    }

    fn gpus(&self) -> u32 {
        self.count.saturating_mul(self.gpus_each)
    }
}

/// How the cluster's GPUs are shared out.
pub(super) struct GpuSplit {
    pub trainer: u32,
    /// `None` where the job has one GPU, which the engines share with the trainer.
    rollout: Option<u32>,
}

impl GpuSplit {
    /// Works out the split, and adds its faults and the other splits to the job.
    pub(super) fn add(job: &mut JobBuilder<'_>) -> Result<Self, Refusal> {
        let keys = job.keys;
        if is_colocated(keys, job.gpus())? {
            return Ok(Self { trainer: 1, rollout: None });
        }
        let mut free = job.gpus();
        for prefix in auxiliary_prefixes(keys) {
            free = free.saturating_sub(Replicas::read(keys, prefix)?.gpus());
        }
        let replicas = Replicas::read(keys, ROLLOUT)?;
        let trainer = check_trainer_gpus(job, free, &replicas)?;
        Ok(Self { trainer, rollout: Some(replicas.gpus()) })
    }

    pub(super) fn is_colocated(&self) -> bool {
        self.rollout.is_none()
    }
}

/// Adds the engines. Returns the one that generates, and how they all start.
pub(super) fn add_engines(
    job: &mut JobBuilder<'_>,
    release: &Trinity,
    split: &GpuSplit,
    actor: &Worker,
    longest: u64,
) -> Result<(ModelId, Steps), Refusal> {
    let keys = job.keys;
    let mut steps = Steps::default();
    let mut add = |job: &mut JobBuilder<'_>, name: &str, prefix: &str| {
        let id = job.add_model(name)?;
        let fraction_key = format!("{prefix}.gpu_memory_utilization");
        job.offer_engine_sizes(id, &format!("{prefix}.tensor_parallel_size"), &fraction_key);
        steps.add_because(release.cite(ENGINE_START), start(id), fraction_key.as_str());
        Ok::<_, Refusal>(id)
    };
    let rollout = add(job, "rollout", ROLLOUT)?;
    let mut arguments = read_engine(keys, ROLLOUT, longest)?;
    if let Some(gpus) = split.rollout {
        job.add_pool(rollout, gpus);
    } else {
        arguments.memory_fraction = arguments.memory_fraction.min(COLOCATED_FRACTION);
        arguments.own_process = true;
        arguments.neighbours.extend(actor.is_resident().then_some(actor.id));
    }
    job.set_rollout_engine(rollout, &arguments);

    for (prefix, number) in auxiliary_prefixes(keys).zip(1..) {
        let model = job.find_model("teacher", &format!("{prefix}.model_path"))?;
        let id = add(job, &format!("auxiliary{number}"), prefix)?;
        if !split.is_colocated() {
            job.add_pool(id, Replicas::read(keys, prefix)?.gpus());
        }
        job.set_server(id, Role::Teacher, &model, &read_engine(keys, prefix, longest)?);
    }
    Ok((rollout, steps))
}

fn is_colocated(keys: &Keys<'_>, gpus: u32) -> Result<bool, Refusal> {
    match keys.word("mode")?.as_str() {
        "both" | "colocate" if gpus == 1 => Ok(true),
        "both" => Ok(false),
        "colocate" => {
            Err(keys.bad("mode", format!("this mode takes one GPU, and there are {gpus}")))
        }
        _ => Err(keys.unmodelled("mode", "a trainer or an explorer alone")),
    }
}

fn auxiliary_prefixes<'a>(keys: &Keys<'a>) -> impl Iterator<Item = &'a str> + use<'a> {
    let settings = keys.settings.under("explorer.auxiliary_models");
    settings.filter_map(|(key, _)| key.strip_suffix(".model_path"))
}

/// How many of the `free` GPUs the rollout's `replicas` leave for the trainer, which takes part of
/// one node or whole nodes. Offers the smaller numbers of engines that would do.
fn check_trainer_gpus(
    job: &mut JobBuilder<'_>,
    free: u32,
    replicas: &Replicas,
) -> Result<u32, Refusal> {
    let per_node = job.gpus_per_node();
    let left_by = |engines: u32| free.saturating_sub(engines.saturating_mul(replicas.gpus_each));
    let is_usable = |gpus: u32| gpus > 0 && (gpus <= per_node || gpus.is_multiple_of(per_node));
    let trainer_gpus = left_by(replicas.count);
    if trainer_gpus == 0 {
        let reason = format!("the explorers leave none of the {} GPUs for the trainer", job.gpus());
        return Err(job.keys.bad(ENGINES, reason));
    }
    let counts = (1..=replicas.count.min(ENGINES_TRIED_MAX)).rev();
    let workable: Vec<u32> = counts.filter(|engines| is_usable(left_by(*engines))).collect();
    if !is_usable(trainer_gpus) {
        let message = format!(
            "the {trainer_gpus} GPUs left for the trainer are not whole nodes of {per_node}"
        );
        let more = replicas.count + (trainer_gpus % per_node).div_ceil(replicas.gpus_each);
        let fix = Override::new(ENGINES, workable.first().copied().unwrap_or(more));
        job.add_fault(Rule::Indivisible, message, fix);
    }
    job.offer(ChangeKind::Layout, ENGINES, workable);
    Ok(trainer_gpus)
}

fn read_engine(keys: &Keys<'_>, prefix: &str, longest: u64) -> Result<EngineArguments, Refusal> {
    let key = |name| format!("{prefix}.{name}");
    let mut arguments = EngineArguments::new(
        keys.count(&key("tensor_parallel_size"))?,
        keys.fraction(&key("gpu_memory_utilization"))?,
        keys.positive(&key("max_model_len"))?.map_or(longest, u64::from),
    );
    arguments.dtype = keys.dtype(&key("dtype"))?;
    arguments.eager = keys.flag(&key("enforce_eager"))?;
    let expert_key = key("enable_expert_parallel");
    arguments.expert_parallel = keys.flag(&expert_key)?;
    if arguments.expert_parallel && keys.count(&key("data_parallel_size"))? > 1 {
        let what = "experts spread over more than an engine's tensor-parallel ranks";
        return Err(keys.unmodelled(&expert_key, what));
    }
    Ok(arguments)
}
