//! verl's rollout engine, and the hand-over by which the actor's weights reach it.

use shardlock_core::{Bytes, ModelId, Part, Rule, Transition};
use shardlock_job::file::{GatherName, Memory};
use shardlock_model::Dtype;
use shardlock_model::memory::whole_copies;

use super::batches::StepBatch;
use super::code::{
    ENGINE_WORKER_EXPORT, ROLLOUT_WRAPPED, RolloutCode, WORKER_GENERATE, WRAPPED_GENERATE,
};
use super::engine::{FRACTION, Rest, TENSOR_PARALLEL, add_engine};
use super::releases::{ActorLeaves, SleepLevel, Verl};
use super::workers::Models;
use crate::Refusal;
use crate::backends::verl_worker::{ENGINE_WORKER_INIT, Worker};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::{Citation, Function};
use crate::recipe::steps::{Steps, sync_with};
use crate::recipe::tunables::{ChangeKind, Override};

const LAYERED: &str = "actor_rollout_ref.rollout.layered_summon";
const LOAD_FORMAT: &str = "actor_rollout_ref.rollout.load_format";
const STRATEGY: &str = "actor_rollout_ref.actor.strategy";

/// The rollout engine of one launch.
pub(super) struct Rollout<'a> {
    id: ModelId,
    actor: &'a Worker,
    release: &'a Verl,
    legacy: bool,
    code: &'a RolloutCode,
    rest: Rest,
    actor_leaves: ActorLeaves,
    sleeps_at_level_2: bool,
    /// A sync sends the adapter alone, and the engine keeps its base weights.
    syncs_only_adapter: bool,
    /// If FSDP1 gathers the whole model to read or merge an adapter, the key that can stop that.
    whole_gather_key: Option<&'static str>,
    /// The export is a copy on the host, so an offloaded actor is gone before the sync.
    exports_to_host: bool,
}

impl<'a> Rollout<'a> {
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        release: &'a Verl,
        models: &'a Models,
        batch: &StepBatch,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let actor = &models.actor;
        let rest = Rest::add(job, release)?;
        let id = add_engine(job, release, models, batch, rest)?;
        let sleeps = rest != Rest::Nothing;
        let merges = actor.lora && keys.flag("actor_rollout_ref.model.lora.merge")?;
        let sends_adapter = actor.lora && !merges;
        let layered = keys.flag(LAYERED)?;
        let is_npu = keys.word("trainer.device")? == "npu";
        if is_npu {
            job.warn(
                "on an NPU the moves and tensors are the same, but the process floors used here \
                 are NVIDIA's",
            );
        }
        let sleeps_at_level_2 = match release.sleep_level {
            _ if is_npu || !job.engine.sleeps_deeply() => false,
            SleepLevel::One => false,
            SleepLevel::TwoUnlessLayeredSummon => !layered,
            SleepLevel::TwoUnlessAdapter => !sends_adapter,
        };
        let exports_to_host = actor.lora && batch.legacy && release.exports_lora_to_host;
        // The legacy workers assume that a sleep has dropped the base, even one at level 1.
        let assumes_base_dropped = exports_to_host && !layered && !is_npu;
        let resends_base = sleeps && (sleeps_at_level_2 || assumes_base_dropped);
        // FSDP1 must gather parameters to read or merge an adapter.
        let gathers = actor.lora && !actor.fsdp2 && actor.shards > 1;
        if sends_adapter {
            check_layered_summon(job, layered, gathers)?;
        }
        let sends_base = sends_adapter && !layered && check_base_on_host(job, actor, resends_base)?;
        // The base goes to the host and back while FSDP1 still holds the gathered copy. On one
        // shard that is the shard itself, and the gather stands for the copy that comes back.
        let copies_base = sends_base && !actor.fsdp2;
        let doubles = actor.lora && actor.shards == 1 && (copies_base || actor.has_stale_views);
        job.table_mut(actor.id).gather_copies_model = (copies_base && gathers).then_some(true);
        let gathers_by_layer = gathers && sends_adapter && layered;
        let falls_back = sends_adapter && layered && falls_back(job, release, actor)?;
        let adapter_export = match (sends_adapter && gathers, layered && !falls_back) {
            (false, _) => None,
            (true, true) => Some(GatherName::Layered),
            (true, false) => Some(GatherName::StateDict),
        };
        describe_sync(job, release, actor, batch.legacy, adapter_export)?;
        let gather_key = if merges { STRATEGY } else { LAYERED };
        Ok(Self {
            id,
            actor,
            release,
            legacy: batch.legacy,
            code: if rest.is_wrapped() { &ROLLOUT_WRAPPED } else { &release.rollout_code },
            rest,
            actor_leaves: match release.actor_leaves {
                // verl 0.4 offloads the actor only on its way to vLLM's own wake.
                ActorLeaves::BeforeKvWakes if rest.is_wrapped() => ActorLeaves::AfterGeneration,
                usual => usual,
            },
            sleeps_at_level_2,
            syncs_only_adapter: sends_adapter && !resends_base,
            whole_gather_key: (gathers && !gathers_by_layer || doubles).then_some(gather_key),
            exports_to_host: exports_to_host || !batch.legacy && actor.fsdp2 && sends_adapter,
        })
    }

    /// The workers empty the allocator's cache for an engine in another process. An engine in
    /// their own process does that as it starts.
    pub(super) fn trim_before_start(&self) -> Steps {
        let code = match (self.release.rollout_has_own_process, self.legacy) {
            (false, _) => self.code.start,
            (true, true) => super::code::LEGACY_ACTOR.first_offload,
            (true, false) => ENGINE_WORKER_INIT,
        };
        let mut steps = Steps::default();
        steps.add(self.release.cite(code), Transition::Trim);
        steps
    }

    /// Starts the engine, and leaves it asleep.
    pub(super) fn start(&self) -> Steps {
        let code = self.code;
        // Under an adapter, a dummy base is overwritten once before its first use. It then is as
        // good as a real one.
        let start = Transition::Start { engine: self.id, dummy: !self.syncs_only_adapter };
        let mut steps = Steps::default();
        steps.add_because(self.release.cite(code.start), start, FRACTION);
        steps.append(self.sleep_in(code.first_sleep));
        if self.rest == (Rest::Wrapped { frees_kv: true }) {
            // The pool that it starts with is freed only after its first generation.
            self.wake(&mut steps, self.release.cite(code.start), Part::Kv);
        }
        if self.rest.is_wrapped() || self.actor.stays_after_loading {
            steps.append(self.first_hand_over());
        }
        steps
    }

    /// The first hand-over of the releases in which it differs from all later ones, and a sleep.
    fn first_hand_over(&self) -> Steps {
        let source = self.release.cite(self.code.legacy_hand_over);
        let mut steps = Steps::default();
        if !self.actor.stays_after_loading && !self.actor.has_stale_views {
            self.actor.onload_weights(&mut steps, source);
        }
        if self.rest.is_wrapped() {
            self.wake(&mut steps, source, Part::Weights);
            let sync = sync_with(self.actor.id, self.id, |options| {
                options.only_adapter = self.syncs_only_adapter;
            });
            steps.add_because(source, sync, FRACTION);
            steps.append(self.sleep_in(self.code.sleep));
        }
        if !self.actor.has_stale_views {
            self.actor.offload_weights(&mut steps, self.release.cite(WORKER_GENERATE));
        }
        steps
    }

    pub(super) fn sleep(&self) -> Steps {
        let mut steps = self.sleep_in(self.code.sleep);
        if self.actor_leaves == ActorLeaves::AfterGeneration && !self.actor.has_stale_views {
            self.actor.offload_weights(&mut steps, self.release.cite(WORKER_GENERATE));
        }
        steps
    }

    fn sleep_in(&self, code: Function) -> Steps {
        let mut steps = Steps::default();
        if self.rest != Rest::Nothing {
            let sleep = Transition::Sleep { engine: self.id, deep: self.sleeps_at_level_2 };
            steps.add_because(self.release.cite(code), sleep, TENSOR_PARALLEL);
        }
        if self.keeps_kv() {
            self.wake(&mut steps, self.release.cite(WRAPPED_GENERATE), Part::Kv);
        }
        steps
    }

    /// Only its weights ever leave, which a schedule writes as a sleep and a wake of the pool.
    fn keeps_kv(&self) -> bool {
        self.rest == Rest::Wrapped { frees_kv: false }
    }

    pub(super) fn generate(&self) -> Steps {
        self.work(self.code.generate, Transition::Generate(self.id))
    }

    pub(super) fn validate(&self) -> Steps {
        self.work(self.code.validate, Transition::Validate(self.id))
    }

    fn work(&self, code: Function, work: Transition) -> Steps {
        let mut steps = Steps::default();
        steps.add_because(self.release.cite(code), work, FRACTION);
        steps
    }

    /// A hand-over, `work` and a sleep.
    pub(super) fn awake_for(&self, work: Steps) -> Steps {
        [self.hand_over(), work, self.sleep()].into_iter().collect()
    }

    /// From a sleeping engine to one that is awake with the actor's weights.
    pub(super) fn hand_over(&self) -> Steps {
        let code = self.code;
        let source = self.release.cite(if self.legacy {
            code.legacy_hand_over
        } else {
            code.engine_hand_over
        });
        let actor = self.actor;
        let offloads = actor.offloads_weights && !actor.has_stale_views;
        let from_host = offloads && (self.streams_export() || self.exports_to_host);
        let sync = sync_with(actor.id, self.id, |options| {
            options.only_adapter = self.syncs_only_adapter;
            options.via_host = from_host;
        });

        let mut steps = Steps::default();
        if self.legacy || self.release.trims_before_hand_over {
            steps.add(source, Transition::Trim);
        }
        if self.release.wakes_before_export && !self.legacy {
            self.wake(&mut steps, source, Part::Weights);
            self.export(&mut steps, source);
        } else {
            self.export(&mut steps, source);
            self.wake(&mut steps, source, Part::Weights);
        }
        let wakes_whole =
            self.release.actor_leaves != ActorLeaves::BeforeKvWakes && !self.rest.is_wrapped();
        if wakes_whole {
            self.wake(&mut steps, source, Part::Kv);
        }
        steps.add_because(source, sync, if wakes_whole { FRACTION } else { TENSOR_PARALLEL });
        // Even where verl offloads before the sync, a state dict on the GPU keeps the shard there
        // until it has been sent.
        if offloads && !from_host && self.actor_leaves != ActorLeaves::AfterGeneration {
            steps.add(source, Transition::offload(actor.id));
        }
        steps.add(source, Transition::Trim);
        if !wakes_whole && !self.keeps_kv() {
            self.wake(&mut steps, source, Part::Kv);
        }
        steps
    }

    fn streams_export(&self) -> bool {
        self.release.streams_fsdp2_export && self.actor.fsdp2 && !self.actor.lora
    }

    /// Takes the actor's state dict, for the function `hand_over`.
    fn export(&self, steps: &mut Steps, hand_over: Citation) {
        let source = if self.legacy { hand_over } else { self.release.cite(ENGINE_WORKER_EXPORT) };
        if !self.streams_export() {
            self.actor.onload_weights(steps, source);
        }
        if let Some(key) = self.whole_gather_key {
            steps.add_because(source, Transition::Gather(self.actor.id), key);
            steps.add(source, Transition::Reshard(self.actor.id));
            steps.add(source, Transition::Trim);
        }
        if self.exports_to_host && !self.actor.has_stale_views {
            self.actor.offload_weights(steps, source);
        }
    }

    fn wake(&self, steps: &mut Steps, source: Citation, part: Part) {
        if self.rest != Rest::Nothing {
            steps.add_because(source, Transition::wake(self.id.part(part)), FRACTION);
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
        && !actor.fsdp2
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
    let table = job.table_mut(actor.id);
    if release.has_sync_bucket {
        let key = "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes";
        table.sync_bucket = Some(Memory(Bytes::mib(keys.count(key)?.into())));
    }
    // FSDP1's state dict is a copy of the shard. Offloading the original first makes room for it.
    let is_offloaded_first =
        release.offloads_before_sync && actor.offloads_weights && !actor.has_stale_views;
    let is_whole = release.has_whole_export && keys.word(LOAD_FORMAT)?.contains("hf");
    if !actor.fsdp2 && !actor.lora && is_whole && actor.shards > 1 {
        table.sync_gathers = Some(GatherName::Model);
    } else if !actor.fsdp2 && !actor.lora {
        // The legacy workers have offloaded the original before the engine wakes.
        table.sync_gathers = (!(legacy && is_offloaded_first)).then_some(GatherName::StateDict);
        table.sync_copies_shard = (!is_offloaded_first).then_some(true);
    } else {
        table.sync_gathers = adapter_export;
    }
    Ok(())
}
