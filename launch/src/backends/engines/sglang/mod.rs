//! SGLang.

mod arguments;
mod keys;

use shardlock_core::Bytes;
use shardlock_job::file::{EngineName, Memory, ModelTable, QuantizationName, Range, SglangTable};
use shardlock_model::memory::QuantizedFormat;

pub(crate) use self::arguments::read_arguments;
use super::{Engine, EngineArguments, EngineVersion};
use crate::recipe::builder::JobBuilder;
use crate::recipe::models::FoundModel;
use crate::{Refusal, Version};

const NAME: &str = "SGLang";
/// It releases and resumes its weights and its KV pool one at a time.
const HAS_TAGS: Version = Version([0, 4, 8]);
/// It can release its graphs too (`SGLANG_MEMORY_SAVER_CUDA_GRAPH`).
const RELEASES_GRAPHS: Version = Version([0, 5, 4]);
/// The default of `SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK`.
const DEEPEP_TOKENS: u64 = 128;
/// What FlashInfer's workspace grows by, under deterministic inference.
const DETERMINISTIC_WORKSPACE: Bytes = Bytes::mib(2048 - 384);

struct Sglang;

/// What only SGLang is told.
#[derive(Clone)]
pub(crate) struct Options {
    /// It is given no `mem_fraction_static`, and chooses its own.
    pub own_fraction: bool,
    /// The framework has its graphs sleep and wake with its KV pool.
    pub releases_graphs: bool,
    /// The framework lets it start on GPUs with unequal free memory.
    pub skips_balance_check: bool,
    /// `dp_size`
    pub data_parallel: u32,
    /// The framework's own key for that.
    pub data_parallel_key: Option<String>,
    /// `enable_weights_cpu_backup`: its weights sleep on the host, and are not dropped.
    pub host_backup: bool,
    /// `enable_memory_saver`, without which a release frees nothing.
    pub memory_saver: bool,
    /// `ep_size`, where that is not all of its ranks or one.
    pub expert_groups: Option<u32>,
    /// `context_length`
    pub context_length: Option<u64>,
    /// What [`read_arguments`] has found.
    table: Option<SglangTable>,
    is_deterministic: bool,
}

impl Options {
    pub(super) const DEFAULT: Self = Self {
        data_parallel_key: None,
        own_fraction: false,
        releases_graphs: false,
        skips_balance_check: false,
        data_parallel: 1,
        host_backup: false,
        memory_saver: true,
        expert_groups: None,
        context_length: None,
        table: None,
        is_deterministic: false,
    };
}

pub(crate) const fn sglang(version: [u32; 3]) -> EngineVersion {
    EngineVersion { engine: &Sglang, version: Version(version) }
}

/// Whether it is the engine of `job`.
pub(crate) fn is_chosen(job: &JobBuilder<'_>) -> bool {
    job.engine.engine.name() == NAME
}

/// Whether its weights and its KV pool can sleep and wake one at a time.
pub(crate) fn has_tags(version: Version) -> bool {
    version >= HAS_TAGS
}

/// Has an engine hold the checkpoint `model` in the format that it is published in.
pub(crate) fn follow_checkpoint(
    job: &JobBuilder<'_>,
    model: &FoundModel,
    arguments: &mut EngineArguments,
) -> Result<(), Refusal> {
    let Some(method) = &model.architecture.quantization else { return Ok(()) };
    arguments.quantization = Some(match model.architecture.engine_format() {
        Some(QuantizedFormat::Fp8) => QuantizationName::Fp8,
        Some(QuantizedFormat::Fp8Rows) => QuantizationName::Fp8Rows,
        Some(QuantizedFormat::Int4) => QuantizationName::Int4,
        _ => {
            let what = format!("{} with weights quantised by {method}", job.engine.engine.name());
            return Err(Refusal::NotModelled { what, setting: model.source.clone() });
        }
    });
    Ok(())
}

impl Engine for Sglang {
    fn name(&self) -> &'static str {
        NAME
    }

    fn is_called(&self, word: &str) -> bool {
        matches!(word, "sglang" | "sglang_async")
    }

    fn sleeps_deeply(&self, _: Version) -> bool {
        true
    }

    /// torch_memory_saver does, in every version.
    fn sleep_refuses_expandable_segments(&self, _: Version) -> bool {
        true
    }

    fn describe(
        &self,
        version: Version,
        arguments: &EngineArguments,
        _: Vec<String>,
        variable: &dyn Fn(&str) -> Option<String>,
        table: &mut ModelTable,
    ) {
        let options = &arguments.sglang;
        let is_on = |name| variable(name).map(|it| matches!(&*it.to_lowercase(), "1" | "true"));
        arguments.describe(table);
        table.engine = Some(EngineName::Sglang);
        table.engine_version = Some(version.0);
        table.memory_fraction = (!options.own_fraction).then_some(arguments.memory_fraction);
        table.batched_tokens = arguments.batched_tokens.map(u64::from);
        table.batched_sequences = arguments.batched_sequences.map(u64::from);
        table.cuda_graphs = Some(!arguments.eager);
        if options.is_deterministic {
            table.floor =
                Some(Range { low: Memory::default(), high: Memory(DETERMINISTIC_WORKSPACE) });
        }

        let mut own = options.table.clone().unwrap_or_default();
        own.context_length = options.context_length;
        own.expert_groups = options.expert_groups.filter(|_| own.deepep_tokens.is_none());
        if own.deepep_tokens == Some(DEEPEP_TOKENS) {
            let given = variable("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK");
            own.deepep_tokens =
                given.and_then(|it| it.parse::<u32>().ok().map(u64::from)).or(own.deepep_tokens);
        }
        let releases_graphs = options.releases_graphs && version >= RELEASES_GRAPHS;
        own.releases_graphs = releases_graphs.then_some(true);
        let skips_check = options.skips_balance_check
            || is_on("SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK") == Some(false)
            || is_on("SGL_DISABLE_TP_MEMORY_INBALANCE_CHECK") == Some(true);
        own.checks_balance = skips_check.then_some(false);
        table.sglang = (own != SglangTable::default()).then_some(own);
    }
}
