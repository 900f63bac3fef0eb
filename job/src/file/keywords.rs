//! The keys whose value is one of a few words, and what each word means.

use serde::{Deserialize, Serialize};

macro_rules! keywords {
    ($($(#[$doc:meta])* $name:ident => $meaning:ty { $($word:ident => $variant:ident,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub enum $name {
            $($word,)*
        }

        impl From<$name> for $meaning {
            fn from(word: $name) -> Self {
                match word {
                    $($name::$word => Self::$variant,)*
                }
            }
        }
    )*};
}

keywords! {
    /// The values of `allocator`.
    AllocatorName => shardlock_core::Allocator {
        Shardlock => Exact,
        Torch => Caching,
    }
    /// The values of `strategy`.
    StrategyName => shardlock_model::memory::Strategy {
        Fsdp2 => Fsdp2,
        Fsdp1 => Fsdp1,
        Ddp => Ddp,
        Zero1 => Zero1,
        Zero2 => Zero2,
        Zero3 => Zero3,
        Megatron => Megatron,
    }
    /// The values of `logprob`.
    LogprobName => shardlock_model::memory::Logprob {
        Fused => Fused,
        LogSoftmax => LogSoftmax,
        Chunked => Chunked,
        Tiled => Tiled,
        Upcast => Upcast,
    }
    /// The values of `forward_entropy` and `backward_entropy`.
    EntropyName => shardlock_model::memory::Entropy {
        Off => Off,
        Whole => Whole,
        Chunked => Chunked,
    }
    /// The values of `sync_gathers`.
    GatherName => shardlock_model::spec::SyncGather {
        Tensor => Tensor,
        Layered => Layered,
        Unit => Unit,
        Model => Model,
        StateDict => StateDict,
    }
    /// The values of `quantization`.
    QuantizationName => shardlock_model::memory::QuantizedFormat {
        Nf4 => Nf4,
        Nf4Double => Nf4Double,
        Int8 => Int8,
        Fp8 => Fp8,
        Fp8Rows => Fp8Rows,
        Int4 => Int4,
    }
    /// The values of `optimizer`.
    OptimizerName => shardlock_model::memory::Optimizer {
        Adamw => AdamW,
        AdamwKahan => AdamWKahan,
        Adamw32 => AdamW32,
        Adamw8 => AdamW8,
        Lion32 => Lion32,
        Lion8 => Lion8,
        Torchao8 => Torchao8,
        Torchao4 => Torchao4,
        Adafactor => Adafactor,
        Rmsprop => RmsProp,
        Sgd => Sgd,
    }
    /// The values of `engine`.
    EngineName => shardlock_model::memory::EngineKind {
        Vllm => Vllm,
        Sglang => Sglang,
    }
}
