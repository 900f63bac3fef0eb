// Runs kernels.cu on the CPU. With EVERY_THREAD it visits each thread of the grid that was asked
// for. With WHOLE_BLOCKS one thread does a block's work, which the compiler can vectorise.

#include <math.h>
#include <string.h>

typedef struct { unsigned x, y; } Dim;
static _Thread_local Dim blockIdx, gridDim;

#ifdef EVERY_THREAD
static _Thread_local Dim threadIdx, blockDim;
#define RUN run_every_thread
#define EACH_THREAD(threads) for (blockDim.x = threadIdx.x = threads; threadIdx.x-- > 0;)
#else
static const Dim threadIdx = {0, 0}, blockDim = {1, 1};
#define RUN run_whole_blocks
#define EACH_THREAD(threads) (void)threads;
#endif

#define KERNEL static
#define INLINE static inline __attribute__((always_inline))
INLINE unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }
INLINE float __uint_as_float(unsigned bits) { float value; memcpy(&value, &bits, 4); return value; }

#include "kernels.cu"

// In the order of `NAMES` in kernels.rs.
enum { CONVERT, SUM_SQUARES, ADAMW };
#define ARG(index, type) (*(type *)arguments[index])

// Blocks and threads run last to first, since a kernel may not count on any order.
void RUN(int kernel, Dim grid, unsigned threads, void **arguments) {
    gridDim = grid;
    for (blockIdx.y = grid.y; blockIdx.y-- > 0;) {
        for (blockIdx.x = grid.x; blockIdx.x-- > 0;) {
            EACH_THREAD(threads) switch (kernel) {
            case CONVERT:
                convert(ARG(0, Batch), ARG(1, u32), ARG(2, float));
                break;
            case SUM_SQUARES:
                sum_squares(ARG(0, char *), ARG(1, u32), ARG(2, u64), ARG(3, double *));
                break;
            case ADAMW:
                adamw(ARG(0, char *), ARG(1, u32), ARG(2, u64), ARG(3, float *), ARG(4, float *),
                      ARG(5, float *), ARG(6, Factors));
            }
        }
    }
}

#ifdef EVERY_THREAD
// Reports each array that a launch touches, as its address, its length and its element's size.
void visit_operands(int kernel, Dim grid, void **arguments, void *list,
                    void (*visit)(void *, u64, u64, u64)) {
    if (kernel == CONVERT) {
        for (unsigned index = 0; index < grid.y && index < PIECES_MAX; index++) {
            Piece p = ARG(0, Batch).pieces[index];
            visit(list, p.from, (p.rows - 1) * p.from_pitch + p.len, size_of(p.from_type));
            visit(list, p.to, (p.rows - 1) * p.to_pitch + p.len, size_of(p.to_type));
        }
        return;
    }
    u64 count = ARG(2, u64);
    visit(list, ARG(0, u64), count, size_of(ARG(1, u32)));
    if (kernel == SUM_SQUARES) visit(list, ARG(3, u64), count < LANES ? count : LANES, 8);
    for (int index = 3; kernel == ADAMW && index < 6; index++) visit(list, ARG(index, u64), count, 4);
}
#endif
