// PGN: the positions of each game's main line, with the evaluations in its comments.
#include "chess/fen.h"
#include "chess/notation.h"
#include "formats/decoder.h"
#include "formats/pgn_scores.h"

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

typedef struct {
    int result;    // that closes the moves
    uint64_t hash; // of the starting position and the moves
} Ending;

// An engine's comment scores the position before its move, and %eval the one after. So a position
// is emitted only at the next move, when both kinds of comment have been read.
typedef struct {
    Decoder *decoder;
    Position before, now;
    Move move;                   // between the two, or NO_MOVE at the start
    int score_before, score_now; // for the side to move
    int result;
    uint64_t hash;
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
    bool has_target = score != NO_SCORE || game->result != NO_RESULT;
    if (has_target || game->decoder->options.full_positions)
        emit(game->decoder, p, move, flip_label((Label){score, game->result}, false, p->side));
    else
        game->decoder->report.seen++; // random skipping depends on this count
}

static void advance(Game *game, Move move) {
    if (game->move != NO_MOVE)
        emit_position(game, &game->before, game->move, game->score_before);
    game->before = game->now;
    game->move = move;
    game->hash = mix(game->hash + move);
    game->score_before = game->score_now;
    game->score_now = NO_SCORE;
    if (move != NO_MOVE)
        play(&game->now, move);
}

static void note_comment(Game *game, Scanner comment) {
    int score = read_engine_score(comment);
    bool is_whites = game->decoder->options.score_view == PERSPECTIVE_WHITE;
    if (score == NO_SCORE) {
        score = read_white_value(comment);
        is_whites = true;
    }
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

// Take the moves and the closing result.
static Fault take_moves(Decoder *d, Scanner *s, const Tags *tags, Ending *ending) {
    const Position *start = &tags->start;
    uint64_t hash =
        mix(mix(mix(mix(start->ours) + start->theirs) + start->type[0]) + start->type[1]);
    Game game = {d, *start, *start, NO_MOVE, NO_SCORE, NO_SCORE, tags->result, hash};
    Scanner last_word = *s;
    for (skip_blanks(s); !take_result(s, &ending->result); skip_blanks(s)) {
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
    ending->hash = game.hash;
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
    Ending ending;
    if ((fault = take_moves(d, s, tags, &ending)))
        return fault;
    bool is_tagged = ending.result == tags->result || ending.result == NO_RESULT;
    if (!is_tagged && tags->result != NO_RESULT) {
        *s = moves;
        return "a game that ends with another result than its Result tag";
    }
    if (d->options.holdout && !in_wanted_part(d, ending.hash)) {
        roll_back(d, before);
    } else if (!is_tagged) { // replay the game with the result that closed it
        tags->result = ending.result;
        roll_back(d, before);
        return take_moves(d, &moves, tags, &ending);
    }
    return NULL;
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

void decode_pgn(Decoder *d) {
    Scanner text = {d->start, d->end};
    for (skip_comments(&text); !at_end(&text); skip_comments(&text)) {
        const DecodeReport before = d->report;
        const uint8_t *start = text.at;
        Scanner game = text;
        Tags tags;
        Fault fault = take_game(d, &game, &tags);
        if (fault || !tags.is_chess)
            skip_game(&text);
        else
            text = game;
        if (fault) {
            roll_back(d, before);
            if (!skip_bad(d, fault, game.at, (size_t)(text.at - start)))
                return;
        } else {
            d->report.games += tags.is_chess;
            d->report.other_variants += !tags.is_chess;
        }
    }
}

// A game starts at a tag that follows a result or a line of moves. In a file without tags, it
// starts at a line that begins with "1." after a result.
size_t find_pgn_boundary(const uint8_t *bytes, size_t size) {
    Scanner s = {bytes, bytes + size}, name, value;
    bool follows_moves = false, follows_result = false;
    for (skip_blanks(&s); !at_end(&s); skip_blanks(&s)) {
        Scanner word = s;
        int result;
        bool starts_line = s.at > bytes && is_any_of(s.at[-1], "\r\n\xbf"); // 0xbf ends a BOM
        if ((follows_result || (follows_moves && starts_line)) && take_tag(&word, &name, &value))
            return (size_t)(s.at - bytes);
        if (follows_result && starts_line && take_char(&word, '1') && take_char(&word, '.'))
            return (size_t)(s.at - bytes);
        word = s;
        follows_result = s.at > bytes && take_result(&word, &result) && is_blank(word);
        s = word;
        while (!at_end(&s) && !is_blank(s))
            s.at++;
        follows_moves = s.at[-1] != ']';
    }
    return 0;
}
