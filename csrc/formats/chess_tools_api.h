// The data tools: reading PGN, counting what positions hold, and writing them in other formats.
#pragma once

#include "formats/chess_data_api.h"

#define LARGEST_PLAIN_SCORE 10000 // beyond it, a score stands for a mate or a tablebase win
#define LONGEST_ENCODING 128      // bytes, of one position in any format

typedef struct {
    DecodeReport decoded; // a bad record is a whole game
    size_t consumed;      // bytes
    size_t games, other_variants;
} PgnReport;

// Decode the games that `bytes` surely holds whole: unless `is_last`, all but the final one.
STOKER_API PgnReport stoker_decode_pgn(const DecodeOptions *options, const uint8_t *bytes,
                                       size_t size, bool is_last, uint64_t seed,
                                       ChessPosition *positions, size_t capacity);

// What becomes of a position that lacks a score or a result.
typedef enum {
    GAPS_DROP,
    GAPS_FILL, // with a score of 0, or a draw
    GAPS_MARK  // a score with Stockfish's 32002
} Gaps;

// What was written, and counts of the positions of which something could not be.
typedef struct {
    size_t written;
    size_t dropped_without_score, dropped_without_result;
    size_t marked_scores, invented_zeros, invented_draws, rounded_results, mate_scores;
    size_t castling_rights, en_passant_squares, long_clocks;
} EncodeReport;

// Write bulletformat, marlinformat or text, add to `report`, and return the number of bytes.
STOKER_API size_t stoker_encode(ChessFormat format, const ChessPosition *positions, size_t count,
                                Gaps gaps, uint8_t *output, EncodeReport *report);

// Scores and results are for the side to move here.
typedef struct {
    uint64_t outcomes[2][4];  // by side to move: lost, drawn, won, unknown
    uint64_t pieces[33];      // by their number
    uint64_t scores[4][2048]; // by outcome, and by (score + 10240)/10
    uint64_t mates[2];        // against and for
    uint64_t without_score;
} Tally;

STOKER_API void stoker_tally(const ChessPosition *positions, size_t count, Tally *tally);

// Hash each board as the side to move sees it. Keep the hashes up to `limit`, and count them.
STOKER_API size_t stoker_sample_hashes(const ChessPosition *positions, size_t count, uint64_t limit,
                                       uint64_t *hashes);
