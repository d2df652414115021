// AVX-512 without VNNI, as in Skylake.
#ifdef __x86_64__
#define VNNI 0
#include "avx512.h"

const Path avx512bw_path = {"avx512bw", multiply, widen_row};
#endif
