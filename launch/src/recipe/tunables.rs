//! The settings that a user can change to make a launch fit.

pub(crate) use shardlock_check::tune::ChangeKind;
use shardlock_core::ModelId;

use super::builder::JobBuilder;
use super::keys::UsedSetting;
use crate::backends::megatron::Handles;

/// One setting, changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Override {
    /// The launch's own key.
    pub key: String,
    /// Its new value.
    pub value: String,
    /// Whether Hydra lacks the key in this release, so that it must be added with `++`.
    pub added: bool,
}

impl Override {
    pub(crate) fn new(key: &str, value: impl ToString) -> Self {
        Self { key: key.to_owned(), value: value.to_string(), added: false }
    }

    /// Whether it leaves the setting as it is, however that is spelt.
    pub(crate) fn keeps(&self, current: &UsedSetting) -> bool {
        let number = |text: &str| text.parse::<f64>().ok();
        let is_equal = number(&self.value).is_some_and(|new| number(&current.value) == Some(new));
        is_equal || self.value.eq_ignore_ascii_case(&current.value)
    }
}

/// `overrides` with `later` ones in place of any for the same keys.
pub(crate) fn merged(
    mut overrides: Vec<Override>,
    later: impl IntoIterator<Item = Override>,
) -> Vec<Override> {
    for change in later {
        overrides.retain(|earlier| earlier.key != change.key);
        overrides.push(change);
    }
    overrides
}

/// Choices for one setting, from the one that takes most memory to the one that takes least. A
/// choice can set further keys that go with the first.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TunableKey {
    pub kind: ChangeKind,
    pub choices: Vec<Vec<Override>>,
    /// In place of choices, the keys of the models that share one Megatron layout.
    pub layout: Vec<Handles>,
}

impl TunableKey {
    pub(crate) fn key(&self) -> Option<&str> {
        Some(&self.choices.first()?.first()?.key)
    }
}

impl JobBuilder<'_> {
    /// Lets the search for a fix or a plan try these `values` for `key`.
    pub(crate) fn offer<T: ToString>(
        &mut self,
        kind: ChangeKind,
        key: &str,
        values: impl IntoIterator<Item = T>,
    ) {
        self.offer_together(kind, values.into_iter().map(|value| vec![Override::new(key, value)]));
    }

    /// Offers choices that each set several keys. Of two offers for one key, the first counts.
    pub(crate) fn offer_together(
        &mut self,
        kind: ChangeKind,
        choices: impl IntoIterator<Item = Vec<Override>>,
    ) {
        let tunable =
            TunableKey { kind, choices: choices.into_iter().collect(), layout: Vec::new() };
        let is_new = self.out.tunables.iter().all(|other| other.key() != tunable.key());
        if tunable.key().is_some() && is_new {
            self.out.tunables.push(tunable);
        }
    }

    /// Offers a Megatron layout, which has too many choices to list.
    pub(crate) fn offer_layout(&mut self, layout: Vec<Handles>) {
        self.out.tunables.push(TunableKey {
            kind: ChangeKind::Layout,
            choices: Vec::new(),
            layout,
        });
    }

    /// Offers a flag that saves memory when it is on.
    pub(crate) fn offer_flag(&mut self, key: &str) {
        self.offer(ChangeKind::Placement, key, [false, true]);
    }

    /// Offers an engine every tensor-parallel size that divides a node, and every twentieth of the
    /// GPU as its fraction.
    pub(crate) fn offer_engine_sizes(
        &mut self,
        engine: ModelId,
        tensor_parallel_key: &str,
        fraction_key: &str,
    ) {
        let sizes = divisors(self.gpus_per_node().into()).into_iter().rev();
        self.offer(ChangeKind::Layout, tensor_parallel_key, sizes);
        self.set_parallel_key(engine, tensor_parallel_key);
        let fractions = (1..20).rev().map(|twentieths| f64::from(twentieths) / 20.0);
        self.offer(ChangeKind::Fraction, fraction_key, fractions);
    }

    /// Offers every Ulysses size up to 8 that divides `gpus`.
    pub(crate) fn offer_sequence_parallel(&mut self, key: &str, gpus: u32) {
        let sizes = divisors(gpus.into()).into_iter().filter(|size| *size <= 8);
        self.offer(ChangeKind::Layout, key, sizes.rev());
    }
}

/// The divisors of `number` up to a size that no micro-batch exceeds, largest first.
pub(crate) fn divisors(number: u64) -> Vec<u64> {
    (1..=number.min(1024)).rev().filter(|divisor| number.is_multiple_of(*divisor)).collect()
}

/// Token budgets from 128Ki down to `least`, in steps of a quarter to an eighth.
pub(crate) fn token_budgets(least: u64) -> Vec<u64> {
    let steps = (7..15).rev().flat_map(|power| (5..=8).rev().map(move |eighths| eighths << power));
    steps.filter(|budget| *budget > least).chain([least]).collect()
}
