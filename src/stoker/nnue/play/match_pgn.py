"""A match's PGN, which is also all that it needs to carry on after a stop."""

import hashlib
import re
import textwrap
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import NamedTuple

import chess

from stoker import limits
from stoker.errors import ConfigError
from stoker.nnue.play.board import unpack_move
from stoker.nnue.play.engine import MATE, MAX_SCORE
from stoker.nnue.play.game import Game, Limit, Ply
from stoker.terminal import printable

_RESULTS = ("0-1", "1/2-1/2", "1-0")  # by BLACK_WON, DRAWN and WHITE_WON
# The values of the Termination tag are those of cutechess and fastchess.
_TERMINATIONS = {
    "adjudication": "adjudication",
    "crash": "abandoned",
    "hang": "stalled connection",
    "illegal move": "illegal move",
    "time forfeit": "time forfeit",
}
_FAULTS = {tag: kind for kind, tag in _TERMINATIONS.items() if kind != "adjudication"}
_TAG = re.compile(r'^\[(\w+) "(.*)"\]$', re.MULTILINE)
_END = re.compile(rb"(?:^|\s)(?:1-0|0-1|1/2-1/2)\s*$")
_COMMENT = re.compile(r"\{[^}]*\}")


class Record(NamedTuple):
    """What a game adds to a match's result."""

    result: int
    fault: str | None  # of the side that lost
    moves: bytes  # a hash of the start and the moves


def format_game(game: Game, match: str, round: str, names: tuple[str, str], limit: Limit) -> str:
    start, result = game.opening.root(), _RESULTS[game.ending.result]
    tags = {
        "Event": _event(match),
        "Site": "?",
        "Date": f"{date.today():%Y.%m.%d}",
        "Round": round,
        "White": names[0],
        "Black": names[1],
        "Result": result,
    }
    if start.chess960:
        tags["Variant"] = "Chess960"
    if start.chess960 or start.fen() != chess.STARTING_FEN:
        tags |= {"SetUp": "1", "FEN": start.fen(shredder=start.chess960)}
    tags["TimeControl"] = str(limit.time or "-")
    tags["Termination"] = _TERMINATIONS.get(game.ending.reason, "normal")
    head = "".join(f'[{name} "{_escaped(value)}"]\n' for name, value in tags.items())
    # Underscores keep a move with its number and its comment on one line.
    text = " ".join([*_moves(game, start), f"{{{game.ending.reason.replace(' ', '_')}}}", result])
    return f"{head}\n{textwrap.fill(text, 79, break_on_hyphens=False).replace('_', ' ')}\n\n"


def _event(match: str) -> str:
    return f"stoker match {match}"


def _escaped(value: str) -> str:
    return re.sub(r'(["\\])', r"\\\1", re.sub(r"\s", " ", printable(value)))


def _moves(game: Game, board: chess.Board) -> Iterator[str]:
    plies: list[chess.Move | Ply] = [*game.opening.move_stack, *game.plies]
    for ply in plies:
        number = f"{board.fullmove_number}._" if board.turn == chess.WHITE else ""
        if not (number or board.move_stack):
            number = f"{board.fullmove_number}..._"
        move, comment = (
            (unpack_move(ply.move), _comment(ply, board.turn))
            if isinstance(ply, Ply)
            else (ply, "book")
        )
        yield f"{number}{board.san_and_push(move)}_{{{comment}}}"


def _comment(ply: Ply, side: chess.Color) -> str:
    """As cutechess writes it: the mover's score in pawns, or its plies to a mate."""
    if ply.score is None:
        return f"{ply.seconds:.3f}s"
    score = ply.score if side == chess.WHITE else -ply.score
    text = f"{score / 100:+.2f}"
    if abs(score) > MAX_SCORE:
        text = f"{text[0]}M{max(2 * (MATE - abs(score)) - (score > 0), 0)}"
    return f"{text}/{ply.depth}_{ply.seconds:.3f}s"


def record_of(text: str) -> Record:
    tags = dict(_TAG.findall(text))
    moves = _COMMENT.sub("", _TAG.sub("", text)).split()
    digest = hashlib.sha256(f"{tags.get('FEN')} {moves}".encode()).digest()[:16]
    return Record(_RESULTS.index(tags["Result"]), _FAULTS.get(tags["Termination"]), digest)


def read_pairs(path: Path, match: str) -> Iterator[tuple[Record, Record, int]]:
    """Each whole pair of this match, and the offset after it. Only a cut pair may follow."""
    pair = []
    for games, (line, text, end) in enumerate(_game_texts(path)):
        tags, expected = dict(_TAG.findall(text)), f"{games // 2 + 1}.{games % 2 + 1}"
        start = f'[Event "{_event(match)}"]'
        if not text.startswith(start[: len(text)]) or text.count("[Event ") > 1:
            raise ConfigError(
                f"{path}, line {line}: expected a game of this match, found something else. It may "
                "be of other nets, engines or settings. Give another --pgn, or delete the file."
            )
        if end is None:
            return
        if (
            tags.get("Round") != expected
            or tags.get("Result") not in _RESULTS
            or "Termination" not in tags
        ):
            raise ConfigError(
                f"{path}, line {line}: expected round {expected}, with a result. The file was "
                "changed, so the match can't carry on from it. Give another --pgn, or delete it."
            )
        pair.append(record_of(text))
        if len(pair) == 2:
            yield pair[0], pair[1], end
            pair = []


def _game_texts(path: Path) -> Iterator[tuple[int, str, int | None]]:
    """Each game's first line number, its text, and its end, which is None for a cut game."""
    lines, first, size, has_ended = list[bytes](), 1, 0, False
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.LINE_BYTES), b""), 1):
            if not lines:
                first, size = number, 0
            if stripped := line.strip(b"\0 \t\r\n"):  # a power cut may leave zeros
                lines.append(stripped)
                has_ended = bool(_END.search(stripped))
                if (size := size + len(line)) > limits.PGN_GAME_BYTES:
                    break
            elif lines and has_ended and line.isspace():
                yield first, b"\n".join(lines).decode(errors="replace"), file.tell()
                lines = []
    if lines:
        yield first, b"\n".join(lines).decode(errors="replace"), None
