/* One all-reduce, for tests that read its log. */
#include "support.h"

enum { N = 1 << 14 };

static void each_rank(int rank) {
  int* buffer = integers(N);
  ncclComm_t comm = join(rank);
  fill(buffer, N, rank, 1);
  OK(ncclAllReduce(buffer, buffer, N, ncclInt, ncclSum, comm, stream));
  CHECK(holds(buffer, N, 3, 3));
  OK(ncclCommDestroy(comm));
}

int main(int count, char** arguments) {
  set_up(arguments);
  on_ranks(each_rank);
}
