// The feature transformer's tables, between float32 rows and integer tiles, and their optimizer.
//
// A task is a few rows of a feature set, or a few piece-squares with their rows in all king buckets
// and in the factoriser. In PHASE_UPDATE a row is read from memory once: its gradient is unpacked,
// AdamW steps it, and it is clipped and rounded for the next step.
#include "nnue/int16/adamw.h"

enum { FEATURES_IN_A_TASK = 16, SET_ROWS_IN_A_TASK = 128, TOO_LARGE = INT16_MAX + 1 };

typedef double Doubles __attribute__((vector_size(8 * LANES)));

// For each feature from `first` to `end`, `buckets` rows of a table, which lie `features` apart.
typedef struct {
    const StokerParameter *table, *factoriser; // the latter may be null
    int first_row;                             // of the table, in the tiles
    int first, end, buckets, features;
} Rows;

INLINE int index_of(Rows rows, int feature, int bucket) { return bucket * rows.features + feature; }

static int tasks_of(const StokerFeatureSet *set) {
    return groups_of(SET_ROWS_IN_A_TASK, set->rows);
}

int table_task_count(const StokerInt16Step *kernel) {
    int count = kernel->step.features / FEATURES_IN_A_TASK;
    for (int set = 0; set < kernel->set_count; set++)
        count += tasks_of(&kernel->sets[set]);
    return count;
}

static Rows rows_of(const StokerInt16Step *kernel, int task) {
    const StokerStep *step = &kernel->step;
    if (task < step->features / FEATURES_IN_A_TASK)
        return (Rows){.table = &kernel->pieces,
                      .factoriser = kernel->factoriser.size ? &kernel->factoriser : NULL,
                      .first = task * FEATURES_IN_A_TASK,
                      .end = (task + 1) * FEATURES_IN_A_TASK,
                      .buckets = step->input_buckets,
                      .features = step->features};
    task -= step->features / FEATURES_IN_A_TASK;
    const StokerFeatureSet *set = kernel->sets;
    int first_row = first_set_row(step);
    for (; task >= tasks_of(set); set++) {
        task -= tasks_of(set);
        first_row += set->rows;
    }
    const int first = task * SET_ROWS_IN_A_TASK, end = first + SET_ROWS_IN_A_TASK;
    return (Rows){.table = &set->table,
                  .first_row = first_row,
                  .first = first,
                  .end = at_most(end, set->rows),
                  .buckets = 1,
                  .features = set->rows};
}

// A strip of a row, padded with zeros.
INLINE void load_strip(Floats *strip, const float *row, Columns columns) {
    if (columns.count == STRIP_COLUMNS) {
        UNROLLED for (int v = 0; v < 2 * STRIP_VECTORS; v++) {
            strip[v] = load(row + columns.first + v * LANES);
        }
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

INLINE Ints larger(Ints a, Ints b) { return (Ints)choose(a > b, (Floats)a, (Floats)b); }

// `largest` follows the magnitudes by their bits, among which a NaN is the largest of all.
// Unless `exactly`, products are in float32. That rounds alike except where a product ends in .5,
// and then it returns false.
INLINE bool try_pack_row(const Workspace *space, int row, const float *weights, const float *shared,
                         Ints *largest, bool exactly) {
    const int factor = space->kernel->factor, tiles = space->tiles, half = space->step.hidden / 2;
    const size_t tile_step = space->rows;
    Ints most = *largest;
    Floats worst = {0};
    for (int strip = 0; strip < 2; strip++) {
        ShortTile *packed = packed_tile(space, 0) + row;
        for (int tile = 0; tile < tiles; tile++, packed += tile_step) {
            const Columns columns = columns_in(half, tile, strip);
            Floats values[2 * STRIP_VECTORS], added[2 * STRIP_VECTORS];
            load_strip(values, weights, columns);
            if (shared)
                load_strip(added, shared, columns);
            Ints integers[2 * STRIP_VECTORS];
            UNROLLED for (int v = 0; v < 2 * STRIP_VECTORS; v++) {
                const Floats sum = shared ? values[v] + added[v] : values[v];
                const Floats product = sum * (float)factor;
                most = larger((Ints)absolute(sum), most);
                integers[v] = exactly ? quantised(sum, factor) : rounded(product);
                worst = maximum(worst, absolute(product - to_floats(integers[v])));
            }
            prefetch_to_l2(packed[2][strip]);
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
                (*packed)[strip][v] = join_halves(integers[2 * v], integers[2 * v + 1]);
            }
        }
    }
    *largest = most;
    return largest_lane(worst) < 0.5f;
}

static void pack_row(const Workspace *space, int row, const float *weights, const float *shared,
                     Ints *largest) {
    if (!try_pack_row(space, row, weights, shared, largest, false))
        try_pack_row(space, row, weights, shared, largest, true);
}

// Raise `*largest` to the largest integer that was packed.
static void report_largest(int *largest, Ints magnitudes, int factor) {
    const double scaled = (double)largest_lane((Floats)magnitudes) * factor + 0.5;
    const int found = scaled < TOO_LARGE ? (int)scaled : TOO_LARGE;
    int known = __atomic_load_n(largest, __ATOMIC_RELAXED);
    while (found > known && !__atomic_compare_exchange_n(largest, &known, found, true,
                                                         __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        ;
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
            const int index = index_of(rows, feature, bucket);
            pack_row(space, rows.first_row + index, rows.table->weight + start_of(space, index),
                     shared_row(space, rows, feature), &largest);
        }
    report_largest(largest_of(kernel, rows), largest, kernel->factor);
}

// And the row of zeros, which pads lists.
void pack_bias(StokerInt16Step *kernel, const Workspace *space) {
    const StokerStep *step = &space->step;
    Ints largest = {0};
    pack_row(space, bias_row(step), kernel->bias.weight, NULL, &largest);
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
            UNROLLED for (int v = 0; v < 2 * STRIP_VECTORS; v++) {
                values[v] = to_floats(sums[v]) * load(units + v * LANES);
            }
            store_strip(gradient, columns_of(&space->step, tile, strip), values);
        }
}

void unpack_bias(const Workspace *space) {
    unpack_row(space, bias_row(&space->step), space->kernel->bias.gradient);
}

// Unpack a feature's gradient in each bucket, `distance` floats apart, and their sum if wanted.
static void unpack_feature(const Workspace *space, Rows rows, int feature, float *gradients,
                           size_t distance, float *restrict sum) {
    if (sum)
        memset(sum, 0, space->step.hidden * sizeof(float));
    for (int bucket = 0; bucket < rows.buckets; bucket++, gradients += distance) {
        const int row = rows.first_row + index_of(rows, feature, bucket);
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

// An unused row of a large table has often never been used. Then only its weights need to be read.
// The flag is atomic, since the last row of a task looks ahead to the first of another.
INLINE bool is_idle(const Workspace *space, int row) {
    const StokerInt16Step *kernel = space->kernel;
    return __atomic_load_n(&kernel->has_no_moments[row], __ATOMIC_RELAXED) && !kernel->is_used[row];
}

INLINE Upcoming arrays_to_fetch(const StokerParameter *table, size_t start, bool with_moments) {
    if (with_moments)
        return (Upcoming){
            .arrays = {table->weight + start, table->exp_avg + start, table->exp_avg_sq + start}};
    return (Upcoming){.arrays = {table->weight + start}};
}

INLINE int next_feature(Rows rows, int feature) { return at_most(feature + 1, rows.features - 1); }

// What to fetch while a row is stepped: the row that is stepped next, and the gradient of the next
// feature in this bucket.
INLINE Upcoming upcoming(const Workspace *space, Rows rows, int feature, int bucket) {
    const int next = next_feature(rows, feature);
    const int index =
        bucket + 1 < rows.buckets ? index_of(rows, feature, bucket + 1) : index_of(rows, next, 0);
    Upcoming ahead = arrays_to_fetch(rows.table, start_of(space, index),
                                     !is_idle(space, rows.first_row + index));
    const int row = rows.first_row + index_of(rows, next, bucket);
    if (space->kernel->is_used[row]) {
        ahead.gradient = (const int32_t *)gradient_tile(space, 0, 0)[space->places[row]];
        ahead.tile_step = (size_t)space->kernel->used_count * TILE_COLUMNS;
    }
    return ahead;
}

// The factoriser comes first, since the buckets are clipped and rounded with its new weights.
static void update_feature(const Workspace *space, Rows rows, int feature, Ints *largest) {
    const StokerInt16Step *kernel = space->kernel;
    const int hidden = space->step.hidden;
    float *gradients = space->row_gradients, *sum = gradients + start_of(space, rows.buckets);
    unpack_feature(space, rows, feature, gradients, hidden, rows.factoriser ? sum : NULL);
    if (rows.factoriser) {
        const size_t next = start_of(space, next_feature(rows, feature));
        step_weights(kernel->adamw, rows.factoriser, start_of(space, feature), hidden, sum, NULL,
                     arrays_to_fetch(rows.factoriser, next, true));
    }
    const float *shared = shared_row(space, rows, feature);
    for (int bucket = 0; bucket < rows.buckets; bucket++, gradients += hidden) {
        const int index = index_of(rows, feature, bucket), row = rows.first_row + index;
        const size_t start = start_of(space, index);
        const Upcoming ahead = upcoming(space, rows, feature, bucket);
        if (is_idle(space, row)) {
            decay_weights(kernel->adamw, rows.table, start, hidden, shared, ahead);
        } else {
            const bool has_moments =
                step_weights(kernel->adamw, rows.table, start, hidden, gradients, shared, ahead);
            __atomic_store_n(&kernel->has_no_moments[row], !has_moments, __ATOMIC_RELAXED);
        }
        pack_row(space, row, rows.table->weight + start, shared, largest);
    }
}

void update_tables(StokerInt16Step *kernel, const Workspace *space, int task) {
    const Rows rows = rows_of(kernel, task);
    Ints largest = {0};
    for (int feature = rows.first; feature < rows.end; feature++)
        update_feature(space, rows, feature, &largest);
    report_largest(largest_of(kernel, rows), largest, kernel->factor);
}
