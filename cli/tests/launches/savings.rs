//! Settings that change what weights, optimizers and passes take.
