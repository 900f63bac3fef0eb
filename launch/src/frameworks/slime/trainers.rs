//! The actor's process, whose one set of weights the reference and the teacher are swapped into,
//! and the critic's.

use shardlock_core::{Bytes, HostCopy, ModelId, SaveMode, Transition};
use shardlock_job::file::{EntropyName, Memory, Range};
use shardlock_model::Dtype;

use super::batches::{Batch, Passes};
use super::placement::{OFFLOAD_TRAIN, Placement};
use super::precision;
use super::releases::{self, Slime};
use crate::Refusal;
use crate::backends::megatron::{self, Spelling, Work};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Citation;
use crate::recipe::images::Images;
use crate::recipe::keys::Keys;
use crate::recipe::models::FoundModel;
use crate::recipe::steps::{Steps, sync_with};
use crate::recipe::tunables::ChangeKind;

const BUCKET: &str = "update_weight_buffer_size";
const REFRESH: &str = "ref_update_interval";
/// More bytes than any GPU has.
const SIZE_MAX: u64 = 1 << 40;

/// A process with a model that is trained.
struct Process {
    id: ModelId,
    passes: Passes,
    has_backups: bool,
}

pub(super) struct Trainers<'a> {
    release: &'a Slime,
    placement: &'a Placement,
    actor: Process,
    critic: Option<Process>,
    /// The reference and the teacher, in the order of their passes.
    frozen: Vec<ModelId>,
    /// The reference, if it takes the actor's weights now and then, and how often.
    refreshed: Option<(ModelId, u32)>,
    /// The actor's log-probs come from a pass of their own.
    scores_first: bool,
    save_mode: SaveMode,
}

impl<'a> Trainers<'a> {
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        release: &'a Slime,
        placement: &'a Placement,
        model: &FoundModel,
        batch: &Batch,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let spelling = spelling(keys)?.ranks(placement.actor_gpus);
        let add = |job: &mut JobBuilder<'_>, name, spelling: &Spelling, work| {
            let id = job.add_model(name)?;
            job.table_mut(id).source = Some(model.source.clone());
            let layout = megatron::describe(job, id, model, spelling, work)?;
            Ok::<_, Refusal>((id, layout))
        };

        let (id, layout) = add(job, "actor", &spelling, Work::Trained)?;
        let passes = batch.passes(job, release, &layout)?;
        let mut sharing_layout = vec![(id, &spelling)];
        let mut actor = Process { id, passes, has_backups: true };
        let copies = precision::copies(job, id, model, &layout)?;
        actor.describe(job, release, placement, actor_backups(keys)?, copies)?;
        describe_loss(job, release, id)?;
        describe_sync(job, id)?;

        let has_reference = keys.number("kl_coef")? != 0.0 || keys.flag("use_kl_loss")?;
        let mut frozen = Vec::new();
        let mut refreshed = None;
        for (name, is_there) in [("ref", has_reference), ("teacher", has_teacher(job)?)] {
            if !is_there {
                continue;
            }
            let (id, _) = add(job, name, &spelling, Work::Frozen)?;
            actor.passes.describe(job, id);
            let interval = keys.positive(REFRESH)?.filter(|_| name == "ref");
            refreshed = refreshed.or(interval.map(|interval| (id, interval)));
            let dtype = dtype(keys)?;
            let table = job.table_mut(id);
            table.dtype = Some(dtype);
            table.swaps_into = Some("actor".into());
            table.copies_logits = Some(true);
            table.refreshed = interval.map(|_| true);
            table.micro_batches = None;
            table.megatron.get_or_insert_default().releases_communicators =
                placement.pauses.then_some(true);
            sharing_layout.push((id, &spelling));
            frozen.push(id);
        }

        let critic_spelling =
            spelling.clone().ranks(placement.critic_gpus.unwrap_or(placement.actor_gpus));
        let mut critic = None;
        if placement.has_critic {
            let (id, layout) = add(job, "critic", &critic_spelling, Work::Trained)?;
            let passes = batch.passes(job, release, &layout)?;
            match placement.critic_gpus {
                Some(gpus) => job.add_pool(id, gpus),
                None => job.table_mut(id).own_process = Some(true),
            }
            sharing_layout.push((id, &critic_spelling));
            let mut process = Process { id, passes, has_backups: false };
            let copies = precision::copies(job, id, model, &layout)?;
            process.describe(job, release, placement, 0, copies)?;
            critic = Some(process);
        }
        megatron::offer(job, &sharing_layout);
        if model.has_tower() && keys.settings.under("multimodal_keys").next().is_some() {
            let budgeted = keys.flag(super::batches::DYNAMIC)?;
            job.count_images(Images { budgeted, ..Images::default() })?;
        }

        let scores_first = scores_first(keys, release, &actor.passes)?;
        let save_mode =
            if keys.flag("async_save")? { SaveMode::Staged } else { SaveMode::Blocking };
        Ok(Self { release, placement, actor, critic, frozen, refreshed, scores_first, save_mode })
    }

    pub(super) fn build(&self) -> Steps {
        let source = self.release.cite(releases::BUILD);
        let mut steps = self.actor.build(source);
        for &model in &self.frozen {
            steps.add(source, Transition::Load { model, by: HostCopy::Shard });
        }
        self.pause(&mut steps, &self.actor);
        if let Some(critic) = &self.critic {
            steps.append(critic.build(source));
            self.pause(&mut steps, critic);
        }
        steps
    }

    /// One rollout's training, and the checkpoint after it.
    pub(super) fn train(&self, save_interval: Option<u32>) -> Steps {
        let source = self.release.cite(releases::SAVE);
        let critic = self.critic.iter().map(|critic| (critic, self.train_critic(critic)));
        let mut steps = Steps::default();
        let mut saves = Steps::default();
        for (process, work) in critic.chain([(&self.actor, self.train_actor())]) {
            let mut save = Steps::default();
            save.add(source, Transition::Save { model: process.id, mode: self.save_mode });
            self.unpause(&mut steps, process);
            steps.append(work);
            if self.release.saves_before_pause {
                steps.every(save_interval, save);
            } else {
                self.unpause(&mut saves, process);
                saves.append(save);
                self.pause(&mut saves, process);
            }
            self.pause(&mut steps, process);
        }
        if !self.release.saves_before_pause {
            steps.every(save_interval, saves);
        }
        if !self.placement.pauses {
            steps.add(self.release.cite(releases::DRIVER), Transition::Trim);
        }
        steps
    }

    /// Beside its engines the actor sends its host copy, and stays paused. Engines elsewhere are
    /// sent what is on the GPU.
    pub(super) fn sync(&self, engine: ModelId) -> Steps {
        let is_colocated = self.placement.rollout_gpus.is_none();
        let sync = sync_with(self.actor.id, engine, |options| options.via_host = is_colocated);
        let mut steps = Steps::default();
        if !is_colocated {
            self.unpause(&mut steps, &self.actor);
        }
        steps.add_because(self.release.cite(releases::SYNC), sync, BUCKET);
        if !is_colocated {
            self.pause(&mut steps, &self.actor);
        }
        steps
    }

    fn train_critic(&self, critic: &Process) -> Steps {
        let source = self.release.cite(releases::TRAIN_CRITIC);
        let mut steps = Steps::default();
        steps.add_because(source, Transition::forward(critic.id), critic.passes.key);
        steps.append(critic.update(source));
        steps
    }

    fn train_actor(&self) -> Steps {
        let source = self.release.cite(releases::TRAIN_ACTOR);
        let actor = self.actor.id;
        let key = self.actor.passes.key;
        let swapped_in = |model, work| {
            let mut steps = Steps::default();
            steps.add(source, Transition::offload(actor));
            steps.add(source, Transition::onload(model));
            steps.add_because(source, work, key);
            steps.add(source, Transition::offload(model));
            steps.add(source, Transition::onload(actor));
            steps
        };
        let mut steps: Steps = self
            .frozen
            .iter()
            .map(|&model| swapped_in(model, Transition::forward(model)))
            .collect();
        if self.scores_first {
            steps.add_because(source, Transition::forward(actor), key);
        }
        steps.append(self.actor.update(source));
        if let Some((reference, interval)) = self.refreshed {
            let sync = sync_with(actor, reference, |options| options.via_host = true);
            steps.every(Some(interval), swapped_in(reference, sync));
        }
        steps
    }

    fn pause(&self, steps: &mut Steps, process: &Process) {
        if self.placement.pauses {
            let source = self.release.cite(releases::SLEEP);
            steps.add_because(source, Transition::Pause(process.id), OFFLOAD_TRAIN);
        }
    }

    fn unpause(&self, steps: &mut Steps, process: &Process) {
        if self.placement.pauses {
            steps.add(self.release.cite(releases::WAKE), Transition::Unpause(process.id));
        }
    }
}

impl Process {
    /// `backups` are the host copies of its weights that slime itself keeps. `copies` is the most
    /// that it holds of them on the GPU in another precision.
    fn describe(
        &mut self,
        job: &mut JobBuilder<'_>,
        release: &Slime,
        placement: &Placement,
        mut backups: u8,
        copies: Bytes,
    ) -> Result<(), Refusal> {
        const MARGIN: &str = "train_memory_margin_bytes";
        let keys = job.keys;
        self.passes.describe(job, self.id);
        if placement.pauses && release.pause_copies_buffers {
            // The weight buffer, and a gradient buffer of twice its size.
            backups += 3;
        }
        self.has_backups = backups > 0;
        // The memory saver refuses an allocation that would leave less than this free.
        let margin = if placement.pauses && keys.has(MARGIN) { size(keys, MARGIN)? } else { 0 };
        let most = margin.saturating_add(copies.0);
        let dtype = dtype(keys)?;
        let table = job.table_mut(self.id);
        table.dtype = Some(dtype);
        table.backups = self.has_backups.then_some(backups);
        table.megatron.get_or_insert_default().releases_communicators =
            placement.pauses.then_some(true);
        let range = |low, high| {
            (high > 0).then_some(Range { low: Memory(Bytes(low)), high: Memory(Bytes(high)) })
        };
        table.extra_backward = range(margin, most);
        table.extra_forward = range(0, copies.0);
        Ok(())
    }

    fn build(&self, source: Citation) -> Steps {
        let mut steps = Steps::default();
        steps.add(source, Transition::Load { model: self.id, by: HostCopy::Shard });
        steps.add(source, Transition::onload(self.id));
        steps.add(source, Transition::BuildOptimizer(self.id));
        self.back_up(&mut steps, source);
        steps
    }

    fn update(&self, source: Citation) -> Steps {
        let mut one = Steps::default();
        one.add_because(source, Transition::backward(self.id), self.passes.key);
        one.add(source, Transition::Step(self.id));
        let mut steps = Steps::default();
        steps.repeat(self.passes.optimizer_steps, one);
        self.back_up(&mut steps, source);
        steps
    }

    fn back_up(&self, steps: &mut Steps, source: Citation) {
        if self.has_backups {
            steps.add(source, Transition::Backup(self.id));
        }
    }
}

/// Megatron's own flags, with what slime sets after parsing them.
fn spelling(keys: &Keys<'_>) -> Result<Spelling, Refusal> {
    const DISPATCHER: &str = "moe_token_dispatcher_type";
    let spelling = Spelling::default().arguments("").fixed("use_distributed_optimizer", "true");
    let is_replaced = keys.word(DISPATCHER)? == "allgather";
    Ok(if is_replaced { spelling.fixed(DISPATCHER, "alltoall") } else { spelling })
}

pub(super) fn dtype(keys: &Keys<'_>) -> Result<Dtype, Refusal> {
    Ok(if keys.flag("fp16")? { Dtype::F16 } else { Dtype::Bf16 })
}

/// The latest weights, an old actor with a copy that waits to become it, and what a delta is
/// taken against.
fn actor_backups(keys: &Keys<'_>) -> Result<u8, Refusal> {
    let mut backups = 1;
    if keys.flag("keep_old_actor")? {
        backups += if keys.count(super::SYNC_INTERVAL)? == 1 { 2 } else { 1 };
    }
    if keys.word("update_weight_mode")? == "delta" {
        backups += 1;
    }
    Ok(backups)
}

/// Whether the actor's old log-probs take a pass of their own.
fn scores_first(keys: &Keys<'_>, release: &Slime, passes: &Passes) -> Result<bool, Refusal> {
    if keys.flag("get_mismatch_metrics")? {
        return Ok(true);
    }
    if keys.flag("use_rollout_logprobs")? {
        return Ok(false);
    }
    let records_routes = if keys.flag("use_rollout_routing_replay")? {
        !release.reuses_under_replay
    } else {
        keys.flag("use_routing_replay")?
    };
    Ok(!release.reuses_log_probs
        || passes.optimizer_steps > 1
        || records_routes
        || keys.word("loss_type")? == "custom_loss"
        || keys.number("kl_coef")? != 0.0
        || keys.any_flag(&["keep_old_actor", "use_opd"])?
        || matches!(keys.word("advantage_estimator")?.as_str(), "ppo" | "gspo"))
}

/// Whether a teacher is swapped into the actor's process.
fn has_teacher(job: &mut JobBuilder<'_>) -> Result<bool, Refusal> {
    let keys = job.keys;
    if !keys.flag("use_opd")? {
        return Ok(false);
    }
    match keys.word("opd_type")?.as_str() {
        "megatron" => Ok(true),
        "sglang" => {
            job.assume("the teacher's server has GPUs of its own, which are not checked");
            Ok(false)
        }
        _ => Err(keys.bad("opd_type", "--use-opd needs `megatron` or `sglang` here")),
    }
}

/// The tensors as large as the fp32 logits that the loss holds beside them.
fn describe_loss(job: &mut JobBuilder<'_>, release: &Slime, actor: ModelId) -> Result<(), Refusal> {
    const CHUNK: &str = "log_probs_chunk_size";
    let keys = job.keys;
    let further = [
        keys.number("rollout_temperature")? != 1.0,
        keys.number("entropy_coef")? != 0.0,
        keys.number("rollout_top_p")? != 1.0,
    ];
    // Without a shared softmax there are a clone for the log-probs, and a clone and a softmax for
    // the entropy, which is always taken.
    let copies =
        if release.shares_softmax { 1 + further.iter().filter(|it| **it).count() } else { 3 };
    let forward_entropy = !release.shares_softmax && keys.flag("use_rollout_entropy")?;
    let chunk = keys.positive(CHUNK)?.map(u64::from);
    let table = job.table_mut(actor);
    // In a job file a copy is one such tensor, and the entropy two.
    table.copies_logits = (copies != 2).then_some(true);
    table.backward_entropy = (copies >= 2).then_some(EntropyName::Whole);
    table.forward_entropy = forward_entropy.then_some(EntropyName::Whole);
    table.megatron.get_or_insert_default().loss_chunk = chunk;
    Ok(())
}

fn describe_sync(job: &mut JobBuilder<'_>, actor: ModelId) -> Result<(), Refusal> {
    let bucket = size(job.keys, BUCKET)?.max(1);
    let smaller = [512 << 20, 256 << 20].into_iter().filter(|size| *size < bucket);
    if smaller.clone().next().is_some() {
        job.offer(ChangeKind::Placement, BUCKET, [bucket].into_iter().chain(smaller));
    }
    let bucket = Memory(Bytes(bucket));
    let table = job.table_mut(actor);
    table.sync_bucket = Some(bucket);
    // A bucket is gathered, and then converted and flattened into a second one.
    table.extra_sync = Some(Range { low: Memory(Bytes::ZERO), high: bucket });
    Ok(())
}

/// A number of bytes, which may be far more than a count.
fn size(keys: &Keys<'_>, key: &str) -> Result<u64, Refusal> {
    let bytes = keys.word(key)?.replace('_', "").parse().ok().filter(|bytes| *bytes <= SIZE_MAX);
    bytes.ok_or_else(|| keys.bad(key, "expected a whole number of bytes"))
}
