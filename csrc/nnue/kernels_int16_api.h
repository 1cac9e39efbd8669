// The fused step with the feature transformer in 16-bit integers: see int16/workspace.h.
#pragma once

#include "nnue/kernels_api.h"

#define STOKER_MAX_SETS 10

// Rows of float32 weights, [rows][hidden]. Each phase below says what else it needs.
typedef struct {
    int rows;
    float *weight, *gradient, *exp_avg, *exp_avg_sq;
    float low, high; // of each weight, with the factoriser added
} StokerTable;

// A feature set beside the piece-squares.
typedef struct {
    StokerTable table;
    int slots, repeats;     // a perspective may list one feature up to `repeats` times
    const int32_t *indices; // [size][2][slots], each below `table.rows`; a negative one is padding
} StokerFeatureSet;

// A dense layer as the network holds it: [heads][outputs][inputs], and [heads][outputs].
typedef struct {
    const float *weight, *bias;
    float *weight_gradient, *bias_gradient;
} StokerLinear;

// One step of AdamW, with the bias corrections folded into `step_size` and `correction`.
typedef struct {
    float decay, beta1, beta2, share1, share2; // a share is one less its beta
    float step_size, correction, eps;
} StokerTableStep;

// What the forward phase finds, and the backward phase needs. If several processes share a batch
// and join their summaries and `is_used`, their sums add up to those of one process.
typedef struct {
    int64_t positions;
    int64_t most_terms;     // that a row's gradient can have
    float largest_norm[32]; // by head, of a position's deltas of the first dense layer's sums
} StokerSummary;

typedef enum {
    PHASE_PACK,          // round the tables' weights, if PHASE_UPDATE has not just done so
    PHASE_PREPARE,       // sort the batch, and pack the bias and the dense layers
    PHASE_FORWARD,       // the outputs and the loss
    PHASE_BACKWARD,      // the tables' gradients, in integers
    PHASE_MERGE,         // add up their copies, which only several threads have
    PHASE_UNPACK_LAYERS, // store the gradients of the bias and the dense layers
    PHASE_UNPACK_TABLES, // store those of the tables
    PHASE_UPDATE,        // or else step, clip and round the tables
} StokerPhase;

typedef struct {
    // The architecture, the batch and the threads, with a `divisor` of 1: the mean is taken last.
    // Of the weights, only the transformer's bias and its gradient are read from here, and of
    // `dense` only the sizes and the activations.
    StokerStep step;
    int factor; // the integer for 1.0
    StokerTable pieces, factoriser;
    int set_count;
    StokerFeatureSet sets[STOKER_MAX_SETS];
    StokerLinear layers[STOKER_MAX_DENSE];
    bool training;
    StokerTableStep adamw;

    // The rounded tables, aligned to 64 bytes, and the largest magnitudes in them. A table with a
    // weight that doesn't fit 16 bits has a larger one, and must not be used.
    int16_t *packed;
    int largest_piece, largest_in_sets, largest_bias;

    StokerSummary summary;
    uint8_t *is_used; // for each of `stoker_int16_rows`, whether the batch lists it
    int used_count;
    int32_t *sums; // the gradients of those rows, once merged
    size_t sum_count;

    StokerPhase phase;
    int next_thread, next_task;
} StokerInt16Step;

STOKER_API int stoker_int16_rows(const StokerInt16Step *kernel);
STOKER_API size_t stoker_int16_packed_bytes(const StokerInt16Step *kernel);
STOKER_API size_t stoker_int16_workspace_bytes(const StokerInt16Step *kernel);

// For each phase in turn, call the first, and then the second on one or more threads. They take
// tasks as they come free, and no result depends on which thread took which.
STOKER_API void stoker_int16_begin(StokerInt16Step *kernel, StokerPhase phase);
STOKER_API void stoker_int16_work(void *kernel);

// After PHASE_FORWARD, fill in `summary`. Returns the index of a position whose features are not
// valid, or else -1.
STOKER_API int stoker_int16_summarise(StokerInt16Step *kernel, double *loss_sum);
