//! What OpenRLHF asserts of its flags at start-up.

use super::names::{self, Flags};
use super::placement::Placement;
use crate::Refusal;
use crate::recipe::builder::JobBuilder;

pub(super) fn check(
    job: &mut JobBuilder<'_>,
    flags: Flags<'_>,
    placement: &Placement,
) -> Result<(), Refusal> {
    check_engines(job, flags, placement)?;
    let is_on = |name| flags.is_on(name);
    let estimator = flags.word(names::ESTIMATOR)?;
    let known = ["gae", "reinforce", "rloo", "reinforce_baseline", "group_norm", "dr_grpo"];
    if !known.contains(&estimator.as_str()) {
        let setting = flags.keys.setting(flags.key(names::ESTIMATOR));
        job.warn(format!("{setting} is a fork's own estimator, and is taken to need no critic"));
    }
    let needs_group = matches!(estimator.as_str(), "rloo" | "reinforce_baseline" | "group_norm")
        || estimator == "dr_grpo" && flags.release.has_dotted_flags
        || is_on(names::FILTERING)?;
    let has_function = flags.is_set(names::REMOTE_REWARD) || flags.is_set(names::AGENT);
    let has_images = flags.positive(names::IMAGES)?.is_some();
    let is_asynchronous = placement.is_asynchronous;
    let prompts = flags.count(names::PROMPTS)?;
    let oversamples = flags.positive(names::GENERATED_PROMPTS)? > Some(prompts);
    let sleeps = is_on(names::TRAINER_SLEEP)? && !is_on(names::ADAM_OFFLOAD)?;
    let is_stage_3 = flags.word(names::STAGE)? == "3";
    let has_engines = placement.engines.is_some();

    let conflicts = [
        (
            needs_group && flags.count(names::SAMPLES)? < 2,
            "comparing a prompt's samples needs at least two of them",
            flags.set(names::SAMPLES, 2),
        ),
        (
            is_on(names::FILTERING)? && !has_function,
            "dynamic filtering needs a reward function or an agent",
            flags.set(names::FILTERING, false),
        ),
        (
            flags.is_set(names::EVAL_DATA) && !has_function,
            "an evaluation needs a reward function or an agent",
            flags.set(names::EVAL_DATA, "null"),
        ),
        (
            has_images && placement.critic.is_some(),
            "training with images takes no critic",
            flags.set(names::ESTIMATOR, "reinforce"),
        ),
        (
            has_images && is_on(names::PACKING)?,
            "samples with images cannot be packed",
            flags.set(names::PACKING, false),
        ),
        (
            is_asynchronous && is_on(names::COLOCATE_ALL)? && is_on(names::ENGINE_SLEEP)?,
            "engines cannot sleep in asynchronous training",
            flags.set(names::ENGINE_SLEEP, false),
        ),
        (
            is_on(names::PARTIAL_ROLLOUT)? && !is_asynchronous,
            "partial rollouts need asynchronous training",
            flags.set(names::PARTIAL_ROLLOUT, false),
        ),
        (
            oversamples && !is_asynchronous && flags.release.has_dotted_flags,
            "generating more than a batch needs asynchronous training",
            flags.set(names::GENERATED_PROMPTS, prompts),
        ),
        (
            sleeps && !is_stage_3 && !flags.release.sleeps_at_any_stage,
            "this release's DeepSpeed can sleep only under ZeRO 3",
            flags.set(names::STAGE, 3),
        ),
        (is_stage_3 && !has_engines, "ZeRO 3 needs engines", flags.set(names::STAGE, 2)),
        (
            is_on(names::PACKING)? && !has_engines,
            "packing needs engines",
            flags.set(names::PACKING, false),
        ),
    ];
    for (_, message, fix) in conflicts.into_iter().filter(|(is_broken, ..)| *is_broken) {
        job.add_conflict(message.into(), fix);
    }
    Ok(())
}

/// Engines on the actor's GPUs must take all of them.
fn check_engines(
    job: &mut JobBuilder<'_>,
    flags: Flags<'_>,
    placement: &Placement,
) -> Result<(), Refusal> {
    let gpus = placement.actor.gpus;
    let Some(engines) = placement.engines.filter(|it| it.beside.is_some() && it.gpus != gpus)
    else {
        return Ok(());
    };
    let ranks = flags.count(names::ENGINE_RANKS)?;
    let fix = if gpus.is_multiple_of(ranks) {
        flags.set(names::ENGINES, gpus / ranks)
    } else {
        flags.set(names::ENGINE_RANKS, 1)
    };
    let message =
        format!("the engines take {} GPUs, and must fill the actor's {gpus}", engines.gpus);
    job.add_conflict(message, fix);
    Ok(())
}
