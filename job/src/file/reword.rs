//! The complaints of the TOML parser and of serde, in a user's words and with the likely fix.

use serde_path_to_error::Segment;
use shardlock_core::limits::NESTING_MAX;

use crate::error::{JobError, Key};
use crate::words::suggest;

/// The parser's `message` about `line`.
pub(super) fn syntax_error(message: &str, line: &str) -> JobError {
    if message.contains("recursion") {
        return JobError::new("brackets or dotted keys nest too deep to be read")
            .help(format!("blocks nest at most {NESTING_MAX} deep"));
    }
    let help = if line.contains('\0') {
        "this line has a NUL, as UTF-16 with no byte-order mark does; save the file as UTF-8"
    } else if line.contains(['“', '”', '‘', '’']) {
        "this line has typographic quotes; replace them with straight ones"
    } else if line.chars().any(|c| !c.is_ascii() && (c.is_whitespace() || is_invisible(c))) {
        "this line has a non-breaking or invisible character; type it again"
    } else if line.starts_with("```") {
        "this is a Markdown fence; remove it, and the one at the end"
    } else if line.contains('\\') {
        "write a Windows path in single quotes, or with forward slashes"
    } else if message.contains("duplicate") {
        "remove one of the two"
    } else {
        "a job file is TOML: `key = value` under `[tables]`, with text in quotes, as \"80GiB\""
    };
    JobError::new(message).help(help)
}

fn is_invisible(c: char) -> bool {
    matches!(c, '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}')
}

/// Rewords serde's message, which lists the words that it knows between backticks.
pub(super) fn key_error(error: &serde_path_to_error::Error<toml::de::Error>) -> JobError {
    let key = error.path().iter().fold(Key::default(), |key, segment| match segment {
        Segment::Seq { index } => key.index(*index),
        Segment::Map { key: name } => key.name(name),
        Segment::Enum { .. } | Segment::Unknown => key,
    });
    let message = error.inner().message();
    let mut words = message.split('`').skip(1).step_by(2);
    let word = words.next().unwrap_or_default();
    let error = if message.starts_with("unknown field `format`") {
        JobError::new(format!("unknown key `{key}`"))
            .help("a job file's `format` goes above its first table")
    } else if message.starts_with("unknown field") {
        JobError::new(format!("unknown key `{key}`")).help(suggest(word, words))
    } else if message.starts_with("unknown variant") {
        JobError::new(format!("`{key}` cannot be {word:?}")).help(suggest(word, words))
    } else if message.starts_with("missing field") {
        let example = match word {
            "cluster" => "a [cluster] table with `gpus` and `gpu_memory`",
            "models" => "a table for each model, such as [models.actor]",
            "gpu_memory" => "`gpu_memory = \"80GiB\"`, or whatever one GPU has",
            "rank" => "`rank = 16`, or whatever the adapter has",
            _ => "`gpus = 8`, or however many there are",
        };
        JobError::new(format!("`{}` is missing", key.name(word))).help(format!("add {example}"))
    } else {
        let plain = [
            ("u8", "a whole number up to 250"),
            ("u32", "a whole number, without quotes"),
            ("u64", "a whole number, without quotes"),
            ("usize", "a whole number, without quotes"),
            ("f64", "a number, without quotes"),
            ("a boolean", "true or false, without quotes"),
            ("a sequence", "a list in [brackets]"),
        ];
        let reworded = plain.iter().find_map(|(rust, words)| {
            Some(format!(
                "{}expected {words}",
                message.strip_suffix(rust)?.strip_suffix("expected ")?
            ))
        });
        let reworded = reworded.or_else(|| {
            Some(format!("{}expected a table", message.split_once("expected struct")?.0))
        });
        JobError::new(format!("`{key}`: {}", reworded.as_deref().unwrap_or(message)))
    };
    error.at(key)
}
