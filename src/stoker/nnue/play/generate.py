"""Make training data: a UCI engine plays itself in parallel, into one viriformat file."""

import glob
import mmap
import re
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path

import chess

from stoker.errors import ConfigError, StokerError
from stoker.messages import warn
from stoker.nnue.play.engine import Engine, EngineFault, EngineSettings
from stoker.nnue.play.game import Adjudication, Game, Limit, play_game, uci_position
from stoker.nnue.play.game_file import GameFile, job_id, open_game_file
from stoker.nnue.play.openings import Openings
from stoker.nnue.play.workers import play_in_order
from stoker.terminal import Progress, say
from stoker.writing import refuse_url

WINNING_SCORE = 200  # decides a game that is cut short

_RESULT_BYTE = 30  # in a marlinformat record
_CASTLING_ROOK = 6
# A start position with its result, moves with their scores, and four zeros. No move is 0.
_GAME = re.compile(rb"(?!\0{8}).{30}[\0-\2].(?:(?!\0\0).{4})++\0{4}", re.DOTALL)


@dataclass(frozen=True)
class SelfPlay:
    """A game depends only on these settings and on its number."""

    engine: EngineSettings
    limit: Limit
    rules: Adjudication
    openings: Openings

    @property
    def id(self) -> str:
        settings = astuple(self.limit), astuple(self.rules), self.openings.identity()
        return job_id(self.engine.identity(), *settings)


@dataclass
class GameCounts:
    positions: int = 0
    results: Counter[int] = field(default_factory=Counter)

    def add(self, game: bytes) -> None:
        self.positions += _count_positions(game)
        self.results[game[_RESULT_BYTE]] += 1


def generate(settings: SelfPlay, output: Path, games: int, jobs: int) -> GameCounts:
    """Write `games` games to `output`, in an order that depends neither on `jobs` nor on stops."""
    refuse_url(output)
    if output.exists() and not output.is_file():
        raise ConfigError(f"{output} is a device or a pipe. Name an ordinary file.")
    unfinished = _unfinished_path(output, settings.id)
    with open_game_file(unfinished) as file:
        counts = _keep_whole_games(file, unfinished, games)
        done = counts.results.total()
        played = play_in_order(partial(_start_worker, settings), range(done, games), jobs)
        try:
            with closing(played), Progress("Playing", games, "positions", completed=done) as bar:
                for number, game in enumerate(played):
                    if number == 0 and output.exists():  # only once the engine is seen to work
                        warn(f"{output} exists, and will be replaced when the last game ends.")
                    file.append(game)
                    counts.add(game)
                    bar.note = f"{counts.results.total():,} games"
                    bar.advance(units=_count_positions(game))
        except (StokerError, KeyboardInterrupt, SystemExit):
            if kept := counts.results.total():
                say(f"The first {kept:,} games are in {unfinished}. The same command carries on.")
            raise
    unfinished.replace(output.resolve())
    return counts


def _unfinished_path(output: Path, job: str) -> Path:
    """Its name holds the settings, so that no other job can add to it or replace it."""
    target = output.resolve() if output.is_symlink() else output
    path = target.with_stem(f"{target.stem}-unfinished-{job}")
    pattern = f"{glob.escape(target.stem)}-unfinished-*{glob.escape(target.suffix)}"
    if not path.exists():
        for other in sorted(target.parent.glob(pattern)):
            warn(f"{other} was begun with another engine or other settings, and is left as it is.")
    return path


def _keep_whole_games(file: GameFile, path: Path, games: int) -> GameCounts:
    counts, end = GameCounts(), 0
    if path.stat().st_size:
        with path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as content:
            while game := _GAME.match(content, end):
                counts.add(game[0])
                end = game.end()
    if (done := counts.results.total()) > games:
        raise ConfigError(f"{path} has {done:,} games already. Give --games {done} or more.")
    file.keep(end)
    if done:
        say(f"Carrying on after the {done:,} games in {path}.")
    return counts


@contextmanager
def _start_worker(settings: SelfPlay) -> Iterator[Callable[[int], bytes]]:
    with Engine(settings.engine) as engine:
        yield partial(_play, engine, settings)


def _play(engine: Engine, settings: SelfPlay, number: int) -> bytes:
    def score_of(board: chess.Board) -> int:
        engine.new_game(board.chess960)
        return engine.search(uci_position(board), settings.limit.command()).score or 0

    opening = settings.openings.draw(number, score_of)
    game = play_game(engine, engine, opening, settings.limit, settings.rules)
    if game.fault:
        raise game.fault
    return _pack_game(game, engine)


def _count_positions(game: bytes) -> int:
    return (len(game) - 36) // 4  # less the start position and the end mark


def _pack_game(game: Game, engine: Engine) -> bytes:
    if any(ply.score is None for ply in game.plies):
        raise EngineFault(
            "no score",
            f"The engine {engine.settings.program} failed: it gave no score for a move of the game "
            f"from {game.opening.fen()}. It must print `info ... score cp N` before each move.",
        )
    entries = (struct.pack("<Hh", ply.move, ply.score) for ply in game.plies)
    return b"".join([_pack_board(game.opening, game.ending.result), *entries, bytes(4)])


def _pack_board(board: chess.Board, result: int) -> bytes:
    """A marlinformat record, with which a game starts."""
    codes = 0
    for index, (square, piece) in enumerate(sorted(board.piece_map().items())):
        may_castle = board.castling_rights & chess.BB_SQUARES[square]
        kind = _CASTLING_ROOK if may_castle else piece.piece_type - chess.PAWN
        codes |= (kind | 8 * (piece.color == chess.BLACK)) << 4 * index
    target = board.ep_square if board.ep_square and board.has_legal_en_passant() else 64
    return struct.pack(
        "<Q16sBBHhBx",
        board.occupied,
        codes.to_bytes(16, "little"),
        target | 128 * (board.turn == chess.BLACK),
        board.halfmove_clock,
        min(board.fullmove_number, 0xFFFF),
        0,
        result,
    )
