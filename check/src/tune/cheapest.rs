//! The changes with which a job fits at the least cost.

use shardlock_core::Bytes;

use super::search::{Search, first_where, without};
use super::{ChangeKind, Pick, Probing, Score};
use crate::Verdict;

/// Orders placements for [`Search::cheapest`]. Less is better, and the first field counts most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_invalid: bool,
    verdict: Verdict,
    excess: Bytes,
    cost: u64,
    edits: usize,
}

impl Search<'_> {
    /// A placement that fits best, then costs least, then takes the fewest edits.
    ///
    /// This is a local search, run from the job as it is and from the job with every offload on. It
    /// makes the best change of one setting until none improves, then the best change of two, and
    /// so on. With `n` settings, a move scores `n` placements, or `n²/2` where it takes two, and
    /// there are at most `2n` moves. No change of one or two settings improves on the result.
    ///
    /// Take a job that is 5 GiB short, with offloads A, B and C that save 8, 6 and 2 GiB and move
    /// as much. From all three, dropping A saves most, and dropping C still fits, which
    /// leaves B. From none, B is the one change that fits and moves least. Both runs give B.
    pub fn cheapest(&self) -> Vec<Pick> {
        let from_none = self.descend(Vec::new());
        let from_all = self.descend(self.with_least_memory(&[], ChangeKind::Placement));
        if self.rank(&from_all) < self.rank(&from_none) { from_all } else { from_none }
    }

    fn descend(&self, mut picks: Vec<Pick>) -> Vec<Pick> {
        let moves_max = 2 * self.of_kind(ChangeKind::Placement).count();
        for _ in 0..moves_max {
            let rank = self.rank(&picks);
            let best = |candidates: Vec<Vec<Pick>>| {
                let best = candidates.into_iter().min_by_key(|candidate| self.rank(candidate))?;
                (self.rank(&best) < rank).then_some(best)
            };
            let one_away = self.neighbours(&picks);
            let two_away = || one_away.iter().flat_map(|near| self.neighbours(near)).collect();
            match best(one_away.clone()).or_else(|| best(two_away())) {
                Some(better) => picks = better,
                None => break,
            }
        }
        picks
    }

    /// Every placement that differs from `picks` in one setting.
    fn neighbours(&self, picks: &[Pick]) -> Vec<Vec<Pick>> {
        let tunables = self.of_kind(ChangeKind::Placement);
        tunables.flat_map(|tunable| self.other_choices(picks, tunable)).collect()
    }

    fn other_choices(&self, picks: &[Pick], tunable: usize) -> Vec<Vec<Pick>> {
        let mut others = vec![without(picks, tunable)];
        if let Some(Probing::InTurn(order)) = self.tunables.get(tunable).map(|it| &it.probing) {
            others.extend(order.iter().map(|&choice| self.with(picks, Pick { tunable, choice })));
        }
        others.retain(|other| other != picks);
        others
    }

    fn rank(&self, picks: &[Pick]) -> Rank {
        let score = self.score(picks, Verdict::AtRisk);
        let Score { verdict, excess, cost, edits, .. } = score.unwrap_or(Score::ZERO);
        let rank = Rank { is_invalid: score.is_none(), verdict, excess, cost, edits };
        match verdict {
            // Failing by less is still failing, and not worth an edit.
            Verdict::Fails => Rank { excess: Bytes::ZERO, cost: 0, ..rank },
            Verdict::Ok | Verdict::AtRisk => rank,
        }
    }

    /// Changes of any of `kinds` with which the job reaches `goal` with no excess, and of which none
    /// can be left out.
    ///
    /// It makes every change that does no harm, each at its most saving. Then it takes them back,
    /// the costliest first, or eases those that are needed. That scores about three sets of picks
    /// for each setting.
    ///
    /// Take a job that is 5 GiB short, where streaming the weights saves 20 GiB for 100 seconds, an
    /// offload 4 GiB for 2 seconds, and a fused kernel 3 GiB for none. With all three it fits, and
    /// still does without streaming. Neither of the others can then go.
    pub fn cheapest_of(&self, kinds: &[ChangeKind], goal: Verdict) -> Option<Vec<Pick>> {
        let mut picks = Vec::new();
        for tunable in kinds.iter().flat_map(|kind| self.of_kind(*kind)) {
            if let Some(pick) = self.most_saving(tunable, &picks, goal) {
                picks = self.with(&picks, pick);
            }
        }
        if !self.fits(&picks, goal) {
            // Some settings help only at a choice in the middle.
            picks = self.fix(goal, kinds).filter(|picks| self.fits(picks, goal))?;
        }
        let mut costliest_first = picks.clone();
        costliest_first.sort_by_cached_key(|pick| self.cost(&without(&picks, pick.tunable)));
        for pick in costliest_first {
            picks = self.eased(&picks, pick, goal);
        }
        // A change may have been needed only beside a later one, and the job's own offloads may no
        // longer be.
        for pick in picks.clone() {
            picks = self.eased(&picks, pick, goal);
        }
        for tunable in self.of_kind(ChangeKind::Placement) {
            let mut choices = self.other_choices(&picks, tunable);
            choices.retain(|other| self.cost(other) < self.cost(&picks) && self.fits(other, goal));
            picks = choices.into_iter().min_by_key(|other| self.cost(other)).unwrap_or(picks);
        }
        Some(picks)
    }

    /// The choice of `tunable` that takes least memory, and makes nothing worse than `picks` do.
    fn most_saving(&self, tunable: usize, picks: &[Pick], goal: Verdict) -> Option<Pick> {
        let setting = self.tunables.get(tunable)?;
        let with = |choice| self.with(picks, Pick { tunable, choice });
        let before = self.whole_score(picks);
        let is_harmless = |choice: &usize| match (self.whole_score(&with(*choice)), before) {
            (None, _) => false,
            (Some(_), None) => true,
            (Some(after), Some(before)) => {
                let harm = |score: Score| (score.rule_verdict, score.engine_verdict, score.excess);
                harm(after) <= harm(before)
            }
        };
        let choice = match &setting.probing {
            Probing::InTurn(order) => {
                let mut last_first = order.clone();
                last_first.sort_by(|a, b| b.cmp(a));
                last_first.into_iter().find(is_harmless)
            }
            Probing::BisectWindow => {
                let starves = |choice| {
                    self.whole_score(&with(choice)).is_none_or(|it| it.engine_verdict > goal)
                };
                first_where(setting.choices, starves).unwrap_or(setting.choices).checked_sub(1)
            }
            Probing::Bisect | Probing::Double(_) => {
                setting.choices.checked_sub(1).filter(is_harmless)
            }
        };
        Some(Pick { tunable, choice: choice? })
    }

    /// `picks` without `pick`, or else with the mildest choice in its place that still fits.
    fn eased(&self, picks: &[Pick], pick: Pick, goal: Verdict) -> Vec<Pick> {
        let others = without(picks, pick.tunable);
        if self.fits(&others, goal) {
            return others;
        }
        let with = |choice| self.with(&others, Pick { choice, ..pick });
        let fits = |choice| self.fits(&with(choice), goal);
        let mildest = match self.tunables.get(pick.tunable).map(|setting| &setting.probing) {
            Some(Probing::InTurn(order)) => order.iter().copied().find(|choice| fits(*choice)),
            _ => first_where(pick.choice + 1, fits),
        };
        with(mildest.unwrap_or(pick.choice))
    }

    fn whole_score(&self, picks: &[Pick]) -> Option<Score> {
        self.score(picks, Verdict::Fails)
    }

    fn fits(&self, picks: &[Pick], goal: Verdict) -> bool {
        self.whole_score(picks).is_some_and(|it| it.verdict <= goal && it.excess == Bytes::ZERO)
    }

    fn cost(&self, picks: &[Pick]) -> u64 {
        self.whole_score(picks).map_or(u64::MAX, |score| score.cost)
    }
}
