//! Reading a launch as people write it: a shell script, Python, a configuration file or bare
//! arguments.
//!
//! Nothing is ever executed. [`Launch::read`] finds the programs that would run. Each [`Invocation`]
//! then gives its arguments as [`Settings`], in the style that its framework reads them:
//! [`Invocation::hydra`] or [`Invocation::flags`]. Only the reader of Python knows a framework:
//! [`Invocation::trainer`] gives the settings of a script that builds one of TRL's trainers.

mod command;
mod error;
mod files;
mod flags;
mod gpus;
mod hydra;
mod interpolate;
mod logged;
mod python;
pub(crate) mod secrets;
mod server;
mod settings;
mod setup;
mod shell;
mod yaml;

use std::collections::BTreeMap;
use std::path::Path;

pub use command::Invocation;
pub use error::{LaunchError, Origin, Unknown};
pub(crate) use flags::{Grammar, Spelling, Takes};
pub use gpus::{UnknownGpu, gpu_memory, gpu_names};
pub use hydra::Composed;
pub use interpolate::Interpolation;
pub use python::Python;
pub use secrets::masked;
pub use settings::{Setting, Settings, Value};
pub(crate) use setup::Setup;

use command::{Command, Word};
use error::Limit;
use files::{Companions, Text};

/// An argument that shows which commands a script passes its own arguments to.
const PROBE: &str = "shardlock.probe=1";

/// The variables that a launch is given. The process's own are never read.
pub type Environment = BTreeMap<String, String>;

/// What a launch would run.
#[derive(Clone, Debug, Default)]
pub struct Launch {
    /// Every run of a Python program or of a tool, in order.
    pub invocations: Vec<Invocation>,
    /// What had to be assumed, in words.
    pub assumptions: Vec<String>,
    /// The variables that the script asks for and was not given.
    pub unset: Vec<String>,
    /// Where the script exits before its end, and the last thing that it prints.
    pub exit: Option<(Origin, String)>,
}

impl Launch {
    /// Reads a script, a notebook, or a YAML or JSON file, with `arguments` after its name.
    ///
    /// `tools` are the commands, such as `swift`, that run a program without naming Python.
    pub fn read(
        path: &Path,
        arguments: &[String],
        environment: &Environment,
        tools: &[&str],
    ) -> Result<Self, LaunchError> {
        if python::is_python(path) {
            return Self::python(path, arguments, environment, tools);
        }
        let file = Text::read(path)?;
        file.refuse_empty()?;
        let companions = Companions::beside(path);
        if !is_config(&file.path) {
            let launch = Self::script(&file, arguments, environment, &companions, tools);
            return launch.map_err(|error| file.blame(error));
        }
        let command = Command { companions, ..typed(arguments, environment) };
        let mut invocation = command.split(0, 0, String::new(), Origin::at(&file.path, 0));
        invocation.config = Some(yaml::parse(&file)?);
        invocation.forwards_arguments = false;
        Ok(Self { invocations: vec![invocation], ..Self::default() })
    }

    /// Takes a whole command, or only a program's arguments, from shardlock's own command line.
    pub fn from_arguments(arguments: &[String], environment: &Environment, tools: &[&str]) -> Self {
        let command = typed(arguments, environment);
        let is_bare =
            arguments.first().is_none_or(|first| is_setting(first) && !is_variable(first));
        let whole = if is_bare { None } else { command.invocation(tools) };
        let invocation =
            whole.unwrap_or_else(|| command.split(0, 0, String::new(), Origin::CommandLine));
        Self { invocations: invocation.reading_python(), ..Self::default() }
    }

    /// Settings among `arguments` are appended to each program, whether or not the script would
    /// pass them on, so that a change can be tried without editing it.
    fn script(
        file: &Text,
        arguments: &[String],
        environment: &Environment,
        companions: &Companions,
        tools: &[&str],
    ) -> Result<Self, LaunchError> {
        let run =
            |arguments: &[String]| shell::trace(file, arguments, environment, companions, tools);
        let first_setting = arguments.iter().take_while(|word| !is_setting(word)).count();
        let (mut own, mut appended) = arguments.split_at(first_setting);
        if appended.first().is_some_and(|first| first.starts_with('-')) {
            let (with_flags, overrides) =
                arguments.split_at(arguments.iter().take_while(|word| !is_override(word)).count());
            if run(with_flags)?.parses_arguments {
                own = with_flags;
                appended = overrides;
            }
        }
        let trace = run(own)?;
        // A command takes the script's arguments if one more of them turns up at its end.
        let mut probed = Vec::new();
        if file.content.contains(['@', '*']) {
            probed = run(&[own, &[PROBE.to_owned()]].concat()).unwrap_or_default().commands;
        }
        let mut invocations: Vec<Invocation> = Vec::new();
        for (index, command) in trace.commands.iter().enumerate() {
            let Some(invocation) = command.invocation(tools) else { continue };
            let forwards_arguments =
                probed.get(index).is_some_and(|probed| adds_only_probe(command, probed));
            let run = Invocation { forwards_arguments, ..invocation.appending(appended) };
            // Each reading of Python has its own limit on work, so their number has one too.
            let read = invocations.iter().filter(|run| run.python() != Python::Unread).count();
            Limit::SCRIPTS.check(read, &run.origin)?;
            invocations.extend(run.reading_python());
        }
        if let Some(at) = trace.endless.filter(|_| invocations.is_empty()) {
            return Err(Limit::ROUNDS.exceeded(&at));
        }
        Ok(Self {
            invocations,
            assumptions: trace.assumptions.into_iter().collect(),
            unset: trace
                .unset
                .into_iter()
                .filter(|name| !name.starts_with(|c: char| c.is_ascii_digit()))
                .collect(),
            exit: trace.exit,
        })
    }
}

/// Reads a YAML or JSON file that is no launch.
pub(crate) fn read_table(path: &Path) -> Result<Settings, LaunchError> {
    yaml::parse(&Text::read(path)?)
}

/// Whether the file is a launch, and not a job file. It goes by the ending, and without a telling
/// one by whether the text has a job file's tables.
pub fn is_launch(path: &Path) -> bool {
    let ending = path.extension().map(|ending| ending.to_string_lossy().to_lowercase());
    match ending.as_deref() {
        Some("toml") => false,
        Some("sh" | "bash" | "slurm" | "sbatch" | "yaml" | "yml" | "json" | "py" | "ipynb") => true,
        // Only a plain file can be read twice.
        _ if !path.is_file() => false,
        _ => Text::read(path).is_ok_and(|file| {
            let text = file.content.replace([' ', '\t'], "");
            !["[cluster]", "[models", "cluster.gpus="].iter().any(|sign| text.contains(sign))
        }),
    }
}

fn adds_only_probe(command: &Command, probed: &Command) -> bool {
    let expected = command.words.iter().map(|word| word.text.as_str()).chain([PROBE]);
    expected.eq(probed.words.iter().map(|word| &word.text))
}

fn typed(arguments: &[String], environment: &Environment) -> Command {
    Command {
        words: arguments.iter().map(|argument| Word::typed(argument)).collect(),
        environment: environment
            .iter()
            .map(|(name, value)| (name.clone(), Word::typed(value)))
            .collect(),
        companions: Companions::default(),
    }
}

fn is_config(path: &str) -> bool {
    [".yaml", ".yml", ".json"].iter().any(|ending| path.to_ascii_lowercase().ends_with(ending))
}

fn is_setting(word: &str) -> bool {
    word.starts_with('-') || is_override(word)
}

fn is_variable(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_uppercase())
}

fn is_override(word: &str) -> bool {
    let is_key = |key: &str| {
        key.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && key.chars().all(|c| c.is_ascii_alphanumeric() || "_.-@/".contains(c))
    };
    word.trim_start_matches(['+', '~']).split_once('=').is_some_and(|(key, _)| is_key(key))
}
