//! vLLM.

use std::ops::Range;

use shardlock_core::Bytes;
use shardlock_job::file::{EngineName, ModelTable};

use super::{Engine, EngineArguments, EngineVersion};
use crate::Version;

/// From this version on, what other users of the GPU hold no longer comes out of vLLM's fraction.
const COUNTS_ONLY_ITS_OWN_MEMORY: Version = Version([0, 9, 1]);
const DEFAULTS_TO_V1: Version = Version([0, 8, 0]);
const DEFAULT_BATCHED_TOKENS: u32 = 8192;
const DEFAULT_BATCHED_SEQUENCES: u32 = 256;

/// Level 2 lost the model's buffers before this version.
const SLEEPS_DEEPLY: Version = Version([0, 8, 5]);
/// The versions whose sleep mode asserts that the environment asks for no expandable segments.
const REFUSES_EXPANDABLE_SEGMENTS: Range<Version> = Version([0, 8, 0])..Version([0, 20, 1]);

struct Vllm;

/// Its `max_num_seqs` on a GPU of this size, when it is told none.
pub(crate) fn default_sequences(gpu_memory: Bytes) -> u32 {
    if gpu_memory >= Bytes::gib(70) { 1024 } else { DEFAULT_BATCHED_SEQUENCES }
}

pub(crate) const fn vllm(version: [u32; 3]) -> EngineVersion {
    EngineVersion { engine: &Vllm, version: Version(version) }
}

impl Engine for Vllm {
    fn name(&self) -> &'static str {
        "vLLM"
    }

    fn is_called(&self, word: &str) -> bool {
        // Forks register their own rollouts, such as `vllm_with_tool`.
        word.starts_with("vllm") || word == "dynamo"
    }

    fn sleeps_deeply(&self, version: Version) -> bool {
        version >= SLEEPS_DEEPLY
    }

    fn sleep_refuses_expandable_segments(&self, version: Version) -> bool {
        REFUSES_EXPANDABLE_SEGMENTS.contains(&version)
    }

    fn describe(
        &self,
        version: Version,
        arguments: &EngineArguments,
        neighbours: Vec<String>,
        variable: &dyn Fn(&str) -> Option<String>,
        table: &mut ModelTable,
    ) {
        let tokens = arguments.batched_tokens.unwrap_or(DEFAULT_BATCHED_TOKENS);
        let sequences = arguments.batched_sequences.unwrap_or(DEFAULT_BATCHED_SEQUENCES);
        arguments.describe(table);
        table.engine = Some(EngineName::Vllm);
        table.engine_version = Some(version.0);
        table.memory_fraction = Some(arguments.memory_fraction);
        table.batched_tokens = Some(tokens.into());
        table.batched_sequences = Some(sequences.into());
        table.own_process = arguments.own_process.then_some(true);
        table.cuda_graphs = (!arguments.eager).then_some(true);
        table.expert_ranks = arguments.expert_ranks;
        if version < COUNTS_ONLY_ITS_OWN_MEMORY && !runs_v0(version, variable) {
            table.charged_for = Some(neighbours);
        }
    }
}

/// Whether it runs its older engine, which has always counted only its own memory.
fn runs_v0(version: Version, variable: &dyn Fn(&str) -> Option<String>) -> bool {
    match variable("VLLM_USE_V1") {
        Some(choice) => choice == "0",
        // V1 has no such back end, and falls back.
        None => {
            version < DEFAULTS_TO_V1
                || variable("VLLM_ATTENTION_BACKEND").is_some_and(|name| name == "XFORMERS")
        }
    }
}
