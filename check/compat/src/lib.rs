//! `shardlock-check` and `shardlock-simulator` under one name, for programs that were written
//! against it. New programs can depend on whichever of the two they need.

pub use shardlock_check::*;
pub use shardlock_simulator as simulator;
