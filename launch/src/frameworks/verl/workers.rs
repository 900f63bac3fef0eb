//! verl's FSDP workers: the actor, the critic, the reference and the older reward model.

use shardlock_job::file::{EntropyName, LogprobName, StrategyName};
use shardlock_model::Dtype;

use super::batches::{Pass, StepBatch};
use super::{V0_6, V0_7, V0_7_1, V0_8, V0_9};
use crate::Refusal;
use crate::recipe::builder::{FoundModel, JobBuilder};
use crate::recipe::keys::Keys;
use crate::recipe::steps::Steps;
use crate::recipe::tunables::{ChangeKind, Override};

const MODEL: &str = "actor_rollout_ref.model";
const ACTOR: &str = "actor_rollout_ref.actor";

/// One model, and how it waits between its uses.
pub(crate) struct Worker {
    pub name: &'static str,
    pub model: FoundModel,
    pub fsdp2: bool,
    pub shards: u32,
    pub lora: bool,
    pub trained: bool,
    pub streamed: bool,
    pub offloads_weights: bool,
    pub offloads_optimizer: bool,
    /// Optimizer steps in one update.
    pub steps: u32,
}

impl Worker {
    /// A frozen model that FSDP streams from the host, which is how verl keeps every such model.
    pub(crate) fn frozen(
        job: &mut JobBuilder<'_>,
        name: &'static str,
        model: FoundModel,
        strategy: &str,
        shards: u32,
    ) -> Result<Self, Refusal> {
        let fsdp2 = job.keys.word(strategy)? == "fsdp2";
        let table = job.table(name);
        table.source = Some(model.source.clone());
        table.strategy = Some(if fsdp2 { StrategyName::Fsdp2 } else { StrategyName::Fsdp1 });
        (table.shards, table.streamed) = (Some(shards), Some(true));
        let (lora, trained, offloads_weights, offloads_optimizer) = Default::default();
        Ok(Self {
            name,
            model,
            fsdp2,
            shards,
            lora,
            trained,
            streamed: true,
            offloads_weights,
            offloads_optimizer,
            steps: 1,
        })
    }

    /// The same model under training, with its offload flags under `prefix`.
    pub(crate) fn training(
        mut self,
        job: &mut JobBuilder<'_>,
        prefix: &str,
        lora_rank: Option<u32>,
    ) -> Result<Self, Refusal> {
        let policy = format!("{prefix}.offload_policy");
        self.streamed = self.fsdp2 && job.keys.flag(&policy)?;
        if self.fsdp2 {
            job.offer(ChangeKind::Layout, &policy, [true]);
        }
        if !self.streamed {
            self.offloads_optimizer = job.switch(&format!("{prefix}.optimizer_offload"))?;
            self.offloads_weights = job.switch(&format!("{prefix}.param_offload"))?;
        }
        (self.trained, self.lora) = (true, lora_rank.is_some());
        let table = job.table(self.name);
        (table.streamed, table.lora_rank) = (self.streamed.then_some(true), lora_rank);
        Ok(self)
    }

    /// Its name, if its weights stay on the card between uses.
    pub(crate) fn resident(&self) -> Option<&'static str> {
        (!self.streamed && !self.offloads_weights).then_some(self.name)
    }

    pub(crate) fn load(&self) -> Steps {
        // Tied weights cannot be built on meta, so every rank reads them.
        let is_tied = !self.model.architecture.ties.is_empty();
        Steps::of(self.name)
            .then(if is_tied { "load M by=all" } else { "load M" })
            .then("shard M")
            .when(self.trained, "build-optimizer M")
            .when(self.offloads_weights, "offload M, trim")
    }

    /// Work that needs only the weights.
    pub(crate) fn pass(&self, work: &str) -> Steps {
        Steps::of(self.name)
            .when(self.offloads_weights, "onload M")
            .then(work)
            .when(self.offloads_weights, "offload M, trim")
    }

    /// The optimizer's state comes back for the whole update, not only for its steps.
    pub(crate) fn update(&self) -> Steps {
        Steps::of(self.name)
            .when(self.offloads_weights, "onload M")
            .when(self.offloads_optimizer, "onload M.optimizer")
            .repeat(self.steps, Steps::of(self.name).then("backward M, step M"))
            .when(self.offloads_weights, "offload M, trim")
            .when(self.offloads_optimizer, "offload M.optimizer")
    }

    pub(super) fn resume(&self) -> Steps {
        self.pass("resume M").when(self.offloads_optimizer, "offload M.optimizer")
    }
}

/// The keys of one trained model.
#[derive(Clone, Copy)]
struct Trained<'a> {
    name: &'static str,
    /// The prefix of its batch settings, of its model's and of its FSDP settings.
    own: &'a str,
    model: &'a str,
    fsdp: &'a str,
}

impl Trained<'_> {
    fn read(
        &self,
        job: &mut JobBuilder<'_>,
        batch: &StepBatch,
        budget: &str,
    ) -> Result<(Worker, Pass), Refusal> {
        let (keys, Self { name, own, model, fsdp }) = (job.keys, *self);
        let path = format!("{model}.path");
        let found = job.model(name, &path)?;
        let shards = shards(job, batch, fsdp)?;
        let rank = lora_rank(job, model)?;
        let mut worker = Worker::frozen(job, name, found, &format!("{own}.strategy"), shards)?
            .training(job, fsdp, rank)?;
        let pass = batch.pass(job, own, fsdp, model)?;
        let update = pass.update(job, own, budget)?;
        worker.steps = update.steps;

        let (dtype, checkpointing) =
            (format!("{fsdp}.model_dtype"), format!("{model}.enable_gradient_checkpointing"));
        // 0.5 reads this key, but its files lack it.
        let halved = Override { added: true, ..Override::new(&dtype, "bf16") };
        job.offer_together(ChangeKind::Precision, [vec![halved]]);
        job.offer(ChangeKind::Layout, &checkpointing, [true]);
        job.blame(&format!("load {name}, shard {name}"), &path);
        job.blame(&format!("step {name}, onload {name}"), "trainer.n_gpus_per_node");
        let defers = keys.release >= V0_9 && update.micro_batches > 1 && shards > 1;
        if defers && rank.is_none() {
            job.assume_deferred_reduction();
        }
        let tokens = job.tokens(update.tokens);
        let table = job.table(name);
        table.dtype = keys.dtype(&dtype)?.or(Some(Dtype::F32));
        (table.tokens, table.micro_batches) = (tokens, Some(update.micro_batches));
        table.sequence_parallel = Some(pass.sequence_parallel);
        table.checkpointing = Some(keys.flag(&checkpointing)?);
        // FSDP1 ignored this until 0.8.
        if worker.fsdp2 || keys.release >= V0_8 {
            table.reshard_after_forward =
                Some(keys.flag(&format!("{fsdp}.reshard_after_forward"))?);
        }
        table.may_defer_reduce = defers.then_some(true);
        table.separate_head = (worker.fsdp2 && keys.release >= V0_9).then_some(true);
        Ok((worker, pass))
    }
}

/// The driver reads Megatron's `lora.rank` too, but FSDP adds an adapter only for `lora_rank`.
fn lora_rank(job: &mut JobBuilder<'_>, model: &str) -> Result<Option<u32>, Refusal> {
    let (keys, own) = (job.keys, format!("{model}.lora_rank"));
    let (rank, megatron) = (keys.positive(&own)?, keys.positive(&format!("{model}.lora.rank"))?);
    if let (None, Some(megatron)) = (rank, megatron) {
        let message = "`lora.rank` is for Megatron; under FSDP, only `lora_rank` adds an adapter";
        job.conflict(message.into(), Override::new(&own, megatron));
    }
    Ok(rank.or(megatron))
}

fn shards(job: &mut JobBuilder<'_>, batch: &StepBatch, fsdp: &str) -> Result<u32, Refusal> {
    let key = format!("{fsdp}.fsdp_size");
    let shards = job.keys.positive(&key)?.map_or(batch.gpus, |size| size.min(batch.gpus));
    if shards < batch.gpus {
        job.offer(ChangeKind::Layout, &key, [-1]);
    }
    Ok(shards)
}

pub(super) fn actor(job: &mut JobBuilder<'_>, batch: &StepBatch) -> Result<Worker, Refusal> {
    let keys = job.keys;
    let fsdp = "actor_rollout_ref.actor.fsdp_config";
    let trained = Trained { name: "actor", own: ACTOR, model: MODEL, fsdp };
    let (worker, pass) = trained.read(job, batch, &format!("{ACTOR}.ppo_max_token_len_per_gpu"))?;
    let forward_tokens = pass.log_probs(job, "actor", "actor_rollout_ref.rollout")?;

    // The engine workers read the flag under `fsdp_config`, which follows the outer one from 0.9 on.
    let [outer, inner] =
        [ACTOR, fsdp].map(|prefix| format!("{prefix}.entropy_from_logits_with_chunking"));
    let chunking = if keys.release == V0_8 || keys.release > V0_8 && keys.is_set(&inner) {
        inner
    } else {
        outer
    };
    let is_chunked = pass.packed && job.switch(&chunking)?;
    let entropy = if is_chunked { EntropyName::Chunked } else { EntropyName::Whole };
    let in_loss = keys.number(&format!("{ACTOR}.entropy_coeff"))? != 0.0
        || keys.flag(&format!("{ACTOR}.calculate_entropy"))?;
    let distils_top_k = keys.flag("distillation.enabled")?
        && keys.word("distillation.distillation_loss.loss_mode")?.contains("topk");
    let logprob = logprob(job)?.or(distils_top_k.then_some(LogprobName::LogSoftmax));
    let is_new = keys.release >= V0_9;
    let table = job.table("actor");
    (table.forward_tokens, table.logprob) = (forward_tokens, logprob);
    table.copies_logits = is_new.then_some(true);
    table.compiled_entropy =
        (pass.packed && keys.flag(&format!("{ACTOR}.use_torch_compile"))?).then_some(true);
    (table.forward_entropy, table.backward_entropy) = (Some(entropy), in_loss.then_some(entropy));
    Ok(worker)
}

fn logprob(job: &JobBuilder<'_>) -> Result<Option<LogprobName>, Refusal> {
    Ok(job.keys.flag(&format!("{MODEL}.use_fused_kernels"))?.then_some(LogprobName::Chunked))
}

pub(super) fn critic(
    job: &mut JobBuilder<'_>,
    batch: &StepBatch,
) -> Result<Option<Worker>, Refusal> {
    let keys = job.keys;
    let is_enabled = match keys.is_set("critic.enable") {
        true => keys.flag("critic.enable")?,
        false => keys.word("algorithm.adv_estimator")? == "gae",
    };
    if !is_enabled {
        return Ok(None);
    }
    let fsdp = if keys.release < V0_8 { "critic.model.fsdp_config" } else { "critic.fsdp" };
    // From 0.9 on the driver trains the critic with its inference budget.
    let budget = if keys.release < V0_9 || !keys.flag("trainer.use_v1")? {
        "critic.ppo_max_token_len_per_gpu"
    } else {
        "critic.ppo_infer_max_token_len_per_gpu"
    };
    let trained = Trained { name: "critic", own: "critic", model: "critic.model", fsdp };
    let (worker, pass) = trained.read(job, batch, budget)?;
    let (sizes, budget) = match keys.release < V0_8 {
        true => ("critic.forward_micro_batch_size", "critic.forward_max_token_len_per_gpu"),
        false => ("critic.ppo_micro_batch_size", "critic.ppo_infer_max_token_len_per_gpu"),
    };
    job.table("critic").forward_tokens =
        pass.forward(job, "critic", ["critic.use_dynamic_bsz", budget, sizes])?;
    Ok(Some(worker))
}

pub(super) fn reference(job: &mut JobBuilder<'_>, batch: &StepBatch) -> Result<Worker, Refusal> {
    let (own, fsdp) = ("actor_rollout_ref.ref", "actor_rollout_ref.ref.fsdp_config");
    // Only the older workers read a path of the reference's own, and only from 0.6 on.
    let has_path = batch.legacy && job.keys.release >= V0_6;
    let model = if has_path { "actor_rollout_ref.ref.model" } else { MODEL };
    let found = job.model("ref", &format!("{model}.path"))?;
    // They shard it as they do the actor.
    let like = if batch.legacy { ACTOR } else { own };
    let shards = shards(job, batch, &format!("{like}.fsdp_config"))?;
    let worker = Worker::frozen(job, "ref", found, &format!("{like}.strategy"), shards)?;
    let pass = batch.pass(job, own, fsdp, MODEL)?;
    let dtype = format!("{fsdp}.model_dtype");
    if job.keys.release >= V0_6 {
        job.offer(ChangeKind::Precision, &dtype, ["bf16"]);
    }
    job.blame("load ref, shard ref", &dtype);
    let is_new = job.keys.release >= V0_9;
    let (dtype, logprob) = (job.keys.dtype(&dtype)?, logprob(job)?);
    let tokens = pass.log_probs(job, "ref", own)?;
    let table = job.table("ref");
    (table.dtype, table.logprob, table.tokens) = (dtype, logprob, tokens);
    table.copies_logits = is_new.then_some(true);
    table.sequence_parallel = Some(pass.sequence_parallel);
    Ok(worker)
}

/// Whether a reward model would be a vLLM server, and not an FSDP worker.
pub(super) fn serves_reward(keys: &Keys<'_>) -> Result<bool, Refusal> {
    Ok(keys.release >= V0_7_1
        || keys.release == V0_7 && keys.flag("reward_model.use_reward_loop")?)
}

pub(super) fn reward(
    job: &mut JobBuilder<'_>,
    batch: &StepBatch,
) -> Result<Option<Worker>, Refusal> {
    if serves_reward(job.keys)? || !job.keys.flag("reward_model.enable")? {
        return Ok(None);
    }
    if job.keys.flag("reward_model.enable_resource_pool")? {
        return Err(job.keys.unmodelled(
            "reward_model.enable_resource_pool",
            "an FSDP reward model on GPUs of its own",
        ));
    }
    let found = job.model("reward", "reward_model.model.path")?;
    let fsdp = "reward_model.model.fsdp_config";
    let shards = shards(job, batch, fsdp)?;
    let worker = Worker::frozen(job, "reward", found, "reward_model.strategy", shards)?;
    let pass = batch.pass(job, "reward_model", fsdp, "reward_model.model")?;
    let sizes = [
        "reward_model.use_dynamic_bsz",
        "reward_model.forward_max_token_len_per_gpu",
        "reward_model.micro_batch_size",
    ];
    let tokens = pass.forward(job, "reward", sizes)?;
    job.blame("load reward, shard reward", "reward_model.model.path");
    let table = job.table("reward");
    (table.tokens, table.sequence_parallel) = (tokens, Some(pass.sequence_parallel));
    Ok(Some(worker))
}
