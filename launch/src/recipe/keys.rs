//! A launch's settings, read through a release's key table.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;

use crate::read::{Interpolation, LaunchError, Origin, Settings, Value};
use shardlock_job::spellings;
use shardlock_model::Dtype;

use super::table::{Table, Treatment, matches};
use crate::Refusal;

/// The most that a count may be, which keeps every product of a few of them in range.
const COUNT_MAX: f64 = 1e9;

/// A setting that a verdict rests on.
#[derive(Clone, Debug, PartialEq)]
pub struct UsedSetting {
    /// The launch's own key.
    pub key: String,
    /// Its value, which is empty if it has none.
    pub value: String,
    /// Where it was set. `None` for a default.
    pub origin: Option<Origin>,
}

impl fmt::Display for UsedSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = if self.value.is_empty() { "null" } else { &self.value };
        match &self.origin {
            Some(origin) => write!(f, "{origin}: {}={value}", self.key),
            None => write!(f, "{}={value} (the default)", self.key),
        }
    }
}

/// Typed access to settings, with their defaults. It remembers what was asked for.
pub(crate) struct Keys<'a> {
    pub settings: &'a Settings,
    pub environment: &'a Settings,
    pub table: &'a Table,
    /// The position of the release in its framework's list.
    pub release: usize,
    pub used: RefCell<BTreeMap<String, UsedSetting>>,
}

impl Keys<'_> {
    fn treatment(&self, key: &str) -> Option<Treatment> {
        self.table
            .rows(key)
            .find(|row| row.releases.contains(&self.release))
            .map(|row| row.treatment)
    }

    /// Whether this release has `key`.
    pub(crate) fn has(&self, key: &str) -> bool {
        self.treatment(key).is_some()
    }

    fn written_or_default(&self, key: &str) -> Option<Value> {
        match (self.settings.get(key), self.treatment(key)) {
            (Some(setting), _) => Some(setting.value.clone()),
            (None, Some(Treatment::Read { default: "" })) => Some(Value::Null),
            (None, Some(Treatment::Read { default })) => Some(Value::Text(default.into())),
            (None, _) => None,
        }
    }

    pub(crate) fn origin(&self, key: &str) -> Option<&Origin> {
        self.settings.get(key).map(|setting| &setting.origin)
    }

    pub(crate) fn is_set(&self, key: &str) -> bool {
        self.settings.get(key).is_some_and(|setting| setting.value != Value::Null)
    }

    /// The value of `key` with its references followed, which may be unknown.
    pub(crate) fn value(&self, key: &str) -> Result<Value, Refusal> {
        let written = self.written_or_default(key).unwrap_or(Value::Null);
        let look_up = |key: &str| self.written_or_default(key);
        let references = Interpolation { look_up: &look_up, environment: self.environment };
        let value =
            references.resolve(key, &written, self.origin(key).unwrap_or(&Origin::CommandLine))?;
        let text = value.written().unwrap_or_default().to_owned();
        let used = UsedSetting { key: key.into(), value: text, origin: self.origin(key).cloned() };
        self.used.borrow_mut().insert(key.into(), used);
        Ok(value)
    }

    /// `key` as it was last read.
    pub(crate) fn cite(&self, key: &str) -> UsedSetting {
        // An error in the value is reported where the recipe needs it.
        let _ = self.value(key);
        let unread = || UsedSetting { key: key.into(), value: String::new(), origin: None };
        self.used.borrow().get(key).cloned().unwrap_or_else(unread)
    }

    pub(crate) fn optional(&self, key: &str) -> Result<Option<String>, Refusal> {
        match self.value(key)? {
            Value::Null => match self.settings.under(key).next() {
                Some((inner, _)) => {
                    Err(self.bad(inner, "expected one value here, and found several"))
                }
                None => Ok(None),
            },
            Value::Text(text) => Ok(Some(text.trim().to_owned()).filter(|text| text != "None")),
            Value::Unknown { unknown, .. } => {
                let at = self.origin(key).cloned().unwrap_or(Origin::CommandLine);
                Err(LaunchError::Unknown { at, subject: format!("`{key}`"), unknown }.into())
            }
        }
    }

    /// In lower case.
    pub(crate) fn word(&self, key: &str) -> Result<String, Refusal> {
        Ok(self.optional(key)?.unwrap_or_default().to_lowercase())
    }

    pub(crate) fn flag(&self, key: &str) -> Result<bool, Refusal> {
        match self.word(key)?.as_str() {
            "true" | "1" | "yes" | "y" | "t" | "on" => Ok(true),
            "false" | "0" | "no" | "n" | "f" | "off" | "" => Ok(false),
            _ => Err(self.bad(key, "expected true or false")),
        }
    }

    fn optional_number(&self, key: &str) -> Result<Option<f64>, Refusal> {
        let Some(text) = self.optional(key)? else { return Ok(None) };
        let number = text.replace('_', "").parse().ok().filter(|n: &f64| n.abs() <= COUNT_MAX);
        number
            .map(Some)
            .ok_or_else(|| self.bad(key, "expected a plain number, of at most a billion"))
    }

    pub(crate) fn number(&self, key: &str) -> Result<f64, Refusal> {
        self.optional_number(key)?.ok_or_else(|| self.missing(key))
    }

    pub(crate) fn fraction(&self, key: &str) -> Result<f64, Refusal> {
        let number = Some(self.number(key)?).filter(|number| *number > 0.0 && *number <= 1.0);
        number.ok_or_else(|| self.bad(key, "expected a fraction above 0 and at most 1"))
    }

    /// A whole number, where none, zero and less all mean that the setting is off.
    pub(crate) fn positive(&self, key: &str) -> Result<Option<u32>, Refusal> {
        match self.optional_number(key)? {
            Some(number) if number.fract() != 0.0 => Err(self.bad(key, "expected a whole number")),
            number => Ok(number.filter(|number| *number > 0.0).map(|number| number as u32)),
        }
    }

    /// A whole number of at least 1.
    pub(crate) fn count(&self, key: &str) -> Result<u32, Refusal> {
        self.number(key)?;
        self.positive(key)?.ok_or_else(|| self.bad(key, "expected at least 1"))
    }

    /// `None` where the checkpoint's own is meant.
    pub(crate) fn dtype(&self, key: &str) -> Result<Option<Dtype>, Refusal> {
        match self.word(key)?.as_str() {
            "" | "auto" => Ok(None),
            word => word.parse().map(Some).map_err(|error| self.bad(key, error)),
        }
    }

    pub(crate) fn bad(&self, key: &str, reason: impl fmt::Display) -> Refusal {
        Refusal::Setting { setting: self.cite(key), reason: reason.to_string() }
    }

    pub(crate) fn missing(&self, key: &str) -> Refusal {
        self.bad(key, "this launch cannot start without a value for it")
    }

    pub(crate) fn unmodelled(&self, key: &str, what: &str) -> Refusal {
        Refusal::NotModelled { what: what.into(), setting: self.cite(key).to_string() }
    }

    /// Refuses what the table does not model, and returns the settings that may save memory.
    ///
    /// The table's order decides which refusal is given, so that a back end is named ahead of its keys.
    pub(crate) fn audit(&self) -> Result<Vec<(UsedSetting, &'static str)>, Refusal> {
        let given = || {
            self.settings
                .iter()
                .filter(|(_, setting)| setting.value != Value::Null)
                .map(|(key, _)| key)
        };
        let mut limited: Vec<_> =
            given().filter_map(|key| Some((self.table.limit(key, self.release)?, key))).collect();
        limited.sort_by_key(|((position, _), _)| *position);
        let mut unmodelled_savings = Vec::new();
        for ((_, treatment), key) in limited {
            match treatment {
                // Under a prefix that is never modelled, even a value that only a run could tell is enough.
                Treatment::Only { usual: "false", what } if self.word(key).is_err() => {
                    return Err(self.unmodelled(key, what));
                }
                Treatment::Only { usual, what } if !self.is_among(key, usual)? => {
                    return Err(self.unmodelled(key, what));
                }
                Treatment::Saves { usual, what } if !self.is_among(key, usual)? => {
                    unmodelled_savings.push((self.cite(key), what))
                }
                _ => {}
            }
        }
        unmodelled_savings.dedup_by_key(|(_, what)| *what);
        for key in given() {
            if let treatment @ (None | Some(Treatment::Watched)) = self.treatment(key) {
                self.unlisted(key, treatment.is_some())?;
            }
        }
        Ok(unmodelled_savings)
    }

    /// Whether `key` has no value, or one that matches `usual`.
    fn is_among(&self, key: &str, usual: &str) -> Result<bool, Refusal> {
        let word = self.word(key)?;
        let word = word.strip_suffix(".0").unwrap_or(&word);
        Ok(word.is_empty() || spellings(usual).iter().any(|usual| matches(usual, word)))
    }

    fn unlisted(&self, key: &str, watched: bool) -> Result<(), Refusal> {
        if self.table.rows(key).any(|row| !row.releases.contains(&self.release)) {
            return Err(Refusal::OtherRelease { setting: self.cite(key) });
        }
        match self.table.meant(key) {
            Some(meant) => Err(self.bad(key, format!("no such key; did you mean `{meant}`?"))),
            None if watched => Err(self.unmodelled(key, "an unknown key that may bear on memory")),
            None => Ok(()),
        }
    }
}
