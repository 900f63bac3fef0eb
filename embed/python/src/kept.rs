//! [`KeptMemory`] for Python, and the two C functions through which PyTorch allocates in it.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use shardlock_core::Bytes;
use shardlock_gpu::device::{Card, CudaDevice, DeviceError, KeptMemory};

type Shared = Arc<Mutex<KeptMemory>>;

/// Where PyTorch's next segments go. Its allocator's calls carry no tag that could say so.
static FILLING: Mutex<Option<Shared>> = Mutex::new(None);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn failure(error: DeviceError) -> PyErr {
    match error {
        DeviceError::OutOfMemory { .. } => PyMemoryError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

/// A CUDA device by its index, or with none the host's memory.
#[pyclass(module = "shardlock._native", frozen)]
pub(crate) struct Gpu(Card);

#[pymethods]
impl Gpu {
    #[new]
    fn new(index: Option<usize>) -> PyResult<Self> {
        let device = index.map(CudaDevice::open).transpose().map_err(failure)?;
        Ok(Self(device.map_or_else(|| Card::host(Bytes::MAX), |it| Card::new(it, Bytes::MAX))))
    }

    fn granule(&self) -> u64 {
        self.0.granule().0
    }
}

#[pyclass(module = "shardlock._native", frozen)]
pub(crate) struct Memory(Shared);

impl Memory {
    /// Runs `call` while other Python threads go on.
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut KeptMemory) -> Result<T, DeviceError> + Send,
    ) -> PyResult<T> {
        py.detach(|| call(&mut lock(&self.0))).map_err(failure)
    }
}

#[pymethods]
impl Memory {
    #[new]
    fn new(gpu: &Gpu, most: u64, chunk: u64) -> PyResult<Self> {
        let memory = KeptMemory::new(&gpu.0, Bytes(most), Bytes(chunk)).map_err(failure)?;
        Ok(Self(Arc::new(Mutex::new(memory))))
    }

    /// Whether PyTorch's pluggable allocator takes its segments from this memory.
    fn set_filling(&self, is_filling: bool) {
        *lock(&FILLING) = is_filling.then(|| Arc::clone(&self.0));
    }

    fn allocate(&self, py: Python<'_>, size: u64) -> PyResult<u64> {
        self.run(py, |memory| memory.allocate(Bytes(size)))
    }

    fn has(&self, address: u64) -> bool {
        lock(&self.0).addresses().contains(&address)
    }

    fn chunks(&self) -> (usize, usize) {
        lock(&self.0).chunks()
    }

    fn host_bytes(&self) -> u64 {
        lock(&self.0).host_bytes().0
    }

    fn reserve_host(&self, py: Python<'_>) -> PyResult<()> {
        self.run(py, KeptMemory::reserve_host)
    }

    fn forget_copies(&self) {
        lock(&self.0).forget_copies();
    }

    fn release_host(&self) {
        lock(&self.0).release_host();
    }

    fn begin_offload(&self, py: Python<'_>, staying: usize) -> PyResult<u64> {
        self.run(py, |memory| memory.begin_offload(staying)).map(|bytes| bytes.0)
    }

    fn begin_onload(&self, py: Python<'_>) -> PyResult<u64> {
        self.run(py, KeptMemory::begin_onload).map(|bytes| bytes.0)
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.run(py, KeptMemory::finish)
    }

    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        self.run(py, KeptMemory::abandon)
    }
}

/// A segment for PyTorch, or null, which it reports as out of memory. It takes no GIL.
#[allow(unsafe_code, reason = "PyTorch finds it by its name")]
#[unsafe(no_mangle)]
extern "C" fn shardlock_allocate(size: usize, _gpu: c_int, _stream: *mut c_void) -> *mut c_void {
    let filling = lock(&FILLING).clone();
    let address = filling.and_then(|memory| lock(&memory).allocate(Bytes(size as u64)).ok());
    ptr::with_exposed_provenance_mut(address.unwrap_or(0) as usize)
}

/// A segment goes only with all of its [`Memory`], once no tensor is left in that.
#[allow(unsafe_code, reason = "PyTorch finds it by its name")]
#[unsafe(no_mangle)]
extern "C" fn shardlock_free(_at: *mut c_void, _size: usize, _gpu: c_int, _stream: *mut c_void) {}
