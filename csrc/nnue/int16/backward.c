// A tile's backward pass: the deltas of its accumulators, summed by row in 32 bits.
#include "nnue/int16/deltas.h"

// An array that is about to be read in order, and is fetched a little at a time until then.
typedef struct {
    const char *next, *end;
} Stream;

// What a perspective reads of the forward phase's results, which have left the caches since.
typedef struct {
    Stream clamped, offsets, of_sums;
} Inputs;

INLINE Stream stream_of(const void *start, size_t bytes) {
    return (Stream){start, (const char *)start + bytes};
}

INLINE void prefetch_lines(Stream *stream, int lines) {
    for (; lines > 0 && stream->next < stream->end; lines--, stream->next += CACHE_LINE)
        prefetch_to_l2(stream->next);
}

static Inputs inputs_after(const Workspace *space, TileTask task) {
    const int number = task.block + task.side, side = !task.side;
    if (number == space->blocks)
        return (Inputs){0};
    const Block *block = &space->results[number].block;
    const RowLists *lists = block->perspectives[side].lists;
    const size_t kept = block->size * kept_strips(space->kernel) * sizeof(ShortStrip);
    const size_t sums = side ? 0 : block_sum_floats(space) * sizeof(float); // both sides share them
    return (Inputs){stream_of(clamped_of(space, task.tile, number, side), kept),
                    stream_of(lists->offsets, lists->entries * sizeof *lists->offsets),
                    is_deep(&space->step)
                        ? stream_of(first_sums_of(space, number), sums)
                        : stream_of(block->output_gradient, BLOCK * sizeof(float))};
}

// With 32 registers, one offset serves both strips.
enum { STRIPS_AT_ONCE = LANES == 16 ? 2 : 1, VECTORS_AT_ONCE = STRIPS_AT_ONCE * STRIP_VECTORS };

// A position of 16 pieces adds this many lines of deltas, and needs one line of each Stream.
enum { LINES_FOR_A_PREFETCH = 32 };

// Add up to MAX_TERMS deltas to each row of a group.
INLINE void add_terms(TileTask task, const uint16_t *rows, Deltas deltas, int strip,
                      const uint16_t *offsets, int terms) {
    Shorts sums[ROW_GROUP][VECTORS_AT_ONCE] = {0};
    for (const uint16_t *end = offsets + terms * ROW_GROUP; offsets < end; offsets += ROW_GROUP)
        UNROLLED for (int member = 0; member < ROW_GROUP; member++) {
            const Shorts *delta = (const Shorts *)((const float *)deltas[strip] +
                                                   offset_of(offsets, member) * OFFSET_FLOATS);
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

INLINE void prefetch_gradients(TileTask task, const uint16_t *rows, int strip) {
    UNROLLED for (int member = 0; member < ROW_GROUP; member++) {
        const char *gradient = (const char *)task.gradients[task.places[rows[member]]][strip];
        UNROLLED for (int line = 0; line < 2 * STRIPS_AT_ONCE; line++)
            prefetch_to_l2(gradient + line * CACHE_LINE);
    }
}

static void add_deltas_by_row(const Workspace *space, TileTask task, Deltas deltas) {
    const PerspectiveRows *perspective = &space->results[task.block].block.perspectives[task.side];
    const int groups = perspective->lists->groups;
    Inputs next = inputs_after(space, task);
    for (int strip = 0; strip < 2; strip += STRIPS_AT_ONCE) {
        const uint16_t *offsets = perspective->lists->offsets, *rows = perspective->used_rows;
        for (int group = 0; group < groups; group++, rows += ROW_GROUP) {
            if (!has_few_rows(space) && group + 1 < groups)
                prefetch_gradients(task, rows + ROW_GROUP, strip);
            for (int left = perspective->lists->length[group]; left > 0; left -= MAX_TERMS) {
                const int terms = at_most(left, MAX_TERMS);
                const int lines = terms * ROW_GROUP * STRIPS_AT_ONCE / LINES_FOR_A_PREFETCH;
                prefetch_lines(&next.clamped, lines);
                prefetch_lines(&next.offsets, lines);
                prefetch_lines(&next.of_sums, lines);
                add_terms(task, rows, deltas, strip, offsets, terms);
                offsets += terms * ROW_GROUP;
            }
        }
    }
}

static void backward_span(const Workspace *space, TileTask task, int span) {
    const int first = span * space->span_blocks;
    const int end = at_most(first + space->span_blocks, space->blocks);
    Deltas *deltas = space->deltas;
    for (task.block = first; task.block < end; task.block++)
        for (task.side = 0; task.side < 2; task.side++) {
            find_block_deltas(space, task, *deltas);
            add_deltas_by_row(space, task, *deltas);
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
            const float scale = output_scale(space, batch.head);
            for (int i = batch.first; i < batch.first + batch.size; i++)
                sums[batch.head] += lrintf(result->block.output_gradient[i] * scale);
        }
}

void backward_int16_tile(const Workspace *space, int tile, int copy) {
    float scales[TILE_COLUMNS], units[TILE_COLUMNS];
    find_units(space, tile, scales, units);
    if (copy == 0)
        memcpy(space->units + tile * TILE_COLUMNS, units, sizeof units);
    const TileTask task = {tile, .scales = scales, .gradients = gradient_tile(space, copy, tile),
                           .places = space->places,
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
