// AVX2, with FMA and F16C.
#ifdef __x86_64__
#include <immintrin.h>

#include "../product.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define FLOAT_ROWS 6
#define INTEGER_ROWS 4
#define TILE_VECTORS 2
#define BYTE_ZERO 0
#define SHORT_SUMS 1
#include "vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

INLINE float sum_of(Floats v) {
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

INLINE uint32_t largest_of(Words v) {
    __m128i half = _mm_max_epu32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    half = _mm_max_epu32(half, _mm_srli_si128(half, 8));
    return (uint32_t)_mm_cvtsi128_si32(_mm_max_epu32(half, _mm_srli_si128(half, 4)));
}

INLINE Ints load_bytes(const uint8_t *at) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(LOAD(int64_t, at)));
}
INLINE Words load_shorts(const uint8_t *at) { return (Words)_mm256_cvtepu16_epi32(LOAD(__m128i, at)); }
INLINE Floats load_halves(const uint8_t *at) { return _mm256_cvtph_ps(LOAD(__m128i, at)); }

INLINE Floats from_halves(Words v) {
    __m256i low = (__m256i)(v & 0xffff);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE Sixteen narrowed(const Ints *v) {
    __m256i shorts = _mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]), 0xd8);
    return (Sixteen)_mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
}

INLINE Words load_quads(const uint8_t *at, int64_t stride) {
    return (Words)_mm256_set_m128i(LOAD(__m128i, at + stride), LOAD(__m128i, at));
}

INLINE Words spread_words(const void *at) {
    __m256i both = _mm256_set1_epi64x(LOAD(int64_t, at));
    return (Words)_mm256_permutevar_ps((__m256)both, _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1));
}

INLINE Words spread_far_words(const uint8_t *at, int64_t stride) {
    __m256i first = _mm256_set1_epi32(LOAD(int32_t, at)),
            second = _mm256_set1_epi32(LOAD(int32_t, at + stride));
    return (Words)_mm256_blend_epi32(first, second, 0xf0);
}

INLINE Floats spread_halves(const uint8_t *at, int64_t stride) {
    __m128i first = _mm_set1_epi16(LOAD(int16_t, at)), second = _mm_set1_epi16(LOAD(int16_t, at + stride));
    return _mm256_cvtph_ps(_mm_blend_epi32(first, second, 0xc));
}

INLINE void transpose_quads(Words v[4]) {
    __m256i a = (__m256i)v[0], b = (__m256i)v[1], c = (__m256i)v[2], d = (__m256i)v[3];
    __m256i ab_low = _mm256_unpacklo_epi32(a, b), ab_high = _mm256_unpackhi_epi32(a, b);
    __m256i cd_low = _mm256_unpacklo_epi32(c, d), cd_high = _mm256_unpackhi_epi32(c, d);
    v[0] = (Words)_mm256_unpacklo_epi64(ab_low, cd_low);
    v[1] = (Words)_mm256_unpackhi_epi64(ab_low, cd_low);
    v[2] = (Words)_mm256_unpacklo_epi64(ab_high, cd_high);
    v[3] = (Words)_mm256_unpackhi_epi64(ab_high, cd_high);
}

// The bit gives 16 its sign. A lane's last byte may test the highest bit, which is negative, so it has -16.
INLINE Words sixteen_where_set(Words bytes, Words places, Words masks) {
    Words bits = (Words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)places) & masks;
    return (Words)_mm256_sign_epi8((__m256i)(0x10101010 | (masks >> 31) * 0xe0000000), (__m256i)bits);
}

INLINE Ints join_halves(Ints sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

INLINE Ints add_small_products(Ints sums, Words codes, Words x) {
    sums = (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)codes, (__m256i)x));
    __asm__("" : "+x"(sums)); // Or the compiler takes all products first, and runs out of registers.
    return sums;
}

// The instruction wants one side unsigned, so the signs move to x.
INLINE Ints add_byte_products(Ints sums, Words codes, Words x) {
    __m256i signed_x = _mm256_sign_epi8((__m256i)x, (__m256i)codes);
    sums += join_halves((Ints)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes), signed_x));
    __asm__("" : "+x"(sums));
    return sums;
}

#include "../linear.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const Path avx2_path = {"avx2", multiply, widen_row};
#endif
