// Every kernel of the CUDA backend. After a change, run `.ci/steps/kernels.sh --write`.
//
// This is the part of CUDA that is also C, so the driver double compiles the same file. There are
// no barriers or atomics, and no result depends on the launch geometry. Multiplications and
// additions are never fused, which keeps results equal to the host backend's, bit for bit.

#ifndef KERNEL
#define KERNEL extern "C" __global__
#define INLINE static __device__ __forceinline__
#endif

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// These constants and structures are mirrored in src/device/cuda/kernels.rs.
enum { F32, BF16, F16 };
enum { TILE = 4096, PIECES_MAX = 64, LANES = 65536, BLOCK_LANES = 256 };

typedef struct {
    u64 from, to, rows, len, from_pitch, to_pitch;
    u32 from_type, to_type;
} Piece;

typedef struct {
    Piece pieces[PIECES_MAX];
} Batch;

typedef struct {
    float grad_scale, mean_rate, beta2, variance_rate, decay, step_size, variance_correction, eps;
} Factors;

// Conversions round to nearest even. A NaN keeps its upper payload and becomes quiet.

INLINE float widen_bf16(u32 half) {
    u32 quiet = (half & 0x7fff) > 0x7f80 ? 0x40 : 0;
    return __uint_as_float((half | quiet) << 16);
}

INLINE u16 narrow_bf16(float value) {
    u32 bits = __float_as_uint(value);
    u32 rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (u16)((bits & 0x7fffffff) > 0x7f800000 ? bits >> 16 | 0x40 : rounded);
}

INLINE float widen_f16(u32 half) {
    u32 size = half & 0x7fff;
    u32 bits = (size << 13) + (112u << 23);
    if (size < 0x400) bits = __float_as_uint((float)(int)size * 5.9604644775390625e-8f);  // 2^-24
    if (size >= 0x7c00) bits = size << 13 | (size > 0x7c00 ? 0x7fc00000 : 0x7f800000);
    return __uint_as_float((half & 0x8000) << 16 | bits);
}

INLINE u16 narrow_f16(float value) {
    u32 bits = __float_as_uint(value);
    u32 size = bits & 0x7fffffff;
    u32 half = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // The last place of 0.5 is the smallest subnormal, so this addition does the rounding.
    if (size < 0x38800000) half = __float_as_uint(__uint_as_float(size) + 0.5f) - 0x3f000000;
    if (size >= 0x477ff000) half = 0x7c00;
    if (size > 0x7f800000) half = 0x7e00 | (size >> 13 & 0x3ff);
    return (u16)((bits >> 16 & 0x8000) | half);
}

INLINE u64 size_of(u32 type) { return type == F32 ? 4 : 2; }

INLINE float load(u32 type, const void *array, u64 index) {
    if (type == F32) return ((const float *)array)[index];
    u32 half = ((const u16 *)array)[index];
    return type == BF16 ? widen_bf16(half) : widen_f16(half);
}

INLINE void store(u32 type, void *array, u64 index, float value) {
    if (type == F32) ((float *)array)[index] = value;
    else ((u16 *)array)[index] = type == BF16 ? narrow_bf16(value) : narrow_f16(value);
}

INLINE u32 tile_len(u64 remaining) { return remaining < TILE ? (u32)remaining : TILE; }

// Runs `call` with `name` as a constant equal to `type`, so that inner loops test no types.
#define WITH_TYPE(name, type, call)                      \
    switch (type) {                                      \
    case F32: { const u32 name = F32; call; } break;     \
    case BF16: { const u32 name = BF16; call; } break;   \
    default: { const u32 name = F16; call; }             \
    }

INLINE void convert_tile(u32 from_type, const void *__restrict__ from, u32 to_type,
                         void *__restrict__ to, u32 len) {
#pragma unroll 4
    for (u32 i = threadIdx.x; i < len; i += blockDim.x) {
        if (from_type == to_type && to_type != F32) ((u16 *)to)[i] = ((const u16 *)from)[i];
        else store(to_type, to, i, load(from_type, from, i));
    }
}

INLINE void accumulate_tile(u32 type, const void *__restrict__ from, float *__restrict__ to,
                            u32 len, float scale) {
#pragma unroll 4
    for (u32 i = threadIdx.x; i < len; i += blockDim.x) to[i] += scale * load(type, from, i);
}

// Row `y` of the grid works on piece `y`: `to = from`, or `to += scale * from`.
KERNEL void convert(const Batch batch, u32 accumulate, float scale) {
    const Piece piece = batch.pieces[blockIdx.y];
    u64 tiles_per_row = (piece.len + TILE - 1) / TILE;
    for (u64 tile = blockIdx.x; tile < piece.rows * tiles_per_row; tile += gridDim.x) {
        u64 row = tile / tiles_per_row, column = tile % tiles_per_row * TILE;
        u64 from = piece.from + (row * piece.from_pitch + column) * size_of(piece.from_type);
        u64 to = piece.to + (row * piece.to_pitch + column) * size_of(piece.to_type);
        u32 len = tile_len(piece.len - column);
        if (accumulate) {
            WITH_TYPE(a, piece.from_type, accumulate_tile(a, (void *)from, (float *)to, len, scale))
        } else {
            WITH_TYPE(a, piece.from_type,
                      WITH_TYPE(b, piece.to_type, convert_tile(a, (void *)from, b, (void *)to, len)))
        }
    }
}

// Adds `depth` elements, `LANES` apart, to each of the first `width` lanes.
INLINE void add_squares(u32 type, const void *__restrict__ from, double *__restrict__ lanes,
                        u32 width, u32 depth) {
    for (u32 lane = threadIdx.x; lane < width; lane += blockDim.x) {
        double sum = lanes[lane];
        for (u32 row = 0; row < depth; row++) {
            double value = load(type, from, (u64)row * LANES + lane);
            sum += value * value;
        }
        lanes[lane] = sum;
    }
}

// Adds the square of element `i` to `lanes[i % LANES]`, in order. A block owns `BLOCK_LANES`.
KERNEL void sum_squares(const char *from, u32 type, u64 count, double *lanes) {
    enum { DEPTH = 8 };
    for (u64 lane = blockIdx.x * BLOCK_LANES; lane < LANES; lane += gridDim.x * BLOCK_LANES) {
        u64 at = lane;
        for (; at + (DEPTH - 1) * LANES + BLOCK_LANES <= count; at += DEPTH * LANES) {
            WITH_TYPE(t, type, add_squares(t, from + at * size_of(t), lanes + lane, BLOCK_LANES, DEPTH))
        }
        for (; at < count; at += LANES) {
            u32 width = count - at < BLOCK_LANES ? (u32)(count - at) : BLOCK_LANES;
            add_squares(type, from + at * size_of(type), lanes + lane, width, 1);
        }
    }
}

INLINE void adamw_tile(u32 type, void *__restrict__ params, const float *__restrict__ grads,
                       float *__restrict__ mean, float *__restrict__ variance, u32 len, Factors k) {
    for (u32 i = threadIdx.x; i < len; i += blockDim.x) {
        float g = grads[i] * k.grad_scale;
        float m = mean[i] + (g - mean[i]) * k.mean_rate;
        float v = variance[i] * k.beta2 + g * k.variance_rate * g;
        float denominator = sqrtf(v) * k.variance_correction + k.eps;
        store(type, params, i, load(type, params, i) * k.decay - k.step_size * m / denominator);
        mean[i] = m;
        variance[i] = v;
    }
}

KERNEL void adamw(char *params, u32 type, u64 count, const float *grads, float *mean,
                  float *variance, Factors k) {
    for (u64 at = (u64)blockIdx.x * TILE; at < count; at += (u64)gridDim.x * TILE) {
        WITH_TYPE(t, type, adamw_tile(t, params + at * size_of(t), grads + at, mean + at,
                                      variance + at, tile_len(count - at), k))
    }
}
