// An activation is a clamp and then perhaps a square. The clamped value is enough for its slope.
#pragma once

#include <stdbool.h>

#include "simd.h"

// The hidden layer's form. A pass is compiled once for each pair of flags.
typedef struct {
    bool squared, pairwise;
    float ceiling;
} Form;

INLINE Floats clamp(Floats x, float ceiling) {
    return minimum(broadcast(ceiling), maximum(broadcast(0), x));
}

INLINE Floats activate(Floats clamped, bool squared) {
    return squared ? clamped * clamped : clamped;
}

// The gradient before the activation from the one after it, but for a square's factor of two.
INLINE Floats through_activation(Floats gradient, Floats clamped, Form form) {
    const Floats ceiling = broadcast(form.ceiling);
    if (form.squared)
        return where_less(clamped, ceiling, gradient * clamped);
    return where_less(clamped, ceiling, where_less(broadcast(0), clamped, gradient));
}

INLINE Floats before_activation(Floats gradient, Floats clamped, Form form) {
    return through_activation(form.squared ? gradient + gradient : gradient, clamped, form);
}
