//! Reads what users have: job files, model folders and the hub.
//!
//! - [`source::Source`] finds a model's files, and downloads them if need be.
//! - A [`Document`](file::Document) is the text of a job file, or of a trainer's own settings.
//! - A [`Job`] is a job file with every model found and every size worked out.
//!
//! Only what is documented here is stable. Items that are hidden from this documentation serve
//! shardlock's own crates, and may change in any release.

#![forbid(unsafe_code)]

mod error;
pub mod file;
mod range;
mod ranks;
mod resolve;
mod schedule;
pub mod source;
#[doc(hidden)]
pub mod text;
mod words;

pub use error::{JobError, Key};
pub use range::End;
pub use ranks::{GroupKind, RankClass, RankGroup};
pub use resolve::Job;
pub use schedule::Schedule;
#[doc(hidden)]
pub use {
    resolve::{Library, Model, ModelKind},
    schedule::Section,
    words::{shortened, spellings, suggest},
};
