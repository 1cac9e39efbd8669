// Shared by all formats: labels, the filter, the holdout, the output records and fault reports.
#pragma once

#include <stdlib.h>

#include "chess/position.h"
#include "formats/formats_api.h"
#include "formats/nibbles.h"

#define RECORD_BYTES 32 // of bulletformat, its forge variant and marlinformat
#define RESULT_DRAW (RESULT_WIN / 2)
#define MATE_SCORE 32000 // the score of a mate in text or PGN
#define STOCKFISH_NO_SCORE 32002

typedef struct {
    DecodeOptions options;
    const uint8_t *start, *end;
    uint64_t seed;
    void *output;
    size_t capacity;
    DecodeReport report;
} Decoder;

typedef struct {
    int score, result;
} Label;

void decode_bullet(Decoder *decoder);
void decode_forge(Decoder *decoder);
void decode_marlin(Decoder *decoder);
void decode_viri(Decoder *decoder);
void decode_binpack(Decoder *decoder);
void decode_plain(Decoder *decoder);
void decode_text(Decoder *decoder);
void decode_pgn(Decoder *decoder);

size_t find_viri_boundary(const uint8_t *bytes, size_t size);
size_t find_plain_boundary(const uint8_t *bytes, size_t size);
size_t find_text_boundary(const uint8_t *bytes, size_t size);
size_t find_pgn_boundary(const uint8_t *bytes, size_t size);

// Each viriformat game also starts with a marlinformat record.
Fault read_marlin_record(const uint8_t *record, Position *position, Label *label);

// Record that `size` bytes were lost to a fault at `place`. Returns whether to go on decoding.
INLINE bool skip_bad(Decoder *d, Fault fault, const uint8_t *place, size_t size) {
    if (!d->report.fault) {
        d->report.fault = fault;
        d->report.fault_offset = (size_t)(place - d->start);
    }
    d->report.bad_records++;
    d->report.bad_bytes += size;
    return d->options.skip_bad;
}

// Round to the nearest score that 16 bits hold.
int rounded_score(double score);

INLINE int stored_score(int16_t score) { return score == NO_SCORE ? NO_SCORE + 1 : score; }
INLINE int stockfish_score(int16_t score) {
    return score == STOCKFISH_NO_SCORE ? NO_SCORE : stored_score(score);
}

// Converters carry Stockfish's mark into other formats, with either sign. It stays a number there,
// so that `max_score` drops it as other trainers' filters do, and converting again keeps it.
INLINE bool is_unscored(int score) { return score == NO_SCORE || abs(score) == STOCKFISH_NO_SCORE; }

// Give the score, the result or both for the other side. NO_SCORE is its own negative in 16 bits.
INLINE Label flip_label(Label label, bool score, bool result) {
    return (Label){(int16_t)(score ? -label.score : label.score),
                   result && label.result != NO_RESULT ? RESULT_WIN - label.result : label.result};
}

// Convert a label from the file's perspective to that of the side to move.
INLINE Label label_for_stm(const Decoder *d, Label label, int side, Perspective format_default) {
    Perspective score = d->options.score_view ? d->options.score_view : format_default;
    Perspective result = d->options.result_view ? d->options.result_view : format_default;
    return flip_label(label, side & (score == PERSPECTIVE_WHITE),
                      side & (result == PERSPECTIVE_WHITE));
}

// The holdout split hashes content, so it doesn't depend on the seed or on a file's name or order.
INLINE bool in_wanted_part(const Decoder *d, uint64_t hash) {
    return (hash >> 32 < d->options.holdout) == d->options.keep_holdout;
}

INLINE bool lone_position_wanted(const Decoder *d, Bitboard squares, Label label) {
    return !d->options.holdout || in_wanted_part(d, mix(mix(squares) + (uint16_t)label.score +
                                                        ((uint64_t)label.result << 16)));
}

// 0, 1 or 2, for the nearest of a loss, a draw and a win. It rounds alike from either perspective.
INLINE int outcome_of(int result) {
    return (result >= RESULT_WIN / 4) + (result > 3 * RESULT_WIN / 4);
}

// Whether the score favours a side that didn't win by more than `limit`.
INLINE bool disagrees(Label label, int limit) {
    if (is_unscored(label.score) || label.result == NO_RESULT)
        return false;
    const int outcome = outcome_of(label.result);
    return (outcome < 2 && label.score > limit) || (outcome > 0 && label.score < -limit);
}

INLINE bool passes_rare_rules(const Decoder *d, int pieces, Label label) {
    const ChessFilter *filter = &d->options.filter;
    const uint32_t draw = (uint32_t)mix(d->seed + d->report.seen); // skip_randomly has the top half
    return pieces <= MAX_PIECES && draw >= filter->skip_by_pieces[pieces] &&
           !disagrees(label, filter->max_disagreement);
}

// The rules that apply even to bulletformat. This counts the position, so call it once for each.
INLINE bool passes_basic_rules(Decoder *d, int pieces, Label label) {
    const ChessFilter *filter = &d->options.filter;
    const int score = label.score;
    d->report.seen++;
    if (filter->skip_randomly && mix(d->seed + d->report.seen) >> 32 < filter->skip_randomly)
        return false;
    if (UNLIKELY(filter->has_rare_rules) && !passes_rare_rules(d, pieces, label))
        return false;
    return (pieces >= filter->min_pieces) & (pieces <= filter->max_pieces) &
           (score == NO_SCORE || abs(score) <= filter->max_score) &
           !(filter->skip_unscored && is_unscored(score));
}

INLINE bool passes_move_rules(const ChessFilter *filter, const Position *p, Move move) {
    bool captures = p->theirs & bit(destination(move)) & all_if(move != NO_MOVE);
    if (UNLIKELY(kind_of(move) != ORDINARY)) {
        captures |= kind_of(move) == EN_PASSANT;
        if (kind_of(move) == PROMOTION ? filter->skip_promotions
                                       : kind_of(move) == CASTLING && filter->skip_castling)
            return false;
    }
    return !(captures & filter->skip_captures);
}

INLINE Bitboard flipped_if(bool turn, Bitboard squares) {
    return squares ^ ((squares ^ __builtin_bswap64(squares)) & all_if(turn));
}

INLINE void write_sample(ChessSample *sample, const Position *p, Label label) {
    Planes planes = {{flipped_if(p->side, p->type[0]), flipped_if(p->side, p->type[1]),
                      flipped_if(p->side, p->type[2]), flipped_if(p->side, p->theirs)}};
    sample->occupied = flipped_if(p->side, occupied(p));
    pack_pieces(sample->occupied, planes, sample->pieces);
    sample->score = (int16_t)label.score;
    sample->result = (uint16_t)label.result;
    sample->unused = 0;
}

INLINE void write_position(ChessPosition *full, const Position *p, Move move, Label label) {
    Label for_white = flip_label(label, p->side, p->side);
    *full = (ChessPosition){
        .occupied = occupied(p),
        .ply = p->ply,
        .score = (int16_t)for_white.score,
        .result = (uint16_t)for_white.result,
        .move = (uint16_t)move,
        .clock = (uint16_t)p->clock,
        .black_to_move = p->side,
        .en_passant = (uint8_t)(p->en_passant ? lowest_bit(p->en_passant) : NO_EN_PASSANT),
    };
    Planes planes = {{p->type[0] ^ p->castling, p->type[1], p->type[2] ^ p->castling,
                      p->side == BLACK ? p->ours : p->theirs}};
    pack_pieces(full->occupied, planes, full->pieces);
}

INLINE Position board_of(const ChessPosition *full) {
    Planes code = unpack_pieces(full->occupied, full->pieces);
    Bitboard castling = code.bit[1] & code.bit[2]; // type 6
    Position position = {.type = {code.bit[0] ^ castling, code.bit[1], code.bit[2] ^ castling},
                         .castling = castling};
    set_sides(&position, full->occupied, code.bit[3], full->black_to_move);
    return position;
}

INLINE Label stm_label_of(const ChessPosition *full) {
    return flip_label((Label){full->score, full->result}, full->black_to_move, full->black_to_move);
}

// Write a valid position to the output if it passes the filter. `label` is for the side to move.
INLINE void emit(Decoder *d, const Position *p, Move move, Label label) {
    const ChessFilter *filter = &d->options.filter;
    bool in_plies = p->ply == NO_PLY || (p->ply >= filter->min_ply && p->ply <= filter->max_ply);
    bool passes = passes_basic_rules(d, count_bits(occupied(p)), label);
    if (!(passes & in_plies & passes_move_rules(filter, p, move)))
        return;
    size_t index = d->report.kept;
    d->report.kept += !(filter->skip_checks && in_check(p));
    if (UNLIKELY(index >= d->capacity))
        return;
    if (d->options.full_positions)
        write_position((ChessPosition *)d->output + index, p, move, label);
    else
        write_sample((ChessSample *)d->output + index, p, label);
}

// As `emit`, for a format without games, in which each position is held out or not by itself.
INLINE void emit_lone(Decoder *d, const Position *p, Label label) {
    if (lone_position_wanted(d, flipped_if(p->side, occupied(p)), label))
        emit(d, p, NO_MOVE, label);
}

// Discard the positions of a game that turned out to be bad. `before` is the report at its start.
INLINE void roll_back(Decoder *d, DecodeReport before) {
    d->report.kept = before.kept;
    d->report.seen = before.seen;
}
