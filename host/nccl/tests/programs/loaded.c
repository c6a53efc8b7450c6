/* Reduces by a function of a plugin. */
#include "support.h"

enum { N = 1 << 12 };

static void each_rank(int rank) {
  int* buffer = integers(N);
  ncclComm_t comm = join(rank);
  ncclRedOp_t either;
  FAILS(roundelRedOpCreate(&either, "neither", ncclInt, comm), ncclInvalidArgument, "no plugin in ROUNDEL_PLUGINS has");
  FAILS(roundelRedOpCreate(&either, "either", ncclFloat, comm), ncclInvalidArgument, "combines int32, not float");
  FAILS(roundelRedOpCreate(&either, NULL, ncclInt, comm), ncclInvalidArgument, "name");
  OK(roundelRedOpCreate(&either, "either", ncclInt, comm));
  FAILS(ncclAllReduce(buffer, buffer, N, ncclUint32, either, comm, stream), ncclInvalidArgument, "was made for int32");
  fill(buffer, N, 1 << rank, 8);
  OK(ncclAllReduce(buffer, buffer, N, ncclInt, either, comm, stream));
  CHECK(holds(buffer, N, 7, 8));
  OK(ncclRedOpDestroy(either, comm));
  OK(ncclCommDestroy(comm));
}

int main(int count, char** arguments) {
  set_up(arguments);
  on_ranks(each_rank);
}
