//! The executor on small generated models.
//!
//! A [`support::Job`] is a rehearsal, which checks the bytes and the ledger's prediction after every
//! transition. A [`team::Team`] is bare executors, for tests in which ranks fare differently.
#![cfg(test)]

mod agreement;
mod checkpoints;
mod chunks;
#[cfg(target_os = "linux")]
mod crashes;
mod driver;
mod export;
mod faults;
mod format;
mod lora;
mod moves;
mod overlap;
mod phases;
mod pytorch;
mod reloads;
mod support;
mod team;
mod training;
mod walks;
