// Two more tilings, for AMX. It has eight registers of 16 rows, and multiplies them as matrices.
#pragma once

#include "../linear.h"

enum { UNIT = 16, PIECES = 3 };

#define TILE_LOAD(tile, at, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile::"r"(at), "r"((int64_t)(stride)) : "memory")
#define TILE_STORE(tile, at, stride) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(at), "r"((int64_t)(stride)) : "memory")
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile::)
#define TILE_PRODUCT(instruction, sums, x, weights) \
    __asm__ volatile(#instruction " %%tmm" #weights ", %%tmm" #x ", %%tmm" #sums::)

// Registers 0 to 3 hold sums, 4 and 5 rows of x, and 6 and 7 strips.
static void begin_tiles(const Product *p, void *saved) {
    struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1};
    int x_bytes = p->rounded ? GROUP : 2 * GROUP;
    for (int tile = 0; tile < 8; tile++) {
        shapes.row_bytes[tile] = tile == 4 || tile == 5 ? x_bytes : 64;
        shapes.rows[tile] = tile >= 6 ? x_bytes / 4 : UNIT;
    }
    // The engine uses the tiles too, and counts on their shapes.
    __asm__ volatile("sttilecfg (%0)\n ldtilecfg (%1)" ::"r"(saved), "r"(&shapes) : "memory");
}

static void end_tiles(void *saved) { __asm__ volatile("ldtilecfg (%0)" ::"r"(saved) : "memory"); }

// A float32 is the exact sum of three bfloat16s, so x loses nothing by being multiplied in pieces.
// But AMX takes numbers below 1.2e-38 for zero, and an infinite weight may give NaN in place of infinity.
typedef struct {
    Words pieces[PIECES][UNIT];
} Pieces;

INLINE void split_group(Floats left[GROUP_VECTORS], Pieces *into, int row) {
    const Words odd_shorts =
        (Words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x30001;
    UNROLLED for (int piece = 0; piece < PIECES; piece++) {
        into->pieces[piece][row] =
            (Words)_mm512_permutex2var_epi16((__m512i)left[0], (__m512i)odd_shorts, (__m512i)left[1]);
        UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
            // Nothing is left of an infinity, and a NaN stays one.
            Floats taken = (Floats)((Words)left[v] & 0xffff0000);
            left[v] = _mm512_maskz_sub_ps(_mm512_cmp_ps_mask(left[v], taken, _CMP_NEQ_UQ), left[v], taken);
        }
    }
}

// Packed x is [units][groups]. The last unit is filled up with zeros.
#define EACH_PACKED_ROW                                                                                   \
    for (int64_t first = rows.start, groups = parts_of(p->depth, GROUP); first < rows.end; first += UNIT) \
        for (int64_t group = 0; group < groups; group++)                                                  \
            for (int64_t row = first; row < first + UNIT; row++)

static void pack_pieces(const Product *p, Span rows, void *packed) {
    EACH_PACKED_ROW {
        Floats numbers[GROUP_VECTORS] = {{0}};
        if (row < rows.end) load_group(p, row, group, numbers);
        split_group(numbers, (Pieces *)packed + first / UNIT * groups + group, row - first);
    }
}

// A strip has two steps of the depth in each lane, which is how the rows are stored.
static void fill_pairs(const Product *p, Span groups, Span depth, Floats *panel) {
    int64_t stride = row_bytes(BFLOAT16, p->depth), count = depth.end - depth.start;
    EACH_STRIP {
        const uint8_t *at = p->weight.data + row * stride + 2 * depth.start;
        int64_t rows = least(LANES, p->width - row), whole = rows == LANES ? count / GROUP : 0;
        transpose_floats(FLOAT32, at, stride, whole * LANES, panel);
        for (int64_t group = whole; group * GROUP < count; group++) {
            Words padded[LANES] = {{0}};
            for (int64_t r = 0; r < rows; r++)
                memcpy(padded + r, at + r * stride + 2 * GROUP * group,
                       2 * least(GROUP, count - group * GROUP));
            transpose_floats(FLOAT32, (const uint8_t *)padded, sizeof *padded, LANES, panel + group * LANES);
        }
    }
}

static void expect_pieces(Tile *tile, Span rows) {
    int64_t groups = parts_of(tile->product->depth, GROUP),
            count = parts_of(tile->depth.end - tile->depth.start, GROUP);
    const Pieces *first =
        (const Pieces *)tile->packed + rows.start / UNIT * groups + tile->depth.start / GROUP;
    tile->x[0] = runs_at(first, count * sizeof *first, count * sizeof *first, 1);
    tile->x[1] = runs_at(first + (rows.end - rows.start > UNIT) * groups, count * sizeof *first,
                         count * sizeof *first, 1);
}

static void compute_pieces(int64_t rows, int64_t vectors, Tile *tile) {
    (void)vectors;
    int64_t groups = parts_of(tile->product->depth, GROUP), stride = tile->sums_stride * sizeof(Floats);
    const Pieces *x = (const Pieces *)tile->packed + tile->row / UNIT * groups + tile->depth.start / GROUP;
    const Floats *strips = tile->strips;
    Floats *upper = tile->sums, *lower = upper + UNIT * tile->sums_stride;
    bool has_lower = rows > UNIT;
    TILE_ZERO(0);
    TILE_ZERO(1);
    TILE_ZERO(2);
    TILE_ZERO(3);
    if (tile->depth.start) {
        TILE_LOAD(0, upper, stride);
        TILE_LOAD(1, upper + 1, stride);
    }
    if (tile->depth.start && has_lower) {
        TILE_LOAD(2, lower, stride);
        TILE_LOAD(3, lower + 1, stride);
    }
    Upcoming next = tile->data;
    // Few rows leave little time for the next weights to come.
    int fetches = tile->product->rows <= BRIEF_ROWS ? 3 : 1;
    for (int64_t k = tile->depth.start; k < tile->depth.end; k += GROUP, x++, strips += LANES) {
        TILE_LOAD(6, strips, 64);
        TILE_LOAD(7, strips + STRIP, 64);
        UNROLLED for (int piece = 0; piece < PIECES; piece++) {
            TILE_LOAD(4, x->pieces[piece], 64);
            TILE_PRODUCT(tdpbf16ps, 0, 4, 6);
            TILE_PRODUCT(tdpbf16ps, 1, 4, 7);
            for (int fetch = 0; fetch < fetches && (fetches > 1 || !piece); fetch++) fetch_lines(&next);
            if (!has_lower) continue;
            TILE_LOAD(5, x[groups].pieces[piece], 64);
            TILE_PRODUCT(tdpbf16ps, 2, 5, 6);
            TILE_PRODUCT(tdpbf16ps, 3, 5, 7);
            if (piece) fetch_lines(tile->x), fetch_lines(tile->x + 1);
        }
    }
    tile->data = next;
    TILE_STORE(0, upper, stride);
    TILE_STORE(1, upper + 1, stride);
    if (has_lower) {
        TILE_STORE(2, lower, stride);
        TILE_STORE(3, lower + 1, stride);
    }
}

// One group of a unit of x.
typedef struct {
    Sixteen codes[UNIT][2];
    float scales[UNIT], sums[UNIT];
} RoundedUnit;

static void pack_units(const Product *p, Span rows, void *packed) {
    EACH_PACKED_ROW {
        RoundedUnit *into = (RoundedUnit *)packed + first / UNIT * groups + group;
        RoundedGroup rounded = row < rows.end ? round_group(p, row, group) : (RoundedGroup){0};
        into->codes[row - first][0] = rounded.low, into->codes[row - first][1] = rounded.high;
        into->scales[row - first] = rounded.scale;
        into->sums[row - first] =
            rounded.scale * total_of(sums_of_pairs(rounded.low) + sums_of_pairs(rounded.high));
    }
}

// With codes whose zero is 0, no offsets are needed.
static void fill_signed(const Product *p, Span groups, Span depth, Floats *panel) {
    fill_integers(p, groups, depth, panel);
    __m512i zero = _mm512_set1_epi8((char)middle_code(p->weight.encoding));
    EACH_STRIP {
        __m512i *codes = (__m512i *)panel;
        for (int64_t k = depth.start; k < depth.end; k += GROUP, codes += CODE_VECTORS + 1)
            UNROLLED for (int i = 0; i < CODE_VECTORS; i++) codes[i] = _mm512_sub_epi8(codes[i], zero);
    }
}

// Each group has scales of its own, so its products leave the tile registers. They are stored two
// groups later and scaled four groups later, so that nothing waits for them.
static void compute_units(int64_t rows, int64_t vectors, Tile *tile) {
    (void)rows, (void)vectors;
    const int64_t count = parts_of(tile->depth.end - tile->depth.start, GROUP), stride = tile->sums_stride;
    const RoundedUnit *x = (const RoundedUnit *)tile->packed +
                           tile->row / UNIT * parts_of(tile->product->depth, GROUP) +
                           tile->depth.start / GROUP;
    const Floats *strip = tile->strips;
    Floats sums[UNIT];
    Ints products[4][UNIT];
    Upcoming next = tile->data;
    UNROLLED for (int row = 0; row < UNIT; row++) sums[row] =
        tile->depth.start ? tile->sums[row * stride] : (Floats){0};
#define LOAD_GROUP(group, x_tile, strip_tile)                            \
    if (group < count) {                                                 \
        TILE_LOAD(x_tile, x[group].codes, GROUP);                        \
        TILE_LOAD(strip_tile, strip + (group) * (CODE_VECTORS + 1), 64); \
    }
#define ADVANCE(group, own, own_x, own_strip, other_x, other_strip, stored)                                  \
    if (group < count) {                                                                                     \
        TILE_ZERO(own);                                                                                      \
        TILE_PRODUCT(tdpbssd, own, own_x, own_strip);                                                        \
    }                                                                                                        \
    LOAD_GROUP(group + 1, other_x, other_strip)                                                              \
    if (4 <= group && group < count + 4) {                                                                   \
        Floats scales = strip[(group - 4) * (CODE_VECTORS + 1) + CODE_VECTORS];                              \
        UNROLLED for (int row = 0; row < UNIT; row++) {                                                      \
            Floats product = __builtin_convertvector(products[own][row], Floats) * x[group - 4].scales[row]; \
            sums[row] = multiply_add(product, scales, sums[row]);                                            \
        }                                                                                                    \
    }                                                                                                        \
    if (2 <= group && group < count + 2) TILE_STORE(stored, products[stored], 64);                           \
    fetch_lines(&next);
    LOAD_GROUP(0, 4, 6)
    for (int64_t first = 0; first < count + 4; first += 4) {
        ADVANCE(first, 0, 4, 6, 5, 7, 2)
        ADVANCE(first + 1, 1, 5, 7, 4, 6, 3)
        ADVANCE(first + 2, 2, 4, 6, 5, 7, 0)
        ADVANCE(first + 3, 3, 5, 7, 4, 6, 1)
        fetch_lines(&tile->scales);
    }
    for (int64_t group = 0; has_minimums(tile->product->weight.encoding) && group < count; group++) {
        Floats minimums = strip[group * (CODE_VECTORS + 1) + SECOND_FACTOR];
        UNROLLED for (int row = 0; row < UNIT; row++) sums[row] =
            multiply_add(minimums, repeated(x[group].sums[row]), sums[row]);
    }
    UNROLLED for (int row = 0; row < UNIT; row++) tile->sums[row * stride] = sums[row];
    tile->data = next;
}

static const Tiling bfloat16_on_amx = {
    .unit_rows = UNIT,
    .units = 2,
    .vectors = 2,
    .brief_rows = BRIEF_ROWS,
    .brief = {1, 256},
    .lasting = {8, 512},
    .packed_bytes = sizeof(Pieces),
    .pack = pack_pieces,
    .fill = fill_pairs,
    .expect_x = expect_pieces,
    .begin = begin_tiles,
    .end = end_tiles,
    .compute = compute_pieces,
};
static const Tiling integers_on_amx = {
    .unit_rows = UNIT,
    .units = 1,
    .vectors = 1,
    .brief_rows = BRIEF_ROWS,
    .brief = {2, 512},
    .lasting = {4, 896},
    .packed_bytes = sizeof(RoundedUnit),
    .pack = pack_units,
    .fill = fill_signed,
    .begin = begin_tiles,
    .end = end_tiles,
    .compute = compute_units,
};

static bool multiply_with_amx(const Product *p, Threads threads) {
    const Encoding encoding = p->weight.encoding;
    // A product of tiles spans a group, and so cannot give its halves a scale each.
    bool has_tiling = p->rounded ? scaled_codes(encoding) == GROUP : p->transposed && encoding == BFLOAT16;
    if (!has_tiling || p->rows <= PASS_ROWS) return multiply(p, threads);
    Tiling tiling = p->rounded ? integers_on_amx : bfloat16_on_amx;
    if (is_k_quant(encoding)) tiling.lasting.depth -= tiling.lasting.depth % K_BLOCK;
    return multiply_tiled(new_job(p, threads), &tiling);
}
