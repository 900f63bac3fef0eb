// Every kernel of the CUDA backend. After a change, run `.ci/steps/kernels.sh --write`.
//
// This is the part of CUDA that is also C, so the driver double compiles the same file. There are
// no barriers or atomics, and no result depends on the launch geometry. Multiplications and
// additions are never fused, which keeps results equal to the host backend's, bit for bit.

#ifndef KERNEL
#define KERNEL extern "C" __global__
#define INLINE static __device__ __forceinline__
#define ALIGNED(bytes) __align__(bytes)
// Tells the compiler that an address is not in shared or local memory.
#define global(address) __cvta_global_to_generic(address)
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

typedef struct {
    u64 to, left, right, rows, columns, depth, left_steps[2], right_steps[2];
    u32 type;
    float scale;
} Product;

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

// What one instruction loads or stores: 16 bytes at the most.
typedef struct ALIGNED(16) { u32 words[4]; } Wide;
typedef struct ALIGNED(8) { u32 words[2]; } Narrow;

// A vector is `width` neighbouring elements, which are 2, 4, 8 or 16 bytes in all. It is aligned to
// its size in memory, and lies at the start of a `Wide` in registers.
INLINE Wide load_vector(u32 type, u32 width, const void *array, u32 index) {
    Wide vector = {{0, 0, 0, 0}};
    u64 bytes = width * size_of(type);
    if (bytes == 16) vector = ((const Wide *)array)[index];
    if (bytes == 8) {
        Narrow narrow = ((const Narrow *)array)[index];
        vector.words[0] = narrow.words[0];
        vector.words[1] = narrow.words[1];
    }
    if (bytes == 4) vector.words[0] = ((const u32 *)array)[index];
    if (bytes == 2) vector.words[0] = ((const u16 *)array)[index];
    return vector;
}

INLINE void store_vector(u32 type, u32 width, void *array, u32 index, Wide vector) {
    Narrow narrow = {{vector.words[0], vector.words[1]}};
    u64 bytes = width * size_of(type);
    if (bytes == 16) ((Wide *)array)[index] = vector;
    if (bytes == 8) ((Narrow *)array)[index] = narrow;
    if (bytes == 4) ((u32 *)array)[index] = vector.words[0];
    if (bytes == 2) ((u16 *)array)[index] = (u16)vector.words[0];
}

INLINE float get(u32 type, Wide vector, u32 element) {
    if (type == F32) return __uint_as_float(vector.words[element]);
    u32 half = vector.words[element / 2] >> element % 2 * 16 & 0xffff;
    return type == BF16 ? widen_bf16(half) : widen_f16(half);
}

// Sets an element that is still zero.
INLINE void put(u32 type, Wide *vector, u32 element, float value) {
    if (type == F32) {
        vector->words[element] = __float_as_uint(value);
    } else {
        u32 half = type == BF16 ? narrow_bf16(value) : narrow_f16(value);
        vector->words[element / 2] |= half << element % 2 * 16;
    }
}

INLINE int is_aligned(const void *array, u32 type, u32 width) {
    return (u64)array % (width * size_of(type)) == 0;
}

INLINE u32 tile_len(u64 remaining) { return remaining < TILE ? (u32)remaining : TILE; }

// Runs `call` with `name` as a constant equal to `type`, so that inner loops test no types.
#define WITH_TYPE(name, type, call)                      \
    switch (type) {                                      \
    case F32: { const u32 name = F32; call; } break;     \
    case BF16: { const u32 name = BF16; call; } break;   \
    default: { const u32 name = F16; call; }             \
    }

// Converts vectors `start` to `end`. A thread issues `DEPTH` loads before it uses any of them,
// because a GPU reaches its memory's speed only with megabytes in flight.
INLINE void convert_vectors(u32 from_type, const void *__restrict__ from, u32 to_type,
                            void *__restrict__ to, u32 width, u32 start, u32 end, int accumulate,
                            float scale) {
    enum { DEPTH = 4 };
#pragma unroll 1
    for (u32 first = start + threadIdx.x; first < end; first += DEPTH * blockDim.x) {
        Wide terms[DEPTH], sums[DEPTH];
#pragma unroll
        for (u32 k = 0; k < DEPTH; k++) {
            u32 index = first + k * blockDim.x;
            if (index < end) terms[k] = load_vector(from_type, width, from, index);
            if (index < end && accumulate) sums[k] = load_vector(F32, width, to, index);
        }
#pragma unroll
        for (u32 k = 0; k < DEPTH; k++) {
            u32 index = first + k * blockDim.x;
            if (index >= end) continue;
            Wide result = {{0, 0, 0, 0}};
            if (from_type == to_type && !accumulate) {
                result = terms[k];
            } else {
#pragma unroll
                for (u32 i = 0; i < width; i++) {
                    float value = get(from_type, terms[k], i);
                    put(to_type, &result, i, accumulate ? get(F32, sums[k], i) + scale * value : value);
                }
            }
            store_vector(to_type, width, to, index, result);
        }
    }
}

// Takes as much as it can in vectors that give the wider side 16 bytes, and the rest one by one.
INLINE void convert_tile(u32 from_type, const void *from, u32 to_type, void *to, u32 len,
                         int accumulate, float scale) {
    const u32 width = from_type == F32 || to_type == F32 ? 4 : 8;
    int has_vectors = is_aligned(from, from_type, width) && is_aligned(to, to_type, width);
    u32 vectors = has_vectors ? len / width : 0;
    convert_vectors(from_type, from, to_type, to, width, 0, vectors, accumulate, scale);
    convert_vectors(from_type, from, to_type, to, 1, vectors * width, len, accumulate, scale);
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
            WITH_TYPE(a, piece.from_type, convert_tile(a, global(from), F32, global(to), len, 1, scale))
        } else {
            WITH_TYPE(a, piece.from_type,
                      WITH_TYPE(b, piece.to_type, convert_tile(a, global(from), b, global(to), len, 0, 0)))
        }
    }
}

// Adds `depth` elements, `LANES` apart, to each of the first `width` lanes.
INLINE void add_squares(u32 type, const void *__restrict__ from, double *__restrict__ lanes,
                        u32 width, u32 depth) {
    for (u32 lane = threadIdx.x; lane < width; lane += blockDim.x) {
        double sum = lanes[lane];
        for (u32 row = 0; row < depth; row++) {
            double value = get(type, load_vector(type, 1, from, row * LANES + lane), 0);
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

INLINE void adamw_vectors(u32 type, void *__restrict__ params, const float *__restrict__ grads,
                          float *__restrict__ mean, float *__restrict__ variance, u32 width,
                          u32 start, u32 end, Factors k) {
#pragma unroll 1
    for (u32 index = start + threadIdx.x; index < end; index += blockDim.x) {
        Wide p = load_vector(type, width, params, index), g = load_vector(F32, width, grads, index);
        Wide m = load_vector(F32, width, mean, index), v = load_vector(F32, width, variance, index);
        Wide new_p = {{0, 0, 0, 0}}, new_m = new_p, new_v = new_p;
#pragma unroll
        for (u32 i = 0; i < width; i++) {
            float grad = get(F32, g, i) * k.grad_scale;
            float first = get(F32, m, i) + (grad - get(F32, m, i)) * k.mean_rate;
            float second = get(F32, v, i) * k.beta2 + grad * k.variance_rate * grad;
            float denominator = sqrtf(second) * k.variance_correction + k.eps;
            put(type, &new_p, i, get(type, p, i) * k.decay - k.step_size * first / denominator);
            put(F32, &new_m, i, first);
            put(F32, &new_v, i, second);
        }
        store_vector(type, width, params, index, new_p);
        store_vector(F32, width, mean, index, new_m);
        store_vector(F32, width, variance, index, new_v);
    }
}

INLINE void adamw_tile(u32 type, void *params, const float *grads, float *mean, float *variance,
                       u32 len, Factors k) {
    int has_vectors = is_aligned(params, type, 4) && is_aligned(grads, F32, 4) &&
                      is_aligned(mean, F32, 4) && is_aligned(variance, F32, 4);
    u32 vectors = has_vectors ? len / 4 : 0;
    adamw_vectors(type, params, grads, mean, variance, 4, 0, vectors, k);
    adamw_vectors(type, params, grads, mean, variance, 1, vectors * 4, len, k);
}

KERNEL void adamw(char *params, u32 type, u64 count, const float *grads, float *mean,
                  float *variance, Factors k) {
    for (u64 at = (u64)blockIdx.x * TILE; at < count; at += (u64)gridDim.x * TILE) {
        WITH_TYPE(t, type, adamw_tile(t, params + at * size_of(t), grads + at, mean + at,
                                      variance + at, tile_len(count - at), k))
    }
}

INLINE float load_element(u32 type, u64 array, u64 index) {
    return get(type, load_vector(type, 1, global(array + index * size_of(type)), 0), 0);
}

// A thread sums one element at a time, over the depth in order.
INLINE void add_product_tile(u32 type, Product p, u64 row, u64 first, u32 len) {
    for (u64 column = first + threadIdx.x; column < first + len; column += blockDim.x) {
        u64 left = row * p.left_steps[0], right = column * p.right_steps[1];
        float sum = 0.0f;
        for (u64 k = 0; k < p.depth; k++) {
            sum += load_element(type, p.left, left) * load_element(type, p.right, right);
            left += p.left_steps[1];
            right += p.right_steps[0];
        }
        u64 index = row * p.columns + column;
        Wide result = {{0, 0, 0, 0}};
        put(type, &result, 0, load_element(type, p.to, index) + p.scale * sum);
        store_vector(type, 1, global(p.to + index * size_of(type)), 0, result);
    }
}

// `to += scale * left * right`, for matrices.
KERNEL void add_product(const Product p) {
    u64 tiles_per_row = (p.columns + TILE - 1) / TILE;
    for (u64 tile = blockIdx.x; tile < p.rows * tiles_per_row; tile += gridDim.x) {
        u64 row = tile / tiles_per_row, first = tile % tiles_per_row * TILE;
        WITH_TYPE(t, p.type, add_product_tile(t, p, row, first, tile_len(p.columns - first)))
    }
}

// Between two copies of one stream, it lets another stream have the copy engine.
KERNEL void nothing(void) {}
