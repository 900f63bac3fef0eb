//! Telling a mistyped key from a fork's own key that resembles a known one.
//!
//! Keys are compared word by word. `use_kl_los` is a slip for `use_kl_loss`. `use_rl_loss` is as
//! near by its letters, but has another word, and so have `rollout.k` and `model.path2`.

use shardlock_model::spelling::{Tolerance, nearest};

const SEPARATORS: [char; 3] = ['.', '_', '-'];

/// The one of `known` that `typed` is a slip for.
pub(super) fn slip_for<'a>(typed: &str, known: &'a [String]) -> Option<&'a String> {
    let typed = typed.to_lowercase();
    let about_as_long = known.iter().filter(|known| known.len().abs_diff(typed.len()) <= 2);
    nearest(&typed, about_as_long.filter(|known| is_slip(&typed, known)), Tolerance::Refusal)
}

fn is_slip(typed: &str, known: &str) -> bool {
    let is_letter = |c: &char| !SEPARATORS.contains(c);
    let (typed_words, known_words) = (typed.split(SEPARATORS), known.split(SEPARATORS));
    typed.chars().filter(is_letter).eq(known.chars().filter(is_letter))
        || typed_words.clone().count() == known_words.clone().count()
            && typed_words.zip(known_words).all(|(typed, known)| is_same_word(typed, known))
}

fn is_same_word(typed: &str, known: &str) -> bool {
    if typed == known {
        return true;
    }
    // A number tells a second model or phase from the first.
    if typed.ends_with(|c: char| c.is_ascii_digit()) {
        return false;
    }
    // In a short word a new letter makes another word, unless it makes the plural.
    let is_plural = typed.strip_suffix('s') == Some(known);
    let has_new_letter = !typed.chars().all(|letter| known.contains(letter));
    (known.len() > 3 || is_plural || !has_new_letter && !typed.is_empty())
        && nearest(typed, [known], Tolerance::Hint).is_some()
}
