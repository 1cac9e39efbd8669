#include "chess/notation.h"

#include "formats/scores.h"

#define FARTHEST_MATE 500
#define ANY_TYPE -1

static const Fault NOT_A_MOVE = "a word that is not a move";
static const Fault ILLEGAL_MOVE = "a move that can't be played";

// What a word says of its move.
typedef struct {
    Bitboard origins;
    int type, to, promotion; // PAWN is no promotion
} Clues;

static bool is_legal(Position position, Move move) {
    if (!can_play(&position, move))
        return false;
    play(&position, move);
    Position mover = position;
    mover.ours = position.theirs;
    mover.theirs = position.ours;
    mover.side = !position.side;
    return !in_check(&mover);
}

static Fault castle_with(const Position *p, Bitboard rook, Move *move) {
    int king = lowest_bit(kings(p) & p->ours);
    rook &= p->castling & rook_attacks(king, occupied(p));
    if (!rook || in_check(p))
        return ILLEGAL_MOVE;
    *move = make_move(king, lowest_bit(rook), CASTLING, KNIGHT);
    return is_legal(*p, *move) ? NULL : ILLEGAL_MOVE;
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

// From both ends, because only the middle of a word like Nbxd7 or e7e8q is optional.
static bool read_clues(Scanner word, Clues *clues) {
    *clues = (Clues){~(Bitboard)0, type_of_letter(peek(&word)), 0, PAWN};
    word.at += clues->type != ANY_TYPE;
    if (word.end - word.at > 2 && is_letter(word.end[-1])) {
        clues->promotion = type_of_letter(*--word.end & ~32);
        word.end -= word.end[-1] == '=';
        if (clues->promotion < KNIGHT || clues->promotion > QUEEN)
            return false;
    }
    if (word.end - word.at < 2 || !is_file(word.end[-2]) || !is_rank(word.end[-1]))
        return false;
    word.end -= 2;
    clues->to = word.end[0] - 'a' + 8 * (word.end[1] - '1');
    bool has_file = is_file(peek(&word));
    if (has_file)
        clues->origins &= file_of(*word.at++ - 'a');
    bool has_rank = is_rank(peek(&word));
    if (has_rank)
        clues->origins &= rank_of(8 * (*word.at++ - '1'));
    if (clues->type == ANY_TYPE && !(has_file && has_rank)) {
        clues->type = PAWN;
        clues->origins &= has_file ? ~(Bitboard)0 : file_of(clues->to);
    }
    skip_any_of(&word, "x-:");
    return at_end(&word);
}

static Fault find_move(const Position *p, Clues clues, Move *move) {
    Bitboard origins = clues.origins & p->ours;
    for (int i = 0; i < 3 && clues.type != ANY_TYPE; i++)
        origins &= clues.type >> i & 1 ? p->type[i] : ~p->type[i];
    int found = 0;
    for (; origins; origins &= origins - 1) {
        int from = lowest_bit(origins);
        bool takes_en_passant = (pawns(p) & bit(from)) && (p->en_passant & bit(clues.to));
        int kind = clues.promotion ? PROMOTION : takes_en_passant ? EN_PASSANT : ORDINARY;
        Move candidate =
            make_move(from, clues.to, kind, clues.promotion ? clues.promotion : KNIGHT);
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
        skip_any_of(&word, "Oo0-");
        bool is_castling = at_end(&word) && (length == 3 || length == 5);
        return is_castling ? castle_with(p, wing(p, length == 3), move) : NOT_A_MOVE;
    }
    Clues clues;
    if (!read_clues(word, &clues))
        return NOT_A_MOVE;
    // Given as two squares, castling is the king's move to its rook, or by two files.
    if (clues.origins == (kings(p) & p->ours) && (bit(clues.to) & back_rank(p->side))) {
        int files = clues.to - lowest_bit(clues.origins);
        if (bit(clues.to) & p->ours)
            return castle_with(p, bit(clues.to), move);
        if (abs(files) == 2)
            return castle_with(p, wing(p, files > 0), move);
    }
    return find_move(p, clues, move);
}

static int mate_score(int sign, int distance) {
    return sign * (MATE_SCORE - (distance < FARTHEST_MATE ? distance : FARTHEST_MATE));
}

int read_engine_score(Scanner comment) {
    skip_any_of(&comment, BLANKS);
    Scanner mate = comment;
    int sign = take_sign(&mate), distance;
    if ((take_char(&mate, 'M') || take_char(&mate, '#')) && take_count(&mate, &distance))
        return peek(&mate) == '/' ? mate_score(sign, distance) : NO_SCORE;
    const uint8_t *start = comment.at;
    double pawns_ahead;
    if (!take_number(&comment, true, &pawns_ahead) || !take_char(&comment, '/'))
        return NO_SCORE;
    size_t length = (size_t)(comment.at - start);
    bool has_decimals = memchr(start, '.', length) || memchr(start, ',', length); // unlike 1/2-1/2
    return has_decimals && is_digit(peek(&comment)) ? rounded_score(100 * pawns_ahead) : NO_SCORE;
}

int read_eval_command(Scanner comment, int side) {
    do {
        comment.at = memchr(comment.at, '%', (size_t)(comment.end - comment.at));
        if (!comment.at)
            return NO_SCORE;
        comment.at++;
    } while (!take_word(&comment, "eval"));
    skip_any_of(&comment, BLANKS);
    if (take_char(&comment, '#')) {
        int sign = take_sign(&comment), distance;
        if (!take_count(&comment, &distance))
            return NO_SCORE;
        return mate_score(distance ? sign : side == WHITE ? -1 : 1, distance); // #0: it is mated
    }
    double pawns_ahead;
    return take_number(&comment, false, &pawns_ahead) ? rounded_score(100 * pawns_ahead) : NO_SCORE;
}
