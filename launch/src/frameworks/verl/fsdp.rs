//! verl's FSDP models: the actor, the critic, the reference and the older reward model.

use shardlock_core::{Role, Rule};
use shardlock_job::file::Range;
use shardlock_model::Dtype;

use super::batches::{Prefixes, StepBatch};
use super::micro_batches::{MicroBatches, ModelBatch, SizeKeys};
use super::models::{ModelWriter, find_model};
use super::releases::{ActorLeaves, DeferredReduction, Verl};
use super::{code, kernels, loss};
use crate::Refusal;
use crate::backends::verl_worker::{ENGINE_WORKER, Worker, WorkerCode, WorkerSetup};
use crate::recipe::builder::JobBuilder;
use crate::recipe::translation::Fault;
use crate::recipe::tunables::{ChangeKind, Override};

const ACTOR: Prefixes<'static> = Prefixes {
    own: "actor_rollout_ref.actor",
    model: "actor_rollout_ref.model",
    fsdp: "actor_rollout_ref.actor.fsdp_config",
};
const REFERENCE: Prefixes<'static> = Prefixes {
    own: "actor_rollout_ref.ref",
    model: ACTOR.model,
    fsdp: "actor_rollout_ref.ref.fsdp_config",
};
pub(super) const REWARD: Prefixes<'static> = Prefixes {
    own: "reward_model",
    model: "reward_model.model",
    fsdp: "reward_model.model.fsdp_config",
};

/// Adds FSDP models to a job.
pub(super) struct FsdpWriter<'w, 'a> {
    pub job: &'w mut JobBuilder<'a>,
    pub release: &'w Verl,
    pub batch: &'w StepBatch,
}

impl ModelWriter for FsdpWriter<'_, '_> {
    fn add_actor(&mut self) -> Result<Worker, Refusal> {
        let budget_key = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu";
        let (mut worker, batch) =
            self.add_trained("actor", ACTOR, budget_key, &code::LEGACY_ACTOR)?;
        worker.stays_after_loading =
            worker.offloads_weights && self.release.actor_leaves != ActorLeaves::BeforeKvWakes;
        let size_keys = SizeKeys::log_prob("actor_rollout_ref.rollout");
        let forward = batch.cut_forward(self.job, &size_keys)?;
        forward.set_trained_forward(self.job, &mut worker);

        loss::describe_actor(self.job, self.release, &worker, &batch, self.batch.legacy)?;
        Ok(worker)
    }

    fn add_critic(&mut self) -> Result<Worker, Refusal> {
        let names = &self.release.critic_keys;
        let prefixes = Prefixes { own: "critic", model: "critic.model", fsdp: names.fsdp_prefix };
        let budget_key = self.release.critic_budget_key(self.job.keys)?;
        let (mut worker, batch) =
            self.add_trained("critic", prefixes, budget_key, &code::LEGACY_CRITIC)?;
        let size_keys = SizeKeys::critic(self.release);
        let forward = batch.cut_forward(self.job, &size_keys)?;
        forward.set_trained_forward(self.job, &mut worker);
        Ok(worker)
    }

    fn add_reference(&mut self) -> Result<Worker, Refusal> {
        let keys = self.job.keys;
        let path_key = if self.batch.legacy && self.release.reads_reference_path {
            "actor_rollout_ref.ref.model.path"
        } else {
            "actor_rollout_ref.model.path"
        };
        // The legacy workers shard the reference as they do the actor.
        let sharded_as = if self.batch.legacy { ACTOR } else { REFERENCE };
        let strategy_key = format!("{}.strategy", sharded_as.own);
        let code = self.code(&code::LEGACY_REFERENCE);
        let setup = self.set_up("ref", path_key, &strategy_key, sharded_as.fsdp, code)?;
        let mut worker = Worker::add_frozen(self.job, setup)?;
        if !self.release.streams_frozen_models {
            worker.keep_whole(self.job, &format!("{}.param_offload", REFERENCE.fsdp))?;
        }
        let batch = self.batch.divide_for(self.job, worker.id, REFERENCE)?;

        let dtype_key = "actor_rollout_ref.ref.fsdp_config.model_dtype";
        if self.release.lists_reference_dtype {
            self.job.offer(ChangeKind::Precision, dtype_key, ["bf16"]);
        }
        // The engine workers reshard the root after a forward only if `fsdp_size` is above 1.
        let size = keys.positive(&format!("{}.fsdp_size", sharded_as.fsdp))?;
        let keeps_root =
            !self.batch.legacy && worker.is_fsdp1() && size.is_none() && worker.shards > 1;
        let table = self.job.table_mut(worker.id);
        table.dtype = keys.dtype(dtype_key)?;
        table.root_stays_gathered = keeps_root.then_some(true);
        kernels::describe_layers(self.job, self.release, &worker, REFERENCE.model, &batch)?;
        loss::describe_reference(self.job, self.release, worker.id, &batch)?;
        let forward = batch.cut_forward(self.job, &SizeKeys::log_prob(REFERENCE.own))?;
        forward.set_frozen_forward(self.job, &mut worker);
        worker.keys.load = Some(dtype_key.into());
        worker.keys.shard = Some(dtype_key.into());
        Ok(worker)
    }

    fn add_reward(&mut self) -> Result<Worker, Refusal> {
        let pool_key = "reward_model.enable_resource_pool";
        if self.job.keys.flag(pool_key)? {
            let what = "an FSDP reward model on GPUs of its own";
            return Err(self.job.keys.unmodelled(pool_key, what));
        }
        let path_key = "reward_model.model.path";
        let code = &code::LEGACY_REWARD;
        let setup = self.set_up("reward", path_key, "reward_model.strategy", REWARD.fsdp, code)?;
        let mut worker = Worker::add_frozen(self.job, setup)?;
        let offload_key = format!("{}.param_offload", REWARD.fsdp);
        if !self.release.streams_frozen_models && !self.job.keys.flag(&offload_key)? {
            worker.keep_whole(self.job, &offload_key)?;
        }
        let batch = self.batch.divide_for(self.job, worker.id, REWARD)?;
        let forward = batch.cut_forward(self.job, &SizeKeys::reward())?;
        forward.set_frozen_forward(self.job, &mut worker);
        worker.keys.load = Some(path_key.into());
        worker.keys.shard = Some(path_key.into());
        Ok(worker)
    }
}

impl FsdpWriter<'_, '_> {
    /// What the actor and the critic have in common.
    fn add_trained(
        &mut self,
        name: &'static str,
        prefixes: Prefixes<'_>,
        budget_key: &str,
        legacy_code: &'static WorkerCode,
    ) -> Result<(Worker, ModelBatch), Refusal> {
        let path_key = format!("{}.path", prefixes.model);
        let strategy_key = format!("{}.strategy", prefixes.own);
        let code = self.code(legacy_code);
        let setup = self.set_up(name, &path_key, &strategy_key, prefixes.fsdp, code)?;
        let lora_rank = self.check_lora_rank(prefixes.model)?;
        let mut worker = Worker::add_trained(self.job, setup, prefixes.fsdp, lora_rank)?;
        if worker.lora {
            let key = format!("{}.target_modules", prefixes.model);
            self.job.set_lora_targets(worker.id, &worker.model, &key)?;
        }
        if worker.is_fsdp2() && !self.release.has_fsdp2 {
            let setting = self.job.keys.setting(&strategy_key);
            return Err(Refusal::OtherRelease { setting });
        } else if worker.is_fsdp1() && self.release.has_fsdp2 {
            self.job.offer(ChangeKind::Layout, &strategy_key, ["fsdp2"]);
        }
        self.batch.offer_sequence_parallel(self.job, &worker.model, prefixes, budget_key)?;
        let batch = self.batch.divide_for(self.job, worker.id, prefixes)?;
        let (update, optimizer_steps) = batch.cut_update(self.job, prefixes.own, budget_key)?;
        self.describe_training(&worker, prefixes, &update)?;
        kernels::describe_layers(self.job, self.release, &worker, prefixes.model, &batch)?;
        kernels::describe_optimizer(self.job, &worker, prefixes.own)?;
        worker.optimizer_steps = optimizer_steps;
        worker.keys.load = Some(path_key.clone());
        worker.keys.shard = Some(path_key);
        worker.keys.state = Some("trainer.n_gpus_per_node".into());
        worker.keys.backward = Some(update.key);
        Ok((worker, batch))
    }

    fn describe_training(
        &mut self,
        worker: &Worker,
        prefixes: Prefixes<'_>,
        update: &MicroBatches,
    ) -> Result<(), Refusal> {
        let keys = self.job.keys;
        let dtype_key = format!("{}.model_dtype", prefixes.fsdp);
        let checkpointing_key = format!("{}.enable_gradient_checkpointing", prefixes.model);
        // 0.5 reads this key, but its config files lack it.
        let halved = Override { added: true, ..Override::new(&dtype_key, "bf16") };
        self.job.offer_together(ChangeKind::Precision, [vec![halved]]);
        self.job.offer(ChangeKind::Layout, &checkpointing_key, [true]);

        let gradients_key = format!("{}.grad_offload", prefixes.fsdp);
        if keys.is_set(&gradients_key) && keys.flag(&gradients_key)? && !self.release.has_fsdp2 {
            self.job.warn(format!(
                "{gradients_key} frees nothing, since verl drops the gradients after each update"
            ));
        }

        let mut defers = Range::from(false);
        if update.count > 1 && worker.shards > 1 {
            defers = self.defers_reduction(prefixes)?;
        }
        // One micro-batch has nothing to wait for.
        defers.low &= update.least_count > 1;
        if defers.high && !defers.low && !worker.lora {
            self.job.assume_deferred_reduction();
        }
        let tokens = self.job.token_range(update.tokens);
        let table = self.job.table_mut(worker.id);
        table.dtype = keys.dtype(&dtype_key)?.or(Some(Dtype::F32));
        table.tokens = Some(tokens);
        table.micro_batches = Some(update.count);
        table.checkpointing = Some(keys.flag(&checkpointing_key)?);
        if worker.is_fsdp2() || self.release.fsdp1_heeds_reshard_flag {
            let key = format!("{}.reshard_after_forward", prefixes.fsdp);
            table.reshard_after_forward = Some(keys.flag(&key)?);
        }
        table.defers_reduce = defers.low.then_some(true);
        table.may_defer_reduce = (defers.high && !defers.low).then_some(true);
        table.separate_head = (worker.is_fsdp2() && self.release.wraps_head_alone).then_some(true);
        Ok(())
    }

    fn defers_reduction(&mut self, prefixes: Prefixes<'_>) -> Result<Range<bool>, Refusal> {
        let key = format!("{}.use_no_sync_for_gradient_accumulation", prefixes.fsdp);
        let defers = match self.release.deferred_reduction {
            DeferredReduction::Never => return Ok(false.into()),
            DeferredReduction::Always => return Ok(true.into()),
            DeferredReduction::AlwaysOrByFlag if !self.job.keys.is_set(&key) => {
                let supply = format!("give --from verl@0.9.0 or verl@0.9.1, or set {key}");
                self.job.out.settles_deferral.get_or_insert(supply);
                Range { low: false, high: true }
            }
            DeferredReduction::AlwaysOrByFlag | DeferredReduction::ByFlag => {
                self.job.keys.flag(&key)?.into()
            }
        };
        if defers.high {
            self.job.offer(ChangeKind::Placement, &key, [false]);
        }
        Ok(defers)
    }

    /// An actor with `forward_only`, which the engine workers hold as they do a reference.
    pub(super) fn add_copy(&mut self, actor: &Worker) -> Result<Worker, Refusal> {
        let (path_key, strategy_key) =
            ("actor_rollout_ref.model.path", "actor_rollout_ref.actor.strategy");
        let setup = self.set_up("old_actor", path_key, strategy_key, ACTOR.fsdp, &ENGINE_WORKER)?;
        let mut worker = Worker::add_frozen(self.job, setup)?;
        let batch = self.batch.divide_for(self.job, worker.id, ACTOR)?;
        let dtype = self.job.table_mut(actor.id).dtype;
        loss::describe_actor(self.job, self.release, &worker, &batch, false)?;
        kernels::describe_layers(self.job, self.release, &worker, ACTOR.model, &batch)?;
        let table = self.job.table_mut(worker.id);
        table.role = Some(Role::Teacher.name().into());
        table.dtype = dtype;
        table.backward_entropy = None;
        let size_keys = SizeKeys::log_prob("actor_rollout_ref.rollout");
        let forward = batch.cut_forward(self.job, &size_keys)?;
        forward.set_frozen_forward(self.job, &mut worker);
        Ok(worker)
    }

    fn code(&self, legacy_code: &'static WorkerCode) -> &'static WorkerCode {
        if self.batch.legacy { legacy_code } else { &ENGINE_WORKER }
    }

    /// Finds a worker's model and its shards. Where it has replicas, offers to shard it fully.
    fn set_up<'k>(
        &mut self,
        name: &'static str,
        path_key: &str,
        strategy_key: &'k str,
        fsdp_prefix: &str,
        code: &'static WorkerCode,
    ) -> Result<WorkerSetup<'k>, Refusal> {
        let model = find_model(self.job, name, path_key)?;
        let gpus = self.batch.gpus;
        let size_key = format!("{fsdp_prefix}.fsdp_size");
        let size = self.job.keys.positive(&size_key)?.filter(|_| self.release.heeds_shard_count);
        let shards = size.map_or(gpus, |size| size.min(gpus));
        if shards < gpus {
            self.job.offer(ChangeKind::Layout, &size_key, [-1]);
        }
        Ok(WorkerSetup { name, model, strategy_key, shards, code, read_in: self.release.read_in })
    }

    /// The rank of the adapter. The driver reads Megatron's `lora.rank` too, but FSDP adds an
    /// adapter only for `lora_rank`, so the first without the second is a fault.
    fn check_lora_rank(&mut self, model_prefix: &str) -> Result<Option<u32>, Refusal> {
        let key = format!("{model_prefix}.lora_rank");
        let rank = self.job.keys.positive(&key)?;
        let megatron_key = format!("{model_prefix}.lora.rank");
        let megatron_rank = self.job.keys.positive(&megatron_key)?;
        if let (None, Some(meant)) = (rank, megatron_rank) {
            let message = "`lora.rank` is for Megatron; under FSDP only `lora_rank` adds an \
                           adapter, so every weight would train";
            self.job.out.faults.push(Fault {
                rule: Rule::ModeConflict,
                message: message.into(),
                setting: self.job.keys.setting(&megatron_key),
                certain: true,
                fix: Some(Override::new(&key, meant)),
            });
        }
        let path_key = format!("{model_prefix}.lora_adapter_path");
        if rank.is_none() && self.job.keys.is_set(&path_key) {
            let reason = format!("this trains an adapter; give its rank as `{key}`");
            return Err(self.job.keys.bad(&path_key, reason));
        }
        Ok(rank.or(megatron_rank))
    }
}
