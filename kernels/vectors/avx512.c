// AVX-512 with VNNI, its products of bytes.
#ifdef __x86_64__
#define VNNI 1
#include "avx512.h"

const Path avx512_path = {"avx512", multiply, widen_row};
#endif
