//! One model or engine: its role, its parts and its adapters.

use heapless::Vec;
use serde::{Deserialize, Serialize};

use crate::limits::{ADAPTERS_MAX, DIVISIONS_MAX};
use crate::{
    AdapterId, Allocator, Bytes, Costs, Division, ModelId, Part, Pool, PoolId, Size, Sizes,
};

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
    /// `build-optimizer` allocates its master weights and a buffer for its gradients, as under
    /// Megatron. `step` empties that buffer and keeps it. An empty one is freed by `discard` or
    /// `offload`, and allocated by `onload` or `backward`.
    #[serde(skip)]
    pub preallocates: bool,
    /// It is an engine that dies of a sleep or wake of a part that is already so, as SGLang does.
    #[serde(skip)]
    pub strict_moves: bool,
    /// How many pinned buffers for its parameters stay on the host, current or not. The first holds
    /// its host copy: `onload` keeps that, and `pause` and `sync via=host` rely on it.
    #[serde(skip)]
    pub backups: u8,
    /// For a frozen model, the one whose process it runs in, and whose buffer on the GPU its
    /// weights take turns in.
    #[serde(skip)]
    pub swaps_into: Option<ModelId>,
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
            preallocates: false,
            strict_moves: false,
            backups: 0,
            swaps_into: None,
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

    /// Whether it is the model that `pause` and `unpause` name for its process.
    pub(crate) fn has_trainer_process(&self) -> bool {
        !self.is_engine() && self.swaps_into.is_none()
    }

    /// Whether `part` has a pinned buffer on the host.
    pub(crate) fn backs_up(&self, part: Part) -> bool {
        self.backups > 0 && part.is_parameters()
    }

    /// Whether the host copy of `part` outlives a move to the GPU that does not say.
    pub(crate) fn keeps_host_copy(&self, part: Part, pool: &Pool) -> bool {
        pool.allocator == Allocator::Exact || self.backs_up(part)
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
