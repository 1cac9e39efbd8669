// Forsyth-Edwards notation, with the castling letters of X-FEN and Shredder-FEN.
#pragma once

#include "chess/position.h"
#include "chess/scanner.h"

// Takes two to six fields. Without a full-move number the ply is NO_PLY.
Fault take_fen(Scanner *s, Position *position);
