// The scores that mean more than their number.
#pragma once

#include <stdlib.h>

#include "chess/bits.h"
#include "formats/chess_data_api.h"

#define MATE_SCORE 32000 // what a mate in text or PGN becomes
#define STOCKFISH_NO_SCORE 32002

INLINE int stored_score(int16_t score) { return score == NO_SCORE ? NO_SCORE + 1 : score; }
INLINE int stockfish_score(int16_t score) {
    return score == STOCKFISH_NO_SCORE ? NO_SCORE : stored_score(score);
}

// Converters carry Stockfish's mark into other formats, with either sign. It stays a number there,
// so that `max_score` drops it as other trainers' filters do, and converting again keeps it.
INLINE bool is_unscored(int score) { return score == NO_SCORE || abs(score) == STOCKFISH_NO_SCORE; }
