//! Tells a launch from a job file, and its arguments from ours.

use std::ffi::OsString;
use std::path::Path;

use shardlock_launch::logs::is_log;
use shardlock_launch::read;
use shardlock_model::spelling::{Tolerance, nearest};

use super::inputs::has_journals;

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
    is_argument(input) || read::is_launch(input) || is_log(input) || has_journals(input)
}

/// The command line, with the input and the launch's own arguments moved behind `--`, so that a
/// framework's flags can stand among ours.
pub(crate) fn sorted_arguments(mut cli: clap::Command, all: Vec<OsString>) -> Vec<OsString> {
    cli.build();
    let mut words = all.iter().enumerate().skip(1);
    let Some((position, name)) = words.find(|(_, word)| *word != "--json") else { return all };
    let takes_launch = name == "check" || name == "plan";
    let Some(command) = cli.find_subcommand(name).filter(|_| takes_launch) else { return all };

    let (start, words) = all.split_at(position + 1);
    [start, &sorted_words(command, words.to_vec())].concat()
}

/// The same, for the words that follow `check` or `plan`, which is the `command`.
pub(crate) fn sorted_words(command: &clap::Command, all: Vec<OsString>) -> Vec<OsString> {
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    let mut words = all.iter().cloned();
    while let Some(word) = words.next() {
        let text = word.to_string_lossy().into_owned();
        if text == "--" {
            theirs.extend(words.by_ref());
        } else if let Some(argument) = own_argument(command, &text) {
            ours.push(word);
            if argument.get_action().takes_values() && !text.contains('=') {
                ours.extend(words.next());
            }
        } else if text == "-h" {
            ours.push(word);
        } else {
            theirs.push(word);
        }
    }
    if ours.iter().any(|word| word == "--all") {
        let paths = if theirs.is_empty() { vec![".".into()] } else { theirs };
        return [ours, vec!["--".into()], paths].concat();
    }
    // With `--log FILE` alone, that file is the input.
    if theirs.is_empty() {
        let after_flag = ours.iter().skip_while(|word| *word != "--log").nth(1).cloned();
        let attached = ours.iter().find_map(|word| word.to_str()?.strip_prefix("--log="));
        theirs.extend(after_flag.or(attached.map(OsString::from)));
    }
    let is_for_launches = |word: &OsString| {
        ["--from", "--log"].iter().any(|it| word.to_string_lossy().starts_with(it))
    };
    let has_launch_flag = ours.iter().any(is_for_launches);
    let is_for_launch = theirs.first().is_some_and(|input| {
        has_launch_flag || !input.to_string_lossy().starts_with('-') && is_launch(input.as_ref())
    });
    if is_for_launch { [ours, vec!["--".into()], theirs].concat() } else { all }
}

/// The flag of ours that `word` is, or is a slip for. A slip stays ours, for clap to name.
fn own_argument<'a>(command: &'a clap::Command, word: &str) -> Option<&'a clap::Arg> {
    let flag = word.strip_prefix("--")?.split('=').next()?;
    // Our flags of one word are too short to tell a slip from a framework's own flag.
    let is_like = |long: &str| {
        let is_cut_short = flag.contains('-') && long.starts_with(flag);
        let is_slip = long.contains('-') && nearest(flag, [long], Tolerance::Hint).is_some();
        flag == long || is_cut_short || is_slip
    };
    command.get_arguments().find(|argument| argument.get_long().is_some_and(is_like))
}
