//! TRL's trainers.
