//! Checks and plans whole RL jobs without moving a byte.
