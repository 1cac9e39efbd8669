// One step of AdamW for many tensors, each with 8-bit or float32 moments.
//
// optim/moments.py defines the 8-bit format, and optim/step.py has the PyTorch reference.
#pragma once

#include <stdint.h>

#include "export.h"

enum { STOKER_FLOAT32, STOKER_BFLOAT16, STOKER_FLOAT16 };

// With g the gradient:
//   m = beta1*m + m_gain*g
//   v = beta2*v + v_gain*g*g
//   weight = decay*weight - step_size*m / (sqrt(v) + eps)
typedef struct {
    float beta1, m_gain, beta2, v_gain, decay, step_size, eps;
    uint32_t step; // chooses the dither
} StokerAdamwCoefficients;

// A contiguous range of one parameter. pack() in optim/step.py lists these fields in order.
typedef struct {
    void *weights;              // need not be aligned
    const void *gradient;       // need not be aligned
    void *m, *v;                // float32 moments, or the codes of m and of r = sqrt(v)
    float *m_scales, *r_scales; // one for each block; NULL where the moments are float32
    int64_t size;               // in elements
    int64_t start;              // the first element's index in its parameter
    int64_t first_block;        // how many blocks the records before this one hold
    int32_t weight_type, gradient_type;
    StokerAdamwCoefficients coefficients;
} StokerAdamwUpdate;

// Step the blocks from `begin` up to `end`, counted through all the records. Blocks are
// independent, so threads may divide them in any way. It cannot fail.
STOKER_API void stoker_adamw_step(const StokerAdamwUpdate *updates, int64_t count, int64_t begin,
                                  int64_t end);
