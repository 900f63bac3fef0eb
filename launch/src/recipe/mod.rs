//! What every recipe is written with: key tables, the job that it builds, and its steps.

pub(crate) mod builder;
pub(crate) mod citation;
pub(crate) mod images;
pub(crate) mod keys;
pub(crate) mod lengths;
pub(crate) mod models;
pub(crate) mod parser;
pub(crate) mod published;
mod segments;
mod slips;
pub(crate) mod steps;
pub(crate) mod table;
pub(crate) mod translation;
pub(crate) mod tunables;
