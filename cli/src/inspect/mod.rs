//! `shardlock inspect`

mod engine;
mod megatron;

use std::path::Path;

use clap::value_parser;
use serde::{Serialize, Serializer};
use shardlock_core::Bytes;
use shardlock_job::source::Source;
use shardlock_model::memory::{Entropy, Footprint, Logprob, Peak, Settings, Term, footprint};
use shardlock_model::{Architecture, Dtype, UnitKind};

use crate::output::{Answer, BadInput, Outcome};
use crate::report::BOLD;

const EXAMPLES: &str = "\
Examples:
  shardlock inspect Qwen/Qwen2.5-7B
  shardlock inspect Qwen/Qwen2.5-7B --shards 8 --tokens 4096
  shardlock inspect Qwen/Qwen2.5-7B --shards 8 --tokens 4096 --lora-rank 32 --json
  shardlock inspect Qwen/Qwen3-30B-A3B --strategy megatron --gpus 16 --tp 2 --pp 2 --ep 8 --etp 1
  shardlock inspect Qwen/Qwen3-30B-A3B --engine sglang --tp 8 --dp 4 --ep 8 --fp8-kv";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A folder, a config.json or a hub id
    model: String,
    /// The library that divides the model among ranks
    #[arg(long, value_name = "NAME", default_value = "fsdp2")]
    strategy: StrategyKind,
    /// The ranks that the model is sharded over
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1 << 20))]
    shards: u32,
    /// Train an adapter of this rank on all linear layers
    #[arg(long, value_name = "R", default_value_t = 0, value_parser = value_parser!(u32).range(..=1 << 16))]
    lora_rank: u32,
    /// Also give the peaks of a pass, for this many tokens per micro-batch
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1 << 30))]
    tokens: Option<u64>,
    /// The micro-batches in one step [default: 1, or enough to fill a pipeline]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    micro_batches: Option<u32>,
    /// Keep every activation, rather than running each layer again in backward
    #[arg(long)]
    no_checkpointing: bool,
    /// Keep units gathered from forward to backward
    #[arg(long)]
    no_reshard: bool,
    /// How log-probs are taken from the logits
    #[arg(long, value_name = "KIND", default_value = "fused")]
    logprob: LogprobKind,
    /// Take the entropy too, in both passes
    #[arg(long)]
    entropy: bool,
    #[command(flatten)]
    megatron: megatron::Flags,
    #[command(flatten)]
    engine: engine::Flags,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum StrategyKind {
    /// PyTorch's fully_shard
    Fsdp2,
    /// megatron-core
    Megatron,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogprobKind {
    /// A fused cross-entropy kernel, as in flash-attn
    Fused,
    /// PyTorch's log_softmax in fp32
    #[value(alias = "log_softmax")]
    LogSoftmax,
    /// The head and the loss together, a chunk of tokens at a time, as in Liger
    Chunked,
}

pub(crate) fn run(args: &Args) -> Outcome {
    if let Some(kind) = args.engine.engine {
        return engine::run(args, kind);
    }
    if args.strategy == StrategyKind::Megatron {
        return megatron::run(args);
    }
    args.megatron.refuse_any()?;
    let model = Source::new(&args.model, Path::new(""))?.architecture()?;
    let found = footprint(&model, &args.settings());
    if found.train().total() == Bytes::MAX {
        return Err(BadInput::new("these sizes and settings take more than 16 EiB"));
    }
    let inspection =
        Inspection { lora_parameters: model.lora(args.lora_rank).parameters(), args, model, found };
    Answer::new(inspection.text(), &inspection.report(), false)
}

impl Args {
    fn settings(&self) -> Settings {
        let entropy = if self.entropy { Entropy::Whole } else { Entropy::Off };
        Settings::default().with(|it| {
            it.shards = self.shards;
            it.lora_rank = self.lora_rank;
            it.forward_tokens = self.tokens.unwrap_or(0);
            it.backward_tokens = self.tokens.unwrap_or(0);
            it.micro_batches = self.micro_batches.unwrap_or(1);
            it.checkpointing = !self.no_checkpointing;
            it.reshard_after_forward = !self.no_reshard;
            it.logprob = match self.logprob {
                LogprobKind::Fused => Logprob::Fused,
                LogprobKind::LogSoftmax => Logprob::LogSoftmax,
                LogprobKind::Chunked => Logprob::Chunked,
            };
            it.forward_entropy = entropy;
            it.backward_entropy = entropy;
        })
    }
}

struct Inspection<'a> {
    args: &'a Args,
    model: Architecture,
    lora_parameters: u64,
    found: Footprint,
}

/// The peaks are there only with `--tokens`.
#[derive(Serialize)]
struct InspectReport<'a> {
    model_type: &'a str,
    parameters: u64,
    lora_parameters: u64,
    backbone: &'a str,
    shard_bytes: Bytes,
    forward_peak_bytes: Option<Bytes>,
    train_peak_bytes: Option<Bytes>,
    forward_terms: Option<TermsReport>,
    train_terms: Option<TermsReport>,
    approximate: bool,
    notes: Vec<String>,
}

/// A peak, as the bytes of each term under its name.
struct TermsReport(Peak);

impl Serialize for TermsReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let key = |term: Term| term.to_string().replace([' ', '-'], "_");
        serializer.collect_map(Term::IN_FOOTPRINT.iter().map(|&term| (key(term), self.0[term])))
    }
}

impl Inspection<'_> {
    fn report(&self) -> InspectReport<'_> {
        let forward = self.args.tokens.map(|_| self.found.forward);
        let train = self.args.tokens.map(|_| self.found.train());
        InspectReport {
            model_type: &self.model.model_type,
            parameters: self.model.parameters(),
            lora_parameters: self.lora_parameters,
            backbone: &self.model.backbone,
            shard_bytes: self.found.sizes.weights.shard,
            forward_peak_bytes: forward.map(|peak| peak.total()),
            train_peak_bytes: train.map(|peak| peak.total()),
            forward_terms: forward.map(TermsReport),
            train_terms: train.map(TermsReport),
            approximate: self.found.approximate,
            notes: self.notes(),
        }
    }

    fn text(&self) -> String {
        let name = self.args.model.escape_debug();
        let kind = self.model.model_type.escape_debug();
        let mut lines = vec![format!("{BOLD}{name}{BOLD:#} ({kind})")];
        lines.extend(self.facts().into_iter().map(|(label, fact)| format!("  {label:12}{fact}")));
        lines.push(String::new());
        match self.args.tokens {
            Some(tokens) => lines.extend(self.peaks(tokens)),
            None => lines.push("Add --tokens N for the peak memory of a pass.".to_owned()),
        }
        lines.extend(self.notes().iter().map(|note| format!("{BOLD}note{BOLD:#}: {note}")));
        lines.join("\n") + "\n"
    }

    fn facts(&self) -> Vec<(&'static str, String)> {
        let model = &self.model;
        let Args { shards, lora_rank, .. } = *self.args;
        let sizes = model.dimensions;
        let weights = self.found.sizes.weights;
        let tied = if model.ties.is_empty() { "" } else { ", with the head tied to the embedding" };
        let towers = model.units.iter().filter(|unit| unit.kind == UnitKind::Tower).count();
        let padding = weights.shard * u64::from(shards) - weights.whole;
        let tensors = model.tensors().count();
        let backbone = model.backbone.escape_debug();
        let mut facts = vec![
            ("parameters", format!("{} in {tensors} tensors{tied}", grouped(model.parameters()))),
            ("backbone", format!("{backbone}: {} layers, {} wide", sizes.layers, sizes.hidden)),
            ("heads", format!("{}, and {} in the KV cache", sizes.heads, sizes.kv_heads)),
            ("vocabulary", grouped(sizes.vocabulary)),
        ];
        if sizes.experts > 0 {
            facts.push(("experts", sizes.experts.to_string()));
        }
        if towers > 0 {
            facts.push(("towers", format!("{towers} blocks outside the backbone")));
        }
        let half = Dtype::Bf16.bytes(model.parameters());
        facts.push(("whole", format!("{} in fp32, {half} in bf16", weights.whole)));
        if shards > 1 {
            let mut shard = format!("{} in fp32 on each of {shards} ranks", weights.shard);
            if padding > Bytes::ZERO {
                shard += &format!(", with {padding} of padding in all");
            }
            facts.push(("shard", shard));
        }
        if lora_rank > 0 {
            let parameters = grouped(self.lora_parameters);
            facts.push(("adapter", format!("{parameters} parameters at rank {lora_rank}")));
        }
        facts
    }

    fn peaks(&self, tokens: u64) -> Vec<String> {
        let forward = self.found.forward;
        let train = self.found.train();
        let cell =
            |bytes: Bytes| if bytes > Bytes::ZERO { bytes.to_string() } else { "-".to_owned() };
        let row = |label: &str, forward: &str, train: &str| {
            format!("  {label:22}{forward:>12}{train:>12}")
        };
        let mut lines = vec![
            format!(
                "{BOLD}Peak under PyTorch FSDP2{BOLD:#} at {} tokens, fp32 weights, bf16 compute",
                grouped(tokens)
            ),
            row("", "forward", "train step"),
        ];
        let held = Term::IN_FOOTPRINT
            .iter()
            .copied()
            .filter(|&term| forward[term] + train[term] > Bytes::ZERO);
        lines.extend(
            held.map(|term| row(&term.to_string(), &cell(forward[term]), &cell(train[term]))),
        );
        lines.push(format!(
            "{BOLD}{}{BOLD:#}",
            row("total", &cell(forward.total()), &cell(train.total()))
        ));
        lines.push(String::new());
        lines.push(format!(
            "Forward peaks {}. A train step peaks {}.",
            forward.moment, train.moment
        ));
        lines.push(
            "These are live tensors, without the CUDA context or the allocator's cache.".to_owned(),
        );
        lines
    }

    fn notes(&self) -> Vec<String> {
        let Architecture { defaulted, quantization, approximate, .. } = &self.model;
        let absent = (!defaulted.is_empty()).then(|| {
            format!("the config lacks {}, so transformers' defaults apply", defaulted.join(", "))
        });
        let quantised = quantization.as_ref().map(|method| {
            format!("the checkpoint is quantised ({method:?}); these sizes are for plain weights")
        });
        let estimated = (*approximate && self.args.tokens.is_some())
            .then(|| "activations are approximate for this architecture".to_owned());
        [absent, quantised, estimated].into_iter().flatten().collect()
    }
}

/// `1234567` as `1,234,567`.
fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}
