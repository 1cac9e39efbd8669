"""The formats of training data, and how each is recognised: by its first bytes, not its name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from stoker.errors import DataError
from stoker.nnue.data.net_signatures import kind_of_net
from stoker.nnue.data.tables import AmbiguousTable, Table, possible_tables
from stoker.reading import quote_bytes

if TYPE_CHECKING:
    from stoker.nnue.data.decode import Decoder

RECORD_BYTES = 32

Columns = Literal["score_result", "result_score", "result", "score"]


@dataclass(frozen=True)
class Format:
    name: str  # in commands and JSON
    title: str  # in messages
    layout: Literal["records", "games", "chunks", "lines"]
    position_bytes: int  # approximate file bytes for each position that the default filter keeps
    default_perspective: Literal["white", "stm"] | None  # of labels; None without colours
    default_filter: Mapping[str, int] = field(default_factory=dict, compare=False)

    @property
    def is_text(self) -> bool:
        return self.layout == "lines" or self == PGN


@dataclass(frozen=True)
class Dialect:
    """A format and, for text, the meaning of the columns as detected from the first lines."""

    format: Format
    columns: Columns = "score_result"
    signed_results: bool = False  # -1, 0 and 1, rather than 0, 0.5 and 1
    table: Table | None = None  # takes the place of `columns`
    is_unlabelled: bool = False  # many lines have only a FEN, as in a book of openings
    warning: str | None = field(default=None, compare=False)  # of a guess about the columns


# Formats that hold whole games need a filter. The others were filtered when written.
_QUIET = {"min_ply": 16, "skip_checks": True, "skip_captures": True, "skip_promotions": True}
_VIRI_FILTER = {**_QUIET, "max_score": 31338, "min_pieces": 4}  # the viriformat library's
_STOCKFISH_FILTER = {**_QUIET, "max_score": 10000, "skip_castling": True, "skip_unscored": True}

BULLET = Format("bullet", "bulletformat", "records", RECORD_BYTES, None)
FORGE = Format("forge", "early forge data", "records", RECORD_BYTES, None)
MARLIN = Format("marlin", "marlinformat", "records", RECORD_BYTES, "white")
VIRI = Format("viri", "viriformat", "games", 7, "white", _VIRI_FILTER)
BINPACK = Format("binpack", "binpack", "chunks", 4, "stm", _STOCKFISH_FILTER)
PLAIN = Format("plain", "Stockfish plain text", "lines", 160, "stm", _STOCKFISH_FILTER)
TEXT = Format("text", "a FEN with a score or a result", "lines", 60, "white")
PGN = Format("pgn", "PGN", "games", 40, "stm", _STOCKFISH_FILTER)


HEAD_BYTES = 1 << 16

_CONTROL_BYTES = bytes(set(range(32)) - set(b"\t\r\n"))
_BOARD = re.compile(rb"(?:[^/\s]{1,8}/){6}")
_PART_OF_A_RECORD = re.compile(rb"\|\s*[-+]?\d|\s[wb]\s+[-KQkq]+\s")
_LACKS_A_DASH = re.compile(rb"/[^/\s]{1,8} +([wb] +- +\d{1,5} +\d{1,5})")
_FOUR_FIELDS = rb"/[^/\s]{1,8} +[wb] +\S{1,4} +(?:-|[a-h][36]) +"
_LABEL = rb"(?: *[;\t] *[-+\d\[]| *,[^,\r\n]+,| +(?:\[|[01]-[01]|1/2|[-+]\d|\d+\.))"
_CLOCK_THEN_LABEL = re.compile(_FOUR_FIELDS + rb"\d{1,3}" + _LABEL)
_NO_CLOCK = re.compile(_FOUR_FIELDS + rb"(?:[-#]|\d+\.|\d{4})")
_PLAIN_FEN = re.compile(rb"(?:^|[\r\n]|\xef\xbb\xbf)[ \t]*fen[ \t]+[^/\s]{1,8}/", re.IGNORECASE)
_PGN_TAG = re.compile(
    rb'(?:^|(?<=[\r\n]))(?:\xef\xbb\xbf)?[ \t]*\[[ \t]*\w+[ \t]*"[^\r\n\0]*"[ \t]*\]'
)
_FIRST_MOVE = re.compile(rb"(?:^|[\r\n])(?:\xef\xbb\xbf)?[ \t]*1\. *N?[a-h][1-4][^\r\n\0/]{6}")
_PART_OF_A_GAME = re.compile(rb"[\[}]")  # text before the first game is a title if it has none
_MAX_HEADING_LINES = 8
_QUOTED_BYTES = 60
_FORMATS = "bulletformat, viriformat, marlinformat, binpack, Stockfish plain, PGN or lines of FENs"
_ARCHIVES = {
    rb"PK\x03\x04": "zip",
    rb"\xfd7zXZ\x00": "xz",
    rb"7z\xbc\xaf\x27\x1c": "7z",
    rb"(?s).{257}ustar[\x00 ]": "tar",
}


def detect(
    path: Path, head: bytes, decoder: "Decoder", *, tables: bool = True
) -> tuple[Dialect, int]:
    """The dialect of the file that starts with `head`, and the offset of its first record.

    Without `tables`, a heading only says whether the result comes before the score, and a FEN
    that lacks a dash is not refused.
    """
    if head.startswith(b"BINP"):
        return Dialect(BINPACK), 0
    for start, archive in _ARCHIVES.items():
        if re.match(start, head):
            raise DataError(
                f"{path}, byte 0: expected training data, found {archive} data. Unpack it first. "
                "Only zstd, gzip, bzip2 and tar are read directly."
            )
    try:
        # At least one byte in 32 of each binary format is a result of 0, 1 or 2.
        if len(head) - len(head.translate(None, _CONTROL_BYTES)) <= len(head) / 40:
            return _detect_text(path, head, decoder, tables)
        return _detect_binary(path, head, decoder), 0
    except DataError:
        if kind := kind_of_net(path, head):  # only now, since data may start as a net does
            raise DataError(
                f"{path}: expected training data, found {kind}. To start from its weights, give "
                "it as model.init."
            ) from None
        raise


def _detect_binary(path: Path, head: bytes, decoder: "Decoder") -> Dialect:
    candidates = [Dialect(format) for format in (BULLET, VIRI, MARLIN, FORGE)]
    dialect, bad_bytes = _best_fit(candidates, head, decoder)
    if bad_bytes <= len(head) / 2:
        return dialect
    first_record = head[:RECORD_BYTES]
    if decoder.count(Dialect(BULLET), first_record).kept:
        return Dialect(BULLET)
    if decoder.count(Dialect(MARLIN), first_record).kept:
        return Dialect(VIRI)  # a damaged first game can be most of the head
    raise DataError(
        f"{path}, byte 0: expected {_FORMATS}, found "
        f"{decoder.count(Dialect(BULLET), first_record).fault} ({first_record.hex(' ', 8)}). "
        "It is damaged, or is not training data."
    )


def _detect_text(path: Path, head: bytes, decoder: "Decoder", tables: bool) -> tuple[Dialect, int]:
    if _PLAIN_FEN.search(head):
        return Dialect(PLAIN), 0
    if games := [game.start() for mark in (_PGN_TAG, _FIRST_MOVE) if (game := mark.search(head))]:
        return Dialect(PGN), 0 if _PART_OF_A_GAME.search(head[: min(games)]) else min(games)
    if not _BOARD.search(head):
        start = head.strip()[:_QUOTED_BYTES]
        found = f"text without a FEN: {quote_bytes(start)}" if start else "only blank lines"
        raise DataError(f"{path}, line 1 (byte 0): expected {_FORMATS}, found {found}.")
    heading = _heading(head)
    body = head[len(heading) :]
    if len(head) == HEAD_BYTES:
        body = body[: max(body.rfind(b"\n"), body.rfind(b"\r")) + 1]
    layouts = (tables and _as_tables(path, heading, body)) or _as_lines(heading)
    candidates = [replace(each, signed_results=s) for each in layouts for s in (False, True)]
    dialect, bad_bytes = _best_fit(candidates, body, decoder)
    if bad_bytes:
        book = replace(dialect, is_unlabelled=True)
        if bad_bytes - decoder.count(book, body).bad_bytes > len(body) / 4:
            dialect = book
    if dialect.table is None or dialect.table.separator == " ":  # nothing marks the FEN's end
        if tables:
            _refuse_missing_dash(path, head)
        dialect = replace(dialect, warning=_clock_warning(body) or dialect.warning)
    return dialect, len(heading)


def _refuse_missing_dash(path: Path, head: bytes) -> None:
    """In `w - 0 1`, the dash and the clock would read as a missing score and a result."""
    if fen := _LACKS_A_DASH.search(head):
        line = len(head[: fen.end()].splitlines())
        raise DataError(
            f"{path}, line {line}: expected a FEN with both its castling rights and its en "
            f"passant square, found one dash and then numbers: {quote_bytes(fen[1])}. Write "
            "`-` for each of the two that a position lacks."
        )


def _clock_warning(body: bytes) -> str | None:
    """A FEN of five fields looks like one of four and a label, but a clock is never negative."""
    if not _CLOCK_THEN_LABEL.search(body) or _NO_CLOCK.search(body):
        return None
    return (
        "the number after each FEN's fourth field is read as a label, but seems to be its "
        "half-move clock. If so, add the move number, or put `|` before each label."
    )


def _as_tables(path: Path, heading: bytes, body: bytes) -> list[Dialect]:
    row = next(filter(_BOARD.search, body.splitlines()), b"")
    texts = [text.decode("utf-8-sig", "replace").replace("\0", "") for text in (heading, row)]
    try:
        tables, warning = possible_tables(*texts)
    except AmbiguousTable:
        raise DataError(
            f"{path}: expected a FEN at the start of each line, or a heading, found "
            f"{quote_bytes(row[:_QUOTED_BYTES])}. Add a first line that names the columns, with "
            "`fen`, `score` and `result` among them."
        ) from None
    return [Dialect(TEXT, table=table, warning=warning) for table in tables]


def _as_lines(heading: bytes) -> list[Dialect]:
    orders: list[Columns] = ["score_result", "result", "score", "result_score"]
    if re.search(rb"(result|wdl|outcome).*(score|eval|cp)", heading, re.IGNORECASE):
        orders = ["result_score", "result", "score"]
    return [Dialect(TEXT, order) for order in orders]


def _heading(head: bytes) -> bytes:
    """The title or column names: up to a few leading lines that look nothing like a record."""
    length = 0
    for line in head.splitlines(keepends=True)[: _MAX_HEADING_LINES + 1]:
        if _BOARD.search(line) or _PART_OF_A_RECORD.search(line):
            return head[:length]
        length += len(line)
    return b""


def _best_fit(candidates: list[Dialect], data: bytes, decoder: "Decoder") -> tuple[Dialect, int]:
    """The first candidate with the fewest undecodable bytes, and the number of those bytes."""
    bad_bytes = {}
    for dialect in candidates:
        bad_bytes[dialect] = decoder.count(dialect, data).bad_bytes
        if not bad_bytes[dialect]:
            break
    return min(bad_bytes.items(), key=lambda fit: fit[1])
