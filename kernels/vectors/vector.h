// The vector types, and the functions over them that each path supplies. It defines these numbers first:
//
//   LANES                          how many 32-bit numbers a vector holds
//   FLOAT_ROWS, INTEGER_ROWS       the rows of x in a tile of the result that fits the registers
//   TILE_VECTORS                   the vectors across such a tile
//   BYTE_ZERO                      the code for 0 in add_byte_products: 128 if codes are unsigned, or else 0
//   SHORT_SUMS                     whether add_small_products sums in 16-bit halves, for join_halves to add
#pragma once

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#define SHUFFLED __builtin_shufflevector
#else
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#define SHUFFLED(a, b, ...) __builtin_shuffle(a, b, (Sixteen){__VA_ARGS__})
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint8_t Sixteen __attribute__((vector_size(16)));
typedef int16_t SignedShorts __attribute__((vector_size(16)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(16)));

// A quad is four lanes, or 16 bytes.
enum { QUADS = LANES / 4 };

// No address needs to be aligned.
#define LOAD(Type, address)                      \
    __extension__({                              \
        Type loaded;                             \
        memcpy(&loaded, address, sizeof loaded); \
        loaded;                                  \
    })
INLINE void store(void *address, Floats value) { memcpy(address, &value, sizeof value); }
INLINE Floats repeated(float value) { return value - (Floats){0}; }

INLINE Floats multiply_add(Floats a, Floats b, Floats sum);
INLINE float sum_of(Floats);
INLINE uint32_t largest_of(Words);

// A lane for each int8, uint16 or float16.
INLINE Ints load_bytes(const uint8_t *);
INLINE Words load_shorts(const uint8_t *);
INLINE Floats load_halves(const uint8_t *);
// The float16 in the low half of each lane.
INLINE Floats from_halves(Words);
// Sixteen numbers that each fit an int8.
INLINE Sixteen narrowed(const Ints *);

// A quad from each of QUADS places, `stride` bytes apart.
INLINE Words load_quads(const uint8_t *, int64_t stride);
// Each of QUADS words in a row, or of QUADS words or float16s that are `stride` apart, fills a quad.
INLINE Words spread_words(const void *);
INLINE Words spread_far_words(const uint8_t *, int64_t stride);
INLINE Floats spread_halves(const uint8_t *, int64_t stride);
// Transposes the 4 x 4 words that the same quad of the four vectors holds.
INLINE void transpose_quads(Words vectors[4]);

// Each byte becomes 16 or 0, by the one bit that `masks` has for it, in the byte of its quad that `places`
// names. The four bytes of a lane name the same place, which is in that lane.
INLINE Words sixteen_where_set(Words bytes, Words places, Words masks);

// Adds to each lane the products of its four codes and its four int8 of x. Small codes are below 64.
INLINE Ints add_small_products(Ints sums, Words codes, Words x);
INLINE Ints add_byte_products(Ints sums, Words codes, Words x);
#if SHORT_SUMS
INLINE Ints join_halves(Ints sums);
#else
INLINE Ints join_halves(Ints sums) { return sums; }
#endif

// The bytes of eight lanes are the codes of a group, so only a wider vector has room for a second.
#if LANES > 8
// Eight lanes' worth of bytes, twice.
INLINE Words load_run(const uint8_t *);
// The first eight lanes of one, and the other lanes of the other.
INLINE Floats by_eights(Floats first, Floats second);
#else
INLINE Words load_run(const uint8_t *at) { return LOAD(Words, at); }
INLINE Floats by_eights(Floats first, Floats second) { return (void)second, first; }
#endif

INLINE Words lane_numbers(void) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return LOAD(Words, numbers);
}

INLINE Floats repeated_half(const uint8_t *at) {
    typedef uint16_t Halves __attribute__((vector_size(32)));
    Halves halves = (Halves){0} + LOAD(uint16_t, at);
    return load_halves((const uint8_t *)&halves);
}
