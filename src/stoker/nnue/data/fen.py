"""A position in Forsyth-Edwards notation, as a network's inputs."""

import re

from stoker.errors import DataError
from stoker.nnue.model.features import MAX_PIECES

_PIECES = "PNBRQKpnbrqk"
_SIDE = 384  # the inputs of one side's pieces


def inputs_of(fen: str) -> tuple[list[int], list[int]]:
    """The inputs that are on for the side to move, and for the other side.

    Only the board and the side to move are read, so EPD and lines of text data will do too.
    """
    board, turn, *_ = [*re.split(r"[\s|;,]+", fen.strip().strip("\"'"), maxsplit=2), ""]
    white = _white_view(board)
    if turn.lower() not in ("w", "b"):
        found = repr(turn[:20]) if turn else "nothing"
        raise DataError(f"expected w or b after the board, found {found}")
    black = [((index + _SIDE) % (2 * _SIDE)) ^ 56 for index in white]
    return (white, black) if turn.lower() == "w" else (black, white)


def _white_view(board: str) -> list[int]:
    ranks = board.split("/")
    if len(ranks) != 8:
        raise DataError(f"expected a board of 8 ranks with / between them, found {board[:80]!r}")
    inputs = []
    for rank, text in zip(range(7, -1, -1), ranks, strict=True):
        squares = re.sub("[1-8]", lambda run: " " * int(run[0]), text[:9])
        if len(squares) != 8 or not set(squares) <= {" ", *_PIECES}:
            raise DataError(f"expected 8 squares on rank {rank + 1}, found {text[:20]!r}")
        inputs += [
            64 * _PIECES.index(piece) + 8 * rank + file
            for file, piece in enumerate(squares)
            if piece != " "
        ]
    white_kings, black_kings = board.count("K"), board.count("k")
    if (white_kings, black_kings) != (1, 1):
        raise DataError(f"expected one king a side, found {white_kings} and {black_kings}")
    if len(inputs) > MAX_PIECES:
        raise DataError(f"expected at most {MAX_PIECES} pieces, found {len(inputs)}")
    return inputs
