// The vector operations that the optimizer needs beyond those of simd.h.
#pragma once

#include <math.h>
#include <stdbool.h>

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

// No lane may be negative or NaN, so that the lanes can be compared as integers.
INLINE float largest_lane(Floats x) {
    int32_t lanes[LANES], largest = 0;
    memcpy(lanes, &x, sizeof lanes);
    VECTORISED
    for (int lane = 0; lane < LANES; lane++)
        largest = lanes[lane] > largest ? lanes[lane] : largest;
    return ((Floats)(Ints){largest})[0];
}

// A byte for each lane.
INLINE Ints load_bytes(const void *from, bool is_signed) {
#if defined(__AVX512F__)
    const __m128i bytes = _mm_loadu_si128(from);
    return (Ints)(is_signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(__AVX2__)
    const __m128i bytes = _mm_loadl_epi64(from);
    return (Ints)(is_signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#elif defined(__x86_64__)
    int32_t word;
    memcpy(&word, from, sizeof word);
    const __m128i twice = _mm_unpacklo_epi8(_mm_cvtsi32_si128(word), _mm_cvtsi32_si128(word));
    const Bits four_times = (Bits)_mm_unpacklo_epi16(twice, twice);
    return is_signed ? (Ints)four_times >> 24 : (Ints)(four_times >> 24);
#else
    uint32_t word; // little-endian
    memcpy(&word, from, sizeof word);
    const Bits at_the_top = word << (Bits){24, 16, 8, 0};
    return is_signed ? (Ints)at_the_top >> 24 : (Ints)(at_the_top >> 24);
#endif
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
