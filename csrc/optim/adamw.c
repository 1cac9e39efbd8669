// A block is read, stepped and written while it is in the L1 cache, so a step crosses
// main memory once.
#include "optim/adamw_api.h"

#include "optim/halves.h"
#include "optim/lanes.h"

// optim/moments.py and optim/step.py give the reasons for these.
enum { BLOCK = 256, MAX_M_CODE = 127, MAX_R_CODE = 255 };
#define MIN_M_SCALE 0x1p-80f
#define GRADIENT_LIMIT 0x1p63f
#define INDEX_STRIDE 0xc13fa9a9u
#define CODE_STRIDE 0x9e3779b9u
#define WEIGHT_STRIDE 0x6a09e667u

enum { VECTORS = BLOCK / LANES, PREFETCH_DISTANCE = 2 * BLOCK };

typedef union {
    float at[BLOCK];
    Floats vectors[VECTORS];
} Block;

typedef union {
    int32_t at[BLOCK];
    Ints vectors[VECTORS];
} Codes;

// Where a block lies in its record. Only a record's last block can be short.
typedef struct {
    int64_t first;
    int size;
} Span;

INLINE uint32_t first_noise(const StokerAdamwUpdate *update, Span span, uint32_t step_stride) {
    const uint32_t index = (uint32_t)(update->start + span.first);
    return index * INDEX_STRIDE + update->coefficients.step * step_stride;
}

INLINE int64_t width_of(int32_t type) { return type == STOKER_FLOAT32 ? 4 : 2; }

INLINE uint16_t half_at(const char *halves, int index) {
    uint16_t half;
    memcpy(&half, halves + 2 * index, sizeof half);
    return half;
}

// A whole block of floats: the tensor's own if it has them, or else a copy, padded with zeros.
INLINE float *read_floats(const void *tensor, int32_t type, Span span, Block *copy) {
    const char *from = (const char *)tensor + span.first * width_of(type);
    if (type == STOKER_FLOAT32 && span.size == BLOCK && (uintptr_t)from % sizeof(float) == 0)
        return (float *)from;
    if (type == STOKER_FLOAT32)
        memcpy(copy->at, from, span.size * sizeof(float));
    else if (type == STOKER_BFLOAT16)
        for (int i = 0; i < span.size; i++)
            copy->at[i] = from_bfloat16(half_at(from, i));
    else
        for (int i = 0; i < span.size; i++)
            copy->at[i] = from_float16(half_at(from, i));
    memset(copy->at + span.size, 0, (BLOCK - span.size) * sizeof(float));
    return copy->at;
}

INLINE void write_floats(void *tensor, int32_t type, Span span, const float *from, uint32_t noise) {
    char *to = (char *)tensor + span.first * width_of(type);
    if (type == STOKER_FLOAT32) {
        if (to != (const char *)from)
            memcpy(to, from, span.size * sizeof(float));
        return;
    }
    uint16_t halves[BLOCK];
    if (type == STOKER_BFLOAT16)
        for (int i = 0; i < span.size; i++, noise += INDEX_STRIDE)
            halves[i] = to_bfloat16(from[i], noise);
    else
        for (int i = 0; i < span.size; i++, noise += INDEX_STRIDE)
            halves[i] = to_float16(from[i], noise);
    memcpy(to, halves, span.size * sizeof *halves);
}

typedef struct {
    Floats m, v, r;
} Moments;

// Step one vector of weights, and return its new moments.
INLINE Moments advance(StokerAdamwCoefficients c, float *weights, Floats g, Floats m, Floats v) {
    const Floats nan_or_zero = g - g; // NaN where the gradient is not finite
    g = (Floats)((Ints)g & (absolute(g) < GRADIENT_LIMIT));
    m = multiply_add(broadcast(c.beta1), m, c.m_gain * g);
    v = multiply_add(broadcast(c.beta2), v, c.v_gain * g * g);
    const Floats r = square_root(v);
    const Floats decayed = c.decay * (load(weights) - nan_or_zero);
    store(weights, multiply_add(broadcast(-c.step_size), m / (r + c.eps), decayed));
    return (Moments){m, v, r};
}

INLINE void step_float32(const StokerAdamwUpdate *update, Span span, float *weights,
                         const float *gradient) {
    const StokerAdamwCoefficients c = update->coefficients;
    Block m_copy, v_copy;
    float *m = read_floats(update->m, STOKER_FLOAT32, span, &m_copy);
    float *v = read_floats(update->v, STOKER_FLOAT32, span, &v_copy);
    for (int i = 0; i < span.size; i += LANES) {
        const Moments new = advance(c, weights + i, load(gradient + i), load(m + i), load(v + i));
        store(m + i, new.m);
        store(v + i, new.v);
    }
    write_floats(update->m, STOKER_FLOAT32, span, m, 0);
    write_floats(update->v, STOKER_FLOAT32, span, v, 0);
}

// A whole block of codes: the state's own, or else a copy, padded with zeros.
INLINE const char *read_codes(const void *codes, Span span, char copy[BLOCK]) {
    const char *from = (const char *)codes + span.first;
    return span.size == BLOCK ? from : memcpy(memset(copy, 0, BLOCK), from, span.size);
}

// Codes are narrowed in a loop of their own, which compilers vectorise well.
INLINE void write_codes(void *codes, Span span, const Codes *from) {
    uint8_t *bytes = (uint8_t *)codes + span.first;
    for (int i = 0; i < span.size; i++)
        bytes[i] = (uint8_t)from->at[i];
}

// Encoding reads no new memory, so the blocks ahead are fetched meanwhile. Those may lie past the
// tensor's end, where an address is harmless but a pointer would be undefined.
INLINE void prefetch(const StokerAdamwUpdate *update, int64_t index) {
    const uintptr_t weights = (uintptr_t)update->weights, gradient = (uintptr_t)update->gradient;
    __builtin_prefetch((const void *)(weights + index * width_of(update->weight_type)));
    __builtin_prefetch((const void *)(gradient + index * width_of(update->gradient_type)));
    __builtin_prefetch((const void *)((uintptr_t)update->m + index));
    __builtin_prefetch((const void *)((uintptr_t)update->v + index));
}

// The magnitude of the code for `x`, which is not negative. `factor` is max_code^2 / scale.
INLINE Floats code_of(Floats x, float factor, Floats dither, float max_code) {
    return minimum(square_root(x * factor) + dither, broadcast(max_code));
}

INLINE void encode(const StokerAdamwUpdate *update, Span span, const Block *m, const Block *r) {
    const float m_scale = update->m_scales[span.first / BLOCK];
    const float r_scale = update->r_scales[span.first / BLOCK];
    const float m_factor = m_scale > 0 ? MAX_M_CODE * MAX_M_CODE / m_scale : 0;
    const float r_factor = r_scale > 0 ? MAX_R_CODE * MAX_R_CODE / r_scale : 0;
    Bits noise = lane_numbers() * INDEX_STRIDE + first_noise(update, span, CODE_STRIDE);
    Codes m_codes, r_codes;
    for (int i = 0; i < VECTORS; i++, noise += LANES * INDEX_STRIDE) {
        prefetch(update, span.first + PREFETCH_DISTANCE + i * LANES);
        const Floats dither = to_floats((Ints)(noise >> 8)) * 0x1p-24f;
        const Floats m_code = code_of(absolute(m->vectors[i]), m_factor, dither, MAX_M_CODE);
        const Floats r_code = code_of(r->vectors[i], r_factor, dither, MAX_R_CODE);
        const Floats min_r_code = (Floats)((r->vectors[i] > 0) & (Ints)broadcast(1));
        m_codes.vectors[i] = truncated(with_sign_of(m->vectors[i], m_code));
        r_codes.vectors[i] = truncated(maximum(r_code, min_r_code));
    }
    write_codes(update->m, span, &m_codes);
    write_codes(update->v, span, &r_codes);
}

INLINE void step_8bit(const StokerAdamwUpdate *update, Span span, float *weights,
                      const float *gradient) {
    const StokerAdamwCoefficients c = update->coefficients;
    float *m_scale = update->m_scales + span.first / BLOCK;
    float *r_scale = update->r_scales + span.first / BLOCK;
    const float m_unit = *m_scale * (1.0f / (MAX_M_CODE * MAX_M_CODE));
    const float r_unit = *r_scale * (1.0f / (MAX_R_CODE * MAX_R_CODE));
    char m_copy[BLOCK], r_copy[BLOCK];
    const char *m_codes = read_codes(update->m, span, m_copy);
    const char *r_codes = read_codes(update->v, span, r_copy);
    Block m, r;
    Floats largest_m = {0}, largest_r = {0};
    for (int i = 0; i < VECTORS; i++) {
        const Floats m_code = to_floats(load_bytes(m_codes + i * LANES, true));
        const Floats r_code = to_floats(load_bytes(r_codes + i * LANES, false));
        const Floats old_m = m_code * absolute(m_code) * m_unit, old_r = r_code * r_code * r_unit;
        const Moments new =
            advance(c, weights + i * LANES, load(gradient + i * LANES), old_m, old_r * old_r);
        m.vectors[i] = new.m;
        r.vectors[i] = new.r;
        largest_m = maximum(largest_m, absolute(new.m));
        largest_r = maximum(largest_r, new.r);
    }
    const float new_m_scale = largest_lane(largest_m);
    *m_scale = new_m_scale < MIN_M_SCALE ? 0 : new_m_scale;
    *r_scale = largest_lane(largest_r);
    encode(update, span, &m, &r);
}

INLINE void step_block(const StokerAdamwUpdate *update, Span span) {
    Block weights_copy, gradient_copy;
    float *weights = read_floats(update->weights, update->weight_type, span, &weights_copy);
    const float *gradient =
        read_floats(update->gradient, update->gradient_type, span, &gradient_copy);
    if (update->m_scales)
        step_8bit(update, span, weights, gradient);
    else
        step_float32(update, span, weights, gradient);
    const uint32_t noise = first_noise(update, span, WEIGHT_STRIDE);
    write_floats(update->weights, update->weight_type, span, weights, noise);
}

void stoker_adamw_step(const StokerAdamwUpdate *updates, int64_t count, int64_t begin,
                       int64_t end) {
    for (const StokerAdamwUpdate *update = updates; update < updates + count; update++) {
        int64_t first = begin > update->first_block ? (begin - update->first_block) * BLOCK : 0;
        const int64_t limit = (end - update->first_block) * BLOCK;
        const int64_t stop = limit < update->size ? limit : update->size;
        // Two calls, so that whole blocks get code in which the size is a constant.
        for (; first + BLOCK <= stop; first += BLOCK)
            step_block(update, (Span){first, BLOCK});
        if (first < stop)
            step_block(update, (Span){first, (int)(stop - first)});
    }
}
