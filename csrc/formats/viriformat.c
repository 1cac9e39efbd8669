// viriformat: games, each a marlinformat record, then (move, score) entries, then a zero entry.
#include "formats/decoder.h"

#define ENTRY_BYTES 4

// Start records hold zero words too, and about one in 10,000 of those is followed by bytes that
// look like a record. This many valid games in a row leave no real doubt.
#define GAMES_TO_CONFIRM 4

// Just past the next zero entry, or NULL.
static const uint8_t *past_end_mark(const uint8_t *at, const uint8_t *end) {
    for (; end - at >= ENTRY_BYTES; at += ENTRY_BYTES)
        if (!read_u32(at))
            return at + ENTRY_BYTES;
    return NULL;
}

static bool starts_game(const uint8_t *at, const uint8_t *end) {
    Position position;
    Label label;
    return end - at >= RECORD_BYTES && !read_marlin_record(at, &position, &label);
}

size_t find_viri_boundary(const uint8_t *bytes, size_t size) {
    const uint8_t *end = bytes + size;
    for (const uint8_t *first = bytes; (first = past_end_mark(first, end));) {
        const uint8_t *game = first;
        for (int games = 1; game && starts_game(game, end); games++) {
            if (games == GAMES_TO_CONFIRM)
                return (size_t)(game - bytes);
            game = past_end_mark(game + RECORD_BYTES, end);
        }
    }
    return 0;
}

// Returns the first entry whose move can't be played, or NULL.
static const uint8_t *replay(Decoder *d, Position position, int result, const uint8_t *entry) {
    for (; read_u32(entry); entry += ENTRY_BYTES) {
        Move move = read_u16(entry);
        if (UNLIKELY(!can_play(&position, move)))
            return entry;
        Label label = {stored_score((int16_t)read_u16(entry + 2)), result};
        emit(d, &position, move, label_for_stm(d, label, position.side, PERSPECTIVE_WHITE));
        play(&position, move);
    }
    return NULL;
}

// On a fault, `place` is moved from the game's start to the entry at fault, if there is one.
static Fault take_game(Decoder *d, const uint8_t **place, const uint8_t *next_game) {
    const uint8_t *game = *place;
    Position position;
    Label label;
    Fault fault = read_marlin_record(game, &position, &label);
    if (fault ||
        (d->options.holdout && !in_wanted_part(d, hash_bytes(game, (size_t)(next_game - game)))))
        return fault;
    const uint8_t *bad_entry = replay(d, position, label.result, game + RECORD_BYTES);
    if (!bad_entry)
        return NULL;
    *place = bad_entry;
    return "a move that can't be played";
}

void decode_viri(Decoder *d) {
    for (const uint8_t *game = d->start, *next; game < d->end; game = next) {
        next = d->end - game > RECORD_BYTES ? past_end_mark(game + RECORD_BYTES, d->end) : NULL;
        if (!next) {
            skip_bad(d, "a game that is cut short", game, (size_t)(d->end - game));
            return;
        }
        DecodeReport before = d->report;
        const uint8_t *place = game;
        Fault fault = take_game(d, &place, next);
        if (!fault)
            continue;
        roll_back(d, before);
        while (next && next < d->end && !starts_game(next, d->end))
            next = past_end_mark(next, d->end);
        next = next ? next : d->end;
        if (!skip_bad(d, fault, place, (size_t)(next - game)))
            return;
    }
}
