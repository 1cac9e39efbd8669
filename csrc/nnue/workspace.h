// The memory of a step, and the form that weights and gradients take in it.
//
// The hidden layer is cut into tiles. A tile is two strips of columns, one from each half of the
// layer, so neurons that are multiplied pairwise meet in it. All rows of a tile lie together, and
// the busiest of them stay in L1 while the positions go by.
#pragma once

#include "nnue/block.h"

enum { TILE = 2 * STRIP, TILE_VECTORS = 2 * STRIP_VECTORS };

typedef struct {
    float *input;  // weights: [tile][row][2][STRIP]; gradients: [tile][2][row][STRIP]
    float *output; // [tile][side][head][2][STRIP]
} Tiles;

// A block's clamped accumulators in one tile.
typedef float Clamped[2][2][BLOCK][STRIP]; // [side][strip][position]

typedef struct {
    Tiles weights; // shared by the threads; all else is one thread's own
    Tiles gradients;
    float *output_bias_gradient;
    Block *block;
    Clamped *clamped; // [tile]
    float *deltas;    // [BLOCK + 1][STRIP]
    Entry *unsorted, *order;
    uint32_t *cursors;
    size_t bytes; // up to the end of this thread's part
} Workspace;

INLINE int tile_count(const StokerStep *step) { return (step->hidden + TILE - 1) / TILE; }
INLINE size_t row_count(const StokerStep *step) { return (size_t)bias_row(step) + 1; }

// Where this thread's share of `total` things starts, and the previous thread's ends.
INLINE int share(const StokerStep *step, int total, int thread) {
    return (int)((int64_t)total * thread / step->threads);
}

INLINE float *input_tile(const StokerStep *step, Tiles tiles, int tile) {
    return tiles.input + tile * row_count(step) * TILE;
}

INLINE float *gradient_strip(const StokerStep *step, Tiles gradients, int tile, int strip) {
    return input_tile(step, gradients, tile) + strip * row_count(step) * STRIP;
}

INLINE float *output_tile(const StokerStep *step, Tiles tiles, int tile, int side) {
    return tiles.output + (2 * tile + side) * step->heads * TILE;
}

Workspace workspace_of(const StokerStep *step, int thread);
void clear_gradients(const StokerStep *step, const Workspace *space);
