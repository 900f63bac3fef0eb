//! Why a launch could not be read, and where.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::files::Text;
use super::secrets::starred;
use shardlock_job::file::Location;
use shardlock_job::shortened;

/// Where something was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// On shardlock's own command line.
    CommandLine,
    /// In a file. Lines count from 1, and 0 stands for the file as a whole.
    File {
        /// The path as it was given.
        path: Arc<str>,
        /// The line.
        line: usize,
    },
    /// In a log, which is too long to read again and may hold secrets.
    Log {
        /// The path as it was given.
        path: Arc<str>,
        /// The line, from 1.
        line: usize,
        /// The one setting of that line that may be shown. A thin pointer keeps every error small.
        excerpt: Arc<String>,
    },
}

impl Origin {
    pub(super) fn at(path: &Arc<str>, line: usize) -> Self {
        Self::File { path: Arc::clone(path), line }
    }

    /// Where `key` is on this line, or else the whole line, read again from the file.
    pub fn locate(&self, key: &str) -> Option<Location> {
        if let Self::Log { path, line, excerpt } = self {
            let text: String = excerpt.chars().filter(|c| !c.is_control()).collect();
            let span = text.find(key).map_or(0..text.len(), |start| start..start + key.len());
            let mut location = Location::new(path.to_string(), text.into(), span);
            location.lines_before = line.saturating_sub(1);
            return Some(location);
        }
        let Self::File { path, line } = self else { return None };
        let text =
            Text::read_up_to(Some(Path::new(&**path)).filter(|it| it.is_file())?, Limit::NOTEBOOK)
                .ok()?
                .content;
        let start: usize =
            text.split_inclusive('\n').take(line.checked_sub(1)?).map(str::len).sum();
        let written = text.get(start..)?.lines().next()?.trim_end_matches([' ', '\\']);
        let span = match written.find(key) {
            Some(offset) => offset..offset + key.len(),
            None => written.len() - written.trim_start().len()..written.len(),
        };
        let span = start + span.start..start + span.end;
        let text = starred(&text);
        Some(Location::new(path.to_string(), text.into(), span))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CommandLine => f.write_str("command line"),
            Self::File { path, line: 0 } => f.write_str(path),
            Self::File { path, line } | Self::Log { path, line, .. } => write!(f, "{path}:{line}"),
        }
    }
}

/// Why a value is known only to a run of the launch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unknown {
    /// What the value depends on, as it was written.
    pub source: String,
    /// Whether that is a variable which nothing sets.
    pub unset: bool,
    /// The variable through which `--env` can supply the value.
    pub variable: Option<String>,
}

impl Unknown {
    pub(super) fn unset(variable: &str) -> Self {
        Self { source: format!("${variable}"), unset: true, variable: Some(variable.to_owned()) }
    }
}

impl fmt::Display for Unknown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = if self.unset { "is not set" } else { "only a run could tell" };
        write!(f, "depends on `{}`, which {why}; ", self.source)?;
        match &self.variable {
            Some(name) if name.starts_with(|c: char| c.is_ascii_digit()) => {
                f.write_str("give the script's arguments after its name")
            }
            Some(name) => write!(f, "supply it with --env {name}=VALUE"),
            None if self.unset && self.source.starts_with('-') => {
                f.write_str("give that argument after the script's name")
            }
            None => f.write_str("give the setting after the file's name"),
        }
    }
}

/// A launch that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields hold")]
pub enum LaunchError {
    /// A file is missing, or is not text.
    #[error("{at}: {reason}")]
    Unreadable { at: Origin, reason: String },
    /// The text is not valid, or would not do what it seems to.
    #[error("{at}: {reason}")]
    Malformed { at: Origin, reason: String },
    /// The input is past one of the stated limits.
    #[error("{at}: past the limit of {limit} {what}")]
    Limit { at: Origin, limit: usize, what: &'static str },
    /// Something that matters is known only to a run.
    #[error("{at}: {subject} {unknown}")]
    Unknown { at: Origin, subject: String, unknown: Unknown },
}

impl LaunchError {
    pub(super) fn malformed(at: &Origin, reason: impl fmt::Display) -> Self {
        Self::Malformed { at: at.clone(), reason: shortened(reason.to_string()) }
    }
}

/// A bound on what is read, far above real use.
#[derive(Clone, Copy)]
pub(super) struct Limit(pub usize, pub &'static str);

impl Limit {
    pub(super) const FILE: Self = Self(256, "KiB in one file");
    pub(super) const BRACKETS: Self = Self(16, "nested brackets");
    pub(super) const CONSTRUCTS: Self = Self(5_000, "brackets and blocks in one script");
    pub(super) const DEPTH: Self = Self(64, "nested blocks, calls and references");
    pub(super) const STEPS: Self = Self(50_000, "evaluation steps");
    pub(super) const ROUNDS: Self = Self(1_000, "rounds of one loop");
    pub(super) const EXPANSION: Self = Self(8 << 20, "bytes of expanded text");
    pub(super) const FORMULA: Self = Self(1_024, "bytes in one formula, pattern or key");
    pub(super) const NODES: Self =
        Self(100_000, "values, counted at each level and through aliases");
    pub(super) const WORK: Self = Self(20_000_000, "operations to parse and evaluate a script");
    pub(super) const NOTEBOOK: Self = Self(16 << 10, "KiB in one notebook");
    pub(super) const NESTING: Self = Self(200, "nested Python statements and expressions");
    pub(super) const INDENTATIONS: Self = Self(256, "different widths of blank space");
    pub(super) const TRAINERS: Self = Self(16, "trainers in one script");
    pub(super) const SCRIPTS: Self = Self(64, "runs of Python files in one script");

    pub(super) fn exceeded(self, at: &Origin) -> LaunchError {
        LaunchError::Limit { at: at.clone(), limit: self.0, what: self.1 }
    }

    pub(super) fn check(self, amount: usize, at: &Origin) -> Result<(), LaunchError> {
        if amount > self.0 { Err(self.exceeded(at)) } else { Ok(()) }
    }
}
