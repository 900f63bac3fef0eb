//! The spec of an inference engine.

use shardlock_core::{Allocator, Bytes, ModelId, ModelSpec, Role, SpecError};

use super::sized::{CostKind, End, SizedModel};
use crate::memory::{self, EngineKind, EngineSettings, Floor, Term};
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
        let graphs = end.of(settings.graphs(architecture));
        let process = end.of(process_floor(settings));
        let settings = &settings.with(|it| it.charged += settings.own_charge(process, graphs));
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
        let weights = spec.sizes.weights.shard;
        // An engine that starts with less than a sequence then cuts its responses short.
        let wanted = if end == End::High { settings.max_length } else { None };
        if let Some(tokens) = settings.least_pool_tokens().max(wanted) {
            spec.sizes.kv = spec.sizes.kv.max(engine.kv_per_token * tokens);
            spec.share = Some(settings.share(weights, engine.costs.generate.working));
        }
        if settings.never_sleeps && end == End::High && allocator != Allocator::Exact {
            // A leaner sampler leaves a larger pool, and this one stays beside the trainer.
            let working = &mut spec.costs.generate.working;
            let more = (engine.largest_share - weights - spec.sizes.kv).min(*working);
            *working -= more;
            spec.sizes.kv += more;
            spec.share = spec.share.map(|share| share + more);
        }
        let pool_tokens = spec.sizes.kv.0 / engine.kv_per_token.0.max(1);
        let outside = settings.outside(architecture, pool_tokens);
        spec.sizes.weights.shard += end.of(outside.weights);
        spec.sizes.kv += end.of(outside.kv);
        spec.share = spec.share.map(|share| share + end.of(outside.weights + outside.kv));
        spec.floor += process + graphs + end.of(outside.floor);
        // An engine in the trainer's process shares its cache with the trainer.
        if settings.never_sleeps && settings.own_process && allocator != Allocator::Exact {
            spec.floor += std::mem::take(&mut spec.costs.generate.working);
            spec.costs.forward.working = Bytes::ZERO;
        }

        spec.strict_moves = settings.kind == EngineKind::Sglang;

        let taken = spec.sizes.weights.shard + spec.sizes.kv + spec.floor;
        let mut model = Self::new(spec);
        if allocator != Allocator::Exact {
            // It looks before it has loaded any kernels.
            let process = if end == End::Low { process.min(Floor::FRESH_CONTEXT) } else { process };
            let wanted = process + settings.needs_free_at_start(process);
            model.add(
                CostKind::GatherOrStart,
                Term::StartUpCheck,
                wanted - taken - settings.arrives_later,
            );
        }
        model.name(CostKind::Sync, [(Term::SyncBucket, Bytes::MAX)]);
        model.name(CostKind::SyncAdapter, [(Term::SyncBucket, Bytes::MAX)]);
        for division in settings.divisions(architecture) {
            model.require(division)?;
        }
        Ok(model)
    }
}

/// What the engine adds to the trainer's context and communicators.
fn process_floor(settings: &EngineSettings) -> Floor {
    let ranks = settings.tensor_parallel;
    if settings.own_process && settings.kind == EngineKind::Sglang {
        // Eight ranks took 1.8 to 2.0 GiB each for NCCL (SGLang pull request 11716).
        Floor::process(ranks)
    } else if settings.own_process {
        // The high end of one set of communicators was measured in an engine that filled a node.
        Floor::process(ranks.min(2))
    } else if ranks > 1 && settings.version.is_some() {
        Floor::COMMUNICATORS.at_high_end()
    } else {
        Floor::default()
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
