// A tile of the result stays in registers while some rows of x meet some strips of a panel.
#pragma once

#include "panels.h"

// Bytes that the tiles bring into the cache, a few lines at a time, so that reading overlaps computing.
// Each stream has runs of `length` bytes, `stride` apart, and lies `gap` after the stream before.
typedef struct {
    uintptr_t at, run_end, end;
    int64_t length, stride, gap;
} Upcoming;

static Upcoming runs_at(const void *first, int64_t length, int64_t stride, int64_t runs) {
    uintptr_t at = (uintptr_t)first;
    if ((at | stride) % CACHE_LINE) length += CACHE_LINE - 1;
    int64_t gap = length >= stride ? runs * stride / STREAMS : parts_of(runs, STREAMS) * stride;
    return (Upcoming){at, at + (length >= stride ? gap + CACHE_LINE : length), at + gap, length, stride, gap};
}

INLINE void fetch_lines(Upcoming *next) {
    if (next->at >= next->end) return;
    EACH_STREAM __builtin_prefetch((const void *)(next->at + s * next->gap), 0, 2);
    next->at += CACHE_LINE;
    if (next->at >= next->run_end) next->at = (next->run_end += next->stride) - next->length;
}

// `sums` has a row of `sums_stride` vectors for each row of the tile, and holds nothing yet at depth 0.
typedef struct {
    const Product *product;
    const void *packed;
    int64_t row, sums_stride;
    Span depth;
    const Floats *strips;
    Floats *sums;
    Upcoming data, scales, x;
} Tile;

// A way to multiply many rows.
typedef struct {
    // A tile has up to `units` times `unit_rows` rows of x, and up to `vectors` strips.
    int64_t unit_rows, units, vectors;
    // A panel's groups of columns and its depth, for up to BRIEF_ROWS rows of x and for more.
    struct {
        int64_t groups, depth;
    } brief, lasting;
    // If x has to be packed first, the bytes that this takes for each unit and group.
    int64_t packed_bytes;
    void (*pack)(const Product *, Span rows, void *packed);
    void (*fill)(const Product *, Span groups, Span depth, Floats *panel);
    // Optional: has the tiles fetch these rows of x, and runs before and after a thread's tiles.
    void (*expect_x)(Tile *, Span rows);
    void (*begin)(const Product *, void *saved), (*end)(void *saved);
    void (*compute)(int64_t rows, int64_t vectors, Tile *);
} Tiling;

#define EACH_SUM UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < vectors; v++)

INLINE void float_tile(int rows, int vectors, Tile *tile) {
    const int64_t stride = tile->product->depth, count = tile->depth.end - tile->depth.start;
    const float *x = tile->product->x + tile->row * stride + tile->depth.start;
    const Floats *strips = tile->strips;
    Upcoming next = tile->data;
    Floats sums[FLOAT_ROWS][TILE_VECTORS];
    EACH_SUM sums[row][v] = tile->depth.start ? tile->sums[row * tile->sums_stride + v] : (Floats){0};
#define STEP(k) \
    EACH_SUM sums[row][v] = multiply_add(strips[v * STRIP + k], repeated(x[row * stride + k]), sums[row][v])
    for (const float *end = x + count / 4 * 4; x < end; x += 4, strips += 4) {
        fetch_lines(&next);
        fetch_lines(&tile->x);
        UNROLLED for (int k = 0; k < 4; k++) STEP(k);
    }
    for (int k = 0; k < count % 4; k++) STEP(k);
    EACH_SUM tile->sums[row * tile->sums_stride + v] = sums[row][v];
    tile->data = next;
}

INLINE void integer_tile(int rows, int vectors, bool nibbles, Tile *tile) {
    const Words *strips = (const Words *)tile->strips;
    const uint64_t end = parts_of(tile->depth.end, GROUP), all_rows = tile->product->rows;
    const Rounded *rounded = (const Rounded *)tile->packed + tile->row;
    Upcoming next = tile->data;
    Floats sums[INTEGER_ROWS][TILE_VECTORS];
    EACH_SUM sums[row][v] = tile->depth.start ? tile->sums[row * tile->sums_stride + v] : (Floats){0};
    for (uint64_t group = tile->depth.start / GROUP; group < end; group++, strips += CODE_VECTORS + 1) {
        const Rounded *x = rounded + group / QUADS * all_rows;
        const uint64_t quad = group % QUADS;
        Ints products[INTEGER_ROWS][TILE_VECTORS];
        EACH_SUM products[row][v] = start_products(nibbles, (Ints){0} + x[row].offsets[quad]);
        fetch_lines(&next);
        if (group % 4 == 0) fetch_lines(&tile->scales);
        UNROLLED for (int i = 0; i < CODE_VECTORS; i++) {
            EACH_SUM {
                uint32_t four = LOAD(uint32_t, (i < 4 ? x[row].low : x[row].high)[quad] + i % 4 * 4);
                products[row][v] =
                    add_products(nibbles, products[row][v], strips[v * STRIP + i], (Words){0} + four);
            }
        }
        EACH_SUM {
            Floats product = finish_products(nibbles, products[row][v], (Ints){0} + x[row].offsets[quad]);
            sums[row][v] = multiply_add(product * x[row].scales[quad],
                                        (Floats)strips[v * STRIP + CODE_VECTORS], sums[row][v]);
        }
    }
    EACH_SUM tile->sums[row * tile->sums_stride + v] = sums[row][v];
    tile->data = next;
}

// Calls a copy of `function` for a constant size of tile. A panel has an even number of strips.
#define SIZE_CASE(count, most_rows, function, ...)      \
    case count:                                         \
        if (count > most_rows) break;                   \
        if (TILE_VECTORS > 2 && vectors > 2)            \
            function(count, TILE_VECTORS, __VA_ARGS__); \
        else                                            \
            function(count, 2, __VA_ARGS__);            \
        break;
#define BY_TILE_SIZE(...)                                                             \
    switch (rows) {                                                                   \
        SIZE_CASE(1, __VA_ARGS__)                                                     \
        SIZE_CASE(2, __VA_ARGS__)                                                     \
        SIZE_CASE(3, __VA_ARGS__) SIZE_CASE(4, __VA_ARGS__) SIZE_CASE(5, __VA_ARGS__) \
            SIZE_CASE(6, __VA_ARGS__)                                                 \
    }

static void compute_floats(int64_t rows, int64_t vectors, Tile *tile) {
    BY_TILE_SIZE(FLOAT_ROWS, float_tile, tile)
}

static void compute_integers(int64_t rows, int64_t vectors, Tile *tile) {
    if (SHORT_SUMS && has_nibbles(tile->product->weight.encoding))
        BY_TILE_SIZE(INTEGER_ROWS, integer_tile, true, tile)
    else
        BY_TILE_SIZE(INTEGER_ROWS, integer_tile, false, tile)
}

static void expect_floats(Tile *tile, Span rows) {
    const Product *p = tile->product;
    int64_t length = 4 * (tile->depth.end - tile->depth.start);
    tile->x = runs_at(p->x + rows.start * p->depth + tile->depth.start, length, 4 * p->depth,
                      rows.end - rows.start);
}

static void pack_integers(const Product *p, Span rows, void *packed) { round_rows(p, rows, false, packed); }

static const Tiling float_tiling = {1,
                                    FLOAT_ROWS,
                                    TILE_VECTORS,
                                    {2, 128},
                                    {4, 256},
                                    .fill = fill_floats,
                                    .expect_x = expect_floats,
                                    .compute = compute_floats};
static const Tiling integer_tiling = {1,
                                      INTEGER_ROWS,
                                      TILE_VECTORS,
                                      {2, 512},
                                      {2, 512},
                                      sizeof(Rounded) / QUADS,
                                      pack_integers,
                                      fill_integers,
                                      .compute = compute_integers};
