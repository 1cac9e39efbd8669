// The squares that a piece attacks. Square 0 is a1, 7 is h1 and 63 is h8.
#pragma once

#include "chess/bits.h"

typedef uint64_t Bitboard;

enum { WHITE, BLACK };
enum { PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING };

#define FILE_A UINT64_C(0x0101010101010101)
#define RANK_1 UINT64_C(0xff)
#define BACK_RANKS (RANK_1 | RANK_1 << 56)

// MOVED shifts a pattern in either direction. NEAR is the files within two of a square's file:
// masking with it removes the squares that wrapped around the board's edge.
#define MOVED(squares, by) (UINT64_C(squares) << ((by) > 0 ? (by) : 0) >> ((by) < 0 ? -(by) : 0))
#define NEAR(s) (FILE_A * (0x1f << s % 8 >> 2 & 0xff))

#define KNIGHT_FROM(s) (MOVED(0xa1100110a, s - 18) & NEAR(s))
#define KING_FROM(s) (MOVED(0x70507, s - 9) & NEAR(s))
#define WHITE_PAWN_FROM(s) (MOVED(0x50000, s - 9) & NEAR(s))
#define BLACK_PAWN_FROM(s) (MOVED(0x5, s - 9) & NEAR(s))
#define RISING_THROUGH(s) MOVED(0x8040201008040201, 8 * (s / 8 - s % 8))
#define FALLING_THROUGH(s) MOVED(0x0102040810204080, 8 * (s / 8 + s % 8 - 7))

static const Bitboard KNIGHT_ATTACKS[64] = {EACH_OF_64(KNIGHT_FROM, 0)};
static const Bitboard KING_ATTACKS[64] = {EACH_OF_64(KING_FROM, 0)};
static const Bitboard PAWN_ATTACKS[2][64] = {{EACH_OF_64(WHITE_PAWN_FROM, 0)},
                                             {EACH_OF_64(BLACK_PAWN_FROM, 0)}};
static const Bitboard DIAGONALS[2][64] = {{EACH_OF_64(RISING_THROUGH, 0)},
                                          {EACH_OF_64(FALLING_THROUGH, 0)}};

INLINE Bitboard file_of(int square) { return FILE_A << (square & 7); }
INLINE Bitboard rank_of(int square) { return RANK_1 << (square & 56); }
INLINE Bitboard back_rank(int side) { return RANK_1 << 56 * side; }

// Subtracting the nearest blocker below from the blockers above borrows through the squares between
// them. This needs no large table, which would push the network's weights out of the cache.
INLINE Bitboard slide(int square, Bitboard line, Bitboard occupied) {
    Bitboard others = line & ~bit(square);
    Bitboard below = others & occupied & bits_below(square);
    Bitboard above = (others & occupied) ^ below;
    return others & (above ^ (above - bit(highest_bit(below | 1))));
}

INLINE Bitboard bishop_attacks(int square, Bitboard occupied) {
    return slide(square, DIAGONALS[0][square], occupied) |
           slide(square, DIAGONALS[1][square], occupied);
}

INLINE Bitboard rook_attacks(int square, Bitboard occupied) {
    return slide(square, file_of(square), occupied) | slide(square, rank_of(square), occupied);
}
