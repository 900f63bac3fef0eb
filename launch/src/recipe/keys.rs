//! A launch's settings, read through a release's key table.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;

use shardlock_job::file::Location;
use shardlock_job::spellings;
use shardlock_model::Dtype;

use super::table::{Table, Treatment, matches};
use crate::read::{Interpolation, LaunchError, Origin, Settings, Value};
use crate::{Refusal, Version};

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

impl UsedSetting {
    /// Where its key is written, read again from the file.
    pub fn location(&self) -> Option<Location> {
        self.origin.as_ref()?.locate(&self.key)
    }

    /// Its value, or `unset`.
    pub fn shown_value(&self) -> &str {
        if self.value.is_empty() { "unset" } else { &self.value }
    }

    /// A note that names it as the cause of a finding.
    pub fn as_cause(&self) -> String {
        format!("the setting behind it is {self}")
    }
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

/// A setting that may shrink activations by an amount that is not modelled.
#[derive(Clone)]
pub(crate) struct UnmodelledSaving {
    pub setting: UsedSetting,
    pub what: &'static str,
}

/// The settings that a verdict is given in spite of.
#[derive(Clone)]
pub(crate) struct Audit {
    pub savings: Vec<UnmodelledSaving>,
    /// Keys that no release has, such as a fork's own, under a prefix that bears on memory.
    pub unknown: Vec<UsedSetting>,
}

/// Typed access to settings, with their defaults. It logs each key that is read, for the report.
pub(crate) struct Keys<'a> {
    pub settings: &'a Settings,
    pub environment: &'a Settings,
    table: &'a Table,
    /// Selects the table's rows. It is private so that recipes go by named behaviours.
    version: Version,
    used: RefCell<BTreeMap<String, UsedSetting>>,
}

impl<'a> Keys<'a> {
    pub(crate) fn new(
        settings: &'a Settings,
        environment: &'a Settings,
        table: &'a Table,
        version: Version,
    ) -> Self {
        let table = table.of(settings);
        Self { settings, environment, table, version, used: RefCell::default() }
    }

    fn treatment(&self, key: &str) -> Option<Treatment> {
        let row = self.table.rows(key).find(|row| row.versions.contains(&self.version))?;
        Some(row.treatment)
    }

    /// Whether this release has `key`. A row that only watches takes in keys that none has.
    pub(crate) fn has(&self, key: &str) -> bool {
        self.treatment(key).is_some_and(|treatment| treatment != Treatment::Watched)
    }

    fn written_or_default(&self, key: &str) -> Option<Value> {
        match (self.settings.get(key), self.treatment(key)) {
            (Some(setting), _) => Some(setting.value.clone()),
            (None, Some(Treatment::Read { default })) => self.of_table(key).or(match default {
                "" => Some(Value::Null),
                default => Some(Value::Text(default.into())),
            }),
            (None, _) => None,
        }
    }

    /// The value of `key` where a table above it is unknown as a whole, or is `${another.table}`.
    fn of_table(&self, key: &str) -> Option<Value> {
        let mut tables = key.match_indices('.').map(|(end, _)| key.split_at(end));
        let (table, inside) =
            tables.find_map(|(table, inside)| Some((self.settings.get(table)?, inside)))?;
        match &table.value {
            Value::Text(text) => {
                let other = text.strip_prefix("${")?.strip_suffix('}')?;
                Some(Value::Text(format!("${{{other}{inside}}}")))
            }
            Value::Null => None,
            unknown => Some(unknown.clone()),
        }
    }

    pub(crate) fn origin(&self, key: &str) -> Option<&Origin> {
        self.settings.get(key).map(|setting| &setting.origin)
    }

    pub(crate) fn is_set(&self, key: &str) -> bool {
        self.settings.get(key).is_some_and(|setting| setting.value != Value::Null)
    }

    fn resolve(&self, key: &str) -> Result<Value, LaunchError> {
        let written = self.written_or_default(key).unwrap_or(Value::Null);
        let look_up = |key: &str| self.written_or_default(key);
        let references = Interpolation { look_up: &look_up, environment: self.environment };
        references.resolve(key, &written, self.origin(key).unwrap_or(&Origin::CommandLine))
    }

    fn describe(&self, key: &str, value: &Value) -> UsedSetting {
        let value = value.written().unwrap_or_default().to_owned();
        UsedSetting { key: key.into(), value, origin: self.origin(key).cloned() }
    }

    /// A variable that the launch gives the trainer, if its value is known. ms-swift's files have a
    /// table of them, which the real environment overrides.
    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        let filed = || self.settings.get(&format!("ENV.{name}"));
        self.environment.get(name).or_else(filed)?.value.written()
    }

    /// The value of `key` with its references followed, which may be unknown.
    pub(crate) fn value(&self, key: &str) -> Result<Value, Refusal> {
        let value = self.resolve(key)?;
        self.used.borrow_mut().insert(key.into(), self.describe(key, &value));
        Ok(value)
    }

    /// `key` as a report shows it. An error in its value is reported where the recipe reads it.
    pub(crate) fn setting(&self, key: &str) -> UsedSetting {
        self.describe(key, &self.resolve(key).unwrap_or(Value::Null))
    }

    /// Logs `key` as one that the verdict rests on, whether or not the recipe reads it.
    pub(crate) fn mark_used(&self, key: &str) {
        if !self.used.borrow().contains_key(key) {
            self.used.borrow_mut().insert(key.into(), self.setting(key));
        }
    }

    /// The log, in the order of the keys.
    pub(crate) fn used(&self) -> Vec<UsedSetting> {
        self.used.borrow().values().cloned().collect()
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

    /// Whether any of `flags` is on. Every one of them is read, and must be valid.
    pub(crate) fn any_flag(&self, flags: &[&str]) -> Result<bool, Refusal> {
        let mut any = false;
        for key in flags {
            any |= self.flag(key)?;
        }
        Ok(any)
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
        Refusal::Setting { setting: self.setting(key), reason: reason.to_string() }
    }

    pub(crate) fn missing(&self, key: &str) -> Refusal {
        self.bad(key, "this launch cannot start without a value for it")
    }

    pub(crate) fn unmodelled(&self, key: &str, what: &str) -> Refusal {
        Refusal::NotModelled { what: what.into(), setting: self.setting(key).to_string() }
    }

    /// Refuses what the table does not model.
    ///
    /// The table's order decides which refusal is given, so that a back end is named ahead of its keys.
    pub(crate) fn audit(&self) -> Result<Audit, Refusal> {
        let given: Vec<&str> =
            self.settings.iter().map(|(key, _)| key).filter(|key| self.is_set(key)).collect();
        let mut limited: Vec<_> = given
            .iter()
            .filter_map(|&key| Some((self.table.limit(key, self.version)?, key)))
            .collect();
        limited.sort_by_key(|((position, _), _)| *position);
        let mut savings = Vec::new();
        for ((_, treatment), key) in limited {
            match treatment {
                // A key that is never modelled is refused even if its value is unknown.
                Treatment::Only { usual: "false", what } if self.word(key).is_err() => {
                    return Err(self.unmodelled(key, what));
                }
                Treatment::Only { usual, what } if !self.is_among(key, usual)? => {
                    return Err(self.unmodelled(key, what));
                }
                Treatment::Saves { usual, what } if !self.is_among(key, usual)? => {
                    savings.push(UnmodelledSaving { setting: self.setting(key), what });
                }
                _ => {}
            }
        }
        savings.dedup_by_key(|saving| saving.what);
        let mut unknown = Vec::new();
        for key in given {
            match self.treatment(key) {
                None => self.check_unlisted(key)?,
                Some(Treatment::Watched) => {
                    if !self.table.names_exactly(key) {
                        self.check_unlisted(key)?;
                    }
                    unknown.push(self.setting(key));
                }
                // A starred row takes in the slips for the keys beside it too.
                Some(Treatment::Harmless) => self.refuse_slip(key)?,
                Some(_) => {}
            }
        }
        Ok(Audit { savings, unknown })
    }

    /// Whether `key` has no value, or one that matches `usual`.
    fn is_among(&self, key: &str, usual: &str) -> Result<bool, Refusal> {
        let word = self.word(key)?;
        let word = word.strip_suffix(".0").unwrap_or(&word);
        let word =
            if usual == "false" && ["no", "n", "f", "off"].contains(&word) { usual } else { word };
        Ok(word.is_empty() || spellings(usual).iter().any(|usual| matches(usual, word)))
    }

    /// Refuses a key that another release has, or that is a slip for one that is read.
    fn check_unlisted(&self, key: &str) -> Result<(), Refusal> {
        if self.table.rows(key).any(|row| !row.versions.contains(&self.version)) {
            return Err(Refusal::OtherRelease { setting: self.setting(key) });
        }
        self.refuse_slip(key)
    }

    fn refuse_slip(&self, key: &str) -> Result<(), Refusal> {
        match self.table.meant(key) {
            Some(meant) => Err(self.bad(key, format!("no such key; did you mean `{meant}`?"))),
            None => Ok(()),
        }
    }
}
