//! Checks a launch under each version that it may be meant for, and searches for settings that fit.

pub(crate) mod assessment;
mod break_even;
mod candidates;
pub(crate) mod fewest;
mod fix;
mod layout;
mod matrix;
pub(crate) mod open_fact;
pub(crate) mod plan;
pub(crate) mod relief;
pub(crate) mod runs;
mod space;
mod timed;
pub(crate) mod timing;
