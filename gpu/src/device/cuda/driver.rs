//! The CUDA driver, with cudarc's types and a loader of our own.
//!
//! cudarc's loader panics when a library or a symbol is missing, and prefers `libcuda.so`, which may
//! be a toolkit's stub. Its functions return an enum of the codes that its CUDA version knows, so a
//! newer driver's code would be undefined behaviour. Here every call returns a plain integer.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction, CUmemAccessDesc,
    CUmemAllocationGranularity_flags, CUmemAllocationProp, CUmodule, CUstream,
};
use libloading::Library;

use crate::device::error::is_fatal_code;
use crate::device::{DeviceError, Result, lock};

macro_rules! bindings {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case, reason = "the names are CUDA's")]
        pub(super) struct Api {
            $(pub $name: unsafe extern "C" fn($($type),*) -> c_int,)*
            cuGetErrorString: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int,
            /// cudarc has it under one name or another, by its CUDA version.
            pub cuEventElapsedTime: unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> c_int,
            library: Library,
        }

        impl Api {
            /// Fails with the name of a call that the library lacks.
            fn bind(library: Library) -> Result<Self, &'static str> {
                // SAFETY: the types are the header's, and the library is kept beside the pointers.
                unsafe {
                    Ok(Self {
                        $($name: find(&library, stringify!($name))?,)*
                        cuGetErrorString: find(&library, "cuGetErrorString")?,
                        cuEventElapsedTime: find(&library, "cuEventElapsedTime")?,
                        library,
                    })
                }
            }
        }

        // Never run. It has the compiler compare each signature with cudarc's.
        #[allow(dead_code, non_snake_case, clippy::too_many_arguments)]
        const _: () = {$(
            unsafe fn $name($($argument: $type),*) -> sys::CUresult {
                // SAFETY: nothing calls this.
                unsafe { sys::$name($($argument),*) }
            }
        )*};
    };
}

bindings! {
    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    fn cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: CUdevice);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuCtxPushCurrent_v2(context: CUcontext);
    fn cuCtxPopCurrent_v2(context: *mut CUcontext);
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemGetAllocationGranularity(
        granule: *mut usize, of: *const CUmemAllocationProp, which: CUmemAllocationGranularity_flags
    );
    fn cuMemAddressReserve(at: *mut u64, len: usize, alignment: usize, hint: u64, flags: u64);
    fn cuMemAddressFree(at: u64, len: usize);
    fn cuMemCreate(handle: *mut u64, len: usize, of: *const CUmemAllocationProp, flags: u64);
    fn cuMemRelease(handle: u64);
    fn cuMemMap(at: u64, len: usize, offset: usize, handle: u64, flags: u64);
    fn cuMemUnmap(at: u64, len: usize);
    fn cuMemSetAccess(at: u64, len: usize, access: *const CUmemAccessDesc, count: usize);
    fn cuMemHostAlloc(at: *mut *mut c_void, len: usize, flags: c_uint);
    fn cuMemFreeHost(at: *mut c_void);
    fn cuMemcpyAsync(to: u64, from: u64, len: usize, stream: CUstream);
    fn cuMemsetD8Async(at: u64, byte: u8, len: usize, stream: CUstream);
    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventQuery(event: CUevent);
    fn cuEventSynchronize(event: CUevent);
    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    fn cuModuleUnload(module: CUmodule);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuLaunchKernel(
        function: CUfunction, x: c_uint, y: c_uint, z: c_uint,
        threads_x: c_uint, threads_y: c_uint, threads_z: c_uint, shared_bytes: c_uint,
        stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
}

/// # Safety
/// `T` is the type of the symbol `name`.
unsafe fn find<T: Copy>(library: &Library, name: &'static str) -> Result<T, &'static str> {
    // SAFETY: the caller's promise.
    unsafe { library.get::<T>(name) }.map(|symbol| *symbol).map_err(|_| name)
}

/// Calls the driver, and names the call in its error.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::device::cuda::driver::Api::get()
            .and_then(|api| api.check(stringify!($name), (api.$name)($($argument),*)))
    };
}
pub(super) use call;

/// The CUDA version of the committed PTX, as `cuDriverGetVersion` counts.
const VERSION_MIN: c_int = 12_000;

impl Api {
    pub(super) fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(DeviceError::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: this is the driver's name, and loading it is harmless.
        let library = unsafe { Library::new("libcuda.so.1") }
            .map_err(|_| unavailable("no NVIDIA driver (libcuda.so.1) was found"))?;
        Self::bind(library)
            .map_err(|name| unavailable(format!("the NVIDIA driver lacks {name}; update it")))
    }

    pub(super) fn check(&self, call: &'static str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: the driver stores a pointer to a static string, or null for a code that it lacks.
        let mut message = unsafe {
            (self.cuGetErrorString)(code, &mut text);
            static_text(text)
        };
        if is_fatal_code(code) {
            message += "; CUDA cannot recover from this, so restart the process";
        }
        Err(DeviceError::Driver { call, code, message })
    }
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
    #[cfg_attr(not(feature = "diagnostics"), expect(dead_code, reason = "only `doctor` shows it"))]
    pub version: String,
    pub major: c_int,
    pub cards: usize,
    /// What the test double says of itself, if that is what was loaded.
    pub double: Option<String>,
}

impl Driver {
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(DeviceError::clone)
    }

    fn load() -> Result<Self> {
        let library = &Api::get()?.library;
        let mut version = 0;
        let mut cards = 0;
        // SAFETY: the symbols are there, and the pointers are to locals.
        unsafe {
            call!(cuInit(0))
                .and_then(|()| call!(cuDriverGetVersion(&mut version)))
                .and_then(|()| call!(cuDeviceGetCount(&mut cards)))
                .map_err(unavailable)?;
        }
        let is_old = version < VERSION_MIN;
        let major = version / 1000;
        let version = format!("{major}.{}", version % 1000 / 10);
        if is_old {
            return Err(unavailable(format!("the driver supports CUDA {version}; 12.0 is needed")));
        }
        // SAFETY: only our double exports this name, as a function that returns a static string.
        let double = unsafe {
            let marker = library.get::<extern "C" fn() -> *const c_char>("shardlock_double_marker");
            marker.ok().map(|marker| static_text(marker()))
        };
        Ok(Self { version, major, cards: cards as usize, double })
    }
}

/// A GPU's primary context, which PyTorch, candle and NCCL use too.
///
/// It is retained once and for good. Its last release would destroy it, and making it again takes
/// a good part of a second.
#[derive(Clone, Copy, Debug)]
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
        static RETAINED: Mutex<Vec<(usize, Context)>> = Mutex::new(Vec::new());
        if let Some(&(_, context)) = lock(&RETAINED).iter().find(|entry| entry.0 == ordinal) {
            return Ok(context);
        }
        // Threads make their contexts side by side. Two that race only retain the same one twice.
        let mut device = 0;
        let mut handle = ptr::null_mut();
        // SAFETY: the driver is loaded, and the pointers are to locals.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        lock(&RETAINED).push((ordinal, Self { device, handle }));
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

    /// Its place on the PCI bus, as `0000:3B:00.0`.
    pub(super) fn bus_id(&self) -> Result<String> {
        let mut id = [0; 32];
        // SAFETY: as in `name`.
        unsafe {
            call!(cuDeviceGetPCIBusId(id.as_mut_ptr(), 31, self.device))?;
            Ok(static_text(id.as_ptr()))
        }
    }
}
