// The scores that engines and sites write in the comments of PGN. Each reader gives NO_SCORE if the
// comment has none of its kind.
#pragma once

#include "chess/scanner.h"

// The mover's score at the start of a comment: `+0.31/14 0.9s`, `-M5/20`, `+0.31`,
// `+0.57 17/28 583 363004` or `31/14`. The expected moves may come first, in parentheses.
int read_engine_score(Scanner comment);

// TCEC's `wv=0.73` or `wv=-M5`, among other fields: the mover's score, but for White.
int read_white_value(Scanner comment);

// `[%eval 0.31]` or `[%eval #-3]`, anywhere in a comment, for White. `side` is to move. A whole
// number with a depth, `[%eval 31,14]`, is in centipawns.
int read_eval_command(Scanner comment, int side);
