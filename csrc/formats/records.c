// The formats of 32-byte records: bulletformat, its early forge variant, and marlinformat.
#include "formats/decoder.h"

static const Fault TOO_MANY_PIECES = "more than 32 pieces";
static const Fault UNKNOWN_PIECE = "an unknown piece code";
static const Fault UNKNOWN_RESULT = "a result other than 0, 1 or 2";

// The bit, at its index in the piece list, of the piece on `square`. Zero if the square is empty.
INLINE uint64_t place_of(Bitboard squares, int square) {
    return (squares >> square & 1) << count_bits(squares & bits_below(square));
}

// This is the training hot path, so it works on the list as it is, without building a board.
INLINE Fault bullet_fault(const uint8_t *record, bool has_king_squares) {
    Bitboard squares = read_u64(record);
    int count = count_bits(squares);
    if (UNLIKELY(count > MAX_PIECES))
        return TOO_MANY_PIECES;
    Planes code = planes_by_place(record + 8);
    uint64_t used = bits_below(count);
    if (UNLIKELY(code.bit[1] & code.bit[2] & used))
        return UNKNOWN_PIECE;
    uint64_t both_kings = code.bit[0] & code.bit[2] & used;
    uint64_t our_king = both_kings & ~code.bit[3], their_king = both_kings & code.bit[3];
    if (UNLIKELY(!is_one_bit(our_king) || !is_one_bit(their_king)))
        return "a board without exactly one king a side";
    uint64_t on_first_rank = bits_below(count_bits(squares & RANK_1));
    uint64_t on_last_rank = used ^ used >> count_bits(squares >> 56);
    if (UNLIKELY((on_first_rank | on_last_rank) & ~(code.bit[0] | code.bit[1] | code.bit[2])))
        return "a pawn on the first or last rank";
    if (UNLIKELY(record[26] > 2))
        return UNKNOWN_RESULT;
    if (has_king_squares &&
        UNLIKELY((record[27] | record[28]) > 63 || place_of(squares, record[27]) != our_king ||
                 place_of(squares, record[28] ^ 56) != their_king))
        return "king squares that disagree with the board";
    return NULL;
}

// bulletformat has no colours, so the side to move is taken to be White.
static void emit_bullet_board(Decoder *d, const uint8_t *record, Label label) {
    Planes code = unpack_pieces(read_u64(record), record + 8);
    Position position = {.type = {code.bit[0], code.bit[1], code.bit[2]}, .ply = NO_PLY};
    set_sides(&position, read_u64(record), code.bit[3], WHITE);
    emit_lone(d, &position, label);
}

INLINE Fault take_bullet(Decoder *d, const uint8_t *record, bool has_king_squares) {
    Fault fault = bullet_fault(record, has_king_squares);
    if (UNLIKELY(fault))
        return fault;
    Bitboard squares = read_u64(record);
    Label label = {stored_score((int16_t)read_u16(record + 24)), record[26] * RESULT_DRAW};
    if (UNLIKELY(d->options.full_positions | d->options.filter.skip_checks)) {
        emit_bullet_board(d, record, label);
    } else if (lone_position_wanted(d, squares, label) &&
               passes_basic_rules(d, count_bits(squares), label) &&
               d->report.kept++ < d->capacity) {
        ChessSample *sample = (ChessSample *)d->output + d->report.kept - 1;
        memcpy(sample, record, offsetof(ChessSample, score));
        sample->score = (int16_t)label.score;
        sample->result = (uint16_t)label.result;
        sample->unused = 0;
    }
    return NULL;
}

INLINE Fault take_bullet_record(Decoder *d, const uint8_t *record) {
    return take_bullet(d, record, true);
}

// The other side's pieces are 6 to 11 here, where bulletformat has 8 to 13.
INLINE Fault take_forge_record(Decoder *d, const uint8_t *record) {
    uint8_t converted[RECORD_BYTES];
    memcpy(converted, record, sizeof converted);
    for (int at = 8; at < 24; at += 8) {
        uint64_t codes = read_u64(record + at);
        uint64_t from_6 = (codes >> 3 | (codes >> 2 & codes >> 1)) & NIBBLE_ONES;
        uint64_t from_12 = codes >> 3 & codes >> 2 & NIBBLE_ONES;
        codes = (codes + 2 * (from_6 ^ from_12)) | 15 * from_12; // 15 is unknown to both formats
        memcpy(converted + at, &codes, sizeof codes);
    }
    return take_bullet(d, converted, false);
}

Fault read_marlin_record(const uint8_t *record, Position *position, Label *label) {
    Bitboard squares = read_u64(record);
    if (count_bits(squares) > MAX_PIECES)
        return TOO_MANY_PIECES;
    Planes code = unpack_pieces(squares, record + 8);
    Bitboard castling = code.bit[1] & code.bit[2]; // type 6
    int side = record[24] >> 7, en_passant = record[24] & 127;
    if (castling & code.bit[0])
        return UNKNOWN_PIECE;
    if (en_passant > NO_EN_PASSANT ||
        (en_passant < NO_EN_PASSANT && !(bit(en_passant) & en_passant_rank(side))))
        return "an en passant square on the wrong rank";
    if (record[30] > 2)
        return UNKNOWN_RESULT;
    *position = (Position){
        .type = {code.bit[0] ^ castling, code.bit[1], code.bit[2] ^ castling},
        .castling = castling,
        .en_passant = en_passant == NO_EN_PASSANT ? 0 : bit(en_passant),
        .ply = ply_of(read_u16(record + 26), side),
        .clock = record[25],
    };
    set_sides(position, squares, code.bit[3], side);
    *label = (Label){stored_score((int16_t)read_u16(record + 28)), record[30] * RESULT_DRAW};
    return board_fault(position);
}

INLINE Fault take_marlin_record(Decoder *d, const uint8_t *record) {
    Position position;
    Label label;
    Fault fault = read_marlin_record(record, &position, &label);
    if (!fault)
        emit_lone(d, &position, label_for_stm(d, label, position.side, PERSPECTIVE_WHITE));
    return fault;
}

// A macro rather than a function pointer, so that each format's loop is compiled as one piece.
#define DEFINE_RECORD_DECODER(name, take_record)                                                   \
    void name(Decoder *d) {                                                                        \
        const uint8_t *record = d->start, *end = d->end;                                           \
        for (; end - record >= RECORD_BYTES; record += RECORD_BYTES) {                             \
            Fault fault = take_record(d, record);                                                  \
            if (UNLIKELY(fault) && !skip_bad(d, fault, record, RECORD_BYTES))                      \
                return;                                                                            \
        }                                                                                          \
        if (record < end)                                                                          \
            skip_bad(d, "a record that is cut short", record, (size_t)(end - record));             \
    }

DEFINE_RECORD_DECODER(decode_bullet, take_bullet_record)
DEFINE_RECORD_DECODER(decode_forge, take_forge_record)
DEFINE_RECORD_DECODER(decode_marlin, take_marlin_record)
