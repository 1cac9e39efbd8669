#include "chess/game_api.h"

#include <string.h>

#include "chess/fen.h"
#include "chess/notation.h"

#define FIFTY_MOVES 100 // plies
#define LIGHT_SQUARES UINT64_C(0x55aa55aa55aa55aa)
#define ADDED_BYTES sizeof " moves e7e8q"

static uint8_t *put_text(uint8_t *at, const char *text) {
    memcpy(at, text, strlen(text));
    return at + strlen(text);
}

static uint8_t *put_square(uint8_t *at, int square) {
    *at++ = (uint8_t)('a' + square % 8);
    *at++ = (uint8_t)('1' + square / 8);
    return at;
}

static uint8_t *put_count(uint8_t *at, int count) {
    if (count >= 10)
        at = put_count(at, count / 10);
    *at = (uint8_t)('0' + count % 10);
    return at + 1;
}

static uint8_t *put_board(uint8_t *at, const Position *p) {
    Bitboard black = p->side == BLACK ? p->ours : p->theirs;
    for (int first = 56; first >= 0; first -= 8) {
        for (int square = first; square < first + 8; square++) {
            if (occupied(p) & bit(square))
                *at++ = (uint8_t)(black & bit(square) ? "pnbrqk" : "PNBRQK")[type_on(p, square)];
            else if (square > first && is_digit(at[-1]))
                at[-1]++;
            else
                *at++ = '1';
        }
        *at++ = first ? '/' : ' ';
    }
    return at;
}

// For Chess960, the rooks' files, as in Shredder-FEN.
static uint8_t *put_castling(uint8_t *at, const Position *p, bool chess960) {
    for (int side = WHITE; side <= BLACK; side++)
        for (int file = 7; file >= 0; file--)
            if (p->castling & bit(56 * side + file))
                *at++ = (uint8_t)((chess960 ? 'A' + file : file ? 'K' : 'Q') | 32 * side);
    return put_text(at, p->castling ? " " : "- ");
}

// After a capture or a pawn move. As the standard has it, every double step gives a target square.
static uint8_t *put_fen(uint8_t *at, const Position *p, Move last, bool chess960) {
    at = put_text(put_board(at, p), p->side == WHITE ? "w " : "b ");
    at = put_castling(at, p, chess960);
    int from = origin(last), to = destination(last);
    bool is_double_step = (pawns(p) & bit(to)) && (from ^ to) == 16;
    at = is_double_step ? put_square(at, to ^ 8) : put_text(at, "-");
    return put_count(put_text(at, " 0 "), p->ply / 2 + 1);
}

static bool can_play_text(const Position *p, const uint8_t *text, const uint8_t *end) {
    Move move;
    return !read_move((Scanner){text, end}, p, &move);
}

static bool has_legal_move(const Position *p) {
    uint8_t text[8];
    for (Bitboard pieces = p->ours; pieces; pieces &= pieces - 1) {
        int from = lowest_bit(pieces);
        for (Bitboard targets = destinations(p, from); targets; targets &= targets - 1) {
            int to = lowest_bit(targets);
            bool promotes = (pawns(p) & bit(from)) && (BACK_RANKS & bit(to));
            uint8_t *end = put_text(put_square(put_square(text, from), to), promotes ? "q" : "");
            if (can_play_text(p, text, end))
                return true;
        }
    }
    return can_play_text(p, text, put_text(text, "O-O")) || // the only move, at times, in Chess960
           can_play_text(p, text, put_text(text, "O-O-O"));
}

static bool has_insufficient_material(const Position *p) {
    if (pawns(p) | rooks(p) | queens(p))
        return false;
    if (knights(p))
        return count_bits(occupied(p)) == 3;
    return !(bishops(p) & LIGHT_SQUARES) || !(bishops(p) & ~LIGHT_SQUARES);
}

static bool is_repeat(const Position *a, const Position *b) {
    return a->side == b->side && a->ours == b->ours && a->theirs == b->theirs &&
           !memcmp(a->type, b->type, sizeof a->type) && a->castling == b->castling &&
           a->en_passant == b->en_passant;
}

static GameStatus status_of(const Position *p, const Position *earlier, int count) {
    if (!has_legal_move(p))
        return in_check(p) ? GAME_CHECKMATE : GAME_STALEMATE;
    if (has_insufficient_material(p))
        return GAME_INSUFFICIENT_MATERIAL;
    if (p->clock >= FIFTY_MOVES)
        return GAME_FIFTY_MOVES;
    int repeats = 0;
    for (int i = 0; i < count; i++)
        repeats += is_repeat(p, earlier + i);
    return repeats >= 2 ? GAME_REPETITION : GAME_GOES_ON;
}

// Write each position that the text passes through, and return their number, or 0 for a fault.
static int replay(Scanner text, Position positions[static FIFTY_MOVES]) {
    Position p;
    if (take_fen(&text, &p))
        return 0;
    if (p.en_passant && !can_take_en_passant(&p, lowest_bit(p.en_passant)))
        p.en_passant = 0;
    take_word(&text, " moves");
    for (int count = 0; count < FIFTY_MOVES;) {
        positions[count++] = p;
        if (!take_char(&text, ' '))
            return count;
        Scanner word = text;
        while (!at_end(&text) && peek(&text) != ' ')
            text.at++;
        word.end = text.at;
        Move move;
        if (read_move(word, &p, &move))
            return 0;
        play(&p, move);
    }
    return 0;
}

MoveReport stoker_play_move(uint8_t *position, const uint8_t *text, size_t size, bool chess960) {
    Position earlier[FIFTY_MOVES];
    size_t length = strlen((const char *)position);
    int count = replay((Scanner){position, position + length}, earlier);
    Move move;
    if (!count || length + ADDED_BYTES > UCI_POSITION_BYTES ||
        read_move((Scanner){text, text + size}, earlier + count - 1, &move))
        return (MoveReport){NO_MOVE, GAME_GOES_ON};
    Position p = earlier[count - 1];
    play(&p, move);
    if (p.clock) {
        int to = kind_of(move) == CASTLING && !chess960 ? castled_king(move) : destination(move);
        uint8_t *at = put_text(position + length, count == 1 ? " moves " : " ");
        *put_square(put_square(at, origin(move)), to) = 0;
    } else {
        *put_fen(position, &p, move, chess960) = 0;
    }
    return (MoveReport){(uint16_t)move, status_of(&p, earlier, count)};
}
