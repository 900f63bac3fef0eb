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
use super::Floor;
use super::peak::buffers;
use crate::Architecture;
use crate::architecture::Stage;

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
    /// What the weights and the KV pool may take, if one forward holds `activations`.
    pub(crate) fn share(&self, activations: Bytes) -> Bytes {
        self.kind.library().share(self, activations)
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
        rank => sliced(&architecture.lora(rank), settings),
    };
    let working = library.activations(architecture, settings);
    let kv = library.share(settings, working) - weights.shard - adapter.shard;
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
        largest_share: library.share(settings, library.least_activations(architecture, settings)),
    }
}

fn sliced(architecture: &Architecture, settings: &EngineSettings) -> Size {
    let ranks = settings.parallel_dims().tp;
    let slices = architecture.tensors().map(|tensor| tensor.slice(ranks, 0));
    Size {
        whole: settings.dtype.bytes(architecture.parameters()),
        shard: slices.map(|slice| settings.dtype.bytes(slice.elements())).sum(),
    }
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
