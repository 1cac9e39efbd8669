// A game that engines play, move by move.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "export.h"

#define UCI_POSITION_BYTES 1024 // a FEN and the 100 moves that may follow a capture or a pawn move

typedef enum {
    GAME_GOES_ON,
    GAME_CHECKMATE,
    GAME_STALEMATE,
    GAME_INSUFFICIENT_MATERIAL,
    GAME_FIFTY_MOVES,
    GAME_REPETITION
} GameStatus;

typedef struct {
    uint16_t move; // as in viriformat; 0 if it is not legal
    GameStatus status;
} MoveReport;

// `position` is text as UCI's `position fen` takes it, "FEN" or "FEN moves ...", which ends with a
// zero byte. A legal move is added to it. After a capture or a pawn move it is a FEN alone again,
// since no earlier position can repeat.
STOKER_API MoveReport stoker_play_move(uint8_t *position, const uint8_t *move, size_t size,
                                       bool chess960);
