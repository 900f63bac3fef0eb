//! The copies of its weights that a trainer holds to compute in FP8, or as if in four bits.
//!
//! Neither has been measured, so they count only at the high end.

use shardlock_core::{Bytes, ModelId};
use shardlock_job::file::{Memory, QuantizationName, Range, RecomputeName};

use super::engine::{Place, TENSOR_PARALLEL};
use super::models::Models;
use crate::Refusal;
use crate::backends::engines::sglang;
use crate::backends::megatron::LayerShare;
use crate::backends::verl_worker::{Backend, Worker};
use crate::recipe::builder::JobBuilder;

/// A copy in bf16, or two in FP8: one by rows and one by columns.
const BYTES_EACH: u64 = 2;

/// Counts the copies of all the models. `beside` is an engine on their GPUs.
pub(super) fn count_copies(
    job: &mut JobBuilder<'_>,
    models: &Models,
    beside: Option<ModelId>,
) -> Result<(), Refusal> {
    count_fp8(job, models, beside);
    match rounding_table(job, &models.actor)? {
        Some(table) => count_rounding(job, &models.actor, table),
        None => Ok(()),
    }
}

/// The format of the engine's weights under quantisation-aware training. NVFP4 is as large as
/// `Int4`: it has a scale of half the size for half as many weights.
pub(super) fn engine_format(
    job: &JobBuilder<'_>,
    actor: &Worker,
    place: Place,
) -> Result<Option<QuantizationName>, Refusal> {
    let keys = job.keys;
    let Some(table) = rounding_table(job, actor)? else { return Ok(None) };
    let mode_key = format!("{table}.mode");
    if keys.word(&mode_key)? != "w4a16" {
        return Err(keys.unmodelled(&mode_key, "quantisation-aware training of activations"));
    }
    if actor.lora || sglang::is_chosen(job) || place.own_gpus.is_some() {
        let what = "quantisation-aware training with an adapter, SGLang or an engine apart";
        return Err(keys.unmodelled(&format!("{table}.enable"), what));
    }
    Ok(Some(QuantizationName::Int4))
}

/// The actor's settings for quantisation-aware training, if that is on.
fn rounding_table(job: &JobBuilder<'_>, actor: &Worker) -> Result<Option<&'static str>, Refusal> {
    let table = match actor.backend {
        Backend::Megatron => "actor_rollout_ref.actor.megatron.qat",
        Backend::Fsdp1 | Backend::Fsdp2 => "actor_rollout_ref.actor.fsdp_config.qat",
        Backend::VeOmni => return Ok(None),
    };
    Ok(job.keys.flag(&format!("{table}.enable"))?.then_some(table))
}

/// Transformer Engine keeps its copies from one pass to the next, and no offload moves them.
fn count_fp8(job: &mut JobBuilder<'_>, models: &Models, beside: Option<ModelId>) {
    let mut elements = 0_u64;
    for worker in models.all().filter(|worker| worker.computes_in_fp8) {
        let share = share_of(job, worker);
        elements = elements.saturating_add(share.layer().saturating_mul(share.layers));
    }
    if elements == 0 {
        return;
    }
    job.assume("at the high end, training in FP8 keeps two FP8 copies of each layer's weights");
    for worker in models.all() {
        allow(&mut job.table_mut(worker.id).extra_forward, elements);
    }
    for worker in models.trained() {
        allow(&mut job.table_mut(worker.id).extra_backward, elements);
    }
    allow(&mut job.table_mut(models.actor.id).extra_sync, elements);
    if let Some(engine) = beside {
        allow(&mut job.table_mut(engine).extra_generate, elements);
    }
}

/// Each linear layer rounds a copy of its weights, which lasts until its backward.
fn count_rounding(job: &mut JobBuilder<'_>, actor: &Worker, table: &str) -> Result<(), Refusal> {
    let keys = job.keys;
    let share = share_of(job, actor);
    let architecture = &actor.model.architecture;
    let whole = LayerShare::of(architecture, &Default::default());
    let mut patterns = Vec::new();
    for (key, _) in keys.settings.under(&format!("{table}.ignore_patterns")) {
        patterns.push(keys.word(key)?);
    }
    let is_usual = |pattern: &String| {
        let name = pattern.trim_end_matches('$');
        ["lm_head", "embed_tokens", "mlp.gate"].iter().any(|usual| name.ends_with(usual))
    };
    // A layer is gathered and then packed. The engine may have any other matrices in 16 bits.
    let mut in_sync = whole.layer().saturating_mul(2);
    if !patterns.iter().all(is_usual) {
        let skips_experts = patterns.iter().any(|it| !is_usual(it) && !it.contains("attn"));
        let skipped = if skips_experts { whole.layer() } else { whole.others };
        let ranks = keys.count(TENSOR_PARALLEL)?.into();
        in_sync = in_sync.saturating_add(skipped.saturating_mul(whole.layers).div_ceil(ranks));
    }
    job.assume(
        "quantisation-aware training gives the engine weights of four bits, and at the high end \
         keeps a rounded copy of each layer in use",
    );
    let own = job.table_mut(actor.id);
    let lasting = match &own.megatron {
        Some(layout) if layout.recompute == Some(RecomputeName::Uniform) => {
            layout.recompute_layers.map_or(1, u64::from)
        }
        // A stage has as many micro-batches in flight as there are stages.
        Some(layout) => share.layers.saturating_mul(layout.pipeline_parallel.unwrap_or(1).into()),
        None if own.checkpointing == Some(false) => share.layers,
        None => 1,
    };
    allow(&mut own.extra_forward, share.layer());
    allow(&mut own.extra_backward, share.layer().saturating_mul(lasting));
    allow(&mut own.extra_sync, in_sync);
    Ok(())
}

/// FSDP computes with whole layers, as Megatron does with no parallelism.
fn share_of(job: &mut JobBuilder<'_>, worker: &Worker) -> LayerShare {
    let layout = job.table_mut(worker.id).megatron.clone().unwrap_or_default();
    LayerShare::of(&worker.model.architecture, &layout)
}

/// Adds a copy of that many `elements` to the high end of `extra`.
fn allow(extra: &mut Option<Range<Memory>>, elements: u64) {
    let Memory(high) = &mut extra.get_or_insert_default().high;
    *high = Bytes(high.0.saturating_add(elements.saturating_mul(BYTES_EACH)));
}
