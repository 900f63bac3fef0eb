//! One line of a log without its decorations, and the figures in it.

use std::borrow::Cow;

use shardlock_core::Bytes;

const ESCAPE: char = '\u{1b}';

/// A line without colour codes, and without Ray's `[repeated 7x across cluster]`.
pub(super) struct Line<'a> {
    pub text: Cow<'a, str>,
    pub number: usize,
}

impl<'a> Line<'a> {
    pub(super) fn new(bytes: &'a [u8], number: usize) -> Self {
        let mut text = String::from_utf8_lossy(bytes);
        if text.contains(ESCAPE) {
            text = without_escapes(&text).into();
        }
        if text.ends_with(']')
            && let Some(start) = text.rfind(" [repeated ")
        {
            text.to_mut().truncate(start);
        }
        Self { text, number }
    }

    /// Takes off the digits at the end, which may be only the first of a number.
    pub(super) fn without_last_integer(&self) -> &str {
        let rest = self.text.trim_end_matches(|c: char| c.is_ascii_digit());
        if rest.ends_with('.') { &self.text } else { rest }
    }

    /// The name of the process that wrote the line, which may be empty, and what it wrote.
    ///
    /// Ray's prefix may follow another process's progress bar, and vLLM puts its own after Ray's.
    /// So the last prefix counts.
    pub(super) fn process_and_body(&self) -> (&str, &str) {
        let text = &*self.text;
        let ray = text.rmatch_indices("pid=").take(4).find_map(|(at, _)| ray_prefix(text, at));
        let (mut process, mut body) = ray.unwrap_or(("", text));
        while let Some((label, rest)) = launcher_label(body) {
            if process.is_empty() && label.ends_with(':') {
                process = label;
            }
            body = rest;
        }
        (process, body)
    }

    pub(super) fn body(&self) -> &str {
        self.process_and_body().1
    }

    pub(super) fn after(&self, label: &str) -> Option<&str> {
        Some(self.text.split_once(label)?.1)
    }

    /// The size that follows `label`, as in `Tried to allocate 2.00 GiB`.
    pub(super) fn size_after(&self, label: &str) -> Option<Bytes> {
        size(self.after(label)?)
    }

    /// The size that comes before `label`, as in `2.00 GiB is free`. The label begins with a space.
    pub(super) fn size_before(&self, label: &str) -> Option<Bytes> {
        let (before, _) = self.text.split_once(label)?;
        let digits = before.trim_end_matches(|c: char| c.is_ascii_alphabetic()).trim_end();
        let start = digits.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.').len();
        size(before.get(start..)?)
    }
}

/// Splits `(Name pid=11, ip=A) body` at the prefix whose `pid=` is at `at`.
fn ray_prefix(text: &str, at: usize) -> Option<(&str, &str)> {
    let (process, body) = text.get(at..)?.split_once(')')?;
    let rest = process.strip_prefix("pid=")?.trim_start_matches(|c: char| c.is_ascii_digit());
    let is_address = |address: &str| !address.contains([',', ' ']);
    let is_prefix = rest.is_empty() || rest.strip_prefix(", ip=").is_some_and(is_address);
    is_prefix.then(|| (process, body.strip_prefix(' ').unwrap_or(body)))
}

/// Splits off torchrun's `[rank3]:`, srun's `3:`, or a time that a log collector has put first.
fn launcher_label(text: &str) -> Option<(&str, &str)> {
    if text.starts_with("[rank") || text.starts_with("[default") {
        let end = text.find("]:")? + 2;
        let (label, rest) = text.split_at_checked(end)?;
        return Some((label, rest.strip_prefix(' ').unwrap_or(rest)));
    }
    let (label, rest) = text.split_once(' ')?;
    let is_time_or_rank = label.chars().all(|c| c.is_ascii_digit() || "-:.,+TZ[]".contains(c));
    let digits = label.trim_start_matches('[');
    let is_label = digits.starts_with(|c: char| c.is_ascii_digit()) && label.contains([':', '-']);
    (is_time_or_rank && is_label).then_some((label, rest))
}

fn without_escapes(text: &str) -> String {
    let mut parts = text.split(ESCAPE);
    let mut plain = String::with_capacity(text.len());
    plain += parts.next().unwrap_or_default();
    for part in parts {
        // A control sequence is `[`, its parameters and one letter.
        let sequence = part.strip_prefix('[').map(|sequence| {
            let mut rest = sequence.trim_start_matches(|c: char| c < '@').chars();
            rest.next();
            rest.as_str()
        });
        plain += sequence.unwrap_or(part);
    }
    plain
}

/// The number at the start of `text`, and what follows it. It may be quoted, or in `np.float64(…)`.
pub(super) fn number_and_rest(text: &str) -> Option<(f64, &str)> {
    let mut text = text.trim_start_matches([' ', '\'', '"', '(']);
    if text.starts_with("np.") || text.starts_with("tensor(") {
        text = text.split_once('(')?.1;
    }
    let is_part = |c: char| c.is_ascii_digit() || matches!(c, '.' | 'e' | '+' | '-');
    let end = text.find(|c| !is_part(c)).unwrap_or(text.len());
    let (digits, rest) = text.split_at(end);
    let number: f64 = digits.trim_end_matches('.').parse().ok()?;
    number.is_finite().then_some((number, rest))
}

/// The same without the rest. No count or size is negative or above 10¹², so those are `None`.
pub(super) fn number(text: &str) -> Option<f64> {
    number_and_rest(text).map(|(number, _)| number).filter(|number| (0.0..=1e12).contains(number))
}

/// Reads `2.00 GiB`. Every program here that writes GB means GiB.
pub(super) fn size(text: &str) -> Option<Bytes> {
    let (number, rest) = number_and_rest(text)?;
    let power = match rest.trim_start().get(..2)? {
        "by" => 0,
        "Ki" | "KB" => 1,
        "Mi" | "MB" => 2,
        "Gi" | "GB" => 3,
        "Ti" | "TB" => 4,
        _ => return None,
    };
    Some(bytes(number * 1024_f64.powi(power)))
}

pub(super) fn gib(number: f64) -> Bytes {
    bytes(number * 1024_f64.powi(3))
}

fn bytes(number: f64) -> Bytes {
    Bytes((number.round() as u64).min(1 << 59))
}

/// Reads the two sizes of `7.90/79.11`, in GiB.
pub(super) fn gib_pair(text: &str) -> Option<(Bytes, Bytes)> {
    let (first, rest) = number_and_rest(text)?;
    let (second, unit) = number_and_rest(rest.strip_prefix('/')?)?;
    // A log that is cut inside the second number would give a small GPU.
    (second >= first && (!unit.is_empty() || rest.contains('.'))).then(|| (gib(first), gib(second)))
}
