// Chess768 in the fused step: how king buckets and mirroring turn feature indices into rows.
//
// A perspective's context is all that decides a row besides the index: here, the square of its own
// king. These are inline because block.c calls them for each position.
#pragma once

#include "nnue/block.h"

enum {
    CONTEXTS = 64,
    FEATURES_OF_A_SIDE = 6 * 64,
    OWN_KING = 5 * 64, // the first of its 64 features
};

// False if each row is just the index.
bool uses_contexts(const StokerStep *step);

// Of several kings, the one on the lowest square counts; with none, h8 does.
INLINE uint8_t context_of(const int16_t *indices) {
    uint16_t square = 63;
    VECTORISED for (int slot = 0; slot < SLOTS; slot++) {
        const uint16_t past_first = (uint16_t)(indices[slot] - OWN_KING);
        square = past_first < square ? past_first : square;
    }
    return (uint8_t)square;
}

INLINE int bucket_of(const StokerStep *step, int context) {
    return step->king_offset[context] / step->features;
}

INLINE void find_rows(uint16_t *restrict rows, const int16_t *indices, const StokerStep *step,
                      int context, uint16_t padding) {
    const uint16_t offset = step->king_offset[context], flip = step->king_flip[context];
    VECTORISED for (int slot = 0; slot < SLOTS; slot++) rows[slot] =
        indices[slot] < 0 ? padding : (uint16_t)(offset + (indices[slot] ^ flip));
}

// The same piece from the other perspective. Each block is checked against this before it is used.
INLINE uint16_t opposite(uint16_t index) {
    const bool is_ours = index < FEATURES_OF_A_SIDE;
    return (uint16_t)((is_ours ? index + FEATURES_OF_A_SIDE : index - FEATURES_OF_A_SIDE) ^ 56);
}
