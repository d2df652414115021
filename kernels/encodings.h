// How each stored type becomes numbers. A group of integers is 32 codes and a scale:
//
//   INT8  a byte for each, with 128 as zero         INT4  numbers 2i and 2i + 1 in byte i, with 8 as zero
//   Q8_0  a float16 scale, then a signed byte each  Q4_0  a float16 scale, then i and i + 16 in byte i
//
// Q4_1, Q5_0 and Q5_1 are like Q4_0. After the scale, a _1 has a float16 minimum, which is added, and 0 as
// zero. Then a Q5 has a word with the fifth bit of each code. blocks.h has the K-quants.
#pragma once

#include "blocks.h"

enum { GROUP_VECTORS = GROUP / LANES, CACHE_LINE = 64 };

typedef uint8_t GroupBytes __attribute__((vector_size(GROUP)));
typedef uint16_t GroupPairs __attribute__((vector_size(GROUP)));

// Calls `function` with the encoding as a constant, so that the compiler makes a copy of it for each.
#define CASE(constant, function, ...) \
    case constant: function(constant, __VA_ARGS__); break;
#define FLOAT_CASES(...) CASE(FLOAT32, __VA_ARGS__) CASE(FLOAT16, __VA_ARGS__) CASE(BFLOAT16, __VA_ARGS__)
#define SIMPLE_CASES(...) \
    CASE(INT8, __VA_ARGS__) CASE(INT4, __VA_ARGS__) CASE(Q8_0, __VA_ARGS__) CASE(Q4_0, __VA_ARGS__)
// clang-format off
#define INTRICATE_CASES(...) \
    CASE(Q4_1, __VA_ARGS__) CASE(Q5_0, __VA_ARGS__) CASE(Q5_1, __VA_ARGS__) \
    CASE(Q4_K, __VA_ARGS__) CASE(Q5_K, __VA_ARGS__) CASE(Q6_K, __VA_ARGS__)
// clang-format on
#define BY_INTEGER_ENCODING(encoding, ...) \
    switch (encoding) { SIMPLE_CASES(__VA_ARGS__) INTRICATE_CASES(__VA_ARGS__) default : break; }
// For what widens the weight. Models do that to an intricate encoding only for the rows that they look up,
// so these share one copy, which halves the time to compile.
#define BY_ENCODING(encoding, function, ...)                         \
    switch (encoding) {                                              \
        FLOAT_CASES(function, __VA_ARGS__)                           \
        SIMPLE_CASES(function, __VA_ARGS__)                          \
    default:                                                         \
        if (is_intricate(encoding)) function(encoding, __VA_ARGS__); \
    }

// Where a group's block is stored, where its scale is, and which of the block's groups it is.
typedef struct {
    const uint8_t *data, *scale;
    int64_t group;
} Place;

INLINE Place further(Encoding encoding, Place place, int64_t groups) {
    if (is_k_quant(encoding)) {
        const uint64_t group = place.group + groups;
        return (Place){place.data + group / K_GROUPS * block_bytes(encoding), NULL, group % K_GROUPS};
    }
    const uint8_t *data = place.data + groups * block_bytes(encoding);
    return (Place){data, has_scales_apart(encoding) ? place.scale + 4 * groups : data, 0};
}

INLINE Place place_of(Encoding encoding, const Matrix *matrix, int64_t row, int64_t group) {
    Place start = {.data = matrix->data + row * row_bytes(encoding, matrix->columns)};
    if (has_scales_apart(encoding)) start.scale = matrix->scales + 4 * row * parts_of(matrix->columns, GROUP);
    return further(encoding, start, group);
}

// In a block of one group, the codes or their nibbles come last.
INLINE int64_t codes_start(Encoding encoding) {
    return block_bytes(encoding) - (has_small_codes(encoding) ? GROUP / 2 : GROUP);
}
INLINE const uint8_t *codes_at(Encoding encoding, Place place) { return place.data + codes_start(encoding); }

// A vector's worth of the weight's codes, as add_products takes them.
INLINE Words low_codes(Encoding encoding, Words stored) {
    if (has_small_codes(encoding)) return stored & 0x0f0f0f0f;
    return (encoding == INT8) == (BYTE_ZERO == 128) ? stored : stored ^ 0x80808080;
}
INLINE Words high_codes(Encoding encoding, Words stored) {
    return low_codes(encoding, has_small_codes(encoding) ? stored >> 4 : stored);
}

// The four codes of a lane get their fifth bits from that lane of `bits`, from `first` on, a multiple of 4.
INLINE Words with_fifth_bits(Words codes, Words bits, Words first) {
    Words places = (lane_numbers() % 4 * 4 + first / 8) * 0x01010101;
    return codes | sixteen_where_set(bits, places, ((Words){0} + 0x08040201) << first % 8);
}

// The two halves of the codes of groups that are `stride` apart, with a group in each quad.
INLINE void load_codes(Encoding encoding, Place place, int64_t stride, Words *low, Words *high) {
    const uint8_t *codes = codes_at(encoding, place);
    Words stored = encoding == INT4 ? LOAD(Words, codes) : load_quads(codes, stride);
    *low = low_codes(encoding, stored);
    *high = high_codes(encoding, has_small_codes(encoding) ? stored : load_quads(codes + GROUP / 2, stride));
    if (code_bits(encoding) == 5) {
        Words bits = spread_far_words(codes - 4, stride), first = lane_numbers() % 4 * 4;
        *low = with_fifth_bits(*low, bits, first), *high = with_fifth_bits(*high, bits, first + 16);
    }
}

INLINE void widen_small_codes(Encoding encoding, Place place, Floats numbers[GROUP_VECTORS]) {
    uint8_t codes[GROUP + sizeof(Words)];
    Floats scales[2], minimum = {0};
    if (is_k_quant(encoding)) {
        const int half = place.group / HALF_GROUPS, group = place.group % HALF_GROUPS;
        const uint8_t *nibbles = place.data + nibbles_of(encoding, half, group),
                      *upper = place.data + upper_bits_of(encoding, half);
        UNROLLED for (int at = 0; at < GROUP; at += sizeof(Words))
            store(codes + at, (Floats)block_codes(encoding, load_run(nibbles + at), load_run(upper + at),
                                                  half, group, (Words){0}));
        Floats vectors[FACTOR_VECTORS];
        block_factors(encoding, place.data, vectors);
        const float *factors = (const float *)vectors;
        UNROLLED for (int part = 0; part < 2; part++) scales[part] =
            repeated(factors[encoding == Q6_K ? 2 * place.group + part : place.group]);
        if (has_minimums(encoding)) minimum = repeated(-factors[K_GROUPS + place.group]);
    } else {
        Words low, high;
        load_codes(encoding, place, 0, &low, &high);
        memcpy(codes, &low, GROUP / 2), memcpy(codes + GROUP / 2, &high, GROUP / 2);
        scales[0] = scales[1] = repeated_half(place.scale);
        if (has_minimums(encoding)) minimum = repeated_half(place.scale + 2);
    }
    const int32_t zero = has_minimums(encoding) ? 0 : middle_code(encoding);
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
        numbers[v] = __builtin_convertvector(load_bytes(codes + v * LANES) - zero, Floats) *
                     scales[2 * v / GROUP_VECTORS];
        if (has_minimums(encoding)) numbers[v] += minimum;
    }
}

__attribute__((noinline)) static void widen_intricate(Encoding encoding, const uint8_t *block, int64_t group,
                                                      Floats numbers[GROUP_VECTORS]) {
    Place place = {block, block, group};
    switch (encoding) { INTRICATE_CASES(widen_small_codes, place, numbers) default : break; }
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

// One vector of a group.
INLINE Floats widen_floats(Encoding encoding, Place place, int v) {
    const uint8_t *at = place.data + v * group_bytes(encoding) / GROUP_VECTORS;
    return encoding == FLOAT32   ? LOAD(Floats, at)
           : encoding == FLOAT16 ? load_halves(at)
                                 : (Floats)(load_shorts(at) << 16);
}

INLINE void widen_group(Encoding encoding, Place place, Floats numbers[GROUP_VECTORS]) {
    if (is_intricate(encoding)) return widen_intricate(encoding, place.data, place.group, numbers);
    if (is_integer(encoding)) return widen_integers(encoding, place, numbers);
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) numbers[v] = widen_floats(encoding, place, v);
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
    const Encoding encoding = matrix->encoding;
    BY_ENCODING(encoding, widen_numbers, matrix, row, column, count, numbers)
}
