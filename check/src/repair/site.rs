//! The place of a refusal in a schedule, and the kinds of edit that can be made around it.

use shardlock_core::{Machine, Transition};
use shardlock_job::Section;

use super::{Candidate, Position, transition};

/// The most transitions that one suggestion tries in another form.
const REWRITES_MAX: usize = 32;

/// Edited schedules, best first. `None` is an edit that cannot be made here.
pub(super) type Suggestions = Vec<Option<Candidate>>;

pub(super) struct Site<'a> {
    pub(super) candidate: &'a Candidate,
    /// The machine that refused.
    pub(super) machine: &'a Machine,
    /// Where insertions go: at the refused transition, or ahead of a loop that it is in.
    pub(super) here: Position,
    pub(super) refused: Transition,
}

impl Site<'_> {
    pub(super) fn insert(&self, new: &[Transition]) -> Option<Candidate> {
        Some(self.candidate.clone().splice(self.here, 0, new))
    }

    /// Puts `new` in place of the refused transition, unless an `offloaded` block made it or work
    /// would be lost.
    pub(super) fn replace(&self, new: &[Transition]) -> Option<Candidate> {
        self.own_place()?;
        let keeps_work = !new.is_empty() || self.refused.phase(self.machine.spec()).is_none();
        keeps_work.then(|| self.candidate.clone().splice(self.here, 1, new))
    }

    /// `here`, if the refused transition is written there.
    fn own_place(&self) -> Option<Position> {
        self.transitions().any(|found| found == (self.here, self.refused)).then_some(self.here)
    }

    /// Inserts into init, as late as still comes before the breach.
    pub(super) fn append_to_init(&self, new: &[Transition]) -> Option<Candidate> {
        let end = (Section::Init, self.candidate.schedule.init.len());
        Some(self.candidate.clone().splice(self.here.min(end), 0, new))
    }

    pub(super) fn after_last(&self, anchor: Transition, new: Transition) -> Option<Candidate> {
        let (section, at) = self.last(anchor)?;
        Some(self.candidate.clone().splice((section, at + 1), 0, &[new]))
    }

    pub(super) fn moved_after(&self, moved: Transition, anchor: Transition) -> Option<Candidate> {
        let old = if moved == self.refused { self.own_place()? } else { self.last(moved)? };
        let without = self.candidate.clone().splice(old, 1, &[]);
        Site { candidate: &without, ..*self }.after_last(anchor, moved)
    }

    /// One candidate for each transition that `new` has another form of.
    pub(super) fn rewrite(&self, new: impl Fn(Transition) -> Option<Transition>) -> Suggestions {
        let rewritten = self.transitions().filter_map(|(place, old)| Some((place, new(old)?)));
        rewritten
            .take(REWRITES_MAX)
            .map(|(place, new)| Some(self.candidate.clone().splice(place, 1, &[new])))
            .collect()
    }

    fn last(&self, wanted: Transition) -> Option<Position> {
        self.transitions().filter(|&(_, found)| found == wanted).map(|(place, _)| place).last()
    }

    fn transitions(&self) -> impl Iterator<Item = (Position, Transition)> {
        [Section::Init, Section::Step].into_iter().flat_map(|section| {
            let ops = self.candidate.schedule.ops(section).iter().enumerate();
            ops.filter_map(move |(at, op)| Some(((section, at), transition(op)?)))
        })
    }
}
