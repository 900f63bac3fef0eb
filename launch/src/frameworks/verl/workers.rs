//! verl's FSDP workers: the actor, the critic, the reference and the older reward model.

use shardlock_job::file::{EntropyName, LogprobName, StrategyName};
use shardlock_model::Dtype;

use super::batches::{Batch, Pass};
use super::{V0_6, V0_7, V0_7_1, V0_8, V0_9};
use crate::Refusal;
use crate::recipe::draft::{Draft, Found};
use crate::recipe::keys::Keys;
use crate::recipe::levers::{Edit, Kind};
use crate::recipe::order::Order;

const MODEL: &str = "actor_rollout_ref.model";
const ACTOR: &str = "actor_rollout_ref.actor";

/// One model, and how it waits between its uses.
pub(crate) struct Worker {
    pub name: &'static str,
    pub model: Found,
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
        draft: &mut Draft<'_>,
        name: &'static str,
        model: Found,
        strategy: &str,
        shards: u32,
    ) -> Result<Self, Refusal> {
        let fsdp2 = draft.keys.word(strategy)? == "fsdp2";
        let table = draft.table(name);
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
        draft: &mut Draft<'_>,
        prefix: &str,
        lora_rank: Option<u32>,
    ) -> Result<Self, Refusal> {
        let policy = format!("{prefix}.offload_policy");
        self.streamed = self.fsdp2 && draft.keys.flag(&policy)?;
        if self.fsdp2 {
            draft.lever(Kind::Layout, &policy, [true]);
        }
        if !self.streamed {
            self.offloads_optimizer = draft.switch(&format!("{prefix}.optimizer_offload"))?;
            self.offloads_weights = draft.switch(&format!("{prefix}.param_offload"))?;
        }
        (self.trained, self.lora) = (true, lora_rank.is_some());
        let table = draft.table(self.name);
        (table.streamed, table.lora_rank) = (self.streamed.then_some(true), lora_rank);
        Ok(self)
    }

    /// Its name, if its weights stay on the card between uses.
    pub(crate) fn resident(&self) -> Option<&'static str> {
        (!self.streamed && !self.offloads_weights).then_some(self.name)
    }

    pub(crate) fn load(&self) -> Order {
        // Tied weights cannot be built on meta, so every rank reads them.
        let is_tied = !self.model.architecture.ties.is_empty();
        Order::of(self.name)
            .then(if is_tied { "load M by=all" } else { "load M" })
            .then("shard M")
            .when(self.trained, "build-optimizer M")
            .when(self.offloads_weights, "offload M, trim")
    }

    /// Work that needs only the weights.
    pub(crate) fn pass(&self, work: &str) -> Order {
        Order::of(self.name)
            .when(self.offloads_weights, "onload M")
            .then(work)
            .when(self.offloads_weights, "offload M, trim")
    }

    /// The optimizer's state comes back for the whole update, not only for its steps.
    pub(crate) fn update(&self) -> Order {
        Order::of(self.name)
            .when(self.offloads_weights, "onload M")
            .when(self.offloads_optimizer, "onload M.optimizer")
            .repeat(self.steps, Order::of(self.name).then("backward M, step M"))
            .when(self.offloads_weights, "offload M, trim")
            .when(self.offloads_optimizer, "offload M.optimizer")
    }

    pub(super) fn resume(&self) -> Order {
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
        draft: &mut Draft<'_>,
        batch: &Batch,
        budget: &str,
    ) -> Result<(Worker, Pass), Refusal> {
        let (keys, Self { name, own, model, fsdp }) = (draft.keys, *self);
        let path = format!("{model}.path");
        let found = draft.model(name, &path)?;
        let shards = shards(draft, batch, fsdp)?;
        let rank = lora_rank(draft, model)?;
        let mut worker = Worker::frozen(draft, name, found, &format!("{own}.strategy"), shards)?
            .training(draft, fsdp, rank)?;
        let pass = batch.pass(draft, own, fsdp, model)?;
        let update = pass.update(draft, own, budget)?;
        worker.steps = update.steps;

        let (dtype, checkpointing) =
            (format!("{fsdp}.model_dtype"), format!("{model}.enable_gradient_checkpointing"));
        // 0.5 reads this key, but its files lack it.
        let halved = Edit { added: true, ..Edit::new(&dtype, "bf16") };
        draft.choices(Kind::Precision, [vec![halved]]);
        draft.lever(Kind::Layout, &checkpointing, [true]);
        draft.blame(&format!("load {name}, shard {name}"), &path);
        draft.blame(&format!("step {name}, onload {name}"), "trainer.n_gpus_per_node");
        let defers = keys.release >= V0_9 && update.micro_batches > 1 && shards > 1;
        if defers && rank.is_none() {
            draft.assume_deferred_reduction();
        }
        let tokens = draft.tokens(update.tokens);
        let table = draft.table(name);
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
fn lora_rank(draft: &mut Draft<'_>, model: &str) -> Result<Option<u32>, Refusal> {
    let (keys, own) = (draft.keys, format!("{model}.lora_rank"));
    let (rank, megatron) = (keys.positive(&own)?, keys.positive(&format!("{model}.lora.rank"))?);
    if let (None, Some(megatron)) = (rank, megatron) {
        let message = "`lora.rank` is for Megatron; under FSDP, only `lora_rank` adds an adapter";
        draft.conflict(message.into(), Edit::new(&own, megatron));
    }
    Ok(rank.or(megatron))
}

fn shards(draft: &mut Draft<'_>, batch: &Batch, fsdp: &str) -> Result<u32, Refusal> {
    let key = format!("{fsdp}.fsdp_size");
    let shards = draft.keys.positive(&key)?.map_or(batch.gpus, |size| size.min(batch.gpus));
    if shards < batch.gpus {
        draft.lever(Kind::Layout, &key, [-1]);
    }
    Ok(shards)
}

pub(super) fn actor(draft: &mut Draft<'_>, batch: &Batch) -> Result<Worker, Refusal> {
    let keys = draft.keys;
    let fsdp = "actor_rollout_ref.actor.fsdp_config";
    let trained = Trained { name: "actor", own: ACTOR, model: MODEL, fsdp };
    let (worker, pass) =
        trained.read(draft, batch, &format!("{ACTOR}.ppo_max_token_len_per_gpu"))?;
    let forward_tokens = pass.log_probs(draft, "actor", "actor_rollout_ref.rollout")?;

    // The engine workers read the flag under `fsdp_config`, which follows the outer one from 0.9 on.
    let [outer, inner] =
        [ACTOR, fsdp].map(|prefix| format!("{prefix}.entropy_from_logits_with_chunking"));
    let chunking = if keys.release == V0_8 || keys.release > V0_8 && keys.is_set(&inner) {
        inner
    } else {
        outer
    };
    let is_chunked = pass.packed && draft.switch(&chunking)?;
    let entropy = if is_chunked { EntropyName::Chunked } else { EntropyName::Whole };
    let in_loss = keys.number(&format!("{ACTOR}.entropy_coeff"))? != 0.0
        || keys.flag(&format!("{ACTOR}.calculate_entropy"))?;
    let distils_top_k = keys.flag("distillation.enabled")?
        && keys.word("distillation.distillation_loss.loss_mode")?.contains("topk");
    let logprob = logprob(draft)?.or(distils_top_k.then_some(LogprobName::LogSoftmax));
    let is_new = keys.release >= V0_9;
    let table = draft.table("actor");
    (table.forward_tokens, table.logprob) = (forward_tokens, logprob);
    table.copies_logits = is_new.then_some(true);
    table.compiled_entropy =
        (pass.packed && keys.flag(&format!("{ACTOR}.use_torch_compile"))?).then_some(true);
    (table.forward_entropy, table.backward_entropy) = (Some(entropy), in_loss.then_some(entropy));
    Ok(worker)
}

fn logprob(draft: &Draft<'_>) -> Result<Option<LogprobName>, Refusal> {
    Ok(draft.keys.flag(&format!("{MODEL}.use_fused_kernels"))?.then_some(LogprobName::Chunked))
}

pub(super) fn critic(draft: &mut Draft<'_>, batch: &Batch) -> Result<Option<Worker>, Refusal> {
    let keys = draft.keys;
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
    let (worker, pass) = trained.read(draft, batch, budget)?;
    let (sizes, budget) = match keys.release < V0_8 {
        true => ("critic.forward_micro_batch_size", "critic.forward_max_token_len_per_gpu"),
        false => ("critic.ppo_micro_batch_size", "critic.ppo_infer_max_token_len_per_gpu"),
    };
    draft.table("critic").forward_tokens =
        pass.forward(draft, "critic", ["critic.use_dynamic_bsz", budget, sizes])?;
    Ok(Some(worker))
}

pub(super) fn reference(draft: &mut Draft<'_>, batch: &Batch) -> Result<Worker, Refusal> {
    let (own, fsdp) = ("actor_rollout_ref.ref", "actor_rollout_ref.ref.fsdp_config");
    // Only the older workers read a path of the reference's own, and only from 0.6 on.
    let has_path = batch.legacy && draft.keys.release >= V0_6;
    let model = if has_path { "actor_rollout_ref.ref.model" } else { MODEL };
    let found = draft.model("ref", &format!("{model}.path"))?;
    // They shard it as they do the actor.
    let like = if batch.legacy { ACTOR } else { own };
    let shards = shards(draft, batch, &format!("{like}.fsdp_config"))?;
    let worker = Worker::frozen(draft, "ref", found, &format!("{like}.strategy"), shards)?;
    let pass = batch.pass(draft, own, fsdp, MODEL)?;
    let dtype = format!("{fsdp}.model_dtype");
    if draft.keys.release >= V0_6 {
        draft.lever(Kind::Precision, &dtype, ["bf16"]);
    }
    draft.blame("load ref, shard ref", &dtype);
    let is_new = draft.keys.release >= V0_9;
    let (dtype, logprob) = (draft.keys.dtype(&dtype)?, logprob(draft)?);
    let tokens = pass.log_probs(draft, "ref", own)?;
    let table = draft.table("ref");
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

pub(super) fn reward(draft: &mut Draft<'_>, batch: &Batch) -> Result<Option<Worker>, Refusal> {
    if serves_reward(draft.keys)? || !draft.keys.flag("reward_model.enable")? {
        return Ok(None);
    }
    if draft.keys.flag("reward_model.enable_resource_pool")? {
        return Err(draft.keys.unmodelled(
            "reward_model.enable_resource_pool",
            "an FSDP reward model on GPUs of its own",
        ));
    }
    let found = draft.model("reward", "reward_model.model.path")?;
    let fsdp = "reward_model.model.fsdp_config";
    let shards = shards(draft, batch, fsdp)?;
    let worker = Worker::frozen(draft, "reward", found, "reward_model.strategy", shards)?;
    let pass = batch.pass(draft, "reward_model", fsdp, "reward_model.model")?;
    let sizes = [
        "reward_model.use_dynamic_bsz",
        "reward_model.forward_max_token_len_per_gpu",
        "reward_model.micro_batch_size",
    ];
    let tokens = pass.forward(draft, "reward", sizes)?;
    draft.blame("load reward, shard reward", "reward_model.model.path");
    let table = draft.table("reward");
    (table.tokens, table.sequence_parallel) = (tokens, Some(pass.sequence_parallel));
    Ok(Some(worker))
}
