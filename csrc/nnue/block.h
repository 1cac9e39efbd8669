// A block of positions, listed both ways: the rows of each position, and the positions of each row.
//
// A row is one feature's weights in one bucket of the feature transformer. The forward pass sums
// weights over the first kind of list. The backward pass sums deltas (the gradients of the
// accumulators) over the second, so it stores a row's gradient once a block, not once a position.
#pragma once

#include "nnue/kernels_api.h"
#include "simd.h"

enum {
    SLOTS = 32,  // a perspective's indices, with padding: they fill one cache line
    BLOCK = 512, // positions whose deltas, a cache line of each, stay in L1
    STRIP = 16,  // the floats in a cache line
    MAX_HEADS = 32,
    STRIP_VECTORS = STRIP / LANES,
    // Lists are summed in groups, so that eight independent additions are in flight.
    ROW_GROUP = 8 / STRIP_VECTORS,
    POSITION_GROUP = ROW_GROUP / 2, // the forward pass takes two strips at once
    // A position is listed as its delta's offset in units of 8 bytes, which x86 scales for free.
    OFFSET_FLOATS = 2,
    OFFSET_STEP = STRIP / OFFSET_FLOATS,
    NO_POSITION = BLOCK * OFFSET_STEP, // the offset of a delta of zero
};

// The positions that use each row. Lists come longest first, so those of a group are about
// equally long, and the processor can predict where each loop ends.
typedef struct {
    int groups, entries;                        // of `length` and of `offsets`
    uint16_t length[BLOCK * SLOTS / ROW_GROUP]; // of each group's longest list
    // Each group's lists, interleaved and padded.
    uint16_t offsets[BLOCK * (SLOTS + ROW_GROUP * SLOTS)];
} RowLists;

// Offsets are read two at a time, which leaves the load ports to the deltas.
INLINE size_t offset_of(const uint16_t *offsets, int member) {
    uint32_t two;
    memcpy(&two, offsets + member / 2 * 2, sizeof two);
    return member % 2 ? two >> 16 : two & UINT16_MAX;
}

// A block from the perspective of one side: 0 is the side to move, and 1 the other.
typedef struct {
    _Alignas(CACHE_LINE) uint16_t rows[BLOCK][SLOTS]; // of each position, padded with the zero row
    uint16_t used_rows[BLOCK * SLOTS];                // the row of each list in `lists`
    const RowLists *lists;                            // own_lists, or the other perspective's
    RowLists own_lists;
} PerspectiveRows;

typedef struct {
    int size;
    bool symmetric;      // each of nstm's rows is the opposite of stm's
    int position[BLOCK]; // the index in the batch
    uint8_t active[BLOCK], head[BLOCK];
    float output[BLOCK], output_gradient[BLOCK + STRIP]; // a vector may start at any position
    double loss_sum;
    PerspectiveRows perspectives[2];
} Block;

// After the features' rows come one of zeros, for padding, and then the bias.
INLINE int zero_row(const StokerStep *step) { return step->features * step->input_buckets; }
INLINE int bias_row(const StokerStep *step) { return zero_row(step) + 1; }

// Keep an address in a register of its own. Otherwise gcc repeats its arithmetic in each load.
INLINE const void *computed_once(const void *address) {
    __asm__("" : "+r"(address));
    return address;
}

// Rows are used in an order that no processor can predict, and a wide layer's don't fit in L2.
// So each pass fetches them for the next tile while it works on this one.
INLINE void prefetch_to_l2(const void *address) { __builtin_prefetch(address, 0, 2); }

// Take memory that starts at a cache line from a workspace.
INLINE void *take(uintptr_t *next, size_t bytes) {
    void *taken = (void *)*next;
    *next += (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    return taken;
}

// A position's sort key, its number of active features, and each perspective's king square.
typedef struct {
    int32_t position; // the index in the batch
    uint16_t key;
    uint8_t active, kings[2];
} SortEntry;

// Order the positions from `first` to `end` by bucket and then by active features, so that
// neighbours use the same rows and have lists of one length. `unsorted` is scratch space.
void sort_positions(const StokerStep *step, int first, int end, SortEntry *unsorted,
                    SortEntry *order);

// The entries of those positions in the batch's own order, without keys or kings.
void list_positions(const StokerStep *step, int first, int end, SortEntry *entries);

// Order a block's entries by active features alone, so that those with one head are neighbours.
void sort_by_active(const SortEntry *entries, int size, SortEntry *order);

// Fill a block from `size` entries of that order. Returns an invalid position, or else -1.
int fill_block(Block *block, const StokerStep *step, const SortEntry *order, int size);

// Build the lists of positions by row. `cursors` has an entry for each row, zero before and after.
void list_by_row(Block *block, const StokerStep *step, uint32_t *cursors);
