//! What a model is made of, and how many bytes each use of it takes.
//!
//! An [`Architecture`] comes from the text of a `config.json` and lists tensors by unit. The
//! [`memory`] module counts its bytes under PyTorch, [`layout`] under shardlock's executor, and
//! [`spec`] turns either into what the state machine is told. A [`Checkpoint`] says where each
//! tensor lies in a set of safetensors files. Nothing here opens a file.
//!
//! ```
//! use shardlock_model::Architecture;
//! use shardlock_model::memory::{Settings, footprint};
//!
//! let llama = Architecture::from_config(r#"{ "model_type": "llama" }"#)?;
//! assert_eq!(llama.parameters(), 6_738_415_616);
//!
//! let trainer = footprint(&llama, &Settings::default().with(|it| it.shards = 8));
//! assert_eq!(trainer.sizes.weights.shard.to_string(), "3.1 GiB");
//! # Ok::<(), shardlock_model::ConfigError>(())
//! ```

#![forbid(unsafe_code)]

mod architecture;
mod checkpoint;
mod config;
mod dtype;
mod families;
pub mod layout;
pub mod memory;
pub mod spec;
pub mod spelling;
mod tensor;
mod work;

pub use architecture::{Architecture, Dimensions, Tie, Unit, UnitKind};
pub use checkpoint::{Checkpoint, CheckpointError, Extent, Header, Stored};
pub use config::ConfigError;
pub use dtype::{Dtype, UnknownDtype};
pub use tensor::{LoraForm, Slice, Split, Tensor};
