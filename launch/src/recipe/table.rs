//! The rows of a framework's key table.

use std::collections::HashMap;
use std::ops::Range;

use shardlock_job::spellings;

use super::published::{Key, is_real};
use super::slips::slip_for;
use crate::Version;
use crate::read::{Settings, Takes};

/// What is done with the keys that a pattern matches. A row that names a key exactly comes before
/// one with a star, and otherwise the first decides.
///
/// In a pattern, `{a,b}` is either word and `*` is any text.
#[derive(Clone, Debug)]
pub(crate) struct Row {
    pub pattern: &'static str,
    pub treatment: Treatment,
    /// The versions of the framework that have it.
    pub versions: Range<Version>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Treatment {
    /// The recipe reads it. An empty default is none, and `${key}` follows another key.
    Read { default: &'static str },
    /// It does not bear on memory or on the order of moves.
    Harmless,
    /// Only the values in the pattern `usual` are modelled; any other means `what`.
    Only { usual: &'static str, what: &'static str },
    /// Likewise, but another value can only shrink activations, so the high end still holds.
    Saves { usual: &'static str, what: &'static str },
    /// It may bear on memory in a way that is not known, so the report names it.
    Watched,
}

const fn row(pattern: &'static str, treatment: Treatment) -> Row {
    Row { pattern, treatment, versions: Version([0; 3])..Version::NEWEST }
}

pub(crate) const fn read(pattern: &'static str, default: &'static str) -> Row {
    row(pattern, Treatment::Read { default })
}

pub(crate) const fn harmless(pattern: &'static str) -> Row {
    row(pattern, Treatment::Harmless)
}

pub(crate) const fn only(pattern: &'static str, usual: &'static str, what: &'static str) -> Row {
    row(pattern, Treatment::Only { usual, what })
}

/// Any value but none or `false` means `what`.
pub(crate) const fn never(pattern: &'static str, what: &'static str) -> Row {
    only(pattern, "false", what)
}

pub(crate) const fn saves(pattern: &'static str, usual: &'static str, what: &'static str) -> Row {
    row(pattern, Treatment::Saves { usual, what })
}

pub(crate) const fn watched(pattern: &'static str) -> Row {
    row(pattern, Treatment::Watched)
}

impl Row {
    pub(crate) const fn since(mut self, version: Version) -> Self {
        self.versions.start = version;
        self
    }

    pub(crate) const fn before(mut self, version: Version) -> Self {
        self.versions.end = version;
        self
    }
}

/// Whether `text` matches one spelling.
pub(crate) fn matches(spelling: &str, text: &str) -> bool {
    let mut parts = spelling.split('*');
    let Some(rest) = parts.next().and_then(|first| text.strip_prefix(first)) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    let between = |rest| parts.try_fold(rest, |rest: &str, part| Some(rest.split_once(part)?.1));
    rest.strip_suffix(last).and_then(between).is_some()
}

/// A key table with its patterns spelled out, for quick look-ups.
pub(crate) struct Table {
    exact: HashMap<String, Vec<usize>>,
    starred: Vec<(String, usize)>,
    rows: Vec<&'static Row>,
    /// The keys that some release reads or limits.
    weighty: Vec<String>,
    /// The table of the framework's other command, and the setting that marks a launch of that.
    other: Option<(&'static str, Box<Table>)>,
}

impl Table {
    pub(crate) fn new(parts: &[&'static [Row]]) -> Self {
        let rows: Vec<&Row> = parts.iter().copied().flatten().collect();
        let mut exact: HashMap<String, Vec<usize>> = HashMap::new();
        let mut starred = Vec::new();
        let mut weighty = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            for spelling in spellings(row.pattern) {
                if spelling.contains('*') {
                    starred.push((spelling, index));
                    continue;
                }
                if !matches!(row.treatment, Treatment::Harmless | Treatment::Watched) {
                    weighty.push(spelling.clone());
                }
                exact.entry(spelling).or_default().push(index);
            }
        }
        Self { exact, starred, rows, weighty, other: None }
    }

    /// Gives settings that have the key `mark` a table of their own.
    pub(crate) fn or_with(self, mark: &'static str, table: Self) -> Self {
        Self { other: Some((mark, Box::new(table))), ..self }
    }

    pub(crate) fn other(&self) -> Option<&Self> {
        self.other.as_ref().map(|(_, table)| &**table)
    }

    /// The table that `settings` are read by.
    pub(crate) fn of(&self, settings: &Settings) -> &Self {
        match &self.other {
            Some((mark, table)) if settings.get(mark).is_some() => table,
            _ => self,
        }
    }

    /// The rows that name `key` exactly, or else the starred ones that match it, by position.
    fn matching(&self, key: &str) -> impl Iterator<Item = (usize, &'static Row)> {
        let exact = self.exact.get(key);
        let starred = self.starred.iter().take_while(move |_| exact.is_none());
        let starred =
            starred.filter(move |(spelling, _)| matches(spelling, key)).map(|(_, index)| index);
        exact
            .into_iter()
            .flatten()
            .chain(starred)
            .filter_map(|index| Some((*index, *self.rows.get(*index)?)))
    }

    pub(crate) fn rows(&self, key: &str) -> impl Iterator<Item = &'static Row> {
        self.matching(key).map(|(_, row)| row)
    }

    /// The row that limits the values of `key`, and its position. A key that is read can have such a
    /// row too, if both name it exactly.
    pub(crate) fn limit(&self, key: &str, version: Version) -> Option<(usize, Treatment)> {
        let rows = self.matching(key).filter(|(_, row)| row.versions.contains(&version));
        let rows_that_count = if self.exact.contains_key(key) { usize::MAX } else { 1 };
        rows.take(rows_that_count).map(|(position, row)| (position, row.treatment)).find(
            |(_, treatment)| matches!(treatment, Treatment::Only { .. } | Treatment::Saves { .. }),
        )
    }

    pub(super) fn names_exactly(&self, key: &str) -> bool {
        self.exact.contains_key(key)
    }

    /// The key that bears on memory and that `key` is most likely a slip for, or the end of.
    pub(crate) fn meant(&self, key: &str) -> Option<&str> {
        if self.names_exactly(key) || is_real(key) {
            return None;
        }
        let lacks_prefix = |whole: &&String| {
            let prefix = whole.strip_suffix(key).and_then(|rest| rest.strip_suffix('.'));
            key.contains('.') && prefix.is_some_and(|prefix| !prefix.contains(['.', ':']))
        };
        let slip = slip_for(key, &self.weighty);
        slip.or_else(|| self.weighty.iter().find(lacks_prefix)).map(String::as_str)
    }

    /// The flags that rows name exactly, of any release, which begin with `start`.
    pub(super) fn flags_starting_with(&self, start: &str) -> Vec<(&str, Key)> {
        let names = self.exact.keys().filter(|key| key.starts_with(start));
        let mut names: Vec<_> = names.filter(|key| !key.contains(['.', ':'])).collect();
        names.sort();
        let key = |name: &str| {
            let is_on = |row: &Row| row.treatment == Treatment::Read { default: "true" };
            let default = if self.rows(name).any(is_on) { "true" } else { "?" };
            Key { takes: Takes::Anything, default }
        };
        names.into_iter().map(|name| (name.as_str(), key(name))).collect()
    }
}
