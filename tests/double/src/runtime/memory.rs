//! Allocations, pinning, copies and fills.

use std::ffi::{c_int, c_uint};

use super::devices::bind;
use super::driver;
use crate::copies::{cuMemcpyAsync, cuMemsetD8Async};
use crate::memory::{
    cuMemAlloc_v2, cuMemFree_v2, cuMemFreeHost, cuMemGetInfo_v2, cuMemHostAlloc,
    cuMemHostRegister_v2, cuMemHostUnregister, cuPointerGetAttribute, is_left_out,
};
use crate::streams::cuStreamSynchronize;
use crate::{Status, put};

const DEFAULT_STREAM: usize = 0;

/// The start of `cudaPointerAttributes`.
#[repr(C)]
#[derive(Default)]
struct PointerAttributes {
    /// Zero for pageable memory, and otherwise as the driver has it.
    memory_type: c_int,
    device: c_int,
    device_pointer: usize,
    host_pointer: usize,
}

/// Addresses are unified, so the direction that the caller names is not needed.
unsafe fn copy(to: usize, from: usize, len: usize, stream: usize) -> Status {
    bind()?;
    if is_left_out(len) { Ok(()) } else { driver(cuMemcpyAsync(to, from, len, stream)) }
}

unsafe fn fill(at: usize, byte: c_int, len: usize, stream: usize) -> Status {
    bind()?;
    if is_left_out(len) { Ok(()) } else { driver(cuMemsetD8Async(at, byte as u8, len, stream)) }
}

runtime_exports! {
    fn cudaMemGetInfo(free: *mut u64, total: *mut u64) {
        bind()?;
        driver(cuMemGetInfo_v2(free, total))
    }

    fn cudaMalloc(out: *mut usize, len: usize) {
        bind()?;
        if len == 0 { put(out, 0) } else { driver(cuMemAlloc_v2(out, len)) }
    }

    fn cudaFree(at: usize) {
        bind()?;
        if at == 0 { Ok(()) } else { driver(cuMemFree_v2(at)) }
    }

    fn cudaHostAlloc(out: *mut usize, len: usize, flags: c_uint) {
        bind()?;
        if len == 0 { put(out, 0) } else { driver(cuMemHostAlloc(out, len, flags)) }
    }

    fn cudaFreeHost(at: usize) {
        bind()?;
        if at == 0 { Ok(()) } else { driver(cuMemFreeHost(at)) }
    }

    fn cudaHostRegister(at: usize, len: usize, flags: c_uint) {
        bind()?;
        driver(cuMemHostRegister_v2(at, len, flags))
    }

    fn cudaHostUnregister(at: usize) {
        bind()?;
        driver(cuMemHostUnregister(at))
    }

    fn cudaPointerGetAttributes(out: *mut PointerAttributes, at: usize) {
        const MEMORY_TYPE: c_uint = 2;
        const DEVICE_ORDINAL: c_uint = 9;
        const HOST: c_int = 1;
        let mut found = PointerAttributes::default();
        // The driver refuses an address that it does not know, which is no error here.
        if cuPointerGetAttribute(&mut found.memory_type, MEMORY_TYPE, at) == 0 {
            driver(cuPointerGetAttribute(&mut found.device, DEVICE_ORDINAL, at))?;
            found.device_pointer = at;
            found.host_pointer = if found.memory_type == HOST { at } else { 0 };
        }
        put(out, found)
    }

    fn cudaMemcpyAsync(to: usize, from: usize, len: usize, _direction: c_int, stream: usize) {
        copy(to, from, len, stream)
    }

    fn cudaMemcpy(to: usize, from: usize, len: usize, _direction: c_int) {
        copy(to, from, len, DEFAULT_STREAM)?;
        driver(cuStreamSynchronize(DEFAULT_STREAM))
    }

    fn cudaMemsetAsync(at: usize, byte: c_int, len: usize, stream: usize) {
        fill(at, byte, len, stream)
    }

    fn cudaMemset(at: usize, byte: c_int, len: usize) {
        fill(at, byte, len, DEFAULT_STREAM)
    }
}
