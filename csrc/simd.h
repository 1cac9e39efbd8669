// A float vector as wide as this build's registers. The arithmetic operators work on it directly.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define CACHE_LINE 64
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16") // so that an array indexed by the loop stays in registers
#define VECTORISED _Pragma("GCC unroll 1") // gcc would unroll a short loop first, into scalar code

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES))); // a comparison gives -1 or 0

// Neither address needs to be aligned.
INLINE Floats load(const float *from) {
    Floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, Floats v) { memcpy(to, &v, sizeof v); }

INLINE Floats broadcast(float x) { return x - (Floats){0}; }

INLINE Floats choose(Ints condition, Floats yes, Floats no) {
    return (Floats)((condition & (Ints)yes) | (~condition & (Ints)no));
}

// `value` in the lanes where a < b, and zero in the others.
INLINE Floats where_less(Floats a, Floats b, Floats value) {
#if defined(__AVX512F__)
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), value);
#else
    return (Floats)((a < b) & (Ints)value);
#endif
}

// Both give NaN where `b` is NaN.
#if defined(__AVX512F__)
INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
#elif defined(__AVX2__)
INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#elif defined(__x86_64__)
INLINE Floats minimum(Floats a, Floats b) { return _mm_min_ps(a, b); }
INLINE Floats maximum(Floats a, Floats b) { return _mm_max_ps(a, b); }
#elif defined(__aarch64__)
INLINE Floats minimum(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
#else
INLINE Floats minimum(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return choose(a > b, a, b); }
#endif

// a*b + c, rounded once where the processor can. ISO C mode never fuses the two by itself.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE float sum_of_lanes(Floats v) {
#if defined(__AVX512F__)
    return _mm512_reduce_add_ps(v);
#elif defined(__AVX2__)
    const __m128 halves = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    const __m128 quarters = halves + _mm_movehl_ps(halves, halves);
    return quarters[0] + quarters[1];
#else
    return (v[0] + v[2]) + (v[1] + v[3]);
#endif
}
