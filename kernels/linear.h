// Divides a product among threads and into panels. Each file in vectors/ compiles this for its processor.
// How many threads there are never changes an answer.
#pragma once

#include "tiles.h"

enum {
    // So many rows of x are multiplied at a time, or fewer if they would take more than this once packed.
    SLAB_ROWS = 512,
    SLAB_BYTES = 16 << 20,
    // Waking another thread takes about as long as this many multiplications.
    LEAST_SHARED_WORK = 1 << 16,
    // A large product has several tasks for each thread, so that one that is held up delays it less.
    LEAST_TASK_WEIGHTS = 1 << 20,
    MOST_TASKS_EACH = 4,
    // The second cache has room for so many bytes that are fetched ahead.
    FETCHED_BYTES = 300 << 10,
    // The first cache has room for the sums of so many groups.
    SUMMED_GROUPS = 192,
};

typedef struct Job Job;
struct Job {
    Product product;
    const Tiling *tiling;
    Threads threads;
    void (*run_task)(Job *, int64_t task, Floats *scratch);
    // The tasks form a grid. Its second axis runs over the columns, and its first over the rows or the depth.
    int64_t tasks, next_task, column_parts;
    int64_t panel_groups, panel_depth, worker_vectors;
    Floats *scratch;
    void *packed;
};

static void work(void *shared, size_t worker) {
    Job *job = shared;
    for (int64_t task; (task = __atomic_fetch_add(&job->next_task, 1, __ATOMIC_RELAXED)) < job->tasks;)
        job->run_task(job, task, job->scratch + worker * job->worker_vectors);
}

static void run_tasks(Job *job, int64_t tasks, void (*run_task)(Job *, int64_t, Floats *)) {
    job->run_task = run_task, job->tasks = tasks, job->next_task = 0;
    int64_t workers = least(tasks, job->threads.count);
    if (workers > 1)
        job->threads.run(job->threads.pool, work, workers, job);
    else
        work(job, 0);
}

static Job new_job(const Product *p, Threads threads) {
    int64_t work = least(p->width * p->depth, INT32_MAX) * least(p->rows, SLAB_ROWS);
    threads.count = least(threads.count, parts_of(work, LEAST_SHARED_WORK));
    return (Job){*p, .threads = threads};
}

static int64_t wanted_tasks(const Job *job) {
    int64_t each = job->product.width * job->product.depth / job->threads.count;
    return job->threads.count * most(1, least(each / LEAST_TASK_WEIGHTS, MOST_TASKS_EACH));
}

// The result is for `free`.
static void *allocate(Job *job, int64_t vectors, int64_t packed_bytes) {
    char *memory = malloc(2 * CACHE_LINE + vectors * sizeof(Floats) + packed_bytes);
    if (!memory) return NULL;
    job->scratch = (Floats *)(memory + -(uintptr_t)memory % CACHE_LINE);
    job->packed = (char *)job->scratch + parts_of(vectors * sizeof(Floats), CACHE_LINE) * CACHE_LINE;
    return memory;
}

// Into these groups of one row of the result.
static void put_row(const Product *p, int64_t row, Span groups, const Floats *sums) {
    int64_t column = groups.start * GROUP, end = least(groups.end * GROUP, p->width);
    float *y = p->y + row * p->width;
    const float *bias = p->bias;
    for (; column + LANES <= end; column += LANES, sums++)
        store(y + column, bias ? *sums + LOAD(Floats, bias + column) : *sums);
    for (int lane = 0; column < end; column++, lane++) y[column] = (*sums)[lane] + (bias ? bias[column] : 0);
}

static void stream_part_of_columns(Job *job, int64_t task, Floats *scratch) {
    (void)scratch;
    const Product *p = &job->product;
    Span span = part_of(p->width, job->tasks, task);
    if (p->rounded)
        stream_rounded(p, job->packed, span);
    else
        stream_columns(p, span);
}

static bool stream_transposed(Job job) {
    const Product *p = &job.product;
    const bool by_blocks = is_k_quant(p->weight.encoding);
    const int64_t rounded_bytes = by_blocks ? parts_of(p->depth, K_BLOCK) * sizeof(RoundedBlock)
                                            : parts_of(p->depth, QUADS * GROUP) * sizeof(Rounded);
    void *memory = allocate(&job, 0, p->rounded * p->rows * rounded_bytes);
    if (!memory) return false;
    if (p->rounded && by_blocks) round_blocks(p, job.packed);
    if (p->rounded && !by_blocks) round_rows(p, (Span){0, p->rows}, true, job.packed);
    run_tasks(&job, least(wanted_tasks(&job), p->width), stream_part_of_columns);
    free(memory);
    return true;
}

// Any other weight streams by its rows, so tasks divide the depth, each with sums of its own.
static int64_t depth_parts(const Product *p) { return p->depth >= 1024 ? 8 : p->depth >= 256 ? 4 : 1; }
static int64_t row_vectors(const Product *p) { return parts_of(p->width, GROUP) * GROUP_VECTORS; }

static void stream_part_of_depth(Job *job, int64_t task, Floats *scratch) {
    const Product *p = &job->product;
    int64_t part = task / job->column_parts;
    Span groups = part_of(parts_of(p->width, GROUP), job->column_parts, task % job->column_parts);
    stream_rows(p, part_of(p->depth, depth_parts(p), part), groups,
                scratch + part * p->rows * row_vectors(p));
}

static bool stream_straight(Job job) {
    const Product *p = &job.product;
    int64_t groups = parts_of(p->width, GROUP), parts = depth_parts(p), vectors = p->rows * row_vectors(p);
    void *memory = allocate(&job, parts * vectors, 0);
    if (!memory) return false;
    job.column_parts =
        least(most(parts_of(job.threads.count, parts), parts_of(groups * p->rows, SUMMED_GROUPS)), groups);
    run_tasks(&job, parts * job.column_parts, stream_part_of_depth);
    for (int64_t part = 1; part < parts; part++)
        for (int64_t v = 0; v < vectors; v++) job.scratch[v] += job.scratch[part * vectors + v];
    for (int64_t row = 0; row < p->rows; row++)
        put_row(p, row, (Span){0, groups}, job.scratch + row * row_vectors(p));
    free(memory);
    return true;
}

// Has the tiles fetch what later panels are made from.
static void expect_weights(Tile *tile, Span groups, Span depth) {
    const Product *p = tile->product;
    const Matrix *weight = &p->weight;
    Span rows = p->transposed ? (Span){groups.start * GROUP, least(groups.end * GROUP, p->width)} : depth;
    if (p->transposed) groups = (Span){depth.start / GROUP, parts_of(depth.end, GROUP)};
    int64_t count = groups.end - groups.start, runs = rows.end - rows.start;
    tile->data = tile->scales = (Upcoming){0};
    if (runs <= 0 || count <= 0) return;
    Encoding encoding = weight->encoding;
    Place first = place_of(encoding, weight, rows.start, groups.start);
    tile->data =
        runs_at(first.data, row_bytes(encoding, count * GROUP), row_bytes(encoding, weight->columns), runs);
    if (has_scales_apart(encoding))
        tile->scales = runs_at(first.scale, count * 4, 4 * parts_of(weight->columns, GROUP), runs);
}

// One of `parts` spans of these rows, which start at whole units.
static Span rows_of_part(const Tiling *tiling, Span rows, int64_t parts, int64_t part) {
    int64_t unit = tiling->unit_rows;
    Span units = part_of(parts_of(rows.end - rows.start, unit), parts, part);
    return (Span){rows.start + units.start * unit, least(rows.start + units.end * unit, rows.end)};
}

static void multiply_panel(const Tiling *tiling, Tile *tile, Span all, Span groups, const uint8_t *panel,
                           Floats *sums) {
    const Product *p = tile->product;
    int64_t vectors = tile->sums_stride = (groups.end - groups.start) * GROUP_VECTORS;
    int64_t needed = least(vectors, parts_of(p->width - groups.start * GROUP, LANES));
    int64_t tiles = parts_of(all.end - all.start, tiling->unit_rows * tiling->units);
    // The fewer tiles share a panel, the sooner the next is needed.
    int64_t period = p->rows > tiling->brief_rows ? 16 : !p->transposed && tiles < 4 ? 2 : 4;
    tile->fetch_period = period * 16 / LANES;
    Span next = rows_of_part(tiling, all, tiles, 0);
    for (int64_t part = 1; part <= tiles; part++) {
        Span rows = next;
        next = rows_of_part(tiling, all, tiles, part);
        if (tiling->expect_x && part < tiles && p->rows > tiling->brief_rows) tiling->expect_x(tile, next);
        tile->row = rows.start;
        for (int64_t v = 0; v < needed; v += tiling->vectors) {
            tile->strips = panel + v * tile->strip_bytes, tile->sums = sums + v;
            tiling->compute(rows.end - rows.start, least(vectors - v, tiling->vectors), tile);
        }
        for (int64_t row = rows.start; row < rows.end; row++, sums += vectors)
            if (tile->depth.end == p->depth) put_row(p, row, groups, sums);
    }
}

// Float32 that is not transposed is a panel as it lies, and for few rows a tidier copy does not pay.
static const uint8_t *panel_for(const Tiling *tiling, Tile *tile, Span groups, Floats *panel) {
    const Product *p = tile->product;
    if (p->weight.encoding == FLOAT32 && !p->transposed && p->rows <= tiling->brief_rows &&
        groups.end * GROUP <= p->width) {
        tile->strip_bytes = sizeof *panel, tile->step_bytes = row_bytes(FLOAT32, p->width);
        return place_of(FLOAT32, &p->weight, tile->depth.start, groups.start).data;
    }
    tile->strip_bytes = STRIP * sizeof *panel, tile->step_bytes = sizeof *panel;
    tiling->fill(p, groups, tile->depth, panel);
    return (const uint8_t *)panel;
}

static void multiply_part(Job *job, int64_t task, Floats *panel) {
    const Product *p = &job->product;
    const Tiling *tiling = job->tiling;
    Span rows =
        rows_of_part(tiling, (Span){0, p->rows}, job->tasks / job->column_parts, task / job->column_parts);
    Span all = part_of(parts_of(p->width, GROUP), job->column_parts, task % job->column_parts);
    int64_t wide = job->panel_groups, deep = job->panel_depth;
    // Whole rows of a transposed weight lie together, and so come quickest, if the cache can hold them.
    bool by_rows = p->transposed && wide * GROUP * row_bytes(p->weight.encoding, p->depth) <= FETCHED_BYTES;
    Tile tile = {.product = p, .packed = job->packed};
    _Alignas(CACHE_LINE) char saved[CACHE_LINE];
    if (tiling->begin) tiling->begin(p, saved);
    for (int64_t start = all.start; start < all.end; start += wide) {
        Span groups = {start, least(start + wide, all.end)};
        Span following = {groups.end, least(groups.end + wide, all.end)};
        // The last group may have strips without columns, which are not filled.
        for (int64_t v = parts_of(p->width, LANES); v < groups.end * GROUP_VECTORS; v++)
            memset(panel + (v - start * GROUP_VECTORS) * STRIP, 0, STRIP * sizeof *panel);
        if (by_rows) expect_weights(&tile, following, (Span){0, p->depth});
        for (int64_t k = 0; k < p->depth; k += deep) {
            tile.depth = (Span){k, least(k + deep, p->depth)};
            int64_t next = tile.depth.end % p->depth;
            if (!by_rows)
                expect_weights(&tile, next ? groups : following, (Span){next, least(next + deep, p->depth)});
            const uint8_t *strips = panel_for(tiling, &tile, groups, panel);
            multiply_panel(tiling, &tile, rows, groups, strips, panel + wide * GROUP_VECTORS * STRIP);
        }
    }
    if (tiling->end) tiling->end(saved);
}

static void pack_part(Job *job, int64_t task, Floats *scratch) {
    (void)scratch;
    job->tiling->pack(&job->product,
                      rows_of_part(job->tiling, (Span){0, job->product.rows}, job->tasks, task), job->packed);
}

static bool multiply_tiled(Job job, const Tiling *tiling) {
    const Product whole = job.product;
    int64_t groups = parts_of(whole.width, GROUP), units = parts_of(whole.rows, tiling->unit_rows);
    int64_t unit_bytes = parts_of(whole.depth, QUADS * GROUP) * QUADS * tiling->packed_bytes;
    int64_t slabs =
        least(most(parts_of(whole.rows, SLAB_ROWS), parts_of(units * unit_bytes, SLAB_BYTES)), units);
    int64_t slab_units = parts_of(units, slabs), tasks = wanted_tasks(&job);
    bool is_brief = whole.rows <= tiling->brief_rows;
    job.tiling = tiling, job.column_parts = least(tasks, groups);
    job.panel_groups = is_brief ? tiling->brief.groups : tiling->lasting.groups;
    job.panel_depth = is_brief ? tiling->brief.depth : tiling->lasting.depth;
    job.worker_vectors = job.panel_groups * GROUP_VECTORS * (STRIP + slab_units * tiling->unit_rows);
    void *memory = allocate(&job, job.threads.count * job.worker_vectors, slab_units * unit_bytes);
    if (!memory) return false;
    for (int64_t slab = 0; slab < slabs; slab++) {
        Span rows = rows_of_part(tiling, (Span){0, whole.rows}, slabs, slab);
        int64_t count = job.product.rows = rows.end - rows.start;
        job.product.x = whole.x + rows.start * whole.depth,
        job.product.y = whole.y + rows.start * whole.width;
        int64_t packers = least(parts_of(count * whole.depth, 1 << 13), parts_of(count, tiling->unit_rows));
        if (tiling->pack) run_tasks(&job, least(packers, job.threads.count), pack_part);
        int64_t row_parts = most(1, least(tasks / job.column_parts, count / BRIEF_ROWS));
        run_tasks(&job, row_parts * job.column_parts, multiply_part);
    }
    free(memory);
    return true;
}

static bool multiply(const Product *p, Threads threads) {
    Job job = new_job(p, threads);
    int64_t few = p->transposed && !p->rounded ? FEW_ROWS : PASS_ROWS;
    // A pass over integers needs a whole vector's worth of groups.
    if (p->rows <= few && !(p->rounded && p->depth <= (QUADS - 1) * GROUP))
        return p->transposed ? stream_transposed(job) : stream_straight(job);
    return multiply_tiled(job, p->rounded      ? &integers
                               : p->transposed ? &transposed_floats
                                               : &straight_floats);
}
