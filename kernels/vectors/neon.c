// NEON, with the products of bytes that came with Armv8.2.
#ifdef __aarch64__
#include <arm_neon.h>

#include "../product.h"

#define LANES 4
#define FLOAT_ROWS 6
#define INTEGER_ROWS 3
#define TILE_VECTORS 4
#define BYTE_ZERO 0
#define SHORT_SUMS 0
#include "vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
INLINE float sum_of(Floats v) { return vaddvq_f32(v); }
INLINE uint32_t largest_of(Words v) { return vmaxvq_u32(v); }

INLINE Ints load_bytes(const uint8_t *at) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(LOAD(uint32_t, at)))));
}
INLINE Words load_shorts(const uint8_t *at) { return vmovl_u16(LOAD(uint16x4_t, at)); }
INLINE Floats load_halves(const uint8_t *at) { return vcvt_f32_f16(LOAD(float16x4_t, at)); }
INLINE Floats from_halves(Words v) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(v))); }

INLINE Sixteen narrowed(const Ints *v) {
    int16x8_t first = vmovn_high_s32(vmovn_s32(v[0]), v[1]), second = vmovn_high_s32(vmovn_s32(v[2]), v[3]);
    return (Sixteen)vmovn_high_s16(vmovn_s16(first), second);
}

INLINE Words load_quads(const uint8_t *at, int64_t stride) { return (void)stride, LOAD(Words, at); }
INLINE Words spread_words(const void *at) { return vdupq_n_u32(LOAD(uint32_t, at)); }
INLINE Words spread_far_words(const uint8_t *at, int64_t stride) { return (void)stride, spread_words(at); }
INLINE Floats spread_halves(const uint8_t *at, int64_t stride) {
    return (void)stride, vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(LOAD(uint16_t, at))));
}

INLINE void transpose_quads(Words v[4]) {
    Words ac_low = vzip1q_u32(v[0], v[2]), ac_high = vzip2q_u32(v[0], v[2]);
    Words bd_low = vzip1q_u32(v[1], v[3]), bd_high = vzip2q_u32(v[1], v[3]);
    v[0] = vzip1q_u32(ac_low, bd_low);
    v[1] = vzip2q_u32(ac_low, bd_low);
    v[2] = vzip1q_u32(ac_high, bd_high);
    v[3] = vzip2q_u32(ac_high, bd_high);
}

INLINE Words sixteen_where_set(Words bytes, Words places, Words masks) {
    return (Words)vtstq_u8(vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)places), (uint8x16_t)masks) & 0x10101010;
}

// Compilers disagree on how one file may ask for this instruction, and their assemblers do not.
INLINE Ints add_byte_products(Ints sums, Words codes, Words x) {
    __asm__(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(x));
    return sums;
}
INLINE Ints add_small_products(Ints sums, Words codes, Words x) { return add_byte_products(sums, codes, x); }

#include "../linear.h"

const Path neon_path = {"neon", multiply, widen_row};
#endif
