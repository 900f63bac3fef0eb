//! PPO and GRPO on candle, with all placement left to shardlock's scheduler and executor.
//!
//! A [`Trainer`] is a whole run, and is what `shardlock-train` starts:
//!
//! ```no_run
//! use std::sync::atomic::AtomicBool;
//!
//! use shardlock_worker::{Config, Start, Trainer};
//!
//! let config = Config::read("sums.toml".as_ref(), &[])?;
//! let trainer = Trainer::with_reward(&config, |response| -(response.tokens.len() as f32))?;
//! trainer.run(Start::Resume, &AtomicBool::new(false), |report| println!("{report:?}"))?;
//! # Ok::<(), shardlock_worker::Error>(())
//! ```
//!
//! For a loop of your own, make a [`Plan`] for some roles and call each rank's [`Worker`].

mod adapter;
mod batch;
mod compute;
pub mod config;
#[cfg(feature = "cuda")]
mod cuda;
mod error;
mod files;
mod network;
pub mod objective;
mod plan;
mod spans;
mod team;
mod trainer;
mod worker;

pub use batch::{Batch, PerToken, Sequence};
pub use config::Config;
pub use error::{Error, Result};
pub use plan::Plan;
pub use shardlock_core::Role;
pub use trainer::{Report, Response, Start, Trainer};
pub use worker::{LogProbs, Metrics, Sampling, Usage, Worker};
