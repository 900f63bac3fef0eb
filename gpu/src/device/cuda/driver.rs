//! The CUDA driver through cudarc's raw bindings, made unable to panic.
//!
//! cudarc panics when it finds no library, or misses a symbol on first use. So the library is
//! opened here first and every symbol looked up, and [`call`] can name no others.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute, CUresult};
use libloading::Library;

use crate::device::{DeviceError, Result};

macro_rules! symbols {
    ($($name:ident)*) => {
        pub(super) mod api {
            pub(crate) use cudarc::driver::sys::{$($name),*};
        }
        const SYMBOLS: &[&str] = &[$(stringify!($name)),*];
    };
}

symbols! {
    cuInit cuDriverGetVersion cuGetErrorString
    cuDeviceGet cuDeviceGetCount cuDeviceGetName cuDeviceGetAttribute
    cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxPushCurrent_v2 cuCtxPopCurrent_v2
    cuMemGetInfo_v2 cuMemGetAllocationGranularity cuMemAddressReserve cuMemAddressFree
    cuMemCreate cuMemRelease cuMemMap cuMemUnmap cuMemSetAccess cuMemHostAlloc cuMemFreeHost
    cuMemcpyAsync cuMemsetD8Async
    cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery cuEventSynchronize
    cuModuleLoadData cuModuleUnload cuModuleGetFunction cuLaunchKernel
}

/// Calls the driver, which must have been loaded, and names the call in its error.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        use $crate::device::cuda::driver::{api, check};
        check(stringify!($name), api::$name($($argument),*))
    }};
}
pub(super) use call;

/// The CUDA version of the committed PTX, as `cuDriverGetVersion` counts.
const VERSION_MIN: c_int = 12_000;

pub(super) fn check(call: &'static str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver stores a pointer to a static string, or null for a code that it lacks.
    let message = unsafe {
        api::cuGetErrorString(result, &mut text);
        static_text(text)
    };
    Err(DeviceError::Driver { call, code: result as i32, message })
}

/// # Safety
/// `text` is null or a C string.
pub(crate) unsafe fn static_text(text: *const c_char) -> String {
    if text.is_null() {
        return "no description".to_owned();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

pub(super) fn unavailable(reason: impl ToString) -> DeviceError {
    DeviceError::Unavailable { library: "CUDA", reason: reason.to_string() }
}

/// The driver, loaded and initialised.
pub(crate) struct Driver {
    /// The newest CUDA that it supports, as `12.4`.
    pub version: String,
    pub cards: usize,
    /// What the test double says of itself, if that is what was loaded.
    pub double: Option<String>,
    _library: Library,
}

impl Driver {
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(DeviceError::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: these are the driver's names, in cudarc's order, and loading it is harmless.
        let library =
            unsafe { Library::new("libcuda.so").or_else(|_| Library::new("libcuda.so.1")) }
                .map_err(|_| unavailable("no NVIDIA driver (libcuda.so.1) was found"))?;
        // SAFETY: nothing is done with the symbol.
        let is_missing = |name: &&&str| unsafe { library.get::<*const ()>(**name) }.is_err();
        if let Some(name) = SYMBOLS.iter().find(is_missing) {
            return Err(unavailable(format!("the NVIDIA driver lacks {name}; update it")));
        }
        let (mut version, mut cards) = (0, 0);
        // SAFETY: the symbols are there, and the pointers are to locals.
        unsafe {
            call!(cuInit(0))
                .and_then(|()| call!(cuDriverGetVersion(&mut version)))
                .and_then(|()| call!(cuDeviceGetCount(&mut cards)))
                .map_err(unavailable)?;
        }
        let is_old = version < VERSION_MIN;
        let version = format!("{}.{}", version / 1000, version % 1000 / 10);
        if is_old {
            return Err(unavailable(format!("the driver supports CUDA {version}; 12.0 is needed")));
        }
        // SAFETY: only our double exports this name, as a function that returns a static string.
        let double = unsafe {
            let marker = library.get::<extern "C" fn() -> *const c_char>("shardlock_double_marker");
            marker.ok().map(|marker| static_text(marker()))
        };
        Ok(Self { version, cards: cards as usize, double, _library: library })
    }
}

/// A card's primary context, which PyTorch, candle and NCCL use too.
#[derive(Debug)]
pub(crate) struct Context {
    pub(super) device: CUdevice,
    handle: CUcontext,
}

// SAFETY: the driver lets any thread use a context, at any time.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn retain(ordinal: usize) -> Result<Self> {
        let cards = Driver::get()?.cards;
        if ordinal >= cards {
            return Err(unavailable(format!("GPU {ordinal} is needed, but {cards} are visible")));
        }
        let (mut device, mut handle) = (0, ptr::null_mut());
        // SAFETY: the driver is loaded, and the pointers are to locals.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        Ok(Self { device, handle })
    }

    /// Runs `body` in this context, and leaves the thread in whichever it was in before.
    pub(crate) fn within<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxPushCurrent_v2(self.handle)) }?;
        let result = body();
        // SAFETY: this undoes the push, so it cannot fail in a way that matters to `result`.
        let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
        result
    }

    pub(super) fn attribute(&self, attribute: CUdevice_attribute) -> Result<c_int> {
        let mut value = 0;
        // SAFETY: the device is valid, and the pointer is to a local.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.device)) }?;
        Ok(value)
    }

    pub(super) fn name(&self) -> Result<String> {
        let mut name = [0; 256];
        // SAFETY: the driver is given all but the last byte, so the string stays terminated.
        unsafe {
            call!(cuDeviceGetName(name.as_mut_ptr(), 255, self.device))?;
            Ok(static_text(name.as_ptr()))
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes the one retain.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}
