//! Looking for changes to a launch's own settings. Every change that is offered has been checked.

use std::collections::BTreeSet;

use shardlock_core::{Bytes, Rule};

use super::matrix::{VersionMatrix, VersionResult};
use crate::Options;
use crate::recipe::builder::Translation;
use crate::recipe::lengths::SHORTEST;
use crate::recipe::tunables::{ChangeKind, Override, TunableKey};
use shardlock_check::Verdict;
use shardlock_check::arithmetic::bisect;

/// A fault's fix can uncover another, but never many in a row.
const FAULT_ROUNDS: usize = 4;

/// A lever, and the position of a choice among its own.
type Pick<'l> = (&'l TunableKey, usize);

/// Searches among the levers that the worst target offers.
pub(crate) struct Search<'s, 'a> {
    matrix: &'s VersionMatrix<'a>,
    /// Edits that every candidate begins with.
    base: Vec<Override>,
    translation: Translation,
    /// The bytes to keep free on each card at the high end.
    headroom: Bytes,
}

impl<'s, 'a> Search<'s, 'a> {
    /// Starts from the known cures for the breaches of the rules that `cures` picks.
    pub(crate) fn new(
        matrix: &'s VersionMatrix<'a>,
        headroom: Bytes,
        cures: impl Fn(Rule) -> bool,
    ) -> Self {
        let mut search =
            Self { matrix, base: Vec::new(), translation: Translation::default(), headroom };
        for _ in 0..FAULT_ROUNDS {
            let results: Vec<VersionResult> =
                matrix.variants(&search.base, &matrix.options).flatten().collect();
            let known = results.iter().flat_map(|result| known_cures(result, &cures));
            let mut fresh: Vec<Override> =
                known.filter(|edit| !search.base.contains(edit)).collect();
            fresh.sort_by(|a, b| a.key.cmp(&b.key));
            fresh.dedup_by(|a, b| a.key == b.key);
            if let Some(first) = results.into_iter().next() {
                search.translation = first.translation;
            }
            if fresh.is_empty() {
                break;
            }
            search.base.retain(|old| fresh.iter().all(|new| new.key != old.key));
            search.base.extend(fresh);
        }
        search
    }

    fn tunables(&self, kind: ChangeKind) -> impl Iterator<Item = &TunableKey> {
        self.translation.tunables.iter().filter(move |tunable| tunable.kind == kind)
    }

    /// Whether any of `edits` is a choice of a lever of `kind`.
    pub(crate) fn pulls(&self, kind: ChangeKind, edits: &[Override]) -> bool {
        self.tunables(kind)
            .flat_map(|tunable| tunable.choices.iter().flatten())
            .any(|edit| edits.contains(edit))
    }

    /// The base with `picks` on top, less whatever the launch already says.
    fn edits(&self, picks: &[Pick<'_>]) -> Vec<Override> {
        let picked: Vec<&Override> = picks
            .iter()
            .filter_map(|(tunable, index)| tunable.choices.get(*index))
            .flatten()
            .collect();
        let kept = self.base.iter().filter(|edit| picked.iter().all(|pick| pick.key != edit.key));
        kept.chain(picked.iter().copied())
            .filter(|edit| !edit.keeps(&self.matrix.current(&edit.key)))
            .cloned()
            .collect()
    }

    fn reaches(&self, goal: Verdict, picks: &[Pick<'_>]) -> bool {
        self.matrix.reaches(goal, &self.edits(picks))
    }

    /// Each lever of `kinds` at the choice that takes least memory.
    fn least_memory(&self, kinds: &[ChangeKind]) -> Vec<Pick<'_>> {
        kinds
            .iter()
            .flat_map(|kind| self.tunables(*kind))
            .map(|tunable| (tunable, tunable.choices.len() - 1))
            .collect()
    }

    /// Few and mild changes, of `kinds` only, with which no target does worse than `goal`.
    pub(crate) fn fix(&self, goal: Verdict, kinds: &[ChangeKind]) -> Option<Vec<Override>> {
        let mut pulled = Vec::new();
        if self.reaches(goal, &pulled) {
            return Some(self.edits(&pulled));
        }
        for &kind in kinds {
            // Less of a placement or a batch seldom takes more of a card. The others go either way.
            let is_monotone = matches!(kind, ChangeKind::Placement | ChangeKind::Batch);
            let picks = || self.tunables(kind).flat_map(|tunable| self.nearest_first(tunable));
            let alone =
                picks().filter(|_| matches!(kind, ChangeKind::Placement | ChangeKind::Layout));
            let on_top =
                picks().filter(|_| !is_monotone).map(|pick| [&pulled[..], &[pick]].concat());
            let mut candidates: Vec<Vec<Pick<'_>>> =
                alone.map(|pick| vec![pick]).chain(on_top).collect();
            let all = [pulled.clone(), self.least_memory(&[kind])].concat();
            candidates.push(all.clone());
            // An update in one micro-batch has no reduction to defer.
            let whole = self.tunables(kind).filter(|_| kind == ChangeKind::Batch);
            candidates.extend(whole.map(|tunable| [&pulled[..], &[(tunable, 0)]].concat()));
            if let Some(picks) = candidates.into_iter().find(|picks| self.reaches(goal, picks)) {
                return Some(self.edits(&self.relaxed(goal, picks)));
            }
            if is_monotone {
                pulled = all;
            }
        }
        None
    }

    fn nearest_first<'l>(&self, tunable: &'l TunableKey) -> Vec<Pick<'l>> {
        let distance = |(_, index): &Pick<'_>| {
            let edit = tunable.choices.get(*index)?.first()?;
            let current: f64 = self.matrix.current(&edit.key).value.parse().ok()?;
            Some(((edit.value.parse::<f64>().ok()? - current).abs() * 1000.0).round() as u64)
        };
        let mut picks: Vec<Pick<'l>> =
            (0..tunable.choices.len()).map(|index| (tunable, index)).collect();
        picks.sort_by_cached_key(distance);
        picks
    }

    /// Drops each pick that is not needed, costliest first, and eases those that are.
    fn relaxed<'l>(&self, goal: Verdict, mut picks: Vec<Pick<'l>>) -> Vec<Pick<'l>> {
        for position in (0..picks.len()).rev() {
            let (tunable, index) = picks.remove(position);
            if self.reaches(goal, &picks) {
                continue;
            }
            let with = |index| [&picks[..], &[(tunable, index)]].concat();
            let eased = match tunable.kind {
                ChangeKind::Placement | ChangeKind::Batch => {
                    first_true(index, |index| self.reaches(goal, &with(index)))
                }
                _ => index,
            };
            picks.insert(position, (tunable, eased));
        }
        picks
    }

    /// The placement that fits best, then moves least, then takes the fewest edits.
    pub(crate) fn cheapest(&self) -> Vec<Override> {
        let mut candidates: Vec<Vec<Pick<'_>>> = vec![Vec::new()];
        for tunable in self.tunables(ChangeKind::Placement) {
            let changes = (0..tunable.choices.len())
                .filter(|index| self.edits(&[(tunable, *index)]) != self.edits(&[]));
            let picks: Vec<Pick<'_>> = changes.map(|index| (tunable, index)).collect();
            let longer = candidates
                .iter()
                .flat_map(|old| picks.iter().map(move |pick| [&old[..], &[*pick]].concat()));
            candidates.extend(longer.collect::<Vec<_>>());
        }
        let scored = candidates
            .iter()
            .map(|picks| self.edits(picks))
            .filter_map(|edits| Some((self.score(&edits)?, edits)));
        scored
            .min_by_key(|(score, edits)| (*score, edits.len()))
            .map(|(_, edits)| edits)
            .unwrap_or_default()
    }

    /// The worst verdict, how far the phases are from fitting, and the traffic; less is better.
    fn score(&self, edits: &[Override]) -> Option<(Verdict, Bytes, Bytes)> {
        let mut score = (Verdict::Ok, Bytes::ZERO, Bytes::ZERO);
        for result in self.matrix.variants(edits, &self.matrix.options) {
            let VersionResult { verdict, checked, .. } = result?;
            let (report, card) = (&checked.1, self.matrix.options.gpu_memory);
            // Failing by less is still failing, and not worth an edit.
            if verdict == Verdict::Fails {
                return Some((verdict, Bytes::ZERO, Bytes::ZERO));
            }
            // The allocator's cache carries one phase's peak into the next, and it counts once.
            let peaks: BTreeSet<_> =
                report.high.phases.iter().map(|phase| phase.peak.bytes).collect();
            let over = peaks.into_iter().map(|peak| peak + self.headroom - card).sum();
            score =
                (score.0.max(verdict), score.1 + over, score.2 + report.traffic_per_step().total());
        }
        Some(score)
    }

    /// For each micro-batch and engine fraction, the largest that fits with the headroom.
    pub(crate) fn largest(&self) -> Vec<Vec<Override>> {
        let fits = |picks: &[Pick<'_>]| {
            self.score(&self.edits(picks))
                .is_some_and(|(verdict, over, _)| verdict == Verdict::Ok && over == Bytes::ZERO)
        };
        // One micro-batch that is too large must not hide how large the others could be.
        let others = if fits(&[]) { Vec::new() } else { self.least_memory(&[ChangeKind::Batch]) };
        let largest = |tunable: &TunableKey| {
            let rest: Vec<Pick<'_>> =
                others.iter().copied().filter(|(other, _)| *other != tunable).collect();
            let fits = |index: usize| fits(&[&rest[..], &[(tunable, index)]].concat());
            let last = tunable.choices.len() - 1;
            let index = match tunable.kind {
                // An update in one micro-batch can fit where smaller ones do not.
                ChangeKind::Batch if fits(0) => Some(0),
                ChangeKind::Batch => fits(last).then(|| first_true(last, fits)),
                _ => (0..=last).find(|index| fits(*index)),
            };
            tunable.choices.get(index?).cloned()
        };
        self.tunables(ChangeKind::Batch)
            .chain(self.tunables(ChangeKind::Fraction))
            .filter_map(largest)
            .collect()
    }
}

fn known_cures(result: &VersionResult, cures: &impl Fn(Rule) -> bool) -> Vec<Override> {
    let Translation { faults, remedies, .. } = &result.translation;
    let is_broken =
        |rule: Rule| result.checked.1.findings.iter().any(|finding| finding.violation.rule == rule);
    let remedies = remedies
        .iter()
        .filter(|(rule, _)| cures(*rule) && is_broken(*rule))
        .flat_map(|(_, edits)| edits);
    faults
        .iter()
        .filter(|fault| cures(fault.rule))
        .map(|fault| &fault.fix)
        .chain(remedies)
        .cloned()
        .collect()
}

/// The least index at which `holds`, given that it holds at `last` and at all that follow one at which it does.
fn first_true(last: usize, holds: impl Fn(usize) -> bool) -> usize {
    // Counting from 1 leaves 0 to stand for the index before the first.
    bisect(last as u64 + 1, 0, |count| holds(count as usize - 1)) as usize - 1
}

/// The most tokens in a sequence with which the high end fits; the edit that brings that about where
/// sequences are padded to a limit of the launch's; and whether every target is then ok.
pub(crate) fn break_even(
    matrix: &VersionMatrix<'_>,
    translation: &Translation,
) -> Option<(u64, Option<Override>, bool)> {
    // An engine's share can be in doubt at every length, which must not hide what length does.
    let fits_card = |result: &VersionResult| {
        result.translation.faults.is_empty()
            && result.checked.1.high.gpu_peak() <= matrix.options.gpu_memory
    };
    [true, false].into_iter().find_map(|suffices| {
        let test = |result: &VersionResult| {
            if suffices { result.verdict == Verdict::Ok } else { fits_card(result) }
        };
        let passes = |edits: &[Override], options: &Options| {
            matrix.variants(edits, options).all(|result| result.as_ref().is_some_and(test))
        };
        let capped =
            |tokens| passes(&[], &Options { max_tokens: Some(tokens), ..matrix.options.clone() });
        if let Some(tokens) =
            last_true(SHORTEST.min(translation.longest), translation.longest, capped)
        {
            return Some((tokens, None, suffices));
        }
        let (key, prompt) = translation.padding?;
        let edit = |tokens: u64| Override::new(key, tokens - prompt);
        let tokens = last_true(prompt + 1, translation.longest, |tokens| {
            passes(&[edit(tokens)], &matrix.options)
        })?;
        Some((tokens, Some(edit(tokens)), suffices))
    })
}

/// The largest number in the range at which `holds`, given that it holds at all below one at which it does.
fn last_true(least: u64, most: u64, holds: impl Fn(u64) -> bool) -> Option<u64> {
    (least <= most && holds(least)).then(|| bisect(least, most.saturating_add(1), holds))
}
