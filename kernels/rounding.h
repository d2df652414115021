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

// One group of x. Its codes are in the order in which they meet those of the weight.
typedef struct {
    Sixteen low, high;
    int32_t sum;
    float scale;
} RoundedGroup;

INLINE void load_group(const Product *p, int64_t row, int64_t group, Floats numbers[GROUP_VECTORS]) {
    const uint8_t *at = (const uint8_t *)(p->x + row * p->depth + group * GROUP);
    widen_part(FLOAT32, (Place){at, at}, p->depth - group * GROUP, numbers);
}

INLINE RoundedGroup round_group(const Product *p, int64_t row, int64_t group) {
    Floats numbers[GROUP_VECTORS], sum = {0};
    load_group(p, row, group, numbers);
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
    Ints codes[GROUP_VECTORS];
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
        Floats shifted =
            is_finite ? multiply_add(numbers[v], repeated(factor), repeated(shift)) : repeated(shift);
        codes[v] = (Ints)shifted - (Ints)repeated(shift);
        sum += shifted - shift;
    }
    Sixteen first = narrowed(codes), second = narrowed(codes + GROUP_VECTORS / 2);
    RoundedGroup rounded = {first, second, (int32_t)sum_of(sum), largest / 127};
    if (p->weight.encoding == INT4) {
        rounded.low = SHUFFLED(first, second, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
        rounded.high = SHUFFLED(first, second, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    }
    return rounded;
}

// Into [steps of QUADS groups][rows]. With `flush`, a last step that is not full has its groups at its end.
static void round_rows(const Product *p, Span rows, bool flush, Rounded *all) {
    int64_t groups = parts_of(p->depth, GROUP), whole = groups / QUADS * QUADS;
    int64_t shift = flush ? (QUADS - groups % QUADS) % QUADS : 0;
    int32_t zero = has_nibbles(p->weight.encoding) ? 8 : BYTE_ZERO;
    for (int64_t row = rows.start; row < rows.end; row++) {
        if (shift) all[whole / QUADS * p->rows + row] = (Rounded){0};
        for (int64_t group = 0; group < groups; group++) {
            RoundedGroup rounded = round_group(p, row, group);
            Rounded *into = all + group / QUADS * p->rows + row;
            int64_t quad = group % QUADS + (group < whole ? 0 : shift);
            memcpy(into->low[quad], &rounded.low, GROUP / 2);
            memcpy(into->high[quad], &rounded.high, GROUP / 2);
            into->offsets[quad] = -zero * rounded.sum;
            into->scales[quad] = rounded.scale;
        }
    }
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
