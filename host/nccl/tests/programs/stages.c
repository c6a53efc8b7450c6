/* A fused, compressed all-reduce, and what is refused. */
#include "support.h"

enum { ROWS = 5, COLUMNS = 40, N = ROWS * COLUMNS };

static float* floats(int count, float value) {
  float values[N], *buffer = (float*)integers(count);
  for (int i = 0; i < count; i++) values[i] = value;
  store(buffer, values, count * sizeof(float));
  return buffer;
}

static int are_all(const float* buffer, float value) {
  float values[N];
  load(values, buffer, sizeof values);
  for (int i = 0; i < N; i++)
    if (values[i] != value) return 0;
  return 1;
}

static void each_rank(int rank) {
  /* As bf16, the first input loses its fraction. */
  float *input = floats(N, rank ? rank : 1.0f / 1024), *sum = floats(N, 0);
  float *residual = floats(N, 1), *weight = floats(COLUMNS, 7), *output = floats(N, 0);
  ncclComm_t comm = join(rank);
  roundelOperand_t operands[] = {
      ROUNDEL_TENSOR("residual", residual, N, ncclFloat),
      ROUNDEL_TENSOR("weight", weight, COLUMNS, ncclFloat),
      ROUNDEL_SCALAR("epsilon", 0),
      ROUNDEL_TENSOR("output", output, N, ncclFloat),
  };
  roundelStages_t stages = ROUNDEL_STAGES_INITIALIZER, wrong;
  stages.codec = "bfloat16";
  stages.epilogue = "add_rms_norm";
  stages.rowLength = COLUMNS;
  stages.operands = operands;
  stages.operandCount = 4;
#define CALL(stages) roundelAllReduce(input, sum, N, ncclFloat, ncclSum, comm, stream, stages)
#define REFUSES(field, value, words) \
  wrong = stages;                    \
  wrong.field = value;               \
  FAILS(CALL(&wrong), ncclInvalidArgument, words)

  REFUSES(size, 0, "ROUNDEL_STAGES_INITIALIZER");
  REFUSES(epilogue, "norm", "no epilogue `norm`; choose from add_rms_norm");
  REFUSES(summation, "Invariant", "the promise of invariant summation");
  REFUSES(rowLength, 30, "no multiple of a row's 30");
  REFUSES(operandCount, 3, "`output` of epilogue `add_rms_norm` was not given");
  REFUSES(operands, NULL, "operands");
  operands[3].tensor = residual + 1;
  FAILS(CALL(&stages), ncclInvalidArgument, "overlaps");
  operands[3].tensor = output;

  OK(CALL(&stages));
  CHECK(are_all(sum, 3) && are_all(residual, 4) && are_all(output, 7));
  OK(CALL(NULL));
  CHECK(are_all(sum, 3 + 1.0f / 1024));

  const void* pieces[] = {floats(N, 1e8f), floats(N, 1), floats(N, -1e8f), floats(N, 1)};
  OK(roundelInvariantSum(pieces, 4, sum, N, ncclFloat, comm, stream));
  CHECK(are_all(sum, 0));
  FAILS(roundelInvariantSum(pieces, 0, sum, N, ncclFloat, comm, stream), ncclInvalidArgument, "pieces");
  OK(ncclCommDestroy(comm));
}

int main(int count, char** arguments) {
  set_up(arguments);
  on_ranks(each_rank);
}
