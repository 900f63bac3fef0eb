//! From a model's settings to what the state machine is told, with a name for every byte.
//!
//! [`SizedModel::trainer`] and [`SizedModel::engine`] take their sizes from [`memory`](crate::memory)
//! under PyTorch's allocator, and from [`layout`](crate::layout) under shardlock's executor.
//!
//! ```
//! use shardlock_core::{Allocator, Role};
//! use shardlock_model::Architecture;
//! use shardlock_model::memory::{Settings, Term};
//! use shardlock_model::spec::{SizedModel, CostKind};
//!
//! let llama = Architecture::from_config(r#"{ "model_type": "llama" }"#)?;
//! let settings = Settings::default().with(|it| it.shards = 8);
//! let actor = SizedModel::trainer(Role::Actor, &llama, &settings, Allocator::Caching, &[])?;
//! let scratch = actor.spec.costs.step.buffers;
//! assert_eq!(actor.buffer_terms(CostKind::Step), [(Term::OptimizerScratch, scratch)]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod allowance;
mod deepspeed;
mod engine;
mod extras;
mod megatron;
mod pool;
mod sized;
mod trainer;

pub use allowance::is_estimate;
pub use engine::{EnginePurpose, charged_bytes};
pub use extras::{Extras, SyncGather};
pub use megatron::{MegatronModel, Needs};
pub use pool::pool;
pub use sized::{CostKind, End, SizedModel};
