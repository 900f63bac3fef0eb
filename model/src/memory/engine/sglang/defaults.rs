//! What SGLang chooses where it is told nothing (`ServerArgs.__post_init__`).
//!
//! It counts in MiB, and in floating point.

use crate::memory::EngineSettings;
use crate::{Architecture, UnitKind};

/// What an engine of no stated version is taken to be.
const USUAL_VERSION: [u32; 3] = [0, 5, 12];
/// Its own fraction leaves a reserve that depends on the GPU, where it was a constant.
const RESERVES_BY_GPU: [u32; 3] = [0, 4, 8];
/// It lowers its own fraction for a model with a vision encoder.
const RESERVES_FOR_IMAGES: [u32; 3] = [0, 4, 10];
/// That reserve follows its prefill chunk and its graphs.
const RESERVES_BY_WORK: [u32; 3] = [0, 5, 3];
/// It captures prefills unless it is told not to.
const CAPTURES_PREFILLS: [u32; 3] = [0, 5, 10];
/// A draft comes out of its fraction. It reserves for DeepEP instead, and for graphs only if it
/// captures any.
pub(super) const CHARGES_DRAFT: [u32; 3] = [0, 5, 15];
/// It has new sizes for small GPUs, and captures graphs for as many requests as may run.
const FIRST_MAJOR: [u32; 3] = [1, 0, 0];

/// Its `max_prefill_tokens`.
const UNCHUNKED_TOKENS: u64 = 16384;
/// Its `max_running_requests` under speculative decoding.
const DRAFTING_REQUESTS: u64 = 48;
/// The least and the most that it multiplies its own fraction by, for a vision encoder.
const IMAGE_FACTORS: [f64; 2] = [0.95 * 0.8, 0.95 * 1.05];

const GIB: f64 = 1024.0;

pub(super) fn is_since(settings: &EngineSettings, version: [u32; 3]) -> bool {
    settings.version.unwrap_or(USUAL_VERSION) >= version
}

fn card_mib(settings: &EngineSettings) -> f64 {
    (settings.card.0 >> 20) as f64
}

/// The prefill chunk, and the largest batch with a graph at a tensor-parallel size below 4 and above.
fn sizes_for_gpu(settings: &EngineSettings) -> (u64, [u64; 2]) {
    let gib = card_mib(settings) / GIB;
    let rows: &[_] = if is_since(settings, FIRST_MAJOR) {
        &[(20.0, 2048, [8, 8]), (60.0, 4096, [128, 160]), (160.0, 8192, [256, 512])]
    } else if is_since(settings, RESERVES_BY_WORK) {
        &[
            (20.0, 2048, [8, 8]),
            (35.0, 2048, [24, 80]),
            (60.0, 4096, [32, 160]),
            (160.0, 8192, [256, 512]),
        ]
    } else if is_since(settings, RESERVES_BY_GPU) {
        &[(35.0, 2048, [8, 80]), (90.0, 8192, [160, 160]), (160.0, 8192, [256, 256])]
    } else {
        &[(25_000.0 / GIB, 2048, [8, 80]), (96.0, 8192, [160, 160]), (f64::MAX, 8192, [256, 256])]
    };
    let row = rows.iter().find(|(below, ..)| gib < *below);
    row.map_or((16384, [512, 512]), |&(_, chunk, batches)| (chunk, batches))
}

/// The tokens that it aims to prefill in one forward, over all of its ranks.
pub(super) fn prefill_tokens(settings: &EngineSettings) -> u64 {
    match settings.batched_tokens {
        0 if settings.sglang.chunked_prefill => sizes_for_gpu(settings).0,
        0 => UNCHUNKED_TOKENS,
        given => given,
    }
}

/// The most requests that one group of attention ranks runs at once, if anything limits them.
pub(super) fn requests(settings: &EngineSettings) -> Option<u64> {
    let own = settings.sglang;
    let all = own.requests.or(settings.draft_tokens.map(|_| DRAFTING_REQUESTS))?;
    Some((all / u64::from(own.attention_groups.max(1))).max(1))
}

/// Its `cuda_graph_max_bs`.
pub(super) fn graph_batch(settings: &EngineSettings) -> u64 {
    let follows_requests = is_since(settings, FIRST_MAJOR) && settings.sglang.requests.is_some();
    let [narrow, wide] = sizes_for_gpu(settings).1;
    let given = settings.sglang.graph_batch.or(requests(settings).filter(|_| follows_requests));
    given.unwrap_or(if settings.tensor_parallel < 4 { narrow } else { wide })
}

/// How many sizes up to `largest` there are in `runs`, each of which gives its last size and its step.
pub(super) fn count_sizes(runs: &[(u64, u64)], largest: u64) -> u64 {
    let mut previous = 0;
    let mut count = 0;
    for &(last, step) in runs {
        count += last.min(largest).saturating_sub(previous) / step;
        previous = last;
    }
    count
}

/// The MiB that it sets aside for graphs of prefills.
pub(super) fn prefill_graph_reserve(architecture: &Architecture, settings: &EngineSettings) -> f64 {
    const SIZES: [(u64, u64); 6] =
        [(32, 4), (256, 16), (512, 32), (1024, 64), (4096, 256), (u64::MAX, 512)];
    let own = settings.sglang;
    let is_plain = own.attention_groups <= 1
        && own.deepep_tokens.is_none()
        && settings.lora_rank == 0
        && !has_tower(architecture);
    let is_eager = !settings.cuda_graphs && is_since(settings, CHARGES_DRAFT);
    let captures = is_since(settings, CAPTURES_PREFILLS) && is_plain && !is_eager;
    if !own.prefill_graphs.unwrap_or(captures) {
        0.0
    } else if architecture.has_latent_attention() {
        1.5 * GIB
    } else if own.chunked_prefill {
        count_sizes(&SIZES, prefill_tokens(settings).min(own.pool_tokens.unwrap_or(u64::MAX)))
            as f64
            * 8.0
    } else {
        0.0
    }
}

/// The MiB that it sets aside for graphs of decoding steps, up to this `batch`.
pub(super) fn decode_graph_reserve(settings: &EngineSettings, batch: u64) -> f64 {
    let groups = f64::from(settings.sglang.attention_groups);
    let padding = match batch {
        _ if groups <= 1.0 => 0.0,
        ..=300 => 3.0,
        _ => 4.5,
    };
    batch as f64 * (2.0 + groups * padding)
}

fn has_tower(architecture: &Architecture) -> bool {
    architecture.units.iter().any(|unit| unit.kind == UnitKind::Tower)
}

/// The least and the most that its own `mem_fraction_static` may be.
pub(in super::super) fn fractions(architecture: &Architecture, it: &EngineSettings) -> [f64; 2] {
    let card = card_mib(it).max(1.0);
    let fraction = if is_since(it, RESERVES_BY_WORK) {
        rounded((card - reserve_by_work(architecture, it)) / card)
    } else if is_since(it, RESERVES_BY_GPU) {
        rounded((card - reserve_by_gpu(it)) / card)
    } else {
        constant_fraction(it)
    };
    let has_images = has_tower(architecture) && is_since(it, RESERVES_FOR_IMAGES);
    let factors = if has_images { IMAGE_FACTORS } else { [1.0; 2] };
    factors.map(|factor| fraction.max(0.0) * factor)
}

/// Python's `round(fraction, 3)`, which goes by the exact decimal digits.
fn rounded(fraction: f64) -> f64 {
    format!("{fraction:.3}").parse().unwrap_or(fraction)
}

fn reserve_by_work(architecture: &Architecture, settings: &EngineSettings) -> f64 {
    let own = settings.sglang;
    let is_eager = !settings.cuda_graphs && is_since(settings, CHARGES_DRAFT);
    let unused = if is_eager { graph_batch(settings) as f64 * 2.0 } else { 0.0 };
    let mut reserve = 512.0 - unused
        + prefill_tokens(settings).max(2048) as f64 * 1.5
        + f64::from(settings.tensor_parallel) * 128.0
        + decode_graph_reserve(settings, graph_batch(settings))
        + prefill_graph_reserve(architecture, settings);
    if card_mib(settings) > 60.0 * GIB {
        reserve = reserve.max(10.0 * GIB);
    }
    let later = if is_since(settings, CHARGES_DRAFT) {
        own.deepep_tokens.filter(|_| !is_eager).map(|_| 2.0)
    } else {
        settings.draft_tokens.map(|_| if is_since(settings, CAPTURES_PREFILLS) { 4.0 } else { 2.0 })
    };
    reserve + later.unwrap_or(0.0) * GIB
}

fn reserve_by_gpu(settings: &EngineSettings) -> f64 {
    let ranks = f64::from(settings.tensor_parallel);
    let gib = match card_mib(settings) / GIB {
        ..35.0 => 2.8 + ranks / 10.0,
        ..90.0 => 9.5 + ranks / 2.0,
        ..160.0 => 12.0 + ranks / 2.0,
        _ => 32.0,
    };
    let draft = if settings.draft_tokens.is_some() { 2.0 } else { 0.0 };
    let padding = if settings.sglang.attention_groups > 1 { 4.0 } else { 0.0 };
    (gib + draft + padding) * GIB
}

fn constant_fraction(settings: &EngineSettings) -> f64 {
    let card = card_mib(settings);
    if card > 96.0 * GIB {
        return (0.88 + 48.0 * GIB * 0.12 / card).min(1.0 - 18.0 * GIB / card);
    }
    match settings.tensor_parallel {
        _ if card > 80.0 * GIB => 0.88,
        ..2 => 0.88,
        2..4 => 0.87,
        4..8 => 0.85,
        8..16 => 0.81,
        _ => 0.79,
    }
}
