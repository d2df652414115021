// Brings in the pages of mapped weights. It is in C so that it never waits for Python's lock.
#include "product.h"

#ifdef __linux__
#include <sys/mman.h>
#include <time.h>

// Unlike a read, the advice cannot fault on a file that was cut short. But while it lasts, no thread can
// allocate more memory, so it is given in steps, with a pause that lets a waiting thread go first.
// Linux before 5.14 does nothing.
enum { POPULATE_READ = 22, STEP_BYTES = 4 << 20 };

// `spans` has the first address and the end of each. They start where a page does.
EXPORTED void fbmodel_populate(const uintptr_t spans[][2], size_t count) {
    for (size_t span = 0; span < count; span++)
        for (uintptr_t at = spans[span][0], end = spans[span][1]; at < end; at += STEP_BYTES) {
            if (madvise((void *)at, least(STEP_BYTES, end - at), POPULATE_READ)) break;
            nanosleep(&(struct timespec){.tv_nsec = 1000}, NULL);
        }
}
#endif
