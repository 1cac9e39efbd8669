// Moves as text: SAN, long algebraic notation and UCI.
#pragma once

#include "chess/position.h"
#include "chess/scanner.h"

// The legal move that `word` names, in any of the three notations.
Fault read_move(Scanner word, const Position *position, Move *move);

// UCI only, and faster: pins and checks are ignored. An empty word or a null move gives NO_MOVE.
bool read_uci_move(Scanner word, const Position *position, Move *move);
