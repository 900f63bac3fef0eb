//! Checks a launch under each version that it may be meant for, and searches for settings that fit.

pub(crate) mod assessment;
mod break_even;
mod candidates;
mod matrix;
pub(crate) mod open_fact;
pub(crate) mod relief;
mod runs;
mod space;
