//! A no_std state machine that decides whether moving a model is safe.

#![no_std]
#![forbid(unsafe_code)]

mod bytes;
mod sizes;

pub use bytes::Bytes;
pub use sizes::{Cost, Costs, Size, Sizes};
