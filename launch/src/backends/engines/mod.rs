//! Inference engines, one to a file.
//!
//! A recipe says how its framework starts an engine, as [`EngineArguments`]. Which engine that is,
//! and in which version, comes from the release's list of [`EngineVersion`]s.

pub(crate) mod sglang;
pub(crate) mod vllm;

use std::fmt;

use shardlock_core::ModelId;
use shardlock_job::file::{ModelTable, QuantizationName};
use shardlock_model::Dtype;

use crate::Version;

/// An inference engine.
pub(crate) trait Engine: Sync {
    /// What reports call it.
    fn name(&self) -> &'static str;

    /// Whether a launch's setting, or a flag of ours, means this engine by `word`.
    fn is_called(&self, word: &str) -> bool;

    /// Whether frameworks let it drop its weights when it sleeps.
    fn sleeps_deeply(&self, version: Version) -> bool;

    /// Whether it cannot start with a sleep mode where a variable asks for expandable segments.
    fn sleep_refuses_expandable_segments(&self, version: Version) -> bool;

    /// Writes the table of an engine that is started with `arguments`. `neighbours` are the names
    /// of [`EngineArguments::neighbours`], and `variable` reads the launch's environment.
    fn describe(
        &self,
        version: Version,
        arguments: &EngineArguments,
        neighbours: Vec<String>,
        variable: &dyn Fn(&str) -> Option<String>,
        table: &mut ModelTable,
    );
}

/// One version of an engine.
#[derive(Clone, Copy)]
pub(crate) struct EngineVersion {
    pub engine: &'static dyn Engine,
    pub version: Version,
}

impl EngineVersion {
    pub(crate) fn sleeps_deeply(self) -> bool {
        self.engine.sleeps_deeply(self.version)
    }
}

impl fmt::Display for EngineVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.engine.name(), self.version)
    }
}

/// How a framework starts an engine. `None` leaves a value at the engine's own default.
pub(crate) struct EngineArguments {
    pub tensor_parallel: u32,
    pub memory_fraction: f64,
    pub dtype: Option<Dtype>,
    /// It captures no CUDA graphs.
    pub eager: bool,
    /// It runs outside the trainer's process, and so has a CUDA context of its own.
    pub own_process: bool,
    /// It stays awake beside the trainer.
    pub never_sleeps: bool,
    /// The tokens of the longest sequence.
    pub max_length: u64,
    /// The most tokens in one forward.
    pub batched_tokens: Option<u32>,
    /// The most sequences in one forward.
    pub batched_sequences: Option<u32>,
    /// The models whose weights are on the GPU when it starts.
    pub neighbours: Vec<ModelId>,
    /// Each of its tensor-parallel ranks has whole experts.
    pub expert_parallel: bool,
    /// It has a slot for the actor's adapter. Without one it is sent merged weights.
    pub adapter_slot: bool,
    pub quantization: Option<QuantizationName>,
    /// Its KV cache is in FP8.
    pub fp8_kv: bool,
    /// The ranks that divide its routed experts, where vLLM's data-parallel replicas share them.
    pub expert_ranks: Option<u32>,
    /// The tokens that it verifies for each sequence, if the model's own MTP layer drafts them.
    pub draft_tokens: Option<u32>,
    pub sglang: sglang::Options,
}

impl EngineArguments {
    /// An engine inside the trainer's process, with all else at its defaults.
    pub(crate) const fn new(tensor_parallel: u32, memory_fraction: f64, max_length: u64) -> Self {
        Self {
            tensor_parallel,
            memory_fraction,
            dtype: None,
            eager: false,
            own_process: false,
            never_sleeps: false,
            max_length,
            batched_tokens: None,
            batched_sequences: None,
            neighbours: Vec::new(),
            expert_parallel: false,
            adapter_slot: true,
            quantization: None,
            fp8_kv: false,
            expert_ranks: None,
            draft_tokens: None,
            sglang: sglang::Options::DEFAULT,
        }
    }

    /// Writes the keys that mean the same for every engine.
    fn describe(&self, table: &mut ModelTable) {
        table.dtype = self.dtype;
        table.tensor_parallel = Some(self.tensor_parallel);
        table.max_length = Some(self.max_length);
        table.never_sleeps = self.never_sleeps.then_some(true);
        table.expert_parallel = self.expert_parallel.then_some(true);
        table.adapter_slot = (!self.adapter_slot).then_some(false);
        table.quantization = self.quantization;
        table.fp8_kv = self.fp8_kv.then_some(true);
        table.draft_tokens = self.draft_tokens;
    }
}
