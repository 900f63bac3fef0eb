//! Settings under dotted keys, each with the place where it was written.

use std::collections::BTreeMap;
use std::ops::Bound;

use super::error::{Origin, Unknown};

/// A value, untyped: what it means depends on the key.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// `null`, or an empty list or table.
    Null,
    /// Anything else, without its quotes.
    Text(String),
    /// What only a run could tell.
    Unknown {
        /// The value as written.
        text: String,
        /// The cause.
        unknown: Unknown,
    },
}

impl Value {
    /// Its text, with whatever is unknown as it was written. `None` for `null`.
    pub fn written(&self) -> Option<&str> {
        match self {
            Self::Null => None,
            Self::Text(text) | Self::Unknown { text, .. } => Some(text),
        }
    }
}

/// A value and its place.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    /// The value.
    pub value: Value,
    /// Where its key was written.
    pub origin: Origin,
}

/// Flattened settings. The items of a list `a` are under `a.0`, `a.1` and so on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings(BTreeMap<String, Setting>);

impl Settings {
    /// The setting at exactly `key`.
    pub fn get(&self, key: &str) -> Option<&Setting> {
        self.0.get(key)
    }

    /// All settings, in the order of their keys.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Setting)> {
        self.0.iter().map(|(key, setting)| (key.as_str(), setting))
    }

    /// The settings inside the list or table at `key`, with their whole keys.
    pub fn under(&self, key: &str) -> impl Iterator<Item = (&str, &Setting)> + use<'_> {
        // `/` is the character after `.`.
        let range = (Bound::Included(format!("{key}.")), Bound::Excluded(format!("{key}/")));
        self.0.range(range).map(|(key, setting)| (key.as_str(), setting))
    }

    /// Replaces whatever is at or inside `key`.
    pub fn set(&mut self, key: &str, value: Value, origin: &Origin) {
        self.remove(key);
        for (end, _) in key.match_indices('.') {
            self.0.remove(&key[..end]);
        }
        self.0.insert(key.to_owned(), Setting { value, origin: origin.clone() });
    }

    /// Merges `other` over these settings, with `prefix` before each of its keys.
    /// Tables are merged and lists replaced.
    pub fn merge(&mut self, prefix: &str, other: &Self) {
        for (key, _) in other.iter() {
            if let Some(list) = format!("{prefix}{key}").strip_suffix(".0") {
                self.remove(list);
            }
        }
        for (key, setting) in other.iter() {
            self.set(&format!("{prefix}{key}"), setting.value.clone(), &setting.origin);
        }
    }

    /// Removes whatever is at or inside `key`.
    pub fn remove(&mut self, key: &str) {
        let inside: Vec<String> = self.under(key).map(|(key, _)| key.to_owned()).collect();
        for key in inside.iter().map(String::as_str).chain([key]) {
            self.0.remove(key);
        }
    }
}
