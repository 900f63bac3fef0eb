//! This package is the `shardlock` command. Its library is there only for the Python package to
//! carry the command, and may change in any release. To embed shardlock, use `shardlock-core` or
//! `shardlock-gpu`.

#![forbid(unsafe_code)]

mod backend;
mod check;
mod completions;
mod doctor;
#[doc(hidden)]
pub mod embedded;
mod explain;
mod explore;
mod export;
mod input;
mod inspect;
mod launch;
mod output;
mod plan;
mod rehearse;
mod replay;
mod report;
mod repository;

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, Parser, Subcommand};

use output::{BadInput, Outcome, printable};

const EXAMPLES: &str = "\
Examples, from a checkout:
  shardlock check examples/adam-state.toml    # fails
  shardlock plan examples/grpo-verl.sh --gpu h100 --from verl@0.6
  shardlock rehearse examples/smollm2-ppo.toml
  shardlock inspect Qwen/Qwen2.5-7B --shards 8 --tokens 4096
  shardlock explain unsharded-reload

Exit status: 0 for ok and at-risk, 1 for fails (and at-risk with --strict), 2 for bad input.";

/// An interlock for model placement in RL post-training.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object instead of the report
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Say whether a job will run, and how much memory each phase takes
    Check(check::Args),
    /// Write the cheapest safe schedule for a job
    Plan(plan::Args),
    /// Run a job's moves on real weights, and verify every byte
    Rehearse(rehearse::Args),
    /// Give a model's parameters, shard sizes and peak memory
    Inspect(inspect::Args),
    /// Turn a checkpoint into a Hugging Face folder or a PEFT adapter
    Export(export::Args),
    /// Try other orders of a job's moves, and count the safe ones
    Explore(explore::Args),
    /// Check a recorded run again, and find where its ranks diverge
    Replay(replay::Args),
    /// Describe a rule, or list them all
    Explain(explain::Args),
    /// Test and time this machine's GPUs
    Doctor(doctor::Args),
    /// Print the script that completes this command in a shell
    Completions(completions::Args),
}

impl Cli {
    fn read(arguments: Vec<OsString>) -> Result<Self, clap::Error> {
        Self::try_parse_from(launch::sorted_arguments(Self::command(), arguments))
    }
}

impl Command {
    fn run(self) -> Outcome {
        match self {
            Self::Check(args) => check::run(&args),
            Self::Inspect(args) => inspect::run(&args),
            Self::Plan(args) => plan::run(&args),
            Self::Rehearse(args) => rehearse::run(&args),
            Self::Export(args) => export::run(&args),
            Self::Explore(args) => explore::run(&args),
            Self::Replay(args) => replay::run(&args),
            Self::Explain(args) => explain::run(&args),
            Self::Doctor(args) => doctor::run(&args),
            Self::Completions(args) => completions::run(&args, Cli::command()),
        }
    }
}

/// Runs a command line, the program's name first, and returns its exit status.
#[doc(hidden)]
pub fn run(arguments: Vec<OsString>) -> u8 {
    let wants_json = arguments.iter().any(|argument| argument == "--json");
    match Cli::read(arguments) {
        Ok(Cli { command, json }) => output::finish(command.run(), json),
        Err(error) if wants_json && error.use_stderr() => {
            let message = error.to_string();
            let message = message.trim_start_matches("error: ").trim_end();
            output::finish(Err(BadInput::new(message)), true)
        }
        // There is nowhere left to report a failure to write these.
        Err(error) if error.use_stderr() => {
            let _ = write!(anstream::stderr(), "{}", printable(&error.render().ansi().to_string()));
            2
        }
        Err(help) => {
            let _ = help.print();
            0
        }
    }
}
