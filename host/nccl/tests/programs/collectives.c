/* Every call, out of place and in place, and every type and operator. */
#include "support.h"

enum { N = 1031, ALL = RANKS * N };

static void reductions(int rank, ncclComm_t comm, int* in, int* out) {
  fill(in, ALL, rank, 1);
  OK(ncclAllReduce(in, out, N, ncclInt32, ncclSum, comm, stream));
  CHECK(holds(out, N, 3, 3));

  fill(in, N, rank, 1);
  OK(ncclReduce(in, rank == 1 ? out : NULL, N, ncclInt32, ncclMax, 1, comm, stream));
  CHECK(rank != 1 || holds(out, N, 2, 1));

  int* own = in == out ? in + rank * N : out;
  fill(in, ALL, rank, 1);
  OK(ncclReduceScatter(in, own, N, ncclInt32, ncclAvg, comm, stream));
  CHECK(holds(own, N, 1 + rank * N, 1));
}

static void moves(int rank, ncclComm_t comm, int* in, int* out) {
  int *block_in = in == out ? out + rank * N : in, *block_out = in == out ? in + rank * N : out;
  fill(in, N, 100 * rank, 1);
  OK(ncclBroadcast(rank == 2 ? in : NULL, out, N, ncclInt32, 2, comm, stream));
  CHECK(holds(out, N, 200, 1));
  fill(out, N, rank, 2);
  OK(ncclBcast(out, N, ncclInt32, 1, comm, stream));
  CHECK(holds(out, N, 1, 2));

  fill(block_in, N, rank * N, 1);
  OK(ncclAllGather(block_in, out, N, ncclInt32, comm, stream));
  CHECK(holds(out, ALL, 0, 1));
  fill(block_in, N, 5 + rank * N, 1);
  OK(ncclGather(block_in, rank == 1 ? out : NULL, N, ncclInt32, 1, comm, stream));
  CHECK(rank != 1 || holds(out, ALL, 5, 1));

  fill(in, ALL, 7 * rank, 1);
  OK(ncclScatter(rank == 2 ? in : NULL, block_out, N, ncclInt32, 2, comm, stream));
  CHECK(holds(block_out, N, 14 + rank * N, 1));
  fill(in, ALL, rank * ALL, 1);
  OK(ncclAlltoAll(in, out, N, ncclInt32, comm, stream));
  for (int peer = 0; peer < RANKS; peer++) CHECK(holds(out + peer * N, N, peer * ALL + rank * N, 1));
}

static void sends(int rank, ncclComm_t comm, int* in, int* out) {
  int next = (rank + 1) % RANKS, previous = (rank + 2) % RANKS;
  fill(in, N, 50 * rank, 1);
  OK(ncclGroupStart());
  OK(ncclRecv(out, N, ncclInt32, previous, comm, stream));
  OK(ncclGroupStart());
  OK(ncclSend(in, N, ncclInt32, next, comm, stream));
  OK(ncclSend(NULL, 0, ncclInt32, next, comm, stream));
  OK(ncclSend(in, N, ncclInt32, rank, comm, stream));
  OK(ncclGroupEnd());
  OK(ncclRecv(NULL, 0, ncclInt32, previous, comm, stream));
  OK(ncclRecv(out + N, N, ncclInt32, rank, comm, stream));
  OK(ncclGroupEnd());
  CHECK(holds(out, N, 50 * previous, 1) && holds(out + N, N, 50 * rank, 1));
}

/* Ranks bring -1, 2 and 4, whose maximum tells signed from unsigned, and whose product tells the formats apart. */
static void types(int rank, ncclComm_t comm, void* buffer) {
  const struct {
    size_t size;
    uint64_t of_rank[RANKS], product;
    int greatest;
  } all[ncclNumTypes] = {
      [ncclInt8] = {1, {0xff, 2, 4}, 0xf8, 2},
      [ncclUint8] = {1, {0xff, 2, 4}, 0xf8, 0},
      [ncclInt32] = {4, {0xffffffff, 2, 4}, 0xfffffff8, 2},
      [ncclUint32] = {4, {0xffffffff, 2, 4}, 0xfffffff8, 0},
      [ncclInt64] = {8, {-1, 2, 4}, -8, 2},
      [ncclUint64] = {8, {-1, 2, 4}, -8, 0},
      [ncclFloat16] = {2, {0xbc00, 0x4000, 0x4400}, 0xc800, 2},
      [ncclFloat32] = {4, {0xbf800000, 0x40000000, 0x40800000}, 0xc1000000, 2},
      [ncclFloat64] = {8, {0xbffull << 52, 0x400ull << 52, 0x401ull << 52}, 0xc02ull << 52, 2},
      [ncclBfloat16] = {2, {0xbf80, 0x4000, 0x4080}, 0xc100, 2},
      [ncclFloat8e4m3] = {1, {0xb8, 0x40, 0x48}, 0xd0, 2},
      [ncclFloat8e5m2] = {1, {0xbc, 0x40, 0x44}, 0xc8, 2},
  };
  const ncclRedOp_t ops[] = {ncclProd, ncclMax, ncclMin};
  for (int type = 0; type < ncclNumTypes; type++) {
    const uint64_t* of_rank = all[type].of_rank;
    uint64_t right[] = {all[type].product, of_rank[all[type].greatest], of_rank[all[type].greatest ? 0 : 1]};
    for (int op = 0; op < 3; op++) {
      uint64_t found = 0;
      store(buffer, &of_rank[rank], all[type].size);
      OK(ncclAllReduce(buffer, buffer, 1, type, ops[op], comm, stream));
      load(&found, buffer, all[type].size);
      CHECK(found == right[op]);
    }
  }
}

static void scaled_sums(int rank, ncclComm_t comm, int* in, int* out) {
  ncclRedOp_t op;
  int scalar = rank + 1, *resident = in + N;
  fill(in, N, 1, 1);
  OK(ncclRedOpCreatePreMulSum(&op, &scalar, ncclInt32, ncclScalarHostImmediate, comm));
  scalar = 0;
  OK(ncclGroupStart());
  OK(ncclAllReduce(in, out, N, ncclInt32, op, comm, stream));
  OK(ncclRedOpDestroy(op, comm));
  OK(ncclGroupEnd());
  CHECK(holds(out, N, 6, 6));

  OK(ncclRedOpCreatePreMulSum(&op, resident, ncclInt32, ncclScalarDevice, comm));
  fill(resident, 1, 10 * rank, 0);
  OK(ncclAllReduce(in, out, N, ncclInt32, op, comm, stream));
  CHECK(holds(out, N, 30, 30));
  if (!on_gpus) return;

  void *graph, *replay;
  DRIVER(cuStreamBeginCapture_v2, (cudaStream_t, int), stream, 1);
  OK(ncclAllReduce(in, out, N, ncclInt32, op, comm, stream));
  DRIVER(cuStreamEndCapture, (cudaStream_t, void**), stream, &graph);
  DRIVER(cuGraphInstantiateWithFlags, (void**, void*, uint64_t), &replay, graph, 0);
  for (int factor = 2; factor < 4; factor++) {
    fill(resident, 1, factor, 0);
    DRIVER(cuGraphLaunch, (void*, cudaStream_t), replay, stream);
    CHECK(holds(out, N, 3 * factor, 3 * factor));
  }
}

static float simulated(ncclComm_t comm, int* buffer, size_t count, int calls) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  while (calls--) OK(ncclAllReduce(buffer, buffer, count, ncclInt32, ncclSum, comm, stream));
  OK(ncclGroupSimulateEnd(&info));
  return info.estimatedTime;
}

/* One rank does this alone, so a call that ran would never end. */
static void simulations(ncclComm_t comm, int* buffer) {
  float small = simulated(comm, buffer, 1, 1), large = simulated(comm, buffer, 1 << 28, 1);
  CHECK(small > 0.01f && small < 1000);
  /* A gibibyte moves at between 0.1 and 1,000 GB/s. */
  CHECK(large > 1e3f && large < 1e7f);
  CHECK(simulated(comm, buffer, 1, 2) == 2 * small && simulated(comm, buffer, 1, 0) == 0);
}

static void each_rank(int rank) {
  int *in = integers(ALL), *out = integers(ALL);
  void* handle;
  ncclWindow_t window;
  ncclComm_t comm = join(rank);
  OK(ncclCommRegister(comm, in, ALL * sizeof(int), &handle));
  OK(ncclCommWindowRegister(comm, out, ALL * sizeof(int), &window, NCCL_WIN_COLL_SYMMETRIC));
  CHECK((window != NULL) == on_gpus);
  reductions(rank, comm, in, out);
  reductions(rank, comm, in, in);
  moves(rank, comm, in, out);
  moves(rank, comm, in, in);
  sends(rank, comm, in, out);
  types(rank, comm, in);
  scaled_sums(rank, comm, in, out);
  if (rank == 2) simulations(comm, in);
  if (rank == 1) OK(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, stream));
  check_sum(comm, in, 1, 3);
  OK(ncclCommDeregister(comm, handle));
  OK(ncclCommWindowDeregister(comm, window));
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(comm));
  OK(ncclMemFree(in));
  OK(ncclMemFree(out));
}

int main(int count, char** arguments) {
  set_up(arguments);
  on_ranks(each_rank);
}
