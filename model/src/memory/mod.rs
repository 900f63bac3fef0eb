//! How many bytes each use of a model takes on one rank.
//!
//! A peak is the highest of the moments in a pass, and each moment is a sum of named [`Term`]s.
//! Nothing is fitted: every term follows from what PyTorch allocates and when it frees it.
//! `docs/memory.md` lists the terms and the errors against measurements.
//!
//! - [`footprint`]: a trained or frozen model under PyTorch.
//! - [`working`]: its activations and logits alone, for an executor with buffers of its own.
//! - [`megatron`]: each pipeline stage of a model under Megatron.
//! - [`engine`]: an inference engine's weights and KV pool.
//! - [`Floor`]: what a process holds before any tensor.

mod activations;
mod engine;
mod floor;
pub mod megatron;
mod optimizer;
mod parallel;
mod peak;
mod quantization;
mod settings;
mod trainer;

pub(crate) use activations::scores::Scores;
pub(crate) use activations::towers::Encoder;
pub(crate) use engine::kv_per_token;
pub use engine::{Engine, EngineKind, EngineSettings, SglangSettings, engine};
pub use floor::Floor;
pub use optimizer::Optimizer;
pub use parallel::ParallelDims;
pub(crate) use peak::buffers;
pub use peak::{Moment, Peak, Term};
pub(crate) use quantization::held_bytes;
pub use quantization::{Quantization, QuantizedFormat};
pub use settings::{Entropy, LigerLoss, Logprob, Settings, Strategy};
pub(crate) use trainer::pinned_bytes;
pub use trainer::{Footprint, Working, ZeroConfig, footprint, whole_copies, working};
