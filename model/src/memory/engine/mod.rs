//! An inference engine's weights and KV pool.
//!
//! To add an engine, implement [`EngineLibrary`] in a file here, and list it in
//! [`EngineKind::library`].

mod draft;
mod forward;
mod library;
mod settings;
mod sglang;
mod vllm;

use shardlock_core::{Bytes, Cost, Costs, Division, Size, Sizes};

use self::draft::Draft;
use self::library::{EngineLibrary, Outside};
pub use self::settings::{EngineKind, EngineSettings};
pub use self::sglang::SglangSettings;
use super::peak::buffers;
use super::{Floor, held_bytes};
use crate::architecture::Stage;
use crate::{Architecture, Tensor, Unit};

/// What one layer takes in one graph. Four start-ups of vLLM 0.8.5 and 0.11 give 235 to 268 KiB
/// (`docs/accuracy.md`). The high end is half as much again, for layers with more kernels.
const GRAPH_LAYER: Floor = Floor { low: Bytes(235 << 10), high: Bytes(402 << 10) };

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
            Self::Sglang => &sglang::Sglang,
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

    /// What it charges to its fraction, of its `process` and its `graphs`.
    pub(crate) fn own_charge(&self, process: Bytes, graphs: Bytes) -> Bytes {
        self.kind.library().own_charge(self, process, graphs)
    }

    /// The free memory without which it refuses to start, beside its own `process`.
    pub(crate) fn needs_free_at_start(&self, process: Bytes) -> Bytes {
        self.kind.library().needs_free_at_start(self, process)
    }

    /// The tokens that its KV pool must hold for it to start.
    pub(crate) fn least_pool_tokens(&self) -> Option<u64> {
        self.kind.library().least_pool_tokens(self)
    }

    /// What it allocates outside its fraction, if its KV pool holds `pool_tokens`.
    pub(crate) fn outside(&self, architecture: &Architecture, pool_tokens: u64) -> Outside {
        self.kind.library().outside(architecture, self, pool_tokens)
    }

    /// What must divide among its ranks.
    pub(crate) fn divisions(&self, architecture: &Architecture) -> Vec<Division> {
        let library = self.kind.library();
        let mut divisions = library.divisions(architecture, self);
        divisions.extend(architecture.head_divisions(library.attention_ranks(self)));
        divisions
    }

    /// The least and the most that SGLang takes as its fraction when it is given none. They differ
    /// only for a model with a vision or audio encoder.
    pub fn sglang_fractions(&self, architecture: &Architecture) -> [f64; 2] {
        sglang::defaults::fractions(architecture, self)
    }
}

/// The sizes and costs of an engine that serves `architecture`.
pub fn engine(architecture: &Architecture, settings: &EngineSettings) -> Engine {
    let library = settings.kind.library();
    let draft = if library.charges_draft(settings) {
        Draft::of(architecture, settings)
    } else {
        Draft::default()
    };
    let mut weights = sliced(architecture, settings);
    weights.shard += draft.weights;
    let adapter = match settings.lora_rank {
        0 => Size::default(),
        rank => sliced(&architecture.lora(rank), &settings.with(|it| it.quantization = None)),
    };
    let working = library.activations(architecture, settings);
    let held = weights.shard + adapter.shard;
    let kv_per_token = kv_per_token(architecture, settings) + draft.kv_per_token;
    let most_kv = settings.sglang.pool_tokens.map_or(Bytes::MAX, |tokens| kv_per_token * tokens);
    let kv = (settings.share(held, working) - held).min(most_kv);
    let leanest = settings.share(held, library.least_activations(architecture, settings));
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
        kv_per_token,
        largest_share: leanest.min(held + most_kv),
    }
}

fn sliced(architecture: &Architecture, settings: &EngineSettings) -> Size {
    let EngineSettings { quantization, dtype, .. } = *settings;
    let mut size = Size::default();
    for unit in &architecture.units {
        for tensor in &unit.tensors {
            size.whole +=
                held_bytes(architecture, quantization, dtype, unit, tensor, tensor.elements());
            size.shard += held_on_first_rank(architecture, settings, unit, tensor);
        }
    }
    size
}

fn held_on_first_rank(
    architecture: &Architecture,
    settings: &EngineSettings,
    unit: &Unit,
    tensor: &Tensor,
) -> Bytes {
    let elements = settings.kind.library().elements(architecture, settings, unit, tensor);
    held_bytes(architecture, settings.quantization, settings.dtype, unit, tensor, elements)
}

/// What one token takes in the KV cache of one rank.
pub(crate) fn kv_per_token(architecture: &Architecture, settings: &EngineSettings) -> Bytes {
    let ranks = settings.kind.library().attention_ranks(settings);
    let heads = architecture.dimensions.kv_heads.div_ceil(ranks.into());
    let per_head = architecture.layer_stages().map(|stage| match stage {
        Stage::Attention { cached, .. } if settings.fp8_kv => Bytes(cached),
        Stage::Attention { cached, .. } => settings.dtype.bytes(cached),
        _ => Bytes::ZERO,
    });
    per_head.sum::<Bytes>() * heads
}
