//! Virtual memory and pinned memory. Every function is called within the GPU's context.
//!
//! Nothing comes from a pool, so memory that is unmapped is at once free for other processes.
#![allow(unsafe_op_in_unsafe_fn, reason = "the driver's contracts are those of `Device`")]

use std::{mem, ptr};

use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUdevice, CUmemAccess_flags,
    CUmemAccessDesc, CUmemAllocationGranularity_flags, CUmemAllocationProp, CUmemAllocationType,
    CUmemLocation, CUmemLocationType, CUresult,
};
use shardlock_core::Bytes;

use super::driver::call;
use crate::device::backend::{Address, Memory};
use crate::device::{DeviceError, Result};

const OUT_OF_MEMORY: i32 = CUresult::CUDA_ERROR_OUT_OF_MEMORY as i32;

unsafe fn location(device: CUdevice) -> CUmemLocation {
    // The layout is fixed, but bindings from CUDA 13.2 on put the second field in a union.
    mem::transmute([CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, device])
}

unsafe fn properties(device: CUdevice) -> CUmemAllocationProp {
    let type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    CUmemAllocationProp { type_, location: location(device), ..mem::zeroed() }
}

pub(super) unsafe fn granule(device: CUdevice) -> Result<Bytes> {
    let mut granule = 0;
    let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    call!(cuMemGetAllocationGranularity(&mut granule, &properties(device), least))?;
    Ok(Bytes(granule as u64))
}

pub(super) unsafe fn free_and_total() -> Result<(Bytes, Bytes)> {
    let mut free = 0;
    let mut total = 0;
    call!(cuMemGetInfo_v2(&mut free, &mut total))?;
    Ok((Bytes(free as u64), Bytes(total as u64)))
}

pub(super) unsafe fn reserve(len: u64) -> Result<u64> {
    let mut address = 0;
    call!(cuMemAddressReserve(&mut address, len as usize, 0, 0, 0)).map_err(explain(len))?;
    Ok(address)
}

pub(super) unsafe fn map(device: CUdevice, address: u64, len: u64) -> Result<()> {
    let mut handle = 0;
    let size = len as usize;
    call!(cuMemCreate(&mut handle, size, &properties(device), 0)).map_err(explain(len))?;
    let mapped = call!(cuMemMap(address, size, 0, handle, 0));
    // The mapping keeps the memory alive, and unmapping it is then all that it takes to free it.
    let released = call!(cuMemRelease(handle));
    mapped?;
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = CUmemAccessDesc { location: location(device), flags };
    released.and_then(|()| call!(cuMemSetAccess(address, size, &access, 1))).inspect_err(|_| {
        let _ = unmap(address, len);
    })
}

pub(super) unsafe fn unmap(address: u64, len: u64) -> Result<()> {
    call!(cuMemUnmap(address, len as usize))
}

/// Not write-combined, which the CPU would read slowly.
pub(super) unsafe fn pin(len: u64) -> Result<u64> {
    let mut start = ptr::null_mut();
    let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    match call!(cuMemHostAlloc(&mut start, len as usize, flags)) {
        Err(error @ DeviceError::Driver { code: OUT_OF_MEMORY, .. }) => {
            Err(DeviceError::OutOfHostMemory { needed: Bytes(len), cause: error.to_string() })
        }
        result => result.map(|()| start.expose_provenance() as u64),
    }
}

pub(super) unsafe fn free(Address { memory, at }: Address, len: u64, mapped: bool) -> Result<()> {
    if memory == Memory::Pinned {
        return call!(cuMemFreeHost(ptr::with_exposed_provenance_mut(at as usize)));
    }
    if mapped {
        unmap(at, len)?;
    }
    call!(cuMemAddressFree(at, len as usize))
}

/// Gives the driver's refusal the figures of the whole GPU, other processes included.
unsafe fn explain(len: u64) -> impl FnOnce(DeviceError) -> DeviceError {
    move |error| match (&error, free_and_total()) {
        (DeviceError::Driver { code: OUT_OF_MEMORY, .. }, Ok((free, capacity))) => {
            DeviceError::OutOfMemory { needed: Bytes(len), used: capacity - free, capacity }
        }
        _ => error,
    }
}
