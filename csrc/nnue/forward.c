// The feature transformer's forward pass: an accumulator is the sum of its active features' rows.
#include "nnue/passes.h"

// Sum the rows of a group of positions together, up to the length of the longest list.
INLINE void sum_rows(Floats sums[POSITION_GROUP][TILE_VECTORS], const float *weights,
                     const float *bias, const uint16_t (*rows)[SLOTS], const uint8_t *active) {
    int length = 0;
    UNROLLED for (int member = 0; member < POSITION_GROUP; member++) {
        length = active[member] > length ? active[member] : length;
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[member][v] = load(bias + v * LANES);
    }
    for (int slot = 0; slot < length; slot++)
        UNROLLED for (int member = 0; member < POSITION_GROUP; member++) {
            const float *row = computed_once(weights + (size_t)rows[member][slot] * TILE);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[member][v] +=
                load(row + v * LANES);
        }
}

// Put the block's added accumulators where its clamped ones will be, a whole row at a time.
static void copy_added(const StokerStep *step, const Workspace *space) {
    const Block *block = space->block;
    for (int i = 0; i < block->size; i++)
        for (int side = 0; side < 2; side++) {
            const float *row =
                step->added_accumulators + accumulator_start(step, block->position[i], side);
            for (int strip = 0; strip < 2; strip++)
                for (int tile = 0; tile < tile_count(step); tile++)
                    pack_strip(space->clamped[tile][side][strip][i], row,
                               columns_of(step, tile, strip));
        }
}

INLINE void add_kept(float (*kept)[BLOCK + 1][STRIP], int i, Floats *sum) {
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sum[v] +=
        load(&kept[v / STRIP_VECTORS][i][v % STRIP_VECTORS * LANES]);
}

// Clamp the sums of position `i`, and keep them for the backward pass.
INLINE void keep_clamped(float (*kept)[BLOCK + 1][STRIP], int i, Floats *sum, float ceiling) {
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        sum[v] = clamp(sum[v], ceiling);
        store(&kept[v / STRIP_VECTORS][i][v % STRIP_VECTORS * LANES], sum[v]);
    }
}

// One tile's term of a position's output.
INLINE float tile_output(const Floats *clamped, const float *head, ActivationForm form) {
    Floats total = {0};
    const int values = form.pairwise ? STRIP_VECTORS : TILE_VECTORS;
    UNROLLED for (int v = 0; v < values; v++) {
        Floats value = activate(clamped[v], form.squared);
        if (form.pairwise)
            value *= activate(clamped[v + STRIP_VECTORS], form.squared);
        const Floats weight = load(head + v * LANES);
        total = v == 0 ? value * weight : multiply_add(value, weight, total);
    }
    return sum_of_lanes(total);
}

INLINE void forward_tile(const StokerStep *step, const Workspace *space, int tile, int side,
                         ActivationForm form, bool has_added) {
    Block *block = space->block;
    const PerspectiveRows *perspective = &block->perspectives[side];
    const float *weights = transformer_tile(step, space->weights, tile);
    const float *next_weights =
        transformer_tile(step, space->weights, (tile + 1) % tile_count(step));
    const float *bias = weights + bias_row(step) * TILE;
    const float *heads = output_tile(step, space->weights, tile, side);
    float(*kept)[BLOCK + 1][STRIP] = space->clamped[tile][side];
    const int used_rows = perspective->lists->groups * ROW_GROUP;
    const bool has_output = !is_deep(step);

    for (int first = 0, size = block->size; first < size; first += POSITION_GROUP) {
        if (first < used_rows)
            UNROLLED for (int member = 0; member < POSITION_GROUP; member++) {
                const float *row = next_weights + perspective->used_rows[first + member] * TILE;
                prefetch_to_l2(row);
                prefetch_to_l2(row + STRIP);
            }
        Floats sums[POSITION_GROUP][TILE_VECTORS];
        sum_rows(sums, weights, bias, &perspective->rows[first], &block->active[first]);
        UNROLLED for (int member = 0; member < POSITION_GROUP; member++) {
            const int i = first + member;
            if (has_added && i < size)
                add_kept(kept, i, sums[member]);
            keep_clamped(kept, i, sums[member], form.ceiling);
            if (has_output)
                block->output[i] += tile_output(sums[member], heads + block->head[i] * TILE, form);
        }
    }
}

INLINE void forward_tiles(const StokerStep *step, const Workspace *space, ActivationForm form) {
    for (int tile = 0; tile < tile_count(step); tile++)
        for (int side = 0; side < 2; side++)
            if (step->added_accumulators)
                forward_tile(step, space, tile, side, form, true);
            else
                forward_tile(step, space, tile, side, form, false);
}

void forward_block(const StokerStep *step, const Workspace *space) {
    if (step->added_accumulators)
        copy_added(step, space);
    run_with_constant_form(forward_tiles, step, space);
}
