//! verl's VeOmni models, which are FSDP2's with Ulysses and expert parallelism of VeOmni's own.

use shardlock_core::Rule;
use shardlock_job::file::Range;
use shardlock_model::Dtype;

use super::batches::StepBatch;
use super::code::VEOMNI_ENGINE;
use super::loss;
use super::micro_batches::{ModelBatch, SizeKeys};
use super::models::{ModelWriter, find_model};
use super::releases::Verl;
use super::trainers::{STRATEGY, chosen_by};
use crate::Refusal;
use crate::backends::verl_worker::{Worker, WorkerSetup};
use crate::recipe::builder::JobBuilder;
use crate::recipe::table::{Row, harmless, never, only, read, saves};
use crate::recipe::tunables::{ChangeKind, Override};

/// From `engine/veomni.yaml` and `ref/veomni_ref.yaml`.
#[rustfmt::skip]
pub(super) const KEYS: &[Row] = &[
    read("{actor_rollout_ref.actor,critic}.veomni.fsdp_size", "-1"),
    read("{actor_rollout_ref.actor,critic}.veomni.{ulysses,expert}_parallel_size", "1"),
    read("{actor_rollout_ref.actor,critic}.veomni.{param,optimizer}_offload", "false"),
    read("{actor_rollout_ref.actor,critic}.veomni.attn_implementation", "flash_attention_2"),
    read("actor_rollout_ref.ref.veomni.fsdp_size", "${actor_rollout_ref.actor.veomni.fsdp_size}"),
    read("actor_rollout_ref.ref.veomni.ulysses_parallel_size", "${actor_rollout_ref.actor.veomni.ulysses_parallel_size}"),
    read("actor_rollout_ref.ref.veomni.expert_parallel_size", "${actor_rollout_ref.actor.veomni.expert_parallel_size}"),
    read("actor_rollout_ref.ref.veomni.param_offload", "${actor_rollout_ref.actor.veomni.param_offload}"),
    read("actor_rollout_ref.ref.veomni.attn_implementation", "${actor_rollout_ref.actor.veomni.attn_implementation}"),
    read("{actor_rollout_ref.actor,actor_rollout_ref.ref,critic}.veomni.{mixed_precision,enable_full_shard}", "true"),
    read("{actor_rollout_ref.actor,actor_rollout_ref.ref,critic}.veomni.enable_fsdp_offload", "false"),
    read("actor_rollout_ref.actor.veomni.{entropy_from_logits_with_chunking,use_torch_compile}", "false"),

    only("*.veomni.init_device", "meta", "a model that VeOmni builds whole"),
    only("*.veomni.dtype", "{bf16,bfloat16,fp16,float16}", "computing in fp32"),
    never("*.veomni.basic_modules.*", "further units of FSDP"),
    saves("*.veomni.{rms_norm,rms_norm_gated,swiglu_mlp,rotary_pos_emb}_implementation", "eager", "fused or tiled layers"),
    saves("*.veomni.enable_async_activation_offload", "false", "activation offload"),
    saves("*.veomni.entropy_checkpointing", "false", "a recomputed entropy"),

    // verl gives the model no labels, so VeOmni's own losses never run.
    harmless("*.veomni.{*_implementation,strategy,ckpt_manager,load_checkpoint_path,enable_reentrant,force_use_huggingface}"),
    harmless("*.veomni.{activation_gpu_limit,activation_offload_*,basic_modules,optimizer_offload,grad_offload}"),
    // Fields of verl's config class that it fills in from other keys.
    harmless("*.veomni.{max_token_len_per_gpu,micro_batch_size_per_gpu,infer_*,use_dynamic_bsz,use_fused_kernels,use_remove_padding}"),
];

/// Adds VeOmni models to a job.
pub(super) struct VeOmniWriter<'w, 'a> {
    pub job: &'w mut JobBuilder<'a>,
    pub release: &'w Verl,
    pub batch: &'w StepBatch,
}

/// The prefixes of one model's settings.
#[derive(Clone, Copy)]
struct Section {
    name: &'static str,
    own: &'static str,
    model: &'static str,
}

const ACTOR: Section =
    Section { name: "actor", own: "actor_rollout_ref.actor", model: "actor_rollout_ref.model" };
const REFERENCE: Section = Section { name: "ref", own: "actor_rollout_ref.ref", ..ACTOR };
const CRITIC: Section = Section { name: "critic", own: "critic", model: "critic.model" };

impl ModelWriter for VeOmniWriter<'_, '_> {
    fn add_actor(&mut self) -> Result<Worker, Refusal> {
        let budget_key = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu";
        let forward = SizeKeys::log_prob("actor_rollout_ref.rollout");
        let (worker, batch) = self.add_trained(ACTOR, budget_key, &forward)?;
        loss::describe_actor(self.job, self.release, &worker, &batch, false)?;
        Ok(worker)
    }

    fn add_critic(&mut self) -> Result<Worker, Refusal> {
        let budget_key = self.release.critic_budget_key(self.job.keys)?;
        Ok(self.add_trained(CRITIC, budget_key, &SizeKeys::critic(self.release))?.0)
    }

    fn add_reference(&mut self) -> Result<Worker, Refusal> {
        let (mut worker, batch) = self.add(REFERENCE, false)?;
        loss::describe_reference(self.job, self.release, worker.id, &batch)?;
        batch
            .cut_forward(self.job, &SizeKeys::log_prob(REFERENCE.own))?
            .set_frozen_forward(self.job, &mut worker);
        Ok(worker)
    }

    fn add_reward(&mut self) -> Result<Worker, Refusal> {
        Err(self.job.keys.unmodelled("reward_model.enable", "a reward model under VeOmni"))
    }
}

impl VeOmniWriter<'_, '_> {
    fn add_trained(
        &mut self,
        section: Section,
        budget_key: &str,
        forward: &SizeKeys,
    ) -> Result<(Worker, ModelBatch), Refusal> {
        let keys = self.job.keys;
        for key in ["lora_rank", "lora.rank"].map(|name| format!("{}.{name}", section.model)) {
            if keys.positive(&key)?.is_some() {
                return Err(keys.unmodelled(&key, "an adapter under VeOmni"));
            }
        }
        let (mut worker, batch) = self.add(section, true)?;
        let (update, optimizer_steps) = batch.cut_update(self.job, section.own, budget_key)?;
        let checkpointing_key = format!("{}.enable_gradient_checkpointing", section.model);
        self.job.offer(ChangeKind::Layout, &checkpointing_key, [true]);
        let tokens = self.job.token_range(update.tokens);
        let table = self.job.table_mut(worker.id);
        table.tokens = Some(tokens);
        table.micro_batches = Some(update.count);
        table.checkpointing = Some(keys.flag(&checkpointing_key)?);
        table.reshard_after_forward =
            Some(keys.flag(&format!("{}.veomni.enable_full_shard", section.own))?);
        worker.optimizer_steps = optimizer_steps;
        worker.keys.state = Some("trainer.n_gpus_per_node".into());
        worker.keys.backward = Some(update.key);
        batch.cut_forward(self.job, forward)?.set_trained_forward(self.job, &mut worker);
        Ok((worker, batch))
    }

    /// What all roles have in common. Returns the model, and the batch as its ranks see it.
    fn add(&mut self, section: Section, trained: bool) -> Result<(Worker, ModelBatch), Refusal> {
        let keys = self.job.keys;
        if self.batch.legacy {
            return Err(Refusal::OtherRelease { setting: keys.setting(chosen_by(keys)) });
        }
        let prefix = format!("{}.veomni", section.own);
        let key = |name| format!("{prefix}.{name}");
        let gpus = self.batch.gpus;
        let ulysses = keys.count(&key("ulysses_parallel_size"))?;
        // The ranks of a Ulysses group are shards too.
        let groups = keys.positive(&key("fsdp_size"))?;
        let shards = groups.map_or(gpus, |groups| groups.saturating_mul(ulysses).min(gpus));
        if shards < gpus {
            self.job.offer(ChangeKind::Layout, &key("fsdp_size"), [-1]);
        }
        let path_key = format!("{}.path", section.model);
        let setup = WorkerSetup {
            name: section.name,
            model: find_model(self.job, section.name, &path_key)?,
            strategy_key: STRATEGY,
            shards,
            code: &VEOMNI_ENGINE,
            read_in: self.release.read_in,
        };
        let mut worker = Worker::add_veomni(self.job, setup, &prefix, trained)?;
        worker.keys.load = Some(path_key);
        worker.keys.shard.clone_from(&worker.keys.load);
        self.job.set_parallel_key(worker.id, &key("ulysses_parallel_size"));
        let expert_ranks = self.check_experts(&worker, &key("expert_parallel_size"))?;
        let packed = keys.flag(&format!("{}.use_remove_padding", section.model))?;
        let batch = self.batch.divide_among(gpus / ulysses, ulysses, packed);

        let is_eager = keys.word(&key("attn_implementation"))? == "eager";
        let table = self.job.table_mut(worker.id);
        let is_mixed = keys.flag(&key("mixed_precision"))?;
        table.dtype = Some(if is_mixed { Dtype::F32 } else { Dtype::Bf16 });
        table.sequence_parallel = Some(ulysses);
        table.expert_ranks = expert_ranks;
        if is_eager {
            table.eager_attention = Some(true);
            table.sequence_length =
                batch.padded_row().map(|it| Range { low: it.low, high: it.high });
        }
        Ok((worker, batch))
    }

    /// The ranks that share a layer's routed experts, if there are any of those.
    fn check_experts(&mut self, worker: &Worker, key: &str) -> Result<Option<u32>, Refusal> {
        let ranks = self.job.keys.count(key)?;
        let experts = worker.model.architecture.dimensions.experts;
        if ranks == 1 || experts == 0 {
            return Ok(None);
        }
        if experts.is_multiple_of(ranks.into()) && worker.shards.is_multiple_of(ranks) {
            return Ok(Some(ranks));
        }
        let message = format!(
            "{experts} experts on {} shards do not divide among {ranks} ranks",
            worker.shards
        );
        self.job.add_fault(Rule::Indivisible, message, Override::new(key, 1));
        Ok(None)
    }
}
