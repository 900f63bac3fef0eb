//! Layouts in the order of their time, less those that cannot fit.
//!
//! They form a tree: parallel sizes, then the split of the layers, then recomputation, then the
//! optimizer. A branch waits in the queue at the time of its quickest layout. When its turn comes it
//! is sized once, as its leanest layout, and is opened only if that is within the bounds.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use shardlock_core::{Bytes, ModelId, Role, Rule};
use shardlock_job::{End, Job, ModelKind};
use shardlock_model::Architecture;
use shardlock_model::memory::Settings;
use shardlock_model::memory::megatron::{Config, Recompute};
use shardlock_model::spec::{MegatronModel, Needs};

use super::bounds::Bounds;
use super::choices::{Choices, offloading};
use super::time::{Timer, Workload};
use super::{Goal, Trial};

/// The part of a step that each changed setting counts as, so that a near tie goes to fewer edits.
const EDIT_COST: f64 = 0.01;
/// What the best split of the layers may need, in percent of what an even one does.
const BEST_SPLIT_PERCENT: u64 = 60;
/// The most branches and layouts that one queue sizes.
const SIZINGS_MAX: u32 = 20_000;

/// What has been decided of a layout.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Decided {
    Sizes,
    Split,
    Recomputation,
    All,
}

/// The layouts of models that share one.
pub(super) struct Queue {
    models: Vec<ModelId>,
    role: Role,
    architecture: Arc<Architecture>,
    own: Config,
    /// The first model's settings, by the context-parallel size that they were seen under, since a
    /// framework's budget of tokens may grow with that. The first stand in for any other size.
    settings: Vec<(u32, Settings)>,
    end: End,
    /// Whether the job counts what is outside tensors, such as communicators.
    has_floors: bool,
    timer: Timer,
    work: Workload,
    bounds: Bounds,
    /// Tensor, pipeline and context sizes among which the batch does not divide.
    indivisible: Vec<[u32; 3]>,
    /// Microseconds, and a position in `branches`. It is filled when the first layout is asked for.
    waiting: BinaryHeap<Reverse<(u64, usize)>>,
    branches: Vec<(Decided, Config)>,
    sizings: u32,
}

/// The layout and the settings of a model that Megatron runs.
pub(super) fn layout_of(job: &Job, id: ModelId, end: End) -> Option<(Config, Settings)> {
    let model = job.models.get(id.index())?;
    let ModelKind::Trainer { settings, .. } = &model.kind else { return None };
    Some((model.megatron.clone()?.at(end), settings.at(end)))
}

impl Queue {
    pub(super) fn new(job: &Job, models: &[ModelId], work: Workload, goal: Goal) -> Option<Self> {
        let id = *models.first()?;
        let model = job.models.get(id.index())?;
        let spec = job.spec(goal.end);
        let (own, settings) = layout_of(job, id, goal.end)?;
        Some(Self {
            models: models.to_vec(),
            role: spec.model(id)?.role,
            architecture: Arc::clone(&model.architecture),
            settings: vec![(own.cp, settings)],
            own,
            end: goal.end,
            has_floors: spec.pools.get(spec.model(id)?.pool.index())?.floor > Bytes::ZERO,
            timer: Timer::new(job, model),
            work,
            bounds: Bounds::new(job, models, goal)?,
            indivisible: Vec::new(),
            waiting: BinaryHeap::new(),
            branches: Vec::new(),
            sizings: 0,
        })
    }

    /// Notes what `trial` shows of the models' own work. Returns whether that work can run.
    pub(super) fn learn_from_own_work(&mut self, trial: &Trial) -> bool {
        let (job, report) = &*trial.checked;
        let Some((tried, needs)) = self.note(job) else { return false };
        let is_indivisible = report.findings.iter().any(|finding| {
            let is_own = finding.violation.part.is_none_or(|it| self.models.contains(&it.model));
            finding.violation.rule == Rule::Indivisible && is_own
        });
        if trial.is_indivisible || is_indivisible {
            let is_sound = tried.divisions(&self.architecture).iter().all(|it| it.divides());
            // An interleaved pipeline asks more of a batch than another of the same sizes does.
            if is_sound && tried.virtual_stages == 1 && self.sizings > 0 {
                self.indivisible.push([tried.tp, tried.pp, tried.cp]);
            }
            return false;
        }
        !self.bounds.tighten_by_own_work(job, report, needs)
    }

    /// Notes what else `trial` is short of. Returns whether another layout could help with that.
    pub(super) fn learn_from_the_rest(&mut self, trial: &Trial) -> bool {
        let (job, report) = &*trial.checked;
        self.note(job).is_some_and(|(_, needs)| self.bounds.tighten_by_the_rest(job, report, needs))
    }

    /// Remembers the settings of `job`, and returns its layout with what that needs.
    fn note(&mut self, job: &Job) -> Option<(Config, Needs)> {
        let (tried, settings) = layout_of(job, *self.models.first()?, self.end)?;
        if self.settings.iter().all(|(cp, _)| *cp != tried.cp) {
            self.settings.push((tried.cp, settings));
        }
        let needs = self.needs_with(&tried, &settings);
        Some((tried, needs))
    }

    fn choices(&self) -> Choices<'_> {
        Choices { architecture: &self.architecture, own: &self.own }
    }

    fn settings_for(&self, config: &Config) -> Settings {
        let seen = self.settings.iter().find(|(cp, _)| *cp == config.cp);
        seen.or(self.settings.first()).map(|(_, settings)| *settings).unwrap_or_default()
    }

    fn needs_with(&self, config: &Config, settings: &Settings) -> Needs {
        let model = MegatronModel::new(self.role, &self.architecture, config, settings, self.end);
        let mut needs = model.needs();
        if self.has_floors {
            let communicators = model.communicators();
            needs.forward += communicators;
            needs.update += communicators;
        }
        needs
    }

    fn microseconds(&self, config: &Config) -> u64 {
        let seconds = self.timer.time(config, &self.settings_for(config), self.work).total();
        (seconds * (1.0 + EDIT_COST * self.choices().edits(config) as f64) * 1e6) as u64
    }

    fn push(&mut self, decided: Decided, config: Config) {
        let time = match decided {
            Decided::Sizes => {
                self.choices().splits(&config).iter().map(|it| self.microseconds(it)).min()
            }
            _ => Some(self.microseconds(&config)),
        };
        if let Some(time) = time {
            self.waiting.push(Reverse((time, self.branches.len())));
            self.branches.push((decided, config));
        }
    }

    fn fill(&mut self) {
        let settings = self.settings_for(&self.own);
        let mut all = self.choices().sizes(self.timer.gpus_per_node, settings.backward_tokens);
        // An update has at least the weights and their gradients, which no data parallelism divides.
        let gradients =
            if settings.lora_rank > 0 { Bytes::ZERO } else { self.own.gradients.bytes(1) };
        let each = (settings.storage.bytes(1) + gradients).0 as f64;
        all.retain(|it| {
            let dense = self.timer.dense_parameters / f64::from(it.tp);
            let routed = self.timer.routed_parameters / f64::from(it.ep) / f64::from(it.etp);
            let least = if settings.frozen_towers { routed } else { dense + routed };
            least * each / f64::from(it.pp) <= self.bounds.update().0 as f64
        });
        for config in all {
            self.push(Decided::Sizes, config);
        }
    }

    /// Whether any layout under a branch is within the bounds.
    fn may_fit(&mut self, decided: Decided, config: &Config) -> bool {
        if self.indivisible.contains(&[config.tp, config.pp, config.cp]) {
            return false;
        }
        self.sizings += 1;
        let mut leanest =
            if decided == Decided::All { config.clone() } else { offloading(config, 1000) };
        if matches!(decided, Decided::Sizes | Decided::Split) {
            leanest.recompute = Recompute::Uniform(1);
        }
        let needs = self.needs_with(&leanest, &self.settings_for(config));
        match decided {
            Decided::Sizes if config.pp > 1 => self.bounds.admit(needs, BEST_SPLIT_PERCENT),
            Decided::All => self.bounds.admit(needs, 100) && self.bounds.admit_on_host(needs),
            _ => self.bounds.admit(needs, 100),
        }
    }
}

impl Iterator for Queue {
    type Item = Config;

    fn next(&mut self) -> Option<Config> {
        if self.branches.is_empty() {
            self.fill();
        }
        while self.sizings < SIZINGS_MAX {
            let Reverse((_, position)) = self.waiting.pop()?;
            let (decided, config) = self.branches.get(position)?.clone();
            if !self.may_fit(decided, &config) {
                continue;
            }
            let choices = self.choices();
            let (decided, branches) = match decided {
                Decided::Sizes => (Decided::Split, choices.splits(&config)),
                Decided::Split => (Decided::Recomputation, choices.recomputations(&config)),
                Decided::Recomputation => (Decided::All, choices.optimizers(&config)),
                Decided::All => return Some(config),
            };
            for branch in branches {
                self.push(decided, branch);
            }
        }
        None
    }
}
