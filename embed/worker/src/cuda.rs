//! candle on CUDA: its stream, its tensors' addresses, and the pool that it allocates from.

#![expect(unsafe_code, reason = "CUDA's streams, memory and pools are passed by handle")]

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::result::{device, mem_pool};
use candle_core::cuda_backend::cudarc::driver::sys::{CUmemPool_attribute, CUmemoryPool};
use candle_core::cuda_backend::cudarc::driver::{CudaContext, DevicePtr};
use candle_core::{CudaDevice, CudaStorage};
use shardlock_gpu::device::{ForeignStream, Span};

use crate::error::Result;

/// A pool gives the driver whatever it has free above this, each time that anything is waited for.
const THRESHOLD: CUmemPool_attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;

/// The pools whose threshold is raised, by GPU. Ranks that share a GPU share its pool.
static RAISED: Mutex<BTreeMap<usize, Raised>> = Mutex::new(BTreeMap::new());

struct Raised {
    holders: usize,
    /// What the process had set before.
    threshold: u64,
}

/// The stream of all candle's work on `device`. The caller keeps `device` while it uses the stream.
pub(crate) fn take_over_ordering(device: &CudaDevice) -> ForeignStream {
    // SAFETY: candle allocates, computes and frees on this one stream, so it needs no events of its
    // own. The executor's work on a tensor is ordered against that stream, before and after.
    unsafe { device.disable_event_tracking() };
    // SAFETY: cudarc made the stream in the GPU's primary context, and `device` keeps it alive.
    unsafe { ForeignStream::new(device.cuda_stream().cu_stream() as u64) }
}

/// All of `storage`, for work that is ordered against candle's stream.
pub(crate) fn span_of(storage: &CudaStorage) -> Result<Span<'_>> {
    let slice = storage.as_cuda_slice::<f32>()?;
    let (pointer, _) = slice.device_ptr(slice.stream());
    // SAFETY: the span lives no longer than the borrow of the storage. Work on it may run later,
    // but candle frees on its stream, and that stream is made to wait for the work.
    Ok(unsafe { Span::foreign(pointer, slice.num_bytes() as u64) })
}

/// Makes candle's pool keep what is freed. Otherwise memory is mapped afresh for every token.
pub(crate) struct KeptPool {
    device: CudaDevice,
    is_released: bool,
}

impl KeptPool {
    pub(crate) fn new(device: &CudaDevice) -> Result<Self> {
        let stream = device.cuda_stream();
        let Some(pool) = pool_of(stream.context())? else {
            return Ok(Self { device: device.clone(), is_released: true });
        };
        let mut raised = RAISED.lock().unwrap_or_else(PoisonError::into_inner);
        let threshold = swap_threshold(pool, u64::MAX)?;
        let ordinal = stream.context().ordinal();
        raised.entry(ordinal).or_insert(Raised { holders: 0, threshold }).holders += 1;
        Ok(Self { device: device.clone(), is_released: false })
    }

    /// Puts the threshold back, and gives the driver all that candle has freed.
    pub(crate) fn release(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_released, true) {
            return Ok(());
        }
        let stream = self.device.cuda_stream();
        let Some(pool) = pool_of(stream.context())? else { return Ok(()) };
        lower_threshold(stream.context().ordinal(), pool)?;
        // A pool may count memory as in use until the host has seen its free complete.
        stream.synchronize().w()?;
        // SAFETY: the pool is the device's own. Trimming leaves live allocations alone.
        Ok(unsafe { mem_pool::trim_to(pool, 0) }.w()?)
    }
}

/// After a panic, too, the process gets its pool back as it was.
impl Drop for KeptPool {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

/// The pool that candle allocates from. On a GPU without pools, it frees at once.
fn pool_of(context: &CudaContext) -> Result<Option<CUmemoryPool>> {
    if !context.has_async_alloc() {
        return Ok(None);
    }
    // SAFETY: the context holds a valid device.
    Ok(Some(unsafe { device::get_mem_pool(context.cu_device()) }.w()?))
}

/// The last holder restores the threshold.
fn lower_threshold(ordinal: usize, pool: CUmemoryPool) -> Result<()> {
    let mut raised = RAISED.lock().unwrap_or_else(PoisonError::into_inner);
    match raised.remove(&ordinal) {
        Some(Raised { holders: 1, threshold }) => drop(swap_threshold(pool, threshold)?),
        Some(Raised { holders, threshold }) => {
            raised.insert(ordinal, Raised { holders: holders - 1, threshold });
        }
        None => {}
    }
    Ok(())
}

fn swap_threshold(pool: CUmemoryPool, mut new: u64) -> Result<u64> {
    let mut old = 0_u64;
    // SAFETY: the pool is a device's own, and this attribute is a 64-bit integer.
    unsafe {
        mem_pool::get_attribute(pool, THRESHOLD, (&raw mut old).cast()).w()?;
        mem_pool::set_attribute(pool, THRESHOLD, (&raw mut new).cast()).w()?;
    }
    Ok(old)
}
