#include "chess/scanner.h"

#include <math.h>

#include "formats/nibbles.h"

#define LARGEST_COUNT 65535 // of plies or moves; larger ones are taken as this
#define LARGEST_EXPONENT 30

static const Fault BAD_BOARD = "a FEN whose board is not eight ranks of eight squares";

// A lone carriage return ends a line, too.
static const uint8_t *line_ending(const uint8_t *at, const uint8_t *end) {
    const uint64_t ones = 0x0101010101010101;
    for (; end - at >= 8; at += 8) { // pass eight characters at a time while none is below 14
        uint64_t word = read_u64(at);
        if ((word - 14 * ones) & ~word & 128 * ones)
            break;
    }
    while (at < end && *at != '\n' && *at != '\r')
        at++;
    return at;
}

Scanner take_line(Scanner *text) {
    Scanner line = {text->at, line_ending(text->at, text->end)};
    text->at = line.end;
    take_char(text, '\r');
    take_char(text, '\n');
    if (line.end - line.at >= 3 && !memcmp(line.at, "\xef\xbb\xbf", 3))
        line.at += 3;
    skip_any_of(&line, " \t");
    while (!at_end(&line) && is_any_of(line.end[-1], " \t\x1a")) // DOS ends a file with 0x1a
        line.end--;
    return line;
}

bool take_count(Scanner *s, int *count) {
    if (!is_digit(peek(s)))
        return false;
    for (*count = 0; is_digit(peek(s)); s->at++) {
        *count = 10 * *count + (*s->at - '0');
        *count = *count > LARGEST_COUNT ? LARGEST_COUNT : *count;
    }
    return true;
}

// Append the digits that come next to `value`, and return how many there were.
static ptrdiff_t take_digits(Scanner *s, double *value) {
    const uint8_t *first = s->at;
    for (; is_digit(peek(s)); s->at++)
        *value = 10 * *value + (*s->at - '0');
    return s->at - first;
}

int take_sign(Scanner *s) {
    if (s->end - s->at >= 3 && !memcmp(s->at, "\xe2\x88\x92", 3)) { // the typographic minus
        s->at += 3;
        return -1;
    }
    return !take_char(s, '+') && take_char(s, '-') ? -1 : 1;
}

// strtod would follow the locale, and would read past the end.
bool take_number(Scanner *s, bool decimal_comma, double *number) {
    Scanner rest = *s;
    int sign = take_sign(&rest), exponent = 0;
    double digits = 0;
    ptrdiff_t whole = take_digits(&rest, &digits), decimals = 0;
    bool comma =
        decimal_comma && rest.end - rest.at > 1 && is_digit(rest.at[1]) && take_char(&rest, ',');
    if (comma || take_char(&rest, '.'))
        decimals = take_digits(&rest, &digits);
    if (comma && decimals == 3 && digits >= 1000)
        return false; // 1,234 could be either of two numbers
    if (take_char(&rest, 'e') || take_char(&rest, 'E')) {
        int exponent_sign = take_sign(&rest);
        if (!take_count(&rest, &exponent) || exponent > LARGEST_EXPONENT)
            return false;
        exponent *= exponent_sign;
    }
    if (!(whole + decimals) || whole + decimals > LARGEST_EXPONENT)
        return false;
    double scale = 1;
    for (ptrdiff_t power = exponent - decimals; power; power += power < 0 ? 1 : -1)
        scale *= 10;
    *number = sign * (exponent < decimals ? digits / scale : digits * scale);
    *s = rest;
    return true;
}

int rounded_score(double score) {
    return score > INT16_MAX ? INT16_MAX : score < -INT16_MAX ? -INT16_MAX : (int)lround(score);
}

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
    return count_bits(*all) > MOST_PIECES ? "more than 32 pieces" : NULL;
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

Fault take_fen(Scanner *s, Position *position) {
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
        return "a FEN without w or b after its board";
    set_sides(position, all, black, side);
    if (take_castling_and_en_passant(s, position))
        take_counters(s, position);
    return board_fault(position);
}
