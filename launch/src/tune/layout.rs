//! The layout search on a launch, in its own keys.

use shardlock_check::tune::ChangeKind;
use shardlock_check::tune::layout::{self, Choice, Goal, Subject, Trial, set_layout};
use shardlock_core::{ModelId, Rule};
use shardlock_job::End;

use super::matrix::{VersionMatrix, VersionResult};
use super::plan::keeps_batches;
use super::timing;
use crate::backends::megatron::Handles;
use crate::recipe::translation::Translation;
use crate::recipe::tunables::{Override, TunableKey, merged};

/// Whether the launch's recipe offers a Megatron layout.
pub(super) fn is_offered(matrix: &VersionMatrix<'_>) -> bool {
    matrix.worst().is_ok_and(|worst| handles(&worst.translation).next().is_some())
}

/// What `plan` makes of the launch's own layout, if its work fits that, or else, if it `may_change`,
/// of the quickest in which it does. `plan` is given the layout as overrides, and may change settings of `kinds`.
pub(super) fn search<P>(
    matrix: &VersionMatrix<'_>,
    kinds: &[ChangeKind],
    goal: Goal,
    may_change: bool,
    plan: impl Fn(Vec<Override>) -> Option<P>,
) -> Option<P> {
    let worst = matrix.worst().ok()?;
    let layouts = worst.translation.tunables.iter().filter(|it| !it.layout.is_empty());
    let groups: Vec<Vec<ModelId>> =
        layouts.map(|it| it.layout.iter().map(|handles| handles.model).collect()).collect();
    let work = timing::workload(&worst.translation, worst.job(), groups.first()?, &matrix.options);
    let subject = LaunchSubject { matrix, worst, kinds, goal, plan };
    layout::search(&subject, &groups, work, goal, may_change)
}

fn handles(translation: &Translation) -> impl Iterator<Item = &Handles> {
    translation.tunables.iter().flat_map(|tunable| &tunable.layout)
}

struct LaunchSubject<'s, 'a, F> {
    matrix: &'s VersionMatrix<'a>,
    /// The version under which layouts are tried.
    worst: &'s VersionResult,
    kinds: &'s [ChangeKind],
    goal: Goal,
    plan: F,
}

impl<F> LaunchSubject<'_, '_, F> {
    /// The overrides that make `choices`, if the launch has keys for them.
    fn overrides(&self, choices: &[Choice]) -> Option<Vec<Override>> {
        let written = &self.worst.translation;
        let mut wanted = written.file.clone();
        for choice in choices {
            set_layout(&mut wanted, self.worst.job(), choice);
        }
        let mut overrides = Vec::new();
        for &model in choices.iter().flat_map(|choice| &choice.models) {
            // A reference often follows its actor's keys, and then needs no overrides of its own.
            let now = self.matrix.translation_with(self.worst, &overrides);
            let now = now.as_ref().unwrap_or(written);
            let name = &self.worst.job().models.get(model.index())?.name;
            let [from, to] =
                [&now.file, &wanted].map(|file| file.models.get(name)?.megatron.as_ref());
            let more = handles(now).find(|it| it.model == model)?.overrides(from?, to?)?;
            overrides = merged(overrides, more);
        }
        overrides.retain(|change| !change.keeps(&self.matrix.current(&change.key)));
        overrides.iter().all(|change| self.matrix.can_write(change)).then_some(overrides)
    }

    /// `overrides` with the cures for plain faults, and all else that saves memory at its most.
    fn leanest(&self, overrides: Vec<Override>) -> Option<Vec<Override>> {
        let translation = self.matrix.translation_with(self.worst, &overrides)?;
        let faults = translation.faults.iter().filter(|fault| keeps_batches(fault.rule));
        let mut overrides = merged(overrides, faults.filter_map(|fault| fault.fix.clone()));
        for kind in [ChangeKind::Placement, ChangeKind::Batch] {
            let offered = translation.tunables.iter().filter(|it| it.kind == kind);
            for tunable in offered.filter(|_| self.kinds.contains(&kind)) {
                overrides = merged(overrides, tunable.choices.last().cloned().unwrap_or_default());
            }
        }
        Some(overrides)
    }
}

/// The setting that a plan may change, and that is behind a count that does not divide. It is
/// usually an engine's tensor-parallel size.
fn at_fault(result: &VersionResult) -> Option<&TunableKey> {
    let translation = &result.translation;
    let findings = result.report().findings.iter();
    let uneven = findings.filter(|finding| finding.violation.rule == Rule::Indivisible);
    let faults = translation.faults.iter().filter(|fault| fault.rule == Rule::Indivisible);
    let mut causes = uneven
        .filter_map(|finding| translation.cause(finding))
        .chain(faults.map(|fault| &fault.setting));
    causes.find_map(|cause| {
        let is_its = |it: &&TunableKey| it.key() == Some(&cause.key);
        translation.tunables.iter().filter(|it| it.kind == ChangeKind::Layout).find(is_its)
    })
}

impl<P, F: Fn(Vec<Override>) -> Option<P>> Subject for LaunchSubject<'_, '_, F> {
    type Plan = P;

    fn try_out(&self, choices: &[Choice]) -> Option<Trial> {
        let overrides = self.leanest(self.overrides(choices)?)?;
        let mut result = self.matrix.result_with(self.worst, &overrides)?;
        if let Some(tunable) = at_fault(&result) {
            let mut others = tunable.choices.iter().rev().filter_map(|choice| {
                self.matrix.result_with(self.worst, &merged(overrides.clone(), choice.clone()))
            });
            result = others.find(|other| at_fault(other).is_none()).unwrap_or(result.clone());
        }
        let mut faults = result.translation.faults.iter();
        let is_indivisible = faults.any(|fault| {
            fault.rule == Rule::Indivisible && (fault.certain || self.goal.end == End::High)
        });
        Some(Trial { checked: result.checked, is_indivisible })
    }

    fn plan(&self, choices: &[Choice], _goal: Goal) -> Option<P> {
        (self.plan)(self.overrides(choices)?)
    }
}
