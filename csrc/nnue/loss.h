// The loss of one position.
#pragma once

#include <math.h>

#include "nnue/kernels_api.h"
#include "simd.h"

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Store a position's output, and add its loss, |prediction - target| ** power, to `loss_sum`.
// Returns the gradient of that loss with respect to the output, over `divisor`.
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
    gradient *= step->power / step->divisor;
    step->output[position] = output;
    if (step->output_gradients)
        step->output_gradients[position] = gradient;
    *loss_sum += slope * error;
    return gradient;
}
