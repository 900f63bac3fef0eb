//! TRL's reference and reward models.

use shardlock_core::{ModelId, Role, Transition};
use shardlock_job::file::StrategyName;

use super::Run;
use super::trainers::Trainer;
use crate::Refusal;
use crate::backends::sharding::{Sharding, load_in_place};
use crate::backends::trainer::{FrozenModels, MICRO_BATCH};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Function;
use crate::recipe::keys::Keys;
use crate::recipe::steps::{Steps, forward_without_adapter};

const REFERENCE: &str = "ref_model_name_or_path";
pub(super) const SYNC_REFERENCE: &str = "sync_ref_model";
const MIX: Function =
    Function::new("trl/trainer/callbacks.py", "SyncRefModelCallback.sync_target_model");

impl Run<'_> {
    pub(super) fn add_frozen_models(
        &self,
        job: &mut JobBuilder<'_>,
    ) -> Result<FrozenModels, Refusal> {
        let mut frozen = FrozenModels::default();
        if self.trainer.has_teacher() {
            self.add_teacher(job, &mut frozen)?;
        } else if self.trainer != Trainer::AsyncGrpo && self.has_kl(job.keys)? {
            self.add_reference(job, &mut frozen)?;
        }
        for (key, number) in reward_keys(job.keys).iter().zip(1..) {
            let name = if number == 1 { "reward".to_owned() } else { format!("reward{number}") };
            self.add_reward_model(job, &name, key, &mut frozen)?;
        }
        Ok(frozen)
    }

    pub(super) fn has_kl(&self, keys: &Keys<'_>) -> Result<bool, Refusal> {
        let is_always = !self.trainer.has_groups() || self.release.always_has_reference;
        Ok(is_always || keys.number("beta")? != 0.0)
    }

    fn add_reference(
        &self,
        job: &mut JobBuilder<'_>,
        frozen: &mut FrozenModels,
    ) -> Result<(), Refusal> {
        let (source, sharding) = (self.sources.log_probs, self.actor.sharding);
        let is_given = job.keys.is_set(REFERENCE);
        let is_loaded_anyway = self.trainer == Trainer::Grpo
            && self.release.loads_sharded_reference
            && sharding.shards_weights();
        if self.actor.lora_rank.is_some() && !is_given && !is_loaded_anyway {
            frozen.passes.add_because(source, forward_without_adapter(self.actor.id), MICRO_BATCH);
            return Ok(());
        }
        let key = if is_given { REFERENCE } else { self.model_key };
        let model = job.find_model("ref", key)?;
        let dtype = self.release.stored_dtype(job, &model, sharding)?;
        let is_sharded_by_fsdp =
            self.trainer != Trainer::Ppo && self.release.shards_reference_by_fsdp;
        let sharding = if is_sharded_by_fsdp { sharding.frozen() } else { self.zero_or_whole() };
        let id = sharding.add_model(job, "ref", &model, dtype, self.workload.tokens(1))?;
        self.describe_passes(job, id)?;
        // FSDP2 wraps the reference as one unit, so a pass gathers all of it.
        if sharding.strategy == StrategyName::Fsdp2 {
            job.table_mut(id).single_unit = Some(true);
        }
        frozen.load.append(load_in_place(self.sources.init, id, &model, key));
        frozen.passes.add_because(source, Transition::forward(id), MICRO_BATCH);
        frozen.reference = Some(id);
        Ok(())
    }

    fn add_reward_model(
        &self,
        job: &mut JobBuilder<'_>,
        name: &str,
        key: &str,
        frozen: &mut FrozenModels,
    ) -> Result<(), Refusal> {
        let model = job.find_model("reward", key)?;
        let dtype = self.release.stored_dtype(job, &model, self.actor.sharding)?;
        // It takes all that a rank has generated in one pass, and none of it is cut short.
        let tokens = self.workload.lengths.padded(self.sequences_at_once(job.keys)?);
        let id = self.zero_or_whole().add_model(job, name, &model, dtype, tokens)?;
        let table = job.table_mut(id);
        self.describe_rows(table);
        table.quantization = None;
        table.role = (name != "reward").then(|| Role::Reward.name().into());
        frozen.load.add_because(self.sources.init, Transition::Shard(id), key);
        frozen.load.add_because(self.sources.init, Transition::Fill(id), key);
        frozen.rewards.add_because(self.sources.rewards, Transition::forward(id), MICRO_BATCH);
        Ok(())
    }

    /// The sharding of a frozen model that only DeepSpeed divides.
    pub(super) fn zero_or_whole(&self) -> Sharding {
        let sharding = self.actor.sharding;
        if sharding.is_zero() { sharding.frozen() } else { Sharding::of(StrategyName::Ddp) }
    }

    /// Now and then the actor is mixed into the reference. Under ZeRO-3 that gathers both whole.
    pub(super) fn reference_sync(
        &self,
        job: &JobBuilder<'_>,
        reference: ModelId,
    ) -> Result<Steps, Refusal> {
        let mut steps = Steps::default();
        let is_zero3 = self.actor.sharding.strategy == StrategyName::Zero3;
        if is_zero3 && self.trainer.has_groups() && job.keys.flag(SYNC_REFERENCE)? {
            let (source, both) = (MIX.read_in(self.release.read_in), [self.actor.id, reference]);
            let mut mix = Steps::default();
            for transition in
                both.map(Transition::Gather).into_iter().chain(both.map(Transition::Reshard))
            {
                mix.add_because(source, transition, SYNC_REFERENCE);
            }
            steps.maybe(mix);
        }
        Ok(steps)
    }
}

/// The keys of the reward models' paths.
pub(super) fn reward_keys(keys: &Keys<'_>) -> Vec<String> {
    let listed = "reward_model_name_or_path";
    let mut all: Vec<String> = keys.settings.under(listed).map(|(key, _)| key.into()).collect();
    if all.is_empty() {
        all.extend(
            [listed, "reward_model_path"]
                .into_iter()
                .find(|key| keys.is_set(key))
                .map(String::from),
        );
    }
    all
}
