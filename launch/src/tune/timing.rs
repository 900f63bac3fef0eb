//! An estimate of the time that a step takes, by which a plan ranks its changes.
//!
//! It counts operations and bytes, and divides them by the rates of one nominal machine. That puts
//! changes in order, and does not predict a run's speed. `docs/plans.md` has the method.

use std::collections::HashMap;

use serde::Serialize;
use shardlock_check::Report;
use shardlock_check::tune::layout::{LayoutTime, Timer, Workload};
use shardlock_check::tune::rates::{
    ADAM_BYTES, COMPUTE_RATE, GPU_MEMORY_RATE, HOST_MEMORY_RATE, NETWORK_RATE, NODE_LINK_RATE,
};
use shardlock_core::{Block, ModelId, ModelSpec, Op, Pool, Streaming, Transition};
use shardlock_job::{End, Job, Model, ModelKind};
use shardlock_model::memory::{self, EngineSettings, Settings, Strategy};

use crate::Options;
use crate::recipe::translation::Translation;

/// The seconds of an ordinary step, with nothing overlapped but collectives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepTime {
    /// Generating the batch. A KV pool that holds only part of it adds rounds.
    pub generation: f64,
    /// Passes without gradients.
    pub forward: f64,
    /// Passes with gradients.
    pub update: f64,
    /// Running layers again in backward.
    pub recomputation: f64,
    /// What the passes do not hide of gathering weights and reducing gradients, and the exchanges of
    /// sequence parallelism.
    pub collectives: f64,
    /// Offloads, and weights that cross the host link for every micro-batch.
    pub host_link: f64,
    /// Optimizer steps on the CPU.
    pub cpu_optimizer: f64,
}

/// The batch of one step.
#[derive(Clone, Copy)]
struct Batch {
    sequences: f64,
    /// The mean where that is known, and otherwise the longest.
    length: f64,
    longest: f64,
    epochs: f64,
}

impl Batch {
    fn of(translation: &Translation, options: &Options) -> Self {
        let longest = translation.longest;
        Self {
            sequences: translation.step_size.sequences as f64,
            length: options.mean_tokens.map_or(longest, |mean| mean.min(longest)) as f64,
            longest: longest as f64,
            epochs: translation.step_size.epochs.max(1) as f64,
        }
    }

    fn workload(self, work: Work) -> Workload {
        Workload {
            tokens: self.sequences.max(1.0) * self.length,
            length: self.length,
            forwards: work.forwards,
            epochs: if work.backwards > 0.0 { self.epochs } else { 0.0 },
            optimizer_steps: work.optimizer_steps,
        }
    }
}

/// What `models` do in a step, as if the first of them made all their passes without gradients.
pub(super) fn workload(
    translation: &Translation,
    job: &Job,
    models: &[ModelId],
    options: &Options,
) -> Workload {
    let counts = count_work(job);
    let of = |id| counts.get(id).copied().unwrap_or_default();
    let forwards = models.iter().map(|id| of(id).forwards).sum();
    let work = Work { forwards, ..models.first().map(of).unwrap_or_default() };
    Batch::of(translation, options).workload(work)
}

impl StepTime {
    fn add_layout(&mut self, passes: LayoutTime) {
        self.forward += passes.forward;
        self.update += passes.update;
        self.recomputation += passes.recomputation;
        self.collectives += passes.collectives;
        self.cpu_optimizer += passes.cpu_optimizer;
    }

    /// All of it.
    pub fn total(&self) -> f64 {
        self.parts().iter().map(|(_, seconds)| seconds).sum()
    }

    /// Each part, in words.
    pub fn parts(&self) -> [(&'static str, f64); 7] {
        [
            ("generation", self.generation),
            ("passes without gradients", self.forward),
            ("the update", self.update),
            ("recomputation", self.recomputation),
            ("collectives", self.collectives),
            ("the host link", self.host_link),
            ("the optimizer on the CPU", self.cpu_optimizer),
        ]
    }

    pub(super) fn of(
        translation: &Translation,
        job: &Job,
        report: &Report,
        options: &Options,
    ) -> Self {
        let batch = Batch::of(translation, options);
        let host_link = shardlock_check::seconds(job, report.traffic_per_step());
        let mut time = Self { host_link, ..Self::default() };
        let counts = count_work(job);
        let spec = job.spec(End::High);
        for ((id, own), model) in spec.each_model().zip(&job.models) {
            let Some(pool) = spec.pools.get(own.pool.index()) else { continue };
            let work = counts.get(&id).copied().unwrap_or_default();
            let placed = PlacedModel { model, spec: own, pool, batch, work };
            match (&model.kind, &model.megatron) {
                (ModelKind::Trainer { settings, .. }, Some(config)) => {
                    let timer = Timer::new(job, model);
                    time.add_layout(timer.time(&config.high, &settings.high, batch.workload(work)));
                }
                (ModelKind::Trainer { settings, .. }, None) => {
                    placed.add_trainer(&settings.high, &mut time)
                }
                (ModelKind::Engine(settings), _) => placed.add_engine(settings, &mut time),
            }
        }
        time
    }
}

/// How often a model does each kind of work in an ordinary step.
#[derive(Clone, Copy, Default)]
struct Work {
    generations: f64,
    forwards: f64,
    backwards: f64,
    optimizer_steps: f64,
}

/// Blocks that run only in some steps are left out.
fn count_work(job: &Job) -> HashMap<ModelId, Work> {
    let mut counts: HashMap<ModelId, Work> = HashMap::new();
    let mut weights = Vec::new();
    for op in job.schedule.iter().flat_map(|schedule| &schedule.step) {
        match *op {
            Op::Begin(Block::Repeat(times)) => weights.push(times.into()),
            Op::Begin(Block::Maybe | Block::Every(_)) => weights.push(0.0),
            Op::Begin(_) => weights.push(1.0),
            Op::End => drop(weights.pop()),
            Op::Do(transition) => {
                let Some(model) = transition.model() else { continue };
                let work = counts.entry(model).or_default();
                let count = match transition {
                    Transition::Generate(_) | Transition::GenerateAsync(_) => &mut work.generations,
                    Transition::Forward { .. } => &mut work.forwards,
                    Transition::Backward { .. } => &mut work.backwards,
                    Transition::Step(_) => &mut work.optimizer_steps,
                    _ => continue,
                };
                *count += weights.iter().product::<f64>();
            }
        }
    }
    counts
}

struct PlacedModel<'a> {
    model: &'a Model,
    spec: &'a ModelSpec,
    pool: &'a Pool,
    batch: Batch,
    work: Work,
}

impl PlacedModel<'_> {
    fn tokens_per_rank(&self) -> f64 {
        self.batch.sequences * self.batch.length / f64::from(self.pool.ranks.max(1))
    }

    /// One forward over the whole batch. A token attends to half of its sequence, on average.
    fn forward_seconds(&self) -> f64 {
        let architecture = &self.model.architecture;
        let sizes = architecture.dimensions;
        let attention = sizes.layers as f64 * sizes.hidden as f64 * self.batch.length;
        let operations = 2.0 * (architecture.active_parameters() as f64 + attention);
        operations * self.tokens_per_rank() / COMPUTE_RATE
    }

    /// What a rank waits for a collective on `bytes` among `ranks`.
    fn collective_seconds(&self, bytes: f64, ranks: u32) -> f64 {
        let rate = if ranks <= self.pool.ranks_per_node { NODE_LINK_RATE } else { NETWORK_RATE };
        bytes * (1.0 - 1.0 / f64::from(ranks.max(1))) / rate
    }

    fn add_trainer(&self, settings: &Settings, time: &mut StepTime) {
        let Work { generations, forwards, backwards, optimizer_steps } = self.work;
        let architecture = &self.model.architecture;
        let parameters = architecture.parameters();
        let forward = self.forward_seconds();
        let epochs = if backwards > 0.0 { self.batch.epochs } else { 0.0 };
        // Backward is two forwards' work, or one where the weights take no gradient.
        let is_adapted = settings.lora_rank > 0;
        let update = forward * epochs * if is_adapted { 2.0 } else { 3.0 };
        let recomputation = if settings.checkpointing { forward * epochs } else { 0.0 };
        time.forward += forward * forwards;
        time.update += update;
        time.recomputation += recomputation;

        let weight_bytes = settings.compute.bytes(parameters).0 as f64;
        let gathers =
            matches!(settings.strategy, Strategy::Fsdp1 | Strategy::Fsdp2 | Strategy::Zero3);
        let gather =
            if gathers { self.collective_seconds(weight_bytes, settings.shards) } else { 0.0 };
        let trained = if is_adapted { 0 } else { parameters };
        let reduce =
            self.collective_seconds(settings.reduce.bytes(trained).0 as f64, settings.shards);
        let micro_batches = backwards * f64::from(self.spec.micro_batches);
        let reductions =
            if gathers && !settings.deferred_reduce { micro_batches } else { backwards };
        let gathers_each = if settings.reshard_after_forward { 2.0 } else { 1.0 };
        let in_update = gather * gathers_each * micro_batches + reduce * reductions;
        let in_forward = gather * f64::from(self.spec.forward_micro_batches);
        time.collectives += (in_update - update - recomputation).max(0.0);
        time.collectives += (in_forward - forward).max(0.0) * forwards;

        // Ulysses exchanges the queries, keys, values and outputs of every layer.
        let sizes = architecture.dimensions;
        let per_token = 4.0 * sizes.layers as f64 * settings.compute.bytes(sizes.hidden).0 as f64;
        let exchange =
            self.collective_seconds(per_token * self.tokens_per_rank(), settings.sequence_parallel);
        let exchanges_in_update = if settings.checkpointing { 3.0 } else { 2.0 };
        time.collectives += exchange * (forwards + exchanges_in_update * epochs);

        if self.spec.streaming != Streaming::Off {
            let share = f64::from(self.pool.ranks_per_node) / f64::from(settings.shards.max(1));
            let bytes = trained as f64 * share * ADAM_BYTES;
            time.cpu_optimizer += optimizer_steps * bytes / HOST_MEMORY_RATE;
        }
        // Without an engine, every token reads all the weights.
        time.generation += generations * self.batch.longest * weight_bytes / GPU_MEMORY_RATE;
    }

    /// Each token of a round reads the weights once, and every sequence reads its own cache. The
    /// longest sequence takes its time however large the pool is.
    fn add_engine(&self, settings: &EngineSettings, time: &mut StepTime) {
        time.forward += self.forward_seconds() * self.work.forwards;
        if self.work.generations == 0.0 {
            return;
        }
        let Batch { sequences, length, longest, .. } = self.batch;
        let kv_per_token = memory::engine(&self.model.architecture, settings).kv_per_token.0 as f64;
        let engines = f64::from((self.pool.ranks / settings.tensor_parallel.max(1)).max(1));
        let own = sequences / engines;
        let pool_holds = self.spec.sizes.kv.0 as f64 / (kv_per_token * length).max(1.0);
        let at_once = pool_holds.min(settings.sequences as f64).max(1.0);
        let decoding_steps = (own / at_once * length).max(longest);
        let weights = decoding_steps * self.spec.sizes.weights.shard.0 as f64;
        let cache = own * length * (length / 2.0) * kv_per_token;
        let seconds = (weights + cache) / GPU_MEMORY_RATE + self.forward_seconds();
        time.generation += seconds * self.work.generations;
    }
}
