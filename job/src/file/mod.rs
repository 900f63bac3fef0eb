//! A job file: its text, and its keys as typed tables.

mod document;
mod entry;
mod format;
mod keywords;
mod megatron;
mod print;
mod reword;
mod sglang;
mod tables;
mod units;

pub use self::document::Document;
pub use self::entry::{BlockEntry, Entry};
pub use self::format::Format;
pub use self::keywords::*;
pub use self::megatron::{Factor, MegatronTable, RecomputeName};
pub use self::sglang::SglangTable;
pub use self::tables::*;
pub use self::units::{Memory, Rate, UnitError};
pub use crate::location::Location;
pub use crate::range::Range;
