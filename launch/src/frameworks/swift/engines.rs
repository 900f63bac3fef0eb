//! The vLLM engines that ms-swift generates with, under either of its trainers.

use shardlock_core::{Bytes, ModelId, Rule, Transition};
use shardlock_job::file::{GatherName, Memory, StrategyName};

use super::generation::{Rollout, Source};
use super::releases::{EnginePlace, Swift};
use super::{is_given, sequences};
use crate::Refusal;
use crate::backends::engines::EngineArguments;
use crate::backends::savings;
use crate::backends::servers::{self, Server};
use crate::backends::trainer::{Actor, ENGINE_FRACTION, Generation};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Citation;
use crate::recipe::steps::start;
use crate::recipe::tunables::{ChangeKind, Override, divisors};

const SYNC_GROUPS: &str = "move_model_batches";
/// The weights that are flattened into one message to a server, unless a variable says.
const SERVER_BUCKET_MIB: u64 = 512;
/// What an engine of the Ray pipeline runs at once by default.
const RAY_SEQUENCES: u64 = 256;
/// Far more sequences than an engine ever runs at once.
const ENGINE_SEQUENCES_MAX: u64 = 1 << 20;

/// What a trainer's engines depend on.
pub(super) struct Engines<'a> {
    pub release: &'a Swift,
    pub actor: &'a Actor,
    pub reference: Option<ModelId>,
    /// The sequences that one rank has of each generation, if the engine is sized by that.
    pub rank_sequences: Option<u64>,
    pub starts_in: Citation,
    pub generates_in: Citation,
    pub offloads_in: Citation,
}

impl Engines<'_> {
    /// Adds the engine of `source`, if it has one.
    pub(super) fn add(
        &self,
        job: &mut JobBuilder<'_>,
        source: Source,
        server: Option<Server>,
    ) -> Result<Rollout, Refusal> {
        match source {
            Source::Data | Source::Actor => Ok(Rollout::default()),
            Source::Server => self.add_server(job, server).map(Rollout::from),
            Source::Colocated => self.add_colocated(job),
            Source::Workers(each) => self.add_workers(job, each),
        }
    }

    pub(super) fn is_megatron(&self) -> bool {
        self.actor.sharding.strategy == StrategyName::Megatron
    }

    fn add_server(
        &self,
        job: &mut JobBuilder<'_>,
        server: Option<Server>,
    ) -> Result<Generation, Refusal> {
        let keys = job.keys;
        self.describe_sync(job)?;
        let flattens = self.is_megatron() || keys.flag("enable_flattened_weight_sync")?;
        if server.is_some() && flattens {
            let given = keys.variable("SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE");
            let size = given.and_then(|size| size.parse::<u16>().ok());
            let bucket = Bytes::mib(size.map_or(SERVER_BUCKET_MIB, u64::from));
            job.table_mut(self.actor.id).sync_bucket = Some(Memory(bucket));
        }
        let source = self.generates_in;
        servers::add_generation(job, server, self.actor, source, self.sync_key())
    }

    fn add_workers(&self, job: &mut JobBuilder<'_>, each: u32) -> Result<Rollout, Refusal> {
        let gpus = each.saturating_mul(job.gpus().div_ceil(job.gpus_per_node().max(1)));
        let engine = self.add_engine(job, gpus, Vec::new())?;
        servers::add_gpus(job, engine, gpus, true);
        let source = self.generates_in;
        let mut rollout = Rollout::default();
        rollout.after_loading.add_because(self.starts_in, start(engine), ENGINE_FRACTION);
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
            || keys.has("tensor_parallel_size") && keys.is_set("tensor_parallel_size");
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
        let all =
            self.rank_sequences.map_or(RAY_SEQUENCES, |each| each.saturating_mul(size.into()));
        let all = all.min(ENGINE_SEQUENCES_MAX);
        arguments.batched_sequences = keys.positive("vllm_max_num_seqs")?.or(all.try_into().ok());
        arguments.neighbours = neighbours;
        arguments.adapter_slot = self.actor.lora_rank.is_some() && keys.flag("vllm_enable_lora")?;
        if !self.release.is_version_3 && !self.is_megatron() {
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
