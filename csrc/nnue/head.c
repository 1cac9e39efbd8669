// The dense layers of a deep network, forward and backward, for a few positions at a time.
#include "nnue/activation.h"
#include "nnue/loss.h"
#include "nnue/passes.h"
#include "nnue/product.h"

// Consecutive positions of a block that share a head: at most RUN of them.
typedef struct {
    int first, size, head;
} Run;

// An odd number of cache lines, so that the lines of a column don't crowd into one set.
int stoker_padded_width(int width) { return (width + STRIP - 1) / STRIP * STRIP | STRIP; }

INLINE size_t padded(int width) { return (size_t)stoker_padded_width(width); }

// Where a strip's values go among the first dense layer's inputs.
INLINE Columns input_columns(const StokerStep *step, int tile, int side, int strip) {
    Columns columns = columns_of(step, tile, strip);
    columns.first += side * step->dense[0].inputs / 2;
    return columns;
}

INLINE void activate_tile(const StokerStep *step, const Workspace *space, Run run, int tile,
                          int side, Form form) {
    float(*clamped)[BLOCK + 1][STRIP] = space->clamped[tile][side];
    for (int strip = 0; strip < (form.pairwise ? 1 : 2); strip++) {
        const Columns columns = input_columns(step, tile, side, strip);
        float *row = space->active[0];
        for (int i = run.first; i < run.first + run.size; i++) {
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

// Put the accumulators' deltas in their place, given the gradients of what they activated.
INLINE void find_tile_deltas(const StokerStep *step, const Workspace *space, Run run, int tile,
                             int side, Form form) {
    float(*clamped)[BLOCK + 1][STRIP] = space->clamped[tile][side];
    const Columns columns[2] = {input_columns(step, tile, side, 0),
                                input_columns(step, tile, side, !form.pairwise)};
    const float *row = space->active[0];
    Floats of_bias[2][STRIP_VECTORS] = {0};
    for (int i = run.first; i < run.first + run.size; i++) {
        // A last tile reads on past its columns, into lanes that no gradient is taken from.
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            const Floats pair[2] = {load(&clamped[0][i][v * LANES]),
                                    load(&clamped[1][i][v * LANES])};
            UNROLLED for (int strip = 0; strip < 2; strip++) {
                Floats slope = load(row + columns[strip].first + v * LANES);
                if (form.pairwise)
                    slope *= activate(pair[!strip], form.squared);
                const Floats delta = before_activation(slope, pair[strip], form);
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

// From the layer's `active` inputs to the next one's, by way of its `sums`.
INLINE void forward_layer(const StokerStep *step, const Workspace *space, Run run, int depth,
                          Form form) {
    const StokerDense *layer = &step->dense[depth];
    const size_t inputs = padded(layer->inputs), outputs = padded(layer->outputs);
    float *sums = space->sums[depth], *active = space->active[depth + 1];
    multiply((Product){run.size, layer->inputs, layer->outputs,
                       .start = {layer->bias + run.head * outputs, 0, 1},
                       .left = {space->active[depth], inputs, 1},
                       .right = {layer->transposed + run.head * inputs * outputs, outputs, 1},
                       .sum = sums, .sum_step = outputs});
    for (size_t i = 0; depth < step->depth - 1 && i < run.size * outputs; i += LANES)
        store(active + i, activate(clamp(load(sums + i), form.ceiling), form.squared));
}

// From the gradient of the layer's outputs to that of its inputs. Each replaces its `active`
// values.
INLINE void backward_layer(const StokerStep *step, const Workspace *space, Run run, int depth,
                           Form form) {
    const StokerDense *layer = &step->dense[depth];
    const size_t inputs = padded(layer->inputs), outputs = padded(layer->outputs);
    const size_t copy = (size_t)space->thread * step->heads + run.head;
    float *deltas = space->active[depth + 1], *active = space->active[depth];
    for (size_t i = 0; depth < step->depth - 1 && i < run.size * outputs; i += LANES) {
        const Floats clamped = clamp(load(space->sums[depth] + i), form.ceiling);
        store(deltas + i, before_activation(load(deltas + i), clamped, form));
    }
    float *of_bias = layer->bias_gradient + copy * outputs;
    for (size_t column = 0; column < outputs; column += LANES) {
        Floats sum = load(of_bias + column);
        for (int i = 0; i < run.size; i++)
            sum += load(deltas + i * outputs + column);
        store(of_bias + column, sum);
    }
    float *of_weight = layer->weight_gradient + copy * outputs * inputs;
    multiply((Product){layer->outputs, run.size, layer->inputs, .start = {of_weight, inputs, 1},
                       .left = {deltas, 1, outputs}, .right = {active, inputs, 1}, .sum = of_weight,
                       .sum_step = inputs});
    multiply((Product){run.size, layer->outputs, layer->inputs, .left = {deltas, outputs, 1},
                       .right = {layer->weight + run.head * outputs * inputs, inputs, 1},
                       .sum = active, .sum_step = inputs});
}

INLINE void take_run(const StokerStep *step, const Workspace *space, Run run, Form form) {
    for (int tile = 0; tile < tile_count(step); tile++)
        for (int side = 0; side < 2; side++)
            activate_tile(step, space, run, tile, side, form);
    for (int depth = 0; depth < step->depth; depth++)
        forward_layer(step, space, run, depth, form);
    for (int i = 0; i < run.size; i++)
        space->active[step->depth][i * padded(1)] =
            score(step, space->block->position[run.first + i],
                  space->sums[step->depth - 1][i * padded(1)], &space->block->loss_sum);
    if (!wants_gradients(step))
        return;
    for (int depth = step->depth - 1; depth >= 0; depth--)
        backward_layer(step, space, run, depth, form);
    for (int tile = 0; tile < tile_count(step); tile++)
        for (int side = 0; side < 2; side++)
            find_tile_deltas(step, space, run, tile, side, form);
}

INLINE void take_runs(const StokerStep *step, const Workspace *space, Form form) {
    const Block *block = space->block;
    for (Run run = {0}; (run.first += run.size) < block->size;) {
        const int most = block->size - run.first < RUN ? block->size - run.first : RUN;
        run.head = block->head[run.first];
        for (run.size = 1; run.size < most && block->head[run.first + run.size] == run.head;)
            run.size++;
        take_run(step, space, run, form);
    }
}

void dense_block(const StokerStep *step, const Workspace *space) {
    run_with_constant_form(take_runs, step, space);
}
