// Chess768 in the fused step: how king buckets and mirroring turn feature indices into rows.
// These are inline because block.c calls them for each position.
#pragma once

#include "nnue/block.h"

enum {
    FEATURES_OF_A_SIDE = 6 * 64,
    BATCH_FEATURES = 2 * FEATURES_OF_A_SIDE,
    OWN_KING = 5 * 64, // the first of its 64 features
};

// Whether rows depend on the king's square, or the kings are merged. If not, each row is just the
// index.
bool uses_kings(const StokerStep *step);

// The square of a perspective's own king. Of several, the lowest counts; with none, h8 does.
INLINE uint8_t king_square(const int16_t *indices) {
    uint16_t square = 63;
    VECTORISED for (int slot = 0; slot < SLOTS; slot++) {
        const uint16_t past_first = (uint16_t)(indices[slot] - OWN_KING);
        square = past_first < square ? past_first : square;
    }
    return (uint8_t)square;
}

INLINE int bucket_of(const StokerStep *step, int king) {
    return step->king_offset[king] / step->features;
}

INLINE void find_rows(uint16_t *restrict rows, const int16_t *indices, const StokerStep *step,
                      int king, uint16_t padding) {
    const uint16_t offset = step->king_offset[king], flip = step->king_flip[king];
    const int16_t features = (int16_t)step->features; // past them is the other king, if merged
    VECTORISED for (int slot = 0; slot < SLOTS; slot++) {
        const int16_t index = indices[slot];
        const int16_t merged = (int16_t)(index < features ? index : index - FEATURES_OF_A_SIDE);
        rows[slot] = index < 0 ? padding : (uint16_t)(offset + (merged ^ flip));
    }
}

// The same piece from the other perspective. Each block is checked against this before it is used.
INLINE uint16_t opposite(uint16_t index) {
    const bool is_ours = index < FEATURES_OF_A_SIDE;
    return (uint16_t)((is_ours ? index + FEATURES_OF_A_SIDE : index - FEATURES_OF_A_SIDE) ^ 56);
}
