// From the gradients of a block's outputs to the deltas of its accumulators, in 16 bits.
//
// A delta is the gradient of a dense input times the activation's slope, which is a fraction. Each
// column has a scale, by which no such gradient of the batch can pass MAX_DELTA. So a sum of
// MAX_TERMS deltas fits 16 bits. The scale is smaller where a row's sum might not fit 32.
#pragma once

#include "nnue/int16/workspace.h"

// One perspective of a block, in one tile.
typedef struct {
    int tile, block, side;
    const float *scales; // from a gradient of a dense input to an integer of at most MAX_DELTA
    float *first_gradients;
    int64_t *output_sums;
    IntTile *gradients;
    const int32_t *places;
} TileTask;

// For each column of a tile, its entry of `TileTask.scales` and of `Workspace.units`.
void find_units(const Workspace *space, int tile, float *scales, float *units);

// This also adds to the gradients of the bias and of the first dense layer.
void find_block_deltas(const Workspace *space, TileTask task, Deltas deltas);
