//! Executes checked placement transitions on CUDA or in host memory.

pub mod collectives;
pub mod conformance;
pub mod device;
pub mod doctor;
pub mod ranks;
