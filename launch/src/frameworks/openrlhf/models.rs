//! The models under DeepSpeed: how each is held, and its work in a step.

use shardlock_core::{ModelId, Part, Rule, SaveMode, Transition};
use shardlock_job::file::{EntropyName, LogprobName, Range, StrategyName, ZeroTable};
use shardlock_model::Dtype;

use super::batches::{Batch, require_whole_micro_batches};
use super::names::{self, Flags, Name};
use super::placement::{Place, Placement};
use super::releases;
use crate::Refusal;
use crate::backends::sharding::load_in_place;
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Citation;
use crate::recipe::images::Images;
use crate::recipe::models::FoundModel;
use crate::recipe::steps::{Steps, load_on_every_rank};
use crate::recipe::tunables::ChangeKind;

pub(super) struct Model {
    pub id: ModelId,
    pub found: FoundModel,
    /// The micro-batches that it works on side by side.
    pub ranks: u64,
}

pub(super) struct Models<'a> {
    flags: Flags<'a>,
    batch: &'a Batch,
    stage: u32,
    pub actor: Model,
    reference: Option<Model>,
    critic: Option<Model>,
    reward: Option<Model>,
    /// An optimizer's state is on the host between updates.
    sleeps: bool,
}

impl<'a> Models<'a> {
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        flags: Flags<'a>,
        placement: &Placement,
        batch: &'a Batch,
    ) -> Result<Self, Refusal> {
        let stage = stage(job, flags)?;
        let actor_ranks = batch.data_parallel(job, flags, placement.actor.gpus);
        let builder = Builder { flags, batch, stage, actor_ranks };
        let actor = builder.add(job, "actor", names::ACTOR, placement.actor)?;
        builder.describe_trained(job, &actor)?;
        builder.describe_actor(job, &actor)?;

        let mut add = |name, source, place: Option<Place>| {
            place.map(|place| builder.add(job, name, source, place)).transpose()
        };
        let reference = add("ref", names::ACTOR, placement.reference)?;
        let critic_source = if flags.is_set(names::CRITIC) {
            names::CRITIC
        } else if placement.reward.is_some() {
            names::REWARD
        } else {
            names::ACTOR
        };
        let critic = add("critic", critic_source, placement.critic)?;
        let reward = add("reward", names::REWARD, placement.reward)?;
        if let Some(critic) = &critic {
            builder.describe_trained(job, critic)?;
        }
        if let Some(reference) = &reference {
            builder.describe_head(job, reference)?;
            builder.describe_frozen(job, reference, names::REFERENCE_OFFLOAD)?;
        }
        if let Some(reward) = &reward {
            builder.describe_frozen(job, reward, names::REWARD_OFFLOAD)?;
        }
        if let Some(images) = flags.positive(names::IMAGES)?.filter(|_| actor.found.has_tower()) {
            let frozen = flags.is_on(names::FROZEN_TOWER)?;
            job.count_images(Images {
                per_prompt: Some(images.into()),
                frozen,
                ..Images::default()
            })?;
        }

        let sleeps = flags.is_on(names::TRAINER_SLEEP)? && !flags.is_on(names::ADAM_OFFLOAD)?;
        if placement.critic.is_some_and(|critic| critic.beside.is_some())
            && flags.release.wakes_weights_alone
            && !flags.is_on(names::TRAINER_SLEEP)?
        {
            let message = "unless they sleep, the actor and the critic train at the same time on \
                           the same GPUs, and only one's pass is counted";
            let fix = flags.set(names::TRAINER_SLEEP, true);
            job.add_possible_fault(Rule::GpuOverBudget, message.into(), fix);
        }
        let knows_images = flags.keys.has(flags.key(names::IMAGES));
        if knows_images && actor.found.has_tower() && flags.is_on(names::LIGER)? {
            let message = "Liger's kernels cannot load a model with a vision tower";
            job.add_conflict(message.into(), flags.set(names::LIGER, false));
        }
        let shares_gpus = placement.engines.is_some_and(|engines| engines.beside.is_some());
        if shares_gpus && (stage == 3 || flags.release.sleeps_at_any_stage) {
            job.offer_flag(flags.key(names::TRAINER_SLEEP));
        }
        job.offer_flag(flags.key(names::ADAM_OFFLOAD));
        job.offer_flag(flags.key(names::CHECKPOINTING));
        if batch.is_packed && placement.engines.is_some() {
            job.offer_sequence_parallel(flags.key(names::RING), placement.actor.gpus);
        }
        Ok(Self { flags, batch, stage, actor, reference, critic, reward, sleeps })
    }

    /// ZeRO 3 divides a model as it is built. At the other stages every rank reads all of it.
    pub(super) fn load(&self) -> Steps {
        let source = self.flags.release.cite(releases::BUILD);
        let key = self.flags.key(names::STAGE);
        let mut steps = Steps::default();
        let trained = [(Some(&self.actor), true), (self.critic.as_ref(), true)];
        let frozen = [(self.reference.as_ref(), false), (self.reward.as_ref(), false)];
        let [actor, critic] = trained;
        for (model, is_trained) in [actor].into_iter().chain(frozen).chain([critic]) {
            let Some(model) = model else { continue };
            if self.stage == 3 {
                steps.append(load_in_place(source, model.id, &model.found, key));
            } else {
                steps.add_because(source, load_on_every_rank(model.id), key);
                steps.add_because(source, Transition::Shard(model.id), key);
            }
            if is_trained {
                steps.add(source, Transition::BuildOptimizer(model.id));
                self.sleep(&mut steps, source, model);
            }
        }
        steps
    }

    /// Each process gives its cache back before the next one's pass.
    pub(super) fn score(&self) -> Steps {
        let source = self.flags.release.cite(releases::SCORE);
        let Self { reward, actor, critic, reference, .. } = self;
        let mut steps = Steps::default();
        for model in reward.iter().chain([actor]).chain(critic).chain(reference) {
            steps.add_because(source, Transition::forward(model.id), self.batch.forward_key);
            steps.add(source, Transition::Trim);
        }
        steps
    }

    pub(super) fn update(&self) -> Steps {
        let source = self.flags.release.in_driver("ppo_train");
        let offload_key = self.flags.key(names::ADAM_OFFLOAD);
        let mut steps = Steps::default();
        for model in self.critic.iter().chain([&self.actor]) {
            if self.sleeps {
                let onload = Transition::onload(model.id.part(Part::Optimizer));
                steps.add_because(source, onload, offload_key);
            }
            let mut one = Steps::default();
            one.add_because(source, Transition::backward(model.id), self.batch.train_key);
            one.add_because(source, Transition::Step(model.id), offload_key);
            steps.repeat(self.batch.optimizer_steps, one);
            self.sleep(&mut steps, source, model);
            steps.add(source, Transition::Trim);
        }
        steps
    }

    pub(super) fn save(&self) -> Steps {
        let source = self.flags.release.in_driver("save_logs_and_checkpoints");
        let mut steps = Steps::default();
        for model in [&self.actor].into_iter().chain(&self.critic) {
            steps.add(source, Transition::Save { model: model.id, mode: SaveMode::Blocking });
        }
        steps
    }

    /// The 16-bit weights stay on the GPU.
    fn sleep(&self, steps: &mut Steps, source: Citation, model: &Model) {
        if self.sleeps {
            let offload = Transition::offload(model.id.part(Part::Optimizer));
            steps.add_because(source, offload, self.flags.key(names::TRAINER_SLEEP));
        }
    }
}

/// The stage of ZeRO.
fn stage(job: &mut JobBuilder<'_>, flags: Flags<'_>) -> Result<u32, Refusal> {
    let key = flags.key(names::STAGE);
    let stage = match flags.word(names::STAGE)?.as_str() {
        "0" => return Err(flags.keys.unmodelled(key, "DeepSpeed without ZeRO")),
        "1" => 1,
        "2" => 2,
        "3" => 3,
        _ => return Err(flags.keys.bad(key, "expected 1, 2 or 3")),
    };
    if flags.is_set(names::ENGINES) {
        job.offer(ChangeKind::Layout, key, stage..=3);
    }
    Ok(stage)
}

/// What the tables of all the models are written from.
#[derive(Clone, Copy)]
struct Builder<'a> {
    flags: Flags<'a>,
    batch: &'a Batch,
    stage: u32,
    actor_ranks: u64,
}

impl Builder<'_> {
    fn add(
        self,
        job: &mut JobBuilder<'_>,
        role: &str,
        source: Name,
        place: Place,
    ) -> Result<Model, Refusal> {
        let Self { flags, batch, .. } = self;
        let key = flags.key(source);
        if flags.keys.setting(key).value.contains(',') {
            return Err(flags.keys.unmodelled(key, "several reward models"));
        }
        let found = job.find_model(role, key)?;
        let id = job.add_model(role)?;
        let is_actor = role == "actor";
        let ranks =
            if is_actor { self.actor_ranks } else { batch.data_parallel(job, flags, place.gpus) };
        batch.describe_forward(job, id, ranks, self.actor_ranks)?;
        if place.beside.is_none() && !is_actor {
            job.add_pool(id, place.gpus);
        }
        let is_eager = self.has_eager_attention()?;
        let row = batch.lengths.padded(1);
        let dtype = self.dtype()?;
        let table = job.table_mut(id);
        if let Some(host) = place.beside {
            table.pool = (host != "actor").then(|| host.to_owned());
            table.own_process = Some(true);
        }
        table.source = Some(found.source.clone());
        table.dtype = Some(dtype);
        table.compute_dtype = Some(dtype);
        table.strategy = Some(match self.stage {
            1 => StrategyName::Zero1,
            2 => StrategyName::Zero2,
            _ => StrategyName::Zero3,
        });
        table.shards = Some(place.gpus);
        table.eager_attention = is_eager.then_some(true);
        table.sequence_length = is_eager.then_some(Range { low: row.low, high: row.high });
        Ok(Model { id, found, ranks })
    }

    fn dtype(self) -> Result<Dtype, Refusal> {
        let keys = self.flags.keys;
        if keys.has("bf16") {
            let is_on = keys.flag("bf16")?;
            return if is_on {
                Ok(Dtype::Bf16)
            } else {
                Err(keys.unmodelled("bf16", "training in fp32"))
            };
        }
        match self.flags.word(names::DTYPE)?.as_str() {
            "bf16" => Ok(Dtype::Bf16),
            "fp16" => Ok(Dtype::F16),
            _ => Err(keys.bad(self.flags.key(names::DTYPE), "expected bf16 or fp16")),
        }
    }

    /// Packing turns flash attention on.
    fn has_eager_attention(self) -> Result<bool, Refusal> {
        let Self { flags, batch, .. } = self;
        let is_eager = if flags.keys.has("flash_attn") && !flags.is_set(names::ATTENTION) {
            !flags.keys.flag("flash_attn")?
        } else {
            flags.word(names::ATTENTION)? == "eager"
        };
        Ok(is_eager && !batch.is_packed)
    }

    fn describe_trained(self, job: &mut JobBuilder<'_>, model: &Model) -> Result<(), Refusal> {
        let flags = self.flags;
        self.batch.describe_update(job, flags, model.id, model.ranks)?;
        let lora_rank = flags.positive(names::LORA_RANK)?;
        if lora_rank.is_some() {
            let key = flags.key(names::LORA_TARGETS);
            match flags.keys.optional(key) {
                Ok(Some(one)) if flags.keys.settings.under(key).next().is_none() => {
                    job.set_named_lora_targets(
                        model.id,
                        &model.found,
                        [(one, flags.keys.setting(key))],
                    );
                }
                _ => job.set_lora_targets(model.id, &model.found, key)?,
            }
        }
        // Nothing fills in the `auto` of its DeepSpeed settings, so DeepSpeed's defaults count.
        let mut zero = ZeroTable::default();
        zero.overlap_comm = flags.is_on(names::OVERLAP)?.then_some(true);
        let has_dropout = lora_rank.is_some() && flags.number(names::LORA_DROPOUT)? > 0.0;
        let table = job.table_mut(model.id);
        table.zero = Some(zero);
        table.lora_rank = lora_rank;
        table.lora_dropout = has_dropout.then_some(true);
        table.checkpointing = Some(flags.is_on(names::CHECKPOINTING)?);
        table.streamed_optimizer = flags.is_on(names::ADAM_OFFLOAD)?.then_some(true);
        table.fused_optimizer = Some(true);
        Ok(())
    }

    fn describe_actor(self, job: &mut JobBuilder<'_>, actor: &Model) -> Result<(), Refusal> {
        let flags = self.flags;
        self.describe_head(job, actor)?;
        if !flags.is_set(names::ENTROPY) {
            return Ok(());
        }
        if flags.number(names::ENTROPY)? == 0.0 {
            let setting = flags.keys.setting(flags.key(names::ENTROPY));
            job.warn(format!(
                "{setting} still logs the entropy, whose compiled kernel is not counted"
            ));
        } else {
            job.table_mut(actor.id).backward_entropy = Some(EntropyName::Whole);
        }
        Ok(())
    }

    /// What the actor and the reference share.
    fn describe_head(self, job: &mut JobBuilder<'_>, model: &Model) -> Result<(), Refusal> {
        let table = job.table_mut(model.id);
        table.logprob = Some(LogprobName::Upcast);
        table.scales_logits = Some(self.flags.number(names::TEMPERATURE)? != 1.0);
        table.fused_layers = self.flags.is_on(names::LIGER)?.then_some(true);
        Ok(())
    }

    /// Below ZeRO 3 a frozen model is whole on each GPU, and its offload does nothing.
    fn describe_frozen(
        self,
        job: &mut JobBuilder<'_>,
        model: &Model,
        offload: Name,
    ) -> Result<(), Refusal> {
        let flags = self.flags;
        // DeepSpeed is given the batch of a frozen model too, even under a budget of tokens.
        require_whole_micro_batches(job, flags, model.ranks)?;
        let offloads = flags.is_on(offload)?;
        if self.stage == 3 {
            job.offer_flag(flags.key(offload));
            let table = job.table_mut(model.id);
            table.streamed = offloads.then_some(true);
            table.zero = Some(ZeroTable::default());
            return Ok(());
        }
        if offloads {
            let setting = flags.keys.setting(flags.key(offload));
            job.warn(format!("{setting} does nothing below ZeRO 3"));
        }
        let table = job.table_mut(model.id);
        table.strategy = Some(StrategyName::Ddp);
        table.shards = None;
        Ok(())
    }
}
