#include "nnue/workspace.h"

static size_t transformer_floats(const StokerStep *step) {
    return tile_count(step) * row_count(step) * TILE;
}

static size_t output_floats(const StokerStep *step) {
    return (size_t)tile_count(step) * 2 * step->heads * TILE;
}

int stoker_padded_width(int width) { return (int)padded(width); }

static Tiles take_tiles(uintptr_t *next, const StokerStep *step) {
    float *transformer = take(next, transformer_floats(step) * sizeof(float));
    return (Tiles){transformer, take(next, output_floats(step) * sizeof(float))};
}

Workspace workspace_of(const StokerStep *step, int thread) {
    const size_t positions = step->size / step->threads + 1;
    uintptr_t next = (uintptr_t)step->workspace;
    Workspace space = {.weights = take_tiles(&next, step), .dense.copy = thread};
    for (int owner = 0; owner <= thread; owner++) {
        space.gradients = take_tiles(&next, step);
        space.output_bias_gradient = take(&next, step->heads * sizeof(float));
        space.clamped = take(&next, tile_count(step) * sizeof(Clamped));
        space.deltas = take(&next, (BLOCK + 1) * STRIP * sizeof(float));
        for (int depth = 0; depth < step->depth; depth++) {
            space.dense.activations[depth] =
                take(&next, head_batch_bytes(step->dense[depth].inputs));
            space.dense.sums[depth] = take(&next, head_batch_bytes(step->dense[depth].outputs));
        }
        space.cursors = take(&next, row_count(step) * sizeof(uint32_t));
        space.block = take(&next, sizeof(Block));
        space.unsorted = take(&next, positions * sizeof(SortEntry));
        space.order = take(&next, positions * sizeof(SortEntry));
    }
    space.bytes = next - (uintptr_t)step->workspace;
    return space;
}

size_t stoker_step_workspace_bytes(const StokerStep *step) {
    return workspace_of(step, step->threads - 1).bytes;
}

void clear_workspace(const StokerStep *step, const Workspace *space) {
    memset(space->gradients.transformer, 0, transformer_floats(step) * sizeof(float));
    memset(space->gradients.output, 0, output_floats(step) * sizeof(float));
    memset(space->output_bias_gradient, 0, step->heads * sizeof(float));
    memset(space->deltas + BLOCK * STRIP, 0, STRIP * sizeof(float));
    for (int tile = 0; tile < tile_count(step); tile++)
        for (int part = 0; part < 4; part++)
            memset(space->clamped[tile][part / 2][part % 2][BLOCK], 0, STRIP * sizeof(float));
    if (is_deep(step))
        memset(space->dense.activations[0], 0,
               (char *)space->cursors - (char *)space->dense.activations[0]);
    memset(space->cursors, 0, row_count(step) * sizeof(uint32_t));
}

// Where a head's weights for one side start, in the network's own layout.
static size_t output_start(const StokerStep *step, int head, int side) {
    return (size_t)(2 * head + side) * (step->pairwise ? step->hidden / 2 : step->hidden);
}

static void pack_row(const StokerStep *step, Tiles tiles, int row, const float *weights) {
    for (int strip = 0; strip < 2; strip++)
        for (int tile = 0; tile < tile_count(step); tile++)
            pack_strip(transformer_tile(step, tiles, tile) + row * TILE + strip * STRIP, weights,
                       columns_of(step, tile, strip));
}

// A pair's output weight goes into both of its strips.
static void pack_head(const StokerStep *step, Tiles tiles, int head, int side) {
    const float *weights = step->weights.output_weight + output_start(step, head, side);
    for (int strip = 0; strip < 2; strip++)
        for (int tile = 0; tile < tile_count(step); tile++)
            pack_strip(output_tile(step, tiles, tile, side) + head * TILE + strip * STRIP, weights,
                       columns_of(step, tile, step->pairwise ? 0 : strip));
}

void stoker_step_pack(const StokerStep *step, int thread) {
    const Tiles tiles = workspace_of(step, 0).weights;
    const int end = share_start(step, zero_row(step), thread + 1);
    for (int row = share_start(step, zero_row(step), thread); row < end; row++)
        pack_row(step, tiles, row, step->weights.transformer_weight + (size_t)row * step->hidden);
    if (thread > 0)
        return;
    for (int tile = 0; tile < tile_count(step); tile++)
        memset(transformer_tile(step, tiles, tile) + zero_row(step) * TILE, 0,
               TILE * sizeof(float));
    pack_row(step, tiles, bias_row(step), step->weights.transformer_bias);
    for (int head = 0; head < step->heads && !is_deep(step); head++)
        for (int side = 0; side < 2; side++)
            pack_head(step, tiles, head, side);
}

// The threads' gradients lie a fixed distance apart, and are always added in the same order.
typedef struct {
    int count;
    size_t distance; // in floats
} ThreadCopies;

INLINE void unpack_strip(float *row, const float *strip, Columns columns, ThreadCopies copies) {
    Floats sum[STRIP_VECTORS] = {0};
    for (int copy = 0; copy < copies.count; copy++)
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) sum[v] +=
            load(strip + copy * copies.distance + v * LANES);
    store_columns(row, columns, sum);
}

static void unpack_row(const StokerStep *step, Tiles tiles, ThreadCopies copies, int row,
                       float *to) {
    for (int strip = 0; strip < 2; strip++)
        for (int tile = 0; tile < tile_count(step); tile++)
            unpack_strip(to, gradient_strip(step, tiles, tile, strip) + row * STRIP,
                         columns_of(step, tile, strip), copies);
}

static void unpack_head(const StokerStep *step, const Workspace *space, ThreadCopies copies,
                        int head) {
    for (int side = 0; side < 2; side++)
        for (int strip = 0; strip < (step->pairwise ? 1 : 2); strip++)
            for (int tile = 0; tile < tile_count(step); tile++)
                unpack_strip(step->gradients.output_weight + output_start(step, head, side),
                             output_tile(step, space->gradients, tile, side) + head * TILE +
                                 strip * STRIP,
                             columns_of(step, tile, strip), copies);
    float bias = 0;
    for (int copy = 0; copy < copies.count; copy++)
        bias += space->output_bias_gradient[copy * copies.distance + head];
    step->gradients.output_bias[head] = bias;
}

void stoker_step_unpack(const StokerStep *step, int thread) {
    const Workspace space = workspace_of(step, 0);
    const ThreadCopies copies = {step->threads,
                                 (workspace_of(step, 1).bytes - space.bytes) / sizeof(float)};
    const int end = share_start(step, zero_row(step), thread + 1);
    for (int row = share_start(step, zero_row(step), thread); row < end; row++)
        unpack_row(step, space.gradients, copies, row,
                   step->gradients.transformer_weight + (size_t)row * step->hidden);
    if (thread > 0)
        return;
    unpack_row(step, space.gradients, copies, bias_row(step), step->gradients.transformer_bias);
    for (int head = 0; head < step->heads && !is_deep(step); head++)
        unpack_head(step, &space, copies, head);
}
