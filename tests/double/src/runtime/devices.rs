//! Each thread's current device, and what the runtime says of the devices.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::sync::Mutex;

use super::{driver, expandable};
use crate::cards::{
    cuCtxGetCurrent, cuCtxPopCurrent_v2, cuCtxPushCurrent_v2, cuCtxSetCurrent, cuDeviceGet,
    cuDeviceGetAttribute, cuDeviceGetCount, cuDeviceGetName, cuDeviceGetPCIBusId,
    cuDevicePrimaryCtxRetain, cuInit,
};
use crate::memory::cuMemGetInfo_v2;
use crate::streams::cuCtxSynchronize;
use crate::{INVALID_VALUE, Status, UNKNOWN, ensure, lock, put};

const VERSION: c_int = 13_000;
const NOT_SUPPORTED: c_int = 801;

/// An H100's limits: a `cudaDeviceAttr`, the offset of its `int` in `cudaDeviceProp`, and its value.
const LIMITS: [(c_uint, usize, c_int); 18] = [
    (1, 320, 1024),       // Threads in a block.
    (2, 324, 1024),       // A block's width.
    (3, 328, 1024),       // A block's height.
    (4, 332, 64),         // A block's depth.
    (5, 336, i32::MAX),   // A grid's width.
    (6, 340, 65_535),     // A grid's height.
    (7, 344, 65_535),     // A grid's depth.
    (8, 296, 48 << 10),   // Shared memory of a block.
    (10, 308, 32),        // Threads in a warp.
    (12, 304, 65_536),    // Registers of a block.
    (16, 384, 132),       // Multiprocessors.
    (39, 604, 2048),      // Threads on a multiprocessor.
    (75, 360, 9),         // Major compute capability.
    (76, 364, 0),         // Minor compute capability.
    (81, 624, 228 << 10), // Shared memory of a multiprocessor.
    (82, 632, 65_536),    // Registers of a multiprocessor.
    (97, 672, 227 << 10), // Shared memory that a block may ask for.
    (106, 688, 32),       // Blocks on a multiprocessor.
];

/// The size of `cudaDeviceProp`, and the offsets of its other fields that we fill.
mod properties {
    pub(super) const BYTES: usize = 1008;
    pub(super) const NAME_BYTES: i32 = 256;
    pub(super) const TOTAL_MEMORY: usize = 288;
    pub(super) const PCI_DOMAIN_BUS_DEVICE: [usize; 3] = [576, 568, 572];
}

/// The primary context of each device that has been used. The runtime never releases one.
static CONTEXTS: Mutex<BTreeMap<c_int, usize>> = Mutex::new(BTreeMap::new());

thread_local! {
    static DEVICE: Cell<c_int> = const { Cell::new(0) };
}

unsafe fn primary_context(device: c_int) -> Status<usize> {
    match lock(&CONTEXTS).entry(device) {
        Entry::Occupied(known) => Ok(*known.get()),
        Entry::Vacant(unknown) => {
            let mut context = 0;
            driver(cuInit(0))?;
            driver(cuDevicePrimaryCtxRetain(&mut context, device))?;
            Ok(*unknown.insert(context))
        }
    }
}

/// Gives this thread its device's primary context, if it has no context yet.
pub(super) unsafe fn bind() -> Status {
    let mut context = 0;
    driver(cuCtxGetCurrent(&mut context))?;
    if context != 0 { Ok(()) } else { driver(cuCtxSetCurrent(primary_context(DEVICE.get())?)) }
}

unsafe fn check_device(device: c_int) -> Status {
    driver(cuInit(0))?;
    driver(cuDeviceGet(&mut 0, device))
}

unsafe fn total_memory(device: c_int) -> Status<u64> {
    let mut total = 0;
    driver(cuCtxPushCurrent_v2(primary_context(device)?))?;
    let outcome = driver(cuMemGetInfo_v2(&mut 0, &mut total));
    driver(cuCtxPopCurrent_v2(&mut 0))?;
    outcome.map(|()| total)
}

/// The domain, the bus and the device.
unsafe fn pci_address(device: c_int) -> Status<Vec<c_int>> {
    let mut id = [0; 16];
    driver(cuDeviceGetPCIBusId(id.as_mut_ptr(), id.len() as c_int, device))?;
    let id = CStr::from_ptr(id.as_ptr()).to_string_lossy();
    let fields = id.split([':', '.']).take(3);
    fields.map(|field| c_int::from_str_radix(field, 16).map_err(|_| UNKNOWN)).collect()
}

/// The newest version of a driver function.
unsafe fn driver_function(name: &str) -> Option<*mut c_void> {
    let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
    let symbols = [format!("{name}_v2"), name.to_owned()].map(CString::new);
    let found = symbols.iter().flatten().map(|symbol| libc::dlsym(library, symbol.as_ptr()));
    found.into_iter().find(|function| !function.is_null())
}

/// PyTorch looks up many driver functions at once, and insists on some that it seldom calls.
extern "C" fn unsupported() -> c_int {
    NOT_SUPPORTED
}

runtime_exports! {
    fn cudaDriverGetVersion(version: *mut c_int) {
        put(version, VERSION)
    }

    fn cudaRuntimeGetVersion(version: *mut c_int) {
        put(version, VERSION)
    }

    fn cudaGetDriverEntryPointByVersion(
        name: *const c_char,
        function: *mut *mut c_void,
        _version: c_uint,
        _flags: u64,
        outcome: *mut c_int,
    ) {
        let name = CStr::from_ptr(name).to_string_lossy();
        let found = expandable::function(&name).or_else(|| driver_function(&name));
        put(function, found.unwrap_or(unsupported as *mut c_void))?;
        if outcome.is_null() { Ok(()) } else { put(outcome, 0) }
    }

    fn cudaGetDeviceCount(count: *mut c_int) {
        put(count, 0)?;
        driver(cuInit(0))?;
        driver(cuDeviceGetCount(count))
    }

    fn cudaGetDevice(device: *mut c_int) {
        driver(cuInit(0))?;
        put(device, DEVICE.get())
    }

    fn cudaSetDevice(device: c_int) {
        driver(cuCtxSetCurrent(primary_context(device)?))?;
        DEVICE.set(device);
        Ok(())
    }

    fn cudaDeviceSynchronize() {
        bind()?;
        driver(cuCtxSynchronize())
    }

    fn cudaDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int) {
        check_device(device)?;
        check_device(peer)?;
        put(can, 0)
    }

    fn cudaDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: c_int) {
        check_device(device)?;
        driver(cuDeviceGetPCIBusId(id, len, device))
    }

    // The runtime and the driver number their attributes alike.
    fn cudaDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int) {
        check_device(device)?;
        match LIMITS.iter().find(|(known, ..)| *known == attribute) {
            Some(&(.., limit)) => put(value, limit),
            None => driver(cuDeviceGetAttribute(value, attribute, device)),
        }
    }

    fn cudaGetDeviceProperties(out: *mut u8, device: c_int) {
        ensure(!out.is_null(), INVALID_VALUE)?;
        check_device(device)?;
        out.write_bytes(0, properties::BYTES);
        driver(cuDeviceGetName(out.cast(), properties::NAME_BYTES, device))?;
        for (_, offset, limit) in LIMITS {
            put(out.add(offset).cast(), limit)?;
        }
        for (offset, field) in properties::PCI_DOMAIN_BUS_DEVICE.iter().zip(pci_address(device)?) {
            put(out.add(*offset).cast(), field)?;
        }
        put(out.add(properties::TOTAL_MEMORY).cast(), total_memory(device)?)
    }
}
