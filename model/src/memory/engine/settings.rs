//! How an inference engine is started.

use shardlock_core::Bytes;

use super::SglangSettings;
use crate::Dtype;
use crate::memory::{ParallelDims, Quantization};

/// How an engine is started. The defaults are verl's, on one GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct EngineSettings {
    /// Which engine it is.
    pub kind: EngineKind,
    /// The dtype of its weights and KV cache.
    pub dtype: Dtype,
    /// The ranks that share one copy of the model.
    pub tensor_parallel: u32,
    /// The whole of one GPU.
    pub card: Bytes,
    /// The fraction of the GPU for weights, activations and the KV pool.
    pub memory_fraction: f64,
    /// What else is charged to that fraction. Before 0.9.1, vLLM charges all that the GPU holds
    /// when it starts; since then, only what its own libraries take while it profiles.
    pub charged: Bytes,
    /// What the GPU's floor includes that is not there yet when the engine starts.
    pub arrives_later: Bytes,
    /// The most tokens in one forward (`max_num_batched_tokens`). With none, the fraction goes to
    /// weights and the pool alone.
    pub batched_tokens: u64,
    /// The most sequences in one forward (`max_num_seqs`).
    pub sequences: u64,
    /// The rank of the adapter that it has a slot for, or 0.
    pub lora_rank: u32,
    /// The bucket in which it receives weights from another pool.
    pub sync_bucket: Bytes,
    /// The longest sequence, which the KV pool must hold within the fraction. With none, any pool
    /// will do, and the fraction is not judged.
    pub max_length: Option<u64>,
    /// Whether it has a process, and so a CUDA context, of its own.
    pub own_process: bool,
    /// Whether it captures CUDA graphs, which stay through sleep.
    pub cuda_graphs: bool,
    /// The library's major, minor and patch version. With none, it makes no start-up check, and its
    /// graphs take the range of public reports.
    pub version: Option<[u32; 3]>,
    /// Whether it stays awake, and so keeps the blocks of its activations cached.
    pub never_sleeps: bool,
    /// Whether each of its tensor-parallel ranks has whole experts, rather than a slice of each.
    pub expert_parallel: bool,
    /// Which of its matrices are quantised. `dtype` is then that of the rest.
    pub quantization: Option<Quantization>,
    /// Whether its fraction is for the KV pool alone, and is of what all else leaves free, as under
    /// verl with vLLM 0.6.3.
    pub fraction_of_free: bool,
    /// The most tokens that its vision or audio tower makes in one forward.
    pub encoded_tokens: u64,
    /// Whether its KV cache takes one byte for each element, whatever `dtype` is.
    pub fp8_kv: bool,
    /// The ranks that divide its routed experts, if vLLM's data-parallel replicas share those.
    pub expert_ranks: Option<u32>,
    /// The tokens that it verifies for each sequence, if the model's own MTP layer drafts them.
    pub draft_tokens: Option<u64>,
    /// What only SGLang is told.
    pub sglang: SglangSettings,
}

/// The library that serves a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EngineKind {
    /// vLLM.
    #[default]
    Vllm,
    /// SGLang. Its `memory_fraction` is of what `charged` leaves free, and its activations lie
    /// outside that. With no `batched_tokens` it chooses its own.
    Sglang,
}

impl Default for EngineSettings {
    fn default() -> Self {
        Self {
            kind: EngineKind::Vllm,
            dtype: Dtype::Bf16,
            tensor_parallel: 1,
            card: Bytes::ZERO,
            memory_fraction: 0.5,
            charged: Bytes::ZERO,
            arrives_later: Bytes::ZERO,
            batched_tokens: 8192,
            sequences: 1024,
            lora_rank: 0,
            sync_bucket: Bytes::ZERO,
            max_length: None,
            own_process: false,
            cuda_graphs: false,
            version: None,
            never_sleeps: false,
            expert_parallel: false,
            quantization: None,
            fraction_of_free: false,
            encoded_tokens: 0,
            fp8_kv: false,
            expert_ranks: None,
            draft_tokens: None,
            sglang: SglangSettings::default(),
        }
    }
}

impl EngineSettings {
    /// These settings after `change`, as in `EngineSettings::default().with(|it| it.tensor_parallel = 2)`.
    #[must_use]
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Whether its version is known, and is `version` or later.
    pub(super) fn is_since(&self, version: [u32; 3]) -> bool {
        self.version >= Some(version)
    }

    /// How ranks divide one copy of the model.
    pub fn parallel_dims(&self) -> ParallelDims {
        ParallelDims::new(1, 1, 1, self.tensor_parallel)
    }
}
