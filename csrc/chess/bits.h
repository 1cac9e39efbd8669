// Counting, finding and mixing bits.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "simd.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "records are read in the host's byte order");

#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

// Initialisers for tables that the compiler computes: f(first), f(first + 1), ...
#define EACH_OF_4(f, first) f((first)), f((first + 1)), f((first + 2)), f((first + 3))
#define EACH_OF_16(f, first)                                                                       \
    EACH_OF_4(f, first), EACH_OF_4(f, first + 4), EACH_OF_4(f, first + 8), EACH_OF_4(f, first + 12)
#define EACH_OF_64(f, first)                                                                       \
    EACH_OF_16(f, first), EACH_OF_16(f, first + 16), EACH_OF_16(f, first + 32),                    \
        EACH_OF_16(f, first + 48)
#define EACH_OF_256(f) EACH_OF_64(f, 0), EACH_OF_64(f, 64), EACH_OF_64(f, 128), EACH_OF_64(f, 192)

INLINE uint64_t bit(int index) { return (uint64_t)1 << index; }
INLINE uint64_t bits_below(int index) { return bit(index) - 1; }
INLINE int count_bits(uint64_t bits) { return __builtin_popcountll(bits); }
INLINE int lowest_bit(uint64_t bits) { return __builtin_ctzll(bits); }
INLINE int highest_bit(uint64_t bits) { return 63 ^ __builtin_clzll(bits); }
INLINE bool is_one_bit(uint64_t bits) { return (bits ^ (bits - 1)) > bits - 1; }

// All ones or all zeros, to choose without a branch that would often be mispredicted.
INLINE uint64_t all_if(bool condition) { return -(uint64_t)condition; }

// The index of set bit number `n`, from 0. There must be one.
INLINE int nth_bit(uint64_t bits, int n) {
#ifdef __BMI2__
    return lowest_bit(_pdep_u64(bit(n), bits));
#else
    while (n--)
        bits &= bits - 1;
    return lowest_bit(bits);
#endif
}

// The finaliser of SplitMix64.
INLINE uint64_t mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

INLINE uint16_t read_u16(const uint8_t *bytes) { return (uint16_t)(bytes[0] | bytes[1] << 8); }

INLINE uint32_t read_u32(const uint8_t *bytes) {
    uint32_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

INLINE uint64_t read_u64(const uint8_t *bytes) {
    uint64_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

INLINE uint64_t hash_bytes(const uint8_t *bytes, size_t size) {
    uint64_t hash = size;
    for (; size >= 8; bytes += 8, size -= 8)
        hash = mix(hash ^ read_u64(bytes));
    while (size--)
        hash = mix(hash ^ *bytes++);
    return hash;
}
