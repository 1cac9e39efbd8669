#include "formats/pgn_scores.h"

#include "formats/decoder.h"

#define MAX_MATE_DISTANCE 500

static int mate_score(int sign, int distance) {
    return sign * (MATE_SCORE - (distance < MAX_MATE_DISTANCE ? distance : MAX_MATE_DISTANCE));
}

// `M5`, `-M5`, `#-5` or `-#5`.
static bool take_mate(Scanner *s, int *score) {
    Scanner rest = *s;
    int sign = take_sign(&rest), distance;
    if (!take_char(&rest, 'M') && !take_char(&rest, '#'))
        return false;
    sign *= take_sign(&rest);
    if (!take_count(&rest, &distance))
        return false;
    *score = mate_score(sign, distance);
    *s = rest;
    return true;
}

static bool has_decimals(const uint8_t *start, const uint8_t *end) {
    return memchr(start, '.', (size_t)(end - start)) || memchr(start, ',', (size_t)(end - start));
}

// Whether a score is followed by what engines' comments have there, rather than by prose.
static bool ends_score(Scanner s) {
    if (take_char(&s, '/'))
        return is_digit(peek(&s));
    if (take_char(&s, ','))
        return true;
    skip_any_of(&s, BLANKS);
    return at_end(&s) || is_digit(peek(&s)) || peek(&s) == '[';
}

// `/14` or `/14 250`, and no more: the depth and the milliseconds after a score in centipawns.
static bool is_only_depth(Scanner s) {
    int number;
    if (!take_char(&s, '/') || !take_count(&s, &number))
        return false;
    skip_any_of(&s, BLANKS);
    take_count(&s, &number);
    skip_any_of(&s, BLANKS);
    return at_end(&s);
}

int read_engine_score(Scanner comment) {
    skip_any_of(&comment, BLANKS);
    if (peek(&comment) == '(') {
        while (!at_end(&comment) && !take_char(&comment, ')'))
            comment.at++;
        skip_any_of(&comment, BLANKS);
    }
    const Scanner start = comment;
    int mate;
    if (take_mate(&comment, &mate))
        return ends_score(comment) && (peek(&start) != '#' || peek(&comment) == '/') ? mate
                                                                                     : NO_SCORE;
    double number;
    if (!take_number(&comment, true, &number) || !ends_score(comment))
        return NO_SCORE;
    if (memchr(start.at, 'e', (size_t)(comment.at - start.at)))
        return NO_SCORE; // 1.e4 is a move
    if (has_decimals(start.at, comment.at)) {
        bool has_hundredths = comment.at - start.at > 3 && is_any_of(comment.at[-3], ".,");
        return has_hundredths || peek(&comment) == '/' || !is_digit(peek(&start))
                   ? rounded_score(100 * number)
                   : NO_SCORE;
    }
    Scanner half = start;
    bool is_draw = take_word(&half, "1/2") && at_end(&half);
    return is_only_depth(comment) && !is_draw ? rounded_score(number) : NO_SCORE;
}

int read_white_value(Scanner comment) {
    for (const uint8_t *start = comment.at;;) {
        const uint8_t *w = memchr(comment.at, 'w', (size_t)(comment.end - comment.at));
        if (!w)
            return NO_SCORE;
        comment.at = w + 1;
        if ((w == start || is_any_of(w[-1], BLANKS ",")) && take_char(&comment, 'v') &&
            take_char(&comment, '='))
            break;
    }
    int mate;
    double pawns_ahead;
    if (take_mate(&comment, &mate))
        return mate;
    return take_number(&comment, false, &pawns_ahead) ? rounded_score(100 * pawns_ahead) : NO_SCORE;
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
    const uint8_t *start = comment.at;
    double number;
    if (!take_number(&comment, false, &number))
        return NO_SCORE;
    bool is_centipawns = !has_decimals(start, comment.at) && peek(&comment) == ',';
    return rounded_score(is_centipawns ? number : 100 * number);
}
