/* Every way to make a communicator. */
#include "support.h"

static void check_shape(ncclComm_t comm, int rank, int ranks) {
  int found;
  OK(ncclCommUserRank(comm, &found));
  CHECK(found == rank);
  OK(ncclCommCount(comm, &found));
  CHECK(found == ranks);
}

static void split_and_shrink(int rank) {
  int *buffer = integers(9), excluded = 0, device;
  ncclComm_t parent, reversed, pair, rest;
  ncclUniqueId ids[2] = {share_id(rank), share_id(rank)};
  OK(ncclCommInitRankScalable(&parent, RANKS, rank, 2, ids, NULL));
  OK(ncclCommCuDevice(parent, &device));
  CHECK(device == (on_gpus ? rank : 0));

  OK(ncclCommSplit(parent, 7, 1 - rank, &reversed, NULL));
  check_shape(reversed, 2 - rank, 3);
  OK(ncclCommSplit(parent, rank == 1 ? NCCL_SPLIT_NOCOLOR : 0, 0, &pair, NULL));
  CHECK((pair == NULL) == (rank == 1));
  if (pair) check_sum(pair, buffer, rank + 1, 4);
  meet();
  OK(ncclCommAbort(pair));

  if (rank != excluded) {
    OK(ncclCommShrink(parent, &excluded, 1, &rest, NULL, NCCL_SHRINK_DEFAULT));
    check_shape(rest, rank - 1, 2);
    check_sum(rest, buffer, rank, 3);
    OK(ncclCommDestroy(rest));
  }
  meet();
  check_sum(parent, buffer, rank, 3);
  OK(ncclCommAbort(parent));
  check_sum(reversed, buffer, 2, 6);
  OK(ncclCommDestroy(reversed));
}

static void without_blocking(int rank) {
  int* buffer = integers(9);
  ncclComm_t comm, child;
  ncclResult_t state;
  ncclUniqueId id = share_id(rank);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.maxCTAs = 2;
  config.netName = "Socket";
  if (rank == 2) meet();
  CHECK(ncclCommInitRankConfig(&comm, RANKS, id, rank, &config) == ncclInProgress);
  if (rank != 2) {
    OK(ncclCommGetAsyncError(comm, &state));
    CHECK(state == ncclInProgress);
    FAILS(ncclBcast(buffer, 1, ncclInt, 0, comm, stream), ncclInvalidArgument, "still in progress");
    meet();
  }
  OK(await_other(comm, ncclInProgress));
  CHECK(ncclCommSplit(comm, 0, rank, &child, NULL) == ncclInProgress);
  OK(await_other(comm, ncclInProgress));
  OK(await_other(child, ncclInProgress));
  meet();
  check_sum(child, buffer, rank, 3);
  CHECK(ncclCommFinalize(child) == ncclInProgress);
  OK(await_other(child, ncclInProgress));
  FAILS(ncclBcast(buffer, 1, ncclInt, 0, child, stream), ncclInvalidUsage, "finalized");
  OK(ncclCommDestroy(child));
  OK(ncclCommDestroy(comm));
}

static void* current_context(void) {
  void* context = NULL;
  if (on_gpus) DRIVER(cuCtxGetCurrent, (void**), &context);
  return context;
}

static void from_one_thread(int with_id) {
  ncclComm_t comms[RANKS], children[RANKS];
  cudaStream_t streams[RANKS];
  ncclUniqueId id;
  int* buffers[RANKS];
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  for (int rank = RANKS - 1; rank >= 0; rank--) {
    use_device(rank);
    streams[rank] = stream;
    fill(buffers[rank] = integers(18), 18, rank, 1);
    if (with_id) OK(ncclCommInitRank(&comms[rank], RANKS, id, rank));
  }
  void* context = current_context();
  OK(ncclGroupEnd());
  if (!with_id) OK(ncclCommInitAll(comms, RANKS, NULL));

  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) OK(ncclCommSplit(comms[rank], 0, 0, &children[rank], NULL));
  ncclResult_t state;
  OK(ncclCommGetAsyncError(comms[0], &state));
  OK(state);
  OK(ncclGroupEnd());
  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) {
    OK(ncclAllReduce(buffers[rank], buffers[rank], 9, ncclInt, ncclSum, comms[rank], streams[rank]));
    OK(ncclAllReduce(buffers[rank] + 9, buffers[rank] + 9, 9, ncclInt, ncclSum, children[rank], streams[rank]));
  }
  OK(ncclGroupEnd());
  for (int rank = 0; rank < RANKS; rank++) {
    OK(ncclCommDestroy(comms[rank]));
    OK(ncclCommDestroy(children[rank]));
  }
  CHECK(current_context() == context);
  for (int rank = 0; rank < RANKS; rank++) {
    use_device(rank);
    CHECK(holds(buffers[rank], 18, 3, 3));
  }
}

int main(int count, char** arguments) {
  set_up(arguments);
  on_ranks(split_and_shrink);
  on_ranks(without_blocking);
  if (as_processes) return 0;
  from_one_thread(0);
  from_one_thread(1);
}
