// A vector of 16-bit integers, and the vector operations that it needs beyond those of simd.h.
//
// `Shorts` holds the columns of two consecutive `Floats`: the first in the low half of each 32-bit
// lane, and the second in the high half. So widening and narrowing are shifts, with no shuffle.
#pragma once

#include "optim/lanes.h"

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));

INLINE Ints low_halves(Shorts x) { return (Ints)((Bits)x << 16) >> 16; }
INLINE Ints high_halves(Shorts x) { return (Ints)x >> 16; }

INLINE Shorts join_halves(Ints low, Ints high) {
    return (Shorts)(((Bits)low & UINT16_MAX) | (Bits)high << 16);
}

#if defined(__AVX512F__)
#define X86(operation) _mm512_##operation
typedef __m512i Register;
#elif defined(__AVX2__)
#define X86(operation) _mm256_##operation
typedef __m256i Register;
#elif defined(__x86_64__)
#define X86(operation) _mm_##operation
typedef __m128i Register;
#endif

INLINE Shorts clamp_shorts(Shorts x, int16_t ceiling) {
    const Shorts floors = {0}, ceilings = floors + ceiling;
#if defined(X86)
    return (Shorts)X86(min_epi16)(X86(max_epi16)((Register)x, (Register)floors),
                                  (Register)ceilings);
#elif defined(__aarch64__)
    return vminq_s16(vmaxq_s16(x, floors), ceilings);
#else
    const Shorts is_over = x > ceilings;
    return (x & (x > floors) & ~is_over) | (ceilings & is_over);
#endif
}

// The product of two fractions of 2^15, rounded half up. Neither may be INT16_MIN.
INLINE Shorts multiply_fractions(Shorts a, Shorts b) {
#if defined(__AVX2__)
    return (Shorts)X86(mulhrs_epi16)((Register)a, (Register)b);
#elif defined(__aarch64__)
    return vqrdmulhq_s16(a, b);
#else
    const Ints half = (Ints){0} + (1 << 14);
    return join_halves((low_halves(a) * low_halves(b) + half) >> 15,
                       (high_halves(a) * high_halves(b) + half) >> 15);
#endif
}

// In each 32-bit lane, the sum of its two products.
INLINE Ints dot_pairs(Shorts a, Shorts b) {
#if defined(X86)
    return (Ints)X86(madd_epi16)((Register)a, (Register)b);
#else
    return low_halves(a) * low_halves(b) + high_halves(a) * high_halves(b);
#endif
}

// To the nearest integer, and a half to the even one.
INLINE Ints rounded(Floats x) {
#if defined(X86)
    return (Ints)X86(cvtps_epi32)(x);
#elif defined(__aarch64__)
    return vcvtnq_s32_f32(x);
#else
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = nearbyintf(x[lane]);
    return truncated(x);
#endif
}
