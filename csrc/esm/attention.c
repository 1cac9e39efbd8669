// ESM-2's heads are narrow (16 to 64 floats), too narrow for a general matrix product to do well.
// Here each vector lane is a different query, so the width of a head doesn't matter, and the
// softmax never has to add across lanes. Keys come in blocks with a running maximum, as in
// FlashAttention (Dao et al. 2022), which keeps the scores in the first-level cache.
#include "esm/attention_api.h"

#include <math.h>
#include <stddef.h>
#include <stdlib.h>

#include "simd.h"

// add_products keeps ROWS * VECTORS sums in registers.
#define ROWS STOKER_ATTENTION_HEAD_MULTIPLE
#if defined(__AVX512F__) || defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 3
#endif
#define TILE_QUERIES (VECTORS * LANES)
#define BLOCK_KEYS 64
#define PREFETCH_TOKENS 8

#define LOG2_E 1.44269504f

// One number for each query of a tile.
typedef union {
    Floats vectors[VECTORS];
    float lanes[TILE_QUERIES];
} Tile;

// One head of one sequence.
typedef struct {
    int size, length;
    float *keys, *values; // [length][size]; the keys are rotated, and zeros follow up to ROWS
    Tile *queries;        // [size], rotated and scaled
    Tile *mixed;          // [size], the values summed by weight
    Tile *weights;        // [BLOCK_KEYS]
} Head;

// 2^x for x <= 0, to about two parts in ten million. It stops falling at 2^-80, because products
// with anything smaller could be subnormal, and those are slow.
INLINE Floats power_of_two(Floats x) {
    const float rounder = 0x1.8p23f + 127; // leaves a biased exponent in the sum's low bits
    x = maximum(broadcast(-80), x);
    Floats rounded = x + rounder;
    Floats fraction = x - (rounded - rounder);
    // A least-squares fit at Chebyshev nodes of [-1/2, 1/2].
    Floats power = broadcast(0.00132186725f);
    power = multiply_add(power, fraction, broadcast(0.00967169794f));
    power = multiply_add(power, fraction, broadcast(0.0555089295f));
    power = multiply_add(power, fraction, broadcast(0.24022238f));
    power = multiply_add(power, fraction, broadcast(0.693146856f));
    power = multiply_add(power, fraction, broadcast(1));
    return power * (Floats)(((Ints)rounded & 0xff) << 23);
}

// sums[row] += the sum over `terms` of factors[row*row_stride + term*term_stride] * tiles[term]
INLINE void add_products(Tile sums[ROWS], const float *factors, ptrdiff_t row_stride,
                         ptrdiff_t term_stride, const Tile *tiles, int terms) {
    for (int term = 0; term < terms; term++)
        for (int row = 0; row < ROWS; row++) {
            Floats factor = broadcast(factors[row * row_stride + term * term_stride]);
            for (int v = 0; v < VECTORS; v++)
                sums[row].vectors[v] =
                    multiply_add(factor, tiles[term].vectors[v], sums[row].vectors[v]);
        }
}

INLINE void copy_rows(Tile to[ROWS], const Tile from[ROWS]) {
    for (int row = 0; row < ROWS; row++)
        for (int v = 0; v < VECTORS; v++)
            to[row].vectors[v] = from[row].vectors[v];
}

static void score_keys(const Head *head, int first, int count) {
    for (int key = 0; key < count; key += ROWS) {
        Tile sums[ROWS] = {0};
        const float *keys = head->keys + (ptrdiff_t)(first + key) * head->size;
        add_products(sums, keys, head->size, 1, head->queries, head->size);
        copy_rows(head->weights + key, sums);
    }
}

// Turn a block's scores into weights, and rescale the earlier sums to the new highest score.
static void weigh_scores(const Head *head, int count, Tile *highest, Tile *total) {
    for (int v = 0; v < VECTORS; v++) {
        Floats top = highest->vectors[v];
        for (int key = 0; key < count; key++)
            top = maximum(top, head->weights[key].vectors[v]);
        Floats shrink = power_of_two(highest->vectors[v] - top);
        for (int d = 0; d < head->size; d++)
            head->mixed[d].vectors[v] *= shrink;
        Floats sum = {0};
        for (int key = 0; key < count; key++) {
            Floats *weight = &head->weights[key].vectors[v];
            *weight = power_of_two(*weight - top);
            sum += *weight;
        }
        total->vectors[v] = multiply_add(total->vectors[v], shrink, sum);
        highest->vectors[v] = top;
    }
}

static void mix_values(const Head *head, int first, int count) {
    const float *values = head->values + (ptrdiff_t)first * head->size;
    for (int d = 0; d < head->size; d += ROWS) {
        Tile sums[ROWS];
        copy_rows(sums, head->mixed + d);
        add_products(sums, values + d, 1, head->size, head->weights, count);
        copy_rows(head->mixed + d, sums);
    }
}

// Compute the attention output, head->mixed, for one tile of queries.
static void attend_tile(const Head *head) {
    Tile highest, total = {0};
    for (int v = 0; v < VECTORS; v++)
        highest.vectors[v] = broadcast(-INFINITY);
    memset(head->mixed, 0, head->size * sizeof(Tile));
    for (int first = 0; first < head->length; first += BLOCK_KEYS) {
        int count = head->length - first < BLOCK_KEYS ? head->length - first : BLOCK_KEYS;
        score_keys(head, first, count);
        weigh_scores(head, count, &highest, &total);
        mix_values(head, first, count);
    }
    for (int d = 0; d < head->size; d++)
        for (int v = 0; v < VECTORS; v++)
            head->mixed[d].vectors[v] /= total.vectors[v];
}

INLINE void rotate(const StokerAttention *attention, int position, const float *restrict from,
                   float scale, float *restrict to, ptrdiff_t to_stride) {
    int half = attention->head_size / 2;
    const float *cos = attention->cos + (ptrdiff_t)position * half;
    const float *sin = attention->sin + (ptrdiff_t)position * half;
    for (int d = 0; d < half; d++) {
        to[d * to_stride] = scale * (from[d] * cos[d] - from[half + d] * sin[d]);
        to[(half + d) * to_stride] = scale * (from[half + d] * cos[d] + from[d] * sin[d]);
    }
}

// A head's tokens lie too far apart for the hardware prefetcher.
INLINE void prefetch_token(const StokerAttention *attention, ptrdiff_t at) {
    for (int d = 0; d < attention->head_size; d += CACHE_LINE / sizeof(float)) {
        __builtin_prefetch(attention->key + at + d);
        __builtin_prefetch(attention->value + at + d);
        __builtin_prefetch(attention->query + at + d, 0, 2);
        __builtin_prefetch(attention->output + at + d, 0, 2);
    }
}

// `start` is the offset of this head of the sequence's first token, in query, key and value.
static void attend_sequence(const StokerAttention *attention, const Head *head, ptrdiff_t start) {
    ptrdiff_t size = head->size, width = attention->heads * size;
    for (int token = 0; token < head->length; token++) {
        ptrdiff_t at = start + token * width;
        if (token + PREFETCH_TOKENS < head->length)
            prefetch_token(attention, at + PREFETCH_TOKENS * width);
        rotate(attention, token, attention->key + at, 1, head->keys + token * size, 1);
        memcpy(head->values + token * size, attention->value + at, size * sizeof(float));
    }
    memset(head->keys + head->length * size, 0, ROWS * size * sizeof(float));

    float scale = LOG2_E / sqrtf((float)size);
    for (int first = 0; first < head->length; first += TILE_QUERIES) {
        int count = head->length - first < TILE_QUERIES ? head->length - first : TILE_QUERIES;
        memset(head->queries, 0, size * sizeof(Tile));
        for (int lane = 0; lane < count; lane++)
            rotate(attention, first + lane, attention->query + start + (first + lane) * width,
                   scale, (float *)head->queries + lane, TILE_QUERIES);
        attend_tile(head);
        for (int lane = 0; lane < count; lane++)
            for (int d = 0; d < size; d++)
                attention->output[start + (first + lane) * width + d] = head->mixed[d].lanes[lane];
    }
}

int stoker_attend(const StokerAttention *attention, int32_t head_index) {
    size_t size = attention->head_size, key_floats = (attention->longest + ROWS) * size;
    char *memory = malloc(CACHE_LINE + (2 * size + BLOCK_KEYS) * sizeof(Tile) +
                          2 * key_floats * sizeof(float));
    if (!memory)
        return -1;
    Head head = {.size = attention->head_size};
    head.queries = (Tile *)(memory + CACHE_LINE - (uintptr_t)memory % CACHE_LINE);
    head.mixed = head.queries + size;
    head.weights = head.mixed + size;
    head.keys = (float *)(head.weights + BLOCK_KEYS);
    head.values = head.keys + key_floats;

    ptrdiff_t start = head_index * size;
    for (int sequence = 0; sequence < attention->sequences; sequence++) {
        head.length = attention->lengths[sequence];
        attend_sequence(attention, &head, start);
        start += head.length * size * attention->heads;
    }
    free(memory);
    return 0;
}
