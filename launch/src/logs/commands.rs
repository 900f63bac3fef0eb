//! The commands that a log repeats: by `set -x`, by a launcher, or in Hydra's error.

use super::literal::{Token, clipped, tokens};
use crate::read::secrets::without_secrets;

const WORDS_MAX: usize = 4_096;

/// The variables that bear on a verdict. No other is kept, since any may be a credential.
const VARIABLES: [&str; 6] = [
    "CUDA_VISIBLE_DEVICES",
    "NPROC_PER_NODE",
    "NNODES",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
    "VLLM_USE_V1",
];

/// What follows the `+ ` of a line that `set -x` has printed.
pub(super) fn traced(body: &str) -> Option<&str> {
    body.strip_prefix('+')?.trim_start_matches('+').strip_prefix(' ')
}

/// The words of a command that bash has quoted.
pub(super) fn words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut characters = text.chars();
    while words.len() < WORDS_MAX
        && let Some(character) = characters.next()
    {
        match (character, quote) {
            ('\'' | '"', None) => quote = Some(character),
            (_, Some(open)) if character == open => quote = None,
            ('\\', None) => word.get_or_insert_default().extend(characters.next()),
            (_, None) if character.is_whitespace() => {
                words.extend(word.take().as_deref().map(clipped));
                continue;
            }
            _ => word.get_or_insert_default().push(character),
        }
        // Two quotes alone are a word too.
        word.get_or_insert_default();
    }
    words.extend(word.as_deref().map(clipped));
    without_secrets(words)
}

/// The words of a command that was joined by spaces, with no quoting. A table of JSON stays whole.
pub(super) fn joined_words(text: &str) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    let mut depth = 0_usize;
    for piece in text.split_whitespace().take(WORDS_MAX) {
        match words.last_mut() {
            Some(table) if depth > 0 && !piece.starts_with("--") => {
                *table = clipped(&format!("{table} {piece}"));
            }
            _ => {
                depth = 0;
                words.push(clipped(piece));
            }
        }
        depth = (depth + piece.matches('{').count()).saturating_sub(piece.matches('}').count());
    }
    without_secrets(words)
}

/// The words of `['key=value', …]`, and whether the list ends.
pub(super) fn listed_words(text: &str) -> (Vec<String>, bool) {
    let mut words = Vec::new();
    let mut is_whole = false;
    for token in tokens(text) {
        match token {
            Token::Quoted(word) => words.push(word),
            Token::Close => {
                is_whole = true;
                break;
            }
            _ => {}
        }
    }
    (without_secrets(words), is_whole)
}

/// The variables that bear on a verdict, of those that a traced command assigns or exports.
pub(super) fn assignments(words: &[String]) -> impl Iterator<Item = (&str, &str)> {
    let assigned = words.iter().skip_while(|word| *word == "export");
    assigned.map_while(|word| word.split_once('=')).filter(|(name, _)| VARIABLES.contains(name))
}
