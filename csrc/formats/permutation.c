// A seeded permutation of which any entry can be computed by itself, so resuming replays nothing.
#include "chess/bits.h"
#include "formats/formats_api.h"

#define ROUNDS 4
#define GROUP 16 // samples prefetched at a time

// A Feistel network on the cells of a grid that is nearly square, and just large enough.
typedef struct {
    uint32_t size, rows, column_bits, keys[ROUNDS][2];
} Permutation;

static Permutation make_permutation(uint32_t size, uint64_t seed) {
    // A grid of fewer cells than this has too few permutations that four rounds can give.
    uint32_t cells = size < 256 ? 256 : size;
    Permutation p = {.size = size, .column_bits = (uint32_t)highest_bit(cells) / 2 + 1};
    p.rows = ((cells - 1) >> p.column_bits) + 1;
    for (int round = 0; round < ROUNDS; round++) {
        seed = mix(seed);
        p.keys[round][0] = (uint32_t)seed;
        p.keys[round][1] = (uint32_t)(seed >> 32);
    }
    return p;
}

// 16 well-mixed bits. Everything is 32 bits wide, so that the compiler can vectorise the caller.
INLINE uint32_t scramble(uint32_t x, uint32_t key) {
    x = (x + key) * 0x7feb352d;
    return (x ^ x >> 15) * 0x846ca68b >> 16;
}

INLINE uint32_t permute_cell(const Permutation *p, uint32_t cell) {
    uint32_t last_column = (1u << p->column_bits) - 1;
    uint32_t row = cell >> p->column_bits, column = cell & last_column;
    for (int round = 0; round < ROUNDS; round++) {
        row += scramble(column, p->keys[round][0]) * p->rows >> 16;
        row -= row >= p->rows ? p->rows : 0;
        column ^= scramble(row, p->keys[round][1]) & last_column;
    }
    return row << p->column_bits | column;
}

INLINE void permute(Permutation p, uint32_t first, uint32_t count, uint32_t *indices) {
    for (uint32_t i = 0; i < count; i++)
        indices[i] = permute_cell(&p, first + i);
    for (uint32_t i = 0; i < count; i++)
        while (UNLIKELY(indices[i] >= p.size)) // a spare cell: follow its cycle to a real one
            indices[i] = permute_cell(&p, indices[i]);
}

void stoker_permutation(uint32_t size, uint64_t seed, uint32_t first, uint32_t count,
                        uint32_t *indices) {
    permute(make_permutation(size, seed), first, count, indices);
}

// While one group is fetched, the next one's indices are computed.
void stoker_draw_samples(const ChessSample *samples, uint32_t size, uint64_t seed, uint32_t first,
                         uint32_t count, ChessSample *drawn) {
    Permutation permutation = make_permutation(size, seed);
    uint32_t fetched[GROUP], next[GROUP], waiting = 0;
    for (uint32_t done = 0; done < count || waiting;) {
        uint32_t known = count - done < GROUP ? count - done : GROUP;
        permute(permutation, first + done, known, next);
        for (uint32_t i = 0; i < known; i++)
            __builtin_prefetch(&samples[next[i]]);
        for (uint32_t i = 0; i < waiting; i++)
            *drawn++ = samples[fetched[i]];
        memcpy(fetched, next, sizeof next);
        waiting = known;
        done += known;
    }
}
