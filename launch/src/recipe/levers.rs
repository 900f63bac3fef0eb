//! The settings that a user can change to make a launch fit.

use super::draft::Draft;
use super::keys::Used;
use crate::Refusal;

/// One setting, changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Edit {
    /// The launch's own key.
    pub key: String,
    /// Its new value.
    pub value: String,
    /// Whether Hydra lacks the key in this release, so that it must be added with `++`.
    pub added: bool,
}

impl Edit {
    pub(crate) fn new(key: &str, value: impl ToString) -> Self {
        Self { key: key.to_owned(), value: value.to_string(), added: false }
    }

    /// Whether it leaves the setting as it is, however that is spelt.
    pub(crate) fn keeps(&self, current: &Used) -> bool {
        let number = |text: &str| text.parse::<f64>().ok();
        let is_equal = number(&self.value).is_some_and(|new| number(&current.value) == Some(new));
        is_equal || self.value.eq_ignore_ascii_case(&current.value)
    }
}

/// What pulling a lever costs the user, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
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
pub(crate) struct Lever {
    pub kind: Kind,
    pub choices: Vec<Vec<Edit>>,
}

impl Lever {
    fn key(&self) -> Option<&str> {
        Some(&self.choices.first()?.first()?.key)
    }
}

impl Draft<'_> {
    pub(crate) fn lever<T: ToString>(
        &mut self,
        kind: Kind,
        key: &str,
        values: impl IntoIterator<Item = T>,
    ) {
        self.choices(kind, values.into_iter().map(|value| vec![Edit::new(key, value)]));
    }

    pub(crate) fn choices(&mut self, kind: Kind, choices: impl IntoIterator<Item = Vec<Edit>>) {
        let lever = Lever { kind, choices: choices.into_iter().collect() };
        if lever.key().is_some() && self.out.levers.iter().all(|other| other.key() != lever.key()) {
            self.out.levers.push(lever);
        }
    }

    /// A flag that saves memory when it is on.
    pub(crate) fn switch(&mut self, key: &str) -> Result<bool, Refusal> {
        self.lever(Kind::Placement, key, [false, true]);
        self.keys.flag(key)
    }

    /// An engine's fraction of the card.
    pub(crate) fn fraction(&mut self, key: &str) -> Result<f64, Refusal> {
        self.lever(
            Kind::Fraction,
            key,
            (1..20).rev().map(|twentieths| f64::from(twentieths) / 20.0),
        );
        self.keys.fraction(key)
    }

    /// The tensor-parallel size of the engine `name`, which can be any that divides a node.
    pub(crate) fn tensor_parallel(&mut self, name: &str, key: &str) -> Result<u32, Refusal> {
        let per_node = self.out.file.cluster.gpus_per_node.unwrap_or(1);
        self.lever(Kind::Layout, key, divisors(per_node.into()).into_iter().rev());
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
