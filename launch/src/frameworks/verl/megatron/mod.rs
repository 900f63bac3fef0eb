//! verl's Megatron models: the actor, the critic, the reference and the older reward model.

mod keys;
mod spelling;

use shardlock_core::{ModelId, Rule};
use shardlock_job::file::{EntropyName, LogprobName, MegatronTable, Range};
use shardlock_model::Dtype;

pub(super) use self::keys::{FILE_DEFAULTS, KEYS};
use self::spelling::uses_megatron_bridge;
use super::batches::StepBatch;
use super::code;
use super::loss::{self, FUSED, SQUARES};
use super::micro_batches::{ModelBatch, SizeKeys};
use super::models::{ModelWriter, Roles, find_model};
use super::releases::Verl;
use super::trainers::{PREDICTS, STRATEGY, chosen_by};
use crate::Refusal;
use crate::backends::megatron::{self, Spelling, Work};
use crate::backends::verl_worker::{Worker, WorkerCode, WorkerSetup, fusing_keeps_results};
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::tunables::{ChangeKind, Override};

/// What one release does with Megatron.
#[derive(Clone, Copy)]
pub(super) struct MegatronHabits {
    /// A hand-over brings back the gradient buffer with the weights.
    syncs_with_gradients: bool,
    /// The engine can be sent an adapter as such, and not only merged weights.
    pub sends_adapter: bool,
    /// The entropy is taken of a copy of the logits.
    entropy_copies_logits: bool,
    /// The critic's `override_transformer_config` is the actor's, unless it has its own.
    critic_follows_actor: bool,
    /// It reads `optim.override_optimizer_config`.
    heeds_optimizer_table: bool,
    /// Megatron-Bridge is not told to keep gradients in fp32.
    bridge_reduces_in_bf16: bool,
    /// An unset `expert_tensor_parallel_size` is 1 in some builds, and not the tensor-parallel size.
    may_keep_experts_whole: bool,
    /// It raises on settings that a loss for each token cannot serve.
    checks_token_loss: bool,
}

impl MegatronHabits {
    /// The builds after 0.5.0 that have an optimizer's table already leave the gradients away.
    pub(super) fn syncs_with_gradients(self, keys: &Keys<'_>) -> bool {
        let table = "actor_rollout_ref.actor.optim.override_optimizer_config";
        self.syncs_with_gradients && keys.settings.under(table).next().is_none()
    }
}

pub(super) const HABITS_0_5: MegatronHabits = MegatronHabits {
    syncs_with_gradients: true,
    sends_adapter: false,
    entropy_copies_logits: false,
    critic_follows_actor: true,
    heeds_optimizer_table: false,
    bridge_reduces_in_bf16: true,
    may_keep_experts_whole: false,
    checks_token_loss: false,
};
pub(super) const HABITS_0_6: MegatronHabits = MegatronHabits {
    syncs_with_gradients: false,
    entropy_copies_logits: true,
    critic_follows_actor: false,
    heeds_optimizer_table: true,
    may_keep_experts_whole: true,
    ..HABITS_0_5
};
pub(super) const HABITS_0_7_0: MegatronHabits =
    MegatronHabits { may_keep_experts_whole: false, ..HABITS_0_6 };
pub(super) const HABITS_0_7_1: MegatronHabits =
    MegatronHabits { sends_adapter: true, ..HABITS_0_7_0 };
pub(super) const HABITS_0_9_0: MegatronHabits =
    MegatronHabits { checks_token_loss: true, ..HABITS_0_7_1 };
pub(super) const HABITS_0_9_1: MegatronHabits =
    MegatronHabits { bridge_reduces_in_bf16: false, ..HABITS_0_9_0 };

/// Where one model's settings are.
#[derive(Clone, Copy)]
struct Section {
    /// What the job calls the model.
    name: &'static str,
    /// The prefix of its batch settings and of its table `megatron`.
    own: &'static str,
    /// That of its path and its adapter.
    model: &'static str,
    is_trained: bool,
    legacy_code: &'static WorkerCode,
}

impl Section {
    fn key(self, name: &str) -> String {
        format!("{}.megatron.{name}", self.own)
    }
}

const ACTOR: Section = Section {
    name: "actor",
    own: "actor_rollout_ref.actor",
    model: "actor_rollout_ref.model",
    is_trained: true,
    legacy_code: &code::MEGATRON_ACTOR,
};
const REFERENCE: Section = Section {
    name: "ref",
    own: "actor_rollout_ref.ref",
    is_trained: false,
    legacy_code: &code::MEGATRON_REFERENCE,
    ..ACTOR
};
const CRITIC: Section = Section {
    name: "critic",
    own: "critic",
    model: "critic.model",
    is_trained: true,
    legacy_code: &code::MEGATRON_CRITIC,
};
const REWARD: Section = Section {
    name: "reward",
    own: "reward_model",
    model: "reward_model.model",
    is_trained: false,
    legacy_code: &code::MEGATRON_REWARD,
};

/// The Transformers modules that each of Megatron's linear layers stands for.
const ADAPTED_MODULES: [(&str, &[&str]); 9] = [
    ("linear_qkv", &["q_proj", "k_proj", "v_proj"]),
    ("linear_q", &["q_proj"]),
    ("linear_k", &["k_proj"]),
    ("linear_v", &["v_proj"]),
    ("linear_proj", &["o_proj"]),
    ("linear_fc1", &["gate_proj", "up_proj"]),
    ("linear_fc1_gate", &["gate_proj"]),
    ("linear_fc1_up", &["up_proj"]),
    ("linear_fc2", &["down_proj"]),
];

pub(super) fn actor_uses_megatron_bridge(keys: &Keys<'_>) -> Result<bool, Refusal> {
    uses_megatron_bridge(keys, ACTOR)
}

/// Adds Megatron models to a job.
pub(super) struct MegatronWriter<'w, 'a> {
    job: &'w mut JobBuilder<'a>,
    release: &'w Verl,
    habits: MegatronHabits,
    batch: &'w StepBatch,
    roles: Roles,
    has_reference: bool,
    /// The models so far, which share one layout.
    written: Vec<(ModelId, Spelling)>,
}

impl ModelWriter for MegatronWriter<'_, '_> {
    fn add_actor(&mut self) -> Result<Worker, Refusal> {
        let (mut worker, batch) = self.add(ACTOR)?;
        let data_parallel = u32::try_from(batch.data_parallel).unwrap_or(u32::MAX);
        self.batch.require_whole_micro_batches(self.job, self.release, data_parallel)?;
        let budget_key = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu";
        self.describe_update(&mut worker, ACTOR, &batch, budget_key)?;
        let forward =
            batch.cut_forward(self.job, &SizeKeys::log_prob("actor_rollout_ref.rollout"))?;
        forward.set_trained_forward(self.job, &mut worker);
        self.describe_prediction(&worker)?;
        self.describe_loss(&worker, &batch)?;
        Ok(worker)
    }

    fn add_critic(&mut self) -> Result<Worker, Refusal> {
        let (mut worker, batch) = self.add(CRITIC)?;
        let budget_key = self.release.critic_budget_key(self.job.keys)?;
        self.describe_update(&mut worker, CRITIC, &batch, budget_key)?;
        let size_keys = SizeKeys {
            sequences: "critic.ppo_micro_batch_size".into(),
            ..SizeKeys::critic(self.release)
        };
        let forward = batch.cut_forward(self.job, &size_keys)?;
        forward.set_trained_forward(self.job, &mut worker);
        worker.forwards_with_gradients = self.batch.legacy;
        Ok(worker)
    }

    fn add_reference(&mut self) -> Result<Worker, Refusal> {
        let (mut worker, batch) = self.add(REFERENCE)?;
        let forward = batch.cut_forward(self.job, &SizeKeys::log_prob(REFERENCE.own))?;
        forward.set_frozen_forward(self.job, &mut worker);
        let is_fused = batch.packed && self.job.keys.flag(FUSED)?;
        self.job.table_mut(worker.id).logprob = is_fused.then_some(LogprobName::Chunked);
        Ok(worker)
    }

    fn add_reward(&mut self) -> Result<Worker, Refusal> {
        let pool_key = "reward_model.enable_resource_pool";
        if self.job.keys.flag(pool_key)? {
            let what = "a Megatron reward model on GPUs of its own";
            return Err(self.job.keys.unmodelled(pool_key, what));
        }
        let (mut worker, batch) = self.add(REWARD)?;
        let forward = batch.cut_forward(self.job, &SizeKeys::reward())?;
        forward.set_frozen_forward(self.job, &mut worker);
        Ok(worker)
    }
}

impl<'w, 'a> MegatronWriter<'w, 'a> {
    pub(super) fn new(
        job: &'w mut JobBuilder<'a>,
        release: &'w Verl,
        batch: &'w StepBatch,
        roles: Roles,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let too_old = || keys.unmodelled(chosen_by(keys), "Megatron in verl before 0.5");
        let habits = release.megatron.ok_or_else(too_old)?;
        let has_adapter = keys.positive("actor_rollout_ref.model.lora.rank")?.is_some();
        let has_reference = roles.has_kl && !has_adapter;
        job.unpacks_checkpoints = true;
        Ok(Self { job, release, habits, batch, roles, has_reference, written: Vec::new() })
    }

    /// Lets `plan` search one layout for all the models.
    pub(super) fn offer_layouts(self) {
        let models: Vec<_> = self.written.iter().map(|(id, spelling)| (*id, spelling)).collect();
        megatron::offer(self.job, &models);
    }

    /// What all roles have in common. Returns the model, and the batch as its ranks see it.
    fn add(&mut self, section: Section) -> Result<(Worker, ModelBatch), Refusal> {
        let keys = self.job.keys;
        let legacy = self.batch.legacy;
        let setup = WorkerSetup {
            name: section.name,
            model: find_model(self.job, section.name, &format!("{}.path", section.model))?,
            strategy_key: STRATEGY,
            shards: self.batch.gpus,
            code: if legacy { section.legacy_code } else { &code::MEGATRON_ENGINE },
            read_in: self.release.read_in,
        };
        let prefix = format!("{}.megatron", section.own);
        let mut worker = Worker::add_megatron(self.job, setup, &prefix, section.is_trained)?;
        if let Some(method) = &worker.model.architecture.quantization {
            self.job.assume(format!(
                "the {method} weights of {} are unpacked as they load, and its config has no \
                 `quantization_config`, as verl's guide asks; so the engine's are in 16 bits too, \
                 unless actor_rollout_ref.rollout.quantization=fp8",
                worker.model.source
            ));
        }
        let format = keys.word(&format!("{}fp8", self.transformer_prefix(section)))?;
        worker.computes_in_fp8 = !["", "false", "none"].contains(&format.as_str());
        let spelling = self.spelling(section)?;
        let work = if section.is_trained { Work::Trained } else { Work::Frozen };
        let layout = megatron::describe(self.job, worker.id, &worker.model, &spelling, work)?;
        self.written.push((worker.id, spelling));
        let bridge_key = section.key("use_mbridge");
        if !legacy && !keys.flag(&bridge_key)? {
            let message = "verl's engine workers build a Megatron model only through a bridge";
            self.job.add_conflict(message.into(), Override::new(&bridge_key, true));
        }
        let dtype = keys.dtype(&section.key("dtype"))?.unwrap_or(Dtype::Bf16);
        self.job.table_mut(worker.id).dtype = Some(dtype);
        let size_key = Some(ACTOR.key("tensor_model_parallel_size"));
        worker.keys.load.clone_from(&size_key);
        worker.keys.shard.clone_from(&size_key);
        worker.keys.state = size_key;

        let packed = self.packs(section)?;
        if section.is_trained && self.habits.checks_token_loss {
            self.check_token_loss(section, layout.cp, packed)?;
        }
        let batch = self.batch.divide_among(layout.data_parallel, layout.cp, packed);
        Ok((worker, batch.in_rounds_of(if layout.virtual_stages > 1 { layout.pp } else { 1 })))
    }

    /// By verl's own account, Megatron-Bridge turns `calculate_per_token_loss` on under context
    /// parallelism. One of its examples relies on the opposite, so that fault is not certain.
    fn check_token_loss(&mut self, section: Section, cp: u32, packed: bool) -> Result<(), Refusal> {
        let keys = self.job.keys;
        let own_key = format!("{}calculate_per_token_loss", self.transformer_prefix(section));
        let is_stated = keys.is_set(&own_key) && keys.flag(&own_key)?;
        let (add, cause, fix): (fn(&mut JobBuilder<'a>, _, _, _), _, _) = if is_stated {
            (JobBuilder::add_fault, "", Override::new(&own_key, false))
        } else if cp > 1 && uses_megatron_bridge(keys, section)? {
            let cause = ", which Megatron-Bridge may turn on under context parallelism";
            let fix = Override::new(&ACTOR.key("context_parallel_size"), 1);
            (JobBuilder::add_possible_fault, cause, fix)
        } else {
            return Ok(());
        };
        let message = |what| format!("verl refuses {what} with `calculate_per_token_loss`{cause}");
        let mode_key = format!("{}.loss_agg_mode", section.own);
        if keys.is_set(&mode_key) && keys.word(&mode_key)? == "seq-mean-token-mean" {
            add(self.job, Rule::Indivisible, message("each sequence's mean loss"), fix);
        }
        if !packed {
            let packs = Override::new(&format!("{}.use_remove_padding", section.model), true);
            add(self.job, Rule::ModeConflict, message("padding"), packs);
        }
        Ok(())
    }

    /// Whether padding is removed, which it always was before 0.7.
    fn packs(&self, section: Section) -> Result<bool, Refusal> {
        let keys = self.job.keys;
        if !self.batch.legacy {
            return keys.flag(&format!("{}.use_remove_padding", section.model));
        }
        let key = section.key("use_remove_padding");
        Ok(!keys.has(&key) || keys.flag(&key)?)
    }

    fn describe_update(
        &mut self,
        worker: &mut Worker,
        section: Section,
        batch: &ModelBatch,
        budget_key: &str,
    ) -> Result<(), Refusal> {
        let keys = self.job.keys;
        let gradients_key = section.key("grad_offload");
        if keys.flag(&gradients_key)? && !worker.offloads_weights {
            self.job.warn(format!(
                "{gradients_key} does nothing; it is `param_offload` that frees the gradients"
            ));
        }
        self.describe_adapter(worker, section)?;
        let (update, optimizer_steps) = batch.cut_update(self.job, section.own, budget_key)?;
        let tokens = self.job.token_range(update.tokens);
        let table = self.job.table_mut(worker.id);
        table.tokens = Some(tokens);
        table.micro_batches = Some(update.count);
        let counts = Range { low: update.least_count.min(update.count), high: update.count };
        self.megatron_table(worker.id).micro_batches = Some(counts);
        worker.optimizer_steps = optimizer_steps;
        worker.keys.backward = Some(update.key);
        Ok(())
    }

    /// The driver reads FSDP's `lora_rank` too, but Megatron adds an adapter only for `lora.rank`.
    fn describe_adapter(&mut self, worker: &mut Worker, section: Section) -> Result<(), Refusal> {
        let keys = self.job.keys;
        let key = |name| format!("{}.{name}", section.model);
        let Some(rank) = keys.positive(&key("lora.rank"))? else {
            if keys.positive(&key("lora_rank"))?.is_some() {
                let message = "`lora_rank` is for FSDP; under Megatron only `lora.rank` adds an \
                               adapter, so every weight would train";
                self.job.add_conflict(message.into(), Override::new(&key("lora_rank"), 0));
            }
            return Ok(());
        };
        let vanilla_key = section.key("vanilla_mbridge");
        if !keys.has(&vanilla_key) {
            return Err(Refusal::OtherRelease { setting: keys.setting(&key("lora.rank")) });
        } else if !uses_megatron_bridge(keys, section)? {
            let message = "under Megatron, only Megatron-Bridge can add an adapter";
            self.job.add_conflict(message.into(), Override::new(&vanilla_key, false));
        }
        worker.lora = true;
        self.job.table_mut(worker.id).lora_rank = Some(rank);
        let mut names = Vec::new();
        for (item, _) in keys.settings.under(&key("lora.target_modules")) {
            let written = keys.optional(item)?.unwrap_or_default();
            let layer = written.rsplit('.').next().unwrap_or_default();
            let known = ADAPTED_MODULES.iter().find(|(name, _)| *name == layer);
            // Any other layer, such as one of latent attention, counts as all of them.
            let modules = known.map_or(&["all-linear"][..], |(_, modules)| modules);
            names.extend(modules.iter().map(|name| ((*name).to_owned(), keys.setting(item))));
        }
        self.job.set_named_lora_targets(worker.id, &worker.model, names);
        Ok(())
    }

    /// The actor's layers for multi-token prediction, which verl drops unless it is told not to.
    fn describe_prediction(&mut self, actor: &Worker) -> Result<(), Refusal> {
        if self.job.keys.flag(PREDICTS)? {
            let layers = u32::try_from(actor.model.architecture.mtp_layers).unwrap_or(1);
            if layers == 0 {
                let source = &actor.model.source;
                self.job.warn(format!(
                    "`{PREDICTS}` needs a model with layers for multi-token prediction, and the \
                     config of {source} names none; one is counted"
                ));
            }
            self.megatron_table(actor.id).mtp_layers.get_or_insert(layers.max(1));
        }
        Ok(())
    }

    fn describe_loss(&mut self, actor: &Worker, batch: &ModelBatch) -> Result<(), Refusal> {
        let keys = self.job.keys;
        let sums_squares = keys.flag(SQUARES)?;
        let distils_top_k = loss::distils_top_k(keys)?;
        // verl turns the fused kernel off without a word where it cannot serve.
        let can_fuse = batch.packed && !keys.flag(PREDICTS)?;
        let is_fused = can_fuse && keys.flag(FUSED)?;
        if is_fused && sums_squares {
            let message =
                "`calculate_sum_pi_squared` needs the logits, which fused kernels never make";
            self.job.add_conflict(message.into(), Override::new(FUSED, false));
        } else if can_fuse && !sums_squares && !distils_top_k && fusing_keeps_results(&actor.model)
        {
            self.job.offer(ChangeKind::Placement, FUSED, [true]);
        }
        let chunking_key = ACTOR.key("entropy_from_logits_with_chunking");
        let mut entropy = EntropyName::Whole;
        if keys.has(&chunking_key) {
            self.job.offer_flag(&chunking_key);
            if keys.flag(&chunking_key)? && !sums_squares {
                entropy = EntropyName::Chunked;
            }
        }
        // A top-k loss keeps a softmax beside the logits, as the entropy does.
        let keeps_softmax = loss::has_entropy_loss(keys)? || distils_top_k;
        let table = self.job.table_mut(actor.id);
        table.logprob = is_fused.then_some(LogprobName::Chunked);
        table.forward_entropy = Some(entropy);
        table.backward_entropy = keeps_softmax.then_some(entropy);
        let copies = self.habits.entropy_copies_logits;
        let table = self.megatron_table(actor.id);
        table.entropy_copies_logits = (!copies).then_some(false);
        table.divides_logits = Some(true);
        Ok(())
    }

    fn megatron_table(&mut self, model: ModelId) -> &mut MegatronTable {
        self.job.table_mut(model).megatron.get_or_insert_default()
    }
}
