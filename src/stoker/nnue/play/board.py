"""The board of a game in play. csrc/chess/game.c has its rules, as python-chess is too slow."""

import re

import chess

from stoker import native

_UCI_MOVE = re.compile(r"[a-h][1-8][a-h][1-8][nbrq]?")
_ENDS = (None, "checkmate", "stalemate", "insufficient material", "fifty moves", "repetition")
_PROMOTION = 3


class Board:
    """Moves are numbers, as in viriformat. The start must not be the end of a game."""

    def __init__(self, start: chess.Board) -> None:
        library = native.load()
        self.turn = start.turn
        self.end: str | None = None  # why the game is over
        self._chess960 = start.chess960
        self._play, self._string = library.c.stoker_play_move, library.ffi.string
        fen = start.fen(shredder=start.chess960, en_passant="fen").encode()
        self._text = library.ffi.new(f"uint8_t[{library.c.UCI_POSITION_BYTES}]", fen)

    @property
    def position(self) -> str:
        """The arguments of UCI's `position`."""
        return f"fen {self._string(self._text).decode()}"

    def play(self, uci: str) -> int | None:
        """None, with nothing changed, if the move is not legal."""
        if not _UCI_MOVE.fullmatch(uci):
            return None
        report = self._play(self._text, uci.encode(), len(uci), self._chess960)
        if not report.move:
            return None
        self.turn, self.end = not self.turn, _ENDS[report.status]
        return int(report.move)


def unpack_move(move: int) -> chess.Move:
    """Castling is the king's move to its rook, which python-chess takes on any board."""
    promotion = chess.KNIGHT + (move >> 12 & 3) if move >> 14 == _PROMOTION else None
    return chess.Move(move & 63, move >> 6 & 63, promotion)
