//! A framework's order of moves, each with the code that makes it and the setting behind it.

use shardlock_core::{AdapterChoice, HostCopy, ModelId, Names, SyncOptions, Transition};
use shardlock_job::file::Entry;

use super::citation::Citation;

/// One transition of a recipe.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub transition: Transition,
    /// The upstream code that makes it.
    pub source: Citation,
    /// The launch's key that a report points at when the transition is refused.
    pub key: Option<String>,
}

/// Steps, and blocks of them, in the order in which they run.
#[derive(Clone, Debug, Default)]
pub(crate) struct Steps(Vec<Item>);

#[derive(Clone, Debug)]
enum Item {
    Step(Step),
    Every(u32, Steps),
    Repeat(u32, Steps),
    Maybe(Steps),
}

impl Steps {
    /// Adds a transition that no one setting is behind.
    pub(crate) fn add(&mut self, source: Citation, transition: Transition) {
        self.add_because(source, transition, None);
    }

    /// Adds a transition that the setting at `key` brings about, or decides the size of.
    pub(crate) fn add_because<'k>(
        &mut self,
        source: Citation,
        transition: Transition,
        key: impl Into<Option<&'k str>>,
    ) {
        let key = key.into().map(String::from);
        self.0.push(Item::Step(Step { transition, source, key }));
    }

    pub(crate) fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Adds `body` for the training steps that are multiples of `period`. `None` means never.
    pub(crate) fn every(&mut self, period: Option<u32>, body: Self) {
        match period {
            None => {}
            Some(1) => self.append(body),
            Some(period) => self.0.push(Item::Every(period, body)),
        }
    }

    pub(crate) fn repeat(&mut self, times: u32, body: Self) {
        match times {
            0 => {}
            1 => self.append(body),
            _ => self.0.push(Item::Repeat(times, body)),
        }
    }

    /// Adds `body`, which runs in some training steps and not in others.
    pub(crate) fn maybe(&mut self, body: Self) {
        self.0.push(Item::Maybe(body));
    }

    /// As a job file writes them.
    pub(crate) fn entries(&self, names: &Names) -> Vec<Entry> {
        let entry = |item: &Item| match item {
            Item::Step(step) => Entry::Do(names.show(&step.transition).to_string()),
            Item::Every(period, body) => Entry::every(*period, body.entries(names)),
            Item::Repeat(times, body) => Entry::repeat(*times, body.entries(names)),
            Item::Maybe(body) => Entry::maybe(body.entries(names)),
        };
        self.0.iter().map(entry).collect()
    }

    /// The step at each position of the resolved schedule, in which the beginning and the end of a
    /// block each take a position too.
    pub(crate) fn by_position(&self) -> Vec<Option<&Step>> {
        let mut positions = Vec::new();
        for item in &self.0 {
            match item {
                Item::Step(step) => positions.push(Some(step)),
                Item::Every(_, body) | Item::Repeat(_, body) | Item::Maybe(body) => {
                    positions.push(None);
                    positions.extend(body.by_position());
                    positions.push(None);
                }
            }
        }
        positions
    }
}

impl FromIterator<Self> for Steps {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().flat_map(|part| part.0).collect())
    }
}

/// `load M by=all`
pub(crate) const fn load_on_every_rank(model: ModelId) -> Transition {
    Transition::Load { model, by: HostCopy::Whole }
}

/// `forward M adapter=off`, by which a model with an adapter is its own reference.
pub(crate) const fn forward_without_adapter(model: ModelId) -> Transition {
    Transition::Forward { model, adapter: AdapterChoice::Off, purpose: None }
}

/// `start E`, with the real weights.
pub(crate) const fn start(engine: ModelId) -> Transition {
    Transition::Start { engine, dummy: false }
}

/// `sync M E`, with the options that `set` turns on.
pub(crate) fn sync_with(
    from: ModelId,
    to: ModelId,
    set: impl FnOnce(&mut SyncOptions),
) -> Transition {
    let mut options = SyncOptions::default();
    set(&mut options);
    Transition::Sync { from, to, options }
}
