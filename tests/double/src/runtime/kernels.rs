//! PyTorch's kernels. Each takes its turn in its stream, and computes nothing.

use std::cell::Cell;
use std::ffi::{c_int, c_uint};

use super::devices::bind;
use super::driver;
use crate::streams::shardlock_double_compute;
use crate::{Status, put};

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Dim3([c_uint; 3]);

/// What `<<<...>>>` gives a launch, which is also the start of `cudaLaunchConfig_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Configuration {
    grid: Dim3,
    block: Dim3,
    shared_bytes: usize,
    stream: usize,
}

/// The start of `cudaFuncAttributes`.
#[repr(C)]
struct FunctionAttributes {
    shared_constant_local_bytes: [usize; 3],
    threads_max: c_int,
    registers: c_int,
    ptx_version: c_int,
    binary_version: c_int,
}

thread_local! {
    static PUSHED: Cell<Configuration> = Cell::default();
}

unsafe fn launch(stream: usize) -> Status {
    bind()?;
    driver(shardlock_double_compute(stream, 0))
}

runtime_exports! {
    fn __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared_bytes: usize, stream: usize) {
        PUSHED.set(Configuration { grid, block, shared_bytes, stream });
        Ok(())
    }

    fn __cudaPopCallConfiguration(
        grid: *mut Dim3,
        block: *mut Dim3,
        shared_bytes: *mut usize,
        stream: *mut usize,
    ) {
        let pushed = PUSHED.take();
        put(grid, pushed.grid)?;
        put(block, pushed.block)?;
        put(shared_bytes, pushed.shared_bytes)?;
        put(stream, pushed.stream)
    }

    fn __cudaGetKernel(kernel: *mut usize, function: usize) {
        put(kernel, function)
    }

    fn __cudaLaunchKernel(
        _kernel: usize,
        _grid: Dim3,
        _block: Dim3,
        _arguments: usize,
        _shared_bytes: usize,
        stream: usize,
    ) {
        launch(stream)
    }

    fn cudaLaunchKernel(
        _function: usize,
        _grid: Dim3,
        _block: Dim3,
        _arguments: usize,
        _shared_bytes: usize,
        stream: usize,
    ) {
        launch(stream)
    }

    fn cudaLaunchKernelExC(configuration: &Configuration, _function: usize, _arguments: usize) {
        launch(configuration.stream)
    }

    fn cudaFuncSetAttribute(_function: usize, _attribute: c_int, _value: c_int) {
        Ok(())
    }

    fn cudaFuncGetAttributes(out: *mut FunctionAttributes, _function: usize) {
        let attributes = FunctionAttributes {
            shared_constant_local_bytes: [0; 3],
            threads_max: 1024,
            registers: 32,
            ptx_version: 90,
            binary_version: 90,
        };
        put(out, attributes)
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut c_int) {
        put(blocks, 1)
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks: *mut c_int) {
        put(blocks, 1)
    }

    // cuBLASLt is otherwise a stub, but PyTorch will not go on until it is offered an algorithm.
    fn cublasLtMatmulAlgoGetHeuristic(
        _library: usize,
        _operation: usize,
        _a: usize,
        _b: usize,
        _c: usize,
        _d: usize,
        _preference: usize,
        _wanted: c_int,
        _algorithms: usize,
        offered: *mut c_int,
    ) {
        put(offered, 1)
    }
}
