//! The `shardlock` command.

#![forbid(unsafe_code)]

mod check;
mod doctor;
mod explain;
mod input;
mod inspect;
mod launch;
mod launch_report;
mod output;
mod plan;
mod rehearse;
mod report;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use output::Outcome;

const EXAMPLES: &str = "\
Examples:
  shardlock check examples/adam-state.toml
  shardlock check run_grpo.sh --gpu h100
  shardlock check job.toml cluster.gpus=16 --html report.html
  shardlock plan job.toml --gpu h100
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
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Say whether a job will run, and how much memory each phase takes
    Check(check::Args),
    /// Give a model's parameters, shard sizes and peak memory
    Inspect(inspect::Args),
    /// Write the cheapest safe schedule for a job
    Plan(plan::Args),
    /// Run a job's moves on real weights, and verify every byte
    Rehearse(rehearse::Args),
    /// Describe a rule, or list them all
    Explain(explain::Args),
    /// Test and time this machine's GPUs
    Doctor(doctor::Args),
}

fn main() -> ExitCode {
    let Cli { command, json } = Cli::parse_from(launch::sorted_arguments(Cli::command()));
    let outcome: Outcome = match command {
        Command::Check(args) => check::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Plan(args) => plan::run(&args),
        Command::Rehearse(args) => rehearse::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Doctor(args) => doctor::run(&args),
    };
    output::finish(outcome, json)
}
