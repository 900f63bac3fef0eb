//! The arithmetic of each kernel on slices, as loops that the compiler can vectorise.
//!
//! Everything is inlined into its caller, which decides what instructions may be used.

use bytemuck::Pod;
use half::{bf16, f16};

use super::cpu::{self, prefetch};
use crate::device::backend::{AdamWFactors, LANES};

/// Narrow types pass through `f32` in blocks this long, which stay in the nearest cache.
pub(super) const BLOCK: usize = 128;
/// How many elements ahead of its use memory is asked for.
const AHEAD: usize = 1024;
/// A cast of more elements than this would only push its own results out of the cache.
const CACHED_MAX: usize = 1 << 18;

pub(super) type Scratch = [f32; BLOCK];

/// A type that is stored. Slices given to its functions are at most one block long.
pub(super) trait Element: Pod {
    fn widen_into(from: &[Self], to: &mut [f32]);

    fn narrow_into(from: &[f32], to: &mut [Self]);

    #[inline(always)]
    fn widened<'a>(from: &'a [Self], scratch: &'a mut Scratch) -> &'a [f32] {
        let wide = &mut scratch[..from.len()];
        Self::widen_into(from, wide);
        wide
    }

    #[inline(always)]
    fn update(values: &mut [Self], scratch: &mut Scratch, change: impl FnOnce(&mut [f32])) {
        let wide = &mut scratch[..values.len()];
        Self::widen_into(values, wide);
        change(wide);
        Self::narrow_into(wide, values);
    }
}

impl Element for f32 {
    #[inline(always)]
    fn widen_into(from: &[f32], to: &mut [f32]) {
        to.copy_from_slice(from);
    }

    #[inline(always)]
    fn narrow_into(from: &[f32], to: &mut [f32]) {
        to.copy_from_slice(from);
    }

    #[inline(always)]
    fn widened<'a>(from: &'a [f32], _: &'a mut Scratch) -> &'a [f32] {
        from
    }

    #[inline(always)]
    fn update(values: &mut [f32], _: &mut Scratch, change: impl FnOnce(&mut [f32])) {
        change(values);
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen_into(from: &[bf16], to: &mut [f32]) {
        for (to, from) in to.iter_mut().zip(from) {
            *to = from.to_f32();
        }
    }

    #[inline(always)]
    fn narrow_into(from: &[f32], to: &mut [bf16]) {
        for (to, from) in to.iter_mut().zip(from) {
            *to = bf16::from_f32(*from);
        }
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen_into(from: &[f16], to: &mut [f32]) {
        cpu::widen_f16(from, to);
    }

    #[inline(always)]
    fn narrow_into(from: &[f32], to: &mut [f16]) {
        cpu::narrow_f16(from, to);
    }
}

#[inline(always)]
pub(super) fn cast<A: Element, B: Element>(from: &[A], to: &mut [B], scratch: &mut Scratch) {
    if to.len() <= CACHED_MAX {
        for (from, to) in from.chunks(BLOCK).zip(to.chunks_mut(BLOCK)) {
            B::narrow_into(A::widened(from, scratch), to);
        }
        return;
    }
    around_cache(
        from,
        to,
        #[inline(always)]
        |from, to| B::narrow_into(A::widened(from, scratch), to),
    );
}

/// A copy whose result nothing is about to read.
#[inline(always)]
pub(super) fn copy_far(from: &[u8], to: &mut [u8]) {
    around_cache(
        from,
        to,
        #[inline(always)]
        |from, to| to.copy_from_slice(from),
    );
}

/// Has `fill` write each block of `to` from the same block of `from`, without caching `to`.
#[inline(always)]
fn around_cache<A, B: Pod>(from: &[A], to: &mut [B], mut fill: impl FnMut(&[A], &mut [B])) {
    let (head, rest) = to.split_at_mut(to.as_ptr().align_offset(64).min(BLOCK).min(to.len()));
    let (from_head, from_rest) = from.split_at(head.len());
    let (blocks, tail) = rest.as_chunks_mut::<BLOCK>();
    let (from_blocks, from_tail) = from_rest.as_chunks::<BLOCK>();
    fill(from_head, head);
    fill(from_tail, tail);
    cpu::write_around_cache(
        blocks,
        #[inline(always)]
        |index, block| {
            prefetch(&from_blocks[index], AHEAD * size_of::<f32>() / size_of::<A>());
            fill(&from_blocks[index], block);
        },
    );
}

#[inline(always)]
pub(super) fn accumulate<A: Element>(
    from: &[A],
    to: &mut [f32],
    scale: f32,
    scratch: &mut Scratch,
) {
    for (from, to) in from.chunks(BLOCK).zip(to.chunks_mut(BLOCK)) {
        prefetch(from, AHEAD);
        prefetch(to, AHEAD);
        for (sum, term) in to.iter_mut().zip(A::widened(from, scratch)) {
            *sum += scale * term;
        }
    }
}

/// Adds to `to` the sum of the rows of `matrix`, each times its weight, and all times `scale`.
#[inline(always)]
pub(super) fn add_weighted_rows<E: Element>(
    to: &mut [E],
    weights: impl Iterator<Item = E> + Clone,
    matrix: &[E],
    [row_step, column_step]: [usize; 2],
    scale: f32,
) {
    let scratch = &mut [0.0; BLOCK];
    let mut picked = [E::zeroed(); BLOCK];
    for (block, to) in to.chunks_mut(BLOCK).enumerate() {
        let mut sums = [0.0; BLOCK];
        for (row, weight) in weights.clone().enumerate() {
            let weight = E::widened(&[weight], scratch)[0];
            let rest = &matrix[row * row_step + block * BLOCK * column_step..];
            let terms = if column_step == 1 {
                &rest[..to.len()]
            } else {
                for (column, term) in picked[..to.len()].iter_mut().enumerate() {
                    *term = rest[column * column_step];
                }
                &picked[..to.len()]
            };
            for (sum, term) in sums.iter_mut().zip(E::widened(terms, scratch)) {
                *sum += weight * term;
            }
        }
        E::update(
            to,
            scratch,
            #[inline(always)]
            |values| {
                for (value, sum) in values.iter_mut().zip(sums) {
                    *value += scale * sum;
                }
            },
        );
    }
}

#[inline(always)]
pub(super) fn add_squares<A: Element>(from: &[A], lanes: &mut [f64], scratch: &mut Scratch) {
    for (from, lanes) in from.chunks(BLOCK).zip(lanes.chunks_mut(BLOCK)) {
        prefetch(from, LANES);
        for (lane, &value) in lanes.iter_mut().zip(A::widened(from, scratch)) {
            *lane += f64::from(value) * f64::from(value);
        }
    }
}

#[inline(always)]
pub(super) fn adamw<P: Element>(
    params: &mut [P],
    grads: &[f32],
    [mean, variance]: [&mut [f32]; 2],
    k: AdamWFactors,
) {
    let scratch = &mut [0.0; BLOCK];
    let moments = mean.chunks_mut(BLOCK).zip(variance.chunks_mut(BLOCK));
    let blocks = params.chunks_mut(BLOCK).zip(grads.chunks(BLOCK)).zip(moments);
    for ((params, grads), (mean, variance)) in blocks {
        prefetch(params, AHEAD);
        for block in [grads, mean, variance] {
            prefetch(block, AHEAD);
        }
        P::update(
            params,
            scratch,
            #[inline(always)]
            |params| {
                for (((p, grad), m), v) in params.iter_mut().zip(grads).zip(mean).zip(variance) {
                    let g = grad * k.grad_scale;
                    *m += (g - *m) * k.mean_rate;
                    *v = *v * k.beta2 + g * k.variance_rate * g;
                    let denominator = v.sqrt() * k.variance_correction + k.eps;
                    *p = *p * k.decay - k.step_size * *m / denominator;
                }
            },
        );
    }
}
