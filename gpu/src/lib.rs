//! Executes checked placement transitions on CUDA or in host memory.
