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
    const void *strips;
    // For floats: the bytes from one strip to the next, and from one step of the depth to the next.
    int64_t strip_bytes, step_bytes;
    // And the steps from one fetch to the next, a power of two.
    int64_t fetch_period;
    Floats *sums;
    Upcoming data, scales, x[2];
} Tile;

// Up to so many rows, a panel is used so briefly that it has to fit the first cache.
enum { BRIEF_ROWS = 48 };

// A way to multiply many rows.
typedef struct {
    // A tile has up to `units` times `unit_rows` rows of x, and up to `vectors` strips.
    int64_t unit_rows, units, vectors;
    // A panel's groups of columns and its depth, for up to `brief_rows` rows of x and for more.
    int64_t brief_rows;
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
    const float *x[FLOAT_ROWS];
    EACH_ROW x[row] = tile->product->x + (tile->row + row) * tile->product->depth + tile->depth.start;
    const int64_t count = tile->depth.end - tile->depth.start, strip_bytes = tile->strip_bytes,
                  step_bytes = tile->step_bytes;
    const uint8_t *strips = tile->strips;
    Floats sums[FLOAT_ROWS][TILE_VECTORS];
    EACH_SUM sums[row][v] = tile->depth.start ? tile->sums[row * tile->sums_stride + v] : (Floats){0};
    for (int64_t k = 0, mask = tile->fetch_period - 1; k < count; k++) {
        if (!(k & mask)) fetch_lines(tile->x->at < tile->x->end ? tile->x : &tile->data);
        EACH_SUM sums[row][v] = multiply_add(LOAD(Floats, strips + k * step_bytes + v * strip_bytes),
                                             repeated(x[row][k]), sums[row][v]);
    }
    EACH_SUM tile->sums[row * tile->sums_stride + v] = sums[row][v];
}

// A group has one scale for each of its `parts`.
INLINE void integer_tile(int rows, int vectors, bool small, int parts, Tile *tile) {
    const Words *strips = tile->strips;
    const uint64_t end = parts_of(tile->depth.end, GROUP), all_rows = tile->product->rows;
    const Rounded *rounded = (const Rounded *)tile->packed + tile->row;
    Upcoming next = tile->data;
    Floats sums[INTEGER_ROWS][TILE_VECTORS];
    EACH_SUM sums[row][v] = tile->depth.start ? tile->sums[row * tile->sums_stride + v] : (Floats){0};
    for (uint64_t group = tile->depth.start / GROUP; group < end; group++, strips += CODE_VECTORS + 1) {
        const Rounded *x = rounded + group / QUADS * all_rows;
        const uint64_t quad = group % QUADS;
        fetch_lines(&next);
        if (group % 4 == 0) fetch_lines(&tile->scales);
        ROLLED for (int part = 0; part < parts; part++) {
            Ints products[INTEGER_ROWS][TILE_VECTORS];
            EACH_SUM products[row][v] = (Ints){0} + x[row].offsets[part][quad];
            UNROLLED for (int step = 0; step < CODE_VECTORS / parts; step++) {
                EACH_SUM {
                    uint32_t four =
                        LOAD(uint32_t, (part || step >= 4 ? x[row].high : x[row].low)[quad] + step % 4 * 4);
                    products[row][v] = add_products(small, products[row][v],
                                                    strips[v * STRIP + 4 * part + step], (Words){0} + four);
                }
            }
            EACH_SUM {
                Floats product = __builtin_convertvector(finished(small, products[row][v]), Floats);
                Floats scales = (Floats)strips[v * STRIP + (part ? SECOND_FACTOR : CODE_VECTORS)];
                sums[row][v] = multiply_add(product * x[row].scales[quad], scales, sums[row][v]);
            }
        }
    }
    if (parts == 1 && has_minimums(tile->product->weight.encoding)) {
        const Floats *minimums = (const Floats *)tile->strips + SECOND_FACTOR;
        for (uint64_t group = tile->depth.start / GROUP; group < end; group++, minimums += CODE_VECTORS + 1) {
            const Rounded *x = rounded + group / QUADS * all_rows;
            EACH_SUM sums[row][v] =
                multiply_add(minimums[v * STRIP], repeated(x[row].sums[group % QUADS]), sums[row][v]);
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
        SIZE_CASE(3, __VA_ARGS__)                                                     \
        SIZE_CASE(4, __VA_ARGS__) SIZE_CASE(5, __VA_ARGS__) SIZE_CASE(6, __VA_ARGS__) \
    }

static void compute_floats(int64_t rows, int64_t vectors, Tile *tile) {
    BY_TILE_SIZE(FLOAT_ROWS, float_tile, tile)
}

static void compute_integers(int64_t rows, int64_t vectors, Tile *tile) {
    const Encoding encoding = tile->product->weight.encoding;
    if (scaled_codes(encoding) < GROUP)
        BY_TILE_SIZE(INTEGER_ROWS, integer_tile, true, 2, tile)
    else if (SHORT_SUMS && has_small_codes(encoding))
        BY_TILE_SIZE(INTEGER_ROWS, integer_tile, true, 1, tile)
    else
        BY_TILE_SIZE(INTEGER_ROWS, integer_tile, false, 1, tile)
}

static void expect_floats(Tile *tile, Span rows) {
    const Product *p = tile->product;
    int64_t length = 4 * (tile->depth.end - tile->depth.start);
    tile->x[0] = runs_at(p->x + rows.start * p->depth + tile->depth.start, length, 4 * p->depth,
                         rows.end - rows.start);
}

static void pack_integers(const Product *p, Span rows, void *packed) { round_rows(p, rows, false, packed); }

#define FLOAT_TILING                                                                   \
    .unit_rows = 1, .units = FLOAT_ROWS, .vectors = TILE_VECTORS, .fill = fill_floats, \
    .expect_x = expect_floats, .compute = compute_floats

static const Tiling transposed_floats = {FLOAT_TILING, .brief_rows = BRIEF_ROWS, .brief = {2, 128},
                                         .lasting = {2, 512}};
// Long runs of such a weight's rows come from memory sooner than short ones.
static const Tiling straight_floats = {FLOAT_TILING, .brief_rows = 128, .brief = {32, 32},
                                       .lasting = {4, 512}};
// A panel starts with a block of the K-quants, and its codes end before SECOND_FACTOR.
static const Tiling integers = {
    .unit_rows = 1,
    .units = INTEGER_ROWS,
    .vectors = TILE_VECTORS,
    .brief_rows = BRIEF_ROWS,
    .brief = {2, 512},
    .lasting = {2, 512},
    .packed_bytes = sizeof(Rounded) / QUADS,
    .pack = pack_integers,
    .fill = fill_integers,
    .compute = compute_integers,
};
