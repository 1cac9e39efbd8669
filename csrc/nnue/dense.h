// A deep network's dense layers, forward and backward, for a few positions at a time.
#pragma once

#include "nnue/block.h"

enum { HEAD_BATCH = 32 };

// Consecutive positions of a block that share a head: at most HEAD_BATCH of them.
typedef struct {
    int first, size, head;
} HeadBatch;

// Move on to the block's next positions, if it has any. Start from zeros.
INLINE bool next_head_batch(const Block *block, HeadBatch *batch) {
    const int first = batch->first + batch->size, left = block->size - first;
    if (left == 0)
        return false;
    *batch = (HeadBatch){first, 1, block->head[first]};
    while (batch->size < left && batch->size < HEAD_BATCH &&
           block->head[first + batch->size] == batch->head)
        batch->size++;
    return true;
}

// Each layer's inputs, and its outputs before activation: [HEAD_BATCH][padded width].
// The backward pass overwrites both with their gradients.
typedef struct {
    float *activations[STOKER_MAX_DENSE], *sums[STOKER_MAX_DENSE];
    int copy; // of the layers' gradients, to add to
} DenseSpace;

INLINE bool is_deep(const StokerStep *step) { return step->depth > 0; }

// An odd number of cache lines, so that the lines of a column don't crowd into one cache set.
INLINE size_t padded(int width) { return (size_t)((width + STRIP - 1) / STRIP * STRIP | STRIP); }

INLINE size_t head_batch_bytes(int width) { return HEAD_BATCH * padded(width) * sizeof(float); }

// One position's inputs of a layer, or its sums.
INLINE float *inputs_of(const StokerStep *step, const DenseSpace *space, int depth, int i) {
    return space->activations[depth] + i * padded(step->dense[depth].inputs);
}

INLINE float *sums_of(const StokerStep *step, const DenseSpace *space, int depth, int i) {
    return space->sums[depth] + i * padded(step->dense[depth].outputs);
}

// From a layer's `activations` to its `sums`.
void forward_layer(const StokerStep *step, const DenseSpace *space, HeadBatch batch, int depth);

// From the deltas in a layer's `sums` to the gradients of its weights and of its `activations`.
void backward_layer(const StokerStep *step, const DenseSpace *space, HeadBatch batch, int depth);

// From the first layer's sums to the outputs, whose losses are added to the block's.
void forward_later_layers(const StokerStep *step, const DenseSpace *space, Block *block,
                          HeadBatch batch);

// From there back to the deltas of the first layer's sums, and the gradient of its bias.
void backward_later_layers(const StokerStep *step, const DenseSpace *space, HeadBatch batch);
