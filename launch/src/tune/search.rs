//! Looking for changes to a launch's own settings. Every change that is offered has been checked.

use std::collections::BTreeSet;

use shardlock_core::{Bytes, Rule};

use super::study::{Study, Trial};
use crate::Options;
use crate::recipe::draft::Translation;
use crate::recipe::lengths::SHORTEST;
use crate::recipe::levers::{Edit, Kind, Lever};
use shardlock_check::Verdict;
use shardlock_check::arithmetic::bisect;

/// A fault's fix can uncover another, but never many in a row.
const FAULT_ROUNDS: usize = 4;

/// A lever, and the position of a choice among its own.
type Pick<'l> = (&'l Lever, usize);

/// Searches among the levers that the worst target offers.
pub(crate) struct Search<'s, 'a> {
    study: &'s Study<'a>,
    /// Edits that every candidate begins with.
    base: Vec<Edit>,
    translation: Translation,
    /// The bytes to keep free on each card at the high end.
    headroom: Bytes,
}

impl<'s, 'a> Search<'s, 'a> {
    /// Starts from the known cures for the breaches of the rules that `cures` picks.
    pub(crate) fn new(study: &'s Study<'a>, headroom: Bytes, cures: impl Fn(Rule) -> bool) -> Self {
        let mut search =
            Self { study, base: Vec::new(), translation: Translation::default(), headroom };
        for _ in 0..FAULT_ROUNDS {
            let trials: Vec<Trial> =
                study.variants(&search.base, &study.options).flatten().collect();
            let known = trials.iter().flat_map(|trial| known_cures(trial, &cures));
            let mut fresh: Vec<Edit> = known.filter(|edit| !search.base.contains(edit)).collect();
            fresh.sort_by(|a, b| a.key.cmp(&b.key));
            fresh.dedup_by(|a, b| a.key == b.key);
            if let Some(first) = trials.into_iter().next() {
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

    fn levers(&self, kind: Kind) -> impl Iterator<Item = &Lever> {
        self.translation.levers.iter().filter(move |lever| lever.kind == kind)
    }

    /// Whether any of `edits` is a choice of a lever of `kind`.
    pub(crate) fn pulls(&self, kind: Kind, edits: &[Edit]) -> bool {
        self.levers(kind)
            .flat_map(|lever| lever.choices.iter().flatten())
            .any(|edit| edits.contains(edit))
    }

    /// The base with `picks` on top, less whatever the launch already says.
    fn edits(&self, picks: &[Pick<'_>]) -> Vec<Edit> {
        let picked: Vec<&Edit> =
            picks.iter().filter_map(|(lever, index)| lever.choices.get(*index)).flatten().collect();
        let kept = self.base.iter().filter(|edit| picked.iter().all(|pick| pick.key != edit.key));
        kept.chain(picked.iter().copied())
            .filter(|edit| !edit.keeps(&self.study.current(&edit.key)))
            .cloned()
            .collect()
    }

    fn reaches(&self, goal: Verdict, picks: &[Pick<'_>]) -> bool {
        self.study.reaches(goal, &self.edits(picks))
    }

    /// Each lever of `kinds` at the choice that takes least memory.
    fn thrifty(&self, kinds: &[Kind]) -> Vec<Pick<'_>> {
        kinds
            .iter()
            .flat_map(|kind| self.levers(*kind))
            .map(|lever| (lever, lever.choices.len() - 1))
            .collect()
    }

    /// Few and mild changes, of `kinds` only, with which no target does worse than `goal`.
    pub(crate) fn fix(&self, goal: Verdict, kinds: &[Kind]) -> Option<Vec<Edit>> {
        let mut pulled = Vec::new();
        if self.reaches(goal, &pulled) {
            return Some(self.edits(&pulled));
        }
        for &kind in kinds {
            // Less of a placement or a batch seldom takes more of a card. The others go either way.
            let is_monotone = matches!(kind, Kind::Placement | Kind::Batch);
            let picks = || self.levers(kind).flat_map(|lever| self.nearest_first(lever));
            let alone = picks().filter(|_| matches!(kind, Kind::Placement | Kind::Layout));
            let on_top =
                picks().filter(|_| !is_monotone).map(|pick| [&pulled[..], &[pick]].concat());
            let mut candidates: Vec<Vec<Pick<'_>>> =
                alone.map(|pick| vec![pick]).chain(on_top).collect();
            let all = [pulled.clone(), self.thrifty(&[kind])].concat();
            candidates.push(all.clone());
            // An update in one micro-batch has no reduction to defer.
            let whole = self.levers(kind).filter(|_| kind == Kind::Batch);
            candidates.extend(whole.map(|lever| [&pulled[..], &[(lever, 0)]].concat()));
            if let Some(picks) = candidates.into_iter().find(|picks| self.reaches(goal, picks)) {
                return Some(self.edits(&self.relaxed(goal, picks)));
            }
            if is_monotone {
                pulled = all;
            }
        }
        None
    }

    fn nearest_first<'l>(&self, lever: &'l Lever) -> Vec<Pick<'l>> {
        let distance = |(_, index): &Pick<'_>| {
            let edit = lever.choices.get(*index)?.first()?;
            let current: f64 = self.study.current(&edit.key).value.parse().ok()?;
            Some(((edit.value.parse::<f64>().ok()? - current).abs() * 1000.0).round() as u64)
        };
        let mut picks: Vec<Pick<'l>> =
            (0..lever.choices.len()).map(|index| (lever, index)).collect();
        picks.sort_by_cached_key(distance);
        picks
    }

    /// Drops each pick that is not needed, costliest first, and eases those that are.
    fn relaxed<'l>(&self, goal: Verdict, mut picks: Vec<Pick<'l>>) -> Vec<Pick<'l>> {
        for position in (0..picks.len()).rev() {
            let (lever, index) = picks.remove(position);
            if self.reaches(goal, &picks) {
                continue;
            }
            let with = |index| [&picks[..], &[(lever, index)]].concat();
            let eased = match lever.kind {
                Kind::Placement | Kind::Batch => {
                    first_true(index, |index| self.reaches(goal, &with(index)))
                }
                _ => index,
            };
            picks.insert(position, (lever, eased));
        }
        picks
    }

    /// The placement that fits best, then moves least, then takes the fewest edits.
    pub(crate) fn cheapest(&self) -> Vec<Edit> {
        let mut candidates: Vec<Vec<Pick<'_>>> = vec![Vec::new()];
        for lever in self.levers(Kind::Placement) {
            let changes = (0..lever.choices.len())
                .filter(|index| self.edits(&[(lever, *index)]) != self.edits(&[]));
            let picks: Vec<Pick<'_>> = changes.map(|index| (lever, index)).collect();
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
    fn score(&self, edits: &[Edit]) -> Option<(Verdict, Bytes, Bytes)> {
        let mut score = (Verdict::Ok, Bytes::ZERO, Bytes::ZERO);
        for trial in self.study.variants(edits, &self.study.options) {
            let Trial { verdict, checked, .. } = trial?;
            let (report, card) = (&checked.1, self.study.options.gpu_memory);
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
    pub(crate) fn largest(&self) -> Vec<Vec<Edit>> {
        let fits = |picks: &[Pick<'_>]| {
            self.score(&self.edits(picks))
                .is_some_and(|(verdict, over, _)| verdict == Verdict::Ok && over == Bytes::ZERO)
        };
        // One micro-batch that is too large must not hide how large the others could be.
        let others = if fits(&[]) { Vec::new() } else { self.thrifty(&[Kind::Batch]) };
        let largest = |lever: &Lever| {
            let rest: Vec<Pick<'_>> =
                others.iter().copied().filter(|(other, _)| *other != lever).collect();
            let fits = |index: usize| fits(&[&rest[..], &[(lever, index)]].concat());
            let last = lever.choices.len() - 1;
            let index = match lever.kind {
                // An update in one micro-batch can fit where smaller ones do not.
                Kind::Batch if fits(0) => Some(0),
                Kind::Batch => fits(last).then(|| first_true(last, fits)),
                _ => (0..=last).find(|index| fits(*index)),
            };
            lever.choices.get(index?).cloned()
        };
        self.levers(Kind::Batch).chain(self.levers(Kind::Fraction)).filter_map(largest).collect()
    }
}

fn known_cures(trial: &Trial, cures: &impl Fn(Rule) -> bool) -> Vec<Edit> {
    let Translation { faults, remedies, .. } = &trial.translation;
    let is_broken =
        |rule: Rule| trial.checked.1.findings.iter().any(|finding| finding.violation.rule == rule);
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
    study: &Study<'_>,
    translation: &Translation,
) -> Option<(u64, Option<Edit>, bool)> {
    // An engine's share can be in doubt at every length, which must not hide what length does.
    let fits_card = |trial: &Trial| {
        trial.translation.faults.is_empty()
            && trial.checked.1.high.gpu_peak() <= study.options.gpu_memory
    };
    [true, false].into_iter().find_map(|suffices| {
        let test =
            |trial: &Trial| if suffices { trial.verdict == Verdict::Ok } else { fits_card(trial) };
        let passes = |edits: &[Edit], options: &Options| {
            study.variants(edits, options).all(|trial| trial.as_ref().is_some_and(test))
        };
        let capped =
            |tokens| passes(&[], &Options { max_tokens: Some(tokens), ..study.options.clone() });
        if let Some(tokens) =
            last_true(SHORTEST.min(translation.longest), translation.longest, capped)
        {
            return Some((tokens, None, suffices));
        }
        let (key, prompt) = translation.padding?;
        let edit = |tokens: u64| Edit::new(key, tokens - prompt);
        let tokens = last_true(prompt + 1, translation.longest, |tokens| {
            passes(&[edit(tokens)], &study.options)
        })?;
        Some((tokens, Some(edit(tokens)), suffices))
    })
}

/// The largest number in the range at which `holds`, given that it holds at all below one at which it does.
fn last_true(least: u64, most: u64, holds: impl Fn(u64) -> bool) -> Option<u64> {
    (least <= most && holds(least)).then(|| bisect(least, most.saturating_add(1), holds))
}
