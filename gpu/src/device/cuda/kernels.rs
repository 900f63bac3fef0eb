//! Loads and launches `kernels/kernels.cu`. Every function is called within the GPU's context.
#![allow(unsafe_op_in_unsafe_fn, reason = "the driver's contracts are those of `Device`")]

use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys::{CUfunction, CUmodule, CUstream};

use super::driver::call;
use crate::device::Result;
use crate::device::backend::Float;
use crate::device::backend::{AdamWFactors, Array, LANES, RawPiece, RawProduct};

const PTX: &str = concat!(include_str!("../../../kernels/kernels.ptx"), "\0");

const TILE: u64 = 4096;
const PIECES_MAX: usize = 64;
const BLOCK_THREADS: u32 = 256;
/// For all the rows of a grid together; blocks loop over what is left. It fills a GPU so many times
/// that the last, partly empty round costs nothing.
const BLOCKS_MAX: u64 = 1 << 17;

/// A batch travels in the launch's arguments, so it needs no memory or copy of its own.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct PieceArgument {
    from: u64,
    to: u64,
    rows: u64,
    len: u64,
    from_pitch: u64,
    to_pitch: u64,
    from_type: u32,
    to_type: u32,
}

#[repr(C)]
struct ProductArgument {
    to: u64,
    left: u64,
    right: u64,
    rows: u64,
    columns: u64,
    depth: u64,
    left_steps: [u64; 2],
    right_steps: [u64; 2],
    float: u32,
    scale: f32,
}

macro_rules! arguments {
    ($($value:ident),*) => {
        &mut [$(ptr::from_ref(&$value).cast_mut().cast::<c_void>()),*]
    };
}

#[derive(Debug, Default)]
pub(super) struct Kernels {
    module: CUmodule,
    convert: CUfunction,
    sum_squares: CUfunction,
    adamw: CUfunction,
    add_product: CUfunction,
    nothing: CUfunction,
}

impl Kernels {
    /// Whether or not this succeeds, [`unload`](Self::unload) undoes it.
    pub(super) unsafe fn load(&mut self) -> Result<()> {
        call!(cuModuleLoadData(&mut self.module, PTX.as_ptr().cast()))?;
        let find = |function: &mut CUfunction, name: &CStr| {
            call!(cuModuleGetFunction(function, self.module, name.as_ptr()))
        };
        find(&mut self.convert, c"convert")?;
        find(&mut self.sum_squares, c"sum_squares")?;
        find(&mut self.adamw, c"adamw")?;
        find(&mut self.add_product, c"add_product")?;
        find(&mut self.nothing, c"nothing")
    }

    pub(super) unsafe fn unload(&self) {
        if !self.module.is_null() {
            let _ = call!(cuModuleUnload(self.module));
        }
    }

    /// The GPU can reach both sides of every piece.
    pub(super) unsafe fn convert(
        &self,
        stream: CUstream,
        pieces: &[RawPiece],
        scale: Option<f32>,
    ) -> Result<()> {
        let accumulate = u32::from(scale.is_some());
        let scale = scale.unwrap_or(1.0);
        pieces.chunks(PIECES_MAX).try_for_each(|pieces| {
            let mut batch = [PieceArgument::default(); PIECES_MAX];
            let mut tiles = 0;
            for (slot, &RawPiece { from, to, rows }) in batch.iter_mut().zip(pieces) {
                tiles = tiles.max(rows.count * rows.len.div_ceil(TILE));
                *slot = PieceArgument {
                    from: from.0.at,
                    to: to.0.at,
                    rows: rows.count,
                    len: rows.len,
                    from_pitch: rows.from_pitch,
                    to_pitch: rows.to_pitch,
                    from_type: code(from.1),
                    to_type: code(to.1),
                };
            }
            launch(
                self.convert,
                stream,
                (tiles, pieces.len()),
                arguments![batch, accumulate, scale],
            )
        })
    }

    pub(super) unsafe fn sum_squares(&self, stream: CUstream, of: Array, lanes: u64) -> Result<()> {
        let from = of.at;
        let float = code(of.float);
        let count = of.count;
        let blocks = count.min(LANES as u64).div_ceil(BLOCK_THREADS.into());
        launch(self.sum_squares, stream, (blocks, 1), arguments![from, float, count, lanes])
    }

    pub(super) unsafe fn adamw(
        &self,
        stream: CUstream,
        params: Array,
        [grads, mean, variance]: [u64; 3],
        factors: AdamWFactors,
    ) -> Result<()> {
        let float = code(params.float);
        let count = params.count;
        let params = params.at;
        let arguments = arguments![params, float, count, grads, mean, variance, factors];
        launch(self.adamw, stream, (count.div_ceil(TILE), 1), arguments)
    }

    pub(super) unsafe fn add_product(&self, stream: CUstream, raw: RawProduct) -> Result<()> {
        let product = ProductArgument {
            to: raw.to,
            left: raw.left.at,
            right: raw.right.at,
            rows: raw.rows,
            columns: raw.columns,
            depth: raw.depth,
            left_steps: raw.left.steps,
            right_steps: raw.right.steps,
            float: code(raw.float),
            scale: raw.scale,
        };
        let tiles = raw.rows * raw.columns.div_ceil(TILE);
        launch(self.add_product, stream, (tiles, 1), arguments![product])
    }

    pub(super) unsafe fn nothing(&self, stream: CUstream) -> Result<()> {
        let arguments = ptr::null_mut();
        let extra = ptr::null_mut();
        call!(cuLaunchKernel(self.nothing, 1, 1, 1, 1, 1, 1, 0, stream, arguments, extra))
    }
}

fn code(float: Float) -> u32 {
    match float {
        Float::F32 => 0,
        Float::Bf16 => 1,
        Float::F16 => 2,
    }
}

unsafe fn launch(
    kernel: CUfunction,
    stream: CUstream,
    (blocks, rows): (u64, usize),
    arguments: &mut [*mut c_void],
) -> Result<()> {
    let x = blocks.min(BLOCKS_MAX / rows as u64) as u32;
    let y = rows as u32;
    let arguments = arguments.as_mut_ptr();
    let extra = ptr::null_mut();
    call!(cuLaunchKernel(kernel, x, y, 1, BLOCK_THREADS, 1, 1, 0, stream, arguments, extra))
}
