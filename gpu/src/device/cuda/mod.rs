//! The CUDA backend. The driver is loaded at run time, so one binary works with or without it.

pub(crate) mod driver;
mod kernels;
mod memory;
mod numa;
mod staging;

use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;
use std::{ptr, slice};

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING,
    CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
};
use cudarc::driver::sys::{CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags};
use shardlock_core::Bytes;

use self::driver::{Context, call, unavailable};
use self::kernels::Kernels;
use self::staging::{STAGING_BYTES, is_reachable};
use super::backend::{Address, Array, LANES, Marker, Memory, Op, OwnStream, Queue, cuts};
use super::{Backend, Description, Device, DeviceError, HostDevice, Result, Stream, lock};

const NOT_READY: i32 = CUresult::CUDA_ERROR_NOT_READY as i32;

/// A copy engine finishes what one stream has queued back to back before it turns to another, so a
/// small copy would wait out a whole move. A move in the background is therefore cut into pieces of
/// this size, with an empty kernel after each.
const MOVE_PIECE: u64 = 32 << 20;
/// A stream holds about a thousand calls, and then blocks its caller.
const MOVE_PIECES_MAX: u64 = 128;

/// Streams of our own on an NVIDIA GPU, in its primary context.
///
/// Outside any rank's capacity it keeps one granule for sums of squares, and 4 MiB of pinned memory
/// for host slices. It never changes which context is current on the caller's thread.
#[derive(Debug)]
pub struct CudaDevice {
    description: Description,
    streams: [CUstream; OwnStream::ALL.len()],
    numa_node: Option<usize>,
    kernels: Kernels,
    /// The address of the running sums, and whether memory is behind it.
    lanes: (u64, bool),
    staging: Mutex<u64>,
    host: HostDevice,
    context: Context,
}

// SAFETY: the driver lets any thread use streams and kernels, at any time.
unsafe impl Send for CudaDevice {}
// SAFETY: as above.
unsafe impl Sync for CudaDevice {}

impl CudaDevice {
    /// Opens the GPU with this index among those that the process sees.
    pub fn open(ordinal: usize) -> Result<Self> {
        let context = Context::retain(ordinal)?;
        let description = describe(&context, ordinal)?;
        let numa_node = numa::node_of(Path::new(numa::PCI_DEVICES), &context.bus_id()?);
        let mut device = Self {
            description,
            streams: Default::default(),
            numa_node,
            kernels: Kernels::default(),
            lanes: (0, false),
            staging: Mutex::default(),
            host: HostDevice::new(),
            context,
        };
        let lanes_len = device.lanes_len();
        let Self { streams, kernels, lanes, staging, context, .. } = &mut device;
        // SAFETY: each handle goes straight into `device`, whose drop frees those that it has.
        context.within(|| unsafe {
            // Our kernels are short and the trainer waits for them, so they go ahead of its own.
            let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            let mut priority = 0;
            call!(cuCtxGetStreamPriorityRange(&mut 0, &mut priority))?;
            for stream in streams {
                call!(cuStreamCreateWithPriority(stream, flags, priority))?;
            }
            kernels.load()?;
            *lock(staging) = numa::preferring(numa_node, || memory::pin(STAGING_BYTES))?;
            lanes.0 = memory::reserve(lanes_len)?;
            memory::map(context.device, lanes.0, lanes_len).map(|()| lanes.1 = true)
        })?;
        Ok(device)
    }

    fn lanes_len(&self) -> u64 {
        Bytes(size_of::<[f64; LANES]>() as u64).round_up(self.description.granule).0
    }

    fn stream(&self, stream: impl Into<OwnStream>) -> CUstream {
        self.streams[stream.into() as usize]
    }

    /// # Safety
    /// As for [`Device::submit`], within the context.
    #[allow(unsafe_op_in_unsafe_fn, reason = "the calls have the same contract")]
    unsafe fn copy(&self, stream: OwnStream, from: u64, to: u64, len: u64) -> Result<()> {
        let piece = match stream {
            OwnStream::Onload | OwnStream::Offload => {
                len.div_ceil(MOVE_PIECES_MAX).next_multiple_of(MOVE_PIECE)
            }
            _ => return call!(cuMemcpyAsync(to, from, len as usize, self.stream(stream))),
        };
        for bytes in cuts(len, piece) {
            let to = to + bytes.start;
            let from = from + bytes.start;
            let len = bytes.end - bytes.start;
            call!(cuMemcpyAsync(to, from, len as usize, self.stream(stream)))?;
            self.kernels.nothing(self.stream(stream))?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Device::record`].
    #[allow(unsafe_op_in_unsafe_fn, reason = "the calls have the same contract")]
    unsafe fn record_with(&self, queue: Queue, flags: CUevent_flags) -> Result<Marker> {
        self.context.within(|| {
            let mut event = ptr::null_mut();
            call!(cuEventCreate(&mut event, flags as u32))?;
            let marker = Marker(event as u64);
            call!(cuEventRecord(event, self.queue(queue))).inspect_err(|_| self.forget(marker))?;
            Ok(marker)
        })
    }

    fn queue(&self, queue: Queue) -> CUstream {
        match queue {
            Queue::Own(stream) => self.stream(stream),
            Queue::Foreign(handle) => handle as CUstream,
        }
    }
}

/// Refuses a GPU that lacks something we need.
fn describe(context: &Context, ordinal: usize) -> Result<Description> {
    let name = context.name()?;
    for (attribute, least, feature) in [
        (CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 7, "compute capability 7.0"),
        (CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1, "unified addressing"),
        (CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED, 1, "virtual memory management"),
    ] {
        if context.attribute(attribute)? < least {
            return Err(unavailable(format!("GPU {ordinal} ({name}) lacks {feature}")));
        }
    }
    // SAFETY: both only ask, within the context.
    let (granule, (_, total)) = context
        .within(|| unsafe { Ok((memory::granule(context.device)?, memory::free_and_total()?)) })?;
    Ok(Description { backend: Backend::Cuda, ordinal, name, granule, memory: Some(total) })
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        // SAFETY: each handle is freed once, if it was made, after the work that could use it.
        let _ = self.context.within(|| unsafe {
            for stream in self.streams.into_iter().filter(|stream| !stream.is_null()) {
                let _ = call!(cuStreamSynchronize(stream));
                let _ = call!(cuStreamDestroy_v2(stream));
            }
            self.kernels.unload();
            let lanes = Address { memory: Memory::Card, at: self.lanes.0 };
            let staging = Address { memory: Memory::Pinned, at: *lock(&self.staging) };
            for (address, len) in [(lanes, self.lanes_len()), (staging, STAGING_BYTES)] {
                if address.at != 0 {
                    let _ = memory::free(address, len, self.lanes.1);
                }
            }
            Ok(())
        });
    }
}

// SAFETY: unified addressing makes addresses distinct and shared within the primary context, and
// streams and events order work as required. A wait that fails has either seen the work end or met
// a fault that stops the whole context.
#[allow(unsafe_op_in_unsafe_fn, reason = "each method has the contract of the calls that it makes")]
unsafe impl Device for CudaDevice {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn driver_free(&self) -> Result<Option<Bytes>> {
        // SAFETY: it only asks, within the context.
        self.context.within(|| unsafe { memory::free_and_total() }).map(|(free, _)| Some(free))
    }

    fn reserve(&self, len: u64) -> Result<u64> {
        // SAFETY: it only makes something new, within the context.
        self.context.within(|| unsafe { memory::reserve(len) })
    }

    unsafe fn map(&self, address: u64, len: u64) -> Result<()> {
        self.context.within(|| memory::map(self.context.device, address, len))
    }

    unsafe fn unmap(&self, address: u64, len: u64) -> Result<()> {
        self.context.within(|| memory::unmap(address, len))
    }

    fn pin(&self, len: u64) -> Result<u64> {
        // SAFETY: it only makes something new, within the context.
        self.context.within(|| numa::preferring(self.numa_node, || unsafe { memory::pin(len) }))
    }

    unsafe fn free(&self, allocation: Address, len: u64, mapped: bool) {
        let _ = self.context.within(|| memory::free(allocation, len, mapped));
    }

    unsafe fn submit(&self, stream: OwnStream, op: &Op<'_>) -> Result<()> {
        let handle = self.stream(stream);
        self.context.within(|| match *op {
            Op::Copy { from, to, len } => self.copy(stream, from.at, to.at, len),
            Op::Zero { at, len } => call!(cuMemsetD8Async(at, 0, len as usize, handle)),
            Op::Convert { pieces, scale } => {
                let (direct, staged): (Vec<_>, Vec<_>) =
                    pieces.iter().partition(|p| is_reachable(p));
                self.kernels.convert(handle, &direct, scale)?;
                staged.into_iter().try_for_each(|piece| self.convert_staged(stream, piece, scale))
            }
            Op::AdamW { params, grads, mean, variance, factors } => {
                self.kernels.adamw(handle, params, [grads, mean, variance], factors)
            }
            Op::AddProduct(product) => self.kernels.add_product(handle, product),
        })
    }

    unsafe fn sum_squares(&self, stream: Stream, of: &[Array], lanes: &mut [f64]) -> Result<()> {
        let handle = self.stream(stream);
        let sums = self.lanes.0;
        let len = size_of_val(lanes);
        let staging = lock(&self.staging);
        let queued = self.context.within(|| {
            call!(cuMemsetD8Async(sums, 0, len, handle))?;
            for array in of {
                self.kernels.sum_squares(handle, *array, sums)?;
            }
            call!(cuMemcpyAsync(*staging, sums, len, handle))
        });
        queued.and(self.synchronize(stream.into()))?;
        let downloaded = ptr::with_exposed_provenance(*staging as usize);
        lanes.copy_from_slice(slice::from_raw_parts(downloaded, lanes.len()));
        Ok(())
    }

    unsafe fn record(&self, queue: Queue) -> Result<Marker> {
        self.record_with(queue, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    unsafe fn wait(&self, queue: Queue, marker: Marker) -> Result<()> {
        self.context.within(|| call!(cuStreamWaitEvent(self.queue(queue), marker.0 as CUevent, 0)))
    }

    unsafe fn reached(&self, marker: Marker, block: bool) -> Result<bool> {
        let event = marker.0 as CUevent;
        let result = self.context.within(|| {
            if block { call!(cuEventSynchronize(event)) } else { call!(cuEventQuery(event)) }
        });
        match result {
            Err(DeviceError::Driver { code: NOT_READY, .. }) => Ok(false),
            result => result.map(|()| true),
        }
    }

    unsafe fn forget(&self, marker: Marker) {
        let _ = self.context.within(|| call!(cuEventDestroy_v2(marker.0 as CUevent)));
    }

    fn synchronize(&self, stream: OwnStream) -> Result<()> {
        // SAFETY: the stream lives as long as the device.
        self.context.within(|| unsafe { call!(cuStreamSynchronize(self.stream(stream))) })
    }

    /// By the GPU's own clock, between a timed event before the work and one after it on each stream.
    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let mut markers = Vec::new();
        // SAFETY: the streams are ours, and each marker is used only until it is forgotten.
        unsafe {
            let mut mark = |stream| {
                let marker = self.record_with(Queue::Own(stream), CUevent_flags::CU_EVENT_DEFAULT);
                marker.inspect(|&marker| markers.push(marker))
            };
            let timed = mark(OwnStream::Compute).and_then(|start| {
                work()?;
                let mut longest = 0.0_f32;
                for end in OwnStream::ALL.map(&mut mark) {
                    let end = end?;
                    let mut milliseconds = 0.0;
                    self.reached(start, true).and(self.reached(end, true))?;
                    let start = start.0 as CUevent;
                    let end = end.0 as CUevent;
                    self.context
                        .within(|| call!(cuEventElapsedTime(&mut milliseconds, start, end)))?;
                    longest = longest.max(milliseconds);
                }
                Ok(Duration::from_nanos((f64::from(longest) * 1e6) as u64))
            });
            for marker in markers {
                self.forget(marker);
            }
            timed
        }
    }

    fn native_stream(&self, stream: Stream) -> u64 {
        self.stream(stream) as u64
    }
}
