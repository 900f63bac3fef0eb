//! The driver functions behind PyTorch's `expandable_segments`, for hollow memory.
//!
//! PyTorch reserves more addresses than the GPU has memory, and maps pages into them one by one.
//! The driver's own functions here change the protection of every page. These take their place: a page
//! counts against the GPU from its creation to its release, and mapping it changes nothing.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use crate::cards::{cuDeviceGetAttribute, current};
use crate::memory::{Physical, create_uncounted, cuMemFree_v2, is_hollow};
use crate::{Handles, Status, put};

static PAGES: Handles<Arc<Physical>> = Handles::new();

/// What PyTorch is given when it looks up the driver function `name`, if that is one of these.
pub(super) fn function(name: &str) -> Option<*mut c_void> {
    let function = match name {
        "cuDeviceGetAttribute" => attribute as *mut c_void,
        "cuMemAddressReserve" => reserve as *mut c_void,
        "cuMemAddressFree" => cuMemFree_v2 as *mut c_void,
        "cuMemCreate" => create as *mut c_void,
        "cuMemRelease" => release as *mut c_void,
        "cuMemMap" | "cuMemSetAccess" | "cuMemUnmap" => succeed as *mut c_void,
        _ => return None,
    };
    is_hollow().then_some(function)
}

fn code(body: impl FnOnce() -> Status) -> c_int {
    body().err().unwrap_or(0)
}

/// PyTorch asks whether pages can be shared with a network card, or over a fabric. They cannot.
unsafe extern "C" fn attribute(value: *mut c_int, attribute: c_uint, device: c_int) -> c_int {
    const RDMA_WITH_VIRTUAL_MEMORY: c_uint = 110;
    const FABRIC_HANDLES: c_uint = 128;
    match attribute {
        RDMA_WITH_VIRTUAL_MEMORY | FABRIC_HANDLES => code(|| put(value, 0)),
        _ => cuDeviceGetAttribute(value, attribute, device),
    }
}

unsafe extern "C" fn reserve(at: *mut usize, len: usize) -> c_int {
    code(|| put(at, create_uncounted(current()?, len)?))
}

unsafe extern "C" fn create(page: *mut usize, len: usize) -> c_int {
    code(|| put(page, PAGES.add(Arc::new(Physical::take(current()?, len)?))))
}

extern "C" fn release(page: usize) -> c_int {
    code(|| PAGES.remove(page).map(drop))
}

extern "C" fn succeed() -> c_int {
    0
}
