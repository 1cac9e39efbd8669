// Feature sets that are computed from boards.
//
// A board is one perspective's 64 squares from its own a1, mirrored as the network asks. Each holds
// 6*theirs + type, or -1 if it is empty. A function fills `indices`, [count][slots], with each
// board's features and then with -1. It returns the most features that a board has: if that is
// more than `slots`, some were left out, and the caller must call again with more.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "export.h"

// `targets` has a byte for each type of attacker, with a bit for each type of victim that counts.
STOKER_API int stoker_threats(const uint8_t *targets, const int8_t *boards, size_t count, int slots,
                              int32_t *indices);

// Any two pawns on the same file or on adjacent files.
STOKER_API int stoker_pawn_pairs(const int8_t *boards, size_t count, int slots, int32_t *indices);
