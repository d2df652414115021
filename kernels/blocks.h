// GGUF's K-quants. A block has 256 codes and sixteen small factors, each to be multiplied by a float16:
//
//   Q4_K  two float16s, 12 bytes with a scale and a minimum of six bits for each group, and the nibbles
//   Q5_K  the same, with the fifth bits before the nibbles
//   Q6_K  the nibbles, the upper two bits, an int8 scale for each half of a group, and a float16
//
// Nibbles and upper bits lie in runs of 32 bytes. Byte i of a run has bits of code i of several groups.
#pragma once

#include "vectors/vector.h"

enum {
    // The two halves of a block are laid out alike, and groups are counted within their half.
    K_HALF = K_BLOCK / 2,
    HALF_GROUPS = K_GROUPS / 2,
    FACTORS = 16,
    FACTOR_VECTORS = FACTORS / LANES,
    // Where a Q6_K block has its scales and its float16.
    Q6_K_SCALES = 192,
    Q6_K_HALF = 208,
};

// So many codes share a scale.
INLINE int scaled_codes(Encoding encoding) { return encoding == Q6_K ? GROUP / 2 : GROUP; }

// Where in a block the runs of a group are.
INLINE int64_t nibbles_of(Encoding encoding, int64_t half, int group) {
    return half * 64 + (encoding == Q6_K ? group % 2 * 32 : (encoding == Q4_K ? 16 : 48) + group / 2 * 32);
}
INLINE int64_t upper_bits_of(Encoding encoding, int64_t half) {
    return encoding == Q6_K ? 128 + half * 32 : 16;
}

// From words of those runs. Lanes where `later` is 1 are of the next group, and `group` is then even.
INLINE Words block_codes(Encoding encoding, Words nibbles, Words upper, int64_t half, uint32_t group,
                         Words later) {
    if (encoding == Q6_K) {
        upper = group < 2 ? upper << (4 - 2 * (later + group)) : upper >> (2 * (later + group) - 4);
        return (nibbles >> group / 2 * 4 & 0x0f0f0f0f) | (upper & 0x30303030);
    }
    Words codes = nibbles >> (later + group % 2) * 4 & 0x0f0f0f0f;
    if (encoding == Q4_K) return codes;
    return codes | (upper >> (uint32_t)half * HALF_GROUPS << (4 - group - later) & 0x10101010);
}

// From three words, a byte for each of eight scales and then for each of eight minimums. This serves for
// one block in words, and for a block in each lane of vectors.
#define SIX_BIT_FACTORS(a, b, c)                                               \
    {a & 0x3f3f3f3f, (c & 0x0f0f0f0f) | (a >> 2 & 0x30303030), b & 0x3f3f3f3f, \
     (c >> 4 & 0x0f0f0f0f) | (b >> 2 & 0x30303030)}

// The scales, and then any minimums, which are to be subtracted.
INLINE void block_factors(Encoding encoding, const uint8_t *block, Floats factors[FACTOR_VECTORS]) {
    const uint32_t a = LOAD(uint32_t, block + 4), b = LOAD(uint32_t, block + 8),
                   c = LOAD(uint32_t, block + 12);
    const uint32_t words[] = SIX_BIT_FACTORS(a, b, c);
    const uint64_t unpacked[] = {words[0] | (uint64_t)words[1] << 32, words[2] | (uint64_t)words[3] << 32};
    const uint8_t *bytes = encoding == Q6_K ? block + Q6_K_SCALES : (const uint8_t *)unpacked;
    UNROLLED for (int v = 0; v < FACTOR_VECTORS; v++) {
        Floats common = encoding == Q6_K
                            ? repeated_half(block + Q6_K_HALF)
                            : by_eights(repeated_half(block + v * LANES / 8 * 2), repeated_half(block + 2));
        factors[v] = __builtin_convertvector(load_bytes(bytes + v * LANES), Floats) * common;
    }
}
