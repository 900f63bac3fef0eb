//! Reads what users have: job files, model folders and the hub.
//!
//! - [`source::Source`] finds a model's files, and downloads them if need be.
//! - A [`Document`](file::Document) is the text of a job file, or of a trainer's own settings.
//! - A [`Job`] is a job file with every model found and every size worked out.
//! - [`text`] and [`suggest`] serve any reader of files that people write.
//!
//! The default feature `hub` downloads models. Without it, a hub id is looked up only in the local
//! cache and in the built-in table.
//!
//! Items that are hidden from this documentation serve shardlock's own crates, and may change in
//! any release.

#![forbid(unsafe_code)]

mod error;
pub mod file;
mod job;
mod location;
mod range;
mod ranks;
mod resolve;
mod schedule;
pub mod source;
pub mod text;
mod words;

pub use error::{JobError, Key};
pub use job::Job;
pub use range::End;
pub use ranks::{GroupKind, RankClass, RankGroup};
pub use resolve::library::Library;
pub use resolve::model::{Model, ModelKind};
pub use schedule::{Schedule, Section};
pub use shardlock_model::memory::Term;
pub use words::suggest;
#[doc(hidden)]
pub use words::{shortened, spellings};
