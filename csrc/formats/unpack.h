// From a ChessPosition back to a board.
#pragma once

#include "formats/decoder.h"

INLINE Position board_of(const ChessPosition *full) {
    Planes code = unpack_pieces(full->occupied, full->pieces);
    Bitboard castling = code.bit[1] & code.bit[2]; // type 6
    Position position = {.type = {code.bit[0] ^ castling, code.bit[1], code.bit[2] ^ castling},
                         .castling = castling};
    set_sides(&position, full->occupied, code.bit[3], full->black_to_move);
    return position;
}

INLINE Label stm_label_of(const ChessPosition *full) {
    return turn_label((Label){full->score, full->result}, full->black_to_move, full->black_to_move);
}

// 0, 1 or 2, for the nearest of a loss, a draw and a win. Either side's view gives the same.
INLINE int outcome_of(int result) {
    return (result >= RESULT_WIN / 4) + (result > 3 * RESULT_WIN / 4);
}
