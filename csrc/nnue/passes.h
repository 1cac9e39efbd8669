// The float32 step's passes over a block of positions.
#pragma once

#include "nnue/activation.h"
#include "nnue/loss.h"
#include "nnue/workspace.h"

// The feature transformer: find the clamped accumulators. With one hidden layer, also add their
// products with the output weights to the block's outputs.
void forward_block(const StokerStep *step, const Workspace *space);

// A deep network's head: from the accumulators to the loss, and back to their deltas.
void dense_block(const StokerStep *step, const Workspace *space);

// Add to the thread's gradients, given those deltas or else the gradients of the block's outputs.
void backward_block(const StokerStep *step, const Workspace *space);

typedef void Pass(const StokerStep *step, const Workspace *space, ActivationForm form);

INLINE void run_with_constant_form(Pass *pass, const StokerStep *step, const Workspace *space) {
    const float ceiling = step->activation.ceiling;
    if (step->activation.squared && step->pairwise)
        pass(step, space, (ActivationForm){true, true, ceiling});
    else if (step->activation.squared)
        pass(step, space, (ActivationForm){true, false, ceiling});
    else if (step->pairwise)
        pass(step, space, (ActivationForm){false, true, ceiling});
    else
        pass(step, space, (ActivationForm){false, false, ceiling});
}

INLINE void add_to_strip(float *strip, const Floats *sum) {
    UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
        store(strip + v * LANES, load(strip + v * LANES) + sum[v]);
}
