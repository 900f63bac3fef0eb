//! ms-swift's trainers.
