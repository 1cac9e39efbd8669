"""Random games, and what a reader should make of them. python-chess is the oracle for the rules."""

import random
from dataclasses import dataclass
from functools import cache

import chess

VALUES = dict(zip(chess.PIECE_TYPES, (100, 300, 300, 500, 900, 0), strict=True))

# Each is one double push from an en passant capture that a pin forbids, or nearly so.
EN_PASSANT_STARTS = [
    ("4k3/2p5/8/KP5r/8/8/8/8 b - - 0 20", "c7c5"),  # along the rank, once both pawns have gone
    ("4k3/3p4/8/2P1P3/8/8/8/2K1R2r b - - 0 20", "d7d5"),  # two takers, both free
    ("2r1k3/3p4/8/2P1P3/8/8/8/2K5 b - - 0 20", "d7d5"),  # two takers, one pinned on its file
    ("8/8/8/8/k2p3Q/8/4P3/4K3 w - - 0 20", "e2e4"),  # Black's, along the rank
    ("8/8/1k6/8/3p4/8/4PB2/4K3 w - - 0 20", "e2e4"),  # on a diagonal that the capture stays on
    ("8/6k1/8/8/3p4/8/1B2P3/4K3 w - - 0 20", "e2e4"),  # on a diagonal that it leaves
    ("8/8/8/3k4/3p4/8/4P3/4K3 w - - 0 20", "e2e4"),  # the pushed pawn gives check
]


@dataclass(frozen=True)
class Turn:
    """A position, the move played from it, and White's score and result."""

    board: chess.Board
    move: chess.Move
    score: int
    result: float

    @property
    def for_stm(self):
        return (self.score, self.result) if self.board.turn else (-self.score, 1 - self.result)


def material(board):
    return sum(
        value * (len(board.pieces(kind, chess.WHITE)) - len(board.pieces(kind, chess.BLACK)))
        for kind, value in VALUES.items()
    )


def choose_move(board, rng):
    """Favours the moves that are rare in random play and hard to decode."""
    moves = list(board.legal_moves)
    rare = [m for m in moves if m.promotion or board.is_castling(m) or board.is_en_passant(m)]
    captures = [move for move in moves if board.is_capture(move)]
    pushes = [move for move in moves if board.piece_type_at(move.from_square) == chess.PAWN]
    for chance, options in ((0.7, rare), (0.25, captures), (0.2, pushes)):
        if options and rng.random() < chance:
            return rng.choice(options)
    return rng.choice(moves)


def play_game(rng, board, plies, first_move=None, wild_scores=0.05):
    """Scores follow the material, apart from a share that is anywhere in 16 bits."""
    turns = []
    while len(turns) < plies and any(board.legal_moves):
        move = (
            chess.Move.from_uci(first_move) if first_move and not turns else choose_move(board, rng)
        )
        score = material(board) // 4 + rng.randint(-20, 20)
        if rng.random() < wild_scores:
            score = rng.choice([rng.randint(-32000, 32000), 10000, -10001, 31338, 31339, -32767])
        turns.append((board.copy(stack=False), move, score))
        board.push(move)
    result = 0.5 if abs(material(board)) < 300 else float(material(board) > 0)
    return [Turn(*turn, result) for turn in turns]


def open_back_ranks(board):
    """Leave only kings and rooks there, so that castling comes soon."""
    for square in chess.SquareSet(chess.BB_BACKRANKS & ~board.kings & ~board.rooks):
        board.remove_piece_at(square)
    return board


@cache
def random_games(seed=0, count=24, chess960=False):
    rng = random.Random(seed)
    games = [play_game(rng, chess.Board(fen), 6, move) for fen, move in EN_PASSANT_STARTS]
    for number in range(count):
        board = chess.Board.from_chess960_pos(rng.randrange(960)) if chess960 else chess.Board()
        games.append(
            play_game(rng, open_back_ranks(board) if number % 2 else board, rng.randint(1, 160))
        )
    return games


def turns_of(games):
    return [turn for game in games for turn in game]


def is_quiet(turn):
    """What the default filters of viriformat and of binpack both ask of a position."""
    board, move = turn.board, turn.move
    return board.ply() >= 16 and not (board.is_check() or board.is_capture(move) or move.promotion)


def viri_keeps(turn):
    return is_quiet(turn) and abs(turn.score) < 31339 and turn.board.occupied.bit_count() >= 4


def binpack_keeps(turn):
    return is_quiet(turn) and abs(turn.score) <= 10000 and not turn.board.is_castling(turn.move)


def features(board, side):
    """The features of one side's perspective, sorted."""
    return sorted(
        384 * (piece.color != side)
        + 64 * (piece.piece_type - 1)
        + (square if side else square ^ 56)
        for square, piece in board.piece_map().items()
    )
