// A tile's backward pass: the deltas of its accumulators in 16 bits, summed by row in 32.
//
// Each column has a unit, chosen so that no delta of the batch can pass MAX_DELTA units. So a sum
// of MAX_TERMS deltas fits 16 bits. The unit is larger where a row's sum might not fit 32.
#include "nnue/int16/clamped.h"
#include "nnue/matrix.h"

// One perspective of a block, in one tile.
typedef struct {
    int tile, block, side;
    const float *scales; // from a gradient of a dense input to its accumulator's, in units
    float input_unit;
    float *first_gradients;
    int64_t *output_sums;
    IntTile *gradients;
    const int32_t *places;
} TileTask;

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
static void find_units(const Workspace *space, int tile, float *scales, float *units) {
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
        UNROLLED for (int strip = 0; strip < strips; strip++)
            prefetch_to_l2(kept[(batch.first + i + KEPT_AHEAD) * strips + strip]);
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

INLINE void find_block_deltas(const Workspace *space, TileTask task, Deltas deltas, int strips,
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

// With 32 registers, one offset serves both strips.
enum { STRIPS_AT_ONCE = LANES == 16 ? 2 : 1, VECTORS_AT_ONCE = STRIPS_AT_ONCE * STRIP_VECTORS };

// Add up to MAX_TERMS deltas to each row of a group.
INLINE void add_terms(TileTask task, const uint16_t *rows, Deltas deltas, int strip,
                      const uint16_t *offsets, int terms) {
    Shorts sums[ROW_GROUP][VECTORS_AT_ONCE] = {0};
    for (const uint16_t *end = offsets + terms * ROW_GROUP; offsets < end; offsets += ROW_GROUP)
        UNROLLED for (int member = 0; member < ROW_GROUP; member++) {
            const Shorts *delta = computed_once((const float *)deltas[strip] +
                                                (size_t)offsets[member] * OFFSET_FLOATS);
            UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++) {
                const int line = v / STRIP_VECTORS * (BLOCK + 1); // in this strip or the next
                sums[member][v] += delta[line * STRIP_VECTORS + v % STRIP_VECTORS];
            }
        }
    UNROLLED for (int member = 0; member < ROW_GROUP; member++) {
        Ints *gradient = (Ints *)task.gradients[task.places[rows[member]]][strip];
        UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++)
            add_widened(gradient + 2 * v, sums[member][v]);
    }
}

static void add_deltas_by_row(const PerspectiveRows *perspective, Deltas deltas, TileTask task,
                              int strip) {
    const uint16_t *offsets = perspective->lists->offsets;
    for (int group = 0, groups = perspective->lists->groups; group < groups; group++) {
        const uint16_t *rows = &perspective->used_rows[group * ROW_GROUP];
        const uint16_t *next_rows = group + 1 < groups ? rows + ROW_GROUP : rows;
        UNROLLED for (int member = 0; member < ROW_GROUP; member++)
            UNROLLED for (int line = 0; line < 2 * STRIPS_AT_ONCE; line++)
                prefetch_to_l2((const char *)task.gradients[task.places[next_rows[member]]][strip] +
                               line * CACHE_LINE);
        for (int left = perspective->lists->length[group]; left > 0; left -= MAX_TERMS) {
            const int terms = left < MAX_TERMS ? left : MAX_TERMS;
            add_terms(task, rows, deltas, strip, offsets, terms);
            offsets += terms * ROW_GROUP;
        }
    }
}

INLINE void backward_side(const Workspace *space, TileTask task, Deltas deltas,
                          ActivationForm form) {
    const int strips = kept_strips(space->kernel);
    if (strips == 1)
        find_block_deltas(space, task, deltas, 1, form);
    else
        find_block_deltas(space, task, deltas, 2, form);
    for (int strip = 0; strip < 2; strip += STRIPS_AT_ONCE)
        add_deltas_by_row(&space->results[task.block].block.perspectives[task.side], deltas, task,
                          strip);
}

static void backward_span(const Workspace *space, TileTask task, int span) {
    const int first = span * space->span_blocks;
    const int end = at_most(first + space->span_blocks, space->blocks);
    Deltas *deltas = space->deltas;
    for (task.block = first; task.block < end; task.block++)
        for (task.side = 0; task.side < 2; task.side++) {
            for (int strip = 0; strip < 2; strip++)
                memset((*deltas)[strip][BLOCK], 0, sizeof(ShortStrip));
            WITH_CONSTANT_FORM(space->kernel, backward_side, space, task, *deltas);
            deltas += space->set_capacity > 0; // the feature sets need the whole span's
        }
    if (space->set_capacity)
        add_set_deltas(space, span, task.gradients);
}

static void backward_segment(const Workspace *space, TileTask task, int segment) {
    const size_t start = first_layer_start(space, task.tile, 0, 0);
    if (is_deep(&space->step)) {
        task.first_gradients = space->first_gradients + segment * first_layer_floats(space);
        memset(task.first_gradients + start, 0, first_layer_start(space, 1, 0, 0) * sizeof(float));
    }
    const int end = start_of_share(space->spans, segment + 1, space->segments);
    for (int span = start_of_share(space->spans, segment, space->segments); span < end; span++)
        backward_span(space, task, span);
}

static void sum_output_bias(const Workspace *space, int64_t *sums) {
    memset(sums, 0, space->step.heads * sizeof *sums);
    for (const BlockResult *result = space->results; result < space->results + space->blocks;
         result++)
        for (int each = 0; each < result->batch_count; each++) {
            const HeadBatch batch = result->batches[each];
            const float scale = output_scale(space, batch.head, 1);
            for (int i = batch.first; i < batch.first + batch.size; i++)
                sums[batch.head] += lrintf(result->block.output_gradient[i] * scale);
        }
}

void backward_int16_tile(const Workspace *space, int tile, int copy) {
    float scales[TILE_COLUMNS], units[TILE_COLUMNS];
    find_units(space, tile, scales, units);
    if (copy == 0)
        memcpy(space->units + tile * TILE_COLUMNS, units, sizeof units);
    const TileTask task = {tile,
                           .scales = scales,
                           .gradients = gradient_tile(space, copy, tile),
                           .places = space->places,
                           .input_unit = activation_unit(space->kernel),
                           .output_sums = space->output_sums + copy * output_sum_count(space)};
    memset(task.gradients, 0, space->kernel->used_count * sizeof(IntTile));
    if (!is_deep(&space->step)) {
        memset(task.output_sums + first_layer_start(space, tile, 0, 0), 0,
               first_layer_start(space, 1, 0, 0) * sizeof(int64_t));
        if (tile == 0 && copy == 0)
            sum_output_bias(space, task.output_sums + first_layer_floats(space));
    }
    const int segments = space->segments / space->copies;
    for (int segment = copy * segments; segment < (copy + 1) * segments; segment++)
        backward_segment(space, task, segment);
}

// Add a share of a tile's rows to the first copy.
void merge_copies(const Workspace *space, int tile, int share) {
    const int used = space->kernel->used_count, first = start_of_share(used, share, space->copies);
    const int count = (start_of_share(used, share + 1, space->copies) - first) * TILE_COLUMNS;
    int32_t *restrict sums = (int32_t *)(gradient_tile(space, 0, tile) + first);
    for (int copy = 1; copy < space->copies; copy++) {
        const int32_t *restrict terms = (int32_t *)(gradient_tile(space, copy, tile) + first);
        for (int j = 0; j < count; j++)
            sums[j] += terms[j];
    }
    if (share > 0 || is_deep(&space->step))
        return;
    for (int copy = 1; copy < space->copies; copy++)
        for (size_t j = first_layer_start(space, tile, 0, 0);
             j < first_layer_start(space, tile + 1, 0, 0); j++)
            space->output_sums[j] += space->output_sums[copy * output_sum_count(space) + j];
}
