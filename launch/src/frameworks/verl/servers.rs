//! verl's vLLM engines: the rollout, a reward server and teachers.

use shardlock_core::{Bytes, Rule};
use shardlock_job::file::Memory;
use shardlock_model::Dtype;

use super::batches::StepBatch;
use super::workers::serves_reward;
use super::{V0_6, V0_7, V0_7_1, V0_9, Worker};
use crate::Refusal;
use crate::recipe::builder::{FoundModel, JobBuilder, Vllm, between, layers_bytes};
use crate::recipe::steps::Steps;
use crate::recipe::tunables::{ChangeKind, Override};

const ROLLOUT: &str = "actor_rollout_ref.rollout";
const LAYERED: &str = "actor_rollout_ref.rollout.layered_summon";
const LOAD_FORMAT: &str = "actor_rollout_ref.rollout.load_format";

/// How the actor's weights reach the rollout engine.
pub(super) struct Handover {
    pub sleeps: bool,
    pub sleeps_deeply: bool,
    /// The engine keeps its base weights.
    pub only_adapter: bool,
    /// FSDP1 gathers the whole model to read or merge an adapter.
    pub summons_all: bool,
    /// The export is a copy on the host, so an offloaded actor is gone before the engine wakes.
    pub exports_to_host: bool,
    /// The engine's weights are woken before the export, not after it.
    pub wakes_first: bool,
    /// An offloaded actor stays on the host, and passes through the card a tensor at a time.
    pub streams_tensors: bool,
}

impl Handover {
    pub(super) fn read(
        job: &mut JobBuilder<'_>,
        actor: &Worker,
        batch: &StepBatch,
        resident: &[&'static str],
    ) -> Result<Self, Refusal> {
        let (keys, release) = (job.keys, job.keys.release);
        rollout(job, &actor.model, batch, resident)?;
        let sleeps = job.switch(&format!("{ROLLOUT}.free_cache_engine"))?;
        let merged = actor.lora && keys.flag("actor_rollout_ref.model.lora.merge")?;
        let (adapter, layered) = (actor.lora && !merged, keys.flag(LAYERED)?);
        let is_npu = keys.word("trainer.device")? == "npu";
        if is_npu {
            job.out.warnings.push("on an NPU the moves and tensors are the same, but the process floors used here are NVIDIA's".into());
        }
        let sleeps_deeply = match release {
            _ if is_npu => false,
            V0_6 | V0_7 => !layered,
            _ => release > V0_7 && !adapter,
        };
        let exports_to_host = actor.lora && batch.legacy && release >= V0_6;
        // These workers take a sleep to have dropped the base, even where it has not.
        let resends_base = sleeps && (sleeps_deeply || exports_to_host && !layered && !is_npu);
        let gathers = actor.lora && !actor.fsdp2 && actor.shards > 1;
        if adapter {
            layered_summon(job, layered, gathers)?;
            if !layered {
                base_on_host(job, actor, resends_base)?;
            }
        }
        job.blame("gather", if merged { "actor_rollout_ref.actor.strategy" } else { LAYERED });
        if merged && gathers {
            job.offer(ChangeKind::Layout, "actor_rollout_ref.actor.strategy", ["fsdp2"]);
        }
        sync_memory(job, actor, gathers && adapter && layered)?;
        Ok(Self {
            sleeps,
            sleeps_deeply,
            only_adapter: adapter && !resends_base,
            summons_all: gathers && !(adapter && layered),
            exports_to_host,
            wakes_first: !batch.legacy && release >= V0_7_1,
            streams_tensors: release >= V0_9 && actor.fsdp2 && !actor.lora,
        })
    }
}

fn layered_summon(job: &mut JobBuilder<'_>, layered: bool, helps: bool) -> Result<(), Refusal> {
    let is_dummy = job.keys.word(LOAD_FORMAT)?.contains("dummy");
    let real_base = Override::new(LOAD_FORMAT, "safetensors");
    if layered && is_dummy {
        job.conflict(
            "`layered_summon` sends only the adapter, so the engine must load real weights".into(),
            real_base,
        );
    } else if helps && !layered {
        let edits = [Override::new(LAYERED, true)].into_iter().chain(is_dummy.then_some(real_base));
        job.offer_together(ChangeKind::Placement, [edits.collect()]);
    }
    Ok(())
}

/// To send the base under an adapter, every rank first copies all of it to the host.
fn base_on_host(job: &mut JobBuilder<'_>, actor: &Worker, every_step: bool) -> Result<(), Refusal> {
    let (when, cure) = if every_step {
        ("each sync", Override::new(LAYERED, true))
    } else if job.keys.word(LOAD_FORMAT)?.contains("dummy") {
        ("the first sync", Override::new(LOAD_FORMAT, "safetensors"))
    } else {
        return Ok(());
    };
    let dtype = job.table("actor").dtype.unwrap_or(Dtype::F32);
    let whole = actor.model.architecture.size(dtype, 1).whole;
    let ranks = job.out.file.cluster.gpus_per_node.unwrap_or(1);
    let copies = whole * u64::from(ranks);
    let message =
        format!("in {when} every rank copies the whole base to the host, which is {copies} a node");
    if job.options.host_memory.is_some_and(|host| copies > host) {
        job.fault(Rule::HostOverBudget, true, message, cure);
    } else {
        let Override { key, value, .. } = cure;
        let warning = format!("{message} beyond the host memory shown; {key}={value} avoids that");
        job.out.warnings.push(warning);
    }
    Ok(())
}

/// What the export holds beside the tensor that is being sent.
fn sync_memory(job: &mut JobBuilder<'_>, actor: &Worker, by_layer: bool) -> Result<(), Refusal> {
    let (keys, architecture) = (job.keys, &actor.model.architecture);
    let bucket = format!("{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes");
    let bucket = (keys.release >= V0_7_1).then(|| keys.count(&bucket)).transpose()?;
    let table = job.table("actor");
    let dtype = table.dtype.unwrap_or(Dtype::F32);
    let bucket = bucket.map(|megabytes| Bytes::mib(megabytes.into()));
    table.sync_bucket = bucket.map(Memory);
    // FSDP1's state dict is a copy of the shard. Offloading the original first makes room for it.
    let is_copied = !actor.fsdp2 && !actor.lora && (keys.release < V0_6 || !actor.offloads_weights);
    if by_layer {
        let (layer, root) = layers_bytes(architecture, dtype);
        table.extra_sync = Some(between(layer, layer + root + bucket.unwrap_or_default()));
    } else if is_copied {
        table.extra_sync = Some(between(Bytes::ZERO, architecture.size(dtype, actor.shards).shard));
    }
    Ok(())
}

fn rollout(
    job: &mut JobBuilder<'_>,
    model: &FoundModel,
    batch: &StepBatch,
    resident: &[&'static str],
) -> Result<(), Refusal> {
    let (keys, name) = (job.keys, "actor_rollout_ref.rollout.name");
    if keys.word(name)?.is_empty() {
        job.out.foreign = true;
        job.out.warnings.push(format!("verl needs `{name}` from 0.6 on; it is taken to be vllm"));
    }
    let stretched =
        keys.positive("actor_rollout_ref.model.override_config.max_position_embeddings")?;
    let positions = stretched.map_or(model.architecture.dimensions.positions, u64::from);
    let usual_length = if keys.release < V0_7 { batch.width } else { positions };
    let mut vllm = vllm(job, "rollout", ROLLOUT, usual_length)?;
    let is_server = keys.release >= V0_7 || keys.word(&format!("{ROLLOUT}.mode"))? == "async";
    let [length, batched] =
        ["max_model_len", "max_num_batched_tokens"].map(|key| format!("{ROLLOUT}.{key}"));
    if is_server && [V0_6, V0_7].contains(&keys.release) {
        // These servers overwrite `max_model_len`.
        vllm.max_length = usual_length;
    } else if vllm.max_length > batch.width {
        job.offer(ChangeKind::Placement, &length, [batch.width]);
    }
    if !is_server
        && u64::from(vllm.batched_tokens) < vllm.max_length
        && keys.flag(&format!("{ROLLOUT}.enable_chunked_prefill"))?
    {
        let message = format!(
            "with chunked prefill, verl needs room for all {} tokens of a sequence in one forward",
            vllm.max_length
        );
        job.conflict(message, Override::new(&batched, vllm.max_length));
    }
    if keys.release >= V0_7 && vllm.max_length > positions && positions > 0 {
        job.conflict(
            format!("the model has only {positions} positions"),
            Override::new(&length, positions),
        );
    }
    let replicas = format!("{ROLLOUT}.data_parallel_size");
    let group = u64::from(keys.count(&replicas)?) * u64::from(vllm.tensor_parallel);
    if group > vllm.tensor_parallel.into() && !u64::from(batch.gpus).is_multiple_of(group) {
        job.conflict(
            format!("{} GPUs do not divide into engines of {group}", batch.gpus),
            Override::new(&replicas, 1),
        );
    }
    vllm.beside = resident.into();
    job.engine("rollout", None, vllm);
    Ok(())
}

/// The engine whose settings are under `prefix`.
fn vllm(
    job: &mut JobBuilder<'_>,
    name: &str,
    prefix: &str,
    usual_length: u64,
) -> Result<Vllm, Refusal> {
    let (keys, key) = (job.keys, |name| format!("{prefix}.{name}"));
    job.blame(
        &format!("start {name}, wake {name}, generate {name}, validate {name}"),
        &key("gpu_memory_utilization"),
    );
    job.blame(&format!("sleep {name}, sync actor {name}"), &key("tensor_model_parallel_size"));
    let tensor_parallel = job.tensor_parallel(name, &key("tensor_model_parallel_size"))?;
    // Over the same ranks, experts take as much whether they are split or dealt out.
    if ![1, tensor_parallel].contains(&keys.count(&key("expert_parallel_size"))?) {
        return Err(keys.unmodelled(
            &key("expert_parallel_size"),
            "experts spread over more than an engine's tensor-parallel ranks",
        ));
    }
    Ok(Vllm {
        tensor_parallel,
        fraction: job.fraction(&key("gpu_memory_utilization"))?,
        dtype: keys.dtype(&key("dtype"))?,
        eager: keys.flag(&key("enforce_eager"))?,
        own_process: keys.release >= V0_7_1 || name != "rollout",
        max_length: keys.positive(&key("max_model_len"))?.map_or(usual_length, u64::from),
        batched_tokens: keys.count(&key("max_num_batched_tokens"))?,
        sequences: keys.count(&key("max_num_seqs"))?,
        beside: Vec::new(),
    })
}

/// The servers that score or teach: how they start, and what they do in each step.
pub(super) fn scorers(
    job: &mut JobBuilder<'_>,
    batch: &StepBatch,
    resident: &[&'static str],
) -> Result<(Steps, Steps), Refusal> {
    let (keys, mut start, mut step) = (job.keys, Steps::default(), Steps::default());
    // The older keys still work, and win.
    let (prefix, path) = match keys.is_set("reward_model.enable") {
        true => ("reward_model", "reward_model.model.path"),
        false => ("reward.reward_model", "reward.reward_model.model_path"),
    };
    if serves_reward(keys)? && keys.flag(&format!("{prefix}.enable"))? {
        let model = job.model("reward", path)?;
        let mut vllm = vllm(
            job,
            "reward",
            &format!("{prefix}.rollout"),
            model.architecture.dimensions.positions,
        )?;
        if keys.flag(&format!("{prefix}.enable_resource_pool"))? {
            start = start.then(&apart(job, "reward", &model, vllm));
        } else {
            vllm.beside = resident.into();
            job.engine("reward", Some(&model), vllm);
            (start, step) =
                (start.then("start reward, sleep reward"), step.then("wake reward, sleep reward"));
        }
    }
    if keys.flag("distillation.enabled")? {
        let named = keys.settings.under("distillation.teacher_models");
        let prefixes = named
            .filter(|(key, _)| keys.is_set(key))
            .filter_map(|(key, _)| key.strip_suffix(".model_path"));
        for (prefix, number) in prefixes.zip(1..) {
            let (name, model) = (
                format!("teacher{number}"),
                job.model("teacher", &format!("{prefix}.model_path"))?,
            );
            let vllm = vllm(job, &name, &format!("{prefix}.inference"), batch.width)?;
            start = start.then(&apart(job, &name, &model, vllm));
        }
    }
    Ok((start, step))
}

/// Adds one replica of a server that has GPUs of its own, and returns how it starts.
fn apart(job: &mut JobBuilder<'_>, name: &str, model: &FoundModel, vllm: Vllm) -> String {
    let cluster = &mut job.out.file.cluster;
    cluster.gpus = cluster.gpus.saturating_add(vllm.tensor_parallel);
    job.pool(name, vllm.tensor_parallel);
    job.engine(name, Some(model), vllm);
    format!("start {name}")
}
