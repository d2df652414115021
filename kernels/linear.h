// Divides a product among threads and into panels. Each file in vectors/ compiles this for its processor.
// How many threads there are never changes an answer.
#pragma once

#include "tiles.h"

#ifndef T
#define T(name, value) value
#endif

enum {
    // A task takes at most so many rows of x, whose sums it keeps until they are whole.
    TASK_ROWS = 512,
    // Up to so many rows, a panel is used so briefly that it has to fit the first cache.
    BRIEF_ROWS = 48,
    PANEL_GROUPS = 4,
    // Waking another thread takes about as long as this many multiplications.
    LEAST_SHARED_WORK = 1 << 16,
};

typedef struct Job Job;
struct Job {
    const Product *product;
    void (*run_task)(Job *, int64_t task, Floats *scratch);
    int64_t tasks, next_task;
    // The tasks form a grid. Its second axis runs over the columns, and its first over the rows or the depth.
    int64_t column_parts;
    Rounded *rounded;
    Floats *scratch;
    int64_t worker_vectors;
};

// One of `parts` spans of nearly equal length.
static Span part_of(Span whole, int64_t parts, int64_t part) {
    int64_t size = (whole.end - whole.start) / parts, longer = (whole.end - whole.start) % parts;
    int64_t start = whole.start + part * size + least(part, longer);
    return (Span){start, start + size + (part < longer)};
}

static void work(void *shared, size_t worker) {
    Job *job = shared;
    for (int64_t task; (task = __atomic_fetch_add(&job->next_task, 1, __ATOMIC_RELAXED)) < job->tasks;)
        job->run_task(job, task, job->scratch + worker * job->worker_vectors);
}

static void run_tasks(Job *job, Threads threads, int64_t tasks, void (*run_task)(Job *, int64_t, Floats *)) {
    job->run_task = run_task, job->tasks = tasks, job->next_task = 0;
    if (least(tasks, threads.count) > 1) threads.run(threads.pool, work, least(tasks, threads.count), job);
    else work(job, 0);
}

static bool is_streamed(const Product *p) { return p->rows <= FEW_ROWS && !(p->rounded && p->depth <= (QUADS - 1) * GROUP); }

static void round_rows(Job *job, int64_t task, Floats *scratch) {
    (void)scratch;
    const Product *p = job->product;
    int64_t groups = parts_of(p->depth, GROUP), whole = groups / QUADS * QUADS;
    int64_t shift = is_streamed(p) ? (QUADS - groups % QUADS) % QUADS : 0; // See integer_dots.
    Span rows = part_of((Span){0, p->rows}, job->tasks, task);
    if (shift) memset(job->rounded + whole / QUADS * p->rows + rows.start, 0, (rows.end - rows.start) * sizeof(Rounded));
    for (int64_t row = rows.start; row < rows.end; row++) {
        for (int64_t group = 0; group < groups; group++) {
            const float *x = p->x + row * p->depth + group * GROUP;
            int64_t quad = group % QUADS + (group < whole ? 0 : shift);
            round_group(p->weight.encoding, x, p->depth - group * GROUP, job->rounded + group / QUADS * p->rows + row, quad);
        }
    }
}

static void stream_columns(Job *job, int64_t task, Floats *scratch) {
    (void)scratch;
    const Product *p = job->product;
    Span columns = part_of((Span){0, p->width}, job->tasks, task);
    if (p->rounded) stream_integers(p, job->rounded, columns);
    else stream_floats(p, columns);
}

// A weight that is not transposed streams by its rows, so tasks divide the depth, each with sums of its own.
static int64_t depth_parts(const Product *p) { return p->depth >= 1024 ? 8 : p->depth >= 256 ? 4 : 1; }
static int64_t result_vectors(const Product *p) { return p->rows * parts_of(p->width, GROUP) * GROUP_VECTORS; }

static void stream_depth(Job *job, int64_t task, Floats *scratch) {
    const Product *p = job->product;
    int64_t part = task / job->column_parts;
    Span groups = part_of((Span){0, parts_of(p->width, GROUP)}, job->column_parts, task % job->column_parts);
    stream_rows(p, part_of((Span){0, p->depth}, depth_parts(p), part), groups, scratch + part * result_vectors(p));
}

// Into these groups of one row of the result.
static void put_row(const Product *p, int64_t row, Span groups, const Floats *sums) {
    int64_t column = groups.start * GROUP, end = least(groups.end * GROUP, p->width);
    float *y = p->y + row * p->width;
    const float *bias = p->bias;
    for (; column + LANES <= end; column += LANES, sums++) store(y + column, bias ? *sums + LOAD(Floats, bias + column) : *sums);
    for (int lane = 0; column < end; column++, lane++) y[column] = (*sums)[lane] + (bias ? bias[column] : 0);
}

static void join_depth_parts(const Product *p, Floats *sums) {
    int64_t vectors = result_vectors(p);
    for (int64_t part = 1; part < depth_parts(p); part++)
        for (int64_t v = 0; v < vectors; v++) sums[v] += sums[part * vectors + v];
    for (int64_t row = 0; row < p->rows; row++) put_row(p, row, (Span){0, parts_of(p->width, GROUP)}, sums + row * (vectors / p->rows));
}

static Upcoming runs_of(const uint8_t *first, int64_t length, int64_t stride, int64_t runs) {
    uintptr_t at = (uintptr_t)first;
    if ((at | stride) % CACHE_LINE) length += CACHE_LINE - 1;
    if (length >= stride) return (Upcoming){at, -1, at + runs * stride, 0, 0};
    return (Upcoming){at, at + length, at + runs * stride, length, stride};
}

// Has the tiles fetch what a later panel is made from.
static void expect(Tile *tile, Span groups, Span depth) {
    const Product *p = tile->product;
    const Matrix *weight = &p->weight;
    Span columns = {groups.start * GROUP, least(groups.end * GROUP, p->width)}, rows = p->transposed ? columns : depth;
    if (p->transposed) groups = (Span){depth.start / GROUP, parts_of(depth.end, GROUP)};
    tile->data = tile->scales = (Upcoming){0};
    if (rows.start >= rows.end || groups.start >= groups.end) return;
    Encoding encoding = weight->encoding;
    Place first = place_of(encoding, weight, rows.start, groups.start);
    int64_t count = groups.end - groups.start, runs = rows.end - rows.start;
    tile->data = runs_of(first.data, count * group_bytes(encoding), row_bytes(encoding, weight->columns), runs);
    if (has_scales_apart(encoding)) tile->scales = runs_of(first.scale, count * 4, 4 * parts_of(weight->columns, GROUP), runs);
}

static void multiply_panel(Tile *tile, Span rows, Span groups, const Floats *panel, Floats *sums) {
    const Product *p = tile->product;
    int64_t vectors = (groups.end - groups.start) * GROUP_VECTORS;
    int64_t needed = least(vectors, parts_of(p->width - groups.start * GROUP, LANES));
    int64_t left = rows.end - rows.start, tiles = parts_of(left, p->rounded ? INTEGER_ROWS : FLOAT_ROWS);
    int64_t size = left / tiles, longer = left % tiles;
    tile->sums_stride = vectors, tile->row = rows.start;
    for (int64_t t = 0; t < tiles; t++) {
        int64_t count = size + (t < longer);
        for (int64_t v = 0; v < needed; v += TILE_VECTORS) {
            tile->strips = panel + v * STRIP, tile->sums = sums + v;
            compute_tile(count, least(vectors - v, TILE_VECTORS), tile);
        }
        for (int64_t row = 0; tile->depth.end == p->depth && row < count; row++) put_row(p, tile->row + row, groups, sums + row * vectors);
        tile->row += count, sums += count * vectors;
    }
}

static void multiply_part(Job *job, int64_t task, Floats *panel) {
    const Product *p = job->product;
    Span rows = part_of((Span){0, p->rows}, job->tasks / job->column_parts, task / job->column_parts);
    Span all = part_of((Span){0, parts_of(p->width, GROUP)}, job->column_parts, task % job->column_parts);
    bool is_brief = rows.end - rows.start <= T(BRIEF, BRIEF_ROWS);
    int64_t wide = is_brief ? T(BW, 2) : p->rounded ? T(IW, 2) : T(FW, PANEL_GROUPS);
    int64_t deep = p->rounded ? T(ID, 512) : is_brief ? T(BD, 128) : T(FD, 256);
    Floats *sums = panel + PANEL_GROUPS * GROUP_VECTORS * STRIP;
    // The last strips of the last panel may have no columns, and so are not filled.
    if (all.end * GROUP > p->width) memset(panel, 0, (sums - panel) * sizeof *panel);
    Tile tile = {.product = p, .rounded = job->rounded};
    for (int64_t start = all.start; start < all.end; start += wide) {
        Span groups = {start, least(start + wide, all.end)}, following = {groups.end, least(groups.end + wide, all.end)};
        bool whole_rows = p->transposed && is_brief && T(LINEAR, 1);
        if (whole_rows) expect(&tile, following, (Span){0, p->depth});
        for (int64_t k = 0; k < p->depth; k += deep) {
            tile.depth = (Span){k, least(k + deep, p->depth)};
            int64_t next = tile.depth.end % p->depth;
            if (!whole_rows) expect(&tile, next ? groups : following, (Span){next, least(next + deep, p->depth)});
            fill_panel(p, groups, tile.depth, panel);
            multiply_panel(&tile, rows, groups, panel, sums);
        }
    }
}

static bool multiply(const Product *p, Threads threads) {
    int64_t groups = parts_of(p->width, GROUP), weights = p->width * p->depth;
    threads.count = least(threads.count, parts_of(least(weights, INT32_MAX) * least(p->rows, TASK_ROWS), LEAST_SHARED_WORK));
    // A large product has several tasks for each thread, so that one that is held up delays it less.
    int64_t tasks = threads.count * most(1, least(weights / threads.count >> T(TASK, 20), T(MAXT, 4)));
    bool streamed = is_streamed(p);
    Job job = {.product = p};
    if (!streamed) job.worker_vectors = PANEL_GROUPS * GROUP_VECTORS * (STRIP + least(p->rows, TASK_ROWS));
    int64_t vectors = streamed && !p->transposed ? depth_parts(p) * result_vectors(p) : threads.count * job.worker_vectors;
    int64_t rounded = p->rounded ? parts_of(p->depth, QUADS * GROUP) * p->rows : 0;
    char *memory = malloc(CACHE_LINE + vectors * sizeof(Floats) + rounded * sizeof(Rounded));
    if (!memory) return false;
    job.scratch = (Floats *)(memory + -(uintptr_t)memory % CACHE_LINE);
    job.rounded = (Rounded *)(job.scratch + vectors);

    if (p->rounded) run_tasks(&job, threads, p->rows * p->depth < 1 << 13 ? 1 : least(threads.count, p->rows), round_rows);
    if (streamed && p->transposed) {
        run_tasks(&job, threads, least(tasks, p->width), stream_columns);
    } else if (streamed) {
        job.column_parts = least(most(parts_of(threads.count, depth_parts(p)), groups * p->rows / 256), groups);
        run_tasks(&job, threads, depth_parts(p) * job.column_parts, stream_depth);
        join_depth_parts(p, job.scratch);
    } else {
        job.column_parts = least(tasks, groups);
        int64_t row_parts = most(parts_of(p->rows, TASK_ROWS), least(tasks / job.column_parts, p->rows / BRIEF_ROWS));
        run_tasks(&job, threads, row_parts * job.column_parts, multiply_part);
    }
    free(memory);
    return true;
}
