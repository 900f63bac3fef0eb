//! Keeps the credentials that a script or a log may hold out of every report.
//!
//! A credential is told by its name, as in `HF_TOKEN=…`, by its place in a URL, or by how it begins.
//! Whatever reads an input has [`remember`] look through it. Whatever prints goes through
//! [`masked`], so a value is also starred where it turns up again without its name.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The last word of a key whose value is not to be kept. `max_tokens` has none of them.
const SECRET_WORDS: [&str; 10] =
    ["token", "key", "apikey", "secret", "password", "passwd", "pwd", "credentials", "auth", "pat"];

/// The words that tell a service's key from the key of a table, such as `prompt_key`.
const SERVICE_WORDS: [&str; 8] =
    ["api", "access", "secret", "private", "auth", "license", "wandb", "swanlab"];

/// How the keys of common services begin.
const KEY_PREFIXES: [&str; 8] =
    ["hf_", "sk-", "ghp_", "gho_", "github_pat_", "glpat-", "wandb_v1_", "AKIA"];

const HIDDEN: &str = "<hidden>";

/// A message may cut a value short, so this much of its start is enough to find it.
const START_BYTES: usize = 12;
const REMEMBERED_MAX: usize = 1_000;

/// The credentials in all that this process has read.
static REMEMBERED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

fn remembered() -> MutexGuard<'static, BTreeSet<String>> {
    REMEMBERED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn is_secret_key(key: &str) -> bool {
    let last = key.rsplit(['.', '_', '-']).next().unwrap_or(key);
    let is_word = |secret: &&str| last.eq_ignore_ascii_case(secret);
    SECRET_WORDS.iter().any(is_word) && key != "PWD"
        || ["webhook_url", "WEBHOOK_URL", "webhook", "WEBHOOK"].iter().any(|it| key.ends_with(it))
}

fn is_service_key(word: &str) -> bool {
    let rest = KEY_PREFIXES.iter().find_map(|prefix| word.strip_prefix(prefix));
    rest.is_some_and(|rest| rest.split(['-', '_']).any(|part| part.len() >= 16))
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-".contains(character)
}

/// `value` without a URL's password and query, and without anything that looks like a key.
pub(crate) fn redacted(value: &str) -> String {
    if value.split(|c| !is_in_name(c)).any(is_service_key) {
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

/// Keeps the credentials in `text`, for [`masked`] to find anywhere.
pub(crate) fn remember(text: &str) {
    let values = find(text).into_iter().filter(|found| found.is_certain);
    let values = values.filter_map(|found| text.get(found.place)).filter(|it| is_distinct(it));
    let mut all = remembered();
    let room = REMEMBERED_MAX.saturating_sub(all.len());
    all.extend(values.take(room).map(String::from));
}

/// The same, for one variable or key.
pub(crate) fn remember_setting(name: &str, value: &str) {
    if is_secret_key(name) || value.contains("://") {
        remember(&format!("{name}='{value}'"));
    }
}

/// What is about to be printed, with a star for each byte of a credential.
pub fn masked(text: &str) -> String {
    let certain = find(text).into_iter().filter(|found| found.is_certain);
    with_stars(text, certain.map(|found| found.place))
}

/// An input that is about to be quoted, with a star for each byte of whatever may be a credential.
/// Places in it stay where they are.
pub(super) fn starred(text: &str) -> String {
    remember(text);
    with_stars(text, find(text).into_iter().map(|found| found.place))
}

/// Stars `places`, and every credential that is remembered.
fn with_stars(text: &str, places: impl Iterator<Item = Range<usize>>) -> String {
    let mut bytes = text.as_bytes().to_vec();
    let mut star = |place: Range<usize>| bytes.get_mut(place).unwrap_or_default().fill(b'*');
    places.for_each(&mut star);
    for secret in remembered().iter() {
        let start = secret.get(..START_BYTES).filter(|_| !secret.contains('/')).unwrap_or(secret);
        let mut end = 0;
        while let Some(gap) = text[end..].find(start) {
            let offset = end + gap;
            let same = text[offset..].chars().zip(secret.chars()).take_while(|(a, b)| a == b);
            end = offset + same.map(|(c, _)| c.len_utf8()).sum::<usize>();
            star(offset..end);
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

struct Found {
    place: Range<usize>,
    /// It is no ordinary value under a name such as `prompt_key` or `max_token`.
    is_certain: bool,
}

/// Whether a value can be told from the words and numbers of a report.
fn is_distinct(value: &str) -> bool {
    let is_word = value.len() < 16 && value.chars().all(|c| c.is_ascii_lowercase() || c == '-');
    let is_number = value.len() < 16 && value.parse::<f64>().is_ok();
    // A script has the same placeholder under other names too.
    let lower = value.to_lowercase();
    let is_placeholder = !value.contains(|c: char| c.is_ascii_digit())
        && ["to_be_", "your_", "your-", "fill_", "xxxxx", "placeholder"]
            .iter()
            .any(|it| lower.starts_with(it));
    value.len() >= 6
        && !is_placeholder
        && !is_word
        && !is_number
        && !value.starts_with(['<', '*', '/', '~', '.'])
}

/// Whether a word is long and has nothing but letters and digits, as a generated key has.
fn is_generated(word: &str) -> bool {
    word.len() >= 20 && word.chars().all(|c| c.is_ascii_alphanumeric())
}

fn find(text: &str) -> Vec<Found> {
    let mut found = Vec::new();
    let mut follows_login = false;
    let mut end = 0;
    while let Some(gap) = text[end..].find(is_in_name) {
        follows_login &= !text[end..end + gap].contains('\n');
        let start = end + gap;
        end = text[start..].find(|c| !is_in_name(c)).map_or(text.len(), |length| start + length);
        let (word, rest) = (&text[start..end], &text[end..]);
        let after = |place: Range<usize>| end + place.start..end + place.end;
        if is_service_key(word) || follows_login && is_generated(word) {
            found.push(Found { place: start..end, is_certain: true });
        } else if let Some(address) = rest.strip_prefix("://") {
            let secrets = in_address(address).into_iter();
            found.extend(secrets.map(|Found { place, is_certain }| Found {
                place: after(place.start + 3..place.end + 3),
                is_certain,
            }));
        } else if let Some(place) = value_of(word, rest) {
            let value = &rest[place.clone()];
            let name = word.to_lowercase();
            let is_of_table = name.ends_with("key")
                && !SERVICE_WORDS.iter().any(|service| name.contains(service))
                && !is_generated(value);
            let is_assigned_word = rest.starts_with('=') && value.starts_with(char::is_lowercase);
            let is_certain = (is_distinct(value) || is_assigned_word) && !is_of_table;
            found.push(Found { place: after(place), is_certain });
        }
        follows_login |= word == "login";
    }
    found
}

/// The most of a value or an address that is looked at, which keeps the search linear.
fn near(text: &str) -> &str {
    let end = (0..=text.len().min(2_048)).rfind(|end| text.is_char_boundary(*end));
    text[..end.unwrap_or(0)].split('\n').next().unwrap_or_default()
}

fn ends_value(character: char) -> bool {
    character.is_whitespace() || character.is_control() || "\"'`".contains(character)
}

/// Where in `rest`, which follows `name`, a secret value of that name is. It may be written for a
/// shell, in YAML or JSON, or in Python.
fn value_of(name: &str, rest: &str) -> Option<Range<usize>> {
    if !is_secret_key(name) && name != "Bearer" {
        return None;
    }
    let closed = rest.trim_start_matches(['\\', '"', '\'', ']']);
    let signs: &[&str] = match name {
        _ if name.starts_with('-') || name == "Bearer" => &["=", ""],
        _ if closed.len() < rest.len() => &["=", ":", ","],
        _ => &[": str =", ":-", ":=", "=", ":"],
    };
    let spaced = closed.trim_start_matches([' ', '\t']);
    let (sign, value) = signs.iter().find_map(|sign| Some((*sign, spaced.strip_prefix(sign)?)))?;
    let value = match sign {
        "" => value.trim_start_matches([' ', '\t', '\\', '\n', ',']),
        // In a shell, a blank after the sign leaves the value empty.
        "=" if spaced.len() == closed.len() => value,
        _ => value.trim_start_matches([' ', '\t']),
    };
    let value = value.trim_start_matches('\\');
    let quote = value.chars().next().filter(|first| ['"', '\''].contains(first));
    let value = &value[usize::from(quote.is_some())..];
    let secret = match quote {
        Some(quote) => near(value).split(quote).next()?.trim_end_matches('\\'),
        None => near(value).split(ends_value).next()?.trim_end_matches([';', ',', ')', '}', '\\']),
    };
    let start = rest.len() - value.len();
    let is_value = !secret.is_empty() && !secret.starts_with(['$', '-', '=']);
    is_value.then(|| start..start + secret.len())
}

/// The password and the values of the query, in what follows `://`.
fn in_address(text: &str) -> Vec<Found> {
    let address = near(text).split(ends_value).next().unwrap_or_default();
    let mut found = Vec::new();
    if let Some((user, _)) = address.split('/').next().and_then(|host| host.rsplit_once('@')) {
        let start = user.find(':').map_or(0, |colon| colon + 1);
        found.push(Found { place: start..user.len(), is_certain: !user[start..].starts_with('$') });
    }
    if let Some((path, query)) = address.split_once('?') {
        let mut end = path.len();
        for pair in query.split('&') {
            end += 1 + pair.len();
            let value = pair.split_once('=').map_or(pair, |(_, value)| value);
            found.push(Found { place: end - value.len()..end, is_certain: is_distinct(value) });
        }
    }
    found
}
