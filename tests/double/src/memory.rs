//! Virtual memory, pinned memory, copies and fills.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use libc::{
    MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE,
};

use crate::cards::{Card, card, current};
use crate::{
    Handles, ILLEGAL_ADDRESS, INVALID_VALUE, OUT_OF_MEMORY, Status, control, ensure, lock, put,
    streams,
};

const GRANULE: usize = 2 << 20;
/// How much of a fresh allocation is garbage. Card memory gets it on first use, and until then
/// costs no RAM.
const GARBAGE_MAX: usize = 64 << 20;

/// `CUmemLocation`, of a device.
#[repr(C)]
struct Location {
    kind: c_uint,
    id: c_int,
}

/// The start of `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: c_uint,
    handle_types: c_uint,
    location: Location,
}

#[repr(C)]
struct Access {
    location: Location,
    flags: c_uint,
}

impl Location {
    fn card(&self) -> Status<&'static Card> {
        ensure(self.kind == 1, INVALID_VALUE).and(card(self.id))
    }
}

impl Properties {
    fn card(&self) -> Status<&'static Card> {
        ensure(self.kind == 1 && self.handle_types == 0, INVALID_VALUE).and(self.location.card())
    }
}

/// Card memory, which counts as used while a handle or a mapping refers to it.
struct Physical {
    card: &'static Card,
    len: usize,
}

impl Physical {
    fn take(card: &'static Card, len: usize) -> Status<Self> {
        let grow = |used: u64| used.checked_add(len as u64).filter(|&used| used <= card.total);
        card.used.fetch_update(SeqCst, SeqCst, grow).map_err(|_| OUT_OF_MEMORY)?;
        control::adjust(&format!("card {}", card.ordinal), len as i64);
        Ok(Self { card, len })
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        self.card.used.fetch_sub(self.len as u64, SeqCst);
        control::adjust(&format!("card {}", self.card.ordinal), -(self.len as i64));
    }
}

enum Region {
    Reserved,
    Mapped { memory: Arc<Physical>, accessible: bool, used: bool },
    Pinned,
    Freed,
}

static REGIONS: Mutex<BTreeMap<usize, (usize, Region)>> = Mutex::new(BTreeMap::new());
static PHYSICAL: Handles<Arc<Physical>> = Handles::new();

/// Checks that `card` can use a range at this moment, and returns whether it is pageable memory.
pub(crate) unsafe fn touch(card: &Card, at: usize, len: usize) -> Status<bool> {
    let mut regions = lock(&REGIONS);
    let found =
        regions.range_mut(..=at).next_back().filter(|(start, (size, _))| at < *start + size);
    let Some((&start, (size, region))) = found else { return Ok(true) };
    ensure(len <= start + *size - at, ILLEGAL_ADDRESS)?;
    match region {
        Region::Mapped { memory, accessible: true, used } if ptr::eq(memory.card, card) => {
            if !std::mem::replace(used, true) {
                (start as *mut u8).write_bytes(0xff, GARBAGE_MAX.min(*size));
            }
            Ok(false)
        }
        Region::Pinned => Ok(false),
        _ => Err(ILLEGAL_ADDRESS),
    }
}

/// The same for a kernel, which cannot reach pageable memory.
pub(crate) unsafe fn reach(card: &Card, at: usize, len: usize) -> Status {
    ensure(!touch(card, at, len)?, ILLEGAL_ADDRESS)
}

/// Makes a region with a gap after it, so that an overrun never lands in a neighbour.
unsafe fn create(len: usize, region: Region) -> Status<usize> {
    let padded = len.checked_add(2 * GRANULE).ok_or(OUT_OF_MEMORY)?;
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    let start = libc::mmap(ptr::null_mut(), padded, PROT_NONE, flags, -1, 0);
    ensure(start != MAP_FAILED, OUT_OF_MEMORY)?;
    #[cfg(target_os = "linux")]
    libc::madvise(start, padded, libc::MADV_HUGEPAGE);
    let start = (start as usize).next_multiple_of(GRANULE);
    lock(&REGIONS).insert(start, (len, region));
    control::adjust("handles", 1);
    Ok(start)
}

unsafe fn open(at: usize, len: usize) -> Status {
    ensure(libc::mprotect(at as *mut c_void, len, PROT_READ | PROT_WRITE) == 0, OUT_OF_MEMORY)
}

unsafe fn close(at: usize, len: usize) {
    libc::madvise(at as *mut c_void, len, libc::MADV_DONTNEED);
    libc::mprotect(at as *mut c_void, len, PROT_NONE);
}

/// Changes the region that is exactly this range, if `change` accepts its state.
fn update(at: usize, len: usize, change: impl FnOnce(&Region) -> Option<Region>) -> Status {
    let mut regions = lock(&REGIONS);
    let (_, region) = regions.get_mut(&at).filter(|(size, _)| *size == len).ok_or(INVALID_VALUE)?;
    *region = change(region).ok_or(INVALID_VALUE)?;
    Ok(())
}

fn whole_granules(len: usize) -> Status {
    ensure(len > 0 && len.is_multiple_of(GRANULE), INVALID_VALUE)
}

exports! {
    fn cuMemGetInfo_v2(free: *mut u64, total: *mut u64) {
        let card = current()?;
        put(free, card.total - card.used.load(SeqCst)).and(put(total, card.total))
    }

    fn cuMemGetAllocationGranularity(granule: *mut usize, of: &Properties, option: c_uint) {
        of.card().and(ensure(option <= 1, INVALID_VALUE)).and_then(|()| put(granule, GRANULE))
    }

    fn cuMemAddressReserve(at: *mut usize, len: usize, alignment: usize, hint: usize, flags: u64) {
        whole_granules(len).and(ensure((alignment, hint, flags) == (0, 0, 0), INVALID_VALUE))?;
        put(at, create(len, Region::Reserved)?)
    }

    fn cuMemAddressFree(at: usize, len: usize) {
        update(at, len, |region| matches!(region, Region::Reserved).then_some(Region::Freed))?;
        control::adjust("handles", -1);
        Ok(())
    }

    fn cuMemCreate(handle: *mut usize, len: usize, properties: &Properties, flags: u64) {
        whole_granules(len).and(ensure(flags == 0, INVALID_VALUE))?;
        put(handle, PHYSICAL.add(Arc::new(Physical::take(properties.card()?, len)?)))
    }

    fn cuMemRelease(handle: usize) {
        PHYSICAL.remove(handle).map(drop)
    }

    fn cuMemMap(at: usize, len: usize, offset: usize, handle: usize, flags: u64) {
        let memory = PHYSICAL.get(handle)?;
        ensure((memory.len, offset, flags) == (len, 0, 0), INVALID_VALUE)?;
        let mapped = Region::Mapped { memory, accessible: false, used: false };
        update(at, len, |region| matches!(region, Region::Reserved).then_some(mapped))
    }

    fn cuMemSetAccess(at: usize, len: usize, access: &Access, count: usize) {
        const READ_WRITE: c_uint = 3;
        let card = access.location.card()?;
        ensure(count == 1 && access.flags == READ_WRITE, INVALID_VALUE)?;
        update(at, len, |region| match region {
            Region::Mapped { memory, used, .. } if ptr::eq(memory.card, card) => {
                Some(Region::Mapped { memory: Arc::clone(memory), accessible: true, used: *used })
            }
            _ => None,
        })?;
        open(at, len)
    }

    fn cuMemUnmap(at: usize, len: usize) {
        update(at, len, |it| matches!(it, Region::Mapped { .. }).then_some(Region::Reserved))?;
        close(at, len);
        Ok(())
    }

    fn cuMemHostAlloc(out: *mut usize, len: usize, flags: c_uint) {
        current().and(ensure(len > 0 && flags < 8, INVALID_VALUE))?;
        let at = create(len, Region::Pinned)?;
        open(at, len)?;
        (at as *mut u8).write_bytes(0xff, GARBAGE_MAX.min(len));
        control::adjust("pinned", len as i64);
        put(out, at)
    }

    fn cuMemFreeHost(at: usize) {
        let len = lock(&REGIONS).get(&at).ok_or(INVALID_VALUE)?.0;
        update(at, len, |region| matches!(region, Region::Pinned).then_some(Region::Freed))?;
        close(at, len);
        control::adjust("pinned", -(len as i64));
        control::adjust("handles", -1);
        Ok(())
    }

    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: usize) {
        let check = move |card| touch(card, from, len).and(touch(card, to, len));
        check(current()?).map_err(|_| INVALID_VALUE)?;
        ensure(to.abs_diff(from) >= len, INVALID_VALUE)?;
        streams::find(stream)?.push(move |card| {
            check(card)?;
            (to as *mut u8).copy_from_nonoverlapping(from as *const u8, len);
            control::adjust("copied", len as i64);
            Ok(true)
        });
        Ok(())
    }

    fn cuMemsetD8Async(at: usize, byte: u8, len: usize, stream: usize) {
        reach(current()?, at, len).map_err(|_| INVALID_VALUE)?;
        streams::find(stream)?.push(move |card| {
            reach(card, at, len)?;
            (at as *mut u8).write_bytes(byte, len);
            Ok(true)
        });
        Ok(())
    }
}
