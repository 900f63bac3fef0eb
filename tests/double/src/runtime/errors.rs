//! Each thread's last error, which fails PyTorch's next kernel launch unless somebody reads it.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::ptr;

use crate::cards::cuGetErrorString;
use crate::{NOT_READY, Status};

thread_local! {
    static LAST: Cell<c_int> = const { Cell::new(0) };
}

pub(super) fn report(call: impl FnOnce() -> Status) -> c_int {
    let Err(code) = call() else { return 0 };
    // That is the answer to a query, and no failure.
    if code != NOT_READY {
        LAST.set(code);
    }
    code
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> c_int {
    LAST.take()
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> c_int {
    LAST.get()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaGetErrorString(code: c_int) -> *const c_char {
    let mut text = ptr::null();
    if cuGetErrorString(code, &mut text) == 0 { text } else { c"unrecognized error code".as_ptr() }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaGetErrorName(code: c_int) -> *const c_char {
    cudaGetErrorString(code)
}
