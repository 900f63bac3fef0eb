//! What is wrong with a job, where, and the likely fix.

use std::fmt;

use crate::location::Location;
use crate::words::shortened;

/// Input that is not a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobError(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Details {
    message: String,
    help: Option<String>,
    key: Option<Key>,
    location: Option<Location>,
}

impl JobError {
    /// An error with no place yet.
    pub fn new(message: impl Into<String>) -> Self {
        let message = shortened(message.into());
        Self(Box::new(Details { message, help: None, key: None, location: None }))
    }

    /// Adds the likely fix.
    #[must_use]
    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// Blames a key of the job file.
    #[must_use]
    pub fn at(mut self, key: Key) -> Self {
        self.0.key = Some(key);
        self
    }

    pub(crate) fn located(mut self, location: Location) -> Self {
        self.0.location = Some(location);
        self
    }

    /// What is wrong.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The likely fix, unless the message gives it.
    pub fn advice(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    /// The key at fault.
    pub fn key(&self) -> Option<&Key> {
        self.0.key.as_ref()
    }

    /// Where the user wrote it.
    pub fn location(&self) -> Option<&Location> {
        self.0.location.as_ref()
    }
}

impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(location) = self.location() {
            let (line, column) = location.line_and_column();
            write!(f, "{}:{line}:{column}: ", location.origin)?;
        }
        f.write_str(self.message())?;
        self.advice().map_or(Ok(()), |help| write!(f, "; {help}"))
    }
}

impl std::error::Error for JobError {}

/// The path to a value in a job file, such as `schedule.step[3].do[0]`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Key(Vec<KeyStep>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum KeyStep {
    Name(String),
    Index(usize),
}

impl Key {
    /// The key with these names, outermost first.
    pub fn of<const N: usize>(names: [&str; N]) -> Self {
        names.iter().fold(Self::default(), |key, name| key.name(name))
    }

    /// A key within this table.
    #[must_use]
    pub fn name(&self, name: &str) -> Self {
        Self([&self.0[..], &[KeyStep::Name(name.to_owned())]].concat())
    }

    /// An item of this list.
    #[must_use]
    pub fn index(&self, index: usize) -> Self {
        Self([&self.0[..], &[KeyStep::Index(index)]].concat())
    }

    pub(crate) fn steps(&self) -> &[KeyStep] {
        &self.0
    }

    pub(crate) fn error(&self, message: impl Into<String>) -> JobError {
        JobError::new(message).at(self.clone())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(depth, step)| match step {
            KeyStep::Name(name) if depth == 0 => f.write_str(name),
            KeyStep::Name(name) => write!(f, ".{name}"),
            KeyStep::Index(index) => write!(f, "[{index}]"),
        })
    }
}
