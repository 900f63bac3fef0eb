//! Checks a launch under each version that it may be meant for, and searches for settings that fit.

pub(crate) mod assessment;
pub(crate) mod matrix;
pub(crate) mod search;
