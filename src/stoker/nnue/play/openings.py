"""Where games start: a book or a start position, and then random moves."""

import io
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import chess
import chess.pgn

from stoker import limits
from stoker.errors import ConfigError, DataError
from stoker.messages import shorten
from stoker.reading import read_lines

Variant = Literal["standard", "chess960", "double-chess960"]

_ATTEMPTS = 200  # to find one opening that is not lopsided
PLIES_AFTER_REUSE = 4  # so that a book's position gives another game each time
_LEAST_BOOK_SAMPLE = 1000
_LAST_MOVE = 10_000  # no game by the rules is longer
_FEN = re.compile(
    r"((?:\w+/){7}\w+)\s+([wb])\b(?:\s+([A-HKQa-hkq]{1,4}|-)\s+([a-h][36]|-)(?:\s+(\d+)\s+(\d+)\b)?)?"
)
_PGN_START = re.compile(r'\[\s*\w+\s*"|1\.\s*[A-Za-h]\S?\d')
_TAG_OR_COMMENT = re.compile(r'\[\s*\w+\s*".*?"\s*\]|\{[^}]*\}|(\{)[^}]*|;.*')
_RESULT = re.compile(r"(?:1-0|0-1|1/2-1/2|½-½|\*)\s*$")
_MOVE = r"[NBRQK]?[a-h]?[1-8]?[-x]?[a-h][1-8](?:=?[NBRQnbrq])?|O-O(?:-O)?|0-0(?:-0)?"
_WORD = re.compile(rf"(?:\d*\.++|\d+$)?(?:{_MOVE}|e\.p\.)?(?:\$\d+|[^\w*♔-♟])*")


@dataclass(frozen=True)
class Openings:
    """An opening depends only on these settings, on its number, and on who judges it."""

    seed: int
    random_plies: int
    variant: Variant = "standard"
    book: tuple[str, ...] = ()  # FENs, in the order of play
    max_score: int | None = None

    def identity(self) -> list[object]:
        """A longer job reads more of the same book, so only the first positions stand for it."""
        book = self.book[:_LEAST_BOOK_SAMPLE]
        return [self.seed, self.random_plies, self.variant, book, self.max_score]

    def draw(self, number: int, score_of: Callable[[chess.Board], int]) -> chess.Board:
        rng = random.Random(f"{self.seed}/{number}")
        for attempt in range(_ATTEMPTS):
            board = self._candidate(rng, number, is_first=not attempt)
            if self.max_score is None or abs(score_of(board)) <= self.max_score:
                return board
        raise ConfigError(
            f"None of {_ATTEMPTS} openings had a score within ±{self.max_score}. Raise "
            "--max-opening-score, or lower --random-plies."
        )

    def _candidate(self, rng: random.Random, number: int, is_first: bool) -> chess.Board:
        plies = self.random_plies
        if not self.book:
            start = _start_position(rng, self.variant)
        elif is_first and number < len(self.book):
            start = _board_of(self.book[number], self.variant)
        else:
            start = _board_of(rng.choice(self.book), self.variant)
            plies = max(plies, PLIES_AFTER_REUSE)
        if plies or not self.book:
            plies += rng.randrange(2)  # so that either side may start
        return _after_random_moves(start, rng, plies)


def _start_position(rng: random.Random, variant: Variant) -> chess.Board:
    if variant == "standard":
        return chess.Board()
    board = chess.Board.from_chess960_pos(rng.randrange(960))
    if variant == "double-chess960":
        other = chess.BaseBoard.from_chess960_pos(rng.randrange(960))
        for square in chess.SquareSet(chess.BB_RANK_8):
            board.set_piece_at(square, other.piece_at(square))
        board.castling_rights = board.rooks
    return board


def _after_random_moves(start: chess.Board, rng: random.Random, plies: int) -> chess.Board:
    """The start itself if every line from it ends the game."""
    for _ in range(_ATTEMPTS):
        board = start.copy()
        while len(board.move_stack) < plies and not _is_over(board):
            board.push(rng.choice(sorted(board.legal_moves, key=chess.Move.uci)))
        if not _is_over(board):
            return board
    return start


def _is_over(board: chess.Board) -> bool:
    return board.is_game_over() or board.halfmove_clock >= 100


def _board_of(fen: str, variant: Variant) -> chess.Board:
    board = chess.Board(fen, chess960=True)
    board.chess960 = variant != "standard" or board.has_chess960_castling_rights()
    return board


def read_book(path: Path, seed: int, wanted: int) -> tuple[str, ...]:
    """Different positions from an EPD or PGN book, in an order that only `seed` decides.

    A large book would take minutes to check, so no more are read than a job can use.
    """
    lines = _book_lines(path)
    is_pgn = any(_PGN_START.match(line) for _, line in lines[:_LEAST_BOOK_SAMPLE])
    entries = _pgn_games(lines) if is_pgn else lines
    random.Random(seed).shuffle(entries)
    positions = _different_positions(path, entries, _play_line if is_pgn else _read_fen)
    if not (book := tuple(islice(positions, max(wanted, _LEAST_BOOK_SAMPLE)))):
        raise DataError(f"{path}: expected openings, as a FEN on each line or as PGN, found none.")
    return book


def _book_lines(path: Path) -> list[tuple[int, str]]:
    if path.suffix.lower() in (".bin", ".zip"):
        raise DataError(
            f"{path}: expected a book in EPD or PGN. Unpack an archive first. Polyglot books are "
            "not read."
        )
    lines, size = [], 0
    for number, line in read_lines(path):
        if (size := size + len(line) + 1) > limits.BOOK_BYTES or number > limits.BOOK_LINES:
            raise DataError(
                f"{path}, line {number}: past the limit of {limits.BOOK_BYTES:,} bytes or "
                f"{limits.BOOK_LINES:,} lines. Use a part of the book."
            )
        if (line := line.strip()) and not line.startswith(("#", "%", ";", "//")):
            lines.append((number, line))
    return lines


def _pgn_games(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Each game's text. It starts at its first tag, or with no tags at its first move."""
    games: list[tuple[int, list[str]]] = []
    has_moves, open_comment = True, ""
    for number, line in lines:
        if has_moves and not open_comment and _PGN_START.match(line):
            games.append((number, []))
            has_moves = False
        if games:  # anything before the first game is a title
            games[-1][1].append(line)
            moves, open_comment, _ = _moves_of(open_comment + line).partition("{")
            has_moves |= bool(moves.strip())
    return [(number, "\n".join(text)) for number, text in games]


def _moves_of(pgn: str) -> str:
    """The text without its tags and comments. A comment that is not closed leaves its `{`."""
    return _TAG_OR_COMMENT.sub(r" \1", pgn)


def _different_positions(
    path: Path, entries: list[tuple[int, str]], read: Callable[[str], chess.Board]
) -> Iterator[str]:
    seen = set()
    for number, text in entries:
        try:
            board = read(text)
            if not board.is_valid():
                raise ValueError(str(board.status().name).lower().replace("_", " "))
            if _is_over(board):
                raise ValueError("the game is over")
            if board.fullmove_number > _LAST_MOVE:
                raise ValueError(f"its move number is above {_LAST_MOVE:,}")
        except ValueError as error:
            raise DataError(
                f"{path}, line {number}: expected an opening, found {shorten(text)!r} ({error}). "
                "Correct it, or remove it."
            ) from error
        fen = board.fen(shredder=True)
        if (position := fen.rsplit(" ", 2)[0]) not in seen:
            seen.add(position)
            yield fen


def _read_fen(line: str) -> chess.Board:
    """A FEN or an EPD. Quotes around it, and operations or columns after it, are ignored."""
    if not (fen := _FEN.match(line.lstrip("\"'"))):
        raise ValueError("it doesn't start with a FEN")
    if not fen[3] and re.match(r"\s+[-\w]", fen.string[fen.end() :]):
        raise ValueError("its castling rights and en passant square can't be read")
    return chess.Board(" ".join(filter(None, fen.groups())), chess960=True)


class _LastPosition(chess.pgn.BoardBuilder):
    def end_game(self) -> None:
        if type(self.board) is not chess.Board:
            raise ValueError("it is of another variant")


def _play_line(text: str) -> chess.Board:
    _check_words(text)
    text = re.sub(r"(?i)\[\s*fen\b", "[FEN", text)
    board = chess.pgn.read_game(io.StringIO(text), Visitor=_LastPosition)
    if board is None or board == chess.Board():
        raise ValueError("it has no moves")
    return board


def _check_words(text: str) -> None:
    """python-chess skips what it doesn't know, so it would play `Sf3` or `♘f3` as a pawn's move."""
    moves = _RESULT.sub("", _moves_of(text))
    if "{" in moves or moves.count("(") != moves.count(")"):
        raise ValueError("a comment or a variation is not closed")
    for word in re.findall(r"[^\s()]+", moves):
        if not _WORD.fullmatch(word):
            raise ValueError(f"{shorten(word)!r} is not a move")
