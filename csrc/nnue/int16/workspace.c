#include "nnue/int16/workspace.h"

enum {
    TASKS_FOR_A_THREAD = 4, // so that the threads end at about one time
    MOST_TASKS = 64,        // beyond which the blocks are not cut into segments
    COPIES_BYTES = 32 << 20,
};

static int count_copies(const Workspace *space) {
    const size_t table = (size_t)space->tiles * space->rows * sizeof(IntTile);
    const int threads = space->step.threads, affordable = (int)(COPIES_BYTES / table);
    int copies = 1;
    while (threads > 1 && copies * space->tiles < TASKS_FOR_A_THREAD * threads &&
           2 * copies <= at_most(space->segments, affordable))
        copies *= 2;
    return copies;
}

static Workspace sizes_of(const StokerInt16Step *kernel) {
    const StokerStep *step = &kernel->step;
    Workspace space = {
        .kernel = kernel,
        .step = *step,
        .tiles = groups_of(TILE_COLUMNS, step->hidden),
        .rows = first_set_row(step),
        .blocks = groups_of(BLOCK, step->size),
        .segments = 1,
        .tile_inputs = step->pairwise ? STRIP_COLUMNS : TILE_COLUMNS,
        .outputs = is_deep(step) ? (int)padded(step->dense[0].outputs) : 1,
    };
    for (int set = 0; set < kernel->set_count; set++) {
        space.rows += kernel->sets[set].rows;
        space.set_capacity += (size_t)BLOCK * kernel->sets[set].slots;
    }
    while (2 * space.segments <= at_most(MOST_TASKS / space.tiles, space.blocks))
        space.segments *= 2;
    space.span_blocks = space.blocks ? at_most(space.blocks / space.segments, MAX_SPAN) : 1;
    space.spans = groups_of(space.span_blocks, space.blocks);
    space.copies = count_copies(&space);
    const int tasks = step->threads > 1 ? TASKS_FOR_A_THREAD * step->threads : 1;
    space.task_blocks =
        has_few_rows(&space) ? 1 : at_least(at_most(space.blocks / tasks, MAX_SPAN), 1);
    return space;
}

static float *take_floats(uintptr_t *next, size_t count) {
    return take(next, count * sizeof(float));
}

// The first layer's weights are in tiles instead. Each block has gradients of its own.
static void take_dense(uintptr_t *next, Workspace *space, int depth) {
    StokerDense *layer = &space->step.dense[depth];
    const size_t biases = space->step.heads * padded(layer->outputs);
    const size_t weights = depth > 0 ? biases * padded(layer->inputs) : 0;
    const size_t copies = space->kernel->training ? space->blocks : 0;
    layer->weight = take_floats(next, weights);
    layer->transposed = take_floats(next, weights);
    layer->bias = take_floats(next, biases);
    layer->weight_gradient = take_floats(next, copies * weights);
    layer->bias_gradient = take_floats(next, copies * biases);
}

static void take_shared(uintptr_t *next, Workspace *space) {
    const size_t blocks = space->blocks, tiles = space->tiles;
    space->unsorted = take(next, space->step.size * sizeof(SortEntry));
    space->order = take(next, space->step.size * sizeof(SortEntry));
    space->results = take(next, blocks * sizeof(BlockResult));
    space->set_rows = take(next, blocks * 2 * space->set_capacity * sizeof(uint32_t));
    space->first_sums = take_floats(next, blocks * block_sum_floats(space));
    space->places = take(next, space->rows * sizeof(int32_t));
    space->first_weights = take_floats(next, first_layer_floats(space));
    space->first_transposed = take_floats(next, first_layer_floats(space));
    for (int depth = 0; depth < space->step.depth; depth++)
        take_dense(next, space, depth);
    if (!space->kernel->training)
        return;
    const size_t kept = kept_strips(space->kernel) * sizeof(ShortStrip);
    space->clamped = take(next, tiles * blocks * 2 * BLOCK * kept);
    space->gradients = take(next, space->copies * tiles * space->rows * sizeof(IntTile));
    if (space->set_capacity) {
        const size_t spans = space->spans, entries = 2 * space->span_blocks * space->set_capacity;
        space->set_ends = take(next, spans * space->rows * sizeof(uint32_t));
        space->set_lists = take(next, spans * entries * sizeof(uint16_t));
    }
    space->units = take_floats(next, tiles * TILE_COLUMNS);
    if (is_deep(&space->step))
        space->first_gradients = take_floats(next, space->segments * first_layer_floats(space));
    space->output_sums = take(next, space->copies * output_sum_count(space) * sizeof(int64_t));
}

static void take_own(uintptr_t *next, Workspace *space) {
    const StokerStep *step = &space->step;
    for (int depth = 1; depth < step->depth; depth++) {
        space->dense.activations[depth] = take(next, head_batch_bytes(step->dense[depth].inputs));
        space->dense.sums[depth] = take(next, head_batch_bytes(step->dense[depth].outputs));
    }
    space->cursors = take(next, first_set_row(step) * sizeof(uint32_t));
    space->row_gradients = take_floats(next, (size_t)(step->input_buckets + 1) * step->hidden);
    space->set_indices = take(next, space->set_capacity * sizeof(int32_t));
    space->deltas = take(next, (space->set_capacity ? 2 * space->span_blocks : 1) * sizeof(Deltas));
}

Workspace int16_workspace_of(const StokerInt16Step *kernel, int thread) {
    Workspace space = sizes_of(kernel);
    uintptr_t next = (uintptr_t)kernel->step.workspace;
    take_shared(&next, &space);
    for (int owner = 0; owner <= thread; owner++)
        take_own(&next, &space);
    space.bytes = next - (uintptr_t)kernel->step.workspace;
    return space;
}

int stoker_int16_rows(const StokerInt16Step *kernel) { return sizes_of(kernel).rows; }

size_t stoker_int16_packed_bytes(const StokerInt16Step *kernel) {
    const Workspace space = sizes_of(kernel);
    return (size_t)space.tiles * space.rows * sizeof(ShortTile);
}

size_t stoker_int16_workspace_bytes(const StokerInt16Step *kernel) {
    return int16_workspace_of(kernel, kernel->step.threads - 1).bytes;
}
