// An activation is a clamp and then perhaps a square. The clamped value is enough for its slope.
#pragma once

#include <stdbool.h>

#include "simd.h"

INLINE Floats clamp(Floats x, float ceiling) {
    return minimum(broadcast(ceiling), maximum(broadcast(0), x));
}

INLINE Floats activate(Floats clamped, bool squared) {
    return squared ? clamped * clamped : clamped;
}

// The gradient before the activation from the one after it, but for a square's factor of two.
INLINE Floats through_activation(Floats gradient, Floats clamped, float ceiling, bool squared) {
    if (squared)
        return where_less(clamped, broadcast(ceiling), gradient * clamped);
    return where_less(clamped, broadcast(ceiling), where_less(broadcast(0), clamped, gradient));
}
