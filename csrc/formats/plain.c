// Stockfish's plain text: for each position, lines of a key and a value, and then a line "e".
#include "chess/fen.h"
#include "chess/notation.h"
#include "formats/decoder.h"

#define MAX_GAME_BYTES (1 << 17) // over a thousand plies

typedef struct {
    Position position;
    Scanner fen, move; // both empty until they are seen
    Label label;
    int ply;
} Entry;

static bool take_key(Scanner *line, const char *key) {
    bool found = take_word(line, key);
    skip_any_of(line, " \t");
    return found;
}

// Unknown keys are ignored, as in Stockfish's own reader.
static Fault read_field(Scanner line, Entry *entry) {
    double number;
    if (take_key(&line, "fen")) {
        if (!at_end(&entry->fen))
            return "a second fen before the line \"e\"";
        entry->fen = line;
    } else if (take_key(&line, "move")) {
        entry->move = line;
    } else if (take_key(&line, "score")) {
        if (!take_number(&line, false, &number) || !at_end(&line))
            return "a score that is not a number";
        entry->label.score = stockfish_score((int16_t)rounded_score(number));
    } else if (take_key(&line, "ply")) {
        if (!take_count(&line, &entry->ply) || !at_end(&line))
            return "a ply that is not a whole number";
    } else if (take_key(&line, "result")) {
        if (!take_number(&line, false, &number) || !at_end(&line) ||
            (number != -1 && number != 0 && number != 1))
            return "a result other than -1, 0 or 1";
        entry->label.result = ((int)number + 1) * RESULT_DRAW;
    }
    return NULL;
}

// Takes all lines up to the next "e", even after a fault. `place` becomes the line at fault.
static Fault take_entry(Scanner *text, Entry *entry, const uint8_t **place) {
    *entry = (Entry){.label = {NO_SCORE, NO_RESULT}, .ply = NO_PLY};
    Fault fault = NULL;
    while (!at_end(text)) {
        Scanner line = take_line(text), word = line;
        if (take_word(&word, "e") && at_end(&word))
            return fault;
        if (!fault && (fault = read_field(line, entry)))
            *place = line.at;
    }
    return fault ? fault : "an entry that is cut short of its line \"e\"";
}

static Fault interpret(Entry *entry, Move *move, const uint8_t **place) {
    if (at_end(&entry->fen))
        return "an entry without a fen";
    if (entry->label.score == NO_SCORE && entry->label.result == NO_RESULT)
        return "an entry with neither a score nor a result";
    Scanner fen = entry->fen;
    Fault fault = take_fen(&fen, &entry->position);
    if (fault || !at_end(&fen)) {
        *place = entry->fen.at;
        return fault ? fault : "a FEN whose last fields can't be read";
    }
    if (entry->ply != NO_PLY)
        entry->position.ply = entry->ply;
    if (read_uci_move(entry->move, &entry->position, move))
        return NULL;
    *place = entry->move.at;
    return "a move that can't be played";
}

// Nothing marks a game's start, but within one the ply rises.
static bool continues_game(int last_ply, int ply) { return last_ply != NO_PLY && ply > last_ply; }

static void skip_blank_lines(Scanner *text) {
    for (Scanner rest = *text; !at_end(&rest); *text = rest) {
        Scanner line = take_line(&rest);
        if (!at_end(&line) && peek(&line) != '#')
            return;
    }
}

// Games often share their first position, so this hashes the FENs and scores of the whole game.
static uint64_t hash_game(Scanner text) {
    uint64_t hash = 0;
    Entry entry;
    const uint8_t *place;
    for (int last_ply = NO_PLY; !take_entry(&text, &entry, &place); last_ply = entry.ply) {
        if (hash && !continues_game(last_ply, entry.ply))
            break;
        hash = mix(hash + (uint16_t)entry.label.score);
        if (!at_end(&entry.fen))
            hash ^= hash_bytes(entry.fen.at, (size_t)(entry.fen.end - entry.fen.at));
    }
    return hash;
}

void decode_plain(Decoder *d) {
    Scanner text = {d->start, d->end};
    int last_ply = NO_PLY;
    bool wanted = true;
    for (skip_blank_lines(&text); !at_end(&text); skip_blank_lines(&text)) {
        const uint8_t *start = text.at, *place = start;
        Entry entry;
        Move move;
        Fault fault = take_entry(&text, &entry, &place);
        if (fault || (fault = interpret(&entry, &move, &place))) {
            if (!skip_bad(d, fault, place, (size_t)(text.at - start)))
                return;
            continue;
        }
        if (d->options.holdout && !continues_game(last_ply, entry.ply))
            wanted = in_wanted_part(d, hash_game((Scanner){start, d->end}));
        last_ply = entry.ply;
        if (wanted)
            emit(d, &entry.position, move,
                 label_for_stm(d, entry.label, entry.position.side, PERSPECTIVE_STM));
    }
}

// The start of a game, so that the holdout never splits one. Beyond MAX_GAME_BYTES, any entry.
size_t find_plain_boundary(const uint8_t *bytes, size_t size) {
    Scanner text = {bytes, bytes + size};
    Entry entry;
    const uint8_t *place;
    take_line(&text); // the tail of a line, which may look like "e"
    take_entry(&text, &entry, &place);
    const uint8_t *first_entry = text.at;
    for (int last_ply = NO_PLY; !at_end(&text); last_ply = entry.ply) {
        const uint8_t *start = text.at;
        take_entry(&text, &entry, &place);
        if (start > first_entry && !at_end(&text) && !continues_game(last_ply, entry.ply))
            return (size_t)(start - bytes);
    }
    return size > MAX_GAME_BYTES && first_entry < text.end ? (size_t)(first_entry - bytes) : 0;
}
