//! The length of sequences up to which a launch that is at risk fits.

use shardlock_check::Verdict;
use shardlock_check::arithmetic::bisect;
use shardlock_core::{Rule, Transition};

use super::assessment::{BreakEven, FullBudget};
use super::matrix::{VersionMatrix, VersionResult};
use crate::Options;
use crate::recipe::lengths::SHORTEST;
use crate::recipe::translation::{Padding, Translation};
use crate::recipe::tunables::Override;

/// The most tokens in a sequence with which the high end fits, under each version that does not
/// fail at the low end.
pub(super) fn find(matrix: &VersionMatrix<'_>) -> Option<BreakEven> {
    let matrix = matrix.narrowed(|_, result| result.verdict < Verdict::Fails);
    let worst = matrix.results.first().filter(|result| result.verdict == Verdict::AtRisk)?;
    let is_ok = |result: &VersionResult| result.verdict == Verdict::Ok;
    if let Some(length) = longest_that(&matrix, &worst.translation, is_ok) {
        return Some(length);
    }
    // An engine's share can be in doubt at every length, which must not hide what length does.
    let fits_gpu = |result: &VersionResult| {
        result.translation.faults.is_empty()
            && result.report().high.gpu_peak() <= matrix.options.gpu_memory
    };
    let length = longest_that(&matrix, &worst.translation, fits_gpu)?;
    Some(BreakEven { suffices: false, ..length })
}

/// The longest sequences with which every version `passes`.
fn longest_that(
    matrix: &VersionMatrix<'_>,
    translation: &Translation,
    passes: impl Fn(&VersionResult) -> bool,
) -> Option<BreakEven> {
    let all_pass = |overrides: &[Override], options: &Options| {
        matrix.results_with(overrides, options).all(|result| result.as_ref().is_some_and(&passes))
    };
    let longest = translation.longest;
    let capped = last_where(SHORTEST.min(longest), longest, |tokens| {
        all_pass(&[], &Options { max_tokens: Some(tokens), ..matrix.options.clone() })
    });
    if let Some(tokens) = capped {
        return Some(BreakEven { tokens, change: None, suffices: true });
    }
    // Where sequences are padded to the launch's limit, only a lower limit helps.
    let Padding { prompt_tokens, response_key } = translation.padding?;
    let limit = |tokens: u64| Override::new(response_key, tokens - prompt_tokens);
    let tokens = last_where(prompt_tokens + 1, longest, |tokens| {
        all_pass(&[limit(tokens)], &matrix.options)
    })?;
    Some(BreakEven { tokens, change: Some(matrix.change(&limit(tokens))), suffices: true })
}

/// The largest number from `least` to `most` at which `holds`, given that it holds at all below it.
fn last_where(least: u64, most: u64, holds: impl Fn(u64) -> bool) -> Option<u64> {
    (least <= most && holds(least)).then(|| bisect(least, most.saturating_add(1), holds))
}

/// What a micro-batch that fills the update's budget of tokens needs, where that update is at risk.
pub(super) fn full_budget(matrix: &VersionMatrix<'_>) -> Option<FullBudget> {
    let worst = matrix.results.first().filter(|worst| worst.verdict == Verdict::AtRisk)?;
    let budget = worst.translation.token_budget.as_ref()?;
    let in_update = worst.report().findings.iter().find(|finding| {
        finding.violation.rule == Rule::GpuOverBudget
            && matches!(finding.mark.transition, Transition::Backward { .. })
    });
    let phase = in_update.filter(|_| matrix.options.mean_tokens.is_none())?.phase;
    let length = Some(budget.tokens.min(worst.translation.longest));
    let options = Options { mean_tokens: length, max_tokens: length, ..matrix.options.clone() };
    let filled = matrix.results_with(&[], &options).next()??;
    let peaks = filled.report().low.phases.iter().filter(|peak| peak.phase == phase);
    Some(FullBudget {
        setting: matrix.current(&budget.key),
        needs: peaks.map(|peak| peak.peak.bytes).max()?,
        has: options.gpu_memory,
    })
}
