//! `shardlock export`

use std::path::{Path, PathBuf};

use serde::Serialize;
use shardlock_core::Bytes;
use shardlock_gpu::checkpoint::{Export, Exported};
use shardlock_job::file::Memory;
use shardlock_job::source::{Source, SourceError, show_progress};
use shardlock_model::Dtype;

use crate::output::{Answer, BadInput, Outcome, inert};

/// What a model on the hub may have beside its config and weights.
const COMPANIONS: [&str; 11] = [
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
];

const EXAMPLES: &str = "\
Examples:
  shardlock export run/actor my-model --base HuggingFaceTB/SmolLM2-135M-Instruct --dtype bf16
  shardlock export lora-run/actor my-adapter --base HuggingFaceTB/SmolLM2-135M-Instruct --lora-alpha 32";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A checkpoint, or one model's folder of them for the newest
    checkpoint: PathBuf,
    /// The folder to create
    #[arg(value_name = "FOLDER")]
    to: PathBuf,
    /// The model that training started from: a folder or a hub id
    #[arg(long, value_name = "MODEL")]
    base: String,
    /// fp32, bf16 or fp16 [default: the checkpoint's]
    #[arg(long)]
    dtype: Option<Dtype>,
    /// For an adapter, the alpha that it was trained with
    #[arg(long, value_name = "ALPHA")]
    lora_alpha: Option<f64>,
    /// The largest weight file, such as 2GB [default: 5GB]
    #[arg(long, value_name = "SIZE")]
    file_size: Option<Memory>,
}

#[derive(Serialize)]
struct ExportReport {
    checkpoint: String,
    folder: String,
    kind: &'static str,
    dtype: Dtype,
    bytes: Bytes,
}

pub(crate) fn run(args: &Args) -> Outcome {
    // The `config.json` beside such a file may be another model's.
    if Path::new(&args.base).is_file() && !Path::new(&args.base).ends_with("config.json") {
        let error =
            BadInput::new(format!("--base needs a model's folder, and {} is a file", args.base));
        return Err(
            error.help("put it in a folder as config.json, with the tokenizer if there is one")
        );
    }
    let source = Source::new(&args.base, Path::new(""))?;
    let mut progress = show_progress();
    let architecture = source.architecture()?;
    let config = source.file("config.json", &mut progress)?;
    for name in COMPANIONS {
        match source.file(name, &mut progress) {
            Ok(_) | Err(SourceError::MissingFile { .. } | SourceError::Offline { .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let base = std::path::absolute(config)?.with_file_name("");
    let mut export = Export::new(&architecture, &base);
    export.dtype = args.dtype;
    export.lora_alpha = args.lora_alpha;
    export.file_bytes = args.file_size.map_or(export.file_bytes, |Memory(bytes)| bytes);
    if !Path::new(&args.base).exists() {
        export.base_name.clone_from(&args.base);
    }
    let exported = export.write(&args.checkpoint, &args.to)?;
    let from = exported.checkpoint.display().to_string();
    let to = args.to.display().to_string();
    let kind = if exported.is_adapter { "adapter" } else { "model" };
    let [shown_from, shown_to] = [&from, &to].map(|path| inert(path).replace('\n', "\u{fffd}"));
    let text = format!(
        "wrote the {kind} in {shown_from} to {shown_to}: {} of {}\n",
        exported.bytes, exported.dtype
    );
    let Exported { dtype, bytes, .. } = exported;
    Answer::new(text, &ExportReport { checkpoint: from, folder: to, kind, dtype, bytes }, false)
}
