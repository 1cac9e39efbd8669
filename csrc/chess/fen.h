// Forsyth-Edwards notation, with the castling letters of X-FEN and Shredder-FEN.
#pragma once

#include "chess/position.h"
#include "chess/scanner.h"

extern const Fault BAD_BOARD; // the scanner is then left in the rank at fault
extern const Fault BAD_SIDE;

// The first two fields. It checks their syntax and the number of pieces, but not `board_fault`.
Fault take_board_and_side(Scanner *s, Position *position);

// Takes two to six fields. Without a full-move number the ply is NO_PLY.
Fault take_fen(Scanner *s, Position *position);
