//! vLLM: its fraction is of the whole GPU, and its activations come out of that fraction.

use shardlock_core::Bytes;

use super::GRAPH_LAYER;
use super::forward::{FLASHINFER_SAMPLER_BYTES, profiled};
use super::library::EngineLibrary;
use super::settings::EngineSettings;
use crate::Architecture;
use crate::memory::{Encoder, Floor};

/// From here on it refuses to start unless its whole fraction is free (`Worker.init_device`).
const CHECKS_FREE_MEMORY: [u32; 3] = [0, 9, 1];
/// It captures batches of up to twice `max_num_seqs`, where it always went up to 512.
const GRAPHS_FOLLOW_SEQUENCES: [u32; 3] = [0, 10, 0];
/// It also captures whole decoding steps (`FULL_AND_PIECEWISE`).
const CAPTURES_WHOLE_STEPS: [u32; 3] = [0, 11, 0];
/// It captures each graph with an adapter and without (`cudagraph_specialize_lora`).
const SPECIALISES_FOR_LORA: [u32; 3] = [0, 11, 1];
/// A Triton kernel applies top-k and top-p, with no sort.
const SAMPLES_WITHOUT_SORTING: [u32; 3] = [0, 17, 0];
/// Its graphs come out of its fraction (`VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS`).
const CHARGES_GRAPHS: [u32; 3] = [0, 20, 0];

/// Bytes per logit while vLLM profiles its sampler with top-k and top-p: the logits (2), their
/// fp32 copy (4), sorted values and indices (4 + 8), softmax and running sum (4 + 4), a mask (1),
/// and the final probabilities and noise (4 + 4).
const SORTING_SAMPLER_BYTES: u64 = 35;
/// Without the sort: the logits (2), their fp32 copy (4), the kernel's buffer (4), the log-probs (4),
/// and the probabilities and noise (4 + 4).
const SAMPLER_BYTES: u64 = 22;

/// The largest batch that it captures.
const GRAPH_BATCH_MAX: u64 = 512;

pub(super) struct Vllm;

impl EngineLibrary for Vllm {
    fn budget(&self, settings: &EngineSettings) -> Bytes {
        // The cast saturates, and takes NaN to zero.
        Bytes((settings.card.0 as f64 * settings.memory_fraction) as u64)
    }

    fn activations(&self, architecture: &Architecture, settings: &EngineSettings) -> Bytes {
        let sorts = !settings.is_since(SAMPLES_WITHOUT_SORTING);
        let sampler = if sorts { SORTING_SAMPLER_BYTES } else { SAMPLER_BYTES };
        // The tower runs first, and its outputs stay in the encoder cache.
        let tower = Encoder::inference(architecture, settings.dtype, settings.encoded_tokens);
        tower.kept + tower.running.max(profiled(architecture, settings, sampler))
    }

    fn least_activations(&self, architecture: &Architecture, settings: &EngineSettings) -> Bytes {
        profiled(architecture, settings, FLASHINFER_SAMPLER_BYTES)
    }

    fn graphs(&self, architecture: &Architecture, settings: &EngineSettings) -> Floor {
        if settings.version.is_none() {
            return Floor::GRAPHS;
        }
        let mut largest = GRAPH_BATCH_MAX;
        if settings.is_since(GRAPHS_FOLLOW_SEQUENCES) {
            largest = largest.min(settings.sequences.saturating_mul(2));
        }
        let mut graphs = captured_sizes(settings, largest);
        if settings.is_since(CAPTURES_WHOLE_STEPS) {
            graphs += captured_sizes(settings, largest.min(settings.sequences));
        }
        if settings.lora_rank > 0 && settings.is_since(SPECIALISES_FOR_LORA) {
            graphs *= 2;
        }
        let layers = architecture.dimensions.layers.saturating_mul(graphs);
        Floor { low: GRAPH_LAYER.low * layers, high: GRAPH_LAYER.high * layers }
    }

    fn own_charge(&self, settings: &EngineSettings, _: Bytes, graphs: Bytes) -> Bytes {
        if settings.is_since(CHARGES_GRAPHS) { graphs } else { Bytes::ZERO }
    }

    fn needs_free_at_start(&self, settings: &EngineSettings, _: Bytes) -> Bytes {
        if settings.is_since(CHECKS_FREE_MEMORY) { self.budget(settings) } else { Bytes::ZERO }
    }

    fn share(&self, settings: &EngineSettings, activations: Bytes) -> Bytes {
        self.budget(settings) - activations - settings.charged
    }
}

/// How many batch sizes up to `largest` get a graph: 1, 2, 4 and the multiples of 8. The releases
/// that specialise for LoRA take only the multiples of 16 above 256.
fn captured_sizes(settings: &EngineSettings, largest: u64) -> u64 {
    let smallest = [1, 2, 4].into_iter().filter(|size| *size <= largest).count() as u64;
    let is_sparse = settings.is_since(SPECIALISES_FOR_LORA);
    let skipped = if is_sparse { largest.saturating_sub(256) / 16 } else { 0 };
    smallest + largest / 8 - skipped
}
