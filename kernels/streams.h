// Products of a few rows. Memory sets their pace, so each weight is used once, as it streams by.
#pragma once

#include "rounding.h"

// A core reads memory quickest at several far-apart places at once, and a little ahead of its need.
// On a Xeon one stream reached 11 GB/s, and four reached 17 GB/s.
// One pass over a row of the weight serves up to PASS_ROWS rows of x.
enum { FEW_ROWS = 8, PASS_ROWS = 4, STREAMS = 4, AHEAD_BYTES = 1024 };

// A prefetch cannot fault, so its address may lie outside the weight. A pointer's may not.
INLINE void prefetch(const void *near, int64_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)near + offset));
}

INLINE void read_ahead(Encoding encoding, Place place, int groups, int64_t ahead) {
    UNROLLED for (int line = 0; line < groups * group_bytes(encoding); line += CACHE_LINE)
        prefetch(place.data, ahead + line);
    if (has_scales_apart(encoding)) prefetch(place.scale, AHEAD_BYTES / 4);
}

// A row of the weight for each stream, against some rows of x. `ahead` moves by `lag` for each group.
typedef struct {
    int64_t columns[STREAMS], row, ahead, lag;
} Pass;

#define EACH_STREAM UNROLLED for (int s = 0; s < STREAMS; s++)
#define EACH_ROW UNROLLED for (int row = 0; row < rows; row++)

INLINE void put_sum(const Product *p, int64_t row, int64_t column, Floats sum) {
    p->y[row * p->width + column] = sum_of(sum) + (p->bias ? p->bias[column] : 0);
}

INLINE void float_pass(Encoding encoding, int rows, const Product *p, Pass pass) {
    const int64_t depth = p->depth;
    const float *x = p->x + pass.row * depth;
    Floats sums[STREAMS][PASS_ROWS];
    Place starts[STREAMS];
    EACH_STREAM starts[s] = place_of(encoding, &p->weight, pass.columns[s], 0);
    EACH_STREAM EACH_ROW sums[s][row] = (Floats){0};
    for (int64_t group = 0; group < depth / GROUP; group++, x += GROUP, pass.ahead += pass.lag) {
        EACH_STREAM read_ahead(encoding, further(encoding, starts[s], group), 1, pass.ahead);
        if (is_integer(encoding)) {
            EACH_STREAM {
                Floats weights[GROUP_VECTORS];
                widen_group(encoding, further(encoding, starts[s], group), weights);
                UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) EACH_ROW sums[s][row] =
                    multiply_add(weights[v], LOAD(Floats, x + row * depth + v * LANES), sums[s][row]);
            }
            continue;
        }
        // All streams use each vector of x, or loading it would set the pace.
        UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
            Floats xs[PASS_ROWS];
            EACH_ROW xs[row] = LOAD(Floats, x + row * depth + v * LANES);
            EACH_STREAM {
                Floats weights = widen_floats(encoding, further(encoding, starts[s], group), v);
                EACH_ROW sums[s][row] = multiply_add(weights, xs[row], sums[s][row]);
            }
        }
    }
    EACH_STREAM EACH_ROW put_sum(p, pass.row + row, pass.columns[s], sums[s][row]);
}

// QUADS groups at a time. So that no load leaves its row, the last step ends where the row does, and x has
// zeros for the groups that it meets again.
INLINE void integer_pass(Encoding encoding, int rows, const Product *p, const Rounded *x, Pass pass) {
    const bool small = has_small_codes(encoding);
    const int64_t groups = parts_of(p->depth, GROUP), stride = group_bytes(encoding), all_rows = p->rows;
    Floats sums[STREAMS][PASS_ROWS];
    Place starts[STREAMS];
    EACH_STREAM starts[s] = place_of(encoding, &p->weight, pass.columns[s], 0);
    EACH_STREAM EACH_ROW sums[s][row] = (Floats){0};
    x += pass.row;
    for (int64_t group = 0; group < groups; group += QUADS, x += all_rows, pass.ahead += QUADS * pass.lag) {
        EACH_STREAM {
            Place place = further(encoding, starts[s], least(group, groups - QUADS));
            read_ahead(encoding, place, QUADS, pass.ahead);
            Words low, high;
            load_codes(encoding, place, stride, &low, &high);
            Floats scales = has_scales_apart(encoding) ? (Floats)spread_words(place.scale)
                                                       : spread_halves(place.scale, stride);
            EACH_ROW {
                // Four lanes share each offset and each sum.
                Ints offsets = has_minimums(encoding) ? (Ints){0} : (Ints)spread_words(x[row].offsets) >> 2;
                Ints products = small && SHORT_SUMS ? (Ints){0} : offsets;
                products = add_products(small, products, low, LOAD(Words, x[row].low));
                products = add_products(small, products, high, LOAD(Words, x[row].high));
                if (small && SHORT_SUMS) products = join_halves(products) + offsets;
                Floats both = scales * (Floats)spread_words(x[row].scales);
                sums[s][row] = multiply_add(__builtin_convertvector(products, Floats), both, sums[s][row]);
                if (has_minimums(encoding))
                    sums[s][row] = multiply_add(spread_halves(place.scale + 2, stride),
                                                (Floats)spread_words(x[row].sums) * 0.25f, sums[s][row]);
            }
        }
    }
    EACH_STREAM EACH_ROW put_sum(p, pass.row + row, pass.columns[s], sums[s][row]);
}

// What the codes at `at` in a half of a block give with each row of x. `scales` are those of their products.
INLINE void add_codes(Encoding encoding, int rows, const uint8_t *block, int64_t half, int at,
                      const RoundedBlock *x, const Floats scales[][FACTOR_VECTORS], Floats *sums) {
    const int shared = scaled_codes(encoding), group = at / GROUP;
    const Words later = LANES > 8 ? lane_numbers() / 8 : (Words){0};
    Ints products[PASS_ROWS] = {{0}};
    UNROLLED for (int next = at; next < at + shared; next += sizeof(Words)) {
        const uint8_t *nibbles = block + nibbles_of(encoding, half, group) + next % GROUP,
                      *upper = block + upper_bits_of(encoding, half) + next % GROUP;
        // Two groups in a row have one run of nibbles, but in Q6_K one run each.
        Words codes = block_codes(encoding, encoding == Q6_K ? LOAD(Words, nibbles) : load_run(nibbles),
                                  load_run(upper), half, group, later);
        EACH_ROW products[row] =
            add_small_products(products[row], codes, LOAD(Words, x[row].codes + half * K_HALF + next));
    }
    EACH_ROW {
        const float *own = (const float *)scales[row] + half * (K_HALF / shared) + at / shared;
        Floats scale = shared < GROUP ? (Floats)spread_words(own)
                                      : by_eights(repeated(own[0]), repeated(own[LANES > 8]));
        sums[row] =
            multiply_add(__builtin_convertvector(join_halves(products[row]), Floats), scale, sums[row]);
    }
}

// It takes STREAMS / rows of the streams, from `first` on. The sums then stay in registers.
#define EACH_OF_THEM UNROLLED for (int s = 0; s < STREAMS / rows; s++)
INLINE void block_pass(Encoding encoding, int rows, int first, const Product *p, const RoundedBlock *x,
                       Pass pass) {
    const int64_t bytes = row_bytes(encoding, p->depth), all_rows = p->rows;
    const int shared = scaled_codes(encoding), step = shared > 4 * LANES ? shared : 4 * LANES;
    Floats sums[STREAMS][PASS_ROWS];
    const uint8_t *starts[STREAMS];
    EACH_OF_THEM starts[s] = place_of(encoding, &p->weight, pass.columns[first + s], 0).data;
    EACH_OF_THEM EACH_ROW sums[s][row] = (Floats){0};
    x += pass.row;
    for (int64_t at = 0; at < bytes;
         at += block_bytes(encoding), x += all_rows, pass.ahead += K_GROUPS * pass.lag) {
        Floats scales[STREAMS][PASS_ROWS][FACTOR_VECTORS];
        EACH_OF_THEM {
            Floats factors[FACTOR_VECTORS];
            read_ahead(encoding, (Place){.data = starts[s] + at}, K_GROUPS, pass.ahead);
            block_factors(encoding, starts[s] + at, factors);
            EACH_ROW UNROLLED for (int v = 0; v < FACTOR_VECTORS; v++) {
                if (v * LANES < K_BLOCK / shared)
                    scales[s][row][v] = factors[v] * LOAD(Floats, x[row].scales + v * LANES);
                if (!has_minimums(encoding) || (v + 1) * LANES > K_GROUPS)
                    sums[s][row] =
                        multiply_add(factors[v], LOAD(Floats, x[row].sums + v * LANES), sums[s][row]);
            }
        }
        __asm__("" : "+m"(scales)); // Loads spread them for nothing, and shuffles of registers do not.
        // The streams take turns, so that no sum waits for the one before it.
        ROLLED for (int half = 0; half < 2; half++) UNROLLED for (int code = 0; code < K_HALF; code += step)
            EACH_OF_THEM add_codes(encoding, rows, starts[s] + at, half, code, x, scales[s], sums[s]);
    }
    EACH_OF_THEM EACH_ROW put_sum(p, pass.row + row, pass.columns[first + s], sums[s][row]);
}

// As many rows as the registers have room for. Integers with an x that is not rounded are rare.
INLINE int pass_rows(Encoding encoding, bool rounded) {
    return is_integer(encoding) && !rounded                  ? 1
           : FLOAT_ROWS * TILE_VECTORS > STREAMS * PASS_ROWS ? PASS_ROWS
           : rounded                                         ? 2
                                                             : 3;
}

INLINE void any_pass(Encoding encoding, bool rounded, int rows, const Product *p, const void *x, Pass pass) {
    if (rows > pass_rows(encoding, rounded)) return;
    if (!rounded)
        float_pass(encoding, rows, p, pass);
    else if (is_k_quant(encoding))
        ROLLED for (int first = 0; first < STREAMS; first += STREAMS / rows)
            block_pass(encoding, rows, first, p, x, pass);
    else
        integer_pass(encoding, rows, p, x, pass);
}

INLINE void stream_encoded(Encoding encoding, bool rounded, const Product *p, const void *x, Span span) {
    int64_t steps = parts_of(span.end - span.start, STREAMS), at_once = pass_rows(encoding, rounded);
    int64_t passes = parts_of(p->rows, at_once), bytes = row_bytes(encoding, p->depth);
    // Several passes share the work of fetching each stream's next row.
    Pass pass = {.lag = group_bytes(encoding) / passes - group_bytes(encoding)};
    for (int64_t step = 0; step < steps; step++) {
        // A stream that has run out repeats the last row.
        EACH_STREAM pass.columns[s] = least(span.start + s * steps + step, span.end - 1);
        pass.ahead = passes > 1 ? most(bytes, AHEAD_BYTES) : AHEAD_BYTES;
        for (int64_t row = 0, share = bytes / passes; row < p->rows; row += at_once, pass.ahead += share) {
            int64_t left = least(p->rows - row, at_once);
            pass.row = row;
            if (left == 4) any_pass(encoding, rounded, 4, p, x, pass);
            if (left == 3 && at_once == 3) {
                any_pass(encoding, rounded, 3, p, x, pass);
                continue;
            }
            if (left & 2) any_pass(encoding, rounded, 2, p, x, pass);
            pass.row += left & 2;
            if (left & 1) any_pass(encoding, rounded, 1, p, x, pass);
        }
    }
}

// These two give the result's columns in `span`, from a transposed weight.
static void stream_rounded(const Product *p, const void *x, Span span) {
    BY_INTEGER_ENCODING(p->weight.encoding, stream_encoded, true, p, x, span)
}

static void stream_columns(const Product *p, Span span) {
    const Encoding encoding = p->weight.encoding;
    BY_ENCODING(encoding, stream_encoded, false, p, NULL, span)
    int64_t rest = p->depth % GROUP, start = p->depth - rest;
    for (int64_t column = span.start; rest && column < span.end; column++) {
        float weights[GROUP];
        widen_row(&p->weight, column, start, rest, weights);
        for (int64_t row = 0; row < p->rows; row++)
            for (int64_t k = 0; k < rest; k++)
                p->y[row * p->width + column] += weights[k] * p->x[row * p->depth + start + k];
    }
}

INLINE void add_weight_rows(int streams, Encoding encoding, const Product *p, int64_t first, int64_t gap,
                            Span groups, Floats *sums) {
    const int64_t rows = p->rows, width = p->width, row_vectors = parts_of(width, GROUP) * GROUP_VECTORS;
    Place starts[STREAMS];
    Floats x[PASS_ROWS][STREAMS];
    UNROLLED for (int s = 0; s < streams; s++) {
        starts[s] = place_of(encoding, &p->weight, first + s * gap, 0);
        for (int64_t row = 0; row < rows; row++) x[row][s] = repeated(p->x[row * p->depth + first + s * gap]);
    }
    for (int64_t group = groups.start; group < groups.end; group++) {
        Floats weights[STREAMS][GROUP_VECTORS], *sum = sums + group * GROUP_VECTORS;
        UNROLLED for (int s = 0; s < streams; s++) {
            read_ahead(encoding, further(encoding, starts[s], group), 1, AHEAD_BYTES);
            widen_part(encoding, further(encoding, starts[s], group), width - group * GROUP, weights[s]);
        }
        for (int64_t row = 0; row < rows; row++, sum += row_vectors) {
            UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
                Floats total = sum[v];
                UNROLLED for (int s = 0; s < streams; s++) total =
                    multiply_add(weights[s][v], x[row][s], total);
                sum[v] = total;
            }
        }
    }
}

INLINE void add_span_of_rows(Encoding encoding, const Product *p, Span span, Span groups, Floats *sums) {
    int64_t gap = (span.end - span.start) / STREAMS;
    for (int64_t k = span.start; k < span.start + gap; k++)
        add_weight_rows(STREAMS, encoding, p, k, gap, groups, sums);
    for (int64_t k = span.start + gap * STREAMS; k < span.end; k++)
        add_weight_rows(1, encoding, p, k, 0, groups, sums);
}

// For a weight that is not transposed: what its rows in `span` give to these groups of the result's columns.
// `sums` is shaped as the result, with whole groups in each row.
static void stream_rows(const Product *p, Span span, Span groups, Floats *sums) {
    for (int64_t row = 0; row < p->rows; row++)
        memset(sums + (row * parts_of(p->width, GROUP) + groups.start) * GROUP_VECTORS, 0,
               (groups.end - groups.start) * GROUP * sizeof(float));
    const Encoding encoding = p->weight.encoding;
    BY_ENCODING(encoding, add_span_of_rows, p, span, groups, sums)
}
