// What the operators ask of a path, which is the kernel as it is compiled for one kind of processor.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Plans hold these numbers, and fbmodel/runtime/kernels/operators.py repeats them.
typedef enum {
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    INT8,
    INT4,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4_K,
    Q5_K,
    Q6_K,
    ENCODINGS
} Encoding;

// So many numbers of a row share a scale. Floats are read in such groups too.
// A block is what is stored together: eight groups for the K-quants, and otherwise one.
enum { GROUP = 32, K_GROUPS = 8, K_BLOCK = K_GROUPS * GROUP };

// A matrix as it is stored, at any address. Only INT8 and INT4 keep their `scales` apart, as float32.
typedef struct {
    Encoding encoding;
    int64_t rows, columns;
    const uint8_t *data, *scales;
} Matrix;

// y[rows, width] = x[rows, depth] @ weight + bias. A `transposed` weight is stored as [width, depth].
// With `rounded`, which needs a transposed weight of integers, each group of x is rounded to int8.
typedef struct {
    Matrix weight;
    bool transposed, rounded;
    int64_t rows, depth, width;
    const float *x, *bias;
    float *y;
} Product;

// `run` calls `work` once with each number below `workers`, on up to `count` threads, and waits for all.
typedef struct {
    int64_t count;
    void (*run)(void *pool, void (*work)(void *job, size_t worker), size_t workers, void *job);
    void *pool;
} Threads;

typedef struct {
    const char *name;
    // False if there was no memory to work in.
    bool (*multiply)(const Product *, Threads);
    // `count` numbers of a row, from a column at which a group starts.
    void (*widen_row)(const Matrix *, int64_t row, int64_t column, int64_t count, float *numbers);
} Path;

// NULL if there is none of that name, or this processor cannot run it.
const Path *path_named(const char *name);

// Linux is the one system on which AMX was tried, and older compilers' assemblers lack it.
#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_AMX 1
#else
#define HAS_AMX 0
#endif

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

typedef struct {
    int64_t start, end;
} Span;

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t parts_of(int64_t total, int64_t part) { return (total + part - 1) / part; }

// One of `parts` spans of nearly equal length, which together reach from 0 to `total`.
static inline Span part_of(int64_t total, int64_t parts, int64_t part) {
    int64_t size = total / parts, longer = total % parts, start = part * size + least(part, longer);
    return (Span){start, start + size + (part < longer)};
}

static inline bool is_integer(Encoding encoding) { return encoding >= INT8; }
// Such a group is more than a scale and its nibbles or bytes.
static inline bool is_intricate(Encoding encoding) { return encoding >= Q4_1; }
static inline bool is_k_quant(Encoding encoding) { return encoding >= Q4_K; }
static inline bool has_scales_apart(Encoding encoding) { return encoding == INT8 || encoding == INT4; }
static inline bool has_minimums(Encoding encoding) {
    return encoding == Q4_1 || encoding == Q5_1 || encoding == Q4_K || encoding == Q5_K;
}

static inline int code_bits(Encoding encoding) {
    static const uint8_t bits[ENCODINGS] = {32, 16, 16, 8, 4, 8, 4, 4, 5, 5, 4, 5, 6};
    return bits[encoding];
}
static inline int32_t middle_code(Encoding encoding) { return 1 << (code_bits(encoding) - 1); }
static inline bool has_small_codes(Encoding encoding) { return code_bits(encoding) < 8; }

static inline int64_t block_groups(Encoding encoding) { return is_k_quant(encoding) ? K_GROUPS : 1; }
static inline int64_t block_bytes(Encoding encoding) {
    static const uint8_t bytes[ENCODINGS] = {128, 64, 64, 32, 16, 34, 18, 20, 22, 24, 144, 176, 210};
    return bytes[encoding];
}
// For a K-quant it is an average, which serves for reading ahead.
static inline int64_t group_bytes(Encoding encoding) {
    return block_bytes(encoding) / block_groups(encoding);
}

// A row of integers is filled up to whole blocks.
static inline int64_t row_bytes(Encoding encoding, int64_t columns) {
    if (is_k_quant(encoding)) return parts_of(columns, K_BLOCK) * block_bytes(encoding);
    return is_integer(encoding) ? parts_of(columns, GROUP) * block_bytes(encoding)
                                : columns * (block_bytes(encoding) / GROUP);
}
