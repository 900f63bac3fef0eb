//! `shardlock inspect --strategy megatron`

use std::cmp::Reverse;
use std::path::Path;

use clap::builder::RangedI64ValueParser;
use clap::value_parser;
use serde::Serialize;
use shardlock_core::{Bytes, Facts};
use shardlock_job::file::{AllocatorName, Document, Factor};
use shardlock_job::file::{
    JobFile, MegatronTable, Memory, ModelTable, RecomputeName, StrategyName,
};
use shardlock_job::{Job, Library, ModelKind};
use shardlock_model::Architecture;
use shardlock_model::memory::Peak;
use shardlock_model::memory::megatron::{Config, Recompute, Stage, stages};

use super::{Args, LogprobKind, grouped};
use crate::output::{Answer, BadInput, Outcome};
use crate::report::BOLD;

fn degree() -> RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=1 << 20)
}

#[derive(Default, PartialEq, clap::Args)]
#[command(next_help_heading = "With --strategy megatron")]
pub(super) struct Flags {
    /// All of the model's GPUs [default: the fewest that the layout takes]
    #[arg(long, value_name = "N", value_parser = degree())]
    gpus: Option<u32>,
    /// The tensor-parallel size
    #[arg(long, value_name = "N", value_parser = degree())]
    pub(super) tp: Option<u32>,
    /// The pipeline stages
    #[arg(long, value_name = "N", value_parser = degree())]
    pp: Option<u32>,
    /// The context-parallel size
    #[arg(long, value_name = "N", value_parser = degree())]
    cp: Option<u32>,
    /// The expert-parallel size
    #[arg(long, value_name = "N", value_parser = degree())]
    pub(super) ep: Option<u32>,
    /// The tensor-parallel size of routed experts [default: --tp]
    #[arg(long, value_name = "N", value_parser = degree())]
    etp: Option<u32>,
    /// The chunks of layers on each stage
    #[arg(long, value_name = "N", value_parser = degree())]
    vpp: Option<u32>,
    /// The layers of the first stage
    #[arg(long, value_name = "N", value_parser = degree())]
    first_stage_layers: Option<u32>,
    /// The layers of the last stage
    #[arg(long, value_name = "N", value_parser = degree())]
    last_stage_layers: Option<u32>,
    /// Megatron's layout string, such as 'Et*25|t*23L'
    #[arg(long, value_name = "TEXT")]
    layout: Option<String>,
    /// Size Megatron's own layers, not Transformer Engine's
    #[arg(long)]
    local_spec: bool,
    /// Any other key of a job file's `megatron` table, such as gradient_dtype=bf16
    #[arg(long = "megatron", value_name = "KEY=VALUE")]
    keys: Vec<String>,
}

impl Flags {
    pub(super) fn refuse_any(&self) -> Result<(), BadInput> {
        if *self == Self::default() {
            return Ok(());
        }
        let error = BadInput::new("these flags describe a Megatron layout");
        Err(error.help("add `--strategy megatron`; FSDP2 takes `--shards`"))
    }

    /// Whether any is given but the two that an engine takes too.
    pub(super) fn has_more_than_engine_ranks(&self) -> bool {
        *self != Self { tp: self.tp, ep: self.ep, ..Self::default() }
    }
}

fn fewest_gpus(table: &MegatronTable) -> u32 {
    let [tp, pp, cp, ep] = [
        table.tensor_parallel,
        table.pipeline_parallel,
        table.context_parallel,
        table.expert_parallel,
    ]
    .map(|it| it.unwrap_or(1));
    let experts = ep.saturating_mul(table.expert_tensor_parallel.unwrap_or(tp));
    tp.saturating_mul(cp).max(experts).saturating_mul(pp).max(1)
}

/// The model as the only one of a job, so that its layout is read and refused as a job file's is.
fn job(args: &Args) -> Result<Job, BadInput> {
    if args.shards > 1 || args.no_reshard || matches!(args.logprob, LogprobKind::LogSoftmax) {
        let error = BadInput::new("--shards, --no-reshard and log-softmax are not Megatron's");
        return Err(error.help("give its layout with --gpus, --tp and --pp"));
    }
    let flags = &args.megatron;
    let mut table = MegatronTable::default();
    table.tensor_parallel = flags.tp;
    table.pipeline_parallel = flags.pp;
    table.context_parallel = flags.cp;
    table.expert_parallel = flags.ep;
    table.expert_tensor_parallel = flags.etp;
    table.virtual_stages = flags.vpp;
    table.first_stage_layers = flags.first_stage_layers;
    table.last_stage_layers = flags.last_stage_layers;
    table.layout.clone_from(&flags.layout);
    table.transformer_engine = Some(!flags.local_spec);
    table.recompute = (!args.no_checkpointing).then_some(RecomputeName::Uniform);
    table.expert_load = Some(Factor::new(1.0).into());
    let mut model = ModelTable::default();
    model.source = Some(args.model.clone());
    model.strategy = Some(StrategyName::Megatron);
    model.micro_batches = args.micro_batches;
    model.megatron = Some(table);
    let mut file = JobFile::default();
    file.cluster.gpu_memory = Memory(Bytes::gib(80));
    file.cluster.allocator = Some(AllocatorName::Torch);
    file.models.insert("actor".to_owned(), model);

    let mut document = Document::new(Path::new(""), &file.to_string());
    for assignment in &flags.keys {
        document.set(format!("models.actor.megatron.{assignment}"));
    }
    let mut file = document.parse()?;
    let table = file.models.values().find_map(|model| model.megatron.as_ref());
    file.cluster.gpus = flags.gpus.or(table.map(fewest_gpus)).unwrap_or(1);
    Ok(Job::resolve(file, &Library::new(Path::new("")))?)
}

pub(super) fn run(args: &Args) -> Outcome {
    let job = job(args)?;
    let model = &job.models[0];
    let (Some(config), ModelKind::Trainer { settings, .. }) = (&model.megatron, &model.kind) else {
        return Err(BadInput::new("Megatron does not run this model"));
    };
    // These are the kernels that were measured, with an encoder that nothing divides.
    let config = config.high.clone().with(|it| it.fused_kernels = false);
    let architecture = &model.architecture;
    if let Some(division) = config.divisions(architecture).into_iter().find(|it| !it.divides()) {
        let error = BadInput::new(format!("Megatron cannot split {}", Facts::Division(division)));
        return Err(error.help("change the layout, so that one is a multiple of the other"));
    }
    let settings = args.settings().with(|it| it.storage = settings.low.storage);
    let stages = stages(architecture, &config, &settings);
    if stages.iter().any(|stage| train_peak(stage) == Bytes::MAX) {
        return Err(BadInput::new("these sizes and settings take more than 16 EiB"));
    }
    let report = Report::new(architecture, &config, &stages, args.tokens.is_some());
    Answer::new(report.text(args, &config), &report, false)
}

fn train_peak(stage: &Stage) -> Bytes {
    stage.state.on_gpu() + stage.backward.total().max(stage.state.step_scratch)
}

#[derive(Serialize)]
struct Report<'a> {
    model_type: &'a str,
    parameters: u64,
    strategy: &'static str,
    gpus: u32,
    tp: u32,
    pp: u32,
    cp: u32,
    ep: u32,
    etp: u32,
    dp: u32,
    stages: Vec<StageReport>,
    /// The stage with the highest peak, or without `--tokens` the most state.
    fullest_stage: usize,
    approximate: bool,
}

/// One rank of a stage. The passes are there only with `--tokens`.
#[derive(Serialize)]
struct StageReport {
    layers: Vec<usize>,
    weights_bytes: Bytes,
    gradients_bytes: Bytes,
    master_bytes: Bytes,
    moments_bytes: Bytes,
    host_optimizer_bytes: Bytes,
    in_flight: u32,
    forward_working_bytes: Option<Bytes>,
    train_working_bytes: Option<Bytes>,
    train_peak_bytes: Option<Bytes>,
}

impl StageReport {
    fn state(&self) -> Bytes {
        self.weights_bytes + self.gradients_bytes + self.master_bytes + self.moments_bytes
    }
}

impl<'a> Report<'a> {
    fn new(model: &'a Architecture, config: &Config, stages: &[Stage], has_passes: bool) -> Self {
        let working = |peak: &Peak| has_passes.then(|| peak.total());
        let stage = |stage: &Stage| StageReport {
            layers: stage.layers.iter().cloned().flatten().collect(),
            weights_bytes: stage.state.weights + stage.state.adapter,
            gradients_bytes: stage.state.gradients,
            master_bytes: stage.state.master,
            moments_bytes: stage.state.moments,
            host_optimizer_bytes: stage.state.host,
            in_flight: stage.in_flight,
            forward_working_bytes: working(&stage.forward),
            train_working_bytes: working(&stage.backward),
            train_peak_bytes: has_passes.then(|| train_peak(stage)),
        };
        let need =
            |stage: &Stage| if has_passes { train_peak(stage) } else { stage.state.on_gpu() };
        let fullest = stages.iter().enumerate().min_by_key(|(_, stage)| Reverse(need(stage)));
        let &Config { ranks: gpus, tp, pp, cp, ep, etp, .. } = config;
        Self {
            model_type: &model.model_type,
            parameters: model.parameters(),
            strategy: "megatron",
            gpus,
            tp,
            pp,
            cp,
            ep,
            etp,
            dp: config.data_parallel(),
            stages: stages.iter().map(stage).collect(),
            fullest_stage: fullest.map_or(0, |(index, _)| index),
            approximate: model.approximate,
        }
    }

    fn text(&self, args: &Args, config: &Config) -> String {
        let Self { gpus, tp, pp, cp, ep, etp, dp, .. } = self;
        let (name, kind) = (args.model.escape_debug(), self.model_type.escape_debug());
        let mut lines = vec![
            format!("{BOLD}{name}{BOLD:#} ({kind})"),
            format!("  parameters  {}", grouped(self.parameters)),
            format!(
                "  layout      {gpus} GPUs: TP {tp}, PP {pp}, CP {cp}, DP {dp}; EP {ep}, ETP {etp}"
            ),
            String::new(),
            format!("{BOLD}One rank of each stage{BOLD:#}, with {}", optimizer(config)),
        ];
        let mut heads = vec!["weights", "gradients", "master", "moments", "state"];
        if args.tokens.is_some() {
            heads.extend(["+ forward", "+ training", "peak"]);
        }
        let is_offloaded = config.offloaded_thousandths > 0;
        heads.extend(is_offloaded.then_some("on host"));
        let cells =
            |cells: Vec<String>| cells.iter().map(|it| format!("{it:>11}")).collect::<String>();
        lines.push(format!(
            "  stage  layers{}",
            cells(heads.into_iter().map(str::to_owned).collect())
        ));
        for (index, it) in self.stages.iter().enumerate() {
            let state = [
                it.weights_bytes,
                it.gradients_bytes,
                it.master_bytes,
                it.moments_bytes,
                it.state(),
            ];
            let passes = [it.forward_working_bytes, it.train_working_bytes, it.train_peak_bytes];
            let sizes = state.into_iter().chain(passes.into_iter().flatten());
            let sizes = sizes.chain(is_offloaded.then_some(it.host_optimizer_bytes));
            let sizes = cells(sizes.map(|bytes| bytes.to_string()).collect());
            let is_named = index == self.fullest_stage && self.stages.len() > 1;
            let mark = if is_named { "  <- the fullest" } else { "" };
            lines.push(format!("  {index:>5}  {:>6}{sizes}{mark}", it.layers.len()));
        }
        lines.push(String::new());
        lines.push(match args.tokens {
            Some(tokens) => format!(
                "The passes are for micro-batches of {} tokens, with {}.\n\
                 These are live tensors, without the CUDA context, NCCL or the allocator's cache.",
                grouped(tokens),
                passes(config),
            ),
            None => "Add --tokens N for the peak memory of a pass.".to_owned(),
        });
        lines.join("\n") + "\n"
    }
}

/// How `config` keeps its optimizer and its gradients, in words.
fn optimizer(config: &Config) -> String {
    let kind = match (config.precision_aware, config.distributed_optimizer) {
        (Some(_), _) => "the precision-aware optimizer",
        (None, true) => "the distributed optimizer",
        (None, false) => "a whole optimizer",
    };
    format!("{kind} and {} gradients", config.gradients)
}

/// What its passes recompute, and the load on its experts, in words.
fn passes(config: &Config) -> String {
    let recomputed = match config.recompute {
        Recompute::None => "no recomputation".to_owned(),
        Recompute::Uniform(_) => "every layer recomputed".to_owned(),
        Recompute::Block(layers) => format!("up to {layers} layers of a chunk recomputed"),
        _ => "selective recomputation".to_owned(),
    };
    match config.load_thousandths {
        1000 if config.ep > 1 => format!("balanced experts and {recomputed}"),
        1000 => recomputed,
        load => format!("an expert load of {} and {recomputed}", f64::from(load) / 1000.0),
    }
}
