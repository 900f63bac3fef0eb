//! How the actor's weights are read for a sync, and what that holds.

use shardlock_core::{Bytes, ModelId, Rule, Transition};
use shardlock_job::file::{GatherName, Memory};
use shardlock_model::Dtype;
use shardlock_model::memory::whole_copies;

use super::code::{ENGINE_WORKER_EXPORT, MEGATRON_EXPORT, VEOMNI_EXPORT};
use super::engine::Place;
use super::releases::Verl;
use super::trainers::STRATEGY;
use crate::Refusal;
use crate::backends::engines::sglang;
use crate::backends::verl_worker::{Backend, Worker};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Citation;
use crate::recipe::steps::{Steps, sync_with};
use crate::recipe::tunables::{ChangeKind, Override};

pub(super) const BUCKET: &str =
    "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes";
pub(super) const LAYERED: &str = "actor_rollout_ref.rollout.layered_summon";
const LOAD_FORMAT: &str = "actor_rollout_ref.rollout.load_format";
const MERGE: &str = "actor_rollout_ref.model.lora.merge";

/// Whether an adapter would reach the engine only as part of whole weights.
pub(super) fn sends_merged_weights(
    job: &JobBuilder<'_>,
    release: &Verl,
    actor: &Worker,
    place: Place,
) -> Result<bool, Refusal> {
    let always_merges = actor.is_megatron() && !release.megatron.is_some_and(|it| it.sends_adapter);
    let has_no_slot = sglang::is_chosen(job) && !release.sglang.takes_adapter;
    let must = always_merges || has_no_slot || place.own_gpus.is_some();
    Ok(job.keys.flag(MERGE)? || actor.lora && must)
}

/// What an engine does with its base weights between two syncs.
#[derive(Clone, Copy)]
pub(super) struct Receiver {
    pub place: Place,
    pub sleeps: bool,
    /// Its sleep leaves them undefined.
    pub drops_base: bool,
    pub is_npu: bool,
}

/// The export of one launch's actor.
pub(super) struct Export<'a> {
    actor: &'a Worker,
    release: &'a Verl,
    legacy: bool,
    /// A sync sends the adapter alone, and the engine keeps its base weights.
    pub only_adapter: bool,
    /// If FSDP1 gathers the whole model to read or merge an adapter, the key that can stop that.
    whole_gather_key: Option<&'static str>,
    /// The export is a copy on the host, so an offloaded actor is gone before the sync.
    to_host: bool,
    /// Megatron's gradient buffer comes back with the weights.
    brings_gradients: bool,
}

impl<'a> Export<'a> {
    /// Reads that of the launch, and adds what it holds to the job.
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        release: &'a Verl,
        actor: &'a Worker,
        legacy: bool,
        receiver: Receiver,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let sends_adapter =
            actor.lora && !sends_merged_weights(job, release, actor, receiver.place)?;
        if actor.is_megatron() {
            describe_sync(job, release, actor, legacy, None)?;
            let only_adapter = sends_adapter && !(receiver.sleeps && receiver.drops_base);
            let whole_gather_key = None;
            return Ok(Self {
                actor,
                release,
                legacy,
                only_adapter,
                whole_gather_key,
                to_host: false,
                brings_gradients: release.megatron.is_some_and(|it| it.syncs_with_gradients(keys)),
            });
        }
        let merges = actor.lora && keys.flag(MERGE)?;
        if actor.lora && !merges && !sends_adapter {
            job.warn(format!(
                "this verl has no way to send an adapter to this engine, so all weights are taken \
                 to be sent; from 0.7.1, {MERGE}=true does that"
            ));
        }
        let layered = keys.flag(LAYERED)?;
        let to_host = actor.lora && legacy && release.exports_lora_to_host;
        // The legacy workers assume that a sleep has dropped the base, even one at level 1.
        let assumes_base_dropped = to_host && !layered && !receiver.is_npu;
        let resends_base = receiver.sleeps && (receiver.drops_base || assumes_base_dropped);
        // FSDP1 must gather parameters to read or merge an adapter.
        let gathers = (merges || sends_adapter) && actor.is_fsdp1() && actor.shards > 1;
        if sends_adapter {
            check_layered_summon(job, layered, gathers)?;
        }
        let sends_base = sends_adapter && !layered && check_base_on_host(job, actor, resends_base)?;
        // The base goes to the host and back while FSDP1 still holds the gathered copy. On one
        // shard that is the shard itself, and the gather stands for the copy that comes back.
        let copies_base = sends_base && actor.is_fsdp1();
        let doubles = actor.lora && actor.shards == 1 && (copies_base || actor.has_stale_views);
        job.table_mut(actor.id).gather_copies_model = (copies_base && gathers).then_some(true);
        let gathers_by_layer = gathers && sends_adapter && layered;
        let falls_back = sends_adapter && layered && falls_back(job, release, actor)?;
        let adapter_export = match (sends_adapter && gathers, layered && !falls_back) {
            (false, _) => None,
            (true, true) => Some(GatherName::Layered),
            (true, false) => Some(GatherName::StateDict),
        };
        describe_sync(job, release, actor, legacy, adapter_export)?;
        let gather_key = if merges { STRATEGY } else { LAYERED };
        Ok(Self {
            actor,
            release,
            legacy,
            only_adapter: sends_adapter && !resends_base,
            whole_gather_key: (gathers && !gathers_by_layer || doubles).then_some(gather_key),
            to_host: to_host || !legacy && actor.is_fsdp2() && sends_adapter,
            brings_gradients: false,
        })
    }

    fn streams(&self) -> bool {
        self.release.streams_fsdp2_export && self.actor.is_fsdp2() && !self.actor.lora
    }

    fn offloads(&self) -> bool {
        self.actor.offloads_weights && !self.actor.has_stale_views
    }

    fn is_from_host(&self) -> bool {
        self.offloads() && (self.streams() || self.to_host)
    }

    /// Takes the actor's state dict, for the function `hand_over`.
    pub(super) fn take(&self, steps: &mut Steps, hand_over: Citation) {
        let actor = self.actor;
        let source = match actor.backend {
            _ if self.legacy => hand_over,
            Backend::Fsdp1 | Backend::Fsdp2 => self.release.cite(ENGINE_WORKER_EXPORT),
            Backend::Megatron => self.release.cite(MEGATRON_EXPORT),
            Backend::VeOmni => self.release.cite(VEOMNI_EXPORT),
        };
        if self.brings_gradients {
            actor.onload_with_gradients(steps, source);
        } else if !self.streams() {
            actor.onload_weights(steps, source);
        }
        if let Some(key) = self.whole_gather_key {
            steps.add_because(source, Transition::Gather(actor.id), key);
            steps.add(source, Transition::Reshard(actor.id));
            steps.add(source, Transition::Trim);
        }
        if self.to_host && !actor.has_stale_views {
            actor.offload_weights(steps, source);
        }
    }

    pub(super) fn sync(&self, engine: ModelId) -> Transition {
        sync_with(self.actor.id, engine, |options| {
            options.only_adapter = self.only_adapter;
            options.via_host = self.is_from_host();
        })
    }

    /// Offloads what [`Self::take`] left on the GPU. Even where verl offloads before the sync, a
    /// state dict on the GPU keeps the shard there until it has been sent.
    pub(super) fn put_away(&self, steps: &mut Steps, source: Citation) {
        if self.brings_gradients {
            self.actor.free_gradient_buffer(steps, source);
        }
        if self.offloads() && !self.is_from_host() {
            steps.add(source, Transition::offload(self.actor.id));
        }
    }
}

/// Refuses `layered_summon` over a dummy base, and offers it where the export `gathers`.
fn check_layered_summon(
    job: &mut JobBuilder<'_>,
    layered: bool,
    gathers: bool,
) -> Result<(), Refusal> {
    let is_dummy = job.keys.word(LOAD_FORMAT)?.contains("dummy");
    let real_base = Override::new(LOAD_FORMAT, "safetensors");
    if layered && is_dummy {
        let message =
            "`layered_summon` sends only the adapter, so the engine must load real weights";
        job.add_conflict(message.into(), real_base);
    } else if gathers && !layered {
        let mut overrides = vec![Override::new(LAYERED, true)];
        if is_dummy {
            overrides.push(real_base);
        }
        job.offer_together(ChangeKind::Placement, [overrides]);
    }
    Ok(())
}

/// Whether `layered_summon` finds no adapter, and summons the whole model to the host instead.
fn falls_back(job: &mut JobBuilder<'_>, release: &Verl, actor: &Worker) -> Result<bool, Refusal> {
    let falls_back = release.layered_summon_falls_back
        && actor.is_fsdp1()
        && !job.keys.flag("actor_rollout_ref.actor.fsdp_config.use_orig_params")?;
    if falls_back && actor.shards == 1 {
        let message = "`layered_summon` falls back to a summon that FSDP1 refuses on one shard";
        job.add_conflict(message.into(), Override::new(LAYERED, false));
    }
    Ok(falls_back)
}

/// To send the base under an adapter, every rank first copies all of it to the host. Returns
/// whether the base is ever sent.
fn check_base_on_host(
    job: &mut JobBuilder<'_>,
    actor: &Worker,
    in_every_sync: bool,
) -> Result<bool, Refusal> {
    let (when, cure) = if in_every_sync {
        ("each sync", Override::new(LAYERED, true))
    } else if job.keys.word(LOAD_FORMAT)?.contains("dummy") {
        ("the first sync", Override::new(LOAD_FORMAT, "safetensors"))
    } else {
        return Ok(false);
    };
    let dtype = job.table_mut(actor.id).dtype.unwrap_or(Dtype::F32);
    let copies = whole_copies(&actor.model.architecture, dtype, job.gpus_per_node());
    let message =
        format!("in {when} every rank copies the whole base to the host, which is {copies} a node");
    if job.options.host_memory.is_some_and(|host| copies > host) {
        job.add_fault(Rule::HostOverBudget, message, cure);
    } else {
        let Override { key, value, .. } = cure;
        job.warn(format!("{message} beyond the host memory shown; {key}={value} avoids that"));
    }
    Ok(true)
}

/// What the export holds beside the tensor that is being sent.
fn describe_sync(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    actor: &Worker,
    legacy: bool,
    adapter_export: Option<GatherName>,
) -> Result<(), Refusal> {
    let keys = job.keys;
    let bucket = if release.has_sync_bucket {
        Some(keys.count(BUCKET)?)
    } else if sglang::is_chosen(job) {
        Some(keys.count("actor_rollout_ref.rollout.update_weights_bucket_megabytes")?)
    } else {
        None
    };
    let table = job.table_mut(actor.id);
    table.sync_bucket = bucket.map(|megabytes| Memory(Bytes::mib(megabytes.into())));
    // FSDP1's state dict is a copy of the shard. Offloading the original first makes room for it.
    let is_offloaded_first =
        release.offloads_before_sync && actor.offloads_weights && !actor.has_stale_views;
    let is_whole = release.has_whole_export && keys.word(LOAD_FORMAT)?.contains("hf");
    if actor.is_fsdp1() && !actor.lora && is_whole && actor.shards > 1 {
        table.sync_gathers = Some(GatherName::Model);
    } else if actor.is_fsdp1() && !actor.lora {
        // The legacy workers have offloaded the original before the engine wakes.
        table.sync_gathers = (!(legacy && is_offloaded_first)).then_some(GatherName::StateDict);
        table.sync_copies_shard = (!is_offloaded_first).then_some(true);
    } else {
        table.sync_gathers = adapter_export;
    }
    Ok(())
}
