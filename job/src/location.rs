//! A place in something that a user wrote.

use std::ops::Range;
use std::sync::Arc;

/// A stretch of something that a user wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The file's path, or a word for where else the text came from.
    pub origin: String,
    /// All of the text.
    pub text: Arc<str>,
    /// The stretch, in bytes.
    pub span: Range<usize>,
    /// The lines ahead of `text`, where that is only an excerpt of a long file.
    pub lines_before: usize,
}

impl Location {
    /// The `span` of `text`, which came from `origin`.
    pub fn new(origin: String, text: Arc<str>, span: Range<usize>) -> Self {
        Self { origin, text, span, lines_before: 0 }
    }

    /// The line and column at which it starts, from 1.
    pub fn line_and_column(&self) -> (usize, usize) {
        let before = self.text.get(..self.span.start).unwrap_or_default();
        let column = before.rsplit('\n').next().unwrap_or_default().chars().count();
        (self.lines_before + before.matches('\n').count() + 1, column + 1)
    }
}
