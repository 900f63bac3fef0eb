//! Memory straight from the kernel, which costs RAM only where it is touched.

use std::num::NonZeroUsize;
use std::sync::OnceLock;
use std::{io, ptr};

use libc::{
    MADV_DONTNEED, MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE,
    c_void,
};
use shardlock_core::Bytes;

use super::threads::spread;
use crate::device::{DeviceError, Result};

/// The same on every machine, so that predictions are too.
pub(super) const GRANULE: u64 = 4096;

pub(super) const HUGE_PAGE: u64 = 2 << 20;
/// Pages change buffers in runs this long. Each run may become a mapping of its own, and Linux
/// allows a process 65,530 of those, which is then a terabyte.
pub(super) const CHUNK: u64 = 16 << 20;

const DISCARD_TASK: u64 = 32 << 20;
const ACCESS: i32 = PROT_READ | PROT_WRITE;
const FLAGS: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

pub(super) fn allocate(len: u64) -> Result<u64> {
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let start = unsafe { libc::mmap(ptr::null_mut(), len as usize, ACCESS, FLAGS, -1, 0) };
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
pub(super) unsafe fn discard(threads: NonZeroUsize, address: u64, len: u64) -> Result<()> {
    if len == 0 {
        return Ok(());
    }
    // Cut at multiples of the task, so that no huge page is split.
    let end = address + len;
    let failure = OnceLock::new();
    let tasks = (address - address % DISCARD_TASK..end).step_by(DISCARD_TASK as usize);
    // Freeing a page takes about a sixteenth as long as copying it.
    spread(threads, len / 16, tasks, |task| {
        let start = task.max(address);
        let end = end.min(task + DISCARD_TASK);
        // SAFETY: the caller gives up the contents.
        if unsafe { libc::madvise(pointer(start), (end - start) as usize, MADV_DONTNEED) } != 0 {
            failure.get_or_init(|| last_error(len));
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Lets a range be read and written, or makes any use of it a fault.
///
/// # Safety
/// The range is whole pages from [`allocate`], and nothing uses them while that is forbidden.
pub(in crate::device) unsafe fn protect(address: u64, len: u64, is_allowed: bool) -> Result<()> {
    let access = if is_allowed { ACCESS } else { libc::PROT_NONE };
    // SAFETY: the caller owns the range.
    let status = unsafe { libc::mprotect(pointer(address), len as usize, access) };
    if status == 0 { Ok(()) } else { Err(last_error(len)) }
}

/// Whether all of the [`CHUNK`] at `address` is in RAM, on a system that can [`transfer`] it.
pub(super) fn is_in_ram(address: u64) -> bool {
    let mut pages = [1_u8; (CHUNK / GRANULE) as usize];
    // SAFETY: the call writes one byte for each page, and no page is smaller than the granule.
    let mut ask =
        || unsafe { libc::mincore(pointer(address), CHUNK as _, pages.as_mut_ptr().cast()) };
    cfg!(target_os = "linux") && ask() == 0 && pages.iter().all(|page| page & 1 == 1)
}

/// Moves the pages of one [`CHUNK`] to another, or else frees them. Both keep their addresses,
/// except that after an error `to` is not ours to touch or to free.
///
/// # Safety
/// Both chunks came from [`allocate`], and nothing is using them.
#[cfg(target_os = "linux")]
pub(super) unsafe fn transfer(from: u64, to: u64) -> Result<()> {
    use libc::{MAP_FIXED_NOREPLACE, MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE};
    let target = pointer(to);
    let len = CHUNK as usize;
    let how = MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP;
    // SAFETY: the caller gives up the contents of both.
    if unsafe { libc::mremap(pointer(from), len, len, how, target) } != MAP_FAILED {
        return Ok(());
    }
    let code = io::Error::last_os_error().raw_os_error();
    let failure = last_error(CHUNK);
    // A kernel before 5.7 or a sandbox refuses at once. Other failures may come after the target
    // was unmapped, and then only mapping it anew proves that no other thread has taken it.
    let is_ours = matches!(code, Some(libc::EINVAL | libc::EPERM | libc::ENOSYS))
        // SAFETY: this flag replaces no mapping.
        || unsafe { libc::mmap(target, len, ACCESS, FLAGS | MAP_FIXED_NOREPLACE, -1, 0) } == target;
    // SAFETY: as for the move. If the pages stay, they only cost RAM.
    let _ = unsafe { discard(NonZeroUsize::MIN, from, CHUNK) };
    if is_ours { Ok(()) } else { Err(failure) }
}

/// # Safety
/// As on Linux.
#[cfg(not(target_os = "linux"))]
pub(super) unsafe fn transfer(from: u64, _to: u64) -> Result<()> {
    // SAFETY: the caller gives up the contents.
    unsafe { discard(NonZeroUsize::MIN, from, CHUNK) }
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_failed_transfer_is_an_error_unless_its_target_is_known_to_be_ours() {
        let target = allocate(CHUNK).unwrap();
        // SAFETY: the target is this test's own, and neither source can be moved or freed.
        let [unaligned, unmapped] = [1, 1 << 62].map(|from| unsafe { transfer(from, target) });
        assert_eq!(unaligned, Ok(()));
        assert!(matches!(unmapped, Err(DeviceError::OutOfHostMemory { .. })), "{unmapped:?}");
    }
}
