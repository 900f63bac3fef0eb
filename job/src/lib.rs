//! Reads job files, launch scripts and models for shardlock.

pub mod launch;
pub mod source;
