#include "nnue/dense.h"

#include "nnue/loss.h"
#include "nnue/matrix.h"

INLINE float clamp_one(float x, StokerDenseActivation activation) {
    const float raised = x < activation.floor ? activation.floor : x;
    return raised > activation.ceiling ? activation.ceiling : raised;
}

INLINE void activate_row(float *restrict values, const float *restrict sums, int width,
                         StokerDenseActivation activation) {
    for (int j = 0; j < width; j++) {
        const float clamped = clamp_one(sums[j], activation);
        values[j] = activation.squared ? clamped * clamped : clamped;
    }
}

INLINE float dense_delta(float gradient, float sum, StokerDenseActivation activation) {
    const float delta = activation.squared ? (gradient + gradient) * sum : gradient;
    return ((sum > activation.floor) & (sum < activation.ceiling)) ? delta : 0;
}

// Activate a layer's sums, as the next layer's inputs.
static void activate_layer(const StokerStep *step, const DenseSpace *space, int size, int depth) {
    const StokerDense *layer = &step->dense[depth];
    for (int part = 0; part < layer->activation_count; part++)
        for (int i = 0; i < size; i++)
            activate_row(inputs_of(step, space, depth + 1, i) + part * layer->width,
                         sums_of(step, space, depth, i), layer->width, layer->activations[part]);
}

// Overwrite a layer's sums with their deltas, given the gradients of the next layer's inputs.
static void find_layer_deltas(const StokerStep *step, const DenseSpace *space, int size,
                              int depth) {
    const StokerDense layer = step->dense[depth];
    for (int i = 0; i < size; i++) {
        const float *restrict gradients = inputs_of(step, space, depth + 1, i);
        float *restrict sums = sums_of(step, space, depth, i);
        if (layer.activation_count == 1)
            for (int j = 0; j < layer.width; j++)
                sums[j] = dense_delta(gradients[j], sums[j], layer.activations[0]);
        else
            for (int j = 0; j < layer.width; j++)
                sums[j] = dense_delta(gradients[j], sums[j], layer.activations[0]) +
                          dense_delta(gradients[layer.width + j], sums[j], layer.activations[1]);
    }
}

INLINE bool skips_activations(const StokerStep *step) {
    return step->skip == SKIP_ADD || step->skip == SKIP_CONCAT;
}

// Join the first layer's activations to the output layer's inputs, or take their gradients back.
static void follow_skip(const StokerStep *step, const DenseSpace *space, int size, bool backward) {
    const int last = step->depth - 1, width = step->dense[1].inputs;
    for (int i = 0; i < size; i++) {
        float *restrict first = inputs_of(step, space, 1, i);
        float *restrict joined = inputs_of(step, space, last, i) + step->dense[last].inputs - width;
        for (int j = 0; j < width; j++)
            if (backward)
                first[j] += joined[j];
            else
                joined[j] = step->skip == SKIP_ADD ? joined[j] + first[j] : first[j];
    }
}

void forward_layer(const StokerStep *step, const DenseSpace *space, HeadBatch batch, int depth) {
    const StokerDense *layer = &step->dense[depth];
    const size_t inputs = padded(layer->inputs), outputs = padded(layer->outputs);
    multiply((Product){batch.size, layer->inputs, layer->outputs,
                       .start = {layer->bias + batch.head * outputs, 0, 1},
                       .left = {space->activations[depth], inputs, 1},
                       .right = {layer->transposed + batch.head * inputs * outputs, outputs, 1},
                       .sum = space->sums[depth], .sum_step = outputs});
}

INLINE size_t gradient_copy(const StokerStep *step, const DenseSpace *space, HeadBatch batch) {
    return (size_t)space->copy * step->heads + batch.head;
}

static void add_bias_gradient(const StokerStep *step, const DenseSpace *space, HeadBatch batch,
                              int depth) {
    const size_t outputs = padded(step->dense[depth].outputs);
    float *of_bias = step->dense[depth].bias_gradient + gradient_copy(step, space, batch) * outputs;
    for (size_t column = 0; column < outputs; column += LANES) {
        Floats sum = load(of_bias + column);
        for (int i = 0; i < batch.size; i++)
            sum += load(sums_of(step, space, depth, i) + column);
        store(of_bias + column, sum);
    }
}

void backward_layer(const StokerStep *step, const DenseSpace *space, HeadBatch batch, int depth) {
    const StokerDense *layer = &step->dense[depth];
    const size_t inputs = padded(layer->inputs), outputs = padded(layer->outputs);
    const size_t copy = gradient_copy(step, space, batch);
    float *deltas = space->sums[depth], *activations = space->activations[depth];
    float *of_weight = layer->weight_gradient + copy * outputs * inputs;
    multiply((Product){layer->outputs, batch.size, layer->inputs, .start = {of_weight, inputs, 1},
                       .left = {deltas, 1, outputs}, .right = {activations, inputs, 1},
                       .sum = of_weight, .sum_step = inputs});
    multiply((Product){batch.size, layer->outputs, layer->inputs, .left = {deltas, outputs, 1},
                       .right = {layer->weight + batch.head * outputs * inputs, inputs, 1},
                       .sum = activations, .sum_step = inputs});
}

// Overwrite each output with its gradient, and so too a skip neuron's sum.
static void find_losses(const StokerStep *step, const DenseSpace *space, Block *block,
                        HeadBatch batch) {
    for (int i = 0; i < batch.size; i++) {
        float *output = sums_of(step, space, step->depth - 1, i);
        float *neuron = sums_of(step, space, 0, i) + step->dense[0].outputs - 1;
        *output =
            add_loss(step, block->position[batch.first + i],
                     step->skip == SKIP_NEURON ? *output + *neuron : *output, &block->loss_sum);
        if (step->skip == SKIP_NEURON)
            *neuron = *output;
    }
}

void forward_later_layers(const StokerStep *step, const DenseSpace *space, Block *block,
                          HeadBatch batch) {
    for (int depth = 1; depth < step->depth; depth++) {
        activate_layer(step, space, batch.size, depth - 1);
        if (depth == step->depth - 1 && skips_activations(step))
            follow_skip(step, space, batch.size, false);
        forward_layer(step, space, batch, depth);
    }
    find_losses(step, space, block, batch);
}

void backward_later_layers(const StokerStep *step, const DenseSpace *space, HeadBatch batch) {
    for (int depth = step->depth - 1; depth > 0; depth--) {
        add_bias_gradient(step, space, batch, depth);
        backward_layer(step, space, batch, depth);
        if (depth == 1 && skips_activations(step))
            follow_skip(step, space, batch.size, true);
        find_layer_deltas(step, space, batch.size, depth - 1);
    }
    add_bias_gradient(step, space, batch, 0);
}
