//! How verl takes log-probs and the entropy from a model's logits.

use shardlock_core::ModelId;
use shardlock_job::file::{EntropyName, LogprobName};
use shardlock_model::UnitKind;

use super::batches::ModelBatch;
use super::releases::{EntropyChunkingFlag, Temperature, Verl};
use crate::Refusal;
use crate::backends::verl_worker::Worker;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::models::FoundModel;
use crate::recipe::tunables::ChangeKind;

const FUSED: &str = "actor_rollout_ref.model.use_fused_kernels";
const TEMPERATURE: &str = "actor_rollout_ref.rollout.temperature";

/// Says how the actor or the reference scales its logits and takes log-probs.
pub(super) fn describe_logits(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    model: ModelId,
    batch: &ModelBatch,
) -> Result<(), Refusal> {
    let keys = job.keys;
    // A temperature that only a run could tell is taken not to be 1.
    let is_one = || keys.number(TEMPERATURE).is_ok_and(|temperature| temperature == 1.0);
    // People choose another attention when flash-attn, which has the cross-entropy too, is missing.
    let attention = keys.word("actor_rollout_ref.model.override_config.attn_implementation")?;
    let may_lack_flash = !attention.is_empty() && !attention.contains("flash");
    let table = job.table_mut(model);
    table.may_lack_fused_loss = may_lack_flash.then_some(true);
    table.logprob = keys.flag(FUSED)?.then_some(LogprobName::Chunked);
    table.scored_fraction = batch.scored_fraction();
    match release.temperature {
        Temperature::InPlace => {}
        Temperature::UnlessOne if is_one() => table.scales_logits = Some(false),
        Temperature::PerhapsUnlessOne if is_one() => {
            table.scales_logits = Some(false);
            table.may_copy_logits = Some(true);
        }
        _ => table.copies_logits = Some(true),
    }
    Ok(())
}

/// Says that of the actor, and how it takes the entropy.
pub(super) fn describe_actor(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    actor: &Worker,
    batch: &ModelBatch,
    legacy: bool,
) -> Result<(), Refusal> {
    let keys = job.keys;
    describe_logits(job, release, actor.id, batch)?;
    // A fused kernel takes the entropy from its own chunks.
    let is_fused = keys.flag(FUSED)?;
    let mut entropy = if is_fused { EntropyName::Chunked } else { EntropyName::Whole };
    let mut is_compiled = false;
    if batch.packed {
        let chunking_key = entropy_chunking_key(keys, release);
        job.offer_flag(chunking_key);
        if keys.flag(chunking_key)? {
            entropy = EntropyName::Chunked;
        }
        let owner = if legacy { "actor" } else { "actor.fsdp_config" };
        is_compiled = keys.flag(&format!("actor_rollout_ref.{owner}.use_torch_compile"))?;
    }
    let has_entropy_loss = keys.number("actor_rollout_ref.actor.entropy_coeff")? != 0.0
        || keys.flag("actor_rollout_ref.actor.calculate_entropy")?;
    let distils_top_k = keys.flag("distillation.enabled")?
        && keys.word("distillation.distillation_loss.loss_mode")?.contains("topk");
    if !is_fused && !distils_top_k && fusing_keeps_results(&actor.model) {
        job.offer(ChangeKind::Placement, FUSED, [true]);
    }

    let table = job.table_mut(actor.id);
    if distils_top_k && !is_fused {
        table.logprob = Some(LogprobName::LogSoftmax);
    }
    table.compiled_entropy = is_compiled.then_some(true);
    table.forward_entropy = Some(entropy);
    table.backward_entropy = has_entropy_loss.then_some(entropy);
    Ok(())
}

/// verl's fused head multiplies the last hidden states by the head's weights, and does no more. So
/// it would drop what these families do to their logits, or the images of those that it has no
/// forward for.
fn fusing_keeps_results(model: &FoundModel) -> bool {
    let architecture = &model.architecture;
    let is_among = |families: &[&str]| {
        families.iter().any(|family| architecture.model_type.starts_with(family))
    };
    let has_tower = architecture.units.iter().any(|unit| unit.kind == UnitKind::Tower);
    !is_among(&["gemma", "granite", "cohere", "minicpm", "phimoe"])
        && (!has_tower || is_among(&["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v"]))
}

fn entropy_chunking_key(keys: &Keys<'_>, release: &Verl) -> &'static str {
    let outer = "actor_rollout_ref.actor.entropy_from_logits_with_chunking";
    let inner = "actor_rollout_ref.actor.fsdp_config.entropy_from_logits_with_chunking";
    match release.entropy_chunking_flag {
        EntropyChunkingFlag::Inner => inner,
        EntropyChunkingFlag::InnerIfSet if keys.is_set(inner) => inner,
        EntropyChunkingFlag::InnerIfSet | EntropyChunkingFlag::Outer => outer,
    }
}
