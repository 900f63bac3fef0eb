//! EasyR1's engine, and the hand-over by which the actor's weights reach it.

use shardlock_core::{ModelId, Part, Transition};
use shardlock_job::file::GatherName;

use super::batches::{RESPONSE, StepBatch};
use super::releases::{self, EasyR1};
use super::workers::{Models, Worker};
use crate::Refusal;
use crate::backends::engines::{EngineArguments, vllm};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Function;
use crate::recipe::steps::{Steps, sync_with};
use crate::recipe::tunables::{ChangeKind, Override};

const FRACTION: &str = "worker.rollout.gpu_memory_utilization";
const TENSOR_PARALLEL: &str = "worker.rollout.tensor_parallel_size";
const MAX_LENGTH: &str = "worker.rollout.max_model_len";
const BATCHED_TOKENS: &str = "worker.rollout.max_num_batched_tokens";

/// The rollout engine of one launch. It always sleeps at level 1 between generations.
pub(super) struct Rollout<'a> {
    id: ModelId,
    actor: &'a Worker,
    release: &'a EasyR1,
}

impl<'a> Rollout<'a> {
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        release: &'a EasyR1,
        models: &'a Models<'_>,
        batch: &StepBatch,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let actor = &models.actor;
        let max_length = keys.positive(MAX_LENGTH)?.map_or(batch.width, u64::from);
        let ranks = keys.count(TENSOR_PARALLEL)?;
        let mut arguments = EngineArguments::new(ranks, keys.fraction(FRACTION)?, max_length);
        arguments.dtype = keys.dtype("worker.rollout.dtype")?;
        arguments.eager = keys.flag("worker.rollout.enforce_eager")?;
        arguments.batched_tokens = Some(keys.count(BATCHED_TOKENS)?);
        arguments.batched_sequences = Some(vllm::default_sequences(job.options.gpu_memory));
        arguments.neighbours = models.resident();
        check_lengths(job, actor, batch, max_length)?;

        let id = job.add_model("rollout")?;
        job.offer_engine_sizes(id, TENSOR_PARALLEL, FRACTION);
        job.set_rollout_engine(id, &arguments);
        let table = job.table_mut(actor.id);
        if actor.lora {
            table.sync_gathers = Some(GatherName::Layered);
        } else {
            table.sync_gathers = Some(GatherName::StateDict);
            table.sync_copies_shard = Some(true);
        }
        if actor.has_stale_views {
            job.warn(
                "on one shard, FSDP1's worker.actor.offload.offload_params leaves the weights on \
                 the GPU while the engine runs",
            );
        }
        Ok(Self { id, actor, release })
    }

    /// Starts the engine, and leaves it asleep. Under an adapter it reads the real base.
    pub(super) fn start(&self) -> Steps {
        let source = self.release.cite(releases::ENGINE_START);
        let start = Transition::Start { engine: self.id, dummy: !self.actor.lora };
        let mut steps = Steps::default();
        steps.add(source, Transition::Trim);
        steps.add_because(source, start, FRACTION);
        steps.add_because(source, self.sleep(), TENSOR_PARALLEL);
        steps
    }

    pub(super) fn generate(&self) -> Steps {
        self.awake_for(releases::GENERATE, Transition::Generate(self.id))
    }

    pub(super) fn validate(&self) -> Steps {
        self.awake_for(releases::VALIDATE, Transition::Validate(self.id))
    }

    fn sleep(&self) -> Transition {
        Transition::Sleep { engine: self.id, deep: false }
    }

    fn awake_for(&self, code: Function, work: Transition) -> Steps {
        let source = self.release.cite(self.release.sleep);
        let mut steps = self.hand_over();
        steps.add_because(self.release.cite(code), work, FRACTION);
        steps.add_because(source, self.sleep(), TENSOR_PARALLEL);
        steps.add(source, Transition::Trim);
        steps
    }

    /// From a sleeping engine to one that is awake with the actor's weights.
    fn hand_over(&self) -> Steps {
        let Self { id, actor, release } = *self;
        let source = release.cite(release.hand_over);
        let offloads = actor.offloads_weights && !actor.has_stale_views;
        // An adapter is collected on the host a layer at a time, with no move of the whole actor.
        let by_layer = actor.lora && offloads;
        let sync = sync_with(actor.id, id, |options| {
            options.only_adapter = actor.lora;
            options.via_host = by_layer;
        });

        let mut steps = Steps::default();
        steps.add(source, Transition::Trim);
        steps.add_because(source, Transition::wake(id.part(Part::Weights)), FRACTION);
        if !by_layer {
            actor.onload_weights(&mut steps, source);
        }
        steps.add_because(source, sync, TENSOR_PARALLEL);
        let leaves = offloads && !by_layer;
        if leaves && release.offloads_before_pool_wakes {
            steps.add(source, Transition::offload(actor.id));
        }
        steps.add(source, Transition::Trim);
        steps.add_because(source, Transition::wake(id.part(Part::Kv)), FRACTION);
        if leaves && !release.offloads_before_pool_wakes {
            actor.offload_weights(&mut steps, source);
        }
        steps
    }
}

/// EasyR1 wants a whole sequence in one forward, and vLLM refuses more than the model's positions.
fn check_lengths(
    job: &mut JobBuilder<'_>,
    actor: &Worker,
    batch: &StepBatch,
    max_length: u64,
) -> Result<(), Refusal> {
    let keys = job.keys;
    let width = batch.width;
    if u64::from(keys.count(BATCHED_TOKENS)?) < width {
        let message =
            format!("EasyR1 needs room for all {width} tokens of a sequence in one forward");
        job.add_conflict(message, Override::new(BATCHED_TOKENS, width));
    }
    if max_length > width {
        job.offer(ChangeKind::Placement, MAX_LENGTH, [width]);
    }
    let positions = actor.model.positions();
    let is_unbounded = positions == 0
        || actor.model.architecture.stretches_positions
        || keys.variable("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == Some("1");
    if max_length > positions && !is_unbounded {
        let fix = match positions.checked_sub(batch.prompt_width) {
            Some(rest @ 1..) if !keys.is_set(MAX_LENGTH) => Override::new(RESPONSE, rest),
            _ => Override::new(MAX_LENGTH, positions),
        };
        let message =
            format!("sequences of {max_length} tokens exceed the model's {positions} positions");
        job.add_conflict(message, fix);
    }
    Ok(())
}
