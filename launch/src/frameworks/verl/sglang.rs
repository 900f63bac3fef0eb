//! How verl starts SGLang, and wakes it.

use super::engine::{MAX_LENGTH, ROLLOUT};
use super::releases::Verl;
use crate::Refusal;
use crate::backends::engines::{EngineArguments, sglang};
use crate::backends::verl_worker::Worker;
use crate::recipe::builder::JobBuilder;
use crate::recipe::tunables::{ChangeKind, Override};

const IN_STAGES: &str = "actor_rollout_ref.rollout.multi_stage_wake_up";

/// What one release does with SGLang.
#[derive(Clone, Copy)]
pub(super) struct SglangHabits {
    /// SGLang has a hand-over of its own, which wakes all of it before the sync.
    pub has_own_hand_over: bool,
    /// It is told the most requests at once, and `rollout.mode=async` makes it a server.
    pub has_server: bool,
    /// It is sent an adapter as such, and then keeps its weights on the GPU.
    pub takes_adapter: bool,
    /// On the trainer's GPUs it copies its weights to the host for each sleep.
    pub keeps_host_copy: bool,
}

pub(super) const HABITS_0_5: SglangHabits = SglangHabits {
    has_own_hand_over: true,
    has_server: false,
    takes_adapter: false,
    keeps_host_copy: false,
};
pub(super) const HABITS_0_6: SglangHabits =
    SglangHabits { has_own_hand_over: false, has_server: true, ..HABITS_0_5 };
pub(super) const HABITS_0_8: SglangHabits = SglangHabits { takes_adapter: true, ..HABITS_0_6 };
pub(super) const HABITS_0_9: SglangHabits = SglangHabits { keeps_host_copy: true, ..HABITS_0_8 };

/// Completes `arguments` with what only SGLang is told. A sequence has up to `width` tokens.
pub(super) fn complete(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    width: u64,
    is_server: bool,
    shares_gpus: bool,
    arguments: &mut EngineArguments,
) -> Result<(), Refusal> {
    let keys = job.keys;
    let habits = release.sglang;
    let passed = format!("{ROLLOUT}.engine_kwargs.sglang");
    let stated = keys.positive(MAX_LENGTH)?.map(u64::from);
    // `max_model_len` only bounds what verl asks for.
    arguments.max_length = stated.map_or(width, |stated| stated.min(width));
    arguments.sglang.host_backup =
        shares_gpus && habits.keeps_host_copy || arguments.draft_tokens.is_some();
    if is_server && habits.has_server {
        return sglang::read_arguments(job, &format!("{passed}."), arguments);
    }

    // An engine that a worker starts takes few of the launch's settings.
    arguments.eager = false;
    arguments.expert_parallel = false;
    arguments.sglang.skips_balance_check = true;
    if !habits.has_server {
        arguments.batched_sequences = None;
    }
    let given = keys.settings.under(&passed).map(|(key, _)| key);
    for key in given.filter(|key| keys.is_set(key) && !key.ends_with(".attention_backend")) {
        job.warn(format!("this verl does not pass `{key}` to the SGLang that a worker starts"));
    }
    if stated.is_some_and(|stated| stated < width) {
        let message = format!("with SGLang, verl needs room for all {width} tokens of a sequence");
        job.add_conflict(message, Override::new(MAX_LENGTH, width));
    }
    Ok(())
}

/// Whether the KV pool wakes with the weights, and so is on the GPU for the sync.
pub(super) fn wakes_whole(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    actor: &Worker,
) -> Result<bool, Refusal> {
    let has_tags = sglang::has_tags(job.engine.version);
    if !release.sglang.has_own_hand_over || actor.is_megatron() {
        return Ok(release.sglang.has_own_hand_over || !has_tags);
    }
    let in_stages = job.keys.flag(IN_STAGES)?;
    if has_tags {
        job.offer(ChangeKind::Placement, IN_STAGES, [false, true]);
    } else if in_stages {
        job.out.is_for_another_release = true;
        let message = format!("{} cannot wake its weights without its KV pool", job.engine);
        job.add_conflict(message, Override::new(IN_STAGES, false));
    }
    Ok(!(in_stages && has_tags))
}
