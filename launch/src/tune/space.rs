//! A launch's own settings, as a space for the search in `shardlock_check::tune`.

use shardlock_check::Verdict;
use shardlock_check::tune::{ChangeKind, Pick, Score, Space, Tunable};
use shardlock_core::{Bytes, Rule};
use shardlock_job::End;

use super::matrix::{VersionMatrix, VersionResult};
use crate::recipe::tunables::{Override, TunableKey};

/// The fix of one fault can uncover another, but never many in a row.
const FAULT_ROUNDS_MAX: usize = 4;

/// The settings that the recipe offers under the worst version. A set of changes is scored by
/// running the recipe again, under every version that has their keys.
pub(super) struct LaunchSpace<'s, 'a> {
    matrix: &'s VersionMatrix<'a>,
    /// Known cures, which every candidate begins with.
    cures: Vec<Override>,
    keys: Vec<TunableKey>,
    /// The bytes to keep free on each GPU at the high end.
    headroom: Bytes,
}

impl<'s, 'a> LaunchSpace<'s, 'a> {
    /// Starts from the known cures for breaches of the rules that `may_cure` accepts.
    pub(super) fn new(
        matrix: &'s VersionMatrix<'a>,
        headroom: Bytes,
        may_cure: impl Fn(Rule) -> bool,
    ) -> Self {
        let mut cures: Vec<Override> = Vec::new();
        let mut keys = Vec::new();
        for _ in 0..FAULT_ROUNDS_MAX {
            let results: Vec<VersionResult> =
                matrix.results_with(&cures, &matrix.options).flatten().collect();
            if let Some(worst) = results.first() {
                keys.clone_from(&worst.translation.tunables);
            }
            let mut fresh: Vec<Override> = results
                .iter()
                .flat_map(VersionResult::known_cures)
                .filter(|(rule, cure)| may_cure(*rule) && !cures.contains(cure))
                .map(|(_, cure)| cure.clone())
                .filter(|cure| matrix.can_write(cure))
                .collect();
            if fresh.is_empty() {
                break;
            }
            fresh.sort_by(|a, b| a.key.cmp(&b.key));
            fresh.dedup_by(|a, b| a.key == b.key);
            cures.retain(|old| fresh.iter().all(|new| new.key != old.key));
            cures.extend(fresh);
        }
        Self { matrix, cures, keys, headroom }
    }

    /// The same, with the settings that any version offers and all of them have.
    pub(super) fn for_every_version(mut self) -> Self {
        let Self { matrix, cures, keys, .. } = &mut self;
        for result in matrix.results_with(cures, &matrix.options).flatten() {
            for offered in result.translation.tunables {
                if keys.iter().all(|known| known.key() != offered.key()) {
                    keys.push(offered);
                }
            }
        }
        let is_shared = |choice: &Vec<Override>| {
            matrix.versions_that_take(choice).count() == matrix.results.len()
        };
        keys.retain(|key| key.choices.first().is_some_and(is_shared));
        self
    }

    /// What one pick sets.
    pub(super) fn choice(&self, pick: Pick) -> &[Override] {
        let choice = self.keys.get(pick.tunable).and_then(|key| key.choices.get(pick.choice));
        choice.map_or(&[], Vec::as_slice)
    }

    pub(super) fn has_kind(&self, picks: &[Pick], kind: ChangeKind) -> bool {
        picks.iter().filter_map(|pick| self.keys.get(pick.tunable)).any(|key| key.kind == kind)
    }

    /// The cures with `picks` on top, less whatever the launch already says.
    pub(super) fn overrides(&self, picks: &[Pick]) -> Vec<Override> {
        let mut overrides = self.cures.clone();
        // Picks come mildest first, and the size of a micro-batch has the last word on its key.
        let (sizes, others): (Vec<Pick>, Vec<Pick>) =
            picks.iter().partition(|pick| self.has_kind(&[**pick], ChangeKind::Batch));
        let sets_size = |change: &Override| {
            sizes.iter().flat_map(|pick| self.choice(*pick)).any(|size| size.key == change.key)
        };
        for pick in picks {
            for change in self.choice(*pick) {
                if !(others.contains(pick) && sets_size(change)) {
                    overrides.retain(|earlier| earlier.key != change.key);
                    overrides.push(change.clone());
                }
            }
        }
        overrides.retain(|change| !change.keeps(&self.matrix.current(&change.key)));
        overrides
    }

    /// The choices of one setting that change anything. Numbers are in order of their distance from
    /// the launch's own.
    fn nearest_first(&self, tunable: usize, choices: usize) -> Vec<usize> {
        let distance = |choice: &usize| {
            let change = self.choice(Pick { tunable, choice: *choice }).first()?;
            let current: i64 = self.matrix.current(&change.key).value.parse().ok()?;
            Some(current.abs_diff(change.value.parse().ok()?))
        };
        let unchanged = self.overrides(&[]);
        let is_a_change =
            |choice: &usize| self.overrides(&[Pick { tunable, choice: *choice }]) != unchanged;
        let mut order: Vec<usize> = (0..choices).filter(is_a_change).collect();
        order.sort_by_cached_key(distance);
        order
    }
}

impl Space for LaunchSpace<'_, '_> {
    fn tunables(&self) -> Vec<Tunable> {
        let tunable = |(position, key): (usize, &TunableKey)| {
            let choices = key.choices.len();
            match key.kind {
                ChangeKind::Batch => Tunable::batch(choices),
                ChangeKind::Fraction => Tunable::fraction(choices),
                kind => Tunable::listed(kind, choices, self.nearest_first(position, choices)),
            }
        };
        self.keys.iter().enumerate().map(tunable).collect()
    }

    fn score(&self, picks: &[Pick], goal: Verdict) -> Option<Score> {
        let overrides = self.overrides(picks);
        let options = &self.matrix.options;
        let limit = options.gpu_memory - self.headroom;
        let mut score = Score { edits: overrides.len(), ..Score::ZERO };
        for result in self.matrix.results_with(&overrides, options) {
            let result = result?;
            score.add(result.score(End::High, limit));
            if score.verdict > goal {
                break;
            }
        }
        Some(score)
    }
}
