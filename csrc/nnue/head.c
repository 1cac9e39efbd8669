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

// Find the layer's `sums` from its `activations`, and activate them as the next layer's inputs.
INLINE void forward_layer(const StokerStep *step, const Workspace *space, HeadBatch batch,
                          int depth, ActivationForm form) {
    const StokerDense *layer = &step->dense[depth];
    const size_t inputs = padded(layer->inputs), outputs = padded(layer->outputs);
    float *sums = space->sums[depth], *activations = space->activations[depth + 1];
    multiply((Product){batch.size, layer->inputs, layer->outputs,
                       .start = {layer->bias + batch.head * outputs, 0, 1},
                       .left = {space->activations[depth], inputs, 1},
                       .right = {layer->transposed + batch.head * inputs * outputs, outputs, 1},
                       .sum = sums, .sum_step = outputs});
    for (size_t i = 0; depth < step->depth - 1 && i < batch.size * outputs; i += LANES)
        store(activations + i, activate(clamp(load(sums + i), form.ceiling), form.squared));
}

// From the gradient of the layer's outputs to that of its inputs, which overwrites `activations`.
INLINE void backward_layer(const StokerStep *step, const Workspace *space, HeadBatch batch,
                           int depth, ActivationForm form) {
    const StokerDense *layer = &step->dense[depth];
    const size_t inputs = padded(layer->inputs), outputs = padded(layer->outputs);
    const size_t copy = (size_t)space->thread * step->heads + batch.head;
    float *deltas = space->activations[depth + 1], *activations = space->activations[depth];
    for (size_t i = 0; depth < step->depth - 1 && i < batch.size * outputs; i += LANES) {
        const Floats clamped = clamp(load(space->sums[depth] + i), form.ceiling);
        store(deltas + i, delta_of(load(deltas + i), clamped, form));
    }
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

INLINE void run_head(const StokerStep *step, const Workspace *space, HeadBatch batch,
                     ActivationForm form) {
    for (int tile = 0; tile < tile_count(step); tile++)
        for (int side = 0; side < 2; side++)
            activate_tile(step, space, batch, tile, side, form);
    for (int depth = 0; depth < step->depth; depth++)
        forward_layer(step, space, batch, depth, form);
    for (int i = 0; i < batch.size; i++)
        space->activations[step->depth][i * padded(1)] =
            add_loss(step, space->block->position[batch.first + i],
                     space->sums[step->depth - 1][i * padded(1)], &space->block->loss_sum);
    if (!wants_gradients(step))
        return;
    for (int depth = step->depth - 1; depth >= 0; depth--)
        backward_layer(step, space, batch, depth, form);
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
