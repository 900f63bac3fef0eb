//! The settings that a user can change to make a launch fit.

use super::builder::JobBuilder;
use super::keys::UsedSetting;
use crate::Refusal;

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

/// What pulling a lever costs the user, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ChangeKind {
    /// Where things wait between phases. It costs only transfer time.
    Placement,
    /// The size of a micro-batch.
    Batch,
    /// An engine's fraction of the card.
    Fraction,
    /// How the work is divided among cards.
    Layout,
    /// The precision of stored weights, which changes what is learnt.
    Precision,
}

/// Choices for one setting, from the one that takes most memory to the one that takes least.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TunableKey {
    pub kind: ChangeKind,
    pub choices: Vec<Vec<Override>>,
}

impl TunableKey {
    fn key(&self) -> Option<&str> {
        Some(&self.choices.first()?.first()?.key)
    }
}

impl JobBuilder<'_> {
    pub(crate) fn offer<T: ToString>(
        &mut self,
        kind: ChangeKind,
        key: &str,
        values: impl IntoIterator<Item = T>,
    ) {
        self.offer_together(kind, values.into_iter().map(|value| vec![Override::new(key, value)]));
    }

    pub(crate) fn offer_together(
        &mut self,
        kind: ChangeKind,
        choices: impl IntoIterator<Item = Vec<Override>>,
    ) {
        let tunable = TunableKey { kind, choices: choices.into_iter().collect() };
        if tunable.key().is_some()
            && self.out.tunables.iter().all(|other| other.key() != tunable.key())
        {
            self.out.tunables.push(tunable);
        }
    }

    /// A flag that saves memory when it is on.
    pub(crate) fn switch(&mut self, key: &str) -> Result<bool, Refusal> {
        self.offer(ChangeKind::Placement, key, [false, true]);
        self.keys.flag(key)
    }

    /// An engine's fraction of the card.
    pub(crate) fn fraction(&mut self, key: &str) -> Result<f64, Refusal> {
        self.offer(
            ChangeKind::Fraction,
            key,
            (1..20).rev().map(|twentieths| f64::from(twentieths) / 20.0),
        );
        self.keys.fraction(key)
    }

    /// The tensor-parallel size of the engine `name`, which can be any that divides a node.
    pub(crate) fn tensor_parallel(&mut self, name: &str, key: &str) -> Result<u32, Refusal> {
        let per_node = self.out.file.cluster.gpus_per_node.unwrap_or(1);
        self.offer(ChangeKind::Layout, key, divisors(per_node.into()).into_iter().rev());
        self.blame(&format!("divide {name}"), key);
        self.keys.count(key)
    }
}

/// The divisors of `number` up to a size that no micro-batch exceeds, largest first.
pub(crate) fn divisors(number: u64) -> Vec<u64> {
    (1..=number.min(1024)).rev().filter(|divisor| number.is_multiple_of(*divisor)).collect()
}

/// Token budgets from 128Ki down to `least`, in steps of a quarter to an eighth.
pub(crate) fn budgets(least: u64) -> Vec<u64> {
    let steps = (7..15).rev().flat_map(|power| (5..=8).rev().map(move |eighths| eighths << power));
    steps.filter(|budget| *budget > least).chain([least]).collect()
}
