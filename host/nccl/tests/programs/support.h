/* What the test programs share: checks, memory on the host or a GPU, and ranks as threads or processes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition)                                                                                   \
  do {                                                                                                     \
    if (!(condition)) {                                                                                    \
      fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, ncclGetLastError(0)); \
      _exit(1);                                                                                            \
    }                                                                                                      \
  } while (0)
#define OK(call) CHECK((call) == ncclSuccess)
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))
#define DRIVER(name, parameters, ...) CHECK(((int(*) parameters)dlsym(driver, #name))(__VA_ARGS__) == 0)

enum { RANKS = 3 };

static int on_gpus, as_processes;
static void* driver;
static __thread cudaStream_t stream;
static struct {
  pthread_barrier_t barrier;
  ncclUniqueId id;
}* shared;

static void meet(void) { pthread_barrier_wait(&shared->barrier); }

static void use_device(int device) {
  void* context;
  if (!on_gpus) return;
  DRIVER(cuInit, (unsigned), 0);
  DRIVER(cuDevicePrimaryCtxRetain, (void**, int), &context, device);
  DRIVER(cuCtxSetCurrent, (void*), context);
  DRIVER(cuStreamCreate, (cudaStream_t*, unsigned), &stream, 1);
}

static void store(void* to, const void* from, size_t bytes) {
  if (!on_gpus) return (void)memcpy(to, from, bytes);
  DRIVER(cuMemcpyHtoDAsync_v2, (void*, const void*, size_t, cudaStream_t), to, from, bytes, stream);
  DRIVER(cuStreamSynchronize, (cudaStream_t), stream);
}

static void load(void* to, const void* from, size_t bytes) {
  if (!on_gpus) return (void)memcpy(to, from, bytes);
  DRIVER(cuMemcpyDtoHAsync_v2, (void*, const void*, size_t, cudaStream_t), to, from, bytes, stream);
  DRIVER(cuStreamSynchronize, (cudaStream_t), stream);
}

/* Element i becomes first + i * step. */
static void fill(int* buffer, int count, int first, int step) {
  int* values = malloc(count * sizeof(int));
  for (int i = 0; i < count; i++) values[i] = first + i * step;
  store(buffer, values, count * sizeof(int));
  free(values);
}

static int holds(const int* buffer, int count, int first, int step) {
  int *values = malloc(count * sizeof(int)), right = 1;
  load(values, buffer, count * sizeof(int));
  for (int i = 0; i < count; i++) right &= values[i] == first + i * step;
  free(values);
  return right;
}

static int* integers(int count) {
  void* start;
  OK(ncclMemAlloc(&start, count * sizeof(int)));
  fill(start, count, -1, 0);
  return start;
}

static ncclUniqueId share_id(int rank) {
  meet();
  if (rank == 0) OK(ncclGetUniqueId(&shared->id));
  meet();
  return shared->id;
}

static ncclComm_t join(int rank) {
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, RANKS, share_id(rank), rank));
  return comm;
}

/* The first state that is not this one. */
static ncclResult_t await_other(ncclComm_t comm, ncclResult_t state) {
  ncclResult_t found;
  for (;;) {
    OK(ncclCommGetAsyncError(comm, &found));
    if (found != state) return found;
    usleep(1000);
  }
}

/* Checks that an all-reduce gives the sum of what its ranks bring. */
static void check_sum(ncclComm_t comm, int* buffer, int own, int sum) {
  fill(buffer, 9, own, 0);
  OK(ncclAllReduce(buffer, buffer, 9, ncclInt32, ncclSum, comm, stream));
  CHECK(holds(buffer, 9, sum, 0));
}

static void (*body)(int rank);

static void* run_rank(void* rank) {
  use_device((int)(intptr_t)rank);
  body((int)(intptr_t)rank);
  return NULL;
}

/* The arguments are `host` or `gpus`, and then `threads` or `processes`. */
static void set_up(char** arguments) {
  pthread_barrierattr_t between_processes;
  alarm(300);
  on_gpus = !strcmp(arguments[1], "gpus");
  as_processes = !strcmp(arguments[2], "processes");
  if (on_gpus) CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)));
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pthread_barrierattr_init(&between_processes);
  pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&shared->barrier, &between_processes, RANKS);
}

static void on_ranks(void (*each)(int rank)) {
  pthread_t threads[RANKS];
  body = each;
  for (intptr_t rank = 0; rank < RANKS; rank++) {
    if (!as_processes) {
      CHECK(pthread_create(&threads[rank], NULL, run_rank, (void*)rank) == 0);
    } else if (fork() == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      run_rank((void*)rank);
      exit(0);
    }
  }
  for (int rank = 0, status; rank < RANKS; rank++)
    CHECK(as_processes ? wait(&status) > 0 && status == 0 : pthread_join(threads[rank], NULL) == 0);
}
