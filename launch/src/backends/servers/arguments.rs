//! How a server starts its engine. ms-swift's flags are vLLM's own, with `vllm_` before them.

use std::sync::LazyLock;

use shardlock_job::file::QuantizationName;

use super::Program;
use crate::backends::engines::EngineArguments;
use crate::backends::engines::vllm::default_sequences;
use crate::read::{Invocation, Settings};
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::{Keys, UsedSetting};
use crate::recipe::table::{Row, Table, harmless, never, only, read, watched};
use crate::{Refusal, Version};

/// Reports put this before a server's keys, to tell them from the trainer's.
pub(super) const PREFIX: &str = "server:";
/// ms-swift's default for `vllm_max_num_seqs`.
const SWIFT_SEQUENCES: u32 = 256;

#[rustfmt::skip]
const KEYS: &[Row] = &[
    read("server:{,vllm_}{tensor,data}_parallel_size", "1"),
    read("server:{,vllm_}gpu_memory_utilization", "0.9"),
    read("server:{,vllm_}{max_model_len,max_num_seqs,max_num_batched_tokens}", ""),
    read("server:{,vllm_}{enforce_eager,enable_lora,enable_expert_parallel,use_async_engine}", "false"),
    read("server:kv_cache_dtype", "auto"),
    read("server:{quantization,vllm_quantization}", ""),
    read("server:{dtype,torch_dtype,multi_turn_scheduler,gym_env}", ""),

    only("server:{,vllm_}pipeline_parallel_size", "1", "pipeline parallelism in the engine"),
    only("server:kv_cache_dtype", "{auto,bfloat16,float16,fp8,fp8_e4m3,fp8_e5m2}", "this dtype of a KV cache"),
    only("server:cpu_offload_gb", "0", "an engine with weights on the host"),
    only("server:{quantization,vllm_quantization}", "fp8", "quantised weights in a server, other than FP8"),
    never("server:quant_*", "quantised weights in a server, other than FP8"),
    never("server:{,vllm_}speculative_config*", "speculative decoding"),
    never("server:{kv_cache_memory_bytes,num_gpu_blocks_override}", "a KV pool of a fixed size"),
    never("server:vllm_engine_kwargs*", "further arguments of the engine"),

    harmless("server:{,vllm_,no_}{enable_prefix_caching,disable_*,reasoning_parser,model_impl,enable_chunked_prefill}"),
    // These size the engine's own activations and adapters, which come out of its fraction.
    harmless("server:{,vllm_}{limit_mm_per_prompt*,max_lora_rank}"),
    // These are on the host.
    harmless("server:{,vllm_}{mm_processor_cache_gb,swap_space}"),
    watched("server:{vllm_*,*offload*,*_parallel*,*memory*,*cache_dtype*,*graph*}"),
];

static TABLE: LazyLock<Table> = LazyLock::new(|| Table::new(&[KEYS]));

/// What a server's command says of its engine.
pub(super) struct Arguments {
    /// All but its length and its process.
    pub engine: EngineArguments,
    pub max_length: Option<u64>,
    pub has_turns: bool,
    replicas: u32,
    /// There are several replicas, and vLLM itself runs them.
    pub replicas_are_one_engine: bool,
    pub fraction_key: String,
    pub parallel_key: String,
    pub used: Vec<UsedSetting>,
    /// Flags that may bear on memory and that the table lacks.
    pub unknown: Vec<UsedSetting>,
}

impl Arguments {
    pub(super) fn read(job: &JobBuilder<'_>, run: &Invocation) -> Result<Self, Refusal> {
        let mut settings = Settings::default();
        settings.merge(PREFIX, &run.server_flags()?);
        let keys = Keys::new(&settings, &run.environment, &TABLE, Version([0; 3]));
        let unknown = keys.audit()?.unknown;
        let is_swift =
            matches!(Program::of(run), Some(Program::SwiftRollout | Program::SwiftDeploy));
        // Before 3.7, ms-swift's flags had no `vllm_` either.
        let key = |name: &str| {
            let (bare, long) = (format!("{PREFIX}{name}"), format!("{PREFIX}vllm_{name}"));
            if is_swift && (keys.is_set(&long) || !keys.is_set(&bare)) { long } else { bare }
        };
        let (parallel_key, fraction_key) =
            (key("tensor_parallel_size"), key("gpu_memory_utilization"));
        let mut engine =
            EngineArguments::new(keys.count(&parallel_key)?, keys.fraction(&fraction_key)?, 0);
        engine.dtype = keys.dtype(if is_swift { "server:torch_dtype" } else { "server:dtype" })?;
        engine.fp8_kv = keys.word("server:kv_cache_dtype")?.starts_with("fp8");
        engine.quantization =
            (keys.word(&key("quantization"))? == "fp8").then_some(QuantizationName::Fp8Rows);
        engine.eager = keys.flag(&key("enforce_eager"))?;
        engine.batched_tokens = keys.positive(&key("max_num_batched_tokens"))?;
        let usual =
            if is_swift { SWIFT_SEQUENCES } else { default_sequences(job.options.gpu_memory) };
        engine.batched_sequences = Some(keys.positive(&key("max_num_seqs"))?.unwrap_or(usual));
        engine.expert_parallel = keys.flag(&key("enable_expert_parallel"))?;
        engine.adapter_slot = keys.flag(&key("enable_lora"))?;

        let replicas = keys.count(&key("data_parallel_size"))?;
        let has_turns = keys.is_set("server:multi_turn_scheduler") || keys.is_set("server:gym_env");
        // Without its asynchronous engine, ms-swift starts each replica as an engine of its own.
        let is_one_engine = !is_swift
            || engine.expert_parallel
            || keys.flag(&key("use_async_engine"))?
            || has_turns;
        Ok(Self {
            engine,
            max_length: length(&keys, &key("max_model_len"))?,
            has_turns,
            replicas,
            replicas_are_one_engine: replicas > 1 && is_one_engine,
            fraction_key,
            parallel_key,
            used: keys.used(),
            unknown,
        })
    }

    pub(super) fn gpus(&self) -> u32 {
        self.engine.tensor_parallel.saturating_mul(self.replicas)
    }
}

/// The GPUs that an SGLang server takes, unless only a run could tell.
pub(super) fn sglang_gpus(run: &Invocation) -> Option<u32> {
    let flags = run.server_flags().ok()?;
    let size = |names: [&str; 3]| match names.iter().find_map(|name| flags.get(name)) {
        Some(setting) => setting.value.written()?.parse::<u32>().ok(),
        None => Some(1),
    };
    let tensor = size(["tp", "tp_size", "tensor_parallel_size"])?;
    let pipeline = size(["pp", "pp_size", "pipeline_parallel_size"])?;
    // Data-parallel attention divides the ranks of one replica.
    let replicas = match flags.get("enable_dp_attention") {
        Some(_) => 1,
        None => size(["dp", "dp_size", "data_parallel_size"])?,
    };
    tensor.checked_mul(pipeline)?.checked_mul(replicas)
}

/// A count of tokens. To vLLM, `8k` is 8,000 and `8K` is 8,192.
fn length(keys: &Keys<'_>, key: &str) -> Result<Option<u64>, Refusal> {
    let text = keys.optional(key)?.unwrap_or_default();
    for (suffix, unit) in [('k', 1000), ('K', 1024)] {
        if let Some(count) = text.strip_suffix(suffix).and_then(|count| count.parse::<u16>().ok()) {
            return Ok(Some(u64::from(count) * unit));
        }
    }
    Ok(keys.positive(key)?.map(u64::from))
}
