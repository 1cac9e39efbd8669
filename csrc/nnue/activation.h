// The feature transformer's activation, and its slope.
#pragma once

#include <stdbool.h>

#include "simd.h"

// An activation is a clamp, squared or not, so the clamped value is enough to find its slope.
// A pass is compiled once for each pair of flags.
typedef struct {
    bool squared, pairwise;
    float ceiling;
} ActivationForm;

INLINE Floats clamp(Floats x, float ceiling) {
    return minimum(broadcast(ceiling), maximum(broadcast(0), x));
}

INLINE Floats activate(Floats clamped, bool squared) {
    return squared ? clamped * clamped : clamped;
}

// The gradient before the activation from the one after it, without a square's factor of two.
INLINE Floats unscaled_delta(Floats gradient, Floats clamped, ActivationForm form) {
    const Floats ceiling = broadcast(form.ceiling);
    if (form.squared)
        return where_less(clamped, ceiling, gradient * clamped);
    return where_less(clamped, ceiling, where_less(broadcast(0), clamped, gradient));
}

INLINE Floats delta_of(Floats gradient, Floats clamped, ActivationForm form) {
    return unscaled_delta(form.squared ? gradient + gradient : gradient, clamped, form);
}
