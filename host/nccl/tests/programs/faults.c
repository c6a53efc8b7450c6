/* Wrong arguments, disagreement, aborts and deaths. */
#include "support.h"

static void wrong_arguments(void) {
  ncclComm_t comm, other;
  ncclUniqueId id = {{0}};
  ncclRedOp_t op;
  ncclConfig_t config = {0};
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  int version, one = 1;
  use_device(0);
  int* buffer = integers(9);
  OK(ncclGetVersion(&version));
  CHECK(version == NCCL_VERSION_CODE && version == NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH));
  CHECK(!*ncclGetLastError(NULL) && strstr(ncclGetErrorString(-1), "unknown"));
  FAILS(ncclCommInitRank(&comm, 1, id, 0), ncclInvalidArgument, "id");
  OK(ncclGetUniqueId(&id));
  FAILS(ncclCommInitRank(&comm, 2, id, 2), ncclInvalidArgument, "rank 2 is out of range");
  FAILS(ncclCommInitRank(&comm, 5000, id, 0), ncclInvalidArgument, "not 5000");
  CHECK(comm == NULL);
  FAILS(ncclCommInitRank(NULL, 1, id, 0), ncclInvalidArgument, "null");
  FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "INITIALIZER");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group");

  /* A config of 2.14 has padding where later ones have fields. */
  config = (ncclConfig_t){24, 0xcafebeef, 21400, 1, -7, -7, -7, (const char*)1};
  OK(ncclCommInitRankConfig(&comm, 1, id, 0, &config));
  OK(ncclCommInitAll(&other, 1, NULL));
  FAILS(ncclAllReduce(buffer, buffer, 1, 12, ncclSum, comm, stream), ncclInvalidArgument, "ncclAllReduce: 12 is not");
  FAILS(ncclAllReduce(NULL, buffer, 1, ncclInt, ncclSum, comm, stream), ncclInvalidArgument, "input is a null");
  FAILS(ncclAllReduce(buffer, buffer + 1, 2, ncclInt, ncclSum, comm, stream), ncclInvalidArgument, "overlap");
  FAILS(ncclAllGather(buffer, buffer, -1, ncclInt, comm, stream), ncclInvalidArgument, "more than memory");
  FAILS(ncclBcast(buffer, 1, ncclInt, -1, comm, stream), ncclInvalidArgument, "root -1");
  FAILS(ncclBcast(buffer, 1, ncclInt, 0, NULL, stream), ncclInvalidArgument, "communicator is null");
  FAILS(ncclSend(buffer, 1, ncclInt, 0, comm, stream), ncclInvalidUsage, "send to itself");
  OK(ncclRedOpCreatePreMulSum(&op, &one, ncclInt, ncclScalarHostImmediate, comm));
  FAILS(ncclAllReduce(buffer, buffer, 1, ncclFloat, op, comm, stream), ncclInvalidArgument, "made for int32");
  FAILS(ncclAllReduce(buffer, buffer, 1, ncclInt, op, other, stream), ncclInvalidArgument, "not an operator");
  FAILS(ncclRedOpDestroy(ncclSum, comm), ncclInvalidArgument, "not an operator");
  FAILS(ncclMemFree(buffer + 1), ncclInvalidArgument, "not from ncclMemAlloc");

  fill(buffer, 2, 0, 1);
  OK(ncclGroupStart());
  OK(ncclBroadcast(buffer, buffer + 1, 1, ncclInt, 0, comm, stream));
  CHECK(ncclRecv(buffer, 1, ncclInt, 1, comm, stream) == ncclInvalidArgument);
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "peer 1");
  OK(ncclGroupStart());
  OK(ncclBroadcast(buffer, buffer + 1, 1, ncclInt, 0, comm, stream));
  info.magic = 0;
  FAILS(ncclGroupSimulateEnd(&info), ncclInvalidArgument, "NCCL_SIM_INFO_INITIALIZER");
  CHECK(holds(buffer, 2, 0, 1));

  check_sum(comm, buffer, 4, 4);
  OK(ncclCommDestroy(other));
  OK(ncclCommDestroy(comm));
  FAILS(ncclCommDestroy(comm), ncclInvalidArgument, "has been destroyed");
}

/* On a GPU a call only enqueues, and its fault comes later. */
static ncclResult_t sum_that_fails(ncclComm_t comm, int* buffer, int count) {
  ncclResult_t result = ncclAllReduce(buffer, buffer, count, ncclInt, ncclSum, comm, stream);
  return result == ncclSuccess && on_gpus ? await_other(comm, ncclSuccess) : result;
}

static void different_counts(int rank) {
  int* buffer = integers(9);
  ncclComm_t comm = join(rank);
  /* A rank that is still starting would get the fault from ncclCommInitRank. */
  meet();
  FAILS(sum_that_fails(comm, buffer, rank == 2 ? 8 : 9), ncclInvalidUsage, "has 9, and rank 2 has 8");
  CHECK(strstr(ncclGetLastError(comm), "disagree on the count"));
  meet();
  OK(ncclCommDestroy(comm));
}

static void a_lost_rank_is_named_and_left_out(int rank) {
  int *buffer = integers(9), lost = 0;
  ncclComm_t comm = join(rank), rest;
  check_sum(comm, buffer, 1, 3);
  meet();
  if (rank == lost && as_processes) _exit(0);
  if (rank == lost) return (void)ncclCommDestroy(comm);
  FAILS(sum_that_fails(comm, buffer, 9), ncclRemoteError, "rank 0 has exited");
  OK(ncclCommShrink(comm, &lost, 1, &rest, NULL, NCCL_SHRINK_ABORT));
  OK(await_other(comm, ncclInProgress));
  OK(ncclCommAbort(comm));
  check_sum(rest, buffer, rank, 3);
  OK(ncclCommDestroy(rest));
}

static void* abort_soon(void* comm) {
  usleep(300000);
  OK(ncclCommAbort(comm));
  return NULL;
}

static void an_abort_ends_a_call_that_waits(int rank) {
  int* buffer = integers(9);
  ncclComm_t comm = join(rank);
  pthread_t watchdog;
  meet();
  if (rank == 0) {
    if (!on_gpus) pthread_create(&watchdog, NULL, abort_soon, comm);
    CHECK(ncclRecv(buffer, 9, ncclInt, 1, comm, stream) == (on_gpus ? ncclSuccess : ncclRemoteError));
    if (on_gpus) pthread_create(&watchdog, NULL, abort_soon, comm);
    pthread_join(watchdog, NULL);
    CHECK(holds(buffer, 9, -1, 0));
    return;
  }
  FAILS(await_other(comm, ncclSuccess), ncclRemoteError, "rank 0 aborted");
  OK(ncclCommAbort(comm));
}

static void an_abort_at_the_end_spares_slower_ranks(int rank) {
  int* buffer = integers(9);
  ncclComm_t comm = join(rank);
  fill(buffer, 9, rank, 1);
  if (rank == 0) {
    OK(ncclSend(buffer, 9, ncclInt, 1, comm, stream));
    CHECK(holds(buffer, 9, 0, 1));
    OK(ncclCommAbort(comm));
  }
  meet();
  if (rank == 1) OK(ncclRecv(buffer, 9, ncclInt, 0, comm, stream));
  CHECK(rank == 2 || holds(buffer, 9, 0, 1));
  if (rank != 0) OK(ncclCommDestroy(comm));
}

static void an_exit_at_the_end_spares_slower_ranks(int rank) {
  int* buffer = integers(9);
  ncclComm_t comm = join(rank);
  meet();
  if (rank == 0) _exit(0);
  usleep(600000);
  OK(await_other(comm, ncclInProgress));
  OK(rank == 1 ? ncclSend(buffer, 9, ncclInt, 2, comm, stream) : ncclRecv(buffer, 9, ncclInt, 1, comm, stream));
  OK(ncclCommDestroy(comm));
}

/* Each rank 0 waits for a rank 1 that never sends. */
static void aborts_end_a_destroy_and_kernels_in_one_stream(void) {
  ncclComm_t first[2], second[2], third[2];
  pthread_t watchdog;
  int* buffer = integers(9);
  OK(ncclCommInitAll(first, 2, NULL));
  OK(ncclCommInitAll(second, 2, NULL));
  OK(ncclCommInitAll(third, 2, NULL));
  OK(ncclRecv(buffer, 9, ncclInt, 1, first[0], stream));
  OK(ncclRecv(buffer, 9, ncclInt, 1, second[0], stream));
  OK(ncclGroupStart());
  OK(ncclCommAbort(second[0]));
  OK(ncclCommAbort(first[0]));
  OK(ncclGroupEnd());

  OK(ncclRecv(buffer, 9, ncclInt, 1, third[0], stream));
  pthread_create(&watchdog, NULL, abort_soon, third[0]);
  FAILS(ncclCommDestroy(third[0]), ncclRemoteError, "rank 0 aborted");
  pthread_join(watchdog, NULL);
  OK(ncclCommAbort(first[1]));
  OK(ncclCommAbort(second[1]));
  OK(ncclCommAbort(third[1]));
}

static void a_program_that_never_asks_finds_its_stream_failed(int rank) {
  int* buffer = integers(9);
  ncclComm_t comm = join(rank);
  if (rank != 0) OK(ncclAllReduce(buffer, buffer, 9, ncclInt, ncclSum, comm, stream));
  meet();
  if (rank == 0) _exit(0);
  CHECK(((int (*)(cudaStream_t))dlsym(driver, "cuStreamSynchronize"))(stream) != 0);
  _exit(0);
}

static void group_at_exit(void) {
  OK(ncclGroupStart());
  OK(ncclGroupEnd());
}

static void start_up_ends_by_an_abort_or_the_timeout(void) {
  ncclComm_t comm;
  ncclUniqueId id;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  OK(ncclGetUniqueId(&id));
  CHECK(ncclCommInitRankConfig(&comm, 2, id, 0, &config) == ncclInProgress);
  OK(ncclCommAbort(comm));

  setenv("ROUNDEL_TIMEOUT", "300ms", 1);
  OK(ncclGetUniqueId(&id));
  CHECK(ncclCommInitRankConfig(&comm, 2, id, 0, &config) == ncclInProgress);
  FAILS(await_other(comm, ncclInProgress), ncclRemoteError, "rank 1");
  OK(ncclCommDestroy(comm));
}

int main(int count, char** arguments) {
  set_up(arguments);
  if (!as_processes) wrong_arguments();
  on_ranks(different_counts);
  on_ranks(a_lost_rank_is_named_and_left_out);
  on_ranks(an_abort_ends_a_call_that_waits);
  on_ranks(an_abort_at_the_end_spares_slower_ranks);
  if (as_processes) on_ranks(an_exit_at_the_end_spares_slower_ranks);
  if (!as_processes && on_gpus) aborts_end_a_destroy_and_kernels_in_one_stream();
  if (as_processes && on_gpus) {
    setenv("ROUNDEL_FAULT_GRACE", "300ms", 1);
    on_ranks(a_program_that_never_asks_finds_its_stream_failed);
  }
  atexit(group_at_exit);
  if (!as_processes) start_up_ends_by_an_abort_or_the_timeout();
}
