//! Python scripts and notebooks.
