//! verl's rollout engine, and the hand-over by which the actor's weights reach it.

use shardlock_core::{Bytes, ModelId, Part, Rule, Transition};
use shardlock_job::file::{GatherName, Memory};
use shardlock_model::Dtype;
use shardlock_model::memory::whole_copies;

use super::batches::StepBatch;
use super::code::ENGINE_WORKER_EXPORT;
use super::releases::{SleepLevel, Verl};
use super::servers::read_engine;
use super::workers::Models;
use crate::Refusal;
use crate::backends::engines::EngineArguments;
use crate::backends::engines::vllm;
use crate::backends::verl_worker::{ENGINE_WORKER_INIT, Worker};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::{Citation, Function};
use crate::recipe::steps::{Steps, sync_with};
use crate::recipe::tunables::{ChangeKind, Override};

const ROLLOUT: &str = "actor_rollout_ref.rollout";
const FRACTION: &str = "actor_rollout_ref.rollout.gpu_memory_utilization";
const TENSOR_PARALLEL: &str = "actor_rollout_ref.rollout.tensor_model_parallel_size";
const MAX_LENGTH: &str = "actor_rollout_ref.rollout.max_model_len";
const SLEEPS: &str = "actor_rollout_ref.rollout.free_cache_engine";
const LAYERED: &str = "actor_rollout_ref.rollout.layered_summon";
const LOAD_FORMAT: &str = "actor_rollout_ref.rollout.load_format";
const STRATEGY: &str = "actor_rollout_ref.actor.strategy";

/// The rollout engine of one launch.
pub(super) struct Rollout<'a> {
    id: ModelId,
    actor: &'a Worker,
    release: &'a Verl,
    legacy: bool,
    sleeps: bool,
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
        let id = add_engine(job, release, models, batch)?;
        let sleeps = keys.flag(SLEEPS)?;
        job.offer_flag(SLEEPS);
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
            sleeps,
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
            (false, _) => self.release.rollout_code.start,
            (true, true) => super::code::LEGACY_ACTOR.first_offload,
            (true, false) => ENGINE_WORKER_INIT,
        };
        let mut steps = Steps::default();
        steps.add(self.release.cite(code), Transition::Trim);
        steps
    }

    /// Starts the engine, and leaves it asleep.
    pub(super) fn start(&self) -> Steps {
        let code = &self.release.rollout_code;
        // Under an adapter, a dummy base is overwritten once before its first use. It then is as
        // good as a real one.
        let start = Transition::Start { engine: self.id, dummy: !self.syncs_only_adapter };
        let mut steps = Steps::default();
        steps.add_because(self.release.cite(code.start), start, FRACTION);
        steps.append(self.sleep_in(code.first_sleep));
        steps
    }

    pub(super) fn sleep(&self) -> Steps {
        self.sleep_in(self.release.rollout_code.sleep)
    }

    fn sleep_in(&self, code: Function) -> Steps {
        let mut steps = Steps::default();
        if self.sleeps {
            let sleep = Transition::Sleep { engine: self.id, deep: self.sleeps_at_level_2 };
            steps.add_because(self.release.cite(code), sleep, TENSOR_PARALLEL);
        }
        steps
    }

    pub(super) fn generate(&self) -> Steps {
        self.work(self.release.rollout_code.generate, Transition::Generate(self.id))
    }

    pub(super) fn validate(&self) -> Steps {
        self.work(self.release.rollout_code.validate, Transition::Validate(self.id))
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
        let code = &self.release.rollout_code;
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
        steps.add_because(source, sync, TENSOR_PARALLEL);
        // Even where verl offloads before the sync, a state dict on the GPU keeps the shard there
        // until it has been sent.
        if offloads && !from_host {
            steps.add(source, Transition::offload(actor.id));
        }
        steps.add(source, Transition::Trim);
        self.wake(&mut steps, source, Part::Kv);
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
        if self.sleeps {
            steps.add_because(source, Transition::wake(self.id.part(part)), FRACTION);
        }
    }
}

fn add_engine(
    job: &mut JobBuilder<'_>,
    release: &Verl,
    models: &Models,
    batch: &StepBatch,
) -> Result<ModelId, Refusal> {
    let keys = job.keys;
    let name_key = "actor_rollout_ref.rollout.name";
    if keys.word(name_key)?.is_empty() {
        job.out.is_for_another_release = true;
        job.warn(format!("verl needs `{name_key}` from 0.6 on; it is taken to be vllm"));
    }
    let stretched =
        keys.positive("actor_rollout_ref.model.override_config.max_position_embeddings")?;
    let positions = stretched.map_or(models.actor.model.positions(), u64::from);
    let default_length = if release.max_length_follows_positions { positions } else { batch.width };
    let mut arguments = read_engine(keys, ROLLOUT, default_length)?;
    arguments.own_process = release.rollout_has_own_process;
    arguments.never_sleeps = !keys.flag(SLEEPS)?;
    arguments.neighbours = models.resident();
    if !release.passes_max_sequences {
        arguments.batched_sequences = Some(vllm::default_sequences(job.options.gpu_memory));
    }
    let graph_keys = ["cudagraph_capture_sizes", "engine_kwargs.vllm.compilation_config"];
    for key in graph_keys.map(|key| format!("{ROLLOUT}.{key}")) {
        if !arguments.eager && (keys.is_set(&key) || keys.settings.under(&key).next().is_some()) {
            job.warn(format!(
                "not modelled: `{key}`; the engine is taken to capture its usual graphs"
            ));
        }
    }
    let id = job.add_model("rollout")?;
    job.offer_engine_sizes(id, TENSOR_PARALLEL, FRACTION);

    let is_server =
        release.rollout_is_always_server || keys.word("actor_rollout_ref.rollout.mode")? == "async";
    if is_server && release.server_overwrites_max_length {
        arguments.max_length = default_length;
    } else if arguments.max_length > batch.width {
        job.offer(ChangeKind::Placement, MAX_LENGTH, [batch.width]);
    }
    if !is_server {
        check_chunked_prefill(job, &arguments)?;
    }
    if !models.actor.model.architecture.stretches_positions && positions > 0 {
        check_positions(job, positions, batch.width, &arguments, is_server)?;
    }
    check_data_parallel(job, &arguments, batch.gpus)?;
    job.set_rollout_engine(id, &arguments);
    // verl's tuning table starts vLLM 0.8 beside such views, with fractions that only the V0 engine
    // allows. A variable outside the launch can choose that engine.
    let table = job.table_mut(id);
    let is_in_doubt = models.actor.has_stale_views && table.charged_for.is_some();
    table.may_ignore_charge = is_in_doubt.then_some(true);
    Ok(id)
}

fn check_chunked_prefill(
    job: &mut JobBuilder<'_>,
    arguments: &EngineArguments,
) -> Result<(), Refusal> {
    let longest = arguments.max_length;
    let is_short = arguments.batched_tokens.is_some_and(|tokens| u64::from(tokens) < longest);
    if is_short && job.keys.flag("actor_rollout_ref.rollout.enable_chunked_prefill")? {
        let message = format!(
            "with chunked prefill, verl needs room for all {longest} tokens of a sequence in one \
             forward"
        );
        let fix = Override::new("actor_rollout_ref.rollout.max_num_batched_tokens", longest);
        job.add_conflict(message, fix);
    }
    Ok(())
}

fn check_data_parallel(
    job: &mut JobBuilder<'_>,
    arguments: &EngineArguments,
    gpus: u32,
) -> Result<(), Refusal> {
    let key = "actor_rollout_ref.rollout.data_parallel_size";
    let data_parallel = u64::from(job.keys.count(key)?);
    let ranks = data_parallel * u64::from(arguments.tensor_parallel);
    if data_parallel > 1 && !u64::from(gpus).is_multiple_of(ranks) {
        let message = format!("{gpus} GPUs do not divide into engines of {ranks}");
        job.add_conflict(message, Override::new(key, 1));
    }
    Ok(())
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

/// vLLM refuses a length above the model's `positions`. Where it runs in the trainer's process, verl
/// asserts the same of the `width` of a sequence.
fn check_positions(
    job: &mut JobBuilder<'_>,
    positions: u64,
    width: u64,
    engine: &EngineArguments,
    is_server: bool,
) -> Result<(), Refusal> {
    let keys = job.keys;
    let factor_key = "actor_rollout_ref.model.override_config.rope_scaling.factor";
    let factor = if keys.is_set(factor_key) { keys.number(factor_key)?.max(1.0) } else { 1.0 };
    let positions = (positions as f64 * factor) as u64;
    let allows_long = keys.variable("VLLM_ALLOW_LONG_MAX_MODEL_LEN").is_some_and(|it| it == "1");
    let is_refused =
        engine.max_length > positions && (!allows_long || is_server && keys.is_set(MAX_LENGTH));
    let prompt = u64::from(keys.count("actor_rollout_ref.rollout.prompt_length")?);
    let follows_width = engine.max_length == width && !keys.is_set(MAX_LENGTH);
    if width > positions && (!is_server || is_refused && follows_width) {
        let message =
            format!("sequences of {width} tokens exceed the model's {positions} positions");
        let fix = match positions.checked_sub(prompt).filter(|rest| *rest > 0) {
            Some(rest) => Override::new("data.max_response_length", rest),
            None => Override::new("data.max_prompt_length", positions / 2),
        };
        job.add_conflict(message, fix);
    } else if is_refused {
        let message = format!("the model has only {positions} positions");
        job.add_conflict(message, Override::new(MAX_LENGTH, positions));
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
    if !actor.fsdp2 && !actor.lora {
        // The legacy workers have offloaded the original before the engine wakes.
        table.sync_gathers = (!(legacy && is_offloaded_first)).then_some(GatherName::StateDict);
        table.sync_copies_shard = (!is_offloaded_first).then_some(true);
    } else {
        table.sync_gathers = adapter_export;
    }
    Ok(())
}
