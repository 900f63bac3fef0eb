//! The one nominal machine on which changes are timed. It puts changes in order, and does not
//! predict a run's speed. `docs/plans.md` has the method.

/// Operations per second in a pass: about half of an A100's peak in bf16.
pub const COMPUTE_RATE: f64 = 150e12;
/// Bytes per second that a GPU reads of its own memory, as an A100 does.
pub const GPU_MEMORY_RATE: f64 = 2e12;
/// Bytes per second that a rank receives in a collective, over NVLink.
pub const NODE_LINK_RATE: f64 = 150e9;
/// The same, where the ranks are on several nodes.
pub const NETWORK_RATE: f64 = 50e9;
/// Bytes per second that all of a node's cores read and write of its memory.
pub const HOST_MEMORY_RATE: f64 = 100e9;
/// AdamW reads a weight, its gradient and two moments in fp32, and writes three of those.
pub const ADAM_BYTES: f64 = 28.0;
