// The scratch memory of a step, and the layout of weights and gradients in it.
//
// The hidden layer is cut into tiles. A tile is two strips of columns, one from each half of the
// layer, so it holds both neurons of a pairwise product. All rows of a tile are contiguous, and
// the most used ones stay in L1 for a whole block.
#pragma once

#include "nnue/dense.h"

enum {
    TILE = 2 * STRIP,
    TILE_VECTORS = 2 * STRIP_VECTORS,
};

typedef struct {
    float *transformer; // weights: [tile][row][2][STRIP]; gradients: [tile][2][row][STRIP]
    float *output;      // [tile][side][head][2][STRIP]
} Tiles;

// A block's clamped accumulators in one tile. A deep network overwrites them with their deltas.
typedef float Clamped[2][2][BLOCK + 1][STRIP]; // [side][strip][position, and then NO_POSITION]

typedef struct {
    Tiles weights; // shared by the threads; the other fields are one thread's own
    Tiles gradients;
    float *output_bias_gradient;
    Block *block;
    Clamped *clamped; // [tile]
    float *deltas;    // [BLOCK + 1][STRIP]
    DenseSpace dense;
    SortEntry *unsorted, *order;
    uint32_t *cursors;
    size_t bytes; // up to the end of this thread's part
} Workspace;

INLINE bool wants_gradients(const StokerStep *step) { return step->gradients.transformer_weight; }
INLINE int tile_count(const StokerStep *step) { return (step->hidden + TILE - 1) / TILE; }
INLINE size_t row_count(const StokerStep *step) { return (size_t)bias_row(step) + 1; }

// Where this thread's share of `total` items starts, and the previous thread's ends.
INLINE int share_start(const StokerStep *step, int total, int thread) {
    return (int)((int64_t)total * thread / step->threads);
}

INLINE float *transformer_tile(const StokerStep *step, Tiles tiles, int tile) {
    return tiles.transformer + tile * row_count(step) * TILE;
}

INLINE float *gradient_strip(const StokerStep *step, Tiles gradients, int tile, int strip) {
    return transformer_tile(step, gradients, tile) + strip * row_count(step) * STRIP;
}

INLINE float *output_tile(const StokerStep *step, Tiles tiles, int tile, int side) {
    return tiles.output + (2 * tile + side) * step->heads * TILE;
}

// The columns of the hidden layer that a strip holds. The last tile's strips may be part padding.
typedef struct {
    int first, count;
} Columns;

INLINE Columns columns_of(const StokerStep *step, int tile, int strip) {
    const int half = step->hidden / 2, left = half - tile * STRIP;
    return (Columns){strip * half + tile * STRIP, left < STRIP ? left : STRIP};
}

INLINE void pack_strip(float *strip, const float *row, Columns columns) {
    if (columns.count == STRIP) {
        memcpy(strip, row + columns.first, STRIP * sizeof(float));
    } else {
        memset(strip, 0, STRIP * sizeof(float));
        memcpy(strip, row + columns.first, columns.count * sizeof(float));
    }
}

// Where one perspective's accumulator starts, in an array of the whole batch.
INLINE size_t accumulator_start(const StokerStep *step, int position, int side) {
    return (2 * (size_t)position + side) * step->hidden;
}

INLINE void store_columns(float *row, Columns columns, const Floats *strip) {
    float last[STRIP], *whole = columns.count == STRIP ? row + columns.first : last;
    UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) store(whole + v * LANES, strip[v]);
    if (whole == last)
        memcpy(row + columns.first, last, columns.count * sizeof(float));
}

Workspace workspace_of(const StokerStep *step, int thread);
void clear_workspace(const StokerStep *step, const Workspace *space);
