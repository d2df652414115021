// Products of a few rows. Memory sets their pace, so each weight is used once, as it streams by.
#pragma once

#include "rounding.h"

// A core reads memory quickest at several far-apart places at once, and a little ahead of its need.
enum { FEW_ROWS = 4, STREAMS = 4, AHEAD_BYTES = 1024 };

#define BY_FEW_ROWS(rows, function, ...)                                                                     \
    switch (rows) {                                                                                          \
        CASE(1, function, __VA_ARGS__) CASE(2, function, __VA_ARGS__) CASE(3, function, __VA_ARGS__)         \
        CASE(4, function, __VA_ARGS__)                                                                       \
    }

typedef struct {
    int64_t start, end;
} Span;

// A prefetch cannot fault, so its address may lie outside the weight. A pointer's may not.
INLINE void prefetch(const void *near, int64_t offset) { __builtin_prefetch((const void *)((uintptr_t)near + offset)); }

INLINE void read_ahead(Encoding encoding, Place place, int groups) {
    UNROLLED for (int line = 0; line < groups * group_bytes(encoding); line += CACHE_LINE)
        prefetch(place.data, AHEAD_BYTES + line);
    if (has_scales_apart(encoding)) prefetch(place.scale, AHEAD_BYTES / 4);
}

// As many as the registers have room for.
INLINE int streams_for(int rows) { return rows * STREAMS <= FLOAT_ROWS * TILE_VECTORS - 4 ? STREAMS : STREAMS / 2; }

// The row of the weight that a stream is at. Streams that run out repeat the last row.
INLINE int64_t row_of_stream(Span span, int streams, int stream, int64_t step) {
    return least(span.start + stream * parts_of(span.end - span.start, streams) + step, span.end - 1);
}

INLINE void put_sum(const Product *p, int row, int64_t column, Floats sum) {
    p->y[row * p->width + column] = sum_of(sum) + (p->bias ? p->bias[column] : 0);
}

INLINE void float_dots(int rows, Encoding encoding, const Product *p, Span span) {
    const int streams = streams_for(rows);
    const int64_t depth = p->depth, whole = depth / GROUP;
    const float *x = p->x;
    for (int64_t step = 0; step < parts_of(span.end - span.start, streams); step++) {
        Floats sums[STREAMS][FEW_ROWS];
        Place starts[STREAMS];
        UNROLLED for (int s = 0; s < streams; s++) {
            starts[s] = place_of(encoding, &p->weight, row_of_stream(span, streams, s, step), 0);
            UNROLLED for (int row = 0; row < rows; row++) sums[s][row] = (Floats){0};
        }
        for (int64_t group = 0; group < whole; group++) {
            UNROLLED for (int s = 0; s < streams; s++) {
                Floats weights[GROUP_VECTORS];
                read_ahead(encoding, further(encoding, starts[s], group), 1);
                widen_group(encoding, further(encoding, starts[s], group), weights);
                UNROLLED for (int v = 0; v < GROUP_VECTORS; v++)
                    UNROLLED for (int row = 0; row < rows; row++)
                        sums[s][row] = multiply_add(weights[v], LOAD(Floats, x + row * depth + group * GROUP + v * LANES), sums[s][row]);
            }
        }
        UNROLLED for (int s = 0; s < streams; s++)
            UNROLLED for (int row = 0; row < rows; row++)
                put_sum(p, row, row_of_stream(span, streams, s, step), sums[s][row]);
    }
}

INLINE void float_dots_of(Encoding encoding, const Product *p, Span span) { BY_FEW_ROWS(p->rows, float_dots, encoding, p, span) }

// The result's columns in `span`, from a transposed weight.
static void stream_floats(const Product *p, Span span) {
    BY_ENCODING(p->weight.encoding, float_dots_of, p, span)
    int64_t rest = p->depth % GROUP, start = p->depth - rest;
    for (int64_t column = span.start; rest && column < span.end; column++) {
        float weights[GROUP];
        widen_row(&p->weight, column, start, rest, weights);
        for (int64_t row = 0; row < p->rows; row++)
            for (int64_t k = 0; k < rest; k++) p->y[row * p->width + column] += weights[k] * p->x[row * p->depth + start + k];
    }
}

// QUADS groups at a time. So that no load leaves its row, the last step ends where the row does, and x has
// zeros for the groups that it meets again.
INLINE void integer_dots(int rows, Encoding encoding, const Product *p, const Rounded *x, Span span) {
    const int streams = streams_for(rows);
    const bool nibbles = has_nibbles(encoding);
    const int64_t groups = parts_of(p->depth, GROUP), stride = group_bytes(encoding);
    for (int64_t step = 0; step < parts_of(span.end - span.start, streams); step++) {
        Floats sums[STREAMS][FEW_ROWS];
        Place starts[STREAMS];
        UNROLLED for (int s = 0; s < streams; s++) {
            starts[s] = place_of(encoding, &p->weight, row_of_stream(span, streams, s, step), 0);
            UNROLLED for (int row = 0; row < rows; row++) sums[s][row] = (Floats){0};
        }
        const Rounded *next = x;
        for (int64_t group = 0; group < groups; group += QUADS, next += rows) {
            UNROLLED for (int s = 0; s < streams; s++) {
                Place place = further(encoding, starts[s], least(group, groups - QUADS));
                read_ahead(encoding, place, QUADS);
                const uint8_t *codes = codes_at(encoding, place);
                Words first = encoding == INT4 ? LOAD(Words, codes) : load_quads(codes, stride);
                Words low = low_codes(encoding, first);
                Words high = high_codes(encoding, nibbles ? first : load_quads(codes + GROUP / 2, stride));
                Floats scales = has_scales_apart(encoding) ? (Floats)spread_words(place.scale) : spread_halves(place.scale, stride);
                UNROLLED for (int row = 0; row < rows; row++) {
                    Ints offsets = (Ints)spread_words(next[row].offsets) >> 2; // Four lanes share each.
                    Ints products = start_products(nibbles, offsets);
                    products = add_products(nibbles, products, low, LOAD(Words, next[row].low));
                    products = add_products(nibbles, products, high, LOAD(Words, next[row].high));
                    Floats both = scales * (Floats)spread_words(next[row].scales);
                    sums[s][row] = multiply_add(finish_products(nibbles, products, offsets), both, sums[s][row]);
                }
            }
        }
        UNROLLED for (int s = 0; s < streams; s++)
            UNROLLED for (int row = 0; row < rows; row++)
                put_sum(p, row, row_of_stream(span, streams, s, step), sums[s][row]);
    }
}

INLINE void integer_dots_of(Encoding encoding, const Product *p, const Rounded *x, Span span) {
    BY_FEW_ROWS(p->rows, integer_dots, encoding, p, x, span)
}

static void stream_integers(const Product *p, const Rounded *x, Span span) {
    BY_INTEGER_ENCODING(p->weight.encoding, integer_dots_of, p, x, span)
}

INLINE void add_weight_rows(int streams, Encoding encoding, const Product *p, int64_t first, int64_t gap, Span groups, Floats *sums) {
    const int64_t rows = p->rows, width = p->width, row_vectors = parts_of(width, GROUP) * GROUP_VECTORS;
    Place starts[STREAMS];
    Floats x[FEW_ROWS][STREAMS];
    UNROLLED for (int s = 0; s < streams; s++) {
        starts[s] = place_of(encoding, &p->weight, first + s * gap, 0);
        for (int64_t row = 0; row < rows; row++) x[row][s] = repeated(p->x[row * p->depth + first + s * gap]);
    }
    for (int64_t group = groups.start; group < groups.end; group++) {
        Floats weights[STREAMS][GROUP_VECTORS], *sum = sums + group * GROUP_VECTORS;
        UNROLLED for (int s = 0; s < streams; s++) {
            read_ahead(encoding, further(encoding, starts[s], group), 1);
            widen_part(encoding, further(encoding, starts[s], group), width - group * GROUP, weights[s]);
        }
        for (int64_t row = 0; row < rows; row++, sum += row_vectors) {
            UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
                Floats total = sum[v];
                UNROLLED for (int s = 0; s < streams; s++) total = multiply_add(weights[s][v], x[row][s], total);
                sum[v] = total;
            }
        }
    }
}

INLINE void add_span_of_rows(Encoding encoding, const Product *p, Span span, Span groups, Floats *sums) {
    int64_t gap = (span.end - span.start) / STREAMS;
    for (int64_t k = span.start; k < span.start + gap; k++) add_weight_rows(STREAMS, encoding, p, k, gap, groups, sums);
    for (int64_t k = span.start + gap * STREAMS; k < span.end; k++) add_weight_rows(1, encoding, p, k, 0, groups, sums);
}

// For a weight that is not transposed: what its rows in `span` give to these groups of the result's columns.
// `sums` is shaped as the result, with whole groups in each row.
static void stream_rows(const Product *p, Span span, Span groups, Floats *sums) {
    for (int64_t row = 0; row < p->rows; row++)
        memset(sums + (row * parts_of(p->width, GROUP) + groups.start) * GROUP_VECTORS, 0, (groups.end - groups.start) * GROUP * sizeof(float));
    BY_ENCODING(p->weight.encoding, add_span_of_rows, p, span, groups, sums)
}
