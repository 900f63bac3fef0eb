//! Executes checked placement transitions on CUDA or in host memory.
//!
//! An [`Executor`] holds one rank's weights, gradients and optimizer state. The trainer names
//! transitions, and computes on whole units in buffers of its own.
//!
//! ```
//! use std::sync::Arc;
//!
//! use shardlock_core::{Bytes, Pool, Role, Transition};
//! use shardlock_gpu::device::Span;
//! use shardlock_gpu::ranks::{Choice, Selection, TIMEOUT};
//! use shardlock_gpu::{Error, Executor, Initial, Setup};
//! use shardlock_model::memory::Settings;
//! use shardlock_model::{Architecture, Dtype};
//!
//! let architecture = Architecture::from_config(
//!     r#"{ "model_type": "llama", "vocab_size": 32, "hidden_size": 8, "intermediate_size": 16,
//!          "num_hidden_layers": 2, "num_attention_heads": 2 }"#,
//! )?;
//! let settings = Settings::default().with(|it| it.compute = Dtype::F32);
//! let mut setup = Setup::colocated(Pool::new(1, Bytes::mib(64)));
//! setup.spec.supplied_batches = true;
//! let actor = setup.add_model("actor", Role::Actor, &architecture, &settings, Arc::new(Initial(7)))?;
//!
//! let rank = Selection::new(Choice::Host, 1, Bytes::ZERO)?.open(Bytes::mib(64), TIMEOUT)?.remove(0);
//! let mut executor = Executor::new(&setup, rank.card, rank.group)?;
//! executor.run(Transition::load(actor))?;
//! executor.run(Transition::Shard(actor))?;
//! executor.run(Transition::BuildOptimizer(actor))?;
//!
//! executor.work(Transition::backward(actor), |pass| {
//!     for unit in 0..pass.units() {
//!         let tensors = pass.tensors(unit).into_iter();
//!         let mut values: Vec<_> = tensors.map(|it| vec![0_f32; it.elements() as usize]).collect();
//!         pass.gather_into(unit, &Vec::from_iter(values.iter_mut().map(|it| Span::of_mut(it))))?;
//!         // The gradient of half the sum of squares is the weights themselves.
//!         pass.reduce_from(unit, Dtype::F32, &Vec::from_iter(values.iter().map(|it| Span::of(it))))?;
//!     }
//!     Ok::<(), Error>(())
//! })?;
//! executor.run(Transition::Step(actor))?;
//!
//! let refusal = executor.run(Transition::Discard(actor.into())).unwrap_err();
//! assert_eq!(refusal.to_string(), "lost-update: `actor.weights` is the only copy of what was trained");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! What these pages do not show serves our own command and tests, and may change. Most of it is
//! behind the default feature `diagnostics`, which a trainer can turn off.

pub mod checkpoint;
pub mod collectives;
#[cfg(feature = "diagnostics")]
#[doc(hidden)]
pub mod conformance;
pub mod device;
#[cfg(feature = "diagnostics")]
#[doc(hidden)]
pub mod doctor;
mod error;
mod executor;
mod progress;
pub mod ranks;
#[cfg(feature = "diagnostics")]
#[doc(hidden)]
pub mod rehearsal;
mod source;
mod threads;

pub use error::{Error, Result};
pub use executor::{Clip, MaxNorm, Step, Training, Window};
pub use executor::{Executor, InFlight, Measured, Model, Pass, Setup, View};
pub use progress::{Hyperparameters, Progress};
pub use source::{Initial, Source};
