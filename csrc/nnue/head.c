// A deep network's dense layers, forward and backward, for a few positions at a time.
#include "nnue/passes.h"

// Element [i][j] is at `start[i * row_step + j * column_step]`.
typedef struct {
    const float *start;
    size_t row_step, column_step;
} Matrix;

// sum [rows][columns] = start + left [rows][depth] x right [depth][columns]. It works in whole
// groups of rows and strips of columns, so every matrix but `left` must be padded to both, and
// only `left` may have a column step other than 1.
typedef struct {
    int rows, depth, columns;
    Matrix start, left, right;
    float *sum;
    size_t sum_step;
} Product;

INLINE void multiply_patch(Product p, int row, int column) {
    Floats sums[ROW_GROUP][STRIP_VECTORS];
    UNROLLED for (int i = 0; i < ROW_GROUP; i++) UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
        sums[i][v] =
            p.start.start ? load(p.start.start + (row + i) * p.start.row_step + column + v * LANES)
                          : broadcast(0);
    const float *left = p.left.start + row * p.left.row_step, *right = p.right.start + column;
    for (int k = 0; k < p.depth; k++, left += p.left.column_step, right += p.right.row_step)
        UNROLLED for (int i = 0; i < ROW_GROUP; i++) UNROLLED for (int v = 0; v < STRIP_VECTORS;
                                                                   v++) sums[i][v] =
            multiply_add(broadcast(left[i * p.left.row_step]), load(right + v * LANES), sums[i][v]);
    UNROLLED for (int i = 0; i < ROW_GROUP; i++) UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
        store(p.sum + (row + i) * p.sum_step + column + v * LANES, sums[i][v]);
}

INLINE void multiply(Product p) {
    for (int column = 0; column < p.columns; column += STRIP)
        for (int row = 0; row < p.rows; row += ROW_GROUP)
            multiply_patch(p, row, column);
}

// Consecutive positions of a block that share a head: at most HEAD_BATCH of them.
typedef struct {
    int first, size, head;
} HeadBatch;

// Where a strip's values go among the first dense layer's inputs.
INLINE Columns input_columns(const StokerStep *step, int tile, int side, int strip) {
    Columns columns = columns_of(step, tile, strip);
    columns.first += side * step->dense[0].inputs / 2;
    return columns;
}

INLINE void activate_tile(const StokerStep *step, const Workspace *space, HeadBatch batch, int tile,
                          int side, ActivationForm form) {
    float(*clamped)[BLOCK + 1][STRIP] = space->clamped[tile][side];
    for (int strip = 0; strip < (form.pairwise ? 1 : 2); strip++) {
        const Columns columns = input_columns(step, tile, side, strip);
        float *row = space->activations[0];
        for (int i = batch.first; i < batch.first + batch.size; i++) {
            Floats values[STRIP_VECTORS];
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
                values[v] = activate(load(&clamped[strip][i][v * LANES]), form.squared);
                if (form.pairwise)
                    values[v] *= activate(load(&clamped[1][i][v * LANES]), form.squared);
            }
            store_columns(row, columns, values);
            row += padded(step->dense[0].inputs);
        }
    }
}

// Overwrite the accumulators with their deltas, given the gradients of the first layer's inputs.
INLINE void find_tile_deltas(const StokerStep *step, const Workspace *space, HeadBatch batch,
                             int tile, int side, ActivationForm form) {
    float(*clamped)[BLOCK + 1][STRIP] = space->clamped[tile][side];
    const Columns columns[2] = {input_columns(step, tile, side, 0),
                                input_columns(step, tile, side, !form.pairwise)};
    const float *row = space->activations[0];
    Floats of_bias[2][STRIP_VECTORS] = {0};
    for (int i = batch.first; i < batch.first + batch.size; i++) {
        // A last tile reads on past its columns, into lanes that no gradient is taken from.
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            const Floats pair[2] = {load(&clamped[0][i][v * LANES]),
                                    load(&clamped[1][i][v * LANES])};
            UNROLLED for (int strip = 0; strip < 2; strip++) {
                Floats slope = load(row + columns[strip].first + v * LANES);
                if (form.pairwise)
                    slope *= activate(pair[!strip], form.squared);
                const Floats delta = delta_of(slope, pair[strip], form);
                store(&clamped[strip][i][v * LANES], delta);
                of_bias[strip][v] += delta;
            }
        }
        row += padded(step->dense[0].inputs);
    }
    for (int strip = 0; strip < 2; strip++)
        add_to_strip(gradient_strip(step, space->gradients, tile, strip) + bias_row(step) * STRIP,
                     of_bias[strip]);
}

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
    return (sum > activation.floor) & (sum < activation.ceiling) ? delta : 0;
}

// One position's inputs of a layer, or its sums.
INLINE float *inputs_of(const StokerStep *step, const Workspace *space, int depth, int i) {
    return space->activations[depth] + i * padded(step->dense[depth].inputs);
}

INLINE float *sums_of(const StokerStep *step, const Workspace *space, int depth, int i) {
    return space->sums[depth] + i * padded(step->dense[depth].outputs);
}

// Activate a layer's sums, as the next layer's inputs.
static void activate_layer(const StokerStep *step, const Workspace *space, int size, int depth) {
    const StokerDense *layer = &step->dense[depth];
    for (int part = 0; part < layer->activation_count; part++)
        for (int i = 0; i < size; i++)
            activate_row(inputs_of(step, space, depth + 1, i) + part * layer->width,
                         sums_of(step, space, depth, i), layer->width, layer->activations[part]);
}

// Overwrite a layer's sums with their deltas, given the gradients of the next layer's inputs.
static void find_layer_deltas(const StokerStep *step, const Workspace *space, int size, int depth) {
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
static void follow_skip(const StokerStep *step, const Workspace *space, int size, bool backward) {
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

// Find the layer's `sums` from its `activations`.
INLINE void forward_layer(const StokerStep *step, const Workspace *space, HeadBatch batch,
                          int depth) {
    const StokerDense *layer = &step->dense[depth];
    const size_t inputs = padded(layer->inputs), outputs = padded(layer->outputs);
    multiply((Product){batch.size, layer->inputs, layer->outputs,
                       .start = {layer->bias + batch.head * outputs, 0, 1},
                       .left = {space->activations[depth], inputs, 1},
                       .right = {layer->transposed + batch.head * inputs * outputs, outputs, 1},
                       .sum = space->sums[depth], .sum_step = outputs});
}

// From the deltas in `sums` to the gradient of the layer's inputs, which overwrites `activations`.
INLINE void backward_layer(const StokerStep *step, const Workspace *space, HeadBatch batch,
                           int depth) {
    const StokerDense *layer = &step->dense[depth];
    const size_t inputs = padded(layer->inputs), outputs = padded(layer->outputs);
    const size_t copy = (size_t)space->thread * step->heads + batch.head;
    float *deltas = space->sums[depth], *activations = space->activations[depth];
    float *of_bias = layer->bias_gradient + copy * outputs;
    for (size_t column = 0; column < outputs; column += LANES) {
        Floats sum = load(of_bias + column);
        for (int i = 0; i < batch.size; i++)
            sum += load(deltas + i * outputs + column);
        store(of_bias + column, sum);
    }
    float *of_weight = layer->weight_gradient + copy * outputs * inputs;
    multiply((Product){layer->outputs, batch.size, layer->inputs, .start = {of_weight, inputs, 1},
                       .left = {deltas, 1, outputs}, .right = {activations, inputs, 1},
                       .sum = of_weight, .sum_step = inputs});
    multiply((Product){batch.size, layer->outputs, layer->inputs, .left = {deltas, outputs, 1},
                       .right = {layer->weight + batch.head * outputs * inputs, inputs, 1},
                       .sum = activations, .sum_step = inputs});
}

// Overwrite each output with its gradient, and so too a skip neuron's sum.
static void find_losses(const StokerStep *step, const Workspace *space, HeadBatch batch) {
    for (int i = 0; i < batch.size; i++) {
        float *output = sums_of(step, space, step->depth - 1, i);
        float *neuron = sums_of(step, space, 0, i) + step->dense[0].outputs - 1;
        *output = add_loss(step, space->block->position[batch.first + i],
                           step->skip == SKIP_NEURON ? *output + *neuron : *output,
                           &space->block->loss_sum);
        if (step->skip == SKIP_NEURON)
            *neuron = *output;
    }
}

// No activation is negative, so the L1 penalty is a sum, and its gradient a constant.
static void add_penalty(const StokerStep *step, const Workspace *space, int size) {
    const int inputs = step->dense[0].inputs;
    Floats sums = {0};
    float rest = 0;
    for (int i = 0; i < size; i++) {
        const float *row = inputs_of(step, space, 0, i);
        int j = 0;
        for (; j + LANES <= inputs; j += LANES)
            sums += load(row + j);
        for (; j < inputs; j++)
            rest += row[j];
    }
    space->block->loss_sum += (double)step->l1 * (sum_of_lanes(sums) + rest) / inputs;
}

static void add_penalty_gradient(const StokerStep *step, const Workspace *space, int size) {
    const size_t count = size * padded(step->dense[0].inputs);
    const float gradient = step->l1 / step->dense[0].inputs / step->size;
    float *gradients = space->activations[0];
    for (size_t j = 0; j < count; j++)
        gradients[j] += gradient;
}

static void forward_layers(const StokerStep *step, const Workspace *space, HeadBatch batch) {
    if (step->l1)
        add_penalty(step, space, batch.size);
    for (int depth = 0; depth < step->depth; depth++) {
        if (depth > 0)
            activate_layer(step, space, batch.size, depth - 1);
        if (depth == step->depth - 1 && skips_activations(step))
            follow_skip(step, space, batch.size, false);
        forward_layer(step, space, batch, depth);
    }
}

static void backward_layers(const StokerStep *step, const Workspace *space, HeadBatch batch) {
    for (int depth = step->depth - 1; depth >= 0; depth--) {
        backward_layer(step, space, batch, depth);
        if (depth == 1 && skips_activations(step))
            follow_skip(step, space, batch.size, true);
        if (depth > 0)
            find_layer_deltas(step, space, batch.size, depth - 1);
    }
    if (step->l1)
        add_penalty_gradient(step, space, batch.size);
}

INLINE void run_head(const StokerStep *step, const Workspace *space, HeadBatch batch,
                     ActivationForm form) {
    for (int tile = 0; tile < tile_count(step); tile++)
        for (int side = 0; side < 2; side++)
            activate_tile(step, space, batch, tile, side, form);
    forward_layers(step, space, batch);
    find_losses(step, space, batch);
    if (!wants_gradients(step))
        return;
    backward_layers(step, space, batch);
    for (int tile = 0; tile < tile_count(step); tile++)
        for (int side = 0; side < 2; side++)
            find_tile_deltas(step, space, batch, tile, side, form);
}

INLINE void run_heads(const StokerStep *step, const Workspace *space, ActivationForm form) {
    const Block *block = space->block;
    for (HeadBatch batch = {0}; (batch.first += batch.size) < block->size;) {
        const int limit =
            block->size - batch.first < HEAD_BATCH ? block->size - batch.first : HEAD_BATCH;
        batch.head = block->head[batch.first];
        for (batch.size = 1;
             batch.size < limit && block->head[batch.first + batch.size] == batch.head;)
            batch.size++;
        run_head(step, space, batch, form);
    }
}

void dense_block(const StokerStep *step, const Workspace *space) {
    run_with_constant_form(run_heads, step, space);
}
