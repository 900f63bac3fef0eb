//! What one decoder layer holds as it runs, operation by operation, as transformers writes it.

use shardlock_core::Bytes;

use super::Settings;
use crate::architecture::Stage;
use crate::{Architecture, Dtype};

/// One operation, or a few in a row.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Operation {
    /// What it adds to the tensors that autograd keeps.
    pub(super) saved: Bytes,
    /// What is alive at its height without gradients, besides the layer's input.
    pub(super) inference: Bytes,
    /// The activation gradients alive at the height of its backward.
    pub(super) backward: Bytes,
    /// The gradients that it gives weights.
    pub(super) gradient: Bytes,
}

/// The weights that one stage trains.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Trained {
    /// The bytes of their whole gradients.
    pub(super) gradient: Bytes,
    /// The ranks of its adapters, summed.
    pub(super) lora_ranks: u64,
}

/// The sizes of activations for one micro-batch.
pub(super) struct Batch {
    pub(super) tokens: u64,
    compute: Dtype,
    hidden: u64,
    heads: u64,
    trains_base: bool,
    adapted: bool,
    sequence_parallel: u64,
    kv_heads: u64,
}

impl Batch {
    pub(super) fn new(architecture: &Architecture, settings: &Settings, tokens: u64) -> Self {
        Self {
            tokens: settings.local(tokens),
            compute: settings.compute,
            hidden: architecture.dimensions.hidden,
            heads: architecture.dimensions.heads,
            kv_heads: architecture.dimensions.kv_heads,
            trains_base: settings.trains_base(),
            adapted: settings.lora_rank > 0,
            sequence_parallel: u64::from(settings.sequence_parallel),
        }
    }

    /// An activation of `width` elements per token.
    pub(super) fn of(&self, width: u64) -> Bytes {
        self.compute.bytes(width) * self.tokens
    }

    /// The same in fp32.
    pub(super) fn fp32(&self, width: u64) -> Bytes {
        Dtype::F32.bytes(width) * self.tokens
    }

    /// One hidden state.
    pub(super) fn hidden(&self) -> Bytes {
        self.of(self.hidden)
    }

    /// The operations of `stage`, in forward order.
    pub(super) fn operations(&self, stage: Stage, trained: Trained) -> Vec<Operation> {
        let mut operations = match stage {
            Stage::Norm { scales_in_fp32 } => vec![self.norm(scales_in_fp32, trained)],
            Stage::Attention { query, key, value, output, normed, .. } => {
                self.attention([query, key, value, output], normed, trained)
            }
            Stage::Mlp { width } => self.mlp(width, trained),
            Stage::Experts { width, active } => self.experts(width, active, trained),
        };
        // Each adapter keeps the output of its `A` matrix.
        if let Some(first) = operations.first_mut() {
            first.saved += self.of(trained.lora_ranks);
        }
        operations
    }

    /// An RMS norm keeps its input in fp32, and the normalised input if its weight trains.
    fn norm_saves(&self, width: u64, scales_in_fp32: bool) -> Bytes {
        let normalised = if scales_in_fp32 { self.fp32(width) } else { self.of(width) };
        self.fp32(width) + normalised * u64::from(self.trains_base)
    }

    fn norm(&self, scales_in_fp32: bool, trained: Trained) -> Operation {
        let wide = self.fp32(self.hidden);
        Operation {
            saved: self.norm_saves(self.hidden, scales_in_fp32) + self.fp32(1),
            inference: self.hidden() + wide * 2,
            // The square's backward holds its own input and three products, beside the gradient
            // that came through the scaling.
            backward: wide * 5 - self.hidden() * u64::from(self.trains_base),
            gradient: trained.gradient,
        }
    }

    fn attention(&self, widths: [u64; 4], normed: bool, trained: Trained) -> Vec<Operation> {
        let [query, key, value, output] = widths;
        // Ulysses gives each rank all tokens of some heads, and repeats KV heads that are too few.
        let repeats = self.sequence_parallel.div_ceil(self.kv_heads.max(1)).max(1);
        let inputs = self.of(query) + (self.of(key) + self.of(value)) * repeats;
        let exchanged = self.of(output) * u64::from(self.sequence_parallel > 1);
        let head_norms = self.norm_saves(query, false) + self.norm_saves(key, false);
        let all = query.saturating_add(key).saturating_add(value).saturating_add(output);
        let output_gradient = share(trained.gradient, output, all);
        vec![
            // Projections, norms on the heads, and the rotation, which holds three queries.
            Operation {
                saved: self.hidden() + head_norms * u64::from(normed),
                inference: self.hidden() + inputs + self.of(query) * 3,
                backward: inputs + if normed { self.fp32(query) * 4 } else { self.of(query) * 2 },
                gradient: trained.gradient - output_gradient,
            },
            // The flash kernel keeps no scores, only one number per head. Then the projection back.
            Operation {
                saved: inputs + self.of(output) + exchanged + self.fp32(self.heads),
                inference: self.hidden() * 2 + inputs + self.of(output),
                backward: inputs + self.of(output),
                gradient: output_gradient,
            },
        ]
    }

    /// `down(act(gate(x)) * up(x))`.
    fn mlp(&self, width: u64, trained: Trained) -> Vec<Operation> {
        let (hidden, wide) = (self.hidden(), self.of(width));
        let third = share(trained.gradient, 1, 3);
        // An adapter's output exists beside the base's, before and after scaling.
        let inference = hidden * 2 + wide * if self.adapted { 4 } else { 3 };
        let operation =
            |saved, backward, gradient| Operation { saved, inference, backward, gradient };
        vec![
            operation(hidden, wide + hidden * 3, third),
            operation(wide * 2, wide * 2 + hidden, third),
            operation(wide, wide * 3, Bytes::ZERO),
            operation(wide, wide, third),
        ]
    }

    /// The same for each token's `active` experts, on copies of the token sorted by expert.
    fn experts(&self, width: u64, active: u64, trained: Trained) -> Vec<Operation> {
        let (hidden, wide) = (self.hidden() * active, self.of(width) * active);
        let third = share(trained.gradient, 1, 3);
        let inference = self.hidden() * 2 + hidden * 4;
        let operation =
            |saved, backward, gradient| Operation { saved, inference, backward, gradient };
        vec![
            operation(self.hidden() + hidden, wide * 2 + hidden, third * 2),
            operation(wide * 3, wide * 3, Bytes::ZERO),
            operation(wide, wide + hidden, third),
            operation(hidden, hidden * 3, Bytes::ZERO),
        ]
    }
}

/// `part / whole` of `bytes`.
pub(super) fn share(bytes: Bytes, part: u64, whole: u64) -> Bytes {
    let exact = u128::from(bytes.0) * u128::from(part) / u128::from(whole.max(1));
    Bytes(u64::try_from(exact).unwrap_or(u64::MAX))
}
