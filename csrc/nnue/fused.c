// Forward pass, loss and backward pass, a block of positions at a time, while all is still in
// cache.
#include <math.h>

#include "nnue/passes.h"

// Give out a block's outputs, find the mean loss's slope at each, and return the sum of the losses.
static double score(const StokerStep *step, const Workspace *space) {
    Block *block = space->block;
    double loss = 0;
    float bias_gradients[SLOTS] = {0};
    for (int i = 0; i < block->size; i++) {
        const float output = block->output[i] + step->weights.output_bias[block->head[i]];
        const float predicted = 1 / (1 + expf(-output));
        const float error = predicted - step->target[block->position[i]];
        const float slope = step->power == 2 || error == 0
                                ? error
                                : copysignf(powf(fabsf(error), step->power - 1), error);
        step->output[block->position[i]] = output;
        block->output_gradient[i] =
            slope * predicted * (1 - predicted) * (step->power / step->size);
        bias_gradients[block->head[i]] += block->output_gradient[i];
        loss += slope * error;
    }
    for (int head = 0; head < step->heads; head++)
        space->output_bias_gradient[head] += bias_gradients[head];
    return loss;
}

int stoker_step_run(const StokerStep *step, int thread, double *loss_sum) {
    const Workspace space = workspace_of(step, thread);
    const int first = share(step, step->size, thread), end = share(step, step->size, thread + 1);
    sort_positions(step, first, end, space.unsorted, space.order);
    clear_gradients(step, &space);
    *loss_sum = 0;
    for (int done = 0, total = end - first; done < total; done += BLOCK) {
        const int size = total - done < BLOCK ? total - done : BLOCK;
        const int invalid = fill_block(space.block, step, space.order + done, size);
        if (invalid >= 0)
            return invalid;
        list_by_row(space.block, step, space.cursors);
        forward_block(step, &space);
        *loss_sum += score(step, &space);
        if (step->gradients.input_weight)
            backward_block(step, &space);
    }
    return -1;
}
