//! Reads what users have: job files, launch scripts, model folders and the hub.
//!
//! A [`Document`](file::Document) is the text of a job file, a [`JobFile`](file::JobFile) its
//! keys, and a [`Job`] those keys with every model found and every size worked out.

#![forbid(unsafe_code)]

mod error;
pub mod file;
pub mod launch;
mod resolve;
mod schedule;
pub mod source;
mod text;

pub use error::{JobError, Key, suggest};
pub use resolve::{End, Job, Library, Model, ModelKind};
pub use schedule::{Schedule, Section, TRANSITIONS_MAX};
