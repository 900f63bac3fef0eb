//! The built-in rewards.

use serde_json::Value;

use crate::config::Rule;

impl Rule {
    /// Refuses a prompt's record that this rule could not judge.
    pub(super) fn check(self, record: &Value) -> Result<(), String> {
        match answer(record) {
            None => {
                Err("`reward.rule` needs an `answer` on every line: some text or a number".into())
            }
            Some(text) if self == Self::Number && expected_number(&text).is_none() => {
                Err("the `number` rule needs an `answer` that is one decimal number, or ends in `#### N`".into())
            }
            Some(_) => Ok(()),
        }
    }

    /// Whether `response` is right, going by the `answer` of `record`.
    pub fn accepts(self, record: &Value, response: &str) -> bool {
        answer(record).is_some_and(|answer| match self {
            Self::Number => {
                last_number(response).is_some_and(|it| Some(it) == expected_number(&answer))
            }
            Self::Exact => response.trim() == answer,
            Self::Contains => response.contains(&answer),
        })
    }
}

fn answer(record: &Value) -> Option<String> {
    match &record["answer"] {
        Value::String(text) => Some(text.trim().to_owned()).filter(|text| !text.is_empty()),
        // A table's float column saves 7 as `7.0`.
        Value::Number(number) if number.is_f64() => number.as_f64().map(|it| it.to_string()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// Not the last number of a fraction or a power, which would pay for wrong responses.
fn expected_number(answer: &str) -> Option<f64> {
    let text = answer.rsplit("####").next()?.trim().replace('$', "");
    let is_plain = |c: char| c.is_ascii_digit() || c == ',' || c == '.';
    let digits = text.strip_prefix(['-', '\u{2212}']).unwrap_or(&text);
    last_number(&text).filter(|_| digits.chars().all(is_plain))
}

/// The last number in `text`, with its sign, its decimals and its commas between thousands.
fn last_number(text: &str) -> Option<f64> {
    let text = &text[..=text.rfind(|c: char| c.is_ascii_digit())?];
    let before = text.trim_end_matches(|c: char| c.is_ascii_digit() || c == ',' || c == '.');
    let run = &text[before.len()..];
    let is_bare_fraction = run.rfind(['.', ',']) == Some(0)
        && run.starts_with('.')
        && (before.is_empty() || before.ends_with([' ', '-', '$', '(']));
    let run = &if is_bare_fraction { format!("0{run}") } else { run.to_owned() };
    // The longest ending that reads as one number, so that "1,2,3" is 3 and "so...5" is 5.
    let is_start = |&at: &usize| at == 0 || !run.as_bytes()[at - 1].is_ascii_digit();
    let starts = (run.len().saturating_sub(64)..run.len()).filter(is_start);
    let (start, number) = starts.filter_map(|at| Some((at, plain(&run[at..])?))).next()?;
    // A hyphen after a word or a number is no sign.
    let stem = before.strip_suffix(['-', '\u{2212}']).filter(|_| start == 0);
    let is_negative =
        stem.is_some_and(|stem| !stem.ends_with(|c: char| c.is_alphanumeric() || c == ')'));
    Some(if is_negative { -number } else { number })
}

fn plain(text: &str) -> Option<f64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let is_grouped = whole.split(',').skip(1).all(|group| group.len() == 3);
    let is_number = is_grouped && whole.starts_with(|c: char| c.is_ascii_digit());
    is_number.then(|| format!("{}.{fraction}", whole.replace(',', "")).parse().ok()).flatten()
}
