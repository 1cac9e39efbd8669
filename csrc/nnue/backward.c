// The feature transformer's backward pass: a row's gradient is the sum of its positions' deltas.
#include "nnue/passes.h"

// One strip of one perspective's accumulators.
typedef struct {
    int tile, strip, side;
} StripId;

// Find the deltas of consecutive positions with one head, and return the index after them.
// The gradients of the bias and of the head's weights are summed in the same loop.
INLINE int find_deltas(const StokerStep *step, const Workspace *space, StripId id, int first,
                       ActivationForm form) {
    const Block *block = space->block;
    const int head = block->head[first], size = block->size, at = head * TILE + id.strip * STRIP;
    const float *weights = output_tile(step, space->weights, id.tile, id.side) + at;
    const float *own = (const float *)space->clamped[id.tile][id.side][id.strip];
    const float *partner = (const float *)space->clamped[id.tile][id.side][!id.strip];
    float *deltas = space->deltas;

    Floats weight[STRIP_VECTORS], of_weight[STRIP_VECTORS] = {0}, of_bias[STRIP_VECTORS] = {0};
    UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) weight[v] =
        load(weights + v * LANES) * (form.squared ? 2.0f : 1.0f);
    int i = first;
    for (; i < size && block->head[i] == head; i++)
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            const int lane = i * STRIP + v * LANES;
            const Floats clamped = load(own + lane);
            Floats slope = broadcast(block->output_gradient[i]);
            if (form.pairwise)
                slope *= activate(load(partner + lane), form.squared);
            const Floats delta = unscaled_delta(slope, clamped, form) * weight[v];
            store(deltas + lane, delta);
            of_bias[v] += delta;
            of_weight[v] =
                multiply_add(form.squared ? slope * clamped : slope, clamped, of_weight[v]);
        }
    float *gradients = gradient_strip(step, space->gradients, id.tile, id.strip);
    add_to_strip(gradients + bias_row(step) * STRIP, of_bias);
    add_to_strip(output_tile(step, space->gradients, id.tile, id.side) + at, of_weight);
    return i;
}

static void add_deltas_by_row(const PerspectiveRows *perspective, const float *deltas,
                              float *gradients, const float *next_gradients) {
    const uint16_t *offsets = perspective->lists->offsets;
    for (int group = 0, groups = perspective->lists->groups; group < groups; group++) {
        const uint16_t *rows = &perspective->used_rows[group * ROW_GROUP];
        UNROLLED for (int member = 0; member < ROW_GROUP; member++)
            prefetch_to_l2(next_gradients + rows[member] * STRIP);
        Floats sums[ROW_GROUP][STRIP_VECTORS] = {0};
        for (int left = perspective->lists->length[group]; left > 0; left--, offsets += ROW_GROUP)
            UNROLLED for (int member = 0; member < ROW_GROUP; member++) {
                const float *delta = deltas + offset_of(offsets, member) * OFFSET_FLOATS;
                UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) sums[member][v] +=
                    load(delta + v * LANES);
            }
        UNROLLED for (int member = 0; member < ROW_GROUP; member++)
            add_to_strip(gradients + rows[member] * STRIP, sums[member]);
    }
}

static void store_deltas(const StokerStep *step, const Block *block, StripId id,
                         const float *deltas) {
    const Columns columns = columns_of(step, id.tile, id.strip);
    for (int i = 0; i < block->size; i++) {
        Floats strip[STRIP_VECTORS];
        memcpy(strip, deltas + i * STRIP, sizeof strip);
        store_columns(step->accumulator_gradients +
                          accumulator_start(step, block->position[i], id.side),
                      columns, strip);
    }
}

INLINE void backward_strip(const StokerStep *step, const Workspace *space, StripId id,
                           ActivationForm form) {
    const float *deltas = space->deltas;
    if (is_deep(step))
        deltas = (const float *)space->clamped[id.tile][id.side][id.strip];
    else
        for (int i = 0; i < space->block->size;)
            i = find_deltas(step, space, id, i, form);
    if (step->accumulator_gradients)
        store_deltas(step, space->block, id, deltas);
    const int next_tile = (id.tile > 0 ? id.tile : tile_count(step)) - 1;
    add_deltas_by_row(&space->block->perspectives[id.side], deltas,
                      gradient_strip(step, space->gradients, id.tile, id.strip),
                      gradient_strip(step, space->gradients, next_tile, id.strip));
}

// The last tile goes first, because its accumulators are the likeliest to be in cache.
INLINE void backward_tiles(const StokerStep *step, const Workspace *space, ActivationForm form) {
    for (int tile = tile_count(step) - 1; tile >= 0; tile--)
        for (int side = 0; side < 2; side++)
            for (int strip = 0; strip < 2; strip++)
                backward_strip(step, space, (StripId){tile, strip, side}, form);
}

void backward_block(const StokerStep *step, const Workspace *space) {
    run_with_constant_form(backward_tiles, step, space);
}
