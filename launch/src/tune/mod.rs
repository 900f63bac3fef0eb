//! Checks a launch under each version that it may be meant for, and searches for settings that fit.

pub(crate) mod assessment;
mod break_even;
mod matrix;
mod open_fact;
mod runs;
mod space;
