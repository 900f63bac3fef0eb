//! Modules and launches. The PTX gives each kernel's parameters; `shim.c` gives its behaviour.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::Arc;

use crate::cards::{Card, current};
use crate::clock::{Engine, Timing, rate};
use crate::memory::{self, Place};
use crate::races::Access;
use crate::{
    Handles, ILLEGAL_ADDRESS, INVALID_VALUE, NOT_FOUND, Status, control, ensure, put, streams,
};

const NAMES: [&str; 5] = ["convert", "sum_squares", "adamw", "add_product", "nothing"];
const PARAMETER_BYTES_MAX: usize = 4096;
/// Launches that touch more than this run a block at a time, for speed.
const EVERY_THREAD_BYTES_MAX: usize = 6 << 20;

#[derive(Clone, Copy)]
#[repr(C)]
struct Dim {
    x: c_uint,
    y: c_uint,
}

/// An array that a launch touches, as `shim.c` reports it. Lengths are in bytes.
#[derive(Clone, Copy)]
#[repr(C)]
struct Operand {
    at: usize,
    /// From its first byte to its last, with any gaps between its rows.
    reach: usize,
    len: usize,
    alignment: usize,
    writes: bool,
}

type Arguments = *const *const u64;

unsafe extern "C" {
    fn run_every_thread(kernel: c_int, grid: Dim, threads: c_uint, arguments: Arguments);
    fn run_whole_blocks(kernel: c_int, grid: Dim, threads: c_uint, arguments: Arguments);
    fn visit_operands(
        kernel: c_int,
        grid: Dim,
        arguments: Arguments,
        list: *mut c_void,
        visit: unsafe extern "C" fn(*mut c_void, Operand),
    );
}

static MODULES: Handles<Arc<str>> = Handles::new();

/// The size of each parameter of a kernel, from lines such as `.param .align 8 .b8 name[32]`.
fn parameter_sizes(ptx: &str, name: &str) -> Option<Vec<usize>> {
    let (list, _) = ptx.split_once(&format!(".entry {name}("))?.1.split_once(')')?;
    let size = |parameter: &str| match parameter.split_once('[') {
        Some((_, len)) => len.split_once(']')?.0.parse().ok(),
        None => Some(parameter.split_whitespace().nth(1)?.get(2..)?.parse::<usize>().ok()? / 8),
    };
    list.split(',').filter(|it| !it.trim().is_empty()).map(size).collect()
}

struct Launch {
    kernel: c_int,
    grid: Dim,
    threads: c_uint,
    arguments: Vec<Vec<u64>>,
}

impl Launch {
    fn pointers(&self) -> Vec<*const u64> {
        self.arguments.iter().map(|words| words.as_ptr()).collect()
    }

    unsafe fn operands(&self) -> Vec<Operand> {
        unsafe extern "C" fn collect(list: *mut c_void, operand: Operand) {
            (*list.cast::<Vec<Operand>>()).push(operand);
        }
        let mut operands = Vec::<Operand>::new();
        let list = (&raw mut operands).cast();
        visit_operands(self.kernel, self.grid, self.pointers().as_ptr(), list, collect);
        operands
    }

    unsafe fn run(&self, card: &Card, operands: &[Operand]) -> Status {
        for operand in operands {
            ensure(operand.at.is_multiple_of(operand.alignment), ILLEGAL_ADDRESS)?;
            memory::reach(card, operand.at, operand.reach)?;
        }
        let is_small = operands.iter().map(|it| it.len).sum::<usize>() <= EVERY_THREAD_BYTES_MAX;
        let run = if is_small { run_every_thread } else { run_whole_blocks };
        run(self.kernel, self.grid, self.threads, self.pointers().as_ptr());
        Ok(())
    }
}

/// A kernel takes as long as its memory needs to pass.
fn timing(operands: &[Operand]) -> Timing {
    let mut duration = 0;
    for operand in operands {
        if memory::place(operand.at) == Place::Gpu {
            duration += operand.len as u64 / rate::GPU_MEMORY;
        } else {
            control::adjust("crossed in kernels", operand.len as i64);
            duration += operand.len as u64 / rate::KERNEL_OVER_LINK;
        }
    }
    Timing::Run(Some(Engine::Memory), duration)
}

exports! {
    fn cuModuleLoadData(module: *mut usize, image: *const c_char) {
        current()?;
        put(module, MODULES.add(CStr::from_ptr(image).to_string_lossy().into()))
    }

    fn cuModuleUnload(module: usize) {
        MODULES.remove(module).map(drop)
    }

    // A function's handle is its module's and its index together, so it dies with the module.
    fn cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        let name = CStr::from_ptr(name).to_string_lossy();
        parameter_sizes(&MODULES.get(module)?, &name).ok_or(NOT_FOUND)?;
        let index = NAMES.iter().position(|known| *known == name).ok_or(NOT_FOUND)?;
        put(function, module * NAMES.len() + index)
    }

    fn cuLaunchKernel(
        function: usize, x: c_uint, y: c_uint, z: c_uint,
        threads: c_uint, threads_y: c_uint, threads_z: c_uint, shared: c_uint,
        stream: usize, arguments: *const *const u8, extra: usize,
    ) {
let ptx = MODULES.get(function / NAMES.len())?;
let kernel = function % NAMES.len();
        let sizes = parameter_sizes(&ptx, NAMES[kernel]).ok_or(NOT_FOUND)?;
        let fits = (1..1 << 31).contains(&x) && (1..1 << 16).contains(&y) && (1..=1024).contains(&threads);
        ensure(fits && sizes.iter().sum::<usize>() <= PARAMETER_BYTES_MAX, INVALID_VALUE)?;
        ensure((z, threads_y, threads_z, shared, extra) == (1, 1, 1, 0, 0), INVALID_VALUE)?;
        let snapshot = |(index, size): (usize, usize)| {
            let mut words = vec![0u64; size.div_ceil(8)];
            words.as_mut_ptr().cast::<u8>().copy_from(*arguments.add(index), size);
            words
        };
        let arguments = sizes.into_iter().enumerate().map(snapshot).collect();
        let launch = Launch { kernel: kernel as c_int, grid: Dim { x, y }, threads, arguments };
        let operands = launch.operands();
        let accesses = operands.iter().map(|it| Access::new(it.at, it.reach, it.writes));
        let accesses = Vec::from_iter(accesses);
        streams::find(stream)?.push(timing(&operands), &accesses, move |card| {
            launch.run(card, &operands).map(|()| true)
        });
        Ok(())
    }
}
