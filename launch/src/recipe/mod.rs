//! What every recipe is written with: key tables, the job that it builds, and its order of moves.

pub(crate) mod draft;
pub(crate) mod keys;
pub(crate) mod lengths;
pub(crate) mod levers;
pub(crate) mod order;
pub(crate) mod table;
