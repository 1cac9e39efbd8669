// A chess position, and as much of the rules as it takes to replay a recorded game.
#pragma once

#include "chess/attacks.h"

#define MAX_PIECES 32
#define NO_PLY -1
#define NO_MOVE 0

// A description of what is wrong with a record, in words that follow "found", or NULL.
typedef const char *Fault;

typedef struct {
    Bitboard ours, theirs; // of the side to move, and of the other
    Bitboard type[3];      // the three bits of each piece's type
    Bitboard castling;     // the rooks that may still castle
    Bitboard en_passant;   // the square on which a capturing pawn would land, if any
    int side, ply, clock;
} Position;

// Laid out as in viriformat. To castle, the king moves to its own rook's square.
typedef unsigned Move;
enum { ORDINARY, EN_PASSANT, CASTLING, PROMOTION };

INLINE Move make_move(int from, int to, int kind, int promotion) {
    return (Move)(from | to << 6 | (promotion - KNIGHT) << 12 | kind << 14);
}

INLINE int origin(Move move) { return move & 63; }
INLINE int destination(Move move) { return move >> 6 & 63; }
INLINE int promoted_type(Move move) { return KNIGHT + (move >> 12 & 3); }
INLINE int kind_of(Move move) { return (int)(move >> 14); }

INLINE Bitboard occupied(const Position *p) { return p->ours | p->theirs; }
INLINE Bitboard pawns(const Position *p) {
    return occupied(p) & ~(p->type[0] | p->type[1] | p->type[2]);
}
INLINE Bitboard knights(const Position *p) { return p->type[0] & ~(p->type[1] | p->type[2]); }
INLINE Bitboard bishops(const Position *p) { return p->type[1] & ~p->type[0]; }
INLINE Bitboard rooks(const Position *p) { return p->type[1] & p->type[0]; }
INLINE Bitboard queens(const Position *p) { return p->type[2] & ~p->type[0]; }
INLINE Bitboard kings(const Position *p) { return p->type[2] & p->type[0]; }

INLINE int type_on(const Position *p, int square) {
    return (int)((p->type[0] >> square & 1) | (p->type[1] >> square & 1) << 1 |
                 (p->type[2] >> square & 1) << 2);
}

INLINE void set_type(Position *p, int square, int type) {
    for (int i = 0; i < 3; i++)
        p->type[i] = (p->type[i] & ~bit(square)) | (Bitboard)(type >> i & 1) << square;
}

INLINE void set_sides(Position *p, Bitboard all, Bitboard black, int side) {
    p->side = side;
    p->theirs = black ^ (all & all_if(side));
    p->ours = all ^ p->theirs;
}

// Real files have full-move number 0, which stands for 1.
INLINE int ply_of(int full_move, int side) { return 2 * (full_move ? full_move - 1 : 0) + side; }

INLINE Bitboard en_passant_rank(int side) { return rank_of(side == WHITE ? 40 : 16); }

INLINE Fault king_fault(const Position *p) {
    bool one_each = is_one_bit(kings(p) & p->ours) && is_one_bit(kings(p) & p->theirs);
    return one_each ? NULL : "a board without exactly one king a side";
}

INLINE Fault board_fault(const Position *p) {
    if (king_fault(p))
        return king_fault(p);
    return pawns(p) & BACK_RANKS ? "a pawn on the first or last rank" : NULL;
}

// Their bishops, rooks and queens that would attack our king with these squares occupied.
INLINE Bitboard sliding_checkers(const Position *p, Bitboard blockers) {
    int king = lowest_bit(kings(p) & p->ours);
    return p->theirs & ((bishop_attacks(king, blockers) & (bishops(p) | queens(p))) |
                        (rook_attacks(king, blockers) & (rooks(p) | queens(p))));
}

INLINE bool in_check(const Position *p) {
    int king = lowest_bit(kings(p) & p->ours);
    Bitboard near = (PAWN_ATTACKS[p->side][king] & pawns(p)) | (KNIGHT_ATTACKS[king] & knights(p));
    return (near & p->theirs) | sliding_checkers(p, occupied(p));
}

INLINE Bitboard pawn_destinations(const Position *p, int from) {
    Bitboard empty = ~occupied(p);
    int forward = 8 - 16 * p->side;
    Bitboard one_step = bit(from + forward) & empty;
    Bitboard two_steps = (one_step << 8 | one_step >> 8) & rank_of(24 + 8 * p->side) & empty &
                         all_if(from >> 3 == 1 + 5 * p->side);
    return one_step | two_steps | (PAWN_ATTACKS[p->side][from] & (p->theirs | p->en_passant));
}

// Where our piece on `from` can go, castling aside, and ignoring pins and checks.
INLINE Bitboard destinations(const Position *p, int from) {
    switch (type_on(p, from)) {
    case PAWN:
        return pawn_destinations(p, from);
    case KNIGHT:
        return KNIGHT_ATTACKS[from] & ~p->ours;
    case BISHOP:
        return bishop_attacks(from, occupied(p)) & ~p->ours;
    case ROOK:
        return rook_attacks(from, occupied(p)) & ~p->ours;
    case QUEEN:
        return (bishop_attacks(from, occupied(p)) | rook_attacks(from, occupied(p))) & ~p->ours;
    default:
        return KING_ATTACKS[from] & ~p->ours;
    }
}

INLINE int castled_king(Move move) {
    return (origin(move) & 56) + (destination(move) > origin(move) ? 6 : 2);
}
INLINE int castled_rook(Move move) {
    return (origin(move) & 56) + (destination(move) > origin(move) ? 5 : 3);
}

INLINE bool can_castle(const Position *p, Move move) {
    Bitboard home = p->ours & back_rank(p->side);
    Bitboard king = bit(origin(move)) & kings(p) & home;
    Bitboard rook = bit(destination(move)) & rooks(p) & home;
    Bitboard arrivals = bit(castled_king(move)) | bit(castled_rook(move));
    return king && rook && !(arrivals & (occupied(p) ^ king ^ rook));
}

// Whether the piece moves that way. Playing such a move keeps `board_fault` at NULL.
INLINE bool can_play(const Position *p, Move move) {
    int from = origin(move), kind = kind_of(move);
    Bitboard to = bit(destination(move));
    if (UNLIKELY(kind == CASTLING))
        return can_castle(p, move);
    if (UNLIKELY(!(p->ours & bit(from))))
        return false;
    bool is_pawn = pawns(p) & bit(from);
    if (UNLIKELY(kind == EN_PASSANT))
        return is_pawn &&
               (to & PAWN_ATTACKS[p->side][from] & en_passant_rank(p->side) & ~occupied(p)) &&
               (bit(destination(move) ^ 8) & pawns(p) & p->theirs);
    Bitboard barred = kings(p) | (p->en_passant & all_if(is_pawn));
    bool promotes = to & BACK_RANKS & all_if(is_pawn);
    return (to & destinations(p, from) & ~barred) && promotes == (kind == PROMOTION);
}

// Binpack's move numbering depends on this exact rule: a pinned pawn gives no target.
INLINE bool can_take_en_passant(const Position *p, int target) {
    Bitboard takers = PAWN_ATTACKS[!p->side][target] & pawns(p) & p->ours;
    for (; takers; takers &= takers - 1) {
        Bitboard after = occupied(p) ^ bit(lowest_bit(takers)) ^ bit(target ^ 8) ^ bit(target);
        if (!sliding_checkers(p, after))
            return true;
    }
    return false;
}

INLINE void move_piece(Position *p, int from, int to) {
    Bitboard both = bit(from) | bit(to);
    for (int i = 0; i < 3; i++)
        p->type[i] = (p->type[i] & ~both) | (p->type[i] >> from & 1) << to;
    p->ours ^= both;
    p->theirs &= ~both;
}

// In Chess960 either piece may land where the other stood, so both are lifted first.
INLINE void castle(Position *p, Move move) {
    set_type(p, origin(move), 0);
    set_type(p, destination(move), 0);
    set_type(p, castled_king(move), KING);
    set_type(p, castled_rook(move), ROOK);
    p->ours ^= bit(origin(move)) | bit(destination(move));
    p->ours |= bit(castled_king(move)) | bit(castled_rook(move));
}

INLINE void play(Position *p, Move move) {
    int from = origin(move), to = destination(move), kind = kind_of(move);
    Bitboard pawn = pawns(p) & bit(from);
    p->clock = (p->clock + 1) & (int)all_if(!(pawn | (p->theirs & bit(to))));
    if (p->castling)
        p->castling &= ~(bit(from) | bit(to) | (p->ours & all_if(kings(p) & bit(from))));
    if (UNLIKELY(kind == CASTLING))
        castle(p, move);
    else
        move_piece(p, from, to);
    if (UNLIKELY(kind == EN_PASSANT))
        p->theirs ^= bit(to ^ 8);
    if (UNLIKELY(kind == PROMOTION))
        set_type(p, to, promoted_type(move));

    Bitboard moved = p->ours;
    p->ours = p->theirs;
    p->theirs = moved;
    p->side ^= 1;
    p->ply++;
    p->en_passant = 0;
    if (UNLIKELY((pawn << 16 | pawn >> 16) & bit(to)) && can_take_en_passant(p, to ^ 8))
        p->en_passant = bit(to ^ 8);
}
