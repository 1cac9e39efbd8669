// AdamW and the clip on a range of one parameter, as in torch and in `Network.clip_weights`.
#pragma once

#include "nnue/int16/workspace.h"

// The next row to be stepped, which is fetched meanwhile. Any pointer may be null.
typedef struct {
    const float *arrays[3];
    const int32_t *gradient; // in its first tile
    size_t tile_step;
} Upcoming;

// The clip holds for the sum with `shared`, if that isn't null. Returns whether any moment is left.
bool step_weights(StokerAdamWFactors adamw, const StokerParameter *parameter, size_t start,
                  size_t count, const float *gradient, const float *shared, Upcoming ahead);

// The same, where the gradients and the moments are known to be zero.
void decay_weights(StokerAdamWFactors adamw, const StokerParameter *parameter, size_t start,
                   size_t count, const float *shared, Upcoming ahead);

// The tasks of PHASE_UPDATE for the parameters outside the tables.
int parameter_task_count(const StokerInt16Step *kernel);
void update_parameter(const StokerInt16Step *kernel, int task);
