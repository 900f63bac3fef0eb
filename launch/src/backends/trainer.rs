//! What the online trainers that are built on Transformers' `Trainer` share.

use shardlock_core::{ModelId, Rule, Transition};
use shardlock_job::file::{LogprobName, Range, StrategyName};

use super::engines::EngineArguments;
use super::savings;
use super::sharding::Sharding;
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::{Citation, Function};
use crate::recipe::lengths::{Lengths, Tokens, job_count};
use crate::recipe::models::FoundModel;
use crate::recipe::steps::Steps;
use crate::recipe::translation::StepSize;
use crate::recipe::tunables::{ChangeKind, Override, divisors};

pub(crate) const MICRO_BATCH: &str = "per_device_train_batch_size";
pub(crate) const ENGINE_FRACTION: &str = "vllm_gpu_memory_utilization";
const ENGINE_TENSOR_PARALLEL: &str = "vllm_tensor_parallel_size";
pub(crate) const GROUP: &str = "num_generations";
pub(crate) const ACCUMULATION: &str = "gradient_accumulation_steps";
const STEPS_PER_GENERATION: &str = "steps_per_generation";
/// The sequences that ms-swift's GKD accumulates for a step, unless it is told how many.
const GKD_BATCH: u64 = 16;
/// Far more sequences than an engine ever runs at once.
const ENGINE_SEQUENCES_MAX: u64 = 1 << 20;

const fn in_trainer(function: &'static str) -> Citation {
    Function::new("transformers/trainer.py", function).read_in("transformers 5.5.0")
}

/// Where `train()` shards the policy, unless it is sharded already, and builds the optimizer.
pub(crate) const PREPARE: Citation = in_trainer("Trainer._prepare_for_training");
const BACKWARD: Citation = in_trainer("Trainer.training_step");
const OPTIMIZER_STEP: Citation = in_trainer("Trainer._run_epoch");

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Algorithm {
    Grpo,
    Gkd,
}

/// What a trainer generates at once, where that is not a setting.
#[derive(Clone, Copy)]
pub(crate) enum Cadence {
    MicroBatch,
    /// The micro-batches of one optimizer step.
    Step,
}

/// How one rank's sequences are cut into micro-batches and optimizer steps.
pub(crate) struct Batches {
    /// Whose rules they follow, unless they are plain.
    algorithm: Option<Algorithm>,
    /// Sequences in a micro-batch.
    pub micro_batch_sequences: u64,
    /// Sequences for each unit of the batch size, where that counts prompts.
    pub rows: u64,
    /// Micro-batches that one generation makes.
    generated: u64,
    /// Micro-batches in one optimizer step.
    accumulated: u64,
    /// Micro-batches that are trained on between two generations.
    trained: u64,
}

impl Batches {
    /// Reads the batch, and adds its faults and its other sizes to the job.
    pub(crate) fn add(job: &mut JobBuilder<'_>, algorithm: Algorithm) -> Result<Self, Refusal> {
        let keys = job.keys;
        let is_grpo = algorithm == Algorithm::Grpo;
        let micro_batch_sequences = u64::from(keys.count(MICRO_BATCH)?);
        // The sequences of one micro-batch on every rank.
        let global = micro_batch_sequences * u64::from(job.gpus());
        let accumulated = if is_grpo || keys.is_set(ACCUMULATION) {
            keys.count(ACCUMULATION)?.into()
        } else {
            GKD_BATCH.div_ceil(global.max(1))
        };
        let group = if is_grpo { keys.count(GROUP)?.into() } else { 1 };
        let uneven =
            |all| format!("a generation of {all} sequences does not divide into groups of {group}");
        let generated = if let Some(all) = keys.positive("generation_batch_size")? {
            job.require_multiple("generation_batch_size", 1, global, |all| {
                format!("a generation of {all} sequences does not divide into steps of {global}")
            })?;
            job.require_multiple("generation_batch_size", 1, group, uneven)?;
            u64::from(all).div_ceil(global)
        } else if keys.is_set(STEPS_PER_GENERATION) {
            job.require_multiple(STEPS_PER_GENERATION, global, group, uneven)?;
            keys.count(STEPS_PER_GENERATION)?.into()
        } else {
            job.require_multiple(ACCUMULATION, global, group, uneven)?;
            accumulated
        };
        let trained = generated.saturating_mul(keys.count("num_iterations")?.into());
        let algorithm = Some(algorithm);
        Ok(Self { algorithm, micro_batch_sequences, rows: 1, generated, accumulated, trained }
            .recorded(job))
    }

    /// The same for a trainer that makes `rows` sequences for each unit of its batch size, and
    /// trains on each of them `epochs` times.
    pub(crate) fn add_plain(
        job: &mut JobBuilder<'_>,
        rows: u32,
        cadence: Cadence,
        epochs: u32,
    ) -> Result<Self, Refusal> {
        let rows = u64::from(rows);
        let micro_batch_sequences = u64::from(job.keys.count(MICRO_BATCH)?) * rows;
        let accumulated = u64::from(job.keys.count(ACCUMULATION)?);
        let generated = match cadence {
            Cadence::MicroBatch => 1,
            Cadence::Step => accumulated,
        };
        let trained = generated * u64::from(epochs);
        Ok(Self { algorithm: None, micro_batch_sequences, rows, generated, accumulated, trained }
            .recorded(job))
    }

    /// Tells the job how large a step is, and how else it could be cut.
    fn recorded(self, job: &mut JobBuilder<'_>) -> Self {
        job.out.step_size = StepSize {
            sequences: self.generated_sequences().saturating_mul(job.gpus().into()),
            epochs: self.trained / self.generated.max(1),
        };
        job.out.counts_per_gpu = vec![ACCUMULATION];
        if job.keys.is_set(STEPS_PER_GENERATION) {
            job.out.counts_per_gpu.push(STEPS_PER_GENERATION);
        }
        self.offer_other_sizes(job);
        self
    }

    /// Smaller micro-batches come with more of them, so that the batch stays what it is.
    fn offer_other_sizes(&self, job: &mut JobBuilder<'_>) {
        let step_sequences = self.micro_batch_sequences / self.rows * self.accumulated;
        let generated_sequences = self.generated_sequences() / self.rows;
        let mut choices = Vec::new();
        for size in divisors(step_sequences) {
            if !generated_sequences.is_multiple_of(size) {
                continue;
            }
            let mut choice = vec![
                Override::new(MICRO_BATCH, size),
                Override::new(ACCUMULATION, step_sequences / size),
            ];
            if job.keys.is_set(STEPS_PER_GENERATION) {
                choice.push(Override::new(STEPS_PER_GENERATION, generated_sequences / size));
            }
            choices.push(choice);
        }
        job.offer_together(ChangeKind::Batch, choices);
    }

    /// The sequences that one rank generates at once.
    pub(crate) fn generated_sequences(&self) -> u64 {
        self.micro_batch_sequences.saturating_mul(self.generated)
    }

    /// The tokens of a pass that takes logits only for a `completion`. Logits outweigh all else in
    /// a pass, so the low end leaves the prompts out.
    pub(crate) fn with_completion_logits(&self, tokens: Tokens, completion: u64) -> Tokens {
        let completions = self.micro_batch_sequences.saturating_mul(completion);
        Tokens { low: tokens.low.min(completions), ..tokens }
    }

    /// The actor's update between two generations. `step_key` is the setting behind an optimizer
    /// step that does not fit.
    pub(crate) fn update(&self, actor: ModelId, step_key: &str) -> Steps {
        let mut backward = Steps::default();
        backward.add_because(BACKWARD, Transition::backward(actor), MICRO_BATCH);
        let mut step = Steps::default();
        step.add_because(OPTIMIZER_STEP, Transition::Step(actor), step_key);

        let mut steps = Steps::default();
        let whole_step = [backward.clone(), step.clone()].into_iter().collect();
        steps.repeat(job_count(self.trained / self.accumulated), whole_step);
        // The micro-batches that are left over complete a step in some generations. In the others
        // their gradients are held while the next batch is generated.
        if !self.trained.is_multiple_of(self.accumulated) {
            steps.append(backward);
            steps.maybe(step);
        }
        steps
    }

    /// Whether every sequence is trained on by the weights that generated it.
    pub(crate) fn is_on_policy(&self) -> bool {
        self.accumulated.is_multiple_of(self.trained)
    }

    /// The micro-batches of one `backward`. Where a generation feeds only part of an optimizer step,
    /// that is this part, but at least two, since gradients are then held from one to the next.
    fn backward_count(&self) -> u32 {
        job_count(self.accumulated.min(self.trained.max(2)))
    }

    /// The micro-batches of a pass without gradients over one generation.
    pub(crate) fn forward_count(&self) -> u32 {
        job_count(self.generated)
    }
}

/// The policy that is trained.
pub(crate) struct Actor {
    pub id: ModelId,
    pub model: FoundModel,
    pub sharding: Sharding,
    pub lora_rank: Option<u32>,
}

impl Actor {
    /// Completes the actor's table with how it is trained.
    pub(crate) fn describe_training(
        &self,
        job: &mut JobBuilder<'_>,
        batches: &Batches,
        checkpointing: bool,
    ) -> Result<(), Refusal> {
        let keys = job.keys;
        // The trainer accumulates under `no_sync`, in which FSDP keeps whole gradients.
        let defers = self.sharding.is_fsdp() && batches.accumulated > 1;
        if defers && self.lora_rank.is_none() {
            job.assume_deferred_reduction();
        }
        if self.lora_rank.is_some() {
            for key in ["target_modules", "lora_target_modules"] {
                job.set_lora_targets(self.id, &self.model, key)?;
            }
        }
        let table = job.table_mut(self.id);
        table.fused_optimizer = (keys.word("optim")? == "adamw_torch_fused").then_some(true);
        table.lora_rank = self.lora_rank;
        table.checkpointing = Some(checkpointing);
        table.micro_batches = Some(batches.backward_count());
        table.forward_micro_batches = Some(batches.forward_count());
        table.may_defer_reduce = defers.then_some(true);
        if batches.algorithm == Some(Algorithm::Gkd) && keys.flag("use_liger_kernel")? {
            table.logprob = Some(LogprobName::Chunked);
        }
        let has_liger_loss = batches.algorithm == Some(Algorithm::Grpo);
        savings::describe_training(job, self.id, self.lora_rank.is_some(), has_liger_loss)
    }

    /// Has the actor generate for itself, with a KV cache for all of a rank's sequences.
    pub(crate) fn add_own_generation(
        &self,
        job: &mut JobBuilder<'_>,
        source: Citation,
        batches: &Batches,
        lengths: Lengths,
    ) -> Result<Generation, Refusal> {
        self.add_generation_of(job, source, lengths.padded(batches.generated_sequences()))
    }

    /// The same, with a KV cache of these tokens.
    pub(crate) fn add_generation_of(
        &self,
        job: &mut JobBuilder<'_>,
        source: Citation,
        Tokens { low, high }: Tokens,
    ) -> Result<Generation, Refusal> {
        let gather_key = "ds3_gather_for_generation";
        let gathers = self.sharding.strategy == StrategyName::Zero3 && job.keys.flag(gather_key)?;
        if gathers {
            job.offer(ChangeKind::Layout, gather_key, [false]);
        }
        let table = job.table_mut(self.id);
        table.generate_tokens = Some(Range { low, high });
        table.generate_gathers_model = gathers.then_some(true);
        let key = if gathers { gather_key } else { MICRO_BATCH };
        let mut generation = Generation::default();
        generation.generate.add_because(source, Transition::Generate(self.id), key);
        Ok(generation)
    }
}

/// How batches are generated.
#[derive(Default)]
pub(crate) struct Generation {
    /// Starts the engine, if there is one.
    pub start: Steps,
    /// Makes one batch.
    pub generate: Steps,
}

/// The frozen models beside the actor.
#[derive(Default)]
pub(crate) struct FrozenModels {
    pub reference: Option<ModelId>,
    pub load: Steps,
    /// The passes of the reference and the teacher over one batch.
    pub passes: Steps,
    /// That of the reward model.
    pub rewards: Steps,
}

/// Adds an engine that shares the trainer's GPUs. Returns it with the arguments that both
/// frameworks start it with, for the caller to complete.
pub(crate) fn add_colocated_engine(
    job: &mut JobBuilder<'_>,
    batches: &Batches,
    max_length: u64,
) -> Result<(ModelId, EngineArguments), Refusal> {
    let gpus = job.gpus();
    let size = job.keys.count(ENGINE_TENSOR_PARALLEL)?;
    if !gpus.is_multiple_of(size) {
        let smaller = divisors(gpus.into()).into_iter().find(|other| *other < size.into());
        let message = format!("{gpus} GPUs do not divide into engines of {size}");
        let fix = Override::new(ENGINE_TENSOR_PARALLEL, smaller.unwrap_or(1));
        job.add_fault(Rule::Indivisible, message, fix);
    }
    let id = job.add_model("rollout")?;
    job.offer_engine_sizes(id, ENGINE_TENSOR_PARALLEL, ENGINE_FRACTION);
    let mut arguments = EngineArguments::new(size, job.keys.fraction(ENGINE_FRACTION)?, max_length);
    let sequences = batches.generated_sequences().saturating_mul(size.into());
    arguments.batched_sequences = Some(sequences.min(ENGINE_SEQUENCES_MAX) as u32);
    Ok((id, arguments))
}

/// GRPO compares each completion with others of its prompt, so it needs two.
pub(crate) fn require_a_group(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    if job.keys.count(GROUP)? < 2 {
        let message = "GRPO needs at least two generations of each prompt".to_owned();
        job.add_fault(Rule::ModeConflict, message, Override::new(GROUP, 2));
    }
    Ok(())
}

/// One step of an evaluation must hold whole groups.
pub(crate) fn require_whole_groups_to_evaluate(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    let own = job.keys.positive("num_generations_eval")?;
    let group = own.map_or_else(|| job.keys.count(GROUP), Ok)?;
    job.require_multiple("per_device_eval_batch_size", job.gpus().into(), group.into(), |all| {
        format!("an evaluation batch of {all} sequences does not divide into groups of {group}")
    })
}
