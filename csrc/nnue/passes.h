// The passes over a block of positions.
#pragma once

#include "nnue/activation.h"
#include "nnue/workspace.h"

// Find the clamped accumulators, and with one hidden layer their part in the block's outputs.
void forward_block(const StokerStep *step, const Workspace *space);

// Take a deep network on from there to its loss, and back to the accumulators' deltas.
void dense_block(const StokerStep *step, const Workspace *space);

// Add to the thread's gradients, given those deltas or else the gradients of the block's outputs.
void backward_block(const StokerStep *step, const Workspace *space);

typedef void Pass(const StokerStep *step, const Workspace *space, Form form);

INLINE void run_with_constant_form(Pass *pass, const StokerStep *step, const Workspace *space) {
    const float ceiling = step->activation.ceiling;
    if (step->activation.squared && step->pairwise)
        pass(step, space, (Form){true, true, ceiling});
    else if (step->activation.squared)
        pass(step, space, (Form){true, false, ceiling});
    else if (step->pairwise)
        pass(step, space, (Form){false, true, ceiling});
    else
        pass(step, space, (Form){false, false, ceiling});
}

INLINE void add_to_strip(float *strip, const Floats *sum) {
    UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
        store(strip + v * LANES, load(strip + v * LANES) + sum[v]);
}

// Rows are used in an order that no processor can foresee, and a wide layer's don't fit in L2.
// So each pass fetches them for the next tile while it works on this one.
INLINE void prefetch_to_l2(const float *address) { __builtin_prefetch(address, 0, 2); }
