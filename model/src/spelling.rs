//! Finding the word that a mistyped one was meant to be.

/// The most characters of a typed word that are compared. No known word is longer.
const TYPED_CHARACTERS_MAX: usize = 256;

/// How far a typed word may be from the one that was meant. An edit adds, removes or replaces a
/// character, or swaps two neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tolerance {
    /// For "did you mean" in an error that is raised anyway, where a wrong guess costs little.
    Hint,
    /// For refusing a setting that would otherwise be passed on, where a wrong guess stops a valid
    /// launch.
    Refusal,
    /// For refusing a key of a `config.json`, where `n_head` and `n_heads`, or `q_lora_rank` and
    /// `kv_lora_rank`, differ on purpose.
    ConfigKey,
}

impl Tolerance {
    /// The most edits between a typed word and a known word of these lengths.
    fn edits_max(self, typed: usize, known: usize) -> Option<usize> {
        match self {
            Self::Hint if typed < 7 => Some(1),
            Self::Hint => Some((1 + typed / 8).max(2)),
            Self::Refusal if typed < 7 => Some(0),
            Self::Refusal if typed < 12 => Some(1),
            Self::Refusal => Some(2),
            Self::ConfigKey if known < 10 => None,
            Self::ConfigKey => Some(1),
        }
    }
}

/// The one of `known` that is the fewest edits from `typed`, if it is within `tolerance`. Case and
/// surrounding spaces are ignored, and of two that are equally near, the first in the alphabet wins.
///
/// ```
/// use shardlock_model::spelling::{Tolerance, nearest};
///
/// assert_eq!(nearest("Actro", ["critic", "actor"], Tolerance::Hint), Some("actor"));
/// assert_eq!(nearest("Actro", ["critic", "actor"], Tolerance::Refusal), None);
/// assert_eq!(nearest("lora_rnak", ["lora_rank"], Tolerance::Refusal), Some("lora_rank"));
/// assert_eq!(nearest("n_heads", ["n_head"], Tolerance::ConfigKey), None);
/// ```
pub fn nearest<W: AsRef<str>>(
    typed: &str,
    known: impl IntoIterator<Item = W>,
    tolerance: Tolerance,
) -> Option<W> {
    let typed: String = typed.trim().chars().take(TYPED_CHARACTERS_MAX).collect();
    let typed = typed.to_lowercase();
    let typed_length = typed.chars().count();
    let within_tolerance = |word: W| {
        let length = word.as_ref().chars().count();
        let edits_max = tolerance.edits_max(typed_length, length)?;
        if length.abs_diff(typed_length) > edits_max {
            return None;
        }
        let edits = strsim::osa_distance(&typed, &word.as_ref().to_lowercase());
        (edits <= edits_max).then_some((edits, word))
    };
    let near = known.into_iter().filter_map(within_tolerance);
    near.min_by(|a, b| (a.0, a.1.as_ref()).cmp(&(b.0, b.1.as_ref()))).map(|(_, word)| word)
}
