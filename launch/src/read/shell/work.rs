//! Counts what reading a script costs, so that the limit on it does not depend on a clock.

use super::Result;
use crate::read::error::{Limit, Origin};

/// Copying or comparing this many bytes at once counts as one operation.
const BYTES_PER_OPERATION: usize = 16;

/// The operations so far: characters that are parsed or matched, and items that are copied.
#[derive(Default)]
pub(super) struct Work(usize);

impl Work {
    pub(super) fn add(&mut self, operations: usize, at: &Origin) -> Result<()> {
        self.0 = self.0.saturating_add(operations);
        Limit::WORK.check(self.0, at)
    }
}

/// The operations to copy `text`.
pub(super) fn to_copy(text: &str) -> usize {
    1 + text.len() / BYTES_PER_OPERATION
}
