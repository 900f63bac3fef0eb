//! How ms-swift takes turns with an engine on the trainer's GPUs.

use shardlock_core::{ModelId, Part, Rule, Target, Transition};
use shardlock_job::file::StrategyName;

use super::engines::Engines;
use super::generation::Rollout;
use crate::Refusal;
use crate::backends::trainer::ENGINE_FRACTION;
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Citation;
use crate::recipe::steps::{Steps, start, sync_with};
use crate::recipe::tunables::{ChangeKind, Override};

pub(super) const OFFLOAD_MODEL: &str = "offload_model";
pub(super) const OFFLOAD_OPTIMIZER: &str = "offload_optimizer";

/// What `offload_context` moves to the host and back, with the flag behind each.
pub(super) struct OffloadContext {
    pub source: Citation,
    pub targets: Vec<(Target, &'static str)>,
    /// A model in Megatron's buffers. Its gradients are freed as it leaves, and its weights keep
    /// their place on the host.
    pub buffered: Option<ModelId>,
}

impl OffloadContext {
    fn moves(&self, flag: &str) -> bool {
        self.targets.iter().any(|(_, key)| *key == flag)
    }

    pub(super) fn around(&self, body: Steps) -> Steps {
        let mut steps = Steps::default();
        for &(target, _) in &self.targets {
            steps.add(self.source, Transition::offload(target));
            if let Some(gradients) = self.gradients_of(target) {
                steps.add(self.source, Transition::Discard(gradients));
            }
        }
        steps.append(body);
        for &(target, key) in &self.targets {
            let Some(gradients) = self.gradients_of(target) else {
                steps.add_because(self.source, Transition::onload(target), key);
                continue;
            };
            let keeping = Transition::Onload { target, asynchronous: false, keep_host: Some(true) };
            steps.add_because(self.source, keeping, key);
            steps.add_because(self.source, Transition::onload(gradients), key);
        }
        steps
    }

    /// The buffer of gradients that goes with `target`.
    fn gradients_of(&self, target: Target) -> Option<Target> {
        let model = self.buffered.filter(|model| target == Target::from(*model))?;
        Some(model.part(Part::Grads).into())
    }
}

impl Engines<'_> {
    pub(super) fn add_colocated(&self, job: &mut JobBuilder<'_>) -> Result<Rollout, Refusal> {
        let keys = job.keys;
        let sharding = self.actor.sharding;
        job.offer(ChangeKind::Placement, "sleep_level", [0, 1]);
        let sleep_level = keys.positive("sleep_level")?;
        let mut context = self.add_offload_context(job)?;
        let is_old = self.release.offloads_before_sync;
        if is_old && sleep_level.is_none() {
            context.targets.clear();
        }
        let starts_in_context =
            !is_old && (!sharding.is_fsdp() || self.release.offloads_unsharded_fsdp2);

        let models_leave = context.moves(OFFLOAD_MODEL) && starts_in_context;
        let mut neighbours = Vec::new();
        if !sharding.streamed && !models_leave {
            // FSDP shards the policy only after the engine has started.
            neighbours.extend((!sharding.is_fsdp()).then_some(self.actor.id));
            neighbours.extend(self.reference);
        }
        let engine = self.add_engine(job, job.gpus(), neighbours)?;
        let has_adapter = self.actor.lora_rank.is_some();
        // DeepSpeed's fp32 master weights are not among the optimizer's entries that are moved.
        if context.moves(OFFLOAD_OPTIMIZER) && sharding.is_zero() && !has_adapter {
            job.table_mut(self.actor.id).master_stays = Some(true);
        }

        let sleep = sleep_level.map(|level| Transition::Sleep { engine, deep: level > 1 });
        if is_old {
            return Ok(self.offloading_first(engine, sleep, &context));
        }
        let mut start = self.start_engine(engine, sleep);
        if starts_in_context {
            start = context.around(start);
        }
        let only_adapter = has_adapter && keys.flag("vllm_enable_lora")? && sleep_level != Some(2);
        let mut generate = self.sync(engine, sleep.is_some(), only_adapter);
        generate.append(self.generate(engine, sleep, &context));
        Ok(Rollout { after_loading: start, generate, ..Rollout::default() })
    }

    fn add_offload_context(&self, job: &mut JobBuilder<'_>) -> Result<OffloadContext, Refusal> {
        let sharding = self.actor.sharding;
        let mut targets = Vec::new();
        // The older offload moves each parameter's own tensor, which ZeRO-3 leaves empty.
        let misses_shards =
            self.release.offloads_before_sync && sharding.strategy == StrategyName::Zero3;
        // DeepSpeed's own offload leaves these flags nothing to move.
        if !sharding.streamed && !misses_shards {
            job.offer_flag(OFFLOAD_MODEL);
            if job.keys.flag(OFFLOAD_MODEL)? {
                let reference = self.reference.filter(|_| self.release.offloads_reference);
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
        let buffered = self.is_megatron().then_some(self.actor.id);
        Ok(OffloadContext { source: self.offloads_in, targets, buffered })
    }

    /// The order until 3.5: the trainer leaves, all of the engine wakes, and the weights are sent
    /// from wherever they then are.
    fn offloading_first(
        &self,
        engine: ModelId,
        sleep: Option<Transition>,
        context: &OffloadContext,
    ) -> Rollout {
        let source = self.generates_in;
        let mut rollout =
            Rollout { after_loading: self.start_engine(engine, None), ..Rollout::default() };
        let mut steps = Steps::default();
        if let Some(sleep) = sleep {
            // It stays awake until it has first generated. A sleep and a wake before that change no
            // peak, and let every step be the same.
            rollout.after_preparing.add(source, sleep);
            steps.add(source, Transition::Trim);
            steps.add_because(source, Transition::wake(engine), ENGINE_FRACTION);
        }
        let from_host = context.moves(OFFLOAD_MODEL);
        let sync = sync_with(self.actor.id, engine, |options| options.via_host = from_host);
        steps.add_because(source, sync, self.sync_key());
        steps.add_because(source, Transition::Generate(engine), ENGINE_FRACTION);
        if let Some(sleep) = sleep {
            steps.add(source, sleep);
        }
        rollout.generate = context.around(steps);
        rollout
    }

    fn start_engine(&self, engine: ModelId, sleep: Option<Transition>) -> Steps {
        let source = self.starts_in;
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
        let source = self.generates_in;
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
        let source = self.generates_in;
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
}
