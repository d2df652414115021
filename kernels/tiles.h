// A tile of the result stays in registers while some rows of x meet some strips of a panel.
#pragma once

#include "panels.h"

// Stored bytes that the tiles bring into the cache, a line at a time, so that reading overlaps computing.
// They are runs of `length` bytes, `stride` apart.
typedef struct {
    uintptr_t at, run_end, end;
    int64_t length, stride;
} Upcoming;

INLINE void fetch_line(Upcoming *next) {
    if (next->at >= next->end) return;
    __builtin_prefetch((const void *)next->at, 0, 2);
    next->at += CACHE_LINE;
    if (next->at >= next->run_end) next->at = (next->run_end += next->stride) - next->length;
}

// `sums` has a row of `sums_stride` vectors for each row of the tile, and holds nothing yet at depth 0.
typedef struct {
    const Product *product;
    const Rounded *rounded;
    int64_t row, sums_stride;
    Span depth;
    const Floats *strips;
    Floats *sums;
    Upcoming data, scales;
} Tile;

#define EACH_SUM UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < vectors; v++)

INLINE void float_tile(int rows, int vectors, Tile *tile) {
    const int64_t stride = tile->product->depth, count = tile->depth.end - tile->depth.start;
    const float *x = tile->product->x + tile->row * stride + tile->depth.start;
    const Floats *strips = tile->strips;
    Upcoming next = tile->data;
    Floats sums[FLOAT_ROWS][TILE_VECTORS];
    EACH_SUM sums[row][v] = tile->depth.start ? tile->sums[row * tile->sums_stride + v] : (Floats){0};
#define STEP(k) EACH_SUM sums[row][v] = multiply_add(strips[v * STRIP + k], repeated(x[row * stride + k]), sums[row][v])
    for (const float *end = x + count / 4 * 4; x < end; x += 4, strips += 4) {
        UNROLLED for (int k = 0; k < 4; k++) {
            if (k % (16 / LANES) == 0) fetch_line(&next);
            STEP(k);
        }
    }
    for (int k = 0; k < count % 4; k++) STEP(k);
    EACH_SUM tile->sums[row * tile->sums_stride + v] = sums[row][v];
    tile->data = next;
}

INLINE void integer_tile(int rows, int vectors, bool nibbles, Tile *tile) {
    const Words *strips = (const Words *)tile->strips;
    const uint64_t end = parts_of(tile->depth.end, GROUP), all_rows = tile->product->rows;
    const Rounded *rounded = tile->rounded + tile->row;
    Upcoming next = tile->data;
    Floats sums[INTEGER_ROWS][TILE_VECTORS];
    EACH_SUM sums[row][v] = tile->depth.start ? tile->sums[row * tile->sums_stride + v] : (Floats){0};
    for (uint64_t group = tile->depth.start / GROUP; group < end; group++, strips += CODE_VECTORS + 1) {
        const Rounded *x = rounded + group / QUADS * all_rows;
        const uint64_t quad = group % QUADS;
        Ints products[INTEGER_ROWS][TILE_VECTORS];
        EACH_SUM products[row][v] = start_products(nibbles, (Ints){0} + x[row].offsets[quad]);
        fetch_line(&tile->scales);
        UNROLLED for (int i = 0; i < CODE_VECTORS; i++) {
            if (i % (32 / LANES) == 0) fetch_line(&next);
            EACH_SUM {
                uint32_t four = LOAD(uint32_t, (i < 4 ? x[row].low : x[row].high)[quad] + i % 4 * 4);
                products[row][v] = add_products(nibbles, products[row][v], strips[v * STRIP + i], (Words){0} + four);
            }
        }
        EACH_SUM {
            Floats product = finish_products(nibbles, products[row][v], (Ints){0} + x[row].offsets[quad]);
            sums[row][v] = multiply_add(product * x[row].scales[quad], (Floats)strips[v * STRIP + CODE_VECTORS], sums[row][v]);
        }
    }
    EACH_SUM tile->sums[row * tile->sums_stride + v] = sums[row][v];
    tile->data = next;
}

INLINE void tile_of_size(int rows, int vectors, Tile *tile) {
    const Product *p = tile->product;
    if (!p->rounded && rows <= FLOAT_ROWS) float_tile(rows, vectors, tile);
    if (!p->rounded || rows > INTEGER_ROWS) return;
    if (SHORT_SUMS && has_nibbles(p->weight.encoding)) integer_tile(rows, vectors, true, tile);
    else integer_tile(rows, vectors, false, tile);
}

INLINE void tile_of_rows(int rows, int64_t vectors, Tile *tile) {
    if (vectors > 2) tile_of_size(rows, TILE_VECTORS, tile);
    else tile_of_size(rows, 2, tile);
}

// `vectors` is even, and at most TILE_VECTORS.
static void compute_tile(int64_t rows, int64_t vectors, Tile *tile) {
    switch (rows) {
        CASE(1, tile_of_rows, vectors, tile) CASE(2, tile_of_rows, vectors, tile) CASE(3, tile_of_rows, vectors, tile)
        CASE(4, tile_of_rows, vectors, tile) CASE(5, tile_of_rows, vectors, tile) CASE(6, tile_of_rows, vectors, tile)
    }
}
