//! What `plan` picks.
