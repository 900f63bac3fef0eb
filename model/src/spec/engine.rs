//! The spec of an inference engine.

use shardlock_core::{Allocator, Bytes, ModelId, ModelSpec, Role, SpecError};

use super::sized::{CostKind, End, SizedModel};
use crate::memory::{self, EngineSettings, Floor, Term};
use crate::{Architecture, layout};

/// What an engine is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EnginePurpose {
    /// It generates for this actor, with the actor's weights.
    Rollout(ModelId),
    /// It scores or teaches, with weights of its own.
    Server(Role),
}

impl SizedModel {
    /// An inference engine. Its adapter counts as part of its weights.
    pub fn engine(
        purpose: EnginePurpose,
        architecture: &Architecture,
        settings: &EngineSettings,
        allocator: Allocator,
        end: End,
    ) -> Result<Self, SpecError> {
        let mut engine;
        if allocator == Allocator::Exact {
            engine = layout::engine(architecture, settings);
        } else {
            engine = memory::engine(architecture, settings);
            engine.sizes.weights.shard += engine.adapter.shard;
            if end == End::Low {
                // Its activations are sized for a fuller forward than may ever come.
                engine.costs.generate.working = Bytes::ZERO;
            }
        }
        engine.sizes.adapter = engine.adapter.shard;
        let ranks = settings.tensor_parallel;
        let mut spec = match purpose {
            EnginePurpose::Rollout(actor) => ModelSpec::engine(actor, ranks, engine.sizes),
            EnginePurpose::Server(role) => {
                engine.costs.forward = engine.costs.generate;
                ModelSpec::server(role, ranks, engine.sizes)
            }
        };
        spec.costs = engine.costs;
        if let Some(tokens) = settings.max_length {
            spec.sizes.kv = spec.sizes.kv.max(engine.kv_per_token * tokens);
            spec.share = Some(settings.share(engine.costs.generate.working));
        }
        if settings.own_process {
            spec.floor += end.of(Floor::process(ranks));
        }
        if settings.cuda_graphs {
            spec.floor += end.of(Floor::GRAPHS);
        }

        let mut model = Self::new(spec);
        model.name(CostKind::Sync, [(Term::SyncBucket, Bytes::MAX)]);
        model.name(CostKind::SyncAdapter, [(Term::SyncBucket, Bytes::MAX)]);
        for division in architecture.head_divisions(settings.parallel_dims().head_ranks()) {
            model.require(division)?;
        }
        Ok(model)
    }
}

/// The [`charged`](EngineSettings::charged) of an engine that counts against its fraction all that
/// its GPU holds when it starts: the process's `floor`, and the parameters of the models `beside` it.
pub fn charged_bytes<'a>(floor: Bytes, beside: impl IntoIterator<Item = &'a ModelSpec>) -> Bytes {
    let parameters = |model: &ModelSpec| -> Bytes {
        model.parameters().map(|part| model.size(part).shard).sum()
    };
    floor + beside.into_iter().map(parameters).sum::<Bytes>()
}
