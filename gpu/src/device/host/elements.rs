//! The arithmetic of each kernel on slices, as loops that the compiler can vectorise.
//!
//! Everything is inlined into its caller, which decides what instructions may be used.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::device::backend::AdamWFactors;

/// Narrow types pass through `f32` in blocks this long, which stay in the nearest cache.
pub(super) const BLOCK: usize = 512;

pub(super) type Scratch = [f32; BLOCK];

/// A type that is stored. Slices given to its functions are at most one block long.
pub(super) trait Element: Copy {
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
        from.convert_to_f32_slice(to);
    }

    #[inline(always)]
    fn narrow_into(from: &[f32], to: &mut [f16]) {
        to.convert_from_f32_slice(from);
    }
}

#[inline(always)]
pub(super) fn cast<A: Element, B: Element>(from: &[A], to: &mut [B], scratch: &mut Scratch) {
    for (from, to) in from.chunks(BLOCK).zip(to.chunks_mut(BLOCK)) {
        B::narrow_into(A::widened(from, scratch), to);
    }
}

#[inline(always)]
pub(super) fn accumulate<A: Element>(
    from: &[A],
    to: &mut [f32],
    scale: f32,
    scratch: &mut Scratch,
) {
    for (from, to) in from.chunks(BLOCK).zip(to.chunks_mut(BLOCK)) {
        for (sum, term) in to.iter_mut().zip(A::widened(from, scratch)) {
            *sum += scale * term;
        }
    }
}

#[inline(always)]
pub(super) fn add_squares<A: Element>(from: &[A], lanes: &mut [f64], scratch: &mut Scratch) {
    for (from, lanes) in from.chunks(BLOCK).zip(lanes.chunks_mut(BLOCK)) {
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
