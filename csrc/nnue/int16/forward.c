// A block's forward pass: its accumulators in 16 bits, tile by tile, and the head in float32.
#include "nnue/features_768.h"
#include "nnue/int16/clamped.h"
#include "nnue/loss.h"
#include "nnue/matrix.h"

enum { SET_ROWS_AHEAD = 128 }; // enough additions to cover a fetch from memory

// One perspective of a block, in one tile.
typedef struct {
    const Block *block;
    const PerspectiveRows *perspective, *next;
    const uint32_t *set_starts, *set_rows; // null without feature sets
    const ShortTile *weights, *next_weights, *bias;
    bool may_overflow;
    int16_t ceiling;
} TileRows;

INLINE void add_row(ShortTile sum, const ShortTile *row) {
    UNROLLED for (int v = 0; v < 2 * STRIP_VECTORS; v++)
        sum[v / STRIP_VECTORS][v % STRIP_VECTORS] += (*row)[v / STRIP_VECTORS][v % STRIP_VECTORS];
}

// Sum the piece-squares of a group of positions together, up to the length of the longest list.
INLINE void sum_piece_rows(ShortTile sums[POSITION_GROUP], const TileRows *rows, int first) {
    const uint16_t(*listed)[SLOTS] = &rows->perspective->rows[first];
    int length = 0;
    UNROLLED for (int member = 0; member < POSITION_GROUP; member++) {
        const int active = rows->block->active[first + member];
        length = active > length ? active : length;
        UNROLLED for (int v = 0; v < 2 * STRIP_VECTORS; v++)
            sums[member][v / STRIP_VECTORS][v % STRIP_VECTORS] = (Shorts){0};
        add_row(sums[member], rows->bias);
    }
    for (int slot = 0; slot < length; slot++)
        UNROLLED for (int member = 0; member < POSITION_GROUP; member++)
            add_row(sums[member], computed_once(rows->weights + listed[member][slot]));
}

INLINE void add_set_rows(ShortTile sum, const TileRows *rows, int i) {
    const uint32_t last = rows->set_starts[BLOCK] - 1;
    for (uint32_t entry = rows->set_starts[i]; entry < rows->set_starts[i + 1]; entry++) {
        const uint32_t ahead = entry + SET_ROWS_AHEAD < last ? entry + SET_ROWS_AHEAD : last;
        prefetch_to_l2(rows->weights[rows->set_rows[ahead]][0]);
        prefetch_to_l2(rows->weights[rows->set_rows[ahead]][1]);
        add_row(sum, rows->weights + rows->set_rows[entry]);
    }
}

static void add_wide_row(int32_t *sum, const ShortTile *row) {
    int16_t values[TILE_COLUMNS];
    memcpy(values, row, sizeof values);
    for (int j = 0; j < TILE_COLUMNS; j++)
        sum[j] += values[j];
}

// The same sums in 32 bits, clamped, for weights so large that 16 bits are not proved enough.
static void sum_wide(ShortTile *clamped, const TileRows *rows, int i) {
    int32_t sum[TILE_COLUMNS] = {0};
    add_wide_row(sum, rows->bias);
    for (int slot = 0; slot < rows->block->active[i]; slot++)
        add_wide_row(sum, rows->weights + rows->perspective->rows[i][slot]);
    if (rows->set_rows)
        for (uint32_t entry = rows->set_starts[i]; entry < rows->set_starts[i + 1]; entry++)
            add_wide_row(sum, rows->weights + rows->set_rows[entry]);
    int16_t values[TILE_COLUMNS];
    for (int j = 0; j < TILE_COLUMNS; j++)
        values[j] = (int16_t)(sum[j] < 0 ? 0 : sum[j] > rows->ceiling ? rows->ceiling : sum[j]);
    memcpy(clamped, values, sizeof values);
}

// A group of positions fetches its share of the rows that the next perspective uses.
INLINE void prefetch_next_rows(const TileRows *rows, int first) {
    const int used = rows->next->lists->groups * ROW_GROUP;
    for (int from = first; from < used; from += BLOCK)
        UNROLLED for (int member = 0; member < POSITION_GROUP; member++) {
            const ShortTile *row = rows->next_weights + rows->next->used_rows[from + member];
            prefetch_to_l2((*row)[0]);
            prefetch_to_l2((*row)[1]);
        }
}

// The clamped accumulators of the positions from `first` to `end`, a multiple of POSITION_GROUP.
static void find_clamped(ShortTile *clamped, const TileRows *rows, int first, int end) {
    if (rows->may_overflow) {
        for (int i = first; i < end; i++)
            sum_wide(&clamped[i - first], rows, i);
        return;
    }
    for (int i = first; i < end; i += POSITION_GROUP, clamped += POSITION_GROUP) {
        prefetch_next_rows(rows, i);
        ShortTile sums[POSITION_GROUP];
        sum_piece_rows(sums, rows, i);
        UNROLLED for (int member = 0; member < POSITION_GROUP; member++) {
            if (rows->set_rows)
                add_set_rows(sums[member], rows, i + member);
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
                clamped[member][0][v] = clamp_shorts(sums[member][0][v], rows->ceiling);
                clamped[member][1][v] = clamp_shorts(sums[member][1][v], rows->ceiling);
            }
        }
    }
}

// Add one tile's terms to the outputs of a network with one hidden layer.
INLINE void add_outputs(Floats *restrict outputs, const ShortTile *clamped, int count,
                        const float *restrict weights, ActivationForm form) {
    for (int i = 0; i < count; i++) {
        Floats total = outputs[i];
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            const Quad quad = quad_of(clamped[i][0][v], clamped[i][1][v]);
            UNROLLED for (int part = 0; part < 2 * input_strips(form); part++) {
                const Floats weight = load(weights + column_of(v, part / 2, part % 2));
                total = multiply_add(input_of(quad, part / 2, part % 2, form), weight, total);
            }
        }
        outputs[i] = total;
    }
}

// Store a position's inputs of the first dense layer.
INLINE void store_inputs(float *inputs, const ShortTile *clamped, ActivationForm form) {
    UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
        const Quad quad = quad_of((*clamped)[0][v], (*clamped)[1][v]);
        UNROLLED for (int part = 0; part < 2 * input_strips(form); part++) store(
            inputs + column_of(v, part / 2, part % 2), input_of(quad, part / 2, part % 2, form));
    }
}

static float sum_of(const float *inputs, size_t count) {
    Floats total = {0};
    for (size_t j = 0; j < count; j += LANES)
        total += load(inputs + j);
    return sum_of_lanes(total);
}

// Add a tile's terms to the first dense layer's sums. Returns the sum of its inputs, if the
// loss has a penalty for them.
INLINE float forward_tile(const Workspace *space, int number, const TileRows *rows, int tile,
                          int side, ActivationForm form) {
    const BlockResult *result = &space->results[number];
    const size_t width = input_strips(form) * STRIP_COLUMNS, outputs = space->outputs;
    ShortStrip *kept = space->kernel->training ? clamped_of(space, tile, number, side) : NULL;
    const int strips = kept_strips(space->kernel);
    float *sums = first_sums_of(space, number);
    ShortTile chunk[HEAD_BATCH + 2 * POSITION_GROUP];
    _Alignas(CACHE_LINE) float inputs[HEAD_BATCH * TILE_COLUMNS];
    float total = 0;

    for (int each = 0; each < result->batch_count; each++) {
        const HeadBatch batch = result->batches[each];
        const int skipped = batch.first % POSITION_GROUP, end = batch.first + batch.size;
        find_clamped(chunk, rows, batch.first - skipped,
                     (end + POSITION_GROUP - 1) / POSITION_GROUP * POSITION_GROUP);
        const ShortTile *clamped = chunk + skipped;
        const float *weights =
            space->first_transposed + first_layer_start(space, tile, side, batch.head);
        if (kept)
            keep(kept + batch.first * strips, strips, clamped, batch.size);
        if (outputs == 1) {
            add_outputs((Floats *)sums + batch.first, clamped, batch.size, weights, form);
            continue;
        }
        for (int i = 0; i < batch.size; i++)
            store_inputs(inputs + i * width, &clamped[i], form);
        if (space->step.l1)
            total += sum_of(inputs, batch.size * width);
        memset(inputs + batch.size * width, 0,
               (rows_of_sums(batch) - batch.size) * width * sizeof(float));
        multiply((Product){batch.size, (int)width, space->step.dense[0].outputs,
                           .start = {sums, outputs, 1}, .left = {inputs, width, 1},
                           .right = {weights, outputs, 1}, .sum = sums, .sum_step = outputs});
        sums += rows_of_sums(batch) * outputs;
    }
    return total;
}

static void mark_used(const Workspace *space, uint32_t row) {
    if (!__atomic_load_n(&space->kernel->is_used[row], __ATOMIC_RELAXED))
        __atomic_store_n(&space->kernel->is_used[row], true, __ATOMIC_RELAXED);
}

// The part of TileRows that is the same for all tiles. A block's last position has the most pieces.
static TileRows list_side(const Workspace *space, int number, int side) {
    const StokerInt16Step *kernel = space->kernel;
    const BlockResult *result = &space->results[number];
    const Block *block = &result->block;
    TileRows rows = {block, &block->perspectives[side], .ceiling = (int16_t)kernel->factor};
    int64_t bound = kernel->largest_bias + block->active[block->size - 1] * kernel->largest_piece;
    for (int i = 0; i < rows.perspective->lists->groups * ROW_GROUP; i++)
        mark_used(space, rows.perspective->used_rows[i]);
    if (kernel->set_count) {
        bound += (int64_t)list_set_rows(space, number, side) * kernel->largest_in_sets;
        rows.set_starts = result->set_starts[side];
        rows.set_rows = set_rows_of(space, number, side);
        for (uint32_t entry = 0; entry < rows.set_starts[BLOCK]; entry++)
            mark_used(space, rows.set_rows[entry]);
    }
    rows.may_overflow = bound > INT16_MAX;
    return rows;
}

// Tile by tile through all of a task's blocks, so that a tile's rows are fetched from memory once.
INLINE void forward_tiles(const Workspace *space, int first, int end, TileRows *sides,
                          ActivationForm form) {
    const int count = 2 * (end - first);
    for (int tile = 0; tile < space->tiles; tile++)
        for (int each = 0; each < count; each++) {
            const int number = first + each / 2, next_tile = each + 1 < count ? tile : tile + 1;
            TileRows *rows = &sides[each];
            rows->weights = packed_tile(space, tile);
            rows->bias = rows->weights + bias_row(&space->step);
            rows->next = sides[(each + 1) % count].perspective;
            rows->next_weights = packed_tile(space, next_tile % space->tiles);
            space->results[number].sum_of_inputs +=
                forward_tile(space, number, rows, tile, each % 2, form);
        }
}

static void start_sums(const Workspace *space, int number) {
    const size_t outputs = space->outputs;
    float *sums = first_sums_of(space, number);
    for (HeadBatch batch = {0}; next_head_batch(&space->results[number].block, &batch);)
        for (int i = 0; i < rows_of_sums(batch); i++, sums += outputs)
            memcpy(sums, space->step.dense[0].bias + batch.head * outputs, outputs * sizeof(float));
}

// The norms bound the accumulators' deltas, and so decide their units: see deltas.h.
static void note_norm(BlockResult *result, int head, const float *deltas, int count) {
    double squares = 0;
    for (int j = 0; j < count; j++)
        squares += (double)deltas[j] * deltas[j];
    const float norm = (float)sqrt(squares);
    if (norm > result->largest_norm[head])
        result->largest_norm[head] = norm;
}

static void finish_one_layer(const Workspace *space, int number) {
    BlockResult *result = &space->results[number];
    Block *block = &result->block;
    for (int i = 0; i < block->size; i++) {
        const int head = block->head[i];
        const float output = sum_of_lanes(load(first_sums_of(space, number) + i * LANES)) +
                             space->kernel->biases[0].weight[head];
        const float gradient = add_loss(&space->step, block->position[i], output, &block->loss_sum);
        block->output_gradient[i] = gradient;
        if (fabsf(gradient) > result->largest_norm[head])
            result->largest_norm[head] = fabsf(gradient);
    }
}

static void clear_dense_gradients(const StokerStep *step, int copy) {
    for (int depth = 0; depth < step->depth; depth++) {
        const StokerDense *layer = &step->dense[depth];
        const size_t biases = step->heads * padded(layer->outputs);
        const size_t weights = depth > 0 ? biases * padded(layer->inputs) : 0;
        memset(layer->bias_gradient + copy * biases, 0, biases * sizeof(float));
        memset(layer->weight_gradient + copy * weights, 0, weights * sizeof(float));
    }
}

static void finish_deep(const Workspace *space, int number) {
    const StokerStep *step = &space->step;
    BlockResult *result = &space->results[number];
    DenseSpace dense = space->dense;
    dense.copy = number;
    dense.sums[0] = first_sums_of(space, number);
    if (space->kernel->training)
        clear_dense_gradients(step, number);
    if (step->l1) // no activation is negative, so the penalty is a sum
        result->block.loss_sum = result->sum_of_inputs * activation_unit(space->kernel) * step->l1 /
                                 step->dense[0].inputs;
    for (HeadBatch batch = {0}; next_head_batch(&result->block, &batch);) {
        forward_later_layers(step, &dense, &result->block, batch);
        if (space->kernel->training) {
            backward_later_layers(step, &dense, batch);
            for (int i = 0; i < batch.size; i++)
                note_norm(result, batch.head, sums_of(step, &dense, 0, i), step->dense[0].outputs);
        }
        dense.sums[0] += rows_of_sums(batch) * space->outputs;
    }
}

// The bias has a term from each position, and a feature one for each time that it is listed.
static int most_terms(const Workspace *space, int number, int side) {
    const Block *block = &space->results[number].block;
    const RowLists *lists = block->perspectives[side].lists;
    const int of_pieces = lists->groups ? lists->length[0] : 0; // the longest list comes first
    return at_least(at_least(block->size, of_pieces), most_set_terms(space, number, side));
}

// Returns false if a position is not valid.
static bool list_block(const Workspace *space, int number, TileRows sides[2]) {
    const StokerStep *step = &space->step;
    BlockResult *result = &space->results[number];
    const int size = at_most(step->size - number * BLOCK, BLOCK);
    SortEntry *entries = space->order + number * BLOCK, order[BLOCK];
    if (!uses_kings(step))
        list_positions(step, number * BLOCK, number * BLOCK + size, entries);
    sort_by_active(entries, size, order);
    result->invalid = fill_block(&result->block, step, order, size);
    if (result->invalid >= 0)
        return false;
    list_by_row(&result->block, step, space->cursors);
    result->batch_count = 0;
    for (HeadBatch batch = {0}; next_head_batch(&result->block, &batch);)
        result->batches[result->batch_count++] = batch;
    for (int side = 0; side < 2; side++)
        sides[side] = list_side(space, number, side);
    result->most_terms = most_terms(space, number, 0) + most_terms(space, number, 1);
    memset(result->largest_norm, 0, sizeof result->largest_norm);
    result->sum_of_inputs = 0;
    if (is_deep(step))
        start_sums(space, number);
    else
        memset(first_sums_of(space, number), 0, size * sizeof(Floats));
    return result->invalid < 0;
}

void forward_blocks(const Workspace *space, int first, int end) {
    TileRows sides[2 * MAX_SPAN];
    for (int number = first; number < end; number++)
        if (!list_block(space, number, &sides[2 * (number - first)]))
            return;
    WITH_CONSTANT_FORM(space->kernel, forward_tiles, space, first, end, sides);
    for (int number = first; number < end; number++)
        (is_deep(&space->step) ? finish_deep : finish_one_layer)(space, number);
}
