// The network's kernels. Arrays are contiguous, and each thread makes its own call.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "export.h"

// clamp(x, 0, ceiling), squared or not.
typedef struct {
    float ceiling;
    bool squared;
} StokerActivation;

// Parameters, or their gradients. A deep network has StokerDense layers in place of the last two.
typedef struct {
    float *transformer_weight; // [input_buckets * features][hidden]
    float *transformer_bias;   // [hidden]
    float *output_weight;      // [heads][2 perspectives][hidden, or half of it if pairwise]
    float *output_bias;        // [heads]
} StokerParameters;

#define STOKER_MAX_DENSE 9

// clamp(x, floor, ceiling), squared or not. Only a squared one has a floor below 0.
typedef struct {
    float floor, ceiling;
    bool squared;
} StokerDenseActivation;

// How the first dense layer also reaches the output: see `model.skip`.
typedef enum { SKIP_NONE, SKIP_NEURON, SKIP_ADD, SKIP_CONCAT } StokerSkip;

// A dense layer for each head. In memory, `inputs` and `outputs` are both padded with zeros.
typedef struct {
    int inputs, outputs;
    const float *weight;                    // [heads][outputs][inputs]
    const float *transposed;                // [heads][inputs][outputs]
    const float *bias;                      // [heads][outputs]
    float *weight_gradient, *bias_gradient; // each thread adds to a copy of its own
    // The next layer gets each of these of the first `width` outputs, one after the other.
    int width, activation_count;
    StokerDenseActivation activations[2];
} StokerDense;

// The width of a dense layer's inputs or outputs in memory.
STOKER_API int stoker_padded_width(int width);

// One batch through a network: outputs, loss and gradients.
typedef struct {
    int features; // in one bucket: 768, or 704 with merged kings
    int hidden, input_buckets, heads;
    StokerActivation activation;
    bool pairwise;
    // For each square of a perspective's own king: a feature's row is `offset + (index ^ flip)`.
    uint16_t king_offset[64], king_flip[64];
    uint8_t head_of[33]; // by the number of active features
    StokerParameters weights;
    int depth; // the number of dense layers, or 0 for a network with one hidden layer
    StokerDense dense[STOKER_MAX_DENSE];
    StokerSkip skip;

    int size;
    int divisor;               // of the summed loss, for its gradients
    const int16_t *indices[2]; // stm's and nstm's, [size][32], padded at the end with -1
    const float *target;       // [size]
    float power;
    float l1;                  // times the mean of the first dense layer's inputs; 0 if `depth` is
    float win_offset, scaling; // of the win-rate model; 0 and 1 for a sigmoid

    // What other inputs add to the accumulators, [size][2][hidden], and to the outputs, [size],
    // and the gradients of both. Any may be null.
    const float *added_accumulators, *added_outputs;
    float *accumulator_gradients, *output_gradients;

    float *output;              // [size]
    StokerParameters gradients; // of the mean loss; all null if none are wanted

    int threads;
    void *workspace; // aligned to 64 bytes
} StokerStep;

STOKER_API size_t stoker_step_workspace_bytes(const StokerStep *step);

// A step is these three in turn. All threads must finish one before any starts the next.
STOKER_API void stoker_step_pack(const StokerStep *step, int thread);
// Returns the index of a position whose features are not valid, or else -1.
STOKER_API int stoker_step_run(const StokerStep *step, int thread, double *loss_sum);
STOKER_API void stoker_step_unpack(const StokerStep *step, int thread);

// SparseLinear: the output is the activated sum of a bias and of the rows that a sample lists.
typedef struct {
    int in_features, out_features;
    bool activated;
    StokerActivation activation;
    int64_t size;
    int slots;
    const int32_t *indices; // [size][slots], each below in_features; a negative one is padding
    float *output;          // [size][out_features]
    int threads;
} StokerLayer;

// Both return false if memory runs out. Their results don't depend on the number of threads.
STOKER_API bool stoker_layer_forward(const StokerLayer *layer, const float *weight,
                                     const float *bias, int thread);
// Adds to the gradients of the weight and the bias, given that of the output.
STOKER_API bool stoker_layer_backward(const StokerLayer *layer, const float *output_gradient,
                                      float *weight_gradient, float *bias_gradient, int thread);
