//! A short way to write down a framework's order of moves.

use shardlock_job::file::Entry;

/// Transitions in their text form, in which `M` stands for one model.
#[derive(Clone, Debug, Default)]
#[must_use]
pub(crate) struct Steps {
    model: &'static str,
    entries: Vec<Entry>,
}

impl Steps {
    pub(crate) fn of(model: &'static str) -> Self {
        Self { model, entries: Vec::new() }
    }

    /// Adds transitions, which are separated by commas.
    pub(crate) fn then(mut self, transitions: &str) -> Self {
        let texts = transitions.split(", ").map(|text| text.replace('M', self.model));
        self.entries.extend(texts.map(Entry::Do));
        self
    }

    pub(crate) fn when(self, condition: bool, transitions: &str) -> Self {
        if condition { self.then(transitions) } else { self }
    }

    /// Adds another order, if there is one.
    pub(crate) fn and(mut self, other: impl Into<Option<Self>>) -> Self {
        self.entries.extend(other.into().into_iter().flat_map(|other| other.entries));
        self
    }

    /// Adds `body` for the steps that are multiples of `period`, if there is one.
    pub(crate) fn every(self, period: Option<u32>, body: Self) -> Self {
        match period {
            None => self,
            Some(1) => self.and(body),
            Some(period) => self.block(Entry::every(period, body.entries)),
        }
    }

    pub(crate) fn repeat(self, times: u32, body: Self) -> Self {
        if times > 1 { self.block(Entry::repeat(times, body.entries)) } else { self.and(body) }
    }

    pub(crate) fn maybe(self, body: Self) -> Self {
        self.block(Entry::maybe(body.entries))
    }

    fn block(mut self, block: Entry) -> Self {
        self.entries.push(block);
        self
    }

    pub(crate) fn into_entries(self) -> Vec<Entry> {
        self.entries
    }
}
