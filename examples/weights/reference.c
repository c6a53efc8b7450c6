// What the example does, with MPI and none of Roundel's code: mpirun -n RANKS reference INPUT OUTPUT
//
// It scans the header and does not validate it, so run the example on the file first.

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// MPI counts in int.
enum { MOST_ELEMENTS = 1 << 28 };

static int rank;

static void require(int condition, const char *problem, const char *subject) {
    if (!condition) {
        fprintf(stderr, "reference: %s %s\n", problem, subject);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

// Copies the values, since a tensor need not be aligned.
#define SCALE_AND_SUM(stored, summed, mpi_type, factor)                                    \
    do {                                                                                   \
        size_t count = size / sizeof(stored);                                              \
        summed *values = calloc(count + 1, sizeof(summed));                                \
        require(values != NULL, "out of memory for a tensor of", dtype);                   \
        for (size_t i = 0; i < count; i++) {                                               \
            stored value;                                                                  \
            memcpy(&value, bytes + i * sizeof value, sizeof value);                        \
            values[i] = value * (summed)(factor);                                          \
        }                                                                                  \
        for (size_t i = 0; i < count; i += MOST_ELEMENTS) {                                \
            int n = count - i < MOST_ELEMENTS ? (int)(count - i) : MOST_ELEMENTS;          \
            MPI_Allreduce(MPI_IN_PLACE, values + i, n, mpi_type, MPI_SUM, MPI_COMM_WORLD); \
        }                                                                                  \
        for (size_t i = 0; i < count; i++) {                                               \
            stored value = (stored)values[i];                                              \
            memcpy(bytes + i * sizeof value, &value, sizeof value);                        \
        }                                                                                  \
        free(values);                                                                      \
    } while (0)

static int is(const char *dtype, const char *name) { return strcmp(dtype, name) == 0; }

// Signed integers are summed as unsigned, which wraps to the same bits. Bytes are widened, because
// Open MPI's AVX sum of them saturates.
static void all_reduce(const char *dtype, char *bytes, size_t size) {
    int whole = rank + 3;
    if (is(dtype, "F32")) SCALE_AND_SUM(float, float, MPI_FLOAT, 1.0 / whole);
    else if (is(dtype, "F64")) SCALE_AND_SUM(double, double, MPI_DOUBLE, 1.0 / whole);
    else if (is(dtype, "I8") || is(dtype, "U8")) SCALE_AND_SUM(uint8_t, uint32_t, MPI_UINT32_T, whole);
    else if (is(dtype, "I32") || is(dtype, "U32")) SCALE_AND_SUM(uint32_t, uint32_t, MPI_UINT32_T, whole);
    else if (is(dtype, "I64") || is(dtype, "U64")) SCALE_AND_SUM(uint64_t, uint64_t, MPI_UINT64_T, whole);
    else require(!is(dtype, "F16") && !is(dtype, "BF16") && !is(dtype, "F8_E4M3") && !is(dtype, "F8_E5M2"),
                 "standard MPI cannot sum", dtype);
}

// A tensor is an innermost JSON object with both keys. No string inside one holds a brace.
static void all_reduce_tensors(char *json, char *data) {
    for (char *part = strtok(json, "{}"); part; part = strtok(NULL, "{}")) {
        char *dtype_key = strstr(part, "\"dtype\""), *offsets_key = strstr(part, "\"data_offsets\"");
        char dtype[16];
        size_t start, end;
        if (dtype_key && sscanf(dtype_key, "\"dtype\" : \"%15[^\"]", dtype) == 1 && offsets_key &&
            sscanf(offsets_key, "\"data_offsets\" : [ %zu , %zu", &start, &end) == 2)
            all_reduce(dtype, data + start, end - start);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    require(argc == 3, "expected", "INPUT OUTPUT");

    FILE *input = fopen(argv[1], "rb");
    require(input && fseek(input, 0, SEEK_END) == 0, "cannot open", argv[1]);
    size_t size = ftell(input);
    char *file = malloc(size);
    rewind(input);
    uint64_t json_size;
    require(file && size >= sizeof json_size && fread(file, 1, size, input) == size, "cannot read", argv[1]);
    memcpy(&json_size, file, sizeof json_size);
    char *json = file + sizeof json_size;
    all_reduce_tensors(strndup(json, json_size), json + json_size);

    if (rank == 0) {
        FILE *output = fopen(argv[2], "wb");
        require(output && fwrite(file, 1, size, output) == size && fclose(output) == 0, "cannot write", argv[2]);
    }
    return MPI_Finalize();
}
