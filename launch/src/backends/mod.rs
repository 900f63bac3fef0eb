//! The libraries that several frameworks are built on.

pub(crate) mod accelerate;
mod deepspeed;
pub(crate) mod engines;
#[allow(dead_code, unused_imports)]
pub(crate) mod megatron;
pub(crate) mod processes;
pub(crate) mod savings;
pub(crate) mod servers;
pub(crate) mod sharding;
pub(crate) mod trainer;
pub(crate) mod transformers_keys;
pub(crate) mod verl_worker;
