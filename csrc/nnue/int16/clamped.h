// Clamped accumulators: how they are kept between the phases, and the dense inputs that they give.
#pragma once

#include "nnue/activation.h"
#include "nnue/int16/workspace.h"

enum { KEPT_AHEAD = 2 * HEAD_BATCH }; // positions whose memory is prefetched

// One vector of each strip of a tile, as floats: [strip][low or high half].
typedef struct {
    Floats of[2][2];
} Quad;

// Where `of[strip][half]` of the tile's Quad number `v` starts.
INLINE int column_of(int v, int strip, int half) {
    return strip * STRIP_COLUMNS + (2 * v + half) * LANES;
}

// No value may be negative.
INLINE Quad quad_of(Shorts first, Shorts second) {
    return (Quad){{{to_floats((Ints)first & UINT16_MAX), to_floats(high_halves(first))},
                   {to_floats((Ints)second & UINT16_MAX), to_floats(high_halves(second))}}};
}

// The first dense layer's input. It is a multiple of `activation_unit`, which is left to the
// weights.
INLINE Floats input_of(Quad clamped, int strip, int half, ActivationForm form) {
    const Floats value = activate(clamped.of[strip][half], form.squared);
    return form.pairwise ? value * activate(clamped.of[1][half], form.squared) : value;
}

INLINE int input_strips(ActivationForm form) { return form.pairwise ? 1 : 2; }

// Keep accumulators for the backward phase, in `kept_strips`.
INLINE void keep(ShortStrip *kept, int strips, const ShortTile *clamped, int count) {
    if (strips == 2) {
        memcpy(kept, clamped, count * sizeof *clamped);
        return;
    }
    for (int i = 0; i < count; i++) {
        prefetch_to_l2(kept[i + KEPT_AHEAD]);
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            kept[i][v] = (Shorts)((Bits)clamped[i][0][v] | (Bits)clamped[i][1][v] << 8);
        }
    }
}

// Quad number `v` of position `i`, from what `keep` stored.
INLINE Quad kept_quad(const ShortStrip *kept, int strips, int i, int v) {
    if (strips == 2)
        return quad_of(kept[2 * i][v], kept[2 * i + 1][v]);
    const Bits bytes = (Bits)kept[i][v];
    return (Quad){{{to_floats((Ints)(bytes & 255)), to_floats((Ints)(bytes >> 16 & 255))},
                   {to_floats((Ints)(bytes >> 8 & 255)), to_floats((Ints)(bytes >> 24))}}};
}

// Vector `v` of one of its strips, as integers.
INLINE Shorts kept_shorts(const ShortStrip *kept, int strips, int i, int strip, int v) {
    if (strips == 2)
        return kept[2 * i + strip][v];
    return (Shorts)((UnsignedShorts)kept[i][v] >> 8 * strip) & UINT8_MAX;
}

// Call a pass that is compiled once for each pair of an ActivationForm's flags, its last argument.
#define WITH_CONSTANT_FORM(kernel, pass, ...)                                                      \
    do {                                                                                           \
        const float ceiling = (float)(kernel)->factor;                                             \
        if ((kernel)->step.activation.squared && (kernel)->step.pairwise)                          \
            pass(__VA_ARGS__, (ActivationForm){true, true, ceiling});                              \
        else if ((kernel)->step.activation.squared)                                                \
            pass(__VA_ARGS__, (ActivationForm){true, false, ceiling});                             \
        else if ((kernel)->step.pairwise)                                                          \
            pass(__VA_ARGS__, (ActivationForm){false, true, ceiling});                             \
        else                                                                                       \
            pass(__VA_ARGS__, (ActivationForm){false, false, ceiling});                            \
    } while (false)
