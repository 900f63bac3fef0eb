//! Capacities. Nothing here allocates, so each is fixed, and exceeding one is an error.

/// Models in one job, engines included.
pub const MODELS_MAX: usize = 12;
/// LoRA adapters on one model.
pub const ADAPTERS_MAX: usize = 4;
/// Pools of GPUs.
pub const POOLS_MAX: usize = 4;
/// Phases that an embedder declares.
pub const CUSTOM_PHASES_MAX: usize = 4;
/// Counts that one model needs to divide among ranks.
pub const DIVISIONS_MAX: usize = 7;
/// Tickets open at once.
pub const TICKETS_MAX: usize = 4;
/// Parts that one transition touches.
pub const CHANGES_MAX: usize = 16;
/// Pieces of work in the cycle that the scheduler plans.
pub const CYCLE_MAX: usize = 64;
/// Gaps between uses of a part that the scheduler decides.
pub const GAPS_MAX: usize = 128;
/// Blocks nested in one another.
pub const NESTING_MAX: usize = 8;
/// Bytes in the name of a model, an adapter or a phase.
pub const NAME_BYTES_MAX: usize = 48;
/// The largest lag that an engine may declare.
pub const LAG_MAX: u8 = 250;
