// The words of a PGN game: its moves, and the evaluations in its comments.
#pragma once

#include "chess/scanner.h"

#define BLANKS " \n\r\t"

// The legal move that `word` names, in short or long algebraic notation or as UCI does.
Fault read_move(Scanner word, const Position *position, Move *move);

// `+0.31/14 0.9s` or `-M5/20`, at the start of a comment. Returns NO_SCORE if there is none.
int read_engine_score(Scanner comment);

// `[%eval 0.31]` or `[%eval #-3]`, anywhere in a comment, for White. `side` is to move.
int read_eval_command(Scanner comment, int side);
