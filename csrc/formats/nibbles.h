// The piece list of every binary format: 16 bytes, with a 4-bit code for each occupied square.
#pragma once

#include "chess/position.h"

#define NIBBLE_ONES UINT64_C(0x1111111111111111)

// Entry i holds bit i of every code: at the piece's index in the list, or on its square.
typedef struct {
    uint64_t bit[4];
} Planes;

INLINE int code_at(const uint8_t list[16], int index) {
    return list[index / 2] >> index % 2 * 4 & 15;
}

#ifdef __AVX2__
INLINE Planes planes_by_place(const uint8_t list[16]) {
    __m256i pairs = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)list));
    __m256i codes = _mm256_or_si256(pairs, _mm256_slli_epi16(pairs, 4));
    Planes planes;
    for (int i = 0; i < 4; i++)
        planes.bit[i] = (uint32_t)_mm256_movemask_epi8(_mm256_slli_epi16(codes, 7 - i));
    return planes;
}
#else
INLINE uint64_t every_fourth_bit(uint64_t x) {
    x &= NIBBLE_ONES;
    x = (x | x >> 3) & 0x0303030303030303;
    x = (x | x >> 6) & 0x000f000f000f000f;
    return x * 0x0001001001001000 >> 48;
}

INLINE Planes planes_by_place(const uint8_t list[16]) {
    uint64_t low = read_u64(list), high = read_u64(list + 8);
    Planes planes;
    for (int i = 0; i < 4; i++)
        planes.bit[i] = every_fourth_bit(low >> i) | every_fourth_bit(high >> i) << 16;
    return planes;
}
#endif

// These two need `squares` to have at most MAX_PIECES bits.
INLINE Planes unpack_pieces(Bitboard squares, const uint8_t list[16]) {
    Planes planes = {{0}};
#ifdef __BMI2__
    Planes by_place = planes_by_place(list);
    for (int i = 0; i < 4; i++)
        planes.bit[i] = _pdep_u64(by_place.bit[i], squares);
#else
    for (int place = 0; squares; place++, squares &= squares - 1)
        for (int i = 0; i < 4; i++)
            planes.bit[i] |= squares & -squares & all_if(code_at(list, place) >> i & 1);
#endif
    return planes;
}

INLINE void pack_pieces(Bitboard squares, Planes planes, uint8_t list[16]) {
    uint64_t low = 0, high = 0;
#ifdef __BMI2__
    for (int i = 0; i < 4; i++) {
        uint64_t by_place = _pext_u64(planes.bit[i], squares);
        low |= _pdep_u64(by_place, NIBBLE_ONES << i);
        high |= _pdep_u64(by_place >> 16, NIBBLE_ONES << i);
    }
#else
    for (; squares; squares ^= bit(highest_bit(squares))) {
        high = high << 4 | low >> 60;
        low <<= 4;
        for (int i = 0; i < 4; i++)
            low |= (planes.bit[i] >> highest_bit(squares) & 1) << i;
    }
#endif
    memcpy(list, &low, 8);
    memcpy(list + 8, &high, 8);
}
