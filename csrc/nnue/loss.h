// The loss: |sigmoid(output) - target| to a power.
#pragma once

#include <math.h>

#include "nnue/kernels_api.h"
#include "simd.h"

// Give out a position's output and add its loss to a sum. Returns the mean loss's slope there.
INLINE float score(const StokerStep *step, int position, float output, double *loss_sum) {
    const float predicted = 1 / (1 + expf(-output));
    const float error = predicted - step->target[position];
    const float slope = step->power == 2 || error == 0
                            ? error
                            : copysignf(powf(fabsf(error), step->power - 1), error);
    step->output[position] = output;
    *loss_sum += slope * error;
    return slope * predicted * (1 - predicted) * (step->power / step->size);
}
