//! Virtual memory, plain allocations and pinned memory.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, Mutex};

use libc::{
    MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE,
};

use crate::cards::{Card, card, current, setting};
use crate::clock::{self, Nanoseconds, rate};
use crate::{
    ALREADY_REGISTERED, Handles, ILLEGAL_ADDRESS, INVALID_VALUE, NOT_REGISTERED, OUT_OF_MEMORY,
    Status, control, ensure, lock, put, races, streams,
};

const GRANULE: usize = 2 << 20;
/// How much of a fresh allocation is garbage. Card memory gets it on first use, and until then
/// costs no RAM.
const GARBAGE_MAX: usize = 64 << 20;
/// What a change to the page tables costs, however small.
const MAPPING: Nanoseconds = 20_000;

/// `CUmemLocation`, of a device.
#[repr(C)]
pub(crate) struct Location {
    kind: c_uint,
    id: c_int,
}

/// The start of `CUmemAllocationProp`.
#[repr(C)]
pub(crate) struct Properties {
    kind: c_uint,
    handle_types: c_uint,
    location: Location,
}

#[repr(C)]
pub(crate) struct Access {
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
pub(crate) struct Physical {
    card: &'static Card,
    len: usize,
}

impl Physical {
    pub(crate) fn take(card: &'static Card, len: usize) -> Status<Self> {
        let grow = |used: u64| used.checked_add(len as u64).filter(|&used| used <= card.total);
        card.used.fetch_update(SeqCst, SeqCst, grow).map_err(|_| OUT_OF_MEMORY)?;
        control::adjust(&format!("GPU {}", card.ordinal), len as i64);
        Ok(Self { card, len })
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        self.card.used.fetch_sub(self.len as u64, SeqCst);
        control::adjust(&format!("GPU {}", self.card.ordinal), -(self.len as i64));
    }
}

enum Region {
    Reserved,
    Mapped {
        memory: Arc<Physical>,
        accessible: bool,
        used: bool,
    },
    Pinned,
    /// The caller's own memory, which it has pinned.
    Registered,
    Freed,
}

/// What an address points into.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    Gpu,
    Pinned,
    Pageable,
}

static REGIONS: Mutex<BTreeMap<usize, (usize, Region)>> = Mutex::new(BTreeMap::new());
static PHYSICAL: Handles<Arc<Physical>> = Handles::new();

/// Whether memory is only counted, so that a job of any size fits in RAM. Fresh memory is then no
/// garbage, and large copies and fills are left out.
pub(crate) fn is_hollow() -> bool {
    static HOLLOW: LazyLock<bool> = LazyLock::new(|| setting("SHARDLOCK_DOUBLE_HOLLOW", 0) != 0);
    *HOLLOW
}

/// Whether a copy or a fill of `len` bytes writes nothing. Hollow memory takes enough for token ids,
/// and too little for weights.
pub(crate) fn is_left_out(len: usize) -> bool {
    len == 0 || (is_hollow() && len > 512 << 10)
}

/// A range that `card` can use all of, and that counts nothing against its memory.
pub(crate) unsafe fn create_uncounted(card: &'static Card, len: usize) -> Status<usize> {
    let memory = Arc::new(Physical::take(card, 0)?);
    let at = create(len, Region::Mapped { memory, accessible: true, used: true })?;
    open(at, len).map(|()| at)
}

/// The region that holds `at`, after its start and its length.
fn containing(
    regions: &mut BTreeMap<usize, (usize, Region)>,
    at: usize,
) -> Option<(usize, usize, &mut Region)> {
    let (&start, (size, region)) = regions.range_mut(..=at).next_back()?;
    (at < start + *size).then_some((start, *size, region))
}

pub(crate) fn place(at: usize) -> Place {
    match containing(&mut lock(&REGIONS), at) {
        None => Place::Pageable,
        Some((.., Region::Pinned | Region::Registered)) => Place::Pinned,
        Some(_) => Place::Gpu,
    }
}

/// Checks that `card` can use a range at this moment.
pub(crate) unsafe fn touch(card: &Card, at: usize, len: usize) -> Status<Place> {
    let mut regions = lock(&REGIONS);
    match containing(&mut regions, at) {
        None => return Ok(Place::Pageable),
        Some((start, size, Region::Pinned | Region::Registered)) => {
            return ensure(len <= start + size - at, ILLEGAL_ADDRESS).map(|()| Place::Pinned);
        }
        Some(_) => {}
    }
    // A range may run from one mapping of a reservation into the next.
    let mut next = at;
    loop {
        let Some((start, size, Region::Mapped { memory, accessible: true, used })) =
            containing(&mut regions, next)
        else {
            return Err(ILLEGAL_ADDRESS);
        };
        ensure(ptr::eq(memory.card, card), ILLEGAL_ADDRESS)?;
        if !std::mem::replace(used, true) && !is_hollow() {
            (start as *mut u8).write_bytes(0xff, GARBAGE_MAX.min(size));
        }
        next = start + size;
        if next - at >= len {
            return Ok(Place::Gpu);
        }
    }
}

/// The same for a kernel, which cannot reach pageable memory.
pub(crate) unsafe fn reach(card: &Card, at: usize, len: usize) -> Status {
    ensure(touch(card, at, len)? != Place::Pageable, ILLEGAL_ADDRESS)
}

/// Makes a region with a gap after it, so that an overrun never lands in a neighbour.
unsafe fn create(len: usize, region: Region) -> Status<usize> {
    let padded = len.checked_add(2 * GRANULE).ok_or(OUT_OF_MEMORY)?;
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    let start = libc::mmap(ptr::null_mut(), padded, PROT_NONE, flags, -1, 0);
    ensure(start != MAP_FAILED, OUT_OF_MEMORY)?;
    #[cfg(target_os = "linux")]
    if !is_hollow() {
        libc::madvise(start, padded, libc::MADV_HUGEPAGE);
    }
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

/// Makes a region of its own of a piece of what is reserved.
fn carve(at: usize, len: usize, piece: Region) -> Status {
    let mut regions = lock(&REGIONS);
    let Some((start, size, Region::Reserved)) = containing(&mut regions, at) else {
        return Err(INVALID_VALUE);
    };
    let after = (start + size - at).checked_sub(len).ok_or(INVALID_VALUE)?;
    ensure(at.is_multiple_of(GRANULE), INVALID_VALUE)?;
    let rests = [(start, at - start), (at + len, after)].into_iter().filter(|&(_, len)| len > 0);
    regions.extend(rests.map(|(at, len)| (at, (len, Region::Reserved))));
    regions.insert(at, (len, piece));
    Ok(())
}

/// Joins the reserved regions that meet at `seam`. Only pieces of one reservation ever touch.
fn join(seam: usize) {
    let mut regions = lock(&REGIONS);
    if let Some(&(later, Region::Reserved)) = regions.get(&seam)
        && let Some((start, earlier, Region::Reserved)) = containing(&mut regions, seam - 1)
    {
        regions.remove(&seam);
        regions.insert(start, (earlier + later, Region::Reserved));
    }
}

fn whole_granules(len: usize) -> Status {
    ensure(len > 0 && len.is_multiple_of(GRANULE), INVALID_VALUE)
}

/// The time that mapping or unmapping takes. NVIDIA allows it to wait for running work and does not
/// promise that it will, so tests choose.
fn remap(len: usize) -> Status {
    if setting("SHARDLOCK_DOUBLE_MAPPING_WAITS", 0) != 0 {
        streams::drain(current()?)?;
    }
    let duration = MAPPING + len as u64 / rate::MAPPING;
    control::adjust("busy with mapping", duration as i64);
    clock::spend(duration);
    Ok(())
}

/// Pinning is slow, and waits for all the work of the GPU.
fn pin(len: usize) -> Status {
    streams::drain(current()?)?;
    clock::spend(len as u64 / rate::PINNING);
    Ok(())
}

/// Waits for all the work of the GPU as `cuMemFree` and its like do, and finds the length of the
/// region that starts at `at`.
fn before_freeing(at: usize) -> Option<usize> {
    // Memory is still freed after a fault, and by a thread that has no context.
    let _ = current().and_then(streams::drain);
    lock(&REGIONS).get(&at).map(|(len, _)| *len)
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
        let is_whole = [at.wrapping_sub(1), at.wrapping_add(len)].map(place) == [Place::Pageable; 2];
        ensure(is_whole, INVALID_VALUE)?;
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
        carve(at, len, Region::Mapped { memory, accessible: false, used: false })
    }

    fn cuMemSetAccess(at: usize, len: usize, access: &Access, count: usize) {
        const READ_WRITE: c_uint = 3;
        let card = access.location.card()?;
        ensure(count == 1 && access.flags == READ_WRITE, INVALID_VALUE)?;
        remap(len)?;
        update(at, len, |region| match region {
            Region::Mapped { memory, used, .. } if ptr::eq(memory.card, card) => {
                Some(Region::Mapped { memory: Arc::clone(memory), accessible: true, used: *used })
            }
            _ => None,
        })?;
        open(at, len)
    }

    fn cuMemUnmap(at: usize, len: usize) {
        remap(len)?;
        races::check(&races::Past::new(), &[races::Access::new(at, len, true)]);
        update(at, len, |it| matches!(it, Region::Mapped { .. }).then_some(Region::Reserved))?;
        close(at, len);
        join(at + len);
        join(at);
        Ok(())
    }

    fn cuMemAlloc_v2(out: *mut usize, len: usize) {
        ensure(len > 0, INVALID_VALUE)?;
        let footprint = len.checked_next_multiple_of(GRANULE).ok_or(OUT_OF_MEMORY)?;
        let memory = Arc::new(Physical::take(current()?, footprint)?);
        let at = create(len, Region::Mapped { memory, accessible: true, used: false })?;
        clock::spend(MAPPING + len as u64 / rate::MAPPING);
        open(at, len).and_then(|()| put(out, at))
    }

    fn cuMemFree_v2(at: usize) {
        let len = before_freeing(at).ok_or(INVALID_VALUE)?;
        update(at, len, |it| matches!(it, Region::Mapped { .. }).then_some(Region::Freed))?;
        close(at, len);
        control::adjust("handles", -1);
        Ok(())
    }

    fn cuMemHostAlloc(out: *mut usize, len: usize, flags: c_uint) {
        ensure(len > 0 && flags < 8, INVALID_VALUE)?;
        pin(len)?;
        let at = create(len, Region::Pinned)?;
        open(at, len)?;
        if !is_hollow() {
            (at as *mut u8).write_bytes(0xff, GARBAGE_MAX.min(len));
        }
        control::adjust("pinned", len as i64);
        put(out, at)
    }

    fn cuMemFreeHost(at: usize) {
        let len = before_freeing(at).ok_or(INVALID_VALUE)?;
        update(at, len, |region| matches!(region, Region::Pinned).then_some(Region::Freed))?;
        close(at, len);
        control::adjust("pinned", -(len as i64));
        control::adjust("handles", -1);
        Ok(())
    }

    fn cuMemHostRegister_v2(at: usize, len: usize, flags: c_uint) {
        let end = at.checked_add(len).filter(|_| at != 0 && len > 0 && flags < 16);
        let end = end.ok_or(INVALID_VALUE)?;
        pin(len)?;
        let mut regions = lock(&REGIONS);
        let last = regions.range(..end).next_back();
        ensure(last.is_none_or(|(start, (size, _))| start + size <= at), ALREADY_REGISTERED)?;
        regions.insert(at, (len, Region::Registered));
        control::adjust("pinned", len as i64);
        Ok(())
    }

    fn cuMemHostUnregister(at: usize) {
        let len = before_freeing(at).ok_or(NOT_REGISTERED)?;
        let mut regions = lock(&REGIONS);
        ensure(matches!(regions.get(&at), Some((_, Region::Registered))), NOT_REGISTERED)?;
        regions.remove(&at);
        control::adjust("pinned", -(len as i64));
        Ok(())
    }

    fn cuPointerGetAttribute(value: *mut c_int, attribute: c_uint, at: usize) {
        const MEMORY_TYPE: c_uint = 2;
        const DEVICE_ORDINAL: c_uint = 9;
        let (memory_type, ordinal) = match containing(&mut lock(&REGIONS), at) {
            Some((.., Region::Pinned | Region::Registered)) => (1, 0),
            Some((.., Region::Mapped { memory, .. })) => (2, memory.card.ordinal as c_int),
            _ => return Err(INVALID_VALUE),
        };
        match attribute {
            MEMORY_TYPE => put(value, memory_type),
            DEVICE_ORDINAL => put(value, ordinal),
            _ => Err(INVALID_VALUE),
        }
    }
}
