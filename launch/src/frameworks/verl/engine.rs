//! How verl starts its rollout engine, and the lengths and sizes that it refuses.

use shardlock_core::ModelId;
use shardlock_job::file::QuantizationName;

use super::batches::{StepBatch, length_limit};
use super::releases::{Prefill, Verl};
use super::servers::read_engine;
use super::workers::Models;
use crate::backends::engines::{EngineArguments, vllm};
use crate::recipe::builder::JobBuilder;
use crate::recipe::tunables::{ChangeKind, Override};
use crate::{Refusal, Version};

const ROLLOUT: &str = "actor_rollout_ref.rollout";
const NAME: &str = "actor_rollout_ref.rollout.name";
const CHUNKED_PREFILL: &str = "actor_rollout_ref.rollout.enable_chunked_prefill";
pub(super) const FRACTION: &str = "actor_rollout_ref.rollout.gpu_memory_utilization";
pub(super) const TENSOR_PARALLEL: &str = "actor_rollout_ref.rollout.tensor_model_parallel_size";
const MAX_LENGTH: &str = "actor_rollout_ref.rollout.max_model_len";
const SLEEPS: &str = "actor_rollout_ref.rollout.free_cache_engine";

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
    /// Its weights and its KV pool, by vLLM's sleep mode.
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
        if !release.wraps_old_vllm {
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

pub(super) fn add_engine(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    models: &Models,
    batch: &StepBatch,
    rest: Rest,
) -> Result<ModelId, Refusal> {
    let keys = job.keys;
    if keys.word(NAME)?.is_empty() {
        job.out.is_for_another_release = true;
        job.warn(format!("verl needs `{NAME}` from 0.6 on; it is taken to be vllm"));
    }
    let stretched =
        keys.positive("actor_rollout_ref.model.override_config.max_position_embeddings")?;
    let positions = stretched.map_or(models.actor.model.positions(), u64::from);
    let default_length = if release.max_length_follows_positions { positions } else { batch.width };
    let mut arguments = read_engine(keys, ROLLOUT, default_length)?;
    arguments.own_process = release.rollout_has_own_process;
    arguments.never_sleeps = rest == Rest::Nothing;
    arguments.neighbours = models.resident();
    arguments.adapter_slot = !keys.flag("actor_rollout_ref.model.lora.merge")?;
    if keys.word("actor_rollout_ref.rollout.quantization")? == "fp8" {
        job.assume("the engine's fp8 matrices are counted as int8 ones, at a byte for each weight");
        arguments.quantization = Some(QuantizationName::Int8);
    }
    if rest.is_wrapped() {
        arguments.batched_sequences = Some(WRAPPED_SEQUENCES);
    } else if !release.passes_max_sequences {
        arguments.batched_sequences = Some(vllm::default_sequences(job.options.gpu_memory));
    }
    if release.prefill == Prefill::NotPassed {
        arguments.batched_tokens = arguments.max_length.max(WRAPPED_TOKENS).try_into().ok();
    }
    let graph_keys = ["cudagraph_capture_sizes", "engine_kwargs.vllm.compilation_config"];
    for key in graph_keys.map(|key| format!("{ROLLOUT}.{key}")) {
        if !arguments.eager && (keys.is_set(&key) || keys.settings.under(&key).next().is_some()) {
            job.warn(format!(
                "not modelled: `{key}`; the engine is taken to capture its usual graphs"
            ));
        }
    }
    let id = job.add_model("rollout")?;
    job.offer_engine_sizes(id, TENSOR_PARALLEL, FRACTION);

    let is_server =
        release.rollout_is_always_server || keys.word("actor_rollout_ref.rollout.mode")? == "async";
    if is_server && release.server_overwrites_max_length {
        arguments.max_length = default_length;
    } else if arguments.max_length > batch.width {
        job.offer(ChangeKind::Placement, MAX_LENGTH, [batch.width]);
    }
    if !is_server {
        check_prefill(job, release, &arguments, rest)?;
    }
    if !models.actor.model.architecture.stretches_positions && positions > 0 {
        check_positions(job, positions, batch.width, &arguments, is_server)?;
    }
    check_data_parallel(job, &arguments, batch.gpus)?;
    job.set_rollout_engine(id, &arguments);
    // verl's tuning table starts vLLM 0.8 beside such views, with fractions that only the V0 engine
    // allows. A variable outside the launch can choose that engine.
    let neighbours = models.resident_names();
    let table = job.table_mut(id);
    if rest.is_wrapped() {
        table.fraction_of_free = Some(true);
        table.charged_for = Some(neighbours);
        return Ok(id);
    }
    let is_in_doubt = models.actor.has_stale_views && table.charged_for.is_some();
    table.may_ignore_charge = is_in_doubt.then_some(true);
    Ok(id)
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

fn check_data_parallel(
    job: &mut JobBuilder<'_>,
    arguments: &EngineArguments,
    gpus: u32,
) -> Result<(), Refusal> {
    let key = "actor_rollout_ref.rollout.data_parallel_size";
    let data_parallel = u64::from(job.keys.count(key)?);
    let ranks = data_parallel * u64::from(arguments.tensor_parallel);
    if data_parallel > 1 && !u64::from(gpus).is_multiple_of(ranks) {
        let message = format!("{gpus} GPUs do not divide into engines of {ranks}");
        job.add_conflict(message, Override::new(key, 1));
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
