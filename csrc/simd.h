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
#else
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++)
        sum += v[lane];
    return sum;
#endif
}
