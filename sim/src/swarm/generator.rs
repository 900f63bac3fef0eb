//! Random transitions that get somewhere.
//!
//! Chance alone seldom trains a step, let alone keeps a prefix cache across two. So some refused
//! transitions become goals, and what stands in their way is removed first.

use shardlock_core::{Transition as T, *};

use super::recovery::recovery_step;
use crate::ChoiceSource;

type Verb = fn(&mut Operands<'_, '_>) -> T;

const VERBS: &[Verb] = &[
    |w| T::Load {
        model: w.model(),
        by: w.choices.pick([HostCopy::WholePerGroup, HostCopy::Whole, HostCopy::Shard]),
    },
    |w| T::Shard(w.model()),
    |w| T::Fill(w.model()),
    |w| T::Tie(w.model()),
    |w| T::Onload {
        target: w.target(false),
        asynchronous: w.choices.one_in(2),
        keep_host: w.keep(),
    },
    |w| T::Offload { target: w.target(false), asynchronous: w.choices.one_in(2) },
    |w| {
        let Target { model, part } = w.target(false);
        let (part, chunks) =
            (model.part(part.unwrap_or(Part::Weights)), w.choices.pick([1, 1, 2, 3, 9]));
        T::OffloadChunks { part, chunks, asynchronous: w.choices.one_in(2) }
    },
    |w| T::Gather(w.model()),
    |w| T::Reshard(w.model()),
    |w| T::Discard(w.target(false)),
    |w| T::BuildOptimizer(w.trained()),
    |w| T::ResetOptimizer(w.trained()),
    |w| T::Start { engine: w.engine(), dummy: w.choices.one_in(2) },
    |w| T::Sleep { engine: w.engine(), deep: w.choices.one_in(2) },
    |w| T::Wake { target: w.target(true), keep_host: w.keep() },
    |w| T::Wait(w.choices.one_in(2).then(|| w.target(false))),
    |_| T::Trim,
    |w| {
        let mut options = SyncOptions::default();
        [options.only_adapter, options.only_weights, options.keep_kv, options.via_host] =
            [4, 4, 2, 3].map(|times| w.choices.one_in(times));
        T::Sync {
            from: w.trained(),
            to: w.such(|m| m.is_engine() || m.refreshed || m.role == Role::Reference),
            options,
        }
    },
    |w| T::Generate(w.such(|m| m.is_engine() || m.role == Role::Actor)),
    |w| T::Validate(w.such(|m| m.is_engine() || m.role == Role::Critic)),
    |w| {
        let purpose = w.choices.one_in(3).then(|| w.choices.among(Role::ALL)).flatten().copied();
        T::Forward { model: w.such(|model| model.serves.is_none()), adapter: w.adapter(), purpose }
    },
    |w| T::Backward { model: w.trained(), adapter: w.adapter(), defer: w.choices.one_in(3) },
    |w| T::Clip(w.trained()),
    |w| T::Step(w.trained()),
    |w| T::Step(ModelId(w.choices.one_in(8).into())),
    |w| T::Save {
        model: w.model(),
        mode: w.choices.pick([SaveMode::Blocking, SaveMode::Async, SaveMode::Staged]),
    },
    |w| T::Resume(w.model()),
    |w| T::Merge(w.such(|model| !model.adapters.is_empty())),
    |w| T::Unmerge(w.such(|model| !model.adapters.is_empty())),
    |w| T::Reload { engine: w.engine(), checkpoint: w.choices.one_in(2) },
    |w| T::RebuildBuffers(w.such(|model| model.derived_buffers)),
    |w| {
        let Target { model, part } = w.target(true);
        T::Release { part: model.part(part.unwrap_or(Part::Kv)), deep: w.choices.one_in(2) }
    },
    |w| T::GenerateAsync(w.engine()),
    |w| T::Abort(w.engine()),
    |w| T::Wait(Some(w.target(true))),
    |w| T::Backup(w.model()),
    |w| T::Pause(w.model()),
    |w| T::Unpause(w.model()),
    |w| T::Run(PhaseId(w.choices.pick([0, 1]))),
];

/// Real goals need a handful of recovery steps, each of which may need its own.
const GOALS_MAX: usize = 8;

/// An endless supply of transitions for one run, safe and unsafe.
///
/// Each run has its own weights for the verbs, and half of them are zero. Bugs that hide behind a
/// common verb, such as a `wait` that keeps tidying up, show in the runs without it.
#[derive(Clone, Debug)]
pub struct TransitionGenerator {
    verbs: Vec<Verb>,
    /// A refusal is given up on once in this many times.
    patience: u64,
    goals: Vec<T>,
}

impl TransitionGenerator {
    /// Draws the weights.
    pub fn new(choices: &mut ChoiceSource<'_>) -> Self {
        let weighted = |&verb| std::iter::repeat_n(verb, choices.pick([1, 0, 0, 0, 1, 4]));
        let verbs = VERBS.iter().flat_map(weighted).collect();
        Self { verbs, patience: choices.pick([30, 10, 3]), goals: Vec::new() }
    }

    /// The next transition to try on `machine`.
    pub fn next(&mut self, machine: &Machine, choices: &mut ChoiceSource<'_>) -> T {
        let goal = self.goals.pop().unwrap_or_else(|| {
            let verb = self.verbs.get(choices.below(self.verbs.len() as u64) as usize);
            verb.map_or(T::Trim, |verb| verb(&mut Operands { spec: machine.spec(), choices }))
        });
        let Err(violation) = machine.check(goal) else { return goal };
        match recovery_step(machine, goal, &violation, choices) {
            Some(first) if self.goals.len() < GOALS_MAX && !choices.one_in(self.patience) => {
                self.goals.extend([goal, first]);
                if choices.one_in(3) { goal } else { self.next(machine, choices) }
            }
            _ => {
                self.goals.clear();
                goal
            }
        }
    }
}

/// Draws the words of a transition: mostly ones that go with its verb, and now and then any at all.
struct Operands<'a, 'tape> {
    spec: &'a Spec,
    choices: &'a mut ChoiceSource<'tape>,
}

impl Operands<'_, '_> {
    fn such(&mut self, suits: impl Fn(&ModelSpec) -> bool) -> ModelId {
        let suitable = self.spec.each_model().filter(|(_, model)| suits(model));
        match self.choices.among(suitable) {
            Some((id, _)) if !self.choices.one_in(16) => id,
            _ => ModelId(self.choices.below(self.spec.models.len() as u64 + 1) as u8),
        }
    }

    fn model(&mut self) -> ModelId {
        self.such(|model| !model.is_engine())
    }

    fn trained(&mut self) -> ModelId {
        self.such(|model| model.role.is_trained())
    }

    fn engine(&mut self) -> ModelId {
        self.such(ModelSpec::is_engine)
    }

    fn target(&mut self, of_engine: bool) -> Target {
        let model = self.such(|model| model.is_engine() == of_engine);
        let part = match self.choices.below(16) {
            0..6 => None,
            15 => Some(self.choices.pick([Part::Kv, Part::Grads, Part::Adapter(AdapterId(1))])),
            _ => self.spec.model(model).and_then(|model| self.choices.among(model.parts())),
        };
        Target { model, part }
    }

    fn keep(&mut self) -> Option<bool> {
        self.choices.pick([None, None, Some(true), Some(false)])
    }

    fn adapter(&mut self) -> AdapterChoice {
        match self.choices.below(8) {
            0..5 => AdapterChoice::Own,
            5 => AdapterChoice::Off,
            other => AdapterChoice::Named(AdapterId(other as u8 % 2)),
        }
    }
}
