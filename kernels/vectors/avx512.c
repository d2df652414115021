// AVX-512 with VNNI, its products of bytes, and the same with AMX.
#ifdef __x86_64__
#define VNNI 1
#include "avx512.h"

const Path avx512_path = {"avx512", multiply, widen_row};
#if HAS_AMX
const Path amx_path = {"amx", multiply_with_amx, widen_row};
#endif
#endif
