//! A stand-in for `libcuda` and `libnccl`, for tests on machines with no GPU.
//!
//! It is as late and as strict as the real libraries are allowed to be. Work runs only when
//! something waits for it, so a missing wait gives wrong data every time. Fresh memory is garbage,
//! freed addresses are never reused, and a stray access poisons the GPU. Kernels are the product's
//! own source, compiled for the CPU. A virtual [`clock`] shows what would overlap on a GPU, and
//! [`races`] are counted. It proves our logic, and nothing about real hardware.
//!
//! `shardlock_tests::double` starts processes over it and reads its counters.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn, reason = "the contracts are NVIDIA's")]
#![allow(non_snake_case, reason = "so are the names")]

/// Exports C functions that are counted, can be made to fail, and return a status.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            $crate::control::enter(stringify!($name), || $body)
        }
    )*};
}

mod cards;
mod clock;
mod control;
mod copies;
mod kernels;
mod memory;
mod nccl;
mod races;
mod runtime;
mod streams;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Fails with one of the library's codes.
type Status<T = ()> = Result<T, c_int>;

const INVALID_VALUE: c_int = 1;
const OUT_OF_MEMORY: c_int = 2;
const NOT_INITIALIZED: c_int = 3;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;
const INVALID_CONTEXT: c_int = 201;
const INVALID_HANDLE: c_int = 400;
const NOT_FOUND: c_int = 500;
const NOT_READY: c_int = 600;
const ILLEGAL_ADDRESS: c_int = 700;
const CONTEXT_IS_DESTROYED: c_int = 709;
const ALREADY_REGISTERED: c_int = 712;
const NOT_REGISTERED: c_int = 713;
const UNKNOWN: c_int = 999;

fn ensure(holds: bool, code: c_int) -> Status {
    if holds { Ok(()) } else { Err(code) }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe fn put<T>(out: *mut T, value: T) -> Status {
    ensure(!out.is_null(), INVALID_VALUE).map(|()| out.write(value))
}

/// Objects behind handles that are never reused, so that a stale one is always caught.
struct Handles<T>(Mutex<BTreeMap<usize, T>>);

impl<T: Clone> Handles<T> {
    const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    fn add(&self, object: T) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(1, Ordering::Relaxed);
        lock(&self.0).insert(handle, object);
        control::adjust("handles", 1);
        handle
    }

    fn get(&self, handle: usize) -> Status<T> {
        lock(&self.0).get(&handle).cloned().ok_or(INVALID_HANDLE)
    }

    fn all(&self) -> Vec<T> {
        lock(&self.0).values().cloned().collect()
    }

    fn remove(&self, handle: usize) -> Status<T> {
        let object = lock(&self.0).remove(&handle).ok_or(INVALID_HANDLE)?;
        control::adjust("handles", -1);
        Ok(object)
    }
}
