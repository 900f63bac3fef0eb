//! Forks of verl, and the releases that they carry.
