"""Positions on which to compare evaluations. Games would seldom reach most of a net's buckets."""

import random
from functools import cache

import chess

COUNT = 256

_FEWEST_PIECES = 3  # engines call two bare kings a draw, and don't ask the net
_FILE_CHANGES = (0, 5, 2, 7, 4, 1, 6, 3)  # by rank: the kings are on one wing, or on both


@cache
def spread_positions() -> tuple[chess.Board, ...]:
    """Each king on every square with either side to move, and every number of pieces.

    None is in check, or a dead draw, or has castling rights. Any first few are varied too.
    """
    rng, boards = random.Random(0), list[chess.Board]()
    for _ in range(COUNT // 128):
        for number, white_king in enumerate(_king_squares(rng)):
            pieces = _FEWEST_PIECES + 7 * (len(boards) // 2) % (33 - _FEWEST_PIECES)
            # Half a board away, so that each king has each square once, and they never touch.
            black_king = (white_king + 32) % 64 ^ _FILE_CHANGES[white_king // 8]
            boards.append(_place(rng, white_king, black_king, pieces, number % 2 == 0))
    return tuple(boards)


def _king_squares(rng: random.Random) -> list[chess.Square]:
    """Every square at an even place, and again at an odd one."""
    pairs = zip(rng.sample(chess.SQUARES, 64), rng.sample(chess.SQUARES, 64), strict=True)
    return [square for pair in pairs for square in pair]


def _place(
    rng: random.Random, white_king: int, black_king: int, pieces: int, turn: chess.Color
) -> chess.Board:
    """Pieces of the start position, near even in number, each moved at random or left at home."""
    start = chess.BaseBoard()
    while True:
        board = chess.Board.empty()
        board.turn = turn
        board.set_piece_at(white_king, chess.Piece(chess.KING, chess.WHITE))
        board.set_piece_at(black_king, chess.Piece(chess.KING, chess.BLACK))
        white = (pieces - 2 + rng.randrange(2)) // 2
        for color, count in ((chess.WHITE, white), (chess.BLACK, pieces - 2 - white)):
            homes = list(chess.SquareSet(start.occupied_co[color] & ~start.kings))
            for home in rng.sample(homes, count):
                _add_piece(rng, board, chess.Piece(start.piece_type_at(home) or 0, color), home)
        if board.is_valid() and not (board.is_check() or board.is_game_over()):
            return board


def _add_piece(rng: random.Random, board: chess.Board, piece: chess.Piece, home: int) -> None:
    """On a free square from which it gives no check."""
    squares = range(8, 56) if piece.piece_type == chess.PAWN else range(64)
    square = home if rng.random() < 0.4 else rng.choice(squares)
    while True:
        if not board.piece_type_at(square):
            board.set_piece_at(square, piece)
            if not board.attacks_mask(square) & board.kings & board.occupied_co[not piece.color]:
                return
            board.remove_piece_at(square)
        square = rng.choice(squares)
