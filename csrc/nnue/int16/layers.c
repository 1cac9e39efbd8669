// The dense layers, between the network's layout and the step's.
#include "nnue/int16/workspace.h"

static int first_outputs(const StokerStep *step) {
    return is_deep(step) ? step->dense[0].outputs : 1;
}

// Where one output's weights for a strip start, in the network's first dense layer.
static size_t strip_start(const StokerStep *step, int head, int output, int side, Columns columns) {
    const size_t of_a_side = step->pairwise ? step->hidden / 2 : step->hidden;
    return (((size_t)head * first_outputs(step) + output) * 2 + side) * of_a_side + columns.first;
}

// Its inputs are products of integers, so its weights are multiplied by their unit.
static void pack_first_head(const Workspace *space, int tile, int side, int head) {
    const StokerStep *step = &space->step;
    const size_t start = first_layer_start(space, tile, side, head);
    const int inputs = space->tile_inputs, outputs = space->outputs;
    const float unit = activation_unit(space->kernel);
    float *weights = space->first_weights + start, *transposed = space->first_transposed + start;
    memset(weights, 0, inputs * outputs * sizeof(float));
    for (int output = 0; output < first_outputs(step); output++)
        for (int strip = 0; strip < inputs / STRIP_COLUMNS; strip++) {
            const Columns columns = columns_of(step, tile, strip);
            const float *from =
                space->kernel->weights[0].weight + strip_start(step, head, output, side, columns);
            for (int j = 0; j < columns.count; j++)
                weights[output * inputs + strip * STRIP_COLUMNS + j] = from[j] * unit;
        }
    for (int j = 0; j < inputs; j++)
        for (int output = 0; output < outputs; output++)
            transposed[j * outputs + output] = weights[output * inputs + j];
}

void pack_first_layer(const Workspace *space, int tile) {
    for (int side = 0; side < 2; side++)
        for (int head = 0; head < space->step.heads; head++)
            pack_first_head(space, tile, side, head);
}

// This process's term of the batch's mean, from copies that lie `distance` floats apart, always in
// the same order.
static void mean_of_copies(const Workspace *space, float *restrict to, const float *restrict from,
                           int count, int copies, size_t distance) {
    memset(to, 0, count * sizeof(float));
    for (int copy = 0; copy < copies; copy++, from += distance)
        for (int j = 0; j < count; j++)
            to[j] += from[j];
    const float positions = (float)space->kernel->summary.positions;
    for (int j = 0; j < count && positions; j++)
        to[j] /= positions;
}

static void unpack_first_head(const Workspace *space, int tile, int side, int head) {
    const StokerStep *step = &space->step;
    const float *from = space->first_gradients + first_layer_start(space, tile, side, head);
    const float unit = activation_unit(space->kernel);
    for (int output = 0; output < first_outputs(step); output++)
        for (int strip = 0; strip < space->tile_inputs / STRIP_COLUMNS; strip++) {
            const Columns columns = columns_of(step, tile, strip);
            float *to =
                space->kernel->weights[0].gradient + strip_start(step, head, output, side, columns);
            mean_of_copies(space, to, from + output * space->tile_inputs + strip * STRIP_COLUMNS,
                           columns.count, space->segments, first_layer_floats(space));
            for (int j = 0; j < columns.count; j++)
                to[j] *= unit;
        }
}

// The mean over all processes' positions, from a sum of integer gradients times inputs.
static float output_gradient(const Workspace *space, size_t index, int head, double input_unit) {
    const double scale = output_scale(space, head);
    return scale ? (float)((double)space->output_sums[index] * input_unit / scale /
                           (double)space->kernel->summary.positions)
                 : 0;
}

static void unpack_output_head(const Workspace *space, int tile, int side, int head) {
    const double unit = 0x1p-15 / fraction_of_one(space->kernel, degree_of(&space->step));
    for (int strip = 0; strip < space->tile_inputs / STRIP_COLUMNS; strip++) {
        const Columns columns = columns_of(&space->step, tile, strip);
        const size_t from = first_layer_start(space, tile, side, head) + strip * STRIP_COLUMNS;
        float *to =
            space->kernel->weights[0].gradient + strip_start(&space->step, head, 0, side, columns);
        for (int j = 0; j < columns.count; j++)
            to[j] = output_gradient(space, from + j, head, unit);
    }
}

void unpack_first_layer(const Workspace *space, int tile) {
    for (int side = 0; side < 2; side++)
        for (int head = 0; head < space->step.heads; head++)
            (is_deep(&space->step) ? unpack_first_head : unpack_output_head)(space, tile, side,
                                                                             head);
}

// A layer's bias, and the weights of any but the first.
void pack_dense(const Workspace *space, int depth) {
    const StokerDense *layer = &space->step.dense[depth];
    const StokerInt16Step *kernel = space->kernel;
    const size_t heads = space->step.heads, outputs = padded(layer->outputs);
    const size_t inputs = depth > 0 ? padded(layer->inputs) : 0;
    float *weight = (float *)layer->weight, *transposed = (float *)layer->transposed;
    float *bias = (float *)layer->bias;
    memset(weight, 0, heads * outputs * inputs * sizeof(float));
    memset(transposed, 0, heads * outputs * inputs * sizeof(float));
    memset(bias, 0, heads * outputs * sizeof(float));
    for (size_t head = 0, row = 0; head < heads; head++)
        for (int output = 0; output < layer->outputs; output++, row++) {
            bias[head * outputs + output] = kernel->biases[depth].weight[row];
            for (int j = 0; j < layer->inputs && depth > 0; j++)
                weight[(head * outputs + output) * inputs + j] =
                    transposed[(head * inputs + j) * outputs + output] =
                        kernel->weights[depth].weight[row * layer->inputs + j];
        }
}

static void unpack_output_bias(const Workspace *space) {
    for (int head = 0; head < space->step.heads; head++)
        space->kernel->biases[0].gradient[head] =
            output_gradient(space, first_layer_floats(space) + head, head, 1);
}

void unpack_dense(const Workspace *space, int depth) {
    if (!is_deep(&space->step)) {
        unpack_output_bias(space);
        return;
    }
    const StokerDense *layer = &space->step.dense[depth];
    const StokerInt16Step *kernel = space->kernel;
    const size_t heads = space->step.heads, outputs = padded(layer->outputs);
    const size_t inputs = padded(layer->inputs);
    for (size_t head = 0; head < heads; head++) {
        const size_t row = head * layer->outputs;
        mean_of_copies(space, kernel->biases[depth].gradient + row,
                       layer->bias_gradient + head * outputs, layer->outputs, space->blocks,
                       heads * outputs);
        for (int output = 0; output < layer->outputs && depth > 0; output++)
            mean_of_copies(space, kernel->weights[depth].gradient + (row + output) * layer->inputs,
                           layer->weight_gradient + (head * outputs + output) * inputs,
                           layer->inputs, space->blocks, heads * outputs * inputs);
    }
}
