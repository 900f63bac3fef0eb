//! What is stored: snapshots, journals, and the framing that they share.

pub mod journal;
pub(crate) mod snapshot;
pub(crate) mod tables;
mod tail;
pub(crate) mod wire;
