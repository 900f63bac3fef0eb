//! EasyR1's FSDP1 models: the actor, the critic and the reference.

use shardlock_core::{Bytes, ModelId, Part, Rule, SaveMode, Transition};
use shardlock_job::file::{OptimizerName, StrategyName};
use shardlock_model::Dtype;

use super::batches::{ModelBatch, StepBatch};
use super::releases::{self, EasyR1};
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Citation;
use crate::recipe::models::FoundModel;
use crate::recipe::steps::{Steps, forward_without_adapter, load_on_every_rank};
use crate::recipe::tunables::{ChangeKind, Override};

const ACTOR: &str = "worker.actor";
const CRITIC: &str = "worker.critic";
const REFERENCE: &str = "worker.ref";

/// The FSDP models of a run.
pub(super) struct Models<'a> {
    release: &'a EasyR1,
    pub actor: Worker,
    critic: Option<Worker>,
    reference: Option<Worker>,
    /// The loss or the reward needs a reference's log-probs.
    has_kl: bool,
    /// Nothing in the actor's vision tower takes a gradient.
    pub has_frozen_tower: bool,
}

/// One model, and where it stays between its uses.
pub(super) struct Worker {
    pub id: ModelId,
    pub model: FoundModel,
    pub lora: bool,
    pub offloads_weights: bool,
    /// Unsharded FSDP1 keeps views of its weights from start-up and from each state dict, so an
    /// offload after those frees nothing.
    pub has_stale_views: bool,
    /// The prefix of its settings.
    prefix: &'static str,
    /// FSDP's CPU offload keeps it on the host.
    streamed: bool,
    /// Every rank reads the whole model onto its GPU, and shards it there.
    loads_onto_gpu: bool,
    forward_key: String,
    update: Option<Update>,
}

/// How a trained model takes its optimizer steps.
struct Update {
    steps: u32,
    offloads_optimizer: bool,
    /// The key that sizes its micro-batches.
    key: String,
}

impl<'a> Models<'a> {
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        release: &'a EasyR1,
        batch: &StepBatch,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let (mut actor, actor_batch) = Worker::add_trained(job, release, "actor", ACTOR, batch)?;
        let spares_tower = add_adapter(job, &mut actor)?;
        let is_frozen =
            actor.model.has_tower() && keys.flag("worker.actor.model.freeze_vision_tower")?;
        let mut critic = None;
        if keys.word("algorithm.adv_estimator")? == "gae" {
            critic = Some(Worker::add_trained(job, release, "critic", CRITIC, batch)?.0);
        }
        let has_kl = !keys.flag("algorithm.disable_kl")?;
        // An actor with an adapter is its own reference.
        let mut reference = None;
        if has_kl && !actor.lora {
            let model = job.find_model("ref", "worker.actor.model.model_path")?;
            let sharded_as = if release.reference_has_own_worker { REFERENCE } else { ACTOR };
            let worker = Worker::add(job, "ref", REFERENCE, sharded_as, model, &actor_batch)?;
            job.offer_flag("worker.ref.fsdp.enable_cpu_offload");
            reference = Some(worker);
        }
        let has_frozen_tower = is_frozen || spares_tower;
        Ok(Self { release, actor, critic, reference, has_kl, has_frozen_tower })
    }

    /// In the order in which they are built.
    fn all(&self) -> impl Iterator<Item = &Worker> {
        let mut others = [Some(&self.actor), self.reference.as_ref()];
        if self.release.reference_has_own_worker {
            others.reverse();
        }
        self.critic.iter().chain(others.into_iter().flatten())
    }

    fn trained(&self) -> impl Iterator<Item = &Worker> {
        [&self.actor].into_iter().chain(&self.critic)
    }

    /// The models whose weights are on the GPU when the engine starts.
    pub(super) fn resident(&self) -> Vec<ModelId> {
        let stays = |it: &&Worker| !it.streamed && (!it.offloads_weights || it.has_stale_views);
        self.all().filter(stays).map(|worker| worker.id).collect()
    }

    pub(super) fn load(&self) -> Steps {
        self.all().map(|worker| worker.load(self.release.cite(releases::BUILD))).collect()
    }

    pub(super) fn resume(&self) -> Steps {
        let source = self.release.cite(releases::RESUME);
        let resume = |worker: &Worker| {
            let mut steps = worker.with_weights(source, Transition::Resume(worker.id), None);
            worker.offload_optimizer(&mut steps, source);
            steps
        };
        self.trained().map(resume).collect()
    }

    pub(super) fn save(&self) -> Steps {
        let save = |worker: &Worker| {
            let save = Transition::Save { model: worker.id, mode: SaveMode::Blocking };
            worker.with_weights(self.release.cite(releases::SAVE), save, None)
        };
        self.trained().map(save).collect()
    }

    /// From a generated batch to updated weights.
    pub(super) fn learn(&self) -> Steps {
        let Self { release, actor, .. } = self;
        let forward = |worker: &Worker, code, work| {
            worker.with_weights(release.cite(code), work, Some(&worker.forward_key))
        };
        let mut steps = forward(actor, releases::LOG_PROBS, Transition::forward(actor.id));
        if let Some(reference) = &self.reference {
            let work = Transition::forward(reference.id);
            steps.append(forward(reference, releases::REFERENCE_LOG_PROBS, work));
        } else if self.has_kl {
            let work = forward_without_adapter(actor.id);
            steps.append(forward(actor, releases::REFERENCE_LOG_PROBS, work));
        }
        if let Some(critic) = &self.critic {
            steps.append(forward(critic, releases::VALUES, Transition::forward(critic.id)));
            steps.append(critic.update(release.cite(releases::UPDATE_CRITIC)));
        }
        steps.append(actor.update(release.cite(releases::UPDATE_ACTOR)));
        steps
    }
}

/// Gives the actor its adapter, if it has one. Returns whether that leaves the vision tower out.
fn add_adapter(job: &mut JobBuilder<'_>, actor: &mut Worker) -> Result<bool, Refusal> {
    let keys = job.keys;
    let Some(rank) = keys.positive("worker.actor.model.lora.rank")? else { return Ok(false) };
    actor.lora = true;
    let table = job.table_mut(actor.id);
    table.lora_rank = Some(rank);
    // `torch_dtype` is then that of the adapter alone.
    table.adapter_dtype = table.dtype;
    table.dtype = Some(Dtype::Bf16);
    let targets_key = "worker.actor.model.lora.target_modules";
    let targets = keys.optional(targets_key)?.unwrap_or_default();
    let targets =
        targets.split(',').map(|name| (name.trim().to_owned(), keys.setting(targets_key)));
    job.set_named_lora_targets(
        actor.id,
        &actor.model,
        targets.filter(|(name, _)| !name.is_empty()),
    );

    let excluded_key = "worker.actor.model.lora.exclude_modules";
    match keys.optional(excluded_key)?.as_deref() {
        None | Some("") => Ok(false),
        Some(".*visual.*") => Ok(true),
        Some(_) => {
            let setting = keys.setting(excluded_key);
            job.warn(format!("not modelled: {setting}; the adapter is taken to leave nothing out"));
            Ok(false)
        }
    }
}

/// A model that FSDP keeps on the host is first read onto the GPU, which no move of it can show.
fn check_whole_copy(job: &mut JobBuilder<'_>, name: &str, whole: Bytes, init_key: &str) {
    let message = format!("at start-up every rank reads all {whole} of `{name}` onto its GPU");
    if whole > job.options.gpu_memory {
        job.add_fault(Rule::GpuOverBudget, message, Override::new(init_key, true));
    } else {
        job.warn(format!("{message}, which the figures leave out; {init_key}=true avoids that"));
    }
}

impl Worker {
    /// Adds what every model has. Its ranks are those under `sharded_as`.
    fn add(
        job: &mut JobBuilder<'_>,
        name: &str,
        prefix: &'static str,
        sharded_as: &str,
        model: FoundModel,
        batch: &ModelBatch,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let fsdp = |key: &str| format!("{prefix}.fsdp.{key}");
        let id = job.add_model(name)?;
        let gpus = job.gpus();
        let size_key = format!("{sharded_as}.fsdp.fsdp_size");
        let shards = keys.positive(&size_key)?.map_or(gpus, |size| size.min(gpus));
        if shards < gpus {
            job.offer(ChangeKind::Layout, &size_key, [-1]);
        }
        batch.describe(job, id);
        job.set_parallel_key(id, &size_key);

        let streamed = keys.flag(&fsdp("enable_cpu_offload"))?;
        let offload_key = format!("{prefix}.offload.offload_params");
        // The offload passes over whatever FSDP keeps on the host.
        let offloads_weights = !streamed && keys.flag(&offload_key)?;
        if !streamed {
            job.offer_flag(&offload_key);
        }
        let has_stale_views =
            offloads_weights && shards == 1 && !keys.flag(&fsdp("use_orig_params"))?;
        let loads_onto_gpu = !keys.flag(&fsdp("enable_rank0_init"))?;
        let reshards = keys.flag(&fsdp("enable_full_shard"))?;
        for (key, is_off) in
            [("enable_rank0_init", loads_onto_gpu), ("enable_full_shard", !reshards)]
        {
            if is_off {
                job.offer(ChangeKind::Layout, &fsdp(key), [true]);
            }
        }

        let dtype = keys.dtype(&fsdp("torch_dtype"))?;
        let dtype = dtype.unwrap_or(if prefix == REFERENCE { Dtype::Bf16 } else { Dtype::F32 });
        if loads_onto_gpu && streamed {
            let whole = model.architecture.size(dtype, 1).whole;
            check_whole_copy(job, name, whole, &fsdp("enable_rank0_init"));
        }

        let forward = batch.cut_forward(job)?;
        let tokens = job.token_range(forward.tokens);
        let table = job.table_mut(id);
        table.source = Some(model.source.clone());
        table.strategy = Some(StrategyName::Fsdp1);
        table.shards = Some(shards);
        table.dtype = Some(dtype);
        table.compute_dtype = keys.dtype(&fsdp("mp_param_dtype"))?;
        table.streamed = streamed.then_some(true);
        table.reshard_after_forward = Some(reshards);
        table.pins_segments = (shards > 1 && !streamed && !offloads_weights).then_some(true);
        table.tokens = Some(tokens);
        table.forward_tokens = Some(tokens);
        table.forward_micro_batches = Some(forward.count);
        Ok(Self {
            id,
            model,
            lora: false,
            offloads_weights,
            has_stale_views,
            prefix,
            streamed,
            loads_onto_gpu: loads_onto_gpu && shards > 1,
            forward_key: forward.key,
            update: None,
        })
    }

    /// Adds the actor or the critic.
    fn add_trained(
        job: &mut JobBuilder<'_>,
        release: &EasyR1,
        name: &str,
        prefix: &'static str,
        batch: &StepBatch,
    ) -> Result<(Self, ModelBatch), Refusal> {
        let keys = job.keys;
        let model = job.find_model(name, &format!("{prefix}.model.model_path"))?;
        let batch = batch.divide_for(job, release, prefix, &model)?;
        let mut worker = Self::add(job, name, prefix, prefix, model, &batch)?;
        let (micro_batches, steps) = batch.cut_update(job)?;

        let offload_key = format!("{prefix}.offload.offload_optimizer");
        let offloads_optimizer = keys.flag(&offload_key)?;
        if !worker.streamed {
            job.offer_flag(&offload_key);
        } else if offloads_optimizer {
            let message = "this would bring the optimizer's state to the GPU, while FSDP's CPU \
                           offload keeps the weights on the host";
            job.add_conflict(message.into(), Override::new(&offload_key, false));
        }
        let checkpointing_key = format!("{prefix}.model.enable_gradient_checkpointing");
        job.offer(ChangeKind::Layout, &checkpointing_key, [true]);
        let optimizer_key = format!("{prefix}.optim.strategy");
        let is_kahan = keys.word(&optimizer_key)? == "adamw_bf16";
        let halved = Override::new(&format!("{prefix}.fsdp.torch_dtype"), "bf16");
        let compensated = Override::new(&optimizer_key, "adamw_bf16");
        job.offer_together(ChangeKind::Precision, [vec![halved, compensated]]);

        let tokens = job.token_range(micro_batches.tokens);
        let table = job.table_mut(worker.id);
        table.tokens = Some(tokens);
        table.micro_batches = Some(micro_batches.count);
        table.checkpointing = Some(keys.flag(&checkpointing_key)?);
        table.optimizer = is_kahan.then_some(OptimizerName::AdamwKahan);
        table.fused_optimizer = (!is_kahan).then_some(true);
        let offloads_optimizer = offloads_optimizer && !worker.streamed;
        worker.update = Some(Update { steps, offloads_optimizer, key: micro_batches.key });
        Ok((worker, batch))
    }

    fn load(&self, source: Citation) -> Steps {
        let init_key = format!("{}.fsdp.enable_rank0_init", self.prefix);
        let dtype_key = format!("{}.fsdp.torch_dtype", self.prefix);
        let load = if self.loads_onto_gpu { load_on_every_rank } else { Transition::load };
        let mut steps = Steps::default();
        steps.add_because(source, load(self.id), dtype_key.as_str());
        steps.add_because(source, Transition::Shard(self.id), dtype_key.as_str());
        if self.loads_onto_gpu && !self.streamed {
            // The gather stands for the whole copy that each rank cuts its shard from.
            steps.add_because(source, Transition::Gather(self.id), init_key.as_str());
            steps.add(source, Transition::Reshard(self.id));
        }
        if self.update.is_some() {
            steps.add(source, Transition::BuildOptimizer(self.id));
        }
        if !self.has_stale_views {
            self.offload_weights(&mut steps, source);
        }
        steps
    }

    /// The optimizer's state comes back for the whole update, and not only for its steps.
    fn update(&self, source: Citation) -> Steps {
        let mut steps = Steps::default();
        let Some(update) = &self.update else { return steps };
        let state_key = super::CLUSTER.gpus_each;
        let mut mini_batch = Steps::default();
        mini_batch.add_because(source, Transition::backward(self.id), update.key.as_str());
        mini_batch.add_because(source, Transition::Step(self.id), state_key);

        self.onload_weights(&mut steps, source);
        if update.offloads_optimizer {
            steps.add_because(source, Transition::onload(self.id.part(Part::Optimizer)), state_key);
        }
        steps.repeat(update.steps, mini_batch);
        self.offload_weights(&mut steps, source);
        self.offload_optimizer(&mut steps, source);
        steps
    }

    /// `work`, which needs only the weights, with their moves around it.
    fn with_weights(&self, source: Citation, work: Transition, key: Option<&str>) -> Steps {
        let mut steps = Steps::default();
        self.onload_weights(&mut steps, source);
        steps.add_because(source, work, key);
        self.offload_weights(&mut steps, source);
        steps
    }

    pub(super) fn onload_weights(&self, steps: &mut Steps, source: Citation) {
        if self.offloads_weights {
            steps.add_because(source, Transition::onload(self.id), super::CLUSTER.gpus_each);
        }
    }

    /// Each of EasyR1's offloads also empties the allocator's cache.
    pub(super) fn offload_weights(&self, steps: &mut Steps, source: Citation) {
        if self.offloads_weights {
            steps.add(source, Transition::offload(self.id));
            steps.add(source, Transition::Trim);
        }
    }

    fn offload_optimizer(&self, steps: &mut Steps, source: Citation) {
        if self.update.as_ref().is_some_and(|update| update.offloads_optimizer) {
            steps.add(source, Transition::offload(self.id.part(Part::Optimizer)));
            steps.add(source, Transition::Trim);
        }
    }
}
