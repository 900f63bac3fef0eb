//! ms-swift's reference, reward model and teacher.

use shardlock_core::{ModelId, Transition};

use super::releases::{
    GKD_TEACHER, GRPO_TEACHER, LOAD_REFERENCE, LOAD_REWARD, LOAD_TEACHER, LOG_PROBS, REWARDS,
    TEACHER_MOVES,
};
use super::{Run, preset_sharding};
use crate::Refusal;
use crate::backends::sharding::{Sharding, load_in_place};
use crate::backends::trainer::{Algorithm, FrozenModels, MICRO_BATCH};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Function;
use crate::recipe::steps::{Steps, forward_without_adapter};

const OFFLOAD_TEACHER: &str = "offload_teacher_model";

/// One kind of frozen model.
struct Role {
    name: &'static str,
    path_key: &'static str,
    loaded_in: Function,
}

const REFERENCE: Role = Role { name: "ref", path_key: "ref_model", loaded_in: LOAD_REFERENCE };
const REWARD: Role = Role { name: "reward", path_key: "reward_model", loaded_in: LOAD_REWARD };
const TEACHER: Role = Role { name: "teacher", path_key: "teacher_model", loaded_in: LOAD_TEACHER };

impl Run<'_> {
    pub(super) fn add_frozen_models(
        &self,
        job: &mut JobBuilder<'_>,
    ) -> Result<FrozenModels, Refusal> {
        let keys = job.keys;
        if keys.settings.under(REWARD.path_key).next().is_some() {
            return Err(keys.unmodelled("reward_model.1", "more than one reward model"));
        }
        let sharding = self.actor.sharding.frozen();
        let has_kl = self.algorithm == Algorithm::Grpo && keys.number("beta")? != 0.0;
        let has_adapter = self.actor.lora_rank.is_some();
        let mut frozen = FrozenModels::default();
        if has_kl && !has_adapter {
            let id = self.add_frozen(job, &REFERENCE, sharding, &mut frozen.load)?;
            frozen.passes.add_because(self.cite(LOG_PROBS), Transition::forward(id), MICRO_BATCH);
            frozen.reference = Some(id);
        } else if has_kl {
            let forward = forward_without_adapter(self.actor.id);
            frozen.passes.add_because(self.cite(LOG_PROBS), forward, MICRO_BATCH);
        }
        if keys.is_set(REWARD.path_key) {
            let id = self.add_frozen(job, &REWARD, sharding, &mut frozen.load)?;
            frozen.rewards.add_because(self.cite(REWARDS), Transition::forward(id), MICRO_BATCH);
        }
        if keys.is_set(TEACHER.path_key) {
            self.add_teacher(job, &mut frozen)?;
        }
        Ok(frozen)
    }

    fn add_frozen(
        &self,
        job: &mut JobBuilder<'_>,
        role: &Role,
        sharding: Sharding,
        load: &mut Steps,
    ) -> Result<ModelId, Refusal> {
        let model = job.find_model(role.name, role.path_key)?;
        let id = sharding.add_model(job, role.name, &model, self.dtype, self.tokens)?;
        job.table_mut(id).forward_micro_batches = Some(self.batches.forward_count());
        super::set_sequence_parallel(job, id)?;
        load.append(load_in_place(self.cite(role.loaded_in), id, &model, self.sharding_key));
        Ok(id)
    }

    fn add_teacher(
        &self,
        job: &mut JobBuilder<'_>,
        frozen: &mut FrozenModels,
    ) -> Result<(), Refusal> {
        let keys = job.keys;
        let sharding = if keys.is_set("teacher_deepspeed") {
            preset_sharding(keys, "teacher_deepspeed")?.frozen()
        } else {
            self.actor.sharding.frozen()
        };
        let id = self.add_frozen(job, &TEACHER, sharding, &mut frozen.load)?;
        if !sharding.streamed {
            job.offer_flag(OFFLOAD_TEACHER);
        }
        let is_offloaded = !sharding.streamed && keys.flag(OFFLOAD_TEACHER)?;
        let is_gkd = self.algorithm == Algorithm::Gkd;
        if is_offloaded {
            frozen.load.add(self.cite(LOAD_TEACHER), Transition::offload(id));
            let onload = Transition::onload(id);
            frozen.passes.add_because(self.cite(TEACHER_MOVES), onload, OFFLOAD_TEACHER);
        }
        let source = self.cite(if is_gkd { GKD_TEACHER } else { GRPO_TEACHER });
        frozen.passes.add_because(source, Transition::forward(id), MICRO_BATCH);
        if is_offloaded {
            frozen.passes.add(self.cite(TEACHER_MOVES), Transition::offload(id));
        }
        // The teacher's logits stay on the GPU while the student's loss is taken.
        if is_gkd && !keys.flag("use_liger_kernel")? {
            job.table_mut(self.actor.id).teacher = Some(TEACHER.name.into());
        }
        Ok(())
    }
}
