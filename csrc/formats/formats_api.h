// Chess training data: decoding, shuffling, counting and encoding positions.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "export.h"

#define NO_SCORE -32768  // a real score this low is raised by one
#define RESULT_WIN 60000 // a loss is 0 and a draw is half of this; text may give anything between
#define NO_RESULT 65535
#define NO_EN_PASSANT 64
#define MAX_NON_MATE_SCORE 10000 // beyond it, a score stands for a mate or a tablebase win
#define MAX_ENCODED_BYTES 128    // of one position in any format

// The part of a position that training needs, from the perspective of the side to move.
typedef struct {
    uint64_t occupied;
    uint8_t pieces[16]; // a nibble for each occupied square: its type, plus 8 for the other side
    int16_t score;
    uint16_t result;
    uint32_t unused;
} ChessSample;

// A position with every field that a file can store. The score and the result are White's.
typedef struct {
    uint64_t occupied;
    uint8_t pieces[16]; // as in marlinformat: 8 is added for Black, and type 6 may still castle
    int32_t ply;        // -1 if unknown; the full-move number is ply/2 + 1
    int16_t score;
    uint16_t result;
    uint16_t move; // as in viriformat; 0 if unknown
    uint16_t clock;
    bool black_to_move;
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
    FORMAT_TEXT,
    FORMAT_PGN
} ChessFormat;

// The meaning of the numbers after a FEN, unless a bracket or an EPD operation labels them.
typedef enum {
    COLUMNS_SCORE_RESULT,
    COLUMNS_RESULT_SCORE,
    COLUMNS_RESULT,
    COLUMNS_SCORE
} TextColumns;

// Where a table has each field, counting its columns from 0. -1 if it has no such column.
typedef struct {
    uint8_t separator; // 0 if the text is not a table; a space stands for any run of blanks
    int32_t fen, score, result, mate;
} TableColumns;

// Whom a positive score, or a win, favours.
typedef enum { PERSPECTIVE_DEFAULT, PERSPECTIVE_WHITE, PERSPECTIVE_STM } Perspective;

// A rule keeps every position of a format that doesn't store the field that it tests.
typedef struct {
    int32_t min_ply, max_ply, max_score, min_pieces, max_pieces;
    bool skip_checks, skip_captures, skip_promotions, skip_castling, skip_unscored;
    uint32_t skip_randomly; // a share of 2^32
    bool has_rare_rules;    // whether the two below apply
    int32_t max_disagreement;
    uint64_t skip_by_pieces[33]; // shares of 2^32
} ChessFilter;

typedef struct {
    ChessFormat format;
    TextColumns columns;
    TableColumns table;   // takes the place of `columns`
    bool signed_results;  // text has -1, 0 and 1 rather than 0, 0.5 and 1
    bool keep_unlabelled; // a line with only a FEN is no fault; needs `full_positions`
    Perspective score_view, result_view;
    ChessFilter filter;
    uint32_t holdout;    // the share, of 2^32, of games (or lone positions) that is held out
    bool keep_holdout;   // keep that share rather than the rest
    bool full_positions; // write ChessPosition rather than ChessSample
    bool skip_bad;       // go on after a bad record
} DecodeOptions;

typedef struct {
    size_t kept; // may exceed the capacity, in which case only that many were written
    size_t seen; // valid positions, before the filter
    size_t bad_records, bad_bytes;
    const char *fault; // a description of the first bad record, or NULL
    size_t fault_offset;
    size_t games, other_variants; // counted only in PGN
} DecodeReport;

// Decode whole records, games, chunks or lines. `seed` decides random skipping and nothing else.
STOKER_API DecodeReport stoker_decode(const DecodeOptions *options, const uint8_t *bytes,
                                      size_t size, uint64_t seed, void *output, size_t capacity);

// An early offset in `bytes`, which were cut from anywhere in a file, at which decoding can start.
// Returns 0 if there is none. For viriformat the cut must be at a multiple of four.
STOKER_API size_t stoker_find_boundary(ChessFormat format, const uint8_t *bytes, size_t size);

typedef struct {
    const char *fault; // a description of what is wrong, or NULL
    int rank;          // from 1 to 8 if the fault is in a rank, and otherwise 0
} FenReport;

// Read exactly a FEN's board and side to move, as a sample without labels. Unlike the decoders,
// this allows pawns on the first and last ranks: a network can evaluate them.
STOKER_API FenReport stoker_read_fen(const uint8_t *bytes, size_t size, ChessSample *sample);

// Write entries `first` to `first + count` of the permutation of 0 to `size` that `seed` picks.
STOKER_API void stoker_permutation(uint32_t size, uint64_t seed, uint32_t first, uint32_t count,
                                   uint32_t *indices);

// Copy the samples at the indices that stoker_permutation would write.
STOKER_API void stoker_draw_samples(const ChessSample *samples, uint32_t size, uint64_t seed,
                                    uint32_t first, uint32_t count, ChessSample *drawn);

// Write the Chess768 features of each sample in both perspectives: [count][32], padded with -1.
STOKER_API void stoker_chess768_indices(const ChessSample *samples, size_t count, int16_t *stm,
                                        int16_t *nstm);

// `expected_results` has sigmoid(score/scale) for every score, from -32768 up.
STOKER_API void stoker_fill_targets(const ChessSample *samples, size_t count,
                                    const float *expected_results, float wdl, float *targets);

// How to encode a position that lacks a score or a result.
typedef enum {
    MISSING_DROP,
    MISSING_FILL, // with a score of 0, or a draw
    MISSING_MARK  // a score with Stockfish's 32002
} MissingLabels;

// Counts of positions: those written, and those affected by each kind of loss.
typedef struct {
    size_t written, games;
    size_t dropped_without_score, dropped_without_result, dropped_without_move;
    size_t marked_scores, invented_zeros, invented_draws, rounded_results, mate_scores;
    size_t castling_rights, en_passant_squares, long_clocks;
} EncodeReport;

// Write bulletformat, marlinformat, text or viriformat, add to `report`, and return the number of
// bytes. In viriformat, each run of positions that follow from one another is a game.
STOKER_API size_t stoker_encode(ChessFormat format, const ChessPosition *positions, size_t count,
                                MissingLabels missing, uint8_t *output, EncodeReport *report);

// Scores and results are for the side to move here.
typedef struct {
    int64_t outcomes[2][4];  // by side to move: lost, drawn, won, unknown
    int64_t pieces[33];      // by the number of pieces
    int64_t scores[4][2048]; // by outcome, and by (score + 10240)/10
    int64_t mates[2];        // against and for
    int64_t without_score;
} Histograms;

STOKER_API void stoker_add_to_histograms(const ChessPosition *positions, size_t count,
                                         Histograms *histograms);

// Hash each board from the side to move's perspective. Write and count the hashes up to `limit`.
STOKER_API size_t stoker_sample_hashes(const ChessPosition *positions, size_t count, uint64_t limit,
                                       uint64_t *hashes);
