//! The rows of a framework's key table.

use std::collections::HashMap;
use std::ops::Range;

use shardlock_job::spellings;
use shardlock_model::spelling::{Tolerance, nearest};

use crate::Version;
use crate::read::Spelling;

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
    /// The keys that some release reads.
    read: Vec<String>,
}

impl Table {
    pub(crate) fn new(parts: &[&'static [Row]]) -> Self {
        let rows: Vec<&Row> = parts.iter().copied().flatten().collect();
        let mut exact: HashMap<String, Vec<usize>> = HashMap::new();
        let mut starred = Vec::new();
        let mut read = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            for spelling in spellings(row.pattern) {
                if spelling.contains('*') {
                    starred.push((spelling, index));
                    continue;
                }
                if matches!(row.treatment, Treatment::Read { .. }) {
                    read.push(spelling.clone());
                }
                exact.entry(spelling).or_default().push(index);
            }
        }
        Self { exact, starred, rows, read }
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

    /// The key that is read and that `key` is most likely a slip for, or the end of.
    pub(crate) fn meant(&self, key: &str) -> Option<&str> {
        let lacks_prefix = |read: &&String| {
            let prefix = read.strip_suffix(key).and_then(|rest| rest.strip_suffix('.'));
            key.contains('.') && prefix.is_some_and(|prefix| !prefix.contains(['.', ':']))
        };
        let slip = nearest(key, &self.read, Tolerance::Refusal);
        slip.or_else(|| self.read.iter().find(lacks_prefix)).map(String::as_str)
    }

    /// What Transformers' `HfArgumentParser` takes the flag `--name` for. A flag that is on by
    /// default has a `--no_` form, and any flag may be cut short where that leaves only one.
    pub(crate) fn spelled_out(&self, name: &str) -> Spelling {
        let mut fitting = Vec::new();
        for key in self.exact.keys().filter(|key| !key.contains(['.', ':'])) {
            if key == name {
                return Spelling::AsWritten;
            }
            if key.starts_with(name) {
                fitting.push(Spelling::Of(key.clone()));
            }
            let is_on = |row: &Row| row.treatment == Treatment::Read { default: "true" };
            let negated = name.strip_prefix("no_").filter(|rest| key.starts_with(rest));
            if negated.is_some() && self.rows(key).any(is_on) {
                fitting.push(Spelling::Negating(key.clone()));
            }
        }
        // A starred row may stand for a flag of that very name.
        let is_listed = self.rows(name).any(|row| row.treatment != Treatment::Watched);
        match fitting.pop() {
            Some(only) if fitting.is_empty() && !is_listed => only,
            _ => Spelling::AsWritten,
        }
    }
}
