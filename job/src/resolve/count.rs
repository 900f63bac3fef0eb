//! Keys that count something.

use crate::error::{JobError, Key};

/// The count at `key`, which must be at least one if it is given.
pub(super) fn positive(value: Option<u32>, key: &Key) -> Result<Option<u32>, JobError> {
    if value == Some(0) {
        return Err(key.error(format!("`{key}` must be at least 1")));
    }
    Ok(value)
}
