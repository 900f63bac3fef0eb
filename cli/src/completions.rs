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
    let cli =
        cli.mut_subcommand("explain", |it| it.mut_args(|arg| arg.value_parser(rules.clone())));
    // These flags take more spellings than a list can have.
    let selections = shardlock_launch::selections().into_iter().map(|name| &*name.leak());
    let lists = [
        ("gpu", PossibleValuesParser::new(shardlock_launch::read::gpu_names())),
        ("from", PossibleValuesParser::new(selections)),
    ];
    let with_values = |arg: clap::Arg| match lists.iter().find(|it| arg.get_long() == Some(it.0)) {
        Some((_, values)) => arg.value_parser(values.clone()),
        None => arg,
    };
    let mut cli = cli.mut_subcommands(|command| command.mut_args(with_values));
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "shardlock", &mut script);
    let script = String::from_utf8(script)?;
    Answer::new(script.clone(), &CompletionsReport { script }, false)
}
