// How each stored type becomes numbers. A group of integers is 32 codes and a scale:
//
//   INT8  a byte for each, with 128 as zero         INT4  numbers 2i and 2i + 1 in byte i, with 8 as zero
//   Q8_0  a float16 scale, then a signed byte each  Q4_0  a float16 scale, then i and i + 16 in byte i
#pragma once

#include "vectors/vector.h"

enum { GROUP_VECTORS = GROUP / LANES, CACHE_LINE = 64 };

typedef uint8_t GroupBytes __attribute__((vector_size(GROUP)));
typedef uint16_t GroupPairs __attribute__((vector_size(GROUP)));

// Calls `function` with the encoding as a constant, so that the compiler makes a copy of it for each.
#define CASE(constant, function, ...) \
    case constant: function(constant, __VA_ARGS__); break;
#define INTEGER_CASES(...) \
    CASE(INT8, __VA_ARGS__) CASE(INT4, __VA_ARGS__) CASE(Q8_0, __VA_ARGS__) CASE(Q4_0, __VA_ARGS__)
#define FLOAT_CASES(...) CASE(FLOAT32, __VA_ARGS__) CASE(FLOAT16, __VA_ARGS__) CASE(BFLOAT16, __VA_ARGS__)
#define BY_INTEGER_ENCODING(encoding, ...) \
    switch (encoding) { INTEGER_CASES(__VA_ARGS__) default : break; }
#define BY_ENCODING(encoding, ...) \
    switch (encoding) { FLOAT_CASES(__VA_ARGS__) INTEGER_CASES(__VA_ARGS__) default : break; }

// Where a group is stored, and where its scale is.
typedef struct {
    const uint8_t *data, *scale;
} Place;

INLINE Place place_of(Encoding encoding, const Matrix *matrix, int64_t row, int64_t group) {
    const uint8_t *data =
        matrix->data + row * row_bytes(encoding, matrix->columns) + group * group_bytes(encoding);
    if (!has_scales_apart(encoding)) return (Place){data, data};
    return (Place){data, matrix->scales + 4 * (row * parts_of(matrix->columns, GROUP) + group)};
}

INLINE Place further(Encoding encoding, Place place, int64_t groups) {
    const uint8_t *data = place.data + groups * group_bytes(encoding);
    return (Place){data, has_scales_apart(encoding) ? place.scale + 4 * groups : data};
}

INLINE const uint8_t *codes_at(Encoding encoding, Place place) {
    return place.data + (has_scales_apart(encoding) ? 0 : 2);
}

INLINE Floats repeated_half(const uint8_t *at) {
    GroupPairs halves = (GroupPairs){0} + LOAD(uint16_t, at);
    return load_halves((const uint8_t *)&halves);
}

INLINE void widen_integers(Encoding encoding, Place place, Floats numbers[GROUP_VECTORS]) {
    GroupBytes codes;
    if (encoding == INT4) {
        GroupPairs pairs = __builtin_convertvector(LOAD(Sixteen, place.data), GroupPairs);
        codes = (GroupBytes)((pairs | pairs << 4) & 0x0f0f) - 8;
    } else if (encoding == Q4_0) {
        Sixteen both = LOAD(Sixteen, place.data + 2), halves[] = {(both & 15) - 8, (both >> 4) - 8};
        codes = LOAD(GroupBytes, halves);
    } else {
        codes = LOAD(GroupBytes, codes_at(encoding, place)) ^ (uint8_t)(encoding == INT8 ? 128 : 0);
    }
    Floats scale =
        has_scales_apart(encoding) ? repeated(LOAD(float, place.scale)) : repeated_half(place.scale);
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) numbers[v] =
        __builtin_convertvector(load_bytes((const uint8_t *)&codes + v * LANES), Floats) * scale;
}

INLINE void widen_group(Encoding encoding, Place place, Floats numbers[GROUP_VECTORS]) {
    if (is_integer(encoding)) return widen_integers(encoding, place, numbers);
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
        const uint8_t *at = place.data + v * group_bytes(encoding) / GROUP_VECTORS;
        numbers[v] = encoding == FLOAT32   ? LOAD(Floats, at)
                     : encoding == FLOAT16 ? load_halves(at)
                                           : (Floats)(load_shorts(at) << 16);
    }
}

__attribute__((cold, noinline)) static const uint8_t *pad(uint8_t padded[4 * GROUP], const uint8_t *data,
                                                          int64_t size) {
    return memcpy(memset(padded, 0, 4 * GROUP), data, size);
}

// The first `count` numbers of a group. A row of floats may end there, and the file with it.
INLINE void widen_part(Encoding encoding, Place place, int64_t count, Floats numbers[GROUP_VECTORS]) {
    uint8_t padded[4 * GROUP];
    if (__builtin_expect(count < GROUP && !is_integer(encoding), 0))
        place.data = pad(padded, place.data, row_bytes(encoding, count));
    widen_group(encoding, place, numbers);
}

INLINE void widen_numbers(Encoding encoding, const Matrix *matrix, int64_t row, int64_t column, int64_t count,
                          float *numbers) {
    Place place = place_of(encoding, matrix, row, column / GROUP);
    for (; count >= GROUP; count -= GROUP, place = further(encoding, place, 1)) {
        Floats group[GROUP_VECTORS];
        widen_group(encoding, place, group);
        UNROLLED for (int v = 0; v < GROUP_VECTORS; v++, numbers += LANES) store(numbers, group[v]);
    }
    if (count) {
        Floats group[GROUP_VECTORS];
        widen_part(encoding, place, count, group);
        memcpy(numbers, group, count * sizeof(float));
    }
}

static void widen_row(const Matrix *matrix, int64_t row, int64_t column, int64_t count, float *numbers) {
    BY_ENCODING(matrix->encoding, widen_numbers, matrix, row, column, count, numbers)
}
