//! Memory straight from the kernel, which costs RAM only where it is touched.

use std::{io, ptr};

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE, c_void};
use shardlock_core::Bytes;

use crate::device::{DeviceError, Result};

/// The same on every machine, so that predictions are too.
pub(super) const GRANULE: u64 = 4096;

const FLAGS: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

pub(super) fn allocate(len: u64) -> Result<u64> {
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let start =
        unsafe { libc::mmap(ptr::null_mut(), len as usize, PROT_READ | PROT_WRITE, FLAGS, -1, 0) };
    if start == MAP_FAILED {
        return Err(last_error(len));
    }
    // Faulting in 4 KiB pages would take longer than the copy that fills them.
    // SAFETY: the advice changes no contents, and a kernel that refuses it loses only speed.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::madvise(start, len as usize, libc::MADV_HUGEPAGE)
    };
    Ok(start.expose_provenance() as u64)
}

/// Gives the pages back and keeps the addresses.
///
/// # Safety
/// The range came from [`allocate`], and nothing is using it.
pub(super) unsafe fn discard(address: u64, len: u64) -> Result<()> {
    // SAFETY: the caller gives up the contents.
    match unsafe { libc::madvise(pointer(address), len as usize, libc::MADV_DONTNEED) } {
        0 => Ok(()),
        _ => Err(last_error(len)),
    }
}

/// # Safety
/// The range came from [`allocate`], and nothing will use it again.
pub(super) unsafe fn free(address: u64, len: u64) {
    // SAFETY: the caller gives up the mapping.
    unsafe { libc::munmap(pointer(address), len as usize) };
}

fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

fn last_error(len: u64) -> DeviceError {
    let cause = io::Error::last_os_error().to_string();
    DeviceError::OutOfHostMemory { needed: Bytes(len), cause }
}
