//! The libraries that several frameworks are built on.

pub(crate) mod accelerate;
mod deepspeed;
pub(crate) mod engines;
pub(crate) mod processes;
pub(crate) mod savings;
pub(crate) mod servers;
pub(crate) mod sharding;
pub(crate) mod trainer;
pub(crate) mod transformers_keys;
pub(crate) mod verl_worker;
