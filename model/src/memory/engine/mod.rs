//! An inference engine's weights and KV pool.
//!
//! To add an engine, implement [`EngineLibrary`] in a file here, and list it in
//! [`EngineKind::library`].

mod library;
mod settings;
mod vllm;

use shardlock_core::{Bytes, Cost, Costs, Size, Sizes};

use self::library::EngineLibrary;
pub use self::settings::{EngineKind, EngineSettings};
use super::peak::buffers;
use super::{Floor, held_bytes};
use crate::architecture::Stage;
use crate::{Architecture, Tensor};

/// What an engine takes on one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Engine {
    /// Its weights and KV pool. The pool is zero when the budget leaves nothing for it.
    pub sizes: Sizes,
    /// Its adapter, which `sizes.weights` leaves out.
    pub adapter: Size,
    /// What `generate` and `sync` hold above those.
    pub costs: Costs,
    /// Its fraction of the GPU.
    pub budget: Bytes,
    /// What one token takes in the pool.
    pub kv_per_token: Bytes,
    /// The most that its weights and KV pool can take together, with the leanest kernels.
    pub largest_share: Bytes,
}

impl EngineKind {
    fn library(self) -> &'static dyn EngineLibrary {
        match self {
            Self::Vllm => &vllm::Vllm,
        }
    }
}

impl EngineSettings {
    /// What the `weights` and the KV pool may take, if one forward holds `activations`.
    pub(crate) fn share(&self, weights: Bytes, activations: Bytes) -> Bytes {
        let library = self.kind.library();
        if !self.fraction_of_free {
            return library.share(self, activations);
        }
        let free = self.card - self.charged - weights - activations;
        weights.min(self.card) + library.budget(&self.with(|it| it.card = free))
    }

    /// What its CUDA graphs take.
    pub(crate) fn graphs(&self, architecture: &Architecture) -> Floor {
        let library = self.kind.library();
        if self.cuda_graphs { library.graphs(architecture, self) } else { Floor::default() }
    }

    /// Whether those come out of its fraction.
    pub(crate) fn charges_graphs(&self) -> bool {
        self.kind.library().charges_graphs(self)
    }

    /// The free memory without which it refuses to start.
    pub(crate) fn needs_free_at_start(&self) -> Bytes {
        self.kind.library().needs_free_at_start(self)
    }
}

/// The sizes and costs of an engine that serves `architecture`.
pub fn engine(architecture: &Architecture, settings: &EngineSettings) -> Engine {
    let library = settings.kind.library();
    let weights = sliced(architecture, settings);
    let adapter = match settings.lora_rank {
        0 => Size::default(),
        rank => sliced(&architecture.lora(rank), &settings.with(|it| it.quantization = None)),
    };
    let working = library.activations(architecture, settings);
    let held = weights.shard + adapter.shard;
    let kv = settings.share(held, working) - held;
    let largest = architecture.tensors().map(|tensor| tensor.elements()).max().unwrap_or(0);
    let mut costs = Costs::default();
    costs.generate = Cost { buffers: Bytes::ZERO, working };
    costs.sync = buffers(settings.sync_bucket.max(settings.dtype.bytes(largest)));
    costs.sync_adapter = buffers(adapter.whole);
    Engine {
        sizes: Sizes::engine(weights, kv),
        adapter,
        costs,
        budget: library.budget(settings),
        kv_per_token: kv_per_token(architecture, settings),
        largest_share: settings.share(held, library.least_activations(architecture, settings)),
    }
}

fn sliced(architecture: &Architecture, settings: &EngineSettings) -> Size {
    let mut size = Size::default();
    for unit in &architecture.units {
        for tensor in &unit.tensors {
            let bytes = |count| {
                held_bytes(architecture, settings.quantization, settings.dtype, unit, tensor, count)
            };
            size.whole += bytes(tensor.elements());
            size.shard += bytes(elements_on_first_rank(tensor, settings));
        }
    }
    size
}

fn elements_on_first_rank(tensor: &Tensor, settings: &EngineSettings) -> u64 {
    let ranks = settings.parallel_dims().tp;
    if settings.expert_parallel && tensor.shape.len() == 3 && tensor.name.contains(".experts.") {
        return tensor.shard_elements(ranks);
    }
    tensor.slice(ranks, 0).elements()
}

/// What one token takes in the KV cache of one rank.
pub(crate) fn kv_per_token(architecture: &Architecture, settings: &EngineSettings) -> Bytes {
    let heads = architecture.dimensions.kv_heads.div_ceil(settings.parallel_dims().tp.into());
    let per_head = architecture.layer_stages().map(|stage| match stage {
        Stage::Attention { cached, .. } => settings.dtype.bytes(cached),
        _ => Bytes::ZERO,
    });
    per_head.sum::<Bytes>() * heads
}
