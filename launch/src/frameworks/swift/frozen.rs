//! ms-swift's reference, reward models and teacher.

use shardlock_core::{self as core, Bytes, ModelId, Transition};
use shardlock_job::file::StrategyName;
use shardlock_model::Dtype;

use super::layout::{preset_sharding, set_sequence_parallel};
use super::releases::{
    Code, GKD_TEACHER, GRPO_TEACHER, LOAD_REFERENCE, LOAD_REWARD, LOAD_TEACHER, LOG_PROBS, REWARDS,
    Swift, TEACHER_MOVES,
};
use super::{LIGER, Method, Run, add_extra, is_given, losses};
use crate::Refusal;
use crate::backends::sharding::{Sharding, load_in_place};
use crate::backends::trainer::{Actor, FrozenModels, MICRO_BATCH};
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::models::FoundModel;
use crate::recipe::steps::{Steps, forward_without_adapter};

pub(super) const OFFLOAD_TEACHER: &str = "offload_teacher_model";
pub(super) const TEACHER_PATH: &str = "teacher_model";
/// The copies of the logits that a job counts: four for a log-softmax, and the teacher's.
const COUNTED_COPIES: u64 = 5;
const REWARD_PATH: &str = "reward_model";

/// One kind of frozen model.
pub(super) struct Role<'a> {
    pub name: &'a str,
    loaded_in: Code,
}

pub(super) const REFERENCE: Role<'_> = Role { name: "ref", loaded_in: LOAD_REFERENCE };
pub(super) const REWARD: Role<'_> = Role { name: "reward", loaded_in: LOAD_REWARD };
const TEACHER: Role<'_> = Role { name: "teacher", loaded_in: LOAD_TEACHER };

impl Run<'_> {
    pub(super) fn add_frozen_models(
        &self,
        job: &mut JobBuilder<'_>,
    ) -> Result<FrozenModels, Refusal> {
        let mut frozen = FrozenModels::default();
        if self.method == Method::Grpo && job.keys.number("beta")? != 0.0 {
            self.add_reference(job, &mut frozen)?;
        }
        self.add_reward_models(job, &mut frozen)?;
        self.add_teacher(job, &mut frozen)?;
        Ok(frozen)
    }

    pub(super) fn add_frozen(
        &self,
        job: &mut JobBuilder<'_>,
        role: &Role<'_>,
        model: &FoundModel,
        sharding: Sharding,
        load: &mut Steps,
    ) -> Result<ModelId, Refusal> {
        let id = sharding.add_model(job, role.name, model, self.dtype, self.tokens)?;
        job.table_mut(id).forward_micro_batches = Some(self.batches.forward_count());
        set_sequence_parallel(job, id, &self.actor.model)?;
        load.append(load_in_place(self.cite(role.loaded_in), id, model, self.sharding_key));
        Ok(id)
    }

    fn add_reference(
        &self,
        job: &mut JobBuilder<'_>,
        frozen: &mut FrozenModels,
    ) -> Result<(), Refusal> {
        let mut forward = forward_without_adapter(self.actor.id);
        if self.actor.lora_rank.is_none() {
            let sharding = self.actor.sharding.frozen();
            if sharding.strategy == StrategyName::Zero3 && job.keys.flag("sync_ref_model")? {
                let what = "gathering the reference to refresh it under ZeRO-3";
                return Err(job.keys.unmodelled("sync_ref_model", what));
            }
            let model = job.find_model(REFERENCE.name, "ref_model")?;
            let id = self.add_frozen(job, &REFERENCE, &model, sharding, &mut frozen.load)?;
            frozen.reference = Some(id);
            forward = Transition::forward(id);
        }
        frozen.passes.add_because(self.cite(LOG_PROBS), forward, MICRO_BATCH);
        Ok(())
    }

    /// Each reward model scores all of a rank's sequences in one pass.
    fn add_reward_models(
        &self,
        job: &mut JobBuilder<'_>,
        frozen: &mut FrozenModels,
    ) -> Result<(), Refusal> {
        let keys = job.keys;
        let listed = keys.settings.under(REWARD_PATH).map(|(key, _)| key);
        let paths = listed.chain(keys.is_set(REWARD_PATH).then_some(REWARD_PATH));
        for (path_key, number) in paths.zip(1..) {
            let name = if number == 1 { REWARD.name.into() } else { format!("reward{number}") };
            let model = job.find_model(REWARD.name, path_key)?;
            let role = Role { name: &name, ..REWARD };
            let sharding = self.actor.sharding.frozen();
            let id = self.add_frozen(job, &role, &model, sharding, &mut frozen.load)?;
            let tokens = job.token_range(self.lengths.padded(self.rank_sequences()));
            let table = job.table_mut(id);
            table.role = (number > 1).then(|| core::Role::Reward.name().into());
            table.forward_tokens = Some(tokens);
            table.forward_micro_batches = Some(1);
            frozen.rewards.add_because(self.cite(REWARDS), Transition::forward(id), MICRO_BATCH);
        }
        if is_given(keys, "reward_model_plugin") {
            job.warn(
                "`reward_model_plugin` is not read; each reward model is taken to score its batch \
                 in one pass, and a KV cache for generating a verdict is not counted",
            );
        }
        Ok(())
    }

    fn add_teacher(
        &self,
        job: &mut JobBuilder<'_>,
        frozen: &mut FrozenModels,
    ) -> Result<(), Refusal> {
        let keys = job.keys;
        let is_gkd = self.method == Method::Gkd;
        let source = self.cite(if is_gkd { GKD_TEACHER } else { GRPO_TEACHER });
        let mut visiting = Bytes::ZERO;
        let teacher = if teaches_itself(keys, self.release, &self.actor)? {
            frozen.passes.add_because(source, forward_without_adapter(self.actor.id), MICRO_BATCH);
            "actor"
        } else if keys.is_set(TEACHER_PATH) {
            visiting = self.add_teacher_model(job, frozen)?;
            TEACHER.name
        } else if is_gkd && !is_given(keys, "teacher_model_server") {
            frozen.passes.add_because(source, Transition::forward(self.actor.id), MICRO_BATCH);
            "actor"
        } else {
            return Ok(());
        };
        // The teacher's logits stay on the GPU while the student's loss is taken.
        if is_gkd && !keys.flag(LIGER)? {
            job.table_mut(self.actor.id).teacher = Some(teacher.into());
        }
        if is_gkd {
            // The teacher comes and goes between the student's forward and its loss.
            let held = self.divergence_bytes(keys)?.max(visiting);
            add_extra(&mut job.table_mut(self.actor.id).extra_backward, Bytes::ZERO, held);
        }
        Ok(())
    }

    /// What GKD's loss holds beyond the logits that a job counts for any loss with a teacher.
    fn divergence_bytes(&self, keys: &Keys<'_>) -> Result<Bytes, Refusal> {
        if keys.flag(LIGER)? || keys.is_set("gkd_logits_topk") {
            return Ok(Bytes::ZERO);
        }
        // Accelerate casts a model's outputs to fp32, unless DeepSpeed runs it.
        let dtype = if self.actor.sharding.is_zero() { self.dtype } else { Dtype::F32 };
        let vocabulary = self.actor.model.architecture.dimensions.vocabulary;
        let sequences = self.batches.micro_batch_sequences;
        let scored = losses::scored_tokens(keys, self.source, sequences, self.tokens.high)?;
        let held = dtype.bytes(vocabulary) * scored * losses::DIVERGENCE_COPIES.of(keys)?;
        Ok(held - self.dtype.bytes(vocabulary) * self.tokens.high * COUNTED_COPIES)
    }

    /// Returns a rank's weights of a teacher that is on the GPU only for its passes.
    fn add_teacher_model(
        &self,
        job: &mut JobBuilder<'_>,
        frozen: &mut FrozenModels,
    ) -> Result<Bytes, Refusal> {
        let keys = job.keys;
        let uses_deepspeed = self.actor.sharding.is_zero() || keys.is_set("deepspeed");
        if keys.is_set("teacher_deepspeed") && !uses_deepspeed {
            job.warn("`teacher_deepspeed` does nothing unless the student has `deepspeed` too");
        }
        let sharding = if keys.is_set("teacher_deepspeed") && uses_deepspeed {
            preset_sharding(keys, "teacher_deepspeed")?.frozen()
        } else {
            self.actor.sharding.frozen()
        };
        let model = job.find_model(TEACHER.name, TEACHER_PATH)?;
        let id = self.add_frozen(job, &TEACHER, &model, sharding, &mut frozen.load)?;
        if self.method == Method::Gkd && keys.flag("seq_kd")? {
            job.warn("with `seq_kd` the teacher generates too, and its KV cache is not counted");
        }
        if !sharding.streamed {
            job.offer_flag(OFFLOAD_TEACHER);
        }
        let is_offloaded = !sharding.streamed && keys.flag(OFFLOAD_TEACHER)?;
        if is_offloaded {
            frozen.load.add(self.cite(LOAD_TEACHER), Transition::offload(id));
            let onload = Transition::onload(id);
            frozen.passes.add_because(self.cite(TEACHER_MOVES), onload, OFFLOAD_TEACHER);
        }
        let source = self.cite(if self.method == Method::Gkd { GKD_TEACHER } else { GRPO_TEACHER });
        frozen.passes.add_because(source, Transition::forward(id), MICRO_BATCH);
        if !is_offloaded {
            return Ok(Bytes::ZERO);
        }
        frozen.passes.add(self.cite(TEACHER_MOVES), Transition::offload(id));
        let ranks = if sharding.shards_weights() { job.gpus().max(1) } else { 1 };
        Ok(self.dtype.bytes(model.architecture.parameters().div_ceil(ranks.into())))
    }
}

/// Whether the teacher is the adapter's own base. That came in 4.1, once `train_type` was gone.
pub(super) fn teaches_itself(
    keys: &Keys<'_>,
    release: &Swift,
    actor: &Actor,
) -> Result<bool, Refusal> {
    let is_plain_base = actor.lora_rank.is_some() && !is_given(keys, "teacher_adapters");
    let is_recent = !release.is_version_3 && !keys.is_set("train_type");
    if !is_plain_base || !is_recent || !keys.is_set(TEACHER_PATH) {
        return Ok(false);
    }
    let path = keys.value(TEACHER_PATH)?;
    // On shardlock's own command line, ms-swift's `--model` is read as shardlock's.
    let is_given_model = !keys.is_set("model") && path.written() == Some(&actor.model.source);
    Ok(is_given_model || path == keys.value("model")?)
}
