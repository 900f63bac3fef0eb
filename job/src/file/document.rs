//! The text of a job file: reading it, overriding its keys, and finding a key in it again.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::{Format, JobFile, reword};
use crate::error::{JobError, Key, KeyStep};
use crate::location::Location;
use crate::text::{plain, read_text};

/// The longest job file that is read. One with a thousand transitions takes 30 kB.
const FILE_BYTES_MAX: u64 = 1 << 20;

/// A job file's text, with the `KEY=VALUE` overrides given beside it.
#[derive(Clone, Debug)]
pub struct Document {
    path: PathBuf,
    text: Arc<str>,
    overrides: Vec<String>,
}

impl Document {
    /// Reads the file at `path`.
    pub fn read(path: &Path) -> Result<Self, JobError> {
        match read_text(path, FILE_BYTES_MAX) {
            Ok(Some(text)) => Ok(Self::new(path, &text)),
            Ok(None) => Err(JobError::new(format!("{} is larger than 1 MiB", path.display()))
                .help("a job file is a short TOML file; check that this is the one you meant")),
            Err(error) => Err(JobError::new(format!("cannot read {}: {error}", path.display()))
                .help("name a job file, such as one of those in examples/")),
        }
    }

    /// A job file that was not read from `path`, though its models' paths are relative to it.
    pub fn new(path: &Path, text: &str) -> Self {
        Self { path: path.to_owned(), text: plain(text).into(), overrides: Vec::new() }
    }

    /// Sets a key, as in `cluster.gpus=4`. A value that is not TOML is taken as a string.
    pub fn set(&mut self, assignment: impl Into<String>) {
        self.overrides.push(assignment.into());
    }

    /// The file, as it was named.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder that models' paths are relative to.
    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// Reads the keys of a job.
    pub fn parse(&self) -> Result<JobFile, JobError> {
        let table = self.table()?;
        // A newer format may have keys of its own, which are no mistake.
        table.get("format").map(Format::read).transpose().map_err(|error| self.place(error))?;
        self.keys(table)
    }

    /// Reads the keys of another kind of file, such as a trainer's own settings.
    pub fn parse_as<T: DeserializeOwned>(&self) -> Result<T, JobError> {
        self.keys(self.table()?)
    }

    fn table(&self) -> Result<Table, JobError> {
        self.text.parse().map_err(|error| self.syntax_error(&error))
    }

    fn keys<T: DeserializeOwned>(&self, mut table: Table) -> Result<T, JobError> {
        for assignment in &self.overrides {
            assign(&mut table, assignment).map_err(|error| error.located(argument(assignment)))?;
        }
        serde_path_to_error::deserialize(table)
            .map_err(|error| self.place(reword::key_error(&error)))
    }

    /// Gives an error about a key the place of that key.
    pub fn place(&self, error: JobError) -> JobError {
        match error.key().and_then(|key| self.locate(key)) {
            Some(location) => error.located(location),
            None => error,
        }
    }

    /// Where `key` was written; for one that was left out, the nearest table above it.
    pub fn locate(&self, key: &Key) -> Option<Location> {
        let dotted = key.to_string();
        let sets = |assignment: &&String| {
            let set = assignment.split('=').next().unwrap_or_default().trim();
            let is_within = |inner: &str, outer| {
                inner
                    .strip_prefix(outer)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
            };
            is_within(&dotted, set) || (is_within(set, &dotted) && self.span_of(key).1)
        };
        match self.overrides.iter().rfind(sets) {
            Some(assignment) => Some(argument(assignment)),
            None => Some(self.at(self.span_of(key).0)),
        }
    }

    /// The span of the deepest step of `key` that is in the text, and whether any is missing.
    fn span_of(&self, key: &Key) -> (Range<usize>, bool) {
        let Ok(root) = DeTable::parse(&self.text) else { return (0..0, true) };
        let root = DeValue::Table(root.into_inner());
        let mut value = &root;
        let mut span = 0..0;
        for step in key.steps() {
            let found = match (step, value) {
                (KeyStep::Name(name), DeValue::Table(table)) => {
                    table.get_key_value(name.as_str()).map(|(key, value)| match value.get_ref() {
                        DeValue::Table(_) | DeValue::Array(_) => (key.span(), value),
                        _ => (key.span().start..value.span().end, value),
                    })
                }
                (KeyStep::Index(index), DeValue::Array(items)) => {
                    items.get(*index).map(|item| (item.span(), item))
                }
                _ => None,
            };
            let Some((inner_span, inner)) = found else { return (span, true) };
            span = inner_span;
            value = inner.get_ref();
        }
        (span, false)
    }

    fn at(&self, span: Range<usize>) -> Location {
        Location::new(self.path.display().to_string(), self.text.clone(), span)
    }

    fn syntax_error(&self, error: &toml::de::Error) -> JobError {
        let location = self.at(error.span().unwrap_or(0..0));
        let line = self.text.lines().nth(location.line_and_column().0 - 1).unwrap_or_default();
        reword::syntax_error(error.message(), line).located(location)
    }
}

fn argument(assignment: &str) -> Location {
    Location {
        lines_before: 0,
        origin: "command line".to_owned(),
        text: assignment.into(),
        span: 0..assignment.len(),
    }
}

fn assign(table: &mut Table, assignment: &str) -> Result<(), JobError> {
    let malformed = || {
        JobError::new(format!("{assignment:?} does not set a key"))
            .help("write it as TABLE.KEY=VALUE, such as cluster.gpus=4")
    };
    let (key, value) = assignment.split_once('=').ok_or_else(malformed)?;
    let (tables, name) = key.trim().rsplit_once('.').ok_or_else(malformed)?;
    // No key lies deeper than `models.NAME.adapters.NAME.rank`.
    if tables.split('.').count() > 4 {
        return Err(malformed());
    }
    let mut table = table;
    for name in tables.split('.') {
        let inner = table.entry(name).or_insert_with(|| Table::new().into());
        table = inner.as_table_mut().ok_or_else(malformed)?;
    }
    let value = value.trim();
    table.insert(name.to_owned(), value.parse().unwrap_or_else(|_| Value::from(value)));
    Ok(())
}
