//! From a job file's keys to what the machine and the executor are told. Every size comes from
//! `shardlock-model`.

pub(crate) mod cluster;
mod count;
mod declared;
mod engine;
pub(crate) mod library;
pub(crate) mod lists;
mod megatron;
pub(crate) mod model;
pub(crate) mod models;
pub(crate) mod phases;
mod process;
mod savings;
mod sglang;
pub(crate) mod stages;
pub(crate) mod startup;
pub(crate) mod syncs;
mod trainer;
