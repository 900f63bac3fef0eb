//! How verl takes log-probs and the entropy from a model's logits.

use shardlock_core::ModelId;
use shardlock_job::file::{EntropyName, LogprobName};

use super::micro_batches::ModelBatch;
use super::releases::{EntropyChunkingFlag, Temperature, Verl};
use crate::Refusal;
use crate::backends::verl_worker::{Backend, Worker, fusing_keeps_results};
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::tunables::{ChangeKind, Override};

pub(super) const FUSED: &str = "actor_rollout_ref.model.use_fused_kernels";
const FUSED_BACKEND: &str = "actor_rollout_ref.model.fused_kernel_options.impl_backend";
pub(super) const SQUARES: &str = "actor_rollout_ref.actor.calculate_sum_pi_squared";
const TEMPERATURE: &str = "actor_rollout_ref.rollout.temperature";

/// Says how the actor or the reference scales its logits and takes log-probs.
fn describe_logits(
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

/// Says that of the reference, which takes the entropy too in the oldest releases.
pub(super) fn describe_reference(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    reference: ModelId,
    batch: &ModelBatch,
) -> Result<(), Refusal> {
    describe_logits(job, release, reference, batch)?;
    if release.always_takes_entropy {
        let table = job.table_mut(reference);
        table.forward_entropy = Some(EntropyName::Whole);
        table.compiled_entropy = batch.packed.then_some(true);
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
        let chunking_key = entropy_chunking_key(keys, release, actor);
        if !release.always_takes_entropy {
            job.offer_flag(chunking_key);
        }
        if keys.flag(chunking_key)? {
            entropy = EntropyName::Chunked;
        }
        let owner = match actor.backend {
            _ if legacy => "actor",
            Backend::VeOmni => "actor.veomni",
            _ => "actor.fsdp_config",
        };
        is_compiled = keys.flag(&format!("actor_rollout_ref.{owner}.use_torch_compile"))?;
    }
    let has_entropy_loss = release.always_takes_entropy || has_entropy_loss(keys)?;
    let distils_top_k = distils_top_k(keys)?;
    // Both of these need all the logits.
    let sums_squares = keys.flag(SQUARES)?;
    let can_fuse = !release.always_takes_entropy && !distils_top_k && !sums_squares;
    if !is_fused && can_fuse && fusing_keeps_results(&actor.model) {
        job.offer(ChangeKind::Placement, FUSED, [true]);
    }
    if is_fused && sums_squares {
        let message = "`calculate_sum_pi_squared` needs the logits, which fused kernels never make";
        job.add_conflict(message.into(), Override::new(FUSED, false));
    }
    if is_fused && keys.word(FUSED_BACKEND)? == "triton" {
        job.assume("the Triton kernels are taken to hold what verl's chunks in PyTorch do");
    }

    let table = job.table_mut(actor.id);
    if distils_top_k && !is_fused {
        table.logprob = Some(LogprobName::LogSoftmax);
    }
    // The sum of squares takes two copies of the logits, as an entropy that is not compiled does.
    table.compiled_entropy = (is_compiled && !sums_squares).then_some(true);
    table.forward_entropy = Some(if sums_squares { EntropyName::Whole } else { entropy });
    table.backward_entropy = has_entropy_loss.then_some(entropy);
    Ok(())
}

/// Whether an update takes the entropy.
pub(super) fn has_entropy_loss(keys: &Keys<'_>) -> Result<bool, Refusal> {
    Ok(keys.number("actor_rollout_ref.actor.entropy_coeff")? != 0.0
        || keys.flag("actor_rollout_ref.actor.calculate_entropy")?)
}

/// Whether the loss compares the actor's likeliest tokens with a teacher's.
pub(super) fn distils_top_k(keys: &Keys<'_>) -> Result<bool, Refusal> {
    Ok(keys.flag("distillation.enabled")?
        && keys.word("distillation.distillation_loss.loss_mode")?.contains("topk"))
}

fn entropy_chunking_key(keys: &Keys<'_>, release: &Verl, actor: &Worker) -> &'static str {
    if actor.backend == Backend::VeOmni {
        return "actor_rollout_ref.actor.veomni.entropy_from_logits_with_chunking";
    }
    let outer = "actor_rollout_ref.actor.entropy_from_logits_with_chunking";
    let inner = "actor_rollout_ref.actor.fsdp_config.entropy_from_logits_with_chunking";
    match release.entropy_chunking_flag {
        EntropyChunkingFlag::Inner => inner,
        EntropyChunkingFlag::InnerIfSet if keys.is_set(inner) => inner,
        EntropyChunkingFlag::InnerIfSet | EntropyChunkingFlag::Outer => outer,
    }
}
