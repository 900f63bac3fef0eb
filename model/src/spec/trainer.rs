//! The spec of a trained or frozen model.

use shardlock_core::limits::ADAPTERS_MAX;
use shardlock_core::{
    Adapter, Allocator, Bytes, Divided, Division, ModelSpec, Role, SpecError, Streaming,
};

use super::sized::{CostKind, SizedModel};
use crate::memory::{self, Peak, Settings, Term};
use crate::{Architecture, layout};

impl SizedModel {
    /// A model in the trainer, with an adapter for each role and LoRA rank of `adapters`. If
    /// `settings` has a `lora_rank`, the adapter that it trains must be among them.
    pub fn trainer(
        role: Role,
        architecture: &Architecture,
        settings: &Settings,
        allocator: Allocator,
        adapters: &[(Role, u32)],
    ) -> Result<Self, SpecError> {
        let settings = &settings.with(|it| it.trained = role.is_trained());
        // A forward may run under any of the adapters.
        let largest_rank = adapters.iter().map(|&(_, rank)| rank).max().unwrap_or(0);
        let under_largest = (largest_rank > settings.lora_rank)
            .then(|| settings.with(|it| it.lora_rank = largest_rank));
        let mut model = match allocator {
            Allocator::Exact => under_executor(role, architecture, settings, under_largest),
            _ => under_pytorch(role, architecture, settings, under_largest),
        };

        let sharded = settings.with(|it| {
            it.shards = model.spec.shards;
            it.storage = it.adapter_storage.unwrap_or(it.storage);
        });
        for &(role, rank) in adapters {
            let adapter = Adapter::new(role, layout::adapter(architecture, &sharded, rank));
            let full = SpecError::TooMany { what: "adapters", limit: ADAPTERS_MAX };
            model.spec.adapters.push(adapter).map_err(|_| full)?;
        }
        for division in architecture.head_divisions(settings.parallel_dims().head_ranks()) {
            model.require(division)?;
        }
        if settings.expert_ranks > 1 {
            let experts = architecture.dimensions.experts.try_into().unwrap_or(u32::MAX);
            let among = settings.expert_ranks;
            model.require(Division { what: Divided::Experts, count: experts, among })?;
        }
        model.spec.tied = !architecture.ties.is_empty();
        model.spec.streaming = if settings.streamed {
            Streaming::All
        } else if settings.streamed_optimizer {
            Streaming::Optimizer
        } else {
            Streaming::Off
        };
        Ok(model)
    }
}

fn under_executor(
    role: Role,
    architecture: &Architecture,
    settings: &Settings,
    under_largest_adapter: Option<Settings>,
) -> SizedModel {
    let footprint = layout::footprint(architecture, settings);
    let mut spec = ModelSpec::new(role, settings.shards, footprint.sizes);
    spec.costs = footprint.costs;
    if let Some(settings) = under_largest_adapter {
        spec.costs.forward = layout::footprint(architecture, &settings).costs.forward;
    }
    SizedModel::new(spec)
}

fn under_pytorch(
    role: Role,
    architecture: &Architecture,
    settings: &Settings,
    under_largest_adapter: Option<Settings>,
) -> SizedModel {
    let mut footprint = memory::footprint(architecture, settings);
    if let Some(settings) = under_largest_adapter {
        let adapted = memory::footprint(architecture, &settings);
        footprint.forward = adapted.forward;
        footprint.costs.forward = adapted.costs.forward;
    }
    let mut spec = ModelSpec::new(role, settings.weight_shards(), footprint.sizes);
    spec.costs = footprint.costs;
    spec.unreduced_grads = footprint.unreduced_grads;
    spec.overwrites_grads = settings.overwrites_grads();

    let mut model = SizedModel::new(spec);
    let all = |term| (term, Bytes::MAX);
    model.name(CostKind::Forward, pass_buffers(&footprint.forward));
    model.name(CostKind::Backward, pass_buffers(&footprint.backward));
    model.name(CostKind::Reshape, [all(Term::GatheredUnits)]);
    model.name(CostKind::Step, [all(Term::OptimizerScratch)]);
    model.name(CostKind::Sync, [(Term::SyncBucket, settings.sync_bucket), all(Term::SyncWeights)]);
    model.name(CostKind::SyncAdapter, [all(Term::SyncWeights)]);
    model
}

/// The buffers at `peak`. The machine charges all gradients from the start of a backward pass, and
/// those that do not exist yet stand in for the last of these.
fn pass_buffers(peak: &Peak) -> [(Term, Bytes); 4] {
    [Term::GatheredUnits, Term::GatherBuffers, Term::ReduceBuffers, Term::UnitGradients]
        .map(|term| (term, peak[term]))
}
