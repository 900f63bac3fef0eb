//! What x86-64 offers beyond plain loops. `portable.rs` has the same functions for other CPUs.

use std::arch::x86_64::{
    __m128i, __m256, _MM_FROUND_TO_NEAREST_INT, _MM_HINT_T0, _mm_prefetch, _mm_sfence,
    _mm_stream_si128, _mm256_cvtph_ps, _mm256_cvtps_ph,
};

use bytemuck::cast;
use half::f16;
use half::slice::HalfFloatSliceExt;

const CACHE_LINE: usize = 64;

fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")
}

fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

/// The vector instructions in use, for reports.
pub(super) fn instructions() -> &'static str {
    match (has_avx512(), has_avx2()) {
        (true, _) => "AVX-512",
        (false, true) => "AVX2",
        (false, false) => "SSE2",
    }
}

/// Runs `body`, which must be inlined, as compiled for the widest vectors that this CPU has.
pub(super) fn widest(body: impl FnOnce()) {
    #[target_feature(enable = "avx512f,avx512bw")]
    fn avx512(body: impl FnOnce()) {
        body();
    }
    #[target_feature(enable = "avx2,f16c")]
    fn avx2(body: impl FnOnce()) {
        body();
    }
    if has_avx512() {
        // SAFETY: the CPU has just reported these instructions.
        unsafe { avx512(body) }
    } else if has_avx2() {
        // SAFETY: as above.
        unsafe { avx2(body) }
    } else {
        body();
    }
}

/// Asks for the memory `ahead` elements past `block`. The CPU's own prefetcher stops at each page.
#[inline(always)]
pub(super) fn prefetch<T>(block: &[T], ahead: usize) {
    for line in (0..size_of_val(block)).step_by(CACHE_LINE) {
        let later = block.as_ptr().wrapping_add(ahead).wrapping_byte_add(line);
        // SAFETY: a prefetch never faults, whatever its address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(later.cast()) };
    }
}

/// Fills `to` without first reading it into the cache, as an ordinary store would. `fill` gets
/// each chunk's index and writes all of it.
#[inline(always)]
pub(super) fn write_around_cache<T: bytemuck::Pod, const N: usize>(
    to: &mut [[T; N]],
    mut fill: impl FnMut(usize, &mut [T; N]),
) {
    let mut chunk = [T::zeroed(); N];
    for (index, to) in to.iter_mut().enumerate() {
        fill(index, &mut chunk);
        match bytemuck::try_cast_slice_mut::<T, __m128i>(to) {
            Ok(vectors) => {
                let parts = bytemuck::cast_slice::<T, u8>(&chunk).as_chunks::<16>().0;
                for (vector, &part) in vectors.iter_mut().zip(parts) {
                    // SAFETY: the vector is ours and aligned, and the fence precedes its next use.
                    unsafe { _mm_stream_si128(vector, cast(part)) };
                }
            }
            Err(_) => *to = chunk,
        }
    }
    // SAFETY: every x86-64 has it.
    unsafe { _mm_sfence() };
}

// `half` uses the same instructions, but pays for a call on every eight elements.

#[inline(always)]
pub(super) fn widen_f16(from: &[f16], to: &mut [f32]) {
    let from_eights = from.as_chunks::<8>().0;
    let to_eights = to.as_chunks_mut::<8>().0;
    let done = if has_avx2() { from_eights.len() } else { 0 };
    for (to, &from) in to_eights.iter_mut().zip(&from_eights[..done]) {
        // SAFETY: the CPU has just reported the instruction.
        *to = cast(unsafe { _mm256_cvtph_ps(cast(from)) });
    }
    if 8 * done < from.len() {
        from[8 * done..].convert_to_f32_slice(&mut to[8 * done..]);
    }
}

#[inline(always)]
pub(super) fn narrow_f16(from: &[f32], to: &mut [f16]) {
    let from_eights = from.as_chunks::<8>().0;
    let to_eights = to.as_chunks_mut::<8>().0;
    let done = if has_avx2() { from_eights.len() } else { 0 };
    for (to, &from) in to_eights.iter_mut().zip(&from_eights[..done]) {
        let from: __m256 = cast(from);
        // SAFETY: the CPU has just reported the instruction.
        *to = cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(from) });
    }
    if 8 * done < from.len() {
        to[8 * done..].convert_from_f32_slice(&from[8 * done..]);
    }
}
