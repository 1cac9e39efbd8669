// One position a line: a FEN, then its score and result as columns, in brackets or as EPD. Or a
// table, which may have these in any of its columns.
#include <math.h>

#include "chess/fen.h"
#include "formats/decoder.h"

#define PADDING " \"'"
#define SEPARATORS "|,;\t"

static const Fault BAD_RESULT = "a result that is not from 0 to 1, nor 1-0, 0-1 or 1/2-1/2";
static const Fault BAD_SCORE = "a score that is not a number";

typedef enum { SCORE, RESULT, NOTHING } Field;

// The state of parsing a line. A field counts as read even if its value is missing.
typedef struct {
    Scanner rest;
    const DecodeOptions *options;
    int side, separator; // the separator before the value being read, or 0
    bool decimal_comma;
    bool is_read[2];
    Label label;
} Line;

static bool ends_value(const Scanner *s) {
    return at_end(s) || is_any_of(peek(s), PADDING SEPARATORS "[]");
}

static bool take_value(Scanner *s, const char *word) {
    Scanner rest = *s;
    if (!take_word(&rest, word) || !ends_value(&rest))
        return false;
    *s = rest;
    return true;
}

static bool take_missing_value(Scanner *s) {
    return at_end(s) || is_any_of(peek(s), SEPARATORS) || take_value(s, "-") ||
           take_value(s, "*") || take_value(s, "none") || take_value(s, "null") ||
           take_value(s, "nan") || take_value(s, "n/a");
}

static bool take_pgn_result(Scanner *s, int *result) {
    if (take_value(s, "1-0"))
        *result = RESULT_WIN;
    else if (take_value(s, "0-1"))
        *result = 0;
    else if (take_value(s, "1/2-1/2") || take_value(s, "1/2") || take_value(s, "\xc2\xbd-\xc2\xbd"))
        *result = RESULT_DRAW;
    else
        return false;
    return true;
}

static Fault take_result(Line *line) {
    Scanner *s = &line->rest;
    line->is_read[RESULT] = true;
    if (take_pgn_result(s, &line->label.result) || take_missing_value(s))
        return NULL;
    double result;
    if (!take_number(s, line->decimal_comma, &result) || !ends_value(s))
        return BAD_RESULT;
    if (line->options->signed_results) {
        if (result != -1 && result != 0 && result != 1)
            return "a result other than the -1, 0 or 1 that this file starts with";
        result = (result + 1) / 2;
    }
    if (result < 0 || result > 1)
        return BAD_RESULT;
    line->label.result = (int)lround(result * RESULT_WIN);
    return NULL;
}

static Fault take_score(Line *line) {
    Scanner *s = &line->rest;
    line->is_read[SCORE] = true;
    if (take_missing_value(s))
        return NULL;
    bool is_mate = take_char(s, '#'); // as in #-3
    const uint8_t *start = s->at;
    double score;
    if (!take_number(s, line->decimal_comma, &score) || !ends_value(s))
        return BAD_SCORE;
    // Spreadsheets that separate with semicolons group thousands with points.
    if (line->separator == ';' && s->at - start > 4 && s->at[-4] == '.' && fabs(score) >= 1)
        return "a score whose point could mark either decimals or thousands";
    line->label.score = rounded_score(is_mate ? copysign(MATE_SCORE, score) : score);
    return NULL;
}

static Fault take_bracketed_result(Line *line) {
    skip_any_of(&line->rest, PADDING);
    Fault fault = take_result(line);
    skip_any_of(&line->rest, PADDING);
    return fault || take_char(&line->rest, ']') ? fault : "a bracket that is not closed";
}

// EPD: c9 is the result, and ce the score for the side to move. Other operations are ignored.
static Fault take_operation(Line *line) {
    Scanner *s = &line->rest;
    if (take_word(s, "c9")) {
        skip_any_of(s, PADDING);
        return at_end(s) ? BAD_RESULT : take_result(line);
    }
    if (take_word(s, "ce")) {
        skip_any_of(s, PADDING);
        Fault fault = take_score(line);
        line->label = flip_label(line->label, line->side && !line->options->score_view, false);
        return fault;
    }
    for (bool quoted = false; !at_end(s) && (quoted || *s->at != ';'); s->at++) {
        if (*s->at == '|' && !quoted)
            return "a word where a number should be";
        quoted ^= *s->at == '"';
    }
    return NULL;
}

// The field of the next value that no bracket or operation labels.
static Field next_column(const Line *line) {
    TextColumns columns = line->options->columns;
    Field first = columns == COLUMNS_SCORE_RESULT || columns == COLUMNS_SCORE ? SCORE : RESULT;
    if (!line->is_read[first])
        return first;
    return columns == COLUMNS_SCORE || columns == COLUMNS_RESULT ? NOTHING : !first;
}

static Fault take_column(Line *line) {
    switch (next_column(line)) {
    case SCORE:
        return take_score(line);
    case RESULT:
        return take_result(line);
    default:
        return "more numbers than the file's first lines have";
    }
}

static bool starts_operation(Scanner s) { return is_letter(peek(&s)) && !take_missing_value(&s); }

static Fault take_label(Line *line) {
    Scanner *s = &line->rest;
    bool has_columns = false, has_operations = false, has_commas = false;
    while (!(line->is_read[SCORE] && line->is_read[RESULT])) {
        skip_any_of(s, PADDING);
        int separator = line->separator = is_any_of(peek(s), SEPARATORS) ? *s->at++ : 0;
        has_commas |= separator == ',';
        skip_any_of(s, separator == '\t' ? PADDING : PADDING "\t");
        line->decimal_comma = !has_commas || s->at[-1] == '"'; // as in 35,"0,5"
        if (at_end(s) && !(has_columns && separator && next_column(line) != NOTHING))
            break;
        Fault fault = NULL;
        if (take_char(s, '[')) {
            fault = take_bracketed_result(line);
        } else if (take_pgn_result(s, &line->label.result)) {
            line->is_read[RESULT] = true;
        } else if (starts_operation(*s) && !(has_columns && separator)) {
            fault = take_operation(line);
            has_operations = true;
        } else {
            fault = take_column(line);
            has_columns = true;
        }
        if (fault)
            return fault;
    }
    if (has_columns && !has_operations && next_column(line) != NOTHING &&
        !line->is_read[next_column(line)])
        return "one number where a score and a result should be";
    return NULL;
}

static Fault take_fen_and_label(Line *line, Position *position) {
    skip_any_of(&line->rest, PADDING);
    Fault fault = take_fen(&line->rest, position);
    line->side = position->side;
    return fault ? fault : take_label(line);
}

// The text up to the next separator that is not in quotes. `row` is left at that separator.
static Scanner take_cell(Scanner *row, int separator) {
    Scanner cell = *row;
    for (bool quoted = false; !at_end(row); row->at++) {
        if (!quoted && (*row->at == separator || (separator == ' ' && *row->at == '\t')))
            break;
        quoted ^= *row->at == '"';
    }
    cell.end = row->at;
    skip_any_of(&cell, PADDING "\t");
    return cell;
}

// The moves to mate, as in Lichess's evaluations, whose score is then empty.
static Fault take_mate(Line *line) {
    double moves;
    if (take_missing_value(&line->rest))
        return NULL;
    if (!take_number(&line->rest, false, &moves))
        return "a mate that is not a number";
    if (moves != 0 && line->label.score == NO_SCORE)
        line->label.score = moves > 0 ? MATE_SCORE : -MATE_SCORE;
    return NULL;
}

static Fault take_cell_value(Line *line, int column) {
    const TableColumns *table = &line->options->table;
    Scanner *s = &line->rest;
    Fault fault = NULL;
    if (column == table->result)
        fault = take_char(s, '[') ? take_bracketed_result(line) : take_result(line);
    else if (column == table->mate)
        fault = take_mate(line);
    else if (column != table->score)
        return NULL;
    else if (table->result >= 0 || !take_pgn_result(s, &line->label.result)) // a game's "score"
        fault = take_score(line);
    skip_any_of(s, PADDING "\t");
    return fault || at_end(s) ? fault : "more than one value in a column";
}

static Fault take_row(Line *line, Position *position) {
    const TableColumns *table = &line->options->table;
    const int separator = line->separator = table->separator;
    Scanner row = line->rest;
    for (int column = 0; column <= table->fen || column <= table->score ||
                         column <= table->result || column <= table->mate;
         column++) {
        if (separator == ' ')
            skip_any_of(&row, " \t");
        if (separator == ' ' ? at_end(&row) : column && !take_char(&row, separator))
            return "a row with too few columns";
        Fault fault;
        if (column == table->fen && separator == ' ') {
            skip_any_of(&row, PADDING);
            fault = take_fen(&row, position);
            skip_any_of(&row, "\"'");
        } else {
            line->rest = take_cell(&row, separator);
            fault = column == table->fen ? take_fen(&line->rest, position)
                                         : take_cell_value(line, column);
        }
        if (fault)
            return fault;
    }
    return NULL;
}

static Fault take_position(Decoder *d, Scanner text) {
    Position position;
    Line line = {text, &d->options, WHITE, 0, true, {false, false}, {NO_SCORE, NO_RESULT}};
    Fault fault = d->options.table.separator ? take_row(&line, &position)
                                             : take_fen_and_label(&line, &position);
    if (fault)
        return fault;
    if (line.label.score == NO_SCORE && line.label.result == NO_RESULT &&
        !d->options.keep_unlabelled)
        return "neither a score nor a result with the FEN";
    emit_lone(d, &position, label_for_stm(d, line.label, position.side, PERSPECTIVE_WHITE));
    return NULL;
}

// `take_line` trims tabs, which at either end of a row stand for empty cells.
static Scanner with_outer_tabs(Scanner line, Scanner untrimmed) {
    while (line.at > untrimmed.at && is_any_of(line.at[-1], " \t"))
        line.at--;
    while (line.end < untrimmed.end && is_any_of(*line.end, " \t"))
        line.end++;
    return line;
}

// Blank, a comment, or the bare separators that a spreadsheet saves for an empty row. A row of a
// table may start with a mate, such as #-3.
static bool is_empty_line(Scanner line, const TableColumns *table) {
    skip_any_of(&line, PADDING SEPARATORS);
    if (!take_char(&line, '#'))
        return at_end(&line);
    take_sign(&line);
    return !(table->separator && table->fen > 0 && is_digit(peek(&line)));
}

void decode_text(Decoder *d) {
    for (Scanner text = {d->start, d->end}; !at_end(&text);) {
        const uint8_t *start = text.at;
        Scanner line = take_line(&text);
        if (d->options.table.separator == '\t')
            line = with_outer_tabs(line, (Scanner){start, text.at});
        Fault fault = is_empty_line(line, &d->options.table) ? NULL : take_position(d, line);
        if (fault && !skip_bad(d, fault, start, (size_t)(text.at - start)))
            return;
    }
}

size_t find_text_boundary(const uint8_t *bytes, size_t size) {
    Scanner text = {bytes, bytes + size};
    take_line(&text);
    return at_end(&text) ? 0 : (size_t)(text.at - bytes);
}

FenReport stoker_read_fen(const uint8_t *bytes, size_t size, ChessSample *sample) {
    Scanner text = {bytes, bytes + size};
    Position position;
    FenReport report = {take_board_and_side(&text, &position), 0};
    if (!report.fault)
        report.fault = at_end(&text) ? king_fault(&position) : BAD_SIDE;
    if (!report.fault)
        write_sample(sample, &position, (Label){NO_SCORE, NO_RESULT});
    if (report.fault == BAD_BOARD)
        for (report.rank = 8; bytes < text.at; bytes++)
            report.rank -= *bytes == '/';
    return report;
}
