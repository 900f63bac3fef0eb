//! Tests that span crates.

pub mod double;
