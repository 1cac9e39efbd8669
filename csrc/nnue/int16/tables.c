// The feature transformer's tables, between float32 rows and integer tiles, and their optimizer.
//
// A task is a few rows of a feature set, or a few piece-squares with their rows in all king buckets
// and in the factoriser. In PHASE_UPDATE a row is read from memory once: its gradient is unpacked,
// AdamW steps it, and it is clipped and rounded for the next step.
#include "nnue/int16/workspace.h"

enum { FEATURES_IN_A_TASK = 16, SET_ROWS_IN_A_TASK = 128, TOO_LARGE = INT16_MAX + 1 };

typedef double Doubles __attribute__((vector_size(8 * LANES)));

// For each index from `first` to `end`, `buckets` rows of a table, which lie `features` apart.
typedef struct {
    const StokerTable *table, *factoriser; // the latter may be null
    int first_row;                         // of the table, in the tiles
    int first, end, buckets, features;
} Rows;

static int tasks_of(const StokerTable *set) {
    return (set->rows + SET_ROWS_IN_A_TASK - 1) / SET_ROWS_IN_A_TASK;
}

int table_task_count(const StokerInt16Step *kernel) {
    int count = kernel->step.features / FEATURES_IN_A_TASK;
    for (int set = 0; set < kernel->set_count; set++)
        count += tasks_of(&kernel->sets[set].table);
    return count;
}

static Rows rows_of(const StokerInt16Step *kernel, int task) {
    const StokerStep *step = &kernel->step;
    if (task < step->features / FEATURES_IN_A_TASK)
        return (Rows){&kernel->pieces,
                      kernel->factoriser.rows ? &kernel->factoriser : NULL,
                      0,
                      task * FEATURES_IN_A_TASK,
                      (task + 1) * FEATURES_IN_A_TASK,
                      step->input_buckets,
                      step->features};
    task -= step->features / FEATURES_IN_A_TASK;
    const StokerFeatureSet *set = kernel->sets;
    int first_row = first_set_row(step);
    for (; task >= tasks_of(&set->table); set++) {
        task -= tasks_of(&set->table);
        first_row += set->table.rows;
    }
    const int first = task * SET_ROWS_IN_A_TASK, end = first + SET_ROWS_IN_A_TASK;
    return (Rows){
        &set->table,    NULL, first_row, first, end < set->table.rows ? end : set->table.rows, 1,
        set->table.rows};
}

// A strip of a row, padded with zeros.
INLINE void load_strip(Floats *strip, const float *row, Columns columns) {
    if (columns.count == STRIP_COLUMNS) {
        UNROLLED for (int v = 0; v < 2 * STRIP_VECTORS; v++) strip[v] =
            load(row + columns.first + v * LANES);
        return;
    }
    float part[STRIP_COLUMNS] = {0};
    memcpy(part, row + columns.first, columns.count * sizeof(float));
    UNROLLED for (int v = 0; v < 2 * STRIP_VECTORS; v++) strip[v] = load(part + v * LANES);
}

INLINE void store_strip(float *row, Columns columns, const Floats *strip) {
    float part[STRIP_COLUMNS], *whole = columns.count == STRIP_COLUMNS ? row + columns.first : part;
    UNROLLED for (int v = 0; v < 2 * STRIP_VECTORS; v++) store(whole + v * LANES, strip[v]);
    if (whole == part)
        memcpy(row + columns.first, part, columns.count * sizeof(float));
}

// As an export rounds: the exact product, and a half away from zero.
INLINE Ints quantised(Floats weights, int factor) {
    const Doubles halves = __builtin_convertvector(with_sign_of(weights, broadcast(0.5f)), Doubles);
    return __builtin_convertvector(
        __builtin_convertvector(weights, Doubles) * (double)factor + halves, Ints);
}

// `largest` follows the magnitudes by their bits, among which a NaN is the largest of all.
static void pack_row(const Workspace *space, int row, const float *weights, const float *shared,
                     Ints *largest) {
    const int factor = space->kernel->factor;
    Ints most = *largest;
    for (int strip = 0; strip < 2; strip++)
        for (int tile = 0; tile < space->tiles; tile++) {
            const Columns columns = columns_of(&space->step, tile, strip);
            Floats values[2 * STRIP_VECTORS], added[2 * STRIP_VECTORS] = {0};
            load_strip(values, weights, columns);
            if (shared)
                load_strip(added, shared, columns);
            Ints integers[2 * STRIP_VECTORS];
            UNROLLED for (int v = 0; v < 2 * STRIP_VECTORS; v++) {
                const Floats sum = values[v] + added[v];
                const Ints magnitude = (Ints)absolute(sum);
                most = (Ints)choose(magnitude > most, (Floats)magnitude, (Floats)most);
                integers[v] = quantised(sum, factor);
            }
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
                store_past_cache(&packed_tile(space, tile)[row][strip][v],
                                 join_halves(integers[2 * v], integers[2 * v + 1]));
        }
    *largest = most;
}

// Raise `*largest` to the largest integer that was packed.
static void report_largest(int *largest, Ints magnitudes, int factor) {
    const double scaled = (double)largest_lane((Floats)magnitudes) * factor + 0.5;
    const int found = scaled < TOO_LARGE ? (int)scaled : TOO_LARGE;
    int known = __atomic_load_n(largest, __ATOMIC_RELAXED);
    while (found > known && !__atomic_compare_exchange_n(largest, &known, found, true,
                                                         __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        ;
    finish_stores_past_cache();
}

static int *largest_of(StokerInt16Step *kernel, Rows rows) {
    return rows.table == &kernel->pieces ? &kernel->largest_piece : &kernel->largest_in_sets;
}

INLINE size_t start_of(const Workspace *space, int index) {
    return (size_t)index * space->step.hidden;
}

static const float *shared_row(const Workspace *space, Rows rows, int feature) {
    return rows.factoriser ? rows.factoriser->weight + start_of(space, feature) : NULL;
}

void pack_tables(StokerInt16Step *kernel, const Workspace *space, int task) {
    const Rows rows = rows_of(kernel, task);
    Ints largest = {0};
    for (int bucket = 0; bucket < rows.buckets; bucket++)
        for (int feature = rows.first; feature < rows.end; feature++) {
            const int index = bucket * rows.features + feature;
            pack_row(space, rows.first_row + index, rows.table->weight + start_of(space, index),
                     shared_row(space, rows, feature), &largest);
        }
    report_largest(largest_of(kernel, rows), largest, kernel->factor);
}

// And the row of zeros, which pads lists.
void pack_bias(StokerInt16Step *kernel, const Workspace *space) {
    const StokerStep *step = &space->step;
    Ints largest = {0};
    pack_row(space, bias_row(step), step->weights.transformer_bias, NULL, &largest);
    kernel->largest_bias = 0;
    report_largest(&kernel->largest_bias, largest, kernel->factor);
    for (int tile = 0; tile < space->tiles; tile++)
        memset(packed_tile(space, tile) + zero_row(step), 0, sizeof(ShortTile));
}

static void unpack_row(const Workspace *space, int row, float *gradient) {
    if (!space->kernel->is_used[row]) {
        memset(gradient, 0, space->step.hidden * sizeof(float));
        return;
    }
    for (int tile = 0; tile < space->tiles; tile++)
        for (int strip = 0; strip < 2; strip++) {
            const float *units = space->units + tile * TILE_COLUMNS + strip * STRIP_COLUMNS;
            const Ints *sums = gradient_tile(space, 0, tile)[space->places[row]][strip];
            Floats values[2 * STRIP_VECTORS];
            UNROLLED for (int v = 0; v < 2 * STRIP_VECTORS; v++) values[v] =
                to_floats(sums[v]) * load(units + v * LANES);
            store_strip(gradient, columns_of(&space->step, tile, strip), values);
        }
}

void unpack_bias(const Workspace *space) {
    unpack_row(space, bias_row(&space->step), space->step.gradients.transformer_bias);
}

// Unpack a feature's gradient in each bucket, `distance` floats apart, and their sum if wanted.
static void unpack_feature(const Workspace *space, Rows rows, int feature, float *gradients,
                           size_t distance, float *restrict sum) {
    if (sum)
        memset(sum, 0, space->step.hidden * sizeof(float));
    for (int bucket = 0; bucket < rows.buckets; bucket++, gradients += distance) {
        const int row = rows.first_row + bucket * rows.features + feature;
        unpack_row(space, row, gradients);
        if (sum && space->kernel->is_used[row])
            for (int j = 0; j < space->step.hidden; j++)
                sum[j] += gradients[j];
    }
}

void unpack_tables(const Workspace *space, int task) {
    const Rows rows = rows_of(space->kernel, task);
    for (int feature = rows.first; feature < rows.end; feature++) {
        const size_t start = start_of(space, feature);
        unpack_feature(space, rows, feature, rows.table->gradient + start,
                       start_of(space, rows.features),
                       rows.factoriser ? rows.factoriser->gradient + start : NULL);
    }
}

// The moments of an unused row decay for ever, and subnormal floats are slow.
#define NEGLIGIBLE 0x1p-110f

INLINE void step_vector(StokerTableStep adamw, Floats gradient, float *weight, float *exp_avg,
                        float *exp_avg_sq, Floats low, Floats high) {
    const Floats negligible = broadcast(NEGLIGIBLE);
    Floats mean = load(exp_avg) * adamw.beta1 + gradient * adamw.share1;
    Floats square = load(exp_avg_sq) * adamw.beta2 + gradient * gradient * adamw.share2;
    mean = choose(absolute(mean) < negligible, broadcast(0), mean);
    square = choose(square < negligible, broadcast(0), square);
    store(exp_avg, mean);
    store(exp_avg_sq, square);
    const Floats denominator = square_root(square) * adamw.correction + adamw.eps;
    const Floats stepped = load(weight) * adamw.decay - mean * adamw.step_size / denominator;
    store(weight, minimum(high, maximum(low, stepped)));
}

// AdamW, and the clip, which holds for the sum with `shared`. Meanwhile fetch the row `next`.
static void step_row(const Workspace *space, const StokerTable *table, int index,
                     const float *gradient, const float *shared, int next, int next_row) {
    const StokerTableStep adamw = space->kernel->adamw;
    const size_t start = start_of(space, index);
    const ptrdiff_t ahead = (ptrdiff_t)start_of(space, next) - (ptrdiff_t)start;
    float *weight = table->weight + start, *mean = table->exp_avg + start;
    float *square = table->exp_avg_sq + start;
    const Floats low = broadcast(table->low), high = broadcast(table->high);
    const bool fetches_gradient = next_row >= 0 && space->kernel->is_used[next_row];
    const int hidden = space->step.hidden;
    int j = 0;
    for (; j + LANES <= hidden; j += LANES) {
        if (j % STRIP == 0) {
            prefetch_to_l2(weight + ahead + j);
            prefetch_to_l2(mean + ahead + j);
            prefetch_to_l2(square + ahead + j);
            if (fetches_gradient)
                prefetch_to_l2((const int32_t *)gradient_tile(
                                   space, 0, j / TILE_COLUMNS)[space->places[next_row]] +
                               j % TILE_COLUMNS);
        }
        const Floats added = shared ? load(shared + j) : broadcast(0);
        step_vector(adamw, load(gradient + j), weight + j, mean + j, square + j, low - added,
                    high - added);
    }
    if (j == hidden)
        return;
    float rest[5][LANES] = {0}; // half a vector is left
    const float *arrays[5] = {weight, mean, square, gradient, shared};
    for (int each = 0; each < (shared ? 5 : 4); each++)
        memcpy(rest[each], arrays[each] + j, (hidden - j) * sizeof(float));
    step_vector(adamw, load(rest[3]), rest[0], rest[1], rest[2], low - load(rest[4]),
                high - load(rest[4]));
    for (int each = 0; each < 3; each++)
        memcpy((float *)arrays[each] + j, rest[each], (hidden - j) * sizeof(float));
}

void update_tables(StokerInt16Step *kernel, const Workspace *space, int task) {
    const Rows rows = rows_of(kernel, task);
    float *gradients = space->row_gradients, *sum = gradients + start_of(space, rows.buckets);
    Ints largest = {0};
    for (int feature = rows.first; feature < rows.end; feature++) {
        const int next = feature + 1 < rows.features ? feature + 1 : feature;
        unpack_feature(space, rows, feature, gradients, start_of(space, 1),
                       rows.factoriser ? sum : NULL);
        if (rows.factoriser)
            step_row(space, rows.factoriser, feature, sum, NULL, next, -1);
        const float *shared = shared_row(space, rows, feature);
        for (int bucket = 0; bucket < rows.buckets; bucket++) {
            const int first = bucket * rows.features, index = first + feature;
            const int following = bucket + 1 < rows.buckets ? index + rows.features : next;
            step_row(space, rows.table, index, gradients + start_of(space, bucket), shared,
                     following, rows.first_row + first + next);
            pack_row(space, rows.first_row + index, rows.table->weight + start_of(space, index),
                     shared, &largest);
        }
    }
    report_largest(largest_of(kernel, rows), largest, kernel->factor);
}
