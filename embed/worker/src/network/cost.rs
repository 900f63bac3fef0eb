//! The most that candle holds during each kind of work, which the ledger charges to the GPU.

use shardlock_core::Bytes;
use shardlock_model::{Architecture, Dtype, Unit};

use super::Network;
use super::head::{LOGIT_ROWS, SOFTMAX_ROWS};
use super::packing::QUERIES_MAX;
use crate::Config;

/// Covers what grows with neither the model nor the batch: shapes, names and indices.
const OVERHEAD: Bytes = Bytes(128 << 10);

/// A network under a job's limits. `Bytes` saturates, so absurd limits fit no GPU.
pub(crate) struct WorkingMemory<'a> {
    pub network: &'a Network,
    pub config: &'a Config,
    /// The largest rank of an adapter that it runs under, or 0.
    pub lora_rank: u32,
}

impl WorkingMemory<'_> {
    pub(crate) fn forward(&self) -> Bytes {
        self.weights() + self.layer(self.rows()).max(self.head(self.rows())) + self.exchanges()
    }

    pub(crate) fn backward(&self) -> Bytes {
        let Network { architecture, hidden, .. } = self.network;
        let lora = (self.lora_rank > 0).then(|| architecture.lora(self.lora_rank));
        let (root, other) = unit_sizes(lora.as_ref().unwrap_or(architecture));
        let kept =
            if self.config.batch.offload_activations { 1 } else { self.network.layers().len() };
        let inputs = floats(&[kept, self.rows(), *hidden]);
        // Adding a chunk's gradient to the head's makes two more of that size for a moment.
        let body = (self.layer(self.rows()) * 2 + other).max(self.head(self.rows()) + root * 2);
        self.weights() + root + inputs + body + self.exchanges()
    }

    /// What an engine holds beside its weights and its pool. `copies` is whether candle needs its
    /// own copy of each unit.
    pub(crate) fn generate(&self, copies: bool) -> Bytes {
        let Network { heads, vocabulary, .. } = *self.network;
        let sequences = self.config.batched_sequences();
        let length = self.config.length_max();
        let prompts = sequences.saturating_mul(self.config.data.max_prompt_tokens);
        let rows = self.config.micro_tokens().min(prompts).max(sequences);
        let cached = self.pool_per_layer() + floats(&[5, sequences, heads, length]);
        let logits = floats(&[3 * sequences + 5 * SOFTMAX_ROWS, vocabulary]);
        let weights = if copies { self.weights() } else { OVERHEAD };
        weights + (self.layer(rows) + cached).max(logits + floats(&[3, rows, self.network.hidden]))
    }

    pub(crate) fn kv_pool(&self) -> Bytes {
        self.pool_per_layer() * self.network.layers().len() as u64
    }

    fn pool_per_layer(&self) -> Bytes {
        let Network { kv_heads, head_size, .. } = *self.network;
        floats(&[2, self.config.batched_sequences(), self.config.length_max(), kv_heads, head_size])
    }

    /// One rank's rows of a micro-batch.
    fn rows(&self) -> usize {
        self.config.micro_tokens().div_ceil(self.config.cluster.sequence_parallel)
    }

    /// The root stays through a pass, and the other units come one at a time.
    fn weights(&self) -> Bytes {
        let architecture = &self.network.architecture;
        let sizes = [unit_sizes(architecture), unit_sizes(&architecture.lora(self.lora_rank))];
        sizes.iter().map(|&(root, other)| root + other).sum::<Bytes>() + OVERHEAD
    }

    /// A layer's forward. Its backward holds as much again.
    fn layer(&self, rows: usize) -> Bytes {
        let Network { hidden, heads, kv_heads, head_size, .. } = *self.network;
        let first = &self.network.architecture.units[self.network.layers().start];
        let widest = first.tensors.iter().map(|it| it.rows() as usize).max().unwrap_or(0);
        let length = self.config.length_max();
        let attended = (heads + 2 * kv_heads) * head_size;
        let scores = floats(&[5, heads, QUERIES_MAX.min(length), length]);
        scores + floats(&[rows, 8 * hidden + 6 * widest + 6 * attended + 32])
    }

    fn head(&self, rows: usize) -> Bytes {
        let Network { architecture, hidden, vocabulary, .. } = self.network;
        let outputs = if architecture.value_head { 1 } else { *vocabulary };
        // A head with an adapter or a bias makes a term and a sum beside its logits.
        let copies = if architecture.value_head || self.lora_rank > 0 { 3 } else { 1 };
        floats(&[copies * LOGIT_ROWS.min(rows) + 7 * SOFTMAX_ROWS, outputs])
            + floats(&[10, rows, *hidden])
    }

    /// The buffer in which Ulysses gathers, and candle's copy of it.
    fn exchanges(&self) -> Bytes {
        let Network { heads, head_size, .. } = *self.network;
        match self.config.cluster.sequence_parallel {
            1 => Bytes::ZERO,
            ranks => floats(&[2, ranks, self.rows(), heads, head_size]),
        }
    }
}

/// The operations that the weights of `network` take on so many tokens, forward and backward.
/// Recomputation does not count, as is usual for MFU.
pub(crate) fn training_flops(network: &Network, lengths: impl Iterator<Item = usize>) -> f64 {
    let Network { architecture, heads, head_size, .. } = network;
    let units = network.layers().map(|unit| architecture.units[unit].parameters());
    let head = architecture.tensor(&architecture.head).map_or(0, |it| it.elements());
    let dense = units.sum::<u64>() + head;
    let attended = network.layers().len() * heads * head_size;
    lengths.map(|it| it as f64).map(|it| 6.0 * it * (dense as f64 + attended as f64 * it)).sum()
}

/// The root, and the largest other unit.
fn unit_sizes(architecture: &Architecture) -> (Bytes, Bytes) {
    let size = |unit: &Unit| Dtype::F32.bytes(unit.parameters());
    let split = architecture.units.split_last();
    split.map_or_else(Default::default, |(root, others)| {
        (size(root), others.iter().map(size).max().unwrap_or_default())
    })
}

fn floats(dimensions: &[usize]) -> Bytes {
    dimensions.iter().fold(Bytes(4), |bytes, &size| bytes * size as u64)
}
