//! Finds the TRL trainers that a Python script or a notebook would build, without running it.
//!
//! [`parse`] makes [`syntax`] of the text, and a [`Reader`] follows that statement by statement.
//! What only a run could tell is carried along as an unknown value with its cause. [`libraries`]
//! says what TRL, Transformers and PEFT do, and [`settings`] names what a trainer is given.
//!
//! A script is read once with its launch, to find its trainers. The framework's recipe has it read
//! again for their settings, with the recipe's own parser of flags.

mod arguments;
mod builtins;
mod calls;
mod classes;
mod dataclass_parser;
mod expressions;
mod imports;
mod introspection;
mod libraries;
mod members;
mod methods;
mod modules;
mod notebook;
mod operators;
mod overrides;
mod parse;
mod paths;
mod reader;
mod settings;
mod statements;
mod syntax;
mod system;
mod trainers;
mod values;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use self::arguments::CommandLine;
use self::modules::Files;
use self::notebook::Notebook;
use self::reader::{Reader, Stop};
use self::syntax::{Source, Span};
use self::trainers::Trainer;
use super::command::{Invocation, Word};
use super::error::{LaunchError, Origin};
use super::files::{Companions, Text};
use super::settings::{Settings, Value};
use super::{Environment, Launch};
use crate::Refusal;

/// Far more than the limits on nesting need. Only touched pages count.
const STACK_BYTES: usize = 128 << 20;

/// Parses the words that go to TRL's own dataclasses.
type Flags<'a> = &'a (dyn Fn(&Invocation) -> Result<Settings, LaunchError> + Sync);
/// Whether the trainer's configuration has a key.
type HasKey<'a> = &'a (dyn Fn(&str) -> bool + Sync);

/// Trainers that do not generate. A script that also has one that does is judged by that.
const OFFLINE_TRAINERS: [&str; 5] =
    ["SFTTrainer", "DPOTrainer", "RewardTrainer", "KTOTrainer", "Trainer"];

/// What a program's own file shows it to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Python<'a> {
    /// It is not Python, or its file is not on this machine.
    Unread,
    /// It builds none of TRL's trainers.
    NoTrainer,
    /// It builds a trainer of this class of TRL's, or of a subclass. The name is empty if the file
    /// uses TRL and cannot be read.
    Trainer(&'a str),
}

/// What reading a script had to take for granted.
#[derive(Clone, Debug, Default)]
pub(crate) struct Notes {
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
}

/// A script that has been read, and one of its trainers.
#[derive(Debug)]
pub(super) struct Script {
    files: Result<Arc<Files>, LaunchError>,
    /// The trainer's class and its place among the script's.
    trainer: Option<(String, usize)>,
    notes: Notes,
    /// The variables from before the script set any.
    environment: Settings,
}

/// The outcome of following a script once.
struct Reading {
    trainers: Vec<Trainer>,
    notes: Notes,
    /// Whether a parser of its command line fills a trainer's configuration.
    fills_config: bool,
    /// Where and why it stops, if it does before any trainer.
    stop: Option<String>,
}

pub(super) fn is_python(path: &Path) -> bool {
    has_ending(path, "py") || has_ending(path, "ipynb")
}

fn has_ending(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending))
}

/// Runs `work` on a thread of its own, for the sake of its stack.
fn with_stack<T: Send>(
    path: &Arc<str>,
    work: impl FnOnce() -> Result<T, LaunchError> + Send,
) -> Result<T, LaunchError> {
    let at = Origin::at(path, 0);
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let thread = thread.map_err(|error| {
            let reason =
                format!("no thread with a stack of {} MiB to read it: {error}", STACK_BYTES >> 20);
            LaunchError::Unreadable { at: at.clone(), reason }
        })?;
        thread
            .join()
            .map_err(|_| LaunchError::malformed(&at, "the Python reader cannot read this script"))?
    })
}

fn parsed(
    path: &Arc<str>,
    module: Option<String>,
    sources: Vec<Source>,
) -> Result<Arc<Files>, LaunchError> {
    with_stack(path, || Ok(Arc::new(Files::new(Arc::clone(path), module, sources))))
}

/// Follows the script. With `applies_settings`, those after the launch's name are applied last.
fn follow(
    run: &Invocation,
    files: &Files,
    flags: Flags<'_>,
    has_key: HasKey<'_>,
    applies_settings: bool,
) -> Result<Reading, LaunchError> {
    with_stack(&files.path, || {
        let source =
            Source { path: Arc::clone(&files.path), text: String::new(), lines: Some(vec![0]) };
        let span = Span { source: source.into(), bytes: 0..0, row: 0 };
        let read = |awaits_model: bool| {
            let line = CommandLine { awaits_model, ..CommandLine::new(run, flags, has_key) };
            let mut reader = Reader::new(run, files, line, span.clone());
            let stop = match reader.run_main() {
                Err(Stop::Error(error)) => return Err(*error),
                Err(Stop::Ended) if reader.findings.trainers.is_empty() => {
                    Some(reader.early_stop())
                }
                _ => None,
            };
            Ok((reader, stop))
        };
        let (mut reader, mut stop) = read(false)?;
        if stop.is_some() && reader.command_line.fills_config {
            // It may have stopped for want of a model's name.
            (reader, stop) = read(true)?;
        }
        reader.note_command_line();
        if applies_settings {
            reader.apply_settings()?;
        }
        let fills_config = reader.command_line.fills_config;
        Ok(Reading {
            trainers: reader.findings.trainers,
            notes: reader.findings.notes,
            fills_config,
            stop,
        })
    })
}

/// The first reading, which knows no key table.
fn survey(run: &Invocation, files: &Files) -> Result<Reading, LaunchError> {
    follow(run, files, &Invocation::flags, &|_| true, false)
}

impl Launch {
    /// Reads a Python file or a notebook, with `arguments` after its name.
    pub(super) fn python(
        path: &Path,
        arguments: &[String],
        environment: &Environment,
        tools: &[&str],
    ) -> Result<Self, LaunchError> {
        let name: Arc<str> = path.to_string_lossy().into();
        let mut command = super::typed(&[], environment);
        command.companions = Companions::beside(path);
        let mut launch = Self::default();
        let mut set_by_python = BTreeSet::new();
        let sources = if has_ending(path, "ipynb") {
            let Notebook { cells, shell, written, exported, .. } = Notebook::read(path)?;
            set_by_python = exported;
            command.companions.written = written;
            // A last command of our own shows what the others have installed and exported.
            let script = Text::new(Arc::clone(&name), &format!("{shell}python {LAST_COMMAND}\n"));
            match Self::script(&script, arguments, environment, &command.companions, tools) {
                Ok(traced) => launch = traced,
                Err(error) => launch
                    .assumptions
                    .push(format!("the notebook's shell commands are left out: {error}")),
            }
            cells
        } else {
            command
                .split(0, 0, String::new(), Origin::CommandLine)
                .sources_worth_parsing(&Text::read(path)?)
        };
        let mut run =
            command.split(0, 0, name.to_string(), Origin::at(&name, 0)).appending(arguments);
        if let Some(last) = launch.invocations.pop_if(|run| run.program == LAST_COMMAND) {
            run.companions = last.companions;
            // The notebook's Python sets its own variables as it is followed.
            let by_shell = last.environment.iter().filter(|it| !set_by_python.contains(it.0));
            for (name, setting) in by_shell {
                run.environment.set(name, setting.value.clone(), &setting.origin);
            }
        }
        let runs = run.with_script(parsed(&name, None, sources));
        let runs = runs.into_iter().filter(|run| run.python() != Python::NoTrainer);
        launch.invocations.extend(runs);
        Ok(launch)
    }
}

const LAST_COMMAND: &str = "shardlock-notebook.py";

impl Invocation {
    /// What the program's own file shows it to be.
    pub fn python(&self) -> Python<'_> {
        match self.script.as_ref().map(|script| &script.trainer) {
            None => Python::Unread,
            Some(None) => Python::NoTrainer,
            Some(Some((class, _))) => Python::Trainer(class),
        }
    }

    pub(crate) fn python_notes(&self) -> &Notes {
        static NONE: Notes = Notes { assumptions: Vec::new(), warnings: Vec::new() };
        self.script.as_ref().map_or(&NONE, |script| &script.notes)
    }

    /// The settings of the script's trainer, with those after the launch's name applied last.
    ///
    /// `flags` parses the words that go to TRL's own dataclasses. A field that the script's
    /// subclass of a configuration adds is left out, unless `has_key` says that TRL has it too.
    pub fn trainer(&self, flags: Flags<'_>, has_key: HasKey<'_>) -> Result<Settings, Refusal> {
        let none = || {
            Refusal::NoLaunch(format!(
                "{}: {} builds none of TRL's trainers",
                self.origin, self.program
            ))
        };
        let script = self.script.as_ref().ok_or_else(none)?;
        let (_, place) = script.trainer.as_ref().ok_or_else(none)?;
        let run = Self { environment: script.environment.clone(), ..self.clone() };
        let Reading { mut trainers, stop, .. } =
            follow(&run, &*script.files.clone()?, flags, has_key, true)?;
        if let Some(reason) = stop {
            return Err(Refusal::Incomplete(reason));
        }
        trainers.truncate(place + 1);
        let trainer = trainers.pop().ok_or_else(none)?;
        if let Some((what, origin)) = trainer.refusal {
            return Err(Refusal::NotModelled { what, setting: origin.to_string() });
        }
        overrides::require_seen(&trainer)?;
        Ok(trainer.settings)
    }

    /// This run with its Python file read, once for each trainer that it builds.
    pub(super) fn reading_python(self) -> Vec<Self> {
        let is_file = self.program.ends_with(".py");
        let module = (!is_file).then(|| self.program.clone());
        let stem = self.program.replace('.', "/");
        let names = if is_file {
            vec![self.program.clone()]
        } else {
            vec![format!("{stem}.py"), format!("src/{stem}.py")]
        };
        let is_ours =
            |name: &&String| self.companions.has(name) && !self.program.starts_with("trl.");
        let Some(name) = names.iter().find(is_ours) else { return vec![self] };
        let file = match self.companions.read(name, &self.origin) {
            Ok(file) => file,
            Err(_) => return vec![self],
        };
        // A program that takes Hydra's overrides is another framework's, unless it names TRL.
        let is_override =
            |word: &Word| word.origin != Origin::CommandLine && super::is_override(word.known());
        if !modules::mentions_trl(&file.content) && self.arguments.iter().any(is_override) {
            return vec![self];
        }
        let sources = self.sources_worth_parsing(&file);
        self.with_script(parsed(&file.path, module, sources))
    }

    /// A file that can build no trainer is read as an empty one.
    fn sources_worth_parsing(&self, file: &Text) -> Vec<Source> {
        let may_train = imports::may_reach_trainer(self, file);
        may_train.then(|| notebook::script(file)).into_iter().collect()
    }

    fn with_script(self, files: Result<Arc<Files>, LaunchError>) -> Vec<Self> {
        let run_with = |trainer: Option<(String, usize)>, notes: Notes| {
            let script = Script {
                files: files.clone(),
                trainer,
                notes,
                environment: self.environment.clone(),
            };
            Self { script: Some(script.into()), ..self.clone() }
        };
        let reading = files.clone().and_then(|files| Ok((survey(&self, &files)?, files)));
        let Ok((Reading { trainers, mut notes, fills_config, stop: None }, files)) = reading else {
            let may_train = files.as_ref().map_or(true, |files| files.may_train());
            return vec![run_with(may_train.then(|| (String::new(), 0)), Notes::default())];
        };
        let is_offline = |trainer: &Trainer| OFFLINE_TRAINERS.contains(&trainer.class.as_str());
        let skips_offline = !trainers.iter().all(is_offline);
        for skipped in trainers.iter().filter(|it| skips_offline && is_offline(it)) {
            notes
                .warnings
                .push(format!("{}: this {} is not checked", skipped.origin, skipped.class));
        }
        let forwards_arguments =
            self.forwards_arguments && fills_config && self.passes_flags_on(&files);
        let mut runs = Vec::new();
        for (place, trainer) in
            trainers.iter().enumerate().filter(|(_, it)| !skips_offline || !is_offline(it))
        {
            let mut run = run_with(Some((trainer.class.clone(), place)), notes.clone());
            run.environment.merge("", &trainer.environment);
            run.forwards_arguments = forwards_arguments;
            if matches!(run.origin, Origin::File { line: 0, .. }) {
                run.origin = trainer.origin.clone();
            }
            runs.push(run);
        }
        if runs.is_empty() { vec![run_with(None, notes)] } else { runs }
    }

    /// Whether the flags that a fix may append would reach each trainer as they are.
    fn passes_flags_on(&self, files: &Files) -> bool {
        let flags = overrides::PROBES.map(|(key, value)| format!("--{key}={value}"));
        let arrives = |trainer: &Trainer| {
            overrides::PROBES.iter().all(|(key, value)| {
                trainer.settings.get(key).is_some_and(|it| it.value == Value::Text((*value).into()))
            })
        };
        survey(&self.appending(&flags), files)
            .is_ok_and(|probed| probed.trainers.iter().all(arrives))
    }
}
