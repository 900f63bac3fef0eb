//! Other shells that a script starts: `bash -c TEXT`, `bash FILE`, `./FILE` and `bash <<END`.

use std::sync::Arc;

use super::simple::Streams;
use super::state::Field;
use super::{Result, Shell};
use crate::read::command::program;

/// Commands that run the rest of their words as a command.
const PREFIXES: [&str; 9] =
    ["env", "nice", "nohup", "setsid", "srun", "stdbuf", "sudo", "time", "timeout"];
/// The options of a shell that take the next word.
const OPTIONS_WITH_VALUES: [&str; 2] = ["--rcfile", "--init-file"];

/// Where a child shell takes its commands from.
enum Commands<'a> {
    Text(&'a str),
    File(String),
}

/// Whether an exported variable reaches the command of `words`, past any `env -i` or `env -u NAME`.
pub(super) fn passed_by_env(words: &[Field]) -> impl Fn(&str) -> bool + use<> {
    let mut rest =
        words.iter().map(|word| word.text.as_str()).skip_while(|it| *it != "env").skip(1);
    let (mut keeps_any, mut removed) = (true, Vec::new());
    while let Some(option) = rest.next().filter(|word| word.starts_with('-')) {
        match option {
            "-" | "-i" | "--ignore-environment" => keeps_any = false,
            "-u" | "--unset" => removed.extend(rest.next().map(String::from)),
            _ => {
                let name = option.strip_prefix("--unset=").or(option.strip_prefix("-u"));
                removed.extend(name.map(String::from));
            }
        }
    }
    move |name| keeps_any && !removed.iter().any(|it| it == name)
}

/// Where the words of a child shell begin, after the shell's own name if that is written.
fn start_of_child(words: &[Field]) -> Option<usize> {
    let is_shell = |word: &Field| matches!(word.text.rsplit('/').next(), Some("bash" | "sh"));
    let is_script = |word: &Field| word.text.ends_with(".sh") && !word.text.contains('=');
    let first = words.first()?;
    let searched = if PREFIXES.contains(&first.text.as_str()) { words.len() } else { 1 };
    let before_python = words.iter().take(searched).take_while(|it| !it.text.ends_with(".py"));
    let script = || before_python.clone().position(is_script);
    words.iter().position(is_shell).map(|shell| shell + 1).or_else(script)
}

impl Shell {
    /// Whether the last of `words` is only a value, as in `train.py --agent bash`. A program starts
    /// a shell only after `--`.
    fn is_argument_of_program(&self, words: &[Field]) -> bool {
        let [before @ .., _] = words else { return false };
        let tools: Vec<&str> = self.tools.iter().map(String::as_str).collect();
        let before: Vec<_> = before.iter().map(|field| self.word(field)).collect();
        before.iter().all(|word| word.text != "--") && program(&before, &tools).is_some()
    }

    /// Follows a child shell, behind any launcher. Returns whether `words` start one that is known.
    pub(super) fn run_child(&mut self, words: &[Field], streams: &Streams) -> Result<bool> {
        let Some(start) = start_of_child(words) else { return Ok(false) };
        let (launcher, mut rest) = words.split_at(start);
        if self.is_argument_of_program(launcher) {
            return Ok(false);
        }
        let (mut is_inline, mut reads_input) = (false, false);
        while let Some((option, after)) =
            rest.split_first().filter(|it| it.0.text.starts_with(['-', '+']))
        {
            let letters = Some(option.text.as_str()).filter(|it| !it.starts_with("--"));
            let has = |letter| letters.is_some_and(|letters| letters.contains(letter));
            is_inline |= has('c');
            reads_input |= has('s');
            let has_value = has('o') || has('O') || OPTIONS_WITH_VALUES.contains(&&*option.text);
            rest = after.get(usize::from(has_value)..).unwrap_or_default();
        }
        let (commands, arguments) = match (rest, &streams.input) {
            // The first word after the text is `$0`.
            ([text, more @ ..], _) if is_inline => {
                (Commands::Text(&text.text), more.get(1..).unwrap_or_default())
            }
            ([file, more @ ..], _) if !reads_input => {
                (Commands::File(self.shown(&file.text)), more)
            }
            (_, Some(input)) => (Commands::Text(input), rest),
            _ => return Ok(false),
        };
        if matches!(&commands, Commands::File(name) if !self.companions.has(name)) {
            return Ok(false);
        }
        let outer = Arc::clone(&self.script);
        let is_passed = passed_by_env(launcher);
        self.subshell(|shell| {
            shell
                .state
                .variables
                .retain(|name, variable| variable.exported && (is_passed(name) || name == "PWD"));
            for (name, value) in launcher.iter().filter_map(|word| word.text.split_once('=')) {
                shell.set(name, value.to_owned());
                shell.state.variable(name).exported = true;
            }
            shell.state.arguments = arguments.into();
            match &commands {
                Commands::Text(text) => shell.run_inline(text),
                Commands::File(name) => {
                    let file = shell.companions.read(name, &shell.at)?;
                    shell.script = Arc::clone(&file.path);
                    shell.run_file(&file)
                }
            }
        })?;
        self.script = outer;
        Ok(true)
    }
}
