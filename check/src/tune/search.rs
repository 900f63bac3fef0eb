//! The questions that are asked of a [`Space`]. None of them tries every combination.

use std::cell::RefCell;
use std::collections::BTreeMap;

use shardlock_core::Bytes;

use super::{ChangeKind, Pick, Probing, Score, Space, Tunable};
use crate::Verdict;
use crate::arithmetic::bisect;

/// Searches one [`Space`], and scores no set of picks twice for one goal.
pub struct Search<'a> {
    space: &'a dyn Space,
    pub(super) tunables: Vec<Tunable>,
    scores: RefCell<BTreeMap<Question, Option<Score>>>,
}

/// The arguments of [`Space::score`].
type Question = (Vec<Pick>, Verdict);

impl<'a> Search<'a> {
    /// Scores nothing yet.
    pub fn new(space: &'a dyn Space) -> Self {
        Self { space, tunables: space.tunables(), scores: RefCell::default() }
    }

    /// The least change with which the job, with `others` made too, reaches `goal`. It is to the
    /// first setting of `kind` that has one.
    pub fn nearest_of_kind(
        &self,
        kind: ChangeKind,
        others: &[Pick],
        goal: Verdict,
    ) -> Option<Pick> {
        self.of_kind(kind).find_map(|tunable| self.nearest(tunable, others, goal))
    }

    fn nearest(&self, tunable: usize, others: &[Pick], goal: Verdict) -> Option<Pick> {
        let Tunable { choices, probing, .. } = self.tunables.get(tunable)?;
        let with = |choice| self.with(others, Pick { tunable, choice });
        let reaches = |choice| self.reaches(&with(choice), goal);
        let choice = match probing {
            Probing::InTurn(order) => order.iter().copied().find(|choice| reaches(*choice)),
            Probing::Bisect => first_where(*choices, reaches),
            Probing::BisectWindow => {
                let starves = |choice| self.starves_engine(&with(choice), goal);
                let edge = if self.starves_engine(others, goal) {
                    first_where(*choices, starves).and_then(|first| first.checked_sub(1))
                } else {
                    window_start(*choices, |choice| reaches(choice) || starves(choice))
                };
                edge.filter(|choice| reaches(*choice))
            }
            Probing::Double(now) => {
                let doubled = std::iter::successors(Some(*now), |count| count.checked_mul(2));
                let mut counts = doubled.skip(1).take_while(|count| count < choices);
                let enough = counts.find(|count| reaches(*count))? as u64;
                Some(bisect(enough, enough / 2, |count| reaches(count as usize)) as usize)
            }
        };
        Some(Pick { tunable, choice: choice? })
    }

    /// Few and mild changes, of `kinds` only, with which the job reaches `goal`.
    ///
    /// The kinds are tried in order. A kind that only saves memory but is not enough stays in
    /// force, at its most saving, while the next is tried. As soon as the goal is reached, each
    /// change is taken back if it is not needed, and eased if it is.
    ///
    /// Take a job that is 10 GiB short, with two offloads that save 6 GiB and nothing, and
    /// micro-batches of 8 sequences that take 1 GiB each. Neither offload is enough, nor are both.
    /// Both with a micro-batch of 1 are. The micro-batch is then eased to 4 by bisection, the second
    /// offload is dropped, and the first is kept.
    pub fn fix(&self, goal: Verdict, kinds: &[ChangeKind]) -> Option<Vec<Pick>> {
        let mut in_force = Vec::new();
        if self.reaches(&in_force, goal) {
            return Some(in_force);
        }
        for &kind in kinds {
            if let Some(picks) = self.fix_by(kind, &in_force, goal) {
                return Some(self.relax(picks, goal));
            }
            if kind.only_saves() {
                in_force = self.with_least_memory(&in_force, kind);
            }
        }
        None
    }

    /// Picks that reach `goal` by changes of `kind`, with or without those `in_force`.
    fn fix_by(&self, kind: ChangeKind, in_force: &[Pick], goal: Verdict) -> Option<Vec<Pick>> {
        let one_change =
            |others: &[Pick]| Some(self.with(others, self.nearest_of_kind(kind, others, goal)?));
        if matches!(kind, ChangeKind::Placement | ChangeKind::Layout)
            && let Some(alone) = one_change(&[])
        {
            return Some(alone);
        }
        if !kind.only_saves()
            && let Some(on_top) = one_change(in_force)
        {
            return Some(on_top);
        }
        let mut candidates = vec![self.with_least_memory(in_force, kind)];
        if kind == ChangeKind::Batch && goal == Verdict::Ok {
            // An update in one micro-batch has no reduction to defer, so it can fit where smaller
            // ones do not. If it fits only with the shortest sequences, it is no advice.
            let whole = |tunable| self.with(in_force, Pick { tunable, choice: 0 });
            candidates.extend(self.of_kind(kind).map(whole));
        }
        candidates.into_iter().find(|picks| self.reaches(picks, goal))
    }

    /// Drops each pick that `goal` does not need, costliest first, and eases those that it does.
    fn relax(&self, mut picks: Vec<Pick>, goal: Verdict) -> Vec<Pick> {
        for pick in picks.clone().into_iter().rev() {
            let others = without(&picks, pick.tunable);
            if self.reaches(&others, goal) {
                picks = others;
            } else if self.kind(pick).is_some_and(ChangeKind::only_saves) {
                let with = |choice| self.with(&others, Pick { choice, ..pick });
                let reaches = |choice| {
                    self.is_a_change(Pick { choice, ..pick }) && self.reaches(&with(choice), goal)
                };
                let eased = first_where(pick.choice + 1, reaches);
                picks = with(eased.unwrap_or(pick.choice));
            }
        }
        picks
    }

    /// For each micro-batch and engine fraction, the largest that is `ok` and leaves the headroom.
    /// Where no one of them is enough, there is one item that changes several.
    pub fn largest(&self) -> Vec<Vec<Pick>> {
        let kinds = [ChangeKind::Batch, ChangeKind::Fraction];
        let tunables = kinds.into_iter().flat_map(|kind| self.of_kind(kind));
        let alone: Vec<_> = tunables.filter_map(|it| Some(vec![self.largest_of(it)?])).collect();
        if !alone.is_empty() {
            return alone;
        }
        self.cheapest_of(&kinds, Verdict::Ok).into_iter().filter(|it| !it.is_empty()).collect()
    }

    fn largest_of(&self, tunable: usize) -> Option<Pick> {
        let Tunable { kind, choices, .. } = *self.tunables.get(tunable)?;
        let with = |choice| [Pick { tunable, choice }];
        let fits = |choice| self.has_headroom(&with(choice));
        let choice = match kind {
            // As in `fix_by`, an update in one micro-batch can fit where smaller ones do not.
            ChangeKind::Batch if fits(0) => 0,
            ChangeKind::Batch => first_where(choices, fits)?,
            _ => {
                let starves = |choice| self.starves_engine(&with(choice), Verdict::Ok);
                window_start(choices, |choice| fits(choice) || starves(choice))?
            }
        };
        fits(choice).then_some(Pick { tunable, choice })
    }

    /// The verdict with `picks` made, if that is `goal` or better.
    pub fn verdict_within(&self, picks: &[Pick], goal: Verdict) -> Option<Verdict> {
        Some(self.score(picks, goal)?.verdict).filter(|verdict| *verdict <= goal)
    }

    fn reaches(&self, picks: &[Pick], goal: Verdict) -> bool {
        self.verdict_within(picks, goal).is_some()
    }

    fn has_headroom(&self, picks: &[Pick]) -> bool {
        let score = self.score(picks, Verdict::Ok);
        score.is_some_and(|score| score.verdict == Verdict::Ok && score.excess == Bytes::ZERO)
    }

    fn starves_engine(&self, picks: &[Pick], goal: Verdict) -> bool {
        self.score(picks, goal).is_some_and(|score| score.engine_verdict > goal)
    }

    pub(super) fn score(&self, picks: &[Pick], goal: Verdict) -> Option<Score> {
        let mut scores = self.scores.borrow_mut();
        *scores.entry((picks.to_vec(), goal)).or_insert_with(|| self.space.score(picks, goal))
    }

    /// A choice that a setting does not list is what the job has already.
    fn is_a_change(&self, pick: Pick) -> bool {
        match self.tunables.get(pick.tunable).map(|setting| &setting.probing) {
            Some(Probing::InTurn(order)) => order.contains(&pick.choice),
            _ => true,
        }
    }

    fn kind(&self, pick: Pick) -> Option<ChangeKind> {
        self.tunables.get(pick.tunable).map(|tunable| tunable.kind)
    }

    pub(super) fn of_kind(&self, kind: ChangeKind) -> impl Iterator<Item = usize> {
        let tunables = self.tunables.iter().enumerate();
        tunables.filter(move |(_, tunable)| tunable.kind == kind).map(|(position, _)| position)
    }

    /// `picks` with `pick` in place of any other of its tunable, mildest kind first.
    pub(super) fn with(&self, picks: &[Pick], pick: Pick) -> Vec<Pick> {
        let mut picks = without(picks, pick.tunable);
        picks.push(pick);
        picks.sort_by_key(|pick| (self.kind(*pick), pick.tunable));
        picks
    }

    /// `picks` with every tunable of `kind` at its last choice, unless the job has that already.
    pub(super) fn with_least_memory(&self, picks: &[Pick], kind: ChangeKind) -> Vec<Pick> {
        let mut picks = picks.to_vec();
        for (tunable, setting) in self.tunables.iter().enumerate() {
            let Some(choice) = setting.choices.checked_sub(1) else { continue };
            if setting.kind == kind && self.is_a_change(Pick { tunable, choice }) {
                picks = self.with(&picks, Pick { tunable, choice });
            }
        }
        picks
    }
}

pub(super) fn without(picks: &[Pick], tunable: usize) -> Vec<Pick> {
    picks.iter().copied().filter(|pick| pick.tunable != tunable).collect()
}

/// The first of `count` choices at which `holds`, given that it holds at all after that one.
pub(super) fn first_where(count: usize, holds: impl Fn(usize) -> bool) -> Option<usize> {
    if !holds(count.checked_sub(1)?) {
        return None;
    }
    window_start(count, holds)
}

/// The same, but taking the last choice to hold without asking. The smallest fractions can fail in
/// more ways than by starving the engine, and that must not hide the ones that fit.
fn window_start(count: usize, holds: impl Fn(usize) -> bool) -> Option<usize> {
    // Counting from 1 leaves 0 to stand for the place before the first choice.
    let number = bisect(count as u64, 0, |number| holds(number as usize - 1));
    (number as usize).checked_sub(1)
}
