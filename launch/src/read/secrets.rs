//! Keeps the credentials that a script or a log may hold out of every report.

/// The last word of a key whose value is not to be kept. `max_tokens` has none of them.
const SECRET_WORDS: [&str; 9] =
    ["token", "key", "apikey", "secret", "password", "passwd", "pwd", "credentials", "auth"];

/// How the keys of common services begin.
const KEY_PREFIXES: [&str; 5] = ["hf_", "sk-", "ghp_", "github_pat_", "AKIA"];

const HIDDEN: &str = "<hidden>";

pub(crate) fn is_secret_key(key: &str) -> bool {
    let last = key.rsplit(['.', '_', '-']).next().unwrap_or(key);
    SECRET_WORDS.iter().any(|secret| last.eq_ignore_ascii_case(secret))
}

/// `value` without a URL's password and query, and without anything that looks like a key.
pub(crate) fn redacted(value: &str) -> String {
    let is_key = |word: &str| {
        let rest = KEY_PREFIXES.iter().find_map(|prefix| word.strip_prefix(prefix));
        rest.is_some_and(|rest| rest.split(['-', '_']).any(|part| part.len() >= 16))
    };
    let words = value.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c));
    if words.into_iter().any(is_key) {
        return HIDDEN.to_owned();
    }
    let Some((scheme, rest)) = value.split_once("://") else { return value.to_owned() };
    let rest = rest.split('?').next().unwrap_or(rest);
    format!("{scheme}://{}", rest.rsplit('@').next().unwrap_or(rest))
}

/// A command's words, without the settings whose keys are secret.
pub(crate) fn without_secrets(words: Vec<String>) -> Vec<String> {
    let mut kept = Vec::new();
    let mut follows_secret_flag = false;
    for word in words {
        let is_flag = word.starts_with("--");
        if std::mem::take(&mut follows_secret_flag) && !is_flag {
            continue;
        }
        match word.split_once('=') {
            Some((key, _)) if is_secret_key(key) => {}
            Some((key, value)) if !key.contains("://") => {
                kept.push(format!("{key}={}", redacted(value)));
            }
            None if is_flag && is_secret_key(&word) => follows_secret_flag = true,
            _ => kept.push(redacted(&word)),
        }
    }
    kept
}

/// `text` with a star for each byte of a secret, so that places in it stay where they are.
pub(super) fn starred(text: &str) -> String {
    let stars = |secret: &str| "*".repeat(secret.len());
    let mut shown = String::with_capacity(text.len());
    let mut follows_secret_key = false;
    for piece in text.split_inclusive(char::is_whitespace) {
        let word = piece.trim_end();
        let is_value = !["", "\\"].contains(&word) && std::mem::take(&mut follows_secret_key);
        match word.split_once('=') {
            _ if is_value && !word.starts_with("--") => shown += &stars(word),
            Some((key, value)) if is_secret_key(key) || redacted(value) != value => {
                shown += &format!("{key}={}", stars(value));
            }
            _ if redacted(word) != word => shown += &stars(word),
            _ => shown += word,
        }
        shown += piece.get(word.len()..).unwrap_or_default();
        let key = word.strip_prefix("--").or(word.strip_suffix(':'));
        follows_secret_key |= key.is_some_and(is_secret_key);
    }
    shown
}
