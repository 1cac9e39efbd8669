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

void find_units(const Workspace *space, int tile, float *scales, float *units) {
    const StokerInt16Step *kernel = space->kernel;
    const int64_t fitting = INT32_MAX / (kernel->summary.most_terms + 1);
    const double limit = fitting < MAX_DELTA ? (double)fitting : MAX_DELTA;
    const double positions = kernel->summary.positions ? (double)kernel->summary.positions : 1;
    // A slope is a product of all but one of an input's factors, apart from a square's 2.
    const double slope_unit =
        (1 + space->step.activation.squared) / fraction_of_one(kernel, degree_of(&space->step) - 1);
    double bounds[TILE_COLUMNS] = {0};
    bound_gradients(space, tile, bounds);
    for (int j = 0; j < TILE_COLUMNS; j++) {
        const double unit = bounds[j % space->tile_inputs] / limit;
        const bool is_negligible = !(unit > 0x1p-120);
        scales[j] = is_negligible ? 0 : (float)(1 / unit);
        units[j] = (float)(unit / activation_unit(kernel) * slope_unit / positions);
    }
}

// One vector of each strip of a position's tile.
typedef struct {
    Shorts clamped[2], fraction[2];
    Shorts activated[2]; // the fraction, or its square
} Activations;

INLINE Activations activations_of(const ShortStrip *kept, int strips, int i, int v,
                                  int16_t to_fraction, ActivationForm form) {
    Activations found;
    UNROLLED for (int strip = 0; strip < 2; strip++) {
        found.clamped[strip] = kept_shorts(kept, strips, i, strip, v);
        const Shorts fraction = found.fraction[strip] = found.clamped[strip] * to_fraction;
        found.activated[strip] = form.squared ? multiply_fractions(fraction, fraction) : fraction;
    }
    return found;
}

INLINE Shorts accumulator_delta(Shorts of_input, Activations at, int strip, ActivationForm form) {
    Shorts delta = of_input, is_sloped = at.clamped[strip] < (int16_t)form.ceiling;
    if (form.pairwise)
        delta = multiply_fractions(delta, at.activated[!strip]);
    if (form.squared)
        return multiply_fractions(delta, at.fraction[strip]) & is_sloped;
    return delta & is_sloped & (at.clamped[strip] > 0);
}

INLINE void add_to_bias(const Workspace *space, TileTask task, int v, const Shorts sums[2]) {
    IntStrip *gradient = task.gradients[task.places[bias_row(&space->step)]];
    UNROLLED for (int strip = 0; strip < 2; strip++)
        add_widened(&gradient[strip][2 * v], sums[strip]);
}

// Vector `v` of a strip of `values`, times a factor and each column's scale, rounded.
INLINE Shorts scaled(const float *values, float factor, const float *scales, int v, int strip) {
    const int low = column_of(v, strip, 0), high = column_of(v, strip, 1);
    return join_halves(rounded(load(values + low) * factor * load(scales + low)),
                       rounded(load(values + high) * factor * load(scales + high)));
}

INLINE void add_to_longs(int64_t *sums, Ints terms) {
    int32_t lanes[LANES];
    memcpy(lanes, &terms, sizeof lanes);
    VECTORISED
    for (int lane = 0; lane < LANES; lane++)
        sums[lane] += lanes[lane];
}

// A network with one hidden layer: vector `v` of each strip of a head batch's deltas, and of the
// gradients of the output weights. `of_outputs` has each gradient in both halves of a word.
INLINE void find_shallow_deltas(const Workspace *space, TileTask task, HeadBatch batch, int v,
                                const int32_t *of_outputs, Deltas deltas, int strips,
                                ActivationForm form) {
    _Static_assert(2LL * HEAD_BATCH * MAX_DELTA * INT16_MAX <= INT32_MAX, "of_pairs fits 32 bits");
    const ShortStrip *kept = clamped_of(space, task.tile, task.block, task.side);
    const size_t start = first_layer_start(space, task.tile, task.side, batch.head);
    const int16_t to_fraction = fraction_factor(space->kernel);
    const float unit = space->kernel->summary.largest_norm[batch.head] * INT16_MAX / MAX_DELTA;
    Shorts weights[2], of_bias[2] = {0};
    Ints of_pairs[2] = {0}, of_high[2] = {0}; // of both weights in a lane, and of the second
    // Weights are odd for the reason that `fraction_factor` is: a weight may be half of another.
    UNROLLED for (int strip = 0; strip < input_strips(form); strip++) weights[strip] =
        scaled(space->first_weights + start, unit, task.scales, v, strip) | 1;
    for (int i = 0; i < batch.size; i++) {
        const Activations at = activations_of(kept, strips, batch.first + i, v, to_fraction, form);
        const Shorts of_output = (Shorts)((Ints){0} + of_outputs[i]);
        UNROLLED for (int strip = 0; strip < 2; strip++) {
            const Shorts of_input =
                multiply_fractions(of_output, weights[strip % input_strips(form)]);
            of_bias[strip] += deltas[strip][batch.first + i][v] =
                accumulator_delta(of_input, at, strip, form);
        }
        UNROLLED for (int strip = 0; strip < input_strips(form); strip++) {
            const Shorts input = form.pairwise
                                     ? multiply_fractions(at.activated[0], at.activated[1])
                                     : at.activated[strip];
            of_pairs[strip] += dot_pairs(input, of_output);
            of_high[strip] += dot_pairs((Shorts)high_halves(input), of_output);
        }
    }
    add_to_bias(space, task, v, of_bias);
    UNROLLED for (int strip = 0; strip < input_strips(form); strip++) {
        int64_t *sums = task.output_sums + start;
        add_to_longs(sums + column_of(v, strip, 0), of_pairs[strip] - of_high[strip]);
        add_to_longs(sums + column_of(v, strip, 1), of_high[strip]);
    }
}

INLINE void backward_shallow(const Workspace *space, TileTask task, Deltas deltas, int strips,
                             ActivationForm form) {
    const BlockResult *result = &space->results[task.block];
    for (int each = 0; each < result->batch_count; each++) {
        const HeadBatch batch = result->batches[each];
        const float scale = output_scale(space, batch.head);
        int32_t of_outputs[HEAD_BATCH];
        for (int i = 0; i < batch.size; i += LANES) {
            const Ints whole =
                rounded(load(result->block.output_gradient + batch.first + i) * scale);
            const Shorts twice = join_halves(whole, whole);
            memcpy(of_outputs + i, &twice, sizeof twice);
        }
        for (int v = 0; v < STRIP_VECTORS; v++)
            find_shallow_deltas(space, task, batch, v, of_outputs, deltas, strips, form);
    }
}

// A deep network: the same deltas, from the gradients of the first dense layer's inputs.
INLINE void find_deep_deltas(const Workspace *space, TileTask task, HeadBatch batch, int v,
                             const float *of_inputs, Deltas deltas, int strips,
                             ActivationForm form) {
    const ShortStrip *kept = clamped_of(space, task.tile, task.block, task.side);
    const int16_t to_fraction = fraction_factor(space->kernel);
    Shorts of_bias[2] = {0};
    for (int i = 0; i < batch.size; i++, of_inputs += input_strips(form) * STRIP_COLUMNS) {
        const Activations at = activations_of(kept, strips, batch.first + i, v, to_fraction, form);
        Shorts of_input[2];
        UNROLLED for (int strip = 0; strip < input_strips(form); strip++) of_input[strip] =
            scaled(of_inputs, 1, task.scales, v, strip);
        UNROLLED for (int strip = 0; strip < 2; strip++) of_bias[strip] +=
            deltas[strip][batch.first + i][v] =
                accumulator_delta(of_input[strip % input_strips(form)], at, strip, form);
    }
    add_to_bias(space, task, v, of_bias);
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

INLINE void backward_deep(const Workspace *space, TileTask task, Deltas deltas, int strips,
                          ActivationForm form) {
    const float *of_sums = first_sums_of(space, task.block);
    _Alignas(CACHE_LINE) float inputs[HEAD_BATCH * TILE_COLUMNS];
    const BlockResult *result = &space->results[task.block];
    for (int each = 0; each < result->batch_count; each++) {
        const HeadBatch batch = result->batches[each];
        if (space->outputs == STRIP) // as in most engines; a constant stride is faster
            backward_first_layer(space, task, batch, of_sums, STRIP, inputs, strips, form);
        else
            backward_first_layer(space, task, batch, of_sums, space->outputs, inputs, strips, form);
        of_sums += rows_of_sums(batch) * space->outputs;
        for (int v = 0; v < STRIP_VECTORS; v++)
            find_deep_deltas(space, task, batch, v, inputs, deltas, strips, form);
    }
}

INLINE void backward_head(const Workspace *space, TileTask task, Deltas deltas, int strips,
                          ActivationForm form) {
    if (is_deep(&space->step))
        backward_deep(space, task, deltas, strips, form);
    else
        backward_shallow(space, task, deltas, strips, form);
}

void find_block_deltas(const Workspace *space, TileTask task, Deltas deltas) {
    for (int strip = 0; strip < 2; strip++)
        memset(deltas[strip][BLOCK], 0, sizeof(ShortStrip));
    if (kept_strips(space->kernel) == 1)
        WITH_CONSTANT_FORM(space->kernel, backward_head, space, task, deltas, 1);
    else
        WITH_CONSTANT_FORM(space->kernel, backward_head, space, task, deltas, 2);
}
