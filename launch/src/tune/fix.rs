//! Few and mild changes with which a launch gets a better verdict.

use shardlock_check::Verdict;
use shardlock_check::tune::{ChangeKind, Search};
use shardlock_core::Bytes;

use super::assessment::LaunchFix;
use super::matrix::VersionMatrix;
use super::runs;
use super::space::LaunchSpace;
use crate::read::Launch;

/// The fix of one run of a script may leave another that needs more, but not many in a row.
const RUNS_FIXED_MAX: usize = 4;

/// A fix that does what it says when it is appended to `launch`, whose worst run has `matrix`.
pub(super) fn find(launch: &Launch, matrix: &VersionMatrix<'_>) -> Option<LaunchFix> {
    let mut fix = fix_for_run(matrix)?;
    for _ in 0..RUNS_FIXED_MAX {
        let arguments: Vec<_> = fix.changes.iter().map(|it| it.argument.clone()).collect();
        let fixed = launch.appending(&arguments);
        let (after, _) = runs::worst(&fixed, &matrix.options, matrix.library).ok()?;
        let is_meant = |label| fix.only_for.as_ref().is_none_or(|only| *only == label);
        let after = after.narrowed(|_, result| is_meant(after.label(result)));
        if after.results.first()?.verdict <= fix.verdict {
            return Some(fix);
        }
        let more = fix_for_all(&after)?;
        for mut change in more.changes {
            if let Some(known) = fix.changes.iter().position(|it| it.from.key == change.from.key) {
                change.from = fix.changes.remove(known).from;
            }
            fix.changes.push(change);
        }
        fix.verdict = fix.verdict.max(more.verdict);
        fix.lowers_precision |= more.lowers_precision;
    }
    None
}

/// A fix for every version, or else one for the worst alone.
fn fix_for_run(matrix: &VersionMatrix<'_>) -> Option<LaunchFix> {
    let for_all = fix_for_all(matrix);
    if for_all.is_some() || matrix.results.len() == 1 {
        return for_all;
    }
    let for_worst = fix_for_all(&matrix.narrowed(|position, _| position == 0))?;
    Some(LaunchFix { only_for: Some(matrix.label(matrix.results.first()?)), ..for_worst })
}

/// Prefers `ok` to `at-risk`, but changes the layout or the precision only if neither can be had
/// without that.
fn fix_for_all(matrix: &VersionMatrix<'_>) -> Option<LaunchFix> {
    use ChangeKind::{Batch, Fraction, Layout, Placement, Precision};
    let mild: &[ChangeKind] = &[Placement, Batch, Fraction];
    let any: &[ChangeKind] = &[Placement, Batch, Fraction, Layout, Precision];
    let attempts =
        [(mild, Verdict::Ok), (mild, Verdict::AtRisk), (any, Verdict::Ok), (any, Verdict::AtRisk)];

    let worst = matrix.results.first()?;
    let space = LaunchSpace::new(matrix, Bytes::ZERO, |_| true);
    let search = Search::new(&space);
    let (verdict, picks) = attempts
        .into_iter()
        .filter(|(_, goal)| *goal < worst.verdict)
        .find_map(|(kinds, goal)| Some((goal, search.fix(goal, kinds)?)))?;
    let overrides = space.overrides(&picks);
    let serves_all = matrix.versions_that_take(&overrides).count() == matrix.results.len();
    Some(LaunchFix {
        changes: matrix.changes(&overrides),
        verdict,
        only_for: (!serves_all).then(|| matrix.label(worst)),
        lowers_precision: space.has_kind(&picks, Precision),
    })
}
