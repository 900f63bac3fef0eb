//! The sizes and costs of a trained or frozen model under PyTorch.
//!
//! To add a strategy, implement [`TrainerStrategy`] in a file here, and list it in
//! [`Strategy::implementation`].

mod ddp;
mod fsdp;
mod pass;
mod pinned;
mod strategy;
mod tracker;
mod units;
mod zero;

use std::cmp::max_by_key;

use shardlock_core::{Bytes, Cost, Costs, Size, Sizes};

use self::pass::simulate_pass;
pub(crate) use self::pinned::pinned_bytes;
use self::strategy::{Pass, TrainerStrategy, TrainingState};
use self::units::{Elements, UnitGroup, WrappedModel};
pub use self::zero::ZeroConfig;
use super::peak::buffers;
use super::{Logprob, Moment, Peak, Settings, Strategy, Term};
use crate::{Architecture, Dtype};

/// What a model takes on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// Its parts. With an adapter, gradients and optimizer state are the adapter's.
    pub sizes: Sizes,
    /// Its adapter, which `sizes.weights` leaves out.
    pub adapter: Size,
    /// The whole gradients that FSDP holds while their reduction is deferred.
    pub unreduced_grads: Bytes,
    /// What each transition holds above the parts.
    pub costs: Costs,
    /// The peak of a pass without gradients, with only the weights on the GPU.
    pub forward: Peak,
    /// The peak of forward and backward with the optimizer's state on the GPU; zero if frozen.
    pub backward: Peak,
    /// The peak of the update; zero if frozen.
    pub step: Peak,
    /// Whether the architecture, the strategy or the kind of log-prob is only estimated.
    pub approximate: bool,
    /// What PyTorch's allocator is likely to cache above the `forward` peak, while the GPU has room.
    /// Streams and sizes keep blocks apart, so each term is taken to keep the most that it ever had.
    pub forward_cache: Bytes,
    /// The same above the `backward` peak.
    pub backward_cache: Bytes,
}

/// The most that activations and logits take, without any copy of weights or of their gradients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Working {
    /// In a pass without gradients.
    pub forward: Bytes,
    /// In forward and backward; zero if frozen.
    pub backward: Bytes,
}

impl Footprint {
    /// The peak of a training step in steady state.
    pub fn train(&self) -> Peak {
        max_by_key(self.step, self.backward, Peak::total)
    }
}

impl Strategy {
    fn implementation(self) -> &'static dyn TrainerStrategy {
        match self {
            Self::Fsdp2 => &fsdp::Fsdp::V2,
            Self::Fsdp1 => &fsdp::Fsdp::V1,
            Self::Ddp | Self::Megatron => &ddp::Ddp,
            Self::Zero1 => &zero::Zero { stage: 1 },
            Self::Zero2 => &zero::Zero { stage: 2 },
            Self::Zero3 => &zero::Zero { stage: 3 },
        }
    }

    /// Whether the weights are sharded, and gathered for each pass.
    pub fn shards_weights(self) -> bool {
        self.implementation().shards_weights()
    }
}

/// What the strategy makes of the settings.
impl Settings {
    /// The ranks among which the weights are divided, which is 1 under DDP and ZeRO 1 and 2.
    pub fn weight_shards(&self) -> u32 {
        if self.strategy.shards_weights() { self.parallel_dims().dp_shard } else { 1 }
    }

    /// Whether any of these settings has not been measured against the real thing.
    pub fn is_approximate(&self) -> bool {
        !self.strategy.implementation().is_measured()
            || matches!(self.logprob, Logprob::Chunked | Logprob::Tiled)
            || self.sequence_parallel > 1
            || self.streamed
            || self.streamed_optimizer
            || self.quantization.is_some()
            || self.fused_layers
            || self.fused_norms
            || self.liger_loss.is_some()
    }

    /// Whether reducing gradients replaces those of earlier micro-batches.
    pub(crate) fn overwrites_grads(&self) -> bool {
        self.strategy.implementation().overwrites_grads(self)
    }
}

/// The sizes and costs of `architecture` as PyTorch allocates it under `settings`.
///
/// These are live tensor bytes. They leave out the process's [`Floor`](super::Floor) and what the
/// allocator caches.
pub fn footprint(architecture: &Architecture, settings: &Settings) -> Footprint {
    let strategy = settings.strategy.implementation();
    let model = WrappedModel::new(architecture, settings, strategy.wrapping(settings));
    let mut weights = stored(model.sum(|group| group.base), settings.storage, settings);
    let packed = model.packed();
    weights.whole += packed.total();
    weights.shard +=
        Bytes(packed.codes.0.div_ceil(settings.weight_shards().into())) + packed.scales;
    let adapter = stored(model.sum(|group| group.adapter), settings.trained_storage(), settings);
    let resident = if settings.streamed { Bytes::ZERO } else { weights.shard + adapter.shard };
    let resting = Peak::default().with(Moment::Rest, &[(Term::Weights, resident)]);
    let heights = simulate_pass(&model, strategy, Pass::Inference, resting);
    let forward = heights.peak;
    let mut footprint = Footprint {
        sizes: Sizes::frozen(weights),
        adapter,
        unreduced_grads: Bytes::ZERO,
        costs: move_costs(&model),
        forward,
        backward: Peak::default(),
        step: Peak::default(),
        approximate: architecture.approximate || settings.is_approximate(),
        forward_cache: heights.each_term.total() - forward.total(),
        backward_cache: Bytes::ZERO,
    };
    footprint.costs.forward = above(&forward, resident);
    if settings.trained {
        add_training(&mut footprint, &model, strategy, resting);
    }
    footprint
}

/// The activations and logits of `architecture` under `settings`, whoever holds its weights.
pub fn working(architecture: &Architecture, settings: &Settings) -> Working {
    let strategy = settings.strategy.implementation();
    let model = WrappedModel::new(architecture, settings, strategy.wrapping(settings));
    let most = |pass| simulate_pass(&model, strategy, pass, Peak::default()).working;
    let backward = if settings.trained { most(Pass::Training) } else { Bytes::ZERO };
    Working { forward: most(Pass::Inference), backward }
}

/// The host memory of a node whose `ranks` each copy all of the weights there.
pub fn whole_copies(architecture: &Architecture, dtype: Dtype, ranks: u32) -> Bytes {
    dtype.bytes(architecture.parameters()) * u64::from(ranks)
}

/// Adds the gradients, the optimizer state, and the backward pass and update that hold them.
fn add_training(
    footprint: &mut Footprint,
    model: &WrappedModel<'_>,
    strategy: &dyn TrainerStrategy,
    mut resting: Peak,
) {
    let settings = model.settings;
    let on_gpu = |bytes| if settings.streamed { Bytes::ZERO } else { bytes };
    let TrainingState { grads, optimizer } = strategy.training_state(model);
    footprint.sizes = Sizes::trained(footprint.sizes.weights, grads, optimizer);
    if let Some(dtype) = strategy.deferred_dtype(settings) {
        footprint.unreduced_grads = dtype.bytes(model.trained().local());
    }
    if !settings.streamed_optimizer {
        resting[Term::Optimizer] = on_gpu(optimizer);
    }

    let grads = on_gpu(grads);
    let mut each_term = Peak::default();
    for (pass, held) in strategy.training_passes(model, resting, grads) {
        let heights = simulate_pass(model, strategy, pass, held);
        footprint.backward = max_by_key(footprint.backward, heights.peak, Peak::total);
        each_term.raise(&heights.each_term);
    }
    footprint.backward_cache = each_term.total() - footprint.backward.total();
    footprint.costs.backward = above(&footprint.backward, resting.total() + grads);

    let scratch = on_gpu(strategy.update_scratch(model));
    let updating = [(Term::Gradients, grads), (Term::OptimizerScratch, scratch)];
    footprint.step = resting.with(Moment::Update, &updating);
    footprint.costs.step = buffers(scratch);
}

/// The size of parameters between passes.
fn stored(elements: Elements, dtype: Dtype, settings: &Settings) -> Size {
    let held = if settings.strategy.shards_weights() { elements.shard } else { elements.whole };
    Size { whole: dtype.bytes(elements.whole), shard: dtype.bytes(held) }
}

/// What `peak` holds beyond the `parts` that a machine charges anyway. Gradients that do not exist
/// yet at that moment make room for buffers first.
fn above(peak: &Peak, parts: Bytes) -> Cost {
    let total = peak.total() - parts;
    let working = peak.working().min(total);
    Cost { buffers: total - working, working }
}

/// The costs of the transitions that compute nothing.
fn move_costs(model: &WrappedModel<'_>) -> Costs {
    let Settings { storage, streamed, sync_bucket, .. } = *model.settings;
    let largest_tensor = storage.bytes(model.sum(UnitGroup::all).largest);
    let mut costs = Costs::default();
    costs.sync = buffers(sync_bucket);
    costs.host_staging = largest_tensor;
    // Weights that are not whole on the GPU have to be put together there.
    if model.settings.weight_shards() > 1 || streamed {
        let units = model.groups().map(|it| storage.bytes(it.all().whole) + it.packed.codes);
        costs.reshape = buffers(units.max().unwrap_or_default());
        costs.sync.buffers += largest_tensor;
        costs.sync_adapter = buffers(storage.bytes(model.sum(|group| group.adapter).whole));
    }
    // Merging an adapter holds a dequantised matrix, the adapter's product, and their sum.
    costs.sync.buffers += storage.bytes(model.packed().largest) * 3;
    costs
}
