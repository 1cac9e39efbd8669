// Writing positions as bulletformat, marlinformat, viriformat or lines of `FEN | score | result`.
#include "formats/decoder.h"

INLINE void write_u16(uint8_t *at, int value) {
    at[0] = (uint8_t)value;
    at[1] = (uint8_t)(value >> 8);
}

INLINE int full_move_of(const ChessPosition *full) {
    return full->ply == NO_PLY ? 1 : full->ply / 2 < UINT16_MAX ? full->ply / 2 + 1 : UINT16_MAX;
}

static uint8_t *write_bullet(uint8_t *at, const ChessPosition *full, EncodeReport *report) {
    Position p = board_of(full);
    Label label = stm_label_of(full);
    ChessSample sample;
    write_sample(&sample, &p, label);
    memcpy(at, &sample, RECORD_BYTES); // the two layouts agree up to the score
    at[26] = (uint8_t)outcome_of(label.result);
    at[27] = (uint8_t)(lowest_bit(kings(&p) & p.ours) ^ 56 * p.side);
    at[28] = (uint8_t)(lowest_bit(kings(&p) & p.theirs) ^ 56 * !p.side);
    report->castling_rights += p.castling != 0;
    report->en_passant_squares += full->en_passant != NO_EN_PASSANT;
    return at + RECORD_BYTES;
}

static uint8_t *write_marlin(uint8_t *at, const ChessPosition *full, EncodeReport *report) {
    memcpy(at, full, offsetof(ChessPosition, ply));
    at[24] = (uint8_t)(full->black_to_move << 7 | full->en_passant);
    at[25] = (uint8_t)(full->clock < UINT8_MAX ? full->clock : UINT8_MAX);
    write_u16(at + 26, full_move_of(full));
    write_u16(at + 28, full->score);
    write_u16(at + 30, outcome_of(full->result));
    report->long_clocks += full->clock > UINT8_MAX;
    return at + RECORD_BYTES;
}

INLINE uint8_t *write_text(uint8_t *at, const char *text) {
    memcpy(at, text, strlen(text));
    return at + strlen(text);
}

static uint8_t *write_number(uint8_t *at, int number) {
    if (number < 0)
        *at++ = '-';
    uint8_t digits[10], *digit = digits;
    for (unsigned rest = (unsigned)abs(number); digit == digits || rest; rest /= 10)
        *digit++ = (uint8_t)('0' + rest % 10);
    while (digit > digits)
        *at++ = *--digit;
    return at;
}

static uint8_t *write_board(uint8_t *at, const ChessPosition *full) {
    for (int first = 56; first >= 0; first -= 8) {
        int place = count_bits(full->occupied & bits_below(first)), file = 0;
        for (Bitboard rank = full->occupied >> first & RANK_1; rank; rank &= rank - 1) {
            int gap = lowest_bit(rank) - file;
            *at = (uint8_t)('0' + gap);
            at += gap > 0;
            *at++ = (uint8_t) "PNBRQKR?pnbrqkr?"[code_at(full->pieces, place++)];
            file += gap + 1;
        }
        *at = (uint8_t)('8' - file);
        at += file < 8;
        *at++ = first ? '/' : ' ';
    }
    return at;
}

// X-FEN: K or Q for the outermost rook of a wing, and in Chess960 the file of any other.
static uint8_t *write_castling(uint8_t *at, const Position *p, int side) {
    Bitboard home = (side == p->side ? p->ours : p->theirs) & back_rank(side);
    Bitboard king = kings(p) & home, all = king ? rooks(p) & home : 0;
    for (Bitboard rights = all & p->castling; rights; rights ^= bit(highest_bit(rights))) {
        int square = highest_bit(rights);
        bool is_kingside = bit(square) > king;
        bool is_outermost = square == (is_kingside ? highest_bit(all) : lowest_bit(all));
        *at++ = (uint8_t)((is_outermost ? "QK"[is_kingside] : 'A' + square % 8) | 32 * side);
    }
    return at;
}

static uint8_t *write_line(uint8_t *at, const ChessPosition *full) {
    Position position = board_of(full);
    uint8_t *castling = write_text(write_board(at, full), full->black_to_move ? "b " : "w ");
    at = write_castling(write_castling(castling, &position, WHITE), &position, BLACK);
    at = write_text(at, at == castling ? "- " : " ");
    if (full->en_passant == NO_EN_PASSANT) {
        *at++ = '-';
    } else {
        *at++ = (uint8_t)('a' + full->en_passant % 8);
        *at++ = (uint8_t)('1' + full->en_passant / 8);
    }
    at = write_number(write_text(at, " "), full->clock);
    at = write_number(write_text(at, " "), full_move_of(full));
    at = write_number(write_text(at, " | "), full->score);
    static const char results[3][8] = {" | 0.0\n", " | 0.5\n", " | 1.0\n"};
    return write_text(at, results[outcome_of(full->result)]);
}

// Give the position both a score and a result, or return false to drop it.
INLINE bool complete(ChessPosition *full, MissingLabels missing, EncodeReport *report) {
    bool no_score = full->score == NO_SCORE, no_result = full->result == NO_RESULT;
    if (missing == MISSING_DROP ? no_score || no_result : no_score && no_result) {
        report->dropped_without_score += no_score;
        report->dropped_without_result += !no_score;
        return false;
    }
    report->mate_scores += !is_unscored(full->score) && abs(full->score) > MAX_NON_MATE_SCORE;
    report->marked_scores += no_score ? missing == MISSING_MARK : is_unscored(full->score);
    report->invented_zeros += no_score && missing == MISSING_FILL;
    report->invented_draws += no_result;
    if (no_score)
        full->score =
            missing == MISSING_MARK ? STOCKFISH_NO_SCORE * (1 - 2 * full->black_to_move) : 0;
    if (no_result)
        full->result = RESULT_DRAW;
    report->rounded_results += full->result % RESULT_DRAW != 0;
    return true;
}

static bool is_same_position(const Position *a, const Position *b) {
    return a->ours == b->ours && a->theirs == b->theirs && a->side == b->side &&
           a->castling == b->castling && !memcmp(a->type, b->type, sizeof a->type);
}

static uint8_t *end_game(uint8_t *at) {
    memset(at, 0, 4);
    return at + 4;
}

// Within a game, a position without a score gets Stockfish's mark, since the game would be cut in
// two without it. The default filter drops such a score.
static uint8_t *write_games(uint8_t *at, const ChessPosition *positions, size_t count,
                            MissingLabels missing, EncodeReport *report) {
    Position next = {0}; // what the last move that was written leads to
    bool is_in_game = false;
    for (size_t i = 0; i < count; i++) {
        ChessPosition full = positions[i];
        Position position = board_of(&full);
        bool continues = is_in_game && is_same_position(&position, &next) &&
                         full.result == positions[i - 1].result &&
                         (full.ply == NO_PLY || full.ply == positions[i - 1].ply + 1);
        bool has_move = full.move != NO_MOVE && can_play(&position, full.move);
        report->dropped_without_move += !has_move;
        bool is_kept =
            has_move &&
            complete(&full, continues && missing == MISSING_DROP ? MISSING_MARK : missing, report);
        if (is_in_game && !(continues && is_kept))
            at = end_game(at);
        is_in_game = is_kept;
        if (!is_kept)
            continue;
        if (!continues) {
            at = write_marlin(at, &full, report);
            report->games++;
        }
        write_u16(at, full.move);
        write_u16(at + 2, full.score);
        at += 4;
        report->written++;
        next = position;
        play(&next, full.move);
    }
    return is_in_game ? end_game(at) : at;
}

size_t stoker_encode(ChessFormat format, const ChessPosition *positions, size_t count,
                     MissingLabels missing, uint8_t *output, EncodeReport *report) {
    if (format == FORMAT_VIRI)
        return (size_t)(write_games(output, positions, count, missing, report) - output);
    EncodeReport counts = *report; // a local copy, which `output` can't alias
    uint8_t *at = output;
    for (size_t i = 0; i < count; i++) {
        ChessPosition full = positions[i];
        if (!complete(&full, missing, &counts))
            continue;
        at = format == FORMAT_BULLET   ? write_bullet(at, &full, &counts)
             : format == FORMAT_MARLIN ? write_marlin(at, &full, &counts)
                                       : write_line(at, &full);
        counts.written++;
    }
    *report = counts;
    return (size_t)(at - output);
}
