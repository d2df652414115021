/* Preloaded, this makes CPUID deny AVX-512 and its successors, so that a process picks its AVX2 kernels.
 *
 * The kernel is asked to turn every CPUID into a SIGSEGV, whose handler gives the censored answer.
 * Threads inherit that setting. An exec clears it, and then loads this library again.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define BIT(n) (1u << (n))
enum { EAX, EBX, ECX, EDX, REGISTERS };

static const unsigned char CPUID_OPCODE[] = {0x0F, 0xA2};
static const unsigned EXTENDED_FEATURES = 7;
/* By subleaf. The bits are numbers because older compilers lack names for the newer ones. */
static const unsigned HIDDEN[][REGISTERS] = {
    {
        /* F, DQ, IFMA, PF, ER, CD, BW, VL */
        [EBX] = BIT(16) | BIT(17) | BIT(21) | BIT(26) | BIT(27) | BIT(28) | BIT(30) | BIT(31),
        /* VBMI, VBMI2, VNNI, BITALG, VPOPCNTDQ */
        [ECX] = BIT(1) | BIT(6) | BIT(11) | BIT(12) | BIT(14),
        /* 4VNNIW, 4FMAPS, VP2INTERSECT, AMX-BF16, FP16, AMX-TILE, AMX-INT8 */
        [EDX] = BIT(2) | BIT(3) | BIT(8) | BIT(22) | BIT(23) | BIT(24) | BIT(25),
    },
    {
        /* AVX-VNNI, BF16, AMX-FP16 */
        [EAX] = BIT(4) | BIT(5) | BIT(21),
        /* AVX10 */
        [EDX] = BIT(19),
    },
};

/* What the program believes handles SIGSEGV. */
static struct sigaction programs_action;

static int libc_sigaction(int number, const struct sigaction *action, struct sigaction *previous) {
    static __typeof__(sigaction) *next;
    if (!next) next = dlsym(RTLD_NEXT, "sigaction");
    return next(number, action, previous);
}

/* Python's faulthandler, which pytest turns on, would otherwise displace us and die at the next CPUID. */
int sigaction(int number, const struct sigaction *action, struct sigaction *previous) {
    if (number != SIGSEGV) return libc_sigaction(number, action, previous);
    struct sigaction before = programs_action;
    if (action) programs_action = *action;
    if (previous) *previous = before;
    return 0;
}

static int trap_cpuid(int trapped) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, !trapped); }

static void censored_cpuid(unsigned leaf, unsigned subleaf, unsigned answer[REGISTERS]) {
    int interrupted_errno = errno;
    trap_cpuid(0);
    __cpuid_count(leaf, subleaf, answer[EAX], answer[EBX], answer[ECX], answer[EDX]);
    trap_cpuid(1);
    errno = interrupted_errno;
    if (leaf == EXTENDED_FEATURES && subleaf < sizeof HIDDEN / sizeof *HIDDEN)
        for (int r = 0; r < REGISTERS; r++) answer[r] &= ~HIDDEN[subleaf][r];
}

static void pass_on(int number, siginfo_t *cause, void *context) {
    if (programs_action.sa_handler == SIG_DFL || programs_action.sa_handler == SIG_IGN) {
        libc_sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        raise(number);
    } else if (programs_action.sa_flags & SA_SIGINFO) {
        programs_action.sa_sigaction(number, cause, context);
    } else {
        programs_action.sa_handler(number);
    }
}

static void on_fault(int number, siginfo_t *cause, void *context) {
    static const int SAVED_AS[REGISTERS] = {REG_RAX, REG_RBX, REG_RCX, REG_RDX};
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    /* Only a protection fault can be CPUID. After any other, the instruction may not even be readable. */
    if (cause->si_code != SI_KERNEL || memcmp((void *)saved[REG_RIP], CPUID_OPCODE, sizeof CPUID_OPCODE)) {
        pass_on(number, cause, context);
        return;
    }
    unsigned answer[REGISTERS];
    censored_cpuid(saved[REG_RAX], saved[REG_RCX], answer);
    for (int r = 0; r < REGISTERS; r++) saved[SAVED_AS[r]] = answer[r];
    saved[REG_RIP] += sizeof CPUID_OPCODE;
}

__attribute__((constructor)) static void hide_avx512(void) {
    const struct sigaction ours = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    if (libc_sigaction(SIGSEGV, &ours, NULL) || trap_cpuid(1)) {
        /* Carrying on would pass AVX-512's results off as AVX2's. */
        perror("hide_avx512");
        exit(EXIT_FAILURE);
    }
}
