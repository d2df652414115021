// For many rows, a small piece of the weight at a time is decoded into a panel that stays in the cache.
// A panel has a strip for each vector of the result's columns, so that a lane belongs to one column.
// Rows of x in the lanes would spare transposing the weight, but would waste lanes on a short prompt and need
// a transposed result. Panels also let one tile serve both orientations.
#pragma once

#include "streams.h"

// A strip of floats has a vector for each step of the depth. One of integers has nine for each group: eight
// with four codes in each lane, and the scales. The odd length keeps strips apart in the cache.
// A group's minimums, or the scales of its second half, lie SECOND_FACTOR after its start.
enum { STRIP = 513, CODE_VECTORS = GROUP / 4, SECOND_FACTOR = 256 };

// `quads` x 4 words from each of LANES rows, with a row in each lane. A row's loads stay together, since rows
// that are 4 KiB apart push each other out of the cache.
INLINE void load_transposed(const uint8_t *at, int64_t stride, int quads, Words words[][4]) {
    UNROLLED for (int row = 0; row < 4; row++) UNROLLED for (int quad = 0; quad < quads; quad++)
        words[quad][row] = load_quads(at + row * stride + 16 * quad, 4 * stride);
    UNROLLED for (int quad = 0; quad < quads; quad++) transpose_quads(words[quad]);
}

INLINE void transpose_floats(Encoding encoding, const uint8_t *at, int64_t stride, int64_t count,
                             Floats *strip) {
    for (const uint8_t *end = at + row_bytes(encoding, count); at < end; at += sizeof(Words)) {
        Words words[QUADS][4];
        load_transposed(at, stride, QUADS, words);
        UNROLLED for (int i = 0; i < LANES; i++) {
            Words word = words[i / 4][i % 4];
            if (encoding == BFLOAT16) *strip++ = (Floats)(word << 16);
            *strip++ = (Floats)(encoding == BFLOAT16 ? word & 0xffff0000 : word);
        }
    }
}

static void fill_transposed(const Matrix *weight, int64_t first_row, Span depth, Floats *strip) {
    Encoding encoding = weight->encoding;
    int64_t rows = least(LANES, weight->rows - first_row), stride = row_bytes(encoding, weight->columns),
            k = depth.start;
    if (rows == LANES && (encoding == FLOAT32 || encoding == BFLOAT16)) {
        const uint8_t *at = place_of(encoding, weight, first_row, k / GROUP).data;
        int64_t groups = (depth.end - k) / GROUP;
        if (encoding == FLOAT32)
            transpose_floats(FLOAT32, at, stride, groups * GROUP, strip);
        else
            transpose_floats(BFLOAT16, at, stride, groups * GROUP, strip);
        k += groups * GROUP;
    }
    if (k == depth.end) return;
    // Edges and all other encodings are widened first.
    _Alignas(Floats) float wide[LANES][STRIP - 1];
    int64_t count = depth.end - k, groups = parts_of(count, GROUP);
    for (int64_t row = 0; row < LANES; row++) {
        if (row >= rows || count % GROUP) memset(wide[row], 0, groups * GROUP * sizeof(float));
        if (row < rows) widen_row(weight, first_row + row, k, count, wide[row]);
    }
    transpose_floats(FLOAT32, (const uint8_t *)wide, sizeof *wide, groups * GROUP, strip + (k - depth.start));
}

INLINE void fill_straight(Encoding encoding, const Matrix *weight, Span groups, Span depth, Floats *panel) {
    for (int64_t k = depth.start; k < depth.end; k++, panel++) {
        Place start = place_of(encoding, weight, k, 0);
        Floats *strip = panel;
        for (int64_t group = groups.start; group < groups.end; group++) {
            Floats numbers[GROUP_VECTORS];
            widen_part(encoding, further(encoding, start, group), weight->columns - group * GROUP, numbers);
            UNROLLED for (int v = 0; v < GROUP_VECTORS; v++, strip += STRIP) *strip = numbers[v];
        }
    }
}

INLINE void transpose_integers(Encoding encoding, const Matrix *weight, int64_t first_row, Span groups,
                               Words *strip) {
    const int64_t rows = least(LANES, weight->rows - first_row),
                  stride = row_bytes(encoding, weight->columns);
    const int64_t scale_stride = has_scales_apart(encoding) ? 4 * parts_of(weight->columns, GROUP) : stride;
    const int quads = has_small_codes(encoding) ? 1 : 2, scale_bytes = has_scales_apart(encoding) ? 4 : 2;
    Place start = place_of(encoding, weight, first_row, 0);
    for (int64_t group = groups.start; group < groups.end; group++, strip += CODE_VECTORS + 1) {
        Place place = further(encoding, start, group);
        Words words[2][4];
        uint8_t *scales = (uint8_t *)(strip + CODE_VECTORS);
        if (rows == LANES) {
            load_transposed(codes_at(encoding, place), stride, quads, words);
            UNROLLED for (int row = 0; row < LANES; row++)
                memcpy(scales + row * scale_bytes, place.scale + row * scale_stride, scale_bytes);
        } else {
            uint8_t padded[LANES][GROUP] = {{0}};
            strip[CODE_VECTORS] = (Words){0};
            for (int64_t row = 0; row < rows; row++) {
                memcpy(padded[row], codes_at(encoding, place) + row * stride, 16 * quads);
                memcpy(scales + row * scale_bytes, place.scale + row * scale_stride, scale_bytes);
            }
            load_transposed(padded[0], GROUP, quads, words);
        }
        UNROLLED for (int i = 0; i < 4; i++) {
            strip[i] = low_codes(encoding, words[0][i]);
            strip[i + 4] = high_codes(encoding, words[quads - 1][i]);
        }
    }
    // Afterwards, since a load would wait for so many small stores.
    for (int64_t group = groups.start; !has_scales_apart(encoding) && group < groups.end;
         group++, strip -= CODE_VECTORS + 1)
        strip[-1] = (Words)load_halves((const uint8_t *)(strip - 1));
}

// A tile takes the middle code for zero, which changes the minimums.
INLINE void put_factors(Encoding encoding, Floats scales, Floats second, Words *strip) {
    const float zero = middle_code(encoding);
    strip[CODE_VECTORS] = (Words)scales;
    if (encoding != Q5_0)
        strip[SECOND_FACTOR] = (Words)(has_minimums(encoding) ? second + zero * scales : second);
}

// This and transpose_block decode a block from each of LANES rows that are `stride` apart.
INLINE void transpose_group(Encoding encoding, const uint8_t *block, int64_t stride, Words *strip) {
    Words head[1][4], nibbles[1][4];
    load_transposed(block, stride, 1, head);
    load_transposed(block + codes_start(encoding), stride, 1, nibbles);
    const Words first = head[0][0], bits = encoding == Q5_0 ? first >> 16 | head[0][1] << 16 : head[0][1];
    put_factors(encoding, from_halves(first), from_halves(first >> 16), strip);
    UNROLLED for (int i = 0; i < CODE_VECTORS; i++) {
        Words codes = i < 4 ? low_codes(encoding, nibbles[0][i]) : high_codes(encoding, nibbles[0][i - 4]);
        strip[i] = code_bits(encoding) == 5 ? with_fifth_bits(codes, bits, (Words){0} + 4 * i) : codes;
    }
}

INLINE Floats signed_byte(Words words, int byte) {
    return __builtin_convertvector((Ints)(words << (24 - 8 * byte)) >> 24, Floats);
}

// A last quad that would not be full ends with the bytes instead.
__attribute__((noinline)) static void transpose_bytes(const uint8_t *at, int64_t stride, int64_t count,
                                                      Words words[][4]) {
    int64_t done = 0;
    for (; done + 32 <= count; done += 32, words += 2) load_transposed(at + done, stride, 2, words);
    for (; done < count; done += 16, words++) load_transposed(at + least(done, count - 16), stride, 1, words);
}

INLINE void transpose_block(Encoding encoding, const uint8_t *block, int64_t stride, Words *strip) {
    Words words[14][4];
    const int quads = block_bytes(encoding) / 16;
    transpose_bytes(block, stride, block_bytes(encoding), words);
    const Words *all = (const Words *)words, unpacked[] = SIX_BIT_FACTORS(all[1], all[2], all[3]);
    const Words *bytes = encoding == Q6_K ? all + Q6_K_SCALES / 4 : unpacked;
    const Floats common = from_halves(encoding == Q6_K ? words[quads][3] >> 16 : all[0]);
    const Floats second_common = encoding == Q6_K ? common : -from_halves(all[0] >> 16);
    ROLLED for (int group = 0; group < K_GROUPS; group++) {
        const int first = encoding == Q6_K ? 2 * group : group,
                  second = first + (encoding == Q6_K ? 1 : K_GROUPS);
        put_factors(encoding, signed_byte(bytes[first / 4], first % 4) * common,
                    signed_byte(bytes[second / 4], second % 4) * second_common,
                    strip + group * (CODE_VECTORS + 1));
    }
    ROLLED for (int half = 0; half < 2; half++, strip += HALF_GROUPS * (CODE_VECTORS + 1))
        ROLLED for (int i = 0; i < CODE_VECTORS; i++) {
        UNROLLED for (int group = 0; group < HALF_GROUPS; group++) strip[group * (CODE_VECTORS + 1) + i] =
            block_codes(encoding, all[nibbles_of(encoding, half, group) / 4 + i],
                        all[upper_bits_of(encoding, half) / 4 + i], half, group, (Words){0});
    }
}

INLINE void transpose_intricate(Encoding encoding, const Matrix *weight, int64_t first_row, Span groups,
                                Words *strip) {
    const int64_t rows = least(LANES, weight->rows - first_row), bytes = block_bytes(encoding);
    const int64_t stride = row_bytes(encoding, weight->columns);
    const uint8_t *stored = place_of(encoding, weight, first_row, groups.start).data;
    // Rows beyond the last are zeros. No block is longer than a byte for each code.
    uint8_t padded[LANES * K_BLOCK];
    if (rows < LANES) memset(padded, 0, LANES * bytes);
    for (int64_t group = groups.start; group < groups.end; group += block_groups(encoding), stored += bytes) {
        for (int64_t row = 0; rows < LANES && row < rows; row++)
            memcpy(padded + row * bytes, stored + row * stride, bytes);
        const uint8_t *block = rows < LANES ? padded : stored;
        Words *into = strip + (group - groups.start) * (CODE_VECTORS + 1);
        if (is_k_quant(encoding))
            transpose_block(encoding, block, rows < LANES ? bytes : stride, into);
        else
            transpose_group(encoding, block, rows < LANES ? bytes : stride, into);
    }
}

INLINE void fill_strip(Encoding encoding, const Matrix *weight, int64_t first_row, Span groups,
                       Words *strip) {
    if (is_intricate(encoding))
        transpose_intricate(encoding, weight, first_row, groups, strip);
    else
        transpose_integers(encoding, weight, first_row, groups, strip);
}

// Each of these fills a panel for some groups of the result's columns.
#define EACH_STRIP                                                                      \
    for (int64_t row = groups.start * GROUP; row < least(groups.end * GROUP, p->width); \
         row += LANES, panel += STRIP)

static void fill_floats(const Product *p, Span groups, Span depth, Floats *panel) {
    const Encoding encoding = p->weight.encoding;
    if (p->transposed)
        EACH_STRIP fill_transposed(&p->weight, row, depth, panel);
    else
        BY_ENCODING(encoding, fill_straight, &p->weight, groups, depth, panel)
}

static void fill_integers(const Product *p, Span groups, Span depth, Floats *panel) {
    Span deep = {depth.start / GROUP, parts_of(depth.end, GROUP)};
    EACH_STRIP BY_INTEGER_ENCODING(p->weight.encoding, fill_strip, &p->weight, row, deep, (Words *)panel)
}
