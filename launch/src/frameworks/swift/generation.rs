//! What ms-swift generates with: the actor itself, a server, or an engine of the trainer's own.

use shardlock_core::{Bytes, ModelId, Rule, Transition};
use shardlock_job::file::{GatherName, Memory, Range};

use super::releases::{ENGINE_GENERATE, ENGINE_START, EnginePlace, GENERATE, Swift};
use super::{Run, is_given, sequences};
use crate::Refusal;
use crate::backends::engines::EngineArguments;
use crate::backends::processes::visible_gpus;
use crate::backends::savings;
use crate::backends::servers::{self, Server};
use crate::backends::trainer::{ENGINE_FRACTION, Generation};
use crate::recipe::builder::JobBuilder;
use crate::recipe::steps::{Steps, start};
use crate::recipe::tunables::{ChangeKind, Override, divisors};

const SYNC_GROUPS: &str = "move_model_batches";
const DEVICE: &str = "vllm_device";
const WORKERS: &str = "num_infer_workers";
/// The weights that are flattened into one message to a server, unless a variable says.
const SERVER_BUCKET_MIB: u64 = 512;
/// Far more sequences than an engine ever runs at once.
const ENGINE_SEQUENCES_MAX: u64 = 1 << 20;

/// Where the sequences come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// GKD on a fixed data set.
    Data,
    Actor,
    Server,
    /// An engine on every one of the trainer's GPUs.
    Colocated,
    /// This many engines in each node, which the trainer's processes run on further GPUs.
    Workers(u32),
}

impl Source {
    /// The source of a launch that generates, once its cluster is known.
    pub(super) fn find(job: &mut JobBuilder<'_>, release: &Swift) -> Result<Self, Refusal> {
        let keys = job.keys;
        let has_address =
            is_given(keys, "vllm_server_host") || is_given(keys, "vllm_server_base_url");
        if !keys.flag("use_vllm")? {
            return Ok(Self::Actor);
        }
        if Self::names_workers(job) {
            require_own_devices(job)?;
        }
        match release.engine_place {
            EnginePlace::Mode => match keys.word("vllm_mode")?.as_str() {
                "server" => Ok(Self::Server),
                "colocate" => Ok(Self::Colocated),
                _ => Err(keys.bad("vllm_mode", "expected colocate or server")),
            },
            _ if !["", "server", "colocate"].contains(&keys.word("vllm_mode")?.as_str()) => {
                Err(keys.bad("vllm_mode", "expected colocate or server"))
            }
            _ if has_address => Ok(Self::Server),
            EnginePlace::Address => Ok(Self::Colocated),
            EnginePlace::Workers => Self::of_workers(job),
        }
    }

    /// Whether the launch places engines as only 3.4 and earlier do.
    pub(super) fn names_workers(job: &JobBuilder<'_>) -> bool {
        let keys = job.keys;
        let has_spare = visible_gpus(keys).ok().flatten() == job.gpus_per_node().checked_add(1);
        let has_mode = is_given(keys, "vllm_server_host") || keys.is_set("vllm_mode");
        let is_named = has_spare || keys.is_set(WORKERS) || is_given(keys, DEVICE);
        is_named && !has_mode && keys.flag("use_vllm").is_ok_and(|uses| uses)
    }

    /// The workers take either all of a node's GPUs, or exactly those that the trainer leaves.
    fn of_workers(job: &mut JobBuilder<'_>) -> Result<Self, Refusal> {
        let keys = job.keys;
        let (workers, ranks) = (keys.count(WORKERS)?, job.gpus_per_node());
        let visible = visible_gpus(keys)?;
        let has_spare = visible == Some(ranks.saturating_add(workers));
        match visible {
            _ if has_spare => Ok(Self::Workers(workers)),
            None if workers != ranks => Ok(Self::Workers(workers)),
            Some(visible) if workers != ranks || visible != ranks => {
                let message = format!(
                    "{visible} GPUs are neither the {workers} workers' alone, nor those and the \
                     trainer's {ranks}"
                );
                if !keys.is_set(WORKERS) {
                    return Err(keys.bad(WORKERS, message));
                }
                let cure = if visible > ranks { visible - ranks } else { ranks };
                job.add_conflict(message, Override::new(WORKERS, cure));
                Ok(Self::Workers(workers))
            }
            _ => Ok(Self::Colocated),
        }
    }
}

/// Refuses workers that `vllm_device` puts on only some of the trainer's GPUs.
fn require_own_devices(job: &JobBuilder<'_>) -> Result<(), Refusal> {
    let keys = job.keys;
    if keys.positive(WORKERS)?.unwrap_or(1) == job.gpus_per_node() {
        return Ok(());
    }
    for key in keys.settings.under(DEVICE).map(|(key, _)| key).chain([DEVICE]) {
        let device = keys.settings.get(key).and_then(|it| it.value.written());
        let index = device.and_then(|device| device.strip_prefix("cuda:")?.parse::<u32>().ok());
        if index.is_some_and(|index| index < job.gpus_per_node()) {
            return Err(keys.unmodelled(key, "an engine on some of the trainer's GPUs"));
        }
    }
    Ok(())
}

/// The moves of generating, by where they go in the schedule.
#[derive(Default)]
pub(super) struct Rollout {
    pub before_loading: Steps,
    pub after_loading: Steps,
    pub after_preparing: Steps,
    /// Makes one batch.
    pub generate: Steps,
}

impl Run<'_> {
    pub(super) fn add_generation(
        &self,
        job: &mut JobBuilder<'_>,
        reference: Option<ModelId>,
        server: Option<Server>,
    ) -> Result<Rollout, Refusal> {
        let Generation { start, generate } = match self.source {
            Source::Data => Generation::default(),
            Source::Actor => {
                let source = self.cite(GENERATE);
                self.describe_prefill(job, self.rank_sequences());
                self.actor.add_own_generation(job, source, &self.batches, self.lengths)?
            }
            Source::Server => self.add_server(job, server)?,
            Source::Colocated => return self.add_colocated(job, reference),
            Source::Workers(each) => return self.add_workers(job, each),
        };
        Ok(Rollout { before_loading: start, generate, ..Rollout::default() })
    }

    /// The prompts of all the `sequences` that the actor generates at once take one pass.
    pub(super) fn describe_prefill(&self, job: &mut JobBuilder<'_>, sequences: u64) {
        let prompt = self.longest_prompt.unwrap_or(u64::MAX).min(self.lengths.longest);
        let high = prompt.saturating_mul(sequences);
        job.table_mut(self.actor.id).prefill_tokens =
            Some(Range { low: sequences.min(high), high });
    }

    fn add_server(
        &self,
        job: &mut JobBuilder<'_>,
        server: Option<Server>,
    ) -> Result<Generation, Refusal> {
        let keys = job.keys;
        self.describe_sync(job)?;
        if server.is_some() && keys.flag("enable_flattened_weight_sync")? {
            let given = keys.variable("SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE");
            let size = given.and_then(|size| size.parse::<u16>().ok());
            let bucket = Bytes::mib(size.map_or(SERVER_BUCKET_MIB, u64::from));
            job.table_mut(self.actor.id).sync_bucket = Some(Memory(bucket));
        }
        let source = self.cite(ENGINE_GENERATE);
        servers::add_generation(job, server, &self.actor, source, self.sync_key())
    }

    fn add_workers(&self, job: &mut JobBuilder<'_>, each: u32) -> Result<Rollout, Refusal> {
        let gpus = each.saturating_mul(job.gpus().div_ceil(job.gpus_per_node().max(1)));
        let engine = self.add_engine(job, gpus, Vec::new())?;
        servers::add_gpus(job, engine, gpus, true);
        let source = self.cite(ENGINE_GENERATE);
        let mut rollout = Rollout::default();
        rollout.after_loading.add_because(self.cite(ENGINE_START), start(engine), ENGINE_FRACTION);
        let sync = Transition::sync(self.actor.id, engine);
        rollout.generate.add_because(source, sync, self.sync_key());
        rollout.generate.add_because(source, Transition::Generate(engine), ENGINE_FRACTION);
        Ok(rollout)
    }

    /// Adds an engine that the trainer starts on `gpus`, where `neighbours` already are.
    pub(super) fn add_engine(
        &self,
        job: &mut JobBuilder<'_>,
        gpus: u32,
        neighbours: Vec<ModelId>,
    ) -> Result<ModelId, Refusal> {
        let keys = job.keys;
        let has_old_key = self.release.engine_place == EnginePlace::Workers
            || keys.is_set("tensor_parallel_size");
        let size_key =
            if has_old_key { "tensor_parallel_size" } else { "vllm_tensor_parallel_size" };
        let size = keys.count(size_key)?;
        if !gpus.is_multiple_of(size) {
            let smaller = divisors(gpus.into()).into_iter().find(|other| *other < size.into());
            let message = format!("{gpus} GPUs do not divide into engines of {size}");
            job.add_fault(
                Rule::Indivisible,
                message,
                Override::new(size_key, smaller.unwrap_or(1)),
            );
        }
        if keys.flag("vllm_enable_expert_parallel")? {
            job.assume(
                "`vllm_enable_expert_parallel` reaches only a server, so the engine divides every \
                 expert among its GPUs",
            );
        }
        let engine = job.add_model("rollout")?;
        job.offer_engine_sizes(engine, size_key, ENGINE_FRACTION);
        let length = sequences::length_or_positions(keys, "vllm_max_model_len", &self.actor.model)?;
        self.check_positions(job, length);
        if keys.optional("vllm_engine_kwargs").is_ok_and(|text| text.is_some()) {
            return Err(keys.bad("vllm_engine_kwargs", "expected a JSON object"));
        }
        let mut arguments = EngineArguments::new(size, keys.fraction(ENGINE_FRACTION)?, length);
        arguments.eager = keys.flag("vllm_enforce_eager")?;
        arguments.batched_tokens = keys.positive("vllm_engine_kwargs.max_num_batched_tokens")?;
        let all = self.rank_sequences().saturating_mul(size.into()).min(ENGINE_SEQUENCES_MAX);
        arguments.batched_sequences = keys.positive("vllm_max_num_seqs")?.or(all.try_into().ok());
        arguments.neighbours = neighbours;
        arguments.adapter_slot = keys.flag("vllm_enable_lora")?;
        if !self.release.is_version_3 {
            arguments.quantization = savings::engine_quantization(job, self.actor.id)?;
        }
        job.set_rollout_engine(engine, &arguments);
        if self.release.prefers_vllm_v0 && keys.variable("VLLM_USE_V1") != Some("1") {
            job.table_mut(engine).charged_for = None;
        }
        // Even an engine with an adapter slot is sent every weight in the first sync.
        self.describe_sync(job)?;
        Ok(engine)
    }

    /// vLLM does not start with a `length` beyond the model's positions, unless it is told to.
    fn check_positions(&self, job: &mut JobBuilder<'_>, length: u64) {
        let (keys, model) = (job.keys, &self.actor.model);
        let is_allowed = model.architecture.stretches_positions
            || keys.variable("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == Some("1")
            || ["rope_scaling", "vllm_engine_kwargs.hf_overrides"]
                .iter()
                .any(|key| is_given(keys, key));
        let positions = model.positions();
        if keys.is_set("vllm_max_model_len") && !is_allowed && (1..length).contains(&positions) {
            let message =
                format!("vLLM refuses {length} tokens in a model of {positions} positions");
            job.add_conflict(message, Override::new("vllm_max_model_len", positions));
        }
    }

    /// The setting that decides how much a sync gathers, if it gathers at all.
    pub(super) fn sync_key(&self) -> Option<&'static str> {
        self.syncs_in_groups().then_some(SYNC_GROUPS)
    }

    fn syncs_in_groups(&self) -> bool {
        let is_by_tensor = self.release.syncs_by_tensor && self.actor.lora_rank.is_none();
        self.actor.sharding.shards_weights() && !is_by_tensor
    }

    /// A sync gathers one group of layers at a time, or the whole model if there are no groups.
    fn describe_sync(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        if !self.syncs_in_groups() {
            return Ok(());
        }
        let groups = job.keys.positive(SYNC_GROUPS)?;
        let layers = self.actor.model.architecture.dimensions.layers.max(1);
        let is_finer = |count: &u64| groups.is_none_or(|groups| *count > groups.into());
        let counts = [4, 16, layers].into_iter().filter(|count| *count <= layers);
        job.offer(ChangeKind::Placement, SYNC_GROUPS, counts.filter(is_finer));
        let table = job.table_mut(self.actor.id);
        table.sync_gathers =
            Some(if groups.is_some() { GatherName::Unit } else { GatherName::Model });
        table.sync_groups = groups;
        Ok(())
    }
}
