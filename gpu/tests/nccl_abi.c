// What src/collectives/nccl/library.rs assumes, put to the real nccl.h by .ci/steps/kernels.sh.

#include <stddef.h>
#include <nccl.h>

#define HOLDS(claim) _Static_assert(claim, #claim)
#define RETURNS(result, name, ...) \
    HOLDS(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)))
#define TAKES(name, ...) RETURNS(ncclResult_t, name, __VA_ARGS__)
#define BUFFERS const void *, void *, size_t, ncclDataType_t

TAKES(ncclGetVersion, int *);
TAKES(ncclGetUniqueId, ncclUniqueId *);
TAKES(ncclCommInitRankConfig, ncclComm_t *, int, ncclUniqueId, int, ncclConfig_t *);
TAKES(ncclCommGetAsyncError, ncclComm_t, ncclResult_t *);
TAKES(ncclCommFinalize, ncclComm_t);
TAKES(ncclCommDestroy, ncclComm_t);
TAKES(ncclCommAbort, ncclComm_t);
TAKES(ncclAllGather, BUFFERS, ncclComm_t, cudaStream_t);
TAKES(ncclReduceScatter, BUFFERS, ncclRedOp_t, ncclComm_t, cudaStream_t);
TAKES(ncclAllReduce, BUFFERS, ncclRedOp_t, ncclComm_t, cudaStream_t);
TAKES(ncclBroadcast, BUFFERS, int, ncclComm_t, cudaStream_t);
RETURNS(const char *, ncclGetErrorString, ncclResult_t);

HOLDS(sizeof(ncclResult_t) == 4 && sizeof(ncclDataType_t) == 4 && sizeof(ncclRedOp_t) == 4);
HOLDS(ncclSuccess == 0 && ncclInProgress == 7);
HOLDS(ncclUint8 == 1 && ncclFloat32 == 7 && ncclSum == 0);
HOLDS(sizeof(ncclUniqueId) == 128 && _Alignof(ncclUniqueId) == 1);
HOLDS(offsetof(ncclConfig_t, magic) == 8 && offsetof(ncclConfig_t, version) == 12);
HOLDS(offsetof(ncclConfig_t, blocking) == 16 && offsetof(ncclConfig_t, netName) == 32);
HOLDS(NCCL_CONFIG_UNDEF_INT == INT_MIN && NCCL_VERSION(2, 17, 0) == 21700);
