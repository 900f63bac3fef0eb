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
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define global(address) ((void *)(address))
INLINE unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }
INLINE float __uint_as_float(unsigned bits) { float value; memcpy(&value, &bits, 4); return value; }

#include "kernels.cu"

// In the order of `NAMES` in kernels.rs.
enum { CONVERT, SUM_SQUARES, ADAMW, ADD_PRODUCT, NOTHING };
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
                break;
            case ADD_PRODUCT:
                add_product(ARG(0, Product));
            }
        }
    }
}

#ifdef EVERY_THREAD
// As in kernels.rs.
typedef struct { u64 at, reach, len, alignment; _Bool writes; } Operand;

static Operand rows(u64 at, u64 count, u64 len, u64 pitch, u64 size, _Bool writes) {
    return (Operand){at, ((count - 1) * pitch + len) * size, count * len * size, size, writes};
}

// Reports each array that a launch touches.
void visit_operands(int kernel, Dim grid, void **arguments, void *list, void (*visit)(void *, Operand)) {
    if (kernel == CONVERT) {
        for (unsigned index = 0; index < grid.y && index < PIECES_MAX; index++) {
            Piece p = ARG(0, Batch).pieces[index];
            visit(list, rows(p.from, p.rows, p.len, p.from_pitch, size_of(p.from_type), 0));
            visit(list, rows(p.to, p.rows, p.len, p.to_pitch, size_of(p.to_type), 1));
        }
    } else if (kernel == SUM_SQUARES) {
        u64 count = ARG(2, u64);
        visit(list, rows(ARG(0, u64), 1, count, 0, size_of(ARG(1, u32)), 0));
        visit(list, rows(ARG(3, u64), 1, count < LANES ? count : LANES, 0, 8, 1));
    } else if (kernel == ADAMW) {
        u64 count = ARG(2, u64);
        visit(list, rows(ARG(0, u64), 1, count, 0, size_of(ARG(1, u32)), 1));
        for (int index = 3; index < 6; index++) visit(list, rows(ARG(index, u64), 1, count, 0, 4, index > 3));
    } else if (kernel == ADD_PRODUCT) {
        Product p = ARG(0, Product);
        u64 size = size_of(p.type);
        u64 last_left = (p.rows - 1) * p.left_steps[0] + (p.depth - 1) * p.left_steps[1];
        u64 last_right = (p.depth - 1) * p.right_steps[0] + (p.columns - 1) * p.right_steps[1];
        visit(list, rows(p.left, 1, last_left + 1, 0, size, 0));
        visit(list, rows(p.right, 1, last_right + 1, 0, size, 0));
        visit(list, rows(p.to, 1, p.rows * p.columns, 0, size, 1));
    }
}
#endif
