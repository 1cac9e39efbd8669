"""Make training data: a UCI engine plays itself in parallel, into one viriformat file."""

import asyncio
import random
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import chess
import chess.engine
import joblib

from stoker.errors import SetupError
from stoker.messages import warn
from stoker.terminal import Progress
from stoker.writing import atomic_path

BLACK_WON, DRAWN, WHITE_WON = range(3)
MATE = 32_000  # the score of a mate, less the moves to it; the default filter drops these

# Each task starts its own engine, so that no engine outlives its games.
_GAMES_IN_A_TASK = 16
_RESULT_BYTE = 30  # in a marlinformat record
_HANDSHAKE_SECONDS = 10
_MAX_SCORE = 30_000
_PLIES_TO_RESIGN = 4
_PLIES_TO_DRAW, _DRAWN_SCORE, _EARLIEST_DRAW = 10, 10, 60
_WINNING_SCORE = 200  # decides a game that is cut short
_CASTLING_ROOK = 6
_EN_PASSANT, _CASTLING, _PROMOTION = 1, 2, 3


@dataclass(frozen=True)
class SelfPlaySettings:
    """A game depends only on these settings and on its number."""

    engine: str
    options: dict[str, str]
    depth: int | None
    nodes: int | None
    random_plies: int
    max_plies: int
    resign: int
    timeout: int  # seconds
    seed: int


@dataclass
class GameCounts:
    positions: int = 0
    results: Counter[int] = field(default_factory=Counter)

    def add(self, game: bytes) -> None:
        self.positions += (len(game) - 36) // 4  # less the start position and the end mark
        self.results[game[_RESULT_BYTE]] += 1


def generate(settings: SelfPlaySettings, output: Path, games: int, jobs: int) -> GameCounts:
    """Write `games` games to `output`, in an order that doesn't depend on `jobs`."""
    counts = GameCounts()
    with atomic_path(output) as partial:
        try:
            with partial.open("wb") as file, Progress("Playing", games, "games") as progress:
                for game in _play_in_parallel(settings, games, jobs):
                    file.write(game)
                    counts.add(game)
                    progress.advance()
        except (SetupError, KeyboardInterrupt):
            if counts.results:
                _keep_unfinished(partial, output, counts.results.total())
            raise
    return counts


def _keep_unfinished(partial: Path, output: Path, games: int) -> None:
    """Keep the games played so far, which may have taken hours, without replacing any file."""
    names = (output.with_stem(f"{output.stem}-unfinished-{number}") for number in count(1))
    target = next(name for name in names if not name.exists())
    with atomic_path(target) as path:
        partial.replace(path)
    warn(f"The first {games:,} games are kept in {target}.")


def _play_in_parallel(settings: SelfPlaySettings, games: int, jobs: int) -> Iterator[bytes]:
    size = min(_GAMES_IN_A_TASK, -(-games // jobs))
    tasks = (
        joblib.delayed(play_games)(settings, range(first, min(first + size, games)))
        for first in range(0, games, size)
    )
    for played in joblib.Parallel(jobs, return_as="generator", batch_size=1)(tasks):
        yield from played


def play_games(settings: SelfPlaySettings, numbers: range) -> list[bytes]:
    """Start the engine, play the games with these numbers, and stop it."""
    try:
        return asyncio.run(_play_games(settings, numbers))
    except TimeoutError as error:
        raise SetupError(
            f"The engine {settings.engine} gave no move within the timeout of "
            f"{settings.timeout} s. Shorten its search, or raise --timeout."
        ) from error
    except OSError as error:
        raise SetupError(
            f"Could not start the engine {settings.engine}: {error.strerror or error}. "
            "Give the path of a UCI engine's program."
        ) from error
    except chess.engine.EngineError as error:
        raise SetupError(
            f"The engine {settings.engine} failed: {error}. "
            "Check that it is a UCI engine that runs on this machine with these options."
        ) from error


async def _play_games(settings: SelfPlaySettings, numbers: range) -> list[bytes]:
    process, engine = await chess.engine.UciProtocol.popen(settings.engine)
    try:
        await _handshake(engine, min(settings.timeout, _HANDSHAKE_SECONDS))
        await engine.configure(settings.options)
        return [await _play_game(engine, settings, number) for number in numbers]
    finally:
        process.close()
        await engine.returncode


async def _handshake(engine: chess.engine.UciProtocol, seconds: int) -> None:
    try:
        await asyncio.wait_for(engine.initialize(), seconds)
    except TimeoutError:
        raise chess.engine.EngineError(f"it didn't answer `uci` within {seconds} s") from None


async def _play_game(
    engine: chess.engine.UciProtocol, settings: SelfPlaySettings, number: int
) -> bytes:
    start = _random_opening(random.Random(f"{settings.seed}/{number}"), settings.random_plies)
    board, entries, scores = start.copy(), [], list[int]()
    while (result := adjudicate(board, scores, settings)) is None:
        move, score = await _search(engine, board, settings, number)
        entries.append(struct.pack("<Hh", _pack_move(board, move), score))
        scores.append(score)
        board.push(move)
    return b"".join([_pack_board(start, result), *entries, bytes(4)])


async def _search(
    engine: chess.engine.UciProtocol, board: chess.Board, settings: SelfPlaySettings, game: int
) -> tuple[chess.Move, int]:
    """The engine's move, and its score for White."""
    limit = chess.engine.Limit(depth=settings.depth, nodes=settings.nodes)
    # Only moves since the last capture or pawn move can repeat, and fewer are quicker to send.
    recent = board.copy(stack=board.halfmove_clock)
    async with asyncio.timeout(settings.timeout):
        answer = await engine.play(recent, limit, game=game, info=chess.engine.INFO_SCORE)
    if not answer.move or "score" not in answer.info:
        missing = "score" if answer.move else "move"
        raise chess.engine.EngineError(f"it gave no {missing} for {board.fen()}")
    score = answer.info["score"].white()
    largest = MATE if score.is_mate() else _MAX_SCORE
    return answer.move, max(-largest, min(score.score(mate_score=MATE), largest))


def _random_opening(rng: random.Random, plies: int) -> chess.Board:
    """The position after `plies` random moves or one more, so that either side may start."""
    length = plies + rng.randrange(2)
    board = chess.Board()
    while board.ply() < length:
        board.push(rng.choice(sorted(board.legal_moves, key=chess.Move.uci)))
        if board.is_game_over():
            board.reset()
    return board.copy(stack=False)


def adjudicate(board: chess.Board, scores: Sequence[int], settings: SelfPlaySettings) -> int | None:
    """The result by the rules of chess, or by White's scores so far. None if play goes on."""
    if outcome := board.outcome():
        return {chess.WHITE: WHITE_WON, chess.BLACK: BLACK_WON, None: DRAWN}[outcome.winner]
    if board.halfmove_clock >= 100 or board.is_repetition():
        return DRAWN
    if len(scores) >= _PLIES_TO_RESIGN:
        if min(scores[-_PLIES_TO_RESIGN:]) >= settings.resign:
            return WHITE_WON
        if max(scores[-_PLIES_TO_RESIGN:]) <= -settings.resign:
            return BLACK_WON
    if len(scores) >= _EARLIEST_DRAW and max(map(abs, scores[-_PLIES_TO_DRAW:])) <= _DRAWN_SCORE:
        return DRAWN
    if len(scores) >= settings.max_plies:
        return DRAWN + (scores[-1] >= _WINNING_SCORE) - (scores[-1] <= -_WINNING_SCORE)
    return None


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
        board.fullmove_number,
        0,
        result,
    )


def _pack_move(board: chess.Board, move: chess.Move) -> int:
    destination, piece, kind = move.to_square, 0, 0
    if move.promotion:
        piece, kind = move.promotion - chess.KNIGHT, _PROMOTION
    elif board.is_en_passant(move):
        kind = _EN_PASSANT
    elif board.is_castling(move):  # stored as the king taking its own rook
        rook_file = 7 if board.is_kingside_castling(move) else 0
        destination, kind = chess.square(rook_file, chess.square_rank(destination)), _CASTLING
    return move.from_square | destination << 6 | piece << 12 | kind << 14
