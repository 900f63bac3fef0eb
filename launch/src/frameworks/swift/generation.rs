//! How ms-swift generates: with the actor itself, a server, or an engine on the trainer's GPUs.

use shardlock_core::{ModelId, Part, Rule, Target, Transition};
use shardlock_job::file::GatherName;

use super::Run;
use super::releases::{ENGINE_GENERATE, ENGINE_START, GENERATE, GKD_OFFLOAD, GRPO_OFFLOAD};
use crate::Refusal;
use crate::backends::servers::{self, Server};
use crate::backends::trainer::{Algorithm, ENGINE_FRACTION, Generation, add_colocated_engine};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Citation;
use crate::recipe::steps::{Steps, start, sync_with};
use crate::recipe::tunables::{ChangeKind, Override};

const OFFLOAD_MODEL: &str = "offload_model";
const OFFLOAD_OPTIMIZER: &str = "offload_optimizer";
const SYNC_GROUPS: &str = "move_model_batches";

/// What `offload_context` moves to the host and back, with the flag behind each.
struct OffloadContext {
    source: Citation,
    targets: Vec<(Target, &'static str)>,
}

impl OffloadContext {
    fn moves(&self, flag: &str) -> bool {
        self.targets.iter().any(|(_, key)| *key == flag)
    }

    fn around(&self, body: Steps) -> Steps {
        let mut steps = Steps::default();
        for &(target, _) in &self.targets {
            steps.add(self.source, Transition::offload(target));
        }
        steps.append(body);
        for &(target, key) in &self.targets {
            steps.add_because(self.source, Transition::onload(target), key);
        }
        steps
    }
}

impl Run<'_> {
    pub(super) fn add_generation(
        &self,
        job: &mut JobBuilder<'_>,
        reference: Option<ModelId>,
        server: Option<Server>,
    ) -> Result<Generation, Refusal> {
        let keys = job.keys;
        let uses_engine = keys.flag("use_vllm")?;
        let mode = keys.word("vllm_mode")?;
        if !self.generates {
            return Ok(Generation::default());
        }
        if !uses_engine {
            let source = self.cite(GENERATE);
            return self.actor.add_own_generation(job, source, &self.batches, self.lengths);
        }
        match mode.as_str() {
            "server" => {
                self.describe_sync(job)?;
                let source = self.cite(ENGINE_GENERATE);
                servers::add_generation(job, server, &self.actor, source, self.sync_key())
            }
            "colocate" => self.add_colocated(job, reference),
            _ => Err(keys.bad("vllm_mode", "expected colocate or server")),
        }
    }

    fn add_colocated(
        &self,
        job: &mut JobBuilder<'_>,
        reference: Option<ModelId>,
    ) -> Result<Generation, Refusal> {
        let keys = job.keys;
        let sharding = self.actor.sharding;
        job.offer(ChangeKind::Placement, "sleep_level", [0, 1]);
        let sleep_level = keys.positive("sleep_level")?;
        let context = self.add_offload_context(job, reference)?;
        let starts_in_context = !sharding.is_fsdp() || self.release.offloads_unsharded_fsdp2;

        let models_leave = context.moves(OFFLOAD_MODEL) && starts_in_context;
        let mut neighbours = Vec::new();
        if !sharding.streamed && !models_leave {
            // FSDP shards the policy only after the engine has started.
            neighbours.extend((!sharding.is_fsdp()).then_some(self.actor.id));
            neighbours.extend(reference);
        }
        let engine = self.add_engine(job, neighbours)?;
        // Even an engine with an adapter slot is sent every weight in the first sync.
        self.describe_sync(job)?;
        let has_adapter = self.actor.lora_rank.is_some();
        // DeepSpeed's fp32 master weights are not among the optimizer's entries that are moved.
        if context.moves(OFFLOAD_OPTIMIZER) && sharding.is_zero() && !has_adapter {
            job.table_mut(self.actor.id).master_stays = Some(true);
        }

        let sleep = sleep_level.map(|level| Transition::Sleep { engine, deep: level > 1 });
        let mut start = self.start_engine(engine, sleep);
        if starts_in_context {
            start = context.around(start);
        }
        let only_adapter = has_adapter && keys.flag("vllm_enable_lora")? && sleep_level != Some(2);
        let mut generate = self.sync(engine, sleep.is_some(), only_adapter);
        generate.append(self.generate(engine, sleep, &context));
        Ok(Generation { start, generate })
    }

    fn add_offload_context(
        &self,
        job: &mut JobBuilder<'_>,
        reference: Option<ModelId>,
    ) -> Result<OffloadContext, Refusal> {
        let sharding = self.actor.sharding;
        let mut targets = Vec::new();
        // DeepSpeed's own offload leaves these flags nothing to move.
        if !sharding.streamed {
            job.offer_flag(OFFLOAD_MODEL);
            if job.keys.flag(OFFLOAD_MODEL)? {
                targets.push((self.actor.id.into(), OFFLOAD_MODEL));
                targets.extend(reference.map(|reference| (reference.into(), OFFLOAD_MODEL)));
            }
        }
        if !sharding.streamed && !sharding.streamed_optimizer {
            job.offer_flag(OFFLOAD_OPTIMIZER);
            if job.keys.flag(OFFLOAD_OPTIMIZER)? {
                targets.push((self.actor.id.part(Part::Optimizer).into(), OFFLOAD_OPTIMIZER));
            }
        }
        job.out.cures.push((Rule::UnshardedReload, Override::new(OFFLOAD_MODEL, false)));
        let code = if self.algorithm == Algorithm::Grpo { GRPO_OFFLOAD } else { GKD_OFFLOAD };
        Ok(OffloadContext { source: self.cite(code), targets })
    }

    fn add_engine(
        &self,
        job: &mut JobBuilder<'_>,
        neighbours: Vec<ModelId>,
    ) -> Result<ModelId, Refusal> {
        let keys = job.keys;
        let positions = self.actor.model.positions();
        let max_length = keys.positive("vllm_max_model_len")?.map_or(positions, u64::from);
        let (engine, mut arguments) = add_colocated_engine(job, &self.batches, max_length)?;
        arguments.eager = keys.flag("vllm_enforce_eager")?;
        if let Some(sequences) = keys.positive("vllm_max_num_seqs")? {
            arguments.batched_sequences = Some(sequences);
        }
        arguments.neighbours = neighbours;
        job.set_rollout_engine(engine, &arguments);
        Ok(engine)
    }

    fn start_engine(&self, engine: ModelId, sleep: Option<Transition>) -> Steps {
        let source = self.cite(ENGINE_START);
        let mut steps = Steps::default();
        // The engine empties the allocator's cache as it starts.
        steps.add(source, Transition::Trim);
        steps.add_because(source, start(engine), ENGINE_FRACTION);
        if let Some(sleep) = sleep {
            steps.add(source, sleep);
        }
        steps
    }

    /// The sync comes before the offload, so the trainer's whole state is still on the GPU.
    fn sync(&self, engine: ModelId, sleeps: bool, only_adapter: bool) -> Steps {
        let source = self.cite(ENGINE_GENERATE);
        let mut steps = Steps::default();
        if sleeps {
            steps.add(source, Transition::Trim);
            steps.add_because(
                source,
                Transition::wake(engine.part(Part::Weights)),
                ENGINE_FRACTION,
            );
        }
        let sync = sync_with(self.actor.id, engine, |options| options.only_adapter = only_adapter);
        steps.add_because(source, sync, self.sync_key());
        steps
    }

    fn generate(
        &self,
        engine: ModelId,
        sleep: Option<Transition>,
        context: &OffloadContext,
    ) -> Steps {
        let source = self.cite(ENGINE_GENERATE);
        let mut steps = Steps::default();
        if sleep.is_some() {
            steps.add(source, Transition::Trim);
            steps.add_because(source, Transition::wake(engine.part(Part::Kv)), ENGINE_FRACTION);
        } else if !context.targets.is_empty() {
            steps.add(context.source, Transition::Trim);
        }
        steps.add_because(source, Transition::Generate(engine), ENGINE_FRACTION);
        if let Some(sleep) = sleep {
            steps.add(source, sleep);
        }
        context.around(steps)
    }

    /// The setting that decides how much a sync gathers, if it gathers at all.
    fn sync_key(&self) -> Option<&'static str> {
        self.actor.sharding.shards_weights().then_some(SYNC_GROUPS)
    }

    /// A sync gathers one group of layers at a time, or the whole model if there are no groups.
    fn describe_sync(&self, job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
        if !self.actor.sharding.shards_weights() {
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
