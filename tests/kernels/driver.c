// Serves a path to drivers.py, where the engine cannot go: on other processors, and beside unmapped pages.
// Without arguments it names the usable paths. Given one, it answers requests on its input until that ends.
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "product.h"

const char *fbmodel_paths(void);

enum { MAX_THREADS = 8, AT_THE_END = -1 };

// The four arrays follow it. With no `threads`, it asks for the matrix's rows instead of a product.
typedef struct {
    int64_t encoding, rows, columns, transposed, rounded, x_rows, threads;
    int64_t data_offset, scales_offset;
    int64_t data_bytes, scales_bytes, x_bytes, bias_bytes;
} Request;

static void require(bool fact, const char *what) {
    if (!fact) fprintf(stderr, "driver: cannot %s\n", what), exit(2);
}

static void *read_into(void *place, size_t size) {
    require(place && fread(place, 1, size, stdin) == size, "read a request");
    return place;
}

static float *read_floats(size_t size) { return size ? read_into(malloc(size), size) : NULL; }

// Read-only bytes between two pages that cannot be read.
typedef struct {
    uint8_t *mapping, *bytes;
    size_t size;
} Fenced;

static Fenced read_fenced(int64_t size, int64_t offset) {
    int64_t page = sysconf(_SC_PAGESIZE), room = parts_of(most(size, 1) + most(offset, 0), page) * page;
    uint8_t *mapping = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(mapping != MAP_FAILED && !mprotect(mapping + page, room, PROT_READ | PROT_WRITE), "map");
    memset(mapping + page, 0xff, room); // NaN in every type.
    uint8_t *bytes = read_into(mapping + page + (offset == AT_THE_END ? room - size : offset), size);
    require(!mprotect(mapping + page, room, PROT_READ), "protect");
    return (Fenced){mapping, bytes, room + 2 * page};
}

typedef struct {
    pthread_t thread;
    void (*work)(void *, size_t);
    void *job;
    size_t number;
} Worker;

static void *start(void *shared) {
    Worker *worker = shared;
    worker->work(worker->job, worker->number);
    return NULL;
}

static void run(void *pool, void (*work)(void *, size_t), size_t count, void *job) {
    Worker workers[MAX_THREADS];
    require((int64_t)count <= least(((Request *)pool)->threads, MAX_THREADS), "have so many workers");
    for (size_t i = 0; i < count; i++) {
        workers[i] = (Worker){.work = work, .job = job, .number = i};
        require(!pthread_create(&workers[i].thread, NULL, start, workers + i), "start a thread");
    }
    for (size_t i = 0; i < count; i++) pthread_join(workers[i].thread, NULL);
}

static void answer(const Path *path, Request r) {
    Fenced data = read_fenced(r.data_bytes, r.data_offset);
    Fenced scales = read_fenced(r.scales_bytes, r.scales_offset);
    float *x = read_floats(r.x_bytes), *bias = read_floats(r.bias_bytes);
    Matrix weight = {r.encoding, r.rows, r.columns, data.bytes, scales.bytes};
    int64_t depth = r.transposed ? r.columns : r.rows, width = r.transposed ? r.rows : r.columns;
    size_t size = sizeof(float) * (r.threads ? r.x_rows * width : r.rows * r.columns);
    float *y = memset(malloc(size), 0xff, size);
    if (r.threads) {
        Product product = {weight, r.transposed, r.rounded, r.x_rows, depth, width, x, bias, y};
        require(path->multiply(&product, (Threads){r.threads, run, &r}), "multiply");
    } else {
        for (int64_t row = 0; row < r.rows; row++)
            path->widen_row(&weight, row, 0, r.columns, y + row * r.columns);
    }
    require(fwrite(y, 1, size, stdout) == size && !fflush(stdout), "answer");
    free(x), free(bias), free(y);
    munmap(data.mapping, data.size), munmap(scales.mapping, scales.size);
}

int main(int count, char **arguments) {
    if (count == 1) return puts(fbmodel_paths()) < 0;
    const Path *path = path_named(arguments[1]);
    require(path, "run that path");
    for (Request request; fread(&request, sizeof request, 1, stdin);) answer(path, request);
    return 0;
}
