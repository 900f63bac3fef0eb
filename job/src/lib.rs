//! Reads job files, launch scripts and models for shardlock.

pub mod source;
