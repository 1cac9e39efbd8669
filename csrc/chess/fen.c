#include "chess/fen.h"

const Fault BAD_BOARD = "a FEN whose board is not eight ranks of eight squares";
const Fault BAD_SIDE = "a FEN without w or b after its board";

static Fault take_board(Scanner *s, Position *p, Bitboard *all, Bitboard *black) {
    static const uint8_t type_plus_1[256] = {
        ['p'] = 1, ['n'] = 2, ['b'] = 3, ['r'] = 4, ['q'] = 5, ['k'] = 6};
    for (int rank = 7; rank >= 0; rank--) {
        int file = 0;
        for (; file < 8; s->at++) {
            int c = peek(s), type = type_plus_1[c | 32] - 1;
            if (c >= '1' && c <= '8') {
                file += c - '0';
                continue;
            }
            if (type < 0)
                return BAD_BOARD;
            int square = 8 * rank + file++;
            set_type(p, square, type);
            *all |= bit(square);
            *black |= bit(square) & all_if(c & 32);
        }
        if (file > 8 || (rank && !take_char(s, '/')))
            return BAD_BOARD;
    }
    return count_bits(*all) > MAX_PIECES ? "more than 32 pieces" : NULL;
}

// The rook that a castling letter names: K and Q the outermost on that wing, A to H by file.
static Bitboard castling_rook(const Position *p, int letter) {
    int side = letter & 32 ? BLACK : WHITE;
    Bitboard home = (side == p->side ? p->ours : p->theirs) & back_rank(side);
    Bitboard king = kings(p) & home, candidates = king ? rooks(p) & home : 0;
    Bitboard queenside = candidates & (king - 1), kingside = candidates ^ queenside;
    if ((letter | 32) == 'k')
        return kingside ? bit(highest_bit(kingside)) : 0;
    if ((letter | 32) == 'q')
        return queenside & -queenside;
    return candidates & file_of((letter | 32) - 'a');
}

// A field ends at anything that could not be part of a word or a number.
static bool ends_field(const Scanner *s) {
    return !is_letter(peek(s)) && !is_digit(peek(s)) && !is_any_of(peek(s), "./-");
}

// The scanner after the spaces that come next. At its end if there are none.
static Scanner next_field(const Scanner *s) {
    Scanner field = {peek(s) == ' ' ? s->at : s->end, s->end};
    skip_any_of(&field, " ");
    return field;
}

static bool take_castling_and_en_passant(Scanner *s, Position *p) {
    Scanner rest = next_field(s);
    Bitboard castling = 0;
    if (!take_char(&rest, '-'))
        for (; is_any_of(peek(&rest) | 32, "kqabcdefgh"); rest.at++)
            castling |= castling_rook(p, *rest.at);
    rest = next_field(&rest);
    int file = (peek(&rest) | 32) - 'a', rank = 0;
    if (!take_char(&rest, '-')) {
        if (file < 0 || file > 7)
            return false;
        rest.at++;
        if (!take_count(&rest, &rank) || (rank != 3 && rank != 6))
            return false;
    }
    if (!ends_field(&rest))
        return false;
    p->castling = castling;
    p->en_passant = rank ? bit(8 * (rank - 1) + file) & en_passant_rank(p->side) : 0;
    *s = rest;
    return true;
}

// A clock without a move number counts only before a separator. Elsewhere it could be a score.
static void take_counters(Scanner *s, Position *p) {
    Scanner first = next_field(s);
    int clock, full_move;
    if (!take_count(&first, &clock) || !ends_field(&first))
        return;
    Scanner second = next_field(&first), after_first = first;
    skip_any_of(&after_first, " ");
    if (take_count(&second, &full_move) && ends_field(&second)) {
        p->ply = ply_of(full_move, p->side);
        p->clock = clock;
        *s = second;
    } else if (peek(&after_first) == '|') {
        p->clock = clock;
        *s = first;
    }
}

Fault take_board_and_side(Scanner *s, Position *position) {
    *position = (Position){.ply = NO_PLY};
    Bitboard all = 0, black = 0;
    Fault fault = take_board(s, position, &all, &black);
    if (fault)
        return fault;
    if (!ends_field(s))
        return BAD_BOARD;
    skip_any_of(s, " \t");
    int side = take_word(s, "w") ? WHITE : take_word(s, "b") ? BLACK : -1;
    if (side < 0)
        return BAD_SIDE;
    set_sides(position, all, black, side);
    return NULL;
}

Fault take_fen(Scanner *s, Position *position) {
    Fault fault = take_board_and_side(s, position);
    if (fault)
        return fault;
    if (take_castling_and_en_passant(s, position))
        take_counters(s, position);
    return board_fault(position);
}
