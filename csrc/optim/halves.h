// The two 16-bit float types, without branches so that loops over them are vectorised.
#pragma once

#include "simd.h"

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

enum {
    FLOAT16_SIGN = 0x8000,
    FLOAT16_MIN_NORMAL = 0x0400,
    FLOAT16_INFINITY = 0x7c00,
    FLOAT16_NAN = 0x7e00,
    FLOAT16_REBIAS = (127 - 15) << 23, // the difference between the two types' exponent fields
    FLOAT32_INFINITY = 0x7f800000,
};

INLINE float from_bfloat16(uint16_t half) { return float_of((uint32_t)half << 16); }

INLINE float from_float16(uint16_t half) {
    const int32_t magnitude = half & ~FLOAT16_SIGN;
    const uint32_t normal = ((uint32_t)magnitude << 13) + FLOAT16_REBIAS;
    const uint32_t subnormal = bits_of((float)magnitude * 0x1p-24f);
    uint32_t bits = magnitude < FLOAT16_MIN_NORMAL ? subnormal : normal;
    bits |= magnitude >= FLOAT16_INFINITY ? FLOAT32_INFINITY : 0;
    return float_of(bits | (uint32_t)(half & FLOAT16_SIGN) << 16);
}

// Both round stochastically: they add noise to the bits that don't fit, then drop those bits.

INLINE uint16_t to_bfloat16(float x, uint32_t noise) {
    return (uint16_t)((bits_of(x) + (x == x ? noise >> 16 : 0)) >> 16);
}

INLINE uint16_t to_float16(float x, uint32_t noise) {
    const uint32_t magnitude = ((bits_of(x) & INT32_MAX) + (noise >> 19)) >> 13 << 13;
    const int32_t normal = (int32_t)(magnitude >> 13) - (FLOAT16_REBIAS >> 13);
    // Floats next to 0.5 are 2^-24 apart, as float16's subnormals are.
    const int32_t subnormal = (int32_t)(bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f));
    int32_t half = normal < FLOAT16_MIN_NORMAL ? subnormal : normal;
    half = half < FLOAT16_INFINITY ? half : FLOAT16_INFINITY;
    half = x == x ? half : FLOAT16_NAN;
    return (uint16_t)((uint32_t)half | (bits_of(x) >> 16 & FLOAT16_SIGN));
}
