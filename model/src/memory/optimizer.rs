//! What each optimizer keeps for a tensor, and what it holds while it updates.

use shardlock_core::Bytes;

use crate::Dtype;
use crate::tensor::product;

/// A smaller tensor's moments are not quantised, by bitsandbytes or by torchao.
const QUANTIZED_MIN: u64 = 4096;
/// The elements of a moment that share one fp32 scale, as Transformers sets both libraries up.
const BLOCK: u64 = 256;
/// bitsandbytes does not page the moments of a smaller tensor.
const PAGED_MIN: u64 = 100_000;

/// The optimizer of a trained model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Optimizer {
    /// PyTorch's: two moments in the dtype of the weights.
    #[default]
    AdamW,
    /// `AnyPrecisionAdamW` with Kahan summation: two moments and a compensation, all in bf16.
    AdamWKahan,
    /// bitsandbytes', with two fp32 moments.
    AdamW32,
    /// bitsandbytes', with two 8-bit moments. Transformers keeps the embedding's in fp32.
    AdamW8,
    /// bitsandbytes' Lion or RMSprop, with one fp32 moment.
    Lion32,
    /// The same with one 8-bit moment.
    Lion8,
    /// torchao's AdamW, with two 8-bit moments.
    Torchao8,
    /// torchao's AdamW, with two 4-bit moments.
    Torchao4,
    /// Transformers' Adafactor: an fp32 number for each row and column of a matrix.
    Adafactor,
    /// PyTorch's RMSprop or Adagrad: one moment in the dtype of the weights.
    RmsProp,
    /// SGD without momentum, which keeps nothing.
    Sgd,
}

/// A tensor, or a rank's part of one, as an optimizer is given it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Parameter<'a> {
    pub(super) shape: &'a [u64],
    pub(super) dtype: Dtype,
    pub(super) is_embedding: bool,
}

impl Optimizer {
    /// Whether it comes from bitsandbytes, and so can keep its moments in unified memory.
    pub fn can_page(self) -> bool {
        matches!(self, Self::AdamW32 | Self::AdamW8 | Self::Lion32 | Self::Lion8)
    }

    /// Its state for `parameter`. With `paged_out`, only what cannot leave the GPU.
    pub(super) fn state(self, parameter: Parameter<'_>, paged_out: bool) -> Bytes {
        let elements = product(parameter.shape);
        let plain = parameter.dtype.bytes(elements);
        let wide = Dtype::F32.bytes(elements);
        let scales = Dtype::F32.bytes(elements.div_ceil(BLOCK));
        let pageable = |bytes| if paged_out && elements >= PAGED_MIN { Bytes::ZERO } else { bytes };
        let bitsandbytes = if elements < QUANTIZED_MIN || parameter.is_embedding {
            pageable(wide)
        } else {
            pageable(Bytes(elements)) + scales
        };
        let torchao = |codes| {
            let is_quantized = elements >= QUANTIZED_MIN && elements.is_multiple_of(BLOCK);
            if is_quantized { Bytes(codes) + scales } else { plain }
        };
        match (self, parameter.shape) {
            (Self::AdamW, _) => plain * 2,
            (Self::AdamWKahan, _) => Dtype::Bf16.bytes(elements) * 3,
            (Self::AdamW32, _) => pageable(wide) * 2,
            (Self::AdamW8, _) => bitsandbytes * 2,
            (Self::Lion32, _) => pageable(wide),
            (Self::Lion8, _) => bitsandbytes,
            (Self::Torchao8, _) => torchao(elements) * 2,
            (Self::Torchao4, _) => torchao(elements / 2) * 2,
            (Self::Adafactor, [stacked @ .., rows, columns]) => {
                Dtype::F32.bytes(rows.saturating_add(*columns)) * product(stacked)
            }
            (Self::Adafactor, _) => wide,
            (Self::RmsProp, _) => plain,
            (Self::Sgd, _) => Bytes::ZERO,
        }
    }

    /// What an update of `all` elements in `dtype` holds, where one tensor has at most `largest`.
    pub(super) fn scratch(self, dtype: Dtype, all: u64, largest: u64) -> Bytes {
        match self {
            // `foreach` takes the square root of all second moments at once.
            Self::AdamW | Self::RmsProp => dtype.bytes(all),
            // The squared gradient and its sum with epsilon, and fp32 copies of weight and gradient.
            Self::Adafactor => Dtype::F32.bytes(largest) * if dtype == Dtype::F32 { 2 } else { 4 },
            // It updates one tensor at a time, in three steps that each make a copy.
            Self::AdamWKahan => Dtype::Bf16.bytes(largest) * 3,
            // The others update in one kernel.
            _ => Bytes::ZERO,
        }
    }
}
