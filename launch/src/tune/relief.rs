//! The search for settings that would have saved a run that died, whatever was predicted for it.

use shardlock_check::Verdict;
use shardlock_check::tune::{ChangeKind, Pick, Score, Search, Space, Tunable};
use shardlock_core::Bytes;
use shardlock_job::Library;

use super::matrix::VersionMatrix;
use super::runs;
use super::space::LaunchSpace;
use crate::observed::{Prediction, Shortage};
use crate::read::Launch;
use crate::{LaunchFix, Options, Refusal};

/// What is predicted of a launch under each of its versions, worst first.
pub(crate) fn predictions(launch: &Launch, options: &Options) -> Result<Vec<Prediction>, Refusal> {
    let library = Library::default();
    let (matrix, _) = runs::worst(launch, options, &library)?;
    let prompt_limit = matrix.current(matrix.framework.traces.prompt_limit_key).value.parse().ok();
    let predictions = matrix.results.iter().map(|result| Prediction {
        framework: matrix.framework.name(),
        release: result.versions.release.name,
        version: matrix.label(result),
        verdict: result.verdict,
        is_refused: result.translation.faults.iter().any(|fault| fault.certain),
        possible_fault: (result.translation.faults.iter())
            .find(|it| !it.certain)
            .map(|it| it.message.clone()),
        longest: result.translation.longest,
        job: result.job().clone(),
        report: result.report().clone(),
        settings: result.translation.used.clone(),
        prompt_limit,
    });
    Ok(predictions.collect())
}

/// Changes with which the launch passes its check and also makes up for `shortage`.
pub(crate) fn fix(
    launch: &Launch,
    options: &Options,
    shortage: &Shortage,
) -> Result<Option<LaunchFix>, Refusal> {
    let library = Library::default();
    let (matrix, _) = runs::worst(launch, options, &library)?;
    let for_all = fix_for_all(&matrix, shortage);
    if for_all.is_some() || matrix.results.len() == 1 {
        return Ok(for_all);
    }
    let only_for = Some(matrix.label(matrix.worst()?));
    let for_worst = fix_for_all(&matrix.narrowed(|position, _| position == 0), shortage);
    Ok(for_worst.map(|fix| LaunchFix { only_for, ..fix }))
}

/// The run has died once, so a change that is sure is worth more than one that is mild. Only the
/// precision, which changes the results, comes after a change that may not be enough.
fn fix_for_all(matrix: &VersionMatrix<'_>, shortage: &Shortage) -> Option<LaunchFix> {
    use ChangeKind::{Batch, Fraction, Layout, Placement, Precision};
    let exact: &[ChangeKind] = &[Placement, Batch, Fraction, Layout];
    let any: &[ChangeKind] = &[Placement, Batch, Fraction, Layout, Precision];
    let attempts = [
        (exact, Verdict::Ok),
        (exact, Verdict::AtRisk),
        (any, Verdict::Ok),
        (any, Verdict::AtRisk),
    ];

    let launch = LaunchSpace::new(matrix, Bytes::ZERO, |_| true);
    let space = ReliefSpace { launch: &launch, matrix, shortage };
    let search = Search::new(&space);
    let found =
        attempts.into_iter().find_map(|(kinds, goal)| Some((goal, search.fix(goal, kinds)?)));
    // A node is relieved by fewer offloads, which is where the cheapest placement lies.
    let (verdict, picks) = found.or_else(|| {
        let picks = Search::new(&launch).cheapest();
        let verdict = space.score(&picks, Verdict::AtRisk)?.verdict;
        (verdict != Verdict::Fails).then_some((verdict, picks))
    })?;
    let overrides = launch.overrides(&picks);
    let serves_all = matrix.versions_that_take(&overrides).count() == matrix.results.len();
    (!overrides.is_empty()).then_some(LaunchFix {
        changes: matrix.changes(&overrides),
        verdict,
        only_for: matrix.results.first().filter(|_| !serves_all).map(|worst| matrix.label(worst)),
        lowers_precision: launch.has_kind(&picks, Precision),
    })
}

/// A launch's settings, where a change also fails if it frees too little.
struct ReliefSpace<'s, 'm, 'a> {
    launch: &'s LaunchSpace<'m, 'a>,
    matrix: &'s VersionMatrix<'a>,
    shortage: &'s Shortage,
}

impl Space for ReliefSpace<'_, '_, '_> {
    fn tunables(&self) -> Vec<Tunable> {
        self.launch.tunables()
    }

    fn score(&self, picks: &[Pick], goal: Verdict) -> Option<Score> {
        let mut score = self.launch.score(picks, goal)?;
        let overrides = self.launch.overrides(picks);
        for result in self.matrix.results_with(&overrides, &self.matrix.options) {
            let result = result?;
            let gain =
                self.shortage.gain(&self.matrix.label(&result), result.job(), result.report());
            let verdict = self.shortage.verdict_of_fix(gain);
            score.verdict = score.verdict.max(verdict);
            if self.shortage.starves_engine() {
                score.engine_verdict = score.engine_verdict.max(verdict);
            }
            if score.verdict > goal && !self.shortage.starves_engine() {
                break;
            }
        }
        Some(score)
    }
}
