//! What a model is made of, and how many bytes each use of it takes.
