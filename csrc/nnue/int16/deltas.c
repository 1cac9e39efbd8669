#include "nnue/int16/deltas.h"

#include "nnue/int16/clamped.h"
#include "nnue/matrix.h"

// The gradient that the L1 penalty gives each dense input, on the scale of the packed weights.
static float penalty_gradient(const Workspace *space) {
    const StokerStep *step = &space->step;
    return step->l1 ? step->l1 / step->dense[0].inputs * activation_unit(space->kernel) : 0;
}

// For each dense input of a tile, a bound on its gradient, by the Cauchy-Schwarz inequality.
static void bound_gradients(const Workspace *space, int tile, double *bounds) {
    for (int head = 0; head < space->step.heads; head++) {
        const float norm = space->kernel->summary.largest_norm[head];
        for (int side = 0; side < 2; side++) {
            const float *weights =
                space->first_weights + first_layer_start(space, tile, side, head);
            double squares[TILE_COLUMNS] = {0};
            for (int output = 0; output < space->outputs; output++, weights += space->tile_inputs)
                for (int j = 0; j < space->tile_inputs; j++)
                    squares[j] += (double)weights[j] * weights[j];
            for (int j = 0; j < space->tile_inputs; j++) {
                const double bound = norm * sqrt(squares[j]) + penalty_gradient(space);
                bounds[j] = bound > bounds[j] ? bound : bounds[j];
            }
        }
    }
}

// An input is a product of `degree` clamped accumulators, each at most `factor`. So its slope for
// one of them is at most `factor ** (degree - 1)`, apart from a square's 2, which the unit takes.
void find_units(const Workspace *space, int tile, float *scales, float *units) {
    const StokerInt16Step *kernel = space->kernel;
    const double slope = 1 / ((double)activation_unit(kernel) * kernel->factor);
    const int64_t fitting = INT32_MAX / (kernel->summary.most_terms + 1);
    const double limit = fitting < MAX_DELTA ? (double)fitting : MAX_DELTA;
    const double positions = kernel->summary.positions ? (double)kernel->summary.positions : 1;
    double bounds[TILE_COLUMNS] = {0};
    bound_gradients(space, tile, bounds);
    for (int j = 0; j < TILE_COLUMNS; j++) {
        const double unit = bounds[j % space->tile_inputs] * slope / limit;
        const bool is_negligible = !(unit > 0x1p-120);
        scales[j] = is_negligible ? 0 : (float)(1 / unit);
        units[j] =
            (float)(unit * kernel->factor * (1 + space->step.activation.squared) / positions);
    }
}

INLINE void add_to_longs(int64_t *sums, Ints terms) {
    int32_t lanes[LANES];
    memcpy(lanes, &terms, sizeof lanes);
    VECTORISED
    for (int lane = 0; lane < LANES; lane++)
        sums[lane] += lanes[lane];
}

// Find one vector of each strip of a head batch's deltas, and add them to the bias's gradient.
// A deep network gives the gradients of the dense inputs. For another, they are found here from
// the outputs', and so are the gradients of the output weights.
INLINE void find_deltas(const Workspace *space, TileTask task, HeadBatch batch, int v,
                        const float *of_inputs, Deltas deltas, int strips, ActivationForm form) {
    const ShortStrip *kept = clamped_of(space, task.tile, task.block, task.side);
    const float *of_outputs = space->results[task.block].block.output_gradient + batch.first;
    const size_t start = first_layer_start(space, task.tile, task.side, batch.head);
    const int width = input_strips(form) * STRIP_COLUMNS;
    const float term_scale = output_scale(space, batch.head, task.input_unit);
    Floats scales[2][2];
    Ints of_weights[2][2] = {0};
    Shorts of_bias[2] = {0};
    UNROLLED for (int part = 0; part < 4; part++) {
        const int column = column_of(v, part / 2, part % 2) % width;
        scales[part / 2][part % 2] = load(task.scales + column);
        if (!of_inputs)
            scales[part / 2][part % 2] *= load(space->first_weights + start + column);
    }
    for (int i = 0; i < batch.size; i++) {
        const Quad clamped = kept_quad(kept, strips, batch.first + i, v);
        UNROLLED for (int strip = 0; strip < 2; strip++) {
            Ints halves[2];
            UNROLLED for (int half = 0; half < 2; half++) {
                const Floats own = clamped.of[strip][half];
                Floats slope = of_inputs
                                   ? load(of_inputs + i * width + column_of(v, strip, half) % width)
                                   : broadcast(of_outputs[i]);
                if (form.pairwise)
                    slope *= activate(clamped.of[!strip][half], form.squared);
                halves[half] = rounded(unscaled_delta(slope, own, form) * scales[strip][half]);
                if (!of_inputs && strip < input_strips(form))
                    of_weights[strip][half] +=
                        rounded((form.squared ? slope * own : slope) * own * term_scale);
            }
            const Shorts delta = join_halves(halves[0], halves[1]);
            deltas[strip][batch.first + i][v] = delta;
            of_bias[strip] += delta;
        }
    }
    IntStrip *bias_gradient = task.gradients[task.places[bias_row(&space->step)]];
    UNROLLED for (int strip = 0; strip < 2; strip++) {
        add_widened(&bias_gradient[strip][2 * v], of_bias[strip]);
    }
    if (of_inputs)
        return;
    UNROLLED for (int part = 0; part < 2 * input_strips(form); part++) {
        add_to_longs(task.output_sums + start + column_of(v, part / 2, part % 2),
                     of_weights[part / 2][part % 2]);
    }
}

// From the deltas of the first dense layer's sums to the gradients of its weights and its inputs.
INLINE void backward_first_layer(const Workspace *space, TileTask task, HeadBatch batch,
                                 const float *of_sums, size_t stride, float *inputs, int strips,
                                 ActivationForm form) {
    const ShortStrip *kept = clamped_of(space, task.tile, task.block, task.side);
    const size_t start = first_layer_start(space, task.tile, task.side, batch.head);
    const size_t width = input_strips(form) * STRIP_COLUMNS;
    const int outputs = space->step.dense[0].outputs;
    for (int i = 0; i < batch.size; i++)
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            const Quad clamped = kept_quad(kept, strips, batch.first + i, v);
            UNROLLED for (int part = 0; part < 2 * input_strips(form); part++)
                store(inputs + i * width + column_of(v, part / 2, part % 2),
                      input_of(clamped, part / 2, part % 2, form));
        }
    float *of_weights = task.first_gradients + start, penalty[TILE_COLUMNS];
    multiply((Product){outputs, batch.size, (int)width, .start = {of_weights, width, 1},
                       .left = {of_sums, 1, stride}, .right = {inputs, width, 1}, .sum = of_weights,
                       .sum_step = width});
    for (size_t j = 0; j < width; j++)
        penalty[j] = space->step.l1 ? penalty_gradient(space) : 0;
    multiply((Product){
        batch.size, outputs, (int)width, .start = {penalty, 0, 1}, .left = {of_sums, stride, 1},
        .right = {space->first_weights + start, width, 1}, .sum = inputs, .sum_step = width});
}

INLINE void find_batches_deltas(const Workspace *space, TileTask task, Deltas deltas, int strips,
                                ActivationForm form) {
    const float *of_sums = first_sums_of(space, task.block);
    _Alignas(CACHE_LINE) float inputs[HEAD_BATCH * TILE_COLUMNS];
    const BlockResult *result = &space->results[task.block];
    for (int each = 0; each < result->batch_count; each++) {
        const HeadBatch batch = result->batches[each];
        if (is_deep(&space->step)) {
            if (space->outputs == STRIP) // as in most engines; a constant stride is faster
                backward_first_layer(space, task, batch, of_sums, STRIP, inputs, strips, form);
            else
                backward_first_layer(space, task, batch, of_sums, space->outputs, inputs, strips,
                                     form);
            of_sums += rows_of_sums(batch) * space->outputs;
            for (int v = 0; v < STRIP_VECTORS; v++)
                find_deltas(space, task, batch, v, inputs, deltas, strips, form);
        } else {
            for (int v = 0; v < STRIP_VECTORS; v++)
                find_deltas(space, task, batch, v, NULL, deltas, strips, form);
        }
    }
}

void find_block_deltas(const Workspace *space, TileTask task, Deltas deltas) {
    for (int strip = 0; strip < 2; strip++)
        memset(deltas[strip][BLOCK], 0, sizeof(ShortStrip));
    if (kept_strips(space->kernel) == 1)
        WITH_CONSTANT_FORM(space->kernel, find_batches_deltas, space, task, deltas, 1);
    else
        WITH_CONSTANT_FORM(space->kernel, find_batches_deltas, space, task, deltas, 2);
}
