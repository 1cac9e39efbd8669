// PGN: the positions of each game's main line, with the evaluations in its comments.
#include "chess/fen.h"
#include "chess/notation.h"
#include "formats/decoder.h"

#define MAX_MATE_DISTANCE 500
#define LENGTH(array) (sizeof array / sizeof *array)

static const char START_FEN[] = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1";
static const char *const CHESS_VARIANTS[] = {
    "standard",     "normal",        "chess",          "from position", "chess960", "chess 960",
    "fischerandom", "fischerrandom", "fischer random", "frc",           "dfrc"};

typedef struct {
    Position start;
    int result; // White's
    bool is_chess;
} Tags;

// An engine's comment scores the position before its move, and %eval the one after. So a position
// is emitted only at the next move, when both kinds of comment have been read.
typedef struct {
    Decoder *decoder;
    Position before, now;
    Move move;                   // between the two, or NO_MOVE at the start
    int score_before, score_now; // for the side to move
    int result;
} Game;

// A comment in braces, or to the end of the line. An unclosed brace takes the rest of the text.
static Scanner take_comment(Scanner *s) {
    if (!take_char(s, '{'))
        return take_line(s);
    const uint8_t *close = memchr(s->at, '}', (size_t)(s->end - s->at));
    Scanner comment = {s->at, close ? close : s->end};
    s->at = close ? close + 1 : s->end;
    return comment;
}

static bool starts_comment(const Scanner *s) { return is_any_of(peek(s), "{;%"); }

static bool take_half(Scanner *s) { return take_word(s, "\xc2\xbd-\xc2\xbd"); }

// Non-ASCII bytes count as blank: they are byte-order marks, odd spaces and annotation glyphs. A
// drawn result is an exception, as is a figurine: without it, a move would read as a pawn's.
static bool is_blank(Scanner s) {
    if (peek(&s) < 128)
        return is_any_of(peek(&s), BLANKS "\f\x1a"); // DOS ends a file with 0x1a
    return !take_half(&s) && !(take_char(&s, 0xe2) && take_char(&s, 0x99));
}

static void skip_blanks(Scanner *s) {
    while (is_blank(*s))
        s->at++;
}

static void skip_comments(Scanner *s) {
    for (skip_blanks(s); starts_comment(s); skip_blanks(s))
        take_comment(s);
}

static void skip_variation(Scanner *s) {
    size_t depth = 0;
    do {
        int c = peek(s);
        depth += (size_t)((c == '(') - (c == ')'));
        if (c == '{' || c == ';')
            take_comment(s);
        else
            s->at++;
    } while (depth && !at_end(s));
}

static bool take_result(Scanner *s, int *result) {
    if (take_word(s, "1-0"))
        *result = RESULT_WIN;
    else if (take_word(s, "0-1"))
        *result = 0;
    else if (take_word(s, "1/2-1/2") || take_half(s))
        *result = RESULT_DRAW;
    else if (take_char(s, '*'))
        *result = NO_RESULT;
    else
        return false;
    return true;
}

// `[Name "value"]`. Quotes inside a value are often left unescaped, so only `"]` ends it.
static bool take_tag(Scanner *s, Scanner *name, Scanner *value) {
    Scanner rest = *s;
    if (!take_char(&rest, '['))
        return false;
    skip_any_of(&rest, " \t");
    for (name->at = rest.at; !at_end(&rest) && !is_any_of(peek(&rest), BLANKS "\"%]");)
        rest.at++;
    name->end = rest.at;
    skip_any_of(&rest, " \t");
    if (!take_char(&rest, '"'))
        return false;
    skip_any_of(&rest, " ");
    for (value->at = rest.at; !at_end(&rest) && *rest.at != '\n' && *rest.at != '\r';) {
        value->end = rest.at;
        if (*rest.at++ != '"')
            continue;
        skip_any_of(&rest, " \t");
        if (take_char(&rest, ']')) {
            *s = rest;
            return true;
        }
    }
    return false;
}

static bool is_chess(Scanner variant) {
    for (size_t i = 0; i < LENGTH(CHESS_VARIANTS); i++) {
        Scanner rest = variant;
        if (take_word(&rest, CHESS_VARIANTS[i]) && at_end(&rest))
            return true;
    }
    return at_end(&variant);
}

static Fault take_tags(Scanner *s, Tags *tags) {
    Scanner fen = {(const uint8_t *)START_FEN, (const uint8_t *)START_FEN + strlen(START_FEN)};
    *tags = (Tags){.result = NO_RESULT, .is_chess = true};
    const uint8_t *fen_tag = s->at;
    for (Scanner name, value; peek(s) == '['; skip_blanks(s)) {
        if (!take_tag(s, &name, &value))
            return "a tag that is not like [Name \"value\"]";
        if (take_word(&name, "fen") && at_end(&name)) {
            fen = value;
            fen_tag = value.at;
        } else if (take_word(&name, "result") && at_end(&name)) {
            take_result(&value, &tags->result);
        } else if (take_word(&name, "variant") && at_end(&name)) {
            tags->is_chess = is_chess(value);
        }
    }
    Fault fault = tags->is_chess ? take_fen(&fen, &tags->start) : NULL;
    if (fault)
        s->at = fen_tag;
    if (tags->start.ply == NO_PLY)
        tags->start.ply = tags->start.side;
    return fault;
}

static void emit_position(const Game *game, const Position *p, Move move, int score) {
    emit(game->decoder, p, move, flip_label((Label){score, game->result}, false, p->side));
}

static void advance(Game *game, Move move) {
    if (game->move != NO_MOVE)
        emit_position(game, &game->before, game->move, game->score_before);
    game->before = game->now;
    game->move = move;
    game->score_before = game->score_now;
    game->score_now = NO_SCORE;
    if (move != NO_MOVE)
        play(&game->now, move);
}

static int mate_score(int sign, int distance) {
    return sign * (MATE_SCORE - (distance < MAX_MATE_DISTANCE ? distance : MAX_MATE_DISTANCE));
}

// `+0.31/14 0.9s` or `-M5/20`, at the start of a comment. Returns NO_SCORE if there is none.
static int read_engine_score(Scanner comment) {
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

// `[%eval 0.31]` or `[%eval #-3]`, anywhere in a comment, for White. `side` is to move.
static int read_eval_command(Scanner comment, int side) {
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

static void note_comment(Game *game, Scanner comment) {
    int score = read_engine_score(comment);
    bool is_whites = game->decoder->options.score_view == PERSPECTIVE_WHITE;
    if (score != NO_SCORE)
        game->score_before = is_whites && game->before.side ? -score : score;
    score = read_eval_command(comment, game->now.side);
    if (score != NO_SCORE)
        game->score_now = game->now.side ? -score : score;
}

// Move numbers, `$12`, `e.p.` and marks such as `!?` and `+-`.
static bool skip_decoration(Scanner *s) {
    Scanner rest = *s;
    int number;
    if (take_char(&rest, '$')) {
        take_count(&rest, &number);
    } else if (take_count(&rest, &number)) {
        if (is_any_of(peek(&rest), "-/"))
            return false;
    } else if (!take_word(&rest, "e.p.")) {
        skip_any_of(&rest, ".!?+-=/#");
        if (rest.at - s->at == 2 && !memcmp(s->at, "--", 2))
            return false; // a null move
    }
    bool found = rest.at > s->at;
    *s = rest;
    return found;
}

static Fault take_move(Game *game, Scanner *s) {
    Scanner word = {s->at, s->at};
    while (word.end < s->end &&
           (is_letter(*word.end) || is_digit(*word.end) || is_any_of(*word.end, "+#-:=!?")))
        word.end++;
    Move move;
    Fault fault = read_move(word, &game->now, &move);
    if (fault)
        return fault;
    advance(game, move);
    s->at = word.end;
    return NULL;
}

// Take the moves up to the closing result, which is stored in `ending`.
static Fault take_moves(Decoder *d, Scanner *s, const Tags *tags, int *ending) {
    Game game = {d, tags->start, tags->start, NO_MOVE, NO_SCORE, NO_SCORE, tags->result};
    Scanner last_word = *s;
    for (skip_blanks(s); !take_result(s, ending); skip_blanks(s)) {
        Fault fault = NULL;
        if (at_end(s) || peek(s) == '[') {
            *s = last_word;
            return "a game that ends without 1-0, 0-1, 1/2-1/2 or *";
        }
        last_word = *s;
        if (starts_comment(s))
            note_comment(&game, take_comment(s));
        else if (peek(s) == '(')
            skip_variation(s);
        else if (!skip_decoration(s) && (fault = take_move(&game, s)))
            return fault;
    }
    advance(&game, NO_MOVE);
    if (game.score_before != NO_SCORE)
        emit_position(&game, &game.now, NO_MOVE, game.score_before);
    return NULL;
}

// On a fault, the scanner is left at the fault.
static Fault take_game(Decoder *d, Scanner *s, Tags *tags) {
    Fault fault = take_tags(s, tags);
    if (fault || !tags->is_chess)
        return fault;
    DecodeReport before = d->report;
    Scanner moves = *s;
    int ending;
    fault = take_moves(d, s, tags, &ending);
    if (fault || ending == tags->result || ending == NO_RESULT)
        return fault;
    if (tags->result != NO_RESULT) {
        *s = moves;
        return "a game that ends with another result than its Result tag";
    }
    tags->result = ending; // no Result tag gave it, so replay the game with this result
    roll_back(d, before);
    return take_moves(d, &moves, tags, &ending);
}

// Skip a game that can't be replayed, up to the first tag line that follows a line of moves.
static void skip_game(Scanner *s) {
    bool in_moves = false;
    for (Scanner rest = *s, name, value; !at_end(s); *s = rest) {
        Scanner line = take_line(&rest);
        if (in_moves && take_tag(&line, &name, &value))
            return;
        in_moves |= !at_end(&line) && peek(&line) != '[';
    }
}

PgnReport stoker_decode_pgn(const DecodeOptions *options, const uint8_t *bytes, size_t size,
                            bool is_last, uint64_t seed, ChessPosition *positions,
                            size_t capacity) {
    Decoder d = {*options, bytes, bytes + size, seed, positions, capacity, {0}};
    PgnReport report = {0};
    Scanner text = {d.start, d.end};
    for (skip_comments(&text); !at_end(&text);) {
        DecodeReport before = d.report;
        Scanner game = text;
        Tags tags;
        Fault fault = take_game(&d, &game, &tags);
        if (fault || !tags.is_chess)
            skip_game(&text);
        else
            text = game;
        skip_comments(&text);
        bool may_be_cut = !is_last && at_end(&text);
        if (fault || may_be_cut)
            roll_back(&d, before);
        if (may_be_cut || (fault && !skip_bad(&d, fault, game.at, 0)))
            break;
        report.games += !fault && tags.is_chess;
        report.other_variants += !tags.is_chess && !fault;
        report.consumed = (size_t)(text.at - bytes);
    }
    report.decoded = d.report;
    return report;
}
