// Chess training data: decoding blocks of a file, and turning samples into a network's inputs.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "export.h"

#define NO_SCORE -32768  // a real score this low is raised by one
#define RESULT_WIN 60000 // a loss is 0 and a draw is half of this; text may give anything between
#define NO_RESULT 65535
#define NO_EN_PASSANT 64
#define LARGEST_PLAIN_SCORE 10000 // beyond it, a score stands for a mate or a tablebase win
#define LONGEST_ENCODING 128      // bytes, of one position in any format

// What training needs of a position, all from the view of the side to move.
typedef struct {
    uint64_t occupied;
    uint8_t pieces[16]; // a nibble for each occupied square: its type, plus 8 for the other side
    int16_t score;
    uint16_t result;
    uint32_t unused;
} ChessSample;

// All that a file says of a position. The score and the result are White's.
typedef struct {
    uint64_t occupied;
    uint8_t pieces[16]; // as in marlinformat: 8 is added for Black, and type 6 may still castle
    int32_t ply;        // the full-move number is ply/2 + 1
    int16_t score;
    uint16_t result;
    uint16_t move; // as in viriformat
    uint16_t clock;
    uint8_t black_to_move;
    uint8_t en_passant;
    uint16_t unused;
} ChessPosition;

typedef enum {
    FORMAT_BULLET,
    FORMAT_FORGE,
    FORMAT_MARLIN,
    FORMAT_VIRI,
    FORMAT_BINPACK,
    FORMAT_PLAIN,
    FORMAT_TEXT
} ChessFormat;

// What the numbers after a FEN are, where no bracket or EPD operation says.
typedef enum {
    COLUMNS_SCORE_RESULT,
    COLUMNS_RESULT_SCORE,
    COLUMNS_RESULT,
    COLUMNS_SCORE
} TextColumns;

// Whom a positive score, or a win, favours.
typedef enum { VIEW_USUAL, VIEW_WHITE, VIEW_STM } PointOfView;

// A rule passes every position of a format that lacks what it tests.
typedef struct {
    int32_t min_ply, max_ply, max_score, min_pieces, max_pieces;
    bool skip_checks, skip_captures, skip_promotions, skip_castling, skip_unscored;
    uint32_t skip_randomly; // a share of 2^32
} ChessFilter;

typedef struct {
    ChessFormat format;
    TextColumns columns;
    bool signed_results; // text has -1, 0 and 1 rather than 0, 0.5 and 1
    PointOfView score_view, result_view;
    ChessFilter filter;
    uint32_t holdout;    // the share, of 2^32, of games (or lone positions) that is held out
    bool keep_holdout;   // keep that share rather than the rest
    bool full_positions; // write ChessPosition rather than ChessSample
    bool skip_bad;       // go on after a bad record
} DecodeOptions;

typedef struct {
    size_t kept; // may exceed the capacity, in which case only that many were written
    size_t seen; // sound positions, before the filter
    size_t bad_records, bad_bytes;
    const char *fault; // what was found in the first bad record, or NULL
    size_t fault_offset;
} DecodeReport;

// Decode whole records, games, chunks or lines. `seed` decides random skipping and nothing else.
STOKER_API DecodeReport stoker_decode(const DecodeOptions *options, const uint8_t *bytes,
                                      size_t size, uint64_t seed, void *output, size_t capacity);

// An early offset in `bytes`, which were cut from anywhere in a file, at which decoding can start.
// Returns 0 if there is none. For viriformat the cut must be at a multiple of four.
STOKER_API size_t stoker_find_boundary(ChessFormat format, const uint8_t *bytes, size_t size);

// Write entries `first` to `first + count` of the permutation of 0 to `size` that `seed` picks.
STOKER_API void stoker_permutation(uint32_t size, uint64_t seed, uint32_t first, uint32_t count,
                                   uint32_t *indices);

// Copy the samples that those same entries name.
STOKER_API void stoker_draw_samples(const ChessSample *samples, uint32_t size, uint64_t seed,
                                    uint32_t first, uint32_t count, ChessSample *drawn);

// Write the Chess768 features of each sample in both perspectives: [count][32], padded with -1.
STOKER_API void stoker_chess768_indices(const ChessSample *samples, size_t count, int16_t *stm,
                                        int16_t *nstm);

// `expected_results` has sigmoid(score/scale) for every score, from -32768 up.
STOKER_API void stoker_fill_targets(const ChessSample *samples, size_t count,
                                    const float *expected_results, float wdl, float *targets);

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
