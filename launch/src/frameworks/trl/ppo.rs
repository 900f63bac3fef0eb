//! PPO's value model, and the loop that trains it in one backward with the policy.

use shardlock_core::{Bytes, ModelId, Rule, Transition};
use shardlock_job::file::{Memory, Range};
use shardlock_model::Dtype;
use shardlock_model::memory::{Settings, working};

use super::Run;
use super::frozen::reward_keys;
use super::logits::add_to_backward;
use crate::Refusal;
use crate::backends::trainer::{ACCUMULATION, MICRO_BATCH, PREPARE};
use crate::recipe::builder::JobBuilder;
use crate::recipe::lengths::Tokens;
use crate::recipe::models::FoundModel;
use crate::recipe::steps::Steps;
use crate::recipe::tunables::{ChangeKind, Override, divisors};

const VALUE_MODEL: &str = "value_model_name_or_path";
pub(super) const ROLLOUT_BATCH: &str = "local_rollout_forward_batch_size";
const MINI_BATCHES: &str = "num_mini_batches";
/// PPO whitens the rewards of no fewer sequences than this.
const WHITENED_MIN: u64 = 8;

impl Run<'_> {
    pub(super) fn add_ppo_update(
        &self,
        job: &mut JobBuilder<'_>,
        init: &mut Steps,
    ) -> Result<Steps, Refusal> {
        let keys = job.keys;
        self.require_whole_mini_batches(job)?;
        // TRL's examples start the value model from the reward model.
        let given = keys.is_set(VALUE_MODEL).then(|| VALUE_MODEL.to_owned());
        let key =
            given.or(reward_keys(keys).pop()).ok_or_else(|| keys.missing("reward_model_path"))?;
        let model = job.find_model("critic", &key)?;
        let (actor, sharding) = (self.actor.id, self.actor.sharding);
        let loaded = self.release.stored_dtype(job, &model, sharding)?;
        let dtype = if sharding.is_fsdp() { Dtype::F32 } else { loaded };
        let tokens = self.workload.micro_batch();
        let critic = sharding.add_model(job, "critic", &model, dtype, tokens)?;
        let policy = job.table_mut(actor).clone();
        let table = job.table_mut(critic);
        table.quantization = None;
        table.checkpointing = policy.checkpointing;
        table.compute_dtype = policy.compute_dtype;
        table.fused_optimizer = policy.fused_optimizer;
        table.micro_batches = policy.micro_batches;
        table.may_defer_reduce = policy.may_defer_reduce;
        self.describe_rollout(job, &model)?;

        init.append(self.load_trained_value_model(job, critic, &model, &key)?);
        init.add(PREPARE, Transition::BuildOptimizer(critic));
        let source = self.sources.log_probs;
        let mut epoch = Steps::default();
        for model in [critic, actor] {
            epoch.add_because(source, Transition::backward(model), MICRO_BATCH);
        }
        epoch.add_because(source, Transition::Step(critic), key.as_str());
        epoch.add_because(source, Transition::Step(actor), self.model_key);
        let mut steps = Steps::default();
        steps.add_because(source, Transition::forward(critic), ROLLOUT_BATCH);
        steps.repeat(keys.count("num_ppo_epochs")?, epoch);
        Ok(steps)
    }

    fn load_trained_value_model(
        &self,
        job: &JobBuilder<'_>,
        critic: ModelId,
        model: &FoundModel,
        key: &str,
    ) -> Result<Steps, Refusal> {
        let architecture = model.architecture.with_value_head().into();
        let model = FoundModel { architecture, ..model.clone() };
        let mut steps = self.load_trained(job, critic, &model, key)?;
        if !self.is_placed_before_engine() {
            steps.add_because(PREPARE, Transition::Shard(critic), key);
        }
        Ok(steps)
    }

    /// Adds what PPO holds beyond each model's own passes.
    fn describe_rollout(
        &self,
        job: &mut JobBuilder<'_>,
        value: &FoundModel,
    ) -> Result<(), Refusal> {
        let (keys, workload) = (job.keys, &self.workload);
        let all = workload.batches.generated_sequences();
        job.offer(ChangeKind::Batch, ROLLOUT_BATCH, divisors(all));
        // Generation keeps the fp32 scores of every new token, until the next one replaces them.
        let may_stop = keys.is_set("stop_token") || keys.is_set("stop_token_id");
        let new_tokens = Tokens {
            low: if may_stop { 1 } else { workload.completion },
            high: workload.completion,
        };
        let dimensions = &self.actor.model.architecture.dimensions;
        let scores =
            |tokens: u64| Dtype::F32.bytes(dimensions.vocabulary) * all.saturating_mul(tokens);
        let scores = [scores(new_tokens.low), scores(new_tokens.high)];
        let range = |[low, high]: [Bytes; 2]| Some(Range { low: Memory(low), high: Memory(high) });
        let beside = |[low, high]: [Bytes; 2]| range([scores[0] + low, scores[1] + high]);

        let at_once = workload.tokens(self.sequences_at_once(keys)?);
        let completions = workload.completion_tokens(self.sequences_at_once(keys)?);
        let forward = job.token_range(Tokens { low: at_once.low.min(completions), ..at_once });
        // Every pass returns the hidden states of all its layers.
        let states = Dtype::Bf16.bytes(dimensions.hidden) * (dimensions.layers + 1);
        for table in job.out.file.models.values_mut() {
            table.forward_tokens = Some(forward);
            table.extra_forward = beside([states * forward.low, states * forward.high]);
            if table.micro_batches.is_some() {
                add_to_backward(table, scores);
            }
        }

        // The value model's activations wait while the policy's loss is differentiated.
        let table = job.table_mut(self.actor.id);
        let mut settings = Settings::default();
        settings.checkpointing = table.checkpointing == Some(true);
        settings.compute = table.compute_dtype.unwrap_or(settings.compute);
        let (tokens, value) =
            (table.tokens.unwrap_or_default(), value.architecture.with_value_head());
        add_to_backward(
            table,
            [tokens.low, tokens.high].map(|tokens| {
                settings.backward_tokens = tokens;
                working(&value, &settings).backward
            }),
        );
        // The last micro-batch's logits and their softmax are still there.
        let stale = self.logit_bytes(Dtype::F32, tokens.high) * 2;
        add_to_backward(table, [Bytes::ZERO, stale]);
        // The scores are stacked and then padded, and the last generation's are still there.
        table.extra_generate = range([scores[0] * 2, scores[1] * 3]);
        Ok(())
    }

    fn require_whole_mini_batches(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        let keys = job.keys;
        let parts = u64::from(keys.count(MINI_BATCHES)?);
        let micro_batch = self.workload.batches.micro_batch_sequences;
        job.require_multiple(ACCUMULATION, micro_batch, parts, |all| {
            format!("a rank's batch of {all} sequences does not divide into {parts} mini-batches")
        })?;
        let each = self.workload.batches.generated_sequences() / parts;
        if keys.flag("whiten_rewards")? && each < WHITENED_MIN {
            let message =
                format!("whitening takes {WHITENED_MIN} sequences, and a mini-batch has {each}");
            job.add_fault(Rule::ModeConflict, message, Override::new("whiten_rewards", false));
        }
        Ok(())
    }
}
