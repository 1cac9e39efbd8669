#include "nnue/int16/adamw.h"

// The moments of an unused row decay for ever, and subnormal floats are slow.
#define NEGLIGIBLE 0x1p-110f

enum { WEIGHT, MEAN, SQUARE, GRADIENT, SHARED, ARRAYS };

INLINE void prefetch_line(Upcoming ahead, size_t j) {
    if (j % STRIP)
        return;
    UNROLLED for (int each = 0; each < 3; each++) if (ahead.arrays[each])
        prefetch_to_l2(ahead.arrays[each] + j);
    if (ahead.gradient)
        prefetch_to_l2(ahead.gradient + j / TILE_COLUMNS * ahead.tile_step + j % TILE_COLUMNS);
}

// Returns bits that are zero only if the new moments are.
INLINE Ints step_vector(StokerAdamWFactors adamw, float low, float high, float *const *arrays,
                        size_t j, bool has_moments) {
    Floats weight = load(arrays[WEIGHT] + j) * adamw.decay, mean = {0}, square = {0};
    if (has_moments) {
        const Floats gradient = load(arrays[GRADIENT] + j), negligible = broadcast(NEGLIGIBLE);
        mean = load(arrays[MEAN] + j) * adamw.beta1 + gradient * adamw.share1;
        square = load(arrays[SQUARE] + j) * adamw.beta2 + gradient * gradient * adamw.share2;
        mean = choose(absolute(mean) < negligible, broadcast(0), mean);
        square = choose(square < negligible, broadcast(0), square);
        store(arrays[MEAN] + j, mean);
        store(arrays[SQUARE] + j, square);
        weight -= mean * adamw.step_size / (square_root(square) * adamw.correction + adamw.eps);
    }
    const Floats shared = arrays[SHARED] ? load(arrays[SHARED] + j) : broadcast(0);
    store(arrays[WEIGHT] + j, minimum(high - shared, maximum(low - shared, weight)));
    return (Ints)mean | (Ints)square;
}

INLINE bool step_range(StokerAdamWFactors adamw, const StokerParameter *parameter, size_t start,
                       size_t count, const float *gradient, const float *shared, Upcoming ahead,
                       bool has_moments) {
    const float low = parameter->low, high = parameter->high;
    float *const arrays[ARRAYS] = {parameter->weight + start, parameter->exp_avg + start,
                                   parameter->exp_avg_sq + start, (float *)gradient,
                                   (float *)shared};
    Ints moments = {0};
    size_t j = 0;
    for (; j + LANES <= count; j += LANES) {
        prefetch_line(ahead, j);
        moments |= step_vector(adamw, low, high, arrays, j, has_moments);
    }
    if (j < count) {
        float rest[ARRAYS][LANES] = {0}, *padded_arrays[ARRAYS];
        for (int each = 0; each < ARRAYS; each++) {
            padded_arrays[each] = rest[each];
            if (arrays[each])
                memcpy(rest[each], arrays[each] + j, (count - j) * sizeof(float));
        }
        moments |= step_vector(adamw, low, high, padded_arrays, 0, has_moments);
        for (int each = WEIGHT; each <= SQUARE; each++)
            memcpy(arrays[each] + j, rest[each], (count - j) * sizeof(float));
    }
    const Ints zeros = {0};
    return memcmp(&moments, &zeros, sizeof zeros) != 0;
}

bool step_weights(StokerAdamWFactors adamw, const StokerParameter *parameter, size_t start,
                  size_t count, const float *gradient, const float *shared, Upcoming ahead) {
    return step_range(adamw, parameter, start, count, gradient, shared, ahead, true);
}

void decay_weights(StokerAdamWFactors adamw, const StokerParameter *parameter, size_t start,
                   size_t count, const float *shared, Upcoming ahead) {
    step_range(adamw, parameter, start, count, NULL, shared, ahead, false);
}

int parameter_task_count(const StokerInt16Step *kernel) {
    return 2 * dense_count(&kernel->step) + 1;
}

void update_parameter(const StokerInt16Step *kernel, int task) {
    const int layers = dense_count(&kernel->step);
    const StokerParameter *parameter = task < layers       ? &kernel->weights[task]
                                       : task < 2 * layers ? &kernel->biases[task - layers]
                                                           : &kernel->bias;
    step_weights(kernel->adamw, parameter, 0, parameter->size, parameter->gradient, NULL,
                 (Upcoming){0});
}
