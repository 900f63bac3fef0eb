//! `shardlock completions`

use clap::builder::PossibleValuesParser;
use clap_complete::Shell;
use serde::Serialize;
use shardlock_core::Rule;

use crate::output::{Answer, Outcome};

const EXAMPLES: &str = "\
Examples:
  source <(shardlock completions bash)    # in ~/.bashrc
  shardlock completions zsh > ~/.zfunc/_shardlock    # a folder in $fpath
  shardlock completions fish > ~/.config/fish/completions/shardlock.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The shell to write the script for
    shell: Shell,
}

#[derive(Serialize)]
struct CompletionsReport {
    script: String,
}

pub(crate) fn run(args: &Args, cli: clap::Command) -> Outcome {
    // `explain` itself takes any word, so that it can answer a slip with a suggestion.
    let rules = PossibleValuesParser::new(Rule::ALL.iter().map(|rule| rule.name()));
    let mut cli =
        cli.mut_subcommand("explain", |it| it.mut_args(|arg| arg.value_parser(rules.clone())));
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "shardlock", &mut script);
    let script = String::from_utf8(script)?;
    Answer::new(script.clone(), &CompletionsReport { script }, false)
}
