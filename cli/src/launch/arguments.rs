//! Tells a launch from a job file, and its arguments from ours.

use std::ffi::OsString;
use std::path::Path;

use shardlock_launch::read;

/// Whether the word in the place of a file begins a command, or a program's arguments.
pub(super) fn is_argument(word: &Path) -> bool {
    let text = word.to_string_lossy();
    let commands = ["python", "torchrun", "accelerate", "deepspeed", "uv", "ray"];
    let is_command = commands
        .into_iter()
        .chain(shardlock_launch::tools())
        .any(|command| text.trim_end_matches(|c: char| c == '.' || c.is_ascii_digit()) == command);
    !word.is_file() && (is_command || text.starts_with('-') || text.contains('='))
}

pub(super) fn is_launch(input: &Path) -> bool {
    is_argument(input) || read::is_launch(input)
}

/// The command line, with the input and the launch's own arguments moved behind `--`, so that a
/// framework's flags can stand among ours.
pub(crate) fn sorted_arguments(mut cli: clap::Command, all: Vec<OsString>) -> Vec<OsString> {
    cli.build();
    let position =
        all.iter().skip(1).position(|word| word != "--json").map_or(0, |index| index + 1);
    let name = all.get(position).filter(|name| *name == "check" || *name == "plan");
    let Some(command) = name.and_then(|name| cli.find_subcommand(name)) else { return all };
    let (mut ours, mut theirs) =
        (all.iter().take(position + 1).cloned().collect::<Vec<_>>(), Vec::new());
    let mut words = all.iter().skip(position + 1).cloned();
    while let Some(word) = words.next() {
        let text = word.to_string_lossy().into_owned();
        let flag = text.strip_prefix("--").map(|flag| flag.split('=').next().unwrap_or(flag));
        // A slip in one of our flags stays ours, for clap to name.
        let is_like = |long: &str| {
            flag.is_some_and(|flag| {
                flag == long || long.contains('-') && strsim::osa_distance(flag, long) <= 2
            })
        };
        match command.get_arguments().find(|argument| argument.get_long().is_some_and(is_like)) {
            _ if text == "--" => theirs.extend(words.by_ref()),
            Some(argument) => {
                let takes_next = argument.get_action().takes_values() && !text.contains('=');
                ours.extend([word].into_iter().chain(words.by_ref().take(takes_next.into())));
            }
            None if text == "-h" => ours.push(word),
            None => theirs.push(word),
        }
    }
    let names_framework = ours.iter().any(|word| word.to_string_lossy().starts_with("--from"));
    let is_for_launch = theirs.first().is_some_and(|input| {
        names_framework || !input.to_string_lossy().starts_with('-') && is_launch(input.as_ref())
    });
    if is_for_launch { [ours, vec!["--".into()], theirs].concat() } else { all }
}
