//! The functions of `x86.rs` for other CPUs, whose vectors the compiler uses without being asked.

use half::f16;
use half::slice::HalfFloatSliceExt;

pub(super) fn instructions() -> &'static str {
    std::env::consts::ARCH
}

pub(super) fn widest(body: impl FnOnce()) {
    body();
}

pub(super) fn prefetch<T>(_block: &[T], _ahead: usize) {}

pub(super) fn write_around_cache<T>(to: &mut [T], mut fill: impl FnMut(usize, &mut T)) {
    for (index, chunk) in to.iter_mut().enumerate() {
        fill(index, chunk);
    }
}

pub(super) fn widen_f16(from: &[f16], to: &mut [f32]) {
    from.convert_to_f32_slice(to);
}

pub(super) fn narrow_f16(from: &[f32], to: &mut [f16]) {
    to.convert_from_f32_slice(from);
}
