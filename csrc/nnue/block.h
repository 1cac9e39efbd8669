// A block of positions, listed both ways: the rows of each position, and the positions of each row.
//
// The forward pass sums weights over the first kind of list. The backward pass sums deltas over the
// second, so it stores a row's gradient once for a block and not once for each piece.
#pragma once

#include "nnue/kernels_api.h"
#include "simd.h"

enum {
    INPUTS = 768,
    SLOTS = 32,  // inputs in a position, with padding
    BLOCK = 512, // positions whose deltas, a cache line of each, stay in L1
    STRIP = 16,  // the floats in a cache line
    STRIP_VECTORS = STRIP / LANES,
    // Lists are summed in groups, so that eight independent additions are in flight.
    ROW_GROUP = 8 / STRIP_VECTORS,
    POSITION_GROUP = ROW_GROUP / 2, // the forward pass takes two strips at once
    // A position is listed as the place of its delta in units of 8 bytes, which x86 scales for
    // free.
    PLACE_FLOATS = 2,
    PLACE_STEP = STRIP / PLACE_FLOATS,
    NO_POSITION = BLOCK * PLACE_STEP, // the place of a delta of zero
};

// The positions in which each row is on. Lists come longest first, so those of a group are about
// equally long, and the processor can predict where each loop ends.
typedef struct {
    int groups;
    uint16_t length[BLOCK * SLOTS / ROW_GROUP];           // of each group's longest list
    uint16_t places[BLOCK * (SLOTS + ROW_GROUP * SLOTS)]; // a group's lists, interleaved and padded
} RowLists;

// One side's view of a block.
typedef struct {
    _Alignas(CACHE_LINE) uint16_t rows[BLOCK][SLOTS]; // of each position, padded with the zero row
    uint16_t used_rows[BLOCK * SLOTS];                // the row of each list in `lists`
    const RowLists *lists;                            // its own, or the other side's
    RowLists own_lists;
} View;

typedef struct {
    int size;
    bool symmetric;      // each of nstm's rows is the opposite of stm's
    int position[BLOCK]; // its number in the batch
    uint8_t pieces[BLOCK], head[BLOCK];
    float output[BLOCK], output_gradient[BLOCK];
    double loss_sum;
    View views[2];
} Block;

// After the inputs' rows come one of zeros, for padding, and then the bias.
INLINE int zero_row(const StokerStep *step) { return INPUTS * step->input_buckets; }
INLINE int bias_row(const StokerStep *step) { return zero_row(step) + 1; }

// What decides a position's place in the order, and its rows.
typedef struct {
    int32_t position; // its number in the batch
    uint16_t key;
    uint8_t pieces, kings[2];
} Entry;

// Order the positions from `first` to `end` by king buckets and then by number of pieces, so that
// neighbours use the same rows and have lists of one length. `unsorted` is scratch space.
void sort_positions(const StokerStep *step, int first, int end, Entry *unsorted, Entry *order);

// Fill a block from `size` entries of that order. Returns an invalid position, or else -1.
int fill_block(Block *block, const StokerStep *step, const Entry *order, int size);

// Add the lists by row. `cursors` has an entry for each row, zero before and after.
void list_by_row(Block *block, const StokerStep *step, uint32_t *cursors);
