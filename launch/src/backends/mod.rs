//! The training libraries that several frameworks are built on.

pub(crate) mod accelerate;
pub(crate) mod transformers;
pub(crate) mod transformers_keys;
