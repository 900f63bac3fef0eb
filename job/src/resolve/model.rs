//! One model of a job, with its sizes at both ends.

use std::sync::Arc;

use shardlock_model::Architecture;
use shardlock_model::memory::megatron::Config;
use shardlock_model::memory::{EngineSettings, Settings};
use shardlock_model::spec::SizedModel;

use crate::range::Range;
use crate::source::Source;

/// A model or an engine of a [`Job`](crate::Job).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// The name of its table.
    pub name: String,
    /// Where its files are.
    pub source: Source,
    /// What it is made of. A critic or a reward model in the trainer has its value head here.
    pub architecture: Arc<Architecture>,
    /// How it is run.
    pub kind: ModelKind,
    /// Its layout at each end, if Megatron runs it.
    pub megatron: Option<Range<Config>>,
    /// On the first ranks of its pool.
    pub(crate) sized: Range<SizedModel>,
    /// On each equal part of those ranks, if they differ.
    pub(crate) stages: Vec<Range<SizedModel>>,
}

/// How a [`Model`] is run.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "its fields are public, and a job has few models")]
pub enum ModelKind {
    /// In the trainer.
    Trainer {
        /// Its settings at each end.
        settings: Range<Settings>,
        /// The rank of each of its adapters, in the order of their ids.
        adapter_ranks: Vec<u32>,
        /// The norm that its gradients are clipped to.
        clip: Option<f64>,
    },
    /// As an inference engine.
    Engine(EngineSettings),
}
