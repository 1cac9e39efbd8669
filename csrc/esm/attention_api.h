// Rotary self-attention over packed sequences, forward only.
// The PyTorch reference is in esm/model/attention.py.
#pragma once

#include <stdint.h>

#include "export.h"

#define STOKER_ATTENTION_HEAD_MULTIPLE 4

typedef struct {
    const float *query, *key, *value; // [tokens][heads][head_size]
    float *output;                    // the same
    const float *cos, *sin;           // [longest][head_size / 2]
    const int32_t *lengths;           // [sequences], adding up to tokens
    int32_t sequences, longest, heads;
    int32_t head_size; // a multiple of STOKER_ATTENTION_HEAD_MULTIPLE
} StokerAttention;

// Write one head's part of the output. Returns 0, or -1 if memory ran out.
STOKER_API int stoker_attend(const StokerAttention *attention, int32_t head);
