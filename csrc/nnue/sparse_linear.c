// SparseLinear, of any size, on weights in PyTorch's own layout.
#include <math.h>
#include <stdlib.h>

#include "nnue/kernels_api.h"
#include "simd.h"

enum {
    PANEL = 8,                                // vectors summed at once
    CHUNK_FLOATS = 128 * 1024,                // of deltas, which should stay in L2
    CHUNK_ENTRIES = 64 * 1024,                // of indices, likewise
    COLUMN_STEP = CACHE_LINE / sizeof(float), // threads don't share a line
};

// Rows of `width` floats, `stride` apart.
typedef struct {
    const float *start;
    size_t stride;
    int width;
} Table;

INLINE void add_panel(float *sum, Table table, int column, const int32_t *rows, int count,
                      int vectors) {
    Floats sums[PANEL];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = load(sum + column + v * LANES);
    for (int i = 0; i < count; i++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] +=
            load(table.start + rows[i] * table.stride + column + v * LANES);
    UNROLLED for (int v = 0; v < vectors; v++) store(sum + column + v * LANES, sums[v]);
}

static void add_rows(float *sum, Table table, const int32_t *rows, int count) {
    int column = 0;
    for (; column + PANEL * LANES <= table.width; column += PANEL * LANES)
        add_panel(sum, table, column, rows, count, PANEL);
    for (; column + LANES <= table.width; column += LANES)
        add_panel(sum, table, column, rows, count, 1);
    for (; column < table.width; column++)
        for (int i = 0; i < count; i++)
            sum[column] += table.start[rows[i] * table.stride + column];
}

static void activate_in_place(float *values, int count, StokerActivation activation) {
    for (int i = 0; i < count; i++) {
        const float positive = values[i] < 0 ? 0 : values[i];
        const float clamped = positive > activation.ceiling ? activation.ceiling : positive;
        values[i] = activation.squared ? clamped * clamped : clamped;
    }
}

bool stoker_layer_forward(const StokerLayer *layer, const float *weight, const float *bias,
                          int thread) {
    const Table weights = {weight, layer->out_features, layer->out_features};
    int32_t *rows = malloc((layer->slots + 1) * sizeof *rows);
    if (!rows)
        return false;
    const int64_t end = layer->size * (thread + 1) / layer->threads;
    for (int64_t sample = layer->size * thread / layer->threads; sample < end; sample++) {
        int count = 0;
        for (int slot = 0; slot < layer->slots; slot++) {
            rows[count] = layer->indices[sample * layer->slots + slot];
            count += rows[count] >= 0;
        }
        float *output = layer->output + sample * layer->out_features;
        memcpy(output, bias, layer->out_features * sizeof *output);
        add_rows(output, weights, rows, count);
        if (layer->activated)
            activate_in_place(output, layer->out_features, layer->activation);
    }
    free(rows);
    return true;
}

// The gradient before the activation, from the output and the gradient after it.
static void find_deltas(float *restrict deltas, const StokerLayer *layer, const float *output,
                        const float *gradient, int count) {
    const float ceiling = layer->activation.ceiling; // 1 or infinity, so it is its own square
    if (!layer->activated)
        memcpy(deltas, gradient, count * sizeof *deltas);
    else if (layer->activation.squared)
        for (int i = 0; i < count; i++)
            deltas[i] = gradient[i] * (output[i] < ceiling ? 2 * sqrtf(output[i]) : 0);
    else
        for (int i = 0; i < count; i++)
            deltas[i] = gradient[i] * (((output[i] > 0) & (output[i] < ceiling)) ? 1.0f : 0.0f);
}

// The samples of a chunk, grouped by the features that they hold.
typedef struct {
    int32_t *ends;     // [in_features]: where a feature's samples end; zero between chunks
    int32_t *features; // those in use, in the order of their samples
    int32_t *samples;
    int used;
} Groups;

static void group_by_feature(Groups *groups, const int32_t *indices, int size, int slots) {
    int used = 0;
    for (int entry = 0; entry < size * slots; entry++)
        if (indices[entry] >= 0) {
            groups->features[used] = indices[entry];
            used += groups->ends[indices[entry]]++ == 0;
        }
    for (int i = 0, start = 0; i < used; i++) {
        const int count = groups->ends[groups->features[i]];
        groups->ends[groups->features[i]] = start;
        start += count;
    }
    for (int sample = 0; sample < size; sample++)
        for (int entry = sample * slots; entry < (sample + 1) * slots; entry++)
            if (indices[entry] >= 0)
                groups->samples[groups->ends[indices[entry]]++] = sample;
    groups->used = used;
}

static void add_by_feature(float *gradient, size_t stride, Table deltas, Groups *groups) {
    for (int i = 0, start = 0; i < groups->used; i++) {
        const int feature = groups->features[i], end = groups->ends[feature];
        add_rows(gradient + feature * stride, deltas, groups->samples + start, end - start);
        groups->ends[feature] = 0;
        start = end;
    }
}

static int first_column(const StokerLayer *layer, int thread) {
    const int64_t steps = (layer->out_features + COLUMN_STEP - 1) / COLUMN_STEP;
    const int column = (int)(steps * thread / layer->threads * COLUMN_STEP);
    return column < layer->out_features ? column : layer->out_features;
}

static int chunk_size(int width, int slots) {
    const int by_deltas = CHUNK_FLOATS / width, by_indices = CHUNK_ENTRIES / (slots + 1);
    return 1 + (by_deltas < by_indices ? by_deltas : by_indices);
}

// A thread takes some columns of every row, so that no two threads' results need adding.
bool stoker_layer_backward(const StokerLayer *layer, const float *output_gradient,
                           float *weight_gradient, float *bias_gradient, int thread) {
    const int column = first_column(layer, thread),
              width = first_column(layer, thread + 1) - column;
    if (width == 0)
        return true;
    const size_t chunk = chunk_size(width, layer->slots), entries = chunk * layer->slots + 1;
    int32_t *lists = calloc(layer->in_features + 2 * entries, sizeof *lists);
    char *memory = malloc(chunk * width * sizeof(float) + CACHE_LINE);
    const bool allocated = lists && memory;
    for (int64_t first = 0; allocated && first < layer->size; first += chunk) {
        const int size =
            (int)(layer->size - first < (int64_t)chunk ? layer->size - first : (int64_t)chunk);
        float *deltas = (float *)(memory + -(uintptr_t)memory % CACHE_LINE);
        for (int sample = 0; sample < size; sample++) {
            const size_t at = (first + sample) * layer->out_features + column;
            find_deltas(deltas + sample * width, layer, layer->output + at, output_gradient + at,
                        width);
            for (int i = 0; i < width; i++)
                bias_gradient[column + i] += deltas[sample * width + i];
        }
        Groups groups = {lists + 2 * entries, lists, lists + entries, 0};
        group_by_feature(&groups, layer->indices + first * layer->slots, size, layer->slots);
        add_by_feature(weight_gradient + column, layer->out_features, (Table){deltas, width, width},
                       &groups);
    }
    free(lists);
    free(memory);
    return allocated;
}
