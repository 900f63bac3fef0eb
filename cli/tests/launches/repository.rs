//! `check --all`.
