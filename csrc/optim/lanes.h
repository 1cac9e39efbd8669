// The vector operations that the optimizer needs beyond those of simd.h.
#pragma once

#include <math.h>

#include "simd.h"

typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints truncated(Floats x) { return __builtin_convertvector(x, Ints); }
INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

INLINE Floats with_sign_of(Floats sign, Floats magnitude) {
    return (Floats)(((Ints)sign & INT32_MIN) | (Ints)magnitude);
}

INLINE Bits lane_numbers(void) {
    Bits numbers = {0};
    for (uint32_t lane = 0; lane < LANES; lane++)
        numbers[lane] = lane;
    return numbers;
}

// No lane may be negative or NaN: the others are ordered as their bits are.
INLINE float largest_lane(Floats x) {
    int32_t lanes[LANES], largest = 0;
    memcpy(lanes, &x, sizeof lanes);
#pragma GCC unroll 1 // a loop is vectorised, but not once it is unrolled
    for (int lane = 0; lane < LANES; lane++)
        largest = lanes[lane] > largest ? lanes[lane] : largest;
    return ((Floats)(Ints){largest})[0];
}

INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
    return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(x);
#elif defined(__x86_64__)
    return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
    return vsqrtq_f32(x);
#else
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = sqrtf(x[lane]);
    return x;
#endif
}
