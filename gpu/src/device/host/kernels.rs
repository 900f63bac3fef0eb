//! Cuts each operation into tasks, and runs them with the widest vectors that this CPU has.
#![allow(unsafe_op_in_unsafe_fn, reason = "every function has the contract of `Device::submit`")]

use std::num::NonZeroUsize;
use std::ops::Range;
use std::{ptr, slice};

use super::elements::{self, BLOCK};
use super::threads::spread;
use crate::device::backend::{Array, Float, LANES, Op, RawPiece, RawProduct, cuts};

/// Elements in a task. Threads then seldom fault in the same huge page.
const TASK_LEN: u64 = 1 << 20;
/// Bytes in a task that only moves them.
const TASK_BYTES: u64 = 4 * TASK_LEN;
/// A longer copy would only push its own start out of the cache.
const CACHED_BYTES_MAX: u64 = 16 << 20;
/// Running sums in a task of a sum of squares.
const TASK_LANES: usize = 2048;

/// Evaluates `$body` with `$name` as the Rust type of `$float`.
macro_rules! with_type {
    ($name:ident = $float:expr => $body:expr) => {
        match $float {
            Float::F32 => with_type!(@ $name, f32, $body),
            Float::Bf16 => with_type!(@ $name, half::bf16, $body),
            Float::F16 => with_type!(@ $name, half::f16, $body),
        }
    };
    (@ $name:ident, $type:ty, $body:expr) => {{
        type $name = $type;
        $body
    }};
}

/// Evaluates `$body` as compiled for the instructions that this CPU has.
macro_rules! vectorised {
    ($body:expr) => {
        super::cpu::widest(
            #[inline(always)]
            || $body,
        )
    };
}

pub(super) unsafe fn run(threads: NonZeroUsize, op: &Op<'_>) {
    match *op {
        Op::Copy { from, to, len } => spread(threads, len, cuts(len, TASK_BYTES), |bytes| {
            let from = view(from.at, &bytes);
            let to = view_mut(to.at, &bytes);
            if len > CACHED_BYTES_MAX {
                vectorised!(elements::copy_far(from, to));
            } else {
                to.copy_from_slice(from);
            }
        }),
        Op::Zero { at, len } => spread(threads, len, cuts(len, TASK_BYTES), |bytes| {
            view_mut::<u8>(at, &bytes).fill(0);
        }),
        Op::Convert { pieces, scale } => {
            let bytes = pieces.iter().map(|piece| 4 * piece.rows.count * piece.rows.len).sum();
            let tiles = pieces.iter().flat_map(|piece| piece.tiles(TASK_LEN));
            spread(threads, bytes, tiles, |tile| convert(tile, scale));
        }
        Op::AdamW { params, grads, mean, variance, factors } => {
            spread(threads, 16 * params.count, cuts(params.count, TASK_LEN), |part| {
                let moments = [view_mut(mean, &part), view_mut(variance, &part)];
                with_type!(P = params.float => vectorised!(elements::adamw::<P>(
                    view_mut(params.at, &part), view(grads, &part), moments, factors
                )));
            });
        }
        Op::AddProduct(product) => {
            let row_work = product.columns.saturating_mul(product.depth);
            let bands = cuts(product.rows, (TASK_LEN / row_work).max(1));
            spread(threads, row_work.saturating_mul(product.rows), bands, |rows| {
                add_product(product, rows);
            });
        }
    }
}

/// Threads share out the running sums, not the elements, so each sum keeps its order.
pub(super) unsafe fn sum_squares(threads: NonZeroUsize, arrays: &[Array], lanes: &mut [f64]) {
    let bytes = arrays.iter().map(|array| array.count * array.float.size()).sum();
    let tasks = (0..).step_by(TASK_LANES).zip(lanes.chunks_mut(TASK_LANES));
    spread(threads, bytes, tasks, |(first_lane, lanes): (u64, _)| {
        let scratch = &mut [0.0; BLOCK];
        for array in arrays {
            for start in (first_lane..array.count).step_by(LANES) {
                let part = start..array.count.min(start + lanes.len() as u64);
                with_type!(A = array.float => vectorised!(
                    elements::add_squares::<A>(view(array.at, &part), lanes, scratch)
                ));
            }
        }
    });
}

unsafe fn convert(piece: RawPiece, scale: Option<f32>) {
    let RawPiece { from: (from, from_type), to: (to, to_type), rows: shape } = piece;
    let columns = &(0..shape.len);
    let scratch = &mut [0.0; BLOCK];
    for row in 0..shape.count {
        let from = from.at + row * shape.from_pitch * from_type.size();
        let to = to.at + row * shape.to_pitch * to_type.size();
        with_type!(A = from_type => {
            let from = view::<A>(from, columns);
            match scale {
                Some(scale) => {
                    vectorised!(elements::accumulate(from, view_mut(to, columns), scale, scratch));
                }
                None if from_type == to_type => view_mut(to, columns).copy_from_slice(from),
                None => with_type!(B = to_type => {
                    vectorised!(elements::cast::<A, B>(from, view_mut(to, columns), scratch));
                }),
            }
        });
    }
}

unsafe fn add_product(product: RawProduct, rows: Range<u64>) {
    let RawProduct { to, left, right, columns, depth, scale, .. } = product;
    let in_right = 0..(depth - 1) * right.steps[0] + (columns - 1) * right.steps[1] + 1;
    let right_steps = right.steps.map(|step| step as usize);
    for row in rows {
        let first = row * left.steps[0];
        let in_left = first..first + (depth - 1) * left.steps[1] + 1;
        with_type!(E = product.float => {
            let left_row = view::<E>(left.at, &in_left);
            let weights = (0..depth).map(|k| left_row[(k * left.steps[1]) as usize]);
            let to = view_mut(to, &(row * columns..(row + 1) * columns));
            let right = view(right.at, &in_right);
            vectorised!(elements::add_weighted_rows(to, weights, right, right_steps, scale));
        });
    }
}

/// The elements at `range` of the array at `address`.
unsafe fn view<'a, T>(address: u64, range: &Range<u64>) -> &'a [T] {
    let first = ptr::with_exposed_provenance::<T>(address as usize).add(range.start as usize);
    slice::from_raw_parts(first, (range.end - range.start) as usize)
}

unsafe fn view_mut<'a, T>(address: u64, range: &Range<u64>) -> &'a mut [T] {
    let first = ptr::with_exposed_provenance_mut::<T>(address as usize).add(range.start as usize);
    slice::from_raw_parts_mut(first, (range.end - range.start) as usize)
}
