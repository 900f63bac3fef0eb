//! Streams and events, whose handles and flags are the driver's own. Nothing can be captured.

use std::ffi::{c_int, c_uint};

use super::devices::bind;
use super::driver;
use crate::cards::cuCtxGetStreamPriorityRange;
use crate::put;
use crate::streams::{
    cuEventCreate, cuEventDestroy_v2, cuEventElapsedTime, cuEventQuery, cuEventRecord,
    cuEventSynchronize, cuStreamCreate, cuStreamCreateWithPriority, cuStreamDestroy_v2,
    cuStreamQuery, cuStreamSynchronize, cuStreamWaitEvent,
};

const NOT_CAPTURING: c_int = 0;

/// Exports runtime functions that are a driver function in the thread's context.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) => $call:expr;)*) => {
        runtime_exports! {$(
            fn $name($($argument: $type),*) {
                bind()?;
                driver($call)
            }
        )*}
    };
}

forward! {
    cudaDeviceGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int)
        => cuCtxGetStreamPriorityRange(least, greatest);
    cudaStreamCreateWithFlags(stream: *mut usize, flags: c_uint) => cuStreamCreate(stream, flags);
    cudaStreamCreateWithPriority(stream: *mut usize, flags: c_uint, priority: c_int)
        => cuStreamCreateWithPriority(stream, flags, priority);
    cudaStreamDestroy(stream: usize) => cuStreamDestroy_v2(stream);
    cudaStreamQuery(stream: usize) => cuStreamQuery(stream);
    cudaStreamSynchronize(stream: usize) => cuStreamSynchronize(stream);
    cudaStreamWaitEvent(stream: usize, event: usize, flags: c_uint)
        => cuStreamWaitEvent(stream, event, flags);

    cudaEventCreate(event: *mut usize) => cuEventCreate(event, 0);
    cudaEventCreateWithFlags(event: *mut usize, flags: c_uint) => cuEventCreate(event, flags);
    cudaEventDestroy(event: usize) => cuEventDestroy_v2(event);
    cudaEventRecord(event: usize, stream: usize) => cuEventRecord(event, stream);
    // The flags matter only in a capture.
    cudaEventRecordWithFlags(event: usize, stream: usize, _flags: c_uint)
        => cuEventRecord(event, stream);
    cudaEventQuery(event: usize) => cuEventQuery(event);
    cudaEventSynchronize(event: usize) => cuEventSynchronize(event);
    cudaEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize)
        => cuEventElapsedTime(milliseconds, start, end);
}

runtime_exports! {
    fn cudaStreamIsCapturing(_stream: usize, status: *mut c_int) {
        put(status, NOT_CAPTURING)
    }

    // Its other arguments are written only in a capture.
    fn cudaStreamGetCaptureInfo(_stream: usize, status: *mut c_int) {
        put(status, NOT_CAPTURING)
    }

    fn cudaThreadExchangeStreamCaptureMode(_mode: *mut c_int) {
        Ok(())
    }
}
