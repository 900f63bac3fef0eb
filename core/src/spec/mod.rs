//! What a job is made of: pools of GPUs and the models on them. No transition changes any of it.

pub(crate) mod bytes;
pub(crate) mod division;
pub(crate) mod ids;
pub(crate) mod model;
pub(crate) mod names;
pub(crate) mod pool;
pub(crate) mod sizes;

use heapless::Vec;
use serde::{Deserialize, Serialize};

use crate::limits::{CUSTOM_PHASES_MAX, MODELS_MAX, POOLS_MAX};
use crate::{Bytes, Cost, ModelId, ModelSpec, Part, PartId, PartSet, PhaseId, Pool, PoolId};
use crate::{SpecError, Target};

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

    /// Whether a part may leave the GPU in part. That takes an [`offload_chunk`](Pool::offload_chunk).
    /// An engine's parts never do, nor what is streamed or lies in a framework's own buffers.
    pub fn moves_in_chunks(&self, id: PartId) -> bool {
        self.placed(id.model).is_some_and(|(model, pool)| {
            let is_managed = model.backups > 0 || model.preallocates || model.streams(id.part);
            pool.offload_chunk > Bytes::ZERO
                && !model.is_engine()
                && !is_managed
                && self.swapped_with(id.model).next().is_none()
        })
    }

    pub(crate) fn placed(&self, id: ModelId) -> Option<(&ModelSpec, &Pool)> {
        let model = self.model(id)?;
        Some((model, self.pools.get(model.pool.index())?))
    }

    /// The model whose process `id` runs in: the one that it swaps into, or else itself.
    pub(crate) fn process(&self, id: ModelId) -> ModelId {
        self.model(id).and_then(|model| model.swaps_into).unwrap_or(id)
    }

    /// The other models whose weights take turns with those of `id` in one buffer.
    pub(crate) fn swapped_with(&self, id: ModelId) -> impl Iterator<Item = (ModelId, &ModelSpec)> {
        let process = self.process(id);
        self.each_model().filter(move |&(other, model)| {
            other != id && model.swaps_into.unwrap_or(other) == process
        })
    }

    pub(crate) fn is_in(&self, id: ModelId, pool: PoolId) -> bool {
        self.model(id).is_some_and(|model| model.pool == pool)
    }

    pub(crate) fn has(&self, id: PartId) -> bool {
        self.model(id.model).is_some_and(|model| model.has(id.part))
    }
}
