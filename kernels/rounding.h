// x as int8 with a scale for each group of a row, so that a row's answer does not depend on its batch.
#pragma once

#include "encodings.h"

// QUADS groups of one row. `low` has the numbers that meet a weight's low nibbles, or its first 16 bytes.
// A group's offset makes up for codes whose zero is not 0.
typedef struct {
    int8_t low[QUADS][GROUP / 2], high[QUADS][GROUP / 2];
    int32_t offsets[QUADS];
    float scales[QUADS];
} Rounded;

typedef int8_t LaneBytes __attribute__((vector_size(LANES)));

static void round_group(Encoding encoding, const float *x, int64_t count, Rounded *into, int64_t quad) {
    Floats numbers[GROUP_VECTORS], sum = {0};
    widen_part(FLOAT32, (Place){(const uint8_t *)x, NULL}, count, numbers);
    // Compared as words a NaN is the largest, and so reaches the answer through the scale.
    Words magnitudes = {0};
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
        Words next = (Words)numbers[v] & 0x7fffffff, is_larger = (Words)((Ints)next > (Ints)magnitudes);
        magnitudes = (next & is_larger) | (magnitudes & ~is_larger);
    }
    uint32_t bits = largest_of(magnitudes);
    float largest = LOAD(float, &bits), factor = largest > 1e-30f ? 127 / largest : 0;
    bool is_finite = bits < 0x7f800000;
    // Adding this rounds to a whole number, and leaves that in the low bits.
    const float shift = 0x1.8p23f;
    GroupPairs codes;
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
        Floats shifted = is_finite ? multiply_add(numbers[v], repeated(factor), repeated(shift)) : repeated(shift);
        LaneBytes bytes = __builtin_convertvector((Ints)shifted, LaneBytes);
        memcpy((char *)&codes + v * LANES, &bytes, LANES);
        sum += shifted - shift;
    }
    HalfGroupBytes halves[] = {__builtin_convertvector(codes, HalfGroupBytes), __builtin_convertvector(codes >> 8, HalfGroupBytes)};
    if (encoding != INT4) memcpy(halves, &codes, GROUP);
    memcpy(into->low[quad], halves, GROUP / 2);
    memcpy(into->high[quad], halves + 1, GROUP / 2);
    into->offsets[quad] = -(has_nibbles(encoding) ? 8 : BYTE_ZERO) * (int32_t)sum_of(sum);
    into->scales[quad] = largest / 127;
}

// A vector's worth of the weight's codes, as add_products takes them.
INLINE Words low_codes(Encoding encoding, Words stored) {
    if (has_nibbles(encoding)) return stored & 0x0f0f0f0f;
    return (encoding == INT8) == (BYTE_ZERO == 128) ? stored : stored ^ 0x80808080;
}
INLINE Words high_codes(Encoding encoding, Words stored) {
    return low_codes(encoding, has_nibbles(encoding) ? stored >> 4 : stored);
}

// The products of up to a whole group go between these two.
INLINE Ints start_products(bool nibbles, Ints offsets) { return nibbles && SHORT_SUMS ? (Ints){0} : offsets; }
INLINE Floats finish_products(bool nibbles, Ints sums, Ints offsets) {
    return __builtin_convertvector(nibbles && SHORT_SUMS ? join_halves(sums) + offsets : sums, Floats);
}
INLINE Ints add_products(bool nibbles, Ints sums, Words codes, Words x) {
    return nibbles ? add_nibble_products(sums, codes, x) : add_byte_products(sums, codes, x);
}
