//! Gives each line that matters to what reads it, and tells one run from the next.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use aho_corasick::{AhoCorasick, AhoCorasickKind, BuildError};

use super::commands;
use super::dump::Dump;
use super::failure::{self, Failure, FailureKind};
use super::line::Line;
use super::metrics::{Bar, Metrics};
use super::model_config::ModelConfig;
use super::run::{LoggedCommand, LoggedRun, Stage};
use super::stream::Sink;
use super::tracebacks::{KV_WAKE, REFERENCE_PASS, Tracebacks};
use crate::versions::{self, Clue, Sign};

const DUMP: &str = "'actor_rollout_ref': {";
const ARGUMENTS: &str = "args: RLHFArguments(";
const OVERRIDES: &str = "Error executing job with overrides: ";
const RUN_SH: &str = "run sh: `";
const ENTRYPOINT: &str = "Running entrypoint for job ";
const MODEL_CONFIGS: [&str; 2] = ["Model config after override: ", "model_info: ModelInfo("];

/// Ray lists ten processes under a heading.
const PROCESS_ROWS: usize = 11;

/// What a line may be, by a phrase in it.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Step,
    Dictionary,
    Summary,
    Bar,
    Command,
    Dump,
    ModelConfig,
    Traceback,
    Frame,
    Failure,
    Processes,
    End,
    Hardware,
    GpuName,
    Version,
}

#[rustfmt::skip]
const KINDS: &[(Kind, &[&str])] = &[
    (Kind::Step, &["step:"]),
    (Kind::Dictionary, &["completions/m", "'completion_length'", "memory(GiB)", "global_step/max_steps"]),
    (Kind::Summary, &["wandb: "]),
    (Kind::Bar, &["%|"]),
    (Kind::Command, &["+ ", RUN_SH, ENTRYPOINT, OVERRIDES]),
    (Kind::Dump, &[DUMP, ARGUMENTS]),
    (Kind::ModelConfig, &MODEL_CONFIGS),
    (Kind::Traceback, &["Traceback (most recent call last)"]),
    (Kind::Frame, &["File \"", "ray::", ".backward(", KV_WAKE, REFERENCE_PASS]),
    (Kind::Processes, &["MEM(GB)"]),
    (Kind::End, &["ChildFailedError"]),
    (Kind::Hardware, &[
        "Model loading took", "model weights t", "KV cache memory: ", "GPU KV cache size",
        "Graph capturing finished", "Sleep mode freed", "Free memory on device", "total_gpu_memory",
        "Load weight end", "KV Cache is allocated", "used/total (GB)",
    ]),
    (Kind::GpuName, &["NVIDIA"]),
    (Kind::Version, &[
        "LLM engine (v", "vLLM API server version", "swift.__version__", "Successfully installed",
        "verl ", "verl==", "vllm ", "vllm==", "trl ", "trl==", "swift ", "swift==",
    ]),
];

/// Every phrase, and the kind of line that each suggests.
pub(super) struct Phrases {
    pub searcher: AhoCorasick,
    kinds: Vec<Kind>,
}

pub(super) static PHRASES: LazyLock<Result<Phrases, BuildError>> = LazyLock::new(|| {
    let listed = KINDS.iter().flat_map(|(kind, phrases)| phrases.iter().map(|it| (*it, *kind)));
    let failures = failure::PHRASES.iter().map(|(phrase, _)| (*phrase, Kind::Failure));
    let (phrases, kinds): (Vec<&str>, Vec<Kind>) = listed.chain(failures).unzip();
    let searcher = AhoCorasick::builder().kind(Some(AhoCorasickKind::DFA)).build(phrases)?;
    Ok(Phrases { searcher, kinds })
});

/// Reads a log, and keeps no more than two of its runs.
pub(super) struct Scanner {
    phrases: &'static Phrases,
    path: Arc<str>,
    /// The number of the run to keep. Left out, it is the last.
    wanted: Option<usize>,
    kept: Option<LoggedRun>,
    run: LoggedRun,
    latest_death: Option<usize>,
    last_line: usize,
    /// What the log's shell has set and installed, which outlasts a run. The newest clue is first.
    variables: BTreeMap<String, (String, usize)>,
    installed: Vec<Clue>,
    tracebacks: Tracebacks,
    model_config: Option<ModelConfig>,
    process_rows_left: usize,
    /// A traced command that came after the output of a run that has none. It is that run's, from
    /// its standard error, unless another run's output follows.
    late_command: Option<Arc<LoggedCommand>>,
}

impl Sink for Scanner {
    fn wants_every_line(&self) -> bool {
        let is_in_dump = self.run.dump.as_deref().is_some_and(Dump::is_being_read);
        is_in_dump || self.model_config.is_some() || self.process_rows_left > 0
    }

    fn take(&mut self, text: &[u8], number: usize, is_cut: bool) {
        if text.is_empty() {
            return;
        }
        let line = Line::new(text, number);
        self.last_line = number;
        if self.continues_block(&line) {
            return;
        }
        // Each kind reads a line once, however often its phrases are in it.
        let mut seen = 0_u32;
        for phrase in self.phrases.searcher.find_iter(line.text.as_bytes()) {
            let Some(&kind) = self.phrases.kinds.get(phrase.pattern().as_usize()) else { continue };
            if seen & 1 << kind as u32 == 0 {
                seen |= 1 << kind as u32;
                self.read(kind, &line, is_cut);
            }
        }
    }
}

impl Scanner {
    pub(super) fn new(phrases: &'static Phrases, path: Arc<str>, wanted: Option<usize>) -> Self {
        Self {
            phrases,
            run: LoggedRun {
                path: Arc::clone(&path),
                number: 1,
                first_line: 1,
                ..LoggedRun::default()
            },
            path,
            wanted,
            kept: None,
            latest_death: None,
            last_line: 0,
            variables: BTreeMap::new(),
            installed: Vec::new(),
            tracebacks: Tracebacks::default(),
            model_config: None,
            process_rows_left: 0,
            late_command: None,
        }
    }

    /// The wanted run, if the log has it, and how many runs it has.
    pub(super) fn finish(mut self) -> (Option<LoggedRun>, usize) {
        let runs = self.run.number;
        self.run.commands.extend(self.late_command.take());
        self.next_run(0, LoggedRun::default());
        let other_death = self.latest_death;
        (self.kept.map(|run| LoggedRun { runs, other_death, ..run }), runs)
    }

    fn next_run(&mut self, first_line: usize, known: LoggedRun) {
        let mut next = LoggedRun {
            path: Arc::clone(&self.path),
            number: self.run.number.saturating_add(1),
            first_line,
            ..known
        };
        match self.late_command.take() {
            Some(command) if self.run.failure.is_some() => self.run.commands.push(command),
            Some(command) => {
                next.first_line = command.line;
                next.commands = vec![command];
                next.is_traced = true;
            }
            None => {}
        }
        let mut ended = std::mem::replace(&mut self.run, next);
        ended.finish(self.last_line);
        self.tracebacks.clear();
        let mut dropped = None;
        if self.wanted.is_none_or(|wanted| wanted == ended.number) {
            ended.clues.splice(..0, self.installed.iter().cloned());
            dropped = self.kept.replace(ended);
        } else {
            dropped.replace(ended);
        }
        let death = dropped.and_then(|run| run.failure).filter(|it| it.kind != FailureKind::Killed);
        self.latest_death = death.map(|failure| failure.line).or(self.latest_death);
    }

    /// Moves on to `stage`, in another run if this one is past that.
    fn enter(&mut self, stage: Stage, line: usize) {
        let has_died = self.run.failure.is_some() && self.run.stage != Stage::Empty;
        // A run prints its settings before it can die. If they come after, standard error was first.
        let has_only_errors =
            self.run.is_traced && self.run.dump.is_none() && !self.run.has_metrics;
        if has_died && has_only_errors && stage > Stage::Traced {
            self.run.stage = self.run.stage.max(stage);
            return;
        }
        // Each node repeats the command and the configuration of one run.
        if stage < self.run.stage || has_died {
            self.next_run(line, LoggedRun::default());
        }
        self.run.stage = stage;
    }

    /// Gives `line` to a configuration or a table that an earlier line began.
    fn continues_block(&mut self, line: &Line<'_>) -> bool {
        if let Some(config) = &mut self.model_config {
            config.take(line);
            if config.has_ended() {
                self.run.model_config = self.model_config.take().and_then(ModelConfig::into_text);
            }
        }
        if self.process_rows_left > 0 {
            self.process_rows_left -= 1;
            if let Some(failure) = &mut self.run.failure {
                failure.add_process(line.body());
            }
        }
        self.run.open_dump().is_some_and(|dump| dump.take(line))
    }

    fn read(&mut self, kind: Kind, line: &Line<'_>, is_cut: bool) {
        let metrics = if is_cut { line.without_last_integer() } else { &line.text };
        match kind {
            Kind::Step => self.read_step(Metrics::of_step_line(metrics), line),
            Kind::Dictionary => self.read_step(Metrics::of_dictionary(metrics), line),
            Kind::Summary => {
                let (_, item) = metrics.split_once("wandb: ").unwrap_or_default();
                self.run.summary.add_summary_line(item);
            }
            Kind::Bar => self.read_bar(line),
            Kind::Command => self.read_command(line),
            Kind::Dump => self.read_dump(line),
            Kind::ModelConfig if self.run.model_config.is_none() && self.model_config.is_none() => {
                self.model_config = ModelConfig::begin(line);
            }
            Kind::ModelConfig => {}
            Kind::Traceback => {
                self.run.last_traceback.get_or_insert(line.number);
                self.tracebacks.begin(line);
            }
            Kind::Frame => {
                self.tracebacks.add(line);
                let is_seen =
                    |sign: &Sign| matches!(sign, Sign::File(it) if line.text.contains(it));
                self.run.add_sign(line.number, is_seen);
            }
            Kind::Failure => match Failure::read(line, self.tracebacks.phase_at(line)) {
                Some(it) if self.run.last_traceback.is_none() && it.is_only_quoted(line) => {
                    self.run.quoted_failure = Some(line.number);
                }
                Some(failure) => self.run.add_failure(failure),
                None => {}
            },
            Kind::Processes => {
                let is_awaited =
                    |it: &Failure| it.kind == FailureKind::HostMemory && it.holders.is_empty();
                if self.run.failure.as_ref().is_some_and(is_awaited) {
                    self.process_rows_left = PROCESS_ROWS;
                }
            }
            Kind::End => self.end(line),
            Kind::Hardware => self.run.readings.add(line),
            Kind::GpuName => self.run.readings.add_name(line),
            Kind::Version => self.read_version(line),
        }
    }

    fn end(&mut self, line: &Line<'_>) {
        self.run.stage = Stage::Ended;
        self.run.error_line.get_or_insert(line.number);
    }

    fn read_bar(&mut self, line: &Line<'_>) {
        let Some(bar) = Bar::read(line.body()) else { return };
        // TRL numbers no steps, so only its bar shows that it has begun again.
        let goes_back = |(done, total)| total == bar.total && bar.done < done;
        if self.run.failure.is_some()
            && bar.title.is_empty()
            && self.run.plain_bar.is_some_and(goes_back)
        {
            self.next_run(line.number, self.run.start_up());
        }
        self.run.add_bar(&bar);
    }

    fn read_step(&mut self, metrics: Option<Metrics>, line: &Line<'_>) {
        let Some(metrics) = metrics else { return };
        if metrics.step.is_some() && metrics.step < self.run.last_step {
            self.next_run(line.number, self.run.start_up());
        }
        self.run.add_step(&metrics, line.number);
        if self.run.stage != Stage::Ended {
            self.tracebacks.clear();
        }
    }

    fn read_command(&mut self, line: &Line<'_>) {
        let (words, stage) = if let Some(list) = line.after(OVERRIDES) {
            self.end(line);
            let (words, is_whole) = commands::listed_words(list);
            (if is_whole { words } else { Vec::new() }, Stage::Ended)
        } else if let Some(text) = commands::traced(line.body()) {
            let words = commands::words(text);
            for (name, value) in commands::assignments(&words) {
                self.variables.insert(name.to_owned(), (value.to_owned(), line.number));
            }
            if versions::moves_checkout(&words) {
                self.installed.retain(|clue| !clue.is_of_clone());
            }
            self.add_installed(versions::in_command(&words, &self.run.place(line.number)));
            (words, Stage::Traced)
        } else if let Some((text, _)) = line.after(RUN_SH).and_then(|it| it.rsplit_once('`')) {
            (commands::joined_words(text), Stage::Launched)
        } else if let Some((_, text)) = line.after(ENTRYPOINT).and_then(|it| it.split_once(": ")) {
            (commands::words(text), Stage::Launched)
        } else {
            return;
        };
        let command = LoggedCommand { words, line: line.number, variables: self.variables.clone() };
        if !command.starts_trainer() {
            return;
        }
        if stage == Stage::Ended {
            if self.run.commands.len() < 3 {
                self.run.commands.push(command.into());
            }
            return;
        }
        let is_alive = self.run.failure.is_none() && self.run.stage != Stage::Ended;
        let has_only_output = self.run.has_settings() && !self.run.is_traced && is_alive;
        if stage == Stage::Traced && has_only_output && self.late_command.is_none() {
            self.late_command = Some(command.into());
            return;
        }
        self.enter(stage, line.number);
        self.run.is_traced |= stage == Stage::Traced;
        // A launcher's form has what the script left to it, such as the number of processes.
        self.run.commands.insert(0, command.into());
        self.run.commands.truncate(2);
    }

    fn read_dump(&mut self, line: &Line<'_>) {
        let dump = match (line.text.find(DUMP), line.after(ARGUMENTS)) {
            (_, Some(arguments)) => Dump::of_arguments(line, arguments),
            (Some(start), None) => Dump::of_dictionary(line, &line.text[start..]),
            (None, None) => return,
        };
        self.enter(Stage::Configured, line.number);
        self.run.dump = Some(dump.into());
    }

    fn read_version(&mut self, line: &Line<'_>) {
        let place = || self.run.place(line.number);
        let engine = line.after("LLM engine (v").or(line.after("vLLM API server version "));
        let stated = engine.map(|version| ("vllm", version));
        let stated = stated.or(line.after("swift.__version__: ").map(|it| ("ms-swift", it)));
        let Some((package, version)) = stated else {
            let installed = versions::in_listing(line.body(), place);
            return self.add_installed(installed);
        };
        if let Some(clue) = Clue::exact(package, version, place())
            && !clue.is_open()
            && !self.run.clues.iter().any(|known| known.package == clue.package)
        {
            self.run.clues.insert(0, clue);
        }
    }

    fn add_installed(&mut self, clues: Vec<Clue>) {
        for clue in clues {
            self.installed.retain(|known| known.package != clue.package);
            if !clue.is_open() {
                self.installed.insert(0, clue);
            }
        }
    }
}
