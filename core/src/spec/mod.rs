//! What a job is made of: pools of GPUs and the models on them. No transition changes any of it.

pub(crate) mod bytes;
pub(crate) mod ids;
pub(crate) mod names;
pub(crate) mod sizes;

use heapless::Vec;
use serde::{Deserialize, Serialize};

use crate::limits::*;
use crate::{AdapterId, Bytes, Cost, Costs, ModelId, Part, PartId, PartSet, PhaseId, PoolId};
use crate::{Size, Sizes, SpecError, Target};

/// Everything that a [`Machine`](crate::Machine) is told about a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Spec {
    /// The pools: one when colocated.
    pub pools: Vec<Pool, POOLS_MAX>,
    /// The models and engines.
    pub models: Vec<ModelSpec, MODELS_MAX>,
    /// Phases of the embedder's own.
    pub phases: Vec<CustomPhase, CUSTOM_PHASES_MAX>,
    /// Host memory of one node. `None` counts it without judging it.
    pub host_capacity: Option<Bytes>,
    /// Batches come from a data set, not from `generate`, so a pass may run at any time.
    pub supplied_batches: bool,
}

/// GPUs that all hold the same things.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pool {
    /// Ranks in the pool, one per GPU.
    pub ranks: u32,
    /// How many of them share a host.
    pub ranks_per_node: u32,
    /// Pools with the same number, below [`POOLS_MAX`], share that host's memory.
    pub node: u8,
    /// Memory of one GPU. `None` counts it without judging it.
    pub capacity: Option<Bytes>,
    /// What the training process holds on a GPU before any model does.
    pub floor: Bytes,
    /// Each allocation on a GPU is rounded up to a multiple of this.
    pub granule: Bytes,
    /// How the training process allocates.
    pub allocator: Allocator,
}

impl Pool {
    /// `ranks` GPUs of `capacity` on one node, with no floor and an exact allocator.
    pub const fn new(ranks: u32, capacity: Bytes) -> Self {
        Self {
            ranks,
            ranks_per_node: ranks,
            node: 0,
            capacity: Some(capacity),
            floor: Bytes::ZERO,
            granule: Bytes(1),
            allocator: Allocator::Exact,
        }
    }
}

/// What becomes of freed bytes, and of a host copy once its part is back on the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Allocator {
    /// shardlock's executor: freed bytes return to the driver, and `onload` keeps the host copy.
    Exact,
    /// PyTorch: freed bytes stay cached until `trim`, and `onload` drops the host copy.
    Caching,
}

/// What a model or an adapter is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Role {
    /// The policy under training.
    Actor,
    /// The policy as it was before training.
    Reference,
    /// The value model under training.
    Critic,
    /// A frozen scorer.
    Reward,
    /// A frozen model to distil from.
    Teacher,
    /// Generating samples, which an engine does from its own copy of an actor's weights.
    Rollout,
}

impl Role {
    /// Every role.
    pub const ALL: &[Self] =
        &[Self::Actor, Self::Reference, Self::Critic, Self::Reward, Self::Teacher, Self::Rollout];

    /// The word for it in job files and transitions.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Actor => "actor",
            Self::Reference => "ref",
            Self::Critic => "critic",
            Self::Reward => "reward",
            Self::Teacher => "teacher",
            Self::Rollout => "rollout",
        }
    }

    /// The role with this [`name`](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|role| role.name() == name)
    }

    /// Whether it takes gradients and steps.
    pub const fn is_trained(self) -> bool {
        matches!(self, Self::Actor | Self::Critic)
    }
}

/// One model or engine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelSpec {
    /// What it is for.
    pub role: Role,
    /// Where it runs.
    pub pool: PoolId,
    /// Ranks that share one copy: FSDP shards, or an engine's tensor-parallel size. 1 replicates.
    pub shards: u32,
    /// What its parts hold.
    pub sizes: Sizes,
    /// What its transitions hold while they run.
    pub costs: Costs,
    /// Its adapters. One that has the model's own role is trained in place of the weights.
    pub adapters: Vec<Adapter, ADAPTERS_MAX, u8>,
    /// Counts that must divide for it to run.
    pub divisions: Vec<Division, DIVISIONS_MAX, u8>,
    /// Which parts stay on the host.
    pub streaming: Streaming,
    /// It has tied weights, which sharding from meta separates.
    pub tied: bool,
    /// It has buffers that no checkpoint or sync carries, such as rotary tables, and its framework
    /// does not restore them after sharding from meta or a deep sleep.
    pub derived_buffers: bool,
    /// Reducing gradients replaces those that it has, as under FSDP1's CPU offload.
    pub overwrites_grads: bool,
    /// What a GPU holds beside its gradients from a `backward defer` until they are reduced.
    pub unreduced_grads: Bytes,
    /// Its gradients must be clipped before each step.
    pub clipped: bool,
    /// A frozen model whose weights are replaced on purpose.
    pub refreshed: bool,
    /// For a rollout engine, the actor that it generates for.
    pub serves: Option<ModelId>,
    /// For an engine, how many trained batches its weights may be behind.
    pub max_lag: u8,
    /// For an engine, what it holds on a GPU from `start` on, even asleep.
    pub floor: Bytes,
    /// For an engine, the share of a GPU within which its weights and KV pool must fit.
    pub share: Option<Bytes>,
    /// It is an engine that computes for a frozen role, such as a reward or teacher server.
    #[serde(skip)]
    pub server: bool,
    /// The micro-batches that one `backward` stands for. Streamed parts cross the link for each.
    #[serde(skip, default = "one")]
    pub micro_batches: u32,
    /// The micro-batches that one `forward` stands for.
    #[serde(skip, default = "one")]
    pub forward_micro_batches: u32,
}

const fn one() -> u32 {
    1
}

/// Which parts of a model stay on the host and pass through the GPU a unit at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Streaming {
    /// None.
    #[default]
    Off,
    /// The optimizer state.
    Optimizer,
    /// All of them.
    All,
}

/// A LoRA adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Adapter {
    /// What a pass under it computes.
    pub role: Role,
    /// Its parameters.
    pub size: Size,
}

impl Adapter {
    /// An adapter of `size` that computes for `role`.
    pub const fn new(role: Role, size: Size) -> Self {
        Self { role, size }
    }
}

/// A count that is split among ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Division {
    /// What is counted.
    pub what: Divided,
    /// How many there are.
    pub count: u32,
    /// Among how many they are split.
    pub among: u32,
}

impl Division {
    /// Whether the count can be split so. If not, the rule `indivisible` refuses the model.
    pub const fn divides(self) -> bool {
        let Self { what, count, among } = self;
        if count == 0 || among == 0 {
            return false;
        }
        match what {
            Divided::KvHeads => count.is_multiple_of(among) || among.is_multiple_of(count),
            Divided::NonEmptyMicroBatches => count >= among,
            _ => count.is_multiple_of(among),
        }
    }
}

/// What a [`Division`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Divided {
    /// A pool's ranks, into groups.
    Ranks,
    /// Attention heads.
    Heads,
    /// KV heads, which may instead be replicated evenly.
    KvHeads,
    /// The sequences of a batch or mini-batch, among data-parallel ranks.
    Sequences,
    /// One rank's sequences, into micro-batches of one size.
    MicroBatches,
    /// One rank's sequences, among a number of micro-batches that each need at least one.
    NonEmptyMicroBatches,
}

/// A phase that the embedder declares, run as [`Transition::Run`](crate::Transition::Run).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CustomPhase {
    /// Parts that it reads on the GPU.
    pub reads: PartSet,
    /// Parts that it updates on the GPU.
    pub writes: PartSet,
    /// Where it runs.
    pub pool: PoolId,
    /// What it holds while it runs. Other pools that have one of its parts hold the buffers too.
    pub cost: Cost,
    /// Parts whose host copy it reads, such as for an export. They need not be on the GPU.
    #[serde(skip)]
    pub host_reads: PartSet,
}

impl CustomPhase {
    /// A phase in the first pool that holds nothing extra.
    pub fn new(reads: PartSet, writes: PartSet) -> Self {
        Self { reads, writes, ..Self::default() }
    }

    /// Every part that it uses, on the GPU or on the host.
    pub fn parts(&self) -> PartSet {
        self.reads | self.writes | self.host_reads
    }
}

impl ModelSpec {
    /// A model in the first pool, with no adapters and transitions that hold nothing extra.
    pub fn new(role: Role, shards: u32, sizes: Sizes) -> Self {
        Self {
            role,
            pool: PoolId(0),
            shards,
            sizes,
            costs: Costs::default(),
            adapters: Vec::new(),
            divisions: Vec::new(),
            streaming: Streaming::Off,
            tied: false,
            derived_buffers: false,
            overwrites_grads: false,
            unreduced_grads: Bytes::ZERO,
            clipped: false,
            refreshed: false,
            serves: None,
            max_lag: 0,
            floor: Bytes::ZERO,
            share: None,
            server: false,
            micro_batches: 1,
            forward_micro_batches: 1,
        }
    }

    /// An engine that generates for `serves`.
    pub fn engine(serves: ModelId, tensor_parallel: u32, sizes: Sizes) -> Self {
        Self { serves: Some(serves), ..Self::new(Role::Rollout, tensor_parallel, sizes) }
    }

    /// An engine that holds a frozen model of its own, such as a reward model or a teacher.
    /// Its work is `forward`, which needs its weights and its KV pool awake.
    pub fn server(role: Role, tensor_parallel: u32, sizes: Sizes) -> Self {
        Self { server: true, ..Self::new(role, tensor_parallel, sizes) }
    }

    /// Whether it sleeps and wakes, where other models offload and onload.
    pub fn is_engine(&self) -> bool {
        self.server || self.role == Role::Rollout
    }

    /// The adapter that is on unless a pass names another: the one with the model's role.
    pub fn own_adapter(&self) -> Option<AdapterId> {
        let index = self.adapters.iter().position(|adapter| adapter.role == self.role)?;
        Some(AdapterId(index as u8))
    }

    /// The part that a step updates and a checkpoint holds.
    pub fn trained_part(&self) -> Part {
        self.own_adapter().map_or(Part::Weights, Part::Adapter)
    }

    /// The weights and the adapters.
    pub fn parameters(&self) -> impl Iterator<Item = Part> + use<> {
        let adapters = (0..self.adapters.len() as u8).map(|index| Part::Adapter(AdapterId(index)));
        core::iter::once(Part::Weights).chain(adapters)
    }

    /// Every part that it can have.
    pub fn parts(&self) -> impl Iterator<Item = Part> + use<> {
        let others: &[Part] =
            if self.is_engine() { &[Part::Kv] } else { &[Part::Grads, Part::Optimizer] };
        self.parameters().chain(others.iter().copied())
    }

    /// The size of `part`. Only parameters are ever held whole.
    pub fn size(&self, part: Part) -> Size {
        let per_rank = |bytes| Size { whole: bytes, shard: bytes };
        match part {
            Part::Weights => self.sizes.weights,
            Part::Grads => per_rank(self.sizes.grads),
            Part::Optimizer => per_rank(self.sizes.optimizer),
            Part::Kv => per_rank(self.sizes.kv),
            Part::Adapter(id) => self.adapters.get(id.index()).map_or(Size::default(), |a| a.size),
        }
    }

    /// Whether `part` stays on the host.
    pub fn streams(&self, part: Part) -> bool {
        match self.streaming {
            Streaming::Off => false,
            Streaming::Optimizer => part == Part::Optimizer,
            Streaming::All => true,
        }
    }

    pub(crate) fn has(&self, part: Part) -> bool {
        match part {
            Part::Weights => true,
            Part::Grads | Part::Optimizer => !self.is_engine(),
            Part::Kv => self.is_engine(),
            Part::Adapter(id) => id.index() < self.adapters.len(),
        }
    }
}

impl Spec {
    /// A job on one pool, with no models yet.
    pub fn colocated(pool: Pool) -> Self {
        Self { pools: Vec::from_array([pool]), ..Self::default() }
    }

    /// Adds a model.
    ///
    /// # Errors
    /// Past [`MODELS_MAX`].
    pub fn add(&mut self, model: ModelSpec) -> Result<ModelId, SpecError> {
        let id = ModelId(self.models.len() as u8);
        let full = SpecError::TooMany { what: "models", limit: MODELS_MAX };
        self.models.push(model).map(|()| id).map_err(|_| full)
    }

    /// The model with this id.
    pub fn model(&self, id: ModelId) -> Option<&ModelSpec> {
        self.models.get(id.index())
    }

    /// Every model with its id.
    pub fn each_model(&self) -> impl Iterator<Item = (ModelId, &ModelSpec)> {
        (0..=u8::MAX).map(ModelId).zip(&self.models)
    }

    /// Every pool with its id.
    pub fn each_pool(&self) -> impl Iterator<Item = (PoolId, &Pool)> {
        (0..=u8::MAX).map(PoolId).zip(&self.pools)
    }

    /// Every declared phase with its id.
    pub fn each_phase(&self) -> impl Iterator<Item = (PhaseId, &CustomPhase)> {
        (0..=u8::MAX).map(PhaseId).zip(&self.phases)
    }

    /// Every part of every model.
    pub fn parts(&self) -> impl Iterator<Item = PartId> {
        self.each_model().flat_map(|(id, model)| model.parts().map(move |part| id.part(part)))
    }

    /// The parts that `target` names.
    pub fn parts_of(&self, target: Target) -> PartSet {
        let parts = self.model(target.model).into_iter().flat_map(ModelSpec::parts);
        parts.filter(|&part| target.names(part)).map(|part| target.model.part(part)).collect()
    }

    /// The shortest way to name `id` in a move: a bare model, where it has no adapters.
    pub fn target(&self, id: PartId) -> Target {
        let plain = self.model(id.model).is_some_and(|m| m.adapters.is_empty() && !m.is_engine());
        if plain && id.part == Part::Weights { id.model.into() } else { id.into() }
    }

    pub(crate) fn placed(&self, id: ModelId) -> Option<(&ModelSpec, &Pool)> {
        let model = self.model(id)?;
        Some((model, self.pools.get(model.pool.index())?))
    }

    pub(crate) fn is_in(&self, id: ModelId, pool: PoolId) -> bool {
        self.model(id).is_some_and(|model| model.pool == pool)
    }

    pub(crate) fn has(&self, id: PartId) -> bool {
        self.model(id.model).is_some_and(|model| model.has(id.part))
    }
}
