//! The executor on small generated models. Every transition goes through a rehearsal, which checks
//! the bytes, and through [`support::Job::run`], which checks the ledger's prediction.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod moves;
mod support;
