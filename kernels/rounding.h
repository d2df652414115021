// x as int8 with a scale for each group of a row, so that a row's answer does not depend on its batch.
// That holds against a K-quant too, where llama.cpp has one scale for 256 numbers. A large number then
// coarsens fewer of its neighbours, and all encodings share one tile.
#pragma once

#include "encodings.h"

// QUADS groups of one row. `low` has the numbers that meet a weight's low nibbles, or its first 16 bytes.
// A group's offset makes up for codes whose zero is not 0, and a half with its own scale has its own.
// A group's sum is that of its numbers, for the weight's minimum to multiply.
typedef struct {
    int8_t low[QUADS][GROUP / 2], high[QUADS][GROUP / 2];
    int32_t offsets[2][QUADS];
    float scales[QUADS], sums[QUADS];
} Rounded;

// A block of one row, for streams of K-quants. Each of the weight's factors has a scale here, by which it
// becomes that of their products, and a number by which it gives what minimums or zeros add.
typedef struct {
    int8_t codes[K_BLOCK];
    float scales[FACTORS], sums[FACTORS];
} RoundedBlock;

// One group of x. Its codes are in the order in which they meet those of the weight.
typedef struct {
    Sixteen low, high;
    float scale;
} RoundedGroup;

INLINE void load_group(const Product *p, int64_t row, int64_t group, Floats numbers[GROUP_VECTORS]) {
    const uint8_t *at = (const uint8_t *)(p->x + row * p->depth + group * GROUP);
    widen_part(FLOAT32, (Place){.data = at}, p->depth - group * GROUP, numbers);
}

INLINE RoundedGroup round_group(const Product *p, int64_t row, int64_t group) {
    Floats numbers[GROUP_VECTORS];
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
    }
    Sixteen first = narrowed(codes), second = narrowed(codes + GROUP_VECTORS / 2);
    RoundedGroup rounded = {first, second, largest / 127};
    if (p->weight.encoding == INT4) {
        rounded.low = SHUFFLED(first, second, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
        rounded.high = SHUFFLED(first, second, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    }
    return rounded;
}

// The sum of the first two of every four codes, and then that of the last two.
INLINE SignedShorts sums_of_pairs(Sixteen codes) {
    SignedShorts sums = ((SignedShorts)((UnsignedShorts)codes << 8) >> 8) + ((SignedShorts)codes >> 8);
    sums +=
        (SignedShorts)SHUFFLED((Sixteen)sums, codes, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7);
    return sums +
           (SignedShorts)SHUFFLED((Sixteen)sums, codes, 4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11);
}
INLINE int32_t total_of(SignedShorts pairs) { return pairs[0] + pairs[1]; }

// A tile's 16-bit sums start from an offset each. They may then wrap on their way, but end within range.
INLINE int32_t offset_of(Encoding encoding, SignedShorts pairs, bool for_streams) {
    if (!has_small_codes(encoding)) return -BYTE_ZERO * total_of(pairs);
    const int32_t zero = middle_code(encoding);
    UnsignedShorts halves = (UnsignedShorts)pairs * (uint16_t)-zero;
    return SHORT_SUMS && !for_streams ? LOAD(int32_t, &halves) : -zero * total_of(pairs);
}

// Into [steps of QUADS groups][rows]. For streams, a last step that is not full has its groups at its end.
static void round_rows(const Product *p, Span rows, bool for_streams, Rounded *all) {
    const Encoding encoding = p->weight.encoding;
    int64_t groups = parts_of(p->depth, GROUP), whole = groups / QUADS * QUADS;
    int64_t shift = for_streams ? (QUADS - groups % QUADS) % QUADS : 0;
    for (int64_t row = rows.start; row < rows.end; row++) {
        if (shift) all[whole / QUADS * p->rows + row] = (Rounded){0};
        for (int64_t group = 0; group < groups; group++) {
            RoundedGroup rounded = round_group(p, row, group);
            Rounded *into = all + group / QUADS * p->rows + row;
            int64_t quad = group % QUADS + (group < whole ? 0 : shift);
            memcpy(into->low[quad], &rounded.low, GROUP / 2);
            memcpy(into->high[quad], &rounded.high, GROUP / 2);
            SignedShorts low = sums_of_pairs(rounded.low), high = sums_of_pairs(rounded.high);
            bool is_halved = scaled_codes(encoding) < GROUP;
            into->offsets[0][quad] = offset_of(encoding, is_halved ? low : low + high, for_streams);
            if (is_halved) into->offsets[1][quad] = offset_of(encoding, high, for_streams);
            into->scales[quad] = rounded.scale;
            into->sums[quad] = rounded.scale * total_of(low + high);
        }
    }
}

// Into [blocks][rows].
static void round_blocks(const Product *p, RoundedBlock *all) {
    memset(all, 0, parts_of(p->depth, K_BLOCK) * p->rows * sizeof *all);
    for (int64_t row = 0; row < p->rows; row++) {
        for (int64_t group = 0; group * GROUP < p->depth; group++) {
            RoundedGroup rounded = round_group(p, row, group);
            RoundedBlock *into = all + group / K_GROUPS * p->rows + row;
            int64_t own = group % K_GROUPS;
            memcpy(into->codes + own * GROUP, &rounded.low, GROUP / 2);
            memcpy(into->codes + own * GROUP + GROUP / 2, &rounded.high, GROUP / 2);
            int32_t low = total_of(sums_of_pairs(rounded.low)), high = total_of(sums_of_pairs(rounded.high));
            if (has_minimums(p->weight.encoding)) {
                into->scales[own] = rounded.scale;
                into->sums[K_GROUPS + own] = rounded.scale * -(low + high);
            } else {
                into->scales[2 * own] = into->scales[2 * own + 1] = rounded.scale;
                into->sums[2 * own] = rounded.scale * (-middle_code(Q6_K) * low);
                into->sums[2 * own + 1] = rounded.scale * (-middle_code(Q6_K) * high);
            }
        }
    }
}

// The products of up to a whole group go into one vector, and are then finished.
INLINE Ints add_products(bool small, Ints sums, Words codes, Words x) {
    return small ? add_small_products(sums, codes, x) : add_byte_products(sums, codes, x);
}
INLINE Ints finished(bool small, Ints sums) { return small ? join_halves(sums) : sums; }
