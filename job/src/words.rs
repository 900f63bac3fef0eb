//! Words as people type them: their slips, their alternatives, and quoting them back.

use shardlock_model::spelling::{Tolerance, nearest};

/// The word that `typed` is likely a slip for, or else all the words that it could be.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    let lower = typed.to_lowercase();
    let overlaps =
        |word: &&&str| lower.len() > 2 && (word.contains(&lower) || lower.starts_with(**word));
    let mut overlapping = known.iter().filter(overlaps);
    let only_overlap = overlapping.next().filter(|_| overlapping.next().is_none());
    let near = nearest(typed, known.iter().copied(), Tolerance::Hint);
    match near.or(only_overlap.copied()) {
        Some(word) => format!("did you mean `{word}`?"),
        None if known.is_empty() => "the job declares none".to_owned(),
        None => format!("use one of: {}", known.join(", ")),
    }
}

/// `message` without its middle, if what it quotes has made it too long to read.
pub fn shortened(message: String) -> String {
    const CHARACTERS_KEPT: usize = 400;
    let starts = || message.char_indices().map(|(offset, _)| offset);
    match (starts().nth(CHARACTERS_KEPT), starts().nth_back(CHARACTERS_KEPT)) {
        (Some(head), Some(tail)) if head < tail => {
            format!("{}…{}", &message[..head], &message[tail..])
        }
        _ => message,
    }
}

/// Every spelling of a pattern in which `{a,b}` is either word, as in a shell.
pub fn spellings(pattern: &str) -> Vec<String> {
    let choice =
        pattern.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?)));
    let Some((before, (words, after))) = choice else { return vec![pattern.into()] };
    let tails = spellings(after);
    let words = words.split(',').map(str::trim);
    words.flat_map(|word| tails.iter().map(move |tail| [before, word, tail].concat())).collect()
}
