//! What every recipe is written with: key tables, the job that it builds, and its order of moves.

pub(crate) mod builder;
pub(crate) mod keys;
pub(crate) mod lengths;
pub(crate) mod steps;
pub(crate) mod table;
pub(crate) mod tunables;
