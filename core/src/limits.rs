//! Capacities. Nothing here allocates, so each is fixed when the crate is built, and exceeding one
//! is an error.
//!
//! By default they are small, and a [`Machine`](crate::Machine) takes at most 9 KiB.
//! The feature `large-capacities` raises those that have two figures below.
//! `shardlock-job` turns it on, and so the command and the Python package have it.
//! No capacity shows in stored bytes, so either build reads any file whose job fits it.

const fn small_or_large(small: usize, large: usize) -> usize {
    if cfg!(feature = "large-capacities") { large } else { small }
}

// These two are macros, so that `concat!` can write them into messages.
macro_rules! lag_max {
    () => {
        250
    };
}
#[cfg(not(feature = "large-capacities"))]
macro_rules! changes_max {
    () => {
        16
    };
}
#[cfg(feature = "large-capacities")]
macro_rules! changes_max {
    () => {
        32
    };
}
pub(crate) use {changes_max, lag_max};

/// Models in one job, engines included: 12, or 24.
pub const MODELS_MAX: usize = small_or_large(12, 24);
/// LoRA adapters on one model: 4, or 8.
pub const ADAPTERS_MAX: usize = small_or_large(4, 8);
/// Pools of GPUs: 4, or 12.
pub const POOLS_MAX: usize = small_or_large(4, 12);
/// Phases that an embedder declares: 4, or 16.
pub const CUSTOM_PHASES_MAX: usize = small_or_large(4, 16);
/// Counts that one model needs to divide among ranks: 7, or 16.
pub const DIVISIONS_MAX: usize = small_or_large(7, 16);
/// Parts that one transition touches: 16, or 32.
pub const CHANGES_MAX: usize = changes_max!();
/// Tickets open at once.
pub const TICKETS_MAX: usize = 4;
/// Pieces of work in the cycle that the scheduler plans.
pub const CYCLE_MAX: usize = 64;
/// Gaps between uses of a part that the scheduler decides.
pub const GAPS_MAX: usize = 128;
/// Chunks in one part.
pub const CHUNKS_MAX: u16 = u16::MAX;
/// Blocks nested in one another.
pub const NESTING_MAX: usize = 8;
/// Bytes in the name of a model, an adapter or a phase.
pub const NAME_BYTES_MAX: usize = 48;
/// The largest lag that an engine may declare.
pub const LAG_MAX: u8 = lag_max!();

/// A buffer of this size holds any snapshot, and the opening of any journal: 16 KiB, or 48 KiB.
pub const SNAPSHOT_BYTES_MAX: usize = small_or_large(16 << 10, 48 << 10);
