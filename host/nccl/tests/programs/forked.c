/* Peers map a large host buffer from ncclMemAlloc, and yet a forked child has its own copy. */
#include "support.h"

enum { COUNT = 300000 };

static int shared_files(void) {
  char line[512];
  int count = 0;
  FILE* maps = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, maps)) count += strstr(line, "roundel-buffers") != NULL;
  fclose(maps);
  return count;
}

static void each_rank(int rank) {
  int *buffer = integers(COUNT), status, go_on[2];
  char byte;
  ncclComm_t comm = join(rank);
  for (int call = 0; call < 2; call++) {
    fill(buffer, COUNT, rank, 1);
    OK(ncclAllReduce(buffer, buffer, COUNT, ncclInt32, ncclSum, comm, stream));
    CHECK(holds(buffer, COUNT, 3, 3));
    CHECK(shared_files() == (as_processes ? RANKS : 1));

    CHECK(pipe(go_on) == 0);
    pid_t child = fork();
    if (child == 0) {
      CHECK(read(go_on[0], &byte, 1) == 1 && holds(buffer, COUNT, 3, 3));
      fill(buffer, COUNT, 8, 0);
      _exit(0);
    }
    fill(buffer, COUNT, 7, 0);
    CHECK(write(go_on[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
    CHECK(holds(buffer, COUNT, 7, 0));
  }
  OK(ncclCommDestroy(comm));
  OK(ncclMemFree(buffer));
}

int main(int count, char** arguments) {
  setenv("NCCL_ALGO", "two_shot", 1);
  setenv("NCCL_PROTO", "Simple", 1);
  set_up(arguments);
  on_ranks(each_rank);
}
