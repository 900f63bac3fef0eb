//! Downloads a model's weights, checks them against its config, and prints its folder.
//!
//! `cargo run -p shardlock-job --example fetch -- HuggingFaceTB/SmolLM2-135M-Instruct [FILE...]`

use std::path::Path;
use std::process::ExitCode;

use shardlock_job::source::{Source, SourceError, show_progress};

fn fetch(model: &str, files: &[String]) -> Result<(), SourceError> {
    let source = Source::new(model, Path::new("."))?;
    let mut progress = show_progress();
    let config = source.file("config.json", &mut progress)?;
    source.checkpoint(&source.architecture()?, &mut progress)?;
    for file in files {
        source.file(file, &mut progress)?;
    }
    println!("{}", config.parent().unwrap_or(&config).display());
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match arguments.split_first() {
        Some((model, files)) => fetch(model, files).map_err(|error| error.to_string()),
        None => Err("name a model".to_owned()),
    };
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::from(2), |()| ExitCode::SUCCESS)
}
