// Between the float32 accumulators and a deep network's dense layers, both ways.
#include "nnue/passes.h"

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
        float *row = space->dense.activations[0];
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
    const float *row = space->dense.activations[0];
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

// No activation is negative, so the L1 penalty is a sum, and its gradient a constant.
static void add_penalty(const StokerStep *step, const Workspace *space, int size) {
    const int inputs = step->dense[0].inputs;
    Floats sums = {0};
    float rest = 0;
    for (int i = 0; i < size; i++) {
        const float *row = inputs_of(step, &space->dense, 0, i);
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
    const float gradient = step->l1 / step->dense[0].inputs / step->divisor;
    float *gradients = space->dense.activations[0];
    for (size_t j = 0; j < count; j++)
        gradients[j] += gradient;
}

INLINE void run_head(const StokerStep *step, const Workspace *space, HeadBatch batch,
                     ActivationForm form) {
    for (int tile = 0; tile < tile_count(step); tile++)
        for (int side = 0; side < 2; side++)
            activate_tile(step, space, batch, tile, side, form);
    if (step->l1)
        add_penalty(step, space, batch.size);
    forward_layer(step, &space->dense, batch, 0);
    forward_later_layers(step, &space->dense, space->block, batch);
    if (!wants_gradients(step))
        return;
    backward_later_layers(step, &space->dense, batch);
    backward_layer(step, &space->dense, batch, 0);
    if (step->l1)
        add_penalty_gradient(step, space, batch.size);
    for (int tile = 0; tile < tile_count(step); tile++)
        for (int side = 0; side < 2; side++)
            find_tile_deltas(step, space, batch, tile, side, form);
}

INLINE void run_heads(const StokerStep *step, const Workspace *space, ActivationForm form) {
    for (HeadBatch batch = {0}; next_head_batch(space->block, &batch);)
        run_head(step, space, batch, form);
}

void dense_block(const StokerStep *step, const Workspace *space) {
    run_with_constant_form(run_heads, step, space);
}
