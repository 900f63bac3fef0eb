//! What one decoder layer holds as it runs, operation by operation, as transformers writes it.

use shardlock_core::Bytes;

use super::scores::Scores;
use crate::architecture::Stage;
use crate::memory::{Quantization, QuantizedFormat, Settings};
use crate::{Architecture, Dtype};

/// One operation, or a few in a row.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Operation {
    /// What it adds to the tensors that autograd keeps.
    pub(crate) saved: Bytes,
    /// What is alive at its height without gradients, besides the layer's input.
    pub(crate) inference: Bytes,
    /// The activation gradients alive at the height of its backward.
    pub(crate) backward: Bytes,
    /// The gradients that it gives weights.
    pub(crate) gradient: Bytes,
}

/// What the weights of one stage add to its activations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StageWeights {
    /// The bytes of their whole gradients.
    pub(crate) gradient: Bytes,
    /// The ranks of its adapters, summed.
    pub(crate) lora_ranks: u64,
    /// The widths of their inputs, summed.
    pub(crate) lora_inputs: u64,
    /// The elements of its largest quantised matrix.
    pub(crate) quantized: u64,
}

/// The sizes of activations for one micro-batch.
pub(crate) struct ActivationSizes {
    pub(crate) tokens: u64,
    compute: Dtype,
    hidden: u64,
    heads: u64,
    trains_base: bool,
    adapted: bool,
    sequence_parallel: u64,
    kv_heads: u64,
    experts: u64,
    fp32_norms: bool,
    fused: bool,
    fused_norms: bool,
    lora_dropout: bool,
    quantization: Option<Quantization>,
    pub(crate) scores: Scores,
}

impl ActivationSizes {
    pub(crate) fn new(architecture: &Architecture, settings: &Settings, tokens: u64) -> Self {
        let dims = settings.parallel_dims();
        Self {
            tokens: dims.tokens_per_rank(tokens),
            compute: settings.compute,
            hidden: architecture.dimensions.hidden,
            heads: architecture.dimensions.heads,
            kv_heads: architecture.dimensions.kv_heads,
            experts: architecture.dimensions.experts,
            fp32_norms: architecture.fp32_norms,
            trains_base: settings.trains_base(),
            adapted: settings.lora_rank > 0,
            sequence_parallel: dims.cp.into(),
            fused: settings.fused_layers,
            fused_norms: settings.fused_norms,
            lora_dropout: settings.lora_dropout,
            quantization: settings.quantization,
            scores: Scores::new(architecture, settings, dims.tokens_per_rank(tokens)),
        }
    }

    /// An activation of `width` elements per token.
    pub(crate) fn of(&self, width: u64) -> Bytes {
        self.compute.bytes(width) * self.tokens
    }

    /// The same in fp32.
    pub(crate) fn fp32(&self, width: u64) -> Bytes {
        Dtype::F32.bytes(width) * self.tokens
    }

    /// One hidden state.
    pub(crate) fn hidden(&self) -> Bytes {
        self.of(self.hidden)
    }

    /// The operations of `stage`, in forward order.
    pub(crate) fn operations(&self, stage: Stage, trained: StageWeights) -> Vec<Operation> {
        let mut operations = match stage {
            Stage::Norm => vec![Operation { gradient: trained.gradient, ..self.hidden_norm() }],
            Stage::Attention { query, key, value, output, normed, cached } => {
                // Linear attention caches nothing, and has no scores.
                let scores = if cached > 0 { self.scores } else { Scores::default() };
                self.attention([query, key, value, output], normed, scores, trained)
            }
            Stage::Mlp { width } => self.mlp(width, trained),
            Stage::Experts { width, active } => self.experts(width, active, trained),
        };
        // Each adapter keeps the output of its `A` matrix.
        if let Some(first) = operations.first_mut() {
            first.saved += self.of(trained.lora_ranks);
        }
        if self.lora_dropout {
            self.add_dropout(stage, trained.lora_inputs, &mut operations);
        }
        // A quantised matrix is dequantised whole for each product, in both directions.
        let dequantized = self.compute.bytes(trained.quantized);
        for operation in &mut operations {
            operation.inference += dequantized;
            operation.backward += dequantized;
        }
        operations
    }

    /// Each adapter keeps its own copy of its input, in place of the one that they would share, and
    /// a byte of mask for each element. `inputs` is the sum of their widths.
    fn add_dropout(&self, stage: Stage, inputs: u64, operations: &mut [Operation]) {
        let [first, .., last] = operations else { return };
        // An MLP's last matrix is alone in reading its input.
        let alone = match stage {
            Stage::Mlp { width } if inputs >= width => width,
            _ => 0,
        };
        let copies = self.of(inputs - alone);
        first.saved += copies - self.hidden() + Bytes(inputs - alone) * self.tokens;
        last.saved += Bytes(alone) * self.tokens;
    }

    /// The inputs that the 8-bit matrices of `stage` hold where checkpointing cannot drop them.
    pub(crate) fn pinned_inputs(&self, stage: Stage, weights: StageWeights) -> Bytes {
        let pins = |it: Quantization| it.pins_inputs && it.format == QuantizedFormat::Int8;
        if weights.quantized == 0 || !self.quantization.is_some_and(pins) {
            return Bytes::ZERO;
        }
        match stage {
            Stage::Attention { output: width, .. } | Stage::Mlp { width } => {
                self.hidden() + self.of(width)
            }
            Stage::Experts { width, active } => (self.hidden() + self.of(width)) * active,
            Stage::Norm => Bytes::ZERO,
        }
    }

    /// The norm of a hidden state.
    pub(crate) fn hidden_norm(&self) -> Operation {
        self.norm(self.hidden)
    }

    /// An RMS norm over `width` elements per token.
    fn norm(&self, width: u64) -> Operation {
        if self.fused_norms {
            // Liger keeps the input as it is, and writes its gradient over the output's.
            let narrow = self.of(width);
            let saved = narrow + self.fp32(1);
            return Operation { saved, inference: narrow, backward: narrow, gradient: Bytes::ZERO };
        }
        let wide = self.fp32(width);
        // It keeps its input in fp32, and the normalised input if its weight trains.
        let normalised = if !self.trains_base {
            Bytes::ZERO
        } else if self.fp32_norms {
            wide
        } else {
            self.of(width)
        };
        Operation {
            saved: wide + normalised + self.fp32(1),
            inference: wide * 2,
            // The square's backward holds its own gradient and three products, beside the gradient
            // that came through the scaling. The normalised input is gone by then.
            backward: wide * 5 - normalised,
            gradient: Bytes::ZERO,
        }
    }

    fn attention(
        &self,
        widths: [u64; 4],
        normed: bool,
        scores: Scores,
        trained: StageWeights,
    ) -> Vec<Operation> {
        let [query, key, value, output] = widths;
        let hidden = self.hidden();
        // Ulysses gives each rank all tokens of some heads, and repeats KV heads that are too few.
        let repeats = self.sequence_parallel.div_ceil(self.kv_heads.max(1)).max(1);
        let inputs = self.of(query) + (self.of(key) + self.of(value)) * repeats;
        // Eager attention repeats the KV heads for every query head.
        let is_eager = scores.fp32 > Bytes::ZERO;
        let repeated = if is_eager { self.of(query) * 2 + self.of(output) } else { inputs };
        let rotating = if self.fused { Bytes::ZERO } else { self.of(query) * 3 };
        let scoring = repeated - self.of(query) + scores.forward;
        let exchanged = if self.sequence_parallel > 1 { self.of(output) } else { Bytes::ZERO };
        let all = widths.into_iter().fold(0, u64::saturating_add);
        let projection = |width, saved, waiting: Bytes| Operation {
            saved,
            inference: Bytes::ZERO,
            backward: waiting + self.of(width) + hidden * 2,
            gradient: share(trained.gradient, width, all),
        };
        let head_norm = |width, waiting: Bytes| {
            let norm = if normed { self.norm(width) } else { Operation::default() };
            let inference = hidden + self.of(width) + norm.inference;
            Operation { inference, backward: waiting + hidden + norm.backward, ..norm }
        };
        vec![
            projection(query, hidden, Bytes::ZERO),
            head_norm(query, Bytes::ZERO),
            projection(key, Bytes::ZERO, self.of(query)),
            head_norm(key, self.of(query)),
            projection(value, Bytes::ZERO, self.of(query) + self.of(key)),
            // The rotation holds three more queries. The flash kernel keeps no scores, only one
            // number per head. Then comes the projection back.
            Operation {
                saved: repeated
                    + self.of(output)
                    + exchanged
                    + self.fp32(self.heads)
                    + scores.saved,
                inference: hidden
                    + inputs
                    + if is_eager { scoring.max(rotating) } else { rotating },
                backward: (inputs + self.of(output)).max(scores.backward()),
                gradient: share(trained.gradient, output, all),
            },
        ]
    }

    /// `down(act(gate(x)) * up(x))`.
    fn mlp(&self, width: u64, trained: StageWeights) -> Vec<Operation> {
        let hidden = self.hidden();
        let wide = self.of(width);
        let third = share(trained.gradient, 1, 3);
        // An adapter's output exists beside the base's, before and after scaling.
        let inference = hidden * 2 + wide * if self.adapted { 4 } else { 3 };
        let inference = inference + self.scores.returned;
        // Liger keeps no activated gate, and writes both gradients over what it has kept.
        let activated = if self.fused { Bytes::ZERO } else { wide };
        // An adapter gives the product a second gradient, and the two are added into a third.
        let product = if self.fused && !self.adapted { wide + hidden } else { wide * 3 };
        let operation =
            |saved, backward, gradient| Operation { saved, inference, backward, gradient };
        vec![
            operation(hidden, wide + hidden * 3, third),
            operation(wide + activated, wide + activated + hidden, third),
            operation(wide, product, Bytes::ZERO),
            operation(wide, wide, third),
        ]
    }

    /// The same for each token's `active` experts, on copies of the token sorted by expert.
    fn experts(&self, width: u64, active: u64, trained: StageWeights) -> Vec<Operation> {
        let hidden = self.hidden() * active;
        let wide = self.of(width) * active;
        let third = share(trained.gradient, 1, 3);
        // PEFT adds an adapter to a copy of all experts' matrices, whose gradient is whole too.
        let matrices = self.compute.bytes(self.hidden) * width * self.experts;
        let merged = if trained.lora_ranks > 0 { matrices } else { Bytes::ZERO };
        let inference = self.hidden() * 2 + (hidden * 3).max(hidden + wide * 2 + merged * 2);
        let operation =
            |saved, backward, gradient| Operation { saved, inference, backward, gradient };
        vec![
            operation(
                self.hidden() + hidden + merged * 2,
                wide * 2 + hidden + merged * 2,
                third * 2,
            ),
            operation(wide * 3, wide * 3, Bytes::ZERO),
            operation(wide + merged, wide + hidden + merged, third),
            // The output, in the experts' order and in the tokens', and its weighted sum.
            operation(hidden * 2 + self.fp32(self.experts), hidden * 2, Bytes::ZERO),
        ]
    }
}

/// `part / whole` of `bytes`.
fn share(bytes: Bytes, part: u64, whole: u64) -> Bytes {
    let exact = u128::from(bytes.0) * u128::from(part) / u128::from(whole.max(1));
    Bytes(u64::try_from(exact).unwrap_or(u64::MAX))
}
