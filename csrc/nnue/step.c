// Forward pass, loss and backward pass, for one block of positions at a time while it is in cache.
#include "nnue/passes.h"

// Finish the outputs of a network with one hidden layer, and find their losses and gradients.
static void output_block(const StokerStep *step, const Workspace *space) {
    Block *block = space->block;
    double loss_sum = 0;
    float bias_gradients[MAX_HEADS] = {0};
    for (int i = 0; i < block->size; i++) {
        const float output = block->output[i] + step->weights.output_bias[block->head[i]];
        block->output_gradient[i] = add_loss(step, block->position[i], output, &loss_sum);
        bias_gradients[block->head[i]] += block->output_gradient[i];
    }
    for (int head = 0; head < step->heads; head++)
        space->output_bias_gradient[head] += bias_gradients[head];
    block->loss_sum = loss_sum;
}

int stoker_step_run(const StokerStep *step, int thread, double *loss_sum) {
    const Workspace space = workspace_of(step, thread);
    const int first = share_start(step, step->size, thread),
              end = share_start(step, step->size, thread + 1);
    sort_positions(step, first, end, space.unsorted, space.order);
    clear_workspace(step, &space);
    *loss_sum = 0;
    for (int done = 0, total = end - first; done < total; done += BLOCK) {
        const int size = total - done < BLOCK ? total - done : BLOCK;
        const int invalid = fill_block(space.block, step, space.order + done, size);
        if (invalid >= 0)
            return invalid;
        list_by_row(space.block, step, space.cursors);
        forward_block(step, &space);
        (is_deep(step) ? dense_block : output_block)(step, &space);
        *loss_sum += space.block->loss_sum;
        if (wants_gradients(step))
            backward_block(step, &space);
    }
    return -1;
}
