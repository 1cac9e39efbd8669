// The passes over a block of positions, and the activation and the loss that they share.
#pragma once

#include <math.h>

#include "nnue/workspace.h"

// The feature transformer: find the clamped accumulators. With one hidden layer, also add their
// products with the output weights to the block's outputs.
void forward_block(const StokerStep *step, const Workspace *space);

// A deep network's head: from the accumulators to the loss, and back to their deltas.
void dense_block(const StokerStep *step, const Workspace *space);

// Add to the thread's gradients, given those deltas or else the gradients of the block's outputs.
void backward_block(const StokerStep *step, const Workspace *space);

// An activation is a clamp, squared or not, so the clamped value is enough to find its slope.
// A pass is compiled once for each pair of flags.
typedef struct {
    bool squared, pairwise;
    float ceiling;
} ActivationForm;

INLINE Floats clamp(Floats x, float ceiling) {
    return minimum(broadcast(ceiling), maximum(broadcast(0), x));
}

INLINE Floats activate(Floats clamped, bool squared) {
    return squared ? clamped * clamped : clamped;
}

// The gradient before the activation from the one after it, without a square's factor of two.
INLINE Floats unscaled_delta(Floats gradient, Floats clamped, ActivationForm form) {
    const Floats ceiling = broadcast(form.ceiling);
    if (form.squared)
        return where_less(clamped, ceiling, gradient * clamped);
    return where_less(clamped, ceiling, where_less(broadcast(0), clamped, gradient));
}

INLINE Floats delta_of(Floats gradient, Floats clamped, ActivationForm form) {
    return unscaled_delta(form.squared ? gradient + gradient : gradient, clamped, form);
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Store a position's output, and add its loss, |prediction - target| ** power, to `loss_sum`.
// Returns the gradient of the mean loss with respect to that output.
INLINE float add_loss(const StokerStep *step, int position, float output, double *loss_sum) {
    if (step->added_outputs)
        output += step->added_outputs[position];
    const bool is_sigmoid = step->win_offset == 0 && step->scaling == 1;
    const float win = sigmoid(is_sigmoid ? output : (output - step->win_offset) / step->scaling);
    const float no_loss = is_sigmoid ? win : sigmoid((output + step->win_offset) / step->scaling);
    const float error = (is_sigmoid ? win : (win + no_loss) / 2) - step->target[position];
    const float slope = step->power == 2 || error == 0
                            ? error
                            : copysignf(powf(fabsf(error), step->power - 1), error);
    float gradient = slope * win * (1 - win);
    if (!is_sigmoid)
        gradient = (gradient + slope * no_loss * (1 - no_loss)) / (2 * step->scaling);
    gradient *= step->power / step->size;
    step->output[position] = output;
    if (step->output_gradients)
        step->output_gradients[position] = gradient;
    *loss_sum += slope * error;
    return gradient;
}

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

// Rows are used in an order that no processor can predict, and a wide layer's don't fit in L2.
// So each pass fetches them for the next tile while it works on this one.
INLINE void prefetch_to_l2(const float *address) { __builtin_prefetch(address, 0, 2); }
