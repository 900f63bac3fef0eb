//! `shardlock inspect --engine`: what an inference engine takes on GPUs of its own.

use std::path::Path;

use clap::value_parser;
use serde::Serialize;
use shardlock_core::{Bytes, Facts, ModelSpec, Role};
use shardlock_job::file::{
    AllocatorName, EngineName, JobFile, Memory, ModelTable, QuantizationName, SglangTable,
};
use shardlock_job::source::Source;
use shardlock_job::{End, Job, Library, ModelKind};
use shardlock_model::memory::{QuantizedFormat, engine};

use super::{Args, StrategyKind, grouped};
use crate::output::{Answer, BadInput, Outcome};
use crate::report::BOLD;

#[derive(clap::Args)]
#[command(next_help_heading = "As an engine, whose ranks --tp and --ep give")]
#[group(id = "engine_flags")]
pub(super) struct Flags {
    /// Size the model as this engine serves it, not as a trainer holds it
    #[arg(long, value_name = "NAME")]
    pub(super) engine: Option<EngineKind>,
    /// The memory of one GPU [default: 80GiB]
    #[arg(long, value_name = "SIZE", requires = "engine")]
    gpu_memory: Option<Memory>,
    /// Its fraction of the GPU [default: 0.5 for vLLM, and SGLang's own]
    #[arg(long, value_name = "F", requires = "engine")]
    fraction: Option<f64>,
    /// SGLang's groups of ranks for data-parallel attention
    #[arg(long, value_name = "N", requires = "engine", value_parser = value_parser!(u32).range(1..))]
    dp: Option<u32>,
    /// Hold the weights in FP8
    #[arg(long, requires = "engine")]
    fp8: bool,
    /// Hold the KV cache in FP8
    #[arg(long, requires = "engine")]
    fp8_kv: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum EngineKind {
    Vllm,
    Sglang,
}

/// What one GPU holds. Each pair is the low and the high end.
#[derive(Serialize)]
struct EngineReport<'a> {
    model_type: &'a str,
    parameters: u64,
    engine: &'static str,
    fraction: f64,
    kv_bytes_per_token: Bytes,
    pool_tokens: [u64; 2],
    weight_bytes: [Bytes; 2],
    pool_bytes: [Bytes; 2],
    activation_bytes: [Bytes; 2],
    floor_bytes: [Bytes; 2],
    total_bytes: [Bytes; 2],
    notes: Vec<String>,
}

/// The model as the only one of a job, so that its settings are read and refused as a job file's are.
fn job(args: &Args, kind: EngineKind) -> Result<Job, BadInput> {
    let (flags, layout) = (&args.engine, &args.megatron);
    let trains = args.strategy != StrategyKind::Fsdp2
        || args.shards > 1
        || args.lora_rank > 0
        || args.micro_batches.is_some()
        || args.no_checkpointing
        || args.no_reshard
        || args.entropy
        || layout.has_more_than_engine_ranks();
    if trains {
        let error = BadInput::new("some of these flags describe a trainer");
        return Err(error.help("an engine takes --tp, --ep, --tokens and its own flags"));
    }
    let ranks = layout.tp.unwrap_or(1);
    let mut model = ModelTable::default();
    model.role = Some(Role::Teacher.name().into());
    model.source = Some(args.model.clone());
    model.tensor_parallel = Some(ranks);
    model.memory_fraction = flags.fraction;
    model.batched_tokens = args.tokens;
    model.cuda_graphs = Some(true);
    model.fp8_kv = Some(flags.fp8_kv);
    let published = Source::new(&args.model, Path::new(""))?.architecture()?.engine_format();
    model.quantization = match published {
        Some(QuantizedFormat::Fp8) => Some(QuantizationName::Fp8),
        Some(QuantizedFormat::Fp8Rows) => Some(QuantizationName::Fp8Rows),
        Some(QuantizedFormat::Int4) => Some(QuantizationName::Int4),
        _ => flags.fp8.then_some(QuantizationName::Fp8Rows),
    };
    if kind == EngineKind::Sglang {
        let mut table = SglangTable::default();
        table.attention_groups = flags.dp;
        table.expert_groups = layout.ep;
        (model.engine, model.sglang) = (Some(EngineName::Sglang), Some(table));
    } else if flags.dp.is_some() || layout.ep.is_some_and(|size| size != 1 && size != ranks) {
        let error = BadInput::new("vLLM takes no --dp here, and an --ep only of 1 or of --tp");
        return Err(error.help("remove the flag, or add `--engine sglang`"));
    } else {
        model.engine = Some(EngineName::Vllm);
        model.batched_tokens = args.tokens.or(Some(8192));
        model.expert_parallel = Some(layout.ep.is_some_and(|size| size > 1));
    }
    let mut file = JobFile::default();
    file.cluster.gpus = ranks;
    file.cluster.gpu_memory = flags.gpu_memory.unwrap_or(Memory(Bytes::gib(80)));
    file.cluster.allocator = Some(AllocatorName::Torch);
    file.models.insert("engine".to_owned(), model);
    Ok(Job::resolve(file, &Library::new(Path::new("")))?)
}

pub(super) fn run(args: &Args, kind: EngineKind) -> Outcome {
    let job = job(args, kind)?;
    let model = &job.models[0];
    let ModelKind::Engine(settings) = &model.kind else {
        return Err(BadInput::new("no engine serves this model"));
    };
    let name = if kind == EngineKind::Sglang { "SGLang" } else { "vLLM" };
    let spec = |end| &job.spec(end).models[0];
    if let Some(&division) = spec(End::Low).divisions.iter().find(|it| !it.divides()) {
        let error = BadInput::new(format!("{name} cannot split {}", Facts::Division(division)));
        return Err(error.help("change --tp, --ep or --dp, so that one is a multiple of the other"));
    }
    let ends = [End::Low, End::High];
    let both = |size: fn(&ModelSpec) -> Bytes| ends.map(|end| size(spec(end)));
    let floor = |end| job.spec(end).pools[0].floor + spec(end).floor;
    let held = |it: &ModelSpec| it.sizes.weights.shard + it.sizes.kv;
    let sized = |end| {
        let charged =
            if kind == EngineKind::Sglang { job.spec(end).pools[0].floor } else { Bytes::ZERO };
        engine(&model.architecture, &settings.with(|it| it.charged = charged))
    };
    let per_token = sized(End::Low).kv_per_token;
    let total = ends.map(|end| held(spec(end)) + spec(end).costs.generate.working + floor(end));
    let mut notes = Vec::new();
    if spec(End::Low).share.is_some_and(|share| held(spec(End::Low)) > share) {
        notes.push("it cannot start: its fraction leaves no room for a KV pool".to_owned());
    } else if total[1] > settings.card {
        notes.push(
            "its fraction may leave too little of the GPU for what lies outside it".to_owned(),
        );
    }
    if model.architecture.quantization.is_some() && settings.quantization.is_none() {
        notes.push("the checkpoint is quantised; these sizes are for plain weights".to_owned());
    }
    let report = EngineReport {
        model_type: &model.architecture.model_type,
        parameters: model.architecture.parameters(),
        engine: name,
        fraction: settings.memory_fraction,
        kv_bytes_per_token: per_token,
        pool_tokens: ends.map(|end| sized(end).sizes.kv.0 / per_token.0.max(1)),
        weight_bytes: both(|it| it.sizes.weights.shard),
        pool_bytes: both(|it| it.sizes.kv),
        activation_bytes: both(|it| it.costs.generate.working),
        floor_bytes: ends.map(floor),
        total_bytes: total,
        notes,
    };
    Answer::new(text(&args.model, &job, &report), &report, false)
}

fn text(source: &str, job: &Job, report: &EngineReport<'_>) -> String {
    let cluster = &job.file.cluster;
    let EngineReport { engine, fraction, .. } = report;
    let row = |label: &str, low: String, high: String| format!("  {label:22}{low:>12}{high:>12}");
    let mut lines = vec![
        format!("{BOLD}{}{BOLD:#} ({})", source.escape_debug(), report.model_type.escape_debug()),
        format!(
            "  {engine} on {} x {}, with a fraction of {fraction:.3}",
            cluster.gpus, cluster.gpu_memory.0
        ),
        String::new(),
        row("on each GPU", "low".into(), "high".into()),
    ];
    for (label, [low, high]) in [
        ("weights", report.weight_bytes),
        ("KV pool", report.pool_bytes),
        ("activations", report.activation_bytes),
        ("process and graphs", report.floor_bytes),
        ("total", report.total_bytes),
    ] {
        lines.push(row(label, low.to_string(), high.to_string()));
    }
    let [low, high] = report.pool_tokens.map(grouped);
    lines.push(row("tokens in the pool", low, high));
    lines.push(String::new());
    lines.push(format!("A token takes {} on each GPU that caches it.", report.kv_bytes_per_token));
    lines.extend(report.notes.iter().map(|note| format!("{BOLD}note{BOLD:#}: {note}")));
    lines.join("\n") + "\n"
}
