//! The text of a job file, and the sizes in it.

mod document;
mod entry;
mod format;
mod print;
mod reword;
mod tables;
mod units;

pub use crate::range::Range;
pub use document::{Document, Location};
pub use units::{Memory, UnitError};
#[doc(hidden)]
pub use {
    entry::{BlockEntry, Entry},
    format::Format,
    tables::*,
    units::Rate,
};
