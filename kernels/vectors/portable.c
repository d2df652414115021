// For any little-endian processor. The compiler maps these vectors to whatever that has.
#include "../product.h"

#define LANES 4
#define FLOAT_ROWS 4
#define INTEGER_ROWS 2
#define TILE_VECTORS 2
#define BYTE_ZERO 0
#define SHORT_SUMS 0
#include "vector.h"

typedef int8_t FourBytes __attribute__((vector_size(4)));
typedef uint16_t FourShorts __attribute__((vector_size(8)));

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
INLINE float sum_of(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE uint32_t largest_of(Words v) { return (uint32_t)most(most(v[0], v[1]), most(v[2], v[3])); }

INLINE Floats from_halves(Words halves) {
    Words magnitude = halves & 0x7fff, rebiased = (magnitude << 13) + ((127 - 15) << 23);
    Words is_subnormal = (Words)(magnitude < 0x400), is_not_finite = (Words)(magnitude >= 0x7c00);
    Words subnormal = (Words)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
    Words bits = (subnormal & is_subnormal) | (rebiased & ~is_subnormal) | (is_not_finite & 0x7f800000);
    return (Floats)(bits | (halves & 0x8000) << 16);
}

INLINE Ints load_bytes(const uint8_t *at) { return __builtin_convertvector(LOAD(FourBytes, at), Ints); }
INLINE Words load_shorts(const uint8_t *at) { return __builtin_convertvector(LOAD(FourShorts, at), Words); }
INLINE Floats load_halves(const uint8_t *at) { return from_halves(load_shorts(at)); }

INLINE Sixteen narrowed(const Ints *v) {
    uint8_t bytes[16];
    for (int i = 0; i < 16; i++) bytes[i] = (uint8_t)v[i / 4][i % 4];
    return LOAD(Sixteen, bytes);
}

INLINE Words load_quads(const uint8_t *at, int64_t stride) { return (void)stride, LOAD(Words, at); }
INLINE Words spread_words(const void *at) { return (Words){0} + LOAD(uint32_t, at); }
INLINE Words spread_far_words(const uint8_t *at, int64_t stride) { return (void)stride, spread_words(at); }
INLINE Floats spread_halves(const uint8_t *at, int64_t stride) {
    return (void)stride, from_halves((Words){0} + LOAD(uint16_t, at));
}

INLINE void transpose_quads(Words v[4]) {
    Words a = v[0], b = v[1], c = v[2], d = v[3];
    UNROLLED for (int i = 0; i < 4; i++) v[i] = (Words){a[i], b[i], c[i], d[i]};
}

INLINE Words sixteen_where_set(Words bytes, Words places, Words masks) {
    Words bits = (bytes >> places % 4 * 8 & 0xff) * 0x01010101 & masks;
    return (bits + 0x7f7f7f7f) >> 3 & 0x10101010;
}

INLINE SignedShorts even_bytes(Words v) { return (SignedShorts)((UnsignedShorts)v << 8) >> 8; }
INLINE SignedShorts odd_bytes(Words v) { return (SignedShorts)v >> 8; }

// x is never -128, so two products fit in 16 bits.
INLINE Ints add_byte_products(Ints sums, Words codes, Words x) {
    Words pairs = (Words)(even_bytes(codes) * even_bytes(x) + odd_bytes(codes) * odd_bytes(x));
    return sums + ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
}
INLINE Ints add_small_products(Ints sums, Words codes, Words x) { return add_byte_products(sums, codes, x); }

#include "../linear.h"

const Path portable_path = {"portable", multiply, widen_row};
