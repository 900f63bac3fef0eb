//! What the executor allocates: one buffer for each part, and one for each transition.

use shardlock_core::{Bytes, Cost, Costs, CustomPhase, Size, Sizes, Spec};

use crate::memory::{self, Engine, EngineSettings, Settings, Strategy, buffers};
use crate::{Architecture, Dtype, Unit, UnitKind};

/// The bucket of a model whose `sync_bucket` is zero. It bounds every transfer between ranks and
/// every window on state that is streamed, and two are in use at a time.
const BUCKET_DEFAULT: Bytes = Bytes::mib(32);

/// Host memory through which files are read and written: enough to hide the cost of a call.
const STAGING: Bytes = Bytes::mib(8);

/// What a model takes on one rank of the executor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// Its parts. Gradients and moments are fp32, and with an adapter they are the adapter's.
    pub sizes: Sizes,
    /// Its trained adapter, which `sizes.weights` leaves out.
    pub adapter: Size,
    /// `buffers` is what the executor allocates. `working` is what the trainer does: activations,
    /// logits, and its own copy of the root and of one other unit, with their gradients.
    pub costs: Costs,
}

/// The sizes and costs of `architecture` under the executor, which shards as FSDP2 does whatever
/// the `strategy`, and reduces in fp32.
pub fn footprint(architecture: &Architecture, settings: &Settings) -> Footprint {
    let settings = &Settings { strategy: Strategy::Fsdp2, ..*settings };
    let lora = (settings.lora_rank > 0).then(|| architecture.lora(settings.lora_rank));
    let size = |of: &Architecture| of.size(settings.storage, settings.shards);
    let weights = size(architecture);
    let adapter = lora.as_ref().map(size).unwrap_or_default();
    let trained = lora.as_ref().unwrap_or(architecture);
    let mut sizes = Sizes::frozen(weights);
    if settings.trained {
        sizes.grads = trained.size(Dtype::F32, settings.shards).shard;
        sizes.optimizer = sizes.grads * 2;
    }

    let shards = u64::from(settings.parallel_dims().dp_shard);
    let pair = |needed| pair(settings.sync_bucket, needed, shards);
    let mut costs = pass_costs(architecture, lora.as_ref(), settings);
    // A merge holds one tensor's whole `A` and `B`, and as much again for buckets.
    let factors = lora.as_ref().map(largest_lora_pair).unwrap_or_default();
    let merging = settings.storage.bytes(factors).round_up(Bytes(128) * shards) * 2;
    costs.sync = buffers(pair(weights.shard * shards).max(merging));
    costs.sync_adapter = buffers(pair(adapter.shard * shards));
    if shards > 1 || (settings.streamed && lora.is_some()) {
        costs.reshape = costs.sync;
    }
    if settings.streamed {
        costs.clip = buffers(pair(sizes.grads));
        costs.step = buffers(pair(size(trained).shard + sizes.grads + sizes.optimizer));
    } else if settings.streamed_optimizer {
        costs.step = buffers(pair(sizes.optimizer));
    }
    costs.host_staging = staging(weights);
    Footprint { sizes, adapter, costs }
}

/// The costs of `forward`, `generate` and `backward`, for a base and the adapter that it trains.
fn pass_costs(base: &Architecture, lora: Option<&Architecture>, settings: &Settings) -> Costs {
    let trained = lora.unwrap_or(base);
    let shards = u64::from(settings.parallel_dims().dp_shard);
    let largest_shard = |of: &Architecture, dtype| {
        let units = of.units.iter().map(|unit| unit.size(dtype, settings.shards).shard);
        units.max().unwrap_or_default()
    };
    let buckets = |of, dtype| pair(settings.sync_bucket, largest_shard(of, dtype) * shards, shards);
    let windows =
        if settings.streamed { largest_shard(base, settings.storage) * 2 } else { Bytes::ZERO };
    let gathering = if shards > 1 { buckets(base, settings.compute) } else { Bytes::ZERO };

    let working = memory::working(base, settings);
    let held = |of| held_by_trainer(of, settings);
    let units = held(base) + lora.map(held).unwrap_or_default();
    let mut costs = Costs::default();
    costs.forward = Cost { buffers: windows + gathering, working: working.forward + units };
    costs.generate = costs.forward;
    if settings.trained {
        costs.backward = Cost {
            buffers: windows + gathering.max(buckets(trained, Dtype::F32)),
            working: working.backward + units + held(trained),
        };
    }
    costs
}

/// The size of a further adapter of `rank` on the same model.
pub fn adapter(architecture: &Architecture, settings: &Settings, rank: u32) -> Size {
    architecture.lora(rank).size(settings.storage, settings.shards)
}

/// The sizes and costs of an engine whose memory the executor holds. Its adapter lies in the same
/// buffer as its weights, so here `sizes.weights` includes it.
pub fn engine(architecture: &Architecture, settings: &EngineSettings) -> Engine {
    let mut engine = memory::engine(architecture, settings);
    let weights = &mut engine.sizes.weights;
    weights.whole += engine.adapter.whole;
    weights.shard += engine.adapter.shard;
    engine.sizes.adapter = engine.adapter.shard;
    engine.costs.sync = buffers(pair(settings.sync_bucket, weights.whole, 1));
    engine.costs.sync_adapter = buffers(pair(settings.sync_bucket, engine.adapter.whole, 1));
    engine.costs.host_staging = staging(*weights);
    engine
}

/// The two windows through which the streamed parts of a declared phase pass. Zero if it has none.
pub fn phase_buffers(spec: &Spec, phase: &CustomPhase) -> Bytes {
    let parts = (phase.reads | phase.writes).iter();
    let windows = parts.filter_map(|id| {
        let model = spec.model(id.model).filter(|model| model.streams(id.part))?;
        let all_at_once = model.size(id.part).shard.round_up(Bytes(64)) * 2;
        Some(model.costs.sync.buffers.min(all_at_once))
    });
    windows.max().unwrap_or_default()
}

/// The most elements that the `A` and `B` of any one tensor have together.
fn largest_lora_pair(adapter: &Architecture) -> u64 {
    let pairs = adapter.units.iter().flat_map(|unit| unit.tensors.as_chunks().0);
    pairs.map(|[a, b]| a.elements().saturating_add(b.elements())).max().unwrap_or(0)
}

/// Two buckets, or less where `needed` bytes fit in one. Each has room for every shard's chunk.
fn pair(bucket: Bytes, needed: Bytes, shards: u64) -> Bytes {
    let bucket = if bucket == Bytes::ZERO { BUCKET_DEFAULT } else { bucket };
    bucket.min(needed).round_up(Bytes(64) * shards) * 2
}

fn staging(weights: Size) -> Bytes {
    STAGING.min(weights.shard.round_up(Bytes(64)))
}

/// The root stays gathered through a pass, and the other units come and go one or two at a time.
fn held_by_trainer(architecture: &Architecture, settings: &Settings) -> Bytes {
    let largest = |root: bool| {
        let units = architecture.units.iter().filter(|unit| (unit.kind == UnitKind::Root) == root);
        settings.compute.bytes(units.map(Unit::parameters).max().unwrap_or(0))
    };
    let units_held = if settings.overlaps { 2 } else { 1 };
    largest(true) + largest(false) * units_held
}
