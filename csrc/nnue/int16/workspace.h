// The int16 step's memory, and the layout of weights and gradients in it.
//
// The hidden layer is cut into tiles. A tile is two strips of columns, one from each half of the
// layer, so it holds both neurons of a pairwise product. A strip of 16-bit values is a cache line.
//
// A task of the forward phase is a block of positions, whose clamped accumulators it keeps. A task
// of the backward phase is a tile, through all blocks. So no two threads add to one gradient, and
// they can share the table. Only where tiles are too few are there several copies, each for a part
// of the blocks. Integer sums don't depend on their order, so the number of copies changes no bit.
// Float sums do, so they are kept by block or by segment, whose numbers don't depend on threads.
//
//   block    BLOCK positions, listed by row as in block.h
//   span     up to MAX_SPAN blocks, over which the feature sets are listed by row
//   segment  spans that share float gradients of the first dense layer
//   copy     segments that share integer gradients of the tables
#pragma once

#include <math.h>

#include "nnue/dense.h"
#include "nnue/int16/shorts.h"
#include "nnue/kernels_int16_api.h"

enum {
    STRIP_COLUMNS = 2 * STRIP,
    TILE_COLUMNS = 2 * STRIP_COLUMNS,
    MAX_SPAN = 8,   // blocks whose deltas, in one tile, stay in L2
    MAX_TERMS = 32, // deltas that are summed in 16 bits
    MAX_DELTA = INT16_MAX / MAX_TERMS,
    // A head batch's first sums start at a multiple of ROW_GROUP, as products write whole groups.
    SUM_ROWS = BLOCK + (SLOTS + 1) * ROW_GROUP,
};

_Static_assert((int)HEAD_BATCH <= (int)MAX_TERMS, "the bias sums a head batch's deltas in 16 bits");

typedef Shorts ShortStrip[STRIP_VECTORS];
typedef ShortStrip ShortTile[2];
typedef Ints IntStrip[2 * STRIP_VECTORS];
typedef IntStrip IntTile[2];

// One perspective's deltas in one tile of a block.
typedef ShortStrip Deltas[2][BLOCK + 1]; // [strip][position, and then NO_POSITION]

// What the forward phase leaves of a block, beside its accumulators.
typedef struct {
    Block block;
    int invalid;                   // a position whose features are not valid, or -1
    int most_terms;                // that the block adds to a row's gradient
    float largest_norm[MAX_HEADS]; // of a position's deltas of the first dense layer's sums
    int batch_count;
    HeadBatch batches[BLOCK / HEAD_BATCH + SLOTS + 1];
    double sum_of_inputs;              // of the first dense layer
    uint32_t set_starts[2][BLOCK + 1]; // of each position, in the block's `set_rows`
} BlockResult;

typedef struct {
    const StokerInt16Step *kernel;
    int tiles, rows; // the rows of `block.h`, and then those of the feature sets
    int blocks, spans, segments, copies; // as above
    int span_blocks, task_blocks;        // in a span, and in a task of the forward phase
    int tile_inputs;                     // of the first dense layer, from one perspective's tile
    int outputs;                         // of that layer, padded; 1 if it is the output layer
    size_t set_capacity;                 // of one perspective's `set_rows`

    SortEntry *unsorted, *order;
    BlockResult *results;
    uint32_t *set_rows;   // [block][side][set_capacity]
    uint32_t *set_ends;   // [span][place]: where the row's list ends in the span's `set_lists`
    uint16_t *set_lists;  // [span][2 * span_blocks * set_capacity]: offsets into its deltas
    ShortStrip *clamped;  // [tile][block][side][BLOCK][kept strips]
    float *first_sums;    // [block][SUM_ROWS][outputs], and then their deltas
    int32_t *places;      // [row]: its place among the used rows, which alone have a gradient
    IntTile *gradients;   // [copy][tile][place]
    float *units;         // [tile][TILE_COLUMNS]: the gradient that a delta of 1 stands for
    float *first_weights; // [tile][side][head][outputs][tile_inputs]
    float *first_transposed, *first_gradients; // the latter for each segment
    int64_t *output_sums; // [copy]: an only layer's gradients, of its weights and then its biases
    StokerStep step;      // whose `dense` points into the workspace

    // One thread's own.
    DenseSpace dense;
    uint32_t *cursors;
    int32_t *set_indices; // [BLOCK][slots]
    Deltas *deltas;       // [span_blocks][side] with feature sets, or else only one
    float *row_gradients; // [input_buckets + 1][hidden]
    size_t bytes;         // up to the end of this thread's part
} Workspace;

Workspace int16_workspace_of(const StokerInt16Step *kernel, int thread);

// The tasks of the phases.
int table_task_count(const StokerInt16Step *kernel);
void pack_tables(StokerInt16Step *kernel, const Workspace *space, int task);
void unpack_tables(const Workspace *space, int task);
void update_tables(StokerInt16Step *kernel, const Workspace *space, int task);
void pack_bias(StokerInt16Step *kernel, const Workspace *space);
void unpack_bias(const Workspace *space);
void pack_first_layer(const Workspace *space, int tile);
void unpack_first_layer(const Workspace *space, int tile);
void pack_dense(const Workspace *space, int depth);
void unpack_dense(const Workspace *space, int depth);
void forward_blocks(const Workspace *space, int first, int end);
void list_sets_by_row(const Workspace *space, int span);
void backward_int16_tile(const Workspace *space, int tile, int copy);
void merge_copies(const Workspace *space, int tile, int share);

// List one perspective's rows of the feature sets, and return the most that a position has.
// A position that has too many becomes the block's invalid one.
int list_set_rows(const Workspace *space, int block, int side);

// A bound on how often they list one row.
int most_set_terms(const Workspace *space, int block, int side);

// Add a span's deltas to the feature sets' gradients in one tile.
void add_set_deltas(const Workspace *space, int span, IntTile *gradients);

INLINE int at_most(int value, int limit) { return value < limit ? value : limit; }
INLINE int at_least(int value, int limit) { return value > limit ? value : limit; }
INLINE int groups_of(int size, int total) { return (int)(((int64_t)total + size - 1) / size); }

// Whether a tile of the tables is small enough to stay in L2 while the blocks pass through it.
INLINE bool has_few_rows(const Workspace *space) { return space->rows <= 2 * BLOCK; }

// A network with one hidden layer has no StokerDense, but it has an output layer.
INLINE int dense_count(const StokerStep *step) { return is_deep(step) ? step->depth : 1; }

INLINE void add_widened(Ints *sums, Shorts terms) {
    sums[0] += low_halves(terms);
    sums[1] += high_halves(terms);
}

// Where share `number` of `shares` starts, and the previous one ends.
INLINE int start_of_share(int total, int number, int shares) {
    return (int)((int64_t)total * number / shares);
}

INLINE int first_set_row(const StokerStep *step) { return bias_row(step) + 1; }

// The columns of the hidden layer that a strip holds. The last tile's strips may be part padding.
typedef struct {
    int first, count;
} Columns;

INLINE Columns columns_in(int half, int tile, int strip) {
    return (Columns){strip * half + tile * STRIP_COLUMNS,
                     at_most(half - tile * STRIP_COLUMNS, STRIP_COLUMNS)};
}

INLINE Columns columns_of(const StokerStep *step, int tile, int strip) {
    return columns_in(step->hidden / 2, tile, strip);
}

INLINE ShortTile *packed_tile(const Workspace *space, int tile) {
    return (ShortTile *)space->kernel->packed + (size_t)tile * space->rows;
}

INLINE IntTile *gradient_tile(const Workspace *space, int copy, int tile) {
    return space->gradients + ((size_t)copy * space->tiles + tile) * space->kernel->used_count;
}

INLINE size_t first_layer_floats(const Workspace *space) {
    return (size_t)space->tiles * 2 * space->step.heads * space->outputs * space->tile_inputs;
}

INLINE size_t output_sum_count(const Workspace *space) {
    return is_deep(&space->step) ? 0 : first_layer_floats(space) + space->step.heads;
}

// An only layer's gradients are summed in fixed point, so that no division of the batch among
// processes changes them. This scale takes the outputs' gradients to at most MAX_DELTA.
INLINE float output_scale(const Workspace *space, int head) {
    const float norm = space->kernel->summary.largest_norm[head];
    return norm > 0x1p-90f ? MAX_DELTA / norm : 0;
}

// Where a head's weights for one perspective's tile start, in each of the first layer's arrays.
INLINE size_t first_layer_start(const Workspace *space, int tile, int side, int head) {
    return ((size_t)(2 * tile + side) * space->step.heads + head) * space->outputs *
           space->tile_inputs;
}

// An only output is kept as a term in each lane until all tiles are done.
INLINE size_t block_sum_floats(const Workspace *space) {
    return (size_t)SUM_ROWS * (space->outputs > 1 ? space->outputs : LANES);
}

INLINE float *first_sums_of(const Workspace *space, int block) {
    return space->first_sums + block * block_sum_floats(space);
}

INLINE int rows_of_sums(HeadBatch batch) {
    return (batch.size + ROW_GROUP - 1) / ROW_GROUP * ROW_GROUP;
}

INLINE uint32_t *set_rows_of(const Workspace *space, int block, int side) {
    return space->set_rows + (2 * (size_t)block + side) * space->set_capacity;
}

// Clamped accumulators that fit a byte are kept two to a value, which halves the memory traffic.
INLINE int kept_strips(const StokerInt16Step *kernel) {
    return kernel->factor <= UINT8_MAX ? 1 : 2;
}

INLINE ShortStrip *clamped_of(const Workspace *space, int tile, int block, int side) {
    return space->clamped +
           (((size_t)tile * space->blocks + block) * 2 + side) * BLOCK * kept_strips(space->kernel);
}

// How many clamped accumulators a dense input is the product of.
INLINE int degree_of(const StokerStep *step) {
    return (1 + step->activation.squared) * (1 + step->pairwise);
}

// What a dense input of 1 stands for in the forward phase, where it is a product of integers.
INLINE float activation_unit(const StokerInt16Step *kernel) {
    return (float)pow(kernel->factor, -degree_of(&kernel->step));
}

// The backward phase multiplies clamped accumulators by this, and takes them as fractions of 2^15.
// It is odd, or many products would end in a half, and rounding those up would bias the gradients.
INLINE int16_t fraction_factor(const StokerInt16Step *kernel) {
    return (int16_t)((INT16_MAX / kernel->factor - 1) | 1);
}

// The fraction that stands for a product of `count` activations of 1.
INLINE double fraction_of_one(const StokerInt16Step *kernel, int count) {
    return pow(kernel->factor * fraction_factor(kernel) * 0x1p-15, count);
}
