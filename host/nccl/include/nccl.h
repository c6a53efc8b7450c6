/* Roundel's header for NCCL's C interface. Licensed under MIT or Apache-2.0.
 *
 * With a GPU, buffers are device memory, and a call returns once it is enqueued on its stream. With none they are
 * host memory, the stream is ignored, and a call has finished when it returns. Counts are in elements.
 */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* Programs rely on this header to bring in CUDA's, where there are any. */
#if defined(__has_include)
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#define ROUNDEL_HAS_CUDA_RUNTIME 1
#endif
#if defined(__cplusplus) && __has_include(<cuda_fp8.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif
#endif
#ifndef ROUNDEL_HAS_CUDA_RUNTIME
typedef struct CUstream_st* cudaStream_t;
#endif

#define ROUNDEL_NCCL 1

/* The last version before NCCL's device interface, which Roundel lacks. */
#define NCCL_MAJOR 2
#define NCCL_MINOR 27
#define NCCL_PATCH 0
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 22700
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) > 2 || (minor) > 8 ? 10000 : 1000) + (minor) * 100 + (patch))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ncclComm* ncclComm_t;
typedef struct ncclWindow* ncclWindow_t;
#define NCCL_COMM_NULL NULL

/* It holds the job's secret. */
#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclSystemError = 2,
  ncclInternalError = 3,
  ncclInvalidArgument = 4, /* Nothing was sent. */
  ncclInvalidUsage = 5,    /* Also when ranks disagree, and from a function that Roundel lacks. */
  ncclRemoteError = 6,     /* A rank has exited, aborted or fallen silent. */
  ncclInProgress = 7,
  ncclTimeout = 8,         /* Never returned: a timeout is a remote error. */
  ncclNumResults = 9
} ncclResult_t;

typedef enum {
  ncclInt8 = 0,
  ncclUint8 = 1,
  ncclInt32 = 2,
  ncclUint32 = 3,
  ncclInt64 = 4,
  ncclUint64 = 5,
  ncclFloat16 = 6,
  ncclFloat32 = 7,
  ncclFloat64 = 8,
  ncclBfloat16 = 9,
  ncclFloat8e4m3 = 10,
  ncclFloat8e5m2 = 11,
  ncclNumTypes = 12,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

/* Values from ncclNumOps on are made by ncclRedOpCreatePreMulSum and roundelRedOpCreate. */
typedef enum {
  ncclSum = 0,
  ncclProd = 1,
  ncclMax = 2,
  ncclMin = 3,
  ncclAvg = 4,
  ncclNumOps = 5,
  ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

typedef enum {
  ncclScalarDevice = 0,       /* Read when each call runs. */
  ncclScalarHostImmediate = 1 /* Read when the operator is made. */
} ncclScalarResidence_t;

/* Start from NCCL_CONFIG_INITIALIZER. The fields with no comment have no effect. */
typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int blocking; /* With 0, starting, splitting, shrinking and finalizing return ncclInProgress. */
  int cgaClusterSize;
  int minCTAs; /* The fewest channels for a collective. */
  int maxCTAs; /* The most channels for a call. */
  const char* netName; /* "Socket" opens no RDMA device; "IB" is the default. */
  int splitShare;
  int trafficClass;
  const char* commName;
  int collnetEnable;
  int CTAPolicy;
  int shrinkShare;
  int nvlsCTAs;
} ncclConfig_t;

#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_CONFIG_INITIALIZER                                                                     \
  { sizeof(ncclConfig_t), 0xcafebeef, NCCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, \
    INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN }
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1

/* Starting. A rank takes the thread's current GPU. One thread starts several ranks within a group. */

/* This process must live until all ranks have joined. */
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config);
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int ranks, int rank, int idCount, ncclUniqueId* ids,
                                      ncclConfig_t* config);
/* All ranks in this process. With no list, rank i takes GPU i. */
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ranks, const int* devices);

/* Ranks of one colour get a communicator, ordered by key. With no config it has its parent's. */
#define NCCL_SPLIT_NOCOLOR -1
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* child, ncclConfig_t* config);

/* Only the ranks that stay call it. The parent must still be destroyed or aborted. */
#define NCCL_SHRINK_DEFAULT 0 /* The parent is healthy, and works on. */
#define NCCL_SHRINK_ABORT 1   /* The parent may have failed, and ends on every rank. */
ncclResult_t ncclCommShrink(ncclComm_t parent, int* excluded, int excludedCount, ncclComm_t* child,
                            ncclConfig_t* config, int flags);

/* Ending. Each accepts a null communicator. */

/* Waits for the rank's calls, after which it takes no more. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);
/* Waits and frees. It returns a fault that the program has not yet been told of. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);
/* From any thread, at any time: ends the rank's calls, and frees it. */
ncclResult_t ncclCommAbort(ncclComm_t comm);

/* Queries. */

ncclResult_t ncclGetVersion(int* version);
ncclResult_t ncclCommCount(const ncclComm_t comm, int* ranks);
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank);
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device);
/* A call that fails on a GPU holds its stream, and in the end fails its context. To go on, poll this while you wait for
 * the stream, and abort or shrink on an error. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state);
const char* ncclGetErrorString(ncclResult_t result);
/* The cause in full; comm may be null. The text lasts until this thread asks again. */
const char* ncclGetLastError(ncclComm_t comm);

/* Collectives. Buffers may overlap only as the comments say. */

/* In place if input == output. Only the root needs ncclReduce's output, and ncclBroadcast's input. */
ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream);

/* The output has count elements from each rank. In place if input == output + rank * count. */
ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream);
ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream);

/* The input has count elements for each rank. In place if output == input + rank * count. */
ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclScatter(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream);

/* Both have count elements for each rank. If they overlap, the input is copied first. */
ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream);

/* These match in order for each pair of ranks. Those that depend on each other need a group. */
ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);

/* Groups nest, and the outermost end runs them. If any call was refused, none runs. */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

/* A sum of each rank's input times its own scalar, for one communicator and type. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
/* Roundel's own: the reduction with this name in a plugin of ROUNDEL_PLUGINS. For structs, give a type of their size. */
ncclResult_t roundelRedOpCreate(ncclRedOp_t* op, const char* name, ncclDataType_t type, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* Roundel's own: reductions with a summation, a codec or an epilogue, as docs/stages.md describes them. Names match in
   any case, and NULL is none. The structs are read before the call returns; the tensors are like its other buffers. */
typedef struct {
  const char* name;
  void* tensor;
  size_t count;
  int type;
  float scalar;
} roundelOperand_t;
#define ROUNDEL_TENSOR(name, tensor, count, type) { name, (void*)(tensor), count, type, 0 }
#define ROUNDEL_SCALAR(name, value) { name, NULL, 0, -1, value }
typedef struct {
  size_t size;
  const char* summation;
  const char* codec;
  const char* epilogue;
  size_t rowLength;
  const roundelOperand_t* operands;
  size_t operandCount;
} roundelStages_t;
#define ROUNDEL_STAGES_INITIALIZER { sizeof(roundelStages_t), NULL, NULL, NULL, 0, NULL, 0 }
ncclResult_t roundelAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                              ncclComm_t comm, cudaStream_t stream, const roundelStages_t* stages);
ncclResult_t roundelReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                  ncclComm_t comm, cudaStream_t stream, const roundelStages_t* stages);
ncclResult_t roundelReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                           ncclComm_t comm, cudaStream_t stream, const roundelStages_t* stages);
/* Sums this rank's own pieces by the tree of the invariant summation. No other rank takes part, and no group defers it. */
ncclResult_t roundelInvariantSum(const void* const* pieces, size_t pieceCount, void* output, size_t count,
                                 ncclDataType_t type, ncclComm_t comm, cudaStream_t stream);

/* Memory of the current GPU, or with none of the host. The GPUs of a node read and write it in place, unregistered.
   They do so with cuMemCreate's memory too, while it is registered. Ranks need not all register. */
ncclResult_t ncclMemAlloc(void** start, size_t bytes);
ncclResult_t ncclMemFree(void* start);
ncclResult_t ncclCommRegister(const ncclComm_t comm, void* start, size_t bytes, void** handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void* handle);
/* A window is a registration. It is NULL if the memory cannot be shared. */
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* start, size_t bytes, ncclWindow_t* window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void** start);

/* Ends a group without running it, and gives the time that the planner expects of it, in microseconds. */
typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  float estimatedTime;
} ncclSimInfo_t;
#define NCCL_SIM_INFO_INITIALIZER { sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, -1.0f }
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* info);

#ifdef __cplusplus
}
#endif

#endif
