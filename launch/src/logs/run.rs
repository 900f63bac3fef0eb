//! All that a log says of one run.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardlock_core::{Bytes, Phase};

use super::dump::Dump;
use super::failure::{Failure, FailureKind};
use super::hardware::Readings;
use super::metrics::{Bar, Extremes, Metrics};
use crate::Version;
use crate::frameworks::FRAMEWORKS;
use crate::read::Origin;
use crate::versions::{Clue, Sign};

/// The first vLLM that will not start unless its whole fraction is free.
const CHECKS_FREE_MEMORY: Version = Version([0, 9, 1]);

/// One run in a log.
#[derive(Default)]
pub struct LoggedRun {
    /// The log, as it was named.
    pub(crate) path: Arc<str>,
    /// Its position among the log's runs, from 1, and how many those are.
    pub(crate) number: usize,
    pub(crate) runs: usize,
    pub(crate) first_line: usize,
    /// The line at which the latest of the log's other runs died of memory.
    pub(crate) other_death: Option<usize>,

    /// The command that started it, in each form that the log has, the most exact first.
    pub(super) commands: Vec<Arc<LoggedCommand>>,
    pub(super) dump: Option<Arc<Dump>>,
    /// The text of the first `config.json` that it printed, with its line.
    pub(crate) model_config: Option<(Arc<str>, usize)>,
    /// The most certain first.
    pub(crate) clues: Vec<Clue>,

    pub(crate) extremes: Extremes,
    pub(crate) readings: Readings,
    pub(crate) failure: Option<Failure>,
    /// The line of a failed allocation after which the run went on.
    pub(crate) survived_failure: Option<usize>,
    /// Whether a progress bar went on too. Steps alone may only have been written late.
    pub(crate) has_bar_after_failure: bool,
    /// The line of a sentence about a memory error, if no step follows it.
    pub(crate) quoted_failure: Option<usize>,
    /// The line at which the run ended with an error of any kind.
    pub(crate) error_line: Option<usize>,
    /// The line of the first traceback that no step follows.
    pub(crate) last_traceback: Option<usize>,

    pub(super) stage: Stage,
    /// Whether `set -x` has printed its command.
    pub(super) is_traced: bool,
    pub(super) last_step: Option<u64>,
    pub(super) steps_at_failure: u64,
    pub(super) has_metrics: bool,
    /// How far the trainer's progress bar has come.
    pub(super) bar: Option<u64>,
    /// The same for the first bar that has no title, as TRL's has none, with its total.
    pub(super) plain_bar: Option<(u64, u64)>,
    /// W&B's summary, which comes a metric to a line.
    pub(super) summary: Metrics,
}

/// What a run prints, in order. Something from an earlier stage begins another run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    #[default]
    Empty,
    Traced,
    /// A launcher has repeated the command.
    Launched,
    Configured,
    Training,
    Ended,
}

/// A command without its secrets.
pub(super) struct LoggedCommand {
    pub words: Vec<String>,
    pub line: usize,
    /// The variables that were set before it, each with its value and line.
    pub variables: BTreeMap<String, (String, usize)>,
}

impl LoggedRun {
    /// The size of the run's GPUs, if the log gives it.
    pub fn gpu_memory(&self) -> Option<Bytes> {
        self.capacity().map(|(size, _)| size)
    }

    /// The same, with its line.
    pub(crate) fn capacity(&self) -> Option<(Bytes, usize)> {
        self.readings.capacity.or(self.readings.named_capacity)
    }

    /// The model's `config.json`, if the run printed it.
    pub fn model_config(&self) -> Option<&str> {
        self.model_config.as_ref().map(|(text, _)| &**text)
    }

    /// Whether the log has the run's command or its configuration.
    pub fn has_settings(&self) -> bool {
        self.dump.is_some() || !self.commands.is_empty()
    }

    /// Whether anything in it could only have come from a trainer or an engine.
    pub(super) fn is_telling(&self) -> bool {
        let has_engine = self.readings.engine_weights.is_some() || self.readings.capacity.is_some();
        let has_figures = self.failure.as_ref().is_some_and(|it| it.requested.is_some());
        self.has_settings() || self.has_metrics || has_engine || has_figures
    }

    /// The training steps that it completed, counted from the start of a run that it resumes.
    pub(crate) fn steps_done(&self) -> Option<u64> {
        self.last_step.max(self.bar).or(self.plain_bar.map(|(done, _)| done))
    }

    /// The line of an error that stopped the run, and is no known memory error.
    pub(crate) fn other_error(&self) -> Option<usize> {
        self.error_line.or(self.last_traceback).filter(|_| self.failure.is_none())
    }

    /// `train.log:12`
    pub(crate) fn place(&self, line: usize) -> String {
        format!("{}:{line}", self.path)
    }

    pub(crate) fn origin(&self, line: usize, excerpt: &str) -> Origin {
        Origin::Log { path: Arc::clone(&self.path), line, excerpt: Arc::new(excerpt.into()) }
    }

    /// The configuration, if more of it may follow.
    pub(super) fn open_dump(&mut self) -> Option<&mut Dump> {
        self.dump.as_mut().filter(|dump| dump.is_being_read()).map(Arc::make_mut)
    }

    /// What a run that starts again, and prints none of it, has in common with this one.
    pub(super) fn start_up(&self) -> Self {
        Self {
            commands: self.commands.clone(),
            dump: self.dump.clone(),
            model_config: self.model_config.clone(),
            clues: self.clues.clone(),
            readings: self.readings,
            ..Self::default()
        }
    }

    pub(super) fn add_step(&mut self, metrics: &Metrics, line: usize) {
        if metrics.step.is_none() || metrics.step > self.last_step {
            self.last_traceback = None;
            self.quoted_failure = None;
        }
        self.stage = self.stage.max(Stage::Training);
        if let Some(dump) = self.open_dump() {
            dump.stop();
        }
        self.add_metrics(metrics, line);
        self.notice_survival();
    }

    /// Forgets a failure once the run is two steps further.
    ///
    /// One is not enough. Steps go to standard output and errors do not, so the line of the last
    /// step often comes after the error. A buffer may hold many, but no more than the bar has shown.
    /// With no bar, and no step before a traceback through the trainer, it may have held them all.
    fn notice_survival(&mut self) {
        let gone_on = self.steps_done().unwrap_or(0).saturating_sub(self.steps_at_failure);
        let bar = self.bar.or(self.plain_bar.map(|(done, _)| done));
        self.has_bar_after_failure = bar > Some(self.steps_at_failure);
        let is_in_phase = self.failure.as_ref().is_some_and(|it| it.phase.is_some());
        let may_all_be_late = is_in_phase && bar.is_none() && self.steps_at_failure == 0;
        if gone_on >= 2 && self.stage != Stage::Ended && !may_all_be_late {
            let survived = self.failure.take().filter(|it| it.kind != FailureKind::Killed);
            self.survived_failure = self.survived_failure.or(survived.map(|it| it.line));
        }
    }

    pub(super) fn add_metrics(&mut self, metrics: &Metrics, line: usize) {
        self.extremes.add(metrics);
        self.last_step = self.last_step.max(metrics.step);
        self.has_metrics = true;
        let style = match metrics.has_role_prefix {
            _ if metrics.has_three_decimals => Sign::ThreeDecimals,
            Some(true) => Sign::PeakByRole,
            Some(false) => Sign::PlainPeak,
            None => return,
        };
        self.add_sign(line, |sign| *sign == style);
    }

    /// Notes the versions that can print the signs for which `is_seen` holds.
    pub(super) fn add_sign(&mut self, line: usize, is_seen: impl Fn(&Sign) -> bool) {
        for framework in FRAMEWORKS {
            for (sign, versions) in framework.traces.signs.iter().filter(|(sign, _)| is_seen(sign))
            {
                if !self.clues.iter().any(|known| known.versions == *versions) {
                    let source = format!("{sign} at {}", self.place(line));
                    self.clues.push(Clue::new(framework.name(), versions.clone(), source));
                }
            }
        }
    }

    pub(super) fn add_bar(&mut self, bar: &Bar<'_>) {
        match bar.title {
            "Training Progress" | "Train" => self.bar = Some(bar.done),
            "" if self.plain_bar.is_none_or(|(_, total)| total == bar.total) => {
                // A bar that ends before any step is logged was for something else, such as data.
                let is_trainers = bar.done < bar.total || self.has_metrics;
                self.plain_bar = is_trainers.then_some((bar.done, bar.total));
            }
            _ => {}
        }
        self.notice_survival();
    }

    pub(super) fn add_failure(&mut self, failure: Failure) {
        if !matches!(failure.kind, FailureKind::HostMemory) {
            self.readings.set_capacity(failure.capacity, failure.line);
        }
        if failure.kind == FailureKind::EngineStart && self.failure.is_none() {
            let source = format!("its check of free memory at {}", self.place(failure.line));
            self.clues.push(Clue::new("vllm", CHECKS_FREE_MEMORY..Version::NEWEST, source));
        }
        match &mut self.failure {
            Some(first) => first.add_later(failure),
            None => {
                self.failure = Some(failure);
                self.steps_at_failure = self.steps_done().unwrap_or(0);
            }
        }
    }

    /// Works out what only the run's end can tell.
    pub(super) fn finish(&mut self, last_line: usize) {
        let summary = std::mem::take(&mut self.summary);
        if summary != Metrics::default() {
            self.add_metrics(&summary, last_line);
        }
        let done = self.steps_done();
        let Some(failure) = &mut self.failure else { return };
        if failure.kind == FailureKind::EngineWake {
            // A wake fails in the engine's process, while the driver may be waiting for anything.
            failure.phase =
                failure.phase.filter(|it| *it == Phase::Rollout).or(Some(Phase::WeightSync));
        }
        failure.step = match (failure.phase, done) {
            (Some(Phase::Init | Phase::Resume), _) => Some(0),
            (_, Some(done)) => Some(done.saturating_add(1)),
            // Transformers logs only every few steps, and without their numbers.
            (_, None) if self.has_metrics => None,
            // A trainer draws its bar after the first sync and the first validation.
            (Some(Phase::Validation | Phase::WeightSync), None) => Some(0),
            (Some(_), None) => Some(1),
            (None, None) => None,
        };
    }
}
