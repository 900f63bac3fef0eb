//! What SGLang allocates after it has sized its KV pool, and so outside its fraction.

use shardlock_core::Bytes;

use super::super::draft::Draft;
use super::super::library::Outside;
use super::super::{GRAPH_LAYER, held_on_first_rank};
use super::defaults;
use crate::memory::{EngineSettings, Floor};
use crate::{Architecture, Dtype, UnitKind};

/// The first version that may take a draft out of its fraction.
const MAY_CHARGE_DRAFT: [u32; 3] = [0, 5, 13];
/// It has no more rows in its table of requests than it would choose, whatever it is told.
const LIMITS_REQUESTS: [u32; 3] = [0, 5, 12];

/// `SGLANG_FLASHINFER_WORKSPACE_SIZE`. FlashAttention 3, its choice on Hopper, needs none.
const WORKSPACE: Floor = Floor { low: Bytes::ZERO, high: Bytes::mib(384) };
/// Room for the buffers of DeepEP's normal mode, whose sizes its compiled library decides.
const DEEPEP_CHANNELS: Floor = Floor { low: Bytes::ZERO, high: Bytes::gib(1) };

/// The batch sizes that get a graph, as runs of a last size and a step.
const GRAPH_SIZES: [(u64, u64); 5] = [(2, 1), (16, 4), (256, 8), (512, 16), (u64::MAX, 32)];
/// The same under speculative decoding.
const DRAFTING_GRAPH_SIZES: [(u64, u64); 5] = [(8, 1), (32, 2), (64, 4), (256, 8), (u64::MAX, 16)];

pub(super) fn outside(
    architecture: &Architecture,
    settings: &EngineSettings,
    pool_tokens: u64,
) -> Outside {
    let mut outside = draft(architecture, settings, pool_tokens);
    outside.kv = outside.kv + exactly(request_table(architecture, settings, pool_tokens));
    outside.floor = outside.floor + WORKSPACE;
    if let Some(tokens) = settings.sglang.deepep_tokens {
        // Two buffers to send from and two to receive in, with a bf16 row for each expert and token.
        let dimensions = architecture.dimensions;
        let buffer = Dtype::Bf16.bytes(dimensions.hidden) * dimensions.experts * tokens;
        outside.floor = outside.floor + exactly(buffer * 4) + DEEPEP_CHANNELS;
    }
    if settings.cuda_graphs && settings.sglang.releases_graphs {
        outside.kv = outside.kv + graph_tensors(settings);
    }
    outside
}

/// What its graphs hold through a sleep.
pub(super) fn lasting_graphs(architecture: &Architecture, settings: &EngineSettings) -> Floor {
    let own = settings.sglang;
    let sizes = if settings.draft_tokens.is_some() { &DRAFTING_GRAPH_SIZES } else { &GRAPH_SIZES };
    let count = own.graph_count.unwrap_or(defaults::count_sizes(sizes, captured_batch(settings)));
    let launches = GRAPH_LAYER.high * architecture.dimensions.layers * count;
    let prefills = mib(defaults::prefill_graph_reserve(architecture, settings));
    // The logits are copied into a buffer that is allocated before the capture.
    let tokens = captured_batch(settings).saturating_mul(settings.draft_tokens.unwrap_or(1));
    let logits = Dtype::F32.bytes(architecture.dimensions.vocabulary) * tokens;
    let lasting = Floor { low: logits, high: logits + launches + prefills };
    if own.releases_graphs { lasting } else { lasting + graph_tensors(settings) }
}

/// The tensors that its decoding graphs share: up to what it would reserve for them itself.
fn graph_tensors(settings: &EngineSettings) -> Floor {
    let reserve = mib(defaults::decode_graph_reserve(settings, captured_batch(settings)));
    Floor { low: Bytes::ZERO, high: reserve }
}

fn captured_batch(settings: &EngineSettings) -> u64 {
    defaults::graph_batch(settings).min(defaults::requests(settings).unwrap_or(u64::MAX))
}

/// `ReqToTokenPool`: an int32 for each position of each request that may run.
fn request_table(architecture: &Architecture, settings: &EngineSettings, tokens: u64) -> Bytes {
    let context = settings.sglang.context_length.unwrap_or(architecture.dimensions.positions);
    let chosen = (tokens.saturating_mul(512) / context.max(1)).clamp(2048, 4096);
    let rows = match defaults::requests(settings) {
        Some(given) if defaults::is_since(settings, LIMITS_REQUESTS) => given.min(chosen),
        given => given.unwrap_or(chosen),
    };
    Bytes(4) * rows * context
}

/// Its draft, which has a KV pool of its own for as many tokens.
fn draft(architecture: &Architecture, settings: &EngineSettings, pool_tokens: u64) -> Outside {
    if settings.draft_tokens.is_none() {
        return Outside::default();
    }
    let is_charged = defaults::is_since(settings, defaults::CHARGES_DRAFT);
    let Draft { weights, kv_per_token } =
        if is_charged { Draft::default() } else { Draft::of(architecture, settings) };
    // It loads an embedding and a head, and then takes the model's. Their blocks may stay cached.
    let mut replaced = Bytes::ZERO;
    for unit in architecture.units.iter().filter(|unit| unit.kind != UnitKind::Layer) {
        let names = [&architecture.embedding, &architecture.head];
        for tensor in unit.tensors.iter().filter(|tensor| names.contains(&&tensor.name)) {
            replaced += held_on_first_rank(architecture, settings, unit, tensor);
        }
    }
    let mut outside = Outside {
        weights: Floor { low: weights, high: weights + replaced },
        kv: exactly(kv_per_token * pool_tokens),
        floor: Floor::default(),
    };
    if defaults::is_since(settings, MAY_CHARGE_DRAFT) {
        outside.weights = outside.weights.at_high_end();
        outside.kv = outside.kv.at_high_end();
    }
    outside
}

const fn exactly(bytes: Bytes) -> Floor {
    Floor { low: bytes, high: bytes }
}

fn mib(count: f64) -> Bytes {
    // The cast saturates.
    Bytes((count * 1_048_576.0) as u64)
}
