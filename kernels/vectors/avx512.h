// AVX-512, for avx512.c and avx512bw.c.
#include <immintrin.h>

#include "../product.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,fma,f16c")
#endif

#define LANES 16
#define FLOAT_ROWS 6
#define INTEGER_ROWS 3
#define TILE_VECTORS 4
#define BYTE_ZERO (VNNI ? 128 : 0)
#define SHORT_SUMS !VNNI
#include "vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE float sum_of(Floats v) { return _mm512_reduce_add_ps(v); }
INLINE uint32_t largest_of(Words v) { return _mm512_reduce_max_epu32((__m512i)v); }

INLINE Ints load_bytes(const uint8_t *at) { return (Ints)_mm512_cvtepi8_epi32(LOAD(__m128i, at)); }
INLINE Words load_shorts(const uint8_t *at) { return (Words)_mm512_cvtepu16_epi32(LOAD(__m256i, at)); }
INLINE Floats load_halves(const uint8_t *at) { return _mm512_cvtph_ps(LOAD(__m256i, at)); }
INLINE Floats from_halves(Words v) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)v)); }
INLINE Words load_run(const uint8_t *at) { return (Words)_mm512_broadcast_i64x4(LOAD(__m256i, at)); }
INLINE Floats by_eights(Floats first, Floats second) { return _mm512_mask_mov_ps(first, 0xff00, second); }
INLINE Sixteen narrowed(const Ints *v) { return (Sixteen)_mm512_cvtepi32_epi8((__m512i)*v); }

INLINE Words load_quads(const uint8_t *at, int64_t stride) {
    __m512i v = _mm512_castsi128_si512(LOAD(__m128i, at));
    v = _mm512_inserti32x4(v, LOAD(__m128i, at + stride), 1);
    v = _mm512_inserti32x4(v, LOAD(__m128i, at + 2 * stride), 2);
    return (Words)_mm512_inserti32x4(v, LOAD(__m128i, at + 3 * stride), 3);
}

INLINE Words spread_words(const void *at) {
    Words places = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
    return (Words)_mm512_permutexvar_epi32((__m512i)places, _mm512_castsi128_si512(LOAD(__m128i, at)));
}

INLINE Words spread_far_words(const uint8_t *at, int64_t stride) {
    __m512i v = _mm512_set1_epi32(LOAD(int32_t, at));
    UNROLLED for (int quad = 1; quad < QUADS; quad++) v =
        _mm512_mask_set1_epi32(v, (__mmask16)(15 << 4 * quad), LOAD(int32_t, at + quad * stride));
    return (Words)v;
}

// For a stride from 18 to 42 bytes, at which one or two loads hold all four. The second ends with the last.
INLINE Floats spread_halves(const uint8_t *at, int64_t stride) {
    const int64_t second = 3 * stride + 2 - 64;
    Words bytes = (Words){0, 0, 1, 1, 2, 2, 3, 3} * (uint32_t)stride;
    bytes += (Words)(bytes >= 64) & (uint32_t)(64 - second);
    __m512i places = (__m512i)(bytes / 2 * 0x10001), first = LOAD(__m512i, at);
    __m512i halves = second <= 0 ? _mm512_permutexvar_epi16(places, first)
                                 : _mm512_permutex2var_epi16(first, places, LOAD(__m512i, at + second));
    return _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
}

INLINE void transpose_quads(Words v[4]) {
    __m512i a = (__m512i)v[0], b = (__m512i)v[1], c = (__m512i)v[2], d = (__m512i)v[3];
    __m512i ab_low = _mm512_unpacklo_epi32(a, b), ab_high = _mm512_unpackhi_epi32(a, b);
    __m512i cd_low = _mm512_unpacklo_epi32(c, d), cd_high = _mm512_unpackhi_epi32(c, d);
    v[0] = (Words)_mm512_unpacklo_epi64(ab_low, cd_low);
    v[1] = (Words)_mm512_unpackhi_epi64(ab_low, cd_low);
    v[2] = (Words)_mm512_unpacklo_epi64(ab_high, cd_high);
    v[3] = (Words)_mm512_unpackhi_epi64(ab_high, cd_high);
}

INLINE Words sixteen_where_set(Words bytes, Words places, Words masks) {
    __mmask64 set =
        _mm512_test_epi8_mask(_mm512_shuffle_epi8((__m512i)bytes, (__m512i)places), (__m512i)masks);
    return (Words)_mm512_maskz_mov_epi8(set, _mm512_set1_epi8(16));
}

#if VNNI
// With the intrinsic, GCC copies the sums from register to register at each step.
INLINE Ints add_byte_products(Ints sums, Words codes, Words x) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(x));
    return sums;
}
INLINE Ints add_small_products(Ints sums, Words codes, Words x) { return add_byte_products(sums, codes, x); }
#else
INLINE Ints join_halves(Ints sums) { return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }
INLINE Ints add_small_products(Ints sums, Words codes, Words x) {
    return (Ints)_mm512_add_epi16((__m512i)sums, _mm512_maddubs_epi16((__m512i)codes, (__m512i)x));
}
// The instruction wants one side unsigned, so the signs move to x.
INLINE Ints add_byte_products(Ints sums, Words codes, Words x) {
    __mmask64 negative = _mm512_movepi8_mask((__m512i)codes);
    __m512i signed_x = _mm512_mask_sub_epi8((__m512i)x, negative, _mm512_setzero_si512(), (__m512i)x);
    return sums + join_halves((Ints)_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)codes), signed_x));
}
#endif

#include "../linear.h"
#if VNNI && HAS_AMX
#include "amx.h"
#endif

#ifdef __clang__
#pragma clang attribute pop
#endif
