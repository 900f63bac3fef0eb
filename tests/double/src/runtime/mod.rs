//! A stand-in for CUDA 13's `libcudart`, with as much as PyTorch needs.
//!
//! Like the real runtime, it is a layer over the driver's exported functions. So PyTorch gets the
//! double's late streams, its clock and its faults, and a test that makes a driver call fail sees
//! the runtime's call fail. The two libraries give the same numbers to the errors that they share.
//!
//! PyTorch's own kernels do nothing. Bytes that are only copied can be checked, and results of
//! arithmetic cannot. `tests/torch-cuda` makes PyTorch load this in place of NVIDIA's libraries.

/// Exports runtime functions. An error is returned, and is also kept for `cudaGetLastError`.
macro_rules! runtime_exports {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            $crate::runtime::errors::report(|| $body)
        }
    )*};
}

mod devices;
mod errors;
mod expandable;
mod kernels;
mod memory;
mod streams;

use std::ffi::c_int;

use crate::{Status, ensure};

/// Turns the return value of a driver function into a `Status`.
fn driver(code: c_int) -> Status {
    ensure(code == 0, code)
}
