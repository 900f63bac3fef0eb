//! ms-swift's PPO, which is TRL's. The policy generates for itself, and nothing leaves the GPU.

use shardlock_core::{Bytes, ModelId, Rule, Transition};
use shardlock_job::file::{LogprobName, Range, StrategyName};
use shardlock_model::Dtype;
use shardlock_model::memory::{Settings, working};

use super::frozen::{REFERENCE, REWARD};
use super::releases::LOAD_OTHERS;
use super::{Run, add_extra, sequences};
use crate::Refusal;
use crate::backends::sharding::load_in_place;
use crate::backends::trainer::{Actor, MICRO_BATCH};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::{Citation, Function};
use crate::recipe::lengths::{Tokens, job_count};
use crate::recipe::models::FoundModel;
use crate::recipe::steps::{Steps, forward_without_adapter};
use crate::recipe::translation::StepSize;
use crate::recipe::tunables::{ChangeKind, Override, divisors};

const SCORED_AT_ONCE: &str = "local_rollout_forward_batch_size";
const MINI_BATCHES: &str = "num_mini_batches";
/// The fewest sequences of a mini-batch whose rewards TRL whitens.
const WHITENED_MIN: u64 = 8;

const fn in_trl(function: &'static str) -> Citation {
    Function::new("trl/experimental/ppo/ppo_trainer.py", function).read_in("trl 1.9.0")
}

const INIT: Citation = in_trl("PPOTrainer.__init__");
const TRAIN: Citation = in_trl("PPOTrainer.train");

impl Run<'_> {
    pub(super) fn write_ppo(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        let Actor { id: actor, sharding, lora_rank, .. } = self.actor;
        if sharding.is_fsdp() {
            return Err(keys.unmodelled(self.sharding_key, "PPO under FSDP"));
        }
        if keys.is_set("reward_model.1") {
            return Err(keys.bad("reward_model.1", "PPO takes one reward model"));
        }
        if sharding.strategy == StrategyName::Ddp && lora_rank.is_some() && job.gpus() > 1 {
            job.warn(
                "under DDP, the PPO of TRL 0.29 stops with an AttributeError when it turns an \
                 adapter off; ms-swift's own example uses `--deepspeed zero2`",
            );
        }
        let sequences = self.rank_sequences();
        check_mini_batches(job, sequences)?;
        let epochs = keys.count("num_ppo_epochs")?;
        let all = sequences.saturating_mul(job.gpus().into());
        job.out.step_size = StepSize { sequences: all, epochs: epochs.into() };

        // The value model is a second copy of the reward model, trained as the policy is.
        let path_key =
            if keys.is_set("reward_model.0") { "reward_model.0" } else { "reward_model" };
        let scorer = job.find_model(REWARD.name, path_key)?;
        let id = sharding.add_model(job, "critic", &scorer, self.dtype, self.tokens)?;
        let critic = Actor { id, model: scorer.clone(), sharding, lora_rank };
        critic.describe_training(job, &self.batches, false)?;

        let mut init = Steps::default();
        let mut passes = Steps::default();
        let mut models = vec![(actor, self.actor.model.clone()), (critic.id, scorer.clone())];
        if lora_rank.is_some() {
            passes.add_because(TRAIN, forward_without_adapter(actor), SCORED_AT_ONCE);
        } else {
            let model = job.find_model(REFERENCE.name, "ref_model")?;
            let id = self.add_frozen(job, &REFERENCE, &model, sharding.frozen(), &mut init)?;
            passes.add_because(TRAIN, Transition::forward(id), SCORED_AT_ONCE);
            models.push((id, model));
        }
        init.append(load_in_place(self.cite(LOAD_OTHERS), critic.id, &scorer, self.sharding_key));
        let reward = self.add_frozen(job, &REWARD, &scorer, sharding.frozen(), &mut init)?;
        models.push((reward, scorer.clone()));
        init.append(self.load_actor(job)?);
        for id in [actor, critic.id] {
            init.add(INIT, Transition::BuildOptimizer(id));
        }
        for id in [critic.id, reward] {
            passes.add_because(TRAIN, Transition::forward(id), SCORED_AT_ONCE);
        }

        let mut step = self.add_rollout(job, &models, &scorer)?;
        self.hold_value_activations(job, &scorer);
        step.append(passes);
        step.repeat(epochs, self.update(critic.id));
        job.set_schedule(init, step);
        Ok(())
    }

    /// One backward pass goes through both models, and one optimizer steps both.
    fn update(&self, critic: ModelId) -> Steps {
        let mut steps = Steps::default();
        for id in [critic, self.actor.id] {
            steps.add_because(TRAIN, Transition::backward(id), MICRO_BATCH);
        }
        for id in [critic, self.actor.id] {
            steps.add_because(TRAIN, Transition::Step(id), self.sharding_key);
        }
        steps
    }

    /// Returns the generation. Sizes it and the passes over it, which take several micro-batches at once.
    fn add_rollout(
        &self,
        job: &mut JobBuilder<'_>,
        models: &[(ModelId, FoundModel)],
        scorer: &FoundModel,
    ) -> Result<Steps, Refusal> {
        let sequences = self.rank_sequences();
        let at_once = sequences.min(job.keys.count(SCORED_AT_ONCE)?.into()).max(1);
        job.offer(ChangeKind::Batch, SCORED_AT_ONCE, divisors(at_once));
        let tokens @ Tokens { low, high } = self.lengths.padded(at_once);
        let generation = self.actor.add_generation_of(job, TRAIN, tokens)?;
        self.describe_prefill(job, at_once);

        // `generate` returns fp32 scores for every new token, which stay until the next have come.
        let new_tokens = sequences::completion(job.keys)?.min(self.lengths.longest);
        let vocabulary = self.actor.model.architecture.dimensions.vocabulary;
        let scores = Dtype::F32.bytes(vocabulary) * sequences.saturating_mul(new_tokens);
        for (id, model) in models {
            // These passes return the hidden states of every layer.
            let dimensions = &model.architecture.dimensions;
            let states = self.dtype.bytes(dimensions.hidden) * dimensions.layers.saturating_add(1);
            let table = job.table_mut(*id);
            // Liger has no loss for PPO.
            table.logprob = Some(LogprobName::LogSoftmax);
            table.forward_tokens = Some(Range { low, high });
            table.forward_micro_batches = Some(job_count(sequences.div_ceil(at_once)));
            add_extra(&mut table.extra_forward, states * low, states * high + scores);
            if table.checkpointing.is_some() {
                add_extra(&mut table.extra_backward, Bytes::ZERO, scores);
            }
        }
        let is_zero3 = self.actor.sharding.strategy == StrategyName::Zero3;
        let gathers = is_zero3 && job.keys.flag("ds3_gather_for_generation")?;
        let value_weights =
            if gathers { self.dtype.bytes(value_model(scorer).parameters()) } else { Bytes::ZERO };
        // Beside the last step's scores, the new ones are held twice while they are stacked.
        let extra = &mut job.table_mut(self.actor.id).extra_generate;
        add_extra(extra, value_weights, value_weights + scores * 3);
        Ok(generation.generate)
    }

    /// The value model's activations are held while the policy's are made and used.
    fn hold_value_activations(&self, job: &mut JobBuilder<'_>, scorer: &FoundModel) {
        let architecture = value_model(scorer);
        let held = |tokens| {
            let mut settings = Settings::default();
            settings.storage = self.dtype;
            settings.trained = true;
            settings.lora_rank = self.actor.lora_rank.unwrap_or(0);
            settings.checkpointing = false;
            settings.backward_tokens = tokens;
            working(&architecture, &settings).backward
        };
        let Range { low, high } = job.token_range(self.tokens);
        add_extra(&mut job.table_mut(self.actor.id).extra_backward, held(low), held(high));
    }
}

fn value_model(scorer: &FoundModel) -> shardlock_model::Architecture {
    scorer.architecture.with_value_head()
}

fn check_mini_batches(job: &mut JobBuilder<'_>, sequences: u64) -> Result<(), Refusal> {
    let count = u64::from(job.keys.count(MINI_BATCHES)?);
    if !sequences.is_multiple_of(count) {
        let message =
            format!("a rank's {sequences} sequences do not divide into {count} mini-batches");
        job.add_fault(Rule::Indivisible, message, Override::new(MINI_BATCHES, 1));
    }
    let each = sequences / count;
    if job.keys.flag("whiten_rewards")? && each < WHITENED_MIN {
        let message = format!(
            "whitening needs {WHITENED_MIN} sequences in a rank's mini-batch, which has {each}"
        );
        job.add_conflict(message, Override::new("whiten_rewards", false));
    }
    Ok(())
}
