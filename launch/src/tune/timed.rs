//! One search for a plan, in which changes cost the seconds that they add to a step.

use shardlock_check::Verdict;
use shardlock_check::tune::{ChangeKind, Pick, Score, Search, Space, Tunable};
use shardlock_core::Bytes;
use shardlock_job::End;

use super::matrix::{VersionMatrix, VersionResult};
use super::plan::keeps_batches;
use super::space::LaunchSpace;
use super::timing::StepTime;
use crate::recipe::tunables::Override;

/// The part of a step that a change other than of placement counts as, beyond its own seconds. It has
/// effects on speed that the estimate does not see.
const DOUBT: f64 = 0.03;

/// What a search looks for.
#[derive(Clone, Copy)]
pub(super) enum Target<'k> {
    /// The placement that fits best, with this headroom.
    Placement(Bytes),
    /// Changes of these kinds with which the high end fits, with this headroom.
    Ok(&'k [ChangeKind], Bytes),
    /// Changes with which the low end fits.
    AtRisk(&'k [ChangeKind]),
}

/// The cheapest changes that every version in `matrix` takes, and that reach `target` under each.
///
/// Versions mostly agree. So the search scores only the newest and the worst, and is run again with
/// any other that does worse with its result.
pub(super) fn search_timed(
    matrix: &VersionMatrix<'_>,
    target: Target<'_>,
    before: StepTime,
) -> Option<Vec<Override>> {
    let (end, headroom) = match target {
        Target::Placement(headroom) | Target::Ok(_, headroom) => (End::High, headroom),
        Target::AtRisk(_) => (End::Low, Bytes::ZERO),
    };
    let launch = LaunchSpace::new(matrix, headroom, keeps_batches).for_every_version();
    let mut scored = vec![matrix.newest()?, matrix.results.first()?];
    scored.dedup_by(|a, b| std::ptr::eq(*a, *b));
    let limit = matrix.options.gpu_memory - headroom;
    let mut space = TimedSpace { launch: &launch, matrix, scored, end, limit, before };
    loop {
        let search = Search::new(&space);
        let picks = match target {
            Target::Placement(_) => search.cheapest(),
            Target::Ok(kinds, _) => search.cheapest_of(kinds, Verdict::Ok)?,
            Target::AtRisk(kinds) => search.cheapest_of(kinds, Verdict::AtRisk)?,
        };
        let overrides = launch.overrides(&picks);
        match space.doing_worse(&overrides) {
            Some(other) => space.scored.push(other),
            None => return Some(overrides),
        }
    }
}

struct TimedSpace<'s, 'a> {
    launch: &'s LaunchSpace<'s, 'a>,
    matrix: &'s VersionMatrix<'a>,
    /// The versions that are scored. The first is the newest, and gives the time.
    scored: Vec<&'s VersionResult>,
    end: End,
    limit: Bytes,
    before: StepTime,
}

impl<'s> TimedSpace<'s, '_> {
    /// A version that is not scored, and does worse with `overrides` than all that are.
    fn doing_worse(&self, overrides: &[Override]) -> Option<&'s VersionResult> {
        let standing = |version: &&VersionResult| {
            let result = self.matrix.result_with(version, overrides);
            let score = result.map(|result| result.score(self.end, self.limit));
            score.map_or((true, Verdict::Fails, Bytes::MAX), |it| (false, it.verdict, it.excess))
        };
        let worst = self.scored.iter().map(standing).max()?;
        let is_scored = |version| self.scored.iter().any(|it| std::ptr::eq(*it, version));
        self.matrix.results.iter().find(|version| !is_scored(*version) && standing(version) > worst)
    }

    fn microseconds(&self, mut time: StepTime, picks: &[Pick]) -> u64 {
        // The estimate of generation is too rough to change a layout for.
        time.generation = time.generation.max(self.before.generation);
        let others =
            picks.iter().filter(|it| !self.launch.has_kind(&[**it], ChangeKind::Placement));
        let doubt = others.count() as f64 * DOUBT * self.before.total();
        ((time.total() + doubt) * 1e6) as u64
    }
}

impl Space for TimedSpace<'_, '_> {
    fn tunables(&self) -> Vec<Tunable> {
        self.launch.tunables()
    }

    fn score(&self, picks: &[Pick], goal: Verdict) -> Option<Score> {
        let overrides = self.launch.overrides(picks);
        let mut score = Score { edits: overrides.len(), ..Score::ZERO };
        let mut time = None;
        for version in &self.scored {
            let result = self.matrix.result_with(version, &overrides)?;
            time.get_or_insert_with(|| result.step_time(&self.matrix.options));
            score.add(result.score(self.end, self.limit));
            if score.verdict > goal {
                break;
            }
        }
        Some(Score { cost: self.microseconds(time?, picks), ..score })
    }
}
