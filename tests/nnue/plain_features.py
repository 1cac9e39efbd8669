"""Each kind of feature, found slowly and plainly with python-chess, as an oracle."""

from functools import cache
from itertools import combinations

import chess


def flip_of(board, viewer, mirror=True, mirror_side="abcd"):
    king_file = chess.FILE_NAMES[chess.square_file(board.king(viewer))]
    return 56 * (viewer == chess.BLACK) ^ 7 * (mirror and king_file not in mirror_side)


def seen_by(board, viewer, flip):
    """The board with the viewer as White."""
    seen = chess.Board(None)
    for square, piece in board.piece_map().items():
        seen.set_piece_at(square ^ flip, chess.Piece(piece.piece_type, piece.color == viewer))
    return seen


def piece_squares(seen, mirror=False, king_buckets=None, merged_kings=False):
    rank, file = divmod(seen.king(chess.WHITE), 8)
    entry = 4 * rank + min(file, 7 - file) if mirror else 8 * rank + file
    planes = "PNBRQKpnbrq" + "k" * (not merged_kings)
    first = 64 * len(planes) * (king_buckets[entry] if king_buckets else 0)
    return sorted(
        first + 64 * planes.index(piece.symbol() if piece.symbol() in planes else "K") + square
        for square, piece in seen.piece_map().items()
    )


@cache
def threat_numbers(table):
    """Every possible threat, counted in order."""
    every = []
    for attacker in "PNBRQKpnbrqk":
        moves = []
        for origin in range(8, 56) if attacker in "Pp" else range(64):
            alone = chess.BaseBoard(None)
            alone.set_piece_at(origin, chess.Piece.from_symbol(attacker))
            moves += [(origin, target) for target in alone.attacks(origin)]
        victims = table["PNBRQK".index(attacker.upper())]
        every += [(attacker, v, *move) for v in victims + victims.lower() for move in moves]
    return {threat: number for number, threat in enumerate(every)}


def threats(seen, table):
    found, pieces = [], {square: piece.symbol() for square, piece in seen.piece_map().items()}
    for origin, attacker in pieces.items():
        for target in seen.attacks(origin):
            victim = pieces.get(target, "")
            is_mutual = attacker.upper() == victim.upper() and attacker + victim not in ("PP", "pp")
            if not (is_mutual and origin < target):
                found.append(threat_numbers(table).get((attacker, victim, origin, target)))
    return sorted(number for number in found if number is not None)


def pawn_pairs(seen):
    pawns = [
        (48 * (colour == chess.BLACK) + square - 8, chess.square_file(square))
        for colour in chess.COLORS
        for square in seen.pieces(chess.PAWN, colour)
    ]
    return sorted(
        high * (high - 1) // 2 + low
        for (low, one_file), (high, other_file) in combinations(sorted(pawns), 2)
        if abs(one_file - other_file) <= 1
    )
