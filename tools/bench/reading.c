/* Read memory as quickly as one core can. It keeps more reads in flight when they are far apart. */
#include <stddef.h>
#include <stdint.h>

enum { LINE = 64 };

/* Takes a word of each cache line, from `streams` parts in turn, and asks for the line `ahead` bytes on. */
uint64_t read_lines(const char *start, size_t size, size_t streams, size_t ahead) {
    size_t part = size / streams / LINE * LINE;
    uint64_t sum = 0;
    for (const char *first = start; first < start + part; first += LINE)
        for (size_t stream = 0; stream < streams; stream++) {
            const char *line = first + stream * part;
            if (ahead) __builtin_prefetch(line + ahead, 0, 2);
            sum += *(const uint64_t *)line;
        }
    return sum;
}
