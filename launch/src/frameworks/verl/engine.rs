//! How verl starts its rollout engine, and the lengths and sizes that it refuses.

use shardlock_core::ModelId;
use shardlock_job::file::QuantizationName;

use super::batches::{StepBatch, length_limit};
use super::export::sends_merged_weights;
use super::models::Models;
use super::releases::{Prefill, Verl};
use super::servers::{read_engine, set_apart};
use crate::backends::engines::{EngineArguments, sglang, vllm};
use crate::backends::verl_worker::Worker;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::tunables::{ChangeKind, Override, divisors};
use crate::{Refusal, Version};

pub(super) const ROLLOUT: &str = "actor_rollout_ref.rollout";
const NAME: &str = "actor_rollout_ref.rollout.name";
const CHUNKED_PREFILL: &str = "actor_rollout_ref.rollout.enable_chunked_prefill";
pub(super) const FRACTION: &str = "actor_rollout_ref.rollout.gpu_memory_utilization";
pub(super) const TENSOR_PARALLEL: &str = "actor_rollout_ref.rollout.tensor_model_parallel_size";
const DATA_PARALLEL: &str = "actor_rollout_ref.rollout.data_parallel_size";
const EXPERT_PARALLEL: &str = "actor_rollout_ref.rollout.expert_parallel_size";
const EXPERT_SLICES: &str = "actor_rollout_ref.rollout.moe_tensor_parallel_size";
pub(super) const MAX_LENGTH: &str = "actor_rollout_ref.rollout.max_model_len";
pub(super) const SLEEPS: &str = "actor_rollout_ref.rollout.free_cache_engine";

/// The first vLLM with a sleep mode.
const HAS_SLEEP_MODE: Version = Version([0, 7, 0]);
/// The `max_num_seqs` of vLLM before that.
const WRAPPED_SEQUENCES: u32 = 256;
/// The least `max_num_batched_tokens` that it gives itself.
const WRAPPED_TOKENS: u64 = 2048;

/// What an engine gives up between generations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rest {
    Nothing,
    /// Its weights and its KV pool.
    Sleep,
    /// verl's wrapper of an older vLLM moves the weights to the host. It may free the pool too.
    Wrapped {
        frees_kv: bool,
    },
}

impl Rest {
    /// Reads that of the launch, and adds its faults and its alternative to the job.
    pub(super) fn add(job: &mut JobBuilder<'_>, release: &Verl) -> Result<Self, Refusal> {
        let frees_kv = job.keys.flag(SLEEPS)?;
        if job.keys.word(NAME)? == "dynamo" {
            job.assume("Dynamo's workers are taken to hold what verl's own vLLM servers do");
            let key = "actor_rollout_ref.rollout.engine_kwargs.dynamo.free_engine_on_train";
            let freeing = Override { added: true, ..Override::new(key, true) };
            job.offer_together(ChangeKind::Placement, [vec![freeing]]);
            if !job.keys.flag(key)? {
                return Ok(Self::Nothing);
            }
        }
        if !has_sleep_mode(job)? {
            return Ok(Self::Nothing);
        }
        if !release.wraps_old_vllm || sglang::is_chosen(job) {
            job.offer_flag(SLEEPS);
            return Ok(if frees_kv { Self::Sleep } else { Self::Nothing });
        }
        let eager_key = "actor_rollout_ref.rollout.enforce_eager";
        if frees_kv && !job.keys.flag(eager_key)? {
            let message = "verl before 0.5 refuses CUDA graphs together with `free_cache_engine`";
            job.add_conflict(message.into(), Override::new(eager_key, true));
        }
        if job.engine.version >= HAS_SLEEP_MODE {
            return Ok(Self::Sleep);
        }
        if !frees_kv {
            let freeing = vec![Override::new(SLEEPS, true), Override::new(eager_key, true)];
            job.offer_together(ChangeKind::Placement, [freeing]);
        }
        Ok(Self::Wrapped { frees_kv })
    }

    pub(super) fn is_wrapped(self) -> bool {
        matches!(self, Self::Wrapped { .. })
    }
}

/// Whether the engine can give anything up. SGLang is never told of the flag.
fn has_sleep_mode(job: &JobBuilder<'_>) -> Result<bool, Refusal> {
    let key = "actor_rollout_ref.rollout.enable_sleep_mode";
    Ok(sglang::is_chosen(job) || !job.keys.is_set(key) || job.keys.flag(key)?)
}

/// Where a rollout engine runs.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// What the job calls the engine.
    pub name: &'static str,
    /// Its own GPUs, unless it shares the trainer's.
    pub own_gpus: Option<u32>,
    pub fraction_key: &'static str,
}

impl Place {
    pub(super) const SHARED: Self =
        Self { name: "rollout", own_gpus: None, fraction_key: FRACTION };

    pub(super) const fn apart(gpus: u32) -> Self {
        Self { own_gpus: Some(gpus), ..Self::SHARED }
    }
}

/// A rollout engine in the job.
pub(super) struct AddedEngine {
    pub id: ModelId,
    /// It must keep a host copy of its weights while it sleeps.
    pub keeps_host_copy: bool,
    /// It has been told to free nothing when it sleeps.
    pub frees_nothing: bool,
}

pub(super) fn add_engine(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    models: &Models,
    batch: &StepBatch,
    place: Place,
    rest: Rest,
) -> Result<AddedEngine, Refusal> {
    let keys = job.keys;
    let name = keys.word(NAME)?;
    if name.starts_with("vllm") && name != "vllm" {
        job.warn(format!("`{name}` is a fork's own rollout, and is taken to hold what vLLM does"));
    } else if name.is_empty() {
        job.out.is_for_another_release = true;
        job.warn(format!("verl needs `{NAME}` from 0.6 on; it is taken to be vllm"));
    }
    let positions = positions(keys, &models.actor)?;
    let default_length = if release.max_length_follows_positions { positions } else { batch.width };
    let is_server =
        release.rollout_is_always_server || keys.word("actor_rollout_ref.rollout.mode")? == "async";
    let mut arguments = read_engine(job, ROLLOUT, default_length)?;
    arguments.memory_fraction = keys.fraction(place.fraction_key)?;
    arguments.never_sleeps = rest == Rest::Nothing;
    arguments.adapter_slot = !sends_merged_weights(job, release, &models.actor, place)?;
    arguments.quantization = super::precision::engine_format(job, &models.actor, place)?;
    if keys.word("actor_rollout_ref.rollout.quantization")? == "fp8" {
        arguments.quantization.get_or_insert(QuantizationName::Fp8);
    }
    let id = job.add_model(place.name)?;
    offer_sizes(job, id, place, &arguments)?;
    let is_sglang = sglang::is_chosen(job);
    arguments.draft_tokens = draft_tokens(keys, is_sglang)?;
    if is_sglang {
        let is_shared = place.own_gpus.is_none();
        super::sglang::complete(job, release, batch.width, is_server, is_shared, &mut arguments)?;
    } else {
        if place.own_gpus.is_none() {
            arguments.neighbours = models.resident();
        }
        complete_for_vllm(job, release, rest, &mut arguments)?;
        if is_server && release.server_overwrites_max_length {
            arguments.max_length = default_length;
        } else if arguments.max_length > batch.width {
            job.offer(ChangeKind::Placement, MAX_LENGTH, [batch.width]);
        }
        if !is_server {
            check_prefill(job, release, &arguments, rest)?;
        }
    }
    // SGLang's server is told no length, and cuts a request off at the model's.
    let checks_positions = !(is_sglang && is_server);
    if checks_positions && !models.actor.model.architecture.stretches_positions && positions > 0 {
        check_positions(job, positions, batch.width, &arguments, is_server)?;
    }
    if keys.positive(EXPERT_SLICES)?.is_some_and(|slices| slices > 1) {
        let message = "verl takes `moe_tensor_parallel_size` only for TensorRT-LLM";
        job.add_conflict(message.into(), Override::new(EXPERT_SLICES, 1));
    }
    check_data_parallel(job, place.own_gpus.unwrap_or(batch.gpus))?;
    job.set_rollout_engine(id, &arguments);
    if let Some(gpus) = place.own_gpus {
        set_apart(job, id, gpus);
    }
    // verl's tuning table starts vLLM 0.8 beside such views, with fractions that only the V0 engine
    // allows. A variable outside the launch can choose that engine.
    let neighbours = models.resident_names();
    let table = job.table_mut(id);
    if rest.is_wrapped() {
        table.fraction_of_free = Some(true);
        table.charged_for = Some(neighbours);
    } else {
        let is_in_doubt = models.actor.has_stale_views && table.charged_for.is_some();
        table.may_ignore_charge = is_in_doubt.then_some(true);
    }
    Ok(AddedEngine {
        id,
        keeps_host_copy: is_sglang && arguments.sglang.host_backup
            || !is_sglang && arguments.draft_tokens.is_some(),
        frees_nothing: is_sglang && !arguments.sglang.memory_saver || !has_sleep_mode(job)?,
    })
}

/// The positions of the actor's model, which the launch may stretch.
fn positions(keys: &Keys<'_>, actor: &Worker) -> Result<u64, Refusal> {
    let table = "actor_rollout_ref.model.override_config";
    let stretched = keys.positive(&format!("{table}.max_position_embeddings"))?;
    let on_megatron = keys.positive(&format!("{table}.model_config.max_position_embeddings"))?;
    Ok(stretched.or(on_megatron).map_or(actor.model.positions(), u64::from))
}

/// The tokens that the model's own prediction layer drafts, if the engine uses that.
fn draft_tokens(keys: &Keys<'_>, is_sglang: bool) -> Result<Option<u32>, Refusal> {
    let key = |name| format!("actor_rollout_ref.model.mtp.{name}");
    if !keys.flag(&key("enable"))? || !keys.flag(&key("enable_rollout"))? {
        return Ok(None);
    }
    keys.positive(&key(if is_sglang {
        "speculative_num_draft_tokens"
    } else {
        "num_speculative_tokens"
    }))
}

/// Offers the engine's tensor-parallel size and its fraction. Experts that are spread over all of
/// an engine's ranks must follow the first.
fn offer_sizes(
    job: &mut JobBuilder<'_>,
    id: ModelId,
    place: Place,
    arguments: &EngineArguments,
) -> Result<(), Refusal> {
    let data_parallel = u64::from(job.keys.count(DATA_PARALLEL)?);
    let gpus = u64::from(place.own_gpus.unwrap_or(job.gpus()));
    let current = u64::from(job.keys.count(TENSOR_PARALLEL)?);
    let per_node = u64::from(job.gpus_per_node());
    if arguments.expert_parallel || place.own_gpus.is_some() || current > per_node {
        let most = per_node.max(2 * current);
        let sizes = divisors(gpus / data_parallel).into_iter().rev().filter(|size| *size <= most);
        let choices = sizes.map(|size| {
            let experts = Override::new(EXPERT_PARALLEL, size * data_parallel);
            let experts = arguments.expert_parallel.then_some(experts);
            [Override::new(TENSOR_PARALLEL, size)].into_iter().chain(experts).collect()
        });
        job.offer_together(ChangeKind::Layout, choices);
    }
    job.offer_engine_sizes(id, TENSOR_PARALLEL, place.fraction_key);
    Ok(())
}

/// Completes `arguments` with what only vLLM is told.
fn complete_for_vllm(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    rest: Rest,
    arguments: &mut EngineArguments,
) -> Result<(), Refusal> {
    let keys = job.keys;
    // A server takes these as flags, in either spelling.
    let passed = |name: &str| {
        let key = |name: &str| format!("{ROLLOUT}.engine_kwargs.vllm.{name}");
        Some(key(&name.replace('_', "-"))).filter(|it| keys.is_set(it)).unwrap_or_else(|| key(name))
    };
    arguments.own_process = release.rollout_has_own_process;
    arguments.fp8_kv = keys.word(&passed("kv_cache_dtype"))?.starts_with("fp8");
    if let Some(length) = keys.positive(&passed("max_model_len"))? {
        arguments.max_length = length.into();
    }
    arguments.expert_parallel |= keys.flag(&passed("enable_expert_parallel"))?;
    if rest.is_wrapped() {
        arguments.batched_sequences = Some(WRAPPED_SEQUENCES);
    } else if !release.passes_max_sequences {
        arguments.batched_sequences = Some(vllm::default_sequences(job.options.gpu_memory));
    }
    if release.prefill == Prefill::NotPassed {
        arguments.batched_tokens = arguments.max_length.max(WRAPPED_TOKENS).try_into().ok();
    }
    for key in [format!("{ROLLOUT}.cudagraph_capture_sizes"), passed("compilation_config")] {
        if !arguments.eager && (keys.is_set(&key) || keys.settings.under(&key).next().is_some()) {
            job.warn(format!(
                "not modelled: `{key}`; the engine is taken to capture its usual graphs"
            ));
        }
    }
    Ok(())
}

fn check_prefill(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    arguments: &EngineArguments,
    rest: Rest,
) -> Result<(), Refusal> {
    let longest = arguments.max_length;
    let is_short = arguments.batched_tokens.is_some_and(|tokens| u64::from(tokens) < longest);
    if !is_short {
        return Ok(());
    }
    let cause = match job.keys.flag(CHUNKED_PREFILL)? {
        true if release.prefill == Prefill::Checked => "with chunked prefill, verl",
        false if rest.is_wrapped() => "without chunked prefill, vLLM",
        _ => return Ok(()),
    };
    let message =
        format!("{cause} needs room for all {longest} tokens of a sequence in one forward");
    let fix = Override::new("actor_rollout_ref.rollout.max_num_batched_tokens", longest);
    job.add_conflict(message, fix);
    Ok(())
}

fn check_data_parallel(job: &mut JobBuilder<'_>, gpus: u32) -> Result<(), Refusal> {
    let data_parallel = u64::from(job.keys.count(DATA_PARALLEL)?);
    let ranks = data_parallel * u64::from(job.keys.count(TENSOR_PARALLEL)?);
    if data_parallel > 1 && !u64::from(gpus).is_multiple_of(ranks) {
        let message = format!("{gpus} GPUs do not divide into engines of {ranks}");
        job.add_conflict(message, Override::new(DATA_PARALLEL, 1));
    }
    Ok(())
}

/// vLLM refuses a length above the model's `positions`. Where it runs in the trainer's process,
/// verl asserts the same of the `width` of a sequence.
fn check_positions(
    job: &mut JobBuilder<'_>,
    positions: u64,
    width: u64,
    engine: &EngineArguments,
    is_server: bool,
) -> Result<(), Refusal> {
    let keys = job.keys;
    let factor_key = "actor_rollout_ref.model.override_config.rope_scaling.factor";
    let factor = if keys.is_set(factor_key) { keys.number(factor_key)?.max(1.0) } else { 1.0 };
    let positions = (positions as f64 * factor) as u64;
    let allows_long = keys.variable("VLLM_ALLOW_LONG_MAX_MODEL_LEN").is_some_and(|it| it == "1");
    let is_refused =
        engine.max_length > positions && (!allows_long || is_server && keys.is_set(MAX_LENGTH));
    let prompt = length_limit(keys, "prompt")?;
    let follows_width = engine.max_length == width && !keys.is_set(MAX_LENGTH);
    if width > positions && (!is_server || is_refused && follows_width) {
        let message =
            format!("sequences of {width} tokens exceed the model's {positions} positions");
        let fix = match positions.checked_sub(prompt).filter(|rest| *rest > 0) {
            Some(rest) => Override::new("data.max_response_length", rest),
            None => Override::new("data.max_prompt_length", positions / 2),
        };
        job.add_conflict(message, fix);
    } else if is_refused {
        let message = format!("the model has only {positions} positions");
        job.add_conflict(message, Override::new(MAX_LENGTH, positions));
    }
    Ok(())
}
