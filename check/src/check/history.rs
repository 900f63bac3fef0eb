//! What happened on each path of a search, for saying how a job came to a finding.

use shardlock_core::{PartId, PartSet, Tick};

use super::{Choice, Mark};

/// The events of all paths as a tree, so that a fork copies none of them.
#[derive(Default)]
pub(super) struct History {
    /// Each event, with the one before it on its path.
    events: Vec<(Event, Latest)>,
}

/// The last event of one path, if it has had any.
#[derive(Clone, Copy, Default)]
pub(super) struct Latest(Option<usize>);

#[derive(Clone, Copy)]
pub(super) enum Event {
    Ran { mark: Mark, tick: Tick, changed: PartSet },
    Refused,
    Chose(Choice),
}

impl History {
    /// How many events there are, on all paths.
    pub(super) fn length(&self) -> usize {
        self.events.len()
    }

    pub(super) fn record(&mut self, latest: &mut Latest, event: Event) {
        self.events.push((event, *latest));
        *latest = Latest(Some(self.events.len() - 1));
    }

    /// The transition that ran at the moment `wanted`.
    pub(super) fn mark_at(&self, latest: Latest, wanted: Tick) -> Option<Mark> {
        self.backwards(latest).find_map(|event| match event {
            Event::Ran { mark, tick, .. } if tick == wanted => Some(mark),
            _ => None,
        })
    }

    pub(super) fn last_change(&self, latest: Latest, part: PartId) -> Option<Mark> {
        self.backwards(latest).find_map(|event| match event {
            Event::Ran { mark, changed, .. } if changed.contains(part) => Some(mark),
            _ => None,
        })
    }

    /// Which way each `maybe` block went from `first_step` on, in order.
    pub(super) fn choices_since(&self, latest: Latest, first_step: u64) -> Vec<Choice> {
        let all = self.backwards(latest).filter_map(|event| match event {
            Event::Chose(choice) => Some(choice),
            _ => None,
        });
        let mut choices: Vec<_> = all.take_while(|choice| choice.step >= first_step).collect();
        choices.reverse();
        choices
    }

    fn backwards(&self, latest: Latest) -> impl Iterator<Item = Event> {
        let get = |Latest(index)| self.events.get(index?);
        std::iter::successors(get(latest), move |(_, before)| get(*before)).map(|(event, _)| *event)
    }
}
