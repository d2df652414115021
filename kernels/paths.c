// Which paths this processor can run.
#include "product.h"

#if defined(__x86_64__)
#include <cpuid.h>
#if HAS_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const Path amx_path, avx512_path, avx512bw_path, avx2_path, neon_path, portable_path;

#if defined(__x86_64__)
// Each needs all that those after it need.
static const Path *const paths[] = {
#if HAS_AMX
    &amx_path,
#endif
    &avx512_path, &avx512bw_path, &avx2_path, &portable_path, NULL};
enum { AVX512 = HAS_AMX, AVX512BW, AVX2, PORTABLE };

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static int best_path(void) {
    enum { YMM_STATE = 0x6, ZMM_STATE = 0xe6 };
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_FMA | bit_F16C)) return PORTABLE;
    // The system has to save the registers too.
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2) || !has_all(saved, YMM_STATE))
        return PORTABLE;
    if (!has_all(b, bit_AVX512F | bit_AVX512BW) || !has_all(saved, ZMM_STATE)) return AVX2;
    if (!(c & bit_AVX512VNNI)) return AVX512BW;
#if HAS_AMX
    // A process has to ask for the tiles, as the engine does too.
    enum { BF16_TILE_AND_INT8 = 1 << 22 | 1 << 24 | 1 << 25, REQUEST_PERMISSION = 0x1023, TILE_STATE = 18 };
    if (has_all(d, BF16_TILE_AND_INT8) && !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_STATE)) return 0;
#endif
    return AVX512;
}
#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
static const Path *const paths[] = {&neon_path, &portable_path, NULL};

static int best_path(void) {
#ifdef __linux__
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? 0 : 1;
#else
    return 0;
#endif
}
#else
static const Path *const paths[] = {&portable_path, NULL};

static int best_path(void) { return 0; }
#endif

static const Path *const *usable;
static char usable_names[64];

// Once, since asking the processor is slow in a virtual machine.
__attribute__((constructor)) static void find_paths(void) {
    usable = paths + best_path();
    for (const Path *const *path = usable; *path; path++) strcat(strcat(usable_names, (*path)->name), " ");
}

// The quickest first, each followed by a space.
EXPORTED const char *fbmodel_paths(void) { return usable_names; }

const Path *path_named(const char *name) {
    const Path *const *path = usable;
    while (*path && strcmp((*path)->name, name)) path++;
    return *path;
}
