#include "chess/notation.h"

#include <stdlib.h>

#define ANY_TYPE -1

static const Fault NOT_A_MOVE = "a word that is not a move";
static const Fault ILLEGAL_MOVE = "a move that can't be played";

// The parts of a move that its notation states.
typedef struct {
    Bitboard origins;
    int type, to, promotion; // PAWN is no promotion
} MovePattern;

// Unlike `in_check`, this counts the other king as an attacker.
static bool is_king_attacked(const Position *p) {
    return in_check(p) || (KING_ATTACKS[lowest_bit(kings(p) & p->ours)] & kings(p));
}

static bool is_legal(Position position, Move move) {
    if (!can_play(&position, move))
        return false;
    play(&position, move);
    Position mover = position;
    mover.ours = position.theirs;
    mover.theirs = position.ours;
    mover.side = !position.side;
    return !is_king_attacked(&mover);
}

// The squares of a rank from one to another, both included.
static Bitboard span(int from, int to) {
    return (bits_below(from) ^ bits_below(to)) | bit(from) | bit(to);
}

// Whether nothing is in the way, and the king neither starts on nor crosses an attacked square.
static bool has_castling_path(const Position *p, Move move) {
    int king = origin(move), rook = destination(move);
    Bitboard kings_path = span(king, castled_king(move));
    Bitboard others = occupied(p) ^ bit(king) ^ bit(rook);
    if (others & (kings_path | span(rook, castled_rook(move))))
        return false;
    for (; kings_path; kings_path &= kings_path - 1) {
        Position crossing = *p;
        int square = lowest_bit(kings_path);
        set_type(&crossing, king, 0);
        set_type(&crossing, square, KING);
        crossing.ours = (p->ours ^ bit(king)) | bit(square);
        if (is_king_attacked(&crossing))
            return false;
    }
    return true;
}

static Fault castle_with(const Position *p, Bitboard rook, Move *move) {
    int king = lowest_bit(kings(p) & p->ours);
    rook &= p->castling & rook_attacks(king, occupied(p));
    if (!rook)
        return ILLEGAL_MOVE;
    *move = make_move(king, lowest_bit(rook), CASTLING, KNIGHT);
    return is_legal(*p, *move) && has_castling_path(p, *move) ? NULL : ILLEGAL_MOVE;
}

static Bitboard wing(const Position *p, bool is_kingside) {
    Bitboard below_king = (kings(p) & p->ours) - 1;
    return back_rank(p->side) & (is_kingside ? ~below_king : below_king);
}

static int type_of_letter(int letter) {
    for (int type = PAWN; type <= KING; type++)
        if (letter == "PNBRQK"[type])
            return type;
    return ANY_TYPE;
}

static bool is_file(int c) { return c >= 'a' && c <= 'h'; }
static bool is_rank(int c) { return c >= '1' && c <= '8'; }

// Parses from both ends, because only the middle of a word like Nbxd7 or e7e8q is optional.
static bool read_pattern(Scanner word, MovePattern *pattern) {
    *pattern = (MovePattern){~(Bitboard)0, type_of_letter(peek(&word)), 0, PAWN};
    word.at += pattern->type != ANY_TYPE;
    if (word.end - word.at > 2 && is_letter(word.end[-1])) {
        pattern->promotion = type_of_letter(*--word.end & ~32);
        word.end -= word.end[-1] == '=';
        if (pattern->promotion < KNIGHT || pattern->promotion > QUEEN)
            return false;
    }
    if (word.end - word.at < 2 || !is_file(word.end[-2]) || !is_rank(word.end[-1]))
        return false;
    word.end -= 2;
    pattern->to = word.end[0] - 'a' + 8 * (word.end[1] - '1');
    bool has_file = is_file(peek(&word));
    if (has_file)
        pattern->origins &= file_of(*word.at++ - 'a');
    bool has_rank = is_rank(peek(&word));
    if (has_rank)
        pattern->origins &= rank_of(8 * (*word.at++ - '1'));
    if (pattern->type == ANY_TYPE && !(has_file && has_rank)) {
        pattern->type = PAWN;
        pattern->origins &= has_file ? ~(Bitboard)0 : file_of(pattern->to);
    }
    skip_any_of(&word, "x-:");
    return at_end(&word);
}

static Fault find_move(const Position *p, MovePattern pattern, Move *move) {
    Bitboard origins = pattern.origins & p->ours;
    for (int i = 0; i < 3 && pattern.type != ANY_TYPE; i++)
        origins &= pattern.type >> i & 1 ? p->type[i] : ~p->type[i];
    int found = 0;
    for (; origins; origins &= origins - 1) {
        int from = lowest_bit(origins);
        bool takes_en_passant = (pawns(p) & bit(from)) && (p->en_passant & bit(pattern.to));
        int kind = pattern.promotion ? PROMOTION : takes_en_passant ? EN_PASSANT : ORDINARY;
        Move candidate =
            make_move(from, pattern.to, kind, pattern.promotion ? pattern.promotion : KNIGHT);
        if (is_legal(*p, candidate)) {
            *move = candidate;
            found++;
        }
    }
    return found == 1 ? NULL : found ? "a move that two pieces could play" : ILLEGAL_MOVE;
}

Fault read_move(Scanner word, const Position *p, Move *move) {
    while (!at_end(&word) && is_any_of(word.end[-1], "+#!?"))
        word.end--;
    if (is_any_of(peek(&word), "Oo0")) {
        ptrdiff_t length = word.end - word.at;
        bool is_castling = (length == 3 || length == 5) && word.at[1] == '-';
        skip_any_of(&word, "Oo0-");
        is_castling &= at_end(&word);
        return is_castling ? castle_with(p, wing(p, length == 3), move) : NOT_A_MOVE;
    }
    MovePattern pattern;
    if (!read_pattern(word, &pattern))
        return NOT_A_MOVE;
    // Given as two squares, castling is the king's move to its rook, or by two files.
    if (pattern.origins == (kings(p) & p->ours) && (bit(pattern.to) & back_rank(p->side))) {
        int files = pattern.to - lowest_bit(pattern.origins);
        if (bit(pattern.to) & p->ours)
            return castle_with(p, bit(pattern.to), move);
        if (abs(files) == 2)
            return castle_with(p, wing(p, files > 0), move);
    }
    return find_move(p, pattern, move);
}

static int take_square(Scanner *s) {
    if (s->end - s->at < 2 || s->at[0] < 'a' || s->at[0] > 'h' || s->at[1] < '1' || s->at[1] > '8')
        return -1;
    s->at += 2;
    return 8 * (s->at[-1] - '1') + s->at[-2] - 'a';
}

// UCI doesn't mark castling or en passant, so the kind of move is inferred from the board.
bool read_uci_move(Scanner word, const Position *p, Move *move) {
    *move = NO_MOVE;
    if (at_end(&word) || take_word(&word, "0000") || take_word(&word, "a1a1") ||
        take_word(&word, "(none)"))
        return true;
    int from = take_square(&word), to = take_square(&word), promotion = PAWN;
    for (int type = KNIGHT; type <= QUEEN; type++)
        promotion = take_word(&word, (const char[]){" nbrq"[type], 0}) ? type : promotion;
    if (from < 0 || to < 0 || !at_end(&word))
        return false;
    if (promotion)
        *move = make_move(from, to, PROMOTION, promotion);
    else if (kings(p) & bit(from) && p->ours & bit(to))
        *move = make_move(from, to, CASTLING, KNIGHT);
    else if (kings(p) & bit(from) && abs(to - from) == 2)
        *move = make_move(from, (from & 56) + (to > from ? 7 : 0), CASTLING, KNIGHT);
    else if (pawns(p) & bit(from) && (from ^ to) & 7 && !(p->theirs & bit(to)))
        *move = make_move(from, to, EN_PASSANT, KNIGHT);
    else
        *move = make_move(from, to, ORDINARY, KNIGHT);
    return can_play(p, *move);
}
