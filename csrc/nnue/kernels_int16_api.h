// The fused step with the feature transformer in 16-bit integers: see int16/workspace.h.
#pragma once

#include "nnue/kernels_api.h"

#define STOKER_MAX_SETS 10

// A float32 parameter as the network holds it. Each phase below says what else it needs.
typedef struct {
    size_t size;
    float *weight, *gradient, *exp_avg, *exp_avg_sq;
    float low, high; // of each weight, with the factoriser added
} StokerParameter;

typedef enum { SET_THREATS, SET_PAWN_PAIRS, SET_GIVEN } StokerSetKind;

// A feature set beside the piece-squares.
typedef struct {
    StokerParameter table; // [rows][hidden]
    int rows, slots;
    StokerSetKind kind;
    uint8_t targets[6];     // of threats
    const int32_t *indices; // if given: [size][2][slots], each below `rows`, or negative as padding
} StokerFeatureSet;

// One step of AdamW, with the bias corrections folded into `step_size` and `correction`.
typedef struct {
    float decay, beta1, beta2, share1, share2; // a share is one less its beta
    float step_size, correction, eps;
} StokerAdamWFactors;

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
    PHASE_LIST_SETS,     // the positions of each row of the feature sets, if there are any
    PHASE_BACKWARD,      // the gradients, those of the tables and the bias in integers
    PHASE_MERGE,         // add up the integers' copies, which only several threads have
    PHASE_UNPACK_LAYERS, // store the gradients of the bias and the dense layers
    PHASE_UNPACK_TABLES, // store those of the tables
    PHASE_UPDATE,        // or else step and clip all parameters, and round the tables
} StokerPhase;

typedef struct {
    // The architecture, the batch and the threads, with a `divisor` of 1: the mean is taken last.
    // Its weights and gradients are not used, and of `dense` only the sizes and the activations.
    StokerStep step;
    int factor;                               // the integer for 1.0
    StokerParameter pieces, factoriser, bias; // a missing factoriser has no size
    int set_count;
    StokerFeatureSet sets[STOKER_MAX_SETS];
    StokerParameter weights[STOKER_MAX_DENSE], biases[STOKER_MAX_DENSE]; // of the dense layers
    bool training;
    StokerAdamWFactors adamw;

    // The rounded tables, aligned to 64 bytes, and the largest magnitudes in them. A table with a
    // weight that doesn't fit 16 bits has a larger one, and must not be used.
    int16_t *packed;
    int largest_piece, largest_in_sets, largest_bias;

    StokerSummary summary;
    // For each of `stoker_int16_rows`: whether the batch lists it, and whether it is known to have
    // no moments, which must start as false.
    uint8_t *is_used, *has_no_moments;
    int used_count;
    int32_t *sums; // the gradients of those rows, once merged
    size_t sum_count;
    int64_t *output_sums; // and those of the output layer, if that is the whole head
    size_t output_sum_count;

    StokerPhase phase;
    int next_thread, next_task;
} StokerInt16Step;

STOKER_API int stoker_int16_rows(const StokerInt16Step *kernel);
STOKER_API size_t stoker_int16_packed_bytes(const StokerInt16Step *kernel);
STOKER_API size_t stoker_int16_workspace_bytes(const StokerInt16Step *kernel);

// Before PHASE_LIST_SETS or PHASE_BACKWARD, once `is_used` is final.
STOKER_API void stoker_int16_place_rows(StokerInt16Step *kernel);

// For each phase in turn, call the first, and then the second on one or more threads. They take
// tasks as they come free, and no result depends on which thread took which.
STOKER_API void stoker_int16_begin(StokerInt16Step *kernel, StokerPhase phase);
STOKER_API void stoker_int16_work(void *kernel);

// After PHASE_FORWARD, fill in `summary`. Returns the index of a position whose features are not
// valid, or else -1.
STOKER_API int stoker_int16_summarise(StokerInt16Step *kernel, double *loss_sum);
