//! Finding the program that a command runs, behind its launchers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::error::{LaunchError, Origin, Unknown};
use super::files::Companions;
use super::python::Script;
use super::settings::{Setting, Settings, Value};
use super::{flags, yaml};

/// Commands that may name a program without running it.
const NOT_LAUNCHERS: &str = "cat chmod command cp curl git grep kill ln ls mkdir mv pgrep pip pip3 \
                             pkill ps rm rsync scp sed tail tee touch type wget which";

/// Modules that only start another program.
const LAUNCHER_MODULES: [&str; 4] =
    ["torch.distributed.", "accelerate.commands.", "deepspeed.launcher.", "debugpy"];

pub(super) fn is_launcher(name: &str) -> bool {
    !NOT_LAUNCHERS.split_whitespace().any(|other| other == file_name(name))
}

fn is_launcher_module(name: &str) -> bool {
    LAUNCHER_MODULES.iter().any(|module| name.starts_with(module))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// One argument.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Word {
    /// With the source of each unknown part in its place.
    pub text: String,
    /// Where in `text` the first unknown part begins, and its cause.
    pub unknown: Option<(usize, Unknown)>,
    pub origin: Origin,
}

impl Word {
    pub(super) fn typed(text: &str) -> Self {
        Self { text: text.to_owned(), unknown: None, origin: Origin::CommandLine }
    }

    pub(super) fn known(&self) -> &str {
        let end = self.unknown.as_ref().map_or(self.text.len(), |(offset, _)| *offset);
        self.text.get(..end).unwrap_or_default()
    }

    /// The value that `text`, which is the end of this word, stands for.
    pub(super) fn value(&self, text: &str) -> Value {
        match &self.unknown {
            Some((_, unknown)) => Value::Unknown { text: text.into(), unknown: unknown.clone() },
            None => Value::Text(text.into()),
        }
    }

    /// Whether the word is nothing but a variable that is not set, which the shell drops.
    pub(super) fn vanishes(&self) -> bool {
        self.unknown.as_ref().is_some_and(|(_, cause)| cause.unset && cause.source == self.text)
    }

    /// The error for a word that is not a setting.
    pub(super) fn stray(&self, expected: &str) -> LaunchError {
        let at = self.origin.clone();
        let text = self.text.escape_debug();
        match &self.unknown {
            Some((_, Unknown { source, variable: None, .. })) => LaunchError::malformed(
                &at,
                format!(
                    "`{source}` stands for arguments that only a run could tell; write them out, \
                     or assign it to a variable and supply that with --env"
                ),
            ),
            Some((_, unknown)) => {
                LaunchError::Unknown { at, subject: "an argument".into(), unknown: unknown.clone() }
            }
            None if self.text.trim().is_empty() => LaunchError::malformed(
                &at,
                "a blank argument; remove any space after the backslash that ends the line",
            ),
            None => LaunchError::malformed(&at, format!("`{text}` is not {expected}")),
        }
    }
}

/// A command that a script would run.
#[derive(Clone, Debug, Default)]
pub(super) struct Command {
    pub words: Vec<Word>,
    pub environment: BTreeMap<String, Word>,
    pub companions: Companions,
}

/// One run of a program.
#[derive(Clone, Debug)]
pub struct Invocation {
    /// A module (`verl.trainer.main_ppo`), a script's path, or a tool and its subcommand
    /// (`swift rlhf`). Empty for a configuration file or bare arguments.
    pub program: String,
    /// Where the program is named.
    pub origin: Origin,
    /// The options of `torchrun`, `accelerate launch` and the like, with `_` for `-`.
    pub launcher: Settings,
    /// The variables that the program would see.
    pub environment: Settings,
    /// The configuration file that was given in place of a script.
    pub config: Option<Settings>,
    /// Whether arguments after the script's name would reach the program, last.
    pub forwards_arguments: bool,
    pub(super) launcher_words: Vec<Word>,
    pub(super) arguments: Vec<Word>,
    /// How many of the last `arguments` were given after the launch's name.
    pub(super) appended: usize,
    /// The program's first word, which may be a tool's path in an environment.
    pub(super) tool: Option<String>,
    pub(super) companions: Companions,
    /// The program's own file, if it is Python and has been read.
    pub(super) script: Option<Arc<Script>>,
}

/// The program among `words`: a module, a Python file, or one of `tools`. With its name come where
/// that begins, and how many words it takes.
pub(super) fn program(words: &[Word], tools: &[&str]) -> Option<(usize, usize, String)> {
    let found = words.iter().enumerate().find_map(|(index, word)| {
        let next = words.get(index + 1).map_or("", |next| next.text.as_str());
        let is_subcommand = next.starts_with(char::is_alphabetic)
            && !tools.contains(&next)
            && !["python", "torchrun", "accelerate"].iter().any(|name| next.starts_with(name));
        let is_module = next.contains('.') && !is_launcher_module(next);
        match word.text.as_str() {
            "-m" | "--module" if is_module => Some((index, 2, next.to_owned())),
            text if text.starts_with("-m")
                && text.contains('.')
                && !is_launcher_module(&text[2..]) =>
            {
                Some((index, 1, text[2..].into()))
            }
            text if text.ends_with(".py") && !text.contains('=') => Some((index, 1, text.into())),
            // A tool may be listed with its one subcommand, so that its bare name starts nothing.
            text if tools.contains(&file_name(text)) && is_subcommand
                || tools.iter().any(|it| it.split_once(' ') == Some((file_name(text), next))) =>
            {
                Some((index, 2, format!("{} {next}", file_name(text))))
            }
            _ => None,
        }
    });
    found.or_else(|| lone_module(words))
}

/// A module outside any package. Its overrides tell it from a tool such as `pip`.
fn lone_module(words: &[Word]) -> Option<(usize, usize, String)> {
    let runs_module = |pair: &[Word]| match pair {
        [python, flag] => file_name(&python.text).starts_with("python") && flag.text == "-m",
        _ => false,
    };
    let index = words.windows(2).position(runs_module)? + 1;
    let (module, arguments) = words.get(index + 1..)?.split_first()?;
    let sets_key = |word: &Word| {
        let key = word.text.split_once('=').map_or("", |(key, _)| key);
        key.contains('.') && super::is_override(word.known())
    };
    arguments.iter().any(sets_key).then(|| (index, 2, module.text.clone()))
}

impl Command {
    /// Splits the command at its program.
    pub(super) fn invocation(&self, tools: &[&str]) -> Option<Invocation> {
        let (start, length, program) = program(&self.words, tools)?;
        let origin = self.words.get(start)?.origin.clone();
        Some(self.split(start, start + length, program, origin))
    }

    pub(super) fn split(
        &self,
        start: usize,
        end: usize,
        program: String,
        origin: Origin,
    ) -> Invocation {
        let launcher_words = self.words.get(..start).unwrap_or_default().to_vec();
        let mut environment = Settings::default();
        for (name, word) in &self.environment {
            environment.set(name, word.value(&word.text), &word.origin);
        }
        for word in launcher_words.iter().filter(|word| !word.text.starts_with('-')) {
            if let Some((name, value)) = word.text.split_once('=') {
                environment.set(name, word.value(value), &word.origin);
            }
        }
        let launcher = flags::launcher_options(&launcher_words);
        environment.merge("", &ray_variables(&launcher));
        Invocation {
            program,
            origin,
            launcher,
            environment,
            config: None,
            forwards_arguments: true,
            launcher_words,
            arguments: self.words.get(end..).unwrap_or_default().to_vec(),
            appended: 0,
            tool: self.words.get(start).filter(|_| end > start).map(|word| word.text.clone()),
            companions: self.companions.clone(),
            script: None,
        }
    }
}

/// The variables that `ray job submit --runtime-env-json` gives a job.
fn ray_variables(launcher: &Settings) -> Settings {
    const OPTION: &str = "runtime_env_json";
    let mut parsed = launcher.clone();
    let mut cause = None;
    // A part that only a run could tell leaves the other variables known.
    if let Some(Setting { value: Value::Unknown { text, unknown }, origin }) = launcher.get(OPTION)
    {
        yaml::set_inline(&mut parsed, OPTION, text, origin);
        cause = Some(unknown);
    }
    let mut variables = Settings::default();
    for (key, Setting { value, origin }) in parsed.under("runtime_env_json.env_vars") {
        let value = match (value.written(), cause) {
            (Some(text), Some(unknown)) if text.contains(['$', '`']) => {
                Value::Unknown { text: text.into(), unknown: unknown.clone() }
            }
            _ => value.clone(),
        };
        variables.set(key.rsplit('.').next().unwrap_or(key), value, origin);
    }
    variables
}

impl Invocation {
    /// Whether the program is started through `launcher`, such as `accelerate`.
    pub fn is_launched_by(&self, launcher: &str) -> bool {
        self.launcher_words.iter().any(|word| file_name(&word.text).starts_with(launcher))
    }

    /// Whether an argument, or a key of the configuration file, begins with `key`.
    pub fn mentions(&self, key: &str) -> bool {
        let begins =
            |text: &str| text.trim_start_matches(['+', '-']).replace('-', "_").starts_with(key);
        self.arguments.iter().any(|word| begins(&word.text))
            || self.config.iter().flat_map(Settings::iter).any(|(name, _)| begins(name))
    }

    /// This run with more arguments at its end.
    #[must_use]
    pub(super) fn appending(&self, arguments: &[String]) -> Self {
        let mut longer = self.clone();
        longer.arguments.extend(arguments.iter().map(|argument| Word::typed(argument)));
        longer.appended += arguments.len();
        longer
    }

    /// Reads a YAML or JSON file that the launch names at `origin`.
    pub fn companion(&self, name: &str, origin: &Origin) -> Result<Settings, LaunchError> {
        yaml::parse(&self.companions.read(name, origin)?)
    }

    /// Where a file or folder that the launch names is on this machine.
    pub fn locate(&self, name: &str) -> Option<PathBuf> {
        self.companions.locate(name)
    }
}
