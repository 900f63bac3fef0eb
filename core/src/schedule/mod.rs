//! What can happen to a job, and in which order: transitions, their text, blocks and the scheduler.

pub(crate) mod blocks;
pub(crate) mod scheduler;
pub(crate) mod text;
pub(crate) mod transition;
