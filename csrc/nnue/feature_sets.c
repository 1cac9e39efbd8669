// Threats and pawn pairs, numbered as docs/nnue-features.md states.
#include "chess/attacks.h"
#include "nnue/feature_sets_api.h"

enum { TYPES = 6, PIECES = 2 * TYPES, PAWN_SQUARES = 48 };

// One board's features. `count` goes on past `slots`.
typedef struct {
    int32_t *indices;
    int slots, count;
} FeatureList;

INLINE void append(FeatureList *list, int32_t index) {
    if (list->count < list->slots)
        list->indices[list->count] = index;
    list->count++;
}

// Pad the list, and return the greater of its count and `longest`.
INLINE int finish(const FeatureList *list, int longest) {
    for (int slot = list->count; slot < list->slots; slot++)
        list->indices[slot] = -1;
    return list->count > longest ? list->count : longest;
}

INLINE Bitboard attacks_of(int piece, int square, Bitboard occupied) {
    switch (piece % TYPES) {
    case PAWN:
        return bit(square) & BACK_RANKS ? 0 : PAWN_ATTACKS[piece / TYPES][square];
    case KNIGHT:
        return KNIGHT_ATTACKS[square];
    case BISHOP:
        return bishop_attacks(square, occupied);
    case ROOK:
        return rook_attacks(square, occupied);
    case QUEEN:
        return bishop_attacks(square, occupied) | rook_attacks(square, occupied);
    default:
        return KING_ATTACKS[square];
    }
}

// An attacker and a victim have a feature for each of the attacker's moves on an empty board.
typedef struct {
    int32_t first[PIECES][PIECES]; // [attacker][victim], or -1 if they have no features
    int32_t moves_before[PIECES][64];
    Bitboard moves[PIECES][64];
} ThreatNumbering;

static void number_threats(ThreatNumbering *numbering, const uint8_t *targets) {
    int32_t next = 0;
    for (int attacker = 0; attacker < PIECES; attacker++) {
        int32_t moves = 0;
        for (int from = 0; from < 64; from++) {
            numbering->moves[attacker][from] = attacks_of(attacker, from, 0);
            numbering->moves_before[attacker][from] = moves;
            moves += count_bits(numbering->moves[attacker][from]);
        }
        for (int victim = 0; victim < PIECES; victim++) {
            const bool counts = targets[attacker % TYPES] >> victim % TYPES & 1;
            numbering->first[attacker][victim] = counts ? next : -1;
            next += counts ? moves : 0;
        }
    }
}

static void list_threats(FeatureList *list, const ThreatNumbering *numbering, const int8_t *board) {
    Bitboard occupied = 0;
    for (int square = 0; square < 64; square++)
        occupied |= (Bitboard)(board[square] >= 0) << square;
    for (Bitboard attackers = occupied; attackers; attackers &= attackers - 1) {
        const int from = lowest_bit(attackers), attacker = board[from];
        for (Bitboard hit = attacks_of(attacker, from, occupied) & occupied; hit; hit &= hit - 1) {
            const int to = lowest_bit(hit), victim = board[to];
            // Two pieces of one type attack each other, and only the higher one's attack counts.
            const bool is_mutual = attacker % TYPES == victim % TYPES &&
                                   !(attacker == victim && attacker % TYPES == PAWN);
            if (numbering->first[attacker][victim] < 0 || (is_mutual && from < to))
                continue;
            append(list, numbering->first[attacker][victim] +
                             numbering->moves_before[attacker][from] +
                             count_bits(numbering->moves[attacker][from] & bits_below(to)));
        }
    }
}

int stoker_threats(const uint8_t *targets, const int8_t *boards, size_t count, int slots,
                   int32_t *indices) {
    ThreatNumbering numbering;
    number_threats(&numbering, targets);
    int longest = 0;
    for (size_t i = 0; i < count; i++) {
        FeatureList list = {indices + i * slots, slots, 0};
        list_threats(&list, &numbering, boards + i * 64);
        longest = finish(&list, longest);
    }
    return longest;
}

static void list_pawn_pairs(FeatureList *list, const int8_t *board) {
    int ids[PAWN_SQUARES + 1], pawns = 0; // in rising order; an id modulo 8 is its pawn's file
    for (int id = 0; id < 2 * PAWN_SQUARES; id++) {
        ids[pawns] = id;
        pawns += board[8 + id % PAWN_SQUARES] == id / PAWN_SQUARES * TYPES + PAWN;
    }
    for (int high = 1; high < pawns; high++)
        for (int low = 0; low < high; low++) {
            const int files_apart = ids[high] % 8 - ids[low] % 8;
            if (-1 <= files_apart && files_apart <= 1)
                append(list, ids[high] * (ids[high] - 1) / 2 + ids[low]);
        }
}

int stoker_pawn_pairs(const int8_t *boards, size_t count, int slots, int32_t *indices) {
    int longest = 0;
    for (size_t i = 0; i < count; i++) {
        FeatureList list = {indices + i * slots, slots, 0};
        list_pawn_pairs(&list, boards + i * 64);
        longest = finish(&list, longest);
    }
    return longest;
}
