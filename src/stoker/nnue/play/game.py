"""One game between two engines, or of one engine against itself."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import chess

from stoker.messages import shorten
from stoker.nnue.play.board import Board
from stoker.nnue.play.engine import Engine, EngineFault, Search

BLACK_WON, DRAWN, WHITE_WON = range(3)  # as in viriformat

_PLIES_TO_RESIGN = 4
_PLIES_TO_DRAW, _DRAWN_SCORE, _EARLIEST_DRAW = 10, 10, 60
_OVERSTEP_SECONDS = 0.1  # that a clock may fall below zero, for the delay of the pipes
_HUNG_SECONDS = 5  # past the end of its clock, after which an engine is killed


class TimeControl(NamedTuple):
    seconds: float
    increment: float

    def __str__(self) -> str:
        return f"{self.seconds:g}+{self.increment:g}"


@dataclass(frozen=True)
class Limit:
    """How long each search is."""

    depth: int | None = None
    nodes: int | None = None
    time: TimeControl | None = None

    def command(self, clocks: Sequence[float] = ()) -> str:
        """The arguments of `go`. `clocks` has Black's seconds, and then White's."""
        if not self.time:
            return self._counts
        black, white = (max(round(1000 * seconds), 1) for seconds in clocks)
        increment = round(1000 * self.time.increment)
        return (
            f"wtime {white} btime {black} winc {increment} binc {increment} {self._counts}".strip()
        )

    @cached_property
    def _counts(self) -> str:
        counts = {"depth": self.depth, "nodes": self.nodes}
        return " ".join(f"{name} {value}" for name, value in counts.items() if value)

    def __str__(self) -> str:
        parts = [
            self.time and f"{self.time} s",
            self.depth and f"depth {self.depth}",
            self.nodes and f"{self.nodes:,} nodes",
        ]
        return ", ".join(map(str, filter(None, parts)))


@dataclass(frozen=True)
class Adjudication:
    max_plies: int
    resign: int
    winning_score: float = math.inf  # wins a game that reaches `max_plies`


class Ply(NamedTuple):
    move: int  # as in viriformat
    score: int | None  # for White
    depth: int
    seconds: float


class Ending(NamedTuple):
    result: int
    reason: str


class Game(NamedTuple):
    opening: chess.Board  # its move stack has the opening's moves
    plies: list[Ply]
    ending: Ending
    fault: EngineFault | None  # of the side that lost


def play_game(
    white: Engine, black: Engine, opening: chess.Board, limit: Limit, rules: Adjudication
) -> Game:
    """An engine's fault loses it the game. After a crash or a hang it must be started again."""
    board, plies, scores = Board(opening), list[Ply](), list[int | None]()
    engines, clocks = (black, white), [limit.time.seconds if limit.time else 0.0] * 2
    side = chess.WHITE
    try:
        white.new_game(opening.chess960)
        if black is not white:
            side = chess.BLACK
            black.new_game(opening.chess960)
        while (ending := adjudicate(board, scores, rules)) is None:
            side = board.turn
            search, seconds = _search(engines[side], board.position, limit, clocks, side)
            move = _play_move(board, search.move, engines[side])
            score = search.score if side == chess.WHITE else search.score and -search.score
            plies.append(Ply(move, score, search.depth, seconds))
            scores.append(score)
    except EngineFault as fault:
        result = BLACK_WON if side == chess.WHITE else WHITE_WON
        return Game(opening, plies, Ending(result, fault.kind), fault)
    return Game(opening, plies, ending, None)


def uci_position(board: chess.Board) -> str:
    fen = board.fen(shredder=board.chess960, en_passant="fen")
    return "startpos" if fen == chess.STARTING_FEN else f"fen {fen}"


def _search(
    engine: Engine, position: str, limit: Limit, clocks: list[float], side: chess.Color
) -> tuple[Search, float]:
    """A search and its seconds, which are taken from the side's clock."""
    allowed = clocks[side] + _HUNG_SECONDS if limit.time else None
    started = time.monotonic()
    search = engine.search(position, limit.command(clocks), allowed)
    seconds = time.monotonic() - started
    if limit.time:
        if (overstep := seconds - clocks[side]) > _OVERSTEP_SECONDS:
            raise EngineFault(
                "time forfeit",
                f"The engine {engine.settings.program} overstepped its time by {overstep:.2f} s. "
                "If the machine is busy, give fewer --jobs.",
            )
        clocks[side] = max(-overstep, 0) + limit.time.increment
    return search, seconds


def _play_move(board: Board, text: str, engine: Engine) -> int:
    if (move := board.play(text)) is None:
        raise EngineFault(
            "illegal move",
            f"The engine {engine.settings.program} played the illegal move {shorten(text)!r} "
            f"after `position {board.position}`.",
        )
    return move


def adjudicate(board: Board, scores: Sequence[int | None], rules: Adjudication) -> Ending | None:
    """The end by the rules of chess, or by White's scores so far. None if play goes on."""
    if board.end == "checkmate":
        return Ending(BLACK_WON if board.turn == chess.WHITE else WHITE_WON, board.end)
    if board.end:
        return Ending(DRAWN, board.end)
    result = _result_by_scores(scores, rules.resign)
    if result is None and len(scores) >= rules.max_plies:
        last = scores[-1] or 0
        leader = WHITE_WON if last > 0 else BLACK_WON
        result = leader if abs(last) >= rules.winning_score else DRAWN
    return None if result is None else Ending(result, "adjudication")


def _result_by_scores(scores: Sequence[int | None], resign: int) -> int | None:
    """Scores in a row come from both sides, so both engines must agree."""
    if not scores or _DRAWN_SCORE < abs(scores[-1] or 0) < resign:  # as it mostly is
        return None
    if len(scores) >= _PLIES_TO_RESIGN:
        recent = [score or 0 for score in scores[-_PLIES_TO_RESIGN:]]
        if min(recent) >= resign:
            return WHITE_WON
        if max(recent) <= -resign:
            return BLACK_WON
    is_level = len(scores) >= _EARLIEST_DRAW and all(
        score is not None and abs(score) <= _DRAWN_SCORE for score in scores[-_PLIES_TO_DRAW:]
    )
    return DRAWN if is_level else None
