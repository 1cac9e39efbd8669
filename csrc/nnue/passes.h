// The two passes over a block of positions.
#pragma once

#include "nnue/workspace.h"

// Add the hidden layer's part to the block's outputs, and keep its clamped accumulators.
void forward_block(const StokerStep *step, const Workspace *space);

// Add to the thread's gradients, given those of the block's outputs.
void backward_block(const StokerStep *step, const Workspace *space);

// The hidden layer's form. A pass is compiled once for each pair of flags.
typedef struct {
    bool squared, pairwise;
    float ceiling;
} Form;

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

// Rows are used in an order that no processor can foresee, and a wide layer's don't fit in L2.
// So each pass fetches them for the next tile while it works on this one.
INLINE void prefetch_to_l2(const float *address) { __builtin_prefetch(address, 0, 2); }
